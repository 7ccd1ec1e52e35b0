//! The caller's side of a node: the ways to own one, each of which gives it back when it is dropped.

use std::sync::Arc;

use futures_util::FutureExt;
use tokio::sync::oneshot;

use super::inbox::{Answer, Id, Inboxes};
use super::{Kind, Queues};
use crate::error::{Error, LossReason};
use crate::lock::{BRIEFLY, Confirmation, Guard, Hold, Release};
use crate::session::{Session, Share};
use crate::thread;
use crate::user_code::contain_waker;

/// A place in a queue that has not been granted yet. Dropping it gives it up.
pub(crate) struct Joined {
    pub(super) ticket: Ticket,
    pub(super) answer: oneshot::Receiver<Answer>,
}

/// A place that has been granted.
pub(super) struct Held {
    pub(super) hold: Hold,
    ticket: Ticket,
}

impl Joined {
    pub(crate) fn granted(self) -> impl Future<Output = Result<Guard, Error>> {
        self.held().map(|held| held.map(Held::into_guard))
    }

    pub(super) async fn held(self) -> Result<Held, Error> {
        let Self { mut ticket, answer } = self;
        match ticket.queues.session.answer(answer).await {
            Ok(hold) => {
                ticket.queues.look_for_rivals(&hold, ticket.kind);
                Ok(Held { hold, ticket })
            }
            Err(error) => {
                // Or else the node of this failed try could make the caller's next one fail.
                let clock = ticket.queues.session.clock;
                Box::pin(clock.timeout(BRIEFLY, contain_waker(ticket.hand_back())).map(|_| Err(error))).await
            }
        }
    }
}

impl Held {
    pub(super) fn into_guard(self) -> Guard {
        Guard::new(self.hold, self.ticket)
    }

    pub(super) fn into_kept(mut self) -> Kept {
        let place = self.ticket.share.take().map(|share| (self.ticket.queues.inboxes.clone(), self.ticket.id, share));
        Kept { hold: self.hold, place }
    }
}

/// A node that is held for no caller in particular. Unlike a guard, it does not keep the session open.
pub(super) struct Kept {
    pub(super) hold: Hold,
    place: Option<(Arc<Inboxes>, Id, Share)>,
}

impl Kept {
    /// The result is for [`confirm`].
    pub(super) fn give_up(&mut self) -> oneshot::Receiver<Error> {
        let (failure, outcome) = oneshot::channel();
        if let Some((inboxes, id, _share)) = self.place.take().filter(|_| !thread::is_forked()) {
            self.hold.end(LossReason::Released);
            inboxes.leave(self.hold.path(), id, failure);
        }
        outcome
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        self.give_up();
    }
}

/// A caller's node, waiting or held.
pub(super) struct Ticket {
    pub(super) queues: Arc<Queues>,
    pub(super) path: Arc<str>,
    pub(super) id: Id,
    pub(super) kind: Kind,
    /// `None` once the node has been handed back.
    pub(super) share: Option<Share>,
}

impl Ticket {
    pub(super) fn hand_back(&mut self) -> oneshot::Receiver<Error> {
        let (failure, outcome) = oneshot::channel();
        // In a forked process the node is the parent's, and the inboxes may have been locked at the fork.
        if self.share.take().is_some() && !thread::is_forked() {
            self.queues.inboxes.leave(&self.path, self.id, failure);
        }
        outcome
    }
}

impl Release for Ticket {
    fn release(mut self: Box<Self>) -> Confirmation {
        let outcome = self.hand_back();
        async move { confirm(&self.queues.session, &self.path, outcome).await }.boxed()
    }
}

/// Waits for the outcome of a release. Its sender is dropped once the node is gone.
pub(crate) async fn confirm(session: &Session, path: &str, outcome: oneshot::Receiver<Error>) -> Result<(), Error> {
    session.check_caller(path)?;
    match session.while_answered(contain_waker(outcome)).await {
        Ok(Ok(failure)) => Err(failure),
        // Closing the locker deletes its nodes too.
        Ok(Err(_)) => Ok(()),
        Err(waited) => Err(session.unreachable(path, waited)),
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if self.share.is_some() {
            self.hand_back();
        }
    }
}
