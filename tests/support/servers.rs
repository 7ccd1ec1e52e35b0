//! The adapter that runs one test on a real server or, with `ZKLOCK_TEST_SERVER=sim`, on `sim::ZooKeeper`.
//!
//! Each type has the methods that work on both. It derefs to the real thing for the rest, and that fails on the model.

use std::ops::Deref;
use std::time::Duration;

use zklock_testcontainers::{self as kit, Cut};
use zookeeper_client as zk;

#[cfg(feature = "sim")]
use super::model;

pub const NEEDS_A_REAL_SERVER: &str = "this test needs a real server; add it to tests/locks/real-only.txt";

pub fn is_simulated() -> bool {
    let chosen = std::env::var("ZKLOCK_TEST_SERVER").unwrap_or_default();
    assert!(["", "sim"].contains(&&*chosen), "ZKLOCK_TEST_SERVER can only be `sim`");
    assert!(chosen.is_empty() || cfg!(feature = "sim"), "ZKLOCK_TEST_SERVER=sim needs `--features sim`");
    !chosen.is_empty()
}

/// Declares an enum of a real thing and its model, which derefs to the real one.
macro_rules! real_or_model {
    ($(#[$doc:meta])* $name:ident $(<$life:lifetime>)?($real:ty, $model:ty) -> $target:ty) => {
        $(#[$doc])*
        pub enum $name $(<$life>)? {
            Real($real),
            #[cfg(feature = "sim")]
            Model($model),
        }

        impl $(<$life>)? Deref for $name $(<$life>)? {
            type Target = $target;

            fn deref(&self) -> &$target {
                match self {
                    Self::Real(real) => real,
                    #[cfg(feature = "sim")]
                    Self::Model(_) => panic!("{NEEDS_A_REAL_SERVER}"),
                }
            }
        }
    };
}

/// Evaluates an expression on whichever this is, or the second one on the model.
macro_rules! on_either {
    ($self:ident, $it:ident => $both:expr) => {
        on_either!($self, $it => $both, $both)
    };
    ($self:ident, $it:ident => $real:expr, $model:expr) => {
        match $self {
            Self::Real($it) => $real,
            #[cfg(feature = "sim")]
            Self::Model($it) => $model,
        }
    };
}

real_or_model!(Server<'a>(Box<dyn Deref<Target = kit::ZooKeeper> + Send + Sync + 'a>, zklock::sim::ZooKeeper) -> kit::ZooKeeper);
real_or_model!(Proxy(kit::Proxy, zklock::sim::Proxy) -> kit::Proxy);
real_or_model!(
    /// Looks at a chroot, and changes it, from outside.
    Outsider(zk::Client, model::Operator) -> zk::Client
);

impl Server<'_> {
    pub fn connect_string(&self) -> String {
        on_either!(self, server => server.connect_string())
    }

    pub fn proxy(&self) -> Proxy {
        on_either!(self, server => Proxy::Real(server.proxy().unwrap()), Proxy::Model(server.proxy()))
    }

    pub fn kill(&self) {
        on_either!(self, server => server.kill().unwrap());
    }

    pub fn restart(&self) {
        on_either!(self, server => server.restart().unwrap());
    }

    pub fn watched_paths(&self) -> Vec<String> {
        on_either!(self, server => server.watched_paths().unwrap())
    }
}

impl Proxy {
    pub fn connect_string(&self) -> String {
        on_either!(self, proxy => proxy.connect_string())
    }

    pub fn cut(&self, how: Cut) {
        on_either!(self, proxy => proxy.cut(how), proxy.cut(model::cut(how)));
    }

    pub fn heal(&self) {
        on_either!(self, proxy => proxy.heal());
    }

    pub fn delay(&self, round_trip: Duration) {
        on_either!(self, proxy => proxy.delay(round_trip));
    }

    pub fn hold_replies(&self) {
        on_either!(self, proxy => proxy.hold_replies());
    }

    pub fn release_replies(&self) {
        on_either!(self, proxy => proxy.release_replies());
    }

    pub fn throttle(&self, share: f64) {
        on_either!(self, proxy => proxy.throttle(share));
    }

    pub fn expire_sessions(&self) -> Result<(), String> {
        on_either!(self, proxy => proxy.expire_sessions().map_err(|error| error.to_string()))
    }
}

impl Outsider {
    pub async fn check_stat(&self, path: &str) -> Result<Option<zk::Stat>, zk::Error> {
        on_either!(self, client => client.check_stat(path).await, Ok(client.get(path).ok().map(|(_, stat)| stat)))
    }

    pub async fn get_data(&self, path: &str) -> Result<(Vec<u8>, zk::Stat), zk::Error> {
        on_either!(self, client => client.get_data(path).await, client.get(path))
    }

    pub async fn list_children(&self, path: &str) -> Result<Vec<String>, zk::Error> {
        on_either!(self, client => client.list_children(path).await, client.children(path))
    }

    /// Creates a node and its missing parents, and returns its path.
    pub async fn create_all(&self, path: &str, data: &[u8], mode: zk::CreateMode) -> String {
        let on_server = async |client: &zk::Client| {
            if let Some((parent, _)) = path.rsplit_once('/').filter(|(parent, _)| !parent.is_empty()) {
                client.mkdir(parent, &super::open(zk::CreateMode::Persistent)).await.unwrap();
            }
            let (_, number) = client.create(path, data, &super::open(mode)).await.unwrap();
            if number.into_i64() < 0 { path.into() } else { format!("{path}{number}") }
        };
        on_either!(self, client => on_server(client).await, client.create_all(path, data, mode))
    }

    pub async fn overwrite(&self, path: &str, data: &[u8]) -> zk::Stat {
        on_either!(self, client => client.set_data(path, data, None).await, client.overwrite(path, data)).unwrap()
    }

    /// Gives everyone these rights on a node, and no others.
    pub async fn allow(&self, path: &str, rights: zk::Permission) {
        let acl = [zk::Acl::new(rights, zk::AuthId::anyone())];
        on_either!(self, client => client.set_acl(path, &acl, None).await.map(drop), client.allow(path, rights))
            .unwrap();
    }

    pub async fn remove(&self, path: &str) -> Result<(), zk::Error> {
        // The model answers at once, and a loop of these would keep its thread from other tasks.
        tokio::task::yield_now().await;
        on_either!(self, client => client.delete(path, None).await, client.remove(path))
    }
}
