//! The lease clock, and ways to wait that need no runtime.

use std::cell::Cell;
use std::ops::Add;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Wake};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Fuse};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};

use crate::clock::Clock;
pub(crate) use crate::clock::local_sleep;
use crate::user_code::{contain, contain_waker};
use crate::{platform, thread};

/// A reading of the clock that keeps counting while the system is suspended, in nanoseconds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(pub(crate) u64);

impl Moment {
    /// By the [clock of this thread's locker or store](Clock::own).
    pub(crate) fn now() -> Self {
        Clock::own().now()
    }

    /// The time from `earlier` to `self`, or zero.
    pub(crate) fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

/// Pauses between tries, each about twice the last. They are random, so that clients spread out.
pub(crate) fn back_off(first: Duration, longest: Duration) -> ExponentialBackoff {
    // The jitter adds up to as much again.
    let pauses = ExponentialBuilder::new().with_min_delay(first.min(longest) / 2).with_max_delay(longest / 2);
    pauses.with_jitter().without_max_times().build()
}

/// A timer on the system's clock.
///
/// Setting a timer wakes the timers' thread, and most are deadlines that are dropped within a round trip. So a long
/// one first waits for a tick that it shares with all the others, and is set only if it outlasts that.
pub(crate) async fn real_sleep(span: Duration) {
    const TICK: Duration = Duration::from_millis(200);
    static TICKS: Notify = Notify::const_new();
    static IS_TICKING: AtomicBool = AtomicBool::new(false);

    let timer = platform::sleep(span);
    if span > TICK {
        let tick = contain_waker(Box::pin(TICKS.notified()));
        if !IS_TICKING.swap(true, SeqCst) {
            run_on_timers(platform::sleep(TICK).map(|_| {
                IS_TICKING.store(false, SeqCst);
                TICKS.notify_waiters();
            }));
        }
        tick.await;
    }
    timer.await;
}

/// Runs `work` on whichever thread wakes it, which after a [`Clock::sleep`] is the timers' own. It must never block.
pub(crate) fn run_on_timers(work: impl Future<Output = ()> + Send + 'static) {
    struct PolledByItsWaker {
        work: Mutex<Fuse<BoxFuture<'static, ()>>>,
        /// Wakes that no poll has followed yet. The first waker polls for them all, so `work` may wake itself.
        wakes: AtomicUsize,
    }

    impl Wake for PolledByItsWaker {
        fn wake(self: Arc<Self>) {
            let mut due = usize::from(self.wakes.fetch_add(1, SeqCst) == 0);
            while due > 0 {
                let _ = self.work.lock().poll_unpin(&mut Context::from_waker(&self.clone().into()));
                due = self.wakes.fetch_sub(due, SeqCst) - due;
            }
        }
    }

    // The task that happens to wake it may have used up its budget.
    let work = tokio::task::unconstrained(work).boxed().fuse().into();
    Arc::new(PolledByItsWaker { work, wakes: AtomicUsize::new(0) }).wake();
}

/// Runs `chore`, which may call the program's own code, where it holds up no timer. Chores that come together
/// share a thread, which ends with the last of them. If no thread can be started, `chore` is dropped.
pub(crate) fn off_timers(clock: Clock, chore: impl FnOnce() + Send + 'static) {
    type Chore = Box<dyn FnOnce() + Send>;
    thread_local!(static CHORES: Cell<Option<mpsc::UnboundedSender<Chore>>> = const { Cell::new(None) });

    // Virtual timers cannot be held up.
    #[cfg(feature = "sim")]
    if let Clock::Virtual(_) = clock {
        contain(chore);
        return;
    }
    let start = |first: Chore| {
        let (chores, mut inbox) = mpsc::unbounded_channel::<Chore>();
        let _ = thread::start(clock, "zklock-chores", false, "", || async move {
            contain(first);
            while let Ok(chore) = inbox.try_recv() {
                contain(chore);
            }
            inbox.close();
            while let Some(chore) = inbox.recv().await {
                contain(chore);
            }
        });
        chores
    };
    let chores = match CHORES.try_with(Cell::take).ok().flatten() {
        Some(chores) => chores.send(Box::new(chore)).map_or_else(|refused| start(refused.0), |()| chores.clone()),
        None => start(Box::new(chore)),
    };
    let _ = CHORES.try_with(|slot| slot.set(Some(chores)));
}

/// As [`Clock::timeout`], with a [`local_sleep`].
pub(crate) async fn local_timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    ahead_of(local_sleep(limit), work).await
}

pub(crate) async fn ahead_of<T>(timer: impl Future, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        output = work => Some(output),
        _ = timer => None,
    }
}

/// Parks this thread until `work` is done. Unlike tokio's `block_on`, it works inside a runtime.
pub(crate) fn block_on<T>(work: impl Future<Output = T>) -> T {
    // Inside a task that has used up its budget, tokio's channels would wait for a yield that never comes.
    thread::blocking(|| pollster::block_on(tokio::task::unconstrained(work)))
}
