//! Group commit: the queues' requests that are ready at the same time travel together.
//!
//! A request waits here until the session thread has nothing else to run, or sends any other request. Callers
//! on other threads come one by one, so that alone gathers few. While earlier requests are still crowding the
//! server, it therefore waits a moment longer. [`batch`](super::batch) decides which share a multi.
//!
//! The outbox is sent before any other request, so requests keep their order. A lone caller never waits.

use std::cell::RefCell;
use std::future::pending;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::oneshot;

use super::Link;
use super::batch::{Create, Delete, List, Listed};
use super::books::Voucher;
use super::directories::Guessed;
use crate::session::{Acl, Fault, path};
use crate::time::local_sleep;

/// With this many requests unanswered, the next ones gather until there are fewer.
const CROWD: usize = 4;
/// Unless it is the network that is slow, and no wait would help.
const LONGEST_WAIT: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Outbox {
    unsent: RefCell<Unsent>,
    /// Ends the wait of what is unsent.
    due: RefCell<Option<LocalBoxFuture<'static, ()>>>,
    /// Sent, and not yet in `flights`, which may be in use at that moment.
    departed: RefCell<Vec<LocalBoxFuture<'static, ()>>>,
    flights: RefCell<FuturesUnordered<LocalBoxFuture<'static, ()>>>,
}

/// In the order in which they go out, so that a listing shows what the writes beside it have done.
#[derive(Default)]
pub(super) struct Unsent {
    pub(super) deletes: Vec<Delete>,
    pub(super) parents: Vec<Guessed>,
    pub(super) creates: Vec<Create>,
    pub(super) lists: Vec<List>,
}

impl Unsent {
    fn is_empty(&self) -> bool {
        self.deletes.is_empty() && self.parents.is_empty() && self.creates.is_empty() && self.lists.is_empty()
    }
}

impl Outbox {
    /// Each flight has a reference to the link, which would otherwise never be freed.
    pub(super) fn clear(&self) {
        drop((self.unsent.take(), self.departed.take(), self.flights.take()));
    }
}

impl Link {
    /// Creates an ephemeral sequential node, and returns its `czxid` and its number. Nodes that are created
    /// together have the same `czxid`, so one that needs its own must go `alone`. Those of one parent always do.
    pub(crate) async fn enqueue(
        &self,
        stem: String,
        data: Vec<u8>,
        acl: Rc<[Acl]>,
        voucher: Voucher,
        alone: bool,
    ) -> Result<(i64, i64), Fault> {
        let alone = alone || self.parents.is_doubtful(path::parent_or_root(&stem));
        self.post(|unsent, reply| unsent.creates.push(Create { stem, data, acl, voucher, alone, reply })).await
    }

    /// As [`delete`](Self::delete).
    pub(crate) async fn dequeue(&self, path: String) -> Result<(), Fault> {
        self.post(|unsent, reply| unsent.deletes.push(Delete { path, reply })).await
    }

    /// As [`children`](Self::children), but only a listing that goes `alone` is sure to have a `Stat`.
    pub(crate) async fn list_queue(&self, path: &str, alone: bool) -> Result<Listed, Fault> {
        self.post(|unsent, reply| unsent.lists.push(List { path: path.into(), alone, reply })).await
    }

    /// Has the locker node at `path` and its parents made ahead of the next creates, if they are probably missing, so
    /// that a new key takes one round trip. Returns whether it does. A locker that inherits has just read the node.
    pub(crate) fn guess_missing(&self, path: &str, marked: bool) -> bool {
        let missing = if self.config.node_acl.is_empty() { Vec::new() } else { self.parents.guess(path) };
        let guessed = missing.iter().map(|path| Guessed { path: path.to_string(), marked });
        self.outbox.unsent.borrow_mut().parents.extend(guessed);
        !missing.is_empty()
    }

    fn post<T>(&self, add: impl FnOnce(&mut Unsent, oneshot::Sender<T>)) -> impl Future<Output = T> {
        let (reply, answer) = oneshot::channel();
        add(&mut self.outbox.unsent.borrow_mut(), reply);
        // Once the session has ended, no request returns.
        async { if let Ok(answer) = answer.await { answer } else { pending().await } }
    }

    /// Sends what is in the outbox.
    pub(in crate::session) fn send_outbox(&self) {
        if self.outbox.unsent.borrow().is_empty() {
            return;
        }
        let unsent = self.outbox.unsent.take();
        self.outbox.due.take();
        let Some(link) = self.background.link() else { return };
        for mut flight in link.flights(unsent) {
            if (&mut flight).now_or_never().is_none() {
                self.outbox.departed.borrow_mut().push(flight);
            }
        }
    }

    /// For when the session thread has nothing else to run.
    pub(in crate::session) fn send_outbox_when_due(&self, context: &mut Context<'_>) {
        let Outbox { unsent, due, departed, flights, .. } = &self.outbox;
        let mut waited =
            || due.borrow_mut().get_or_insert_with(|| local_sleep(LONGEST_WAIT).boxed_local()).poll_unpin(context);
        if !unsent.borrow().is_empty()
            && (flights.borrow().len() + departed.borrow().len() < CROWD || waited().is_ready())
        {
            self.send_outbox();
        }
        self.deliver(context);
    }

    /// Hands out the answers that have come. The session thread calls this before it runs any task,
    /// so that no task sees a later answer or event without these.
    pub(in crate::session) fn deliver(&self, context: &mut Context<'_>) {
        let mut flights = self.outbox.flights.borrow_mut();
        loop {
            flights.extend(self.outbox.departed.take());
            while let Poll::Ready(Some(())) = flights.poll_next_unpin(context) {}
            if self.outbox.departed.borrow().is_empty() {
                return;
            }
        }
    }
}
