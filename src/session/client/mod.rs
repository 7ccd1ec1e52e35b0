//! The real [`Network`], and the only place that calls zookeeper-client.
//!
//! Each connection is a new `Client` that is given one address and one try.
//!
//! These workarounds follow from the behaviour of zookeeper-client 0.11.2. Cargo.toml pins that version, so check them
//! again before you change it.
//!
//! - Its own `lock()` leaks a node on cancellation or a reset, so we use only its raw operations.
//! - Its state says "connected" long after a lock can have moved, so a hold relies on the lease.
//! - Dropping a request's future cancels nothing, so the line owns nodes, and not the caller.
//! - Its reconnect has one fixed timeout, and can lose watches without a word. So we own its task, and stop that when
//!   the connection ends (`task.rs`).
//! - Each client numbers its requests from 1, so an old commit could answer a new write (`link/xids.rs`).
//! - Data and child watches on one path can use freed memory, so a path has only one kind (`link/standing.rs`).
//! - It answers an event that nobody listens to with a request of its own, and does not tell us (`watches.rs`).
//! - It does not tell us when the removal of a watch is throttled. That watch stays on the server until it fires or the
//!   connection ends, and nobody listens to it.
//! - It reports every failure to connect alike. So at most once in `T/4` for each server, we open a connection of our
//!   own to find the cause (`causes.rs`).
//! - With TLS, it connects to the first address of the name that it checks, so a name then counts as one server.
//! - It leaves Nagle's algorithm on, and hides its socket (`nagle.rs`). That workaround and the hook at exit are the
//!   library's only `unsafe`.

mod causes;
mod codes;
mod connection;
mod crossing;
#[cfg(feature = "kerberos")]
mod kerberos;
#[cfg(target_os = "linux")]
mod nagle;
mod relay;
mod task;
#[cfg(feature = "tls")]
mod tls;
mod watches;

use std::cell::Cell;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use causes::Causes;
use connection::ClientConnection;
#[cfg(fuzzing)]
pub(crate) use crossing::fuzz_replies;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
#[cfg(feature = "kerberos")]
pub(crate) use kerberos::Principal;
use relay::Relay;
use task::SocketTask;
use tracing::Dispatch;
use tracing::instrument::WithSubscriber;
use zookeeper_client as zk;

use super::connection::{Address, Connection, Network, Rejection, SessionKey};
use super::{Config, Roster, Servers};
use crate::error::{Cause, Error, Source};
use crate::time::Moment;

/// More than any SASL mechanism needs. Each round is a numbered request.
#[cfg(feature = "sasl")]
const SASL_ROUNDS: u32 = 8;

/// Whether a handshake carries the locker's digests and its SASL login.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Logins {
    Sent,
    Withheld,
}

pub(crate) struct Tcp {
    config: Arc<Config>,
    servers: Arc<Roster>,
    /// The TLS settings as they were last read without an error.
    #[cfg(feature = "tls")]
    tls: std::cell::RefCell<Option<tls::Loaded>>,
    /// Set once the client has panicked. That is usually a log subscriber, so it then logs no more.
    muted: Cell<bool>,
    /// Set once a handshake has failed and no cause was found, as happens when its replies [cross](crossing).
    suspects_crossing: Cell<bool>,
    causes: Causes,
}

impl Tcp {
    /// Fails if the settings cannot work.
    pub(crate) fn new(config: Arc<Config>, servers: Arc<Roster>) -> Result<Self, Error> {
        check_names(&config, &servers.given())?;
        Ok(Self {
            #[cfg(feature = "tls")]
            tls: config.tls.as_ref().map(|tls| tls.load()).transpose()?.into(),
            muted: Cell::new(false),
            suspects_crossing: Cell::new(false),
            causes: Causes::default(),
            config,
            servers,
        })
    }

    #[allow(unused_variables, reason = "only some features use the host")]
    fn connector(&self, host: &str, session: Option<&SessionKey>, logins: Logins) -> Result<zk::Connector, Error> {
        let timeout = session.map_or(self.config.session_timeout, |session| session.timeout);
        // The client allows no longer silence than this. The session decides sooner when to leave.
        let connector = zk::Client::connector().with_session_timeout(timeout).with_connection_timeout(timeout * 3 / 5);
        let mut connector = connector.with_fail_eagerly();
        if let Some(secret) = session.and_then(|session| session.secret.downcast_ref::<zk::SessionInfo>()) {
            connector = connector.with_session(secret.clone());
        }
        #[cfg(feature = "sasl")]
        if let (Some(sasl), Logins::Sent) = (&self.config.sasl, logins) {
            connector = connector.with_sasl(sasl.options(host));
        }
        #[cfg(feature = "tls")]
        if let (Some(tls), Some(last)) = (&self.config.tls, &mut *self.tls.borrow_mut()) {
            match tls.load() {
                Ok(loaded) => *last = loaded,
                // Files that are half way through their renewal must not cost a session.
                Err(error) if session.is_some() => crate::user_code::log!(warn, %error, "using the last TLS settings"),
                Err(error) => return Err(error),
            }
        }
        Ok(self.config.digests.iter().filter(|_| logins == Logins::Sent).fold(connector, |connector, digest| {
            connector.with_auth("digest", format!("{}:{}", digest.user, digest.password).as_bytes())
        }))
    }

    /// Puts a relay between the client and `address` if the handshake needs one. Only the replies to a login can cross.
    fn route(
        &self,
        client: zk::Connector,
        address: &Address,
        logins: Logins,
    ) -> Result<(zk::Connector, Option<Relay>), Rejection> {
        let may_cross = logins == Logins::Sent && self.config.has_logins();
        #[cfg(feature = "tls")]
        if let Some(tls) = &*self.tls.borrow() {
            return tls.route(client, address, may_cross).map_err(|error| Rejection::Unavailable(Cause::of(error)));
        }
        // A server without TLS runs on NIO by default, so a relay would usually slow each request for nothing.
        let ip = address.ip.filter(|_| may_cross && self.suspects_crossing.get());
        Ok((client, ip.and_then(|ip| Relay::plain(SocketAddr::new(ip, address.port)).ok())))
    }

    fn uses_tls(&self) -> bool {
        self.config.uses_tls()
    }

    /// A [`handshake`](Self::handshake) whose panic goes no further.
    async fn attempt(
        &self,
        address: &Address,
        session: Option<SessionKey>,
        logins: Logins,
    ) -> Result<ClientConnection, Rejection> {
        let outcome = AssertUnwindSafe(self.handshake(address, session, logins)).catch_unwind().await;
        self.muted.set(self.muted.get() || outcome.is_err());
        outcome.unwrap_or(Err(Rejection::Unavailable("the client panicked".into())))
    }

    async fn handshake(
        &self,
        address: &Address,
        session: Option<SessionKey>,
        logins: Logins,
    ) -> Result<ClientConnection, Rejection> {
        let connector = self.connector(&address.host, session.as_ref(), logins).map_err(Rejection::Refused)?;
        let (connector, relay) = self.route(connector, address, logins)?;
        let peer = &relay.as_ref().map_or_else(|| address.clone(), Relay::address);
        let host = peer.ip.map_or_else(|| peer.host.to_string(), |ip| ip.to_string());
        let target = format!("{}://[{host}]:{}", if self.uses_tls() { "tcp+tls" } else { "tcp" }, peer.port);
        let sent = Moment::now();
        let handshake = task::capture(connector.connect(&target));
        let handshake = match self.muted.get() {
            true => handshake.with_subscriber(Dispatch::none()).boxed_local(),
            false => handshake.boxed_local(),
        };
        #[cfg(target_os = "linux")]
        let ((outcome, work), sockets) = nagle::note_sockets(self.config.tcp_nodelay, peer, handshake).await;
        #[cfg(not(target_os = "linux"))]
        let (outcome, work) = handshake.await;

        let refused = |cause| Rejection::Refused(Error::auth_failed(&self.servers.to_string(), cause));
        let (client, work) = match (outcome, work) {
            (Ok(client), Some(work)) => (client, work),
            (Err(zk::Error::SessionExpired), _) if session.is_some() => return Err(Rejection::SessionGone),
            (Err(error @ zk::Error::AuthFailed), _) => {
                return Err(refused(Cause::new("the server rejected the credentials, or requires some", error)));
            }
            (outcome, _) => {
                if let Some(cause) = self.probe(address).await {
                    return Err(refused(cause));
                }
                let timeout = session.map_or(self.config.session_timeout, |session| session.timeout);
                let mut cause = self.causes.of(address, self.uses_tls(), sent, timeout).await;
                self.suspects_crossing.set(self.suspects_crossing.get() || cause.text == causes::UNKNOWN);
                cause.source = cause.source.or(outcome.err().map(Source::new));
                return Err(Rejection::Unavailable(cause));
            }
        };
        // The task has not run yet, so it still has the handshake's socket.
        #[cfg(target_os = "linux")]
        sockets.turn_nagle_off(&work);
        let work = work.map(move |()| drop(relay));
        let task = match self.muted.get() {
            true => SocketTask::start(work.with_subscriber(Dispatch::none()), client.state_watcher()),
            false => SocketTask::start(work, client.state_watcher()),
        };
        #[cfg(feature = "sasl")]
        let unseen = if self.config.sasl.is_some() { SASL_ROUNDS } else { 0 };
        #[cfg(not(feature = "sasl"))]
        let unseen = 0;
        Ok(ClientConnection::new(client, task, unseen))
    }

    /// The client reports a failure of TLS or Kerberos as a lost connection. This looks for its cause.
    #[allow(unused_variables, reason = "only some features probe")]
    async fn probe(&self, address: &Address) -> Option<Cause> {
        #[cfg(feature = "kerberos")]
        if let Some(super::Sasl::Kerberos(service)) = &self.config.sasl
            && let Some(cause) = service.probe(&address.host).await
        {
            return Some(cause);
        }
        #[cfg(feature = "tls")]
        if let Some(tls) = { self.tls.borrow().clone() } {
            let probe = tls.probe(&address.host, address.port);
            return tokio::time::timeout(self.config.connect_timeout, probe).await.ok().flatten();
        }
        None
    }
}

impl Network for Tcp {
    fn resolve(&self, host: &str, port: u16) -> LocalBoxFuture<'_, Result<Vec<Address>, Cause>> {
        let (name, literal) = (host.to_owned(), host.parse::<IpAddr>().ok());
        let address = Address { host: host.into(), port, ip: literal };
        Box::pin(async move {
            check_name(&self.config, &name)?;
            // The client checks a certificate against what it connects to, so TLS has to go by name.
            if literal.is_some() || self.uses_tls() {
                return Ok(vec![address]);
            }
            let found = crate::thread::unblock(move || (name, port).to_socket_addrs()).await;
            let found = found.and_then(|found| found).map_err(Cause::of)?;
            // An `IpAddr` has no room for a zone, so an address that needs one goes by name too.
            let ip =
                |found: SocketAddr| (!matches!(found, SocketAddr::V6(v6) if v6.scope_id() != 0)).then(|| found.ip());
            Ok(found.map(|found| Address { ip: ip(found), ..address.clone() }).collect())
        })
    }

    fn connect(
        &self,
        address: Address,
        session: Option<SessionKey>,
    ) -> LocalBoxFuture<'_, Result<Box<dyn Connection>, Rejection>> {
        Box::pin(
            async move { Ok(Box::new(self.attempt(&address, session, Logins::Sent).await?) as Box<dyn Connection>) },
        )
    }

    /// The client sends logins right behind its first message. So this attaches the session without them, and hangs up.
    fn vet<'a>(&'a self, address: &'a Address, session: &'a SessionKey) -> LocalBoxFuture<'a, Result<(), Rejection>> {
        Box::pin(async move {
            if !self.config.has_logins() {
                return Ok(());
            }
            match self.attempt(address, Some(session.clone()), Logins::Withheld).await {
                Ok(connection) if connection.session().id != session.id => Err(Rejection::SessionGone),
                // A server insists on a login only after it has taken the session.
                Err(Rejection::Refused(error)) if wants_login(&error) => Ok(()),
                outcome => outcome.map(drop),
            }
        })
    }
}

fn wants_login(refusal: &Error) -> bool {
    std::error::Error::source(refusal).and_then(|source| source.downcast_ref()) == Some(&zk::Error::AuthFailed)
}

/// As [`check_name`], for each host of a connect string.
pub(super) fn check_names(config: &Config, servers: &Servers) -> Result<(), Error> {
    let check = |(host, _)| check_name(config, host);
    servers.endpoints().try_for_each(check).map_err(|cause| Error::invalid("connect string", cause))
}

/// With TLS, the client would panic on a host that no certificate can name.
#[allow(unused_variables, reason = "only TLS checks names")]
fn check_name(config: &Config, host: &str) -> Result<(), String> {
    #[cfg(feature = "tls")]
    if config.uses_tls() && futures_rustls::rustls::pki_types::ServerName::try_from(host).is_err() {
        return Err(format!("no certificate can be valid for {host:?}"));
    }
    Ok(())
}
