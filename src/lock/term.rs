//! Terms and registrations, which give their node up after a loss even if their guard is kept.
//!
//! A lost lock keeps its node, so that code which never looks still excludes others. A term is there so
//! that somebody serves, and a node that stayed would keep everyone from that.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::Guard;
use crate::time::{off_timers, run_on_timers};

/// Keeps a guard until the grace of its lease has passed since its loss.
pub(super) struct Tenure {
    guard: Arc<Mutex<Option<Guard>>>,
    /// Dropping it ends the task that waits for that moment.
    _alive: oneshot::Sender<()>,
}

impl Tenure {
    pub(super) fn new(guard: Guard) -> Self {
        let (hold, guard) = (guard.hold(), Arc::new(Mutex::new(Some(guard))));
        let (kept, (_alive, dropped)) = (Arc::downgrade(&guard), oneshot::channel());
        run_on_timers(async move {
            let overdue = async {
                hold.lost().await;
                hold.clock().sleep(hold.lease().grace()).await;
            };
            tokio::select! {
                biased;
                _ = dropped => {}
                () = overdue => {
                    let guard = kept.upgrade().and_then(|guard| guard.lock().take());
                    off_timers(hold.clock(), move || drop(guard));
                }
            }
        });
        Self { guard, _alive }
    }

    /// `None` if it has been given up.
    pub(super) fn into_guard(self) -> Option<Guard> {
        self.guard.lock().take()
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;
    use crate::store::Grant;
    use crate::{FencingToken, LockId, LossReason};

    #[test]
    fn nothing_of_a_term_outlasts_its_guard() {
        for lose in [false, true] {
            let (id, token) = (LockId::new("/a"), FencingToken::new(1));
            let (guard, grant) = Grant::issue(&id, token, Instant::now(), Duration::MAX, || async { Ok(()) });
            let (lease, term) = (Arc::downgrade(&guard.lease()), guard.into_term());
            if lose {
                grant.end(LossReason::NodeDeleted);
            }
            drop((term, grant));
            assert_eq!(lease.strong_count(), 0);
        }
    }
}
