//! The exclusive lock on other stores: etcd, Redis, Redlock, PostgreSQL, and this process.
//!
//! A [`Store`] hands out [`Mutex`]es. Each is a [`DistributedLock`](crate::DistributedLock) that
//! returns the same [`Guard`](crate::Guard) as a lock on ZooKeeper, with a fencing token and a loss
//! signal. The stores do not all keep the same promises: `docs/stores.md` compares them.
//!
//! | store | cargo feature | made by |
//! |---|---|---|
//! | in-process | none | [`Store::local`] |
//! | etcd | `etcd` | `Store::builder().etcd(endpoints)` |
//! | Redis | `redis` | `Store::builder().redis(url)` |
//! | Redlock | `redis` | `Store::builder().redlock(urls)` |
//! | PostgreSQL | `postgres` | `Store::builder().postgres(url)` |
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
    not(all(feature = "etcd", feature = "postgres", feature = "redis")),
    allow(dead_code, reason = "each store uses a part of what they share")
)]

mod backend;
mod builder;
mod contender;
#[cfg(feature = "etcd")]
mod etcd;
mod local;
mod mutex;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "redis")]
mod redis;
mod worker;

use std::fmt;

pub use builder::Builder;
pub use mutex::Mutex;
use worker::Worker;

use crate::ReentrantMutex;
use crate::error::Error;

/// A client of one store. It is a cheap clone, and works under any runtime or none.
///
/// Its connections and renewals run on a thread of its own, which ends once the store, its locks
/// and its guards have all been dropped.
#[derive(Clone)]
pub struct Store(Worker);

impl Store {
    /// Settings for a store, and the methods that make one.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// A store in this process, for unit tests. Its clones exclude each other; two stores do not.
    ///
    /// # Errors
    ///
    /// [`Error::Other`] if its thread cannot be started.
    pub fn local() -> Result<Self, Error> {
        Self::builder().local()
    }

    /// The lock named `path`. Does no I/O. Paths do not nest: `/a` and `/a/b` are unrelated.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] if `path` is empty, has a control character, or is over 1,024 bytes.
    pub fn mutex(&self, path: &str) -> Result<Mutex, Error> {
        Mutex::new(self.0.clone(), path)
    }

    /// The same lock, with re-entry. For threads, pass a [`mutex`](Self::mutex) to
    /// [`blocking::ReentrantMutex::new`](crate::blocking::ReentrantMutex::new).
    ///
    /// # Errors
    ///
    /// As [`mutex`](Self::mutex).
    pub fn reentrant_mutex(&self, path: &str) -> Result<ReentrantMutex, Error> {
        self.mutex(path).map(ReentrantMutex::new)
    }

    /// For tests: ends this store's hold on `path` with
    /// [`SessionExpired`](crate::LossReason::SessionExpired), and lets the next contender in while
    /// the old guard still exists. Returns whether there was such a hold.
    pub fn simulate_loss(&self, path: &str) -> bool {
        self.0.lose(path)
    }

    /// Ends every hold and every wait, and gives the locks back. Later calls fail with
    /// [`Error::Closed`]. It waits for the servers for at most the connect timeout.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the closing goes on in the background.
    pub async fn close(&self) {
        self.0.close().await;
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
