//! The task that keeps a presence's node: it creates that in each session, and writes the latest data.

use std::rc::Rc;
use std::sync::Arc;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use crate::error::Error;
use crate::queue::NodeOwner;
use crate::session::{Ephemeral, Fault, Link, Links, Name, Until, path};
use crate::time::local_timeout;
use crate::user_code::log;

/// What a presence and its keeper have in common.
pub(super) struct Shared {
    pub(super) name: Name,
    pub(super) state: Mutex<PresenceState>,
    /// There is new data.
    pub(super) changed: Notify,
}

#[derive(Default)]
pub(super) struct PresenceState {
    /// The node's latest path.
    pub(super) path: String,
    pub(super) data: Arc<[u8]>,
    /// Counts the calls of `set`.
    pub(super) edition: u64,
    /// The callers who wait for the node to have their edition or a later one.
    pub(super) waiting: Vec<(u64, oneshot::Sender<Result<(), Error>>)>,
    /// Whether another node is in the way.
    pub(super) blocked: bool,
}

pub(super) struct PresenceKeeper {
    pub(super) shared: Arc<Shared>,
    pub(super) owner: NodeOwner,
}

impl PresenceKeeper {
    pub(super) async fn run(self, mut links: Links) {
        let starts_over = || {
            self.shared.state.lock().blocked = false;
            true
        };
        while let Err(error) = self.owner.run(&mut links, |link| self.serve(link).map(Ok), starts_over).await
            && error != Error::Closed
        {
            self.answer(u64::MAX, Err(error));
            self.owner.unless_dropped(links.changed()).await;
        }
    }

    /// Keeps a node in one session. Returns once the presence is dropped and its node is gone.
    async fn serve(&self, link: Rc<Link>) {
        // No create is given up half way, so that it is always known whether there is a node.
        let (name, mut version) = (&self.shared.name, 1);
        while let Some(space) = self.owner.unless_dropped(link.space(name.path())).await {
            let ((edition, data), since) = (self.latest(), link.disconnects());
            match link.create_ephemeral(name, &data, version, space).await {
                Ok(node) => {
                    if let Name::Prefix(prefix) = name {
                        link.unmark(path::parent_or_root(prefix)).await;
                    }
                    self.shared.state.lock().path = node.path().into();
                    self.answer(edition, Ok(()));
                    tokio::select! {
                        biased;
                        () = self.keep(&link, &node, edition, since) => {}
                        () = node.gone(), if self.owner.is_wanted() => {}
                    }
                }
                Err(fault) => {
                    if let Err(error) = self.clear_the_way(&link, fault, &mut version).await {
                        self.retry_later(&link, error).await;
                    }
                }
            }
        }
    }

    /// Deals with the reason for which a create has failed. It may choose another `version` for the next.
    async fn clear_the_way(&self, link: &Link, fault: Fault, version: &mut usize) -> Result<(), Error> {
        let (shared, path) = (&self.shared, self.shared.name.path());
        match (fault, &shared.name) {
            (Fault::Unknown, _) => Ok(()),
            (Fault::NoNode, _) => link.make_parents(path).await,
            (Fault::NodeExists, Name::Exact(_)) => {
                let since = link.disconnects();
                let Some(other) = link.stat(path).await.map_err(|fault| fault.at("read", path))? else { return Ok(()) };
                if other.ephemeral_owner == 0 {
                    return Err(Fault::NodeExists.at("create", path));
                }
                let owner = other.ephemeral_owner;
                log!(warn, node = path, owner, "waiting for another node at this presence's path");
                // Its owner's late write would name its version, or the next, so our node must have neither.
                *version = if other.version <= 1 { 3 } else { 1 };
                shared.state.lock().blocked = true;
                let change = link.watch(path, Until::DataDiffers(Some(other.mzxid)));
                self.owner.unless_dropped(link.until_reconnect(since, change)).await;
                shared.state.lock().blocked = false;
                Ok(())
            }
            (fault, _) => Err(fault.at("create", path)),
        }
    }

    /// Keeps the data of `node` up to date, and deletes it in the end. Returns only if it is gone.
    /// It was made with edition `first`, when `since` connections had ended.
    async fn keep(&self, link: &Link, node: &Ephemeral<'_>, first: u64, mut since: u64) {
        let mut written = Some(first);
        while self.owner.is_wanted() {
            let (edition, data) = self.latest();
            if written == Some(edition) {
                let new_data = link.until_reconnect(since, self.shared.changed.notified());
                if self.owner.unless_dropped(new_data).await == Some(None) {
                    // The servers may have been restored to an older edition.
                    since = link.disconnects();
                    if self.owner.unless_dropped(node.differs_from(&data)).await == Some(true) {
                        written = None;
                    }
                }
                continue;
            }
            match node.set(&data).await {
                Ok(false) => return,
                Ok(true) => {
                    written = Some(edition);
                    self.answer(edition, Ok(()));
                }
                Err(fault) => self.retry_later(link, fault.at("write", node.path())).await,
            }
        }
        self.owner.delete(link, node.path(), async || node.delete().await).await;
    }

    async fn retry_later(&self, link: &Link, error: Error) {
        log!(warn, %error, "a presence is missing or out of date, and will try again");
        self.answer(u64::MAX, Err(error));
        self.owner.unless_dropped(local_timeout(link.timeout() / 8, self.shared.changed.notified())).await;
    }

    fn latest(&self) -> (u64, Arc<[u8]>) {
        let state = self.shared.state.lock();
        (state.edition, state.data.clone())
    }

    /// Answers the callers who wait for `edition` or an earlier one.
    fn answer(&self, edition: u64, outcome: Result<(), Error>) {
        let due = Vec::from_iter(self.shared.state.lock().waiting.extract_if(.., |(theirs, _)| *theirs <= edition));
        due.into_iter().for_each(|(_, reply)| drop(reply.send(outcome.clone())));
    }
}

impl Drop for PresenceKeeper {
    /// The locker has closed, or the task has panicked. The callers learn which from their replies being dropped.
    fn drop(&mut self) {
        let waiting = std::mem::take(&mut self.shared.state.lock().waiting);
        drop(waiting);
    }
}
