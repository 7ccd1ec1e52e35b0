//! Who holds and who waits at a path, whichever recipe they use, and asking them to go.

use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::join_all;

use super::cluster::{controller_at, depose};
use super::semaphore;
use crate::blocking::also_blocking;
use crate::data::Updates;
use crate::data::observe::{Sight, Subject};
use crate::error::Error;
use crate::lock::{Participant, ParticipantKind};
use crate::locker::Locker;
use crate::queue::{Listing, PERMITS, Queues, REVOKE, TURNSTILE, describe};
use crate::session::{ChildrenVersion, Fault, Link, MultiFault, Op, Session, Until, path};

also_blocking!(
    /// Who holds and who waits.
    impl Locker {
        /// Who holds and who waits at `path`, in queue order, whichever recipe or client they use. A
        /// missing path has none. Cancel safe.
        ///
        /// # Errors
        ///
        /// [`Error::PermissionDenied`], [`Error::InvalidInput`], or [`Error::Unreachable`] after the
        /// connect timeout.
        pub async fn participants(&self, path: &str) -> Result<Vec<Participant>, Error> {
            at(&self.queues, &self.queues.lock_id(path)?.path).await
        }

        /// The [`participants`](Self::participants) now, and again whenever they differ. Changes in quick
        /// succession may show as one. It goes on after an error item or a new session, and ends when
        /// the locker closes. Waiting for an item is cancel safe.
        ///
        /// Every change reads the whole queue again, so this is for a display, not for every waiter.
        ///
        /// # Errors
        ///
        /// [`Error::InvalidInput`] for a bad path. An item can be [`Error::PermissionDenied`].
        pub fn observe_participants(&self, path: &str) -> Result<Updates<Result<Vec<Participant>, Error>>, Error> {
            Ok(Roster(self.queues.lock_id(path)?.path).observe(&self.queues))
        }

        /// Asks a participant to let go, as Curator's `Revoker` does. It hears of that through
        /// [`Hold::revoked`](crate::Hold::revoked), and may ignore it. False if it has gone already.
        ///
        /// # Errors
        ///
        /// [`Error::InvalidInput`] for a latch's or a controller's node, and those of [`participants`](Self::participants).
        ///
        /// # Cancel safety
        ///
        /// If the future is dropped, the request may or may not be made.
        pub async fn revoke(&self, participant: &Participant) -> Result<bool, Error> {
            let path = participant.node_path.clone();
            let cause = match participant.kind {
                ParticipantKind::Latch => "it is a latch's, and rewriting that strands Curator's next candidate",
                ParticipantKind::Controller => "it is a controller's, whose data the brokers read",
                _ => {
                    let write = Op::SetData { path, data: REVOKE.into(), version: None };
                    return alter(&self.queues.session, write, "revoke").await;
                }
            };
            Err(Error::invalid(format!("node to revoke {path:?}"), format!("{cause}; evict it instead")))
        }

        /// Breaks a lock by deleting a participant's node. False if it has gone already.
        ///
        /// This gives up exclusion: the next holder can start before the evicted one hears of it, and a
        /// Curator holder never hears. Only fencing tokens protect the resource then.
        ///
        /// # Errors
        ///
        /// As [`participants`](Self::participants).
        ///
        /// # Cancel safety
        ///
        /// If the future is dropped, the node may or may not be deleted.
        pub async fn evict(&self, participant: &Participant) -> Result<bool, Error> {
            let path = participant.node_path.clone();
            match participant.kind {
                ParticipantKind::Controller => depose(&self.queues, &path, participant.token).await,
                _ => alter(&self.queues.session, Op::Delete { path, version: None }, "delete").await,
            }
        }
    }
);

/// The participants at `path` in queue order.
pub(super) async fn at(queues: &Queues, path: &Arc<str>) -> Result<Vec<Participant>, Error> {
    let lock = path.clone();
    let read = move |link: Rc<Link>| async move { link.synced(&lock, || everyone(&link, &lock)).await };
    queues.session.look(path, read).await
}

/// The same, as this session's server knows them.
pub(super) async fn everyone(link: &Link, path: &str) -> Result<Vec<Participant>, Error> {
    if let Some(controller) = controller_at(link, path).await? {
        return Ok(vec![controller]);
    }
    let listing = Listing::read(link, path).await?;
    if listing.semaphore { semaphore::participants_at(link, path).await } else { describe(link, path, &listing).await }
}

/// A contender's name is never used twice, so this is safe to repeat.
async fn alter(session: &Session, op: Op, action: &'static str) -> Result<bool, Error> {
    let path = op.path().to_owned();
    path::validate_node(&session.servers.chroot, &path)?;
    let alter = move |link: Rc<Link>| async move {
        let mut maybe_done = false;
        loop {
            match link.multi(std::slice::from_ref(&op)).await {
                Ok(_) => return Ok(true),
                Err(MultiFault { fault: Fault::NoNode, .. }) => return Ok(maybe_done),
                Err(MultiFault { fault: Fault::Unknown, .. }) => maybe_done = true,
                Err(MultiFault { fault, .. }) => return Err(fault.at(action, op.path())),
            }
        }
    };
    session.ask(&path, alter).await
}

#[derive(Clone)]
struct Roster(Arc<str>);

impl Subject for Roster {
    type Value = Vec<Participant>;

    fn path(&self) -> &str {
        &self.0
    }

    async fn look(&self, link: &Link) -> Result<Sight<Self::Value>, Error> {
        // The versions are read first, so that no change falls between the look and the watch.
        let parents = [self.0.to_string(), path::join(&self.0, PERMITS), path::join(&self.0, TURNSTILE)];
        let stats = join_all(parents.iter().map(|parent| link.stat(parent))).await;
        let participants = everyone(link, &self.0).await?;

        let mut changes = Vec::new();
        for (parent, stat) in parents.into_iter().zip(stats) {
            match stat.ok().flatten() {
                // It can have no children.
                Some(stat) if stat.ephemeral_owner != 0 => changes.push((parent, Until::DataDiffers(Some(stat.mzxid)))),
                Some(stat) => changes.push((parent, Until::ChildrenDiffer(Some(ChildrenVersion::of(&stat))))),
                // When a semaphore's children appear, the watch on the path tells us.
                None if *parent == *self.0 => changes.push((parent, Until::ChildrenDiffer(None))),
                None => {}
            }
        }
        // A revocation shows in a node's data.
        changes.extend(participants.iter().map(|one| (one.node_path.clone(), Until::DataDiffers(Some(one.mzxid)))));
        Ok((participants, changes))
    }
}
