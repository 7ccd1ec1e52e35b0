//! The verbs of every lock, written once over whatever a [`Recipe`] takes.

use std::fmt::Debug;
use std::time::Duration;

use super::reentry::{Access, Owner, Scope, forbid_nested_wait};
use super::{Guard, Hold, LockId, Participant, Wait};
use crate::blocking::also_blocking;
use crate::error::Error;

/// What is particular to one kind of lock. [`Lock`] and [`Reentrant`](super::Reentrant) add the rest.
pub(crate) trait Recipe: Clone + Debug + Send + Sync + 'static {
    /// Handles with equal ids are the same lock, so whoever holds one re-enters the other without a call of `take`.
    fn id(&self) -> &LockId;

    /// Gets the lock from its store. Dropping the future must leave nothing behind.
    fn take(&self, wait: Wait) -> impl Future<Output = Result<Guard, Error>> + Send;

    fn with_data(&self, data: Vec<u8>) -> Result<Self, Error>;

    fn participants(&self) -> impl Future<Output = Result<Vec<Participant>, Error>> + Send;

    /// How a caller holds it, which decides what that caller may re-enter.
    fn access(&self) -> Access {
        Access::MUTEX
    }

    /// Refuses a wait for something that the caller itself holds.
    fn check_wait(&self, wait: Wait) -> Result<(), Error> {
        forbid_nested_wait(self.id(), wait)
    }

    /// What a `with_lock` body holds through `guard`.
    fn scope(&self, guard: &Guard) -> Scope {
        Scope::new(self.id(), self.access(), guard)
    }

    /// Gets the lock for a reentrant caller that cannot simply re-enter it. A `with_lock` has no `owner`.
    /// `writer` is the owner's guard of the same lock for writing.
    fn take_reentrant(
        &self,
        wait: Wait,
        _owner: Option<&Owner>,
        _writer: Option<Guard>,
    ) -> impl Future<Output = Result<Guard, Error>> + Send {
        acquire(self, wait)
    }
}

/// Every call for a lock comes through here.
pub(crate) async fn acquire(recipe: &impl Recipe, wait: Wait) -> Result<Guard, Error> {
    recipe.check_wait(wait)?;
    recipe.take(wait).await
}

/// A lock that is not reentrant. Every call contends on its own, so two tasks exclude each other even through one handle.
///
/// Your code names it as [`Mutex`](crate::Mutex), [`CachedMutex`](crate::CachedMutex), [`Semaphore`](crate::Semaphore),
/// [`MultiLock`](crate::MultiLock), [`PlainRwLockSide`](crate::PlainRwLockSide) or [`store::Mutex`](crate::store::Mutex).
#[derive(Debug, Clone)]
pub struct Lock<R>(pub(crate) R);

impl<R: Recipe> Lock<R> {
    /// Waits for the lock for as long as it takes, through outages and session expiry.
    ///
    /// # Errors
    ///
    /// [`Error::Deadlock`] inside a `with_lock` on the same lock, [`Error::PermissionDenied`], [`Error::AuthFailed`]
    /// or [`Error::Closed`]. On ZooKeeper also [`Error::WrongRecipe`] and [`Error::LimitExceeded`]. On another store also
    /// [`Error::Unreachable`] if it has never reached a server, and [`Error::Other`] if a server refuses.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future gives up the place in the queue and leaves nothing behind.
    pub async fn lock(&self) -> Result<Guard, Error> {
        acquire(&self.0, Wait::Forever).await
    }

    /// Takes the lock if it is free. It asks the server, but never waits for a holder. Cancel safe.
    ///
    /// # Errors
    ///
    /// [`Error::Busy`] if the lock is taken, [`Error::Unreachable`] if no server answers
    /// within the connect timeout, and those of [`lock`](Self::lock).
    pub async fn try_lock(&self) -> Result<Guard, Error> {
        acquire(&self.0, Wait::Never).await
    }

    /// Waits for the lock for at most `timeout`, whether or not a server is up. Zero means
    /// [`try_lock`](Self::try_lock). Cancel safe.
    ///
    /// # Errors
    ///
    /// [`Error::Busy`] if the time ran out behind a holder, [`Error::Unreachable`] if it ran
    /// out while waiting for a server, and those of [`lock`](Self::lock).
    pub async fn lock_timeout(&self, timeout: Duration) -> Result<Guard, Error> {
        acquire(&self.0, timeout.into()).await
    }

    /// Runs `body` under the lock, and drops it at its next await if the lock is lost.
    ///
    /// The hold is checked once more after the body. A release that is slow or fails does
    /// not discard the output: after a second it goes on in the background.
    ///
    /// # Errors
    ///
    /// [`Error::Lost`] if the hold ended before the body did, and those of [`lock`](Self::lock).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the body, then releases the lock. Work that the body has spawned is
    /// not dropped with it. So give such work the guard, and the lock stays taken until it has ended:
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let (mutex, work) = (zklock::store::Store::local()?.mutex("/a")?, |_| ());
    /// let guard = mutex.lock().await?;
    /// let job = tokio::task::spawn_blocking(move || (work(guard.token()), guard));
    /// let (output, guard) = job.await?;
    /// guard.unlock().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// For async work that has to outlast its caller, spawn the whole `with_lock` call.
    pub async fn with_lock<F: Future>(&self, body: impl FnOnce(Hold) -> F) -> Result<F::Output, Error> {
        let guard = self.lock().await?;
        self.0.scope(&guard).run(guard, body).await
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
        let guard = self.lock_timeout(timeout).await?;
        self.0.scope(&guard).run(guard, body).await
    }
}

also_blocking!(
    /// What others see of the lock.
    impl<R: Recipe> Lock<R> {
        /// A handle on the same lock whose nodes carry `data` in place of the locker's
        /// [`identity`](crate::Builder::identity). Others read it as [`Participant::data`], for as long as this
        /// handle's caller holds or waits.
        ///
        /// # Errors
        ///
        /// [`Error::InvalidInput`] for more than 65,536 bytes, for the text `__REVOKE__` alone or before a colon, in
        /// [`Dialect::Kazoo`](crate::Dialect::Kazoo) for data that is not UTF-8, and on any other store than ZooKeeper.
        pub fn with_data(&self, data: impl Into<Vec<u8>>) -> Result<Self, Error> {
            self.0.with_data(data.into()).map(Self)
        }

        /// The holders, then the waiters in order. A multi-lock lists them path by path, and a semaphore has an
        /// entry for each permit that is held. Cancel safe.
        ///
        /// # Errors
        ///
        /// As [`Locker::participants`](crate::Locker::participants). [`Error::InvalidInput`] on any other store than ZooKeeper.
        pub async fn participants(&self) -> Result<Vec<Participant>, Error> {
            self.0.participants().await
        }
    }
);
