//! When a member's create may be sent, and what to do if it fails or loses its reply.

use std::rc::Rc;
use std::sync::Arc;

use super::event::NewNode;
use super::members::{Member, Phase};
use super::{AbortOnDrop, Event, Line};
use crate::error::{Error, LossReason};
use crate::queue::inbox::{Id, Rule};
use crate::queue::node::Node;
use crate::queue::repair;
use crate::session::{Acl, Fault, Link, Space, Until};

#[derive(Default)]
pub(super) struct Joins {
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

impl Joins {
    /// Whether a node that looks like someone else's may be one of ours, whose reply was lost.
    pub(super) fn in_doubt(&self) -> bool {
        self.doubtful > 0
    }

    pub(super) fn is_draining(&self) -> bool {
        self.locker_node == LockerNode::Draining
    }

    pub(super) fn admitted(&mut self, space: Space) {
        (self.admission, self.space) = (None, Some(space));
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
                    mark!("a drain would wait for its caller's own permits");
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
            let read =
                self.start_abortable(link, |link, path| async move { Event::AclRead(link.learn_acl(&path).await) });
            self.joins.admission = Some(read);
        } else {
            let wait = self.start_abortable(link, |link, path| async move { Event::Admitted(link.space(&path).await) });
            self.joins.admission = Some(wait);
        }
        space.zip(acl)
    }

    pub(super) fn acl_read(&mut self, link: &Rc<Link>, outcome: Result<(), Fault>) {
        self.joins.admission = None;
        match (outcome, self.unsent().first()) {
            (Ok(()), _) | (_, None) => {}
            (Err(Fault::NoNode), Some(&id)) => self.make_locker_node(link, id),
            (Err(refusal), _) => self.refuse_unsent(&refusal.at("queue at", self.path())),
        }
    }

    /// Has the sweeper hear of the lock in the end, since a request for this member may make or use its node.
    fn note_role(&mut self, id: Id) {
        self.role = self.role.max(self.members.get(id).and_then(|member| member.request.role));
    }

    fn unsent(&self) -> Vec<Id> {
        self.members.by_phase().unsent.keys().copied().collect()
    }

    /// The permits of one call share their limit.
    fn has_queued_for_same_call(&self, rule: &Rule) -> bool {
        let (Rule::Among(call), members) = (rule, self.members.by_phase()) else { return false };
        let mut queued =
            members.holders.values().chain(members.waiters.values()).filter_map(|id| self.members.get(*id));
        queued.any(|other| matches!(&other.request.rule, Rule::Among(theirs) if Arc::ptr_eq(call, theirs)))
    }

    pub(super) fn create_refused(&mut self, link: &Rc<Link>, id: Id, refusal: Fault) {
        self.members.get_mut(id).into_iter().for_each(Member::settle);
        match refusal {
            Fault::NoNode => self.make_locker_node(link, id),
            _ => self.fail(id, |line| refusal.at("queue at", line.path())),
        }
    }

    /// Looks for the node of a create that has lost its reply.
    pub(super) fn search(&mut self, link: &Rc<Link>, id: Id, stem: String) {
        self.joins.doubtful += 1;
        self.start(link, |link, path| async move { Event::Searched(id, repair::find(&link, &path, &stem).await) });
    }

    pub(super) fn searched(&mut self, link: &Rc<Link>, id: Id, found: Result<Option<(Node, i64)>, Error>) {
        self.joins.doubtful -= 1;
        mark!("a node is found after a lost reply", matches!(found, Ok(Some(_))));
        mark!("a lost create has made no node", matches!(found, Ok(None)));
        match found {
            Ok(Some((node, czxid))) => self.created(link, NewNode { id, node, czxid }),
            Ok(None) => self.send_again(id),
            Err(error) => self.fail(id, |_| error),
        }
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
            let (mode, marked) = (link.parent_mode(), self.sweeper.marks());
            self.start(link, |link, path| async move { Event::Repaired(link.make_path(&path, mode, marked).await) });
        }
    }

    /// A member's node, made at `czxid`, shows that the locker node has run out of numbers.
    pub(super) fn overflowed(&mut self, link: &Rc<Link>, id: Id, czxid: i64) {
        self.withdraw(link, id);
        if self.joins.locker_node == LockerNode::Usable {
            self.recycle(link, (link.disconnects(), czxid), None);
        }
    }

    /// Re-creates a locker node that had run out of numbers at `zxid`, once `occupant` has gone.
    /// That was when `since` connections had ended. On a later one, the next create shows whether it is still so.
    pub(super) fn recycle(&mut self, link: &Rc<Link>, (since, zxid): (u64, i64), occupant: Option<String>) {
        self.joins.locker_node = if occupant.is_some() { LockerNode::Draining } else { LockerNode::Repairing };
        self.start(link, |link, path| async move {
            let recycle = async {
                if let Some(occupant) = occupant {
                    link.watch(&occupant, Until::Gone).await;
                }
                repair::recycle(&link, &path, zxid).await
            };
            match link.until_reconnect(since, recycle).await.unwrap_or(Ok(None)) {
                Ok(Some(occupant)) => Event::Occupied((since, zxid), occupant),
                outcome => Event::Repaired(outcome.map(drop)),
            }
        });
    }

    pub(super) fn repaired(&mut self, outcome: Result<(), Error>) {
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
