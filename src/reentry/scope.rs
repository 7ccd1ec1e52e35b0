//! The locks held by the `with_lock` calls that enclose the running code.
//!
//! A scope is a set of locks, not an identity: branches of a `join!` share the enclosing locks and
//! nothing else, and a spawned task starts with none.

use std::sync::Arc;

use super::{Access, Held};
use crate::error::Error;
use crate::guard::{Guard, Hold, WeakGuard};
use crate::id::LockId;
use crate::lock::Wait;

tokio::task_local! {
    static SCOPE: Scope;
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Scope(Option<Arc<Frame>>);

#[derive(Debug)]
struct Frame {
    id: LockId,
    access: Access,
    guard: WeakGuard,
    outer: Scope,
}

impl Scope {
    pub(crate) fn current() -> Self {
        SCOPE.try_with(Clone::clone).unwrap_or_default()
    }

    /// This scope and one more lock.
    pub(crate) fn and(self, id: &LockId, access: Access, guard: &Guard) -> Self {
        Self(Some(Arc::new(Frame { id: id.clone(), access, guard: guard.downgrade(), outer: self })))
    }

    fn frames<'a>(&'a self, id: &'a LockId) -> impl Iterator<Item = &'a Frame> {
        std::iter::successors(self.0.as_deref(), |frame| frame.outer.0.as_deref()).filter(move |frame| frame.id == *id)
    }

    pub(super) fn held(&self, id: &LockId) -> Held {
        let find = |access| self.frames(id).find(|frame| frame.access == access).map(|frame| frame.guard.clone());
        Held {
            exclusive: find(Access::Exclusive).unwrap_or_default(),
            shared: find(Access::Shared).unwrap_or_default(),
        }
    }

    /// How many of a semaphore's permits the scope holds.
    pub(crate) fn permits(&self, id: &LockId) -> usize {
        self.frames(id).map(|frame| if let Access::Permits(count) = frame.access { count } else { 0 }).sum()
    }

    /// Runs `body` in this scope, stops it when the hold ends, and releases.
    pub(crate) async fn run<F: Future>(self, guard: Guard, body: impl FnOnce(Hold) -> F) -> Result<F::Output, Error> {
        let outcome = tokio::select! {
            biased;
            reason = guard.lost() => Err(guard.error(reason)),
            output = SCOPE.scope(self, async { body(guard.hold()).await }) => guard.check().map(|()| output),
        };
        guard.unlock_briefly().await;
        outcome
    }

    /// Runs `body` in this scope, on this thread.
    pub(crate) fn run_blocking<T>(self, hold: &Hold, body: impl FnOnce(Hold) -> T) -> Result<T, Error> {
        let output = SCOPE.sync_scope(self, || body(hold.clone()));
        hold.check().map(|()| output)
    }
}

/// Refuses to wait for a lock that an enclosing `with_lock` holds.
pub(crate) fn forbid_nested_wait(id: &LockId, wait: Wait) -> Result<(), Error> {
    if wait != Wait::Never && Scope::current().frames(id).next().is_some() {
        let cause = "an enclosing `with_lock` holds it; to re-enter, use `with_lock` on a reentrant lock";
        return Err(Error::Deadlock { path: id.path().into(), cause });
    }
    Ok(())
}
