//! The public handle of a store. The functions that make one are in `builder.rs`.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::mutex::{Key, Mutex};
use crate::blocking::also_blocking;
use crate::error::Error;
use crate::lock::{ClientId, Guard, LockId, ReentrantMutex, Wait};
use crate::recipe::Election;

/// A client of one store. It is a cheap clone, and works under any runtime or none.
///
/// The connections and renewals of a store with servers run on a thread of its own, which ends once the store, its locks
/// and its guards have all been dropped. For threads, convert it to a [`blocking::Store`](crate::blocking::Store).
///
/// Renewals keep up as long as each answer takes at most a tenth of the TTL. The release of a cancelled call is tried
/// for one TTL.
///
/// A store's callers for one path take turns in memory. Only the first asks the server, or on etcd the first eight, and
/// a release wakes it. A waiter takes up to half the TTL to notice a silent server, so an earlier deadline is still
/// [`Error::Busy`]. On Kubernetes and Consul, a store watches 32 held locks and 32 awaited ones. Further holders notice
/// a removal at their next renewal, and further waiters poll.
#[derive(Clone)]
pub struct Store(pub(super) Arc<dyn Service>);

/// What is behind a [`Store`]: a thread that talks to servers, or the in-process store.
#[async_trait]
pub(super) trait Service: Send + Sync {
    fn client(&self) -> ClientId;

    /// Their addresses, without credentials.
    fn servers(&self) -> &str;

    fn ttl(&self) -> Duration;

    /// Dropping the future gives up the wait.
    async fn acquire(&self, id: &LockId, wait: Wait) -> Result<Guard, Error>;

    fn simulate_loss(&self, path: &str) -> bool;

    async fn close(&self);
}

impl fmt::Debug for dyn Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").field("servers", &self.servers()).field("ttl", &self.ttl()).finish_non_exhaustive()
    }
}

also_blocking!(
    use crate::blocking::AnyMutex as Mutex;
    /// Locks and elections, and closing.
    impl Store {
        /// The lock named `path`. Does no I/O. Paths do not nest: `/a` and `/a/b` are unrelated.
        ///
        /// Except on Consul, `/a`, `/a/` and `a` are three locks.
        ///
        /// # Errors
        ///
        /// [`Error::InvalidInput`] if `path` is empty, has a control character, or is over 1,024 bytes.
        pub fn mutex(&self, path: &str) -> Result<Mutex, Error> {
            Key::new(self.0.clone(), path).map(Mutex::new)
        }

        /// The same lock, with re-entry.
        ///
        /// # Errors
        ///
        /// As [`mutex`](Self::mutex).
        pub fn reentrant_mutex(&self, path: &str) -> Result<ReentrantMutex, Error> {
            Key::new(self.0.clone(), path).map(ReentrantMutex::new)
        }

        /// Leader election on the lock named `path`.
        ///
        /// # Errors
        ///
        /// As [`mutex`](Self::mutex).
        pub fn election(&self, path: &str) -> Result<Election, Error> {
            Key::new(self.0.clone(), path).map(Election::new)
        }

        /// The [TTL](super::Builder::ttl) in force.
        pub fn ttl(&self) -> Duration {
            self.0.ttl()
        }

        /// For tests: ends this store's hold on `path` with
        /// [`SessionExpired`](crate::LossReason::SessionExpired), and lets the next contender in while
        /// the old guard still exists. Returns whether there was such a hold.
        pub fn simulate_loss(&self, path: &str) -> bool {
            self.0.simulate_loss(path)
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
);

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
