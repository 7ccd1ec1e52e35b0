//! What the `metrics` feature records. Without it, all of this compiles to nothing.
//!
//! No label carries a path, so per-key locks cannot blow up the number of series.

#![cfg_attr(not(feature = "metrics"), allow(unused_variables, unused_assignments, dead_code))]

use crate::clock::Clock;
use crate::error::{Error, LossReason};
#[cfg(feature = "metrics")]
use crate::time::Moment;
#[cfg(feature = "metrics")]
use crate::user_code::contain;

/// Counts one call as a waiter for as long as it lives.
pub(crate) struct Waiting {
    #[cfg(feature = "metrics")]
    since: (Clock, Moment),
    outcome: &'static str,
}

impl Waiting {
    pub(crate) fn start(clock: Clock) -> Self {
        #[cfg(feature = "metrics")]
        contain(|| metrics::gauge!("zklock_waiters").increment(1));
        Self {
            #[cfg(feature = "metrics")]
            since: (clock, clock.now()),
            outcome: "cancelled",
        }
    }

    pub(crate) fn finish<T>(mut self, outcome: Result<T, Error>) -> Result<T, Error> {
        self.outcome = match outcome {
            Ok(_) => "granted",
            Err(Error::Busy { .. }) => "busy",
            Err(Error::Unreachable { .. }) => "unreachable",
            Err(_) => "failed",
        };
        outcome
    }
}

#[cfg(feature = "metrics")]
impl Drop for Waiting {
    fn drop(&mut self) {
        contain(|| metrics::gauge!("zklock_waiters").decrement(1));
        contain(|| metrics::histogram!("zklock_wait_seconds", "outcome" => self.outcome).record(elapsed(self.since)));
    }
}

/// Counts one grant as a holder for as long as it lives.
pub(crate) struct Holding {
    #[cfg(feature = "metrics")]
    since: (Clock, Moment),
}

impl Holding {
    pub(crate) fn start(clock: Clock) -> Self {
        #[cfg(feature = "metrics")]
        contain(|| metrics::gauge!("zklock_holders").increment(1));
        Self {
            #[cfg(feature = "metrics")]
            since: (clock, clock.now()),
        }
    }
}

#[cfg(feature = "metrics")]
impl Drop for Holding {
    fn drop(&mut self) {
        contain(|| metrics::gauge!("zklock_holders").decrement(1));
        contain(|| metrics::histogram!("zklock_hold_seconds").record(elapsed(self.since)));
    }
}

/// Counts one shard as owned for as long as it lives.
pub(crate) struct Owning(());

impl Owning {
    pub(crate) fn start() -> Self {
        #[cfg(feature = "metrics")]
        contain(|| metrics::gauge!("zklock_shards_owned").increment(1));
        Self(())
    }
}

impl Drop for Owning {
    fn drop(&mut self) {
        #[cfg(feature = "metrics")]
        contain(|| metrics::gauge!("zklock_shards_owned").decrement(1));
    }
}

/// A shard has come to this member.
pub(crate) fn count_move() {
    #[cfg(feature = "metrics")]
    contain(|| metrics::counter!("zklock_shard_moves_total").increment(1));
}

#[cfg(feature = "metrics")]
fn elapsed((clock, start): (Clock, Moment)) -> std::time::Duration {
    clock.now().since(start)
}

pub(crate) fn count_loss(reason: LossReason) {
    let reason = match reason {
        LossReason::LeaseExpired => "lease_expired",
        LossReason::SessionExpired => "session_expired",
        LossReason::NodeDeleted => "node_deleted",
        LossReason::Superseded => "superseded",
        LossReason::Closed => "closed",
        LossReason::Released => return,
    };
    #[cfg(feature = "metrics")]
    contain(|| metrics::counter!("zklock_losses_total", "reason" => reason).increment(1));
}

pub(crate) fn count_deadlock() {
    #[cfg(feature = "metrics")]
    contain(|| metrics::counter!("zklock_deadlocks_total").increment(1));
}

pub(crate) fn count_session_renewal() {
    #[cfg(feature = "metrics")]
    contain(|| metrics::counter!("zklock_session_renewals_total").increment(1));
}
