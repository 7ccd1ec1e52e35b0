//! A fault that waits for a request or a handshake.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::Op;
use crate::error::{Error, Result};

/// Tells when an armed fault has struck. Dropping it does not disarm the fault.
#[derive(Clone, Debug)]
pub struct Trap {
    /// The kind of request that springs it, or none if a handshake does.
    pub(super) op: Option<Op>,
    signal: Arc<(Mutex<bool>, Condvar)>,
}

impl Trap {
    pub(super) fn new(op: Option<Op>) -> Self {
        let signal = Arc::default();
        Self { op, signal }
    }

    pub(super) fn spring(&self) {
        *self.signal.0.lock() = true;
        self.signal.1.notify_all();
    }

    /// Whether the fault has struck and its cut, if it has one, is applied. Does not block.
    pub fn sprung(&self) -> bool {
        *self.signal.0.lock()
    }

    /// Blocks until the trap has sprung, and fails after `timeout`.
    ///
    /// If the client runs on the calling thread, as in a default `#[tokio::test]`, it cannot send
    /// meanwhile: poll [`Self::sprung`] there.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        let (sprung, changed) = &*self.signal;
        let mut sprung = sprung.lock();
        changed.wait_while_for(&mut sprung, |sprung| !*sprung, timeout);
        let awaited =
            || self.op.map_or("a handshake with a session id".into(), |op| format!("a request of kind {op:?}"));
        sprung.then_some(()).ok_or_else(|| Error::Timeout(format!("{} to spring the trap", awaited())))
    }
}
