//! The locks that users take. Each is a small rule over the queue.

mod any;
mod cluster;
mod count;
mod election;
mod multi;
mod mutex;
mod observe;
mod reentrant;
mod roster;
mod rwlock;
mod semaphore;

pub use cluster::{Broker, BrokerInfo, Cluster, Controller, ControllerInfo, Term};
pub use count::SharedCount;
pub use election::Election;
pub use multi::MultiLock;
pub use mutex::Mutex;
pub use reentrant::ReentrantMutex;
pub(crate) use roster::observe_participants;
pub use rwlock::{RwLock, RwLockSide};
pub use semaphore::Semaphore;

use crate::verbs::{exclusive, reentrant_verbs, verbs};
