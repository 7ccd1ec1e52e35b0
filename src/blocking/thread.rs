//! What each thread holds.
//!
//! Thread-locals are destroyed in no fixed order, and a program's own may use a lock in their
//! destructors. So the record has no destructor itself, and separate thread-locals clean it up.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::mem::{ManuallyDrop, replace};
use std::pin::pin;
use std::sync::Arc;

use tokio::task;

use super::callers::{Callers, Key};
use crate::error::{Error, LossReason};
use crate::lock::reentry::{Owner, Taken, on_behalf_of};
use crate::lock::{Guard, Hold};
use crate::time::block_on;

thread_local! {
    static RECORD: ManuallyDrop<RefCell<Option<Record>>> = const { ManuallyDrop::new(RefCell::new(None)) };
    static FIRST: CleanUp = const { CleanUp };
    static SECOND: CleanUp = const { CleanUp };
    static THIRD: CleanUp = const { CleanUp };
    static FOURTH: CleanUp = const { CleanUp };
}

#[derive(Default)]
struct Record {
    /// What it and its tasks hold of the reentrant locks.
    callers: Arc<Callers>,
    /// The guards that it has taken of locks that are not reentrant, wherever they are now.
    plain: Arc<Taken>,
    /// The tokio task that took those.
    task: Option<task::Id>,
}

impl Record {
    /// A call of `spawn_blocking` may return its guard, which the thread's next job then does not hold.
    fn plain(&mut self) -> Arc<Taken> {
        if replace(&mut self.task, task::try_id()) != self.task {
            self.plain = Arc::default();
        }
        self.plain.clone()
    }
}

/// Releases what the thread has acquired, and frees the record unless a guard still lives elsewhere.
struct CleanUp;

impl Drop for CleanUp {
    fn drop(&mut self) {
        let _ = RECORD.try_with(|record| {
            let acquired = record.borrow().as_ref().map(|record| record.callers.disband());
            block_on(Guard::unlock_all(acquired.unwrap_or_default()));
            record.borrow_mut().take_if(|record| record.callers.hold_nothing());
        });
    }
}

/// A thread-local is destroyed only once, so a destructor that comes after one clean-up needs another.
fn schedule_clean_up() {
    let _ = [&FIRST, &SECOND, &THIRD, &FOURTH].into_iter().any(|clean_up| clean_up.try_with(|_| ()).is_ok());
}

/// Keeps a guard on its thread, and has the record freed if that guard outlives the clean-up.
#[derive(Debug, Default)]
pub(super) struct OnThisThread(PhantomData<*const ()>);

impl Drop for OnThisThread {
    fn drop(&mut self) {
        schedule_clean_up();
    }
}

/// `None` only where the platform destroys even a thread-local that has no destructor.
fn with_record<T>(with: impl FnOnce(&mut Record) -> T) -> Option<T> {
    schedule_clean_up();
    RECORD.try_with(|record| with(record.borrow_mut().get_or_insert_default())).ok()
}

/// Calls `with` on the owner of the running task, or of the thread if there is none.
pub(super) fn with_owner<T>(with: impl FnOnce(&Owner) -> T) -> Option<T> {
    with_record(|record| record.callers.with_owner(with))
}

/// The owners of the others that use this thread.
pub(super) fn neighbours() -> Vec<Owner> {
    with_record(|record| record.callers.neighbours()).unwrap_or_default()
}

/// Counts a guard of a lock that is not reentrant as this thread's, for deadlock detection.
pub(super) fn adopt(guard: Guard) -> Guard {
    with_record(Record::plain).unwrap_or_default().add(guard)
}

/// Awaits `wait` as a caller that holds all that this thread does.
pub(super) async fn holding_all<T>(wait: impl Future<Output = T>) -> T {
    let (callers, plain) = with_record(|record| (record.callers.clone(), record.plain())).unwrap_or_default();
    on_behalf_of(callers, pin!(on_behalf_of(plain, pin!(wait)))).await
}

/// Keeps `guard` until [`give_back`], or the end of the thread.
pub(super) fn keep(key: Key, guard: Guard) -> Result<Hold, Error> {
    let hold = guard.hold();
    match with_record(|record| record.callers.keep(key, guard)) {
        Some(()) => Ok(hold),
        None => Err(hold.error(LossReason::Released)),
    }
}

pub(super) fn give_back(key: Key) -> Result<Guard, Error> {
    with_record(|record| record.callers.give_back(&key))
        .flatten()
        .ok_or_else(|| Error::NotOwner { path: key.0.path().into() })
}
