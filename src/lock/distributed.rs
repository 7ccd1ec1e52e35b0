//! What every exclusive lock offers, whichever store it lives in.

use std::fmt::Debug;
use std::time::Duration;

use async_trait::async_trait;

use crate::error::Error;
use crate::lock::{Guard, LockId, Wait};

/// An exclusive lock. It is object safe, so a service can hold an `Arc<dyn DistributedLock>`.
///
/// Every method is cancel safe: dropping its future gives up the place in the queue.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let zk = zklock_testcontainers::ZooKeeper::start()?;
/// # let locker = zklock::Locker::connect(&zk.connect_string()).await?;
/// use std::sync::Arc;
/// use zklock::DistributedLock;
///
/// let lock: Arc<dyn DistributedLock> = Arc::new(locker.mutex("/jobs/backup")?);
/// lock.lock().await?.unlock().await?;
/// lock.with_lock(|hold| async move { println!("token {}", hold.token()) }).await?;
/// # Ok(()) }
/// ```
#[async_trait]
pub trait DistributedLock: Debug + Send + Sync {
    /// Names the lock for re-entry. A wrapper returns the id of the lock inside it.
    fn id(&self) -> &LockId;

    /// Waits for the lock for as long as it takes.
    ///
    /// # Errors
    ///
    /// As [`Mutex::lock`](crate::Mutex::lock).
    async fn lock(&self) -> Result<Guard, Error>;

    /// Waits for the lock for at most `timeout`. Zero means [`try_lock`](Self::try_lock).
    ///
    /// # Errors
    ///
    /// As [`Mutex::lock_timeout`](crate::Mutex::lock_timeout).
    async fn lock_timeout(&self, timeout: Duration) -> Result<Guard, Error>;

    /// Takes the lock if it is free.
    ///
    /// # Errors
    ///
    /// As [`Mutex::try_lock`](crate::Mutex::try_lock).
    async fn try_lock(&self) -> Result<Guard, Error> {
        self.lock_timeout(Duration::ZERO).await
    }
}

impl dyn DistributedLock + '_ {
    pub(crate) async fn acquire(&self, wait: Wait) -> Result<Guard, Error> {
        match wait {
            Wait::Forever => self.lock().await,
            Wait::Never => self.try_lock().await,
            Wait::For(limit) => self.lock_timeout(limit).await,
        }
    }
}
