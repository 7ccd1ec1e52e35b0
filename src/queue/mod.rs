//! The one protocol: create an ephemeral sequential node under the locker node, wait for the nodes
//! before it, hold, delete. A recipe only picks a [`Kind`] of node and a [`Rule`].
//!
//! # Words
//!
//! - The *locker node* is the node at a lock's path. Its children are the queue.
//! - A *contender* is anyone's ephemeral sequential node in a queue, holding or waiting. Its *turn* has come when no
//!   earlier one conflicts with it.
//! - A *line* is one locker's contenders at one path, and the state machine that runs them. Each of them is a *member*.
//! - An *update* is one pass of a line: it takes in commands, replies and events, and then decides.
//! - A *hold* is one grant, which can be checked and can be lost. A *guard* owns a hold, and releases it.
//! - A *zxid* is the id of a ZooKeeper transaction. A node's `czxid` is that of the one that created it, and is its
//!   fencing token.
//! - A *multi* is a ZooKeeper request of several steps. Its writes succeed or fail together.
//! - A *permit* is one share of a semaphore. Curator calls it a lease, so its node is under `leases/`. The *turnstile*
//!   is the mutex that a semaphore's callers pass through.
//! - A *seat* is an ephemeral node with a fixed name, such as a controller's. A *claim* is an attempt to take it, and
//!   its *epoch* is how many holders it has had.
//! - A *standing watch* fires again and again. ZooKeeper calls it persistent, or recursive if it covers a tree.
//! - `T` is the session timeout that the server granted.
//!
//! # What threads share
//!
//! Callers on other threads send the session thread tasks and commands. Besides those, they share with it:
//!
//! - Through atomics: each hold's state and the session's lease, so that `check()` never blocks; the locker's room for
//!   nodes; a semaphore's limit; and whether a path's waiters have a holder to wait for.
//! - Through a mutex each: a path's inbox; how far a claim has got; a cached mutex's callers and node, so that a turn
//!   never involves the session thread; the register of idle locker nodes; the nodes to unmark; a presence's latest
//!   data; and the latest tree that a reader has not taken.
//! - Through both: the session's id and state, when a server last answered, and what the last attempts to connect met.

mod cache;
mod claim;
mod data;
mod deadlock;
mod guess;
mod inbox;
mod line;
mod listing;
pub(crate) mod node;
mod owner;
mod participants;
mod repair;
mod rivals;
pub(crate) mod sweep;
mod ticket;

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub(crate) use claim::{Claimant, Seat, mzxid};
pub(crate) use data::{Data, revocation_in};
pub use deadlock::Deadlock;
pub(crate) use deadlock::Detector;
#[cfg(fuzzing)]
pub(crate) use deadlock::fuzz_note;
use futures_util::TryFutureExt;
use futures_util::future::{Either, try_join_all};
pub(crate) use guess::{Guess, Guessed};
use inbox::{Inboxes, Request};
pub(crate) use inbox::{PermitCall, Rule};
use line::Line;
pub(crate) use listing::{Listing, PERMITS, TURNSTILE};
pub use node::Dialect;
pub(crate) use node::Kind;
pub(crate) use owner::{NodeOwner, Want};
use parking_lot::Mutex;
pub(crate) use participants::describe;
pub(crate) use sweep::Upkeep;
use sweep::{Role, Sweeper};
use ticket::{Held, Kept, Ticket};
pub(crate) use ticket::{Joined, confirm};
use tokio::sync::oneshot;
use tracing::Instrument;

use crate::error::Error;
use crate::lock::{ClientId, Guard, LockId, Wait};
use crate::session::{Session, Share, path};
use crate::telemetry::Waiting;
use crate::time::Moment;
use crate::user_code::contain;

/// The data by which Curator asks a holder to let go.
pub(crate) const REVOKE: &[u8] = b"__REVOKE__";
/// How a contender of ours starts its node's data once it has seen that request. Its own data follows.
const REVOKED: &[u8] = b"__REVOKE__:";

/// All the queues of one locker. Whoever holds this keeps its session open.
pub(crate) struct Queues {
    pub(crate) session: Session,
    pub(crate) client: ClientId,
    inboxes: Arc<Inboxes>,
    sweeper: Arc<Sweeper>,
    caches: cache::Caches,
    next_id: AtomicU64,
    /// The paths of the presences that have a fixed name.
    pub(crate) presences: Mutex<HashSet<String>>,
    /// The node under which the library keeps what belongs to no lock's queue.
    pub(crate) bookkeeping: String,
    detector: Option<Detector>,
}

impl Queues {
    pub(crate) fn new(session: Session, bookkeeping: String, detector: Option<Detector>, upkeep: Upkeep) -> Arc<Self> {
        let (client, inboxes) = (session.client, Arc::<Inboxes>::default());
        let (caches, next_id, presences) = Default::default();
        let sweeper = Arc::new(Sweeper::new(inboxes.clone(), upkeep));
        let task = sweeper.clone();
        session.spawn(|links| task.run(links));
        Arc::new(Self { session, client, inboxes, sweeper, caches, next_id, presences, bookkeeping, detector })
    }

    /// Checks the path of a lock.
    pub(crate) fn lock_id(&self, path: &str) -> Result<LockId, Error> {
        path::validate(&self.session.servers.chroot, path)?;
        if path == "/" {
            return Err(Error::invalid("path \"/\"", "a lock needs a node of its own, such as /locks/name"));
        }
        Ok(self.client.lock(path))
    }

    /// Runs all of one acquisition under one deadline. `path` is the one that the caller knows.
    pub(crate) async fn within<T, F>(
        self: &Arc<Self>,
        path: &str,
        wait: Wait,
        acquire: impl FnOnce(Attempt) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        self.session.check_caller(path)?;
        let (patient, detects) = (wait != Wait::Never, wait.is_endless());
        let attempt =
            Attempt { queues: self.clone(), patient, detects, role: Some(Role::Lock), progress: Arc::default() };
        let span = contain(|| tracing::debug_span!("acquire", path)).unwrap_or_else(tracing::Span::none);
        let work = acquire(attempt.clone()).instrument(span);
        let waiting = Waiting::start(self.session.clock);
        tokio::pin!(work);
        let outcome = match wait {
            Wait::Forever => return waiting.finish(work.await),
            Wait::Never => Box::pin(self.session.while_advancing(&mut work, || attempt.last_step())).await,
            Wait::For(limit) => Box::pin(self.session.clock.timeout(limit, &mut work)).await.ok_or(limit),
        };
        waiting.finish(match outcome {
            Ok(Err(Error::Busy { .. })) => Err(Error::busy(path)),
            Ok(outcome) => outcome,
            Err(_) if attempt.is_blocked() && self.session.status().connected => Err(Error::busy(path)),
            Err(waited) => Err(self.session.unreachable(path, waited)),
        })
    }

    /// One node's part of the locker's room. Cached nodes that are idle make way for it.
    pub(crate) fn share(&self, path: &str) -> Result<Share, Error> {
        self.session.room.share(path).or_else(|_| {
            self.caches.give_up_idle();
            self.session.room.share(path)
        })
    }

    /// Has the waiters at `path` look at their rule again, after its limit has changed.
    pub(crate) fn reconsider(&self, path: &str) {
        self.inboxes.wake(path);
    }
}

impl fmt::Debug for Queues {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.session.servers, self.session.servers.chroot)
    }
}

/// Gives back the memory of a map by path, after a burst of locks has passed.
fn shrink_if_sparse<T>(map: &mut HashMap<Arc<str>, T>) {
    if map.capacity() > 64.max(8 * map.len()) {
        map.shrink_to_fit();
    }
}

/// One call's way through one or more queues.
#[derive(Clone)]
pub(crate) struct Attempt {
    queues: Arc<Queues>,
    /// Whether it waits for holders.
    pub(crate) patient: bool,
    /// Whether it takes part in deadlock detection, if its locker does.
    detects: bool,
    /// What the locker nodes of its queues are to the sweeper, if anything.
    role: Option<Role>,
    progress: Arc<Mutex<Progress>>,
}

/// How far an attempt has got.
#[derive(Default)]
struct Progress {
    /// The path of the queue that it waits in.
    at: Option<Arc<str>>,
    /// For a claim, whether someone else has the seat.
    seat_taken: bool,
    /// When it was last granted one of the nodes that it needs.
    advanced: Moment,
}

impl Attempt {
    fn is_blocked(&self) -> bool {
        let progress = self.progress.lock();
        progress.seat_taken
            || progress
                .at
                .as_ref()
                .and_then(|path| self.queues.inboxes.get(path))
                .is_some_and(|inbox| inbox.is_blocked())
    }

    /// When it last got further. `None` if it waits for a holder, and not for the servers.
    fn last_step(&self) -> Option<Moment> {
        (!self.is_blocked()).then(|| self.progress.lock().advanced)
    }

    pub(crate) fn patiently(&self) -> Self {
        Self { patient: true, ..self.clone() }
    }

    pub(crate) fn without_detection(&self) -> Self {
        Self { detects: false, ..self.clone() }
    }

    /// For the queues under a semaphore's node.
    pub(crate) fn in_semaphore(self) -> Self {
        Self { role: Some(Role::Semaphore), ..self }
    }

    /// For a queue that is in use for good, whoever is in it. The sweeper does not hear of its node.
    pub(crate) fn keeping_node(self) -> Self {
        Self { role: None, ..self }
    }

    /// `None` stands for the servers.
    fn wait_at(&self, path: Option<&Arc<str>>) {
        self.progress.lock().at = path.cloned();
    }

    /// Notes that it has been granted one of the nodes that it needs.
    fn advance(&self) {
        *self.progress.lock() = Progress { advanced: self.queues.session.clock.now(), ..Progress::default() };
    }

    /// Waits until no earlier node conflicts with ours.
    pub(crate) fn take_turn(
        &self,
        path: &Arc<str>,
        kind: Kind,
        data: &Data,
    ) -> impl Future<Output = Result<Guard, Error>> {
        self.hold_node(path, kind, data).map_ok(Held::into_guard)
    }

    /// The same from a `place` that it has already. The guard may have been lost since its grant.
    pub(crate) async fn await_turn(&self, place: Joined) -> Result<Guard, Error> {
        self.await_node(place).await.map(Held::into_guard)
    }

    /// Waits for each of `places`, which are in one queue.
    pub(crate) async fn await_all(&self, places: Vec<Joined>) -> Result<Vec<Guard>, Error> {
        self.wait_at(places.first().map(|place| &place.ticket.path));
        try_join_all(places.into_iter().map(Joined::granted)).await
    }

    async fn hold_node(&self, path: &Arc<str>, kind: Kind, data: &Data) -> Result<Held, Error> {
        loop {
            let held = self.await_node(self.join(path, kind, data, Rule::Turn)?).await?;
            mark!("a grant is lost before its caller runs", held.hold.check().is_err());
            // The caller may have been paused since the grant.
            if held.hold.check().is_ok() {
                return Ok(held);
            }
        }
    }

    fn await_node(&self, place: Joined) -> impl Future<Output = Result<Held, Error>> {
        self.wait_at(Some(&place.ticket.path));
        let held = match self.queues.detector.as_ref().filter(|_| self.detects) {
            Some(detector) => Either::Left(Box::pin(deadlock::held(place, detector))),
            None => Either::Right(place.held()),
        };
        held.inspect_ok(|_| self.advance())
    }

    /// Takes a place in the queue at `path`, before this returns.
    pub(crate) fn join(&self, path: &Arc<str>, kind: Kind, data: &Data, rule: Rule) -> Result<Joined, Error> {
        self.wait_at(Some(path));
        self.join_with(path, kind, data, rule, None)
    }

    fn join_with(
        &self,
        path: &Arc<str>,
        kind: Kind,
        data: &Data,
        rule: Rule,
        guess: Option<oneshot::Sender<()>>,
    ) -> Result<Joined, Error> {
        let queues = &self.queues;
        let share = queues.share(path)?;
        let id = queues.next_id.fetch_add(1, Ordering::Relaxed);
        let (reply, answer) = oneshot::channel();
        let (data, patient, role) = (data.clone(), self.patient, self.role);
        let request = Request { kind, data, rule, patient, role, guess, reply: Some(reply) };
        if let Some(opened) = queues.inboxes.join(path, id, request) {
            let (client, sweeper) = (queues.client, queues.sweeper.clone());
            queues.session.spawn(move |mut links| {
                // It is made outside the future, which would otherwise keep room for these arguments too.
                let mut line = Line::new(opened, client, sweeper);
                async move { line.run(&mut links).await }
            });
        }
        Ok(Joined {
            ticket: Ticket { queues: queues.clone(), path: path.clone(), id, kind, share: Some(share) },
            answer,
        })
    }
}
