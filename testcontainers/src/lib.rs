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
//!
//! # In CI
//!
//! A runner with Docker needs only the image. In a GitHub workflow on `ubuntu-latest`, these steps do:
//!
//! ```yaml
//! env:
//!   ZKLOCK_TEST_IMAGE: zookeeper:3.9
//! steps:
//!   - uses: actions/checkout@v4
//!   - run: docker pull "$ZKLOCK_TEST_IMAGE"
//!   - run: cargo test
//! ```
//!
//! The default feature `docker` is most of the kit's build time. With `default-features = false`, the kit runs local
//! servers only and has no `ZooKeeperImage`. With it, the kit re-exports `testcontainers`, so the versions always
//! match.
//!
//! The repository has `scripts/build-image.sh`, which builds an image from Debian's packages with no pull. Given
//! `bookworm` it builds `zklock-zookeeper:3.8`, and given `trixie` it builds `zklock-zookeeper:3.9`. Both have
//! Curator's jars in `/usr/share/java`. For work by hand, `docker compose -f testcontainers/compose.yaml up -d` starts
//! three members on `127.0.0.1:2181` to `2183`.
//!
//! # Limits
//!
//! - The kit is tested on Linux, with Debian's ZooKeeper 3.8 and 3.9. The official image, Homebrew and macOS are
//!   provided for but untested. Local servers need a POSIX shell.
//! - The Docker engine must publish ports on this machine's loopback.
//! - After a `SIGKILL`, removing an ensemble's network takes the `docker` command. Without it, use another client to
//!   remove what has the label `zklock-testcontainers`.
//! - Outside Linux, another program can take a local server's port between `kill` and `restart`.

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
