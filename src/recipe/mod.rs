//! What users take from a locker. Each lock is a small rule over the queue. Observers and presences need only the session.

mod any;
mod cached;
mod candidate;
mod cluster;
mod cooldown;
mod count;
mod election;
mod multi;
mod mutex;
mod node;
mod observe;
mod presence;
mod reentrant;
mod reentrant_multi;
mod roster;
mod rwlock;
mod semaphore;
mod tree;

pub use any::DistributedLockExt;
pub use cached::CachedMutex;
pub use candidate::Candidate;
pub use cluster::{Broker, BrokerInfo, Cluster, Controller, ControllerInfo, Term};
pub(crate) use cooldown::{Stamps, start_cooldown};
pub use count::SharedCount;
pub use election::Election;
pub use multi::MultiLock;
pub use mutex::Mutex;
pub(crate) use node::{ChildrenAt, DataAt};
pub(crate) use observe::Subject;
pub use presence::Presence;
pub use reentrant::ReentrantMutex;
pub use reentrant_multi::ReentrantMultiLock;
pub(crate) use roster::observe_participants;
pub use rwlock::{PlainRwLockSide, RwLock, RwLockSide};
pub use semaphore::Semaphore;
pub(crate) use tree::observe_tree;
pub use tree::{Tree, TreeChange};

use crate::verbs::{exclusive, reentrant_verbs, verbs};
