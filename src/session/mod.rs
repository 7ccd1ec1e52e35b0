//! A locker's ZooKeeper sessions, one after the other, and the connections that carry each.
//!
//! A [`Session`] is the handle that any thread may hold. The work happens on a thread of its own,
//! where tasks get a [`Link`] to whichever ZooKeeper session is current.
//!
//! A session outlives its connections. `keeper` opens it, keeps it attached, and replaces it when it expires. `roster`
//! says which servers may be tried, and `dial`, `rotation` and `pace` which to try next, and for how long. `connection`
//! has the traits for reaching one server, and `client` implements them.

mod acl;
mod client;
mod commit;
mod config;
pub(crate) mod connection;
mod dial;
mod health;
mod keeper;
mod link;
mod pace;
pub(crate) mod path;
mod room;
mod roster;
mod rotation;
mod servers;
mod sharing;
mod turns;

use std::borrow::Borrow;
use std::pin::pin;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use acl::{Acl, Permissions};
#[cfg(feature = "kerberos")]
pub(crate) use client::Principal;
pub(crate) use client::Tcp;
#[cfg(fuzzing)]
pub(crate) use client::fuzz_replies;
#[cfg(feature = "sasl")]
pub(crate) use config::Sasl;
pub(crate) use config::{Config, Digest};
use connection::Network;
pub(crate) use connection::{Change, Contents, Fault, Mode, Op, STEP_BYTES, Stat, Written};
use futures_util::future::LocalBoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryFutureExt};
use health::Health;
pub(crate) use keeper::Links;
use keeper::{Keeper, NewTask, Status};
pub(crate) use link::{
    AclOf, Acls, Booking, ChildrenVersion, Demand, Ephemeral, Interest, Link, Listed, MARK, MultiFault, Name, News,
    Space, Subscription, Until, WatchState, batches, is_marked,
};
use parking_lot::Mutex;
use room::Room;
pub(crate) use room::Share;
pub(crate) use roster::{Member, Roster};
pub(crate) use servers::Servers;
pub(crate) use sharing::{Common, Sharing, digest};
use tokio::sync::{broadcast, mpsc, oneshot};

use crate::clock::Clock;
use crate::error::Error;
use crate::exit::Unfinished;
use crate::lock::{BRIEFLY, ClientId};
use crate::thread;
use crate::time::{Moment, block_on};
use crate::user_code::contain_waker;

/// A call that gets no further fails after this many connect timeouts, even if the servers answer.
const MOST_TIMEOUTS: u32 = 6;

/// Whether a locker can reach its servers now. This is for health checks. Whether a lock is still held
/// is for [`Hold::check`](crate::Hold::check) to say.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LockerState {
    /// It has a session and a connection. A server that falls silent is noticed within 3/4 of the session timeout.
    Connected,
    /// It is looking for a server, for its first session or any later one.
    Disconnected,
    /// It was closed, for good.
    Closed,
}

/// A change in a locker's session. Use these for logs. Whether a lock is still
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
    pub(crate) servers: Arc<Roster>,
    pub(crate) client: ClientId,
    pub(crate) clock: Clock,
    tasks: mpsc::UnboundedSender<Option<NewTask>>,
    health: Arc<Health>,
    pub(crate) room: Arc<Room>,
    status: Arc<Mutex<Status>>,
    events: broadcast::Receiver<SessionEvent>,
    /// Closed when the thread has finished.
    running: mpsc::Sender<()>,
    /// Whether dropping this waits briefly for the session to close.
    pub(crate) lingers: AtomicBool,
    /// Set if this is dropped without such a wait. It goes with the thread.
    unfinished: Arc<OnceLock<Unfinished>>,
}

impl Session {
    /// Starts the session thread, and returns without waiting for a server.
    pub(crate) fn start(config: Config, servers: Servers) -> Result<Self, Error> {
        config.validate()?;
        let (config, servers) = (Arc::new(config), Arc::new(Roster::new(servers)));
        let (network, client @ ClientId { clock, .. }) = network_for(&config, &servers)?;
        let (health, status) = (Arc::<Health>::default(), Arc::<Mutex<Status>>::default());
        let ((tasks, inbox), (running, finished)) = (mpsc::unbounded_channel(), mpsc::channel(1));
        let (announcements, events) = broadcast::channel(64);
        let room = Room::new(&servers.chroot);
        let keeper = Keeper {
            room: room.clone(),
            config: config.clone(),
            servers: servers.clone(),
            health: health.clone(),
            status: status.clone(),
            events: announcements,
        };
        let unfinished = Arc::<OnceLock<_>>::default();
        let theirs = unfinished.clone();
        thread::start(clock, "zklock-session", false, &servers.to_string(), || async move {
            keeper.run(&*network, inbox).await;
            drop((finished, theirs));
        })?;
        let lingers = AtomicBool::new(false);
        Ok(Self { config, servers, client, clock, tasks, health, room, status, events, running, lingers, unfinished })
    }

    /// Replaces the given servers, from the next attempt to connect on.
    pub(crate) fn set_servers(&self, servers: Servers) -> Result<(), Error> {
        // In a forked child, the roster's mutex may be locked for ever.
        if self.state() == LockerState::Closed {
            return Err(Error::Closed);
        } else if servers.chroot != self.servers.chroot {
            let [theirs, ours] =
                [&servers.chroot, &self.servers.chroot].map(|root| if root.is_empty() { "/" } else { root });
            let cause = format!("its chroot is {theirs:?}, and a locker cannot leave its own, which is {ours:?}");
            return Err(Error::invalid("connect string", cause));
        }
        #[cfg(feature = "sim")]
        crate::sim::address::check_same_machine(&self.servers.given(), &servers)?;
        client::check_names(&self.config, &servers)?;
        self.servers.replace(servers);
        Ok(())
    }

    /// Refuses a caller that would wait in vain for the session thread. `path` is for the error.
    pub(crate) fn check_caller(&self, path: &str) -> Result<(), Error> {
        thread::check_caller(self.clock, path)
    }

    pub(crate) fn status(&self) -> Status {
        *self.status.lock()
    }

    pub(crate) fn state(&self) -> LockerState {
        match (!thread::is_forked()).then(|| self.status()) {
            None | Some(Status { closing: true, .. }) => LockerState::Closed,
            Some(Status { connected: true, .. }) => LockerState::Connected,
            Some(_) => LockerState::Disconnected,
        }
    }

    pub(crate) fn events(&self) -> BoxStream<'static, SessionEvent> {
        let clock = self.clock;
        let next = move |mut events: broadcast::Receiver<_>| async move {
            while thread::check_caller(clock, "/").is_ok() {
                let event = contain_waker(pin!(events.recv())).await;
                match event {
                    Ok(event) => return Some((event, events)),
                    Err(broadcast::error::RecvError::Lagged(_)) => {}
                    Err(broadcast::error::RecvError::Closed) => break,
                }
            }
            None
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
        self.check_caller("/")?;
        let (mut reply, outcome) = oneshot::channel();
        self.spawn(|links| async move {
            tokio::select! {
                biased;
                () = reply.closed() => {}
                outcome = task(links) => drop(reply.send(outcome)),
            }
        });
        self.answer(outcome).await
    }

    /// Waits for a task's answer to its caller.
    pub(crate) fn answer<T, E: Borrow<Error>>(
        &self,
        reply: oneshot::Receiver<Result<T, E>>,
    ) -> impl Future<Output = Result<T, Error>> {
        let dropped = |_| {
            let cause = "a task of the session panicked, so the locker opens a new session";
            let panicked = Error::other(&self.servers.to_string(), "use", cause);
            Err(if self.status().closing { Error::Closed } else { panicked })
        };
        contain_waker(reply)
            .map(move |answer| answer.map_or_else(dropped, |answer| answer.map_err(|error| error.borrow().clone())))
    }

    /// Runs `work`, which must be safe to repeat, until it finishes within one session. Each try gets a clone.
    pub(crate) async fn repeat<T, W, F>(&self, work: W) -> Result<T, Error>
    where
        W: FnOnce(Rc<Link>) -> F + Clone + Send + 'static,
        T: Send + 'static,
        F: Future<Output = Result<T, Error>> + 'static,
    {
        self.run(|mut links| async move {
            loop {
                if let Some(outcome) = links.with(work.clone()).await? {
                    return outcome;
                }
            }
        })
        .await
    }

    /// As [`repeat`](Self::repeat), [`while_answered`](Self::while_answered). `path` is for the error.
    pub(crate) async fn ask<T, W, F>(&self, path: &str, work: W) -> Result<T, Error>
    where
        W: FnOnce(Rc<Link>) -> F + Clone + Send + 'static,
        T: Send + 'static,
        F: Future<Output = Result<T, Error>> + 'static,
    {
        self.while_answered(self.repeat(work)).await.unwrap_or_else(|waited| Err(self.unreachable(path, waited)))
    }

    /// As [`ask`](Self::ask), for `work` that only reads. Callers that do the same at `path` share its requests.
    pub(crate) async fn look<T, W, F>(&self, path: &str, work: W) -> Result<T, Error>
    where
        W: FnOnce(Rc<Link>) -> F + Clone + Send + 'static,
        T: Clone + Send + Sync + 'static,
        F: Future<Output = Result<T, Error>> + 'static,
    {
        // Each caller makes its own copy, so that this costs the session's thread no time.
        self.ask(path, shared(path.into(), move |link| work(link).map_ok(Arc::new))).await.map(Arc::unwrap_or_clone)
    }

    /// Waits for `work` until no server has answered for the connect timeout. The error is the time waited.
    pub(crate) async fn while_answered<T>(&self, work: impl Future<Output = T>) -> Result<T, Duration> {
        self.until_silent_for(self.config.connect_timeout, work).await
    }

    /// The same with another `limit` than the connect timeout.
    pub(crate) async fn until_silent_for<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = T>,
    ) -> Result<T, Duration> {
        self.wait_for(work, limit, || Some(Moment::default())).await
    }

    /// As [`while_answered`](Self::while_answered), for work in several steps. `last_step` says when it last got further, or is `None` if
    /// answers would not help it.
    pub(crate) async fn while_advancing<T>(
        &self,
        work: impl Future<Output = T>,
        last_step: impl Fn() -> Option<Moment>,
    ) -> Result<T, Duration> {
        self.wait_for(work, self.config.connect_timeout, last_step).await
    }

    async fn wait_for<T>(
        &self,
        work: impl Future<Output = T>,
        limit: Duration,
        last_step: impl Fn() -> Option<Moment>,
    ) -> Result<T, Duration> {
        let (mut work, start) = (pin!(work), self.clock.now());
        let (mut waited, mut more) = (Duration::ZERO, limit);
        while !more.is_zero() {
            if let Some(output) = self.clock.timeout(more, &mut work).await {
                return Ok(output);
            }
            waited = waited.saturating_add(more);
            let stalled = last_step().map(|step| step.max(start) + limit.saturating_mul(MOST_TIMEOUTS));
            more = stalled.unwrap_or_default().min(self.health.answered() + limit).since(self.clock.now());
        }
        Err(Duration::from_millis(waited.as_millis() as u64).max(limit))
    }

    /// The error of a call whose time has run out while it waited for the servers.
    pub(crate) fn unreachable(&self, path: &str, waited: Duration) -> Error {
        let lately = (waited / 2).min(self.config.session_timeout / 4);
        let answering = self.clock.now().since(self.health.heard()) < lately;
        let (servers, cause) = (self.servers.to_string(), self.health.attempts());
        self.health.refusal().unwrap_or(Error::unanswered(path, &servers, waited, answering, cause))
    }

    /// Ends the session, and waits at most `limit` for the server to confirm.
    pub(crate) async fn close(&self, limit: Duration) {
        if !thread::is_forked() {
            let _ = self.tasks.send(None);
        }
        if self.check_caller("/").is_ok() {
            self.clock.timeout(limit, contain_waker(pin!(self.running.closed()))).await;
        }
    }
}

/// The network that leads to `servers`, and an id that has the clock by which they run.
fn network_for(config: &Arc<Config>, servers: &Arc<Roster>) -> Result<(Box<dyn Network + Send>, ClientId), Error> {
    #[cfg(feature = "sim")]
    if let Some((wires, client)) = crate::sim::address::wires_to(&servers.given(), config)? {
        return Ok((Box::new(wires), client));
    }
    Ok((Box::new(Tcp::new(config.clone(), servers.clone())?), ClientId::unique(Clock::Real)))
}

/// Runs `work` until `stop` is done. If both are, `stop` wins. The future keeps room for each of them twice,
/// so where there is one per lock, pass a large one pinned.
pub(crate) async fn unless<T>(stop: impl Future, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        _ = stop => None,
        output = work => Some(output),
    }
}

/// Has the callers that do the same reading `work` at `path` share it: see [`Sharing::look`].
pub(crate) fn shared<T: Clone + 'static, F: Future<Output = T> + 'static>(
    path: Arc<str>,
    work: impl FnOnce(Rc<Link>) -> F + Clone + Send + 'static,
) -> impl FnOnce(Rc<Link>) -> LocalBoxFuture<'static, T> + Clone + Send + 'static {
    move |link| {
        let work = work(link.clone());
        async move { link.sharing.look(&path, (), || work).await }.boxed_local()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.lingers.load(Ordering::Relaxed) {
            block_on(self.close(BRIEFLY));
        } else if self.state() != LockerState::Closed {
            self.unfinished.get_or_init(Unfinished::new);
        }
    }
}
