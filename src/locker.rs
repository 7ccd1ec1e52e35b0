//! The entry point: a connection that hands out recipes.

use std::sync::Arc;
use std::time::Duration;

use crate::blocking::also_blocking;
use crate::builder::Builder;
use crate::data::Updates;
use crate::error::Error;
use crate::lock::{Lock, Reentrant, ReentrantMutex};
use crate::queue::{Dialect, Queues};
use crate::recipe::{
    Cluster, Controller, Election, MultiLock, MultiLockRecipe, Mutex, MutexRecipe, ReentrantMultiLock, RwLock,
    Semaphore, SemaphoreRecipe, SharedCount,
};
use crate::session::{LockerState, Servers, SessionEvent};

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
///
/// # Logs
///
/// The library logs through `tracing`, under targets that start with `zklock`. These are the main events. For the
/// feature `metrics`, see docs/runbook.md.
///
/// | name | level | fields |
/// |---|---|---|
/// | span `acquire` | debug | `path` |
/// | `queued`, `waiting` | debug | `path`, and `node` or `behind` |
/// | `granted`, `released` | debug | `path`, `token` |
/// | `lost` | warn | `path`, `token`, `reason` |
/// | `deadlock` | warn | `path`, `error` |
/// | `session changed` | info | `event`, `servers` |
/// | `leaving a silent server` | warn | `session`, `waited` |
/// | `the server's maxSessionTimeout has shortened the session timeout` | warn | `asked`, `granted` |
/// | `idle locker nodes stay, and may pile up`, once | warn | `error` |
/// | `cannot connect to any server`, once per session timeout | warn | `servers`, `waited`, `cause` |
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
}

also_blocking!(
    /// Locks and elections, and the session.
    impl Locker {
        /// The exclusive lock at `path`.
        pub fn mutex(&self, path: &str) -> Result<Mutex, Error> {
            MutexRecipe::new(self.queues.clone(), path, self.dialect.mutex()).map(Lock)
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
            MultiLockRecipe::new(self.queues.clone(), paths, self.dialect.mutex()).map(Lock)
        }

        /// The same, with re-entry.
        pub fn reentrant_multi_lock(
            &self,
            paths: impl IntoIterator<Item: AsRef<str>>,
        ) -> Result<ReentrantMultiLock, Error> {
            self.multi_lock(paths).map(|lock| Reentrant(lock.0))
        }

        /// The semaphore at `path`, with `limit` permits. That must be at least one.
        pub fn semaphore(&self, path: &str, limit: usize) -> Result<Semaphore, Error> {
            SemaphoreRecipe::fixed(self.queues.clone(), path, limit).map(Lock)
        }

        /// The semaphore at `path`, with as many permits as `count` says at the time. The count's path
        /// must lie outside `path`.
        pub fn semaphore_with_count(&self, path: &str, count: &SharedCount) -> Result<Semaphore, Error> {
            SemaphoreRecipe::shared(self.queues.clone(), path, count).map(Lock)
        }

        /// The shared count at `path`. If the node is missing when it is first needed, it starts at `seed`.
        pub fn shared_count(&self, path: &str, seed: i32) -> Result<SharedCount, Error> {
            SharedCount::new(self.queues.clone(), path, seed)
        }

        /// The leader election at `path`.
        pub fn election(&self, path: &str) -> Result<Election, Error> {
            Election::at(self.queues.clone(), path, self.dialect)
        }

        /// The brokers and controller under `root`, which may be `/`.
        pub fn cluster(&self, root: &str) -> Result<Cluster, Error> {
            Cluster::new(self.queues.clone(), root)
        }

        /// A candidate for controller of the [`cluster`](Self::cluster) at `/`. The id must not be negative.
        pub fn controller(&self, broker_id: i32) -> Result<Controller, Error> {
            self.cluster("/")?.controller(broker_id)
        }

        /// The changes in this locker's session from now on. A reader that falls behind by more than 64
        /// misses the oldest. The stream does not keep the locker open, and ends when it closes.
        pub fn events(&self) -> Updates<SessionEvent> {
            Updates::new(self.queues.session.events())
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

        /// Replaces the servers of this locker and its clones. `servers` is a connect string for the same ensemble, with the same
        /// chroot. Another ZooKeeper knows neither this locker's session nor the other holders of its locks.
        ///
        /// The session and its holds stay, and so does the present connection until it ends. If the list has
        /// changed, the servers that the ensemble has announced so far are no longer tried. No I/O.
        ///
        /// # Errors
        ///
        /// [`Error::InvalidInput`] for a bad connect string or another chroot, and [`Error::Closed`].
        pub fn set_servers(&self, servers: &str) -> Result<(), Error> {
            self.queues.session.set_servers(Servers::parse(servers)?)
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
);
