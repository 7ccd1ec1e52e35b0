//! The settings for each host. They mean what they do to `psql`, or else are refused by name.

#[cfg(feature = "tls")]
mod authorities;
#[cfg(feature = "tls")]
mod encryption;
mod handshake;
mod parameters;
mod passfile;
mod syntax;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub(super) use handshake::Tls;
use parameters::{Parameters, invalid};
use tokio_postgres::Config;
use tokio_postgres::config::{ChannelBinding, LoadBalanceHosts, SslMode, SslNegotiation, TargetSessionAttrs};

use crate::error::{Cause, Error};
use crate::store::address::is_host;
use crate::store::backend::Fault;
use crate::store::security::Security;

pub(in crate::store) struct Settings {
    pub(super) hosts: Vec<Host>,
    all: Parameters,
    #[cfg_attr(not(feature = "tls"), allow(dead_code))]
    security: Security,
    /// Whether the files for TLS have ever been usable.
    had_tls: AtomicBool,
}

pub(super) struct Host {
    /// It has only this host, since the client would wait for ever at one that accepts a connection and says nothing.
    pub(super) config: Config,
    /// Whether TLS follows if the server refuses plain text, as `sslmode=allow` has it.
    pub(super) then_tls: bool,
    /// These two are as they were written, which is how the password file has them.
    name: String,
    port: String,
}

impl Settings {
    pub(in crate::store) fn parse(
        url: &str,
        credentials: Option<&(String, String)>,
        security: &Security,
    ) -> Result<Self, Error> {
        let mut all = Parameters::parse(url.trim())?;
        if let Some((user, password)) = credentials {
            all.set("user", user);
            all.set("password", password);
        }
        if security.is_set() {
            if all.get("sslmode") == "disable" {
                return Err(invalid("sslmode", "it disables TLS, although TLS is asked for"));
            }
            all.set("sslmode", "verify-full");
        }
        all.complete()?;
        if all.get("user").is_empty() {
            let user = whoami::username()
                .map_err(|error| invalid("user", Cause::new("it is missing, and this account has no name", error)));
            all.set("user", &user?);
        }
        let hosts = hosts(&all, &common(&all)?, security)?;
        Ok(Self { hosts, all, security: security.clone(), had_tls: security.is_set().into() })
    }

    /// The hosts, without credentials.
    pub(in crate::store) fn names(&self) -> String {
        let name = |Host { name, port, .. }: &Host| match name.starts_with('/') {
            true => name.clone(),
            false => format!("{name}:{port}"),
        };
        self.hosts.iter().map(name).collect::<Vec<_>>().join(",")
    }

    /// The password for a new connection, or why there is none.
    pub(super) fn password(&self, host: &Host) -> Result<Vec<u8>, Cause> {
        if !self.all.get("password").is_empty() {
            return Ok(self.all.get("password").into());
        }
        let path = self.all.file("passfile", ".pgpass").unwrap_or_default();
        // This is the default directory for sockets, which the file calls `localhost`.
        let name = if host.name == "/var/run/postgresql" { "localhost" } else { &host.name };
        let wanted = [name, &host.port, host.config.get_dbname().unwrap_or_default(), self.all.get("user")];
        passfile::password(&path, wanted)
            .map_err(|cause| Cause { text: format!("password missing, and the file {path:?} {}", cause.text), ..cause })
    }

    /// The TLS settings for a new connection, and the fault if they cannot be used with a server that offers TLS.
    pub(super) fn tls(&self) -> (Tls, Option<Fault>) {
        #[cfg(feature = "tls")]
        let config = encryption::config(&self.all, &self.security).map_err(Cause::of);
        #[cfg(not(feature = "tls"))]
        let config = Err("the server offers TLS; build zklock with the feature `tls`, or set sslmode=disable".into());
        // Files that were usable may be half way through their renewal, so their failure is not final.
        let fault = if self.had_tls.fetch_or(config.is_ok(), Relaxed) { Fault::Down } else { Fault::Login };
        (Tls(config.clone().map(tokio_postgres_rustls::MakeRustlsConnect::new)), config.err().map(fault))
    }
}

/// What all hosts share.
fn common(all: &Parameters) -> Result<Config, Error> {
    let (mode, database) = (all.get("sslmode"), all.get("dbname"));
    // The server's refusal would quote it.
    if database.contains("://") || database.contains('&') && database.contains('=') {
        return Err(invalid("dbname", "it looks like a part of a URL, whose parameters start with `?`"));
    }
    if all.get("sslrootcert") == "system" && mode != "verify-full" {
        return Err(invalid("sslmode", "with sslrootcert=system it must be verify-full"));
    }
    if all.get("sslnegotiation") == "direct" && ["disable", "allow", "prefer"].contains(&mode) {
        return Err(invalid("sslmode", "with sslnegotiation=direct it must be require or stricter"));
    }
    if (all.get("ssl_min_protocol_version"), all.get("ssl_max_protocol_version")) == ("TLSv1.3", "TLSv1.2") {
        return Err(invalid("ssl_min_protocol_version", "it is above ssl_max_protocol_version"));
    }
    let positive = |key| match all.given(key).map(|value| value.trim().parse::<i32>()) {
        Some(Err(_)) => Err(invalid(key, "it must be a whole number")),
        number => Ok(number.and_then(|number| u32::try_from(number.ok()?).ok()).filter(|number| *number > 0)),
    };
    let seconds = |key| positive(key).map(|number| number.map(|number| Duration::from_secs(number.into())));
    let mut config = Config::new();
    config
        .user(all.get("user"))
        .dbname(if database.is_empty() { all.get("user") } else { database })
        .application_name(all.given("application_name").or(all.given("fallback_application_name")).unwrap_or("zklock"))
        .target_session_attrs(TargetSessionAttrs::ReadWrite)
        .keepalives(all.given("keepalives").is_none() || positive("keepalives")?.is_some())
        .channel_binding(match all.get("channel_binding") {
            "disable" => ChannelBinding::Disable,
            "require" => ChannelBinding::Require,
            _ => ChannelBinding::Prefer,
        });
    (!all.get("options").is_empty()).then(|| config.options(all.get("options")));
    (all.get("sslnegotiation") == "direct").then(|| config.ssl_negotiation(SslNegotiation::Direct));
    (all.get("load_balance_hosts") == "random").then(|| config.load_balance_hosts(LoadBalanceHosts::Random));
    seconds("connect_timeout")?.map(|limit| config.connect_timeout(limit));
    seconds("keepalives_idle")?.map(|idle| config.keepalives_idle(idle));
    seconds("keepalives_interval")?.map(|interval| config.keepalives_interval(interval));
    positive("keepalives_count")?.map(|count| config.keepalives_retries(count));
    positive("tcp_user_timeout")?.map(|limit| config.tcp_user_timeout(Duration::from_millis(limit.into())));
    Ok(config)
}

fn hosts(all: &Parameters, common: &Config, security: &Security) -> Result<Vec<Host>, Error> {
    let list = |key| Vec::from_iter(all.get(key).split(',').filter(|_| !all.get(key).is_empty()));
    let (names, addresses, ports, mode) = (list("host"), list("hostaddr"), list("port"), all.get("sslmode"));
    let count = names.len().max(addresses.len()).max(1);
    if ![0, count].contains(&names.len()) || ![0, count].contains(&addresses.len()) {
        return Err(invalid("hostaddr", "there must be one for each host"));
    }
    if ![0, 1, count].contains(&ports.len()) {
        return Err(invalid("port", "there must be one, or one for each host"));
    }
    let mut hosts = Vec::new();
    for index in 0..count {
        let [host, address] = [&names, &addresses].map(|list| list.get(index).copied().unwrap_or_default());
        let port = ports.get(index).or(ports.first()).copied().filter(|port| !port.is_empty()).unwrap_or("5432");
        let name = if host.is_empty() { address } else { host };
        let is_socket = cfg!(unix) && host.starts_with('/') && address.is_empty();
        // The default socket of `psql` depends on how it was built.
        if !is_socket && !is_host(name) {
            return Err(invalid("host", "it must be given, as a name, an IP address or a socket's directory"));
        }
        if host.is_empty() && mode == "verify-full" {
            return Err(invalid("host", "it must be given, to check the server's certificate against"));
        }
        if is_socket && !all.get("requirepeer").is_empty() {
            return Err(invalid("requirepeer", "zklock does not support it"));
        }
        let (mut config, number) = (common.clone(), port.trim().parse().ok().filter(|number| *number > 0));
        config.host(name).port(number.ok_or_else(|| invalid("port", "it must be a number from 1 to 65535"))?);
        if !address.is_empty() {
            config.hostaddr(address.parse().map_err(|_| invalid("hostaddr", "it must be an IP address"))?);
        }
        config.ssl_mode(match mode {
            // On a socket, `psql` ignores the mode.
            _ if is_socket && !security.is_set() => SslMode::Disable,
            "disable" | "allow" => SslMode::Disable,
            "prefer" => SslMode::Prefer,
            _ => security.check().map(|()| SslMode::Require)?,
        });
        hosts.push(Host { config, then_tls: mode == "allow" && !is_socket, name: name.into(), port: port.into() });
    }
    if common.get_load_balance_hosts() == LoadBalanceHosts::Random {
        fastrand::shuffle(&mut hosts);
    }
    Ok(hosts)
}
