//! Letting releases finish when the process exits.
//!
//! Dropping a guard only starts its release, and an async `main` can return before that has been sent.

use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use crate::clock::Clock;
use crate::lock::BRIEFLY;
use crate::platform;
use crate::time::Moment;

static UNFINISHED: AtomicUsize = AtomicUsize::new(0);
/// The [`Moment`] at which the last of them began.
static LATEST: AtomicU64 = AtomicU64::new(0);

/// Has an exit of the process wait for as long as this lives, but only until a second after it was made.
#[derive(Debug)]
pub(crate) struct Unfinished(());

impl Unfinished {
    pub(crate) fn new() -> Self {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| platform::at_exit(wait));
        LATEST.store(Clock::Real.now().0, SeqCst);
        UNFINISHED.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        UNFINISHED.fetch_sub(1, SeqCst);
    }
}

/// It polls, since the exiting thread's thread-locals are gone, and a lock may have been left taken.
extern "C" fn wait() {
    let until = Moment(LATEST.load(SeqCst)) + BRIEFLY;
    while UNFINISHED.load(SeqCst) > 0 && Clock::Real.now() < until && !platform::is_forked() {
        std::thread::sleep(Duration::from_millis(1));
    }
}
