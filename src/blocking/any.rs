//! A plain mutex for threads, over a lock of any store.

use std::sync::Arc;
use std::time::Duration;

use super::cancel::wait_for;
use super::{Guard, thread, verbs};
use crate::error::Error;
use crate::lock::reentry::forbid_nested_wait;
use crate::lock::{DistributedLock, Hold, Wait};

/// The blocking form of any [`DistributedLock`]. A thread that locks it twice waits for itself.
///
/// ```
/// # fn main() -> Result<(), zklock::Error> {
/// # let store = zklock::store::Store::local()?;
/// let mutex = zklock::blocking::AnyMutex::new(store.mutex("/jobs/backup")?);
/// let guard = mutex.lock()?;
/// assert!(matches!(mutex.try_lock(), Err(zklock::Error::Busy { .. })));
/// guard.unlock()?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct AnyMutex(Arc<dyn DistributedLock>);

verbs!(AnyMutex, Guard);

impl AnyMutex {
    /// Does no I/O.
    pub fn new(lock: impl DistributedLock + 'static) -> Self {
        Self(Arc::new(lock))
    }

    fn take(&self, wait: Wait) -> Result<Guard, Error> {
        forbid_nested_wait(self.0.id(), wait)?;
        wait_for(self.0.acquire(wait)).map(thread::adopt).map(Guard::new)
    }
}

impl From<Arc<dyn DistributedLock>> for AnyMutex {
    fn from(lock: Arc<dyn DistributedLock>) -> Self {
        Self(lock)
    }
}
