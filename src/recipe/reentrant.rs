//! Re-entry over any exclusive lock.

use std::any::Any;
use std::sync::Arc;

use super::{Mutex, reentrant_verbs};
use crate::error::Error;
use crate::lock::reentry::{Access, Owner, Scope, forbid_nested_wait};
use crate::lock::{DistributedLock, Guard, LockId, Participant, Wait};

/// A mutex that its holder can enter again, with no I/O and with the same token.
///
/// Tasks share threads and move between them, so "its holder" is not a thread. It is either an
/// explicit [`Owner`], or the code inside a [`with_lock`](Self::with_lock) on the same lock. Any
/// handle from the same locker and path counts as the same lock. For threads, see
/// [`blocking::ReentrantMutex`](crate::blocking::ReentrantMutex).
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let zk = zklock_testcontainers::ZooKeeper::start()?;
/// # let locker = zklock::Locker::connect(&zk.connect_string()).await?;
/// let mutex = locker.reentrant_mutex("/accounts/42")?;
///
/// let helper = async || mutex.with_lock(|hold| async move { hold.token() }).await;
/// let same = mutex.with_lock(|hold| async move { helper().await == Ok(hold.token()) }).await?;
/// assert!(same);
///
/// let owner = zklock::Owner::new();
/// let (outer, inner) = (mutex.lock(&owner).await?, mutex.lock(&owner).await?);
/// drop(inner);
/// outer.check()?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct ReentrantMutex {
    lock: Arc<dyn DistributedLock>,
    /// The same lock, if it is known to be ZooKeeper's.
    mutex: Option<Mutex>,
}

reentrant_verbs!(ReentrantMutex);

impl ReentrantMutex {
    /// Makes a lock of any store reentrant.
    pub fn new(lock: impl DistributedLock + 'static) -> Self {
        Self { mutex: (&lock as &dyn Any).downcast_ref().cloned(), lock: Arc::new(lock) }
    }

    /// A handle on the same lock whose nodes carry `data`, as [`Mutex::with_data`](crate::Mutex::with_data) describes.
    ///
    /// # Errors
    ///
    /// As [`Mutex::with_data`](crate::Mutex::with_data). Also [`Error::InvalidInput`] if this wraps any other
    /// lock than a [`Mutex`].
    pub fn with_data(&self, data: impl Into<Vec<u8>>) -> Result<Self, Error> {
        self.mutex("data for", "can carry any")?.with_data(data).map(Self::new)
    }

    /// The holder, then the waiters in order.
    ///
    /// # Errors
    ///
    /// As [`Locker::participants`](crate::Locker::participants). Also [`Error::InvalidInput`] if this wraps any
    /// other lock than a [`Mutex`].
    pub async fn participants(&self) -> Result<Vec<Participant>, Error> {
        self.mutex("request for the participants of", "can list them")?.participants().await
    }

    fn mutex(&self, what: &str, ability: &str) -> Result<&Mutex, Error> {
        let cause = format!("only a lock made from a zklock::Mutex {ability}");
        self.mutex.as_ref().ok_or_else(|| Error::invalid(format!("{what} {:?}", self.id().path()), cause))
    }

    pub(crate) fn id(&self) -> &LockId {
        self.lock.id()
    }

    pub(crate) fn access(&self) -> Access {
        Access::MUTEX
    }

    pub(crate) fn scope(&self, guard: &Guard) -> Scope {
        Scope::new(self.id(), Access::MUTEX, guard)
    }

    async fn acquire(&self, wait: Wait, _owner: Option<&Owner>, _writer: Option<Guard>) -> Result<Guard, Error> {
        forbid_nested_wait(self.id(), wait)?;
        self.lock.acquire(wait).await
    }
}

impl From<Arc<dyn DistributedLock>> for ReentrantMutex {
    fn from(lock: Arc<dyn DistributedLock>) -> Self {
        Self { lock, mutex: None }
    }
}
