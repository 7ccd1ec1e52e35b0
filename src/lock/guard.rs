//! Ownership of a granted lock. Nothing here knows which store granted it.

use std::fmt;
use std::mem::replace;
use std::ops::Deref;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};

use super::Hold;
use super::term::Tenure;
use crate::blocking::also_blocking;
use crate::clock::Clock;
use crate::error::{Error, LossReason};
use crate::telemetry::Holding;
use crate::time::block_on;
use crate::user_code::log;

/// How long a release is awaited where nobody asked for its outcome. It goes on in the background.
pub(crate) const BRIEFLY: Duration = Duration::from_secs(1);

/// Resolves, within a bounded time, to whether the store has confirmed a release.
pub(crate) type Confirmation = BoxFuture<'static, Result<(), Error>>;

/// A store's way to give a lock back.
pub(crate) trait Release: Send + Sync {
    /// Starts the release before it returns, and sees it through even if the result is dropped.
    fn release(self: Box<Self>) -> Confirmation;
}

/// Owns a granted lock, and derefs to its [`Hold`].
///
/// Dropping it, on any thread, ends the hold at once and releases the lock in the background. An exit of the
/// process waits up to a second for that.
///
/// A guard that is not kept would release the lock at once, so the compiler objects:
///
/// ```compile_fail
/// #![deny(unused_must_use)]
/// async fn careless(mutex: zklock::Mutex) -> Result<(), zklock::Error> {
///     mutex.lock().await?;
///     Ok(())
/// }
/// ```
#[must_use = "dropping a guard releases the lock"]
pub struct Guard(Arc<Grant>);

/// Re-entry makes several guards of one grant. The last of them releases it.
struct Grant {
    hold: Hold,
    owns: Owns,
}

enum Owns {
    Lock(Box<dyn Release>, Holding),
    Parts(Vec<Guard>),
    /// Another guard of the same hold.
    Term(Tenure),
    /// It has been released.
    Nothing,
}

also_blocking!(
    /// Releasing.
    impl Guard {
        /// Releases the lock and waits for the server to confirm it. After re-entry, only the last
        /// guard releases.
        ///
        /// # Errors
        ///
        /// [`Error::Lost`] if the hold had ended before the call, so that the work under it may have
        /// overlapped someone else's. On [other stores](crate::store) also if the release finds the lock gone. [`Error::Unreachable`] if no server confirms within the connect
        /// timeout. Either way the release goes on until it is confirmed or the session ends.
        ///
        /// # Cancel safety
        ///
        /// Dropping the future is the same as dropping the guard.
        pub async fn unlock(self) -> Result<(), Error> {
            if let Err(lost) = self.check() {
                self.unlock_briefly().await;
                return Err(lost);
            }
            confirmed(self.release()).await
        }
    }
);

impl Guard {
    /// A view of this grant that can be cloned and sent, and does not keep the lock.
    pub fn hold(&self) -> Hold {
        self.0.hold.clone()
    }

    pub(crate) fn new(hold: Hold, release: impl Release + 'static) -> Self {
        log!(debug, path = hold.path(), token = hold.token().get(), "granted");
        #[cfg(feature = "sim")]
        crate::sim::journal::note_hold(&hold, None);
        hold.hand_out();
        let owns = Owns::Lock(Box::new(release), Holding::start(hold.clock()));
        Self(Arc::new(Grant { hold, owns }))
    }

    /// One guard for all of `parts`, which must not be empty, sorted by path.
    pub(crate) fn over(path: Arc<str>, parts: Vec<Guard>) -> Self {
        let hold = Hold::over(path, &parts[0], parts.iter().map(Guard::hold).collect());
        Self(Arc::new(Grant { hold, owns: Owns::Parts(parts) }))
    }

    /// The same grant, which releases itself a session timeout after its loss.
    pub(crate) fn into_term(self) -> Self {
        Self(Arc::new(Grant { hold: self.hold(), owns: Owns::Term(Tenure::new(self)) }))
    }

    /// Releases, and waits just long enough that a program which then exits leaves no lock behind.
    /// Returns the loss, if the release has found one.
    pub(crate) async fn unlock_briefly(self) -> Option<Error> {
        confirmed_briefly(self.clock(), self.release()).await
    }

    /// As [`unlock_briefly`](Self::unlock_briefly), parking this thread.
    pub(crate) fn unlock_blocking(self) -> Option<Error> {
        let releases = self.release();
        if releases.is_empty() { None } else { block_on(confirmed_briefly(Clock::Real, releases)) }
    }

    /// As [`unlock_briefly`](Self::unlock_briefly), last to first, with one wait for them all.
    pub(crate) async fn unlock_all(guards: Vec<Guard>) {
        let Some(clock) = guards.first().map(|guard| guard.clock()) else { return };
        confirmed_briefly(clock, guards.into_iter().rev().flat_map(Guard::release).collect()).await;
    }

    /// Releases what a call had taken before it met `error`.
    pub(crate) async fn roll_back(parts: Vec<Guard>, error: Error) -> Error {
        Self::unlock_all(parts).await;
        error
    }

    fn release(self) -> Vec<Confirmation> {
        Arc::into_inner(self.0).map(|mut grant| grant.release()).unwrap_or_default()
    }

    /// Another guard of one of the parts.
    pub(crate) fn part(&self, index: usize) -> Option<Guard> {
        let Owns::Parts(parts) = &self.0.owns else { return None };
        parts.get(index).map(|part| Self(part.0.clone()))
    }

    pub(crate) fn downgrade(&self) -> WeakGuard {
        WeakGuard(Arc::downgrade(&self.0))
    }
}

async fn confirmed(releases: Vec<Confirmation>) -> Result<(), Error> {
    join_all(releases).await.into_iter().collect()
}

async fn confirmed_briefly(clock: Clock, releases: Vec<Confirmation>) -> Option<Error> {
    if releases.is_empty() {
        return None;
    }
    clock.timeout(BRIEFLY, confirmed(releases)).await?.err().filter(|error| matches!(error, Error::Lost { .. }))
}

impl Grant {
    fn release(&mut self) -> Vec<Confirmation> {
        // The hold ends first, so that no view of this grant is valid when the next holder starts.
        match replace(&mut self.owns, Owns::Nothing) {
            Owns::Lock(release, _holding) => {
                self.hold.end(LossReason::Released);
                vec![release.release()]
            }
            Owns::Parts(parts) => {
                self.hold.end(LossReason::Released);
                parts.into_iter().rev().flat_map(Guard::release).collect()
            }
            Owns::Term(tenure) => tenure.into_guard().map(Guard::release).unwrap_or_default(),
            Owns::Nothing => Vec::new(),
        }
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.release();
    }
}

impl Deref for Guard {
    type Target = Hold;

    fn deref(&self) -> &Hold {
        &self.0.hold
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Guard").field(&self.0.hold).finish()
    }
}

/// Remembers a grant for re-entry without keeping it.
#[derive(Debug, Clone, Default)]
pub(crate) struct WeakGuard(Weak<Grant>);

impl WeakGuard {
    pub(crate) fn upgrade(&self) -> Option<Guard> {
        self.0.upgrade().map(Guard)
    }

    /// How many guards the grant has.
    pub(crate) fn count(&self) -> usize {
        self.0.strong_count()
    }
}
