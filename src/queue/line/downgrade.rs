//! Granting a reader whose node stands beside its writer's, with the same number.
//!
//! It waits for nobody, so the writer's node must have outlasted its create. Otherwise the next writer
//! may hold, and nothing would tell the reader.

use std::rc::Rc;

use super::Line;
use crate::error::Error;
use crate::lock::Hold;
use crate::queue::inbox::{Id, Rule};
use crate::queue::node::Node;
use crate::session::{Fault, Link, WatchState};

impl Line {
    /// Grants a reader whose node now stands beside that of `writer`.
    pub(super) fn downgrade(&mut self, link: &Rc<Link>, id: Id, writer: &Hold) {
        match writer.check() {
            Ok(()) if self.holder_of(writer).is_some() => self.grant(id, writer.token(), writer.lease()),
            held => self.refuse(Some(link), id, held.err().unwrap_or_else(|| Error::busy(self.path()))),
        }
    }

    /// Has the reader `id` take its place once `writer` is known to stand or to have gone.
    pub(super) fn read_writer_first(
        &mut self,
        link: &Rc<Link>,
        (writer, path): (Id, String),
        id: Id,
        node: Node,
        czxid: i64,
    ) {
        let session = link.clone();
        self.after(link, async move { session.stat(&path).await }, move |line, link, stat| {
            match stat {
                // Only a node that exists has an ACL to refuse the read.
                Ok(Some(_)) | Err(Fault::NoAuth) => {}
                Ok(None) => line.vanished(writer),
                Err(fault) => line.refuse(Some(link), id, fault.at("downgrade at", line.path())),
            }
            line.take_place(link, id, node, czxid);
        });
    }

    /// For a downgrade: its writer and the path of that one's node, if no watch would have announced a deletion.
    pub(super) fn unwatched_writer(&self, id: Id) -> Option<(Id, String)> {
        let Rule::Beside(hold) = &self.members.get(id)?.request.rule else { return None };
        let writer = self.holder_of(hold)?;
        let watch = self.members.phase(writer)?.place()?.watch_state.get();
        (watch != WatchState::Armed).then(|| (writer, hold.node_path().into()))
    }

    fn holder_of(&self, hold: &Hold) -> Option<Id> {
        let mut holders = self.members.by_phase().holders.iter();
        holders.find(|(node, _)| hold.node_path().ends_with(&*node.name)).map(|(_, id)| *id)
    }
}
