//! Finding the locks that are in use under a path.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use futures_util::{StreamExt, stream};

use super::walk::Walk;
use crate::error::Error;
use crate::lock::{Participant, ParticipantKind};
use crate::queue::node::Node;
use crate::queue::{PERMITS, TURNSTILE};
use crate::recipe::participants::everyone;
use crate::session::{Link, Session, path};

/// How many locks are read at a time.
const IN_FLIGHT: usize = 256;

/// What [`Locker::survey`](crate::Locker::survey) has found.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Survey {
    /// The participants of each lock that has any, by the lock's path.
    pub locks: BTreeMap<String, Vec<Participant>>,
    /// Why nodes were left out, with all that is below them. That is usually [`Error::PermissionDenied`].
    pub skipped: Vec<Error>,
}

pub(crate) async fn survey(session: &Session, root: &str) -> Result<Survey, Error> {
    let (mut walk, mut locks) = (Walk::new(session, root)?, BTreeMap::new());
    while let Some(nodes) = walk.next().await? {
        let visits = stream::iter(nodes).map(|(path, names)| visit(session, path, names));
        let mut visits = visits.buffer_unordered(IN_FLIGHT);
        while let Some(visit) = visits.next().await {
            match visit {
                Ok(Visit { path, participants, below }) => {
                    walk.descend(&path, below);
                    locks.extend((!participants.is_empty()).then_some((path, participants)));
                }
                Err(error @ Error::PermissionDenied { .. }) => walk.skipped.push(error),
                Err(error) => return Err(error),
            }
        }
    }
    Ok(Survey { locks, skipped: walk.skipped })
}

struct Visit {
    path: String,
    participants: Vec<Participant>,
    /// The names of the children that are not part of the lock here.
    below: Vec<String>,
}

/// It sends nothing unless the children's `names` could be those of a lock.
async fn visit(session: &Session, path: String, mut names: Vec<String>) -> Result<Visit, Error> {
    let promising =
        path.ends_with("/controller") || names.iter().any(|name| name == PERMITS || Node::parse(name).is_some());
    let theirs = path.clone();
    let read = move |link: Rc<Link>| async move { everyone(&link, &theirs).await };
    let participants = if promising && path != "/" { session.ask(&path, read).await? } else { Vec::new() };
    let mut own = HashSet::<_>::from_iter(participants.iter().map(|participant| path::name(&participant.node_path)));
    if participants.iter().any(|participant| participant.kind == ParticipantKind::Permit) {
        own.extend([PERMITS, TURNSTILE]);
    }
    names.retain(|name| !own.contains(name.as_str()));
    Ok(Visit { path, participants, below: names })
}
