//! Everything by which one run of the protocol differs from the next, apart from the network.
//!
//! This is the simulator's one seam. With the feature `sim`, a thread that is running a machine gets that machine's
//! clock, timers, UUIDs and threads. So that a seed decides all of such a run, the code for ZooKeeper takes chance
//! only from here and from `fastrand`, never iterates over a hash map, and marks every `select!` as `biased`.

#[cfg(not(feature = "sim"))]
pub(crate) use real::*;

#[cfg(feature = "sim")]
pub(crate) use crate::sim::platform::*;

pub(crate) mod real {
    use std::io;
    use std::sync::OnceLock;
    use std::time::Duration;

    use futures_util::FutureExt;

    /// Set when the first of our threads starts. Unlike the process id, it takes no system call to check.
    static FIRST_PROCESS: OnceLock<forkguard::Guard> = OnceLock::new();

    /// Whether this thread is running a simulated machine.
    #[cfg(not(feature = "sim"))]
    pub(crate) fn is_simulated() -> bool {
        false
    }

    /// Nanoseconds on a monotonic clock that keeps counting while the system is suspended.
    ///
    /// `std::time::Instant` stops during suspend on Linux and macOS. The server's clock does not.
    #[cfg(unix)]
    pub(crate) fn now() -> u64 {
        #[cfg(any(target_os = "linux", target_os = "android", target_os = "openbsd"))]
        let clock = rustix::time::ClockId::Boottime;
        #[cfg(not(any(target_os = "linux", target_os = "android", target_os = "openbsd")))]
        let clock = rustix::time::ClockId::Monotonic;
        let now = rustix::time::clock_gettime(clock);
        now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
    }

    #[cfg(not(unix))]
    pub(crate) fn now() -> u64 {
        static START: std::sync::LazyLock<std::time::Instant> = std::sync::LazyLock::new(std::time::Instant::now);
        START.elapsed().as_nanos() as u64
    }

    /// A timer that works on any thread.
    pub(crate) fn sleep(span: Duration) -> impl Future + Send {
        async_io::Timer::after(span)
    }

    /// A timer for one of our own threads, which wakes no other.
    pub(crate) fn local_sleep(span: Duration) -> impl Future<Output = ()> {
        tokio::time::sleep(span)
    }

    pub(crate) fn uuid() -> uuid::Uuid {
        uuid::Uuid::new_v4()
    }

    /// The time of day. It only labels things, and decides nothing.
    pub(crate) fn since_1970() -> Duration {
        std::time::UNIX_EPOCH.elapsed().unwrap_or_default()
    }

    /// Whether this process is a fork of the one that has our threads. A fork copies none of them.
    pub(crate) fn is_forked() -> bool {
        FIRST_PROCESS.get().is_some_and(|process| process.clone().detected_fork())
    }

    /// Has `hook` called when `main` returns, or the process calls `exit`.
    pub(crate) fn at_exit(hook: extern "C" fn()) {
        // SAFETY: This is the signature in the C standard, and any function of that type may be passed.
        #[allow(unsafe_code, reason = "the standard library has no such hook")]
        unsafe extern "C" {
            safe fn atexit(hook: extern "C" fn()) -> std::ffi::c_int;
        }
        atexit(hook);
    }

    /// Runs the future that `work` makes on a new thread. `tokio_io` says whether it uses tokio's sockets.
    pub(crate) fn start_thread<F: Future + 'static>(
        name: &str,
        tokio_io: bool,
        work: impl FnOnce() -> F + Send + 'static,
    ) -> io::Result<()> {
        let process = forkguard::Guard::try_new().map_err(io::Error::other)?;
        FIRST_PROCESS.get_or_init(|| process);
        // The first timer starts the thread that serves them all, and panics if it cannot.
        let timers = crate::user_code::contain(|| sleep(Duration::from_secs(1)).now_or_never());
        timers.ok_or_else(|| io::Error::other("the system refuses a thread for timers"))?;
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        match tokio_io {
            true => runtime.enable_all(),
            false => runtime.enable_time(),
        };
        let (failure, outcome) = std::sync::mpsc::channel();
        // The runtime is made on its thread: dropping one inside the caller's runtime would panic.
        std::thread::Builder::new().name(name.into()).spawn(move || match runtime.build() {
            Err(error) => drop(failure.send(error)),
            Ok(runtime) => {
                drop(failure);
                // Unconstrained, so that each task sees every event that has arrived.
                runtime.block_on(tokio::task::unconstrained(work()));
            }
        })?;
        outcome.recv().map_or(Ok(()), Err)
    }
}
