//! A ZooKeeper in a test's own process, and random faults in virtual time. Needs the feature `sim`.
//!
//! It is a model of the servers and of the links to them. Your lockers are ordinary ones, and run the code that you ship.
//! docs/testing.md says when to use this, and when a real server.
//!
//! [`ZooKeeper::start`] runs on the real clock, for async and blocking code, and you choose the faults:
//!
//! ```
//! # #[tokio::main] async fn main() -> Result<(), zklock::Error> {
//! use std::time::Duration;
//! use zklock::sim::{self, Cut};
//! use zklock::{Locker, LossReason};
//!
//! let zk = sim::ZooKeeper::start();
//! let link = zk.proxy();
//! let locker = Locker::builder().session_timeout(Duration::from_secs(2)).connect(&link.connect_string()).await?;
//! let guard = locker.mutex("/jobs/backup")?.lock().await?;
//!
//! link.cut(Cut::Silence);
//! assert_eq!(guard.lost().await, LossReason::LeaseExpired);
//! # Ok(()) }
//! ```
//!
//! [`explore`] runs an async test many times in virtual time, and a seed chooses the faults.

pub(crate) mod address;
mod explore;
pub(crate) mod journal;
mod proxy;
mod storms;
mod watchdog;
mod zookeeper;

pub use explore::explore;
pub use proxy::{Cut, Proxy};
pub use zookeeper::{Counts, ZooKeeper};

// zklock's own tests reach further in. No release promises any of the following.
#[doc(hidden)]
#[allow(missing_docs, missing_debug_implementations)]
pub mod faults;
#[doc(hidden)]
#[allow(missing_docs, missing_debug_implementations)]
pub mod machine;
#[doc(hidden)]
#[allow(missing_docs, missing_debug_implementations)]
pub mod model;
#[doc(hidden)]
#[allow(missing_docs, missing_debug_implementations)]
pub mod rig;
#[doc(hidden)]
pub use crate::mark::record_marks;
