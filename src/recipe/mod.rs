//! The locks and elections on ZooKeeper. Each is a small rule over the queue.

mod admin;
mod cached;
mod cluster;
mod cooldown;
mod count;
mod election;
mod latch;
mod multi;
mod mutex;
mod participants;
mod rwlock;
mod semaphore;
pub(crate) mod shards;

pub use admin::{Survey, Unused};
pub use cached::CachedMutex;
pub use cluster::{Broker, BrokerInfo, Cluster, Controller, ControllerInfo, Term};
pub use count::SharedCount;
pub use election::Election;
pub(crate) use election::pause_after;
pub use latch::Latch;
pub(crate) use multi::MultiLockRecipe;
pub use multi::{MultiLock, ReentrantMultiLock};
pub use mutex::Mutex;
pub(crate) use mutex::MutexRecipe;
pub use rwlock::{PlainRwLockSide, RwLock, RwLockSide};
pub use semaphore::Semaphore;
pub(crate) use semaphore::SemaphoreRecipe;
pub use shards::{ShardMember, ShardReport, Shards};
