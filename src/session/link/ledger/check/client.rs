//! One connection of a client: it feeds its answers to the real [`Ledger`], rightly or with a [`Mistake`].

use std::collections::VecDeque;
use std::hash::{Hash, Hasher};

use super::T;
use crate::session::link::ledger::{Exchange, Ledger};
use crate::time::Moment;

#[derive(Debug, Clone, Copy, PartialEq, Hash)]
pub(super) enum Request {
    Handshake,
    Read,
    Sync,
    Write,
}

/// The lease mistakes of docs/simulator.md.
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
}

#[derive(Debug, Clone, Default, PartialEq, Hash)]
pub(super) struct Client {
    /// There is none until the handshake is answered.
    ledger: Option<Ledger>,
    /// The requests that have no answer yet, oldest first, with their send times.
    pub(super) unanswered: VecDeque<(Request, Moment)>,
    /// Only [`Mistake::ReadStartsChain`] keeps this.
    last_read: Option<Exchange>,
}

impl Client {
    pub(super) fn is_connected(&self) -> bool {
        self.ledger.is_some()
    }

    /// Takes the answer to the oldest request, and returns the end of the lease that the answer gives.
    pub(super) fn take_answer(&mut self, now: Moment, mistake: Option<Mistake>) -> Option<Moment> {
        let (request, sent) = self.unanswered.pop_front().expect("an answer has a request");
        let exchange = Exchange { sent, answered: now };
        let ledger = self.ledger.get_or_insert_with(|| Ledger::new(T, exchange));
        let is_old = |first: &Exchange| first.answered + T / 4 <= sent;
        // What a mistake takes for the ledger's `r`.
        let mut heard = None;
        match (request, mistake) {
            (Request::Read, Some(Mistake::ReadRenews)) => return Some(sent + T / 2),
            (Request::Sync, Some(Mistake::SyncRenewsForHalf)) => return Some(sent + T / 2),
            (Request::Sync, Some(Mistake::SyncRenewsForSevenEighths)) => return Some(sent + T * 7 / 8),
            (Request::Read, Some(Mistake::ReadCountsAsWrite)) => return Some(ledger.write(exchange)),
            (Request::Sync, Some(Mistake::SyncCountsAsWrite)) => return Some(ledger.write(exchange)),
            (Request::Read, Some(Mistake::ReadStartsChain)) => self.last_read = Some(exchange),
            (Request::Write, Some(Mistake::ReadStartsChain)) => heard = self.last_read.filter(is_old),
            (Request::Write, Some(Mistake::ChainOfTwo)) => heard = ledger.trips.iter().copied().rfind(is_old),
            (Request::Write, Some(Mistake::WriteNeedsNoChain)) if sent < ledger.heard + T => heard = Some(exchange),
            _ => {}
        }
        ledger.heard = heard.map_or(ledger.heard, |first| ledger.heard.max(first.sent));
        match request {
            Request::Handshake | Request::Read => {}
            Request::Sync => ledger.trip(exchange),
            Request::Write => return Some(ledger.write(exchange)),
        }
        None
    }
}

/// The checker tells states apart by their hashes. This one leaves out what [`Ledger::write`] does not read.
impl Hash for Ledger {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.heard, &self.trips).hash(hasher);
    }
}

impl Hash for Moment {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u64(self.0);
    }
}
