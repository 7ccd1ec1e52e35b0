//! Telling locks apart within one process.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::clock::Clock;

/// A lock's identity within this process: the client that it came from, and its path.
///
/// Two handles with equal ids are the same lock as far as re-entry goes.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct LockId {
    pub(crate) client: ClientId,
    pub(crate) path: Arc<str>,
}

impl LockId {
    /// An id that equals only its clones and its [`sibling`](Self::sibling)s with this path. It is for a fake,
    /// or a [store of your own](crate::store::Grant).
    pub fn new(path: &str) -> Self {
        ClientId::unique(Clock::Real).lock(path)
    }

    /// The id of the same client's lock at `path`.
    pub fn sibling(&self, path: &str) -> Self {
        self.client.lock(path)
    }

    /// The path of the lock.
    pub fn path(&self) -> &str {
        &self.path
    }
}

/// Tells one locker from another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ClientId {
    number: u64,
    pub(crate) clock: Clock,
}

impl ClientId {
    pub(crate) fn unique(clock: Clock) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self { number: NEXT.fetch_add(1, Ordering::Relaxed), clock }
    }

    pub(crate) fn lock(self, path: &str) -> LockId {
        LockId { client: self, path: path.into() }
    }
}
