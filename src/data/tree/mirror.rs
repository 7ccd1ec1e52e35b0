//! Bringing a copy of a tree up to date: all of it, or the nodes that are known to have changed.
//!
//! This runs on the session thread and shares the connection with the heartbeats. So it reads a
//! little at a time, and never works for long without letting other tasks run.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::sync::Arc;

use futures_util::future::join_all;
use tokio::task::yield_now;

use super::snapshot::{Changes, Node, Nodes, TreeChange, Unreadable};
use crate::data::Stat;
use crate::error::Error;
use crate::session::{Contents, Fault, Link, path};

const MOST_NODES: usize = 1_000_000;
/// Of paths and data.
const MOST_BYTES: usize = 256 << 20;

/// How many bytes of data should be on their way at a time.
const BYTES_PER_READ: usize = 512 << 10;
/// How many nodes are read at a time, at first and at most.
const FIRST_READ: usize = 8;
const LONGEST_READ: usize = 1024;
/// Before a batch is read, one node in this many is asked for its size.
const SAMPLE: usize = 32;
/// How many names should be on their way at a time. The children of one node cannot be listed in parts.
const NAMES_PER_READ: usize = 8192;
/// How many nodes are handled in memory between two yields.
const NODES_PER_YIELD: usize = 1024;

/// A tree, and how it differs from the one that it was made from. After an error, discard it.
pub(super) struct Mirror {
    pub(super) root: Arc<str>,
    pub(super) nodes: Nodes,
    pub(super) unreadable: Unreadable,
    pub(super) changes: Changes,
    bytes: usize,
}

impl Mirror {
    pub(super) fn new(root: Arc<str>) -> Self {
        let (nodes, unreadable, changes) = Default::default();
        Self { root, nodes, unreadable, changes, bytes: 0 }
    }

    /// Reads the whole tree, a level at a time. What has not changed shares its data with this one.
    pub(super) async fn reloaded(&self, link: &Link) -> Result<Self, Error> {
        let (mut new, mut kept) = (Self::new(self.root.clone()), 0);
        let mut level = vec![self.root.to_string()];
        while !level.is_empty() {
            let (mut reader, mut parents, mut unread) = (Reader::new(link, &level), Vec::new(), level.len());
            while let Some(batch) = reader.next().await? {
                for (path, node) in batch {
                    unread -= 1;
                    let Found::Node(node) = node else {
                        if let Found::Unreadable = node {
                            new.hide(path)?;
                        }
                        continue;
                    };
                    if let Ok(children @ 1..) = usize::try_from(node.1.num_children) {
                        unread += children;
                        parents.push((path.to_owned(), children));
                    }
                    kept += usize::from(new.put(path, node, self.nodes.get_key_value(path)));
                }
                new.check_size(unread)?;
            }
            level = list(link, &parents).await?;
        }
        if kept < self.nodes.size() {
            for (index, path) in self.nodes.keys().enumerate() {
                if !new.nodes.contains_key(path) {
                    new.changes.add(path.clone(), TreeChange::Deleted);
                }
                pace(index).await;
            }
        }
        Ok(new)
    }

    /// Reads `paths` again. The caller has to do the same for any node that has changed since they were named.
    pub(super) async fn refreshed(&self, link: &Link, paths: BTreeSet<String>) -> Result<Self, Error> {
        let (nodes, unreadable) = (self.nodes.clone(), self.unreadable.clone());
        let mut new = Self { nodes, unreadable, bytes: self.bytes, ..Self::new(self.root.clone()) };
        let paths = Vec::from_iter(paths);
        let mut reader = Reader::new(link, &paths);
        while let Some(batch) = reader.next().await? {
            for (path, node) in batch {
                // A node whose parent we lack was made after `paths` were named, and so comes up again.
                let attached = *path == *self.root || new.nodes.contains_key(path::parent_or_root(path));
                match node {
                    // No event has named the nodes below it.
                    Found::Node((_, stat)) if stat.num_children > 0 && new.unreadable.contains(path) => {
                        return self.reloaded(link).await;
                    }
                    Found::Node(node) if attached => {
                        let old = new.take(path);
                        new.put(path, node, old.as_ref().map(|(path, old)| (path, old)));
                    }
                    Found::Unreadable if attached && !new.unreadable.contains(path) => {
                        new.remove(path).await;
                        new.hide(path)?;
                    }
                    Found::Missing => new.remove(path).await,
                    Found::Node(_) | Found::Unreadable => {}
                }
            }
            new.check_size(0)?;
        }
        Ok(new)
    }

    /// Adds a node that was `old` before. Returns whether there was such a one.
    fn put(&mut self, path: &str, (data, stat): Contents, old: Option<(&Arc<str>, &Node)>) -> bool {
        let created = stat.ctime;
        let (stat, key) = (Stat::new(&stat), old.map_or_else(|| path.into(), |(key, _)| key.clone()));
        self.bytes += path.len() + data.len();
        let node = match old {
            // Servers that were filled anew can have other data at the same zxids.
            Some((_, old)) if old.1 == stat && *old.0 == *data => old.clone(),
            _ => {
                self.changes.add(key.clone(), old.map_or(TreeChange::Created, |_| TreeChange::Updated));
                (data.into(), stat, created)
            }
        };
        self.nodes.insert_mut(key, node);
        old.is_some()
    }

    /// Notes that a node which is not in the tree may not be read. Without its root there is no tree.
    fn hide(&mut self, path: &str) -> Result<(), Error> {
        self.unreadable.insert_mut(path.into());
        self.bytes += path.len();
        if *path == *self.root { Err(Fault::NoAuth.at("read", path)) } else { Ok(()) }
    }

    fn take(&mut self, path: &str) -> Option<(Arc<str>, Node)> {
        if self.unreadable.remove_mut(path) {
            self.bytes -= path.len();
        }
        let (key, node) = self.nodes.get_key_value(path).map(|(key, node)| (key.clone(), node.clone()))?;
        self.nodes.remove_mut(path);
        self.bytes -= path.len() + node.0.len();
        Some((key, node))
    }

    /// Removes a node and all below it.
    async fn remove(&mut self, path: &str) {
        let (nodes, unreadable, prefix) = (self.nodes.clone(), self.unreadable.clone(), path::join(path, ""));
        let (after, is_below) =
            ((Bound::Included(&*prefix), Bound::Unbounded), |path: &&Arc<str>| path.starts_with(&prefix));
        let below = nodes.range::<str, _>(after).map(|(path, _)| path).take_while(is_below);
        let below = below.chain(unreadable.range::<str, _>(after).take_while(is_below));
        for (index, path) in below.map(|path| &**path).chain([path]).enumerate() {
            if let Some((key, _)) = self.take(path) {
                self.changes.add(key, TreeChange::Deleted);
            }
            pace(index).await;
        }
    }

    /// `unread` more nodes are known to exist.
    fn check_size(&self, unread: usize) -> Result<(), Error> {
        let limit = if self.nodes.size() + self.unreadable.size() + unread > MOST_NODES {
            format!("{MOST_NODES} nodes")
        } else if self.bytes > MOST_BYTES {
            format!("{} MiB of paths and data", MOST_BYTES >> 20)
        } else {
            return Ok(());
        };
        let cause = format!("a tree that is observed may have at most {limit}; observe smaller parts of it");
        Err(Error::limit(&self.root, cause))
    }
}

async fn pace(index: usize) {
    if index % NODES_PER_YIELD == NODES_PER_YIELD - 1 {
        yield_now().await;
    }
}

enum Found {
    Node(Contents),
    Missing,
    Unreadable,
}

/// Reads nodes in batches that grow while the nodes are small.
struct Reader<'a> {
    link: &'a Link,
    unread: &'a [String],
    batch: usize,
}

impl<'a> Reader<'a> {
    fn new(link: &'a Link, unread: &'a [String]) -> Self {
        Self { link, unread, batch: FIRST_READ }
    }

    /// How many of `paths` to read at once. Large nodes may follow small ones, and a reply cannot be interrupted.
    async fn fitting(&self, paths: &[String]) -> usize {
        let sampled = paths.iter().step_by(SAMPLE).filter(|_| paths.len() > 1);
        let mut room = BYTES_PER_READ;
        for (index, stat) in join_all(sampled.map(|path| self.link.stat(path))).await.into_iter().enumerate() {
            let size = stat.ok().flatten().map_or(0, |stat| stat.data_length.max(0) as usize);
            match room.checked_sub(size.saturating_mul(SAMPLE)) {
                Some(left) => room = left,
                None => return (index * SAMPLE + room / size).clamp(1, paths.len()),
            }
        }
        paths.len()
    }

    async fn next(&mut self) -> Result<Option<Vec<(&'a str, Found)>>, Error> {
        let paths;
        let count = self.fitting(&self.unread[..self.batch.min(self.unread.len())]).await;
        (paths, self.unread) = self.unread.split_at(count);
        let Some(first) = paths.first() else { return Ok(None) };
        let nodes = self.link.data_of_each(paths).await.map_err(|fault| fault.at("read", first))?;
        let bytes: usize = nodes.iter().flatten().flatten().map(|(data, _)| data.len()).sum();
        let fitting = BYTES_PER_READ * paths.len() / bytes.max(1);
        self.batch = fitting.min(self.batch * 4).clamp(1, LONGEST_READ);
        let name = |(path, node): (&'a String, Result<Option<Contents>, Fault>)| match node {
            Ok(node) => Ok((&**path, node.map_or(Found::Missing, Found::Node))),
            Err(Fault::NoAuth) => Ok((&**path, Found::Unreadable)),
            Err(fault) => Err(fault.at("read", path)),
        };
        paths.iter().zip(nodes).map(name).collect::<Result<_, _>>().map(Some)
    }
}

/// The paths of the children of `parents`, each of which comes with the number that it last had.
async fn list(link: &Link, mut parents: &[(String, usize)]) -> Result<Vec<String>, Error> {
    let mut children = Vec::new();
    while let Some((first, _)) = parents.first() {
        let (mut paths, mut names) = (Vec::new(), 0);
        while names < NAMES_PER_READ
            && paths.len() < LONGEST_READ
            && let Some((path, count)) = parents.split_off_first()
        {
            paths.push(path.clone());
            names += count;
        }
        let listings = link.children_of_each(&paths).await.map_err(|fault| fault.at("list", first))?;
        for (parent, listing) in paths.iter().zip(listings) {
            for name in listing.map_err(|fault| fault.at("list", parent))?.unwrap_or_default() {
                children.push(path::join(parent, &name));
                pace(children.len()).await;
            }
        }
    }
    Ok(children)
}
