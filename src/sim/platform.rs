//! The [`machine`]'s clock, timers, UUIDs and threads for a thread that is running one, and the real ones for any other.

use std::io;
use std::time::Duration;

use futures_util::FutureExt;

use super::machine;
pub(crate) use super::machine::is_running as is_simulated;
use crate::platform::real;
pub(crate) use crate::platform::real::at_exit;

/// What a machine's clock shows at its start. No real clock is near zero, which zklock takes to be long ago.
const UPTIME: Duration = Duration::from_secs(1_000_000);

pub(crate) fn now() -> u64 {
    if is_simulated() { (machine::local_now() + UPTIME).as_nanos() as u64 } else { real::now() }
}

pub(crate) fn sleep(span: Duration) -> impl Future + Send {
    if is_simulated() { machine::sleep(span).left_future() } else { real::sleep(span).map(drop).right_future() }
}

pub(crate) fn local_sleep(span: Duration) -> impl Future<Output = ()> {
    if is_simulated() { machine::sleep(span).left_future() } else { real::local_sleep(span).right_future() }
}

pub(crate) fn uuid() -> uuid::Uuid {
    if is_simulated() { uuid::Uuid::from_u128(fastrand::u128(..)) } else { real::uuid() }
}

pub(crate) fn since_1970() -> Duration {
    if is_simulated() { machine::local_now() } else { real::since_1970() }
}

pub(crate) fn is_forked() -> bool {
    !is_simulated() && real::is_forked()
}

pub(crate) fn start_thread<F: Future + 'static>(
    name: &str,
    tokio_io: bool,
    work: impl FnOnce() -> F + Send + 'static,
) -> io::Result<()> {
    if !is_simulated() {
        return real::start_thread(name, tokio_io, work);
    }
    machine::spawn(machine::current(), work());
    Ok(())
}
