//! The one lock type of every store.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::handle::Service;
use crate::error::Error;
use crate::lock::{AnyStoreRecipe, DistributedLock, Guard, Lock, LockId, Wait};
use crate::telemetry::Waiting;

/// Bytes. A row of a PostgreSQL index holds about 2,700.
const LONGEST_PATH: usize = 1024;

/// A fenced lock that is not reentrant, from a [`Store`](super::Store) or around any [`DistributedLock`].
/// [`Lock`] has its verbs.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), zklock::Error> {
/// # let store = zklock::store::Store::local()?;
/// let mutex = store.mutex("/jobs/backup")?;
/// let guard = mutex.lock().await?;
/// assert!(matches!(mutex.try_lock().await, Err(zklock::Error::Busy { .. })));
/// guard.unlock().await?;
/// # Ok(()) }
/// ```
pub type Mutex = Lock<AnyStoreRecipe>;

/// The lock at one path of a store.
#[derive(Debug)]
pub(super) struct Key {
    store: Arc<dyn Service>,
    id: LockId,
}

impl Key {
    pub(super) fn new(store: Arc<dyn Service>, path: &str) -> Result<Self, Error> {
        let cause = if path.is_empty() {
            "it is empty".into()
        } else if path.len() > LONGEST_PATH {
            format!("it has {} bytes, and the limit is {LONGEST_PATH}", path.len())
        } else if path.contains(char::is_control) {
            "it has a control character".into()
        } else {
            return Ok(Self { id: store.client().lock(path), store });
        };
        Err(Error::invalid(format!("path {:?}", path.chars().take(40).collect::<String>()), cause))
    }

    async fn take(&self, wait: Wait) -> Result<Guard, Error> {
        Waiting::start(self.id.client.clock).finish(self.store.acquire(&self.id, wait).await)
    }
}

#[async_trait]
impl DistributedLock for Key {
    fn id(&self) -> &LockId {
        &self.id
    }

    async fn lock(&self) -> Result<Guard, Error> {
        self.take(Wait::Forever).await
    }

    async fn lock_timeout(&self, timeout: Duration) -> Result<Guard, Error> {
        self.take(timeout.into()).await
    }
}
