//! Reading everyone's notes, and checking the cycles among them against the queues.

use std::collections::{BTreeMap, BTreeSet};

use super::graph;
use super::note::Note;
use crate::error::{Blocker, Error};
use crate::queue::participants::own_data;
use crate::session::{ChildrenVersion, Contents, Fault, Link, path};

/// A copy of the notes under one parent. Each is read once, since its name is never used again.
pub(super) struct Notes<'a> {
    link: &'a Link,
    parent: &'a str,
    /// By path. `None` for what is no note, or waits no more.
    known: BTreeMap<String, Option<Note>>,
    /// Whether some could not be read. No event says when that changes.
    pub(super) incomplete: bool,
}

/// Callers that wait for each other, all of whose nodes stand.
pub(super) struct Cycle {
    /// The path and the present contents of each note that it rests on. The first is the victim's.
    pub(super) notes: Vec<(String, Note)>,
    pub(super) blockers: Vec<Blocker>,
}

/// One caller in a cycle that is not checked yet.
struct Step {
    note: String,
    writer: Option<String>,
    /// The node that it waits for.
    held: String,
}

type Found = BTreeMap<String, Result<Option<Contents>, Fault>>;

impl<'a> Notes<'a> {
    pub(super) fn new(link: &'a Link, parent: &'a str) -> Self {
        Self { link, parent, known: BTreeMap::new(), incomplete: false }
    }

    pub(super) fn len(&self) -> usize {
        self.known.len()
    }

    /// Brings the copy up to date, and returns the version of the parent's children.
    pub(super) async fn refresh(&mut self) -> Result<Option<ChildrenVersion>, Error> {
        let listing = self.link.children(self.parent).await.map_err(|fault| fault.at("list", self.parent))?;
        let (names, stat) = listing.unzip();
        let paths = BTreeSet::from_iter(names.iter().flatten().map(|name| path::join(self.parent, name)));
        self.known.retain(|path, _| paths.contains(path));
        let new = Vec::from_iter(paths.into_iter().filter(|path| !self.known.contains_key(path)));
        self.incomplete = false;
        for (path, node) in self.read(&new).await? {
            match node {
                Ok(node) => drop(self.known.insert(path, node.and_then(|(data, _)| Note::decode(&data)))),
                Err(_) => self.incomplete = true,
            }
        }
        Ok(stat.as_ref().map(ChildrenVersion::of))
    }

    async fn read(&self, paths: &[String]) -> Result<Found, Error> {
        let nodes = self.link.data_of_each(paths).await.map_err(|fault| fault.at("read", self.parent))?;
        Ok(paths.iter().cloned().zip(nodes).collect())
    }

    /// The reads need not be of one moment. No name is used twice, and each node was there before its
    /// note was, so those that are found were all there when the reads began.
    pub(super) async fn cycles(&mut self) -> Result<Vec<Cycle>, Error> {
        loop {
            let suspects = self.suspects();
            if suspects.is_empty() {
                return Ok(Vec::new());
            }
            let steps = || suspects.iter().flatten();
            let notes = || steps().flat_map(|step| [&step.note].into_iter().chain(&step.writer));
            let waiting = notes().filter_map(|path| self.known.get(path)?.as_ref()).map(|note| &note.waits);
            let paths = BTreeSet::from_iter(notes().chain(waiting).chain(steps().map(|step| &step.held)));
            let paths = Vec::from_iter(paths.into_iter().cloned());
            let found = self.link.synced(self.parent, || self.read(&paths)).await?;
            if !self.take_in(&found) {
                return Ok(suspects.iter().filter_map(|steps| self.describe(steps, &found)).collect());
            }
        }
    }

    fn suspects(&self) -> Vec<Vec<Step>> {
        let mut known = Vec::from_iter(self.known.iter().filter_map(|(path, note)| Some((path, note.as_ref()?))));
        known.sort_by_key(|(_, note)| (note.czxid, &note.waits));
        let (paths, notes): (Vec<_>, Vec<_>) = known.into_iter().unzip();
        let step = |(index, reason): (usize, &graph::Reason)| Step {
            note: paths[index].clone(),
            writer: reason.writer.map(|index| paths[index].clone()),
            held: reason.held.into(),
        };
        graph::cycles(&graph::edges(&notes)).into_iter().map(|cycle| cycle.into_iter().map(step).collect()).collect()
    }

    /// Forgets the nodes that have gone, and returns whether there were any.
    fn take_in(&mut self, found: &Found) -> bool {
        // A node that may not be read is there.
        let is_gone = |path: &String| !matches!(found.get(path), None | Some(Ok(Some(_)) | Err(Fault::NoAuth)));
        for (path, known) in &mut self.known {
            known.take_if(|note| is_gone(path) || is_gone(&note.waits));
            let Some(note) = known else { continue };
            note.holds.retain(|held| !is_gone(held));
            if let Some(Ok(Some((data, _)))) = found.get(path) {
                note.seen = Note::decode(data).map_or(0, |now| now.seen);
            }
        }
        mark!("a cycle rests on a node that has gone", found.keys().any(is_gone));
        found.keys().any(is_gone)
    }

    fn describe(&self, steps: &[Step], found: &Found) -> Option<Cycle> {
        mark!("a cycle passes through a waiting writer", steps.iter().any(|step| step.writer.is_some()));
        let note = |path: &String| Some((path.clone(), self.known.get(path)?.clone()?));
        let paths = steps.iter().map(|step| &step.note).chain(steps.iter().flat_map(|step| &step.writer));
        let notes = paths.map(note).collect::<Option<Vec<_>>>()?;
        let blocker = |(index, step): (usize, &Step)| {
            let data = found.get(&step.held).and_then(|node| own_data(&node.as_ref().ok()?.as_ref()?.0));
            let (_, holder) = &notes[(index + 1) % steps.len()];
            Blocker::new(&step.held, data.unwrap_or(holder.identity.as_bytes()))
        };
        Some(Cycle { blockers: steps.iter().enumerate().map(blocker).collect(), notes })
    }
}
