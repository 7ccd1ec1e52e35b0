//! The state that a store's callers share with its thread.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use tokio::sync::watch;

use super::backend::Timing;
use crate::error::{Cause, Error};
use crate::lock::Hold;

pub(super) struct Context {
    /// The servers' addresses, without credentials.
    pub(super) servers: String,
    pub(super) timing: Timing,
    /// Whether a server has ever answered.
    pub(super) reached: AtomicBool,
    pub(super) closed: watch::Sender<bool>,
    /// The current hold on each path, for `Store::simulate_loss`.
    pub(super) holds: parking_lot::Mutex<HashMap<Arc<str>, Hold>>,
}

impl Context {
    pub(super) fn unreachable(&self, path: &str, waited: Duration, cause: Option<Cause>) -> Error {
        Error::unanswered(path, &self.servers, waited, false, cause)
    }

    pub(super) async fn until_closed(&self) {
        let _ = self.closed.subscribe().wait_for(|closed| *closed).await;
    }
}
