//! A locker's reads, writes, observers and presences, for threads.

use super::cancel::{iterate, wait_for};
use super::{Locker, Presence, Transaction};
use crate::data::{Stat, Tree};
use crate::error::Error;
use crate::lock::Hold;
use crate::time::block_on;

impl Locker {
    /// Starts writes that commit only while `hold` stands.
    pub fn transaction(&self, hold: &Hold) -> Transaction {
        Transaction(self.0.transaction(hold))
    }

    /// What the server records about a node, or `None` if there is no such node.
    pub fn exists(&self, path: &str) -> Result<Option<Stat>, Error> {
        block_on(self.0.exists(path))
    }

    /// A node's data and version.
    pub fn read(&self, path: &str) -> Result<(Vec<u8>, Stat), Error> {
        block_on(self.0.read(path))
    }

    /// The names of a node's children, sorted.
    pub fn children(&self, path: &str) -> Result<Vec<String>, Error> {
        block_on(self.0.children(path))
    }

    /// Creates a persistent node and its missing parents.
    pub fn create(&self, path: &str, data: impl Into<Vec<u8>>) -> Result<(), Error> {
        block_on(self.0.create(path, data))
    }

    /// Creates a persistent node at `prefix` followed by a number, and returns its path.
    pub fn create_sequential(&self, prefix: &str, data: impl Into<Vec<u8>>) -> Result<String, Error> {
        block_on(self.0.create_sequential(prefix, data))
    }

    /// Sets the data of a node that exists, whatever its version.
    pub fn set(&self, path: &str, data: impl Into<Vec<u8>>) -> Result<Stat, Error> {
        block_on(self.0.set(path, data))
    }

    /// Deletes a node that has no children.
    pub fn delete(&self, path: &str) -> Result<(), Error> {
        block_on(self.0.delete(path))
    }

    /// Deletes a node and all below it, if it exists.
    pub fn delete_recursive(&self, path: &str) -> Result<(), Error> {
        block_on(self.0.delete_recursive(path))
    }

    /// Sets a node's data if it is still at `version`.
    pub fn compare_and_set(&self, path: &str, version: i32, data: impl Into<Vec<u8>>) -> Result<Stat, Error> {
        block_on(self.0.compare_and_set(path, version, data))
    }

    /// Replaces a node's data with `change` of it, and starts again whenever someone else wrote first.
    pub fn update(&self, path: &str, change: impl FnMut(Option<&[u8]>) -> Vec<u8>) -> Result<Vec<u8>, Error> {
        block_on(self.0.update(path, change))
    }

    /// A node's data and version now, and after each change. Each step parks the thread.
    #[allow(clippy::type_complexity, reason = "an alias would hide the item")]
    pub fn observe_data(
        &self,
        path: &str,
    ) -> Result<impl Iterator<Item = Result<Option<(Vec<u8>, Stat)>, Error>> + Send + use<>, Error> {
        self.0.observe_data(path).map(iterate)
    }

    /// The sorted names of a node's children now, and whenever they differ. Each step parks the thread.
    pub fn observe_children(
        &self,
        path: &str,
    ) -> Result<impl Iterator<Item = Result<Vec<String>, Error>> + Send + use<>, Error> {
        self.0.observe_children(path).map(iterate)
    }

    /// A node and all below it now, and after each change. Each step parks the thread.
    pub fn observe_tree(&self, path: &str) -> Result<impl Iterator<Item = Result<Tree, Error>> + Send + use<>, Error> {
        self.0.observe_tree(path).map(iterate)
    }

    /// Keeps an ephemeral node at `path`. Parks this thread until the node is there.
    pub fn presence(&self, path: &str, data: impl Into<Vec<u8>>) -> Result<Presence, Error> {
        wait_for(self.0.presence(path, data)).map(Presence::new)
    }

    /// The same at `prefix` followed by a number.
    pub fn presence_sequential(&self, prefix: &str, data: impl Into<Vec<u8>>) -> Result<Presence, Error> {
        wait_for(self.0.presence_sequential(prefix, data)).map(Presence::new)
    }
}
