//! One ZooKeeper session, as the tasks on the session thread see it: its lease and its heartbeat.

mod ledger;
mod requests;
mod strays;
mod watch;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use ledger::{Exchange, Ledger};
pub(crate) use requests::{Fault, Mode, MultiFault, Op, Stat};
use strays::Strays;
use tokio::sync::Notify;
use watch::Watches;
pub(crate) use watch::{Change, Until, Vigil};
use zookeeper_client as zk;

use super::config::Config;
use crate::error::LossReason;
use crate::guard::Lease;
use crate::time::Moment;

/// Once its session has ended, no request on a link ever returns. Whoever uses one also listens to
/// [`Links`](super::Links), and drops it then.
pub(crate) struct Link {
    pub(crate) config: Arc<Config>,
    /// Empty for none. Every method takes paths relative to it.
    pub(super) chroot: String,
    pub(super) client: zk::Client,
    watches: Watches,
    strays: RefCell<Strays>,
    ledger: RefCell<Ledger>,
    lease: RefCell<Arc<Lease>>,
    ended: Cell<bool>,
    renewed: Notify,
    demand: Cell<usize>,
    demanded: Notify,
    states: RefCell<zk::StateWatcher>,
    epoch: Cell<u64>,
}

impl Link {
    /// For a client that has just connected, after a handshake that began at `sent`.
    pub(super) fn new(config: Arc<Config>, chroot: String, client: zk::Client, sent: Moment) -> Self {
        let handshake = Exchange { sent, answered: Moment::now() };
        Self {
            config,
            chroot,
            watches: Watches::default(),
            strays: RefCell::default(),
            ledger: RefCell::new(Ledger::new(client.session_timeout(), handshake)),
            lease: RefCell::new(Arc::new(Lease::new(Moment::default()))),
            ended: Cell::new(false),
            renewed: Notify::new(),
            demand: Cell::new(0),
            demanded: Notify::new(),
            states: RefCell::new(client.state_watcher()),
            epoch: Cell::new(0),
            client,
        }
    }

    pub(crate) fn session_id(&self) -> i64 {
        self.client.session_id().0
    }

    /// The session timeout that the server granted.
    pub(super) fn timeout(&self) -> Duration {
        self.client.session_timeout()
    }

    /// A number that changes whenever the connection drops or comes back. While it stays the same,
    /// replies and watch events arrive in the server's order.
    pub(crate) fn epoch(&self) -> u64 {
        if self.states.borrow_mut().changed().now_or_never().is_some() {
            self.epoch.set(self.epoch.get() + 1);
        }
        self.epoch.get()
    }

    /// Waits until the client believes that it has a connection.
    pub(super) async fn connected(&self) {
        let mut states = self.client.state_watcher();
        while states.state() != zk::SessionState::SyncConnected {
            states.changed().await;
        }
    }

    /// The lease, if enough of it is left to start a hold on.
    pub(crate) fn lease(&self) -> Option<Arc<Lease>> {
        let lease = self.lease.borrow();
        lease.remaining().is_ok_and(|left| left > self.timeout() / 4).then(|| lease.clone())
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

    fn note_sync(&self, sent: Moment) {
        self.ledger.borrow_mut().trip(Exchange { sent, answered: Moment::now() });
    }

    fn note_write(&self, sent: Moment) {
        let until = self.ledger.borrow_mut().write(Exchange { sent, answered: Moment::now() });
        let mut lease = self.lease.borrow_mut();
        // Holds on a lease that lapsed stay lost. Later grants get a new one.
        if !lease.extend(until) && !self.ended.get() {
            *lease = Arc::new(Lease::new(until));
        }
        self.renewed.notify_waiters();
    }

    /// Ends every hold of the session.
    pub(super) fn end(&self, reason: LossReason) {
        self.ended.set(true);
        self.lease.borrow().end(reason);
    }

    /// Everything that a session does on a timer. Never returns.
    pub(super) async fn maintain(&self) {
        tokio::join!(self.beat(), self.expire_leases(), self.sweep(), self.remove_strays());
    }

    async fn beat(&self) {
        loop {
            let write = self.demand.get() > 0;
            let pause = self.ledger.borrow().due(write).since(Moment::now());
            if !pause.is_zero() {
                tokio::select! {
                    () = tokio::time::sleep(pause) => {}
                    () = self.demanded.notified() => {}
                }
            } else if write {
                self.barrier().await;
            } else {
                // It costs the servers no write, and keeps the ledger fresh enough for a first write to prove a lease.
                if self.sync().await.is_err() {
                    tokio::time::sleep(self.timeout() / 8).await;
                }
            }
        }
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
                tracing::warn!(session = self.session_id(), "the lease ran out; the session's holds are lost");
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
