//! Reading idle locker nodes before their removal, in few requests.
//!
//! No request reads several ACLs, and one for each node costs as much as all the rest of a new key. But one request
//! reads many `Stat`s. If a node's `czxid` is that of one of our guesses and its `aversion` is 0, we know its ACL.
//!
//! Such a read also fetches the nodes' data. So it is made only while the nodes turn out to be ours, and have none.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, VecDeque};

use futures_util::future::join;

use super::{Acls, Link, is_marked};
use crate::session::{Acl, Stat, path};

/// More than there are idle locker nodes.
const MOST_GUESSES: usize = 16_384;
/// Fewer nodes than this are read one by one. They are often parents, which say nothing of the keys.
const FEWEST: usize = 8;

#[derive(Default)]
pub(super) struct OwnNodes {
    /// The zxids at which our guesses have made marked and open nodes, in order.
    zxids: RefCell<VecDeque<i64>>,
    /// How many connections had ended then. Servers that were restored hand out the same zxids again.
    since: Cell<u64>,
    /// Whether all the nodes of the last batch were such.
    are_likely: Cell<bool>,
}

impl Link {
    /// A guess that was sent when [`disconnects`](Self::disconnects) was `since` has made marked nodes at `zxid`.
    pub(super) fn note_own_nodes(&self, since: u64, zxid: i64) {
        let mut zxids = self.own_nodes.zxids.borrow_mut();
        if since == self.disconnects() && self.config.parent_acl == [Acl::open()] {
            if self.own_nodes.since.replace(since) != since {
                zxids.clear();
            } else if zxids.len() == MOST_GUESSES {
                zxids.pop_front();
            }
            let place = zxids.partition_point(|earlier| *earlier < zxid);
            zxids.insert(place, zxid);
        }
    }

    fn is_own(&self, stat: &Stat) -> bool {
        let OwnNodes { zxids, since, .. } = &self.own_nodes;
        let is_untouched = is_marked(stat) && stat.aversion == 0;
        is_untouched && since.get() == self.disconnects() && zxids.borrow().binary_search(&stat.czxid).is_ok()
    }

    /// As [`acls`](Self::acls), for `paths` and their parents. It may leave some of `paths` out, but not if it is
    /// next asked for only those.
    pub(crate) async fn idle_nodes<'a>(&self, paths: &[&'a str]) -> Acls<'a> {
        let parents = BTreeSet::from_iter(paths.iter().map(|path| path::parent_or_root(path)));
        let is_batch = paths.len() >= FEWEST;
        let nodes = if is_batch && self.own_nodes.are_likely.get() {
            let names = Vec::from_iter(paths.iter().map(|path| path.to_string()));
            let read = async || self.data_of_each(&names).await.map_err(|fault| fault.at("read", paths[0]));
            let (mut nodes, found) = join(self.acls(parents), self.synced("/", read)).await;
            for (path, node) in paths.iter().zip(found.unwrap_or_default()) {
                let own = node.ok().flatten().filter(|(_, stat)| self.is_own(stat));
                nodes.extend(own.map(|(_, stat)| (*path, Ok(Some((vec![Acl::open()], stat))))));
            }
            nodes
        } else {
            self.acls(parents.into_iter().chain(paths.iter().copied()).collect()).await
        };
        if is_batch {
            let is_own = |path| matches!(nodes.get(path), Some(Ok(Some((_, stat)))) if self.is_own(stat));
            self.own_nodes.are_likely.set(paths.iter().copied().all(is_own));
        }
        nodes
    }
}
