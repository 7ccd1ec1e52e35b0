//! The exclusive lock: the lowest number holds.

use std::sync::Arc;

use super::participants;
use crate::error::Error;
use crate::lock::reentry::Access;
use crate::lock::{Exclusive, Guard, Lock, LockId, Participant, Recipe, Wait};
use crate::queue::{Data, Kind, Queues};

/// A fair, fenced lock that is not reentrant. It shares a path with Curator's `InterProcessMutex`.
///
/// [`Locker::mutex`](crate::Locker::mutex) makes one, and [`Lock`] has its verbs.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let zk = zklock_testcontainers::ZooKeeper::start()?;
/// # let locker = zklock::Locker::connect(&zk.connect_string()).await?;
/// let mutex = locker.mutex("/accounts/42")?;
///
/// let guard = mutex.lock().await?;
/// assert!(matches!(mutex.try_lock().await, Err(zklock::Error::Busy { .. })));
/// let first = guard.token();
/// guard.unlock().await?;
///
/// let second = mutex.with_lock(|hold| async move { hold.token() }).await?;
/// assert!(second > first);
/// # Ok(()) }
/// ```
pub type Mutex = Lock<MutexRecipe>;

/// One node in one queue. Read/write locks and elections differ only in its `kind`.
#[derive(Debug, Clone)]
pub struct MutexRecipe {
    pub(super) queues: Arc<Queues>,
    pub(super) id: LockId,
    pub(super) kind: Kind,
    pub(super) data: Data,
}

impl MutexRecipe {
    pub(crate) fn new(queues: Arc<Queues>, path: &str, kind: Kind) -> Result<Self, Error> {
        Ok(Self { id: queues.lock_id(path)?, queues, kind, data: Data::default() })
    }
}

impl Exclusive for MutexRecipe {}

impl Recipe for MutexRecipe {
    fn id(&self) -> &LockId {
        &self.id
    }

    async fn take(&self, wait: Wait) -> Result<Guard, Error> {
        let Self { queues, id, kind, data } = self;
        queues.within(id.path(), wait, |attempt| async move { attempt.take_turn(&id.path, *kind, data).await }).await
    }

    fn with_data(&self, data: Vec<u8>) -> Result<Self, Error> {
        Ok(Self { data: Data::queued(self.id.path(), self.kind, data)?, ..self.clone() })
    }

    fn participants(&self) -> impl Future<Output = Result<Vec<Participant>, Error>> {
        participants::at(&self.queues, &self.id.path)
    }

    fn access(&self) -> Access {
        self.kind.access()
    }
}
