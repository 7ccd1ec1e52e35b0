//! Works out, from the requests that were answered, until when the session cannot expire.
//!
//! With `T` the session timeout, that is `min(s + T/2, r + 7T/8)`. `s` is the send time of the last
//! write that a quorum acknowledged. `r` is the send time of the handshake, or of the latest request
//! that was answered at least `T/4` before `s`. docs/guarantees.md has the argument.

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
    /// Requests of which only the server that answered them may know so far.
    unreported: VecDeque<Exchange>,
    last_write: Exchange,
    last_request: Exchange,
}

impl Ledger {
    pub(super) fn new(timeout: Duration, handshake: Exchange) -> Self {
        let (unreported, last_write) = Default::default();
        Self { timeout, heard: handshake.sent, unreported, last_write, last_request: handshake }
    }

    /// Records an answer that only one server vouches for. By itself it extends nothing.
    pub(super) fn read(&mut self, exchange: Exchange) {
        self.last_request = exchange;
        if self.unreported.back().is_none_or(|last| exchange.sent >= last.sent + self.timeout / 64) {
            if self.unreported.len() == SAMPLES {
                self.unreported.pop_front();
            }
            self.unreported.push_back(exchange);
        }
    }

    /// Records a write that a quorum acknowledged, and returns the end of the lease that it proves.
    pub(super) fn write(&mut self, exchange: Exchange) -> Moment {
        while let Some(old) = self.unreported.front()
            && old.answered + self.timeout / 4 <= exchange.sent
        {
            self.heard = self.heard.max(old.sent);
            self.unreported.pop_front();
        }
        self.read(exchange);
        self.last_write = exchange;
        (exchange.sent + self.timeout / 2).min(self.heard + self.timeout * 7 / 8)
    }

    /// When the next heartbeat is due, which is a write or else a read.
    pub(super) fn due(&self, write: bool) -> Moment {
        let last = if write { self.last_write } else { self.last_request };
        // Counting from the answer makes every second beat old enough to serve as `r`. A request that
        // sat out an outage proves little, so then the next one is due at once.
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
        assert_eq!(ledger.write(exchange(15_000, 15_001)), at(14_010));
    }

    #[test]
    fn a_request_counts_a_quarter_timeout_after_its_answer() {
        let mut ledger = Ledger::new(T, exchange(0, 1));
        ledger.read(exchange(7000, 9000));
        assert_eq!(ledger.write(exchange(12_999, 13_000)), at(14_000));
        assert_eq!(ledger.write(exchange(13_000, 13_001)), at(21_000));
    }

    /// Beats as `due` asks, with one outage that holds back whatever is sent during it.
    #[test]
    fn an_outage_under_three_eighths_never_breaks_the_lease() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..2000 {
            let trip = Duration::from_millis(random.u64(1..50));
            let start = random.u64(1000..40_000);
            let outage = at(start)..at(start + random.u64(..5800));
            let mut ledger = Ledger::new(T, exchange(0, 1));
            let mut now = at(50);
            let mut until = ledger.write(exchange(10, 50));
            while now < at(80_000) {
                let sent = ledger.due(true).max(now);
                now = if outage.contains(&(sent + trip)) { outage.end } else { sent } + trip;
                assert!(now < until, "lapsed with {outage:?} and a round trip of {trip:?}");
                until = until.max(ledger.write(Exchange { sent, answered: now }));
            }
        }
    }
}
