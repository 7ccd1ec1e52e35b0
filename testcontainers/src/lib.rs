//! Real ZooKeeper servers, ensembles and network faults for tests.
//!
//! ```no_run
//! use zklock_testcontainers::{Cut, ZooKeeper};
//!
//! let zk = ZooKeeper::start()?;
//! let proxy = zk.proxy()?;
//! // Point the service under test at `proxy.connect_string()`, then:
//! proxy.cut(Cut::Silence);
//! proxy.expire_sessions()?;
//! proxy.heal();
//! assert_eq!(zk.counts()?.ephemerals, 0);
//! # Ok::<(), zklock_testcontainers::Error>(())
//! ```
//!
//! Servers can be started with `await`, and `ZooKeeperImage` is a plain testcontainers image.
//! Every other method blocks, and works the same in a plain test and inside any tokio runtime: the kit
//! does its work on a thread of its own. A server goes away when its handle is dropped or the
//! process ends, however it ends. See [`Backend`] for where servers run.

#![cfg_attr(not(feature = "docker"), allow(dead_code, reason = "only Docker reads some settings"))]

mod admin;
mod backend;
mod backup;
mod builder;
mod disk;
mod ensemble;
mod error;
#[cfg(feature = "docker")]
mod image;
mod listener;
mod proxy;
mod runtime;
mod server;
mod shell;
mod snapshot;
mod zookeeper;

pub use admin::Counts;
pub use backend::Backend;
pub use backup::Backup;
pub use builder::Builder;
pub use ensemble::Ensemble;
pub use error::Error;
#[cfg(feature = "docker")]
pub use image::ZooKeeperImage;
#[cfg(fuzzing)]
pub use proxy::fuzz_frame;
pub use proxy::{Cut, Op, Proxy, Request, Trap};
#[cfg(feature = "docker")]
pub use testcontainers;
pub use zookeeper::ZooKeeper;
