//! The same locks for threads. No async runtime is needed.
//!
//! Start at [`Locker`]. Each type here is the async type of the same name inside one wrapper, [`Blocking`]. It has the same
//! methods, whose docs and errors apply. They park the calling thread, and return blocking types.
//!
//! Calls work inside a runtime too, but hold up its other tasks. Each tokio task, and each job of
//! `spawn_blocking`, counts as a thread of its own for re-entry.

mod cancel;
mod guard;
mod reentrant;
mod standing;
mod verbs;
mod wrapper;

pub use cancel::Cancel;
pub use guard::{Guard, ReentrantGuard};
pub use wrapper::Blocking;
pub(crate) use wrapper::{Outcome, also_blocking};

/// The blocking form of [`zklock::Locker`](crate::Locker).
///
/// For other settings, use [`Builder::connect_blocking`](crate::Builder::connect_blocking). To share one session with async
/// code, convert an async locker with `from`. Dropping the last clone, recipe or guard waits up to a second for the session to close.
pub type Locker = Blocking<crate::Locker>;

/// The blocking form of [`store::Store`](crate::store::Store). For any but the local store, make the async one and
/// convert it with `from`.
///
/// ```
/// # fn main() -> Result<(), zklock::Error> {
/// let store = zklock::blocking::Store::local()?;
/// store.mutex("/jobs/backup")?.with_lock(|hold| println!("token {}", hold.token()))?;
/// store.close();
/// # Ok(()) }
/// ```
pub type Store = Blocking<crate::store::Store>;

/// The blocking form of [`zklock::Mutex`](crate::Mutex). A thread that locks it twice waits for itself.
pub type Mutex = Blocking<crate::Mutex>;

/// The blocking form of [`store::Mutex`](crate::store::Mutex), and so of any [`DistributedLock`](crate::DistributedLock).
/// A thread that locks it twice waits for itself.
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
pub type AnyMutex = Blocking<crate::store::Mutex>;

/// A mutex that the thread which holds it can enter again, with no I/O and with the same token.
///
/// Any handle from the same locker and path counts as the same lock. It is the counterpart of
/// Curator's `InterProcessMutex`.
///
/// A tokio task, or a job of `spawn_blocking`, counts as a thread of its own, and keeps what it has acquired
/// when it moves to another worker. It never waits for a lock that another task took on the same thread,
/// since that task could not run meanwhile. It gets [`Error::Deadlock`](crate::Error::Deadlock) instead.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let zk = zklock_testcontainers::ZooKeeper::start()?;
/// # let servers = zk.connect_string();
/// let locker = zklock::blocking::Locker::connect(&servers)?;
/// let mutex = locker.reentrant_mutex("/accounts/42")?;
///
/// let outer = mutex.lock()?;
/// mutex.acquire()?;
/// assert_eq!(mutex.hold_count(), 2);
/// mutex.release()?;
/// assert!(mutex.is_held_by_current_thread());
/// # Ok(()) }
/// ```
pub type ReentrantMutex = Blocking<crate::ReentrantMutex>;

/// The blocking form of [`zklock::ReentrantMultiLock`](crate::ReentrantMultiLock), with re-entry per thread.
/// It is the counterpart of Curator's `InterProcessMultiLock`.
pub type ReentrantMultiLock = Blocking<crate::ReentrantMultiLock>;

/// The blocking form of [`zklock::RwLock`](crate::RwLock), with re-entry and downgrade per thread.
pub type RwLock = Blocking<crate::RwLock>;

/// The blocking form of [`zklock::RwLockSide`](crate::RwLockSide).
pub type RwLockSide = Blocking<crate::RwLockSide>;

/// The blocking form of [`zklock::PlainRwLockSide`](crate::PlainRwLockSide).
pub type PlainRwLockSide = Blocking<crate::PlainRwLockSide>;

/// The blocking form of [`zklock::CachedMutex`](crate::CachedMutex).
pub type CachedMutex = Blocking<crate::CachedMutex>;

/// The blocking form of [`zklock::Semaphore`](crate::Semaphore).
pub type Semaphore = Blocking<crate::Semaphore>;

/// The blocking form of [`zklock::SharedCount`](crate::SharedCount).
pub type SharedCount = Blocking<crate::SharedCount>;

/// The blocking form of [`zklock::MultiLock`](crate::MultiLock).
pub type MultiLock = Blocking<crate::MultiLock>;

/// The blocking form of [`zklock::Election`](crate::Election).
pub type Election = Blocking<crate::Election>;

/// The blocking form of [`zklock::Latch`](crate::Latch). Dropping it resigns.
pub type Latch = Blocking<crate::Latch>;

/// The blocking form of [`zklock::Shards`](crate::Shards).
pub type Shards = Blocking<crate::Shards>;

/// The blocking form of [`zklock::Cluster`](crate::Cluster).
pub type Cluster = Blocking<crate::Cluster>;

/// The blocking form of [`zklock::Controller`](crate::Controller).
pub type Controller = Blocking<crate::Controller>;

/// The blocking form of [`zklock::Broker`](crate::Broker).
pub type Broker = Blocking<crate::Broker>;

/// The blocking form of [`zklock::Transaction`](crate::Transaction).
pub type Transaction = Blocking<crate::Transaction>;

/// The blocking form of [`zklock::Updates`](crate::Updates): an iterator, each step of which parks the thread.
pub type Updates<T> = Blocking<crate::Updates<T>>;

/// The blocking form of [`zklock::Term`](crate::Term). Dropping it resigns.
pub type Term = Guard<crate::Term>;

/// The blocking form of [`zklock::Presence`](crate::Presence). Dropping it deletes its node.
pub type Presence = Guard<crate::Presence>;

pub(crate) type Lock<R> = Blocking<crate::Lock<R>>;
pub(crate) type Reentrant<R> = Blocking<crate::Reentrant<R>>;
