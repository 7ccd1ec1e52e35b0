//! What anyone can see of a group: its members, and who holds and who waits for each shard.

use std::collections::BTreeMap;

use super::plan::Plan;
use super::{MEMBERS, PLAN, PLANNER, SHARDS, next};
use crate::blocking::also_blocking;
use crate::data::{Tree, observe_tree};
use crate::error::Error;
use crate::lock::{Participant, ParticipantKind};
use crate::locker::Locker;
use crate::queue::Kind;
use crate::queue::node::Node;
use crate::session::path;

/// A group of [`Shards`](super::Shards), as [`Locker::shard_report`] has found it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ShardReport {
    /// How many shards it has.
    pub count: u32,
    /// Its members, and then whoever else still holds a shard.
    pub members: Vec<ShardMember>,
    /// The shards whose holders are to hand them over.
    pub moving: Vec<u32>,
    /// The shards that nobody holds.
    pub unowned: Vec<u32>,
}

/// One line of a [`ShardReport`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ShardMember {
    /// Its data, with invalid UTF-8 replaced. It comes from another process: escape it before it goes to a terminal.
    pub identity: String,
    /// The session that owns its nodes. A report cannot tell the holds of two members with one session apart.
    pub session_id: i64,
    /// Whether it is the planner.
    pub plans: bool,
    /// Whether it holds shards but is no member, as when it has announced that it leaves.
    pub leaving: bool,
    /// The shards that the plan gives it.
    pub planned: Vec<u32>,
    /// The shards that it holds.
    pub held: Vec<u32>,
}

also_blocking!(
    /// For an operator's view of shards.
    impl Locker {
        /// The group of [`shards`](Self::shards) at `path`, whatever its count. `None` if there is none. Cancel safe.
        ///
        /// # Errors
        ///
        /// [`Error::BadData`] if its plan is unreadable, and those of [`participants`](Self::participants).
        pub async fn shard_report(&self, path: &str) -> Result<Option<ShardReport>, Error> {
            let names = match self.children(path).await {
                Err(Error::NoNode { .. }) => return Ok(None),
                names => names?,
            };
            let has = |child: &str| names.iter().any(|name| name == child);
            if path == "/" || !has(PLAN) || !has(MEMBERS) {
                return Ok(None);
            }
            let (tree, node) = (read(self, path).await?, path::join(path, PLAN));
            match tree.get(&node).map(|data| Plan::parse(&node, data)) {
                // Anyone's nodes can have those two names.
                Some(Err(_)) if !has(PLANNER) => Ok(None),
                plan => Ok(plan.transpose()?.map(|plan| describe(&tree, path, plan))),
            }
        }
    }
);

/// All the nodes of the group at `root`.
pub(super) async fn read(locker: &Locker, root: &str) -> Result<Tree, Error> {
    let (session, mut trees) = (&locker.queues.session, observe_tree(&locker.queues, root.into()));
    // A large group takes dozens of round trips, and each answer gets it further.
    let tree = session.while_advancing(next(&mut trees), || Some(session.clock.now())).await;
    legible(tree.map_err(|waited| session.unreachable(root, waited))??, root)
}

/// Fails if a node of the group at `root` may not be read. Other nodes there do not matter.
pub(super) fn legible(tree: Tree, root: &str) -> Result<Tree, Error> {
    let ours = [PLAN, PLANNER, MEMBERS, SHARDS].map(|name| path::join(root, name));
    tree.needing(|node| ours.iter().any(|own| node == own || path::is_below(node, own)))
}

pub(super) fn path_of(root: &str, shard: u32) -> String {
    format!("{root}/{SHARDS}/{shard}")
}

/// The holder of the lock at `lock`, and then its waiters.
pub(super) fn queue<'a>(tree: &'a Tree, lock: &'a str) -> impl Iterator<Item = Participant> + 'a {
    let mut nodes = Vec::from_iter(tree.children(lock).filter_map(|name| Some((Node::parse(name)?, name))));
    nodes.retain(|(node, _)| node.kind != Kind::Stranger);
    nodes.sort_unstable();
    let participants =
        nodes.into_iter().filter_map(|(node, name)| tree.participant(path::join(lock, name), node.kind.into()));
    participants.enumerate().map(|(place, participant)| Participant { holds: place == 0, ..participant })
}

fn describe(tree: &Tree, root: &str, mut plan: Plan) -> ShardReport {
    let mut planner = queue(tree, &path::join(root, PLANNER)).next().map(|planner| planner.session_id);
    let mut line = |node: Participant, planned: Option<Vec<u32>>| ShardMember {
        identity: String::from_utf8_lossy(&node.data).into(),
        session_id: node.session_id,
        plans: planner.take_if(|planner| *planner == node.session_id).is_some(),
        leaving: planned.is_none(),
        planned: planned.unwrap_or_default(),
        held: Vec::new(),
    };
    let parent = path::join(root, MEMBERS);
    let mut members = Vec::new();
    for name in tree.children(&parent).filter(|name| uuid::Uuid::try_parse(name).is_ok()) {
        let presence = tree.participant(path::join(&parent, name), ParticipantKind::Unknown);
        members.extend(presence.map(|node| line(node, Some(plan.shares.remove(name).unwrap_or_default()))));
    }
    members.sort_by(|a, b| a.identity.cmp(&b.identity));

    let (mut by_session, mut by_shard) = (BTreeMap::new(), BTreeMap::new());
    for (index, member) in members.iter().enumerate() {
        by_session.insert(member.session_id, index);
        by_shard.extend(member.planned.iter().map(|shard| (*shard, index)));
    }
    let (mut moving, mut unowned) = (Vec::new(), Vec::new());
    for shard in 0..plan.count {
        let lock = path_of(root, shard);
        let mut queue = queue(tree, &lock);
        let Some(holder) = queue.next() else {
            unowned.push(shard);
            continue;
        };
        let as_planned = by_shard.get(&shard).copied().filter(|index| members[*index].session_id == holder.session_id);
        moving.extend((as_planned.is_none() || queue.next().is_some()).then_some(shard));
        let index = as_planned.unwrap_or_else(|| {
            *by_session.entry(holder.session_id).or_insert_with(|| {
                members.push(line(holder, None));
                members.len() - 1
            })
        });
        members[index].held.push(shard);
    }
    ShardReport { count: plan.count, members, moving, unowned }
}
