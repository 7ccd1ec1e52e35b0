//! The other ends of a member: its call fails, its delete is refused, or someone else deletes its node.

use std::pin::pin;
use std::rc::Rc;

use futures_util::TryFutureExt;
use futures_util::future::{Either, select};

use super::members::Phase;
use super::{AbortOnDrop, Event, Line};
use crate::error::{Error, LossReason};
use crate::queue::inbox::{Id, Rule};
use crate::session::Link;
use crate::user_code::log;

impl Line {
    /// Fails the call of a member that has not been granted the lock.
    pub(super) fn refuse(&mut self, link: Option<&Rc<Link>>, id: Id, error: Error) {
        if let Some(member) = self.members.get_mut(id).filter(|member| member.is_awaited()) {
            member.answer(Err(error));
            self.dismiss(link, id);
        }
    }

    /// Tells a member's caller that there is someone to wait for. Only a patient guess goes on waiting.
    pub(super) fn report_busy(&mut self, link: &Rc<Link>, id: Id) {
        let request = self.members.get_mut(id).map(|member| &mut member.request).filter(|request| request.patient);
        match request.and_then(|request| request.guess.take()) {
            Some(wrong) => {
                let _ = wrong.send(());
                self.members.shift(id, |phase| phase);
            }
            None => self.refuse(Some(link), id, Error::busy(self.path())),
        }
    }

    /// Ends a member, in whichever phase it is.
    pub(super) fn dismiss(&mut self, link: Option<&Rc<Link>>, id: Id) {
        let Some(member) = self.members.get(id) else { return };
        match (member.phase(), link) {
            // Unless its create can still be stopped, its node is withdrawn as soon as the name is known.
            (Phase::Creating, Some(link)) => {
                member.booking.iter().filter(|_| !member.owes_child).for_each(|booking| link.desert(booking))
            }
            (Phase::Unsent, _) if member.owes_child => {}
            (Phase::Unsent, _) | (_, None) => drop(self.members.remove(id)),
            (_, Some(link)) => self.withdraw(link, id),
        }
    }

    /// After a delete was refused: tells the caller, and keeps the node on its account until it is gone.
    pub(super) fn insist(&mut self, link: &Rc<Link>, id: Id, path: String, error: Error) {
        let share = link.room.overdraw(self.path());
        if let Some(member) = self.members.get_mut(id) {
            member.answer(Err(error.clone()));
            member.release.take().map(|(failure, _)| failure.send(error.clone()));
        }
        self.start(link, |link, _| async move {
            let _share = share;
            link.insist(error, async || delete(&link, &path, None).await).await;
            Event::Deleted(id)
        });
    }

    /// A member's node is gone. That is news unless the member is deleting it.
    pub(super) fn vanished(&mut self, id: Id) {
        let Some(phase) = self.members.phase(id) else { return };
        let Some(place) = phase.wanted_place() else { return };
        let held = phase.hold().inspect(|hold| _ = hold.end(LossReason::NodeDeleted)).is_some();
        mark!("a waiter's node is deleted", !held);
        log!(warn, path = &**self.path(), node = &*place.node.name, held, "someone deleted our node");
        // Whoever did that may have deleted the next member's node first.
        self.view.amend();
        self.start_over(id, LossReason::NodeDeleted);
    }

    /// For a member that has no node any more: it queues again if it still wants the lock.
    pub(super) fn start_over(&mut self, id: Id, reason: LossReason) {
        let Some(member) = self.members.get_mut(id) else { return };
        member.settle();
        let overflowed = member.phase().place().is_some_and(|place| place.node.is_overflowed());
        // A permit needs its turnstile and a downgrade its writer, which may have gone with the node, and only the
        // recipe can get them again. They still stand if the line itself deleted the node, for its overflowed number.
        let can_requeue = matches!(member.request.rule, Rule::Turn) || overflowed && reason == LossReason::NodeDeleted;
        if member.is_awaited() && can_requeue {
            member.owes_child = false;
            self.members.shift(id, |_| Phase::Unsent);
        } else {
            mark!("a permit or a downgrade loses its place", member.is_awaited());
            self.fail(id, |line| Error::lost(line.path(), reason));
        }
    }

    /// Ends a member that has no node, with an error for its caller if that still waits.
    pub(super) fn fail(&mut self, id: Id, error: impl FnOnce(&Self) -> Error) {
        if let Some(mut member) = self.members.remove(id).filter(|member| member.is_awaited()) {
            member.answer(Err(error(self)));
        }
    }
}

/// Keeps the `watch` on the node until the delete has used it up, or the connection has ended.
pub(super) async fn delete(link: &Link, path: &str, watch: Option<AbortOnDrop>) -> Result<(), Error> {
    let mut deleted = pin!(link.dequeue(path.into()).map_err(|fault| fault.at("delete", path)));
    if let Some(_watch) = watch
        && let Either::Left((outcome, _)) = select(&mut deleted, Box::pin(link.disconnected())).await
    {
        return outcome;
    }
    deleted.await
}
