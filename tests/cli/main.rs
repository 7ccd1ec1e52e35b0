//! The built `zklock` binary, against a real server.

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod cooldown;
mod deadlocks;
#[cfg(target_os = "linux")]
mod failsafe;
mod harness;
mod inspect;
mod loss;
mod nesting;
mod prune;
mod run;
mod signals;
mod terminal;
mod usage;
