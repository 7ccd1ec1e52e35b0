//! A locker's contenders at one path, as one state machine on the session thread.
//!
//! The line owns each node from before its create is sent until it is known to be gone, whatever
//! becomes of the caller. Its members share one view of the queue, and only the first waiter
//! watches other sessions' nodes. Each update takes in everything that has happened, in the server's
//! order, and only then decides.
//!
//! [`members`], [`view`] and [`grant`] hold the state and the rules, and do no I/O. The other files
//! follow a member's way: [`join`], [`list`], [`wait`] or [`downgrade`], [`own_watch`] and [`leave`].

mod downgrade;
mod grant;
mod invariants;
mod join;
mod leave;
mod list;
mod members;
mod own_watch;
mod sorted;
mod view;
mod wait;

use std::rc::Rc;
use std::sync::Arc;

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

/// What to do with the line once a request has been answered or a watch has fired.
type Step = Box<dyn FnOnce(&mut Line)>;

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
    /// Requests, watches and timers.
    pending: FuturesUnordered<LocalBoxFuture<'static, Option<Step>>>,
    joins: join::State,
    lists: list::State,
    waits: wait::State,
    unwatched: own_watch::State,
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
                Some(step) = self.pending.next() => step.into_iter().for_each(|step| step(self)),
                () = self.inbox.woken() => {}
            }
        }
    }

    /// `link` is `None` between sessions, and an error if the servers refuse to open one.
    fn update(&mut self, link: Result<Option<Rc<Link>>, Error>) {
        let current = link.as_ref().ok().and_then(Option::as_ref);
        for command in self.inbox.take() {
            match command {
                Command::Join(id, request) => self.members.add(id, request),
                Command::Leave(id, release) => self.leave(current, id, release),
                Command::Refuse(id, error) => self.refuse(current, id, *error),
                Command::Locate(id, reply) => {
                    if let Some(Phase::Waiting(place)) = self.members.phase(id) {
                        let _ = reply.send((self.node_path(&place.node), place.czxid));
                    }
                }
            }
        }
        while let Some(Some(step)) = self.pending.next().now_or_never() {
            step.into_iter().for_each(|step| step(self));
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

    /// Starts `work`, and later gives its output to `then`. Requests go out in the order of these calls.
    fn after<T: 'static>(
        &self,
        link: &Rc<Link>,
        work: impl Future<Output = T> + 'static,
        then: impl FnOnce(&mut Self, &Rc<Link>, T) + 'static,
    ) {
        self.pending.push(work.map(Self::step(link, then)).map(Some).boxed_local());
    }

    /// As [`after`](Self::after), for as long as the result is kept.
    fn after_unless_dropped<T: 'static>(
        &self,
        link: &Rc<Link>,
        work: impl Future<Output = T> + 'static,
        then: impl FnOnce(&mut Self, &Rc<Link>, T) + 'static,
    ) -> AbortOnDrop {
        let (work, handle) = abortable(work.map(Self::step(link, then)));
        self.pending.push(work.map(Result::ok).boxed_local());
        AbortOnDrop(handle)
    }

    fn step<T: 'static, F>(link: &Rc<Link>, then: F) -> impl FnOnce(T) -> Step + use<T, F>
    where
        F: FnOnce(&mut Self, &Rc<Link>, T) + 'static,
    {
        let link = link.clone();
        move |output| Box::new(move |line| then(line, &link, output))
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
