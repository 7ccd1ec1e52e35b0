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
pub(crate) type Process = usize;

/// The one that the model and the run's own tasks are in. Its clock is the true one.
pub(crate) const WORLD: Process = 0;

thread_local! {
    static MACHINE: RefCell<Machine> = RefCell::default();
    static NOW: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    static CURRENT: Cell<Process> = const { Cell::new(WORLD) };
    static TRACE: RefCell<Option<String>> = const { RefCell::new(None) };
    static PANICS: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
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
pub(crate) struct Ending<T> {
    /// `None` if a panic ended the run.
    pub(crate) output: Option<T>,
    pub(crate) panics: Vec<String>,
    pub(crate) trace: String,
}

/// A locker contains the panics of its tasks, so they are noted as they happen.
fn note_panics() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if PANICS.with_borrow_mut(|panics| panics.as_mut().map(|panics| panics.push(panic.to_string()))).is_none() {
                return usual(panic);
            }
            write_trace(format_args!("FLAW {panic}"));
        }));
    });
    PANICS.set(Some(Vec::new()));
}

/// Runs `main` to its end on a new machine.
pub(crate) fn run<T: 'static>(seed: u64, traced: bool, main: impl Future<Output = T> + 'static) -> Ending<T> {
    assert!(tokio::runtime::Handle::try_current().is_err(), "inside a runtime, tokio would hold tasks back");
    note_panics();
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
    Ending { output: outcome.ok(), panics: PANICS.take().unwrap_or_default(), trace }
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

pub(crate) fn add_process(rate: f64) -> Process {
    with(|machine| {
        machine.processes.push(ProcessState { rate, pauses: 0, held: Vec::new() });
        machine.processes.len() - 1
    })
}

pub(crate) fn set_lag(lag: Duration) {
    with(|machine| machine.lag = lag);
}

pub(crate) fn current() -> Process {
    CURRENT.get()
}

/// Runs `work` with the clock of `process`.
pub(crate) fn inside<T>(process: Process, work: impl FnOnce() -> T) -> T {
    let _restore = scopeguard::guard(CURRENT.replace(process), |before| CURRENT.set(before));
    work()
}

pub(crate) fn spawn(process: Process, work: impl Future + 'static) {
    let waker = with(|machine| {
        let waker = Waker::from(Arc::new(Task { id: machine.tasks.len(), process, woken: AtomicBool::new(false) }));
        machine.tasks.push(Some((waker.clone(), work.map(drop).boxed_local())));
        waker
    });
    waker.wake();
}

/// Stops every task and timer of `process` for a while. Its clock goes on.
pub(crate) async fn pause(process: Process, span: Duration) {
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
pub(crate) fn now() -> Duration {
    NOW.get()
}

/// The time on the clock of the current process.
pub(crate) fn local_now() -> Duration {
    now().mul_f64(rate())
}

/// A script on a real server runs in no process.
fn rate() -> f64 {
    with(|machine| machine.processes.get(current()).map_or(1.0, |process| process.rate))
}

pub(crate) fn call_at(at: Duration, call: impl FnOnce() + 'static) {
    with(|machine| machine.set_timer(at, Timer::Call(Box::new(call))));
}

/// Waits for `span` on the clock of the current process.
pub(crate) fn sleep(span: Duration) -> Sleep {
    // As a real timer does, it errs on the late side.
    let until = now() + span.min(Duration::from_secs(1 << 30)).div_f64(rate()) + Duration::from_micros(1);
    Sleep { until, timer: None }
}

pub(crate) struct Sleep {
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

pub(crate) fn is_traced() -> bool {
    TRACE.with_borrow(Option::is_some)
}

pub(crate) fn write_trace(line: std::fmt::Arguments<'_>) {
    TRACE.with_borrow_mut(|trace| trace.as_mut().map(|trace| writeln!(trace, "{:12.6} {line}", now().as_secs_f64())));
}

/// Adds a line to the trace, if the run has one.
macro_rules! trace {
    ($($line:tt)+) => {
        if $crate::machine::is_traced() {
            $crate::machine::write_trace(format_args!($($line)+));
        }
    };
}
pub(crate) use trace;
