//! A locker's observers of ordinary nodes, and its presences.

use super::follow::{ChildrenAt, DataAt};
use super::observe::Subject;
use super::{Presence, Tree, observe_tree};
use crate::blocking::also_blocking;
use crate::data::{Stat, Updates};
use crate::error::Error;
use crate::locker::Locker;
use crate::session::{Name, path};

also_blocking!(
    /// Observers and presences.
    impl Locker {
        /// A node's data and version now, and again after each change. `None` stands for a missing node.
        ///
        /// The stream waits through outages and session expiry, keeps the locker open, and ends when that is
        /// closed. A slow reader skips states, but always gets the last. While nothing changes it sends
        /// nothing. An error is reported once, and the stream looks again every second until it clears.
        /// Waiting for an item is cancel safe.
        ///
        /// A change costs three requests, two of which return the data. A locker's observers of one path share their
        /// requests, but a newcomer's first item takes a fresh read.
        ///
        /// ```
        /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
        /// # let zk = zklock_testcontainers::ZooKeeper::start()?;
        /// # let locker = zklock::Locker::connect(&zk.connect_string()).await?;
        /// use futures_util::TryStreamExt;
        ///
        /// let mut config = locker.observe_data("/config")?;
        /// assert_eq!(config.try_next().await?, Some(None));
        /// locker.create("/config", "fast").await?;
        /// assert_eq!(config.try_next().await?.flatten().unwrap().0, b"fast");
        /// # Ok(()) }
        /// ```
        ///
        /// # Errors
        ///
        /// [`Error::InvalidInput`] for a bad path. An item can be [`Error::PermissionDenied`] or [`Error::AuthFailed`].
        #[allow(clippy::type_complexity, reason = "an alias would hide the item")]
        pub fn observe_data(&self, path: &str) -> Result<Updates<Result<Option<(Vec<u8>, Stat)>, Error>>, Error> {
            self.check_path(path)?;
            Ok(DataAt(path.into()).observe(&self.queues))
        }

        /// The sorted names of a node's children now, and whenever they differ. A missing node has none.
        /// The stream behaves as that of [`observe_data`](Self::observe_data).
        ///
        /// Every change lists them all again. For many children, or for their data, use [`observe_tree`](Self::observe_tree).
        ///
        /// A change costs three requests, two of which list the children.
        ///
        /// # Errors
        ///
        /// As [`observe_data`](Self::observe_data).
        pub fn observe_children(&self, path: &str) -> Result<Updates<Result<Vec<String>, Error>>, Error> {
            self.check_path(path)?;
            Ok(ChildrenAt(path.into()).observe(&self.queues))
        }

        /// A node and all below it now, and again after each change. The tree of a missing node is empty.
        /// The stream behaves as that of [`observe_data`](Self::observe_data).
        ///
        /// The first tree is complete. After that only the nodes that change are read, until a reconnect has
        /// everything read again. A tree may show a part of a transaction, and then a later one has the rest.
        ///
        /// A node goes back to an earlier state only if the servers do, and never appears without its parent.
        ///
        /// Nothing announces a change of rights, so the observer asks about [unreadable](Tree::unreadable) nodes again
        /// every second, or less often if there are thousands. Some servers send no event for a new node that the
        /// locker may not read. It then goes unnoticed until the next reconnect, also by an `observe_children` of the
        /// tree's root in the same locker.
        ///
        /// ```
        /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
        /// # let zk = zklock_testcontainers::ZooKeeper::start()?;
        /// # let locker = zklock::Locker::connect(&zk.connect_string()).await?;
        /// use futures_util::TryStreamExt;
        /// use zklock::TreeChange;
        ///
        /// locker.create("/topics/orders", "6").await?;
        /// let mut topics = locker.observe_tree("/topics")?;
        /// assert_eq!(topics.try_next().await?.unwrap().get("/topics/orders"), Some(&b"6"[..]));
        ///
        /// locker.delete("/topics/orders").await?;
        /// let tree = topics.try_next().await?.unwrap();
        /// assert!(tree.changes().eq([("/topics/orders", TreeChange::Deleted)]));
        /// # Ok(()) }
        /// ```
        ///
        /// # Errors
        ///
        /// As [`observe_data`](Self::observe_data). Below the root, a node that may not be read is no error: the
        /// tree names it as [unreadable](Tree::unreadable). With more than 1,000,000 nodes,
        /// or 256 MiB of paths and data, the item is [`Error::LimitExceeded`] and the stream ends.
        ///
        /// # Large trees
        ///
        /// A tree has one recursive watch, whose events the server does not replay. So each reconnect reads the whole
        /// tree again. So does each new reader in the same locker, and the other readers wait for that. A reload keeps
        /// the old tree until the new one is complete, which takes up to twice the memory for the structure. Unchanged
        /// data is not kept twice.
        ///
        /// The tree is read in batches, and the session's heartbeats go between them. Each batch aims at 512 KiB, by an
        /// estimate from the last batch and from a sample of every 32nd node. Two layouts can still delay heartbeats on
        /// a slow link:
        ///
        /// - ZooKeeper cannot list one node's children in parts. So spread a large tree over many parents.
        /// - The sample can miss large nodes, which then all arrive in one batch. It can miss up to 31 in a row, or
        ///   more if they are scattered among small ones. So keep nodes of hundreds of kilobytes under a parent of
        ///   their own.
        ///
        /// In a debug build on loopback, a tree of 100,000 nodes with 100 bytes each loads in about 3 s and 3,500
        /// requests, and takes about 280 bytes a node. One change then costs one request, and allocates 6 KiB. `cargo
        /// test --test large_trees -- --nocapture` prints these figures.
        pub fn observe_tree(&self, path: &str) -> Result<Updates<Result<Tree, Error>>, Error> {
            self.check_path(path)?;
            Ok(observe_tree(&self.queues, path.into()))
        }

        /// Keeps an ephemeral node at `path`, and makes its missing parents. It returns once the node is there.
        ///
        /// It waits for as long as that takes: through outages, and while another session has a node at
        /// `path`, as it does just after a crash and restart.
        ///
        /// # Errors
        ///
        /// [`Error::NodeExists`] if a persistent node is in the way. [`Error::InvalidInput`] for a bad path,
        /// too much data, or a path at which this locker has a presence already. [`Error::PermissionDenied`],
        /// [`Error::LimitExceeded`], [`Error::AuthFailed`] or [`Error::Closed`].
        ///
        /// # Cancel safety
        ///
        /// Dropping the future leaves no node behind.
        pub async fn presence(&self, path: &str, data: impl Into<Vec<u8>>) -> Result<Presence, Error> {
            self.check_path(path)?;
            if path == "/" {
                return Err(Error::invalid("path \"/\"", "a presence needs a node of its own, such as /workers/name"));
            }
            Presence::start(self.queues.clone(), Name::Exact(path.into()), data.into()).await
        }

        /// As [`presence`](Self::presence), at `prefix` followed by a ten-digit number that the server picks.
        ///
        /// # Errors
        ///
        /// As [`presence`](Self::presence).
        pub async fn presence_sequential(&self, prefix: &str, data: impl Into<Vec<u8>>) -> Result<Presence, Error> {
            path::validate_prefix(&self.queues.session.servers.chroot, prefix)?;
            Presence::start(self.queues.clone(), Name::Prefix(prefix.into()), data.into()).await
        }
    }
);
