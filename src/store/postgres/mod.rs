//! PostgreSQL: an advisory lock that a connection holds, and a token from a table.
//!
//! The server ends a session that has been idle for the TTL. That frees the locks of a silent
//! holder, so any statement renews them.
//!
//! While the [`pool`] has one to spare, a lock has a connection to itself. There it waits in the server's queue,
//! and commits its token with the statement that takes it. Further locks share one connection, and poll.

mod connection;
mod dial;
mod pool;
mod settings;
#[cfg(feature = "tls")]
mod unverified;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use connection::Connection;
use pool::{Pool, Slot};
pub(super) use settings::Settings;
use sha2::{Digest, Sha256};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{sleep, timeout};

use super::backend::{Acquisition, Answer, Backend, Fault, Grant, Renewal, Timing};
use super::connection::{Patience, Polling};
use crate::error::LossReason;
use crate::time::Moment;

const SLOW_COMMIT: &str = "timed out; the server may be waiting for a synchronous standby";

pub(super) struct Postgres {
    pool: Rc<Pool>,
    closer: JoinHandle<()>,
    /// For the connections that one lock has to itself.
    patience: Patience,
    /// The keys that are in use on the shared connection, and whether each has been granted. A session
    /// gets a lock that it holds again, so two paths with one key have to be kept apart here.
    keys: RefCell<HashMap<i64, bool>>,
    polling: Polling,
}

impl Postgres {
    pub(super) fn new(settings: Settings, timing: Timing) -> Self {
        let pool = Rc::new(Pool::new(settings, timing));
        let theirs = pool.clone();
        let closer = spawn_local(async move {
            loop {
                sleep(timing.renewal_interval()).await;
                theirs.close_unused();
            }
        });
        Self { pool, closer, patience: Patience::new(timing, 1), keys: RefCell::default(), polling: Polling::default() }
    }

    /// Sends a request on the connection that holds the shared locks. After a silence, that is closed only
    /// if it can cost no holder its lock.
    async fn ask_shared<T>(
        &self,
        connection: &Connection,
        request: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        let outcome = self.pool.locks.patience.wait(request).await;
        let dispensable =
            || connection.silence() > self.pool.timing.ttl || !self.keys.borrow().values().any(|held| *held);
        if outcome.as_ref().is_err_and(Fault::is_time_out) && dispensable() {
            connection.hang_up();
        }
        outcome
    }

    async fn shared_token(&self, path: &str) -> Result<Option<i64>, Fault> {
        let connection = self.pool.shared(&self.pool.tokens).await?;
        let token = self.pool.tokens.patience.wait(connection.next_token(path, None)).await;
        if token.as_ref().is_err_and(Fault::is_time_out) && !connection.is_closed() {
            // First, so that no commit counts whose wait for a standby is cancelled.
            connection.hang_up();
            let _ = self.patience.wait(connection.cancel()).await;
        }
        token.map_err(explain)
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.closer.abort();
    }
}

fn explain(fault: Fault) -> Fault {
    if fault.is_time_out() { Fault::Down(SLOW_COMMIT.into()) } else { fault }
}

impl Backend for Postgres {
    const ATTEMPTS: usize = 32;

    fn acquisition(self: Rc<Self>, path: &str) -> impl Acquisition {
        let key = Sha256::digest(path).iter().take(8).fold(0, |key, byte| key << 8 | i64::from(*byte));
        PostgresAcquisition { postgres: self, path: path.into(), key, slot: None, on: None, running: false }
    }
}

struct PostgresAcquisition {
    postgres: Rc<Postgres>,
    path: String,
    /// The advisory lock: the first 64 bits of the path's SHA-256.
    key: i64,
    slot: Option<Slot>,
    /// The connection that may hold the lock.
    on: Option<On>,
    /// Whether a statement on its own connection may be waiting in the server.
    running: bool,
}

enum On {
    Own(Box<Connection>),
    Shared(SharedKey),
}

/// An entry of [`Postgres::keys`].
struct SharedKey {
    postgres: Rc<Postgres>,
    connection: Rc<Connection>,
    key: i64,
}

impl Drop for SharedKey {
    fn drop(&mut self) {
        self.postgres.keys.borrow_mut().remove(&self.key);
    }
}

impl PostgresAcquisition {
    fn connection(&self) -> Option<&Connection> {
        self.on.as_ref().map(|on| match on {
            On::Own(connection) => &**connection,
            On::Shared(shared) => &*shared.connection,
        })
    }

    async fn connect_own(&mut self) -> Result<(), Fault> {
        if let (Some(slot), None) = (&self.slot, &self.on) {
            self.on = Some(On::Own(self.postgres.pool.own(slot).await?.into()));
        }
        Ok(())
    }

    /// The lock is reentrant for its session, so this also succeeds after a `wait` that got it.
    async fn take_on_own(&mut self) -> Result<Option<(i64, Moment)>, Fault> {
        self.connect_own().await?;
        let Some(On::Own(connection)) = &self.on else { return Ok(None) };
        let since = Moment::now();
        self.running = true;
        let token = self.postgres.patience.wait(connection.next_token(&self.path, Some(self.key))).await;
        self.running = token.as_ref().is_err_and(Fault::is_time_out);
        Ok(token.map_err(explain)?.map(|token| (token, since)))
    }

    /// The commit could wait, so it goes by another connection. Its token counts only if the lock has outlasted it.
    async fn take_on_shared(&mut self) -> Result<Option<(i64, Moment)>, Fault> {
        let (postgres, key) = (self.postgres.clone(), self.key);
        let connection = postgres.pool.shared(&postgres.pool.locks).await?;
        if postgres.keys.borrow().contains_key(&key) {
            return Ok(None);
        }
        postgres.keys.borrow_mut().insert(key, false);
        self.on = Some(On::Shared(SharedKey { postgres: postgres.clone(), connection: connection.clone(), key }));
        if !postgres.ask_shared(&connection, connection.try_lock(key)).await? {
            self.on = None;
            return Ok(None);
        }
        let (token, since) = (postgres.shared_token(&self.path).await?, Moment::now());
        postgres.ask_shared(&connection, connection.renew()).await?;
        postgres.keys.borrow_mut().insert(key, true);
        Ok(token.map(|token| (token, since)))
    }

    /// After a failure nobody knows what the session holds, so all of that is given up.
    async fn undo_on_fault<T>(&mut self, outcome: Result<T, Fault>) -> Result<T, Fault> {
        if outcome.is_err() {
            let _ = self.unlock().await;
            self.on.take_if(|on| matches!(on, On::Own(_)));
            self.postgres.pool.close_idle();
        }
        outcome
    }

    /// Returns whether the session still had the lock, as far as is known.
    async fn unlock(&mut self) -> Result<bool, Fault> {
        let Some(connection) = self.connection() else { return Ok(true) };
        let postgres = &self.postgres;
        if connection.is_closed() {
            (self.on, self.running) = (None, false);
            return Ok(false);
        }
        if let Some(On::Shared(_)) = self.on {
            let held = postgres.ask_shared(connection, connection.unlock(self.key)).await?;
            self.on = None;
            return Ok(held);
        }
        let unlock = async {
            let mut unlocked = std::pin::pin!(connection.unlock_all());
            // A cancellation can come before its statement has begun to wait.
            let cancel = async {
                loop {
                    connection.cancel().await?;
                    sleep(postgres.pool.timing.request_timeout().min(std::time::Duration::from_millis(200))).await;
                }
            };
            tokio::select! {
                biased;
                outcome = &mut unlocked => Ok(outcome.is_ok()),
                failure = cancel, if self.running => failure,
            }
        };
        let unlocked = postgres.patience.wait(unlock).await?;
        let stood = unlocked || !connection.is_closed();
        // A late cancellation would hit its next user.
        if let Some(On::Own(connection)) = self.on.take().filter(|_| unlocked && !self.running) {
            self.postgres.pool.put_back(*connection);
        }
        self.running = false;
        Ok(stood)
    }
}

impl Acquisition for PostgresAcquisition {
    async fn attempt(&mut self) -> Result<Answer, Fault> {
        // Locks stack, so what an earlier attempt may have taken on the shared connection has to go first.
        if let Some(On::Shared(_)) = self.on {
            self.unlock().await?;
        }
        self.slot = self.slot.take().or_else(|| self.postgres.pool.slot(false));
        let outcome = if self.slot.is_some() { self.take_on_own().await } else { self.take_on_shared().await };
        let granted = |(token, since)| Answer::Granted(Grant { token, node: self.path.clone(), since });
        let outcome = outcome.map(|taken| taken.map_or(Answer::Taken, granted));
        self.undo_on_fault(outcome).await
    }

    async fn wait(&mut self) -> Result<(), Fault> {
        self.slot = self.slot.take().or_else(|| self.postgres.pool.slot(true));
        self.connect_own().await?;
        let Some(On::Own(connection)) = &self.on else {
            self.postgres.polling.pause().await;
            return Ok(());
        };
        self.running = true;
        let limit = self.postgres.pool.timing.renewal_interval() + self.postgres.patience.limit();
        let outcome = timeout(limit, connection.lock(self.key)).await;
        self.running = false;
        // The server has ended that wait by now, so there is nothing to cancel.
        let outcome = outcome.inspect_err(|_| self.on = None).unwrap_or_else(|_| Err(Fault::timed_out()));
        self.undo_on_fault(outcome).await
    }

    /// It has no timeout, since the lock cannot move to another connection. The lease's end stops it.
    async fn renew(&mut self) -> Result<Renewal, Fault> {
        match self.connection().filter(|connection| !connection.is_closed()) {
            Some(connection) => connection.renew().await.map(|()| Renewal::Kept),
            None => Ok(Renewal::Gone(LossReason::SessionExpired)),
        }
    }

    async fn lost(&mut self) -> Result<LossReason, Fault> {
        if let Some(connection) = self.connection() {
            connection.ended().await;
        }
        Ok(LossReason::SessionExpired)
    }

    async fn release(&mut self) -> Result<Renewal, Fault> {
        Ok(if self.unlock().await? { Renewal::Kept } else { Renewal::Gone(LossReason::SessionExpired) })
    }
}
