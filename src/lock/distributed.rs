//! What every exclusive lock offers, whichever store it lives in.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::reentry::{Access, Scope, forbid_nested_wait};
use super::{Guard, Hold, Lock, LockId, Participant, Recipe, Wait, acquire};
use crate::error::Error;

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
#[diagnostic::on_unimplemented(
    note = "an async `Mutex`, `CachedMutex` or `store::Mutex` is one; their blocking forms are not"
)]
#[async_trait]
pub trait DistributedLock: Debug + Send + Sync {
    /// Names the lock for re-entry. A wrapper returns the id of the lock inside it.
    fn id(&self) -> &LockId;

    /// Waits for the lock for as long as it takes.
    ///
    /// # Errors
    ///
    /// As [`Lock::lock`].
    async fn lock(&self) -> Result<Guard, Error>;

    /// Waits for the lock for at most `timeout`. Zero means [`try_lock`](Self::try_lock).
    ///
    /// # Errors
    ///
    /// As [`Lock::lock_timeout`].
    async fn lock_timeout(&self, timeout: Duration) -> Result<Guard, Error>;

    /// Takes the lock if it is free.
    ///
    /// # Errors
    ///
    /// As [`Lock::try_lock`].
    async fn try_lock(&self) -> Result<Guard, Error> {
        self.lock_timeout(Duration::ZERO).await
    }

    /// What `with_data` does for a [`ReentrantMutex`](crate::ReentrantMutex) or an [`Election`](crate::Election)
    /// over this lock. A wrapper may forward it.
    ///
    /// # Errors
    ///
    /// As [`Lock::with_data`]. Unless a lock provides this method, [`Error::InvalidInput`].
    fn carrying(&self, _data: Vec<u8>) -> Result<Arc<dyn DistributedLock>, Error> {
        let cause = "only a mutex on ZooKeeper can carry any, or a wrapper that forwards `carrying`";
        Err(Error::invalid(format!("data for {:?}", self.id().path()), cause))
    }

    /// The same for `participants`.
    ///
    /// # Errors
    ///
    /// As [`Lock::participants`]. Unless a lock provides this method, [`Error::InvalidInput`].
    async fn list_participants(&self) -> Result<Vec<Participant>, Error> {
        let cause = "only a mutex on ZooKeeper can list them, or a wrapper that forwards `list_participants`";
        Err(Error::invalid(format!("request for the participants of {:?}", self.id().path()), cause))
    }
}

/// A recipe with one holder at one path, whose [`Lock`] is therefore a [`DistributedLock`].
#[diagnostic::on_unimplemented(message = "this lock is no `DistributedLock`; only a plain or cached mutex is one")]
pub(crate) trait Exclusive: Recipe {}

#[async_trait]
impl<R: Exclusive> DistributedLock for Lock<R> {
    fn id(&self) -> &LockId {
        self.0.id()
    }

    async fn lock(&self) -> Result<Guard, Error> {
        acquire(&self.0, Wait::Forever).await
    }

    async fn lock_timeout(&self, timeout: Duration) -> Result<Guard, Error> {
        acquire(&self.0, timeout.into()).await
    }

    fn carrying(&self, data: Vec<u8>) -> Result<Arc<dyn DistributedLock>, Error> {
        Ok(Arc::new(Self(self.0.with_data(data)?)))
    }

    async fn list_participants(&self) -> Result<Vec<Participant>, Error> {
        self.0.participants().await
    }
}

/// `with_lock` for code that is generic over the lock. Every [`DistributedLock`] has it.
///
/// ```
/// use zklock::{DistributedLock, DistributedLockExt, Error};
///
/// async fn back_up(lock: &impl DistributedLock) -> Result<(), Error> {
///     lock.with_lock(|hold| async move { println!("token {}", hold.token()) }).await
/// }
/// # #[tokio::main] async fn main() -> Result<(), Error> { back_up(&zklock::store::Store::local()?.mutex("/a")?).await }
/// ```
pub trait DistributedLockExt: DistributedLock {
    /// Runs `body` under the lock, as [`Lock::with_lock`] does.
    ///
    /// # Errors
    ///
    /// [`Error::Lost`] if the hold ended before the body did, and those of [`DistributedLock::lock`].
    fn with_lock<F: Future>(&self, body: impl FnOnce(Hold) -> F) -> impl Future<Output = Result<F::Output, Error>>;

    /// As `with_lock`. `timeout` limits the wait, not the body.
    ///
    /// # Errors
    ///
    /// Those of `with_lock` and [`DistributedLock::lock_timeout`].
    fn with_lock_timeout<F: Future>(
        &self,
        timeout: Duration,
        body: impl FnOnce(Hold) -> F,
    ) -> impl Future<Output = Result<F::Output, Error>>;
}

impl<L: DistributedLock + ?Sized> DistributedLockExt for L {
    async fn with_lock<F: Future>(&self, body: impl FnOnce(Hold) -> F) -> Result<F::Output, Error> {
        forbid_nested_wait(self.id(), Wait::Forever)?;
        let guard = self.lock().await?;
        Scope::new(self.id(), Access::MUTEX, &guard).run(guard, body).await
    }

    async fn with_lock_timeout<F: Future>(
        &self,
        timeout: Duration,
        body: impl FnOnce(Hold) -> F,
    ) -> Result<F::Output, Error> {
        forbid_nested_wait(self.id(), timeout.into())?;
        let guard = self.lock_timeout(timeout).await?;
        Scope::new(self.id(), Access::MUTEX, &guard).run(guard, body).await
    }
}

/// A trait object has those of [`DistributedLockExt`] with no import.
impl dyn DistributedLock + '_ {
    /// As [`Lock::with_lock`], errors included.
    pub async fn with_lock<F: Future>(&self, body: impl FnOnce(Hold) -> F) -> Result<F::Output, Error> {
        DistributedLockExt::with_lock(self, body).await
    }

    /// As [`Lock::with_lock_timeout`], errors included.
    pub async fn with_lock_timeout<F: Future>(
        &self,
        timeout: Duration,
        body: impl FnOnce(Hold) -> F,
    ) -> Result<F::Output, Error> {
        DistributedLockExt::with_lock_timeout(self, timeout, body).await
    }
}
