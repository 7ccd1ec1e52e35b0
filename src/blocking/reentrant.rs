//! Re-entry per thread, as on the JVM.

use std::time::Duration;

use super::cancel::wait_for;
use super::verbs::run;
use super::{Reentrant, ReentrantGuard};
use crate::clock::Clock;
use crate::error::{DeadlockKind, Error, LossReason};
use crate::lock::reentry::{Access, Entries, Owner, revalidate};
use crate::lock::{Guard, Hold, LockId, Recipe, Wait};

impl<R: Recipe> Reentrant<R> {
    /// Re-enters, with no I/O, if this thread holds the lock. Otherwise parks the thread until it has it.
    ///
    /// # Errors
    ///
    /// As the async [`lock`](crate::Reentrant::lock), with the thread as the owner.
    pub fn lock(&self) -> Result<ReentrantGuard, Error> {
        self.enter(Wait::Forever).map(ReentrantGuard::new)
    }

    /// As `lock`, but never waits for a holder.
    pub fn try_lock(&self) -> Result<ReentrantGuard, Error> {
        self.enter(Wait::Never).map(ReentrantGuard::new)
    }

    /// As `lock`, for at most `timeout`. Zero means `try_lock`.
    pub fn lock_timeout(&self, timeout: Duration) -> Result<ReentrantGuard, Error> {
        self.enter(timeout.into()).map(ReentrantGuard::new)
    }

    /// Runs `body` under the lock. Nothing can stop a thread, so a long body should call [`Hold::check`] as it goes.
    ///
    /// # Errors
    ///
    /// [`Error::Lost`] if the hold ended before the body did, and those of `lock`. The body does not start on
    /// a hold that has ended.
    pub fn with_lock<T>(&self, body: impl FnOnce(Hold) -> T) -> Result<T, Error> {
        run(&self.0.0, self.lock()?.guard, body)
    }

    /// As `with_lock`. `timeout` limits the wait, not the body.
    pub fn with_lock_timeout<T>(&self, timeout: Duration, body: impl FnOnce(Hold) -> T) -> Result<T, Error> {
        run(&self.0.0, self.lock_timeout(timeout)?.guard, body)
    }

    /// As `lock` without a guard, for code ported line by line. Pair it with [`release`](Self::release).
    /// A thread that ends releases what it has acquired. Nothing tells when a task ends, so what a task
    /// never releases stays taken at most until its runtime ends.
    pub fn acquire(&self) -> Result<Hold, Error> {
        self.keep(Wait::Forever)
    }

    /// As [`acquire`](Self::acquire), for at most `timeout`.
    pub fn acquire_timeout(&self, timeout: Duration) -> Result<Hold, Error> {
        self.keep(timeout.into())
    }

    /// Undoes one [`acquire`](Self::acquire) of this thread.
    ///
    /// It works in the destructor of a thread-local. But that may run after the ending thread has released what it had
    /// acquired, and then there is nothing to undo.
    ///
    /// # Errors
    ///
    /// [`Error::NotOwner`] if there is none to undo. After the errors of
    /// [`ReentrantGuard::unlock`] it is undone all the same.
    pub fn release(&self) -> Result<(), Error> {
        let key = self.key();
        let guard = Entries::callers().and_then(|callers| callers.give_back(&key));
        let not_owner = || Error::NotOwner { path: key.0.path().into() };
        ReentrantGuard::new(guard.ok_or_else(not_owner)?).unlock()
    }

    /// How many times this thread has entered the lock and not left it, valid or not.
    pub fn hold_count(&self) -> usize {
        with_owner(|owner| self.0.hold_count(owner)).unwrap_or(0)
    }

    /// Whether this thread holds the lock, and the hold is still valid.
    pub fn is_held_by_current_thread(&self) -> bool {
        self.entered().is_some_and(|guard| guard.check().is_ok())
    }

    fn key(&self) -> (LockId, Access) {
        (self.0.0.id().clone(), self.0.0.access())
    }

    fn entered(&self) -> Option<Guard> {
        with_owner(|owner| owner.guard(self.0.0.id(), self.0.0.access()))?
    }

    fn enter(&self, wait: Wait) -> Result<Guard, Error> {
        if let Some(guard) = self.entered() {
            return revalidate(guard);
        }
        let owner = with_owner(Clone::clone).unwrap_or_default();
        wait_for(wait_or_try(wait, |wait| self.0.enter(&owner, wait)))
    }

    /// Enters, and keeps the guard until `release` or the end of the thread.
    fn keep(&self, wait: Wait) -> Result<Hold, Error> {
        let guard = self.enter(wait)?;
        let hold = guard.hold();
        Entries::callers().ok_or_else(|| hold.error(LossReason::Released))?.keep(self.key(), guard);
        Ok(hold)
    }
}

/// Calls `with` on the owner of the running task, or of the thread if there is none.
fn with_owner<T>(with: impl FnOnce(&Owner) -> T) -> Option<T> {
    Entries::callers().map(|callers| callers.with_owner(with))
}

/// Tries the lock if a wait is refused for another task's hold. That may be a reader's, or one whose node has gone.
async fn wait_or_try<F>(wait: Wait, enter: impl Fn(Wait) -> F) -> Result<Guard, Error>
where
    F: Future<Output = Result<Guard, Error>>,
{
    let start = Clock::Real.now();
    let refusal = match enter(wait).await {
        Err(refusal @ Error::Deadlock { cause: DeadlockKind::SameThread, .. }) => refusal,
        outcome => return outcome,
    };
    let left = if let Wait::For(left) = wait.less(Clock::Real.now().since(start)) { left } else { Duration::MAX };
    match Clock::Real.timeout(left, enter(Wait::Never)).await {
        None | Some(Err(Error::Busy { .. })) => Err(refusal),
        Some(outcome) => outcome,
    }
}
