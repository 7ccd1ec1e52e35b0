//! The mutex that keeps its node until someone else asks for it.

use std::time::Duration;

use super::{Mutex, exclusive, verbs};
use crate::error::Error;
use crate::lock::reentry::forbid_nested_wait;
use crate::lock::{Guard, LockId, Participant, Wait};
use crate::queue::Attempt;

/// A [`Mutex`] whose release keeps the node for a while, so that this locker can lock it again with no I/O.
/// [`Mutex::cached`] makes one.
///
/// It gives the node up as soon as anyone else queues, in any process or language. Until then, all the
/// cached handles of one locker and path take turns on it. Each turn has a [`Hold`](crate::Hold) of its own.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let zk = zklock_testcontainers::ZooKeeper::start()?;
/// # let locker = zklock::Locker::connect(&zk.connect_string()).await?;
/// let order = locker.mutex("/orders/42")?.cached(std::time::Duration::from_secs(60));
/// let first = order.with_lock(|hold| async move { hold.token() }).await?;
/// let second = order.with_lock(|hold| async move { hold.token() }).await?;
/// assert_eq!(first, second);
/// # Ok(()) }
/// ```
///
/// # What it trades
///
/// Exclusion and the lease are those of any mutex. These four promises are weaker:
///
/// - **Turns on one node share its token.** The token fences other processes and later nodes, but not one turn
///   against the next. A [`Transaction`](crate::Transaction) does.
/// - **First come, first served holds only among processes.** Local callers that were waiting when a rival
///   was noticed go before it, and later ones queue only once they are done.
/// - **A rival's `try_lock` finds an idle lock busy,** though that try makes this locker give it up.
/// - **A crash while the lock is idle blocks it** for the session timeout, as a crash while it is held does.
///   So does an exit without [`Locker::close`](crate::Locker::close).
///
/// [Deadlock detection](crate::Builder::detect_deadlocks) does not see a caller that waits for another's turn in
/// the same locker. A locker that has used half of its room for nodes keeps none after a release, and a full
/// one gives up those that are idle.
#[derive(Debug, Clone)]
pub struct CachedMutex {
    mutex: Mutex,
    id: LockId,
    keep: Duration,
}

verbs!(CachedMutex);
exclusive!(CachedMutex);

impl Mutex {
    /// A handle on the same lock whose release keeps the node for up to `keep`, or until someone else
    /// asks for it. [`CachedMutex`] says what that trades.
    pub fn cached(&self, keep: Duration) -> CachedMutex {
        CachedMutex { mutex: self.clone(), id: self.id.clone(), keep }
    }
}

impl CachedMutex {
    /// As [`Mutex::with_data`]. A kept node serves only the handles that have the same data.
    ///
    /// # Errors
    ///
    /// As [`Mutex::with_data`].
    pub fn with_data(&self, data: impl Into<Vec<u8>>) -> Result<Self, Error> {
        Ok(self.mutex.with_data(data)?.cached(self.keep))
    }

    /// The holder, then the waiters in order. A kept node shows as the holder, and callers that
    /// wait for a turn on it do not show.
    ///
    /// # Errors
    ///
    /// As [`Locker::participants`](crate::Locker::participants).
    pub async fn participants(&self) -> Result<Vec<Participant>, Error> {
        self.mutex.participants().await
    }

    pub(crate) async fn acquire(&self, wait: Wait) -> Result<Guard, Error> {
        forbid_nested_wait(&self.id, wait)?;
        let Mutex { queues, id, kind, data } = &self.mutex;
        let take = |attempt: Attempt| async move { attempt.take_cached(&id.path, *kind, data, self.keep).await };
        queues.within(id.path(), wait, take).await
    }
}
