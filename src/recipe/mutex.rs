//! The exclusive lock: the lowest number holds.

use std::sync::Arc;

use super::{exclusive, verbs};
use crate::error::Error;
use crate::lock::reentry::forbid_nested_wait;
use crate::lock::{Guard, LockId, Participant, Wait};
use crate::queue::{Data, Dialect, Kind, Queues};

/// A fair, fenced lock that is not reentrant. It shares a path with Curator's `InterProcessMutex`.
///
/// Every call contends on its own, so two tasks exclude each other even through one handle.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let zk = zklock_testcontainers::ZooKeeper::start()?;
/// # let locker = zklock::Locker::connect(&zk.connect_string()).await?;
/// let mutex = locker.mutex("/accounts/42")?;
///
/// let guard = mutex.lock().await?;
/// assert!(matches!(mutex.try_lock().await, Err(zklock::Error::Busy { .. })));
/// let first = guard.token();
/// guard.unlock().await?;
///
/// let second = mutex.with_lock(|hold| async move { hold.token() }).await?;
/// assert!(second > first);
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Mutex {
    pub(super) queues: Arc<Queues>,
    pub(super) id: LockId,
    pub(super) kind: Kind,
    pub(super) data: Data,
}

verbs!(Mutex);
exclusive!(Mutex);

impl Mutex {
    pub(crate) fn new(queues: Arc<Queues>, path: &str, dialect: Dialect) -> Result<Self, Error> {
        Ok(Self { id: queues.lock_id(path)?, queues, kind: dialect.mutex(), data: Data::default() })
    }

    /// A handle on the same lock whose nodes carry `data` in place of the locker's
    /// [`identity`](crate::Builder::identity). Others read it as [`Participant::data`], for as long as this
    /// handle's caller holds or waits. Re-entry keeps the data of the first entry.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] for more than 65,536 bytes, for the text `__REVOKE__` alone or before a colon, and in
    /// [`Dialect::Kazoo`] for data that is not UTF-8.
    pub fn with_data(&self, data: impl Into<Vec<u8>>) -> Result<Self, Error> {
        Ok(Self { data: Data::queued(self.id.path(), self.kind, data.into())?, ..self.clone() })
    }

    /// The holder, then the waiters in order.
    ///
    /// # Errors
    ///
    /// As [`Locker::participants`](crate::Locker::participants).
    pub async fn participants(&self) -> Result<Vec<Participant>, Error> {
        self.queues.participants(&self.id.path).await
    }

    pub(crate) async fn acquire(&self, wait: Wait) -> Result<Guard, Error> {
        forbid_nested_wait(&self.id, wait)?;
        self.queues.acquire(&self.id, self.kind, &self.data, wait).await
    }
}
