//! A stretch of time during which a store cannot give away what we hold.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::Notify;

use crate::clock::Clock;
use crate::error::LossReason;
use crate::time::{Moment, run_on_timers};

/// Timers stand still during suspend, so none is trusted for longer than this.
const LONGEST_SLEEP: Duration = Duration::from_millis(500);

/// The [grace](Lease::grace) where a store has no session timeout, which is that of a default locker.
pub(crate) const USUAL_GRACE: Duration = Duration::from_secs(20);

/// It can be extended while it runs, and never after it has ended.
#[derive(Debug)]
pub(crate) struct Lease {
    /// A [`Moment`]. Whoever sees it pass sets it to zero, which makes a racing extension fail.
    until: AtomicU64,
    /// `None` for a lease that time does not wear down.
    clock: Option<Clock>,
    reason: OnceLock<LossReason>,
    pub(super) ended: Notify,
    alarm_is_set: AtomicBool,
    grace: Duration,
}

impl Lease {
    pub(crate) fn new(clock: Clock, until: Moment) -> Self {
        let (reason, ended, alarm_is_set) = Default::default();
        Self { until: AtomicU64::new(until.0), clock: Some(clock), reason, ended, alarm_is_set, grace: USUAL_GRACE }
    }

    /// One that has `left` to run until it is ended, as if it were renewed at every moment.
    pub(crate) fn standing(left: Duration) -> Self {
        Self { clock: None, ..Self::new(Clock::Real, Moment::default() + left) }
    }

    pub(crate) fn with_grace(self, grace: Duration) -> Self {
        Self { grace, ..self }
    }

    /// How long a lost term keeps its node, so that its holder can stop its work.
    pub(crate) fn grace(&self) -> Duration {
        self.grace
    }

    /// What is left, by a fresh reading of the clock.
    pub(crate) fn remaining(&self) -> Result<Duration, LossReason> {
        loop {
            let until = self.until.load(SeqCst);
            if until == 0 {
                return Err(*self.reason.get_or_init(|| LossReason::LeaseExpired));
            }
            let left = Moment(until).since(self.clock.map(Clock::now).unwrap_or_default());
            if !left.is_zero() {
                return Ok(left);
            }
            if self.until.compare_exchange(until, 0, SeqCst, SeqCst).is_ok() {
                self.ended.notify_waiters();
            }
        }
    }

    /// Returns false if the lease has ended.
    pub(crate) fn extend(&self, until: Moment) -> bool {
        let later = |old: u64| (old != 0).then_some(old.max(until.0));
        self.remaining().is_ok() && self.until.fetch_update(SeqCst, SeqCst, later).is_ok()
    }

    pub(crate) fn end(&self, reason: LossReason) {
        if self.remaining().is_ok() {
            self.reason.get_or_init(|| reason);
            self.until.store(0, SeqCst);
            self.ended.notify_waiters();
        }
    }

    /// Sees to it that `ended` is notified on time, whatever becomes of the thread that renews the lease.
    pub(super) fn set_alarm(self: &Arc<Self>) {
        if crate::thread::is_forked() {
            // Nothing here can renew the lease, or wake a holder when it ends.
            self.end(LossReason::Closed);
        } else if let Some(clock) = self.clock
            && !self.alarm_is_set.swap(true, SeqCst)
        {
            let lease = Arc::downgrade(self);
            run_on_timers(async move {
                while let Some(Ok(left)) = lease.upgrade().map(|lease| lease.remaining()) {
                    clock.sleep(left.min(LONGEST_SLEEP)).await;
                }
            });
        }
    }

    /// Returns when the lease has ended.
    pub(crate) async fn run_out(self: &Arc<Self>) {
        let ended = self.ended.notified();
        self.set_alarm();
        if self.remaining().is_ok() {
            ended.await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[test]
    fn a_lapse_that_nobody_saw_is_still_final() {
        let lease = Lease::new(Clock::Real, Moment::now());
        assert!(!lease.extend(Moment::now() + HOUR));
        lease.end(LossReason::Closed);
        assert_eq!(lease.remaining(), Err(LossReason::LeaseExpired));
    }

    #[test]
    fn an_extension_never_shortens() {
        let lease = Lease::new(Clock::Real, Moment::now() + HOUR);
        assert!(lease.extend(Moment::now()));
        assert!(lease.remaining().unwrap() > HOUR / 2);
    }

    #[test]
    fn the_first_reason_stands() {
        let lease = Lease::new(Clock::Real, Moment::now() + HOUR);
        lease.end(LossReason::SessionExpired);
        lease.end(LossReason::Closed);
        assert!(!lease.extend(Moment::now() + HOUR));
        assert_eq!(lease.remaining(), Err(LossReason::SessionExpired));
    }
}
