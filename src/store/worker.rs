//! A store's thread, and the handle through which callers reach it.

use std::collections::HashMap;
use std::fmt;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::{JoinSet, LocalSet};

use super::backend::{Backend, Timing};
use super::contender::{Request, Turns, contend};
use crate::error::{Error, LossReason};
use crate::guard::{Guard, Hold};
use crate::id::{ClientId, LockId};
use crate::lock::Wait;
use crate::time::{Moment, timeout};

/// What the callers and the thread both know.
pub(super) struct Context {
    /// The servers' addresses, without credentials.
    pub(super) servers: String,
    pub(super) timing: Timing,
    /// Whether a server has ever answered.
    pub(super) reached: AtomicBool,
    pub(super) closed: watch::Sender<bool>,
    pub(super) holds: parking_lot::Mutex<HashMap<Arc<str>, Hold>>,
}

impl Context {
    pub(super) fn unreachable(&self, path: &str, waited: Duration, cause: Option<&str>) -> Error {
        let servers = cause.map_or_else(|| self.servers.clone(), |cause| format!("{} ({cause})", self.servers));
        Error::Unreachable { path: path.into(), servers, waited }
    }

    pub(super) async fn until_closed(&self) {
        let _ = self.closed.subscribe().wait_for(|closed| *closed).await;
    }
}

#[derive(Clone)]
pub(super) struct Worker {
    client: ClientId,
    context: Arc<Context>,
    requests: mpsc::UnboundedSender<Request>,
}

impl Worker {
    /// `backend` runs on the new thread.
    pub(super) fn start<B: Backend>(
        servers: String,
        timing: Timing,
        backend: impl FnOnce() -> B + Send + 'static,
    ) -> Result<Self, Error> {
        let (reached, closed, holds) = Default::default();
        let context = Arc::new(Context { servers, timing, reached, closed, holds });
        let (requests, inbox) = mpsc::unbounded_channel();
        let theirs = context.clone();
        let (started, outcome) = std::sync::mpsc::channel();
        // The runtime is made on its thread: dropping one inside the caller's runtime would panic.
        let run = move || match tokio::runtime::Builder::new_current_thread().enable_all().build() {
            Err(error) => drop(started.send(error)),
            Ok(runtime) => {
                drop(started);
                let tasks = LocalSet::new();
                tasks.block_on(&runtime, async { serve(Rc::new(backend()), theirs, inbox).await });
                // Releases that are still on their way to the slower servers.
                runtime.block_on(tasks);
            }
        };
        let thread = std::thread::Builder::new().name("zklock-store".into()).spawn(run);
        match thread.err().or_else(|| outcome.recv().ok()) {
            None => Ok(Self { client: ClientId::unique(), context, requests }),
            Some(error) => {
                let path = context.servers.clone();
                Err(Error::Other { path, action: "start a thread for", cause: error.to_string() })
            }
        }
    }

    pub(super) fn lock_id(&self, path: &str) -> LockId {
        self.client.lock(path)
    }

    /// Dropping the future closes the reply channel, which is the contender's signal to leave.
    pub(super) async fn acquire(&self, id: &LockId, wait: Wait) -> Result<Guard, Error> {
        let start = Moment::now();
        loop {
            let (reply, outcome) = oneshot::channel();
            self.requests.send(Request { id: id.clone(), wait, start, reply }).map_err(|_| Error::Closed)?;
            let guard = outcome.await.map_err(|_| Error::Closed)??;
            // The hold may have ended while this task was waiting to run.
            if guard.check().is_ok() {
                return Ok(guard);
            }
        }
    }

    pub(super) fn lose(&self, path: &str) -> bool {
        let hold = self.context.holds.lock().remove(path);
        hold.is_some_and(|hold| hold.check().is_ok() && hold.end(LossReason::SessionExpired) != LossReason::Released)
    }

    pub(super) async fn close(&self) {
        self.context.closed.send_replace(true);
        timeout(self.context.timing.connect_timeout, self.requests.closed()).await;
    }
}

/// Runs until the store is closed or dropped, and every contender has left.
async fn serve<B: Backend>(backend: Rc<B>, context: Arc<Context>, mut inbox: mpsc::UnboundedReceiver<Request>) {
    let turns = Rc::new(Turns::default());
    let mut contenders = JoinSet::new();
    let mut open = true;
    while open || !contenders.is_empty() {
        tokio::select! {
            Some(_) = contenders.join_next() => {}
            () = context.until_closed(), if open => open = false,
            request = inbox.recv(), if open || !inbox.is_closed() => match request {
                Some(request) if open => {
                    contenders.spawn_local(contend(backend.clone(), context.clone(), turns.clone(), request));
                }
                _ => open = false,
            },
        }
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Context { servers, timing, .. } = &*self.context;
        f.debug_struct("Store").field("servers", servers).field("ttl", &timing.ttl).finish_non_exhaustive()
    }
}
