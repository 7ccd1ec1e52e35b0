//! The state that a store's callers share with its thread.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use tokio::sync::watch;

use super::backend::Timing;
use crate::error::Error;
use crate::guard::Hold;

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
    pub(super) fn unreachable(&self, path: &str, waited: Duration, cause: Option<&str>) -> Error {
        let servers = cause.map_or_else(|| self.servers.clone(), |cause| format!("{} ({cause})", self.servers));
        Error::unreachable(path, &servers, waited)
    }

    pub(super) async fn until_closed(&self) {
        let _ = self.closed.subscribe().wait_for(|closed| *closed).await;
    }
}
