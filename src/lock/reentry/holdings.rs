//! What the running code holds while it waits for another lock. Deadlock detection asks for that.
//!
//! Whoever knows of such guards wraps the wait in [`on_behalf_of`]: an `Owner`, a thread, or a multi-lock
//! with its earlier parts.

use std::cell::RefCell;
use std::future::poll_fn;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::sync::Arc;

use parking_lot::Mutex;

use super::enclosing::stalled_guards;
use crate::lock::{Guard, WeakGuard};

/// Whoever has guards, and releases none of them while it waits.
pub(crate) trait Holder: Send + Sync {
    fn guards(&self) -> Vec<WeakGuard>;
}

thread_local! {
    /// Those for whom the future that is being polled waits. It has no destructor, and when empty owns no memory.
    static WAITING: ManuallyDrop<RefCell<Vec<Arc<dyn Holder>>>> = const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

/// Polls `wait` so that [`held_by_caller`] includes the guards of `holder`.
pub(crate) fn on_behalf_of<F: Future + ?Sized>(
    holder: Arc<dyn Holder>,
    mut wait: Pin<&mut F>,
) -> impl Future<Output = F::Output> {
    poll_fn(move |context| {
        let _ = WAITING.try_with(|waiting| waiting.borrow_mut().push(holder.clone()));
        scopeguard::defer! {
            let _ = WAITING.try_with(|waiting| {
                let mut waiting = waiting.borrow_mut();
                waiting.pop();
                waiting.shrink_to_fit();
            });
        }
        wait.as_mut().poll(context)
    })
}

/// The guards that cannot be dropped while the running code waits, valid or not.
pub(crate) fn held_by_caller() -> impl Iterator<Item = Guard> {
    let holders = WAITING.try_with(|waiting| waiting.borrow().clone()).unwrap_or_default();
    let guards = holders.into_iter().flat_map(|holder| holder.guards()).chain(stalled_guards());
    guards.filter_map(|guard| guard.upgrade())
}

/// Guards that no `Owner` or `with_lock` knows of.
#[derive(Default)]
pub(crate) struct Taken(Mutex<Vec<WeakGuard>>);

impl Taken {
    /// Returns `guard`, which counts until it is dropped.
    pub(crate) fn add(&self, guard: Guard) -> Guard {
        let mut guards = self.0.lock();
        // As for an owner's slots, this keeps the list in proportion to what is held.
        if guards.len() == guards.capacity() {
            guards.retain(|guard| guard.count() > 0);
            let live = guards.len();
            guards.shrink_to(2 * live + 1);
            guards.reserve(live);
        }
        guards.push(guard.downgrade());
        guard
    }
}

impl Holder for Taken {
    fn guards(&self) -> Vec<WeakGuard> {
        self.0.lock().clone()
    }
}
