//! Finding deadlocks between callers, in any process. docs/deadlocks.md describes it.
//!
//! A caller that waits long keeps a [`note`] of what it holds and where it waits. Its locker's
//! [`detector`] reads everyone's [`notes`], and looks for a cycle in their [`graph`].

mod detector;
mod graph;
mod note;
mod notes;
mod report;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use detector::Detector;
use note::Note;
pub use report::Deadlock;

use super::inbox::Id;
use super::node::Node;
use super::{Held, Joined, Kind, Queues, Want};
use crate::error::Error;
use crate::lock::reentry::held_by_caller;
use crate::thread;
use crate::user_code::{contain_waker, log};

/// A shorter wait gets no note. After that, the caller checks this often whether its note is still true.
const LONG_WAIT: Duration = Duration::from_secs(1);

/// As [`Joined::held`], but the `detector` may end the wait.
pub(super) async fn held(place: Joined, detector: &Detector) -> Result<Held, Error> {
    let kind = place.ticket.kind;
    let (queues, path, id) = (place.ticket.queues.clone(), place.ticket.path.clone(), place.ticket.id);
    let outcome = tokio::select! {
        biased;
        outcome = place.held() => outcome,
        never = Waiter { queues: &queues, detector, path: &path, id, kind }.keep_note() => match never {},
    };
    if let Err(error @ Error::Deadlock { .. }) = &outcome {
        log!(warn, path = &*path, %error, "deadlock");
        crate::telemetry::count_deadlock();
    }
    outcome
}

struct Waiter<'a> {
    queues: &'a Queues,
    detector: &'a Detector,
    path: &'a Arc<str>,
    id: Id,
    kind: Kind,
}

impl Waiter<'_> {
    async fn keep_note(self) -> Infallible {
        let mut published: Option<(Note, Want)> = None;
        while !thread::is_forked() {
            self.queues.session.clock.sleep(LONG_WAIT).await;
            let note = self.note().await;
            published.take_if(|(old, want)| Some(&*old) != note.as_ref() || !want.has_owner());
            if published.is_none() {
                published = note.and_then(|note| {
                    Some((note.clone(), self.detector.publish(self.queues, self.path.clone(), self.id, note)?))
                });
            }
        }
        std::future::pending().await
    }

    /// `None` if it can be in no cycle, or has no place in the queue at the moment.
    async fn note(&self) -> Option<Note> {
        let mut holds = BTreeSet::from_iter(self.detector.enclosing.iter().cloned());
        held_by_caller().for_each(|guard| holds.extend(guard.node_paths().into_iter().map(String::from)));
        // A semaphore's waiter needs no permit in particular, and other nodes' names are used again.
        let is_lock = |node: Node| !matches!(node.kind, Kind::Permit | Kind::Stranger);
        holds.retain(|path| note::place(path).is_some_and(|(_, node)| is_lock(node)));
        // A writer that holds nothing still keeps the readers behind it waiting for those before it.
        if holds.is_empty() && !self.kind.may_downgrade() {
            return None;
        }
        let (waits, czxid) = contain_waker(self.queues.inboxes.locate(self.path, self.id)).await.ok()?;
        let identity = self.queues.session.config.identity.clone();
        Some(Note { identity, waits, czxid, holds: holds.into_iter().collect(), seen: 0 })
    }
}

#[cfg(fuzzing)]
pub(crate) fn fuzz_note(data: &[u8]) {
    if let Some(note) = Note::decode(data) {
        note.holds.iter().chain([&note.waits]).for_each(|node| drop(note::place(node)));
        assert_eq!(Note::decode(&note.encode(note.seen)), Some(note));
    }
}
