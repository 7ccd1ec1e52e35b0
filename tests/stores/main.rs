//! One conformance suite on every store, what is particular to each, and the fences.

#[path = "../support/mod.rs"]
#[macro_use]
mod support;
#[macro_use]
mod conformance;

mod command;
mod daemon;
#[path = "../cli/harness.rs"]
#[allow(dead_code, reason = "these tests use a part of it")]
mod harness;
mod load;
mod site;

mod cycles;
mod etcd;
mod fences;
mod local;
mod postgres;
mod redis;
mod redlock;
mod usage;

mod zookeeper {
    conformance!(ZooKeeper with a link);
}
