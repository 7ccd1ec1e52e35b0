//! The cycles among some locks' participants, for an operator.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::rc::Rc;

use super::graph;
use super::notes::{Cycle, Notes};
use crate::error::{Blocker, Error, write_cycle};
use crate::lock::{Participant, ParticipantKind};
use crate::queue::Queues;
use crate::session::{Link, path};

/// Holders that wait for each other's locks. `Display` names each lock and holder, safely for a terminal.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Deadlock {
    /// Whether each member has said what it holds while it waits. Otherwise this shows only that their
    /// sessions wait for each other, and in a session one thread may hold while another waits.
    pub proven: bool,
    /// The holder of each lock waits for the next, and that of the last for the first.
    pub cycle: Vec<Blocker>,
}

impl fmt::Display for Deadlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.proven { "deadlock: " } else { "possible deadlock: " })?;
        write_cycle(&self.cycle, f)
    }
}

impl Queues {
    /// Where the notes are.
    pub(super) fn waits_path(&self) -> String {
        path::join(&self.bookkeeping, "waits")
    }

    pub(crate) async fn deadlocks(&self, participants: &[Participant]) -> Result<Vec<Deadlock>, Error> {
        if participants.iter().all(|participant| participant.holds) {
            return Ok(Vec::new());
        }
        let parent = self.waits_path();
        let read = move |link: Rc<Link>| async move {
            let cycles = async || {
                let mut notes = Notes::new(&link, &parent);
                match notes.refresh().await {
                    Err(Error::PermissionDenied { .. }) => Ok(Vec::new()),
                    outcome => outcome.and(notes.cycles().await),
                }
            };
            link.synced(&parent, cycles).await
        };
        let mut cycles = self.session.ask(&self.bookkeeping, read).await?;
        let nodes = BTreeSet::from_iter(participants.iter().map(|participant| &participant.node_path));
        cycles.retain(|cycle| cycle.blockers.iter().any(|blocker| nodes.contains(&blocker.node_path)));
        let explained = BTreeSet::from_iter(cycles.iter().flat_map(|cycle| &cycle.notes).map(|(_, note)| &note.waits));
        let possible = between_sessions(participants.iter().filter(|other| !explained.contains(&other.node_path)));
        let proven = cycles.into_iter().map(|Cycle { blockers, .. }| Deadlock { proven: true, cycle: blockers });
        Ok(proven.chain(possible).collect())
    }
}

fn between_sessions<'a>(participants: impl Iterator<Item = &'a Participant>) -> Vec<Deadlock> {
    let (holders, waiters): (Vec<_>, Vec<_>) =
        participants.filter(|other| other.kind != ParticipantKind::Permit).partition(|other| other.holds);
    let (mut vertices, mut by_lock) = (BTreeMap::new(), BTreeMap::<_, BTreeMap<_, _>>::new());
    for holder in holders {
        let next = vertices.len();
        let vertex = *vertices.entry(holder.session_id).or_insert(next);
        by_lock.entry(path::parent(&holder.node_path)).or_default().insert(vertex, holder);
    }
    let wait = |waiter: &&'a Participant| Some((*vertices.get(&waiter.session_id)?, path::parent(&waiter.node_path)));
    let mut edges = vec![Vec::new(); vertices.len()];
    for (from, lock) in BTreeSet::from_iter(waiters.iter().filter_map(wait)) {
        // It is normal for one thread to wait for another of its own session.
        let others = by_lock.get(&lock).into_iter().flatten().filter(|(to, _)| **to != from);
        edges[from].extend(others.map(|(to, holder)| (*to, *holder)));
    }
    let blocker = |(_, holder): (_, &&Participant)| Blocker::new(&holder.node_path, &holder.data);
    let deadlock = |cycle: Vec<_>| Deadlock { proven: false, cycle: cycle.into_iter().map(blocker).collect() };
    graph::cycles(&edges).into_iter().map(deadlock).collect()
}
