//! Fenced writes for threads.

use crate::error::Error;
use crate::time::block_on;

/// The blocking form of [`zklock::Transaction`](crate::Transaction).
#[derive(Debug)]
#[must_use = "a transaction does nothing until it is committed"]
pub struct Transaction(pub(super) crate::Transaction);

impl Transaction {
    /// Creates a persistent node. Its parent must exist.
    pub fn create(self, path: &str, data: impl Into<Vec<u8>>) -> Self {
        Self(self.0.create(path, data))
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
