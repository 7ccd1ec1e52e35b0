//! Runs zklock's own code against a model of ZooKeeper, on a virtual clock. docs/simulator.md describes it.
//!
//! This is what `tests/sim` is written in. No release promises any of it.

#![allow(missing_docs, missing_debug_implementations, reason = "it is no public API")]

pub mod curator;
pub mod machine;
pub mod model;
pub(crate) mod platform;
mod scene;
mod script;

use std::time::Duration;

use model::{Tree, Wires, split};
pub use scene::{Client, Scene, Task, play};
pub use script::{script_on_model, script_on_server};

use crate::queue::node::Node;
use crate::{Builder, Error, Hold, Locker};

/// A locker in the machine's current process, on the model's uplink number `client`. It asks for sessions of `timeout`.
pub fn connect(builder: Builder, servers: &str, client: usize, timeout: Duration) -> Result<Locker, Error> {
    builder.start(servers, |_, _| Ok(Wires { client, timeout }))
}

/// The output of `work`, or `None` if `limit` passes first on the current process's clock.
pub fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> impl Future<Output = Option<T>> {
    crate::time::timeout(limit, work)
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
        earlier < node && !(node.kind.is_reader() && earlier.kind.is_reader()) && owner(other) != owner(name)
    })
}
