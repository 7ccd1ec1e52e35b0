//! Getting a member its node.

use std::rc::Rc;
use std::sync::Arc;

use super::members::{Member, Phase, Place};
use super::{AbortOnDrop, Line};
use crate::error::{Error, LossReason};
use crate::queue::inbox::{Id, Rule};
use crate::queue::node::{Kind, Node};
use crate::queue::repair;
use crate::queue::sweep::Role;
use crate::session::{Acl, Fault, Link, Mode, Space, Until, path};
use crate::user_code::log;

#[derive(Default)]
pub(super) struct State {
    /// How many members' creates have lost their replies, and are being looked up.
    doubtful: u32,
    /// A wait until the session can take a create. Until then, a caller that gives up costs no request.
    admission: Option<AbortOnDrop>,
    /// What that wait has brought, until the end of the update.
    space: Option<Space>,
    locker_node: LockerNode,
}

#[derive(Default, PartialEq, Eq)]
enum LockerNode {
    #[default]
    Usable,
    /// It is being made or re-created. Creates wait for that.
    Repairing,
    /// It has run out of numbers, and can be re-created once its queue is empty.
    Draining,
}

impl State {
    /// Whether a node that looks like someone else's may be one of ours, whose reply was lost.
    pub(super) fn in_doubt(&self) -> bool {
        self.doubtful > 0
    }

    pub(super) fn is_draining(&self) -> bool {
        self.locker_node == LockerNode::Draining
    }
}

impl Line {
    /// Returns whether a contender that needs a listing was sent.
    pub(super) fn send_creates(&mut self, link: &Rc<Link>) -> bool {
        let (mut sent, mut last) = (false, None);
        while let Some(id) = self.members.by_phase().unsent.next_after(last.as_ref()).copied() {
            last = Some(id);
            let Some(request) = self.members.get(id).map(|member| &member.request) else { continue };
            match (&request.rule, &self.joins.locker_node) {
                // A downgrade needs no number, and a drain may well be waiting for its writer.
                (Rule::Beside(writer), _) => {
                    let writer = writer.node_path().rsplit('/').next().and_then(Node::parse);
                    let Some(pass) = self.admit(link, id) else { return sent };
                    // With the writer's watch in place, the reader is granted in one round trip.
                    self.watch_now(link);
                    self.create(link, id, Some(writer.map_or(0, |node| node.number)), pass);
                }
                (_, LockerNode::Usable) => {
                    let Some(pass) = self.admit(link, id) else { return sent };
                    self.create(link, id, None, pass);
                    sent = true;
                }
                (_, LockerNode::Draining) if !request.waits() => self.report_busy(link, id),
                // The drain would wait for the caller's other permits, and those for this one.
                (rule, LockerNode::Draining) if self.has_queued_for_same_call(rule) => {
                    let error = Error::lost(self.path(), LossReason::NodeDeleted);
                    self.refuse(Some(link), id, error);
                }
                _ => {}
            }
        }
        (self.joins.admission, self.joins.space) = (None, None);
        sent
    }

    /// The space and the ACL for a member's node, if its create can be sent now. Otherwise the line is woken when it can.
    fn admit(&mut self, link: &Rc<Link>, id: Id) -> Option<(Space, Rc<[Acl]>)> {
        let space = self.joins.space.take().or_else(|| link.try_space(self.path()));
        let acl = space.as_ref().and_then(|_| link.contenders_acl(self.path()));
        if acl.is_some() {
            self.note_role(id);
        } else if self.joins.admission.is_some() {
            return None;
        } else if space.is_some() {
            self.learn_acl(link);
        } else {
            let (session, path) = (link.clone(), self.path().clone());
            let admitted =
                |line: &mut Self, _: &Rc<Link>, space| (line.joins.admission, line.joins.space) = (None, Some(space));
            self.joins.admission =
                Some(self.after_unless_dropped(link, async move { session.space(&path).await }, admitted));
        }
        space.zip(acl)
    }

    fn learn_acl(&mut self, link: &Rc<Link>) {
        let (session, path) = (link.clone(), self.path().clone());
        let work = async move { session.learn_acl(&path).await };
        self.joins.admission = Some(self.after_unless_dropped(link, work, |line, link, outcome| {
            line.joins.admission = None;
            match (outcome, line.unsent().first()) {
                (Ok(()), _) | (_, None) => {}
                (Err(Fault::NoNode), Some(&id)) => line.make_locker_node(link, id),
                (Err(refusal), _) => line.refuse_unsent(&refusal.at("queue at", line.path())),
            }
        }));
    }

    /// Has the sweeper hear of the lock in the end, since a request for this member may make or use its node.
    fn note_role(&mut self, id: Id) {
        let role = |member: &Member| if member.request.in_semaphore { Role::Semaphore } else { Role::Lock };
        self.role = self.role.max(self.members.get(id).map(role));
    }

    fn unsent(&self) -> Vec<Id> {
        self.members.by_phase().unsent.keys().copied().collect()
    }

    /// The permits of one call share their limit.
    fn has_queued_for_same_call(&self, rule: &Rule) -> bool {
        let (Rule::Among(limit), members) = (rule, self.members.by_phase()) else { return false };
        let mut queued =
            members.holders.values().chain(members.waiters.values()).filter_map(|id| self.members.get(*id));
        queued.any(|other| matches!(&other.request.rule, Rule::Among(theirs) if Arc::ptr_eq(limit, theirs)))
    }

    /// The server picks the number, unless there is one already.
    fn create(&mut self, link: &Rc<Link>, id: Id, number: Option<i32>, (space, acl): (Space, Rc<[Acl]>)) {
        let Some(member) = self.members.get_mut(id) else { return };
        member.owes_child |= number.is_none() && link.guess_missing(&self.lock.path);
        let (kind, data) = (member.request.kind, member.request.data.clone());
        // A permit's node has to come after the one in the turnstile.
        let alone = member.request.guess.is_some() || kind == Kind::Permit;
        let stem = kind.stem();
        let name = number.map(|number| Node::new(kind, &stem, number).name);
        let (session, path) = (link.clone(), path::join(&self.lock.path, name.as_deref().unwrap_or(&stem)));
        let voucher = member.booking.insert(link.book(&path, space)).voucher();
        self.members.shift(id, |_| Phase::Creating);
        let create = async move {
            let data = data.get().unwrap_or(session.config.identity.as_bytes());
            match number {
                Some(_) => Box::pin(session.create(&path, data, Mode::Ephemeral, &acl, &voucher)).await,
                None => session.enqueue(path, data.into(), acl, voucher, alone).await,
            }
        };
        self.after(link, create, move |line, link, outcome| match outcome {
            Ok((czxid, given)) => line.created(link, id, Node::new(kind, &stem, number.unwrap_or(given as i32)), czxid),
            Err(Fault::Unknown) => line.find(link, id, stem),
            Err(refusal) => {
                line.members.get_mut(id).into_iter().for_each(Member::settle);
                match refusal {
                    Fault::NoNode => line.make_locker_node(link, id),
                    _ => line.fail(id, |line| refusal.at("queue at", line.path())),
                }
            }
        });
    }

    fn created(&mut self, link: &Rc<Link>, id: Id, node: Node, czxid: i64) {
        let path = self.node_path(&node);
        self.members
            .get_mut(id)
            .and_then(|member| member.booking.as_mut())
            .into_iter()
            .for_each(|booking| booking.confirm(&path));
        match self.unwatched_writer(id) {
            Some(writer) => self.read_writer_first(link, writer, id, node, czxid),
            None => self.take_place(link, id, node, czxid),
        }
    }

    pub(super) fn take_place(&mut self, link: &Rc<Link>, id: Id, node: Node, czxid: i64) {
        log!(debug, path = &**self.path(), node = &*node.name, "queued");
        // A listing may have shown it while its reply was lost.
        self.view.remove(&node);
        let overflowed = node.is_overflowed();
        self.members.shift(id, |_| Phase::Unlisted(Place::new(node, czxid, self.lists.sent)));
        let Some(member) = self.members.get_mut(id) else { return };
        member.owes_child = false;
        if !member.is_awaited() {
            self.withdraw(link, id);
        } else if overflowed {
            self.withdraw(link, id);
            if self.joins.locker_node == LockerNode::Usable {
                self.recycle(link, (link.disconnects(), czxid), None);
            }
        } else {
            if let Rule::Beside(writer) = member.request.rule.clone() {
                self.downgrade(link, id, &writer);
            }
            self.watch_soon(id);
        }
    }

    /// Looks for the node of a create that has lost its reply.
    fn find(&mut self, link: &Rc<Link>, id: Id, stem: String) {
        self.joins.doubtful += 1;
        let (session, path) = (link.clone(), self.path().clone());
        self.after(link, async move { repair::find(&session, &path, &stem).await }, move |line, link, found| {
            line.joins.doubtful -= 1;
            match found {
                Ok(Some((node, czxid))) => line.created(link, id, node, czxid),
                Ok(None) => line.send_again(id),
                Err(error) => line.fail(id, |_| error),
            }
        });
    }

    /// For a member whose create took no effect. Should it yet do so, the books have its node deleted.
    fn send_again(&mut self, id: Id) {
        match self.members.get_mut(id) {
            Some(member) if member.is_awaited() || member.owes_child => {
                member.booking = None;
                self.members.shift(id, |_| Phase::Unsent);
            }
            _ => drop(self.members.remove(id)),
        }
    }

    fn make_locker_node(&mut self, link: &Rc<Link>, id: Id) {
        let Some(member) = self.members.get_mut(id) else { return };
        if !member.is_awaited() || matches!(member.request.rule, Rule::Beside(_)) {
            return self.start_over(id, LossReason::NodeDeleted);
        }
        member.owes_child = link.config.container_parents;
        self.note_role(id);
        self.send_again(id);
        if self.joins.locker_node == LockerNode::Usable {
            self.joins.locker_node = LockerNode::Repairing;
            let (session, path, marked) = (link.clone(), self.path().clone(), self.sweeper.marks());
            let work = async move { session.make_path(&path, session.parent_mode(), marked).await };
            self.after(link, work, |line, _, outcome| line.repaired(outcome));
        }
    }

    /// Re-creates a locker node that had run out of numbers at `zxid`, once `occupant` has gone.
    /// That was when `since` connections had ended. On a later one, the next create shows whether it is still so.
    fn recycle(&mut self, link: &Rc<Link>, (since, zxid): (u64, i64), occupant: Option<String>) {
        let (session, path) = (link.clone(), self.path().clone());
        self.joins.locker_node = if occupant.is_some() { LockerNode::Draining } else { LockerNode::Repairing };
        let work = async move {
            let recycle = async {
                if let Some(occupant) = occupant {
                    session.watch(&occupant, Until::Gone).await;
                }
                repair::recycle(&session, &path, zxid).await
            };
            session.until_reconnect(since, recycle).await.unwrap_or(Ok(None))
        };
        self.after(link, work, move |line, link, outcome| match outcome {
            Ok(Some(occupant)) => line.recycle(link, (since, zxid), Some(occupant)),
            outcome => line.repaired(outcome.map(drop)),
        });
    }

    fn repaired(&mut self, outcome: Result<(), Error>) {
        self.joins.locker_node = LockerNode::Usable;
        if let Err(error) = outcome {
            self.refuse_unsent(&error);
        }
    }

    pub(super) fn refuse_unsent(&mut self, error: &Error) {
        for id in self.unsent() {
            self.fail(id, |_| error.clone());
        }
    }
}
