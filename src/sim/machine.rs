//! Tasks, timers and clocks for several processes, on one thread.
//!
//! Time moves only when no task can run. Which task runs next, and every other choice in a run, comes
//! from `fastrand`'s generator for this thread.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt::Write;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

/// More polls than this at one instant are a spin.
const MOST_POLLS: usize = 100_000;

/// A process has its own clock, and can be paused.
pub type Process = usize;

/// The one that the model and the run's own tasks are in. Its clock is the true one.
pub const WORLD: Process = 0;

thread_local! {
    /// It has no destructor, so a thread can ask even while it ends.
    static RUNNING: Cell<bool> = const { Cell::new(false) };
    static MACHINE: RefCell<Machine> = RefCell::default();
    static NOW: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    static CURRENT: Cell<Process> = const { Cell::new(WORLD) };
    static TRACE: RefCell<Option<String>> = const { RefCell::new(None) };
    static PANICS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

#[derive(Default)]
struct Machine {
    processes: Vec<ProcessState>,
    tasks: Vec<Option<(Waker, LocalBoxFuture<'static, ()>)>>,
    ready: Vec<Arc<Task>>,
    /// By time, and then by the order in which they were set.
    timers: BTreeMap<(Duration, u64), Timer>,
    timers_set: u64,
    /// The longest that a task which is woken may wait for a core.
    lag: Duration,
}

struct ProcessState {
    /// Its seconds per true second.
    rate: f64,
    pauses: usize,
    /// What was due while it was paused.
    held: Vec<Waker>,
}

enum Timer {
    Wake(Process, Waker),
    Run(Arc<Task>),
    Call(Box<dyn FnOnce()>),
}

struct Task {
    id: usize,
    process: Process,
    woken: AtomicBool,
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        if !self.woken.swap(true, Ordering::Relaxed) {
            with(|machine| match self.process != WORLD && !machine.lag.is_zero() && fastrand::u8(..4) == 0 {
                true => _ = machine.set_timer(now() + machine.lag.mul_f64(fastrand::f64()), Timer::Run(self)),
                false => machine.ready.push(self),
            });
        }
    }
}

fn with<T>(work: impl FnOnce(&mut Machine) -> T) -> T {
    MACHINE.with_borrow_mut(work)
}

impl Machine {
    fn set_timer(&mut self, at: Duration, timer: Timer) -> (Duration, u64) {
        self.timers_set += 1;
        self.timers.insert((at, self.timers_set), timer);
        (at, self.timers_set)
    }
}

/// What came of [`run`].
pub struct Ending<T> {
    /// `None` if a panic ended the run.
    pub output: Option<T>,
    pub panics: Vec<String>,
    pub trace: String,
}

/// A locker contains the panics of its tasks, so they are noted as they happen. The hook is the whole
/// process's, and leaves other threads' panics to the one before it.
fn note_panics() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if !is_running() {
                return usual(panic);
            }
            PANICS.with_borrow_mut(|panics| panics.push(panic.to_string()));
            write_trace(format_args!("FLAW {panic}"));
        }));
    });
}

/// Whether this thread is inside [`run`].
pub(crate) fn is_running() -> bool {
    RUNNING.get()
}

/// Runs `main` to its end on a new machine.
pub fn run<T: 'static>(seed: u64, traced: bool, main: impl Future<Output = T> + 'static) -> Ending<T> {
    assert!(tokio::runtime::Handle::try_current().is_err(), "inside a runtime, tokio would hold tasks back");
    note_panics();
    RUNNING.set(true);
    scopeguard::defer!(RUNNING.set(false));
    fastrand::seed(seed);
    NOW.set(Duration::ZERO);
    TRACE.set(traced.then(String::new));
    add_process(1.0);
    let (done, mut output) = tokio::sync::oneshot::channel();
    spawn(WORLD, main.map(|output| done.send(output)));
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        let mut polls = 0;
        loop {
            if let Ok(output) = output.try_recv() {
                return output;
            }
            let before = now();
            step();
            polls = if now() == before { polls + 1 } else { 0 };
            assert!(polls < MOST_POLLS, "a task spins");
        }
    }));
    let trace = TRACE.take().unwrap_or_default();
    // Destructors wake tasks and set timers, so this takes a few rounds.
    while with(|machine| !machine.tasks.is_empty() || !machine.timers.is_empty()) {
        drop(with(|machine| (std::mem::take(&mut machine.tasks), std::mem::take(&mut machine.timers))));
    }
    drop(MACHINE.take());
    CURRENT.set(WORLD);
    Ending { output: outcome.ok(), panics: PANICS.take(), trace }
}

/// Polls one task, or else fires the next timer.
fn step() {
    let task = with(|machine| {
        (!machine.ready.is_empty()).then(|| machine.ready.swap_remove(fastrand::usize(..machine.ready.len())))
    });
    if let Some(task) = task {
        task.woken.store(false, Ordering::Relaxed);
        let Some((waker, mut work)) = with(|machine| machine.tasks[task.id].take()) else { return };
        let held = with(|machine| machine.processes[task.process].hold(&waker));
        if held || inside(task.process, || work.poll_unpin(&mut Context::from_waker(&waker))).is_pending() {
            with(|machine| machine.tasks[task.id] = Some((waker, work)));
        }
        return;
    }
    let ((at, _), timer) = with(|machine| machine.timers.pop_first()).expect("every task waits, and no timer is set");
    NOW.set(at.max(now()));
    match timer {
        Timer::Wake(process, waker) if !with(|machine| machine.processes[process].hold(&waker)) => {
            inside(process, || waker.wake())
        }
        Timer::Wake(..) => {}
        Timer::Run(task) => with(|machine| machine.ready.push(task)),
        Timer::Call(call) => call(),
    }
}

impl ProcessState {
    /// If the process is paused, keeps the waker for later and returns true.
    fn hold(&mut self, waker: &Waker) -> bool {
        self.held.extend((self.pauses > 0).then(|| waker.clone()));
        self.pauses > 0
    }
}

pub fn add_process(rate: f64) -> Process {
    with(|machine| {
        machine.processes.push(ProcessState { rate, pauses: 0, held: Vec::new() });
        machine.processes.len() - 1
    })
}

pub fn set_lag(lag: Duration) {
    with(|machine| machine.lag = lag);
}

pub fn current() -> Process {
    CURRENT.get()
}

/// Runs `work` with the clock of `process`.
pub fn inside<T>(process: Process, work: impl FnOnce() -> T) -> T {
    let _restore = scopeguard::guard(CURRENT.replace(process), |before| CURRENT.set(before));
    work()
}

pub fn spawn(process: Process, work: impl Future + 'static) {
    let waker = with(|machine| {
        let waker = Waker::from(Arc::new(Task { id: machine.tasks.len(), process, woken: AtomicBool::new(false) }));
        machine.tasks.push(Some((waker.clone(), work.map(drop).boxed_local())));
        waker
    });
    waker.wake();
}

/// Stops every task and timer of `process` for a while. Its clock goes on.
pub async fn pause(process: Process, span: Duration) {
    with(|machine| machine.processes[process].pauses += 1);
    sleep(span).await;
    let held = with(|machine| {
        let state = &mut machine.processes[process];
        state.pauses -= 1;
        if state.pauses == 0 { std::mem::take(&mut state.held) } else { Vec::new() }
    });
    inside(process, || held.into_iter().for_each(Waker::wake));
}

/// The true time since the run began.
pub fn now() -> Duration {
    NOW.get()
}

/// The time on the clock of the current process.
pub fn local_now() -> Duration {
    now().mul_f64(rate())
}

fn rate() -> f64 {
    with(|machine| machine.processes[current()].rate)
}

pub fn call_at(at: Duration, call: impl FnOnce() + 'static) {
    with(|machine| machine.set_timer(at, Timer::Call(Box::new(call))));
}

/// Waits for `span` on the clock of the current process.
pub fn sleep(span: Duration) -> Sleep {
    // As a real timer does, it errs on the late side.
    let until = now() + span.min(Duration::from_secs(1 << 30)).div_f64(rate()) + Duration::from_micros(1);
    Sleep { until, timer: None }
}

pub struct Sleep {
    until: Duration,
    timer: Option<(Duration, u64)>,
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        if now() >= self.until {
            return Poll::Ready(());
        }
        let timer = Timer::Wake(current(), context.waker().clone());
        match self.timer {
            Some(key) => drop(with(|machine| machine.timers.insert(key, timer))),
            None => self.timer = Some(with(|machine| machine.set_timer(self.until, timer))),
        }
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        drop(self.timer.and_then(|key| with(|machine| machine.timers.remove(&key))));
    }
}

pub fn is_traced() -> bool {
    TRACE.with_borrow(Option::is_some)
}

pub fn write_trace(line: std::fmt::Arguments<'_>) {
    TRACE.with_borrow_mut(|trace| trace.as_mut().map(|trace| writeln!(trace, "{:12.6} {line}", now().as_secs_f64())));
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
