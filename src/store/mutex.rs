//! The one lock type of every store.

use super::worker::Worker;
use crate::error::Error;
use crate::lock::reentry::forbid_nested_wait;
use crate::lock::verbs::{exclusive, verbs};
use crate::lock::{Guard, LockId, Wait};
use crate::telemetry::Waiting;

/// Bytes. A row of a PostgreSQL index holds about 2,700.
const LONGEST_PATH: usize = 1024;

/// A fenced lock in a [`Store`](super::Store) that is not reentrant.
///
/// Every call contends on its own, so two tasks exclude each other even through one handle.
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
#[derive(Debug, Clone)]
pub struct Mutex {
    worker: Worker,
    id: LockId,
}

verbs!(Mutex, "[`Error::Unreachable`] if the store has never reached a server, [`Error::Other`] if a server refuses,");
exclusive!(Mutex);

impl Mutex {
    pub(super) fn new(worker: Worker, path: &str) -> Result<Self, Error> {
        let cause = if path.is_empty() {
            "it is empty".into()
        } else if path.len() > LONGEST_PATH {
            format!("it has {} bytes, and the limit is {LONGEST_PATH}", path.len())
        } else if path.contains(char::is_control) {
            "it has a control character".into()
        } else {
            return Ok(Self { id: worker.lock_id(path), worker });
        };
        Err(Error::invalid(format!("path {:?}", path.chars().take(40).collect::<String>()), cause))
    }

    async fn acquire(&self, wait: Wait) -> Result<Guard, Error> {
        forbid_nested_wait(&self.id, wait)?;
        Waiting::start().finish(self.worker.acquire(&self.id, wait).await)
    }
}
