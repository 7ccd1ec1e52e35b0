//! The parameters of libpq. The connection string wins over its service, and that over the environment.

use std::collections::HashMap;
use std::path::PathBuf;
use std::{env, fs};

use crate::error::{Cause, Error};

const TLS_VERSIONS: &[&str] = &["", "TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"];

/// Each parameter, its variable if it has one, and the values that zklock can honour if those are not all.
const KNOWN: &[(&str, &str, &[&str])] = &[
    ("service", "PGSERVICE", &[]),
    ("host", "PGHOST", &[]),
    ("hostaddr", "PGHOSTADDR", &[]),
    ("port", "PGPORT", &[]),
    ("dbname", "PGDATABASE", &[]),
    ("user", "PGUSER", &[]),
    ("password", "PGPASSWORD", &[]),
    ("passfile", "PGPASSFILE", &[]),
    ("options", "PGOPTIONS", &[]),
    ("application_name", "PGAPPNAME", &[]),
    ("connect_timeout", "PGCONNECT_TIMEOUT", &[]),
    ("tcp_user_timeout", "", &[]),
    ("keepalives", "", &[]),
    ("keepalives_idle", "", &[]),
    ("keepalives_interval", "", &[]),
    ("keepalives_count", "", &[]),
    ("target_session_attrs", "PGTARGETSESSIONATTRS", &["any", "read-write", "primary"]),
    ("load_balance_hosts", "PGLOADBALANCEHOSTS", &["disable", "random"]),
    ("channel_binding", "PGCHANNELBINDING", &["disable", "prefer", "require"]),
    ("sslmode", "PGSSLMODE", &["disable", "allow", "prefer", "require", "verify-ca", "verify-full"]),
    ("sslnegotiation", "PGSSLNEGOTIATION", &["postgres", "direct"]),
    ("sslrootcert", "PGSSLROOTCERT", &[]),
    ("sslcrl", "PGSSLCRL", &[]),
    ("sslcert", "PGSSLCERT", &[]),
    ("sslkey", "PGSSLKEY", &[]),
    ("sslcertmode", "PGSSLCERTMODE", &["disable", "allow"]),
    ("sslsni", "PGSSLSNI", &[]),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION", TLS_VERSIONS),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION", &["", "TLSv1.2", "TLSv1.3"]),
    ("requirepeer", "PGREQUIREPEER", &[]),
    // These ask for what the client cannot do.
    ("sslcrldir", "PGSSLCRLDIR", &[""]),
    ("require_auth", "PGREQUIREAUTH", &[""]),
    ("gssencmode", "PGGSSENCMODE", &["disable", "prefer"]),
    ("min_protocol_version", "PGMINPROTOCOLVERSION", &["3.0"]),
    ("replication", "", &["0", "false", "off", "no"]),
    // These make no difference to a lock, or only to an encrypted key or a Kerberos login, which are refused.
    ("fallback_application_name", "", &[]),
    ("client_encoding", "", &[]),
    ("max_protocol_version", "", &[]),
    ("sslcompression", "", &[]),
    ("sslpassword", "", &[]),
    ("krbsrvname", "", &[]),
    ("gsslib", "", &[]),
    ("gssdelegation", "", &[]),
];

/// It has no `Debug`, since it holds the password.
#[derive(Default)]
pub(super) struct Parameters(HashMap<&'static str, String>);

/// An error that names a parameter and its variable. The value may be a misplaced password, so none quotes it.
pub(super) fn invalid(key: &str, cause: impl Into<Cause>) -> Error {
    match KNOWN.iter().find(|(name, variable, _)| *name == key && !variable.is_empty()) {
        Some((_, variable, _)) => Error::invalid(format!("PostgreSQL setting {key} (or {variable})"), cause),
        None => Error::invalid(format!("PostgreSQL setting {key}"), cause),
    }
}

fn known(key: &str) -> Option<&'static str> {
    KNOWN.iter().map(|(name, ..)| *name).find(|name| *name == key)
}

impl Parameters {
    /// Only those that are in `text`.
    pub(super) fn parse(text: &str) -> Result<Self, Error> {
        let form = "it must be postgres://user:password@host/db?key=value, with special characters percent-encoded, \
                    or host=.. user=..";
        let mut all = Self::default();
        for (key, value) in super::syntax::pairs(text).ok_or_else(|| Error::invalid("PostgreSQL URL", form))? {
            match (&*key, known(&key)) {
                // An empty value takes the next pair for itself, and errors quote a user or a file.
                (_, Some(key)) if key != "password" && value.contains("password=") => {
                    return Err(invalid(key, "its value runs into the password; write an empty one as ''"));
                }
                (_, Some(key)) => all.set(key, &value),
                ("requiressl", _) => all.set("sslmode", if value.starts_with('1') { "require" } else { "prefer" }),
                // This is the client's name for it.
                ("keepalives_retries", _) => all.set("keepalives_count", &value),
                // The key may be the rest of a password that was not quoted.
                _ if text.contains("password")
                    || text.rsplit('@').next().is_some_and(|end| !end.contains(&key))
                    || !key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') =>
                {
                    return Err(Error::invalid("PostgreSQL URL", format!("it has an unknown parameter; {form}")));
                }
                _ => return Err(invalid(&key, "zklock does not know it")),
            }
        }
        Ok(all)
    }

    /// Adds what the service and the environment say, and checks the values.
    pub(super) fn complete(&mut self) -> Result<(), Error> {
        self.add_variable("service", "PGSERVICE")?;
        if let Some(service) = self.0.get("service").cloned() {
            self.add_service(&service)?;
        }
        for (key, variable, values) in KNOWN {
            self.add_variable(key, variable)?;
            match self.0.get(key) {
                Some(value) if values == &[""] && !value.is_empty() => {
                    return Err(invalid(key, "zklock does not support it"));
                }
                Some(value) if !values.is_empty() && !values.contains(&&**value) => {
                    return Err(invalid(key, format!("zklock takes only one of {values:?}")));
                }
                _ => {}
            }
        }
        let mode = match env::var("PGREQUIRESSL") {
            Ok(required) if required.starts_with('1') => "require",
            _ if self.get("sslrootcert") == "system" => "verify-full",
            _ => "prefer",
        };
        self.0.entry("sslmode").or_insert(mode.into());
        Ok(())
    }

    fn add_variable(&mut self, key: &'static str, variable: &str) -> Result<(), Error> {
        if let Some(value) = env::var_os(variable).filter(|_| !self.0.contains_key(key)) {
            self.set(key, value.to_str().ok_or_else(|| invalid(key, "it must be UTF-8"))?);
        }
        Ok(())
    }

    /// A service is read only once, since a store that moved to another server would not exclude its own holders.
    fn add_service(&mut self, service: &str) -> Result<(), Error> {
        let own = env::var_os("PGSERVICEFILE").map(PathBuf::from);
        let own = own.or(in_home(".pg_service.conf").filter(|path| path.exists()));
        let shared = env::var_os("PGSYSCONFDIR").map(|directory| PathBuf::from(directory).join("pg_service.conf"));
        for path in own.into_iter().chain(shared) {
            let invalid = |cause: Cause| {
                invalid("service", Cause { text: format!("in the file {path:?}: {}", cause.text), ..cause })
            };
            let text = fs::read_to_string(&path).map_err(|error| invalid(Cause::of(error)))?;
            let mut lines = (1..).zip(text.lines().map(str::trim_ascii));
            if !lines.any(|(_, line)| line.starts_with(&format!("[{service}]"))) {
                continue;
            }
            let section = lines.take_while(|(_, line)| !line.starts_with('['));
            for (number, line) in section.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')) {
                match line.split_once('=').map(|(key, value)| (known(key), value)) {
                    Some((Some(key), value)) if key != "service" => self.0.entry(key).or_insert(value.into()),
                    _ => return Err(invalid(format!("line {number} is not a key=value that zklock knows").into())),
                };
            }
            return Ok(());
        }
        Err(invalid("service", "it is not defined in PGSERVICEFILE, ~/.pg_service.conf or PGSYSCONFDIR"))
    }

    pub(super) fn set(&mut self, key: &'static str, value: &str) {
        self.0.insert(key, value.into());
    }

    /// A parameter that is missing is empty.
    pub(super) fn get(&self, key: &str) -> &str {
        self.given(key).unwrap_or_default()
    }

    pub(super) fn given(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(|value| &**value)
    }

    /// The file that `key` names, or else `default` in the home directory.
    pub(super) fn file(&self, key: &str, default: &str) -> Option<PathBuf> {
        if self.get(key).is_empty() { in_home(default) } else { Some(self.get(key).into()) }
    }
}

fn in_home(name: &str) -> Option<PathBuf> {
    if cfg!(windows) {
        let name = name.trim_start_matches(".postgresql/").replace(".pgpass", "pgpass.conf");
        return Some(PathBuf::from(env::var_os("APPDATA")?).join("postgresql").join(name));
    }
    Some(env::home_dir()?.join(name))
}
