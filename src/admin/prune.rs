//! Deleting the locker nodes that nobody uses any more.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::rc::Rc;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};

use super::walk::Walk;
use crate::error::Error;
use crate::session::{Acl, Fault, Link, MultiFault, Op, Permissions, Session, Stat, batches, path};

/// How many batches of deletes are under way at a time.
const IN_FLIGHT: usize = 16;

/// What [`Locker::find_unused`](crate::Locker::find_unused) has found.
#[derive(Clone)]
pub struct Unused {
    /// Sorted by path.
    nodes: Vec<(String, Stat)>,
    /// How many of the [`paths`](Self::paths) are not open to everyone. The next contender makes such a node
    /// with the ACL that its own settings give, and not with the parent's.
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

/// Whether it has had children, and now has neither those nor data.
fn is_unused(stat: &Stat) -> bool {
    stat.cversion != 0 && stat.num_children == 0 && stat.data_length == 0
}

fn parent_of(path: &str) -> &str {
    path::parent(path).unwrap_or("/")
}

pub(crate) async fn find_unused(
    session: &Session,
    root: &str,
    mut progress: impl FnMut(usize),
) -> Result<Unused, Error> {
    let (mut walk, mut nodes, mut with_own_acl, mut seen) = (Walk::new(session, root)?, Vec::new(), Vec::new(), 0);
    let mut protected = 0;
    while let Some(batch) = walk.next().await? {
        batch.iter().for_each(|(path, names)| walk.descend(path, names));
        let leaves = || batch.iter().filter(|(path, names)| names.is_empty() && path != root).map(|(path, _)| path);
        let acls = acls(session, root, leaves().flat_map(|leaf| [leaf, parent_of(leaf)])).await?;
        for leaf in leaves() {
            let acl = |path: &str| acls[path].as_ref().map_err(|fault| fault.clone().at("read the ACL of", path));
            match (acl(leaf), acl(parent_of(leaf))) {
                (Ok(Some((own, stat))), Ok(Some((parents, _)))) if is_unused(stat) => {
                    if own.len() == parents.len() && own.iter().all(|entry| parents.contains(entry)) {
                        nodes.push((leaf.clone(), *stat));
                        protected += usize::from(!own.contains(&Acl::anyone(Permissions::ALL)));
                    } else {
                        with_own_acl.push(leaf.clone());
                    }
                }
                (Err(error), _) | (_, Err(error)) => skip(&mut walk.skipped, error),
                _ => {}
            }
        }
        seen += batch.len();
        progress(seen);
    }
    nodes.sort_by(|(a, _), (b, _)| a.cmp(b));
    with_own_acl.sort();
    Ok(Unused { nodes, protected, with_own_acl, skipped: walk.skipped })
}

/// Siblings are refused for the same reason, one after the other.
fn skip(skipped: &mut Vec<Error>, error: Error) {
    if skipped.last() != Some(&error) {
        skipped.push(error);
    }
}

type Acls = BTreeMap<String, Result<Option<(Vec<Acl>, Stat)>, Fault>>;

/// No request reads several ACLs, so these are only sent together.
async fn acls(session: &Session, root: &str, paths: impl Iterator<Item = &str>) -> Result<Acls, Error> {
    let paths = BTreeSet::from_iter(paths.map(String::from));
    let read = move |link: Rc<Link>| {
        let paths = paths.clone();
        async move {
            let acls = join_all(paths.iter().map(|path| link.acl(path))).await;
            Ok(paths.into_iter().zip(acls).collect())
        }
    };
    session.ask(root, read).await
}

pub(crate) async fn prune(
    session: &Session,
    unused: &mut Unused,
    mut progress: impl FnMut(usize),
) -> Result<usize, Error> {
    let size = |(path, _): &(String, _)| {
        Op::Delete { path: [&session.servers.chroot, &**path].concat(), version: None }.size(&session.config)
    };
    let mut outcomes = stream::iter(Vec::from_iter(batches(&unused.nodes, size).map(Vec::from)))
        .map(|batch| delete_batch(session, batch))
        .buffered(IN_FLIGHT);
    let mut deleted = 0;
    while let Some(outcome) = outcomes.next().await {
        let (count, refusals) = outcome?;
        refusals.into_iter().for_each(|error| skip(&mut unused.skipped, error));
        deleted += count;
        progress(deleted);
    }
    Ok(deleted)
}

/// Returns how many it has deleted, and why others were refused. One that is in use again just stays.
async fn delete_batch(session: &Session, mut nodes: Vec<(String, Stat)>) -> Result<(usize, Vec<Error>), Error> {
    let (mut deleted, mut refusals, mut in_doubt) = (0, Vec::new(), false);
    while let Some((first, _)) = nodes.first() {
        let theirs = nodes.clone();
        let Try { sent, gone, outcome } = session.ask(first, move |link| try_once(link, theirs.clone())).await?;
        (deleted, nodes) = (deleted + if in_doubt { gone } else { 0 }, sent);
        let Err(MultiFault { step, fault }) = outcome else { return Ok((deleted + nodes.len(), refusals)) };
        in_doubt = fault == Fault::Unknown;
        match (step.filter(|step| *step < nodes.len()), fault) {
            (_, Fault::Unknown) => {}
            (Some(step), Fault::NoNode | Fault::NotEmpty | Fault::BadVersion) => drop(nodes.remove(step)),
            (step, fault) => {
                let parent = parent_of(&nodes[step.unwrap_or(0)].0).to_owned();
                nodes.retain(|(path, _)| parent_of(path) != parent);
                refusals.push(fault.at("delete nodes under", &parent));
            }
        }
    }
    Ok((deleted, refusals))
}

struct Try {
    sent: Vec<(String, Stat)>,
    /// How many had gone before it.
    gone: usize,
    outcome: Result<(), MultiFault>,
}

/// Reads first, since a version does not tell a node from a later one of that name, nor show a new ACL.
async fn try_once(link: Rc<Link>, nodes: Vec<(String, Stat)>) -> Result<Try, Error> {
    let paths = Vec::from_iter(nodes.iter().map(|(path, _)| path.clone()));
    let read = async || link.data_of_each(&paths).await.map_err(|fault| fault.at("read", &paths[0]));
    let found = link.synced(&paths[0], read).await?;
    let gone = found.iter().filter(|node| **node == Ok(None)).count();
    let same =
        |old: &Stat, new: &Stat| (old.czxid, old.version, old.aversion) == (new.czxid, new.version, new.aversion);
    let unchanged = |((_, old), node): &((_, Stat), Result<Option<(_, Stat)>, _>)| matches!(node, Ok(Some((_, new))) if same(old, new) && is_unused(new));
    let sent = Vec::from_iter(nodes.into_iter().zip(found).filter(unchanged).map(|(node, _)| node));
    let deletes = sent.iter().map(|(path, stat)| Op::Delete { path: path.clone(), version: Some(stat.version) });
    let outcome = link.multi(&Vec::from_iter(deletes)).await.map(drop);
    Ok(Try { sent, gone, outcome })
}
