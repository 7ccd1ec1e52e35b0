//! A session's lease, and the heartbeats that renew it. The [ledger](super::ledger) has the arithmetic.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::Notify;

use super::Link;
use super::connections::Attachment;
use super::ledger::Exchange;
use crate::clock::Clock;
use crate::lock::Lease;
use crate::session::Fault;
use crate::time::{Moment, back_off, local_sleep};
use crate::user_code::log;

/// A heartbeat that the server throttles is sent this often, before the next one takes over.
const HEARTBEAT_TRIES: usize = 4;

pub(super) struct Leases {
    /// Only a write that a quorum has acknowledged extends it. It is replaced only after it has ended.
    current: RefCell<Arc<Lease>>,
    /// There has been such a write, or a new connection has been proven.
    renewed: Notify,
    /// How many [`Demand`]s there are. While there is one, the heartbeats are writes.
    demand: Cell<usize>,
    demanded: Notify,
}

impl Leases {
    pub(super) fn new(timeout: Duration) -> Self {
        let (renewed, demand, demanded) = Default::default();
        Self {
            current: Arc::new(Lease::new(Clock::own(), Moment::default()).with_grace(timeout)).into(),
            renewed,
            demand,
            demanded,
        }
    }

    pub(super) fn current(&self) -> Arc<Lease> {
        self.current.borrow().clone()
    }

    /// Waits until a quorum has acknowledged a write on `attachment`.
    pub(super) async fn first_write(&self, attachment: &Attachment) {
        while attachment.first_write.get().is_none() {
            self.renewed.notified().await;
        }
    }

    /// Wakes those who wait for a lease, since a new connection has been proven.
    pub(super) fn note_proof(&self) {
        self.renewed.notify_waiters();
    }
}

impl Link {
    /// A hold that starts on more lease than this can expect its renewal in time. On the slowest
    /// disk that holders are promised to survive, a write takes `3T/20`.
    pub(crate) fn least_lease(&self) -> Duration {
        self.timeout() / 6
    }

    /// The lease, if a hold may start on it.
    pub(crate) fn lease(&self) -> Option<Arc<Lease>> {
        let (lease, attachment) = (self.leases.current.borrow(), self.connections.latest());
        // Until a new connection is proven, the node of that hold may be missing.
        let steady = attachment.proven.get() && attachment.ledger.borrow().is_steady();
        mark!("an unproven connection withholds a lease", !attachment.proven.get() && lease.remaining().is_ok());
        mark!("a slow handshake withholds a lease", attachment.proven.get() && !steady);
        (steady && lease.remaining().is_ok_and(|left| left > self.least_lease())).then(|| lease.clone())
    }

    /// Waits until there is a [`lease`](Self::lease).
    pub(crate) async fn renewed(self: &Rc<Self>) -> Arc<Lease> {
        let _demand = self.demand();
        loop {
            if let Some(lease) = self.lease() {
                return lease;
            }
            self.leases.renewed.notified().await;
        }
    }

    /// Keeps the lease renewed for as long as the result lives.
    pub(crate) fn demand(self: &Rc<Self>) -> Demand {
        if self.leases.demand.replace(self.leases.demand.get() + 1) == 0 {
            self.leases.demanded.notify_one();
        }
        Demand(self.clone())
    }

    /// Takes note of a write that a quorum has acknowledged.
    pub(super) fn note_write(&self, attachment: &Attachment, exchange: Exchange) {
        let until = attachment.ledger.borrow_mut().write(exchange);
        self.connections.note_latency(exchange, true);
        let lease = self.leases.current();
        // Holds on a lease that lapsed stay lost. Later grants get a new one.
        if !lease.extend(until) && !self.background.has_ended() {
            debug_assert!(lease.remaining().is_err(), "a session has two leases");
            self.leases.current.replace(Arc::new(Lease::new(Clock::own(), until).with_grace(self.timeout())));
        }
        attachment.first_write.set(attachment.first_write.get().or(Some(exchange.sent)));
        self.leases.renewed.notify_waiters();
    }

    /// Logs the holds that end with each lease. Never returns.
    pub(super) async fn expire_leases(&self) {
        loop {
            let lease = self.leases.current();
            let has_ended = lease.remaining().is_err();
            self.books.log_losses();
            if has_ended {
                self.leases.renewed.notified().await;
                continue;
            }
            lease.run_out().await;
            if self.leases.demand.get() > 0 {
                mark!("a lease that is needed runs out");
                log!(warn, session = self.session_id(), "the lease ran out; the session's holds are lost");
            }
        }
    }

    /// Sends heartbeats, and returns once the server has left them unanswered for too long.
    pub(super) async fn beat_until_silence(&self, attachment: &Attachment) {
        let mut beats = FuturesUnordered::new();
        let mut overdue = false;
        loop {
            let (now, write) = (Moment::now(), self.leases.demand.get() > 0 || !attachment.has_quorum());
            let due = attachment.ledger.borrow().due(write);
            let leave_at = attachment.silent_since.get().map(|since| since + self.connections.patience().limit());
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
                () = self.leases.demanded.notified(), if !overdue => {}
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
            mark!("a heartbeat is throttled", outcome == Err(Fault::Throttled));
            match outcome {
                Err(Fault::Throttled) => local_sleep(pause).await,
                Err(Fault::Other(cause)) => return log!(warn, cause = cause.text, "the server refused a heartbeat"),
                _ => return,
            }
        }
    }
}

/// See [`Link::demand`].
pub(crate) struct Demand(Rc<Link>);

impl Drop for Demand {
    fn drop(&mut self) {
        self.0.leases.demand.set(self.0.leases.demand.get() - 1);
    }
}
