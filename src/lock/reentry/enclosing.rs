//! The `with_lock` calls that enclose the running code.
//!
//! Each thread has a stack of the scopes whose bodies it is running at this moment. A body can run
//! other tasks, through a runtime's `block_on` or a `LocalSet`, so a scope counts only for the tokio
//! task that put it there. Branches of a `join!` are in that task, and a spawned task is not.

use std::cell::RefCell;
use std::mem::{ManuallyDrop, replace};

use tokio::task;

use super::{Access, Owner, Scope};
use crate::error::{DeadlockKind, Error};
use crate::lock::{Guard, LockId, Wait, WeakGuard};
use crate::time::block_on;

thread_local! {
    /// It has no destructor, so it works in those of other thread-locals. When empty it owns no memory.
    static STACK: ManuallyDrop<RefCell<Stack>> =
        const { ManuallyDrop::new(RefCell::new(Stack { scopes: Vec::new(), parked: None })) };
}

struct Stack {
    /// Outermost first, each with its task.
    scopes: Vec<(Option<task::Id>, Scope)>,
    /// While the thread is in [`park_for_lock`], the owners of its other tasks.
    parked: Option<Vec<Owner>>,
}

impl Stack {
    /// The scopes that the running code is inside, innermost first.
    fn own(&self) -> impl Iterator<Item = &Scope> {
        let running = task::try_id();
        self.scopes.iter().rev().filter(move |(task, _)| *task == running).map(|(_, scope)| scope)
    }

    /// The scopes that cannot end while the running code waits.
    fn stalled_scopes(&self) -> impl Iterator<Item = &Scope> {
        let running = task::try_id();
        self.scopes.iter().filter(move |(task, _)| self.parked.is_some() || *task == running).map(|(_, scope)| scope)
    }

    /// How those hold `id`.
    fn stalled<'a>(&'a self, id: &'a LockId) -> impl Iterator<Item = Access> {
        self.stalled_scopes().filter_map(|scope| scope.access_to(id))
    }
}

fn with_stack<T>(with: impl FnOnce(&mut Stack) -> T) -> Option<T> {
    STACK.try_with(|stack| with(&mut stack.borrow_mut())).ok()
}

/// Runs `work` inside `scope`, which is on the stack meanwhile and back in its place afterwards.
pub(super) fn inside<T>(scope: &mut Option<Scope>, work: impl FnOnce() -> T) -> T {
    let pushed = with_stack(|stack| scope.take().map(|scope| stack.scopes.push((task::try_id(), scope)))).flatten();
    let _pop = pushed.map(|()| {
        scopeguard::guard(scope, |scope| {
            with_stack(|stack| {
                *scope = stack.scopes.pop().map(|(_, scope)| scope);
                if stack.scopes.is_empty() {
                    stack.scopes = Vec::new();
                }
            });
        })
    });
    work()
}

/// Another guard, valid or not, of a lock that an enclosing `with_lock` holds. A write hold covers
/// reading too.
pub(crate) fn reenter_enclosing(id: &LockId, access: Access) -> Result<Option<(Scope, Guard)>, Error> {
    let reenter = |stack: &mut Stack| {
        let holding = || stack.own().filter_map(|scope| Some((scope, scope.access_to(id)?)));
        let strongest = holding().find(|(_, held)| held.is_exclusive()).or_else(|| holding().next());
        strongest.map_or(Ok(None), |(scope, held)| held.admit(id, access).map(|()| scope.reenter(id)))
    };
    with_stack(reenter).unwrap_or(Ok(None))
}

/// Refuses to wait for a lock that an enclosing `with_lock` holds, or a task that this wait would stop.
pub(crate) fn forbid_nested_wait(id: &LockId, wait: Wait) -> Result<(), Error> {
    let cause = |stack: &mut Stack| {
        if stack.parked.iter().flatten().any(|neighbour| neighbour.holds(id)) {
            return Some(DeadlockKind::SameThread);
        }
        stack.stalled(id).next().map(|_| DeadlockKind::Nested)
    };
    let cause = if wait == Wait::Never { None } else { with_stack(cause).flatten() };
    cause.map_or(Ok(()), |cause| Err(Error::deadlock(id.path(), cause)))
}

/// How many of a semaphore's permits cannot come back while the running code waits.
pub(crate) fn enclosing_permits(id: &LockId) -> usize {
    let permits = |access| if let Access::Permits(count) = access { count } else { 0 };
    with_stack(|stack| stack.stalled(id).map(permits).sum()).unwrap_or(0)
}

/// The guards of the `with_lock` calls that cannot end while the running code waits.
pub(super) fn stalled_guards() -> Vec<WeakGuard> {
    with_stack(|stack| stack.stalled_scopes().map(|scope| scope.guard.clone()).collect()).unwrap_or_default()
}

/// Parks this thread until `acquire` is done. That stops every body on the thread, whatever its task, and
/// the tasks that `neighbours` stand for.
pub(crate) fn park_for_lock<T>(neighbours: Vec<Owner>, acquire: impl Future<Output = T>) -> T {
    let set_parked = |parked| with_stack(|stack| replace(&mut stack.parked, parked)).flatten();
    let _restore = scopeguard::guard(set_parked(Some(neighbours)), |before| {
        set_parked(before);
    });
    block_on(acquire)
}
