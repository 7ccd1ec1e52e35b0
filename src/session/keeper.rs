//! The session thread: it keeps a session open, replaces it when it expires, and runs the tasks.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use tokio::sync::{broadcast, mpsc, watch};
use zookeeper_client as zk;

use super::{Config, Link, Servers, SessionEvent, connect};
use crate::error::{Error, LossReason};

/// Between attempts to open a session that a server has refused.
const REFUSAL_PAUSE: Duration = Duration::from_secs(1);

pub(super) type Task = Box<dyn FnOnce(Links) -> LocalBoxFuture<'static, ()> + Send>;

/// The current link, `None` between sessions, or the reason why there is none.
type Current = Result<Option<Rc<Link>>, Error>;

/// A task's subscription to the locker's sessions, one after the other.
#[derive(Clone)]
pub(crate) struct Links(watch::Receiver<Current>);

impl Links {
    pub(crate) fn current(&mut self) -> Current {
        self.0.borrow_and_update().clone()
    }

    /// Waits until [`current`](Self::current) is out of date. Cancel safe.
    pub(crate) async fn changed(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
    }

    /// Runs `work` on the current session, or the next. `None` if that session ended first.
    pub(crate) async fn with<F: Future>(
        &mut self,
        work: impl FnOnce(Rc<Link>) -> F,
    ) -> Result<Option<F::Output>, Error> {
        let link = loop {
            match self.current()? {
                Some(link) => break link,
                None => self.changed().await,
            }
        };
        tokio::select! {
            biased;
            () = self.changed() => Ok(None),
            output = work(link) => Ok(Some(output)),
        }
    }
}

/// What other threads may know.
#[derive(Debug, Clone, Default)]
pub(crate) struct Status {
    /// The id and granted timeout of the current session.
    pub(crate) session: Option<(i64, Duration)>,
    pub(crate) connected: bool,
    pub(super) finished: bool,
}

pub(super) struct Keeper {
    pub(super) config: Arc<Config>,
    pub(super) servers: Servers,
    pub(super) status: watch::Sender<Status>,
    pub(super) events: broadcast::Sender<SessionEvent>,
}

impl Keeper {
    /// Runs until `tasks` yields `None`, the order to close, or has no sender left.
    pub(super) async fn run(self, mut tasks: mpsc::UnboundedReceiver<Option<Task>>) {
        let (current, links) = watch::channel(Ok(None));
        let local = tokio::task::LocalSet::new();
        let serve = async {
            while let Some(Some(task)) = tasks.recv().await {
                tokio::task::spawn_local(task(Links(links.clone())));
            }
        };
        local
            .run_until(async {
                tokio::select! {
                    () = self.keep_open(&current) => {}
                    () = serve => {}
                }
            })
            .await;

        // The holds end first. Then the tasks go, and with the last of them the client, which closes the session.
        let link = current.send_replace(Err(Error::Closed)).ok().flatten();
        let states = link.map(|link| {
            link.end(LossReason::Closed);
            link.client.state_watcher()
        });
        drop((local, tasks));
        if let Some(mut states) = states {
            while !states.state().is_terminated() {
                states.changed().await;
            }
        }
        self.announce(SessionEvent::Closed, Status { finished: true, ..Status::default() });
    }

    async fn keep_open(&self, current: &watch::Sender<Current>) {
        loop {
            if let Err(error) = self.one_session(current).await {
                tracing::warn!(%error, "cannot open a session");
                current.send_modify(|current| *current = Err(error));
                tokio::time::sleep(REFUSAL_PAUSE).await;
            }
        }
    }

    async fn one_session(&self, current: &watch::Sender<Current>) -> Result<(), Error> {
        let link = Rc::new(connect::open(&self.config, &self.servers).await?);
        let mut states = link.client.state_watcher();
        let session_id = link.session_id();
        let status = |connected| Status { session: Some((session_id, link.timeout())), connected, finished: false };
        let mut announced = false;
        let follow = async {
            let mut connected = true;
            while !states.state().is_terminated() {
                if connected != (states.state() == zk::SessionState::SyncConnected) {
                    connected = !connected;
                    let event = if connected { SessionEvent::Reconnected } else { SessionEvent::Disconnected };
                    self.announce(event, status(connected));
                }
                states.changed().await;
            }
        };
        let serve = async {
            connect::make_chroot(&link).await?;
            announced = true;
            self.announce(SessionEvent::Connected { session_id }, status(true));
            current.send_modify(|current| *current = Ok(Some(link.clone())));
            #[cfg(unix)]
            tokio::join!(link.maintain(), super::nagle::keep_off(&link.client, &self.servers));
            #[cfg(not(unix))]
            link.maintain().await;
            Ok(())
        };
        tokio::select! {
            biased;
            () = follow => {}
            outcome = serve => outcome?,
        }
        link.end(LossReason::SessionExpired);
        current.send_modify(|current| *current = Ok(None));
        if announced {
            crate::telemetry::count_session_renewal();
            self.announce(SessionEvent::Expired, Status::default());
        }
        if states.state() == zk::SessionState::AuthFailed {
            tokio::time::sleep(REFUSAL_PAUSE).await;
        }
        Ok(())
    }

    fn announce(&self, event: SessionEvent, status: Status) {
        tracing::info!(?event, servers = %self.servers, "session changed");
        self.status.send_replace(status);
        let _ = self.events.send(event);
    }
}
