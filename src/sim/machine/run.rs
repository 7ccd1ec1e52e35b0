//! Starting a machine: for one seeded run in virtual time, or on a thread of its own in real time.

use std::cell::{Cell, RefCell};
use std::fmt::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::runtime::Builder;

use super::panics::{PANICS, ensure_hook, hooks_lost};
use super::{Machine, WORLD, now, spawn};

/// The time of day at which each run in virtual time starts: the beginning of 2026.
const FIRST_DAY: Duration = Duration::from_secs(1_767_225_600);

thread_local! {
    /// The number of the machine that [`run_beside`] is running. It has no destructor, so a thread can ask while it ends.
    static RUNNING: Cell<Option<u32>> = const { Cell::new(None) };
    static TRACE: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// What came of a run.
pub struct Ending<T> {
    /// `None` if the machine was stopped, as it is by a panic.
    pub output: Option<T>,
    pub panics: Vec<String>,
    /// Whether the program has replaced the panic hook meanwhile, so that `panics` may lack some.
    pub lost_its_hook: bool,
    pub trace: String,
    /// The last faults and grants before its end or its first panic, in a user's words.
    pub journal: String,
}

pub(crate) fn machine_of_this_thread() -> Option<u32> {
    RUNNING.get()
}

/// Runs `main` to its end as a task of a new machine.
pub fn run<T: 'static>(seed: u64, traced: bool, main: impl Future<Output = T> + 'static) -> Ending<T> {
    run_beside(seed, traced, async {
        let (done, output) = tokio::sync::oneshot::channel();
        spawn(WORLD, main.map(|output| done.send(output)));
        match output.await {
            Ok(output) => output,
            // It has panicked, and that ends the run.
            Err(_) => std::future::pending().await,
        }
    })
}

/// Runs `main` on a paused tokio runtime, beside a new machine. Any panic on this thread ends the run.
pub(crate) fn run_beside<T>(seed: u64, traced: bool, main: impl Future<Output = T>) -> Ending<T> {
    let lost_before = ensure_hook();
    let _generator = scopeguard::guard(fastrand::get_seed(), fastrand::seed);
    fastrand::seed(seed);
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().expect("it needs no I/O");
    let machine = Machine::new(&runtime, true, FIRST_DAY);
    RUNNING.set(Some(machine.number));
    scopeguard::defer!(RUNNING.set(None));
    TRACE.set(traced.then(String::new));
    machine.enter(|| {
        let driver = runtime.spawn(machine.clone().drive());
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            runtime.block_on(async {
                tokio::select! {
                    biased;
                    _ = driver => None,
                    output = main => Some(output),
                }
            })
        }));
        let (trace, journal) = (TRACE.take().unwrap_or_default(), machine.journal.lock().close(now()));
        machine.stop();
        // A blocking task may be waiting for one of the machine's.
        runtime.shutdown_background();
        machine.clear();
        let mut panics = PANICS.take();
        if let (true, Err(payload)) = (panics.is_empty(), &outcome) {
            // The hook does not see `resume_unwind`, and the program may have replaced it.
            let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
            panics.push(format!("panicked:\n{}", text.unwrap_or("(no message)")));
        }
        Ending { output: outcome.ok().flatten(), panics, lost_its_hook: hooks_lost() != lost_before, trace, journal }
    })
}

/// Starts a machine on the real clock. Its thread ends when it is stopped.
pub(crate) fn start_in_real_time() -> Arc<Machine> {
    let runtime = Builder::new_current_thread().enable_time().build().expect("it needs no I/O");
    let machine = Machine::new(&runtime, false, crate::clock::Clock::Real.since_1970());
    let theirs = machine.clone();
    let work = move || {
        theirs.enter(|| {
            runtime.block_on(theirs.clone().drive());
            theirs.clear();
        });
    };
    std::thread::Builder::new().name("zklock-sim".into()).spawn(work).expect("the system refuses a thread");
    machine
}

pub fn is_traced() -> bool {
    TRACE.with_borrow(Option::is_some)
}

pub fn write_trace(line: std::fmt::Arguments<'_>) {
    let at = now().as_secs_f64();
    TRACE.with(|trace| Some(writeln!(trace.try_borrow_mut().ok()?.as_mut()?, "{at:12.6} {line}")));
}

/// Adds a line to the trace, if the run has one.
#[doc(hidden)]
#[macro_export]
macro_rules! sim_trace {
    ($($line:tt)+) => {
        if $crate::sim::machine::is_traced() {
            $crate::sim::machine::write_trace(format_args!($($line)+));
        }
    };
}
pub use sim_trace as trace;
