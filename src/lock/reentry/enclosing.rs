//! What the calls around the running code hold, and what follows from that.
//!
//! A `with_lock` body can run other tasks, through a runtime's `block_on` or a `LocalSet`, so its scope counts
//! only for the tokio task that runs it. Branches of a `join!` are in that task, and a spawned task is not.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::task;

use super::{Access, Frame, Owner, Scope, inside, with_frames};
use crate::error::{DeadlockKind, Error};
use crate::lock::{Guard, LockId, Wait, WeakGuard};

/// The scopes of the running task, or of every task on the thread. The innermost comes first.
fn scopes(frames: &[Frame], of_every_task: bool) -> impl Iterator<Item = &Scope> {
    let running = task::try_id();
    frames.iter().rev().filter_map(move |frame| match frame {
        Frame::Body(task, scope) if of_every_task || *task == running => Some(scope),
        _ => None,
    })
}

/// If the thread is parked, the owners of its other tasks.
fn parked(frames: &[Frame]) -> Option<&[Owner]> {
    frames.iter().rev().find_map(|frame| if let Frame::Parked(owners) = frame { Some(&owners[..]) } else { None })
}

/// The scopes that cannot end while the running code waits.
fn stalled(frames: &[Frame]) -> impl Iterator<Item = &Scope> {
    scopes(frames, parked(frames).is_some())
}

/// Another guard, valid or not, of a lock that an enclosing `with_lock` holds. A write hold covers
/// reading too.
pub(crate) fn reenter_enclosing(id: &LockId, access: Access) -> Result<Option<(Scope, Guard)>, Error> {
    with_frames(|frames| {
        let holding = || scopes(frames, false).filter_map(|scope| Some((scope, scope.access_to(id)?)));
        let strongest = holding().find(|(_, held)| held.is_exclusive()).or_else(|| holding().next());
        strongest.map_or(Ok(None), |(scope, held)| held.admit(id, access).map(|()| scope.reenter(id)))
    })
}

/// Refuses to wait for a lock that an enclosing `with_lock` holds, or a task that this wait would stop.
pub(crate) fn forbid_nested_wait(id: &LockId, wait: Wait) -> Result<(), Error> {
    with_frames(|frames| {
        if wait == Wait::Never {
            Ok(())
        } else if parked(frames).unwrap_or_default().iter().any(|neighbour| neighbour.holds(id)) {
            Err(Error::deadlock(id.path(), DeadlockKind::SameThread))
        } else if stalled(frames).any(|scope| scope.access_to(id).is_some()) {
            Err(Error::deadlock(id.path(), DeadlockKind::Nested))
        } else {
            Ok(())
        }
    })
}

/// How many of a semaphore's permits cannot come back while the running code waits.
pub(crate) fn enclosing_permits(id: &LockId) -> usize {
    let permits = |scope: &Scope| if let Some(Access::Permits(count)) = scope.access_to(id) { count } else { 0 };
    with_frames(|frames| stalled(frames).map(permits).sum())
}

/// The guards that cannot be dropped while the running code waits, valid or not. Deadlock detection asks for them.
pub(crate) fn held_by_caller() -> impl Iterator<Item = Guard> {
    let held = |frames: &[Frame]| {
        let holders =
            frames.iter().filter_map(|frame| if let Frame::Waiting(holder) = frame { Some(holder) } else { None });
        let bodies = stalled(frames).map(|scope| scope.guard.clone());
        Vec::from_iter(holders.flat_map(|holder| holder.guards()).chain(bodies))
    };
    with_frames(held).into_iter().filter_map(|guard| guard.upgrade())
}

/// Whoever has guards, and releases none of them while it waits: an `Owner`, a thread, or a multi-lock
/// with its earlier parts.
pub(crate) trait Holder: Send + Sync {
    fn guards(&self) -> Vec<WeakGuard>;
}

/// Polls `wait` so that [`held_by_caller`] includes the guards of `holder`.
pub(crate) fn on_behalf_of<F: Future + ?Sized>(
    holder: Arc<dyn Holder>,
    mut wait: Pin<&mut F>,
) -> impl Future<Output = F::Output> {
    let mut frame = Some(Frame::Waiting(holder));
    poll_fn(move |context| inside(&mut frame, || wait.as_mut().poll(context)))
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
