//! Opening a connection to one host, and what the server's errors mean.

use tokio_postgres::Client;
use tokio_postgres::config::SslMode;
use tokio_postgres::error::SqlState;

use super::connection::POOLED;
use super::settings::{Settings, Tls};
use crate::error::root_cause;
use crate::store::backend::Fault;

const NO_TLS: &str = "does not support TLS";

/// Returns the client, the work that drives its socket, and the TLS settings for a cancellation.
///
/// Unlike `psql`, it never goes on in plain text once the server has offered TLS.
pub(super) async fn dial(settings: &Settings, host: usize) -> Result<(Client, impl Future + use<>, Tls), Fault> {
    let (host, (tls, unusable)) = (&settings.hosts[host], settings.tls());
    let (mut config, password) = (host.config.clone(), settings.password(host));
    if let Ok(password) = &password {
        config.password(password);
    }
    let mut outcome = config.connect(tls.clone()).await;
    if host.then_tls && outcome.as_ref().is_err_and(|error| error.as_db_error().is_some()) {
        match config.ssl_mode(SslMode::Require).connect(tls.clone()).await {
            Err(error) if root_cause(&error).contains(NO_TLS) => {}
            second => outcome = second,
        }
    }
    let (client, driver) = outcome.map_err(|error| match (root_cause(&error), unusable, password) {
        (cause, Some(fault), _) if matches!(&fault, Fault::Down(why) | Fault::Login(why) if *why == cause) => fault,
        (cause, _, Err(why)) if cause == "password missing" => Fault::Login(why),
        _ => fault(error),
    })?;
    Ok((client, driver, tls))
}

pub(super) fn fault(error: tokio_postgres::Error) -> Fault {
    let Some(refusal) = error.as_db_error() else {
        return match root_cause(&error) {
            cause if cause.contains(NO_TLS) || error.to_string() == "authentication error" => Fault::Login(cause),
            cause if cause.contains("UnsupportedCertVersion") => {
                Fault::Login("the server's certificate must be X.509 version 3 to be checked; issue it anew".into())
            }
            cause => Fault::of_transport(cause),
        };
    };
    let (code, cause) = (refusal.code(), refusal.message().to_owned());
    match code.code().get(..2) {
        _ if *code == SqlState::DIVISION_BY_ZERO => Fault::Refused(POOLED.into()),
        _ if cause.contains("out of shared memory") => {
            Fault::Refused(format!("{cause}; raise max_locks_per_transaction"))
        }
        Some("28") => Fault::Login(cause),
        // Connection, read-only, conflict, resources, lock timeout, shutdown, system error.
        Some("08" | "25" | "40" | "53" | "55" | "57" | "58") => Fault::Down(cause),
        _ if cause.contains("idle_session_timeout") => Fault::Refused("it takes PostgreSQL 14 or later".into()),
        _ => Fault::Refused(cause),
    }
}
