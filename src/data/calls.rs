//! A locker's reads and writes of ordinary nodes.

use super::znode::{Stat, Znode};
use crate::error::Error;
use crate::fence::transaction::Transaction;
use crate::lock::Hold;
use crate::locker::Locker;
use crate::session::path;

impl Locker {
    /// Starts writes that commit only while `hold`, which must come from this locker, stands.
    pub fn transaction(&self, hold: &Hold) -> Transaction {
        Transaction::new(self.queues.clone(), hold)
    }

    /// What the server records about a node, or `None` if there is no such node. Cancel safe.
    ///
    /// # Errors
    ///
    /// As [`read`](Self::read), but for [`Error::NoNode`].
    pub async fn exists(&self, path: &str) -> Result<Option<Stat>, Error> {
        Znode::at(&self.queues.session, path)?.exists().await
    }

    /// A node's data and version, after this session's server has caught up with the leader.
    /// Cancel safe.
    ///
    /// # Errors
    ///
    /// [`Error::NoNode`], [`Error::PermissionDenied`], [`Error::InvalidInput`], or
    /// [`Error::Unreachable`] after the connect timeout.
    pub async fn read(&self, path: &str) -> Result<(Vec<u8>, Stat), Error> {
        Znode::at(&self.queues.session, path)?.read().await
    }

    /// The names of a node's children, sorted. Cancel safe.
    ///
    /// # Errors
    ///
    /// As [`read`](Self::read).
    pub async fn children(&self, path: &str) -> Result<Vec<String>, Error> {
        Znode::at(&self.queues.session, path)?.children().await
    }

    /// Creates a persistent node and its missing parents. No lock guards it.
    ///
    /// # Errors
    ///
    /// [`Error::NodeExists`], and those of [`compare_and_set`](Self::compare_and_set).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the outcome is unknown.
    pub async fn create(&self, path: &str, data: impl Into<Vec<u8>>) -> Result<(), Error> {
        Znode::at(&self.queues.session, path)?.create(data.into()).await
    }

    /// Creates a persistent node, and its missing parents, at `prefix` followed by a ten-digit number
    /// that grows within its parent. Returns its path.
    ///
    /// # Errors
    ///
    /// As [`set`](Self::set). Trying again after [`Error::UnknownOutcome`] may give two nodes, so put
    /// something in the data that tells them to be the same.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the outcome is unknown.
    pub async fn create_sequential(&self, prefix: &str, data: impl Into<Vec<u8>>) -> Result<String, Error> {
        let node = Znode::numbered(&self.queues.session, prefix)?;
        self.queues.keep_node(path::parent_or_root(prefix), node.create_sequential(data.into())).await
    }

    /// Sets the data of a node that exists, whatever its version. No lock guards it.
    ///
    /// # Errors
    ///
    /// [`Error::UnknownOutcome`] if the reply is lost, and those of [`read`](Self::read).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the outcome is unknown.
    pub async fn set(&self, path: &str, data: impl Into<Vec<u8>>) -> Result<Stat, Error> {
        Znode::at(&self.queues.session, path)?.set(None, data.into()).await
    }

    /// Deletes a node that has no children. No lock guards it.
    ///
    /// # Errors
    ///
    /// [`Error::NotEmpty`], and those of [`set`](Self::set).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the outcome is unknown.
    pub async fn delete(&self, path: &str) -> Result<(), Error> {
        Znode::at(&self.queues.session, path)?.delete().await
    }

    /// Deletes a node and all below it, if it exists. That takes many requests, and goes on after a lost
    /// reply. Any lock in there is broken, as by [`evict`](Self::evict).
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] for a bad path or the root, [`Error::PermissionDenied`], [`Error::Unreachable`],
    /// or [`Error::Other`] if someone keeps creating nodes there. A part may have been deleted by then.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, a part may have been deleted.
    #[doc(alias = "delete_all")]
    pub async fn delete_recursive(&self, path: &str) -> Result<(), Error> {
        Znode::at(&self.queues.session, path)?.delete_recursive().await
    }

    /// Sets a node's data if it is still at `version`.
    ///
    /// # Errors
    ///
    /// [`Error::BadVersion`] if it is not, [`Error::UnknownOutcome`] if the reply is lost, and those
    /// of [`read`](Self::read).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the outcome is unknown.
    pub async fn compare_and_set(&self, path: &str, version: i32, data: impl Into<Vec<u8>>) -> Result<Stat, Error> {
        Znode::at(&self.queues.session, path)?.compare_and_set(version, data.into()).await
    }

    /// Replaces a node's data with `change` of it, and starts again whenever someone else wrote
    /// first. For a missing node `change` gets `None`, and the node is created. Returns what it wrote.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let zk = zklock_testcontainers::ZooKeeper::start()?;
    /// # let locker = zklock::Locker::connect(&zk.connect_string()).await?;
    /// let append = |old: Option<&[u8]>| [old.unwrap_or_default(), b"x"].concat();
    /// locker.update("/tally", append).await?;
    /// assert_eq!(locker.update("/tally", append).await?, b"xx");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::UnknownOutcome`] if a reply is lost, since trying again could apply `change` twice.
    /// Otherwise as [`read`](Self::read).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the outcome is unknown.
    pub async fn update(&self, path: &str, change: impl FnMut(Option<&[u8]>) -> Vec<u8>) -> Result<Vec<u8>, Error> {
        Znode::at(&self.queues.session, path)?.update(change).await
    }
}
