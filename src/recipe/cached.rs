//! The mutex that keeps its node until someone else asks for it.

use std::time::Duration;

use super::mutex::{Mutex, MutexRecipe};
use crate::blocking::also_blocking;
use crate::error::Error;
use crate::lock::{Exclusive, Guard, Lock, LockId, Participant, Recipe, Wait};
use crate::queue::Attempt;

/// A [`Mutex`] whose release keeps the node for a while, so that this locker can lock it again with no I/O.
/// [`Mutex::cached`] makes one, and [`Lock`] has its verbs.
///
/// It gives the node up as soon as anyone else queues, in any process or language. Until then, all the
/// cached handles of one locker and path take turns on it. Each turn has a [`Hold`](crate::Hold) of its own.
/// A kept node serves only the handles that have the same [data](Lock::with_data). Among the
/// [participants](Lock::participants) it shows as the holder, and callers that wait for a turn on it do not show.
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
///
/// A rival waits two round trips for an idle lock. The node also goes when the connection breaks, after a turn that was
/// lost or revoked, and after a turn that leaves a transaction unanswered. If the locker may no longer read the locker
/// node, the server does not tell it of rivals, and they wait until it has been idle for the whole period.
///
/// For re-entry, wrap the handle in [`ReentrantMutex::new`](crate::ReentrantMutex::new). To decide for yourself when to
/// let go of any lock, keep its guard until [`Hold::contended`](crate::Hold::contended) returns.
pub type CachedMutex = Lock<CachedMutexRecipe>;

#[derive(Debug, Clone)]
pub struct CachedMutexRecipe {
    mutex: MutexRecipe,
    keep: Duration,
}

also_blocking!(
    /// Keeping the node between calls.
    impl Mutex {
        /// A handle on the same lock whose release keeps the node for up to `keep`, or until someone else
        /// asks for it. [`CachedMutex`] says what that trades.
        pub fn cached(&self, keep: Duration) -> CachedMutex {
            Lock(CachedMutexRecipe { mutex: self.0.clone(), keep })
        }
    }
);

impl Exclusive for CachedMutexRecipe {}

impl Recipe for CachedMutexRecipe {
    fn id(&self) -> &LockId {
        &self.mutex.id
    }

    async fn take(&self, wait: Wait) -> Result<Guard, Error> {
        let MutexRecipe { queues, id, kind, data } = &self.mutex;
        let take = |attempt: Attempt| async move { attempt.take_cached(&id.path, *kind, data, self.keep).await };
        queues.within(id.path(), wait, take).await
    }

    fn with_data(&self, data: Vec<u8>) -> Result<Self, Error> {
        Ok(Self { mutex: self.mutex.with_data(data)?, keep: self.keep })
    }

    fn participants(&self) -> impl Future<Output = Result<Vec<Participant>, Error>> {
        self.mutex.participants()
    }
}
