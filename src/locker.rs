//! The entry point: a connection that hands out recipes.

use std::sync::Arc;
use std::time::Duration;

use futures_util::Stream;

use crate::builder::Builder;
use crate::error::Error;
use crate::lock::{Hold, Participant};
use crate::queue::{Dialect, Queues};
use crate::recipe::{
    Cluster, Controller, Election, MultiLock, Mutex, ReentrantMultiLock, ReentrantMutex, RwLock, Semaphore, SharedCount,
};
use crate::session::{LockerState, SessionEvent};

/// A connection to ZooKeeper that hands out locks. Make one per process, and clone it.
///
/// It outlives its sessions: after an expiry it opens a new one, the old one's holds are lost, and
/// waiters queue again. It runs on a thread of its own, so it works under any async runtime, and
/// busy tasks cannot starve it. Recipes and guards keep it open; [`close`](Self::close), or dropping
/// the last of them, ends it.
///
/// Making a recipe does no I/O. It only checks the path, and fails with [`Error::InvalidInput`].
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let zk = zklock_testcontainers::ZooKeeper::start()?;
/// # let servers = zk.connect_string();
/// let locker = zklock::Locker::connect(&servers).await?;
/// locker.mutex("/accounts/42")?.with_lock(|hold| async move { println!("{}", hold.token()) }).await?;
/// locker.close().await;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Locker {
    pub(crate) queues: Arc<Queues>,
    pub(crate) dialect: Dialect,
}

impl Locker {
    /// Connects with the default settings. `servers` is like `zk1:2181,zk2:2181/chroot`.
    ///
    /// # Errors
    ///
    /// As [`Builder::connect`].
    pub async fn connect(servers: &str) -> Result<Self, Error> {
        Self::builder().connect(servers).await
    }

    /// Starts from the default settings.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// The exclusive lock at `path`.
    pub fn mutex(&self, path: &str) -> Result<Mutex, Error> {
        Mutex::new(self.queues.clone(), path, self.dialect)
    }

    /// The exclusive lock at `path`, with re-entry.
    pub fn reentrant_mutex(&self, path: &str) -> Result<ReentrantMutex, Error> {
        self.mutex(path).map(ReentrantMutex::new)
    }

    /// The read/write lock at `path`.
    pub fn rwlock(&self, path: &str) -> Result<RwLock, Error> {
        RwLock::new(self.queues.clone(), path, self.dialect)
    }

    /// The mutexes at `paths`, as one. Order and duplicates do not matter; there must be at least one.
    pub fn multi_lock(&self, paths: impl IntoIterator<Item: AsRef<str>>) -> Result<MultiLock, Error> {
        MultiLock::new(self.queues.clone(), paths, self.dialect)
    }

    /// The same, with re-entry.
    pub fn reentrant_multi_lock(
        &self,
        paths: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<ReentrantMultiLock, Error> {
        self.multi_lock(paths).map(ReentrantMultiLock::new)
    }

    /// The semaphore at `path`, with `limit` permits. That must be at least one.
    pub fn semaphore(&self, path: &str, limit: usize) -> Result<Semaphore, Error> {
        Semaphore::fixed(self.queues.clone(), path, limit)
    }

    /// The semaphore at `path`, with as many permits as `count` says at the time. The count's path
    /// must lie outside `path`.
    pub fn semaphore_with_count(&self, path: &str, count: &SharedCount) -> Result<Semaphore, Error> {
        Semaphore::shared(self.queues.clone(), path, count)
    }

    /// The shared count at `path`. If the node is missing when it is first needed, it starts at `seed`.
    pub fn shared_count(&self, path: &str, seed: i32) -> Result<SharedCount, Error> {
        SharedCount::new(self.queues.clone(), path, seed)
    }

    /// The leader election at `path`.
    pub fn election(&self, path: &str) -> Result<Election, Error> {
        Election::new(self.queues.clone(), path, self.dialect)
    }

    /// The brokers and controller under `root`, which may be `/`.
    pub fn cluster(&self, root: &str) -> Result<Cluster, Error> {
        Cluster::new(self.queues.clone(), root)
    }

    /// A candidate for controller of the [`cluster`](Self::cluster) at `/`. The id must not be negative.
    pub fn controller(&self, broker_id: i32) -> Result<Controller, Error> {
        self.cluster("/")?.controller(broker_id)
    }

    /// Records that a run begins under `hold`, unless one on that path began less than `period` ago, in any process.
    ///
    /// A lock alone keeps runs from overlapping. This keeps a short job from running once on each host that starts
    /// it at about the same time. Both times are by the servers' clock, and only runs that call this count.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let zk = zklock_testcontainers::ZooKeeper::start()?;
    /// # let locker = zklock::Locker::connect(&zk.connect_string()).await?;
    /// let (report, period) = (locker.mutex("/jobs/report")?, std::time::Duration::from_secs(600));
    /// let guard = report.lock().await?;
    /// locker.start_cooldown(&guard, period).await?;
    /// guard.unlock().await?;
    ///
    /// let guard = report.lock().await?;
    /// assert!(matches!(locker.start_cooldown(&guard, period).await, Err(zklock::Error::CoolingDown { .. })));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::CoolingDown`] if it is too early, [`Error::Lost`], [`Error::PermissionDenied`], [`Error::Unreachable`],
    /// or [`Error::InvalidInput`] for a multi-lock's hold or another locker's.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped or no server answers, the run may have been recorded.
    pub async fn start_cooldown(&self, hold: &Hold, period: Duration) -> Result<(), Error> {
        crate::recipe::start_cooldown(&self.queues, hold, period).await
    }

    /// Who holds and who waits at `path`, in queue order, whichever recipe or client they use. A
    /// missing path has none. Cancel safe.
    ///
    /// # Errors
    ///
    /// [`Error::PermissionDenied`], [`Error::InvalidInput`], or [`Error::Unreachable`] after the
    /// connect timeout.
    pub async fn participants(&self, path: &str) -> Result<Vec<Participant>, Error> {
        self.queues.participants(&self.queues.lock_id(path)?.path).await
    }

    /// The [`participants`](Self::participants) now, and again whenever they differ. Changes in quick
    /// succession may show as one. It goes on after an error item or a new session, and ends when
    /// the locker closes. Waiting for an item is cancel safe.
    ///
    /// Every change reads the whole queue again, so this is for a display, not for every waiter.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] for a bad path. An item can be [`Error::PermissionDenied`].
    pub fn observe_participants(
        &self,
        path: &str,
    ) -> Result<impl Stream<Item = Result<Vec<Participant>, Error>> + Send + Unpin + use<>, Error> {
        crate::recipe::observe_participants(&self.queues, path)
    }

    /// Asks a participant to let go, as Curator's `Revoker` does. It hears of that through
    /// [`Hold::revoked`](crate::Hold::revoked), and may ignore it. False if it has gone already.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] for a latch's or a controller's node, and those of [`participants`](Self::participants).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the request may or may not be made.
    pub async fn revoke(&self, participant: &Participant) -> Result<bool, Error> {
        self.queues.revoke(participant).await
    }

    /// Breaks a lock by deleting a participant's node. False if it has gone already.
    ///
    /// This gives up exclusion: the next holder can start before the evicted one hears of it, and a
    /// Curator holder never hears. Only fencing tokens protect the resource then.
    ///
    /// # Errors
    ///
    /// As [`participants`](Self::participants).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the node may or may not be deleted.
    pub async fn evict(&self, participant: &Participant) -> Result<bool, Error> {
        self.queues.evict(participant).await
    }

    /// The changes in this locker's session from now on. A reader that falls behind by more than 64
    /// misses the oldest. The stream does not keep the locker open, and ends when it closes.
    pub fn events(&self) -> impl Stream<Item = SessionEvent> + Send + Unpin + use<> {
        self.queues.session.events()
    }

    /// Whether it can reach its servers now. No I/O.
    pub fn state(&self) -> LockerState {
        self.queues.session.state()
    }

    /// The id of the current session, or `None` between sessions.
    pub fn session_id(&self) -> Option<i64> {
        self.queues.session.status().session.map(|(id, _)| id)
    }

    /// The session timeout that the server granted, or `None` between sessions.
    pub fn session_timeout(&self) -> Option<Duration> {
        self.queues.session.status().session.map(|(_, timeout)| timeout)
    }

    /// Ends every hold and wait of this locker and its clones, then its session, which frees its
    /// locks at once. Later calls fail with [`Error::Closed`].
    ///
    /// It then removes the [locker nodes](Builder::keep_locker_nodes) that it no longer needs. It waits for the server
    /// for at most the connect timeout in all. If the future is dropped after its first poll, closing goes on.
    pub async fn close(&self) {
        self.queues.session.close(self.queues.session.config.connect_timeout).await;
    }
}
