//! Noting the panics of a run. A locker and tokio contain those of their tasks, so only the process's panic hook sees them all.

use std::cell::RefCell;
use std::panic::PanicHookInfo;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Machine, machine_of_this_thread, write_trace};

/// Where our latest hook is in memory, or zero.
static ADDRESS: AtomicUsize = AtomicUsize::new(0);
static HOOKS_LOST: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    pub(super) static PANICS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

/// Puts our hook ahead of the program's, unless it is there. Returns [`hooks_lost`].
pub(super) fn ensure_hook() -> usize {
    type Hook = dyn Fn(&PanicHookInfo<'_>) + Send + Sync;
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let (_turn, address) = (ONE_AT_A_TIME.lock(), |hook: &Hook| std::ptr::from_ref(hook).addr());
    let (lost, mut hook) = (hooks_lost(), std::panic::take_hook());
    if address(&*hook) != ADDRESS.load(SeqCst) {
        let usual = scopeguard::guard(hook, |_| {
            ADDRESS.store(0, SeqCst);
            HOOKS_LOST.fetch_add(1, SeqCst);
        });
        hook = Box::new(move |panic| {
            note(panic);
            usual(panic);
        });
        ADDRESS.store(address(&*hook), SeqCst);
    }
    std::panic::set_hook(hook);
    lost
}

/// How often the program has put a hook of its own in the place of ours.
pub(super) fn hooks_lost() -> usize {
    HOOKS_LOST.load(SeqCst)
}

/// Ends the run on this thread, if there is one.
fn note(panic: &PanicHookInfo<'_>) {
    if let Some(machine) = machine_of_this_thread().and_then(Machine::find) {
        PANICS.with_borrow_mut(|panics| panics.push(panic.to_string()));
        // The panic may have come while the schedule was locked.
        if machine.schedule.try_lock_for(Duration::from_secs(1)).is_some() {
            write_trace(format_args!("FLAW {panic}"));
            machine.journal.lock().close(machine.now());
            machine.stop();
        }
    }
}
