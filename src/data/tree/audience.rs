//! A locker's readers of one tree, and what each has not seen yet. No I/O.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};

use super::mirror::Mirror;
use super::snapshot::{Changes, Nodes, Tree, Unreadable};
use crate::error::Error;

/// What a reader has not taken yet.
#[derive(Default)]
pub(super) struct Unseen {
    latest: Option<Result<(Nodes, Unreadable), Error>>,
    changes: Arc<Changes>,
}

impl Unseen {
    pub(super) fn take(&mut self) -> Option<Result<Tree, Error>> {
        let latest = self.latest.take()?;
        Some(latest.map(|(nodes, unreadable)| Tree { nodes, unreadable, changes: std::mem::take(&mut self.changes) }))
    }
}

#[derive(Default)]
pub(super) struct Audience {
    /// By their numbers, in order of arrival.
    readers: RefCell<BTreeMap<u64, Reader>>,
    arrivals: Cell<u64>,
    /// The readers below this number came before the last full read began, or have been told why it failed.
    invited: Cell<u64>,
    arrived: Notify,
}

struct Reader {
    unseen: Arc<Mutex<Unseen>>,
    bell: mpsc::Sender<()>,
    /// Whether it has been given any tree. From then on it is given every change.
    has_tree: bool,
    /// The last item, if that was an error.
    failure: Option<Error>,
}

impl Reader {
    fn report(&mut self, latest: Result<&Mirror, Error>, changes: &Arc<Changes>) {
        self.has_tree |= latest.is_ok();
        self.failure = latest.as_ref().err().cloned();
        let mut unseen = self.unseen.lock();
        unseen.changes.append(changes);
        unseen.latest = Some(latest.map(|tree| (tree.nodes.clone(), tree.unreadable.clone())));
        drop(unseen);
        let _ = self.bell.try_send(());
    }
}

impl Audience {
    /// The reader stays for as long as the result lives. `bell` wakes it.
    pub(super) fn admit(&self, unseen: Arc<Mutex<Unseen>>, bell: mpsc::Sender<()>) -> impl Sized {
        let number = self.arrivals.replace(self.arrivals.get() + 1);
        self.readers.borrow_mut().insert(number, Reader { unseen, bell, has_tree: false, failure: None });
        self.arrived.notify_waiters();
        scopeguard::guard(&self.readers, move |readers| drop(readers.borrow_mut().remove(&number)))
    }

    /// Waits until there is a reader that has not been invited.
    pub(super) async fn newcomer(&self) {
        while self.readers.borrow().range(self.invited.get()..).next().is_none() {
            self.arrived.notified().await;
        }
    }

    /// A full read begins, which will do as the first tree of all who are here.
    pub(super) fn invite(&self) {
        self.invited.set(self.arrivals.get());
    }

    /// `changes` lead from the `last` tree to the `new` one.
    pub(super) fn publish(&self, last: &Mirror, new: &Mirror, changes: Changes) {
        let differs = !changes.is_empty() || last.unreadable != new.unreadable;
        let changes = Arc::new(changes);
        let mut everything = last.nodes.is_empty().then(|| changes.clone());
        for (_, reader) in self.readers.borrow_mut().range_mut(..self.invited.get()) {
            if !reader.has_tree {
                reader.report(Ok(new), everything.get_or_insert_with(|| Changes::creating(&new.nodes).into()));
            } else if reader.failure.is_some() || differs {
                reader.report(Ok(new), &changes);
            }
        }
    }

    pub(super) fn fail(&self, error: &Error) {
        self.invite();
        for reader in self.readers.borrow_mut().values_mut().filter(|reader| reader.failure.as_ref() != Some(error)) {
            reader.report(Err(error.clone()), &Arc::default());
        }
    }
}
