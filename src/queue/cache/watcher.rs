//! The task that looks after a kept node, on the session thread.

use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use super::Cache;
use super::turns::Turns;
use crate::lock::Hold;
use crate::queue::Listing;
use crate::session::{Link, Links, Until, unless};
use crate::time::{Moment, local_timeout};

/// A timer cannot be set for every span that a caller may ask for.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

impl Cache {
    /// Looks after the node that `hold` is on, until that hold ends.
    pub(super) async fn watch(&self, mut links: Links, hold: &Hold) {
        tokio::select! {
            biased;
            () = hold.revoked() => {}
            _ = links.with(async |link| self.watch_queue(&link, hold).await) => {}
            () = self.time_out(hold) => {}
        }
        self.amend(hold, Turns::close);
        hold.lost().await;
    }

    /// Returns when the queue can no longer be followed, since rivals might then wait unseen.
    async fn watch_queue(&self, link: &Link, hold: &Hold) {
        let since = link.disconnects();
        let Ok(listing) = Listing::read(link, &self.path).await else { return };
        if !listing.nodes.iter().any(|node| hold.node_path().ends_with(&*node.name)) {
            mark!("a cached node is missing from its listing");
            return;
        }
        let contended = listing.has_rival_of(hold.node_path());
        self.amend(hold, |turns| {
            turns.node.iter_mut().for_each(|node| node.least_lease = Some(link.least_lease()));
            if contended {
                turns.close_to_newcomers();
            }
        });
        let rival = async {
            if !contended {
                // Any change counts. A listing to make sure would cost the rival another round trip.
                link.watch_readable(since, &self.path, Until::ChildrenDiffer(listing.version)).await;
                self.amend(hold, Turns::close_to_newcomers);
            }
            pending::<()>().await
        };
        unless(link.disconnected(), pin!(rival)).await;
    }

    /// Has the node given up once it has been idle for long enough. Never returns.
    async fn time_out(&self, hold: &Hold) {
        loop {
            let (sooner, mut alarm) = (self.alarm_is_late.notified(), None);
            self.amend(hold, |turns| {
                if let Some(node) = &mut turns.node {
                    // If that time has passed, the node either goes now or is about to have a turn.
                    node.alarm = node.idle_until.filter(|until| *until > Moment::now());
                    alarm = node.alarm;
                }
            });
            let pause = alarm.map_or(LONGEST_SLEEP, |at| at.since(Moment::now()).min(LONGEST_SLEEP));
            local_timeout(pause, sooner).await;
        }
    }

    /// Applies `change` if `hold` is still on the kept node, and gives that up if it is then spent.
    pub(super) fn amend<T>(&self, hold: &Hold, change: impl FnOnce(&mut Turns) -> T) {
        let mut turns = self.turns.lock();
        if turns.node.as_ref().is_some_and(|node| node.kept.hold.node_path() == hold.node_path()) {
            let wakers = (change(&mut turns), turns.spent(hold.clock().now()));
            drop(turns);
            drop(wakers);
            self.changed.notify_waiters();
        }
    }
}
