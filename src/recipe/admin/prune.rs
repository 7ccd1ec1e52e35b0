//! Deleting the nodes that were found unused.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::rc::Rc;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};

use super::Unused;
use super::walk::skip;
use crate::error::Error;
use crate::queue::sweep::rules::{batches, children_gone};
use crate::session::{Fault, Link, Session, Stat, path};

/// How many batches of deletes are under way at a time.
const IN_FLIGHT: usize = 16;

type Node = (String, Stat);

pub(crate) async fn prune(
    session: &Session,
    unused: &mut Unused,
    mut progress: impl FnMut(usize),
) -> Result<usize, Error> {
    let is_found = |path: &&str| unused.nodes.binary_search_by(|(found, _)| found.as_str().cmp(path)).is_ok();
    let staying = BTreeSet::from_iter(unused.paths().map(path::parent_or_root).filter(|parent| !is_found(parent)));
    for parents in batches(&session.servers.chroot, &Vec::from_iter(staying), |path| path) {
        unmark(session, parents.iter().map(|path| path.to_string()).collect()).await?;
    }

    let (mut nodes, mut deleted) = (Vec::from_iter(&unused.nodes), 0);
    nodes.sort_by_key(|(path, _)| Reverse(path::depth(path)));
    for level in nodes.chunk_by(|(a, _), (b, _)| path::depth(a) == path::depth(b)) {
        let batches = batches(&session.servers.chroot, level, |(path, _)| path);
        let batches = Vec::from_iter(batches.map(|batch| Vec::from_iter(batch.iter().copied().cloned())));
        let mut outcomes = stream::iter(batches).map(|batch| delete_batch(session, batch)).buffered(IN_FLIGHT);
        while let Some(outcome) = outcomes.next().await {
            let (count, refusals) = outcome?;
            refusals.into_iter().for_each(|error| skip(&mut unused.skipped, error));
            deleted += count;
            progress(deleted);
        }
    }
    Ok(deleted)
}

/// For parents that lose children and stay. Once such a one is empty, a later run would take it for a locker node.
async fn unmark(session: &Session, parents: Vec<String>) -> Result<(), Error> {
    let Some(first) = parents.first().cloned() else { return Ok(()) };
    let unmark = move |link: Rc<Link>| async move { Ok(join_all(parents.iter().map(|path| link.unmark(path))).await) };
    session.ask(&first, unmark).await.map(drop)
}

/// Returns how many it has deleted, and why others were refused. One that is in use again just stays.
async fn delete_batch(session: &Session, mut nodes: Vec<Node>) -> Result<(usize, Vec<Error>), Error> {
    let (mut deleted, mut refusals, mut staying, mut in_doubt) = (0, Vec::new(), Vec::new(), false);
    while let Some((first, _)) = nodes.first() {
        let theirs = nodes.clone();
        let outcomes = session.ask(first, move |link| try_once(link, theirs)).await?;
        for ((path, stat), outcome) in std::mem::take(&mut nodes).into_iter().zip(outcomes) {
            match outcome {
                Ok(()) => deleted += 1,
                Err(Fault::NoNode) => deleted += usize::from(in_doubt),
                Err(Fault::Unknown | Fault::Unwanted) => nodes.push((path, stat)),
                Err(Fault::NotEmpty | Fault::BadVersion) => staying.extend((stat.num_children > 0).then_some(path)),
                Err(fault) => refusals.push(fault.at("delete nodes under", path::parent_or_root(&path))),
            }
        }
        in_doubt = true;
    }
    unmark(session, staying).await.map(|()| (deleted, refusals))
}

/// Reads first, since a version does not tell a node from a later one of that name, nor show a new ACL.
async fn try_once(link: Rc<Link>, nodes: Vec<Node>) -> Result<Vec<Result<(), Fault>>, Error> {
    let (paths, since) = (Vec::from_iter(nodes.iter().map(|(path, _)| path.clone())), link.disconnects());
    let read = async || link.data_of_each(&paths).await.map_err(|fault| fault.at("read", &paths[0]));
    let found = link.synced(&paths[0], read).await?;
    let checks = Vec::from_iter(nodes.iter().zip(found).map(|((_, old), node)| {
        let (_, new) = node?.ok_or(Fault::NoNode)?;
        let same = (old.czxid, old.version, old.aversion) == (new.czxid, new.version, new.aversion);
        // A parent must have had no children since, besides those that were found unused.
        let accounted =
            old.num_children == 0 || children_gone(&new) == children_gone(old) + i64::from(old.num_children);
        mark!("a node is used after it was found unused", !same || !accounted || new.num_children > 0);
        if same && accounted && new.num_children == 0 { Ok(()) } else { Err(Fault::BadVersion) }
    }));
    let unchanged = nodes.iter().zip(&checks).filter(|(_, check)| check.is_ok());
    let doomed = Vec::from_iter(unchanged.map(|((path, stat), _)| (path.as_str(), stat.version)));
    let mut outcomes = link.delete_each(since, &doomed).await.into_iter();
    Ok(checks.into_iter().map(|check| check.and_then(|()| outcomes.next().unwrap_or(Ok(())))).collect())
}
