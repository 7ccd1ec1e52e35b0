//! A tree as its reader sees it. No I/O.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;
use std::ops::Bound;
use std::sync::Arc;

use rpds::{RedBlackTreeMapSync, RedBlackTreeSetSync};

use crate::data::Stat;
use crate::error::Error;
use crate::lock::{Participant, ParticipantKind};
use crate::session::{Fault, path};

/// A node's data, its versions, and when it was created, in milliseconds since 1970.
pub(super) type Node = (Arc<[u8]>, Stat, i64);

/// By path. A copy shares all its memory with the original, and a change copies only a few entries.
pub(super) type Nodes = RedBlackTreeMapSync<Arc<str>, Node>;

/// The paths of the nodes that may not be read. Each has its parent among the [`Nodes`].
pub(super) type Unreadable = RedBlackTreeSetSync<Arc<str>>;

/// A node and all below it, as [`Locker::observe_tree`](crate::Locker::observe_tree) knew them at one time.
///
/// It never changes. Cloning it copies no node, and the trees of one stream share what they have in
/// common. All paths are full paths, relative to the chroot.
#[derive(Clone)]
pub struct Tree {
    pub(super) nodes: Nodes,
    pub(super) unreadable: Unreadable,
    pub(super) changes: Arc<Changes>,
}

/// How a node differs from the reader's previous [`Tree`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum TreeChange {
    /// It was not in that tree.
    Created,
    /// Its data has been set, or it has been deleted and made again.
    Updated,
    /// It is not in this tree: it has gone, or it or a node above it has become [unreadable](Tree::unreadable).
    Deleted,
}

impl Tree {
    /// The data of the node at `path`.
    pub fn get(&self, path: &str) -> Option<&[u8]> {
        self.node(path).map(|(data, _)| data)
    }

    /// What the server records about the node at `path`.
    pub fn stat(&self, path: &str) -> Option<Stat> {
        self.node(path).map(|(_, stat)| stat)
    }

    pub(crate) fn node(&self, path: &str) -> Option<(&[u8], Stat)> {
        self.nodes.get(path).map(|(data, stat, _)| (&**data, *stat))
    }

    /// The node at `path`, as a contender that waits.
    pub(crate) fn participant(&self, path: String, kind: ParticipantKind) -> Option<Participant> {
        let (data, stat, created) = self.nodes.get(&*path)?;
        Some(Participant::of(path, kind, data, *stat, *created))
    }

    /// The nodes that the locker may not read, sorted by path. The tree lacks them, and all that is below them.
    pub fn unreadable(&self) -> impl Iterator<Item = &str> {
        self.unreadable.iter().map(|path| &**path)
    }

    /// Fails if a node that `matters` is unreadable, for a reader to whom the rest would give a wrong answer.
    pub(crate) fn needing(self, matters: impl Fn(&str) -> bool) -> Result<Self, Error> {
        let refusal = self.unreadable().find(|path| matters(path)).map(|path| Fault::NoAuth.at("read", path));
        refusal.map_or(Ok(self), Err)
    }

    /// The names of a node's children, sorted.
    pub fn children<'a>(&'a self, path: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        let prefix = path::join(path, "");
        let mut from = Bound::Excluded(prefix.clone());
        std::iter::from_fn(move || {
            loop {
                let rest = (from.as_ref().map(String::as_str), Bound::Unbounded);
                let (next, _) = self.nodes.range::<str, _>(rest).next()?;
                let below = next.strip_prefix(&prefix)?;
                match below.split_once('/') {
                    // '0' follows '/', so this passes all that is below that child.
                    Some((child, _)) => from = Bound::Included(format!("{prefix}{child}0")),
                    None => {
                        from = Bound::Excluded(next.to_string());
                        return Some(below);
                    }
                }
            }
        })
    }

    /// Each node's path and data, sorted by path. So a parent comes before its children.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.nodes.iter().map(|(path, (data, ..))| (&**path, &**data))
    }

    /// The nodes that differ from the previous tree that this stream gave, sorted by path. In the first
    /// tree, every node counts as created.
    pub fn changes(&self) -> impl Iterator<Item = (&str, TreeChange)> {
        self.changes.0.iter().map(|(path, change)| (&**path, *change))
    }

    /// How many nodes it has, counting its root.
    pub fn len(&self) -> usize {
        self.nodes.size()
    }

    /// Whether its root does not exist.
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }
}

impl fmt::Debug for Tree {
    /// The data may be secret.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let root = self.nodes.first().map(|(path, _)| path);
        f.debug_struct("Tree")
            .field("root", &root)
            .field("nodes", &self.len())
            .field("unreadable", &self.unreadable.size())
            .field("changes", &self.changes.0.len())
            .finish()
    }
}

/// The difference between two trees. It names no path that is in neither, however often that came and went.
#[derive(Clone, Default)]
pub(super) struct Changes(BTreeMap<Arc<str>, TreeChange>);

impl Changes {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn add(&mut self, path: Arc<str>, change: TreeChange) {
        use TreeChange::*;
        match self.0.entry(path) {
            Entry::Vacant(entry) => _ = entry.insert(change),
            Entry::Occupied(mut entry) => match (*entry.get(), change) {
                (Created, Deleted) => _ = entry.remove(),
                (Created, _) => {}
                (_, Deleted) => _ = entry.insert(Deleted),
                _ => _ = entry.insert(Updated),
            },
        }
    }

    /// What it takes to get from no tree to `nodes`.
    pub(super) fn creating(nodes: &Nodes) -> Self {
        Self(nodes.keys().map(|path| (path.clone(), TreeChange::Created)).collect())
    }

    /// Readers that are up to date share `later`, and copy nothing.
    pub(super) fn append(self: &mut Arc<Self>, later: &Arc<Self>) {
        if self.is_empty() {
            *self = later.clone();
        } else {
            later.0.iter().for_each(|(path, change)| Arc::make_mut(self).add(path.clone(), *change));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn children_are_found_among_names_that_sort_between_a_node_and_its_descendants() {
        let node = (Arc::from([]), Stat { version: 0, czxid: 0, mzxid: 0, ephemeral_owner: None }, 0);
        let paths = ["/", "/a", "/a-b", "/a-b/x", "/a.", "/a/x", "/a/x/y", "/a/x0", "/a/z", "/a0", "/b"];
        let nodes = paths.iter().map(|&path| (path.into(), node.clone())).collect();
        let tree = Tree { nodes, unreadable: Unreadable::default(), changes: Arc::default() };
        let children = |path| Vec::from_iter(tree.children(path));
        assert_eq!(children("/"), ["a", "a-b", "a.", "a0", "b"]);
        assert_eq!(children("/a"), ["x", "x0", "z"]);
        assert_eq!(children("/a/x"), ["y"]);
        assert!(children("/b").is_empty() && children("/missing").is_empty());
    }

    #[test]
    fn any_run_of_changes_adds_up_to_the_difference_of_its_ends() {
        use TreeChange::*;
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let before = random.bool();
            let (mut exists, mut changes) = (before, Arc::<Changes>::default());
            for _ in 0..random.usize(1..6) {
                let change = if !exists {
                    Created
                } else if random.bool() {
                    Updated
                } else {
                    Deleted
                };
                exists = change != Deleted;
                changes.append(&Changes([("/a".into(), change)].into()).into());
            }
            let expected = [[None, Some(Created)], [Some(Deleted), Some(Updated)]][before as usize][exists as usize];
            assert_eq!(changes.0.get("/a").copied(), expected);
        }
    }
}
