//! One connection of a client: it feeds its answers to the real [`Ledger`], rightly or with a [`Mistake`].

use std::collections::VecDeque;
use std::hash::{Hash, Hasher};
use std::time::Duration;

use super::{Seconds, T};
use crate::session::link::ledger::{Exchange, Ledger};
use crate::time::Moment;

#[derive(Debug, Clone, Copy, PartialEq, Hash)]
pub(super) enum Request {
    Handshake,
    Read,
    Sync,
    Write,
}

/// Wrong rules for the lease. The checker must find a lease that outlasts its session under each.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mistake {
    ReadRenews,
    SyncRenewsForSevenEighths,
    WriteNeedsNoChain,
    ReadStartsChain,
    SyncRenewsForHalf,
    ReadCountsAsWrite,
    SyncCountsAsWrite,
    ChainOfTwo,
    /// A write is taken to follow an answer that has the same clock reading.
    TieCountsAsLater,
}

#[derive(Debug, Clone, Default, PartialEq, Hash)]
pub(super) struct Client {
    /// There is none until the handshake is answered.
    ledger: Option<Ledger>,
    /// The requests that have no answer yet, oldest first, with their send times.
    pub(super) unanswered: VecDeque<(Request, Seconds)>,
    /// A holder's connection has had a write acknowledged. Only a client with a mistake keeps track of that.
    holds: bool,
    /// When the last read was sent and answered. Only [`Mistake::ReadStartsChain`] keeps this.
    last_read: Option<(Seconds, Seconds)>,
}

impl Client {
    pub(super) fn is_connected(&self) -> bool {
        self.ledger.is_some()
    }

    /// Takes the answer to the oldest request, and returns the end of the lease that the answer gives.
    pub(super) fn take_answer(&mut self, now: Seconds, mistake: Option<Mistake>) -> Option<Seconds> {
        use Mistake::*;
        use Request::*;
        let (mut request, sent) = self.unanswered.pop_front().expect("an answer has a request");
        let mut exchange = Exchange { sent: moment(sent), answered: moment(now) };
        let ledger = self.ledger.get_or_insert_with(|| Ledger::new(Duration::from_secs(T.into()), exchange));
        let is_old = |answered: Seconds| answered + T / 4 <= sent;
        // What a mistake takes for the ledger's `r`.
        let mut heard = None;
        self.holds |= request == Write && mistake.is_some();
        match (request, mistake) {
            (Read, Some(ReadRenews)) | (Sync, Some(SyncRenewsForHalf)) if self.holds => return Some(sent + T / 2),
            (Sync, Some(SyncRenewsForSevenEighths)) if self.holds => return Some(sent + T * 7 / 8),
            (Read, Some(ReadCountsAsWrite)) | (Sync, Some(SyncCountsAsWrite)) if self.holds => request = Write,
            (Read, Some(ReadStartsChain)) => self.last_read = Some((sent, now)),
            (Write, Some(ReadStartsChain)) => {
                heard = self.last_read.filter(|(_, answered)| is_old(*answered)).map(|(sent, _)| moment(sent));
            }
            (Write, Some(ChainOfTwo)) => {
                heard = ledger.trips.iter().rfind(|trip| is_old(seconds(trip.answered))).map(|trip| trip.sent);
            }
            (Write, Some(WriteNeedsNoChain)) if sent < seconds(ledger.heard) + T => heard = Some(exchange.sent),
            (Write, Some(TieCountsAsLater)) => exchange.sent = exchange.sent + Duration::from_nanos(1),
            _ => {}
        }
        ledger.heard = heard.map_or(ledger.heard, |heard| ledger.heard.max(heard));
        match request {
            Handshake | Read => {}
            Sync => ledger.trip(exchange),
            Write => return Some(seconds(ledger.write(exchange))),
        }
        None
    }
}

fn moment(time: Seconds) -> Moment {
    Moment::default() + Duration::from_secs(time.into())
}

/// Rounds to the nearest second, so the nanosecond of [`Mistake::TieCountsAsLater`] lengthens no lease.
fn seconds(moment: Moment) -> Seconds {
    moment.since(Moment::default()).as_secs_f64().round() as Seconds
}

/// The checker tells states apart by their hashes. This one leaves out the fields that only pace heartbeats and grants.
impl Hash for Ledger {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let Self {
            heard,
            trips,
            timeout: _,
            last_write: _,
            last_trip: _,
            last_beat: _,
            last_write_beat: _,
            last_slow: _,
            opened: _,
        } = self;
        (heard.0, trips.len()).hash(hasher);
        trips.iter().for_each(|trip| (trip.sent.0, trip.answered.0).hash(hasher));
    }
}
