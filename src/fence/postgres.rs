//! A token check inside your own PostgreSQL transaction, and optimistic locking on a version column.

use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{GenericClient, Transaction};

use crate::error::{Cause, Error, Source};
use crate::lock::FencingToken;

/// Makes the table that [`check`] uses. Run it once for each role that checks tokens, or copy it into a migration.
///
/// A database has one such table, in `public` as soon as two schemas need it. Other schemas get a view of it, and their
/// roles need `SELECT`, `INSERT` and `UPDATE` on it. If there are several tables, this merges them.
///
/// If the role lacks a right for any of that, the error says which.
pub const SCHEMA: &str = include_str!("postgres.sql");

/// It returns the highest token, and how many tables there are that keep such tokens.
const RAISE: &str = "INSERT INTO zklock_fences AS fence VALUES ($1, $2)
    ON CONFLICT (resource) DO UPDATE SET token = greatest(fence.token, $2)
    RETURNING token, (SELECT count(*) FROM pg_class WHERE relname = 'zklock_fences' AND relkind = 'r')";

const SEVERAL: &str = "several schemas have a table zklock_fences, and each knows only some of the tokens; \
                       have a superuser run fence::postgres::SCHEMA, which merges them";

/// Lets `transaction` commit only if `resource` has seen no higher token. Call it before the
/// transaction's first read.
///
/// It locks the resource's row until the transaction ends, so a transaction that passed cannot
/// commit after that of a later holder. The token is recorded only if the transaction commits, so commit
/// one that only reads too. Do not call this inside a savepoint: rolling back to that undoes the check.
///
/// With another driver, run this first, and roll back if it returns more than your token:
///
/// ```sql
/// INSERT INTO zklock_fences AS fence VALUES ($1, $2)
/// ON CONFLICT (resource) DO UPDATE SET token = greatest(fence.token, $2) RETURNING token
/// ```
///
/// ```no_run
/// # async fn pay(guard: zklock::Guard, mut db: tokio_postgres::Client) -> Result<(), Box<dyn std::error::Error>> {
/// let transaction = db.transaction().await?;
/// zklock::fence::postgres::check(&transaction, guard.path(), guard.token()).await?;
/// transaction.execute("UPDATE accounts SET balance = balance - 10 WHERE id = 42", &[]).await?;
/// transaction.commit().await?;
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// [`Error::StaleToken`] if a higher token has committed. The transaction is then aborted, so it
/// writes nothing even if the error is ignored. [`Error::Other`], with the SQLSTATE, if the statement
/// fails, as it does without [`SCHEMA`]. It is also that error if the database has more than one such table.
///
/// # Cancel safety
///
/// If the future is dropped, the token is unchecked: roll the transaction back.
pub async fn check(transaction: &Transaction<'_>, resource: &str, token: FencingToken) -> Result<(), Error> {
    let row = transaction.query_typed_one(RAISE, &[(&resource, Type::TEXT), (&token.get(), Type::INT8)]).await;
    let found = row.and_then(|row| Ok((row.try_get(0)?, row.try_get::<_, i64>(1)?)));
    let verdict = match found.map_err(|error| failed("check the fence of", resource, error))? {
        (highest, ..=1) => super::admit(resource, token, highest),
        _ => Err(Error::other(resource, "check the fence of", SEVERAL)),
    };
    if verdict.is_err() {
        let _ = transaction.batch_execute("DO $$ BEGIN RAISE 'stale fencing token'; END $$").await;
    }
    verdict
}

/// A table whose rows carry a version, for updates that need no lock.
///
/// An update succeeds only if the row is still at the version that was read, and raises it by one. Every writer of the
/// table has to raise it.
///
/// ```no_run
/// # async fn pay(db: tokio_postgres::Client) -> Result<(), Box<dyn std::error::Error>> {
/// let accounts = zklock::fence::postgres::Versioned::new("accounts", "id", "version");
/// let row = db.query_one("SELECT balance, version FROM accounts WHERE id = 42", &[]).await?;
/// let (balance, version): (i64, i64) = (row.get(0), row.get(1));
/// accounts.compare_and_set(&db, &42_i32, version, &[("balance", &(balance - 10))]).await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Versioned {
    table: String,
    key: String,
    version: String,
}

impl Versioned {
    /// `table` may be `schema.table`. `key` is a unique column and `version` an integer one. Names
    /// are quoted, so they must have the case that the catalog has: lower, unless made with quotes.
    pub fn new(table: &str, key: &str, version: &str) -> Self {
        Self { table: table.into(), key: quote(key), version: quote(version) }
    }

    /// Sets `columns` in the row with `key` if it is still at `version`, and returns its new version.
    ///
    /// # Errors
    ///
    /// [`Error::BadVersion`] if the row has changed or is gone: read it again.
    /// [`Error::UnknownOutcome`] if the connection closed, and [`Error::Other`], with the SQLSTATE, if
    /// the statement fails.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the outcome is unknown.
    pub async fn compare_and_set(
        &self,
        client: &impl GenericClient,
        key: &(dyn ToSql + Sync),
        version: i64,
        columns: &[(&str, &(dyn ToSql + Sync))],
    ) -> Result<i64, Error> {
        let table = self.table.split('.').map(quote).collect::<Vec<_>>().join(".");
        let sets: String = columns.iter().zip(3..).map(|((name, _), n)| format!(", {} = ${n}", quote(name))).collect();
        let statement = format!(
            "UPDATE {table} SET {v} = {v} + 1{sets} WHERE {k} = $1 AND {v} = $2::bigint RETURNING {v}::bigint",
            v = self.version,
            k = self.key,
        );
        let values: Vec<_> = [key, &version].into_iter().chain(columns.iter().map(|(_, value)| *value)).collect();
        let row = client.query_opt(&statement, &values).await;
        match row.and_then(|row| row.map(|row| row.try_get(0)).transpose()) {
            Ok(Some(version)) => Ok(version),
            Ok(None) => Err(Error::BadVersion { path: self.table.clone() }),
            Err(error) if error.is_closed() => {
                Err(Error::UnknownOutcome { path: self.table.clone(), source: Some(Source::new(error)) })
            }
            Err(error) => Err(failed("update", &self.table, error)),
        }
    }
}

fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

fn failed(action: &'static str, path: &str, error: tokio_postgres::Error) -> Error {
    let cause = match error.as_db_error() {
        Some(error) => format!("{} (SQLSTATE {})", error.message(), error.code().code()),
        None => crate::error::root_cause(&error),
    };
    Error::failed(path, action, Cause::new(cause, error))
}
