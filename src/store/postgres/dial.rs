//! Opening a connection to one host, and what the server's errors mean.

use tokio_postgres::Client;
use tokio_postgres::config::SslMode;
use tokio_postgres::error::SqlState;

use super::connection::POOLED;
use super::settings::{Settings, Tls};
use crate::error::{Cause, root_cause};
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
        (cause, Some(fault), _) if matches!(&fault, Fault::Down(why) | Fault::Login(why) if why.text == cause) => fault,
        (cause, _, Err(why)) if cause == "password missing" => Fault::Login(why),
        _ => fault(error),
    })?;
    Ok((client, driver, tls))
}

pub(super) fn fault(error: tokio_postgres::Error) -> Fault {
    let Some(refusal) = error.as_db_error() else {
        let (text, in_login) = (root_cause(&error), error.to_string() == "authentication error");
        let cause = Cause::new(&text, error);
        return if text.contains(NO_TLS) || in_login {
            Fault::Login(cause)
        } else if text.contains("UnsupportedCertVersion") {
            Fault::Login(
                cause.reworded("the server's certificate must be X.509 version 3 to be checked; issue it anew"),
            )
        } else {
            Fault::of_transport(cause)
        };
    };
    let (code, text) = (refusal.code().clone(), refusal.message().to_owned());
    let cause = Cause::new(&text, error);
    match code.code().get(..2) {
        _ if code == SqlState::DIVISION_BY_ZERO => Fault::Refused(cause.reworded(POOLED)),
        _ if text.contains("out of shared memory") => {
            Fault::Refused(cause.reworded(text + "; raise max_locks_per_transaction"))
        }
        Some("28") => Fault::Login(cause),
        // Connection, read-only, conflict, resources, lock timeout, shutdown, system error.
        Some("08" | "25" | "40" | "53" | "55" | "57" | "58") => Fault::Down(cause),
        _ if text.contains("idle_session_timeout") => Fault::Refused(cause.reworded("it takes PostgreSQL 14 or later")),
        _ => Fault::Refused(cause),
    }
}
