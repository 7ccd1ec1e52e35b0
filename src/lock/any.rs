//! Any [`DistributedLock`] as a recipe, which gives it the verbs, re-entry and a blocking form.

use std::sync::Arc;

use super::{DistributedLock, Exclusive, Guard, Lock, LockId, Participant, Recipe, Reentrant, Wait};
use crate::blocking::also_blocking;
use crate::error::Error;

#[derive(Debug, Clone)]
pub struct AnyStoreRecipe(pub(crate) Arc<dyn DistributedLock>);

impl Exclusive for AnyStoreRecipe {}

impl Recipe for AnyStoreRecipe {
    fn id(&self) -> &LockId {
        self.0.id()
    }

    fn take(&self, wait: Wait) -> impl Future<Output = Result<Guard, Error>> {
        match wait {
            Wait::Forever => self.0.lock(),
            Wait::Never => self.0.try_lock(),
            Wait::For(limit) => self.0.lock_timeout(limit),
        }
    }

    fn with_data(&self, data: Vec<u8>) -> Result<Self, Error> {
        self.0.carrying(data).map(Self)
    }

    fn participants(&self) -> impl Future<Output = Result<Vec<Participant>, Error>> {
        self.0.list_participants()
    }
}

also_blocking!(
    /// Over any lock.
    impl Lock<AnyStoreRecipe> {
        /// Wraps a lock of any store, such as your own. Does no I/O.
        pub fn new(lock: impl DistributedLock + 'static) -> Self {
            Self(AnyStoreRecipe(Arc::new(lock)))
        }
    }
);

impl From<Arc<dyn DistributedLock>> for Lock<AnyStoreRecipe> {
    fn from(lock: Arc<dyn DistributedLock>) -> Self {
        Self(AnyStoreRecipe(lock))
    }
}

/// A mutex of any store that its holder can enter again, by the rules of [`Reentrant`], which has its verbs.
///
/// Any handle from the same locker and path counts as the same lock. For threads, see
/// [`blocking::ReentrantMutex`](crate::blocking::ReentrantMutex).
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let zk = zklock_testcontainers::ZooKeeper::start()?;
/// # let locker = zklock::Locker::connect(&zk.connect_string()).await?;
/// let mutex = locker.reentrant_mutex("/accounts/42")?;
///
/// let helper = async || mutex.with_lock(|hold| async move { hold.token() }).await;
/// let same = mutex.with_lock(|hold| async move { helper().await == Ok(hold.token()) }).await?;
/// assert!(same);
///
/// let owner = zklock::Owner::new();
/// let (outer, inner) = (mutex.lock(&owner).await?, mutex.lock(&owner).await?);
/// drop(inner);
/// outer.check()?;
/// # Ok(()) }
/// ```
pub type ReentrantMutex = Reentrant<AnyStoreRecipe>;

also_blocking!(
    /// Over any lock.
    impl ReentrantMutex {
        /// Makes a lock of any store reentrant.
        pub fn new(lock: impl DistributedLock + 'static) -> Self {
            Self(AnyStoreRecipe(Arc::new(lock)))
        }
    }
);

impl From<Arc<dyn DistributedLock>> for ReentrantMutex {
    fn from(lock: Arc<dyn DistributedLock>) -> Self {
        Self(AnyStoreRecipe(lock))
    }
}
