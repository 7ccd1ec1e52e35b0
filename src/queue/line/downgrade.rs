//! Granting a reader whose node stands beside its writer's, with the same number.
//!
//! It waits for nobody, so the writer's node must have outlasted its create. Otherwise the next writer
//! may hold, and nothing would tell the reader.

use std::rc::Rc;

use super::Line;
use super::event::NewNode;
use crate::error::Error;
use crate::lock::Hold;
use crate::queue::inbox::{Id, Rule};
use crate::session::{Fault, Link, WatchState};

impl Line {
    /// Grants a reader whose node now stands beside that of `writer`.
    pub(super) fn downgrade(&mut self, link: &Rc<Link>, id: Id, writer: &Hold) {
        mark!("a writer is lost during its downgrade", writer.check().is_err());
        match writer.check() {
            Ok(()) if self.holder_of(writer).is_some() => self.grant(id, writer.token(), writer.lease()),
            held => self.refuse(Some(link), id, held.err().unwrap_or_else(|| Error::busy(self.path()))),
        }
    }

    /// Has a reader take its place, now that its `writer` is known to stand or to have gone.
    pub(super) fn writer_read(&mut self, link: &Rc<Link>, writer: Id, stands: Result<bool, Fault>, reader: NewNode) {
        mark!("a downgrade reads its unwatched writer");
        match stands {
            // Only a node that exists has an ACL to refuse the read.
            Ok(true) | Err(Fault::NoAuth) => {}
            Ok(false) => self.vanished(writer),
            Err(fault) => self.refuse(Some(link), reader.id, fault.at("downgrade at", self.path())),
        }
        self.take_place(link, reader);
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
