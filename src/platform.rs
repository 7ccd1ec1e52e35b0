//! What we need from the operating system: a clock, timers, threads, and word of a fork or an exit.

use std::io;
use std::sync::OnceLock;
use std::time::Duration;

use futures_util::FutureExt;

/// Set when the first of our threads starts. Unlike the process id, it takes no system call to check.
static FIRST_PROCESS: OnceLock<forkguard::Guard> = OnceLock::new();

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

/// Starts the thread that serves every [`sleep`], unless it runs.
pub(crate) fn start_timers() -> io::Result<()> {
    let process = forkguard::Guard::try_new().map_err(io::Error::other)?;
    FIRST_PROCESS.get_or_init(|| process);
    // The first timer starts that thread, and panics if it cannot.
    let timers = crate::user_code::contain(|| sleep(Duration::from_secs(1)).now_or_never());
    timers.map(drop).ok_or_else(|| io::Error::other("the system refuses a thread for timers"))
}

/// Runs the future that `work` makes on a new thread. `tokio_io` says whether it uses tokio's sockets.
pub(crate) fn start_thread<F: Future + 'static>(
    name: &str,
    tokio_io: bool,
    work: impl FnOnce() -> F + Send + 'static,
) -> io::Result<()> {
    start_timers()?;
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
