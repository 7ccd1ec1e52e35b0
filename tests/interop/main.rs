//! Real Curator and real kazoo on the same paths as zklock.
//!
//! It needs Debian's `default-jdk-headless`, `libcurator-recipes-java` and `python3-kazoo`, and the
//! newer releases that `scripts/fetch-peers.sh` fetches.

#![allow(unreachable_pub, reason = "nothing in a test binary is reachable")]

#[path = "../support/mod.rs"]
#[macro_use]
mod support;

mod crowd;
mod party;
mod peer;

mod curator_locks;
mod curator_semaphores;
mod elections;
mod kazoo;
mod mismatches;
mod operator;
mod service;
mod upkeep;
