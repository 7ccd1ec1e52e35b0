//! Who gets the next turn on a kept node, and when that node has to go. No I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::sync::oneshot;

use crate::lock::Hold;
use crate::queue::{Data, Kept};
use crate::time::Moment;

/// Tells a path's local callers apart, in order of arrival.
pub(super) type Caller = u64;

#[derive(Default)]
pub(super) struct Turns {
    arrivals: Caller,
    /// The first has its turn, or is getting the node. Each of the others is woken by dropping its sender.
    callers: BTreeMap<Caller, Option<oneshot::Sender<()>>>,
    pub(super) node: Option<Node>,
    /// Nodes whose hold ended during a turn. Like a plain mutex's, each stays until that turn's caller leaves.
    pub(super) lost: BTreeMap<Caller, Kept>,
}

pub(super) struct Node {
    pub(super) kept: Kept,
    data: Data,
    /// The least lease that a turn may start on. `None` until a listing has shown who else has queued.
    pub(super) least_lease: Option<Duration>,
    /// Callers from this one on get no turn on the node.
    cut_off: Caller,
    /// The hold of the turn that is under way.
    pub(super) turn: Option<Hold>,
    /// `None` during a turn.
    pub(super) idle_until: Option<Moment>,
    /// When its watcher will next look at `idle_until` unasked.
    pub(super) alarm: Option<Moment>,
}

/// What the first caller has to do.
pub(super) enum Next {
    Turn(Hold),
    AwaitListing,
    /// Queue for a new node, after giving up this one.
    Queue(Option<Kept>),
}

impl Node {
    /// For the caller that has just been granted it.
    pub(super) fn new(kept: Kept, data: Data) -> Self {
        Self { kept, data, least_lease: None, cut_off: Caller::MAX, turn: None, idle_until: None, alarm: None }
    }

    /// After a write whose reply is missing, only the node's deletion keeps it from landing in another's turn.
    fn is_sound(&self) -> bool {
        let hold = &self.kept.hold;
        mark!("a turn leaves a write in doubt", hold.is_writing() && self.idle_until.is_some());
        !hold.is_revoked() && !hold.is_writing() && hold.check().is_ok()
    }
}

impl Turns {
    /// Returns the new caller and, unless it is the first, what tells it when it has become that.
    pub(super) fn arrive(&mut self) -> (Caller, Option<oneshot::Receiver<()>>) {
        let (wake, first) = (!self.callers.is_empty()).then(oneshot::channel).unzip();
        self.callers.insert(self.arrivals, wake);
        self.arrivals += 1;
        (self.arrivals - 1, first)
    }

    /// Returns the sender that wakes the caller that is first now, if that is news to it.
    pub(super) fn leave(&mut self, caller: Caller) -> Option<oneshot::Sender<()>> {
        self.callers.remove(&caller);
        self.callers.first_entry()?.get_mut().take()
    }

    /// The turn that is under way, if a local caller waits behind it.
    pub(super) fn awaited_turn(&self) -> Option<Hold> {
        self.node.as_ref().filter(|_| self.callers.len() > 1)?.turn.clone()
    }

    /// The node's hold has ended, so a caller that is in its turn no longer keeps the others from queueing.
    /// Returns as [`leave`](Self::leave) does.
    pub(super) fn lose(&mut self) -> Option<oneshot::Sender<()>> {
        self.close();
        let caller = *self.callers.keys().next()?;
        self.lost.insert(caller, self.node.take_if(|node| node.idle_until.is_none())?.kept);
        self.leave(caller)
    }

    pub(super) fn next(&mut self, caller: Caller, data: &Data) -> Next {
        let usable = |node: &&mut Node| caller < node.cut_off && node.data.get() == data.get() && node.is_sound();
        match self.node.as_mut().filter(usable) {
            Some(Node { least_lease: None, .. }) => Next::AwaitListing,
            Some(Node { least_lease: Some(least), kept, idle_until, .. }) if kept.hold.valid_for() > *least => {
                *idle_until = None;
                Next::Turn(kept.hold.clone())
            }
            _ => Next::Queue(self.node.take().map(|node| node.kept)),
        }
    }

    /// Someone else has queued, so only the callers that are here already may still have a turn.
    pub(super) fn close_to_newcomers(&mut self) {
        self.node.iter_mut().for_each(|node| node.cut_off = node.cut_off.min(self.arrivals));
    }

    /// No further turn may start on the node.
    pub(super) fn close(&mut self) {
        self.node.iter_mut().for_each(|node| node.cut_off = 0);
    }

    /// Takes the node out if it is between turns, and not to be kept for another.
    pub(super) fn spent(&mut self, now: Moment) -> Option<Kept> {
        let first = self.callers.keys().next();
        let wanted = |node: &Node, until| match first {
            Some(caller) => {
                mark!("a rival cuts a cached caller off", (1..=*caller).contains(&node.cut_off));
                *caller < node.cut_off
            }
            None => node.cut_off == Caller::MAX && now < until,
        };
        let spent = |node: &mut Node| node.idle_until.is_some_and(|until| !wanted(node, until) || !node.is_sound());
        self.node.take_if(spent).map(|node| node.kept)
    }
}
