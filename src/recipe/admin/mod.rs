//! What an operator does to all the locks under a path.

mod prune;
mod survey;
mod unused;
mod walk;

pub use survey::Survey;
pub use unused::Unused;

use crate::blocking::also_blocking;
use crate::error::Error;
use crate::lock::Participant;
use crate::locker::Locker;
use crate::queue::Deadlock;

also_blocking!(
    /// For an operator's tools, which look at many locks at once.
    impl Locker {
        /// Every lock in use at or under `root`, with its [`participants`](Self::participants). It lists the tree in
        /// batches, and goes on past what it may not read. Cancel safe.
        ///
        /// # Errors
        ///
        /// [`Error::InvalidInput`] for a bad `root`, or [`Error::Unreachable`] after the connect timeout.
        pub async fn survey(&self, root: &str) -> Result<Survey, Error> {
            survey::survey(&self.queues.session, root).await
        }

        /// The cycles of waits in which any of `participants` holds a lock. Cancel safe.
        ///
        /// It proves those among callers that [detect deadlocks](crate::Builder::detect_deadlocks), if it may read their
        /// notes. It infers others from the sessions of `participants`, so pass those of all the locks in question.
        ///
        /// # Errors
        ///
        /// [`Error::Unreachable`] after the connect timeout.
        pub async fn deadlocks(&self, participants: &[Participant]) -> Result<Vec<Deadlock>, Error> {
            self.queues.deadlocks(participants).await
        }

        /// Finds the locker nodes below `root` that a locker has made and nobody uses now, as crashes and short-lived
        /// processes leave them. It also finds the [cooldown](Self::start_cooldown) stamps of the locks there that have run out. Cancel safe.
        ///
        /// `progress` is told how many nodes have been looked at.
        ///
        /// # Errors
        ///
        /// As [`survey`](Self::survey).
        pub async fn find_unused(&self, root: &str, progress: impl FnMut(usize)) -> Result<Unused, Error> {
            unused::find_unused(&self.queues, root, false, progress).await
        }

        /// As [`find_unused`](Self::find_unused), and also every node that has had children, and now has neither those nor
        /// data. That is how an unused locker node of another client or an earlier release looks, but an emptied work queue too.
        ///
        /// # Errors
        ///
        /// As [`survey`](Self::survey).
        pub async fn find_emptied(&self, root: &str, progress: impl FnMut(usize)) -> Result<Unused, Error> {
            unused::find_unused(&self.queues, root, true, progress).await
        }

        /// Deletes those of the `unused` nodes that have not changed, and returns how many. `progress` is told that
        /// number as it grows. Refusals are added to [`Unused::skipped`].
        ///
        /// It reads each node again just before it deletes it, so it is safe while others contend. `cargo test --test
        /// large_trees -- --nocapture` prints how long 100,000 nodes take to prune and to list.
        ///
        /// # Errors
        ///
        /// [`Error::Unreachable`] after the connect timeout. Some nodes may have been deleted by then.
        ///
        /// # Cancel safety
        ///
        /// If the future is dropped, some nodes may have been deleted.
        pub async fn prune(&self, unused: &mut Unused, progress: impl FnMut(usize)) -> Result<usize, Error> {
            prune::prune(&self.queues.session, unused, progress).await
        }
    }
);
