//! The read/write lock: a writer waits for every earlier node, a reader for every earlier writer.

use std::sync::Arc;

use super::{reentrant_verbs, verbs};
use crate::error::Error;
use crate::lock::reentry::{Access, Owner, Scope, forbid_nested_wait, revalidate};
use crate::lock::{Guard, LockId, Participant, Wait};
use crate::queue::{Data, Dialect, Kind, Queues, Rule};

/// A fair, reentrant read/write lock. It shares a path with Curator's `InterProcessReadWriteLock`.
///
/// Grants follow the queue, and neighbouring readers hold together. Re-entry follows the rules of
/// [`ReentrantMutex`](crate::ReentrantMutex).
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
    read: RwLockSide,
    write: RwLockSide,
}

/// The read side or the write side of a [`RwLock`].
#[derive(Debug, Clone)]
pub struct RwLockSide {
    queues: Arc<Queues>,
    id: LockId,
    kind: Kind,
    data: Data,
}

impl RwLock {
    pub(crate) fn new(queues: Arc<Queues>, path: &str, dialect: Dialect) -> Result<Self, Error> {
        let id = queues.lock_id(path)?;
        let [read, write] = dialect.read_write().map(|kind| RwLockSide {
            queues: queues.clone(),
            id: id.clone(),
            kind,
            data: Data::default(),
        });
        Ok(Self { read, write })
    }

    /// A handle on the same lock whose nodes carry `data`, as [`Mutex::with_data`](crate::Mutex::with_data) describes.
    ///
    /// # Errors
    ///
    /// As [`Mutex::with_data`](crate::Mutex::with_data).
    pub fn with_data(&self, data: impl Into<Vec<u8>>) -> Result<Self, Error> {
        let data = Data::queued(self.read.id.path(), self.read.kind, data.into())?;
        let [read, write] = [&self.read, &self.write].map(|side| RwLockSide { data: data.clone(), ..side.clone() });
        Ok(Self { read, write })
    }

    /// The side that is held together with other readers.
    pub fn read(&self) -> &RwLockSide {
        &self.read
    }

    /// The side that is held alone.
    pub fn write(&self) -> &RwLockSide {
        &self.write
    }

    /// The holders, then the waiters in order.
    ///
    /// # Errors
    ///
    /// As [`Locker::participants`](crate::Locker::participants).
    pub async fn participants(&self) -> Result<Vec<Participant>, Error> {
        self.read.queues.participants(&self.read.id.path).await
    }
}

reentrant_verbs!(RwLockSide);

/// A side of a [`RwLock`] for callers who never re-enter, so it needs no [`Owner`]. [`RwLockSide::plain`] makes one.
///
/// Every call queues by itself. A caller that holds the read side and asks for it again can wait for ever,
/// behind a writer that waits for its first guard.
#[derive(Debug, Clone)]
pub struct PlainRwLockSide(RwLockSide);

verbs!(PlainRwLockSide);

impl PlainRwLockSide {
    async fn acquire(&self, wait: Wait) -> Result<Guard, Error> {
        self.0.acquire(wait, None, None).await
    }

    fn scope(&self, guard: &Guard) -> Scope {
        self.0.scope(guard)
    }
}

impl RwLockSide {
    /// The same side without re-entry, whose calls take no [`Owner`].
    pub fn plain(&self) -> PlainRwLockSide {
        PlainRwLockSide(self.clone())
    }

    pub(crate) fn id(&self) -> &LockId {
        &self.id
    }

    pub(crate) fn access(&self) -> Access {
        self.kind.access()
    }

    pub(crate) fn scope(&self, guard: &Guard) -> Scope {
        Scope::new(&self.id, self.access(), guard)
    }

    async fn acquire(&self, wait: Wait, _owner: Option<&Owner>, writer: Option<Guard>) -> Result<Guard, Error> {
        let Some(writer) = writer else {
            forbid_nested_wait(&self.id, wait)?;
            return self.queues.acquire(&self.id, self.kind, &self.data, wait).await;
        };
        // `writer` keeps the write node until the read node stands beside it.
        let beside = Rule::Beside(writer.hold());
        let downgrade = |attempt: crate::queue::Attempt| async move {
            revalidate(attempt.join(&self.id.path, self.kind, &self.data, beside)?.granted().await?)
        };
        self.queues.within(self.id.path(), wait, downgrade).await
    }
}
