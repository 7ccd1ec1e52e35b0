//! The time from TERM to KILL. It comes out of the lease, so it also says when a command has to be stopped.

use std::time::Duration;

use crate::failure::{Failure, USAGE};

pub(super) struct Grace {
    pub(super) full: Duration,
    /// How long after the lease's end the kernel kills the command, if the agent has not. Nobody else can have
    /// the lock for twice as long.
    pub(super) margin: Duration,
    /// What it shrinks to while the servers are slow.
    short: Duration,
    /// A renewal that leaves less lease than this shows that they are.
    healthy: Duration,
    current: Duration,
    /// The lease that was left at the last look. The first look counts as a renewal.
    last_left: Duration,
}

impl Grace {
    /// A healthy lease never has less than a third of the session timeout left. If that timeout is shorter
    /// than was asked for, `cap` ends the error's sentence with the reason.
    pub(super) fn new(asked: Option<Duration>, session_timeout: Duration, cap: Option<&str>) -> Result<Self, Failure> {
        let (full, short) = (asked.unwrap_or(session_timeout / 8), asked.unwrap_or(session_timeout / 20));
        let (most, healthy, margin) = (session_timeout / 4, session_timeout * 7 / 16, session_timeout / 16);
        if full <= most {
            return Ok(Self { full, margin, short, healthy, current: full, last_left: Duration::ZERO });
        }
        let remedy = cap.unwrap_or("or raise --session-timeout");
        let message = format!(
            "--grace {full:?} is too long: the session timeout in force is {session_timeout:?}, which allows \
             {most:?}; shorten it, {remedy}"
        );
        Err(Failure::new(USAGE, message))
    }

    /// How much longer the command may run undisturbed, given the lease that is `left` now.
    ///
    /// Slow servers renew a lease by little. If the whole grace came out of that, the command would be
    /// stopped just before a renewal that is on its way.
    pub(super) fn slack(&mut self, left: Duration) -> Duration {
        if left > std::mem::replace(&mut self.last_left, left) {
            self.current = if left < self.healthy { self.short } else { self.full };
        }
        left.saturating_sub(self.current)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The lease that is left when the command is stopped, if it is renewed to each of `renewals` in turn,
    /// every 1.5 s, and then never again. Also whether that was after the last of them.
    fn stopped_at(asked: Option<u64>, renewals: &[u64]) -> (u64, bool) {
        let Ok(mut grace) = Grace::new(asked.map(Duration::from_millis), Duration::from_secs(20), None) else {
            panic!()
        };
        for (index, &renewal) in renewals.iter().enumerate() {
            let last = index + 1 == renewals.len();
            let mut looks = (if last { 0 } else { renewal - 1500 }..=renewal).rev().step_by(100);
            if let Some(left) = looks.find(|left| grace.slack(Duration::from_millis(*left)).is_zero()) {
                return (left, last);
            }
        }
        panic!("the command outlasted its lease");
    }

    #[test]
    fn the_default_grace_shrinks_only_while_renewals_are_short() {
        assert_eq!(stopped_at(None, &[10_000, 10_000]), (2500, true));
        assert_eq!(stopped_at(None, &[7000, 6000, 4800, 3500, 3000]), (1000, true));
        assert_eq!(stopped_at(None, &[7400, 8400]), (1000, true));
        assert_eq!(stopped_at(None, &[7000, 6000, 4800, 10_000]), (2500, true));
    }

    /// With syncs of 1.5 s, a command can start on such leases, and see no renewal until under 2.5 s are left.
    #[test]
    fn the_default_grace_starts_short_on_a_short_lease() {
        assert_eq!(stopped_at(None, &[5300]), (1000, true));
        assert_eq!(stopped_at(None, &[8500]), (1000, true));
        assert_eq!(stopped_at(None, &[9400]), (2500, true));
        assert_eq!(stopped_at(Some(2500), &[5300]), (2500, true));
    }

    #[test]
    fn a_grace_that_was_asked_for_never_shrinks() {
        assert_eq!(stopped_at(Some(2500), &[7000, 6000, 4800, 3500, 3000]), (2500, false));
        assert_eq!(stopped_at(Some(0), &[7000, 6000]), (0, true));
    }
}
