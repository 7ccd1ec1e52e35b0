//! From a URL to the settings for each host, and for TLS.

use tokio_postgres::Config;
use tokio_postgres::config::{Host, LoadBalanceHosts, SslMode, TargetSessionAttrs};

use crate::error::Error;
use crate::store::address::is_host;
use crate::store::backend::Fault;
use crate::store::security::Security;

pub(in crate::store) struct Settings {
    /// One for each host. The client would wait for ever at one that accepts a connection and says nothing.
    pub(super) hosts: Vec<Config>,
    #[cfg_attr(not(feature = "tls"), allow(dead_code))]
    security: Security,
    /// Whether the URL asks to check the server's certificate.
    #[cfg_attr(not(feature = "tls"), allow(dead_code))]
    verify: bool,
}

impl Settings {
    pub(in crate::store) fn parse(
        url: &str,
        credentials: Option<&(String, String)>,
        security: &Security,
    ) -> Result<Self, Error> {
        // The client's own message may quote a part of the password.
        let invalid = |cause: &str| Error::invalid("PostgreSQL URL", cause);
        let malformed = || {
            invalid(match ["sslrootcert=", "sslcert=", "sslkey="].iter().any(|name| url.contains(name)) {
                true => "it names a file for TLS; give that in the TLS settings instead",
                false => {
                    "it must be postgres://user:password@host/db, with special characters percent-encoded and \
                          only parameters that tokio-postgres knows, or host=.."
                }
            })
        };
        let (mut config, verify): (Config, _) = match url.trim().parse() {
            Ok(config) => (config, false),
            // The client does not know these two modes.
            Err(_) => {
                let url = url
                    .trim()
                    .replace("sslmode=verify-full", "sslmode=require")
                    .replace("sslmode=verify-ca", "sslmode=require");
                (url.parse().map_err(|_| malformed())?, true)
            }
        };
        // The client takes all before the first `@` for the login, even if that is a parameter's.
        let login = url.split_once("://").and_then(|(_, rest)| rest.split_once('@')).unwrap_or_default().0;
        let odd_host = |host: &Host| matches!(host, Host::Tcp(host) if !is_host(host));
        if login.split_once('?').is_some_and(|(_, rest)| rest.contains('='))
            || url.contains("://") && url.split('?').next().is_some_and(|start| start.matches('@').count() > 1)
            || config.get_dbname().is_some_and(|name| name.contains('&') && name.contains('='))
            || config.get_hosts().is_empty()
            || config.get_hosts().iter().any(odd_host)
            || ![0, config.get_hosts().len()].contains(&config.get_hostaddrs().len())
            || ![0, 1, config.get_hosts().len()].contains(&config.get_ports().len())
        {
            return Err(malformed());
        }
        if config.get_target_session_attrs() == TargetSessionAttrs::ReadOnly {
            return Err(invalid("it asks for a read-only server, and locks need the primary"));
        }
        match config.get_ssl_mode() {
            SslMode::Disable if security.is_set() => return Err(invalid("it disables TLS, although TLS is asked for")),
            SslMode::Disable | SslMode::Prefer if !security.is_set() => {}
            _ => {
                security.check()?;
                config.ssl_mode(SslMode::Require);
            }
        }
        if let Some((user, password)) = credentials {
            config.user(user).password(password);
        }
        let mut hosts = Vec::from_iter((0..config.get_hosts().len()).map(|index| only_host(&config, index)));
        if config.get_load_balance_hosts() == LoadBalanceHosts::Random {
            fastrand::shuffle(&mut hosts);
        }
        Ok(Self { hosts, security: security.clone(), verify })
    }

    /// The hosts, without credentials.
    pub(in crate::store) fn names(&self) -> String {
        let name = |config: &Config| match &config.get_hosts()[0] {
            Host::Tcp(host) => format!("{host}:{}", config.get_ports()[0]),
            #[cfg(unix)]
            Host::Unix(directory) => directory.display().to_string(),
        };
        self.hosts.iter().map(name).collect::<Vec<_>>().join(",")
    }

    #[cfg(not(feature = "tls"))]
    pub(super) fn tls(&self) -> Result<Tls, Fault> {
        Ok(tokio_postgres::NoTls)
    }

    /// As in `psql`, the server's certificate is checked only if there are authorities, or the mode says so.
    #[cfg(feature = "tls")]
    pub(super) fn tls(&self) -> Result<Tls, Fault> {
        let builder = crate::tls::config_builder().map_err(|error| Fault::Refused(error.to_string()))?;
        match self.security.read()? {
            Some(material) => Ok(Tls::new(material.config)),
            None if self.verify => Tls::with_native_certs()
                .map(|(tls, _)| tls)
                .map_err(|_| Fault::Refused("the system has no authorities for TLS".into())),
            None => {
                let anyone = std::sync::Arc::new(super::unverified::AnyCertificate);
                Ok(Tls::new(builder.dangerous().with_custom_certificate_verifier(anyone).with_no_client_auth()))
            }
        }
    }
}

#[cfg(feature = "tls")]
pub(super) type Tls = tokio_postgres_rustls::MakeRustlsConnect;
#[cfg(not(feature = "tls"))]
pub(super) type Tls = tokio_postgres::NoTls;

/// A copy of `all` with one of its hosts. The client has no way to remove the others.
fn only_host(all: &Config, index: usize) -> Config {
    let mut one = Config::new();
    match &all.get_hosts()[index] {
        Host::Tcp(host) => one.host(host),
        #[cfg(unix)]
        Host::Unix(directory) => one.host_path(directory),
    };
    one.port(*all.get_ports().get(index).or(all.get_ports().first()).unwrap_or(&5432))
        .application_name(all.get_application_name().unwrap_or("zklock"))
        .target_session_attrs(TargetSessionAttrs::ReadWrite)
        .ssl_mode(all.get_ssl_mode())
        .ssl_negotiation(all.get_ssl_negotiation())
        .channel_binding(all.get_channel_binding())
        .load_balance_hosts(all.get_load_balance_hosts())
        .keepalives(all.get_keepalives())
        .keepalives_idle(all.get_keepalives_idle());
    all.get_hostaddrs().get(index).map(|address| one.hostaddr(*address));
    all.get_user().map(|user| one.user(user));
    all.get_password().map(|password| one.password(password));
    all.get_dbname().map(|name| one.dbname(name));
    all.get_options().map(|options| one.options(options));
    all.get_connect_timeout().map(|limit| one.connect_timeout(*limit));
    all.get_tcp_user_timeout().map(|limit| one.tcp_user_timeout(*limit));
    all.get_keepalives_interval().map(|interval| one.keepalives_interval(interval));
    all.get_keepalives_retries().map(|retries| one.keepalives_retries(retries));
    one
}
