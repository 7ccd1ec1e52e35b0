//! In place of zklock's `platform`: the clock, the timers and the threads of the [`machine`].

use std::io;
use std::time::Duration;

use crate::machine;
pub(crate) use crate::machine::{sleep, sleep as local_sleep};

pub(crate) fn now() -> u64 {
    // No real clock is near zero, which zklock takes to be long ago.
    (machine::local_now() + Duration::from_secs(1_000_000)).as_nanos() as u64
}

pub(crate) fn uuid() -> uuid::Uuid {
    uuid::Uuid::from_u128(fastrand::u128(..))
}

pub(crate) fn since_1970() -> Duration {
    machine::local_now()
}

pub(crate) fn is_forked() -> bool {
    false
}

pub(crate) fn at_exit(_: extern "C" fn()) {}

pub(crate) fn start_thread<F: Future + 'static>(_: &str, _: bool, work: impl FnOnce() -> F) -> io::Result<()> {
    machine::spawn(machine::current(), work());
    Ok(())
}
