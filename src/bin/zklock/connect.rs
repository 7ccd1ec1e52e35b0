//! From flags and the environment to a locker's settings.

use std::env;
use std::fs::File;
use std::io::{self, Read};
use std::time::Duration;

use zklock::{Acl, Builder, Locker, Permissions, Tls};

use crate::args::{Access, Connection};
use crate::failure::{Failure, USAGE, suspect};

/// How long to wait for a session to close when no command has run under its lock.
pub(crate) const SHORT_CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// Bytes.
const LONGEST_LOGIN: usize = 64 * 1024;

impl Connection {
    pub(crate) fn builder(&self) -> Result<Builder, Failure> {
        let mut builder =
            Locker::builder().session_timeout(self.session_timeout()).connect_timeout(self.connect_timeout);
        builder = builder.bookkeeping_path(self.bookkeeping()).keep_locker_nodes(self.keep_locker_nodes);
        let (digest, sasl) = (login("ZKLOCK_DIGEST")?, login("ZKLOCK_SASL")?);
        let known = digest.is_some() || sasl.is_some() || self.kerberos.is_some() || self.has_certificate();
        if let Some((user, password)) = digest {
            builder = builder.digest(user, password);
        }
        builder = match (sasl, &self.kerberos) {
            (None, None) => builder,
            (Some((user, password)), None) => builder.sasl(user, password),
            (Some(_), Some(_)) => return Err(usage("use either --kerberos or ZKLOCK_SASL")),
            #[cfg(feature = "kerberos")]
            (None, Some(service)) => builder.kerberos(service),
            #[cfg(not(feature = "kerberos"))]
            (None, Some(_)) => {
                return Err(usage("this build has no Kerberos; install it with --features cli,kerberos"));
            }
        };
        if let Some(tls) = self.tls()? {
            builder = builder.tls(tls);
        }
        Ok(match self.acl {
            None => builder,
            Some(Access::Anyone) => builder.acl([Acl::anyone(Permissions::ALL)]),
            _ if !known => return Err(usage("that --acl needs credentials or a client certificate; see --help")),
            Some(Access::Creator) => builder.acl([Acl::creator(Permissions::ALL)]),
            Some(Access::CreatorRead) => builder.acl([Acl::creator(Permissions::ALL), Acl::anyone(Permissions::READ)]),
        })
    }

    fn has_certificate(&self) -> bool {
        self.tls_cert.is_some() || self.tls_key_store.is_some()
    }

    pub(crate) fn tls(&self) -> Result<Option<Tls>, Failure> {
        let tls = match (&self.tls_ca, &self.tls_trust_store) {
            (Some(ca), None) => Tls::from_ca_file(ca),
            (None, Some(store)) => Tls::from_trust_store(store, password("ZKLOCK_TLS_TRUST_STORE_PASSWORD")?),
            (Some(_), Some(_)) => return Err(usage("use either --tls-ca or --tls-trust-store, or their variables")),
            (None, None) if !self.has_certificate() && self.tls_key.is_none() => return Ok(None),
            (None, None) => {
                return Err(usage("a client certificate or key also needs --tls-ca or --tls-trust-store"));
            }
        };
        Ok(Some(match (&self.tls_cert, &self.tls_key, &self.tls_key_store) {
            (None, None, None) => tls,
            (Some(cert), key, None) => tls.client_files(cert, key.as_ref().unwrap_or(cert)),
            (None, None, Some(store)) => tls.key_store(store, password("ZKLOCK_TLS_KEY_STORE_PASSWORD")?),
            (None, Some(_), None) => return Err(usage("a client key also needs --tls-cert or ZKLOCK_TLS_CERT")),
            (.., Some(_)) => {
                return Err(usage("use either --tls-key-store or --tls-cert and --tls-key, or their variables"));
            }
        }))
    }
}

/// Ends the session, which frees whatever it has. False if no server confirmed that within `limit`.
pub(crate) async fn close(locker: &Locker, limit: Duration) -> bool {
    let start = tokio::time::Instant::now();
    tokio::time::timeout(limit, locker.close()).await.is_ok() && start.elapsed() < limit
}

/// The text in the variable `name`, or in the file that `{name}_FILE` names. No error repeats either
/// variable, since it may hold the secret.
fn secret(name: &str) -> Result<Option<String>, Failure> {
    let file_name = format!("{name}_FILE");
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
    let text = match (variable(name), variable(&file_name)) {
        (None, None) => return Ok(None),
        (Some(_), Some(_)) => return Err(usage(format!("set either {name} or {file_name}"))),
        (Some(text), None) => text.into_string().map_err(|_| usage(format!("{name} is not UTF-8")))?,
        (None, Some(path)) => File::open(path)
            .and_then(|file| io::read_to_string(file.take(LONGEST_LOGIN as u64 + 1)))
            .map_err(|error| usage(format!("cannot read the file that {file_name} names: {error}")))?,
    };
    if text.len() > LONGEST_LOGIN {
        return Err(usage(format!("the credentials of {name} are longer than 64 KiB")));
    }
    Ok(Some(text))
}

/// Those of a [`secret`] that are not blank. Their spaces stay, since they may be part of a password.
fn lines(secret: &str) -> impl Iterator<Item = &str> {
    let all = secret.trim_start_matches('\u{feff}').lines();
    all.filter(|line| !line.trim().is_empty()).map(|line| line.trim_end_matches('\r'))
}

/// A [`secret`] that is the password of a PKCS #12 store, or empty.
fn password(name: &str) -> Result<String, Failure> {
    match Vec::from_iter(lines(&secret(name)?.unwrap_or_default()))[..] {
        [] => Ok(String::new()),
        [password] => Ok(password.into()),
        _ => Err(usage(format!("{name}, or the file that {name}_FILE names, must be one line"))),
    }
}

/// A [`secret`] that is a user and a password.
pub(crate) fn login(name: &str) -> Result<Option<(String, String)>, Failure> {
    let Some(text) = secret(name)? else { return Ok(None) };
    let mut lines = lines(&text);
    match (lines.next().and_then(|line| line.split_once(':')), lines.next()) {
        (Some((user, password)), None) => {
            suspect_white_space(name, "user name", user);
            suspect_white_space(name, "password", password);
            Ok(Some((user.into(), password.into())))
        }
        _ => Err(usage(format!("{name}, or the file that {name}_FILE names, must be one line of user:password"))),
    }
}

/// Such white space is legal, but hard to see, and more often a slip.
fn suspect_white_space(name: &str, part: &str, text: &str) {
    let fault = match (text.starts_with(char::is_whitespace), text.ends_with(char::is_whitespace)) {
        (true, true) => "starts and ends in",
        (true, false) => "starts with",
        (false, true) => "ends in",
        (false, false) if part == "user name" && text.contains(char::is_whitespace) => "contains",
        (false, false) => return,
    };
    let file = if env::var_os(name).is_some_and(|text| !text.is_empty()) { "" } else { "_FILE" };
    suspect(format!("in {name}{file}, the {part} {fault} white space"));
}

pub(crate) fn usage(message: impl ToString) -> Failure {
    Failure::new(USAGE, message)
}
