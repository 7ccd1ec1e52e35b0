//! Works out, from the requests that went through the leader, until when the session cannot expire.
//!
//! With `T` the session timeout, that is `min(s + T/2, r + 7T/8)`. `s` is the send time of the last
//! write that a quorum acknowledged. `r` is the send time of the handshake, or of the first of three
//! requests: the second was sent `T/4` or more after the first was answered, and the third is a
//! write sent after the second was answered. docs/lease.md has the argument.

use std::collections::VecDeque;
use std::time::Duration;

use crate::time::Moment;

/// Samples lie at least `T/64` apart, so this many reach back further than any lease.
const SAMPLES: usize = 128;

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Exchange {
    pub(super) sent: Moment,
    pub(super) answered: Moment,
}

#[derive(Debug)]
pub(super) struct Ledger {
    timeout: Duration,
    /// `r`: the leader has heard from the session at or after this moment.
    heard: Moment,
    /// Recent trips to the leader, oldest first.
    trips: VecDeque<Exchange>,
    last_write: Exchange,
    last_trip: Exchange,
}

impl Ledger {
    pub(super) fn new(timeout: Duration, handshake: Exchange) -> Self {
        let (trips, last_write) = Default::default();
        Self { timeout, heard: handshake.sent, trips, last_write, last_trip: handshake }
    }

    /// Records a request that went to the leader and back. By itself it extends nothing.
    ///
    /// Plain reads do not count: a follower answers them while its leader hears nothing.
    pub(super) fn trip(&mut self, exchange: Exchange) {
        self.last_trip = exchange;
        if self.trips.back().is_none_or(|last| exchange.sent >= last.sent + self.timeout / 64) {
            if self.trips.len() == SAMPLES {
                self.trips.pop_front();
            }
            self.trips.push_back(exchange);
        }
    }

    /// Records a write that a quorum acknowledged, and returns the end of the lease that it proves.
    pub(super) fn write(&mut self, exchange: Exchange) -> Moment {
        self.heard = self.heard_before(exchange.sent);
        self.trip(exchange);
        self.last_write = exchange;
        (exchange.sent + self.timeout / 2).min(self.heard + self.timeout * 7 / 8)
    }

    /// The `r` that a write sent at `sent` proves, once it is acknowledged.
    fn heard_before(&self, sent: Moment) -> Moment {
        let mut trips = self.trips.iter().rev();
        // The leader's ping reached our server ahead of the second's answer, so the server's report
        // of the first reaches the leader ahead of the write.
        let second = trips.find(|trip| trip.answered <= sent);
        let first = second.and_then(|second| trips.find(|trip| trip.answered + self.timeout / 4 <= second.sent));
        first.map_or(self.heard, |first| self.heard.max(first.sent))
    }

    /// When the next heartbeat is due, which is a write or else a `sync`.
    pub(super) fn due(&self, write: bool) -> Moment {
        let last = if write { self.last_write } else { self.last_trip };
        // If an old `r` has cut the lease short and one more write would prove a newer one, it goes at once.
        if write && self.heard + self.timeout * 13 / 32 < last.sent && self.heard_before(last.answered) > self.heard {
            return last.answered;
        }
        // Counting from the answer puts every second beat `T/4` apart. A request that sat out an
        // outage proves little, so then the next one is due at once.
        (last.answered + self.timeout / 8).min(last.sent + self.timeout * 3 / 16)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const T: Duration = Duration::from_secs(16);

    fn at(millis: u64) -> Moment {
        Moment::default() + Duration::from_millis(100_000 + millis)
    }

    fn exchange(sent: u64, answered: u64) -> Exchange {
        Exchange { sent: at(sent), answered: at(answered) }
    }

    #[test]
    fn a_write_after_a_long_silence_proves_nothing() {
        let mut ledger = Ledger::new(T, exchange(0, 1));
        assert_eq!(ledger.write(exchange(10, 11)), at(8010));
        assert_eq!(ledger.write(exchange(15_000, 15_001)), at(14_000));
    }

    #[test]
    fn a_request_counts_only_as_the_first_of_three() {
        for (second, third, until) in [(13_000, 13_100, 21_000), (12_999, 13_100, 14_000), (13_000, 13_099, 14_000)] {
            let mut ledger = Ledger::new(T, exchange(0, 1));
            ledger.trip(exchange(7000, 9000));
            assert_eq!(ledger.write(exchange(second, 13_100)), at(14_000));
            assert_eq!(ledger.write(exchange(third, 13_200)), at(until));
        }
    }

    #[test]
    fn an_idle_session_gets_a_whole_lease_from_its_first_write() {
        let mut ledger = Ledger::new(T, exchange(0, 1));
        for _ in 0..20 {
            let sent = ledger.due(false);
            ledger.trip(Exchange { sent, answered: sent });
        }
        let sent = ledger.due(false);
        assert_eq!(ledger.write(Exchange { sent, answered: sent }), sent + T / 2);
        assert_eq!(ledger.due(true), sent + T / 8);
    }

    /// Beats as `due` asks, among other writes, with one outage that holds back whatever is sent during it.
    #[test]
    fn an_outage_under_a_third_never_breaks_the_lease() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..4000 {
            let trip = Duration::from_millis(random.u64(1..50));
            let start = random.u64(1000..40_000);
            let outage = at(start)..at(start + random.u64(4000..5333));
            let pace = random.u64(500..8000);
            let mut ledger = Ledger::new(T, exchange(0, 1));
            let mut now = at(50);
            let mut until = ledger.write(exchange(10, 50));
            while now < at(80_000) {
                let sent = ledger.due(true).min(now + Duration::from_millis(random.u64(pace / 2..pace))).max(now);
                now = if outage.contains(&(sent + trip)) { outage.end } else { sent } + trip;
                assert!(now < until, "lapsed with {outage:?}, a round trip of {trip:?} and a pace of {pace}");
                until = until.max(ledger.write(Exchange { sent, answered: now }));
            }
        }
    }
}
