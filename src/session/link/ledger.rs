//! Works out, from one connection's requests to the leader, until when the session cannot expire.
//!
//! With `T` the session timeout, that is `min(s + T/2, r + 7T/8)`. `s` is the send time of the last
//! write that a quorum acknowledged. `r` is the send time of the handshake, or of the first of three
//! requests: the second was sent `T/4` or more after the first was answered, and the third is a
//! write sent after the second was answered. docs/lease.md has the argument.
//!
//! It also sets the pace of heartbeats. A session that holds a lock, or is next in line, sends a `multi` that only
//! checks, and counts as a write, whenever it has written nothing for `T/8`. Any other session sends a `sync` at that
//! pace, so that its first write already ends a chain of three. Where an old `r` shortens the lease and one more write
//! would complete a newer chain, that write goes at once.
//!
//! While a heartbeat is unanswered, or answers take over `T/32`, heartbeats go every `T/32` without waiting for an
//! answer. They keep that pace for `T/2` after a slow answer, and a holder sends them twice as often once answers take
//! over `T/10`. If each answer takes a time `L`, about `5T/8 - 3L` of lease is then left. Where answers take over
//! `T/5`, no chain completes in time to prove a lease, and heartbeats return to every `T/8`.
//!
//! If a connection's first answer came over `T/4` after its handshake began, a grant waits for the first chain, since
//! the handshake's lease could run out before that.

use std::collections::VecDeque;
use std::time::Duration;

use crate::time::Moment;

/// Samples lie at least `T/64` apart, so this many reach back further than any lease.
const SAMPLES: usize = 128;

#[derive(Debug, Clone, Copy, Default)]
#[cfg_attr(test, derive(PartialEq))]
pub(super) struct Exchange {
    pub(super) sent: Moment,
    pub(super) answered: Moment,
}

impl Exchange {
    pub(super) fn latency(self) -> Duration {
        self.answered.since(self.sent)
    }
}

#[derive(Debug)]
#[cfg_attr(test, derive(Clone, PartialEq))]
pub(super) struct Ledger {
    timeout: Duration,
    /// `r`: the leader has heard from the session at or after this moment.
    heard: Moment,
    /// Recent trips to the leader, oldest first.
    trips: VecDeque<Exchange>,
    last_write: Exchange,
    last_trip: Exchange,
    /// When the last heartbeat was sent, and the last one that was a write.
    last_beat: Moment,
    last_write_beat: Moment,
    /// When the last answer came that took over `T/32`.
    last_slow: Moment,
    /// When the handshake was sent.
    opened: Moment,
}

impl Ledger {
    pub(super) fn new(timeout: Duration, handshake: Exchange) -> Self {
        let ((trips, last_write, last_beat, last_write_beat, last_slow), opened) = (Default::default(), handshake.sent);
        Self {
            timeout,
            heard: opened,
            trips,
            last_write,
            last_trip: handshake,
            last_beat,
            last_write_beat,
            last_slow,
            opened,
        }
    }

    /// Records a request that went to the leader and back. By itself it extends nothing.
    ///
    /// Plain reads do not count: a follower answers them while its leader hears nothing.
    pub(super) fn trip(&mut self, exchange: Exchange) {
        self.last_trip = exchange;
        if exchange.latency() > self.timeout / 32 {
            self.last_slow = exchange.answered;
        }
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
        // of the first reaches the leader ahead of the write. An answer with the same
        // clock reading as the write may have come after the write was sent.
        let second = trips.find(|trip| trip.answered < sent);
        let first = second.and_then(|second| trips.find(|trip| trip.answered + self.timeout / 4 <= second.sent));
        first.map_or(self.heard, |first| self.heard.max(first.sent))
    }

    /// False while the lease rests on a handshake so slow that the first chain may be complete too late.
    pub(super) fn is_steady(&self) -> bool {
        let prompt = |first: &Exchange| first.answered <= self.opened + self.timeout / 4;
        self.heard > self.opened || self.trips.front().is_some_and(prompt)
    }

    /// Records that a heartbeat has been sent.
    pub(super) fn beat(&mut self, now: Moment, write: bool) {
        self.last_beat = now;
        if write {
            self.last_write_beat = now;
        }
    }

    /// When the next heartbeat is due, which is a write or else a `sync`.
    pub(super) fn due(&self, write: bool) -> Moment {
        let (last, beat) =
            if write { (self.last_write, self.last_write_beat) } else { (self.last_trip, self.last_beat) };
        let (latest, latency) = (last.sent.max(beat), self.last_trip.latency());
        // Slowness comes in bursts, and the next one must not find the session with an old `r`.
        let lately_slow = latest < self.last_slow + self.timeout / 2;
        // The first moment at which a write is known to follow the last answer.
        let at_once = last.answered + Duration::from_nanos(1);
        if latency > self.timeout / 5 && beat > last.sent {
            // No chain is short enough to prove a lease, so it is enough to keep the session.
            latest + self.timeout / 8
        } else if write && latency > self.timeout / 10 {
            // Little lease is left, and each of a chain's three requests can be late by one step of this pace.
            latest + self.timeout / 64
        } else if beat > last.sent || latency > self.timeout / 32 || lately_slow {
            // On a slow server a chain takes long enough, without also waiting for each of its requests to be due.
            latest + self.timeout / 32
        } else if write && self.heard + self.timeout * 13 / 32 < last.sent && self.heard_before(at_once) > self.heard {
            // An old `r` has cut the lease short, and one more write would prove a newer one.
            at_once
        } else {
            // Counting from the answer puts every second beat `T/4` apart.
            last.answered + self.timeout / 8
        }
    }
}

#[cfg(test)]
mod check;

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
        for (second, third, until) in [(13_000, 13_101, 21_000), (12_999, 13_101, 14_000), (13_000, 13_100, 14_000)] {
            let mut ledger = Ledger::new(T, exchange(0, 1));
            ledger.trip(exchange(7000, 9000));
            assert_eq!(ledger.write(exchange(second, 13_100)), at(14_000));
            assert_eq!(ledger.write(exchange(third, 13_200)), at(until));
        }
    }

    #[test]
    fn the_write_that_completes_a_chain_is_due_as_soon_as_it_would_count() {
        let mut ledger = Ledger::new(T, exchange(0, 1));
        ledger.trip(exchange(3000, 3001));
        assert_eq!(ledger.write(exchange(8000, 8001)), at(14_000));
        let sent = ledger.due(true);
        assert!(sent < at(8002));
        assert_eq!(ledger.write(Exchange { sent, answered: sent }), sent + T / 2);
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

    /// Connects, locks as soon as it may, and holds for ten timeouts. `answer` says when a request
    /// that is sent at some moment is answered. Returns when the lock was granted, the least lease that
    /// was left afterwards, and the number of heartbeats.
    fn hold(handshake_trips: usize, answer: impl Fn(Moment) -> Moment) -> (Option<Moment>, Duration, usize) {
        let mut now = (0..handshake_trips).fold(at(0), |now, _| answer(now));
        let mut ledger = Ledger::new(T, Exchange { sent: at(0), answered: now });
        let (mut on_the_way, mut until) = (VecDeque::<Exchange>::new(), Moment::default());
        let (mut granted, mut least, mut beats) = (None, T, 0);
        while now < at(0) + 10 * T {
            let due = ledger.due(true).max(now);
            now = on_the_way.front().map_or(due, |first| first.answered.min(due));
            least = granted.map_or(least, |_| least.min(until.since(now)));
            if let Some(write) = on_the_way.front().copied().filter(|first| first.answered == now) {
                on_the_way.pop_front();
                until = until.max(ledger.write(write));
                granted = granted.or((ledger.is_steady() && until.since(now) > T / 6).then_some(now));
            } else {
                ledger.beat(now, true);
                let in_order = on_the_way.back().map_or(now, |last| last.answered);
                on_the_way.push_back(Exchange { sent: now, answered: answer(now).max(in_order) });
                beats += 1;
            }
        }
        (granted, least, beats)
    }

    #[test]
    fn a_holder_keeps_its_lease_on_a_slow_link_or_disk_whenever_that_begins() {
        let mut random = fastrand::Rng::with_seed(6);
        for _ in 0..1000 {
            let onset = at(random.u64(..2) * random.u64(..30_000));
            let (trip, sync) = (T / 8 * random.u32(1..=100) / 100, T * 3 / 40 * random.u32(1..=100) / 100);
            let link = |sent| sent + if sent < onset { Duration::from_millis(1) } else { trip };
            // A write waits for the sync that is under way, and then for its own.
            let phase = Duration::from_millis(random.u64(..2000));
            let disk = |sent: Moment| match (sent + phase).0 % sync.as_nanos() as u64 {
                _ if sent < onset => sent + Duration::from_millis(1),
                gone => sent + (2 * sync - Duration::from_nanos(gone)),
            };
            let trips = random.usize(2..7);
            for (granted, least, _) in [hold(trips, link), hold(2, disk)] {
                let case = format!("{trips} trips of {trip:?} or syncs of {sync:?}, from {onset:?}");
                assert!(granted.is_some_and(|granted| granted < at(0) + T * 3 / 2), "{case}: granted at {granted:?}");
                assert!(least > T / 64, "{case}: {least:?} left");
            }
        }
    }

    #[test]
    fn a_holder_keeps_its_lease_on_a_disk_that_is_slow_in_bursts() {
        let mut random = fastrand::Rng::with_seed(8);
        for _ in 0..1000 {
            let (period, slow) = (random.u64(3000..10_000), random.u64(200..3000));
            let latency = |sent: Moment| match (sent.since(at(0)).as_millis() as u64).checked_sub(20_000) {
                Some(time) if time % period < slow => T * 3 / 20,
                _ => Duration::from_millis(1),
            };
            let (_, least, _) = hold(2, |sent| sent + latency(sent));
            assert!(!least.is_zero(), "lapsed when slow for {slow} ms in every {period}");
        }
    }

    #[test]
    fn heartbeats_are_frequent_only_where_that_saves_a_lease() {
        let beats = |latency| hold(2, |sent| sent + latency).2;
        assert!((75..=85).contains(&beats(Duration::from_millis(1))));
        assert!((300..=320).contains(&beats(T / 10)));
        assert!((600..=640).contains(&beats(T / 8)));
        assert!((75..=90).contains(&beats(T / 4)));
        assert_eq!(hold(2, |sent| sent + T / 4).0, None);
    }
}
