//! A `--connect` that names a store other than ZooKeeper, and what such a store cannot do.

use clap::parser::ValueSource;
use clap::{ArgMatches, CommandFactory};
use zklock::store::{Builder, Store};

use crate::args::{Cli, Connection};
use crate::connect::{login, usage};
use crate::failure::Failure;

/// The arguments that every store understands.
const UNIVERSAL: [&str; 13] = [
    "connect",
    "session_timeout",
    "connect_timeout",
    "tls_ca",
    "tls_cert",
    "tls_key",
    "tls_trust_store",
    "tls_key_store",
    "path",
    "at_once",
    "wait",
    "grace",
    "command",
];

/// These show who holds a lock, and take a token in place of a login.
const NAMED: [&str; 2] = ["consul", "kubernetes"];

impl Connection {
    /// The cargo feature of the store that `--connect` names, or `None` for ZooKeeper.
    pub(crate) fn other_store(&self) -> Result<Option<&'static str>, Failure> {
        let Some((scheme, _)) = self.url().split_once("://") else { return Ok(None) };
        Ok(Some(match (scheme, &*scheme.to_ascii_lowercase()) {
            ("zk" | "zookeeper", _) => return Ok(None),
            ("postgres" | "postgresql", _) => "postgres",
            ("kubernetes", _) => "kubernetes",
            (_, "etcd" | "etcds") => "etcd",
            (_, "redis" | "rediss") => "redis",
            (_, "consul" | "consuls") => "consul",
            // The library's refusal says what to give instead.
            (_, scheme) if scheme.contains("sentinel") => "redis",
            // The text may hold a password.
            _ => {
                return Err(usage(
                    "--connect has an unknown scheme; write host:port for ZooKeeper, or start with etcd://, etcds://, \
                     redis://, rediss://, postgres://, consul://, consuls:// or kubernetes://",
                ));
            }
        }))
    }

    pub(crate) fn url(&self) -> &str {
        self.connect.trim().trim_matches(['"', '\''])
    }

    /// Refuses a command or flag that only ZooKeeper has. Variables pass, since a nested run inherits them.
    pub(crate) fn check_support(&self, matches: &ArgMatches) -> Result<(), Failure> {
        let Some((name, given)) = matches.subcommand().filter(|(name, _)| *name != "completions") else {
            return Ok(());
        };
        let Some(store) = self.other_store()? else { return Ok(()) };
        if !["run", "elect"].contains(&name) {
            return Err(usage(format!("`{name}` needs ZooKeeper; on {store} there are only `run` and `elect`")));
        }
        let mut cli = Cli::command();
        cli.build();
        let supported = |id| UNIVERSAL.contains(&id) || id == "id" && NAMED.contains(&store);
        let typed =
            |id| given.ids().any(|given| given == id) && given.value_source(id) == Some(ValueSource::CommandLine);
        let mut flags = cli.find_subcommand(name).into_iter().flat_map(clap::Command::get_arguments);
        match flags.find(|flag| typed(flag.get_id().as_str()) && !supported(flag.get_id().as_str())) {
            Some(flag) => Err(usage(format!(
                "--{} does not work on {store}; leave it out, or use ZooKeeper",
                flag.get_long().unwrap_or_default()
            ))),
            None => Ok(()),
        }
    }

    /// `name` is from [`other_store`](Self::other_store).
    pub(crate) fn store(&self, name: &str, identity: String) -> Result<Store, Failure> {
        let mut builder = Store::builder().ttl(self.session_timeout()).connect_timeout(self.connect_timeout);
        if !NAMED.contains(&name)
            && let Some((user, password)) = login("ZKLOCK_LOGIN")?
            && !has_another_login(self.url(), &user)
        {
            builder = builder.credentials(user, password);
        }
        if let Some(tls) = self.tls()? {
            builder = builder.tls(tls);
        }
        open(builder, name, self.url(), identity)
    }
}

/// Whether `url` has a password, a service that may have one, or a user other than `user`. The variable's login may then be an enclosing
/// run's, which is for another server.
fn has_another_login(url: &str, user: &str) -> bool {
    let other = |login: &str| !login.is_empty() && login.replace("%40", "@") != user;
    let in_server = |server: &str| {
        // A password may have a `?` or a `/`, and a parameter that follows the path may have an `@`.
        let login = server.match_indices('@').map(|(at, _)| &server[..at]);
        let mut login = login.filter(|login| !login.split_once('/').is_some_and(|(_, path)| path.contains('?')));
        login.next_back().is_some_and(other)
    };
    let mut settings = url.split(['?', '&']).filter_map(|setting| setting.split_once('='));
    url.split("://").any(in_server)
        || settings.any(|(key, value)| ["password", "service"].contains(&key) || key == "user" && other(value))
}

#[allow(unused_variables, reason = "a build may have none of the stores")]
fn open(builder: Builder, name: &str, url: &str, identity: String) -> Result<Store, Failure> {
    match name {
        #[cfg(feature = "etcd")]
        "etcd" => Ok(builder.etcd(url)?),
        #[cfg(feature = "redis")]
        "redis" if url.contains(',') && url.split(',').all(|server| server.contains("://")) => {
            Ok(builder.redlock(url.split(','))?)
        }
        #[cfg(feature = "redis")]
        "redis" => Ok(builder.redis(url)?),
        #[cfg(feature = "postgres")]
        "postgres" => Ok(builder.postgres(url)?),
        #[cfg(feature = "kubernetes")]
        "kubernetes" => Ok(builder.identity(identity).kubernetes(url)?),
        #[cfg(feature = "consul")]
        "consul" => Ok(builder.identity(identity).consul(url)?),
        _ => Err(usage(format!("this build has no {name}; install it with --features cli,{name}"))),
    }
}
