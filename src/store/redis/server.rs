//! Reaching one Redis server: its URL, and what its errors mean.

use std::collections::HashSet;

use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, ErrorKind, IntoConnectionInfo, ProtocolVersion,
    RedisError, parse_redis_url,
};

use crate::error::{Cause, Error};
use crate::store::address::is_host;
use crate::store::backend::Fault;
use crate::store::environment::variable;
use crate::store::security::Security;

pub(in crate::store) struct Server {
    info: ConnectionInfo,
    #[cfg_attr(not(feature = "tls"), allow(dead_code))]
    security: Security,
}

/// The servers, and their addresses without credentials.
pub(in crate::store) fn parse(
    urls: &[impl AsRef<str>],
    credentials: Option<&(String, String)>,
    security: &Security,
) -> Result<(Vec<Server>, String), Error> {
    let servers = urls.iter().map(|url| Server::parse(url.as_ref().trim(), credentials, security));
    let servers = servers.collect::<Result<Vec<_>, _>>()?;
    let names: Vec<_> = servers.iter().map(|server| server.info.addr().to_string()).collect();
    if names.iter().collect::<HashSet<_>>().len() < names.len() {
        return Err(Error::invalid("Redlock servers", "one is named twice"));
    }
    let secure = |server: &Server| matches!(server.info.addr(), ConnectionAddr::TcpTls { .. });
    if servers.iter().any(secure) && !servers.iter().all(secure) {
        return Err(Error::invalid("Redlock servers", "only some of them ask for TLS; start each with rediss://"));
    }
    Ok((servers, names.join(",")))
}

impl Server {
    fn parse(text: &str, credentials: Option<&(String, String)>, security: &Security) -> Result<Self, Error> {
        // The client's own message may quote the URL.
        let invalid = |cause: &str| Error::invalid("Redis URL", cause);
        let malformed = || invalid("it must be redis://[[user:]password@]host[:port][/db], or rediss:// for TLS");
        let (scheme, rest) = text.split_once("://").unwrap_or(("", text));
        if scheme.to_ascii_lowercase().contains("sentinel") {
            return Err(invalid(&format!("it names a Sentinel; {GIVE_THE_PRIMARY}")));
        }
        let mut url = parse_redis_url(&if text.contains(":/") { text.into() } else { format!("redis://{text}") })
            .ok_or_else(malformed)?;
        // The parser drops control characters, an empty password and a path's dots, which `redis-cli` heeds.
        let rest = rest.split('?').next().unwrap_or_default();
        let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
        let numbered = database.trim_end_matches('/').chars().all(|c| c.is_ascii_digit());
        let unix = url.scheme().ends_with("unix");
        let known: &[&str] = if unix { &["db", "user", "pass", "protocol"] } else { &["protocol"] };
        if url.fragment().is_some() || url.query_pairs().any(|(name, _)| !known.contains(&&*name)) {
            return Err(invalid(
                "it has a parameter that would be ignored; write rediss:// for TLS, and /N for a database",
            ));
        } else if text.contains(char::is_control) || !(unix || numbered && url.host_str().is_some_and(is_host)) {
            return Err(malformed());
        }
        if security.is_set() || matches!(url.scheme(), "rediss" | "valkeys") {
            security.check().and(security.check_for_pem_client())?;
            if unix || url.set_scheme("rediss").is_err() {
                return Err(invalid("a Unix socket has no TLS"));
            }
        }
        let info = url.into_connection_info().map_err(|_| malformed())?;
        // RESP3 carries replies and wake-ups on one connection.
        let mut settings = info.redis_settings().clone().set_protocol(ProtocolVersion::RESP3);
        let (user, password) = (settings.username().unwrap_or_default(), settings.password().map(String::from));
        let (user, password) = match (credentials, authority.rsplit_once('@').filter(|_| !unix)) {
            (Some((user, password)), _) => (user.clone(), Some(password.clone())),
            (None, Some((login, _))) if login.contains(':') => (user.into(), password.or(Some(String::new()))),
            // A lone word is the password.
            (None, Some(_)) => (String::new(), Some(user.into())),
            (None, None) if password.is_none() => (user.into(), variable("REDISCLI_AUTH")?),
            (None, None) => (user.into(), password),
        };
        if let Some(password) = password {
            settings = settings.set_username(if user.is_empty() { "default" } else { &user }).set_password(password);
        }
        let info = info.set_redis_settings(settings).set_tcp_settings(TcpSettings::default().set_nodelay(true));
        Ok(Self { info, security: security.clone() })
    }

    fn client(&self) -> Result<Client, Fault> {
        #[cfg(feature = "tls")]
        if let Some(material) = self.security.read()? {
            let client_tls = material.client.map(|(certificate, key)| redis::ClientTlsConfig {
                client_cert: certificate.text.into(),
                client_key: key.text.into(),
            });
            let certificates = redis::TlsCertificates { client_tls, root_cert: Some(material.ca.text.into()) };
            return Client::build_with_tls(self.info.clone(), certificates).map_err(fault);
        }
        Client::open(self.info.clone()).map_err(fault)
    }

    pub(super) async fn connect(&self, config: &AsyncConnectionConfig) -> Result<MultiplexedConnection, Fault> {
        // A server that does not understand the greeting quotes it, password and all. So only an I/O error is kept.
        let secure = matches!(self.info.addr(), ConnectionAddr::TcpTls { .. });
        let explain = |error: RedisError| match (error.kind(), error.code()) {
            (ErrorKind::AuthenticationFailed, _) | (_, Some("NOAUTH" | "WRONGPASS")) => {
                Fault::Login("the user or password is wrong or missing".into())
            }
            (ErrorKind::RESP3NotSupported, _) => Fault::Refused("it takes Redis 6 or later".into()),
            _ if error.to_string().contains("cluster mode") => Fault::Refused(NO_CLUSTER.into()),
            _ if is_sentinel(&error) => fault(error),
            (ErrorKind::Io, _) if secure || error.is_connection_refusal() => fault(error),
            (ErrorKind::Io, _) => {
                Fault::Down(Cause::new(format!("{error}; if the server needs TLS, write rediss://"), error))
            }
            _ => Fault::Down(
                format!("{} on connecting; check the port and the database number", error.category()).into(),
            ),
        };
        self.client()?.get_multiplexed_async_connection_with_config(config).await.map_err(explain)
    }
}

const NO_CLUSTER: &str = "Redis Cluster is not supported; use a single server, or Redlock";

const GIVE_THE_PRIMARY: &str = "give the primary's own address, which `SENTINEL get-master-addr-by-name` shows";

/// A Sentinel has no scripts and no databases. Releases differ in how they quote a command.
fn is_sentinel(error: &RedisError) -> bool {
    let command = error.detail().and_then(|detail| detail.strip_prefix("unknown command ")?.split(['\'', '`']).nth(1));
    matches!(command, Some("EVAL" | "SELECT"))
}

pub(super) fn fault(error: RedisError) -> Fault {
    let (text, cause) = (error.to_string(), Cause::of(error.clone()));
    match error.code() {
        Some("NOAUTH" | "WRONGPASS") => Fault::Login(cause),
        Some("CROSSSLOT" | "MOVED" | "ASK" | "CLUSTERDOWN") => Fault::Refused(cause.reworded(NO_CLUSTER)),
        Some("NOPERM") if text.contains("key") => Fault::Refused(cause.reworded(text + "; allow them with ~zklock*")),
        _ if is_sentinel(&error) => {
            let text = format!("the server is a Sentinel, or has had commands removed; {GIVE_THE_PRIMARY}");
            Fault::Refused(cause.reworded(text))
        }
        None => Fault::of_transport(cause),
        Some(code) => {
            // Before Redis 7, the error of a command in a script comes inside an `ERR`.
            let passing = ["LOADING", "BUSY", "READONLY", "MASTERDOWN", "NOREPLICAS"];
            let passes = passing.iter().any(|name| code == *name || text.contains(&format!("-{name} ")));
            if passes { Fault::Down(cause) } else { Fault::Refused(cause) }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_demoted_server_is_left_in_the_words_of_any_release() {
        let fault_of = |reply: &str| {
            let value = redis::parse_redis_value(format!("-{reply}\r\n").as_bytes()).unwrap();
            fault(value.extract_error().unwrap_err())
        };
        let inside = "ERR Error running script (call to f_1): @user_script:25: @user_script: 25: -";
        for start in ["", inside] {
            assert!(matches!(
                fault_of(&format!("{start}READONLY You can't write against a read only replica.")),
                Fault::Down(_)
            ));
            assert!(matches!(fault_of(&format!("{start}OOM command not allowed")), Fault::Refused(_)));
        }
    }
}
