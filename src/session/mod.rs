//! The connection to ZooKeeper, and the only place that calls its client.
//!
//! A [`Session`] is the handle that any thread may hold. The work happens on a thread of its own,
//! where tasks get a [`Link`] to whichever ZooKeeper session is current.

mod acl;
mod config;
mod connect;
mod keeper;
#[cfg(feature = "kerberos")]
mod kerberos;
mod link;
#[cfg(unix)]
mod nagle;
pub(crate) mod path;
mod servers;
#[cfg(feature = "tls")]
mod tls;
mod verdict;

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub use acl::{Acl, Permissions};
#[cfg(feature = "sasl")]
pub(crate) use config::Sasl;
pub(crate) use config::{Config, Digest};
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
pub(crate) use keeper::Links;
use keeper::{Keeper, Status, Task};
#[cfg(feature = "kerberos")]
pub(crate) use kerberos::Principal;
pub(crate) use link::{Change, Demand, Fault, Link, Mode, MultiFault, Op, Stat, Until, Vigil};
pub(crate) use servers::Servers;
#[cfg(feature = "tls")]
pub use tls::Tls;
use tokio::sync::{broadcast, mpsc, oneshot};

use crate::error::Error;
use crate::guard::BRIEFLY;
use crate::time::{block_on, timeout};

/// Bytes. The server drops the connection on a request of about 1 MiB, instead of refusing it.
const LONGEST_REQUEST: usize = 1_000_000;

/// A change in a locker's session. Use these for logs and health checks. Whether a lock is still
/// held is for [`Hold::check`](crate::Hold::check) to say: these can come too late for that.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum SessionEvent {
    /// A new session is open.
    #[non_exhaustive]
    Connected {
        /// The id that the servers know it by.
        session_id: i64,
    },
    /// The connection dropped. The session may still be alive.
    Disconnected,
    /// The same session has a connection again.
    Reconnected,
    /// The session ended. Its holds are lost, and a new one is being opened.
    Expired,
    /// The locker was closed. This is the last event.
    Closed,
}

#[derive(Debug)]
pub(crate) struct Session {
    pub(crate) config: Arc<Config>,
    pub(crate) servers: Servers,
    tasks: mpsc::UnboundedSender<Option<Task>>,
    status: tokio::sync::watch::Receiver<Status>,
    events: broadcast::Receiver<SessionEvent>,
    /// Whether dropping this waits briefly for the session to close.
    pub(crate) lingers: AtomicBool,
}

impl Session {
    /// Starts the session thread, and returns without waiting for a server.
    pub(crate) fn start(config: Config, servers: Servers) -> Result<Self, Error> {
        config.validate()?;
        connect::Security::load(&config, &servers)?;
        let config = Arc::new(config);
        let (tasks, inbox) = mpsc::unbounded_channel();
        let (status_sender, status) = tokio::sync::watch::channel(Status::default());
        let (event_sender, events) = broadcast::channel(64);
        let keeper =
            Keeper { config: config.clone(), servers: servers.clone(), status: status_sender, events: event_sender };
        let thread = std::thread::Builder::new().name("zklock-session".into());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
        runtime.and_then(|runtime| thread.spawn(move || runtime.block_on(keeper.run(inbox)))).map_err(|error| {
            Error::Other { path: servers.to_string(), action: "start a thread for", cause: error.to_string() }
        })?;
        Ok(Self { config, servers, tasks, status, events, lingers: AtomicBool::new(false) })
    }

    pub(crate) fn status(&self) -> Status {
        self.status.borrow().clone()
    }

    pub(crate) fn events(&self) -> BoxStream<'static, SessionEvent> {
        let next = |mut events: broadcast::Receiver<_>| async move {
            loop {
                match events.recv().await {
                    Ok(event) => return Some((event, events)),
                    Err(broadcast::error::RecvError::Lagged(_)) => {}
                    Err(broadcast::error::RecvError::Closed) => return None,
                }
            }
        };
        stream::unfold(self.events.resubscribe(), next).fuse().boxed()
    }

    /// Runs a task on the session thread. It is dropped, run or not, when the locker closes.
    pub(crate) fn spawn<F: Future<Output = ()> + 'static>(&self, task: impl FnOnce(Links) -> F + Send + 'static) {
        let _ = self.tasks.send(Some(Box::new(|links| task(links).boxed_local())));
    }

    /// Runs a task on the session thread, and stops it if this future is dropped.
    pub(crate) async fn run<T, F>(&self, task: impl FnOnce(Links) -> F + Send + 'static) -> Result<T, Error>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Error>> + 'static,
    {
        let (mut reply, outcome) = oneshot::channel();
        self.spawn(|links| async move {
            tokio::select! {
                biased;
                () = reply.closed() => {}
                outcome = task(links) => drop(reply.send(outcome)),
            }
        });
        outcome.await.unwrap_or(Err(Error::Closed))
    }

    /// Runs `work`, which must be safe to repeat, until it finishes within one session.
    pub(crate) async fn repeat<T, F>(&self, work: impl Fn(Rc<Link>) -> F + Send + 'static) -> Result<T, Error>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Error>> + 'static,
    {
        self.run(|mut links| async move {
            loop {
                if let Some(outcome) = links.with(&work).await? {
                    return outcome;
                }
            }
        })
        .await
    }

    /// As [`repeat`](Self::repeat), for at most the connect timeout. `path` is for the error.
    pub(crate) async fn ask<T, F>(&self, path: &str, work: impl Fn(Rc<Link>) -> F + Send + 'static) -> Result<T, Error>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Error>> + 'static,
    {
        let limit = self.config.connect_timeout;
        timeout(limit, self.repeat(work)).await.unwrap_or_else(|| Err(self.unreachable(path, limit)))
    }

    /// Sends a multi at most once, if `ready` agrees at that moment. The outer error means that it was
    /// not sent. Takes at most the connect timeout.
    pub(crate) async fn commit(
        &self,
        ops: Vec<Op>,
        ready: impl FnOnce() -> Result<(), Error> + Send + 'static,
    ) -> Result<Result<Vec<Stat>, MultiFault>, Error> {
        let path = ops.last().map_or("/", Op::path).to_owned();
        let size: usize = ops.iter().map(|op| self.servers.chroot.len() + op.size()).sum();
        if size > LONGEST_REQUEST {
            let cause = format!("it takes {size} bytes, and the limit is {LONGEST_REQUEST}");
            return Err(Error::invalid(format!("write to {path:?}"), cause));
        }
        // Set by whichever comes first: sending the multi, or giving up on it.
        let decided = Arc::new(AtomicBool::new(false));
        let sending = decided.clone();
        let send = self.run(|mut links| async move {
            while links.with(|link| async move { link.connected().await }).await?.is_none() {}
            ready()?;
            if sending.swap(true, Ordering::SeqCst) {
                return Ok(None);
            }
            links.with(|link| async move { link.multi(&ops).await }).await
        });
        let limit = self.config.connect_timeout;
        match timeout(limit, send).await {
            Some(Ok(Some(outcome))) => Ok(outcome),
            _ if decided.swap(true, Ordering::SeqCst) => Ok(Err(MultiFault { step: None, fault: Fault::Unknown })),
            Some(Err(error)) => Err(error),
            _ => Err(self.unreachable(&path, limit)),
        }
    }

    pub(crate) fn unreachable(&self, path: &str, waited: Duration) -> Error {
        Error::Unreachable { path: path.into(), servers: self.servers.to_string(), waited }
    }

    /// Ends the session, and waits at most `limit` for the server to confirm.
    pub(crate) async fn close(&self, limit: Duration) {
        let _ = self.tasks.send(None);
        timeout(limit, self.status.clone().wait_for(|status| status.finished).map(drop)).await;
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.lingers.load(Ordering::Relaxed) {
            block_on(self.close(BRIEFLY));
        }
    }
}
