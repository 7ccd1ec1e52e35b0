//! A store's connections: a few that one lock has to itself, and two that all the others share.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, OnceCell, OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::connection::{Connection, POOLED};
use super::settings::Settings;
use crate::store::backend::{Fault, Timing};
use crate::store::connection::Patience;

/// Connections that one lock can have to itself.
const OWN: usize = 5;
/// So many of them are left for waiters, since only there can one wait in the server's queue.
const FOR_WAITERS: usize = 2;

pub(super) struct Pool {
    settings: Settings,
    pub(super) timing: Timing,
    /// How many tries to connect have failed. It says whose turn it is among the hosts.
    failures: Cell<usize>,
    connecting: Patience,
    vetted: OnceCell<()>,
    slots: Arc<Semaphore>,
    idle: RefCell<Vec<Connection>>,
    /// It holds the other locks, so nothing on it may ever wait.
    pub(super) locks: Shared,
    /// It sets and clears their marks.
    pub(super) marks: Shared,
}

/// The right to one of the [`OWN`] connections.
pub(super) type Slot = OwnedSemaphorePermit;

pub(super) struct Shared {
    current: Mutex<Option<Rc<Connection>>>,
    pub(super) patience: Patience,
}

impl Pool {
    pub(super) fn new(settings: Settings, timing: Timing) -> Self {
        let shared = || Shared { current: Mutex::default(), patience: Patience::new(timing, 1) };
        let (failures, vetted, idle) = Default::default();
        // Opening a connection takes five round trips or more, so it may have half of the connect timeout.
        let longer = |span: Duration| span.saturating_add(span / 2);
        let opening = Timing { ttl: longer(timing.ttl), connect_timeout: longer(timing.connect_timeout) };
        let (connecting, slots) = (Patience::new(opening, settings.hosts.len()), Arc::new(Semaphore::new(OWN)));
        Self { settings, timing, failures, connecting, vetted, slots, idle, locks: shared(), marks: shared() }
    }

    pub(super) fn slot(&self, for_waiter: bool) -> Option<Slot> {
        let permit = self.slots.clone().try_acquire_owned().ok();
        permit.filter(|_| for_waiter || self.slots.available_permits() >= FOR_WAITERS)
    }

    pub(super) async fn own(&self, _: &Slot) -> Result<Connection, Fault> {
        let idle = std::iter::from_fn(|| self.idle.borrow_mut().pop()).find(|idle| !idle.is_closed());
        if let Some(connection) = idle { Ok(connection) } else { self.connect().await }
    }

    /// For a connection that holds nothing.
    pub(super) fn put_back(&self, connection: Connection) {
        self.idle.borrow_mut().push(connection);
    }

    /// After a failure, the idle connections probably lead to the same dead server.
    pub(super) fn close_idle(&self) {
        self.idle.take();
    }

    pub(super) async fn shared(&self, shared: &Shared) -> Result<Rc<Connection>, Fault> {
        let mut current = shared.current.lock().await;
        let connection = match current.take().filter(|connection| !connection.is_closed()) {
            Some(connection) => connection,
            None => Rc::new(self.connect().await?),
        };
        Ok(current.insert(connection).clone())
    }

    /// Closes unused connections before the server does, which it would log as an error.
    pub(super) fn close_unused(&self) {
        let stale = |connection: &Connection| connection.silence() > self.timing.renewal_interval();
        self.idle.borrow_mut().retain(|connection| !stale(connection));
        for mut current in [&self.locks, &self.marks].into_iter().filter_map(|shared| shared.current.try_lock().ok()) {
            current.take_if(|connection| Rc::strong_count(connection) == 1 && stale(connection));
        }
    }

    async fn connect(&self) -> Result<Connection, Fault> {
        let (first, turn) = (Cell::new(None), Cell::new(0));
        let next_turn = || {
            turn.set(self.failures.get());
            turn.get()
        };
        let connect = async {
            let vet = || async { self.open_and_vet(next_turn()).await.map(|connection| first.set(Some(connection))) };
            self.vetted.get_or_try_init(vet).await?;
            let connection = match first.take() {
                Some(connection) => connection,
                None => self.connecting.wait(self.open(next_turn())).await?,
            };
            self.connecting.wait(connection.prepare(self.timing)).await.map(|()| connection)
        };
        connect.await.inspect_err(|_| self.failures.set(self.failures.get().max(turn.get() + 1)))
    }

    async fn open(&self, turn: usize) -> Result<Connection, Fault> {
        Connection::open(&self.settings, turn % self.settings.hosts.len()).await
    }

    /// A pooler in transaction mode gives two connections the same server process, or one connection several.
    async fn open_and_vet(&self, turn: usize) -> Result<Connection, Fault> {
        let limit = self.connecting.limit();
        // A role or a pool may allow only one connection.
        let (first, second) = match tokio::join!(self.connecting.wait(self.open(turn)), timeout(limit, self.open(turn)))
        {
            (Ok(first), second) => (first, second.ok().and_then(Result::ok)),
            (Err(_), Ok(Ok(only))) => (only, None),
            (Err(fault), _) => return Err(fault),
        };
        let process = self.connecting.wait(first.server_process()).await?;
        let other = timeout(limit, async { second?.server_process().await.ok() }).await;
        if other.is_ok_and(|other| other.as_ref() == Some(&process))
            || self.connecting.wait(first.server_process()).await? != process
        {
            return Err(Fault::Refused(POOLED.into()));
        }
        Ok(first)
    }
}
