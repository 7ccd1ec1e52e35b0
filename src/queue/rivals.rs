//! Finding out whether anyone waits for a lock that we hold.

use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;

use super::node::Node;
use super::{Kind, Listing, Queues};
use crate::error::Error;
use crate::lock::Hold;
use crate::session::{Link, Until, path, unless};
use crate::time::local_sleep;

impl Listing {
    /// Whether another contender has to wait for the holder of the node at `node_path`.
    pub(super) fn has_rival_of(&self, node_path: &str) -> bool {
        Node::parse(path::name(node_path)).is_some_and(|ours| self.last_to_wait_for(ours.kind) > ours.number)
    }

    /// The highest number among the nodes that conflict with one of this `kind`.
    fn last_to_wait_for(&self, kind: Kind) -> i32 {
        match self.exhausted {
            // Whoever comes now waits for the queue to drain, where no listing shows it.
            true => i32::MAX,
            false => self.nodes.iter().rfind(|other| other.kind.waits_for(kind)).map_or(i32::MIN, |last| last.number),
        }
    }
}

impl Queues {
    /// Lets `hold`, which is on a node of this `kind`, tell when it is [contended](Hold::contended).
    pub(super) fn look_for_rivals(self: &Arc<Self>, hold: &Hold, kind: Kind) {
        // Only a semaphore knows when its permits have run out.
        if kind != Kind::Permit {
            self.look_out(hold, until_rival);
        }
    }

    /// Waits until `hold` has a rival, or cannot look for one. Unlike [`Hold::contended`], it knows nothing of
    /// earlier rivals, and stops looking when it is dropped.
    pub(crate) async fn rival_of(&self, hold: &Hold) {
        let hold = hold.clone();
        let _ = self.session.repeat(move |link| until_rival(link, hold)).await;
    }

    /// Once someone asks, runs `look` until it succeeds or `hold` ends. Success means that there is a rival.
    pub(crate) fn look_out<F>(self: &Arc<Self>, hold: &Hold, look: impl Fn(Rc<Link>, Hold) -> F + Send + 'static)
    where
        F: Future<Output = Result<(), Error>>,
    {
        let queues = Arc::downgrade(self);
        hold.set_lookout(move |hold| {
            let (Some(queues), hold) = (queues.upgrade(), hold.clone()) else { return };
            queues.session.spawn(|mut links| async move {
                let looking = links.with(async |link| {
                    while look(link.clone(), hold.clone()).await.is_err() {
                        local_sleep(link.timeout() / 8).await;
                    }
                    hold.contend();
                });
                unless(hold.lost(), pin!(looking)).await;
            });
        });
    }
}

/// The readers of one locker share one lookout at a path, and it wakes them only for a new writer.
async fn until_rival(link: Rc<Link>, hold: Hold) -> Result<(), Error> {
    let Some(Node { kind, number, .. }) = Node::parse(path::name(hold.node_path())) else { return Ok(()) };
    let mut seen = if kind.is_reader() { i32::MIN } else { number };
    // A reader that has downgraded shares its writer's number.
    while seen <= number {
        let next = || next_conflict(link.clone(), hold.path().into(), kind, seen);
        seen = link.sharing.wait(hold.path(), (seen, kind.is_reader()), next).await?;
    }
    Ok(())
}

/// Waits until a node with a number above `seen` conflicts with one of this `kind`, and returns that number.
async fn next_conflict(link: Rc<Link>, path: String, kind: Kind, seen: i32) -> Result<i32, Error> {
    loop {
        let since = link.disconnects();
        let listing = Listing::read(&link, &path).await?;
        let (last, version) = (listing.last_to_wait_for(kind), listing.version);
        if last > seen {
            return Ok(last);
        }
        drop(listing);
        link.watch_readable(since, &path, Until::ChildrenDiffer(version)).await;
    }
}
