//! The row that says who holds a path. It outlasts the holder's session, which the advisory lock does not.

use std::time::Duration;

use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

use super::connection::Connection;
use super::dial::fault;
use crate::error::Cause;
use crate::store::DelayKind;
use crate::store::backend::{Answer, Countdown, Fault, Grant};
use crate::time::Moment;

const SCHEMA: &str = include_str!("schema.sql");

/// What one acquisition writes in its path's row.
#[derive(Clone)]
pub(super) struct Mark {
    pub(super) path: String,
    /// The advisory lock: the first 64 bits of the path's SHA-256.
    pub(super) key: i64,
    /// A random id.
    pub(super) holder: String,
    pub(super) ttl: Duration,
}

impl Connection {
    /// Commits the mark and the next token, unless an earlier hold has to be waited out. `keeper` is the server
    /// process that has the advisory lock. Without one, this first takes that lock.
    pub(super) async fn set_mark(&self, mark: &Mark, keeper: Option<i32>) -> Result<Answer, Fault> {
        let (client, since) = (&self.client, Moment::now());
        let take = || format!("pg_try_advisory_lock({})", self.in_own_session(mark.key));
        let condition = keeper.map_or_else(take, |_| "true".into());
        let statement = format!(
            "WITH asked AS MATERIALIZED (
                 SELECT public.zklock_delay($1, $2, $3 * interval '1 s', $4, $5) AS delay WHERE {condition}
             ), marked AS (
                 INSERT INTO public.zklock_tokens AS last (path, token, holder, ttl)
                 SELECT $1, extract(epoch FROM clock_timestamp()) * 1000000, $2, $3 * interval '1 s'
                 FROM asked WHERE (delay).seconds = 0
                 ON CONFLICT (path) DO UPDATE
                 SET token = greatest(last.token + 1, excluded.token), holder = $2, ttl = excluded.ttl, doubted = NULL
                 WHERE coalesce(last.holder, $2) = $2 OR last.doubted IS NOT NULL
                 RETURNING token
             ) SELECT (TABLE marked), (delay).seconds, (delay).promoted FROM asked"
        );
        let (ttl, Mark { path, holder, key, .. }) = (mark.ttl.as_secs_f64(), mark);
        let ask = async || {
            let (text, number) = (Type::TEXT, Type::FLOAT8);
            let values = [(path as _, text.clone()), (holder as _, text), (&ttl as _, number)];
            let values = Vec::from_iter(values.into_iter().chain([(&keeper as _, Type::INT4), (key as _, Type::INT8)]));
            client.query_typed_opt(&statement, &values).await
        };
        let row = match ask().await {
            Err(error) if lacks_schema(&error) => {
                // Everyone else's statements queue behind this one, so it must not wait for long.
                client
                    .batch_execute(&format!("SET LOCAL lock_timeout = 250;\n{SCHEMA}"))
                    .await
                    .map_err(explain_schema)?;
                ask().await
            }
            row => row,
        };
        let Some(row) = self.note_answer(row).map_err(fault)? else { return Ok(Answer::Taken) };
        if let Some(token) = row.try_get(0).map_err(fault)? {
            return Ok(Answer::Granted(Grant { token, node: path.clone(), since }));
        }
        let left = Duration::try_from_secs_f64(row.try_get(1).map_err(fault)?).unwrap_or(mark.ttl);
        let kind = if row.try_get(2).map_err(fault)? { DelayKind::PostgresPromoted } else { DelayKind::SessionEnded };
        Ok(Answer::Delayed(Countdown { kind, until: Moment::now() + left }))
    }

    /// Removes the mark if it is there, and then gives up the session's advisory locks. Returns false, having done
    /// neither, if the database cannot have marks yet.
    ///
    /// It waits for no disk or standby, since a mark that comes back only costs a wait. It locks the row even if
    /// that shows no mark of ours, which a commit that is still under way may be about to set.
    pub(super) async fn clear_mark(&self, mark: &Mark) -> Result<bool, Fault> {
        let then = self.unlocking();
        let statement = format!(
            "WITH cleared AS (UPDATE public.zklock_tokens SET holder = nullif(holder, $2) WHERE path = $1 RETURNING 1)
             SELECT set_config('synchronous_commit', 'off', true), {then} FROM (SELECT count(*) FROM cleared) AS done"
        );
        let values = [(&mark.path as _, Type::TEXT), (&mark.holder as _, Type::TEXT)];
        let cleared = match self.client.query_typed(&statement, &values).await {
            Err(error) if lacks_schema(&error) => Ok(false),
            outcome => outcome.map(|_| true),
        };
        self.note_answer(cleared).map_err(fault)
    }
}

fn lacks_schema(error: &tokio_postgres::Error) -> bool {
    let codes = [SqlState::UNDEFINED_TABLE, SqlState::UNDEFINED_COLUMN, SqlState::UNDEFINED_FUNCTION];
    error.code().is_some_and(|code| codes.contains(code))
}

fn explain_schema(error: tokio_postgres::Error) -> Fault {
    let Some(refusal) = error.as_db_error() else { return fault(error) };
    match *refusal.code() {
        SqlState::INSUFFICIENT_PRIVILEGE => {
            let lines = SCHEMA.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with("--"));
            let text = format!(
                "this role may not make or alter the table public.zklock_tokens ({}). It needs only SELECT, INSERT and \
                 UPDATE there, once the table's owner or a superuser has run: {}",
                refusal.message(),
                Vec::from_iter(lines).join(" ")
            );
            Fault::Refused(Cause::new(text, error))
        }
        SqlState::LOCK_NOT_AVAILABLE => {
            let text = "the table public.zklock_tokens has to be altered once, and is in use, perhaps by pg_dump";
            Fault::Down(Cause::new(text, error))
        }
        // An earlier release has made the table at the same time, and the next try finds it.
        SqlState::UNIQUE_VIOLATION | SqlState::DUPLICATE_TABLE => {
            Fault::Down(Cause::new(refusal.message().to_owned(), error))
        }
        _ => fault(error),
    }
}
