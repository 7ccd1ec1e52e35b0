//! Who on a thread holds its reentrant locks: the thread itself, or a tokio task.
//!
//! Tasks take turns on a thread, so each counts its own entries. One that has called `acquire` can go
//! on on another thread, and its first call there fetches its counts. It can even outlive the thread,
//! as after a `block_in_place`. Nothing tells when a task ends, so what it has acquired lasts as long as its runtime.

use std::collections::{BTreeMap, HashMap};
use std::mem::take;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task;

use super::{Access, Holder, Owner};
use crate::lock::{Guard, LockId, WeakGuard};
use crate::thread::is_forked;

type Key = (LockId, Access);

/// The thread of each task that has an `acquire` to undo. The guards of `lock` keep a task on its thread.
static WHEREABOUTS: Mutex<BTreeMap<task::Id, Weak<Callers>>> = Mutex::new(BTreeMap::new());

/// One thread's callers. Another thread looks here only to fetch a task that has moved.
#[derive(Default)]
pub(crate) struct Callers(Mutex<Vec<Caller>>);

#[derive(Default)]
struct Caller {
    /// `None` for the thread itself.
    task: Option<task::Id>,
    owner: Owner,
    /// The guards of `acquire` calls.
    acquired: HashMap<Key, Vec<Guard>>,
    /// The runtime of a task that has called `acquire`.
    runtime: Option<Handle>,
    /// Set while its thread has ended. Dropping it ends the task that keeps that thread's callers.
    stranded: Option<oneshot::Sender<()>>,
}

impl Caller {
    /// Call it when `acquired` has changed, or the caller has come to `thread`.
    fn note_whereabouts(&self, thread: &Arc<Callers>) {
        // In a forked process the map may have been locked at the fork.
        let Some(task) = self.task.filter(|_| !is_forked()) else { return };
        match self.acquired.is_empty() {
            true => WHEREABOUTS.lock().remove(&task),
            false => WHEREABOUTS.lock().insert(task, Arc::downgrade(thread)),
        };
    }

    /// Takes `task` away from the thread on which it has acquired something.
    fn fetch(task: Option<task::Id>) -> Option<Self> {
        let thread = WHEREABOUTS.lock().get(&task?)?.upgrade()?;
        thread.0.lock().extract_if(.., |caller| caller.task == task).next()
    }
}

impl Callers {
    fn with_running<T>(self: &Arc<Self>, with: impl FnOnce(&mut Caller) -> T) -> T {
        let task = task::try_id();
        if let Some(caller) = self.0.lock().iter_mut().find(|caller| caller.task == task) {
            return with(caller);
        }
        let fetched = (task.is_some() && !is_forked()).then(|| Caller::fetch(task)).flatten();
        let mut caller = fetched.inspect(|caller| caller.note_whereabouts(self)).unwrap_or_default();
        (caller.task, caller.stranded) = (task, None);
        let (output, mut callers) = (with(&mut caller), self.0.lock());
        callers.retain(|other| !other.owner.holds_nothing());
        callers.push(caller);
        output
    }

    pub(crate) fn with_owner<T>(self: &Arc<Self>, with: impl FnOnce(&Owner) -> T) -> T {
        self.with_running(|caller| with(&caller.owner))
    }

    /// The owners of all but the running caller.
    pub(crate) fn neighbours(&self) -> Vec<Owner> {
        let running = task::try_id();
        self.0.lock().iter().filter(|caller| caller.task != running).map(|caller| caller.owner.clone()).collect()
    }

    pub(crate) fn keep(self: &Arc<Self>, key: Key, guard: Guard) {
        self.with_running(|caller| {
            caller.acquired.entry(key).or_default().push(guard);
            caller.runtime = caller.task.and_then(|_| Handle::try_current().ok());
            caller.note_whereabouts(self);
        });
    }

    pub(crate) fn give_back(self: &Arc<Self>, key: &Key) -> Option<Guard> {
        self.with_running(|caller| {
            let guards = caller.acquired.get_mut(key)?;
            let guard = guards.pop();
            if guards.is_empty() {
                caller.acquired.remove(key);
                caller.note_whereabouts(self);
            }
            guard
        })
    }

    /// For a thread that ends. Returns the guards of its own `acquire` calls, and leaves its tasks' to their runtimes.
    pub(super) fn disband(self: &Arc<Self>) -> Vec<Guard> {
        let (mut guards, mut stranded) = (Vec::new(), Vec::new());
        for caller in self.0.lock().iter_mut().filter(|caller| !caller.acquired.is_empty()) {
            match caller.runtime.take().filter(|_| !is_forked()) {
                Some(runtime) => {
                    let (sender, fetched) = oneshot::channel();
                    caller.stranded = Some(sender);
                    stranded.push((runtime, caller.task, fetched));
                }
                None if caller.stranded.is_none() => guards.extend(take(&mut caller.acquired).into_values().flatten()),
                None => {}
            }
        }
        for (runtime, task, fetched) in stranded {
            let callers = self.clone();
            let release = scopeguard::guard((), move |()| callers.dismiss(task));
            runtime.spawn(async move { drop((fetched.await, release)) });
        }
        guards
    }

    /// Releases what `task` has acquired, unless it has moved on.
    fn dismiss(self: &Arc<Self>, task: Option<task::Id>) {
        let caller = self.0.lock().extract_if(.., |caller| caller.task == task).next();
        if let Some(mut caller) = caller {
            caller.acquired.clear();
            caller.note_whereabouts(self);
        }
    }

    /// Stranded tasks do not count.
    pub(super) fn hold_nothing(&self) -> bool {
        self.0.lock().iter().all(|caller| caller.stranded.is_some() || caller.owner.holds_nothing())
    }
}

/// Other tasks do not count, since they may have moved on to a thread that is not parked.
impl Holder for Callers {
    fn guards(&self) -> Vec<WeakGuard> {
        let (running, callers) = (task::try_id(), self.0.lock());
        let stalled = callers.iter().filter(|caller| caller.task.is_none() || caller.task == running);
        stalled.flat_map(|caller| caller.owner.as_holder().guards()).collect()
    }
}
