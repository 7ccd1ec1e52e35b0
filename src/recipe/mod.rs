//! What users take from a locker. Each lock is a small rule over the queue.

mod admin;
mod any;
mod cached;
mod candidate;
mod cluster;
mod cooldown;
mod count;
mod election;
mod multi;
mod mutex;
mod reentrant;
mod reentrant_multi;
mod roster;
mod rwlock;
mod semaphore;

pub use admin::{Survey, Unused};
pub use any::DistributedLockExt;
pub use cached::CachedMutex;
pub use candidate::Candidate;
pub use cluster::{Broker, BrokerInfo, Cluster, Controller, ControllerInfo, Term};
pub(crate) use cooldown::{Stamps, start_cooldown};
pub use count::SharedCount;
pub use election::Election;
pub use multi::MultiLock;
pub use mutex::Mutex;
pub use reentrant::ReentrantMutex;
pub use reentrant_multi::ReentrantMultiLock;
pub(crate) use roster::observe_participants;
pub use rwlock::{PlainRwLockSide, RwLock, RwLockSide};
pub use semaphore::Semaphore;

use crate::lock::verbs::{exclusive, reentrant_verbs, verbs};
