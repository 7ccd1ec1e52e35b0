//! Slow disks and slow links, at the default settings. `ZKLOCK_SLOW_SECONDS` sets how long each lasts.

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

#[path = "../security/crossing.rs"]
#[allow(dead_code, reason = "these tests use a part of it")]
mod crossing;
#[path = "../security/rig.rs"]
#[allow(dead_code, reason = "these tests use a part of it")]
mod rig;

mod late_closes;
mod long_waits;
