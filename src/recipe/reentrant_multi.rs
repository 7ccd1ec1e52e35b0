//! Several reentrant mutexes as one.

use std::pin::pin;
use std::sync::Arc;

use super::{MultiLock, reentrant_verbs};
use crate::error::Error;
use crate::lock::reentry::{Access, Owner, Scope, Taken, on_behalf_of, reenter_enclosing, revalidate};
use crate::lock::{Guard, LockId, Participant, Wait};
use crate::time::Moment;

/// A [`MultiLock`] that its holder can enter again, by the rules of [`ReentrantMutex`](crate::ReentrantMutex).
///
/// Each path counts by itself: the caller re-enters those that it holds already, through any reentrant
/// mutex or multi-lock of this locker, and waits for the rest. Whoever holds one path and then asks for
/// one that sorts before it can deadlock with another caller, so use a timeout or
/// [`detect_deadlocks`](crate::Builder::detect_deadlocks) there.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let zk = zklock_testcontainers::ZooKeeper::start()?;
/// # let locker = zklock::Locker::connect(&zk.connect_string()).await?;
/// let owner = zklock::Owner::new();
/// let both = locker.reentrant_multi_lock(["/accounts/3", "/accounts/7"])?.lock(&owner).await?;
/// let one = locker.reentrant_mutex("/accounts/7")?.lock(&owner).await?;
/// assert_eq!(both.token_for("/accounts/7"), Some(one.token()));
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct ReentrantMultiLock {
    lock: MultiLock,
    /// Stands for this very set of paths in an [`Owner`].
    id: LockId,
}

reentrant_verbs!(ReentrantMultiLock);

impl ReentrantMultiLock {
    pub(crate) fn new(lock: MultiLock) -> Self {
        // No lock has such a path, since it does not start with a slash.
        let paths = format!("{:?}", Vec::from_iter(lock.ids.iter().map(LockId::path)));
        Self { id: lock.ids[0].client.lock(&paths), lock }
    }

    /// A handle on the same locks whose nodes carry `data`, as [`Mutex::with_data`](crate::Mutex::with_data) describes.
    ///
    /// # Errors
    ///
    /// As [`Mutex::with_data`](crate::Mutex::with_data).
    pub fn with_data(&self, data: impl Into<Vec<u8>>) -> Result<Self, Error> {
        Ok(Self { lock: self.lock.with_data(data)?, id: self.id.clone() })
    }

    /// The participants at each path, path by path.
    ///
    /// # Errors
    ///
    /// As [`Locker::participants`](crate::Locker::participants).
    pub async fn participants(&self) -> Result<Vec<Participant>, Error> {
        self.lock.participants().await
    }

    pub(crate) fn id(&self) -> &LockId {
        &self.id
    }

    pub(crate) fn access(&self) -> Access {
        Access::MUTEX
    }

    pub(crate) fn scope(&self, guard: &Guard) -> Scope {
        self.lock.scope(guard)
    }

    async fn acquire(&self, wait: Wait, owner: Option<&Owner>, _writer: Option<Guard>) -> Result<Guard, Error> {
        self.lock.check_fits()?;
        let start = Moment::now();
        loop {
            let (mut parts, taken) = (Vec::new(), Arc::<Taken>::default());
            for id in self.lock.ids.iter() {
                let part = pin!(self.enter_part(id, wait.less(Moment::now().since(start)), owner));
                match on_behalf_of(taken.clone(), part).await {
                    Ok(part) => parts.push(taken.add(part)),
                    Err(error) => return Err(Guard::roll_back(parts, self.as_whole(error, wait)).await),
                }
            }
            // An early part may have been lost while we waited for a later one. If the caller
            // held that part before, the next round fails on it.
            if let Ok(guard) = revalidate(Guard::over(self.lock.ids[0].path.clone(), parts)) {
                return Ok(guard);
            }
        }
    }

    async fn enter_part(&self, id: &LockId, wait: Wait, owner: Option<&Owner>) -> Result<Guard, Error> {
        let acquire = |wait, _| self.lock.acquire_part(id, wait);
        match owner {
            Some(owner) => owner.enter(id, Access::MUTEX, wait, acquire).await,
            None => match reenter_enclosing(id, Access::MUTEX)? {
                Some((_, guard)) => revalidate(guard),
                None => acquire(wait, None).await,
            },
        }
    }

    /// A part's `error`, with the name and the deadline that the caller knows.
    fn as_whole(&self, mut error: Error, wait: Wait) -> Error {
        if let (Error::Unreachable { waited, .. }, Wait::For(limit)) = (&mut error, wait) {
            *waited = limit;
        }
        self.lock.as_whole(error)
    }
}
