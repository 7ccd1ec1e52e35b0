//! Guards for locks that this crate does not implement.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;

use crate::clock::Clock;
use crate::error::{Error, LossReason};
use crate::lock::{Confirmation, FencingToken, Guard, Hold, Lease, LockId, Release, USUAL_GRACE};
use crate::time::{Moment, off_timers, run_on_timers};

/// The store's side of a [`Guard`], for a fake or for a store of your own.
///
/// Implement [`DistributedLock`](crate::DistributedLock), and [`issue`](Self::issue) a guard whenever your store
/// grants the lock. Re-entry, elections and the blocking API then work over it. The last polls your futures
/// outside any runtime. A [`Transaction`](crate::Transaction) refuses such a guard.
///
/// Implement the trait under `#[zklock::async_trait]`. Name the lock with [`LockId::new`](crate::LockId::new), and make
/// its errors with [`Error::busy`](crate::Error::busy) and its kin. `ReentrantMutex`, `Election` and
/// `blocking::AnyMutex` take such a lock with `new`, and an `Arc<dyn DistributedLock>` with `from`. A locker's
/// cooldowns refuse its holds. `tests/locks/own_store.rs` has a whole fake.
///
/// ```
/// use std::time::{Duration, Instant};
/// use zklock::{FencingToken, LockId, LossReason, store::Grant};
///
/// let (id, token) = (LockId::new("/jobs/backup"), FencingToken::new(7));
/// let (guard, grant) = Grant::issue(&id, token, Instant::now(), Duration::MAX, || async { Ok(()) });
/// assert!(guard.check().is_ok());
/// grant.end(LossReason::SessionExpired);
/// assert!(guard.check().is_err());
/// ```
#[derive(Debug, Clone)]
pub struct Grant(Hold);

impl Grant {
    /// Makes a guard that is valid for `lease` from `since`. To be safe, `since` is when you sent the request that
    /// took the lock, and `lease` is somewhat less than your server keeps it. `Duration::MAX` never runs out.
    ///
    /// `release` is called once, when the guard is unlocked or dropped, even after a loss. It must start the release
    /// before it returns, without blocking. Its future only reports the outcome, and may never be polled.
    /// An [`Election`](crate::Election)'s leader that keeps a lost guard has it called `lease` after the loss, and after 20 s at most.
    pub fn issue<F>(
        id: &LockId,
        token: FencingToken,
        since: Instant,
        lease: Duration,
        release: impl FnOnce() -> F + Send + Sync + 'static,
    ) -> (Guard, Self)
    where
        F: Future<Output = Result<(), Error>> + Send + 'static,
    {
        let lease = Lease::new(Clock::Real, end_of(since, lease)).with_grace(lease.min(USUAL_GRACE));
        // No locker may take it for its own, even if `id` is borrowed: no node of ours would fence its transactions.
        let hold = Hold::new(LockId::new(id.path()), id.path().into(), token, Arc::new(lease));
        let (guard, watched) = (Guard::new(hold.clone(), Releaser(release)), hold.clone());
        // Whoever ends a hold logs that, but a lease runs out by itself.
        run_on_timers(async move {
            if watched.lost().await == LossReason::LeaseExpired {
                off_timers(Clock::Real, move || watched.log_end());
            }
        });
        (guard, Self(hold))
    }

    /// Keeps the hold valid for `lease` from `since`, which is when you sent the renewal. False if it has ended, which is final.
    pub fn renew(&self, since: Instant, lease: Duration) -> bool {
        self.0.check().is_ok() && self.0.lease().extend(end_of(since, lease))
    }

    /// Tells the holder that it has lost the lock.
    pub fn end(&self, reason: LossReason) {
        self.0.end(reason);
    }

    /// The holder's view. Renew until its [`lost`](Hold::lost) returns.
    pub fn hold(&self) -> &Hold {
        &self.0
    }
}

/// Our clock is read first, so a pause between the two readings only shortens the lease.
fn end_of(since: Instant, lease: Duration) -> Moment {
    Clock::Real.now() + lease.saturating_sub(since.elapsed())
}

struct Releaser<R>(R);

impl<R: FnOnce() -> F + Send + Sync, F: Future<Output = Result<(), Error>> + Send + 'static> Release for Releaser<R> {
    fn release(self: Box<Self>) -> Confirmation {
        (self.0)().boxed()
    }
}
