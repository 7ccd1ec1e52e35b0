//! The session thread: it keeps a session open, replaces it when it expires, and runs the tasks.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::sync::{Notify, broadcast, mpsc};

use super::connection::Network;
use super::dial::Dialer;
use super::link::Parting;
use super::{Config, Health, Link, Mode, Room, Roster, SessionEvent, Sharing, unless};
use crate::error::{Error, LossReason};
use crate::time::{Moment, local_timeout};
use crate::user_code::log;

/// Between attempts to open a session that a server has refused.
const REFUSAL_PAUSE: Duration = Duration::from_secs(1);
/// However fast callers bring new tasks, the heartbeats and the socket are served once in so many rounds.
const ROUNDS: usize = 1024;

pub(super) type NewTask = Box<dyn FnOnce(Links) -> LocalBoxFuture<'static, ()> + Send>;

/// Work for a session of its own, after the locker has closed its last one.
pub(crate) type Chore = Box<dyn FnOnce(Rc<Link>) -> LocalBoxFuture<'static, ()>>;
type FindChore = Box<dyn FnOnce() -> Option<Chore>>;

/// The current link, `None` between sessions, or the reason why there is none.
type Current = Result<Option<Rc<Link>>, Error>;

/// Where the keeper and the tasks meet. Unlike tokio's `watch`, it wakes them in a fixed order.
#[derive(Default)]
struct Board {
    /// The session that is open, even if the tasks do not have it yet.
    open: RefCell<Option<Rc<Link>>>,
    /// What the tasks have been told of it. `None` between sessions.
    posted: RefCell<Option<Result<Rc<Link>, Error>>>,
    /// Counts the changes of `posted`.
    version: Cell<u64>,
    changed: Notify,
    /// More than the number of any connection of an earlier session.
    connections: Cell<u64>,
    /// A task has panicked, and may have owned nodes. Only the end of the session is sure to remove them.
    broken: Notify,
    sharing: Rc<Sharing>,
    after_close: Cell<Option<FindChore>>,
}

impl Board {
    fn post(&self, current: Current) {
        self.posted.replace(current.transpose());
        self.version.set(self.version.get() + 1);
        self.changed.notify_waiters();
    }

    /// Lets the open session do `work` whenever this is polled. Never returns.
    fn poll_link(&self, work: fn(&Link, &mut Context<'_>)) -> impl Future<Output = ()> {
        poll_fn(move |context| {
            self.open.borrow().iter().for_each(|link| work(link, context));
            Poll::Pending
        })
    }
}

/// A task's subscription to the locker's sessions, one after the other.
pub(crate) struct Links {
    board: Rc<Board>,
    seen: u64,
}

impl Links {
    pub(crate) fn current(&mut self) -> Current {
        self.seen = self.board.version.get();
        self.board.posted.borrow().clone().transpose()
    }

    /// For work that outlasts sessions. Each link has its own for the rest.
    pub(crate) fn sharing(&self) -> Rc<Sharing> {
        self.board.sharing.clone()
    }

    /// Has `find_chore` called once the locker has closed and all its tasks are dropped.
    pub(crate) fn after_close(&self, find_chore: impl FnOnce() -> Option<Chore> + 'static) {
        self.board.after_close.set(Some(Box::new(find_chore)));
    }

    /// Waits until [`current`](Self::current) is out of date. Cancel safe.
    pub(crate) async fn changed(&mut self) {
        if self.seen == self.board.version.get() {
            self.board.changed.notified().await;
        }
        self.seen = self.board.version.get();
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
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Status {
    /// The id and granted timeout of the current session.
    pub(crate) session: Option<(i64, Duration)>,
    pub(crate) connected: bool,
    /// Whether the locker has been told to close.
    pub(crate) closing: bool,
}

pub(super) struct Keeper {
    pub(super) config: Arc<Config>,
    pub(super) servers: Arc<Roster>,
    pub(super) health: Arc<Health>,
    pub(super) room: Arc<Room>,
    pub(super) status: Arc<Mutex<Status>>,
    pub(super) events: broadcast::Sender<SessionEvent>,
}

impl Keeper {
    /// Runs until `inbox` yields `None`, the order to close, or has no sender left.
    pub(super) async fn run(self, network: &dyn Network, mut inbox: mpsc::UnboundedReceiver<Option<NewTask>>) {
        let board = Rc::<Board>::default();
        let mut dialer = Dialer::new(network, &self.servers, &self.health, self.config.session_timeout);
        // Not a `LocalSet`: to wake a task of that from a thread that is ending aborts the process.
        let mut tasks = FuturesUnordered::new();
        tasks.push(self.keep_open(&mut dialer, &board).boxed_local());
        for round in (0..ROUNDS).cycle() {
            if round == ROUNDS - 1 {
                while tasks.next().now_or_never().flatten().is_some() {}
                board.open.borrow().iter().for_each(|link| link.send_outbox());
                tokio::task::yield_now().await;
            }
            tokio::select! {
                biased;
                () = board.poll_link(Link::deliver) => {}
                task = inbox.recv() => {
                    let Some(task) = task.flatten() else { break };
                    let task = AssertUnwindSafe(task(Links { board: board.clone(), seen: 0 })).catch_unwind();
                    tasks.push(task.map(|outcome| outcome.unwrap_or_else(|_| board.broken.notify_waiters())).boxed_local());
                }
                _ = tasks.next() => {}
                () = board.poll_link(Link::send_outbox_when_due) => {}
            }
        }

        // The holds end first, then the tasks and their requests, and then the session.
        self.status.lock().closing = true;
        board.post(Err(Error::Closed));
        let link = board.open.take().inspect(|link| link.end(LossReason::Closed));
        drop((tasks, inbox));
        let until = Moment::now() + self.config.connect_timeout;
        if let Some(link) = link {
            link.close(&mut dialer).await;
        }
        self.announce(SessionEvent::Closed, None);
        if let Some(chore) = board.after_close.take().and_then(|find_chore| find_chore()) {
            self.do_chore(chore, &mut dialer, until).await;
        }
    }

    /// Runs `chore` in a new session, so that no lock has to wait for it. It is dropped at `until`.
    async fn do_chore(&self, chore: Chore, dialer: &mut Dialer<'_>, until: Moment) {
        let Some(Ok(handshake)) = local_timeout(until.since(Moment::now()), dialer.open()).await else { return };
        let link = Link::new(self, handshake, 0);
        let work = local_timeout(until.since(Moment::now()), chore(link.clone()));
        unless(self.stay_attached(&link, dialer), work).await;
        link.end(LossReason::Closed);
        link.close(dialer).await;
    }

    async fn keep_open(&self, dialer: &mut Dialer<'_>, board: &Board) {
        loop {
            if let Err(error) = self.one_session(dialer, board).await {
                board.post(Err(error.clone()));
                log!(warn, %error, "cannot open a session");
                // A session whose chroot could not be made.
                if let Some(link) = board.open.take() {
                    link.close(dialer).await;
                }
                if local_timeout(REFUSAL_PAUSE, self.servers.replaced()).await.is_some() {
                    self.health.forget_attempts();
                }
                // Callers wait for the next answer, which may be another one, or none.
                board.post(Ok(None));
            }
        }
    }

    async fn one_session(&self, dialer: &mut Dialer<'_>, board: &Board) -> Result<(), Error> {
        let handshake = dialer.open().await?;
        let link = Link::new(self, handshake, board.connections.get());
        let _count = scopeguard::guard(&link, |link| board.connections.set(link.disconnects() + 1));
        board.open.replace(Some(link.clone()));
        let (asked, granted) = (self.config.session_timeout, link.timeout());
        if granted.as_millis() < asked.as_millis() {
            log!(warn, ?asked, ?granted, "the server's maxSessionTimeout has shortened the session timeout");
        }
        let serve = async {
            if self.config.create_chroot && !link.chroot.is_empty() && link.stat("/").await == Ok(None) {
                link.make_path("/", Mode::Persistent, false).await?;
            }
            board.post(Ok(Some(link.clone())));
            self.announce(SessionEvent::Connected { session_id: link.session_id() }, Some(&link));
            unless(board.broken.notified(), link.maintain()).await;
            Ok(())
        };
        let expired = tokio::select! {
            biased;
            () = self.stay_attached(&link, dialer) => true,
            outcome = serve => outcome.map(|()| false)?,
        };
        link.end(LossReason::SessionExpired);
        board.post(Ok(None));
        if self.is_announced() {
            crate::telemetry::count_session_renewal();
            self.announce(SessionEvent::Expired, None);
        }
        if !expired {
            link.close(dialer).await;
        }
        board.open.take();
        Ok(())
    }

    /// Gives the session one connection after the other. Returns when the session is over.
    async fn stay_attached(&self, link: &Link, dialer: &mut Dialer<'_>) {
        loop {
            let reconnected = async {
                link.connected().await;
                if self.is_announced() && !self.status.lock().connected {
                    self.announce(SessionEvent::Reconnected, Some(link));
                }
                std::future::pending().await
            };
            let parting = tokio::select! {
                biased;
                parting = link.keep_connection() => parting,
                never = reconnected => never,
            };
            if self.status.lock().connected {
                self.announce(SessionEvent::Disconnected, Some(link));
            }
            if parting == Parting::Silence {
                dialer.shun_last();
            }
            let Some(handshake) = dialer.attach(link.resume()).await else { return };
            link.adopt(handshake);
        }
    }

    fn is_announced(&self) -> bool {
        self.status.lock().session.is_some()
    }

    fn announce(&self, event: SessionEvent, link: Option<&Link>) {
        {
            let mut status = self.status.lock();
            status.session = link.map(|link| (link.session_id(), link.timeout()));
            status.connected = link.is_some() && event != SessionEvent::Disconnected;
        }
        log!(info, ?event, servers = %self.servers, "session changed");
        let _ = self.events.send(event);
    }
}
