//! PostgreSQL: an advisory lock that a connection holds, and a [`mark`] and a token in a table.
//!
//! The server ends a session that has been idle for the TTL. That frees the locks of a silent
//! holder, so any statement renews them. A session can also end with no word to its holder, so
//! whoever gets the advisory lock and finds a mark waits for that holder's TTL.
//!
//! While the [`pool`] has one to spare, a lock has a connection to itself. There it waits in the server's queue,
//! and commits its token with the statement that takes it. Further locks share one connection, and poll.

mod connection;
mod dial;
mod mark;
mod pool;
mod settings;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use connection::Connection;
use mark::Mark;
use pool::{Pool, Slot};
pub(super) use settings::Settings;
use sha2::{Digest, Sha256};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{sleep, timeout};

use super::backend::{Acquisition, Answer, Backend, CleanUps, Countdown, Fault, Renewal, Timing};
use super::connection::{Patience, Polling};
use crate::error::LossReason;
use crate::time::{Moment, back_off};

const SLOW_COMMIT: &str =
    "timed out; the server may be waiting for a synchronous standby, or for a lock on zklock_tokens";
/// Between attempts while a mark is waited out. Its holder may come back and clear it, which wakes nobody.
const DELAY_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Postgres {
    pool: Rc<Pool>,
    closer: JoinHandle<()>,
    /// For the connections that one lock has to itself.
    patience: Patience,
    /// The keys that are in use on the shared connection, and whether each has been granted. A session
    /// gets a lock that it holds again, so two paths with one key have to be kept apart here.
    keys: RefCell<HashMap<i64, bool>>,
    polling: Polling,
    clean_ups: CleanUps,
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
        let (keys, polling, clean_ups) = Default::default();
        Self { pool, closer, patience: Patience::new(timing, 1), keys, polling, clean_ups }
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

    /// Sends a request that may wait for a row or a standby, on the connection that is shared for those.
    async fn ask_for_mark<T>(&self, request: impl AsyncFnOnce(&Connection) -> Result<T, Fault>) -> Result<T, Fault> {
        let connection = self.pool.shared(&self.pool.marks).await?;
        let outcome = self.pool.marks.patience.wait(request(&connection)).await;
        if outcome.as_ref().is_err_and(Fault::is_time_out) && !connection.is_closed() {
            // First, so that no commit counts whose wait for a standby is cancelled.
            connection.hang_up();
            let _ = self.patience.wait(connection.cancel()).await;
        }
        outcome.map_err(explain)
    }

    async fn clear_mark(&self, mark: &Mark) -> Result<(), Fault> {
        let cleared = self.ask_for_mark(async |connection| connection.clear_mark(mark).await).await;
        self.clean_ups.forgive("its mark, so the next holder waits for a TTL", cleared)
    }

    /// Tries for a TTL. The mark has run out by then if anyone is waiting.
    async fn clear_mark_later(self: Rc<Self>, mark: Mark) {
        let mut pauses = back_off(Duration::from_millis(50), DELAY_PAUSE);
        let tries = async {
            while self.clear_mark(&mark).await.is_err() {
                sleep(pauses.next().unwrap_or_default()).await;
            }
        };
        let _ = timeout(mark.ttl, tries).await;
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
    const OUTLASTS_SESSION: bool = true;

    fn acquisition(self: Rc<Self>, path: &str) -> impl Acquisition {
        let key = Sha256::digest(path).iter().take(8).fold(0, |key, byte| key << 8 | i64::from(*byte));
        let holder = uuid::Uuid::new_v4().simple().to_string();
        let mark = Mark { path: path.into(), key, holder, ttl: self.pool.timing.ttl };
        let (slot, on, running, marked, delay) = Default::default();
        PostgresAcquisition { postgres: self, mark, slot, on, running, marked, delay }
    }
}

struct PostgresAcquisition {
    postgres: Rc<Postgres>,
    mark: Mark,
    slot: Option<Slot>,
    /// The connection that may hold the lock.
    on: Option<On>,
    /// Whether a statement on its own connection may be waiting in the server.
    running: bool,
    /// Whether the path's row may have our mark.
    marked: bool,
    /// What the last attempt found to wait out.
    delay: Option<Countdown>,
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
    async fn take_on_own(&mut self) -> Result<Answer, Fault> {
        self.connect_own().await?;
        let Some(On::Own(connection)) = &self.on else { return Ok(Answer::Taken) };
        self.running = true;
        let marked = std::mem::replace(&mut self.marked, true);
        let marking = self.postgres.patience.wait(connection.set_mark(&self.mark, None)).await;
        self.marked = marked || may_have_marked(&marking);
        self.running = marking.as_ref().is_err_and(Fault::is_time_out);
        marking.map_err(explain)
    }

    /// The commit could wait, so it goes by another connection. Its token counts only if the lock has outlasted it.
    async fn take_on_shared(&mut self) -> Result<Answer, Fault> {
        let (postgres, key) = (self.postgres.clone(), self.mark.key);
        let connection = postgres.pool.shared(&postgres.pool.locks).await?;
        if postgres.keys.borrow().contains_key(&key) {
            return Ok(Answer::Taken);
        }
        postgres.keys.borrow_mut().insert(key, false);
        self.on = Some(On::Shared(SharedKey { postgres: postgres.clone(), connection: connection.clone(), key }));
        let Some(keeper) = postgres.ask_shared(&connection, connection.try_lock(key)).await? else {
            self.on = None;
            return Ok(Answer::Taken);
        };
        let marked = std::mem::replace(&mut self.marked, true);
        let marking = postgres.ask_for_mark(async |marks| marks.set_mark(&self.mark, Some(keeper)).await).await;
        self.marked = marked || may_have_marked(&marking);
        let mut answer = marking?;
        if let Answer::Granted(grant) = &mut answer {
            grant.since = Moment::now();
        }
        postgres.ask_shared(&connection, connection.renew()).await?;
        postgres.keys.borrow_mut().insert(key, true);
        Ok(answer)
    }

    /// After a failure nobody knows what the session holds, so all of that is given up.
    async fn undo_on_fault<T>(&mut self, outcome: Result<T, Fault>) -> Result<T, Fault> {
        if outcome.is_err() {
            let _ = self.unlock(false).await;
            self.on.take_if(|on| matches!(on, On::Own(_)));
            self.postgres.pool.close_idle();
        }
        outcome
    }

    /// Gives up the advisory lock. Returns whether the session still had it, as far as is known.
    ///
    /// Only the release may `clear` the mark too. An earlier request could come late, and meet that of a later grant.
    async fn unlock(&mut self, clear: bool) -> Result<bool, Fault> {
        let Some(connection) = self.connection() else { return Ok(true) };
        let postgres = &self.postgres;
        if connection.is_closed() {
            (self.on, self.running) = (None, false);
            return Ok(false);
        }
        if let Some(On::Shared(_)) = self.on {
            let held = postgres.ask_shared(connection, connection.unlock(self.mark.key)).await;
            // A statement that fails has unlocked nothing, or else its session has ended.
            let held = held.map_err(|fault| if fault.is_time_out() { fault } else { fault.unsent() })?;
            self.on = None;
            return Ok(held);
        }
        let clear = clear && self.marked;
        let unlock = async {
            let statements = async {
                let cleared = clear && connection.clear_mark(&self.mark).await.is_ok_and(|cleared| cleared);
                Ok((cleared, cleared || connection.unlock_all().await.is_ok()))
            };
            // A cancellation can come before its statement has begun to wait. It could also hit the clearing, so
            // a statement that may have marked first gets time to finish.
            let cancel = async {
                let limit = postgres.pool.timing.request_timeout();
                sleep(if clear { limit / 3 } else { Duration::ZERO }).await;
                loop {
                    connection.cancel().await?;
                    sleep(limit.min(Duration::from_millis(200))).await;
                }
            };
            tokio::select! {
                biased;
                outcome = statements => outcome,
                failure = cancel, if self.running => failure,
            }
        };
        let (cleared, unlocked) = postgres.patience.wait(unlock).await?;
        // A late cancellation would hit its next user.
        if let Some(On::Own(connection)) = self.on.take().filter(|_| unlocked && !self.running) {
            self.postgres.pool.put_back(*connection);
        }
        (self.running, self.marked) = (false, self.marked && !cleared);
        Ok(unlocked)
    }

    /// Clears the mark by the shared connection, and goes on in the background if that takes more than one try.
    async fn clear_mark_elsewhere(&mut self) {
        if std::mem::take(&mut self.marked) && self.postgres.clear_mark(&self.mark).await.is_err() {
            spawn_local(self.postgres.clone().clear_mark_later(self.mark.clone()));
        }
    }
}

fn may_have_marked(marking: &Result<Answer, Fault>) -> bool {
    matches!(marking, Ok(Answer::Granted(_)) | Err(Fault::Down(_)))
}

impl Acquisition for PostgresAcquisition {
    async fn attempt(&mut self) -> Result<Answer, Fault> {
        self.delay = None;
        // Locks stack, so what an earlier attempt may have taken on the shared connection has to go first.
        if let Some(On::Shared(_)) = self.on {
            self.unlock(false).await?;
        }
        self.slot = self.slot.take().or_else(|| self.postgres.pool.slot(false));
        let outcome = if self.slot.is_some() { self.take_on_own().await } else { self.take_on_shared().await };
        let answer = self.undo_on_fault(outcome).await?;
        if let Answer::Delayed(delay) = answer {
            // Every other contender is to learn of the delay too, which takes the advisory lock.
            let unlocked = self.unlock(false).await;
            self.undo_on_fault(unlocked).await?;
            self.delay = Some(delay);
        }
        Ok(answer)
    }

    async fn wait(&mut self) -> Result<(), Fault> {
        if let Some(delay) = self.delay {
            sleep(delay.now().left.min(DELAY_PAUSE)).await;
            return Ok(());
        }
        self.slot = self.slot.take().or_else(|| self.postgres.pool.slot(true));
        self.connect_own().await?;
        let Some(On::Own(connection)) = &self.on else {
            self.postgres.polling.pause().await;
            return Ok(());
        };
        self.running = true;
        let limit = self.postgres.pool.timing.renewal_interval() + self.postgres.patience.limit();
        let outcome = timeout(limit, connection.lock(self.mark.key)).await;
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

    /// The mark goes first if it can, so that the next holder does not meet it.
    async fn release(&mut self) -> Result<Renewal, Fault> {
        if let Some(On::Shared(_)) = self.on {
            self.clear_mark_elsewhere().await;
        }
        let stood = self.unlock(true).await?;
        self.clear_mark_elsewhere().await;
        Ok(if stood { Renewal::Kept } else { Renewal::Gone(LossReason::SessionExpired) })
    }
}
