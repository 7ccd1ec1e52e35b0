//! A store's thread, and the handle through which callers reach it.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use scopeguard::ScopeGuard;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::LocalSet;

use super::backend::{Backend, Timing};
use super::contender::{Leaving, Request, Shared, contend};
use super::handle::Service;
use crate::clock::Clock;
use crate::error::{Cause, Error, LossReason};
use crate::exit::Unfinished;
use crate::lock::{ClientId, Guard, Hold, LockId, Wait};
use crate::thread;
use crate::user_code::contain_waker;

/// What a store's callers share with its thread.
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
        thread::start(Clock::Real, "zklock-store", true, &context.servers, || async move {
            let tasks = LocalSet::new();
            tasks.run_until(async { serve(Rc::new(backend()), &theirs, inbox).await }).await;
            // Releases that are still on their way to the slower servers.
            tasks.await;
        })?;
        Ok(Self { client: ClientId::unique(Clock::Real), context, requests })
    }
}

#[async_trait]
impl Service for Worker {
    fn client(&self) -> ClientId {
        self.client
    }

    fn servers(&self) -> &str {
        &self.context.servers
    }

    fn ttl(&self) -> Duration {
        self.context.timing.ttl
    }

    /// Dropping the future closes the reply channel, which is the contender's signal to leave.
    async fn acquire(&self, id: &LockId, wait: Wait) -> Result<Guard, Error> {
        thread::check_caller(Clock::Real, id.path())?;
        let start = Clock::Real.now();
        loop {
            let (reply, outcome) = oneshot::channel();
            let ours = scopeguard::guard(Leaving::default(), |leaving| _ = leaving.get_or_init(Unfinished::new));
            let request = Request { id: id.clone(), wait, start, reply, leaving: Arc::clone(&ours) };
            self.requests.send(request).map_err(|_| Error::Closed)?;
            let guard = contain_waker(outcome).await.map_err(|_| Error::Closed)??;
            ScopeGuard::into_inner(ours);
            // The hold may have ended while this task was waiting to run.
            if guard.check().is_ok() {
                return Ok(guard);
            }
        }
    }

    fn simulate_loss(&self, path: &str) -> bool {
        let hold = self.context.holds.lock().remove(path);
        hold.is_some_and(|hold| hold.check().is_ok() && hold.end(LossReason::SessionExpired) != LossReason::Released)
    }

    async fn close(&self) {
        // The store's thread logs each loss, and a subscriber that blocks there must not keep the other holders from hearing.
        let holds = Vec::from_iter(self.context.holds.lock().values().cloned());
        self.context.closed.send_replace(true);
        holds.iter().for_each(|hold| _ = hold.end_quietly(LossReason::Closed));
        Clock::Real.timeout(self.context.timing.connect_timeout, contain_waker(pin!(self.requests.closed()))).await;
    }
}

/// Runs until the store is closed or dropped, and every contender has left.
async fn serve<B: Backend>(backend: Rc<B>, context: &Context, mut inbox: mpsc::UnboundedReceiver<Request>) {
    let shared = Shared::new(B::ATTEMPTS);
    // Not tasks of the `LocalSet`: to wake one of those from a thread that is ending aborts the process.
    let mut contenders = FuturesUnordered::new();
    let mut open = true;
    while open || !contenders.is_empty() {
        tokio::select! {
            Some(_) = contenders.next() => {}
            () = context.until_closed(), if open => open = false,
            request = inbox.recv(), if open || !inbox.is_closed() => match request {
                Some(request) if open => {
                    let contender = contend(backend.clone(), context, &shared, request);
                    contenders.push(AssertUnwindSafe(contender).catch_unwind());
                }
                _ => open = false,
            },
        }
    }
}
