//! One connection of a session: sending a request on it, its heartbeats, and when to leave it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::pending;
use std::ops::RangeInclusive;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use scopeguard::ScopeGuard;
use tokio::sync::Notify;

use super::ledger::{Exchange, Ledger};
use super::{Link, MOST_UNDER_WAY};
use crate::session::Fault;
use crate::session::connection::{Connection, Reply};
use crate::session::dial::Handshake;
use crate::time::{Moment, back_off, local_sleep};
use crate::user_code::log;

/// A heartbeat that the server throttles is sent this often, before the next one takes over.
const HEARTBEAT_TRIES: usize = 4;

/// How far into the ensemble a request goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    /// A read.
    Server,
    /// A `sync`.
    Leader,
    /// A write.
    Quorum,
}

/// Why a connection was left.
#[derive(PartialEq, Eq)]
pub(crate) enum Parting {
    Silence,
    Broken,
}

pub(super) struct Attachment {
    pub(super) connection: Box<dyn Connection>,
    /// How many connections the locker had before.
    pub(super) number: u64,
    /// When the first write that a quorum acknowledged was sent. Until then the server may be behind, or cut off.
    pub(super) first_write: Cell<Option<Moment>>,
    /// Whether the books have been held against a listing behind that write. Until then no caller's request is sent.
    pub(super) proven: Cell<bool>,
    /// Whether the server has refused that listing.
    pub(super) unlisted: Cell<bool>,
    pub(super) ledger: RefCell<Ledger>,
    /// When the first heartbeat since the last answer was sent.
    silent_since: Cell<Option<Moment>>,
    /// The xids of the writes and syncs that have no answer yet, oldest first.
    unanswered: RefCell<VecDeque<RangeInclusive<u32>>>,
    /// For each request whose caller has gone, oldest first, an xid whose answer shows that it is over.
    pub(super) deserted: RefCell<VecDeque<u32>>,
    /// A request is waiting for a [jam](super::jams) to be cleared.
    pub(super) jammed: Notify,
}

impl Attachment {
    pub(super) fn new(Handshake { connection, sent }: Handshake, timeout: Duration, number: u64) -> Self {
        let timeout = timeout.min(connection.session().timeout);
        let ledger = Ledger::new(timeout, Exchange { sent, answered: Moment::now() }).into();
        let (first_write, proven, unlisted, silent_since, unanswered, deserted, jammed) = Default::default();
        Self { connection, number, first_write, proven, unlisted, ledger, silent_since, unanswered, deserted, jammed }
    }

    fn has_quorum(&self) -> bool {
        self.proven.get() || self.first_write.get().is_some()
    }

    pub(super) fn note_desertion(&self) {
        if self.connection.is_open() {
            self.deserted.borrow_mut().push_back(*self.connection.next_xid().start());
        }
    }
}

impl Link {
    /// Sends one request, once, and takes note of its answer.
    pub(super) async fn exchange<T>(
        &self,
        attachment: &Attachment,
        reach: Reach,
        request: impl FnOnce(&dyn Connection) -> Reply<T>,
    ) -> Result<(T, Exchange), Fault> {
        let connection = &*attachment.connection;
        if reach != Reach::Server {
            let skip = self.xids_to_skip(attachment);
            debug_assert!(skip <= MOST_UNDER_WAY, "a burst of {skip} reads");
            Self::skip_xids(attachment, skip);
            attachment.unanswered.borrow_mut().push_back(connection.next_xid());
        }
        let (xid, sent) = (*connection.next_xid().start(), Moment::now());
        let awaited = scopeguard::guard(attachment, Attachment::note_desertion);
        let outcome = request(connection).await;
        ScopeGuard::into_inner(awaited);
        let exchange = Exchange { sent, answered: Moment::now() };
        match &outcome {
            Err(Fault::Unknown) => {}
            // It does not count as an answer, since another server may have room.
            Err(Fault::Throttled) => self.health.note_throttling(exchange.answered),
            _ => {
                attachment.silent_since.set(None);
                self.health.note_answer(exchange.answered);
            }
        }
        let mut deserted = attachment.deserted.borrow_mut();
        while deserted.front().is_some_and(|first| *first <= xid) {
            deserted.pop_front();
        }
        // Answers come in order, so this also settles the requests that nobody waits for any more.
        // A refusal may overtake others.
        let mut unanswered = attachment.unanswered.borrow_mut();
        while outcome.is_ok() && unanswered.front().is_some_and(|xids| *xids.start() <= xid) {
            unanswered.pop_front();
        }
        outcome.map(|answer| (answer, exchange))
    }

    pub(super) async fn sync_on(&self, attachment: &Attachment) -> Result<(), Fault> {
        let ((), exchange) = self.exchange(attachment, Reach::Leader, |connection| connection.sync()).await?;
        attachment.ledger.borrow_mut().trip(exchange);
        self.patience.borrow_mut().answered(exchange.latency(), false, exchange.answered);
        Ok(())
    }

    /// Keeps the session alive on its connection. Returns once that has ended, or has been left.
    pub(crate) async fn keep_connection(&self) -> Parting {
        let attachment = self.attachment.borrow().clone();
        let parting = tokio::select! {
            biased;
            () = attachment.connection.ended() => Parting::Broken,
            () = self.beat_until_silence(&attachment) => Parting::Silence,
            () = async { self.audit_connection(&attachment).await; pending().await } => Parting::Broken,
            () = self.clear_jams(&attachment) => Parting::Broken,
        };
        attachment.connection.hang_up();
        let unanswered = attachment.unanswered.take();
        if let (Some(first), Some(last)) = (unanswered.front(), unanswered.back()) {
            self.abandoned.borrow_mut().add(*first.start()..=*last.end(), Moment::now() + self.longest_stall());
        }
        if parting == Parting::Silence {
            log!(warn, session = self.session_id(), waited = ?self.patience.borrow().limit(), "leaving a silent server");
            self.patience.borrow_mut().left_for_silence();
        }
        parting
    }

    async fn beat_until_silence(&self, attachment: &Attachment) {
        let mut beats = FuturesUnordered::new();
        let mut overdue = false;
        loop {
            let (now, write) = (Moment::now(), self.demand.get() > 0 || !attachment.has_quorum());
            let due = attachment.ledger.borrow().due(write);
            let leave_at = attachment.silent_since.get().map(|since| since + self.patience.borrow().limit());
            let mut pause = leave_at.map_or(due, |at| at.min(due)).since(now);
            if leave_at.is_none_or(|at| now < at) {
                overdue = false;
            } else if std::mem::replace(&mut overdue, true) {
                return;
            } else {
                // If it was this process that stood still, the answer is waiting to be read.
                pause = self.timeout() / 200;
            }
            if due <= now && !overdue {
                attachment.ledger.borrow_mut().beat(now, write);
                attachment.silent_since.set(attachment.silent_since.get().or(Some(now)));
                beats.push(self.beat(attachment, write));
                continue;
            }
            tokio::select! {
                biased;
                Some(()) = beats.next() => {}
                () = self.demanded.notified(), if !overdue => {}
                () = local_sleep(pause) => {}
            }
        }
    }

    /// A write that changes nothing renews the lease. A `sync` costs the servers no write, and keeps
    /// the ledger fresh enough for a first write to prove a lease.
    async fn beat(&self, attachment: &Attachment, write: bool) {
        for pause in back_off(self.timeout() / 400, self.timeout() / 64).take(HEARTBEAT_TRIES) {
            self.near_safe_xid(attachment).await;
            let outcome = if write { self.write_nothing(attachment).await } else { self.sync_on(attachment).await };
            match outcome {
                Err(Fault::Throttled) => local_sleep(pause).await,
                Err(Fault::Other(cause)) => return log!(warn, cause = cause.text, "the server refused a heartbeat"),
                _ => return,
            }
        }
    }
}
