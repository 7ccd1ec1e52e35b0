//! What a line's requests, watches and timers end in, and where each is dealt with.

use std::rc::Rc;

use super::Line;
use super::list::ListingId;
use crate::error::{Error, LossReason};
use crate::queue::inbox::Id;
use crate::queue::listing::Listing;
use crate::queue::node::Node;
use crate::session::{Fault, Link, Space};

/// The node that a member's create has made.
pub(super) struct NewNode {
    pub(super) id: Id,
    pub(super) node: Node,
    pub(super) czxid: i64,
}

/// The first four are all that a member needs if nothing goes wrong.
pub(super) enum Event {
    Created(NewNode),
    Listed(ListingId, Result<Listing, Error>),
    /// The watch on a node ahead of the first waiter has fired.
    Went(Node),
    Deleted(Id),

    /// The session can take a create.
    Admitted(Space),
    AclRead(Result<(), Fault>),
    CreateRefused(Id, Fault),
    /// The create of a node with this stem has lost its reply.
    CreateLost(Id, String),
    /// The search for such a node has ended.
    Searched(Id, Result<Option<(Node, i64)>, Error>),
    /// The contender at this path has to go before [`Line::recycle`] can go on with these arguments.
    Occupied((u64, i64), String),
    /// The locker node has been made or re-created.
    Repaired(Result<(), Error>),
    /// A downgrade's writer, whether a read has found its node, and its reader.
    WriterRead(Id, Result<bool, Fault>, NewNode),
    /// A read of the nodes ahead of the first waiter has found these gone.
    FoundGone(Vec<Node>),
    ChildrenChanged,
    LeaseRenewed,
    /// It is time to watch the members' own nodes.
    GraceOver,
    /// A member's node has this new `mzxid`. If the write asks it to let go, the node's version comes too.
    Rewritten(Id, i64, Option<i32>),
    /// A revoked node has its member's data back.
    DataRestored,
    /// Someone else has deleted a member's node.
    Vanished(Id),
    DeleteRefused(Id, String, Error),
}

impl Line {
    pub(super) fn take_in(&mut self, link: Option<&Rc<Link>>, event: Option<Event>) {
        debug_assert!(link.is_some(), "work outlives its session");
        let Some((link, event)) = link.zip(event) else { return };
        match event {
            Event::Created(new) => self.created(link, new),
            Event::Listed(which, listing) => self.listed(link, which, listing),
            Event::Went(node) => self.went(&node),
            Event::Deleted(id) => self.start_over(id, LossReason::NodeDeleted),

            Event::Admitted(space) => self.joins.admitted(space),
            Event::AclRead(outcome) => self.acl_read(link, outcome),
            Event::CreateRefused(id, fault) => self.create_refused(link, id, fault),
            Event::CreateLost(id, stem) => self.search(link, id, stem),
            Event::Searched(id, found) => self.searched(link, id, found),
            Event::Occupied(exhausted, occupant) => self.recycle(link, exhausted, Some(occupant)),
            Event::Repaired(outcome) => self.repaired(outcome),
            Event::WriterRead(writer, stands, reader) => self.writer_read(link, writer, stands, reader),
            Event::FoundGone(nodes) => self.found_gone(&nodes),
            Event::ChildrenChanged => self.children_changed(link),
            Event::LeaseRenewed => self.waits.renewal = None,
            Event::GraceOver => self.watch_now(link),
            Event::Rewritten(id, mzxid, revocation) => self.rewritten(link, id, mzxid, revocation),
            Event::DataRestored => {}
            Event::Vanished(id) => self.vanished(id),
            Event::DeleteRefused(id, path, error) => self.insist(link, id, path, error),
        }
    }
}
