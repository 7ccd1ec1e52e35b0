//! Granting the lock to the waiters whose turn has come, and watching what the first of the others waits for.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::grant::{Evidence, Verdict, decide};
use super::members::Phase;
use super::{AbortOnDrop, Line};
use crate::lock::{FencingToken, Hold, Lease};
use crate::queue::inbox::{Id, Rule};
use crate::queue::node::{Kind, Node};
use crate::session::{Demand, Link, Until, path};
use crate::user_code::log;

/// What is under way for the first waiter.
#[derive(Default)]
pub(super) struct State {
    /// Watches on the two nearest nodes that it waits for. The farther one tells it when a single
    /// node is left, so that it needs no read when that one goes.
    ahead: Vec<(Node, AbortOnDrop)>,
    /// A read of the few nodes before it, in place of a long listing.
    read_by_name: Option<AbortOnDrop>,
    /// A watch on the locker node's children.
    children: Option<AbortOnDrop>,
    /// A wait for the lease.
    renewal: Option<AbortOnDrop>,
    /// Keeps the lease renewed while a member holds, or is next.
    demand: Option<Demand>,
}

/// Why the first waiter is still waiting.
enum Obstacle {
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

    /// Grants the first waiter, or says what it waits for.
    fn consider(&mut self, link: &Rc<Link>, id: Id) -> Option<Obstacle> {
        let member = self.members.get(id);
        let Some((request, Phase::Waiting(place))) = member.map(|member| (&member.request, member.phase())) else {
            return Some(Obstacle::Server);
        };
        let (node, token, own_watch) = (place.node.clone(), FencingToken::new(place.czxid), place.watch_state.get());
        let obstacle = match &request.rule {
            Rule::Among(limit) => self.await_room(link, &node, limit.load(Ordering::SeqCst), request.waits()),
            _ => self.await_turn(link, &node, request.waits()),
        };
        if obstacle.is_some() {
            return obstacle;
        }
        let (lease, complete) = (link.lease(), self.view.is_complete(link.disconnects()));
        match (decide(Evidence { lease: lease.is_some(), complete, basis: self.view.basis(), own_watch }), lease) {
            (Verdict::Grant, Some(lease)) => {
                self.grant(id, token, lease);
                return None;
            }
            (Verdict::List, _) => self.lists.wanted = true,
            _ => self.await_lease(link),
        }
        Some(Obstacle::Server)
    }

    pub(super) fn grant(&mut self, id: Id, token: FencingToken, lease: Arc<Lease>) {
        let Some(place) = self.members.phase(id).and_then(Phase::place) else { return };
        let hold = Hold::new(self.lock.clone(), self.node_path(&place.node), token, lease);
        if place.revoked {
            hold.revoke();
        }
        self.members.shift(id, |phase| phase.granted(hold.clone()));
        if let Some(member) = self.members.get_mut(id) {
            member.booking.as_ref().inspect(|booking| booking.backs(&hold));
            member.answer(Ok(hold));
        }
    }

    fn await_lease(&mut self, link: &Rc<Link>) {
        if self.waits.renewal.is_none() {
            let session = link.clone();
            let renewed = async move { session.renewed().await };
            self.waits.renewal = Some(self.after_unless_dropped(link, renewed, |line, _, _| line.waits.renewal = None));
            self.watch_now(link);
        }
    }

    /// For [`Rule::Turn`].
    fn await_turn(&mut self, link: &Rc<Link>, node: &Node, patient: bool) -> Option<Obstacle> {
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
        let (session, paths) = (link.clone(), Vec::from_iter(named.iter().map(|other| self.node_path(other))));
        let read = self.after_unless_dropped(link, async move { session.gone(&paths).await }, move |line, _, gone| {
            line.waits.read_by_name = None;
            for (other, _) in named.iter().zip(gone).filter(|(_, gone)| *gone) {
                line.view.found_gone(other);
            }
        });
        self.waits.read_by_name = Some(read);
    }

    fn watch_ahead(&mut self, link: &Rc<Link>, node: Node) {
        if node.kind == Kind::Stranger {
            let path = self.node_path(&node);
            log!(warn, node = path, "waiting behind an unknown ephemeral node, since it has an earlier number");
        }
        log!(debug, path = &**self.path(), behind = &*node.name, "waiting");
        let (session, parent, name, watched) = (link.clone(), self.path().clone(), node.name.clone(), node.clone());
        let work = async move { session.follow(|| path::join(&parent, &name), Until::Gone, None).await };
        let watch = self.after_unless_dropped(link, work, move |line, _, _| {
            line.waits.ahead.retain(|(watched, _)| *watched != node);
            line.view.saw_go(&node);
        });
        self.waits.ahead.reserve_exact(1);
        self.waits.ahead.push((watched, watch));
    }

    /// For [`Rule::Among`]. Any of the earlier nodes may be the one to go, so this watches their parent.
    fn await_room(&mut self, link: &Rc<Link>, node: &Node, room: i64, patient: bool) -> Option<Obstacle> {
        if ((self.view.before(node).len() + self.members.by_phase().holders.len()) as i64) < room {
            return None;
        }
        // A listing that is under way wakes the line too, and brings a later version to wait on.
        if patient && self.waits.children.is_none() && self.lists.in_flight == 0 {
            let (session, path, (since, version)) = (link.clone(), self.path().clone(), self.lists.seen);
            let work = async move {
                session.until_reconnect(since, session.watch(&path, Until::ChildrenDiffer(version))).await
            };
            self.waits.children = Some(self.after_unless_dropped(link, work, |line, link, _| {
                line.waits.children = None;
                line.list(link);
            }));
        }
        Some(Obstacle::Nodes(1))
    }
}
