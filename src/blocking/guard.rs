//! Guards for threads.

use std::ops::Deref;

use super::thread::OnThisThread;
use crate::error::Error;
use crate::lock::Hold;
use crate::time::block_on;

/// Owns a granted lock, and derefs to its [`Hold`]. It can move between threads.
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
#[must_use = "dropping a guard releases the lock"]
pub struct Guard(Option<crate::Guard>);

impl Guard {
    /// A view of this grant that can be cloned and sent, and does not keep the lock.
    pub fn hold(&self) -> Hold {
        Hold::clone(self)
    }

    /// Releases the lock and waits for the server to confirm it.
    ///
    /// # Errors
    ///
    /// As the async [`Guard::unlock`](crate::Guard::unlock).
    pub fn unlock(mut self) -> Result<(), Error> {
        self.0.take().map_or(Ok(()), |guard| block_on(guard.unlock()))
    }

    pub(super) fn new(guard: crate::Guard) -> Self {
        Self(Some(guard))
    }

    /// Releases after a body has run, which fails if the release finds the lock gone.
    pub(super) fn finish<T>(mut self, outcome: Result<T, Error>) -> Result<T, Error> {
        let lost = self.0.take().and_then(crate::Guard::unlock_blocking);
        outcome.and_then(|output| lost.map_or(Ok(output), Err))
    }

    pub(super) fn inner(&self) -> &crate::Guard {
        self.0.as_ref().expect("only `unlock` and `drop` take the guard")
    }
}

impl Deref for Guard {
    type Target = Hold;

    fn deref(&self) -> &Hold {
        self.inner()
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if let Some(guard) = self.0.take() {
            guard.unlock_blocking();
        }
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
    guard: Guard,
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

    pub(super) fn finish<T>(self, outcome: Result<T, Error>) -> Result<T, Error> {
        self.guard.finish(outcome)
    }

    pub(super) fn inner(&self) -> &crate::Guard {
        self.guard.inner()
    }
}

impl Deref for ReentrantGuard {
    type Target = Hold;

    fn deref(&self) -> &Hold {
        &self.guard
    }
}
