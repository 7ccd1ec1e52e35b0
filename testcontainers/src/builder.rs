//! Settings for a server or an ensemble, and the files they become.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::backend::{Backend, Host};
use crate::error::{Error, Result};
use crate::runtime::in_background;
use crate::{Ensemble, ZooKeeper, snapshot};

const QUICK_START: [&str; 5] =
    ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Xms32m", "-Xmx512m"];

const DEFAULT_CONFIG: [(&str, &str); 8] = [
    ("tickTime", "2000"),
    ("initLimit", "10"),
    ("syncLimit", "5"),
    ("maxClientCnxns", "0"),
    ("forceSync", "no"),
    ("preAllocSize", "1024"),
    ("admin.enableServer", "false"),
    ("4lw.commands.whitelist", "*"),
];

/// By default a member that was alone for long waits up to a minute before it calls its peers.
const ELECTION_BACKOFF: (&str, &str) = ("zookeeper.fastleader.maxNotificationInterval", "1000");

/// The kit has to know these to reach the server and its data.
const RESERVED: [&str; 6] =
    ["clientPort", "clientPortAddress", "secureClientPort", "secureClientPortAddress", "dataDir", "dataLogDir"];

/// Settings for a server or an ensemble. They are checked at the start.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    pub(crate) backend: Option<Backend>,
    pub(crate) image: Option<String>,
    pub(crate) network: Option<String>,
    pub(crate) secure: bool,
    pub(crate) controlled_disk: bool,
    config: BTreeMap<String, String>,
    properties: BTreeMap<String, String>,
    jvm_flags: Vec<String>,
    files: BTreeMap<String, Vec<u8>>,
    counters: BTreeMap<String, i32>,
}

impl Builder {
    pub(crate) fn new() -> Self {
        Self {
            backend: None,
            image: None,
            network: None,
            secure: false,
            controlled_disk: false,
            config: DEFAULT_CONFIG.map(|(k, v)| (k.into(), v.into())).into(),
            properties: [ELECTION_BACKOFF].map(|(k, v)| (k.into(), v.into())).into(),
            jvm_flags: QUICK_START.map(String::from).into(),
            files: BTreeMap::new(),
            counters: BTreeMap::new(),
        }
    }

    /// Sets the tick, 2 s by default. Session timeouts are clamped to between 2 and 20 ticks.
    pub fn tick_time(self, tick: Duration) -> Self {
        self.config("tickTime", tick.as_millis())
    }

    /// Sets a line of `zoo.cfg`. `{files}` in the value stands for the directory of [`Self::file`].
    ///
    /// The defaults are `initLimit=10`, `syncLimit=5`, `maxClientCnxns=0` (no limit),
    /// `forceSync=no`, `preAllocSize=1024` and `admin.enableServer=false`.
    pub fn config(mut self, key: impl Into<String>, value: impl ToString) -> Self {
        self.config.insert(key.into(), value.to_string());
        self
    }

    /// Sets a Java system property. `{files}` expands as in [`Self::config`].
    pub fn property(mut self, key: impl Into<String>, value: impl ToString) -> Self {
        self.properties.insert(key.into(), value.to_string());
        self
    }

    /// Replaces the JVM's flags, which by default trade throughput for a quick, small start.
    ///
    /// For benchmarks, also set `config("forceSync", "yes")`.
    pub fn jvm_flags(mut self, flags: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.jvm_flags = flags.into_iter().map(Into::into).collect();
        self
    }

    /// Adds a file that the server can read as `{files}/name`, such as a key store.
    pub fn file(mut self, name: impl Into<String>, bytes: impl AsRef<[u8]>) -> Self {
        self.files.insert(name.into(), bytes.as_ref().to_vec());
        self
    }

    /// Opens a TLS port beside the plain one; see [`ZooKeeper::secure_addr`].
    ///
    /// This selects ZooKeeper's Netty transport. Supply the `ssl.*` settings with [`Self::config`].
    pub fn secure_port(mut self) -> Self {
        self.secure = true;
        let netty = "org.apache.zookeeper.server.NettyServerCnxnFactory";
        self.config("serverCnxnFactory", netty)
    }

    /// Lets [`ZooKeeper::slow_disk`] and [`Ensemble::slow_disk`] set how long each sync takes.
    ///
    /// This sets `forceSync=yes`, and preloads a small library that replaces `fsync` and
    /// `fdatasync` with a wait. Building it takes Linux and `cc`.
    ///
    /// A container must be able to load that library, so it needs this machine's architecture and kind of libc.
    pub fn controlled_disk(mut self) -> Self {
        self.controlled_disk = true;
        self.config("forceSync", "yes")
    }

    /// Insists on a backend, whatever the environment says.
    pub fn backend(mut self, backend: Backend) -> Self {
        self.backend = Some(backend);
        self
    }

    /// Insists on Docker and this image, which must be laid out like the official one.
    pub fn image(mut self, name: impl Into<String>) -> Self {
        self.image = Some(name.into());
        self
    }

    /// Insists on Docker, and joins this network, which is made if it is missing. Containers in it reach the
    /// servers at [`ZooKeeper::network_connect_string`] or [`Ensemble::network_connect_string`].
    ///
    /// They meet every fault but those of a proxy, which listens only on this machine's loopback. A network that the
    /// kit has made is removed with its last container, unless the test process is killed.
    pub fn network(mut self, name: impl Into<String>) -> Self {
        self.network = Some(name.into());
        self
    }

    /// Starts with `path` as a persistent node, open to all, whose next sequence number is `next`.
    pub fn sequence_counter(mut self, path: impl Into<String>, next: i32) -> Self {
        self.counters.insert(path.into(), next);
        self
    }

    /// Starts one server and waits until it serves.
    pub fn start(&self) -> Result<ZooKeeper> {
        self.check()?;
        ZooKeeper::launch(self)
    }

    /// Starts 3 or 5 members, each with these settings, and waits until all serve.
    pub fn start_ensemble(&self, size: usize) -> Result<Ensemble> {
        self.check()?;
        Ensemble::launch(self, size)
    }

    /// As [`start`](Self::start), without blocking. If the future is dropped, the server is removed once it has started.
    pub fn start_async(&self) -> impl Future<Output = Result<ZooKeeper>> + Send + use<> {
        let builder = self.clone();
        in_background(move || builder.start())
    }

    /// As [`start_ensemble`](Self::start_ensemble), without blocking.
    pub fn start_ensemble_async(&self, size: usize) -> impl Future<Output = Result<Ensemble>> + Send + use<> {
        let builder = self.clone();
        in_background(move || builder.start_ensemble(size))
    }

    fn check(&self) -> Result<()> {
        let invalid = |message| Err(Error::Invalid(message));
        for key in self.config.keys().chain(self.properties.keys()) {
            let plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
            if key.is_empty() || !key.chars().all(plain) {
                return invalid(format!("{key:?} is not a setting's name; use letters, digits, '.', '_' and '-'"));
            }
        }
        if let Some(key) = RESERVED.iter().find(|key| self.config.contains_key(**key)) {
            return invalid(format!("the kit chooses {key} itself; leave it out"));
        }
        if self.controlled_disk && self.config.get("forceSync").is_some_and(|value| value == "no") {
            return invalid("with forceSync=no the server never waits for its controlled disk; leave it out".into());
        }
        if self.network.as_deref().is_some_and(|name| ["", "bridge", "host", "none"].contains(&name)) {
            return invalid("containers find each other by name only in a network of your own; give it a name".into());
        }
        if self.tick().is_none() {
            return invalid("the tick time must be between 1 ms and 1 hour".into());
        }
        for name in self.files.keys() {
            if matches!(name.as_str(), "" | "." | "..") || name.contains(['/', '\0']) {
                return invalid(format!("{name:?} is not a file name; give no directory"));
            }
        }
        self.counters.keys().try_for_each(|p| snapshot::check_path(p))
    }

    pub(crate) fn allows_reconfig(&self) -> bool {
        self.config.get("reconfigEnabled").is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    fn tick(&self) -> Option<u32> {
        let millis = self.config.get("tickTime")?.parse().ok()?;
        (1..=3_600_000).contains(&millis).then_some(millis)
    }

    /// Everything that a server on `host` reads, by path under the host's root.
    pub(crate) fn render(&self, host: &Host) -> Vec<(String, Vec<u8>)> {
        let root = &host.root;
        let expand = |value: &str| escape(&value.replace("{files}", &format!("{root}/conf/files")));

        let mut config = self.config.clone();
        config.insert("dataDir".into(), format!("{root}/data"));
        config.insert("dataLogDir".into(), format!("{root}/datalog"));
        let secure = host.secure.map(|port| ("secureClientPort", port));
        for (key, port) in [("clientPort", host.client)].into_iter().chain(secure) {
            config.insert(key.into(), port.inside.port().to_string());
            config.insert(format!("{key}Address"), port.inside.ip().to_string());
        }
        let config: String =
            config.iter().map(|(key, value)| format!("{key}={}\n", latin1_safe(&expand(value)))).collect();

        let properties = self.properties.iter().map(|(k, v)| format!("-D{k}={v}"));
        let arguments: String =
            (self.jvm_flags.iter().cloned().chain(properties)).map(|flag| format!("\"{}\"\n", expand(&flag))).collect();

        let mut files = vec![("conf/zoo.cfg".into(), config.into()), ("conf/jvm.args".into(), arguments.into())];
        for (name, bytes) in &self.files {
            files.push((format!("conf/files/{name}"), bytes.clone()));
        }
        if !self.counters.is_empty() {
            let snapshot = snapshot::encode(&self.counters);
            files.push(("data/version-2/snapshot.0".into(), snapshot));
        }
        files
    }
}

/// The escapes that Java's property files and argument files have in common.
fn escape(text: &str) -> String {
    text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n").replace('\r', r"\r")
}

/// Java reads property files as Latin-1.
fn latin1_safe(text: &str) -> String {
    text.encode_utf16()
        .map(|unit| match u8::try_from(unit) {
            Ok(byte) if byte.is_ascii() => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        })
        .collect()
}
