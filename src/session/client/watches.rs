//! The client's watchers, as [`Watch`] and [`Events`], and the requests that it sends for them unasked.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};

use futures_util::future::LocalBoxFuture;
use zookeeper_client as zk;

use super::task::SocketTask;
use crate::session::Change;
use crate::session::connection::{Event, Events, Happened, Watch};

/// What replies and watches know of their connection.
pub(super) struct Shared {
    pub(super) task: SocketTask,
    pub(super) sent: Cell<u32>,
    /// At most how many requests the client has sent of its own accord.
    pub(super) unseen: Cell<u32>,
    /// Standing watches that were dropped. The client would remove them, at a moment that may not be safe.
    abandoned: RefCell<Vec<zk::PersistentWatcher>>,
}

impl Shared {
    pub(super) fn new(task: SocketTask, unseen: u32) -> Self {
        Self { task, sent: Cell::new(0), unseen: Cell::new(unseen), abandoned: RefCell::default() }
    }

    fn allow_for(&self, requests: u32) {
        self.unseen.set(self.unseen.get().saturating_add(requests));
    }
}

/// Counts the requests by which the client removes a watch, should this be dropped before the watch
/// has fired: one, and another if its event was already on the way.
pub(super) struct Removal(Option<Rc<Shared>>);

impl Removal {
    pub(super) fn new(shared: &Rc<Shared>) -> Self {
        Self(Some(shared.clone()))
    }

    pub(super) fn into_watch(mut self, watcher: zk::OneshotWatcher) -> Watch {
        let mut event = Box::pin(watcher.changed());
        Box::pin(poll_fn(move |context| {
            // A watcher panics if it is polled after its task has gone.
            if !self.0.as_ref().is_some_and(|shared| shared.task.is_running()) {
                return Poll::Ready(None);
            }
            let event = ready!(event.as_mut().poll(context));
            self.0.take();
            Poll::Ready(match event.event_type {
                zk::EventType::Session => None,
                zk::EventType::NodeDeleted => Some(Change::Gone),
                _ => Some(Change::Changed),
            })
        }))
    }
}

impl Drop for Removal {
    fn drop(&mut self) {
        self.0.iter().for_each(|shared| shared.allow_for(2));
    }
}

pub(super) struct Standing {
    /// `None` once the connection has ended.
    watcher: Option<zk::PersistentWatcher>,
    shared: Rc<Shared>,
}

impl Standing {
    pub(super) fn new(watcher: zk::PersistentWatcher, shared: Rc<Shared>) -> Self {
        Self { watcher: Some(watcher), shared }
    }
}

impl Events for Standing {
    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Event>> {
        let Some(watcher) = self.watcher.as_mut().filter(|_| self.shared.task.is_running()) else {
            return Poll::Ready(None);
        };
        let event = ready!(pin!(watcher.changed()).poll(context));
        let happened = match event.event_type {
            zk::EventType::NodeCreated | zk::EventType::NodeDeleted => Happened::CreatedOrDeleted,
            zk::EventType::NodeDataChanged => Happened::Rewritten,
            zk::EventType::NodeChildrenChanged => Happened::ChildCameOrWent,
            zk::EventType::Session => {
                self.shared.task.abort();
                self.watcher = None;
                return Poll::Ready(None);
            }
        };
        Poll::Ready(Some(Event(event.path, happened)))
    }

    fn remove(mut self: Box<Self>) -> LocalBoxFuture<'static, ()> {
        // The client answers each event that is already on its way with a removal of its own, and does
        // not tell us. The events that are waiting here give an estimate of how many those will be.
        self.shared.allow_for(16);
        while let Poll::Ready(Some(_)) = self.poll_next(&mut Context::from_waker(Waker::noop())) {
            self.shared.allow_for(4);
        }
        Box::pin(async move {
            let Some(watcher) = self.watcher.take() else { return };
            #[allow(deprecated, reason = "a drop does not say when the server has done it")]
            let removed = tokio::select! {
                biased;
                () = self.shared.task.ended() => return,
                removed = watcher.remove() => removed,
            };
            if removed.is_err() {
                self.shared.task.abort();
            }
        })
    }
}

impl Drop for Standing {
    fn drop(&mut self) {
        self.shared.abandoned.borrow_mut().extend(self.watcher.take());
    }
}
