//! Tasks, timers and clocks for several processes, on one thread of a tokio runtime.
//!
//! Its time is that runtime's, with a finer grain. Which task runs next, and every other choice in a run, comes from
//! `fastrand`'s generator for that thread. The free functions here act on the machine that the thread has entered.
//!
//! For a seeded run that runtime is paused, and the lockers are tasks of the machine. For `sim::ZooKeeper::start` it
//! runs on the real clock, and each locker has its usual thread.

mod clock;
mod driver;
mod panics;
mod run;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::task::Waker;
use std::time::Duration;

pub(crate) use clock::VirtualClock;
pub use clock::{Sleep, local_now, sleep};
use driver::Task;
pub use driver::{current, inside, spawn};
use parking_lot::Mutex;
pub use run::{Ending, is_traced, run, trace, write_trace};
pub(crate) use run::{machine_of_this_thread, run_beside, start_in_real_time};
use tokio::runtime::{Handle, Runtime};
use tokio::time::Instant;

use super::journal::Journal;
use super::model::Model;

/// A process has its own clock, and can be paused.
pub type Process = u16;

/// The one that the model and the run's own tasks are in. Its clock is the true one.
pub const WORLD: Process = 0;

/// The machines that have not stopped, by number.
static MACHINES: Mutex<BTreeMap<u32, Arc<Machine>>> = Mutex::new(BTreeMap::new());

thread_local! {
    static ENTERED: RefCell<Option<Arc<Machine>>> = const { RefCell::new(None) };
}

/// All of a machine but its tasks, which stay on its thread.
pub(crate) struct Machine {
    pub(super) number: u32,
    /// Whether its runtime is paused, so that time moves only when no task can run.
    pub(super) is_virtual: bool,
    runtime: Handle,
    start: Instant,
    /// The time of day at `start`.
    since_1970: Duration,
    /// Nothing else is locked, dropped or called while this is locked.
    schedule: Mutex<Schedule>,
    pub(super) model: Mutex<Option<Model>>,
    pub(super) journal: Mutex<Journal>,
}

#[derive(Default)]
struct Schedule {
    now: Duration,
    processes: Vec<ProcessState>,
    ready: Vec<Arc<Task>>,
    /// By time, and then by the order in which they were set.
    timers: BTreeMap<(Duration, u64), Timer>,
    timers_set: u64,
    /// The longest that a task which is woken may wait for a core.
    lag: Duration,
    /// Set while the driver waits.
    driver: Option<Waker>,
    stopped: bool,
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
    Call(Box<dyn FnOnce() + Send>),
}

impl Schedule {
    fn set_timer(&mut self, at: Duration, timer: Timer) -> (Duration, u64) {
        self.timers_set += 1;
        self.timers.insert((at, self.timers_set), timer);
        self.wake_driver();
        (at, self.timers_set)
    }

    fn wake_driver(&mut self) {
        if let Some(driver) = self.driver.take() {
            driver.wake();
        }
    }

    fn process(&mut self, process: Process) -> &mut ProcessState {
        &mut self.processes[usize::from(process)]
    }
}

impl Machine {
    fn new(runtime: &Runtime, is_virtual: bool, since_1970: Duration) -> Arc<Self> {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        let (number, (schedule, model, journal)) = (NEXT.fetch_add(1, Ordering::Relaxed), Default::default());
        let (_context, runtime) = (runtime.enter(), runtime.handle().clone());
        let machine =
            Arc::new(Self { number, is_virtual, runtime, start: Instant::now(), since_1970, schedule, model, journal });
        machine.enter(|| add_process(1.0));
        MACHINES.lock().insert(number, machine.clone());
        machine
    }

    /// `None` if it has stopped.
    pub(super) fn find(number: u32) -> Option<Arc<Self>> {
        let here = ENTERED.try_with(|entered| entered.borrow().as_ref().filter(|it| it.number == number).cloned());
        here.ok().flatten().or_else(|| MACHINES.lock().get(&number).cloned())
    }

    pub(super) fn entered() -> Arc<Self> {
        ENTERED.with_borrow(Clone::clone).expect("this thread has entered a machine")
    }

    /// Has the free functions act on this machine during `work`.
    pub(super) fn enter<T>(self: &Arc<Self>, work: impl FnOnce() -> T) -> T {
        let _restore = scopeguard::guard(ENTERED.replace(Some(self.clone())), |before| ENTERED.set(before));
        work()
    }

    /// Ends its driver. Its clocks then read the end of time.
    pub(super) fn stop(&self) {
        let _registered = MACHINES.lock().remove(&self.number);
        let mut schedule = self.schedule.lock();
        schedule.stopped = true;
        schedule.wake_driver();
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.schedule.lock().stopped
    }

    /// The true time since it started.
    pub(super) fn now(&self) -> Duration {
        // The driver has read the runtime's clock already.
        let elapsed = if driver::is_driving(self) { Duration::ZERO } else { self.elapsed() };
        let mut schedule = self.schedule.lock();
        schedule.now = schedule.now.max(elapsed);
        schedule.now
    }

    /// The time on its runtime's clock since it started.
    pub(super) fn elapsed(&self) -> Duration {
        let _context = self.runtime.enter();
        self.start.elapsed()
    }
}

fn with<T>(work: impl FnOnce(&mut Schedule) -> T) -> T {
    work(&mut Machine::entered().schedule.lock())
}

pub fn add_process(rate: f64) -> Process {
    with(|schedule| {
        schedule.processes.push(ProcessState { rate, pauses: 0, held: Vec::new() });
        (schedule.processes.len() - 1) as Process
    })
}

pub fn set_lag(lag: Duration) {
    with(|schedule| schedule.lag = lag);
}

/// Stops every task and timer of `process` for a while. Its clock goes on.
pub async fn pause(process: Process, span: Duration) {
    with(|schedule| schedule.process(process).pauses += 1);
    sleep(span).await;
    let held = with(|schedule| {
        let state = schedule.process(process);
        state.pauses -= 1;
        if state.pauses == 0 { std::mem::take(&mut state.held) } else { Vec::new() }
    });
    held.into_iter().for_each(Waker::wake);
}

/// The true time since the run began.
pub fn now() -> Duration {
    Machine::entered().now()
}

/// The true time of day.
pub(super) fn since_1970() -> Duration {
    Machine::entered().since_1970 + now()
}

/// Has the machine's thread make the `call` at that true time.
pub fn call_at(at: Duration, call: impl FnOnce() + Send + 'static) {
    with(|schedule| schedule.set_timer(at, Timer::Call(Box::new(call))));
}
