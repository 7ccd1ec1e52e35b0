//! One ZooKeeper session, as the tasks on the session thread see it: its connection and its lease.

mod attachment;
mod batch;
mod ephemerals;
mod ledger;
mod leftovers;
mod outbox;
mod parents;
mod patience;
mod requests;
mod standing;
mod watch;
mod xids;

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use attachment::Attachment;
pub(super) use attachment::Parting;
pub(crate) use batch::Listed;
use ephemerals::Ephemerals;
pub(crate) use ephemerals::{Ephemeral, Name};
use ledger::Exchange;
use leftovers::Leftovers;
use outbox::Outbox;
use parents::Parents;
use patience::Patience;
pub(crate) use requests::{MultiFault, batches};
use standing::StandingWatches;
pub(crate) use standing::{Interest, News};
use tokio::sync::{Notify, Semaphore};
use watch::Watches;
pub(crate) use watch::{Until, WatchState};
use xids::Abandoned;

use super::connection::{Connection, SessionKey};
use super::dial::{Dialer, Handshake, Resume};
use super::{Config, Health};
use crate::error::LossReason;
use crate::guard::Lease;
use crate::time::{Moment, local_timeout};
use crate::user_code::log;

/// Callers' requests that are under way. The others wait here, where a heartbeat can pass them.
const MOST_UNDER_WAY: usize = 3000;
/// How many throttled requests are sent again per pause. The others wait.
const RETRIES: usize = 64;

/// Once its session has ended, no new request on a link ever returns. Whoever uses one also listens to
/// [`Links`](super::Links), and drops it then.
pub(crate) struct Link {
    pub(crate) config: Arc<Config>,
    /// Empty for none. Every method takes paths relative to it.
    pub(crate) chroot: String,
    itself: Weak<Self>,
    health: Arc<Health>,
    key: SessionKey,
    /// The latest connection, open or not.
    attachment: RefCell<Rc<Attachment>>,
    /// A connection has become usable.
    attached: Notify,
    patience: RefCell<Patience>,
    abandoned: RefCell<Abandoned>,
    under_way: Semaphore,
    retries: Semaphore,
    outbox: Outbox,
    parents: Parents,
    watches: Watches,
    standing: StandingWatches,
    leftovers: Leftovers,
    ephemerals: Ephemerals,
    lease: RefCell<Arc<Lease>>,
    ended: Cell<bool>,
    renewed: Notify,
    demand: Cell<usize>,
    demanded: Notify,
}

impl Link {
    pub(super) fn new(config: Arc<Config>, chroot: String, health: Arc<Health>, handshake: Handshake) -> Rc<Self> {
        let (key, sent) = (handshake.connection.session(), handshake.sent);
        let link = Rc::new_cyclic(|itself| Self {
            config,
            chroot,
            itself: itself.clone(),
            health,
            attachment: Rc::new(Attachment::new(handshake, key.timeout, 0)).into(),
            attached: Notify::new(),
            patience: Patience::new(key.timeout).into(),
            abandoned: RefCell::default(),
            under_way: Semaphore::new(MOST_UNDER_WAY),
            retries: Semaphore::new(RETRIES),
            outbox: Outbox::default(),
            parents: Parents::default(),
            watches: Watches::default(),
            standing: StandingWatches::default(),
            leftovers: Leftovers::default(),
            ephemerals: Ephemerals::default(),
            lease: RefCell::new(Arc::new(Lease::new(Moment::default()))),
            ended: Cell::new(false),
            renewed: Notify::new(),
            demand: Cell::new(0),
            demanded: Notify::new(),
            key,
        });
        link.note_handshake(sent);
        link
    }

    pub(crate) fn session_id(&self) -> i64 {
        self.key.id
    }

    /// The session timeout that the server granted.
    pub(crate) fn timeout(&self) -> Duration {
        self.key.timeout
    }

    /// How long a request can wait in a stalled server: a `syncLimit` of 32 ticks, at the shortest timeout.
    fn longest_stall(&self) -> Duration {
        self.timeout() * 16
    }

    /// What it takes to find the session another connection. It is given up a while after the servers
    /// would have expired it, since they keep it longer if they were down themselves.
    pub(super) fn resume(&self) -> Resume {
        let until = self.health.heard() + self.timeout() * 7 / 5;
        let (patience, leased) = (self.patience.borrow(), self.lease.borrow().remaining().is_ok());
        let hurry = leased.then(|| patience.round_trip());
        Resume { session: self.key.clone(), latency: patience.latency(), hurry, until }
    }

    pub(super) fn adopt(&self, handshake: Handshake) {
        self.note_handshake(handshake.sent);
        self.attachment.replace_with(|last| Rc::new(Attachment::new(handshake, self.timeout(), last.number + 1)));
    }

    fn note_handshake(&self, sent: Moment) {
        let now = Moment::now();
        self.health.note_answer(now);
        // It takes two round trips or more.
        self.patience.borrow_mut().answered(now.since(sent) / 2, false, now);
    }

    /// How many connections have ended. While it stays the same, replies and watch events arrive in
    /// the server's order, and no event is missed.
    pub(crate) fn disconnects(&self) -> u64 {
        let attachment = self.attachment.borrow();
        attachment.number + u64::from(!attachment.connection.is_open())
    }

    /// Waits until a request would be sent at once.
    pub(super) async fn connected(&self) {
        self.usable().await;
    }

    /// Waits until the present connection has ended.
    pub(crate) async fn disconnected(&self) {
        let attachment = self.attachment.borrow().clone();
        attachment.connection.ended().await;
    }

    async fn usable(&self) -> Rc<Attachment> {
        while self.ended.get() || !self.attachment.borrow().is_usable() {
            Box::pin(self.attached.notified()).await;
        }
        self.attachment.borrow().clone()
    }

    /// A hold that starts on more lease than this can expect its renewal in time. On the slowest
    /// disk that holders are promised to survive, a write takes `3T/20`.
    pub(crate) fn least_lease(&self) -> Duration {
        self.timeout() / 6
    }

    /// The lease, if a hold may start on it.
    pub(crate) fn lease(&self) -> Option<Arc<Lease>> {
        let (lease, steady) = (self.lease.borrow(), self.attachment.borrow().ledger.borrow().is_steady());
        (steady && lease.remaining().is_ok_and(|left| left > self.least_lease())).then(|| lease.clone())
    }

    /// Waits until there is a [`lease`](Self::lease).
    pub(crate) async fn renewed(self: &Rc<Self>) -> Arc<Lease> {
        let _demand = self.demand();
        loop {
            if let Some(lease) = self.lease() {
                return lease;
            }
            self.renewed.notified().await;
        }
    }

    /// Keeps the lease renewed for as long as the result lives.
    pub(crate) fn demand(self: &Rc<Self>) -> Demand {
        if self.demand.replace(self.demand.get() + 1) == 0 {
            self.demanded.notify_one();
        }
        Demand(self.clone())
    }

    /// Takes note of a write that a quorum has acknowledged.
    fn note_write(&self, attachment: &Attachment, exchange: Exchange) {
        let until = attachment.ledger.borrow_mut().write(exchange);
        self.patience.borrow_mut().answered(exchange.latency(), true, exchange.answered);
        let lease = self.lease.borrow().clone();
        // Holds on a lease that lapsed stay lost. Later grants get a new one.
        if !lease.extend(until) && !self.ended.get() {
            self.lease.replace(Arc::new(Lease::new(until)));
        }
        if !attachment.proven.replace(true) {
            self.attached.notify_waiters();
        }
        self.renewed.notify_waiters();
    }

    /// Ends every hold of the session.
    pub(super) fn end(&self, reason: LossReason) {
        self.ended.set(true);
        self.lease.borrow().end(reason);
        self.outbox.clear();
    }

    /// Has the servers end the session, on a new connection if need be.
    pub(super) async fn close(&self, dialer: &mut Dialer<'_>) {
        let attachment = self.attachment.borrow().clone();
        let until = Moment::now() + self.timeout() * 7 / 5;
        let mut closed = self.close_on(&*attachment.connection).await;
        while !closed && Moment::now() < until {
            let Some(handshake) = dialer.attach(self.resume()).await else { return };
            closed = self.close_on(&*handshake.connection).await;
        }
    }

    async fn close_on(&self, connection: &dyn Connection) -> bool {
        let limit = self.patience.borrow().limit();
        let closed = local_timeout(limit, connection.close_session()).await;
        connection.hang_up();
        closed.unwrap_or_else(|| {
            self.patience.borrow_mut().left_for_silence();
            false
        })
    }

    /// What a session does in the background, besides its heartbeats. Never returns.
    pub(super) async fn maintain(&self) {
        tokio::join!(self.expire_leases(), self.remove_strays(), self.sweep_for_ever(), self.keep_standing_watches());
    }

    async fn expire_leases(&self) {
        loop {
            let lease = self.lease.borrow().clone();
            if lease.remaining().is_err() {
                self.renewed.notified().await;
                continue;
            }
            lease.run_out().await;
            if self.demand.get() > 0 {
                log!(warn, session = self.session_id(), "the lease ran out; the session's holds are lost");
            }
        }
    }
}

/// See [`Link::demand`].
pub(crate) struct Demand(Rc<Link>);

impl Drop for Demand {
    fn drop(&mut self) {
        self.0.demand.set(self.0.demand.get() - 1);
    }
}
