//! Each thread's record of who is calling, what that caller is inside, and how often it has entered each lock.
//!
//! Thread-locals are destroyed in no fixed order, and a program's own may use a lock in their
//! destructors. So the record has no destructor itself, and separate thread-locals clean it up.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::mem::{ManuallyDrop, replace};
use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio::task;

use super::{Callers, Holder, Owner, Scope, Taken};
use crate::lock::Guard;
use crate::time::block_on;

thread_local! {
    static RECORD: ManuallyDrop<RefCell<Record>> =
        const { ManuallyDrop::new(RefCell::new(Record { frames: Vec::new(), entries: None })) };
    static FIRST: CleanUp = const { CleanUp };
    static SECOND: CleanUp = const { CleanUp };
    static THIRD: CleanUp = const { CleanUp };
    static FOURTH: CleanUp = const { CleanUp };
}

struct Record {
    /// Outermost first. When empty it owns no memory.
    frames: Vec<Frame>,
    /// Only the blocking API makes it.
    entries: Option<Entries>,
}

/// A call that the running code is inside.
pub(crate) enum Frame {
    /// The body of a `with_lock`, and the tokio task that runs it.
    Body(Option<task::Id>, Scope),
    /// A wait, during which this holder releases nothing.
    Waiting(Arc<dyn Holder>),
    /// A blocking wait for a lock. It stops every body on the thread, and the tasks that these owners stand for.
    Parked(Vec<Owner>),
    /// `Cancel::run`. To cancel is to close the semaphore.
    Cancellable(Arc<Semaphore>),
}

/// `None` only where the platform destroys even a thread-local that has no destructor.
fn with_record<T>(with: impl FnOnce(&mut Record) -> T) -> Option<T> {
    RECORD.try_with(|record| with(&mut record.borrow_mut())).ok()
}

/// Runs `work` inside `frame`, which is in the record meanwhile and back in its place afterwards.
pub(crate) fn inside<T>(frame: &mut Option<Frame>, work: impl FnOnce() -> T) -> T {
    let pushed = with_record(|record| frame.take().map(|frame| record.frames.push(frame))).flatten();
    let _pop = pushed.map(|()| {
        scopeguard::guard(frame, |frame| {
            with_record(|record| {
                *frame = record.frames.pop();
                if record.frames.is_empty() {
                    record.frames = Vec::new();
                }
            });
        })
    });
    work()
}

/// Shows `look` the frames, outermost first. It must not call the program's own code.
pub(crate) fn with_frames<T>(look: impl Fn(&[Frame]) -> T) -> T {
    with_record(|record| look(&record.frames)).unwrap_or_else(|| look(&[]))
}

/// What a thread has taken through the blocking API.
#[derive(Default, Clone)]
pub(crate) struct Entries {
    /// The re-entry counts of the thread and of its tasks.
    pub(crate) reentrant: Arc<Callers>,
    /// The guards of locks that are not reentrant, wherever they are now.
    pub(crate) plain: Arc<Taken>,
    /// The tokio task that took those.
    task: Option<task::Id>,
}

impl Entries {
    /// This thread's re-entry counts.
    pub(crate) fn callers() -> Option<Arc<Callers>> {
        schedule_clean_up();
        with_record(|record| record.entries.get_or_insert_default().reentrant.clone())
    }

    /// This thread's entries, without the plain guards of earlier tasks. A job of `spawn_blocking` may return its guard,
    /// which the thread's next job then does not hold.
    pub(crate) fn of_this_task() -> Self {
        schedule_clean_up();
        let entries = with_record(|record| {
            let entries = record.entries.get_or_insert_default();
            if replace(&mut entries.task, task::try_id()) != entries.task {
                entries.plain = Arc::default();
            }
            entries.clone()
        });
        entries.unwrap_or_default()
    }
}

/// Releases what the thread has acquired, and frees its entries unless a guard still lives elsewhere.
struct CleanUp;

impl Drop for CleanUp {
    fn drop(&mut self) {
        let Some(Some(Entries { reentrant, .. })) = with_record(|record| record.entries.clone()) else { return };
        block_on(Guard::unlock_all(reentrant.disband()));
        with_record(|record| record.entries.take_if(|entries| entries.reentrant.hold_nothing()));
    }
}

/// A thread-local is destroyed only once, so a destructor that comes after one clean-up needs another.
fn schedule_clean_up() {
    let _ = [&FIRST, &SECOND, &THIRD, &FOURTH].into_iter().any(|clean_up| clean_up.try_with(|_| ()).is_ok());
}

/// Keeps a guard on its thread, and has the entries freed if that guard outlives the clean-up.
#[derive(Debug, Default)]
pub(crate) struct OnThisThread(PhantomData<*const ()>);

impl Drop for OnThisThread {
    fn drop(&mut self) {
        schedule_clean_up();
    }
}
