//! The servers that the tests share, and a client of any of them.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use zklock::store::{Builder, Store};
use zklock::{DistributedLock, Guard, Locker, blocking};

use crate::daemon::Daemon;
use crate::support::relay::Relay;
use crate::support::{DEADLINE, World, assert_queued, soon, until};

static ETCD: LazyLock<Vec<Daemon>> = LazyLock::new(|| Daemon::etcd(1));
static REDIS: LazyLock<Vec<Daemon>> = LazyLock::new(|| (0..5).map(|_| Daemon::redis("")).collect());
static POSTGRES: LazyLock<Daemon> = LazyLock::new(Daemon::postgres);
static KUBERNETES: LazyLock<Daemon> = LazyLock::new(|| Daemon::kubernetes(ETCD[0].addr));
static CONSUL: LazyLock<Daemon> = LazyLock::new(|| Daemon::consul("http", ""));
static LOCAL: LazyLock<Store> = LazyLock::new(|| Store::builder().ttl(crate::support::SHORT).local().unwrap());

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[allow(dead_code, reason = "each test binary uses some of them")]
pub(crate) enum Kind {
    ZooKeeper,
    Etcd,
    Redis,
    Redlock,
    Postgres,
    Kubernetes,
    Consul,
    Local,
}

/// A store's servers, and a path on them that belongs to one test.
pub(crate) struct Site {
    pub(crate) kind: Kind,
    pub(crate) addrs: Vec<SocketAddr>,
    pub(crate) path: String,
}

impl Site {
    pub(crate) async fn new(kind: Kind) -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let addrs = match kind {
            Kind::ZooKeeper => vec![World::new().await.server.connect_string().parse().unwrap()],
            Kind::Etcd => addrs(&ETCD),
            Kind::Redis => addrs(&REDIS[..1]),
            Kind::Redlock => addrs(&REDIS),
            Kind::Postgres => vec![POSTGRES.addr],
            Kind::Kubernetes => vec![KUBERNETES.addr],
            Kind::Consul => vec![CONSUL.addr],
            Kind::Local => Vec::new(),
        };
        let site = Self { kind, addrs, path: format!("/lock{}", NEXT.fetch_add(1, Ordering::Relaxed)) };
        // A port that is open does not yet mean a server that serves.
        let client = site.client(DEADLINE).await;
        if kind == Kind::Kubernetes {
            // A server that has just started lacks the namespace.
            let answers = async || !matches!(client.mutex.with_lock(async |_| ()).await, Err(error) if error.to_string().contains("not found"));
            until("its namespace", answers).await;
        }
        client.lock().await.unlock().await.unwrap();
        site
    }

    pub(crate) async fn client(&self, ttl: Duration) -> Client {
        self.client_at(&self.addrs, ttl).await
    }

    /// A client behind a link of its own, which has already carried one lock.
    pub(crate) async fn relayed(&self, ttl: Duration) -> (Client, Relay) {
        let relay = Relay::to(&self.addrs);
        let client = self.client_at(&relay.addrs, ttl).await;
        client.lock().await.unlock().await.unwrap();
        (client, relay)
    }

    async fn client_at(&self, addrs: &[SocketAddr], ttl: Duration) -> Client {
        if self.kind == Kind::ZooKeeper {
            let builder = Locker::builder().session_timeout(ttl).connect_timeout(DEADLINE);
            let locker = builder.connect(&addrs[0].to_string()).await.unwrap();
            return Client { mutex: Arc::new(locker.mutex(&self.path).unwrap()), source: Source::Locker(locker) };
        }
        let store = self.store_at(addrs, Store::builder().ttl(ttl).connect_timeout(DEADLINE));
        Client { mutex: Arc::new(store.mutex(&self.path).unwrap()), source: Source::Store(store) }
    }

    /// It trusts a Redis server that has just started.
    pub(crate) fn store_at(&self, addrs: &[SocketAddr], builder: Builder) -> Store {
        let on_redis = matches!(self.kind, Kind::Redis | Kind::Redlock);
        self.kind.open(addrs, if on_redis { builder.restart_delay(Duration::ZERO) } else { builder })
    }
}

impl Kind {
    pub(crate) fn open(self, addrs: &[SocketAddr], builder: Builder) -> Store {
        let all = Vec::from_iter(addrs.iter().map(ToString::to_string)).join(",");
        let store = match self {
            Kind::ZooKeeper => panic!("ZooKeeper is not a `Store`"),
            Kind::Etcd => builder.etcd(&all),
            Kind::Redis => builder.redis(&redis_url(addrs[0])),
            Kind::Redlock => builder.redlock(addrs.iter().copied().map(redis_url)),
            Kind::Postgres => builder.postgres(&postgres_url(all, "postgres")),
            Kind::Kubernetes => builder.kubeconfig(kubeconfig(addrs[0], "admin")).kubernetes("default"),
            Kind::Consul => builder.consul(&all),
            Kind::Local => Ok(LOCAL.clone()),
        };
        store.unwrap()
    }
}

#[derive(Clone)]
pub(crate) struct Client {
    /// The lock at the site's path.
    pub(crate) mutex: Arc<dyn DistributedLock>,
    source: Source,
}

#[derive(Clone)]
enum Source {
    Locker(Locker),
    Store(Store),
}

impl Client {
    pub(crate) async fn lock(&self) -> Guard {
        soon(self.mutex.lock()).await.unwrap()
    }

    pub(crate) fn waiter(&self) -> tokio::task::JoinHandle<Result<Guard, zklock::Error>> {
        let mutex = self.mutex.clone();
        tokio::spawn(async move { mutex.lock().await })
    }

    /// A waiter that has been told that someone is ahead.
    pub(crate) async fn queued(&self) -> tokio::task::JoinHandle<Result<Guard, zklock::Error>> {
        let waiter = self.waiter();
        assert_queued(&*self.mutex, &waiter).await;
        waiter
    }

    pub(crate) fn mutex_at(&self, path: &str) -> Arc<dyn DistributedLock> {
        match &self.source {
            Source::Locker(locker) => Arc::new(locker.mutex(path).unwrap()),
            Source::Store(store) => Arc::new(store.mutex(path).unwrap()),
        }
    }

    pub(crate) fn blocking(&self) -> blocking::ReentrantMutex {
        let path = self.mutex.id().path();
        match &self.source {
            Source::Locker(locker) => blocking::ReentrantMutex::new(locker.mutex(path).unwrap()),
            Source::Store(store) => blocking::ReentrantMutex::new(store.mutex(path).unwrap()),
        }
    }

    pub(crate) fn store(&self) -> &Store {
        let Source::Store(store) = &self.source else { panic!("ZooKeeper is not a `Store`") };
        store
    }

    pub(crate) async fn close(&self) {
        match &self.source {
            Source::Locker(locker) => locker.close().await,
            Source::Store(store) => store.close().await,
        }
    }
}

pub(crate) fn addrs(daemons: &[Daemon]) -> Vec<SocketAddr> {
    daemons.iter().map(|daemon| daemon.addr).collect()
}

pub(crate) fn redis_url(addr: SocketAddr) -> String {
    format!("redis://{addr}")
}

pub(crate) fn postgres_url(addr: impl std::fmt::Display, database: &str) -> String {
    format!("postgres://postgres:secret@{addr}/{database}")
}

/// It trusts any server, since a test's child process has authorities of its own.
pub(crate) fn kubeconfig(addr: SocketAddr, token: &str) -> PathBuf {
    let config = serde_json::json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "test",
        "clusters": [{ "name": "test", "cluster": { "server": format!("https://{addr}"), "insecure-skip-tls-verify": true } }],
        "users": [{ "name": "test", "user": { "token": token } }],
        "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "test", "namespace": "default" } }],
    });
    let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    std::fs::write(&file, config.to_string()).unwrap();
    file.keep().unwrap().1
}
