//! The blocking recipes that count re-entry per thread, as the JVM does.

use std::time::Duration;

use super::callers::Key;
use super::cancel::wait_for;
use super::{ReentrantGuard, thread, verbs};
use crate::error::{DeadlockKind, Error};
use crate::lock::reentry::revalidate;
use crate::lock::{DistributedLock, Hold, Participant, Wait};
use crate::time::{Moment, block_on, timeout};

/// A mutex that the thread which holds it can enter again, with no I/O and with the same token.
///
/// Any handle from the same locker and path counts as the same lock. It is the counterpart of
/// Curator's `InterProcessMutex`.
///
/// A tokio task, or a job of `spawn_blocking`, counts as a thread of its own, and keeps what it has acquired
/// when it moves to another worker. It never waits for a lock that another task took on the same thread,
/// since that task could not run meanwhile. It gets [`Error::Deadlock`] instead.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let zk = zklock_testcontainers::ZooKeeper::start()?;
/// # let servers = zk.connect_string();
/// let locker = zklock::blocking::Locker::connect(&servers)?;
/// let mutex = locker.reentrant_mutex("/accounts/42")?;
///
/// let outer = mutex.lock()?;
/// mutex.acquire()?;
/// assert_eq!(mutex.hold_count(), 2);
/// mutex.release()?;
/// assert!(mutex.is_held_by_current_thread());
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct ReentrantMutex(pub(super) crate::ReentrantMutex);

impl ReentrantMutex {
    /// Makes a lock of any store blocking, and reentrant per thread.
    pub fn new(lock: impl DistributedLock + 'static) -> Self {
        Self(crate::ReentrantMutex::new(lock))
    }

    /// A handle on the same lock whose nodes carry `data`.
    ///
    /// # Errors
    ///
    /// As the async [`Mutex::with_data`](crate::Mutex::with_data).
    pub fn with_data(&self, data: impl Into<Vec<u8>>) -> Result<Self, Error> {
        self.0.with_data(data).map(Self)
    }

    /// The holder, then the waiters in order.
    ///
    /// # Errors
    ///
    /// As the async [`ReentrantMutex::participants`](crate::ReentrantMutex::participants).
    pub fn participants(&self) -> Result<Vec<Participant>, Error> {
        block_on(self.0.participants())
    }
}

/// The blocking form of [`zklock::ReentrantMultiLock`](crate::ReentrantMultiLock), with re-entry per thread.
/// It is the counterpart of Curator's `InterProcessMultiLock`.
#[derive(Debug, Clone)]
pub struct ReentrantMultiLock(pub(super) crate::ReentrantMultiLock);

impl ReentrantMultiLock {
    /// A handle on the same locks whose nodes carry `data`.
    ///
    /// # Errors
    ///
    /// As the async [`Mutex::with_data`](crate::Mutex::with_data).
    pub fn with_data(&self, data: impl Into<Vec<u8>>) -> Result<Self, Error> {
        self.0.with_data(data).map(Self)
    }

    /// The participants at each path, path by path.
    ///
    /// # Errors
    ///
    /// As the async [`Locker::participants`](crate::Locker::participants).
    pub fn participants(&self) -> Result<Vec<Participant>, Error> {
        block_on(self.0.participants())
    }
}

/// The blocking form of [`zklock::RwLock`](crate::RwLock), with re-entry and downgrade per thread.
#[derive(Debug, Clone)]
pub struct RwLock {
    lock: crate::RwLock,
    read: RwLockSide,
    write: RwLockSide,
}

/// The read side or the write side of a [`RwLock`].
#[derive(Debug, Clone)]
pub struct RwLockSide(crate::RwLockSide);

impl RwLock {
    pub(super) fn new(lock: crate::RwLock) -> Self {
        Self { read: RwLockSide(lock.read().clone()), write: RwLockSide(lock.write().clone()), lock }
    }

    /// A handle on the same lock whose nodes carry `data`.
    ///
    /// # Errors
    ///
    /// As the async [`Mutex::with_data`](crate::Mutex::with_data).
    pub fn with_data(&self, data: impl Into<Vec<u8>>) -> Result<Self, Error> {
        self.lock.with_data(data).map(Self::new)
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
    /// As the async [`Locker::participants`](crate::Locker::participants).
    pub fn participants(&self) -> Result<Vec<Participant>, Error> {
        block_on(self.lock.participants())
    }
}

/// Tries the lock if a wait is refused for another task's hold. That may be a reader's, or one whose node has gone.
async fn wait_or_try<F>(wait: Wait, enter: impl Fn(Wait) -> F) -> Result<crate::Guard, Error>
where
    F: Future<Output = Result<crate::Guard, Error>>,
{
    let start = Moment::now();
    let refusal = match enter(wait).await {
        Err(refusal @ Error::Deadlock { cause: DeadlockKind::SameThread, .. }) => refusal,
        outcome => return outcome,
    };
    let left = if let Wait::For(left) = wait.less(Moment::now().since(start)) { left } else { Duration::MAX };
    match timeout(left, enter(Wait::Never)).await {
        None | Some(Err(Error::Busy { .. })) => Err(refusal),
        Some(outcome) => outcome,
    }
}

macro_rules! per_thread {
    ($($recipe:ty),*) => {$(
        verbs!($recipe, ReentrantGuard);

        impl $recipe {
            /// As [`lock`](Self::lock) without a guard, for code ported line by line. Pair it with
            /// [`release`](Self::release). A thread that ends releases what it has acquired. Nothing tells
            /// when a task ends, so what a task never releases stays taken at most until its runtime ends.
            ///
            /// # Errors
            ///
            /// As [`lock`](Self::lock).
            pub fn acquire(&self) -> Result<Hold, Error> {
                self.keep(Wait::Forever)
            }

            /// As [`acquire`](Self::acquire), for at most `timeout`.
            ///
            /// # Errors
            ///
            /// As [`lock_timeout`](Self::lock_timeout).
            pub fn acquire_timeout(&self, timeout: Duration) -> Result<Hold, Error> {
                self.keep(timeout.into())
            }

            /// Undoes one [`acquire`](Self::acquire) of this thread.
            ///
            /// # Errors
            ///
            /// [`Error::NotOwner`] if there is none to undo. After the errors of
            /// [`ReentrantGuard::unlock`] it is undone all the same.
            pub fn release(&self) -> Result<(), Error> {
                ReentrantGuard::new(thread::give_back(self.key())?).unlock()
            }

            /// How many times this thread has entered the lock and not left it, valid or not.
            pub fn hold_count(&self) -> usize {
                thread::with_owner(|owner| self.0.hold_count(owner)).unwrap_or(0)
            }

            /// Whether this thread holds the lock, and the hold is still valid.
            pub fn is_held_by_current_thread(&self) -> bool {
                self.entered().is_some_and(|guard| guard.check().is_ok())
            }

            fn key(&self) -> Key {
                (self.0.id().clone(), self.0.access())
            }

            fn entered(&self) -> Option<crate::Guard> {
                thread::with_owner(|owner| owner.guard(self.0.id(), self.0.access()))?
            }

            fn enter(&self, wait: Wait) -> Result<crate::Guard, Error> {
                if let Some(guard) = self.entered() {
                    return revalidate(guard);
                }
                let owner = thread::with_owner(Clone::clone).unwrap_or_default();
                wait_for(wait_or_try(wait, |wait| self.0.enter(&owner, wait)))
            }

            fn take(&self, wait: Wait) -> Result<ReentrantGuard, Error> {
                self.enter(wait).map(ReentrantGuard::new)
            }

            fn keep(&self, wait: Wait) -> Result<Hold, Error> {
                thread::keep(self.key(), self.enter(wait)?)
            }
        }
    )*};
}

per_thread!(ReentrantMutex, ReentrantMultiLock, RwLockSide);
