//! Kubernetes and Consul, whose servers Debian lacks. `make test-conda` finds or installs them, and runs this.

#![allow(dead_code, unused_macro_rules, reason = "it uses a part of what the other stores' tests do")]

#[path = "../support/mod.rs"]
#[macro_use]
mod support;
#[path = "../stores/conformance.rs"]
#[macro_use]
mod conformance;

#[path = "../stores/chaos/mod.rs"]
mod chaos;
#[path = "../stores/command.rs"]
mod command;
#[path = "../stores/cycles.rs"]
mod cycles;
#[path = "../stores/daemon.rs"]
mod daemon;
#[path = "../cli/harness.rs"]
mod harness;
#[path = "../stores/load.rs"]
mod load;
#[path = "../stores/site.rs"]
mod site;
#[path = "../stores/warnings.rs"]
mod warnings;

mod consul;
mod consul_client;
mod kubernetes;

#[tokio::test]
#[ignore = "a measurement, not a check"]
async fn measure_cycles() {
    cycles::measure(&[site::Kind::Consul, site::Kind::Kubernetes]).await;
}

#[test]
fn the_promise_holds_under_faults() {
    chaos::run(&[site::Kind::Consul, site::Kind::Kubernetes]);
}
