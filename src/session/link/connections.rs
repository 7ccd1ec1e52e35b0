//! A session's connections, one after the other: when one is usable, sending a request on it, and leaving it.
//!
//! The session, and not the ZooKeeper client, moves from one connection to the next:
//!
//! 1. The connection ends, or its server leaves heartbeats unanswered for longer than [`patience`](super::patience)
//!    allows.
//! 2. Writes that were under way fail as unknown. Reads and deletes wait for the next connection.
//! 3. The [dialer](crate::session::dial) finds a server that takes the session.
//! 4. The new connection carries only heartbeats and one listing, until a quorum has acknowledged a heartbeat and the
//!    [books](super::books) agree with that listing. So its server is not behind, and not cut off. The connection is
//!    then *proven*.
//! 5. Each waiter sets its own watch again. Whoever waits on a zxid of someone else's node reads that node again, since
//!    servers that were restored or filled anew hand out the same zxids twice.

use std::cell::{Cell, Ref, RefCell};
use std::collections::VecDeque;
use std::future::pending;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use scopeguard::ScopeGuard;
use tokio::sync::Notify;

use super::Link;
use super::ledger::{Exchange, Ledger};
use super::patience::Patience;
use super::throttle::MOST_UNDER_WAY;
use super::xids::Abandoned;
use crate::session::connection::{Connection, Reply, SessionKey};
use crate::session::dial::{Dialer, Handshake, Resume};
use crate::session::pace::Hurry;
use crate::session::{Fault, Health, unless};
use crate::time::{Moment, local_timeout};
use crate::user_code::log;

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

/// One connection of a session.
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
    pub(super) silent_since: Cell<Option<Moment>>,
    /// The xids of the writes and syncs that have no answer yet, oldest first.
    unanswered: RefCell<VecDeque<RangeInclusive<u32>>>,
    /// For each request whose caller has gone, oldest first, an xid whose answer shows that it is over.
    pub(super) deserted: RefCell<VecDeque<u32>>,
    /// A request is waiting for a [jam](super::jams) to be cleared.
    pub(super) jammed: Notify,
}

impl Attachment {
    fn new(Handshake { connection, sent }: Handshake, timeout: Duration, number: u64) -> Self {
        let timeout = timeout.min(connection.session().timeout);
        let ledger = Ledger::new(timeout, Exchange { sent, answered: Moment::now() }).into();
        let (first_write, proven, unlisted, silent_since, unanswered, deserted, jammed) = Default::default();
        Self { connection, number, first_write, proven, unlisted, ledger, silent_since, unanswered, deserted, jammed }
    }

    pub(super) fn has_quorum(&self) -> bool {
        self.proven.get() || self.first_write.get().is_some()
    }

    pub(super) fn note_desertion(&self) {
        if self.connection.is_open() {
            self.deserted.borrow_mut().push_back(*self.connection.next_xid().start());
        }
    }
}

pub(super) struct Connections {
    /// Every connection carries the session that has this id.
    key: SessionKey,
    /// Open or not. It is replaced only after it has ended, by one with the next number.
    latest: RefCell<Rc<Attachment>>,
    /// The latest connection may have become usable.
    opened: Notify,
    patience: RefCell<Patience>,
    /// No write or `sync` is sent with one of these xids.
    abandoned: RefCell<Abandoned>,
    health: Arc<Health>,
}

impl Connections {
    pub(super) fn new(handshake: Handshake, number: u64, health: Arc<Health>) -> Self {
        let (key, sent) = (handshake.connection.session(), handshake.sent);
        let first = Rc::new(Attachment::new(handshake, key.timeout, number));
        // A new session has no nodes and has seen nothing yet, and creating it was a write.
        first.proven.set(true);
        let (patience, (opened, abandoned)) = (Patience::new(key.timeout).into(), Default::default());
        let connections = Self { key, latest: first.into(), opened, patience, abandoned, health };
        connections.note_handshake(sent);
        connections
    }

    pub(super) fn latest(&self) -> Rc<Attachment> {
        self.latest.borrow().clone()
    }

    pub(super) fn patience(&self) -> Ref<'_, Patience> {
        self.patience.borrow()
    }

    fn note_handshake(&self, sent: Moment) {
        let now = Moment::now();
        self.health.note_answer(now);
        // It takes two round trips or more.
        self.patience.borrow_mut().answered(now.since(sent) / 2, false, now);
    }

    pub(super) fn note_latency(&self, exchange: Exchange, write: bool) {
        self.patience.borrow_mut().answered(exchange.latency(), write, exchange.answered);
    }

    pub(super) fn note_opening(&self) {
        self.opened.notify_waiters();
    }

    /// Waits for the next [`note_opening`](Self::note_opening).
    pub(super) fn opening(&self) -> impl Future<Output = ()> {
        self.opened.notified()
    }

    /// How many reads have to go ahead of a write.
    pub(super) fn xids_to_skip(&self, attachment: &Attachment) -> u32 {
        self.abandoned.borrow_mut().reads_to_skip(attachment.connection.next_xid(), Moment::now)
    }
}

impl Link {
    pub(crate) fn session_id(&self) -> i64 {
        self.connections.key.id
    }

    /// The session timeout that the server granted.
    pub(crate) fn timeout(&self) -> Duration {
        self.connections.key.timeout
    }

    /// How long a request can wait in a stalled server: a `syncLimit` of 32 ticks, at the shortest timeout.
    pub(super) fn longest_stall(&self) -> Duration {
        self.timeout() * 16
    }

    /// What it takes to find the session another connection. It is given up a while after the servers
    /// would have expired it, since they keep it longer if they were down themselves.
    pub(in crate::session) fn resume(&self) -> Resume {
        let until = self.connections.health.heard() + self.timeout() * 7 / 5;
        let (patience, left) = (self.connections.patience(), self.leases.current().remaining().ok());
        let (round_trip, after_silence) = (patience.round_trip(), patience.has_met_silence());
        let hurry = left.map(|left| Hurry { until: Moment::now() + left, round_trip, after_silence });
        Resume { session: self.connections.key.clone(), latency: patience.latency(), hurry, until }
    }

    pub(in crate::session) fn adopt(&self, handshake: Handshake) {
        assert_eq!(
            handshake.connection.session().id,
            self.connections.key.id,
            "a link would go on with another session"
        );
        debug_assert!(!self.connections.latest().connection.is_open(), "a session has two connections");
        self.connections.note_handshake(handshake.sent);
        let number = self.connections.latest().number + 1;
        self.connections.latest.replace(Attachment::new(handshake, self.timeout(), number).into());
    }

    /// How many of the locker's connections have ended. While it stays the same, replies and watch events
    /// arrive in the server's order, no event is missed, and all zxids are from one history.
    pub(crate) fn disconnects(&self) -> u64 {
        let attachment = self.connections.latest();
        attachment.number + u64::from(!attachment.connection.is_open())
    }

    /// Waits until a request would be sent at once.
    pub(crate) async fn connected(&self) {
        self.usable().await;
    }

    /// Waits until the present connection has ended.
    pub(crate) async fn disconnected(&self) {
        self.connections.latest().connection.ended().await;
    }

    /// Runs `wait` until [`disconnects`](Self::disconnects) has grown past `since`. This is for a wait that
    /// rests on a zxid: servers that were restored or filled anew hand out the same ones again.
    pub(crate) fn until_reconnect<F: Future>(&self, since: u64, wait: F) -> impl Future<Output = Option<F::Output>> {
        let ended = async move {
            while self.connections.latest().number < since {
                self.connections.opening().await;
            }
            if self.disconnects() == since {
                self.disconnected().await;
            }
        };
        unless(ended, wait)
    }

    pub(super) fn is_usable(&self) -> bool {
        let attachment = self.connections.latest();
        let is_open = !self.background.has_ended() && attachment.connection.is_open();
        is_open && attachment.proven.get() && self.is_clear(&attachment)
    }

    pub(super) async fn usable(&self) -> Rc<Attachment> {
        while !self.is_usable() {
            Box::pin(self.connections.opening()).await;
        }
        self.connections.latest()
    }

    /// Sends one request, once, and takes note of its answer.
    pub(super) async fn exchange<T>(
        &self,
        attachment: &Attachment,
        reach: Reach,
        request: impl FnOnce(&dyn Connection) -> Reply<T>,
    ) -> Result<(T, Exchange), Fault> {
        let connection = &*attachment.connection;
        if reach != Reach::Server {
            let skip = self.connections.xids_to_skip(attachment);
            debug_assert!(skip <= MOST_UNDER_WAY, "a burst of {skip} reads");
            mark!("a write skips abandoned xids", skip > 0);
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
            Err(Fault::Throttled) => self.connections.health.note_throttling(exchange.answered),
            _ => {
                attachment.silent_since.set(None);
                self.connections.health.note_answer(exchange.answered);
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
        self.connections.note_latency(exchange, false);
        Ok(())
    }

    /// Keeps the session alive on its connection. Returns once that has ended, or has been left.
    pub(crate) async fn keep_connection(&self) -> Parting {
        let attachment = self.connections.latest();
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
            let until = Moment::now() + self.longest_stall();
            self.connections.abandoned.borrow_mut().add(*first.start()..=*last.end(), until);
        }
        if parting == Parting::Silence {
            mark!("a silent server is left");
            let waited = self.connections.patience().limit();
            log!(warn, session = self.session_id(), ?waited, "leaving a silent server");
            self.connections.patience.borrow_mut().left_for_silence();
        }
        parting
    }

    /// Has the servers end the session, on a new connection if need be.
    pub(in crate::session) async fn close(&self, dialer: &mut Dialer<'_>) {
        let attachment = self.connections.latest();
        let until = Moment::now() + self.timeout() * 7 / 5;
        let mut closed = self.close_on(&*attachment.connection).await;
        while !closed && Moment::now() < until {
            mark!("a close needs another connection");
            let Some(handshake) = dialer.attach(self.resume()).await else { return };
            closed = self.close_on(&*handshake.connection).await;
        }
    }

    async fn close_on(&self, connection: &dyn Connection) -> bool {
        let limit = self.connections.patience().limit();
        let closed = local_timeout(limit, connection.close_session()).await;
        connection.hang_up();
        closed.unwrap_or_else(|| {
            self.connections.patience.borrow_mut().left_for_silence();
            false
        })
    }
}
