//! Reading a locker node's children as a queue.

use futures_util::future::join_all;

use super::node::{Kind, Node};
use crate::error::Error;
use crate::session::{Link, path};

/// The children that Curator's semaphore keeps under its path.
pub(crate) const TURNSTILE: &str = "locks";
pub(crate) const LEASES: &str = "leases";

#[derive(Debug, Default)]
pub(crate) struct Listing {
    /// The contenders, in queue order.
    pub(crate) nodes: Vec<Node>,
    /// How many children are not contenders.
    pub(super) others: usize,
    /// Whether the path is a semaphore's.
    pub(super) semaphore: bool,
    /// `None` if the locker node is missing.
    pub(crate) pzxid: Option<i64>,
}

impl Listing {
    /// One round trip, and another only if some child's name leaves a doubt.
    pub(crate) async fn read(link: &Link, path: &str) -> Result<Self, Error> {
        let Some((names, stat)) = link.children(path).await.map_err(|fault| fault.at("list", path))? else {
            return Ok(Self::default());
        };
        let (strangers, mut nodes): (Vec<_>, Vec<_>) =
            names.iter().filter_map(|name| Node::parse(name)).partition(|node| node.kind == Kind::Stranger);
        let probes = strangers.into_iter().map(|node| async {
            match link.stat(&path::join(path, &node.name)).await {
                Ok(stat) => stat.filter(|stat| stat.ephemeral_owner != 0).map(|_| node),
                // What we may not look at could be a holder.
                Err(_) => Some(node),
            }
        });
        nodes.extend(join_all(probes).await.into_iter().flatten());
        nodes.sort_unstable();

        // Curator makes both children as containers, so the turnstile can be missing while leases are held.
        let has = |child| names.iter().any(|name| name == child);
        let semaphore = has(LEASES) && (has(TURNSTILE) || has_leases(link, path).await);
        Ok(Self { others: names.len() - nodes.len(), nodes, semaphore, pzxid: Some(stat.pzxid) })
    }
}

async fn has_leases(link: &Link, path: &str) -> bool {
    let (names, _) = link.children(&path::join(path, LEASES)).await.ok().flatten().unzip();
    names.iter().flatten().any(|name| Node::parse(name).is_some_and(|node| node.kind == Kind::Lease))
}
