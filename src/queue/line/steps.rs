//! One member's way when nothing goes wrong, from top to bottom: join, create, list, wait, grant, leave.
//!
//! No step waits. Each starts a request or a watch, and the [`Event`] in which that ends leads to the next.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::event::NewNode;
use super::grant::{Evidence, Verdict, decide};
use super::leave::delete;
use super::members::{Phase, Place};
use super::wait::Obstacle;
use super::{Event, Line};
use crate::lock::{FencingToken, Hold, Lease};
use crate::queue::inbox::{Id, Release, Request, Rule};
use crate::queue::listing::Listing;
use crate::queue::node::{Kind, Node};
use crate::session::{Acl, Fault, Link, Mode, Space, Until, WatchState, path};
use crate::user_code::log;

impl Line {
    /// **Join.** A caller's request becomes a member. The same update goes on to its create, if the session can take one.
    pub(super) fn join(&mut self, id: Id, request: Request) {
        self.members.add(id, request);
    }

    /// **Create.** The node is booked first, so that the session can clean up whatever becomes of the reply.
    /// The server picks the number, unless the member is a downgrade and has its writer's.
    pub(super) fn create(&mut self, link: &Rc<Link>, id: Id, number: Option<i32>, (space, acl): (Space, Rc<[Acl]>)) {
        let Some(member) = self.members.get_mut(id) else { return };
        let makes_locker_node = number.is_none() && link.guess_missing(&self.lock.path, self.sweeper.marks());
        member.owes_child |= makes_locker_node && link.config.container_parents;
        let (kind, data) = (member.request.kind, member.request.data.clone());
        // A permit's node has to come after the one in the turnstile.
        let alone = member.request.guess.is_some() || kind == Kind::Permit;
        let stem = kind.stem(if let Rule::Among(call) = &member.request.rule { Some(&call.tag) } else { None });
        let name = number.map(|number| Node::new(kind, &stem, number).name);
        let path = path::join(&self.lock.path, name.as_deref().unwrap_or(&stem));
        let voucher = member.booking.insert(link.book(&path, space)).voucher();
        self.members.shift(id, |_| Phase::Creating);
        self.start(link, |link, _| async move {
            let data = data.get().unwrap_or(link.config.identity.as_bytes());
            let outcome = match number {
                Some(_) => Box::pin(link.create(&path, data, Mode::Ephemeral, &acl, &voucher)).await,
                None => link.enqueue(path, data.into(), acl, voucher, alone).await,
            };
            let node = |given: i64| Node::new(kind, &stem, number.unwrap_or(given as i32));
            match outcome {
                Ok((czxid, given)) => Event::Created(NewNode { id, node: node(given), czxid }),
                Err(Fault::Unknown) => Event::CreateLost(id, stem),
                Err(refusal) => Event::CreateRefused(id, refusal),
            }
        });
    }

    /// The reply names the node. Only a downgrade may have something to read before it takes its place.
    pub(super) fn created(&mut self, link: &Rc<Link>, new: NewNode) {
        let path = self.node_path(&new.node);
        if let Some(booking) = self.members.get_mut(new.id).and_then(|member| member.booking.as_mut()) {
            booking.confirm(&path);
        }
        let Some((writer, path)) = self.unwatched_writer(new.id) else { return self.take_place(link, new) };
        self.start(link, |link, _| async move {
            Event::WriterRead(writer, link.stat(&path).await.map(|stat| stat.is_some()), new)
        });
    }

    /// The member is in the queue, but knows nothing yet of what is ahead of it.
    pub(super) fn take_place(&mut self, link: &Rc<Link>, NewNode { id, node, czxid }: NewNode) {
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
            self.overflowed(link, id, czxid);
        } else {
            if let Rule::Beside(writer) = member.request.rule.clone() {
                self.downgrade(link, id, &writer);
            }
            self.watch_soon(id);
        }
    }

    /// **List.** The listing is sent right behind the create, so a free lock takes one round trip.
    /// Its reply becomes the view, and each member that it shows starts to wait.
    pub(super) fn list(&mut self, link: &Rc<Link>) {
        let (which, strangers) = self.lists.begin(link.disconnects());
        self.start(link, |link, path| async move {
            Event::Listed(which, Listing::read_batched(&link, &path, &strangers).await)
        });
    }

    /// **Wait.** Every update looks at the first waiter. It waits while a node is in its way, and after that until
    /// [`decide`] has enough evidence. Returns what it waits for, or `None` once it is granted.
    pub(super) fn consider(&mut self, link: &Rc<Link>, id: Id) -> Option<Obstacle> {
        let member = self.members.get(id);
        let Some((request, Phase::Waiting(place))) = member.map(|member| (&member.request, member.phase())) else {
            return Some(Obstacle::Server);
        };
        let (node, token, own_watch) = (place.node.clone(), FencingToken::new(place.czxid), place.watch_state.get());
        let obstacle = match &request.rule {
            Rule::Among(call) => self.await_room(link, &node, call.limit.load(Ordering::SeqCst), request.waits()),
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

    /// The first waiter watches the two nearest nodes that are in its way.
    pub(super) fn watch_ahead(&mut self, link: &Rc<Link>, node: Node) {
        if node.kind == Kind::Stranger {
            let path = self.node_path(&node);
            log!(warn, node = path, "waiting behind an unknown ephemeral node, since it has an earlier number");
        }
        log!(debug, path = &**self.path(), behind = &*node.name, "waiting");
        let watched = node.clone();
        let watch = self.start_abortable(link, |link, parent| async move {
            link.follow(|| path::join(&parent, &node.name), Until::Gone, None).await;
            Event::Went(node)
        });
        self.waits.ahead.reserve_exact(1);
        self.waits.ahead.push((watched, watch));
    }

    /// One of them has gone. If it was the last, this update usually grants with no further read.
    pub(super) fn went(&mut self, node: &Node) {
        self.waits.ahead.retain(|(watched, _)| watched != node);
        self.view.saw_go(node);
    }

    /// **Grant.** The caller gets a hold, which rests on the session's lease and on the node's booking.
    pub(super) fn grant(&mut self, id: Id, token: FencingToken, lease: Arc<Lease>) {
        let Some(place) = self.members.phase(id).and_then(Phase::place) else { return };
        let hold = Hold::new(self.lock.clone(), self.node_path(&place.node), token, lease);
        if place.revoked {
            mark!("a waiter was revoked before its grant");
            hold.revoke();
        }
        self.members.shift(id, |phase| phase.granted(hold.clone()));
        if let Some(member) = self.members.get_mut(id) {
            member.booking.as_ref().inspect(|booking| booking.backs(&hold));
            member.answer(Ok(hold));
        }
    }

    /// **Leave.** The caller has ended its hold, or no longer wants its place. If it has a node, that is withdrawn.
    pub(super) fn leave(&mut self, link: Option<&Rc<Link>>, id: Id, release: Release) {
        if let Some(member) = self.members.get_mut(id) {
            (member.request.reply, member.release) = (None, Some(release));
            self.dismiss(link, id);
        }
    }

    /// The next member need not wait for the delete. This one ends when that is confirmed, which tells its caller.
    pub(super) fn withdraw(&mut self, link: &Rc<Link>, id: Id) {
        let Some(place) = self.members.wanted_place_mut(id) else { return };
        // The delete uses up a watch that the server has. Cancelling it would be one more request, and
        // so would setting it again on the next connection.
        let watch = place.watch.take().filter(|_| place.watch_state.get() != WatchState::Polled);
        let path = path::join(&self.lock.path, &place.node.name);
        self.members.shift(id, Phase::withdrawn);
        self.start(link, |link, _| async move {
            match delete(&link, &path, watch).await {
                Ok(()) => Event::Deleted(id),
                Err(error) => Event::DeleteRefused(id, path, error),
            }
        });
    }
}
