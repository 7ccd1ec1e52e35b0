//! Whether a session has ended, and the work that runs beside the tasks until then.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::Notify;

use super::Link;

pub(super) struct Background {
    link: Weak<Link>,
    /// `None` once the session has ended. Work refers to the link, which would otherwise never be freed.
    unstarted: RefCell<Option<Vec<LocalBoxFuture<'static, ()>>>>,
    spawned: Notify,
}

impl Background {
    pub(super) fn new(link: Weak<Link>) -> Self {
        Self { link, unstarted: Some(Vec::new()).into(), spawned: Notify::new() }
    }

    /// Returns the work that will now never start.
    pub(super) fn end(&self) -> impl Sized + use<> {
        self.unstarted.take()
    }

    /// From then on, nothing is sent and there is no lease.
    pub(super) fn has_ended(&self) -> bool {
        self.unstarted.borrow().is_none()
    }

    /// The link, for new work to keep. `None` once the session has ended.
    pub(super) fn link(&self) -> Option<Rc<Link>> {
        self.link.upgrade().filter(|_| !self.has_ended())
    }

    pub(super) async fn run(&self) {
        let mut running = FuturesUnordered::new();
        loop {
            running.extend(self.unstarted.borrow_mut().iter_mut().flat_map(std::mem::take));
            tokio::select! {
                biased;
                Some(()) = running.next() => {}
                () = self.spawned.notified() => {}
            }
        }
    }
}

impl Link {
    /// Runs `work` in the background, for as long as the session lasts.
    pub(in crate::session) fn spawn(&self, work: impl Future<Output = ()> + 'static) {
        if let Some(unstarted) = &mut *self.background.unstarted.borrow_mut() {
            unstarted.push(work.boxed_local());
            self.background.spawned.notify_one();
        }
    }
}
