//! Fair, reentrant, fenced distributed locks on Apache ZooKeeper.
//!
//! ```
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let zk = zklock_testcontainers::ZooKeeper::start()?;
//! # let servers = zk.connect_string();
//! let locker = zklock::Locker::connect(&servers).await?; // "zk1:2181,zk2:2181/shop"
//! let guard = locker.mutex("/accounts/42")?.lock().await?;
//! println!("send {} with every write", guard.token());
//! guard.unlock().await?;
//! # Ok(()) }
//! ```
//!
//! Start at [`Locker`], or at [`blocking::Locker`] for threads. If locks are new to you, read
//! docs/tutorial.md, the first page of the manual that comes with the crate's source.
//!
//! | to get | use |
//! |---|---|
//! | one holder at a time | [`Mutex`], [`ReentrantMutex`], or any [`DistributedLock`] |
//! | no round trip while nobody else wants the lock | [`Mutex::cached`], [`Hold::contended`] |
//! | readers together | [`RwLock`] |
//! | up to N holders | [`Semaphore`] |
//! | several locks at once | [`MultiLock`], [`ReentrantMultiLock`] |
//! | one leader among several processes | [`Election`] and its [`Latch`], on any store |
//! | work spread evenly over the processes that are there | [`Shards`] |
//! | Kafka's controller, epochs and broker list | [`Controller`], [`Cluster`] |
//! | word of changes to ordinary nodes | [`Locker::observe_data`], [`Locker::observe_children`], [`Locker::observe_tree`] |
//! | a node that stays while this process lives | [`Presence`] |
//! | an error in place of a deadlock | [`Builder::detect_deadlocks`] |
//! | a job that runs once per period | [`Locker::start_cooldown`] |
//! | word that the lock is lost, before anyone else has it | [`Hold::check`], [`Hold::lost`] |
//! | a paused holder's late writes refused | [`FencingToken`], [`Transaction`], [`fence`] |
//! | the same lock on etcd, Redis, PostgreSQL, Kubernetes or Consul, or in a unit test | [`store`] |
//! | a ZooKeeper in a test's own process, and random faults in virtual time | the module `sim`, with the feature `sim` |

#![deny(unsafe_code)]
#![allow(private_bounds, reason = "the traits behind the generic locks and wrappers are not for users")]
#![cfg_attr(docsrs, feature(doc_cfg))]

// First, so that its methods come first on the page of `Locker`.
mod locker;

pub mod blocking;
mod builder;
mod clock;
mod data;
mod errand;
mod error;
mod exit;
pub mod fence;
#[cfg(fuzzing)]
pub mod fuzzing;
mod lock;
#[macro_use]
mod mark;
mod platform;
mod queue;
mod reasons;
mod recipe;
mod session;
#[cfg(feature = "sim")]
pub mod sim;
pub mod store;
mod telemetry;
mod thread;
mod time;
#[cfg(feature = "tls")]
mod tls;
mod user_code;

/// For implementing [`DistributedLock`].
#[doc(no_inline)]
pub use async_trait::async_trait;
pub use builder::Builder;
pub use data::{Presence, Stat, Tree, TreeChange, Updates};
pub use error::{Error, Source};
pub use fence::transaction::Transaction;
pub use lock::reentry::Owner;
pub use lock::{
    DistributedLock, DistributedLockExt, FencingToken, Guard, Hold, Lock, LockId, Participant, ParticipantKind,
    Reentrant, ReentrantMutex,
};
pub use locker::Locker;
pub use queue::{Deadlock, Dialect};
pub use reasons::{Blocker, DeadlockKind, LossReason, RecipeKind};
pub use recipe::{
    Broker, BrokerInfo, CachedMutex, Cluster, Controller, ControllerInfo, Election, Latch, MultiLock, Mutex,
    PlainRwLockSide, ReentrantMultiLock, RwLock, RwLockSide, Semaphore, ShardMember, ShardReport, Shards, SharedCount,
    Survey, Term, Unused,
};
pub use session::{Acl, LockerState, Permissions, SessionEvent};
#[cfg(feature = "tls")]
pub use tls::Tls;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
