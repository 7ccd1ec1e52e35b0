//! A store's settings, and the choice of store.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::backend::{Backend, Timing};
use super::handle::Store;
use super::local::Local;
use super::security::Security;
use super::worker::Worker;
use crate::blocking::also_blocking;
use crate::error::Error;

impl Store {
    /// Settings for a store, and the methods that make one.
    pub fn builder() -> Builder {
        Builder::default()
    }
}

also_blocking!(
    /// For unit tests.
    impl Store {
        /// A store in this process, for unit tests. Its clones exclude each other; two stores do not.
        ///
        /// In a tokio runtime whose clock is paused, its async calls wait by that clock.
        ///
        /// # Errors
        ///
        /// [`Error::Other`] if the thread for timers cannot be started.
        pub fn local() -> Result<Self, Error> {
            Self::builder().local()
        }
    }
);

/// Settings for a [`Store`].
///
/// The methods that make a store only check its settings; it connects when it is first used. Until a server has
/// answered once, even `lock` gives up after the connect timeout, so a wrong address does not hang.
///
/// They refuse `credentials`, `acl_token`, `kubeconfig` and `restart_delay` if that store has no use for them. They
/// also read the variables of the store's own client, as each method says. A setting or the URL wins over a variable.
///
/// ```
/// # fn main() -> Result<(), zklock::Error> {
/// use std::time::Duration;
///
/// let settings = zklock::store::Store::builder().ttl(Duration::from_secs(10));
/// let store = settings.local()?; // or .redis("redis://cache:6379"), .etcd("e1:2379,e2:2379"), ..
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use = "a builder does nothing until it makes a store"]
pub struct Builder {
    timing: Timing,
    credentials: Option<(String, String)>,
    security: Security,
    restart_delay: Option<Duration>,
    identity: Option<String>,
    acl_token: Option<String>,
    kubeconfig: Option<PathBuf>,
}

impl Default for Builder {
    fn default() -> Self {
        let timing = Timing { ttl: Duration::from_secs(20), connect_timeout: Duration::from_secs(10) };
        let (credentials, security, restart_delay, identity, acl_token, kubeconfig) = Default::default();
        Self { timing, credentials, security, restart_delay, identity, acl_token, kubeconfig }
    }
}

impl Builder {
    /// How long the store keeps the lock of a holder that has gone silent: from 1 s to 24 hours, and
    /// 20 s by default. A hold is renewed after each third of it, and lost after seven eighths of it
    /// with no renewal. On Consul, a TTL of over 60 s counts as 60 s.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.timing.ttl = ttl;
        self
    }

    /// How long `try_lock`, `unlock` and the first contact wait for a server. 10 s by default.
    ///
    /// Raise it if a round trip takes over half a second.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.timing.connect_timeout = timeout;
        self
    }

    /// The user to log in as on etcd, Redis or PostgreSQL, in place of any in the URL or the environment.
    pub fn credentials(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        self.credentials = Some((user.into(), password.into()));
        self
    }

    /// Uses TLS, whatever the URL's scheme, with these authorities and this client certificate. Without it, a
    /// URL that asks for TLS trusts the authorities that the store's variables name, or else the system's.
    ///
    /// Needs the feature `tls`.
    ///
    /// Once TLS has been asked for or offered, a store never drops it.
    #[cfg(feature = "tls")]
    pub fn tls(mut self, tls: crate::Tls) -> Self {
        self.security = Security(Some(tls));
        self
    }

    /// What others see as the holder on Kubernetes and Consul. The default is `host:pid`.
    ///
    /// Needs the feature `consul` or `kubernetes`.
    #[cfg(any(feature = "consul", feature = "kubernetes"))]
    pub fn identity(mut self, identity: impl Into<String>) -> Self {
        self.identity = Some(identity.into());
        self
    }

    /// The secret of Consul's ACL token, in place of any in the environment.
    ///
    /// Needs the feature `consul`.
    #[cfg(feature = "consul")]
    pub fn acl_token(mut self, token: impl Into<String>) -> Self {
        self.acl_token = Some(token.into());
        self
    }

    /// The file that says how to reach Kubernetes. The default is `KUBECONFIG` or `~/.kube/config`, or else
    /// the pod's service account.
    ///
    /// Needs the feature `kubernetes`.
    #[cfg(feature = "kubernetes")]
    pub fn kubeconfig(mut self, path: impl Into<PathBuf>) -> Self {
        self.kubeconfig = Some(path.into());
        self
    }

    /// How long a Redis server grants no lock after it has started or has been promoted, so that the holds
    /// which it does not know of have run out. It is the TTL by default, and must be at least the longest TTL
    /// of any client. Zero suits a server that is started for a test.
    ///
    /// Needs the feature `redis`.
    #[cfg(feature = "redis")]
    pub fn restart_delay(mut self, delay: Duration) -> Self {
        self.restart_delay = Some(delay);
        self
    }

    /// A store in this process. See [`Store::local`]. It stands in for any store, so it takes every setting.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] for a setting out of range, [`Error::Other`] if no thread can be started.
    pub fn local(self) -> Result<Store, Error> {
        Ok(Store(Arc::new(Local::new(self.checked_timing()?)?)))
    }

    /// An etcd cluster, as `host:2379,host:2379`, with or without `http://`, or with `https://`.
    ///
    /// `ETCDCTL_USER`, `ETCDCTL_PASSWORD`, `ETCDCTL_CACERT`, `ETCDCTL_CERT`, `ETCDCTL_KEY` and
    /// `ETCDCTL_INSECURE_TRANSPORT` mean what they do to `etcdctl`. If `ETCDCTL_ENDPOINTS` is set, that login is
    /// only for the servers that it names.
    ///
    /// Needs the feature `etcd`.
    ///
    /// Each contender has an etcd lease and the key `<path>/<etcd lease id>`. The lowest create revision holds, and is
    /// the token. Each waiter watches the key before its own. That is the layout of `etcdctl lock`, so the two exclude
    /// each other, though `etcdctl lock /a` also waits for other keys under `/a/`.
    ///
    /// A renewal counts only if a quorum read then finds the same Raft term, because a deposed leader may still answer
    /// keep-alives.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] for a bad endpoint or a variable that cannot be followed, and those of [`local`](Self::local).
    #[cfg(feature = "etcd")]
    pub fn etcd(mut self, endpoints: &str) -> Result<Store, Error> {
        self.forbid_unused("etcd")?;
        let mut endpoints = super::address::Endpoints::parse("etcd", endpoints, 2379, &self.security)?;
        super::environment::for_etcd(&mut endpoints, &mut self.credentials, &mut self.security)?;
        self.security.check_for_pem_client()?;
        let (timing, credentials, security) = (self.timing, self.credentials.take(), self.security.clone());
        self.start(endpoints.addresses.join(","), move || {
            super::etcd::Etcd::new(endpoints, credentials, security, timing)
        })
    }

    /// One Redis server, 6 or later, as `redis://[[user:]password@]host[:port][/db]`, or `rediss://` for TLS.
    ///
    /// `REDISCLI_AUTH` is the password for a URL that has none.
    ///
    /// Needs the feature `redis`.
    ///
    /// The lock is the key `zklock:<path>`, with a random value and an expiry. The sorted set `zklock-deadlines` keeps
    /// rivals out if that key is evicted. The set has no expiry, and is why a server that could evict any key is
    /// refused. `zklock-token` and `zklock-promotion` stay too. The token is a counter that is at least the server's
    /// clock in microseconds.
    ///
    /// A grant or renewal counts only once every replica that the hold has met has it, since a missing one may have
    /// been promoted. So losing a replica ends the holds, and a silent one blocks grants until Redis's `repl-timeout`
    /// drops it. A replica that is still loading does not count.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] for a bad URL, and those of [`local`](Self::local).
    #[cfg(feature = "redis")]
    pub fn redis(self, url: &str) -> Result<Store, Error> {
        self.on_redis(&[url])
    }

    /// Three or more independent Redis servers, of which a majority grants each lock. Every client
    /// must name the same servers.
    ///
    /// Needs the feature `redis`.
    ///
    /// A caller holds once a majority has the key and knows the token. Two tries that split the servers may both find
    /// the lock busy. Each renewal copies the key to servers that lack it. So a hold outlives restarts, if the time
    /// between them is at least the sum of the `restart_delay`, a third of the TTL and two seconds.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] for too few URLs or a server named twice, and those of
    /// [`redis`](Self::redis).
    #[cfg(feature = "redis")]
    pub fn redlock(self, urls: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Store, Error> {
        let urls: Vec<_> = urls.into_iter().collect();
        if urls.len() < 3 {
            return Err(Error::invalid("Redlock servers", "it takes at least three for one to be able to fail"));
        }
        self.on_redis(&urls)
    }

    #[cfg(feature = "redis")]
    fn on_redis(self, urls: &[impl AsRef<str>]) -> Result<Store, Error> {
        self.forbid_unused("Redis")?;
        let (servers, names) = super::redis::parse(urls, self.credentials.as_ref(), &self.security)?;
        let (timing, delay) = (self.timing, self.restart_delay.unwrap_or(self.timing.ttl));
        self.start(names, move || super::redis::Redis::new(servers, delay, timing))
    }

    /// A PostgreSQL database, 14 or later, as `postgres://user:password@host/db` or `host=.. user=..`.
    ///
    /// That text, the `PG*` variables and `psql`'s files mean what they do to `psql`. The connection must be direct, or
    /// through a pooler in session mode. Tokens are kept in the table `public.zklock_tokens`, which is made or altered as needed.
    ///
    /// Needs the feature `postgres`.
    ///
    /// Services, `~/.pgpass` and `~/.postgresql` apply, but the host must be named. GSS encryption is not used. An
    /// issued certificate that is checked needs X.509 version 3 and a `subjectAltName`. Of several hosts, the first
    /// that accepts writes is used.
    ///
    /// The lock is a session-level advisory lock on the first 64 bits of the path's SHA-256, and `idle_session_timeout`
    /// frees that of a silent holder. The path's row in the table marks it as held until its release. Whoever finds a
    /// mark without a session, or a new timeline, stores the time, and everyone waits a TTL from then. Rows stay, one
    /// for each path. The token is a counter that is at least the server's clock in microseconds. A grant waits for a
    /// synchronous standby.
    ///
    /// A store opens at most seven connections. Five of them each serve one path. Further locks share the other two,
    /// are lost together, and poll when they wait. The server has room for about `max_locks_per_transaction` ×
    /// `max_connections` locks.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] for a bad URL, and those of [`local`](Self::local).
    #[cfg(feature = "postgres")]
    pub fn postgres(self, url: &str) -> Result<Store, Error> {
        self.forbid_unused("PostgreSQL")?;
        let (settings, timing) =
            (super::postgres::Settings::parse(url, self.credentials.as_ref(), &self.security)?, self.timing);
        self.start(settings.names(), move || super::postgres::Postgres::new(settings, timing))
    }

    /// The Leases of a Kubernetes namespace. An empty one stands for that of the kubeconfig or the pod.
    ///
    /// A path that is a valid name, such as `my-operator`, is its Lease's name. Any other gets one with its hash.
    ///
    /// Needs the feature `kubernetes`.
    ///
    /// A name with a hash is `zklock.`, a hint, and 160 bits of the path's SHA-256. That Lease is deleted on release,
    /// while one that the path names stays. Leases are used as client-go's leader election uses them, so the two
    /// exclude each other. The token is the resource version.
    ///
    /// A rival takes a Lease once it has itself seen no renewal for its duration, so wall clocks need not agree. A
    /// `try_lock` waits for that if the Lease looks abandoned. A timed call keeps its deadline, but the time that one
    /// [`Store`] has watched adds up.
    ///
    /// The first contact fixes the server and the namespace. Credentials are read again each minute, and credential
    /// plug-ins work. `HTTPS_PROXY` does not apply. The store obeys a `Retry-After` of up to 60 s, even for renewals.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] for a bad namespace, and those of [`local`](Self::local).
    #[cfg(feature = "kubernetes")]
    pub fn kubernetes(mut self, namespace: &str) -> Result<Store, Error> {
        self.forbid_unused("Kubernetes")?;
        let cluster = super::kubernetes::Cluster::new(namespace, self.kubeconfig.take(), self.security.clone())?;
        let (timing, identity) = (self.timing, self.holder_name()?);
        self.start(cluster.name(), move || super::kubernetes::Kubernetes::new(cluster, identity, timing))
    }

    /// One or more Consul agents of a datacenter, as `host:8500`, with or without `http://`, or with `https://`.
    ///
    /// `CONSUL_HTTP_TOKEN`, `CONSUL_HTTP_TOKEN_FILE`, `CONSUL_HTTP_SSL`, `CONSUL_CACERT`, `CONSUL_CLIENT_CERT`,
    /// `CONSUL_CLIENT_KEY` and `CONSUL_TLS_SERVER_NAME` mean what they do to `consul`.
    ///
    /// Needs the feature `consul`.
    ///
    /// The lock is the key `<path>/.lock`, held by a session, so zklock and `consul lock` exclude each other. A key
    /// with other data is refused. The token is the modify index.
    ///
    /// A session has no health checks, but it ends when its agent leaves, so it has a lock-delay of one TTL. Consul
    /// caps that at 60 s, which is why a longer TTL counts as 60 s. Consul refuses a TTL under its `session_ttl_min`,
    /// by default 10 s. A renewal counts only if a consistent read then finds the key to be ours.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] for a bad address or token or a variable that cannot be followed, such as
    /// `CONSUL_NAMESPACE`, and those of [`local`](Self::local).
    #[cfg(feature = "consul")]
    pub fn consul(mut self, agents: &str) -> Result<Store, Error> {
        self.timing.ttl = self.timing.ttl.min(super::consul::LONGEST_LOCK_DELAY);
        self.forbid_unused("Consul")?;
        let mut endpoints = super::address::Endpoints::parse("Consul", agents, 8500, &self.security)?;
        super::environment::for_consul(&mut endpoints, &mut self.acl_token, &mut self.security)?;
        let (names, timing, identity) = (endpoints.addresses.join(","), self.timing, self.holder_name()?);
        let agents = super::consul::Agents::new(endpoints, self.acl_token.as_deref(), self.security.clone(), timing)?;
        self.start(names, move || super::consul::Consul::new(agents, identity, timing))
    }

    /// Whoever gives a secret or a safety setting relies on it, so `store` must not ignore one.
    fn forbid_unused(&self, store: &str) -> Result<(), Error> {
        let settings = [
            ("credentials", self.credentials.is_some(), "etcd, Redis and PostgreSQL"),
            ("acl_token", self.acl_token.is_some(), "Consul"),
            ("kubeconfig", self.kubeconfig.is_some(), "Kubernetes"),
            ("restart_delay", self.restart_delay.is_some(), "Redis"),
        ];
        match settings.into_iter().find(|(_, given, stores)| *given && !stores.contains(store)) {
            Some((name, _, stores)) => {
                Err(Error::invalid(format!("setting `{name}`"), format!("it is for {stores}; {store} would ignore it")))
            }
            None => Ok(()),
        }
    }

    fn holder_name(&self) -> Result<String, Error> {
        let default = || format!("{}:{}", gethostname::gethostname().to_string_lossy(), std::process::id());
        Some(self.identity.clone().unwrap_or_else(default))
            .filter(|identity| identity.len() <= 4096)
            .ok_or_else(|| Error::invalid("identity", "the limit is 4096 bytes"))
    }

    fn start<B: Backend>(self, servers: String, backend: impl FnOnce() -> B + Send + 'static) -> Result<Store, Error> {
        Ok(Store(Arc::new(Worker::start(servers, self.checked_timing()?, backend)?)))
    }

    fn checked_timing(&self) -> Result<Timing, Error> {
        if !(Duration::from_secs(1)..=Duration::from_secs(24 * 3600)).contains(&self.timing.ttl) {
            return Err(Error::invalid("TTL", "it must be from 1 s to 24 hours"));
        }
        if self.timing.connect_timeout.is_zero() {
            return Err(Error::invalid("connect timeout", "it must be more than zero"));
        }
        Ok(self.timing)
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("ttl", &self.timing.ttl)
            .field("connect_timeout", &self.timing.connect_timeout)
            .field("restart_delay", &self.restart_delay)
            .finish_non_exhaustive()
    }
}
