//! The read/write lock: a writer waits for every earlier node, a reader for every earlier writer.

use std::sync::Arc;

use super::mutex::MutexRecipe;
use crate::blocking::{self, Blocking, also_blocking};
use crate::error::Error;
use crate::lock::reentry::{Access, Owner, revalidate};
use crate::lock::{Guard, Lock, LockId, Participant, Recipe, Reentrant, Wait, acquire};
use crate::queue::{Attempt, Dialect, Queues, Rule};

/// A fair, reentrant read/write lock. It shares a path with Curator's `InterProcessReadWriteLock`.
///
/// Grants follow the queue, and neighbouring readers hold together. Re-entry follows the rules of
/// [`Reentrant`].
///
/// To downgrade, take the read lock while holding the write lock, then drop the write guard: no
/// writer gets in between, and the token stays. An upgrade would wait for itself, so it fails at
/// once with [`Error::Deadlock`].
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let zk = zklock_testcontainers::ZooKeeper::start()?;
/// # let locker = zklock::Locker::connect(&zk.connect_string()).await?;
/// let catalog = locker.rwlock("/catalog")?;
/// catalog.read().with_lock(|_| async { println!("reading") }).await?;
///
/// catalog.write().plain().lock().await?.unlock().await?;
///
/// let owner = zklock::Owner::new();
/// let writing = catalog.write().lock(&owner).await?;
/// let reading = catalog.read().lock(&owner).await?;
/// writing.unlock().await?;
/// reading.check()?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct RwLock {
    /// They are kept wrapped, so that both forms of the lock can lend them out.
    read: blocking::RwLockSide,
    write: blocking::RwLockSide,
}

/// The read side or the write side of a [`RwLock`]. [`Reentrant`] has its verbs.
pub type RwLockSide = Reentrant<RwLockRecipe>;

/// A side of a [`RwLock`] for callers who never re-enter, so it needs no [`Owner`]. [`RwLockSide::plain`] makes one,
/// and [`Lock`] has its verbs.
///
/// Every call queues by itself. A caller that holds the read side and asks for it again can wait for ever,
/// behind a writer that waits for its first guard.
pub type PlainRwLockSide = Lock<RwLockRecipe>;

impl RwLock {
    pub(crate) fn new(queues: Arc<Queues>, path: &str, dialect: Dialect) -> Result<Self, Error> {
        let side =
            |kind| MutexRecipe::new(queues.clone(), path, kind).map(|side| Blocking(Reentrant(RwLockRecipe(side))));
        let [read, write] = dialect.read_write().map(side);
        Ok(Self { read: read?, write: write? })
    }

    /// The side that is held together with other readers.
    pub fn read(&self) -> &RwLockSide {
        &self.read.0
    }

    /// The side that is held alone.
    pub fn write(&self) -> &RwLockSide {
        &self.write.0
    }
}

impl blocking::RwLock {
    /// The side that is held together with other readers.
    pub fn read(&self) -> &blocking::RwLockSide {
        &self.0.read
    }

    /// The side that is held alone.
    pub fn write(&self) -> &blocking::RwLockSide {
        &self.0.write
    }
}

also_blocking!(
    /// What others see of the lock.
    impl RwLock {
        /// As [`Lock::with_data`], for both sides.
        pub fn with_data(&self, data: impl Into<Vec<u8>>) -> Result<Self, Error> {
            let data = data.into();
            Ok(Self { read: self.read.with_data(data.clone())?, write: self.write.with_data(data)? })
        }

        /// As [`Lock::participants`], for both sides.
        pub async fn participants(&self) -> Result<Vec<Participant>, Error> {
            self.read().participants().await
        }
    }
);

also_blocking!(
    /// Without re-entry.
    impl RwLockSide {
        /// The same side without re-entry, whose calls take no [`Owner`].
        pub fn plain(&self) -> PlainRwLockSide {
            Lock(self.0.clone())
        }
    }
);

#[derive(Debug, Clone)]
pub struct RwLockRecipe(MutexRecipe);

impl Recipe for RwLockRecipe {
    fn id(&self) -> &LockId {
        self.0.id()
    }

    fn take(&self, wait: Wait) -> impl Future<Output = Result<Guard, Error>> {
        self.0.take(wait)
    }

    fn with_data(&self, data: Vec<u8>) -> Result<Self, Error> {
        self.0.with_data(data).map(Self)
    }

    fn participants(&self) -> impl Future<Output = Result<Vec<Participant>, Error>> {
        self.0.participants()
    }

    fn access(&self) -> Access {
        self.0.access()
    }

    /// A writer that asks to read downgrades. `writer` keeps the write node until the read node stands beside it.
    async fn take_reentrant(&self, wait: Wait, _owner: Option<&Owner>, writer: Option<Guard>) -> Result<Guard, Error> {
        let Some(writer) = writer else { return acquire(self, wait).await };
        let (MutexRecipe { queues, id, kind, data }, beside) = (&self.0, Rule::Beside(writer.hold()));
        let downgrade =
            |attempt: Attempt| async move { revalidate(attempt.join(&id.path, *kind, data, beside)?.granted().await?) };
        queues.within(id.path(), wait, downgrade).await
    }
}
