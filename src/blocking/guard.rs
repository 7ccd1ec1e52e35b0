//! Guards for threads.

use std::ops::Deref;

use crate::clock::Clock;
use crate::error::Error;
use crate::lock::reentry::{OnThisThread, Scope};
use crate::lock::{BRIEFLY, Hold};
use crate::time::block_on;

/// Owns a granted lock, and derefs to its [`Hold`]. It can move between threads. With a type parameter, it is a
/// [`Term`](super::Term) or a [`Presence`](super::Presence).
///
/// Dropping it waits up to a second for the release, so that a program which then exits does not
/// leave the lock taken for a session timeout.
///
/// A guard that is not kept would release the lock at once, so the compiler objects:
///
/// ```compile_fail
/// #![deny(unused_must_use)]
/// fn careless(mutex: zklock::blocking::Mutex) -> Result<(), zklock::Error> {
///     mutex.lock()?;
///     Ok(())
/// }
/// ```
#[derive(Debug)]
#[must_use = "dropping it releases its lock, term or presence"]
pub struct Guard<T: Owned = crate::Guard>(Option<T>);

/// What a [`Guard`] can own.
pub(crate) trait Owned {
    /// Gives it up, and waits briefly for the server to confirm that.
    fn give_up(self);
}

impl Owned for crate::Guard {
    fn give_up(self) {
        self.unlock_blocking();
    }
}

impl Owned for crate::Term {
    fn give_up(self) {
        crate::Guard::from(self).give_up();
    }
}

impl Owned for crate::Presence {
    fn give_up(self) {
        block_on(Clock::Real.timeout(BRIEFLY, self.remove()));
    }
}

impl<T: Owned> Guard<T> {
    pub(super) fn new(owned: T) -> Self {
        Self(Some(owned))
    }

    pub(crate) fn inner(&self) -> &T {
        self.0.as_ref().expect("only a guard's end takes what it owns")
    }

    pub(crate) fn into_inner(mut self) -> T {
        self.0.take().expect("only a guard's end takes what it owns")
    }
}

impl Guard {
    /// Runs `body` in `scope` and releases. It fails if the hold has ended, or the release finds the lock gone.
    pub(super) fn run<T>(self, scope: Scope, body: impl FnOnce(Hold) -> T) -> Result<T, Error> {
        let outcome = scope.run_blocking(&self, body);
        let lost = self.into_inner().unlock_blocking();
        outcome.and_then(|output| lost.map_or(Ok(output), Err))
    }
}

impl<T: Owned + Deref<Target = Hold>> Guard<T> {
    /// A view of this grant that can be cloned and sent, and does not keep the lock.
    pub fn hold(&self) -> Hold {
        Hold::clone(self)
    }
}

impl<T: Owned + Deref<Target = Hold>> Deref for Guard<T> {
    type Target = Hold;

    fn deref(&self) -> &Hold {
        self.inner()
    }
}

impl<T: Owned> Drop for Guard<T> {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(T::give_up);
    }
}

/// One entry of a thread into a reentrant lock. The thread's last one releases the lock.
///
/// It cannot leave its thread, since that thread could otherwise re-enter beside the new owner:
///
/// ```compile_fail,E0277
/// fn send(guard: zklock::blocking::ReentrantGuard) {
///     std::thread::spawn(move || drop(guard));
/// }
/// ```
///
/// And it must be kept:
///
/// ```compile_fail
/// #![deny(unused_must_use)]
/// fn careless(mutex: zklock::blocking::ReentrantMutex) -> Result<(), zklock::Error> {
///     mutex.lock()?;
///     Ok(())
/// }
/// ```
#[derive(Debug)]
#[must_use = "dropping a guard releases the lock"]
pub struct ReentrantGuard {
    pub(super) guard: Guard,
    _thread: OnThisThread,
}

impl ReentrantGuard {
    /// A view of this grant that can be cloned and sent, and does not keep the lock.
    pub fn hold(&self) -> Hold {
        self.guard.hold()
    }

    /// Leaves the lock. If this is the last entry, waits for the server to confirm the release.
    ///
    /// # Errors
    ///
    /// As the async [`Guard::unlock`](crate::Guard::unlock).
    pub fn unlock(self) -> Result<(), Error> {
        self.guard.unlock()
    }

    pub(super) fn new(guard: crate::Guard) -> Self {
        Self { guard: Guard::new(guard), _thread: OnThisThread::default() }
    }
}

impl Deref for ReentrantGuard {
    type Target = Hold;

    fn deref(&self) -> &Hold {
        &self.guard
    }
}
