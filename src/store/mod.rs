//! The exclusive lock on other stores: etcd, Redis, Redlock, PostgreSQL, Kubernetes, Consul, and this process.
//!
//! A [`Store`] hands out [`Mutex`]es. Each is a [`DistributedLock`](crate::DistributedLock) that
//! returns the same [`Guard`](crate::Guard) as a lock on ZooKeeper, with a fencing token and a loss
//! signal. docs/stores.md has their promise, and compares them.
//! For a fake or another store, see [`Grant`].
//!
//! | store | cargo feature | made by |
//! |---|---|---|
//! | in-process | none | [`Store::local`] |
//! | etcd | `etcd` | `Store::builder().etcd(endpoints)` |
//! | Redis | `redis` | `Store::builder().redis(url)` |
//! | Redlock | `redis` | `Store::builder().redlock(urls)` |
//! | PostgreSQL | `postgres` | `Store::builder().postgres(url)` |
//! | Kubernetes | `kubernetes` | `Store::builder().kubernetes(namespace)` |
//! | Consul | `consul` | `Store::builder().consul(address)` |
//!
//! ```
//! # #[tokio::main] async fn main() -> Result<(), zklock::Error> {
//! let store = zklock::store::Store::local()?;
//! let mutex = store.mutex("/accounts/42")?;
//!
//! let first = mutex.lock().await?;
//! store.simulate_loss("/accounts/42");
//! assert!(first.check().is_err());
//! assert!(mutex.lock().await?.token() > first.token());
//! # Ok(()) }
//! ```

#![cfg_attr(
    not(all(feature = "consul", feature = "etcd", feature = "kubernetes", feature = "postgres", feature = "redis")),
    allow(dead_code, reason = "each store uses a part of what they share")
)]

mod address;
mod backend;
mod builder;
mod connection;
#[cfg(feature = "consul")]
mod consul;
mod contender;
mod environment;
#[cfg(feature = "etcd")]
mod etcd;
mod grant;
mod handle;
#[cfg(any(feature = "consul", feature = "kubernetes"))]
mod http;
#[cfg(feature = "kubernetes")]
mod kubernetes;
mod local;
mod mutex;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "redis")]
mod redis;
mod security;
mod status;
mod worker;

pub use builder::Builder;
pub use grant::Grant;
pub use handle::Store;
pub use mutex::Mutex;

pub use crate::reasons::{Delay, DelayKind};

/// Whatever is accepted names its servers without the login.
#[cfg(fuzzing)]
pub(crate) fn fuzz_url(url: &str) {
    let security = security::Security::default();
    let names = [
        address::Endpoints::parse("etcd", url, 2379, &security).map(|endpoints| endpoints.addresses.join(",")),
        redis::parse(&[url], None, &security).map(|(_, names)| names),
        postgres::Settings::parse(url, None, &security).map(|settings| settings.names()),
    ];
    // A socket's path may have any character.
    assert!(names.into_iter().flatten().all(|names| !names.contains(['@', '=']) || names.contains('/')));
}
