//! The locks of one `with_lock` call, and running its body under them.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use tokio::task;

use super::{Access, Frame, inside};
use crate::error::Error;
use crate::lock::{Guard, Hold, LockId, WeakGuard};

pub(crate) struct Scope {
    locks: Locks,
    access: Access,
    pub(super) guard: WeakGuard,
}

enum Locks {
    One(LockId),
    /// Sorted by path, as the parts of the guard are.
    Parts(Arc<[LockId]>),
}

impl Scope {
    pub(crate) fn new(id: &LockId, access: Access, guard: &Guard) -> Self {
        Self { locks: Locks::One(id.clone()), access, guard: guard.downgrade() }
    }

    /// For a guard that has one mutex as a part for each of `ids`, which are sorted by path.
    pub(crate) fn of_parts(ids: Arc<[LockId]>, guard: &Guard) -> Self {
        Self { locks: Locks::Parts(ids), access: Access::MUTEX, guard: guard.downgrade() }
    }

    fn position(&self, id: &LockId) -> Option<usize> {
        match &self.locks {
            Locks::One(own) => (own == id).then_some(0),
            Locks::Parts(ids) => ids.binary_search_by_key(&id.path(), LockId::path).ok().filter(|&at| ids[at] == *id),
        }
    }

    /// How it holds `id`, if it does.
    pub(super) fn access_to(&self, id: &LockId) -> Option<Access> {
        self.position(id).map(|_| self.access)
    }

    /// Another guard of `id`, and a scope of just that lock.
    pub(super) fn reenter(&self, id: &LockId) -> Option<(Self, Guard)> {
        let mut guard = self.guard.upgrade()?;
        if let Locks::Parts(_) = self.locks {
            guard = guard.part(self.position(id)?)?;
        }
        Some((Self::new(id, self.access, &guard), guard))
    }

    /// Runs `body` in this scope for as long as the hold is valid, and releases.
    pub(crate) async fn run<F: Future>(self, guard: Guard, body: impl FnOnce(Hold) -> F) -> Result<F::Output, Error> {
        let outcome = {
            let body = pin!(Some(async { body(guard.hold()).await }));
            // The destructors of a body that is stopped half way are inside too.
            let mut running = scopeguard::guard((Some(self), body), |(mut scope, mut body)| {
                if body.is_some() {
                    in_body(&mut scope, || body.set(None));
                }
            });
            // After a pause of the process, the body can wake before the loss has been announced.
            let while_held = poll_fn(|cx| {
                guard.check()?;
                let (scope, body) = &mut *running;
                let poll = in_body(scope, || body.as_mut().as_pin_mut().map_or(Poll::Pending, |body| body.poll(cx)));
                poll.map(|output| {
                    body.set(None);
                    guard.check().map(|()| output)
                })
            });
            tokio::select! {
                biased;
                outcome = while_held => outcome,
                reason = guard.lost() => Err(guard.error(reason)),
            }
        };
        let lost = guard.unlock_briefly().await;
        outcome.and_then(|output| lost.map_or(Ok(output), Err))
    }

    /// Runs `body` in this scope, on this thread, unless the hold has ended already.
    pub(crate) fn run_blocking<T>(self, hold: &Hold, body: impl FnOnce(Hold) -> T) -> Result<T, Error> {
        hold.check()?;
        let output = in_body(&mut Some(self), || body(hold.clone()));
        hold.check().map(|()| output)
    }
}

/// Runs `work` inside `scope`, as a part of the running task.
fn in_body<T>(scope: &mut Option<Scope>, work: impl FnOnce() -> T) -> T {
    let frame = scope.take().map(|scope| Frame::Body(task::try_id(), scope));
    let mut frame = scopeguard::guard(frame, |frame| {
        if let Some(Frame::Body(_, returned)) = frame {
            *scope = Some(returned);
        }
    });
    inside(&mut frame, work)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::time::Duration;

    use super::*;
    use crate::clock::Clock;
    use crate::error::LossReason;
    use crate::lock::{ClientId, Confirmation, FencingToken, Lease, Release};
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
        let lease = Arc::new(Lease::new(Clock::Real, Moment::now() + LEASE));
        let id = ClientId::unique(Clock::Real).lock("/a");
        let guard = Guard::new(Hold::new(id.clone(), "/a/node".into(), FencingToken::new(1), lease), Nothing);
        let resumed = Cell::new(false);
        let body = async |_| {
            Clock::Real.sleep(2 * LEASE).await;
            resumed.set(true);
        };
        let outcome = block_on(Scope::new(&id, Access::MUTEX, &guard).run(guard, body));
        assert_eq!(outcome, Err(Error::lost("/a", LossReason::LeaseExpired)));
        assert!(!resumed.get());
    }
}
