//! A line's members, and the phase that each is in. No I/O.
//!
//! | from | to | when |
//! |---|---|---|
//! | | `Unsent` | A caller joins. |
//! | `Unsent` | `Creating` | The create is sent. |
//! | `Creating` | `Unsent` | It took no effect. |
//! | `Creating` | `Unlisted` | The node is known. |
//! | `Unlisted` | `Waiting` | A listing shows it. |
//! | `Unlisted` | `Holding` | It is a downgrade. |
//! | `Unlisted` | `Leaving` | It is given up or refused, or its number has overflowed. |
//! | `Waiting` | `Unlisted` | A listing that may be older lacks it. |
//! | `Waiting` | `Holding` | Its turn has come. |
//! | `Waiting` | `Leaving` | It is given up or refused. |
//! | `Holding` | `Leaving` | It is released. |
//! | `Holding` | `Fencing` | It is released while a write of its hold is unanswered. |
//! | `Leaving` | `Unsent` | The node is deleted, and the caller still waits. |
//! | `Leaving`, `Fencing` | | The node is deleted. |
//!
//! A node can also go in any phase, because someone deletes it or its session expires. A holder's hold then ends. A
//! waiter returns to `Unsent`, unless it waits for a permit or a downgrade, which its recipe has to start again.

use std::cell::Cell;
use std::rc::Rc;

use super::AbortOnDrop;
use super::sorted::SortedMap;
use crate::error::Error;
use crate::lock::Hold;
use crate::queue::inbox::{Id, Release, Request};
use crate::queue::node::Node;
use crate::session::{Booking, WatchState};

pub(super) struct Member {
    pub(super) request: Request,
    /// Only [`Members::shift`] changes it.
    phase: Phase,
    /// Its entry in the session's books, which it has in every phase but [`Phase::Unsent`].
    pub(super) booking: Option<Booking>,
    /// Whether it had a container made, which the server reaps only after it has had a child.
    pub(super) owes_child: bool,
    /// Set once its caller has given it up.
    pub(super) release: Option<Release>,
}

pub(super) enum Phase {
    /// It needs a node.
    Unsent,
    /// Its create is under way, or has lost its reply and is being looked up. A downgrade may also
    /// be waiting for a read of its writer's node.
    Creating,
    /// It has a node that the last listing does not show. So nothing is known of what is ahead of it.
    Unlisted(Place),
    Waiting(Place),
    Holding(Place, Hold),
    /// Its delete is under way, and a write of its hold may land until then. So it still blocks others.
    Fencing(Place),
    /// Its delete is under way. The members behind it need not wait for that.
    Leaving(Place),
}

/// A member's node.
pub(super) struct Place {
    pub(super) node: Node,
    pub(super) czxid: i64,
    /// Every listing with a higher serial was requested after the create, and so must show the node.
    pub(super) lists_before: u64,
    /// Whether someone has asked it to let go. A waiter hears of that with its grant.
    pub(super) revoked: bool,
    pub(super) watch: Option<AbortOnDrop>,
    pub(super) watch_state: Rc<Cell<WatchState>>,
}

impl Place {
    pub(super) fn new(node: Node, czxid: i64, lists_before: u64) -> Self {
        Self { node, czxid, lists_before, revoked: false, watch: None, watch_state: Rc::new(WatchState::Asked.into()) }
    }
}

use Phase::*;

impl Phase {
    pub(super) fn place(&self) -> Option<&Place> {
        match self {
            Unsent | Creating => None,
            Unlisted(place) | Waiting(place) | Holding(place, _) | Fencing(place) | Leaving(place) => Some(place),
        }
    }

    pub(super) fn hold(&self) -> Option<&Hold> {
        if let Holding(_, hold) = self { Some(hold) } else { None }
    }

    /// Its place, unless it has none or is giving it up.
    pub(super) fn wanted_place(&self) -> Option<&Place> {
        self.place().filter(|_| !matches!(self, Fencing(_) | Leaving(_)))
    }

    pub(super) fn listed(self) -> Self {
        if let Unlisted(place) = self { Waiting(place) } else { self }
    }

    pub(super) fn unlisted(self) -> Self {
        if let Waiting(place) = self { Unlisted(place) } else { self }
    }

    /// Only a downgrade is granted without a listing.
    pub(super) fn granted(self, hold: Hold) -> Self {
        if let Unlisted(place) | Waiting(place) = self { Holding(place, hold) } else { self }
    }

    pub(super) fn withdrawn(self) -> Self {
        mark!("a write in doubt holds back a hand-over", self.hold().is_some_and(Hold::is_writing));
        match self {
            Holding(place, hold) if hold.is_writing() => Fencing(place),
            Unlisted(place) | Waiting(place) | Holding(place, _) => Leaving(place),
            other => other,
        }
    }
}

impl Member {
    pub(super) fn phase(&self) -> &Phase {
        &self.phase
    }

    /// Whether its caller still waits for an answer.
    pub(super) fn is_awaited(&self) -> bool {
        self.request.reply.is_some()
    }

    /// Takes its node out of the books, since that is gone or was never made.
    pub(super) fn settle(&mut self) {
        self.booking.take().inspect(Booking::settle);
    }

    /// Answers its caller, if that still waits.
    pub(super) fn answer(&mut self, answer: Result<Hold, Error>) {
        self.request.reply.take().map(|reply| reply.send(answer.map_err(Box::new)));
        self.request.guess = None;
    }
}

/// The members in each phase. It follows from their phases alone, and spares the line a search.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct ByPhase {
    /// In order of arrival. The others are in queue order.
    pub(super) unsent: SortedMap<Id, ()>,
    /// Unlisted or waiting.
    pub(super) waiters: SortedMap<Node, Id>,
    pub(super) unlisted: SortedMap<Node, Id>,
    /// Waiters whose callers want to hear at once if there is a holder.
    pub(super) impatient: SortedMap<Node, Id>,
    /// Holding or fencing.
    pub(super) holders: SortedMap<Node, Id>,
    /// Fencing or leaving.
    pub(super) leaving: SortedMap<Node, Id>,
}

impl ByPhase {
    /// `node` is the one that the member has, or has just had.
    fn file(&mut self, id: Id, node: Option<&Node>, member: &Member) {
        let phase = &member.phase;
        self.unsent.set(&id, (), matches!(phase, Unsent));
        let Some(node) = node else { return };
        let waits = matches!(phase, Unlisted(_) | Waiting(_));
        self.waiters.set(node, id, waits);
        self.unlisted.set(node, id, matches!(phase, Unlisted(_)));
        self.impatient.set(node, id, waits && !member.request.waits());
        self.holders.set(node, id, matches!(phase, Holding(..) | Fencing(_)));
        self.leaving.set(node, id, matches!(phase, Fencing(_) | Leaving(_)));
    }

    /// Whether `node` is a member's.
    pub(super) fn contains(&self, node: &Node) -> bool {
        [&self.waiters, &self.holders, &self.leaving].iter().any(|nodes| nodes.contains_key(node))
    }
}

#[derive(Default)]
pub(super) struct Members {
    all: SortedMap<Id, Box<Member>>,
    by_phase: ByPhase,
}

impl Members {
    pub(super) fn add(&mut self, id: Id, request: Request) {
        let member = Member { request, phase: Unsent, booking: None, owes_child: false, release: None };
        self.by_phase.file(id, None, &member);
        self.all.insert(id, Box::new(member));
    }

    /// Moves a member on to its `next` phase.
    pub(super) fn shift(&mut self, id: Id, next: impl FnOnce(Phase) -> Phase) {
        let Some(member) = self.all.get_mut(&id) else { return };
        let before = member.phase.place().map(|place| place.node.clone());
        member.phase = next(std::mem::replace(&mut member.phase, Creating));
        self.by_phase.file(id, member.phase.place().map(|place| &place.node).or(before.as_ref()), member);
    }

    pub(super) fn remove(&mut self, id: Id) -> Option<Box<Member>> {
        // Nothing is filed under this phase.
        self.shift(id, |_| Creating);
        self.all.remove(&id)
    }

    pub(super) fn by_phase(&self) -> &ByPhase {
        &self.by_phase
    }

    /// What [`by_phase`](Self::by_phase) has to be.
    pub(super) fn file_afresh(&self) -> ByPhase {
        let mut by_phase = ByPhase::default();
        for (id, member) in self.all.iter() {
            by_phase.file(*id, member.phase.place().map(|place| &place.node), member);
        }
        by_phase
    }

    pub(super) fn get(&self, id: Id) -> Option<&Member> {
        self.all.get(&id).map(Box::as_ref)
    }

    pub(super) fn get_mut(&mut self, id: Id) -> Option<&mut Member> {
        self.all.get_mut(&id).map(Box::as_mut)
    }

    pub(super) fn phase(&self, id: Id) -> Option<&Phase> {
        self.get(id).map(Member::phase)
    }

    /// See [`Phase::wanted_place`].
    pub(super) fn wanted_place_mut(&mut self, id: Id) -> Option<&mut Place> {
        if let Unlisted(place) | Waiting(place) | Holding(place, _) = &mut self.get_mut(id)?.phase {
            Some(place)
        } else {
            None
        }
    }

    pub(super) fn ids(&self) -> Vec<Id> {
        self.all.keys().copied().collect()
    }

    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }
}
