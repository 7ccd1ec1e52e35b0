//! Latches and shards for threads. Their work goes on until it is told to stop.

use std::time::Duration;

use tokio::sync::oneshot;

use super::cancel::{unless_cancelled, wait_for};
use super::{Cancel, Guard, Latch, Shards};
use crate::error::Error;
use crate::lock::Hold;
use crate::time::block_on;
use crate::user_code::{contain, log};

/// One member may get them all, and Linux lets a process map the stacks of about 16,000 threads.
const MOST_THREADS: u32 = 10_000;

impl Latch {
    /// As the async [`hold`](crate::Latch::hold).
    pub fn hold(&self) -> Option<Hold> {
        self.0.hold()
    }

    /// Parks this thread as the async [`leading`](crate::Latch::leading) waits. A [`Cancel`] ends the wait.
    pub fn leading(&self) -> Result<Hold, Error> {
        wait_for(self.0.leading())
    }

    /// Parks this thread as the async [`leading_timeout`](crate::Latch::leading_timeout) waits.
    pub fn leading_timeout(&self, timeout: Duration) -> Result<Option<Hold>, Error> {
        wait_for(self.0.leading_timeout(timeout))
    }
}

impl Shards {
    /// As the async [`serve_until`](crate::Shards::serve_until). The member leaves when `shutdown` is cancelled, or a
    /// [`Cancel::run`] around this call is.
    ///
    /// Each body has a thread of its own, which nothing can stop. It keeps its shard until it returns, and this call waits
    /// for that. So it should return once [`Hold::revoked_blocking`] is true, which also covers a loss.
    ///
    /// # Errors
    ///
    /// As the async one, and [`Error::LimitExceeded`] for a group of more than 10,000 shards.
    pub fn serve_until(&self, shutdown: &Cancel, body: impl Fn(u32, Hold) + Sync) -> Result<(), Error> {
        let (group, body) = (&self.0, &body);
        if group.count > MOST_THREADS {
            let cause = format!("each shard takes a thread, and the limit is {MOST_THREADS}; use the async API");
            return Err(Error::limit(&group.root, cause));
        }
        std::thread::scope(|threads| {
            let run = |shard, guard: crate::Guard| {
                let (running, ended) = oneshot::channel::<()>();
                let thread = std::thread::Builder::new().name(format!("zklock-shard-{shard}"));
                let started = thread.spawn_scoped(threads, move || {
                    let scope = crate::Shards::scope(&guard);
                    contain(|| Guard::new(guard).run(scope, |hold| body(shard, hold)));
                    drop(running);
                });
                started.inspect_err(|error| log!(warn, %error, shard, "cannot start the thread of a shard")).ok();
                async { _ = ended.await }
            };
            block_on(group.serve(async { _ = unless_cancelled(shutdown.cancelled()).await }, &run))
        })
    }
}
