//! Finding the nodes that `prune` may delete: locker nodes that nobody uses, and cooldown stamps that have run out.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::rc::Rc;

use super::walk::{Walk, skip};
use crate::error::Error;
use crate::queue::sweep::rules::{children_gone, would_lose_no_acl};
use crate::queue::{PERMITS, Queues, TURNSTILE};
use crate::recipe::cooldown::Stamps;
use crate::session::{Acl, AclOf, Link, Session, Stat, is_marked, path};

/// What [`Locker::find_unused`](crate::Locker::find_unused) has found.
#[derive(Clone)]
pub struct Unused {
    /// Sorted by path. The children of each are among them.
    pub(super) nodes: Vec<(String, Stat)>,
    /// How many of the [`paths`](Self::paths) are not open to everyone. A zklock locker gives such a node the ACL of
    /// its parent again, but a client of another kind gives it the ACL of its own settings.
    pub protected: usize,
    /// Unused nodes that stay, since their ACL is not their parent's and would be lost.
    pub with_own_acl: Vec<String>,
    /// Why nodes were not looked at, or not deleted. That is usually [`Error::PermissionDenied`].
    pub skipped: Vec<Error>,
}

impl Unused {
    /// The nodes to delete, sorted.
    pub fn paths(&self) -> impl ExactSizeIterator<Item = &str> {
        self.nodes.iter().map(|(path, _)| path.as_str())
    }
}

impl fmt::Debug for Unused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Unused").field("nodes", &self.nodes.len()).finish_non_exhaustive()
    }
}

/// With `unmarked`, any emptied directory counts as a locker node.
pub(crate) async fn find_unused(
    queues: &Queues,
    root: &str,
    unmarked: bool,
    mut progress: impl FnMut(usize),
) -> Result<Unused, Error> {
    let (session, stamps) = (&queues.session, Stamps::new(queues));
    let (mut walk, stamps_root) = (Walk::new(session, root)?, stamps.path_of(root));
    if !path::is_below(&stamps_root, root) {
        walk.add(stamps_root.clone());
    }
    let mut unused = Unused { nodes: Vec::new(), protected: 0, with_own_acl: Vec::new(), skipped: Vec::new() };
    // How many children each parent has that are not known to be unused.
    let (mut in_use, mut semaphores, mut seen) = (HashMap::new(), Vec::new(), 0);
    while let Some(batch) = walk.next().await? {
        seen += batch.len();
        // Each with how many children it has. They are all unused.
        let mut candidates = BTreeMap::new();
        for (path, names) in batch {
            walk.descend(&path, &names);
            if names.len() == 2 && names.iter().all(|name| name == TURNSTILE || name == PERMITS) {
                semaphores.push(path.clone());
            }
            match names.len() {
                _ if path == root || path == stamps_root => {}
                0 => drop(candidates.insert(path, 0)),
                children => drop(in_use.insert(path, (children, children))),
            }
        }
        while !candidates.is_empty() {
            let acls = acls(session, root, candidates.keys()).await?;
            let spent = match stamps.spent(candidates.keys()).await {
                Err(error @ Error::PermissionDenied { .. }) => {
                    skip(&mut walk.skipped, error);
                    BTreeMap::new()
                }
                spent => spent?,
            };
            for (path, children) in std::mem::take(&mut candidates) {
                let parent = path::parent_or_root(&path);
                let is_unused = |stat: &Stat| {
                    let is_emptied = stat.cversion != 0 && children == 0 && stat.data_length == 0;
                    let is_ours = is_marked(stat) && (children == 0 || children_gone(stat) == 0);
                    stat.num_children as usize == children
                        && (is_ours || spent.get(&path) == Some(&stat.mzxid) || unmarked && is_emptied)
                };
                let acl = |path: &str| acls[path].as_ref().map_err(|fault| fault.clone().at("read the ACL of", path));
                match (acl(&path), acl(parent)) {
                    (Ok(Some((own, stat))), Ok(Some((above, _)))) if is_unused(stat) => {
                        if !would_lose_no_acl(own, stat, above) {
                            unused.with_own_acl.push(path);
                            continue;
                        }
                        if let Some((left, all)) = in_use.get_mut(parent) {
                            *left -= 1;
                            candidates.extend((*left == 0).then(|| (parent.to_owned(), *all)));
                        }
                        unused.protected += usize::from(!own.contains(&Acl::open()));
                        unused.nodes.push((path, *stat));
                    }
                    (Err(error), _) | (_, Err(error)) => skip(&mut walk.skipped, error),
                    _ => {}
                }
            }
        }
        progress(seen);
    }
    // A semaphore in use keeps its idle turnstile, so that all its nodes can go together later.
    semaphores.retain(|path| in_use.get(path).is_some_and(|(busy, _)| *busy > 0));
    let busy = BTreeSet::from_iter(semaphores.iter().map(String::as_str));
    unused.nodes.retain(|(path, _)| !busy.contains(path::parent_or_root(path)));
    unused.nodes.sort_by(|(a, _), (b, _)| a.cmp(b));
    unused.with_own_acl.sort();
    Ok(Unused { skipped: walk.skipped, ..unused })
}

/// Those of `paths` and of their parents.
async fn acls(
    session: &Session,
    root: &str,
    paths: impl Iterator<Item = &String>,
) -> Result<BTreeMap<String, AclOf>, Error> {
    let paths = BTreeSet::from_iter(paths.flat_map(|path| [path, path::parent_or_root(path)]).map(String::from));
    let read = move |link: Rc<Link>| async move {
        let acls = link.acls(paths.iter().map(String::as_str).collect()).await;
        Ok(acls.into_iter().map(|(path, acl)| (path.to_owned(), acl)).collect())
    };
    session.ask(root, read).await
}
