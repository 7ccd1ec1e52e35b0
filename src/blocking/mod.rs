//! The same locks for threads. No async runtime is needed.
//!
//! Calls park the calling thread. They work inside a runtime too, but hold up its other tasks. Each
//! tokio task, and each job of `spawn_blocking`, counts as a thread of its own for re-entry.

mod any;
mod callers;
mod cancel;
mod cluster;
mod data;
mod election;
mod guard;
mod locker;
mod plain;
mod presence;
mod reentrant;
mod thread;
mod transaction;
mod verbs;

pub use any::AnyMutex;
pub use cancel::Cancel;
pub use cluster::{Broker, Cluster, Controller, Term};
pub use election::{Candidate, Election};
pub use guard::{Guard, ReentrantGuard};
pub use locker::Locker;
pub use plain::{CachedMutex, MultiLock, Mutex, Semaphore, SharedCount};
pub use presence::Presence;
pub use reentrant::{ReentrantMultiLock, ReentrantMutex, RwLock, RwLockSide};
pub use transaction::Transaction;
use verbs::verbs;
