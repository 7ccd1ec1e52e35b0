//! The lease clock, and ways to wait that need no runtime.

use std::ops::Add;
use std::time::Duration;

/// A reading of a monotonic clock that keeps counting while the system is suspended, in nanoseconds.
///
/// `std::time::Instant` stops during suspend on Linux and macOS. The server's clock does not.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(pub(crate) u64);

impl Moment {
    #[cfg(unix)]
    pub(crate) fn now() -> Self {
        #[cfg(any(target_os = "linux", target_os = "android", target_os = "openbsd"))]
        let clock = rustix::time::ClockId::Boottime;
        #[cfg(not(any(target_os = "linux", target_os = "android", target_os = "openbsd")))]
        let clock = rustix::time::ClockId::Monotonic;
        let now = rustix::time::clock_gettime(clock);
        Self(now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64)
    }

    #[cfg(not(unix))]
    pub(crate) fn now() -> Self {
        static START: std::sync::LazyLock<std::time::Instant> = std::sync::LazyLock::new(std::time::Instant::now);
        Self::default() + START.elapsed()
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

pub(crate) async fn sleep(span: Duration) {
    async_io::Timer::after(span).await;
}

/// The output of `work`, or `None` if `limit` passes first.
pub(crate) async fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        output = work => Some(output),
        () = sleep(limit) => None,
    }
}

/// Parks this thread until `work` is done. Unlike tokio's `block_on`, it works inside a runtime.
pub(crate) fn block_on<T>(work: impl Future<Output = T>) -> T {
    // Inside a task that has used up its budget, tokio's channels would wait for a yield that never comes.
    pollster::block_on(tokio::task::unconstrained(work))
}
