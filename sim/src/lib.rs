//! Runs zklock's own code against a model of ZooKeeper, on a virtual clock. docs/simulator.md describes it.
//!
//! The modules with a `path` are the shipped ones, unchanged. Only `platform` is replaced.

// Their unit tests belong to zklock, and need the real clock.
#![cfg(not(test))]

#[path = "../../src/builder.rs"]
#[allow(unused)]
mod builder;
#[path = "../../src/data/mod.rs"]
#[allow(unused)]
mod data;
#[path = "../../src/error.rs"]
#[allow(unused)]
mod error;
#[path = "../../src/exit.rs"]
#[allow(unused)]
mod exit;
#[path = "../../src/fence/mod.rs"]
#[allow(unused)]
mod fence;
#[path = "../../src/lock/mod.rs"]
#[allow(unused)]
mod lock;
#[path = "../../src/locker.rs"]
#[allow(unused)]
mod locker;
#[path = "../../src/queue/mod.rs"]
#[allow(unused)]
mod queue;
#[path = "../../src/reasons.rs"]
#[allow(unused)]
mod reasons;
#[path = "../../src/recipe/mod.rs"]
#[allow(unused)]
mod recipe;
#[path = "../../src/session/mod.rs"]
#[allow(unused)]
mod session;
#[path = "../../src/telemetry.rs"]
#[allow(unused)]
mod telemetry;
#[path = "../../src/thread.rs"]
#[allow(unused)]
mod thread;
#[path = "../../src/time.rs"]
#[allow(unused)]
mod time;
#[path = "../../src/user_code.rs"]
#[allow(unused)]
mod user_code;

// The fault campaign's.
#[path = "../../tests/chaos/checker.rs"]
#[allow(unused)]
mod checker;
#[path = "../../tests/chaos/history.rs"]
#[allow(unused)]
mod history;

mod machine;
mod model;
mod platform;
mod run;
mod scene;
mod script;

pub use data::TreeChange;
pub use error::Error;
pub use lock::reentry::Owner;
pub use lock::{Guard, Hold};
pub use locker::Locker;
pub use queue::Dialect;
pub use recipe::{RwLock, RwLockSide, Semaphore};
pub use run::{Outcome, run};
pub use scene::{Client, Scene, Task, play};
pub use script::{script_on_model, script_on_server};
pub use session::Permissions;
