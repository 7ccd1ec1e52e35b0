//! The entry point for threads.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::cancel::iterate;
use super::{
    Cluster, Controller, Election, MultiLock, Mutex, ReentrantMultiLock, ReentrantMutex, RwLock, Semaphore, SharedCount,
};
use crate::builder::Builder;
use crate::error::Error;
use crate::lock::{Hold, Participant};
use crate::queue::Deadlock;
use crate::recipe::{Survey, Unused};
use crate::session::{LockerState, SessionEvent};
use crate::time::block_on;

/// The blocking form of [`zklock::Locker`](crate::Locker), whose docs apply to each method here,
/// errors included.
///
/// For other settings, use [`Builder::connect_blocking`]. To share one session with async code,
/// convert an async locker with `from`. Dropping the last clone, recipe or guard waits up to a
/// second for the session to close.
#[derive(Debug, Clone)]
pub struct Locker(pub(super) crate::Locker);

impl From<crate::Locker> for Locker {
    fn from(locker: crate::Locker) -> Self {
        locker.queues.session.lingers.store(true, Ordering::Relaxed);
        Self(locker)
    }
}

impl Builder {
    /// As [`connect`](Self::connect), for threads.
    ///
    /// # Errors
    ///
    /// As [`connect`](Self::connect).
    pub fn connect_blocking(self, servers: &str) -> Result<Locker, Error> {
        block_on(self.connect(servers)).map(Locker::from)
    }
}

impl Locker {
    /// Connects with the default settings. `servers` is like `zk1:2181,zk2:2181/chroot`.
    pub fn connect(servers: &str) -> Result<Self, Error> {
        Builder::default().connect_blocking(servers)
    }

    /// The exclusive lock at `path`.
    pub fn mutex(&self, path: &str) -> Result<Mutex, Error> {
        self.0.mutex(path).map(Mutex)
    }

    /// The exclusive lock at `path`, with re-entry per thread.
    pub fn reentrant_mutex(&self, path: &str) -> Result<ReentrantMutex, Error> {
        self.0.reentrant_mutex(path).map(ReentrantMutex)
    }

    /// The read/write lock at `path`.
    pub fn rwlock(&self, path: &str) -> Result<RwLock, Error> {
        self.0.rwlock(path).map(RwLock::new)
    }

    /// The mutexes at `paths`, as one.
    pub fn multi_lock(&self, paths: impl IntoIterator<Item: AsRef<str>>) -> Result<MultiLock, Error> {
        self.0.multi_lock(paths).map(MultiLock)
    }

    /// The same, with re-entry per thread.
    pub fn reentrant_multi_lock(
        &self,
        paths: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<ReentrantMultiLock, Error> {
        self.0.reentrant_multi_lock(paths).map(ReentrantMultiLock)
    }

    /// The semaphore at `path`, with `limit` permits.
    pub fn semaphore(&self, path: &str, limit: usize) -> Result<Semaphore, Error> {
        self.0.semaphore(path, limit).map(Semaphore)
    }

    /// The semaphore at `path`, with as many permits as `count` says at the time.
    pub fn semaphore_with_count(&self, path: &str, count: &SharedCount) -> Result<Semaphore, Error> {
        self.0.semaphore_with_count(path, &count.0).map(Semaphore)
    }

    /// The shared count at `path`, which starts at `seed`.
    pub fn shared_count(&self, path: &str, seed: i32) -> Result<SharedCount, Error> {
        self.0.shared_count(path, seed).map(SharedCount)
    }

    /// The leader election at `path`.
    pub fn election(&self, path: &str) -> Result<Election, Error> {
        self.0.election(path).map(Election)
    }

    /// The brokers and controller under `root`, which may be `/`.
    pub fn cluster(&self, root: &str) -> Result<Cluster, Error> {
        self.0.cluster(root).map(Cluster)
    }

    /// A candidate for controller of the cluster at `/`.
    pub fn controller(&self, broker_id: i32) -> Result<Controller, Error> {
        self.cluster("/")?.controller(broker_id)
    }

    /// Records that a run begins under `hold`, unless one on that path began less than `period` ago.
    pub fn start_cooldown(&self, hold: &Hold, period: Duration) -> Result<(), Error> {
        block_on(self.0.start_cooldown(hold, period))
    }

    /// Who holds and who waits at `path`, in queue order.
    pub fn participants(&self, path: &str) -> Result<Vec<Participant>, Error> {
        block_on(self.0.participants(path))
    }

    /// The same now, and whenever it differs. Each step parks the thread.
    pub fn observe_participants(
        &self,
        path: &str,
    ) -> Result<impl Iterator<Item = Result<Vec<Participant>, Error>> + Send + use<>, Error> {
        self.0.observe_participants(path).map(iterate)
    }

    /// Asks a participant to let go. False if it has gone already.
    pub fn revoke(&self, participant: &Participant) -> Result<bool, Error> {
        block_on(self.0.revoke(participant))
    }

    /// Breaks a lock by deleting a participant's node. False if it has gone already.
    pub fn evict(&self, participant: &Participant) -> Result<bool, Error> {
        block_on(self.0.evict(participant))
    }

    /// Every lock in use at or under `root`.
    pub fn survey(&self, root: &str) -> Result<Survey, Error> {
        block_on(self.0.survey(root))
    }

    /// The cycles of waits in which any of `participants` holds a lock.
    pub fn deadlocks(&self, participants: &[Participant]) -> Result<Vec<Deadlock>, Error> {
        block_on(self.0.deadlocks(participants))
    }

    /// Finds the nodes below `root` that are locker nodes which nobody uses now, and stamps that have run out.
    pub fn find_unused(&self, root: &str, progress: impl FnMut(usize)) -> Result<Unused, Error> {
        block_on(self.0.find_unused(root, progress))
    }

    /// The same, and also any other directory that has been emptied.
    pub fn find_emptied(&self, root: &str, progress: impl FnMut(usize)) -> Result<Unused, Error> {
        block_on(self.0.find_emptied(root, progress))
    }

    /// Deletes those of the `unused` nodes that have not changed, and returns how many.
    pub fn prune(&self, unused: &mut Unused, progress: impl FnMut(usize)) -> Result<usize, Error> {
        block_on(self.0.prune(unused, progress))
    }

    /// The changes in this locker's session from now on. Each step parks the thread.
    pub fn events(&self) -> impl Iterator<Item = SessionEvent> + Send + use<> {
        iterate(self.0.events())
    }

    /// Whether it can reach its servers now.
    pub fn state(&self) -> LockerState {
        self.0.state()
    }

    /// The id of the current session, or `None` between sessions.
    pub fn session_id(&self) -> Option<i64> {
        self.0.session_id()
    }

    /// The session timeout that the server granted, or `None` between sessions.
    pub fn session_timeout(&self) -> Option<Duration> {
        self.0.session_timeout()
    }

    /// Ends every hold and wait of this locker and its clones, then its session.
    pub fn close(&self) {
        block_on(self.0.close());
    }
}
