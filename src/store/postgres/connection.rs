//! One connection, and the statements that locks need.

use std::cell::Cell;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::Shared;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, spawn_local};
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, SimpleQueryMessage};

use super::dial::{dial, fault};
use super::settings::{Settings, Tls};
use crate::store::backend::{Fault, Timing};
use crate::time::Moment;

pub(super) const POOLED: &str = "its connections go through a pooler in transaction mode, such as PgBouncer's, where \
                                 advisory locks exclude nobody; connect directly, or use session mode";

/// Dropping it closes the socket, whatever is in flight.
pub(super) struct Connection {
    pub(super) client: Client,
    driver: JoinHandle<()>,
    ended: Shared<oneshot::Receiver<()>>,
    tls: Tls,
    /// What the setting `zklock.session` is in this connection's session, and in no other.
    session: String,
    answered: Cell<Moment>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

impl Connection {
    pub(super) async fn open(settings: &Settings, host: usize) -> Result<Self, Fault> {
        let (client, driver, tls) = dial(settings, host).await?;
        let (alive, ended) = oneshot::channel();
        let driver = spawn_local(driver.map(|_| drop(alive)));
        let session = uuid::Uuid::new_v4().simple().to_string();
        Ok(Self { client, driver, ended: ended.shared(), tls, session, answered: Moment::now().into() })
    }

    /// Nothing that the server or the role has set may end the session sooner, or lose a token.
    pub(super) async fn prepare(&self, timing: Timing) -> Result<(), Fault> {
        let settings = format!(
            "SELECT 1 / (coalesce(current_setting('zklock.session', true), '') = '')::int; SET zklock.session = '{session}';
             SET idle_session_timeout = {ttl}; SET tcp_user_timeout = {ttl}; SET tcp_keepalives_idle = {seconds};
             SET lock_timeout = {interval}; SET statement_timeout = 0; SET synchronous_commit = on;
             SET default_transaction_isolation = 'read committed'",
            session = self.session,
            ttl = timing.ttl.as_millis() + 1,
            seconds = (timing.ttl.as_secs() + 1).min(32767),
            interval = timing.renewal_interval().as_millis(),
        );
        self.run(&settings).await.map(drop).map_err(fault)
    }

    pub(super) async fn server_process(&self) -> Result<Option<String>, Fault> {
        self.run("SELECT pg_backend_pid()").await.map_err(fault)
    }

    /// How long it is since the server last answered.
    pub(super) fn silence(&self) -> Duration {
        Moment::now().since(self.answered.get())
    }

    pub(super) fn note_answer<T, E>(&self, outcome: Result<T, E>) -> Result<T, E> {
        outcome.inspect(|_| self.answered.set(Moment::now()))
    }

    pub(super) fn is_closed(&self) -> bool {
        self.client.is_closed()
    }

    pub(super) async fn ended(&self) {
        let _ = self.ended.clone().await;
    }

    pub(super) fn hang_up(&self) {
        self.driver.abort();
    }

    /// Stops the statement that is running. A server process that waits does not notice that its socket has closed.
    pub(super) async fn cancel(&self) -> Result<(), Fault> {
        self.client.cancel_token().cancel_query(self.tls.clone()).await.map_err(fault)
    }

    /// Any statement keeps the session from being idle.
    pub(super) async fn renew(&self) -> Result<(), Fault> {
        self.call("abs", 0).await.map(drop).map_err(fault)
    }

    /// Returns the server process that now has the lock. A session's locks stack, so each success needs an
    /// [`unlock`](Self::unlock).
    pub(super) async fn try_lock(&self, key: i64) -> Result<Option<i32>, Fault> {
        let statement = format!("SELECT pg_backend_pid() WHERE pg_try_advisory_lock({})", self.in_own_session(key));
        Ok(self.run(&statement).await.map_err(fault)?.map(|process| process.parse().unwrap_or_default()))
    }

    /// Waits for the lock, for at most the time between renewals.
    pub(super) async fn lock(&self, key: i64) -> Result<(), Fault> {
        match self.call("pg_advisory_lock", key).await {
            Err(error) if error.code() != Some(&SqlState::LOCK_NOT_AVAILABLE) => Err(fault(error)),
            _ => Ok(()),
        }
    }

    /// Returns whether the session held it.
    pub(super) async fn unlock(&self, key: i64) -> Result<bool, Fault> {
        self.call("pg_advisory_unlock", key).await.map_err(fault)
    }

    pub(super) async fn unlock_all(&self) -> Result<(), Fault> {
        self.run(&format!("SELECT {}", self.unlocking())).await.map(drop).map_err(fault)
    }

    pub(super) fn unlocking(&self) -> String {
        format!("pg_advisory_unlock_all(), {}", self.in_own_session(0))
    }

    /// An expression for `number` that fails if a pooler has given the statement to another session.
    pub(super) fn in_own_session(&self, number: i64) -> String {
        format!(
            "'{number}'::bigint / (current_setting('zklock.session', true) IS NOT DISTINCT FROM '{}')::int",
            self.session
        )
    }

    /// Returns whether the function returned true.
    async fn call(&self, function: &str, argument: i64) -> Result<bool, tokio_postgres::Error> {
        Ok(self.run(&format!("SELECT {function}({})", self.in_own_session(argument))).await?.as_deref() == Some("t"))
    }

    /// Returns the first value of the first row.
    async fn run(&self, statements: &str) -> Result<Option<String>, tokio_postgres::Error> {
        let messages = self.note_answer(self.client.simple_query(statements).await)?;
        Ok(messages.iter().find_map(|message| match message {
            SimpleQueryMessage::Row(row) => row.try_get(0).ok()?.map(String::from),
            _ => None,
        }))
    }
}
