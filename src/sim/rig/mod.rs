//! What the tests in `tests/sim` need from inside the crate. tests/sim/campaign.rs describes them.

pub mod curator;
mod scene;
mod script;

use std::time::Duration;

pub use scene::{Client, Scene, Task, play};
pub use script::{script_on_model, script_on_server};

use super::address;
use super::machine::{self, Machine};
use super::model::{self, Tree, split};
use crate::Hold;
use crate::queue::node::Node;

/// The host that leads to this machine's model through its uplink number `client`.
pub fn host(client: usize) -> String {
    address::host(&Machine::entered(), Some(client))
}

/// The connect string of all members through that uplink. A locker gets the clock of the process in which it connects.
pub fn connect_string(client: usize) -> String {
    address::connect_string(&host(client), model::with(|model| model.servers.len()))
}

/// The output of `work`, or `None` if `limit` passes first on the current process's clock.
pub fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> impl Future<Output = Option<T>> {
    crate::time::ahead_of(async move { machine::sleep(limit).await }, work)
}

/// Every node that `hold` rests on.
pub fn node_paths(hold: &Hold) -> Vec<&str> {
    hold.node_paths()
}

/// Whether the node at `path` has the name of a contender in a queue.
pub fn is_contender(path: &str) -> bool {
    Node::parse(split(path).1).is_some()
}

/// Whether the contender at `path` conflicts with an earlier node of another session.
pub fn is_waiting(path: &str, tree: &Tree) -> bool {
    let (parent, name) = split(path);
    let owner = |name: &str| tree.nodes[&format!("{parent}/{name}")].stat.ephemeral_owner;
    let Some(node) = Node::parse(name).filter(|_| !parent.ends_with("/leases")) else { return false };
    let mut others = tree.nodes[parent].children.iter().filter_map(|other| Some((other, Node::parse(other)?)));
    others.any(|(other, earlier)| {
        earlier < node
            && !(node.kind.is_reader() && earlier.kind.is_reader())
            && ![0, owner(name)].contains(&owner(other))
    })
}
