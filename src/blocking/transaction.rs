//! Fenced writes for threads.

use crate::error::Error;
use crate::time::block_on;

/// The blocking form of [`zklock::Transaction`](crate::Transaction).
#[derive(Debug, Clone)]
#[must_use = "a transaction does nothing until it is committed"]
pub struct Transaction(pub(super) crate::Transaction);

impl Transaction {
    /// Creates a persistent node.
    pub fn create(self, path: &str, data: impl Into<Vec<u8>>) -> Self {
        Self(self.0.create(path, data))
    }

    /// Creates a node that goes with the locker's present session.
    pub fn create_ephemeral(self, path: &str, data: impl Into<Vec<u8>>) -> Self {
        Self(self.0.create_ephemeral(path, data))
    }

    /// The same, in place of any session's ephemeral node at `path`.
    pub fn replace_ephemeral(self, path: &str, data: impl Into<Vec<u8>>) -> Self {
        Self(self.0.replace_ephemeral(path, data))
    }

    /// Replaces a node's data if it exists, and otherwise creates it.
    pub fn create_or_set(self, path: &str, data: impl Into<Vec<u8>>) -> Self {
        Self(self.0.create_or_set(path, data))
    }

    /// Has every create of this transaction make its missing parents too.
    pub fn with_parents(self) -> Self {
        Self(self.0.with_parents())
    }

    /// Replaces a node's data.
    pub fn set_data(self, path: &str, data: impl Into<Vec<u8>>) -> Self {
        Self(self.0.set_data(path, data))
    }

    /// Deletes a node that has no children.
    pub fn delete(self, path: &str) -> Self {
        Self(self.0.delete(path))
    }

    /// Requires that a node is at `version`.
    pub fn check_version(self, path: &str, version: i32) -> Self {
        Self(self.0.check_version(path, version))
    }

    /// Sends the writes, once.
    ///
    /// # Errors
    ///
    /// As the async [`Transaction::commit`](crate::Transaction::commit).
    pub fn commit(self) -> Result<(), Error> {
        block_on(self.0.commit())
    }
}
