//! Opening a connection to one host, and what the server's errors mean.

use tokio_postgres::Client;
use tokio_postgres::config::SslMode;
use tokio_postgres::error::SqlState;

use super::connection::POOLED;
use super::settings::{Settings, Tls};
use crate::error::root_cause;
use crate::store::backend::Fault;

/// Returns the client, the work that drives its socket, and the TLS settings for a cancellation.
pub(super) async fn dial(settings: &Settings, host: usize) -> Result<(Client, impl Future + use<>, Tls), Fault> {
    let (config, tls) = (&settings.hosts[host], settings.tls()?);
    let (client, driver) = match config.connect(tls.clone()).await {
        // A server whose TLS is too old for rustls may still allow plain text.
        Err(error) if config.get_ssl_mode() == SslMode::Prefer && error.to_string().contains("TLS") => {
            config.clone().ssl_mode(SslMode::Disable).connect(tls.clone()).await
        }
        outcome => outcome,
    }
    .map_err(fault)?;
    Ok((client, driver, tls))
}

pub(super) fn fault(error: tokio_postgres::Error) -> Fault {
    let Some(refusal) = error.as_db_error() else {
        return match root_cause(&error) {
            cause if cause.contains("password missing") || cause.contains("does not support TLS") => {
                Fault::Login(cause)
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
