//! Checks of the addresses that stores are given. No error repeats one, since it may hold a password.

use super::security::Security;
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
}

impl Endpoints {
    /// Each address may start with `http://`, `https://`, or the `store`'s name as a scheme, with an `s` for TLS.
    pub(super) fn parse(store: &str, text: &str, default_port: u16, security: &Security) -> Result<Self, Error> {
        let invalid = |cause: &str| Error::invalid(format!("{store} endpoints"), cause);
        if text.contains(['@', '?']) {
            return Err(invalid("they take no credentials or parameters; give those as settings"));
        }
        let (mut addresses, mut secure, mut plain) = (Vec::new(), security.is_set(), false);
        for endpoint in text.split(',').map(str::trim) {
            let (scheme, address) = endpoint.split_once("://").unwrap_or((store, endpoint));
            match scheme.strip_suffix('s').unwrap_or(scheme) {
                base if base != "http" && !base.eq_ignore_ascii_case(store) => {
                    return Err(invalid("the scheme must be http or https"));
                }
                base if base != scheme => secure = true,
                base => plain |= base == "http",
            }
            let address = address.trim_end_matches('/');
            addresses.push(match address.rsplit_once(':').filter(|_| !address.ends_with(']')) {
                None if is_host(address) => format!("{address}:{default_port}"),
                Some((host, port))
                    if is_host(host) && (host.ends_with(']') || !host.contains(':')) && port.parse::<u16>().is_ok() =>
                {
                    address.into()
                }
                _ => return Err(invalid("each must be host:port")),
            });
        }
        if secure && plain {
            return Err(invalid("one starts with http://, although TLS is asked for"));
        }
        if secure {
            security.check()?;
        }
        Ok(Self { addresses, secure })
    }

    pub(super) fn url(&self, server: usize) -> String {
        format!("http{}://{}", if self.secure { "s" } else { "" }, self.addresses[server])
    }
}
