//! Going through the waiters in order, and finding out what the first that cannot be granted waits for.
//!
//! That waiter watches the two nearest nodes in its way. When the farther one goes, it looks again, and usually learns
//! that one node is left. If the queue is long and only a few nodes are ahead, it reads just those, in one request.
//! Otherwise it lists the queue.

use std::rc::Rc;

use super::{AbortOnDrop, Event, Line};
use crate::queue::node::{Kind, Node};
use crate::session::{Demand, Link, Until};

/// What is under way for the first waiter.
#[derive(Default)]
pub(super) struct Waits {
    /// Watches on the two nearest nodes that it waits for. The farther one tells it when a single
    /// node is left, so that it needs no read when that one goes.
    pub(super) ahead: Vec<(Node, AbortOnDrop)>,
    /// A read of the few nodes before it, in place of a long listing.
    read_by_name: Option<AbortOnDrop>,
    /// A watch on the locker node's children.
    children: Option<AbortOnDrop>,
    /// A wait for the lease.
    pub(super) renewal: Option<AbortOnDrop>,
    /// Keeps the lease renewed while a member holds, or is next.
    demand: Option<Demand>,
}

/// Why the first waiter is still waiting.
pub(super) enum Obstacle {
    /// A listing or the lease.
    Server,
    /// This many nodes, where two stands for two or more.
    Nodes(usize),
}

impl Line {
    /// Grants what can be granted, and sees to it that the line hears when that changes.
    pub(super) fn advance(&mut self, link: &Rc<Link>) {
        let obstacle = loop {
            let Some(&id) = self.members.by_phase().waiters.values().next() else {
                (self.waits.ahead, self.waits.read_by_name, self.waits.children) = Default::default();
                break None;
            };
            let patient = self.members.get(id).is_some_and(|member| member.request.waits());
            match self.consider(link, id) {
                None => {}
                Some(Obstacle::Nodes(_)) if !patient && !self.joins.in_doubt() => self.report_busy(link, id),
                obstacle => break obstacle,
            }
        };
        let blocked = matches!(obstacle, Some(Obstacle::Nodes(_)));
        mark!("a node in the way may be our own", blocked && self.joins.in_doubt());
        if blocked && !self.joins.in_doubt() {
            self.refuse_impatient(link);
        }
        let holder = self.members.by_phase().holders.first().map(|node| node.kind);
        let held_alone = holder.is_some_and(|kind| !kind.is_reader() && kind != Kind::Permit);
        // While a listing is under way, what was last known stands.
        if !matches!(obstacle, Some(Obstacle::Server)) || held_alone {
            self.inbox.set_blocked(blocked || held_alone || self.joins.is_draining());
        }
        let needs_lease = holder.is_some() || matches!(obstacle, Some(Obstacle::Nodes(1)));
        self.waits.demand = needs_lease.then(|| link.demand());
        if blocked || holder.is_some() {
            self.start_grace(link);
        }
        self.view.age();
    }

    /// Those behind a blocked waiter are blocked too.
    fn refuse_impatient(&mut self, link: &Rc<Link>) {
        let members = self.members.by_phase();
        let listed = members.impatient.iter().filter(|(node, _)| !members.unlisted.contains_key(node));
        for id in Vec::from_iter(listed.map(|(_, id)| *id)) {
            self.report_busy(link, id);
        }
    }

    pub(super) fn await_lease(&mut self, link: &Rc<Link>) {
        if self.waits.renewal.is_none() {
            self.waits.renewal = Some(self.start_abortable(link, |link, _| async move {
                link.renewed().await;
                Event::LeaseRenewed
            }));
            self.watch_now(link);
        }
    }

    /// For a waiter that needs every earlier node that conflicts with its own to go.
    pub(super) fn await_turn(&mut self, link: &Rc<Link>, node: &Node, patient: bool) -> Option<Obstacle> {
        let nearest = self.view.nearest_conflicts(node);
        // Among holders, a writer sorts first.
        let local = self.members.by_phase().holders.first().is_some_and(|holder| node.kind.waits_for(holder.kind));
        self.waits.ahead.retain(|(watched, _)| nearest.contains(watched));
        let count = nearest.len() + usize::from(local);
        if patient && !nearest.is_empty() {
            // Before the other watches, so that it is in place by the time one of them fires.
            self.watch_now(link);
            for other in nearest {
                let watched = self.waits.ahead.iter().any(|(watched, _)| *watched == other);
                if watched || self.lists.wanted || self.waits.read_by_name.is_some() {
                    continue;
                }
                if self.view.has_moved() { self.look_again(link, node) } else { self.watch_ahead(link, other) }
            }
        }
        (count > 0).then_some(Obstacle::Nodes(count))
    }

    /// Finds out which nodes are left before `node`.
    fn look_again(&mut self, link: &Rc<Link>, node: &Node) {
        let Some(named) = self.view.few_before(node, link.disconnects()).map(<[Node]>::to_vec) else {
            self.lists.wanted = true;
            return;
        };
        mark!("the nodes ahead are read by name");
        let paths = Vec::from_iter(named.iter().map(|other| self.node_path(other)));
        let read = self.start_abortable(link, |link, _| async move {
            let found = named.into_iter().zip(link.data_of_each(&paths).await.unwrap_or_default());
            Event::FoundGone(found.filter(|(_, read)| *read == Ok(None)).map(|(node, _)| node).collect())
        });
        self.waits.read_by_name = Some(read);
    }

    pub(super) fn found_gone(&mut self, nodes: &[Node]) {
        self.waits.read_by_name = None;
        for node in nodes {
            self.view.found_gone(node);
        }
    }

    /// For a permit. Any of the earlier nodes may be the one to go, so this watches their parent.
    pub(super) fn await_room(&mut self, link: &Rc<Link>, node: &Node, room: i64, patient: bool) -> Option<Obstacle> {
        if ((self.view.before(node).len() + self.members.by_phase().holders.len()) as i64) < room {
            return None;
        }
        // A listing that is under way wakes the line too, and brings a later version to wait on.
        if patient && self.waits.children.is_none() && self.lists.in_flight == 0 {
            let (since, version) = self.lists.seen;
            self.waits.children = Some(self.start_abortable(link, |link, path| async move {
                link.until_reconnect(since, link.watch(&path, Until::ChildrenDiffer(version))).await;
                Event::ChildrenChanged
            }));
        }
        Some(Obstacle::Nodes(1))
    }

    pub(super) fn children_changed(&mut self, link: &Rc<Link>) {
        self.waits.children = None;
        self.list(link);
    }
}
