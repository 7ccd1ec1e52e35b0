//! Owning an ephemeral node for a caller, as claims, presences and notes do.
//!
//! A task on the session thread has the [`NodeOwner`], from before the node's create is sent until it is gone,
//! whatever becomes of the caller. The caller has the [`Want`].

use std::cell::Cell;
use std::rc::Rc;
use std::sync::OnceLock;

use tokio::sync::{oneshot, watch};

use crate::error::Error;
use crate::exit::Unfinished;
use crate::session::{Fault, Link, Links, Share, unless};
use crate::thread;

/// Dropping it has the node deleted.
pub(crate) struct Want(watch::Receiver<OnceLock<Unfinished>>);

impl Want {
    /// Has an exit of the process wait briefly for the owner to finish.
    pub(crate) fn delay_exit(&self) {
        // In a forked process anything may have been locked at the fork.
        if !thread::is_forked() {
            self.0.borrow().get_or_init(Unfinished::new);
        }
    }

    pub(super) fn has_owner(&self) -> bool {
        self.0.has_changed().is_ok()
    }
}

impl Drop for Want {
    fn drop(&mut self) {
        // In a forked process the node is the parent's, so its owner must not be woken.
        if thread::is_forked() {
            std::mem::forget(self.0.clone());
        }
    }
}

pub(crate) struct NodeOwner {
    wanted: watch::Sender<OnceLock<Unfinished>>,
    /// Dropped when the node is gone, or used if it cannot be deleted.
    failure: Cell<Option<oneshot::Sender<Error>>>,
    /// The node's part of the locker's room, unless the caller keeps that.
    share: Option<Share>,
}

impl NodeOwner {
    /// The receiver is for [`confirm`](super::confirm).
    pub(crate) fn new(share: Option<Share>) -> (Self, Want, oneshot::Receiver<Error>) {
        let ((wanted, want), (failure, outcome)) = (watch::channel(OnceLock::new()), oneshot::channel());
        (Self { wanted, failure: Some(failure).into(), share }, Want(want), outcome)
    }

    pub(crate) fn is_wanted(&self) -> bool {
        !self.wanted.is_closed()
    }

    /// Waits until the [`Want`] is dropped.
    pub(super) async fn dropped(&self) {
        self.wanted.closed().await;
    }

    pub(crate) fn unless_dropped<T>(&self, work: impl Future<Output = T>) -> impl Future<Output = Option<T>> {
        unless(self.dropped(), work)
    }

    /// Runs `serve` in one session after the other, until it returns. A node goes with its session,
    /// so after each, `starts_over` says whether another node will do.
    pub(crate) async fn run<F: Future<Output = Result<(), Error>>>(
        &self,
        links: &mut Links,
        serve: impl Fn(Rc<Link>) -> F,
        starts_over: impl Fn() -> bool,
    ) -> Result<(), Error> {
        // Only the wait for a session is cut short. Within one, `serve` may have a node to delete.
        while self.unless_dropped(links.with(|_| async {})).await.is_some() {
            match links.with(&serve).await? {
                None if starts_over() => {}
                outcome => return outcome.unwrap_or(Ok(())),
            }
        }
        Ok(())
    }

    /// Runs `delete` until it succeeds. The caller hears of a refusal, and the node at `path` goes on taking up room.
    pub(crate) async fn delete(&self, link: &Link, path: &str, delete: impl AsyncFn() -> Result<(), Fault>) {
        let delete = async || delete().await.map_err(|fault| fault.at("delete", path));
        if let Err(error) = delete().await {
            let _share = self.share.is_none().then(|| link.room.overdraw(path));
            self.failure.take().map(|failure| failure.send(error.clone()));
            link.insist(error, delete).await;
        }
    }
}
