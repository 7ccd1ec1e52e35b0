//! A locker's contenders at one path, as one state machine on the session thread.
//!
//! The line owns each node from before its create is sent until it is known to be gone, whatever
//! becomes of the caller. Its members share one view of the queue, and only the first waiter
//! watches other sessions' nodes. Each update takes in everything that has happened, in the server's
//! order, and only then decides.
//!
//! Start at [`steps`], which follows one member from its call to its release. [`event`] lists all that can happen.
//! [`members`], [`view`] and [`grant`] hold the state and the rules, and do no I/O. The other files have the detours.

mod downgrade;
mod event;
mod grant;
mod invariants;
mod join;
mod leave;
mod list;
mod members;
mod own_watch;
mod sorted;
mod steps;
mod view;
mod wait;

use std::rc::Rc;
use std::sync::Arc;

use event::Event;
use futures_util::future::{AbortHandle, LocalBoxFuture, abortable};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use members::{Members, Phase};
use view::View;

use super::inbox::{Command, OpenInbox};
use super::node::Node;
use super::sweep::{Role, Sweeper};
use crate::error::{Error, LossReason};
use crate::lock::{ClientId, LockId};
use crate::session::{Link, Links, path};

/// Stops a piece of the line's pending work when it is dropped.
struct AbortOnDrop(AbortHandle);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub(super) struct Line {
    inbox: OpenInbox,
    lock: LockId,
    sweeper: Arc<Sweeper>,
    /// What its lock is to the sweeper, once it has asked the servers for a node.
    role: Option<Role>,
    members: Members,
    view: View,
    /// Requests, watches and timers, all of the current session. One that was stopped gives `None`.
    pending: FuturesUnordered<LocalBoxFuture<'static, Option<Event>>>,
    joins: join::Joins,
    lists: list::Lists,
    waits: wait::Waits,
    unwatched: own_watch::Unwatched,
}

impl Line {
    pub(super) fn new(inbox: OpenInbox, client: ClientId, sweeper: Arc<Sweeper>) -> Self {
        let lock = LockId { client, path: inbox.path.clone() };
        let (members, view, pending, joins, lists, waits, unwatched) = Default::default();
        Self { inbox, lock, sweeper, role: None, members, view, pending, joins, lists, waits, unwatched }
    }

    /// Returns when the last member has gone.
    pub(super) async fn run(&mut self, links: &mut Links) {
        loop {
            self.update(links.current());
            if self.members.is_empty() && self.inbox.close_if_empty() {
                return;
            }
            // A change of session comes first, so that no update applies one session's link to another's nodes.
            tokio::select! {
                biased;
                () = links.changed() => self.forget_session(),
                Some(event) = self.pending.next() => self.take_in(links.current().ok().flatten().as_ref(), event),
                () = self.inbox.woken() => {}
            }
        }
    }

    /// `link` is `None` between sessions, and an error if the servers refuse to open one.
    fn update(&mut self, link: Result<Option<Rc<Link>>, Error>) {
        let current = link.as_ref().ok().and_then(Option::as_ref);
        for command in self.inbox.take() {
            match command {
                Command::Join(id, request) => self.join(id, request),
                Command::Leave(id, release) => self.leave(current, id, release),
                Command::Refuse(id, error) => self.refuse(current, id, *error),
                Command::Locate(id, reply) => {
                    if let Some(Phase::Waiting(place)) = self.members.phase(id) {
                        let _ = reply.send((self.node_path(&place.node), place.czxid));
                    }
                }
            }
        }
        while let Some(Some(event)) = self.pending.next().now_or_never() {
            self.take_in(current, event);
        }
        if let Some(link) = current {
            self.advance(link);
            let created = self.send_creates(link);
            self.send_list(link, created);
        } else if let Err(error) = &link {
            self.refuse_unsent(error);
        }
        if cfg!(debug_assertions) {
            self.assert_invariants(current.is_some());
        }
    }

    fn path(&self) -> &Arc<str> {
        &self.lock.path
    }

    fn node_path(&self, node: &Node) -> String {
        path::join(self.path(), &node.name)
    }

    /// Starts `work` on `link` and the line's path. Requests go out in the order of these calls.
    fn start<F>(&self, link: &Rc<Link>, work: impl FnOnce(Rc<Link>, Arc<str>) -> F)
    where
        F: Future<Output = Event> + 'static,
    {
        self.pending.push(work(link.clone(), self.path().clone()).map(Some).boxed_local());
    }

    /// As [`start`](Self::start), for as long as the result is kept.
    fn start_abortable<F>(&self, link: &Rc<Link>, work: impl FnOnce(Rc<Link>, Arc<str>) -> F) -> AbortOnDrop
    where
        F: Future<Output = Event> + 'static,
    {
        let (work, handle) = abortable(work(link.clone(), self.path().clone()));
        self.pending.push(work.map(Result::ok).boxed_local());
        AbortOnDrop(handle)
    }

    /// A node counts only for the session that created it. The session has ended its holds.
    fn forget_session(&mut self) {
        (self.pending, self.view, self.joins, self.lists, self.waits, self.unwatched) = Default::default();
        self.inbox.set_blocked(false);
        for id in self.members.ids() {
            self.start_over(id, LossReason::SessionExpired);
        }
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        match self.role {
            Some(Role::Semaphore) => self.sweeper.remember(path::parent_or_root(self.path()).into(), Role::Semaphore),
            Some(role) => self.sweeper.remember(self.path().clone(), role),
            None => {}
        }
    }
}
