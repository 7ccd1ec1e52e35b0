//! `with_lock` for a lock of any store.

use std::time::Duration;

use crate::error::Error;
use crate::lock::reentry::{Access, Scope, forbid_nested_wait};
use crate::lock::{DistributedLock, Guard, Hold, Wait};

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
    /// Runs `body` under the lock, as [`Mutex::with_lock`](crate::Mutex::with_lock) does.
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

impl dyn DistributedLock + '_ {
    /// Runs `body` under the lock, as [`Mutex::with_lock`](crate::Mutex::with_lock) does.
    ///
    /// # Errors
    ///
    /// As [`Mutex::with_lock`](crate::Mutex::with_lock).
    pub async fn with_lock<F: Future>(&self, body: impl FnOnce(Hold) -> F) -> Result<F::Output, Error> {
        DistributedLockExt::with_lock(self, body).await
    }

    /// As `with_lock`. `timeout` limits the wait, not the body.
    ///
    /// # Errors
    ///
    /// As [`Mutex::with_lock_timeout`](crate::Mutex::with_lock_timeout).
    pub async fn with_lock_timeout<F: Future>(
        &self,
        timeout: Duration,
        body: impl FnOnce(Hold) -> F,
    ) -> Result<F::Output, Error> {
        DistributedLockExt::with_lock_timeout(self, timeout, body).await
    }

    pub(crate) fn scope(&self, guard: &Guard) -> Scope {
        Scope::new(self.id(), Access::MUTEX, guard)
    }
}
