//! The verbs that differ on a thread: a body is a plain closure that nothing can stop, and the thread counts as the holder.

use std::time::Duration;

use super::cancel::wait_for;
use super::{Broker, Cancel, Controller, Election, Guard, Lock};
use crate::clock::Clock;
use crate::error::Error;
use crate::lock::reentry::{Entries, Scope};
use crate::lock::{Hold, Recipe, Wait, acquire};
use crate::recipe::pause_after;
use crate::time::block_on;

impl<R: Recipe> Lock<R> {
    /// Parks this thread until it has the lock, as the async [`lock`](crate::Lock::lock) waits.
    pub fn lock(&self) -> Result<Guard, Error> {
        self.take(Wait::Forever)
    }

    /// Takes the lock if it is free, as the async [`try_lock`](crate::Lock::try_lock) does.
    pub fn try_lock(&self) -> Result<Guard, Error> {
        self.take(Wait::Never)
    }

    /// Waits for the lock for at most `timeout`, as the async [`lock_timeout`](crate::Lock::lock_timeout) does.
    pub fn lock_timeout(&self, timeout: Duration) -> Result<Guard, Error> {
        self.take(timeout.into())
    }

    /// Runs `body` under the lock. Nothing can stop a thread, so a long body should call [`Hold::check`] as it goes.
    ///
    /// # Errors
    ///
    /// [`Error::Lost`] if the hold ended before the body did, and those of
    /// [`lock`](crate::Lock::lock). The body does not start on a hold that has ended.
    pub fn with_lock<T>(&self, body: impl FnOnce(Hold) -> T) -> Result<T, Error> {
        run(&self.0.0, self.lock()?, body)
    }

    /// As `with_lock`. `timeout` limits the wait, not the body.
    pub fn with_lock_timeout<T>(&self, timeout: Duration, body: impl FnOnce(Hold) -> T) -> Result<T, Error> {
        run(&self.0.0, self.lock_timeout(timeout)?, body)
    }

    /// For deadlock detection, the guard counts as this thread's.
    fn take(&self, wait: Wait) -> Result<Guard, Error> {
        wait_for(acquire(&self.0.0, wait)).map(|guard| Guard::new(Entries::of_this_task().plain.add(guard)))
    }
}

pub(super) fn run<T>(recipe: &impl Recipe, guard: Guard, body: impl FnOnce(Hold) -> T) -> Result<T, Error> {
    let scope = recipe.scope(guard.inner());
    guard.run(scope, body)
}

impl Election {
    /// Runs `body` in each term, until it returns while still leading. Nothing can stop a thread, so
    /// the body should call [`Hold::check`] as it goes, and return when that fails. Until it
    /// does, a lost term on ZooKeeper keeps its node while its session lives, so no successor starts beside it.
    pub fn lead<T>(&self, mut body: impl FnMut(Hold) -> T) -> Result<T, Error> {
        loop {
            let guard = wait_for(self.0.win(Wait::Forever))?;
            if let Some(output) = serve_term(self.0.scope(&guard), guard, &mut body) {
                return Ok(output);
            }
        }
    }

    /// As `lead`, until `stop` is cancelled. It then ends as the async [`lead_until`](crate::Election::lead_until) does.
    pub fn lead_until<T>(&self, stop: &Cancel, mut body: impl FnMut(Hold) -> T) -> Result<Option<T>, Error> {
        loop {
            let guard = match stop.run(|| wait_for(self.0.win(Wait::Forever))) {
                Err(Error::Cancelled) if stop.is_cancelled() => return Ok(None),
                outcome => outcome?,
            };
            let (stop, hold) = (stop.clone(), guard.hold());
            let _revocation = self.0.errand(async move {
                stop.cancelled().await;
                hold.revoke();
            })?;
            if let Some(output) = serve_term(self.0.scope(&guard), guard, &mut body) {
                return Ok(Some(output));
            }
        }
    }
}

impl Controller {
    /// As the blocking [`Election`]'s `lead`. `body` also gets each term's epoch.
    pub fn lead<T>(&self, mut body: impl FnMut(Hold, i32) -> T) -> Result<T, Error> {
        loop {
            let (guard, epoch) = wait_for(self.0.win(Wait::Forever))?;
            if let Some(output) = serve_term(self.0.scope(&guard), guard, |hold| body(hold, epoch)) {
                return Ok(output);
            }
        }
    }
}

impl Broker {
    /// Runs `body` while registered, as the blocking [`Election`]'s `lead` does while leading.
    pub fn serve<T>(&self, mut body: impl FnMut(Hold) -> T) -> Result<T, Error> {
        loop {
            let guard = wait_for(self.0.win(Wait::Forever))?;
            if let Some(output) = serve_term(self.0.scope(&guard), guard, &mut body) {
                return Ok(output);
            }
        }
    }
}

/// Runs `body` and releases. `None` if the hold ended first, so that it is time to stand again.
fn serve_term<T>(scope: Scope, guard: crate::Guard, body: impl FnOnce(Hold) -> T) -> Option<T> {
    Guard::new(guard).run(scope, body).map_err(|error| block_on(pause_after(Clock::Real, error))).ok()
}
