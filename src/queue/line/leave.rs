//! The ends of a node: given up by its member, or deleted by someone else.

use std::pin::pin;
use std::rc::Rc;

use futures_util::future::{Either, select};

use super::Line;
use super::members::Phase;
use crate::error::{Error, LossReason};
use crate::queue::inbox::{Id, Release, Rule};
use crate::session::{Link, WatchState};
use crate::user_code::log;

impl Line {
    /// The caller no longer wants its place, or has ended its hold.
    pub(super) fn leave(&mut self, link: Option<&Rc<Link>>, id: Id, release: Release) {
        if let Some(member) = self.members.get_mut(id) {
            (member.request.reply, member.release) = (None, Some(release));
            self.dismiss(link, id);
        }
    }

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

    fn dismiss(&mut self, link: Option<&Rc<Link>>, id: Id) {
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

    /// Deletes a member's node.
    pub(super) fn withdraw(&mut self, link: &Rc<Link>, id: Id) {
        let Some(place) = self.members.wanted_place_mut(id) else { return };
        // The delete uses up a watch that the server has. Cancelling it would be one more request, and
        // so would setting it again on the next connection.
        let watch = place.watch.take().filter(|_| place.watch_state.get() != WatchState::Polled);
        let node = place.node.clone();
        self.members.shift(id, Phase::withdrawn);
        let (session, path) = (link.clone(), self.node_path(&node));
        let work = async move {
            let mut deleted = pin!(delete(&session, &path));
            if let Some(_watch) = watch
                && let Either::Left((outcome, _)) = select(&mut deleted, Box::pin(session.disconnected())).await
            {
                return outcome;
            }
            deleted.await
        };
        self.after(link, work, move |line, link, outcome| match outcome {
            Ok(()) => line.start_over(id, LossReason::NodeDeleted),
            Err(error) => line.insist(link, id, line.node_path(&node), error),
        });
    }

    /// After a delete was refused: tells the caller, and keeps the node on its account until it is gone.
    fn insist(&mut self, link: &Rc<Link>, id: Id, path: String, error: Error) {
        let (session, share) = (link.clone(), link.room.overdraw(self.path()));
        if let Some(member) = self.members.get_mut(id) {
            member.answer(Err(error.clone()));
            member.release.take().map(|(failure, _)| failure.send(error.clone()));
        }
        let work = async move {
            let _share = share;
            session.insist(error, async || delete(&session, &path).await).await;
        };
        self.after(link, work, move |line, _, ()| line.start_over(id, LossReason::NodeDeleted));
    }

    /// A member's node is gone. That is news unless the member is deleting it.
    pub(super) fn vanished(&mut self, id: Id) {
        let Some(phase) = self.members.phase(id) else { return };
        let Some(place) = phase.wanted_place() else { return };
        let held = phase.hold().inspect(|hold| _ = hold.end(LossReason::NodeDeleted)).is_some();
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
        // The other rules rest on something that only the recipe can set up again. That still stands
        // if it was the line that gave the node up, for its number.
        let stands = matches!(member.request.rule, Rule::Turn) || overflowed && reason == LossReason::NodeDeleted;
        if member.is_awaited() && stands {
            member.owes_child = false;
            self.members.shift(id, |_| Phase::Unsent);
        } else {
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

async fn delete(link: &Link, path: &str) -> Result<(), Error> {
    link.dequeue(path.into()).await.map_err(|fault| fault.at("delete", path))
}
