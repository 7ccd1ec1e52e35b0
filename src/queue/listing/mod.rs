//! Reading a locker node's children as a queue.

mod strangers;

pub(super) use strangers::Strangers;

use super::node::{Kind, Node};
use crate::error::Error;
use crate::session::{ChildrenVersion, Link, Listed, Stat, is_marked, path};

/// The children that Curator's semaphore keeps under its path.
pub(crate) const TURNSTILE: &str = "locks";
pub(crate) const PERMITS: &str = "leases";

#[derive(Debug, Default)]
pub(crate) struct Listing {
    /// The contenders, in queue order.
    pub(crate) nodes: Vec<Node>,
    /// How many children are not contenders.
    pub(super) others: usize,
    /// Whether a semaphore is in use at the path.
    pub(crate) semaphore: bool,
    /// `None` if the locker node is missing, or if the listing shared its request with others.
    pub(crate) version: Option<ChildrenVersion>,
    /// Whether the locker node is known to have run out of numbers. Callers then wait without a node.
    pub(crate) exhausted: bool,
    /// Whether the locker node is marked. `None` as for `version`.
    pub(super) marked: Option<bool>,
    /// Whether something other than a known lock takes sequence numbers there.
    pub(super) has_other_sequence: bool,
}

impl Listing {
    /// One round trip, and more only if some child's name leaves a doubt.
    pub(crate) async fn read(link: &Link, path: &str) -> Result<Self, Error> {
        Ok(Self::contenders(link, path, list(link, path).await?, &Strangers::default()).await.vet(link, path).await)
    }

    /// As [`read`](Self::read), in one request with other queues', and with what earlier listings have found out.
    pub(super) async fn read_batched(link: &Link, path: &str, strangers: &Strangers) -> Result<Self, Error> {
        // A permit that has to wait watches for a change to the `Stat`.
        let alone = path::name(path) == PERMITS;
        let mut listed = link.list_queue(path, alone).await.map_err(|fault| fault.at("list", path))?;
        if let Some((names, None)) = &listed
            && names.iter().any(|name| Node::parse(name).is_some_and(|node| node.kind == Kind::Stranger))
        {
            listed = Box::pin(list(link, path)).await?;
        }
        Ok(Self::contenders(link, path, listed, strangers).await.vet(link, path).await)
    }

    /// The first contender directly under a semaphore's `path`. No line lists that node, so this keeps it for
    /// whoever else takes sequence numbers there.
    pub(crate) async fn first(link: &Link, path: &str) -> Result<Option<Node>, Error> {
        let listing = Self::contenders(link, path, list(link, path).await?, &Strangers::default()).await;
        if listing.has_other_sequence && listing.marked == Some(true) {
            Box::pin(link.unmark(path)).await;
        }
        Ok(listing.nodes.into_iter().next())
    }

    /// Here `semaphore` says only that there is a child for permits. Doubtful names need the `Stat`.
    async fn contenders(link: &Link, path: &str, listed: Listed, strangers: &Strangers) -> Self {
        let Some((names, stat)) = listed else { return Self::default() };
        let (mut doubtful, mut nodes): (Vec<_>, Vec<_>) =
            names.iter().filter_map(|name| Node::parse(name)).partition(|node| node.kind == Kind::Stranger);
        // Every number that the server has handed out is below this.
        let unreached = stat.as_ref().map_or(0, twice_the_next_number);
        doubtful.retain(|node| i64::from(node.number) < unreached);
        let has_other_sequence = !doubtful.is_empty();
        if let Some(stat) = stat.as_ref().filter(|_| has_other_sequence) {
            nodes.extend(Box::pin(strangers.contenders(link, path, stat, doubtful)).await);
        }
        nodes.sort_unstable();
        let semaphore = names.iter().any(|name| name == PERMITS);
        let exhausted = stat.is_some_and(|stat| twice_the_next_number(&stat) / 2 >= i32::MAX.into());
        let version = stat.as_ref().map(ChildrenVersion::of);
        let (others, marked) = (names.len() - nodes.len(), stat.as_ref().map(is_marked));
        Self { nodes, others, semaphore, version, exhausted, marked, has_other_sequence }
    }

    /// Locks of their own may be named like a semaphore's children, so only a permit is proof.
    async fn vet(self, link: &Link, path: &str) -> Self {
        Self { semaphore: self.semaphore && Box::pin(has_permits(link, path)).await, ..self }
    }
}

/// A server reports each create and each delete of a child in `cversion`, which wraps before the numbers do.
fn twice_the_next_number(parent: &Stat) -> i64 {
    i64::from(parent.cversion.cast_unsigned()) + i64::from(parent.num_children)
}

async fn list(link: &Link, path: &str) -> Result<Listed, Error> {
    let node = link.children(path).await.map_err(|fault| fault.at("list", path))?;
    Ok(node.map(|(names, stat)| (names, Some(stat))))
}

async fn has_permits(link: &Link, path: &str) -> bool {
    let (names, _) = link.children(&path::join(path, PERMITS)).await.ok().flatten().unzip();
    names.iter().flatten().any(|name| Node::parse(name).is_some_and(|node| node.kind == Kind::Permit))
}
