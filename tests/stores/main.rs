//! One conformance suite on every store, what is particular to each, and the fences.

#[path = "../support/mod.rs"]
#[macro_use]
mod support;
#[macro_use]
mod conformance;

mod chaos;
mod command;
mod daemon;
#[path = "../cli/harness.rs"]
#[allow(dead_code, reason = "these tests use a part of it")]
mod harness;
mod load;
mod site;
mod warnings;

mod clients;
mod cycles;
mod etcd;
mod fences;
mod local;
mod postgres;
mod postgres_faults;
mod psql;
mod redis;
mod redis_faults;
mod redlock;
mod usage;

#[tokio::test]
#[ignore = "a measurement, not a check"]
async fn measure_cycles() {
    use site::Kind::*;
    cycles::measure(&[ZooKeeper, Etcd, Redis, Redlock, Postgres]).await;
}

#[test]
fn the_promise_holds_under_faults() {
    chaos::run(&[site::Kind::Etcd, site::Kind::Redis, site::Kind::Redlock, site::Kind::Postgres]);
}

#[test]
fn the_checker_catches_a_redis_that_grants_as_soon_as_it_has_started() {
    chaos::catch_hasty_redis();
}

mod zookeeper {
    conformance!(ZooKeeper with a link);
}
