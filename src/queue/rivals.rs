//! Finding out whether anyone waits for a lock that we hold.

use std::rc::Rc;
use std::sync::Arc;

use super::node::Node;
use super::{Kind, Listing, Queues};
use crate::error::Error;
use crate::guard::Hold;
use crate::session::{Link, Until, path};
use crate::time::local_sleep;

impl Listing {
    /// Whether another contender has to wait for the holder of the node at `node_path`.
    pub(super) fn has_rival_of(&self, node_path: &str) -> bool {
        // A reader that has downgraded shares its writer's number.
        let waits = |ours: &Node, other: &Node| other.number > ours.number && other.kind.waits_for(ours.kind);
        Node::parse(path::name(node_path)).is_some_and(|ours| self.nodes.iter().any(|other| waits(&ours, other)))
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
                tokio::select! {
                    biased;
                    _ = hold.lost() => {}
                    _ = looking => {}
                }
            });
        });
    }
}

async fn until_rival(link: Rc<Link>, hold: Hold) -> Result<(), Error> {
    loop {
        let listing = Listing::read(&link, hold.path()).await?;
        if listing.has_rival_of(hold.node_path()) {
            return Ok(());
        }
        link.watch_readable(hold.path(), Until::ChildrenDiffer(listing.pzxid)).await;
    }
}
