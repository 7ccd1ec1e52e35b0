//! The verbs of every reentrant lock.

use std::time::Duration;

use super::reentry::{Owner, reenter_enclosing};
use super::{Guard, Hold, Participant, Recipe, Wait};
use crate::blocking::also_blocking;
use crate::error::Error;

/// A lock that its holder can enter again, with no I/O and with the same token.
///
/// Tasks share threads and move between them, so "its holder" is not a thread. It is either an explicit [`Owner`], or
/// the code inside a [`with_lock`](Self::with_lock) on the same lock. In the [`blocking`](crate::blocking) form it is the thread.
///
/// Your code names it as [`ReentrantMutex`](crate::ReentrantMutex), [`ReentrantMultiLock`](crate::ReentrantMultiLock)
/// or [`RwLockSide`](crate::RwLockSide).
#[derive(Debug, Clone)]
pub struct Reentrant<R>(pub(crate) R);

impl<R: Recipe> Reentrant<R> {
    /// Re-enters, with no I/O, if `owner` holds the lock. Otherwise waits for it for as long
    /// as it takes. The lock is released with the owner's last guard.
    ///
    /// # Errors
    ///
    /// [`Error::Lost`] if the owner still has a guard of a hold that has ended, [`Error::Deadlock`] if it would wait for
    /// itself, [`Error::WrongRecipe`] if it holds the path through another kind of lock, and those of [`Lock::lock`](crate::Lock::lock).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future gives up the place in the queue and leaves nothing behind.
    pub async fn lock(&self, owner: &Owner) -> Result<Guard, Error> {
        self.enter(owner, Wait::Forever).await
    }

    /// As [`lock`](Self::lock), but never waits for a holder.
    ///
    /// # Errors
    ///
    /// Those of [`lock`](Self::lock) and [`Lock::try_lock`](crate::Lock::try_lock).
    pub async fn try_lock(&self, owner: &Owner) -> Result<Guard, Error> {
        self.enter(owner, Wait::Never).await
    }

    /// As [`lock`](Self::lock), for at most `timeout`. Zero means [`try_lock`](Self::try_lock).
    ///
    /// # Errors
    ///
    /// Those of [`lock`](Self::lock) and [`Lock::lock_timeout`](crate::Lock::lock_timeout).
    pub async fn lock_timeout(&self, owner: &Owner, timeout: Duration) -> Result<Guard, Error> {
        self.enter(owner, timeout.into()).await
    }

    /// As [`Lock::with_lock`](crate::Lock::with_lock), but re-enters inside another
    /// `with_lock` on the same lock. A spawned task is not inside; a `join!` branch is.
    ///
    /// It knows nothing of [`Owner`]s: called under a guard from [`lock`](Self::lock), it waits
    /// for ever. Use [`with_lock_as`](Self::with_lock_as) there.
    ///
    /// A body may run other tasks on its own thread, through a tokio runtime's `block_on` or a `LocalSet`. Those tasks
    /// are not inside the body, but the future that you pass to `block_on` is. Only tokio says which task is running,
    /// so do not run the tasks of another executor from within a body: they would count as inside.
    ///
    /// # Errors
    ///
    /// [`Error::Lost`] if the hold ended before the body did, and those of [`lock`](Self::lock).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the body, then releases its share of the lock.
    pub async fn with_lock<F: Future>(&self, body: impl FnOnce(Hold) -> F) -> Result<F::Output, Error> {
        self.run(Wait::Forever, body).await
    }

    /// As [`with_lock`](Self::with_lock). `timeout` limits the wait, not the body.
    ///
    /// # Errors
    ///
    /// Those of [`with_lock`](Self::with_lock) and [`lock_timeout`](Self::lock_timeout).
    pub async fn with_lock_timeout<F: Future>(
        &self,
        timeout: Duration,
        body: impl FnOnce(Hold) -> F,
    ) -> Result<F::Output, Error> {
        self.run(timeout.into(), body).await
    }

    /// Joins the two forms of re-entry. It enters as [`lock`](Self::lock) does for `owner`, and runs `body` as
    /// [`with_lock`](Self::with_lock) does. Inside the body, both `with_lock` and `lock(owner)` re-enter this
    /// lock. Any other lock that `owner` holds needs a call of its own.
    ///
    /// # Errors
    ///
    /// As [`with_lock`](Self::with_lock), which also says what dropping the future does.
    pub async fn with_lock_as<F: Future>(
        &self,
        owner: &Owner,
        body: impl FnOnce(Hold) -> F,
    ) -> Result<F::Output, Error> {
        let guard = self.lock(owner).await?;
        self.0.scope(&guard).run(guard, body).await
    }

    /// How many guards `owner` has of this lock, valid or not.
    pub fn hold_count(&self, owner: &Owner) -> usize {
        owner.count(self.0.id(), self.0.access())
    }

    pub(crate) async fn enter(&self, owner: &Owner, wait: Wait) -> Result<Guard, Error> {
        let take = |wait, writer| Box::pin(self.0.take_reentrant(wait, Some(owner), writer));
        owner.enter(self.0.id(), self.0.access(), wait, take).await
    }

    async fn run<F: Future>(&self, wait: Wait, body: impl FnOnce(Hold) -> F) -> Result<F::Output, Error> {
        let (scope, guard) = match reenter_enclosing(self.0.id(), self.0.access())? {
            Some(entered) => entered,
            None => {
                let guard = Box::pin(self.0.take_reentrant(wait, None, None)).await?;
                (self.0.scope(&guard), guard)
            }
        };
        scope.run(guard, body).await
    }
}

also_blocking!(
    /// What others see of the lock.
    impl<R: Recipe> Reentrant<R> {
        /// As [`Lock::with_data`](crate::Lock::with_data), errors included. Re-entry keeps the data of the first entry.
        pub fn with_data(&self, data: impl Into<Vec<u8>>) -> Result<Self, Error> {
            self.0.with_data(data.into()).map(Self)
        }

        /// As [`Lock::participants`](crate::Lock::participants), errors included.
        pub async fn participants(&self) -> Result<Vec<Participant>, Error> {
            self.0.participants().await
        }
    }
);
