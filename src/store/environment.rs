//! What the variables of `etcdctl` and `consul` mean to a store.
//!
//! A variable fills in a setting that was not given, or is refused by name. No error repeats a secret.

use std::env::{self, VarError};
use std::fs::File;
use std::io::{self, Read};

use super::address::Endpoints;
use super::security::Security;
use crate::error::{Cause, Error};

/// Bytes.
const LONGEST_TOKEN_FILE: u64 = 64 * 1024;

const ALWAYS_CHECKED: &str = "zklock always checks the server's certificate; unset it, and name the server's authority";

pub(super) fn for_etcd(
    endpoints: &mut Endpoints,
    credentials: &mut Option<(String, String)>,
    security: &mut Security,
) -> Result<(), Error> {
    // For `etcdctl`, these turn TLS on for any endpoint that does not start with `http://`.
    if !security.is_set() && endpoints.plain < endpoints.addresses.len() {
        if switch("ETCDCTL_INSECURE_SKIP_TLS_VERIFY")? == Some(true) {
            return Err(Error::invalid("ETCDCTL_INSECURE_SKIP_TLS_VERIFY", ALWAYS_CHECKED));
        }
        *security = tls_files(["ETCDCTL_CACERT", "ETCDCTL_CERT", "ETCDCTL_KEY"])?;
        if security.is_set() {
            endpoints.require_tls("ETCDCTL_CACERT", security)?;
        } else if switch("ETCDCTL_INSECURE_TRANSPORT")? == Some(false) {
            endpoints.require_tls("ETCDCTL_INSECURE_TRANSPORT", security)?;
        }
    }
    let inherited = credentials.is_none() && is_set("ETCDCTL_USER");
    if inherited || switch("ETCDCTL_INSECURE_DISCOVERY")? == Some(false) {
        forbid("ETCDCTL_DISCOVERY_SRV", "zklock cannot check its endpoints against SRV records; unset it")?;
    }
    // `etcdctl` takes no other endpoints beside this variable, so it never sends its login to any.
    if !check_address("ETCDCTL_ENDPOINTS", endpoints, inherited)? && inherited {
        let cause = "ETCDCTL_USER is for those servers, and zklock is given another; unset one of the two";
        return Err(Error::invalid("ETCDCTL_ENDPOINTS", cause));
    }
    if credentials.is_none() {
        forbid("ETCDCTL_AUTH_JWT_TOKEN", "zklock logs in with a user and a password; unset it")?;
        *credentials = etcd_login()?;
    }
    Ok(())
}

fn etcd_login() -> Result<Option<(String, String)>, Error> {
    let Some(user) = variable("ETCDCTL_USER")? else { return Ok(None) };
    match (variable("ETCDCTL_PASSWORD")?, user.split_once(':')) {
        (Some(password), _) => Ok(Some((user, password))),
        (None, Some((user, password))) => Ok(Some((user.into(), password.into()))),
        (None, None) => Err(Error::invalid("ETCDCTL_USER", "write user:password, or set ETCDCTL_PASSWORD too")),
    }
}

pub(super) fn for_consul(
    endpoints: &mut Endpoints,
    token: &mut Option<String>,
    security: &mut Security,
) -> Result<(), Error> {
    forbid("CONSUL_NAMESPACE", "zklock cannot choose a namespace; unset it, and use an ACL token of that namespace")?;
    forbid("CONSUL_PARTITION", "zklock cannot choose a partition; unset it, and use an agent of that partition")?;
    forbid("CONSUL_HTTP_AUTH", "zklock has no HTTP basic authentication; unset it, and use an ACL token")?;
    if !endpoints.secure && switch("CONSUL_HTTP_SSL")? == Some(true) {
        endpoints.require_tls("CONSUL_HTTP_SSL", security)?;
    }
    // For `consul`, the other TLS variables do not turn TLS on.
    if endpoints.secure {
        endpoints.server_name = variable("CONSUL_TLS_SERVER_NAME")?;
    }
    if endpoints.secure && !security.is_set() {
        if switch("CONSUL_HTTP_SSL_VERIFY")? == Some(false) {
            return Err(Error::invalid("CONSUL_HTTP_SSL_VERIFY", ALWAYS_CHECKED));
        } else if !is_set("CONSUL_CACERT") {
            forbid("CONSUL_CAPATH", "put the authorities in one file, and name that in CONSUL_CACERT")?;
        }
        *security = tls_files(["CONSUL_CACERT", "CONSUL_CLIENT_CERT", "CONSUL_CLIENT_KEY"])?;
    }
    let inherited = if token.is_none() { consul_token()? } else { None };
    // A token is good at every agent, and `consul` too sends it to whichever it is given.
    check_address("CONSUL_HTTP_ADDR", endpoints, inherited.is_some())?;
    *token = token.take().or(inherited);
    Ok(())
}

/// The file wins, unless it is blank.
fn consul_token() -> Result<Option<String>, Error> {
    let invalid = |cause: Cause| Error::invalid("CONSUL_HTTP_TOKEN_FILE", cause);
    let read = |path| io::read_to_string(File::open(path)?.take(LONGEST_TOKEN_FILE + 1));
    let text = variable("CONSUL_HTTP_TOKEN_FILE")?.map(read).transpose();
    let text = text.map_err(|error| invalid(Cause::new(format!("its file cannot be read: {error}"), error)))?;
    let text = text.unwrap_or_default();
    match text.trim_start_matches('\u{feff}').trim() {
        _ if text.len() as u64 > LONGEST_TOKEN_FILE => Err(invalid("its file is larger than 64 KiB".into())),
        "" => variable("CONSUL_HTTP_TOKEN"),
        token => Ok(Some(token.into())),
    }
}

/// The variable `name` holds the client's own addresses. If it asks for TLS, then neither its servers nor an
/// `inherited` secret may meet plain text. Returns false if it is set and lacks one of the `endpoints`.
fn check_address(name: &str, endpoints: &Endpoints, inherited: bool) -> Result<bool, Error> {
    let Some(text) = variable(name)?.map(|text| text.to_ascii_lowercase()) else { return Ok(true) };
    let named = |address: &String| text.split([',', '/', ' ']).any(|word| word.eq_ignore_ascii_case(address));
    if !endpoints.secure && text.contains("https://") && (inherited || endpoints.addresses.iter().any(named)) {
        return Err(Error::invalid(name, "it asks for TLS, but zklock's address does not; use TLS, or unset it"));
    }
    Ok(endpoints.addresses.iter().all(named))
}

/// The variables name the files of the authorities, the client's certificate and its key.
fn tls_files([ca, certificate, key]: [&str; 3]) -> Result<Security, Error> {
    let client = match (variable(certificate)?, variable(key)?) {
        (Some(_), None) | (None, Some(_)) => return Err(Error::invalid(format!("{certificate} or {key}"), "set both")),
        (certificate, key) => certificate.zip(key),
    };
    match variable(ca)? {
        Some(file) => Security::from_files(file, client)
            .map_err(|cause| Error::invalid(format!("{ca}, {certificate} or {key}"), cause)),
        None if client.is_none() => Ok(Security::default()),
        None => Err(Error::invalid(certificate, format!("it also needs {ca}, which may name the system's bundle"))),
    }
}

/// An empty variable counts as unset.
pub(super) fn variable(name: &str) -> Result<Option<String>, Error> {
    match env::var(name) {
        Err(VarError::NotUnicode(_)) => Err(Error::invalid(name, "it is not UTF-8")),
        value => Ok(value.ok().filter(|value| !value.is_empty())),
    }
}

fn is_set(name: &str) -> bool {
    env::var_os(name).is_some_and(|value| !value.is_empty())
}

fn switch(name: &str) -> Result<Option<bool>, Error> {
    let parse = |value: String| match &*value.trim().to_ascii_lowercase() {
        "1" | "t" | "true" => Ok(true),
        "0" | "f" | "false" => Ok(false),
        _ => Err(Error::invalid(name, "it must be true or false")),
    };
    variable(name)?.map(parse).transpose()
}

fn forbid(name: &str, cause: &str) -> Result<(), Error> {
    if is_set(name) { Err(Error::invalid(name, cause)) } else { Ok(()) }
}
