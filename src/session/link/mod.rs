//! One ZooKeeper session, as the tasks on the session thread see it: its connection and its lease.

mod attachment;
mod audit;
mod batch;
mod books;
mod directories;
mod ephemerals;
mod inherit;
mod jams;
mod ledger;
mod outbox;
mod parents;
mod patience;
mod requests;
mod standing;
mod suspects;
mod wards;
mod watch;
mod xids;

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use attachment::Attachment;
pub(super) use attachment::Parting;
pub(crate) use batch::Listed;
use books::Books;
pub(crate) use books::{Booking, Space};
pub(crate) use directories::{MARK, is_marked};
pub(crate) use ephemerals::{Ephemeral, Name};
use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use inherit::Inherited;
pub(crate) use inherit::{AclOf, Acls};
use ledger::Exchange;
use outbox::Outbox;
use parents::Parents;
use patience::Patience;
pub(crate) use requests::{MultiFault, batches};
use standing::StandingWatches;
pub(crate) use standing::{Interest, News};
use suspects::Suspects;
use tokio::sync::{Notify, Semaphore};
use watch::Watches;
pub(crate) use watch::{ChildrenVersion, Until, WatchState};
use xids::Abandoned;

use super::connection::{Connection, SessionKey};
use super::dial::{Dialer, Handshake, Hurry, Resume};
use super::keeper::Keeper;
use super::room::{Room, SESSION_BYTES};
use super::{Acl, Config, Health, Sharing};
use crate::error::LossReason;
use crate::lock::Lease;
use crate::time::{Moment, local_timeout};
use crate::user_code::log;

/// Callers' requests that are under way. The others wait here, where a heartbeat can pass them.
const MOST_UNDER_WAY: u32 = 3000;
/// How many throttled requests are sent again per pause. The others wait.
const RETRIES: usize = 64;
/// The same for refused deletes. Each refusal costs the servers a write.
const INSISTING: usize = 8;

/// Once its session has ended, no new request on a link ever returns. Whoever uses one also listens to
/// [`Links`](super::Links), and drops it then.
pub(crate) struct Link {
    pub(crate) config: Arc<Config>,
    /// Empty for none. Every method takes paths relative to it.
    pub(crate) chroot: String,
    pub(crate) room: Arc<Room>,
    itself: Weak<Self>,
    health: Arc<Health>,
    /// Every connection of this link carries the session that has this id.
    key: SessionKey,
    /// Once it is set, the lease has ended, nothing more is sent, and `spawned` stays empty.
    ended: Cell<bool>,

    /// The latest connection, open or not. It is replaced only after it has ended, by one with the next number.
    attachment: RefCell<Rc<Attachment>>,
    /// The connection has become usable.
    opened: Notify,
    patience: RefCell<Patience>,
    /// No write or `sync` is sent with one of these xids.
    abandoned: RefCell<Abandoned>,

    /// Each request of a caller has some of these until it is answered, and is sent only on a usable connection.
    /// A suspect waits for all of them, so a request's future must be polled or dropped, and never left lying.
    under_way: Semaphore,
    retries: Semaphore,
    insisting: Semaphore,
    suspects: RefCell<Suspects>,
    outbox: Outbox,
    parents: Parents,
    /// [`Config::node_acl`], in the form that contenders share.
    node_acl: Rc<[Acl]>,
    inherited: Inherited,
    pub(crate) sharing: Rc<Sharing>,

    /// A path has its waiters in only one of these two at a time.
    watches: Watches,
    standing: StandingWatches,

    /// Every ephemeral create is in the books when it is sent, and a node that they cover is never taken for a stray.
    books: Rc<Books>,
    /// What the bookings have left of [`SESSION_BYTES`].
    space: Arc<Semaphore>,

    /// Only a write that a quorum has acknowledged extends it. It is replaced only after it has ended.
    lease: RefCell<Arc<Lease>>,
    renewed: Notify,
    /// How many [`Demand`]s there are. While there is one, the heartbeats are writes.
    demand: Cell<usize>,
    demanded: Notify,

    /// Background work that has not been started yet.
    spawned: RefCell<Vec<LocalBoxFuture<'static, ()>>>,
    spawning: Notify,
}

impl Link {
    /// `number` is how many connections the locker has had before.
    pub(super) fn new(keeper: &Keeper, handshake: Handshake, number: u64) -> Rc<Self> {
        let (key, sent) = (handshake.connection.session(), handshake.sent);
        let attachment = Attachment::new(handshake, key.timeout, number);
        // A new session has no nodes and has seen nothing yet, and creating it was a write.
        attachment.proven.set(true);
        let link = Rc::new_cyclic(|itself| Self {
            config: keeper.config.clone(),
            chroot: keeper.servers.chroot.clone(),
            room: keeper.room.clone(),
            itself: itself.clone(),
            health: keeper.health.clone(),
            ended: Cell::new(false),
            attachment: Rc::new(attachment).into(),
            opened: Notify::new(),
            patience: Patience::new(key.timeout).into(),
            abandoned: RefCell::default(),
            under_way: Semaphore::new(MOST_UNDER_WAY as usize),
            retries: Semaphore::new(RETRIES),
            insisting: Semaphore::new(INSISTING),
            suspects: RefCell::default(),
            outbox: Outbox::default(),
            parents: Parents::default(),
            node_acl: keeper.config.node_acl.as_slice().into(),
            inherited: Inherited::default(),
            sharing: Rc::default(),
            watches: Watches::default(),
            standing: StandingWatches::default(),
            books: Rc::default(),
            space: Arc::new(Semaphore::new(SESSION_BYTES)),
            lease: RefCell::new(Arc::new(Lease::new(Moment::default()).with_grace(key.timeout))),
            renewed: Notify::new(),
            demand: Cell::new(0),
            demanded: Notify::new(),
            spawned: RefCell::default(),
            spawning: Notify::new(),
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
        let (patience, left) = (self.patience.borrow(), self.lease.borrow().remaining().ok());
        let (round_trip, after_silence) = (patience.round_trip(), patience.has_met_silence());
        let hurry = left.map(|left| Hurry { until: Moment::now() + left, round_trip, after_silence });
        Resume { session: self.key.clone(), latency: patience.latency(), hurry, until }
    }

    pub(super) fn adopt(&self, handshake: Handshake) {
        assert_eq!(handshake.connection.session().id, self.key.id, "a link would go on with another session");
        debug_assert!(!self.attachment.borrow().connection.is_open(), "a session has two connections");
        self.note_handshake(handshake.sent);
        self.attachment.replace_with(|last| Rc::new(Attachment::new(handshake, self.timeout(), last.number + 1)));
    }

    fn note_handshake(&self, sent: Moment) {
        let now = Moment::now();
        self.health.note_answer(now);
        // It takes two round trips or more.
        self.patience.borrow_mut().answered(now.since(sent) / 2, false, now);
    }

    /// How many of the locker's connections have ended. While it stays the same, replies and watch events
    /// arrive in the server's order, no event is missed, and all zxids are from one history.
    pub(crate) fn disconnects(&self) -> u64 {
        let attachment = self.attachment.borrow();
        attachment.number + u64::from(!attachment.connection.is_open())
    }

    /// Waits until a request would be sent at once.
    pub(crate) async fn connected(&self) {
        self.usable().await;
    }

    /// Waits until the present connection has ended.
    pub(crate) async fn disconnected(&self) {
        let attachment = self.attachment.borrow().clone();
        attachment.connection.ended().await;
    }

    /// Runs `wait` until [`disconnects`](Self::disconnects) has grown past `since`. This is for a wait that
    /// rests on a zxid: servers that were restored or filled anew hand out the same ones again.
    pub(crate) async fn until_reconnect<T>(&self, since: u64, wait: impl Future<Output = T>) -> Option<T> {
        let ended = async {
            while self.attachment.borrow().number < since {
                self.opened.notified().await;
            }
            if self.disconnects() == since {
                self.disconnected().await;
            }
        };
        tokio::select! {
            biased;
            () = ended => None,
            output = wait => Some(output),
        }
    }

    fn is_usable(&self) -> bool {
        let attachment = self.attachment.borrow();
        !self.ended.get() && attachment.proven.get() && attachment.connection.is_open() && self.is_clear(&attachment)
    }

    async fn usable(&self) -> Rc<Attachment> {
        while !self.is_usable() {
            Box::pin(self.opened.notified()).await;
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
        let (lease, attachment) = (self.lease.borrow(), self.attachment.borrow());
        // Until a new connection is proven, the node of that hold may be missing.
        let steady = attachment.proven.get() && attachment.ledger.borrow().is_steady();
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
            self.lease.replace(Arc::new(Lease::new(until).with_grace(self.timeout())));
        }
        attachment.first_write.set(attachment.first_write.get().or(Some(exchange.sent)));
        self.renewed.notify_waiters();
    }

    /// Ends every hold of the session.
    pub(super) fn end(&self, reason: LossReason) {
        self.ended.set(true);
        self.lease.borrow().end(reason);
        self.books.log_losses();
        self.outbox.clear();
        drop(self.spawned.take());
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
    pub(super) async fn maintain(self: &Rc<Self>) {
        tokio::join!(
            self.expire_leases(),
            self.audit_after_losses(),
            self.audit_when_unsure(),
            self.remove_strays(),
            self.run_spawned()
        );
    }

    /// Runs `work` in the background, for as long as the session lasts.
    pub(super) fn spawn(&self, work: impl Future<Output = ()> + 'static) {
        if !self.ended.get() {
            self.spawned.borrow_mut().push(work.boxed_local());
            self.spawning.notify_one();
        }
    }

    async fn run_spawned(&self) {
        let mut running = FuturesUnordered::new();
        loop {
            running.extend(self.spawned.take());
            tokio::select! {
                biased;
                Some(()) = running.next() => {}
                () = self.spawning.notified() => {}
            }
        }
    }

    async fn expire_leases(&self) {
        loop {
            let lease = self.lease.borrow().clone();
            let has_ended = lease.remaining().is_err();
            self.books.log_losses();
            if has_ended {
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
