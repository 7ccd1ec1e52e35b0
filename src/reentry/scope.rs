//! The locks held by the `with_lock` calls that enclose the running code.
//!
//! A scope is a set of locks, not an identity: branches of a `join!` share the enclosing locks and
//! nothing else, and a spawned task starts with none.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use super::{Access, upgrade_refused};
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

    /// Another guard, valid or not, of a lock that the scope holds. Its write hold covers reading too.
    pub(crate) fn reenter(&self, id: &LockId, access: Access) -> Result<Option<Guard>, Error> {
        let held = |access| self.frames(id).find(|frame| frame.access == access)?.guard.upgrade();
        match held(Access::Exclusive) {
            None if access == Access::Shared => Ok(held(Access::Shared)),
            None if held(Access::Shared).is_some() => Err(upgrade_refused(id)),
            guard => Ok(guard),
        }
    }

    /// How many of a semaphore's permits the scope holds.
    pub(crate) fn permits(&self, id: &LockId) -> usize {
        self.frames(id).map(|frame| if let Access::Permits(count) = frame.access { count } else { 0 }).sum()
    }

    /// Runs `body` in this scope for as long as the hold is valid, and releases.
    pub(crate) async fn run<F: Future>(self, guard: Guard, body: impl FnOnce(Hold) -> F) -> Result<F::Output, Error> {
        let outcome = {
            let mut body = pin!(SCOPE.scope(self, async { body(guard.hold()).await }));
            // After a pause of the process, the body can wake before the loss has been announced.
            let while_held = poll_fn(|cx| {
                guard.check()?;
                body.as_mut().poll(cx).map(|output| guard.check().map(|()| output))
            });
            tokio::select! {
                biased;
                outcome = while_held => outcome,
                reason = guard.lost() => Err(guard.error(reason)),
            }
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

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::time::Duration;

    use super::*;
    use crate::error::LossReason;
    use crate::guard::{Confirmation, FencingToken, Lease, Release};
    use crate::id::ClientId;
    use crate::time::{Moment, block_on};

    struct Nothing;

    impl Release for Nothing {
        fn release(self: Box<Self>) -> Confirmation {
            Box::pin(async { Ok(()) })
        }
    }

    /// As after a pause of the whole process: the body wakes before the lease's own timer has run.
    #[test]
    fn a_body_is_not_resumed_after_a_lapse_that_nobody_has_announced() {
        const LEASE: Duration = Duration::from_millis(200);
        let lease = Arc::new(Lease::new(Moment::now() + LEASE));
        let hold = Hold::new(ClientId::unique().lock("/a"), "/a/node".into(), FencingToken::new(1), lease);
        let resumed = Cell::new(false);
        let body = async |_| {
            crate::time::sleep(2 * LEASE).await;
            resumed.set(true);
        };
        let outcome = block_on(Scope::default().run(Guard::new(hold, Nothing), body));
        assert_eq!(outcome, Err(Error::Lost { path: "/a".into(), reason: LossReason::LeaseExpired }));
        assert!(!resumed.get());
    }
}
