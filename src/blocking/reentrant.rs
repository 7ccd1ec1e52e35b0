//! The blocking recipes that count re-entry per thread, as the JVM does.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::Duration;

use super::{ReentrantGuard, verbs};
use crate::error::Error;
use crate::guard::Hold;
use crate::id::LockId;
use crate::lock::{DistributedLock, Wait};
use crate::queue::Participant;
use crate::reentry::{Access, Owner, revalidate};
use crate::time::block_on;

thread_local! {
    static THREAD: Thread = Thread::default();
}

#[derive(Default)]
struct Thread {
    owner: Owner,
    /// The guards of `acquire` calls. A thread that ends releases them.
    acquired: RefCell<HashMap<(LockId, Access), Vec<ReentrantGuard>>>,
}

/// A mutex that the thread which holds it can enter again, with no I/O and with the same token.
///
/// Any handle from the same locker and path counts as the same lock. It is the counterpart of
/// Curator's `InterProcessMutex`.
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

macro_rules! per_thread {
    ($($recipe:ty),*) => {$(
        verbs!($recipe, ReentrantGuard);

        impl $recipe {
            /// As [`lock`](Self::lock) without a guard, for code ported line by line. Pair it with
            /// [`release`](Self::release). A thread that ends releases what it has acquired.
            ///
            /// # Errors
            ///
            /// As [`lock`](Self::lock).
            pub fn acquire(&self) -> Result<Hold, Error> {
                keep(self.key(), self.lock()?)
            }

            /// As [`acquire`](Self::acquire), for at most `timeout`.
            ///
            /// # Errors
            ///
            /// As [`lock_timeout`](Self::lock_timeout).
            pub fn acquire_timeout(&self, timeout: Duration) -> Result<Hold, Error> {
                keep(self.key(), self.lock_timeout(timeout)?)
            }

            /// Undoes one [`acquire`](Self::acquire) of this thread.
            ///
            /// # Errors
            ///
            /// [`Error::NotOwner`] if there is none to undo. After the errors of
            /// [`ReentrantGuard::unlock`] it is undone all the same.
            pub fn release(&self) -> Result<(), Error> {
                give_back(self.key())?.unlock()
            }

            /// How many times this thread has entered the lock and not left it, valid or not.
            pub fn hold_count(&self) -> usize {
                THREAD.try_with(|thread| self.0.hold_count(&thread.owner)).unwrap_or(0)
            }

            /// Whether this thread holds the lock, and the hold is still valid.
            pub fn is_held_by_current_thread(&self) -> bool {
                self.entered().is_some_and(|guard| guard.check().is_ok())
            }

            fn key(&self) -> (LockId, Access) {
                (self.0.id().clone(), self.0.access())
            }

            fn entered(&self) -> Option<crate::Guard> {
                THREAD.try_with(|thread| thread.owner.guard(self.0.id(), self.0.access())).ok()?
            }

            fn take(&self, wait: Wait) -> Result<ReentrantGuard, Error> {
                let guard = match self.entered() {
                    Some(guard) => revalidate(guard),
                    None => block_on(self.0.enter(&owner(), wait)),
                };
                guard.map(ReentrantGuard::new)
            }
        }
    )*};
}

per_thread!(ReentrantMutex, RwLockSide);

/// A thread whose locals are already gone is a new owner on each call.
fn owner() -> Owner {
    THREAD.try_with(|thread| thread.owner.clone()).unwrap_or_default()
}

fn keep(key: (LockId, Access), guard: ReentrantGuard) -> Result<Hold, Error> {
    let hold = guard.hold();
    match THREAD.try_with(|thread| thread.acquired.borrow_mut().entry(key).or_default().push(guard)) {
        Ok(()) => Ok(hold),
        Err(_) => Err(hold.error(crate::LossReason::Released)),
    }
}

fn give_back(key: (LockId, Access)) -> Result<ReentrantGuard, Error> {
    let pop = |thread: &Thread| {
        let mut acquired = thread.acquired.borrow_mut();
        let guards = acquired.get_mut(&key)?;
        let guard = guards.pop();
        if guards.is_empty() {
            acquired.remove(&key);
        }
        guard
    };
    THREAD.try_with(pop).ok().flatten().ok_or_else(|| Error::NotOwner { path: key.0.path().into() })
}
