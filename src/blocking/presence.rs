//! Presences for threads.

use crate::error::Error;
use crate::lock::BRIEFLY;
use crate::time::{block_on, timeout};

/// The blocking form of [`zklock::Presence`](crate::Presence), whose docs apply to each method here,
/// errors included. Dropping it waits up to a second for its node to be deleted.
#[derive(Debug)]
#[must_use = "dropping a presence deletes its node"]
pub struct Presence(Option<crate::Presence>);

impl Presence {
    pub(super) fn new(presence: crate::Presence) -> Self {
        Self(Some(presence))
    }

    /// The path of its node.
    pub fn path(&self) -> String {
        self.inner().path()
    }

    /// Replaces its data, and waits until the node has that.
    pub fn set(&self, data: impl Into<Vec<u8>>) -> Result<(), Error> {
        block_on(self.inner().set(data))
    }

    /// Deletes the node, and waits for the server to confirm that.
    pub fn remove(mut self) -> Result<(), Error> {
        self.0.take().map_or(Ok(()), |presence| block_on(presence.remove()))
    }

    fn inner(&self) -> &crate::Presence {
        self.0.as_ref().expect("only `remove` and `drop` take the presence")
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        if let Some(presence) = self.0.take() {
            block_on(timeout(BRIEFLY, presence.remove()));
        }
    }
}
