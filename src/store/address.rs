//! Checks of the addresses that stores are given. No error repeats one, since it may hold a password.

use super::security::{NO_TLS, Security};
use crate::error::Error;

/// Whether `host` is a name or an IP address. A client takes much else for one, such as a misplaced password.
pub(super) fn is_host(host: &str) -> bool {
    !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || ".-_:[]".contains(c))
}

/// The servers of a store that speaks HTTP.
pub(super) struct Endpoints {
    /// Each as `host:port`.
    pub(super) addresses: Vec<String>,
    pub(super) secure: bool,
    /// How many were written with `http://`.
    pub(super) plain: usize,
    /// What their certificates must name, in place of their hosts.
    pub(super) server_name: Option<String>,
}

impl Endpoints {
    /// Each address may start with `http://`, `https://`, or the `store`'s name as a scheme, with an `s` for TLS.
    pub(super) fn parse(store: &str, text: &str, default_port: u16, security: &Security) -> Result<Self, Error> {
        let invalid = |cause: &str| Error::invalid(format!("{store} endpoints"), cause);
        if text.contains(['@', '?']) {
            return Err(invalid("they take no credentials or parameters; give those as settings"));
        }
        let (mut addresses, mut secure, mut plain) = (Vec::new(), security.is_set(), 0);
        for endpoint in text.split(',').map(str::trim) {
            let (scheme, address) = endpoint.split_once("://").unwrap_or((store, endpoint));
            let scheme = scheme.to_ascii_lowercase();
            let base = scheme.strip_suffix('s').unwrap_or(&scheme);
            if base != "http" && !base.eq_ignore_ascii_case(store) {
                return Err(invalid("the scheme must be http or https"));
            }
            secure |= base != scheme;
            plain += usize::from(scheme == "http");
            let address = address.trim_end_matches('/');
            addresses.push(match address.rsplit_once(':').filter(|_| !address.ends_with(']')) {
                // Other clients take such a URL to mean port 80 or 443.
                None if base == "http" => return Err(invalid("one with http:// or https:// needs its port")),
                None if is_host(address) => format!("{address}:{default_port}"),
                Some((host, port))
                    if is_host(host) && (host.ends_with(']') || !host.contains(':')) && port.parse::<u16>().is_ok() =>
                {
                    address.into()
                }
                _ => return Err(invalid("each must be host:port")),
            });
        }
        let mut endpoints = Self { addresses, secure: false, plain, server_name: None };
        if secure {
            endpoints.require_tls(&format!("{store} endpoints"), security)?;
        }
        Ok(endpoints)
    }

    /// `source` is what asks for TLS, for the error.
    pub(super) fn require_tls(&mut self, source: &str, security: &Security) -> Result<(), Error> {
        if self.plain > 0 {
            return Err(Error::invalid(source, "an address starts with http://, although TLS is asked for"));
        } else if cfg!(not(feature = "tls")) {
            return Err(Error::invalid(source, NO_TLS));
        }
        self.secure = true;
        security.check()
    }

    pub(super) fn url(&self, server: usize) -> String {
        format!("http{}://{}", if self.secure { "s" } else { "" }, self.addresses[server])
    }
}
