//! How long a silent server is waited for. No I/O.
//!
//! A holder has to leave a dead server while it has lease left to reach another. But where all servers
//! are slow, a move only costs time. So the wait starts at `T/5`, and grows with each slow answer and
//! with each move that did not help.

use std::time::Duration;

use crate::time::Moment;

pub(super) struct Patience {
    timeout: Duration,
    /// How many servers were left for their silence since a write was last answered quickly.
    moves: u32,
    /// The slowest recent answer, and when it came.
    slowest: (Duration, Moment),
    /// The same for the quickest.
    quickest: (Duration, Moment),
}

impl Patience {
    pub(super) fn new(timeout: Duration) -> Self {
        Self { timeout, moves: 0, slowest: Default::default(), quickest: (Duration::MAX, Moment::default()) }
    }

    pub(super) fn limit(&self) -> Duration {
        let after_moves = self.timeout / 5 * (1 + self.moves.min(2));
        after_moves.max(self.latency() * 3 / 2).min(self.timeout * 3 / 5)
    }

    /// The slowest answer of about the last `T/2`.
    pub(super) fn latency(&self) -> Duration {
        self.slowest.0
    }

    /// The quickest answer of that time, which is about what the network takes.
    pub(super) fn round_trip(&self) -> Duration {
        self.quickest.0
    }

    pub(super) fn answered(&mut self, latency: Duration, write: bool, now: Moment) {
        if latency >= self.slowest.0 || now.since(self.slowest.1) > self.timeout / 2 {
            self.slowest = (latency, now);
        }
        if latency <= self.quickest.0 || now.since(self.quickest.1) > self.timeout / 2 {
            self.quickest = (latency, now);
        }
        if write && latency < self.timeout / 5 {
            self.moves = 0;
        }
    }

    pub(super) fn has_met_silence(&self) -> bool {
        self.moves > 0
    }

    pub(super) fn left_for_silence(&mut self) {
        self.moves = self.moves.saturating_add(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_grows_while_moves_do_not_help_and_returns_with_a_quick_server() {
        let (seconds, mut patience) = (Duration::from_secs, Patience::new(Duration::from_secs(20)));
        let at = |time| Moment::default() + seconds(time);
        for limit in [4, 8, 12, 12] {
            assert_eq!(patience.limit(), seconds(limit));
            patience.left_for_silence();
        }
        patience.answered(Duration::ZERO, false, at(1));
        assert_eq!(patience.limit(), seconds(12), "a leader that is cut off answers all but writes");
        patience.answered(Duration::ZERO, true, at(2));
        assert_eq!(patience.limit(), seconds(4));

        patience.answered(seconds(6), true, at(10));
        patience.answered(Duration::ZERO, true, at(20));
        assert_eq!(patience.limit(), seconds(9));
        patience.answered(Duration::ZERO, true, at(21));
        assert_eq!(patience.limit(), seconds(4));
    }

    #[test]
    fn one_slow_answer_says_nothing_of_the_network() {
        let (seconds, mut patience) = (Duration::from_secs, Patience::new(Duration::from_secs(20)));
        for (time, latency, round_trip) in [(1, 1, 1), (5, 3, 1), (11, 3, 1), (12, 3, 3), (13, 2, 2)] {
            patience.answered(seconds(latency), true, Moment::default() + seconds(time));
            assert_eq!(patience.round_trip(), seconds(round_trip));
        }
    }
}
