//! Ends a run of `explore` in which virtual time stands still, since no virtual timeout can.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use super::machine::Machine;

/// It counts its own looks, one a second, so that the pause of a debugger does not count.
const PATIENCE: u32 = 20;

pub(super) const STOOD_STILL: &str = "virtual time stood still for 20 real seconds. It moves only while every task waits, so look for a \
    blocking call, for `spawn_blocking`, or for a loop with no sleep whose calls need no server, such as those of a cached mutex";

/// Watches the latest of `runs`, each of which has a seed, until their sender is dropped.
pub(super) fn watch(runs: &Receiver<(u64, Arc<Machine>)>, has_struck: &AtomicBool) {
    let (mut run, mut time, mut looks) = (None, Duration::ZERO, 0);
    loop {
        match (runs.recv_timeout(Duration::from_secs(1)), &run) {
            (Ok(next), _) => (run, looks) = (Some(next), 0),
            (Err(RecvTimeoutError::Timeout), Some((seed, machine))) => {
                let before = std::mem::replace(&mut time, machine.elapsed());
                looks = if time == before { looks + 1 } else { 0 };
                if looks == PATIENCE {
                    has_struck.store(true, SeqCst);
                    machine.stop();
                } else if looks == PATIENCE + 2 {
                    // The run's thread is blocked, and a test's captured output shows only once it ends.
                    let _ = writeln!(std::io::stderr(), "sim::explore hangs in seed {seed}: {STOOD_STILL}");
                }
            }
            (Err(RecvTimeoutError::Timeout), None) => {}
            (Err(RecvTimeoutError::Disconnected), _) => return,
        }
    }
}
