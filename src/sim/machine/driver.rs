//! The tokio task that polls a machine's tasks and fires its timers.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use super::{Machine, Process, ProcessState, Timer, WORLD};

/// More polls than this at one instant are a spin.
const MOST_POLLS: usize = 100_000;

thread_local! {
    /// The number of the machine whose driver is running.
    static DRIVING: Cell<Option<u32>> = const { Cell::new(None) };
    static CURRENT: Cell<Process> = const { Cell::new(WORLD) };
    /// While a task is polled, whether it stands for a locker's thread.
    static IS_LOCKER: Cell<Option<bool>> = const { Cell::new(None) };
    static TASKS: RefCell<Tasks> = RefCell::default();
}

#[derive(Default)]
struct Tasks {
    unfinished: BTreeMap<u64, Option<(Waker, LocalBoxFuture<'static, ()>)>>,
    spawned: u64,
}

pub(super) struct Task {
    machine: u32,
    id: u64,
    process: Process,
    is_locker: bool,
    woken: AtomicBool,
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        if !self.woken.swap(true, Ordering::SeqCst)
            && let Some(machine) = Machine::find(self.machine)
        {
            let mut schedule = machine.schedule.lock();
            if self.process != WORLD && !schedule.lag.is_zero() && fastrand::u8(..4) == 0 {
                let at = schedule.now + schedule.lag.mul_f64(fastrand::f64());
                schedule.set_timer(at, Timer::Run(self));
            } else {
                schedule.ready.push(self);
                schedule.wake_driver();
            }
        }
    }
}

/// Call it on the machine's own thread.
pub fn spawn(process: Process, work: impl Future + 'static) {
    spawn_as(process, false, work);
}

pub(super) fn spawn_as(process: Process, is_locker: bool, work: impl Future + 'static) {
    let (machine, woken) = (Machine::entered().number, AtomicBool::new(false));
    let waker = TASKS.with_borrow_mut(|tasks| {
        tasks.spawned += 1;
        let waker = Waker::from(Arc::new(Task { machine, id: tasks.spawned, process, is_locker, woken }));
        tasks.unfinished.insert(tasks.spawned, Some((waker.clone(), work.map(drop).boxed_local())));
        waker
    });
    waker.wake();
}

pub fn current() -> Process {
    CURRENT.get()
}

/// Runs `work` in `process`.
pub fn inside<T>(process: Process, work: impl FnOnce() -> T) -> T {
    let _restore = scopeguard::guard(CURRENT.replace(process), |before| CURRENT.set(before));
    work()
}

pub(super) fn is_driving(machine: &Machine) -> bool {
    DRIVING.get() == Some(machine.number)
}

/// The machine of the task that this thread is polling, and whether that task stands for a locker's thread.
pub(super) fn running_task() -> Option<(u32, bool)> {
    DRIVING.get().zip(IS_LOCKER.get())
}

/// What a driver does next.
enum Step {
    Poll(Arc<Task>),
    Wake(Waker),
    Call(Box<dyn FnOnce() + Send>),
    /// Nothing until that time, or until it is woken.
    Wait(Option<Duration>),
    Stop,
}

impl Machine {
    /// Runs until the machine is stopped. Only a thread that has entered it may poll this.
    pub(super) async fn drive(self: Arc<Self>) {
        let (mut alarm, mut polls) = (pin!(tokio::time::sleep(Duration::ZERO)), (Duration::ZERO, 0));
        let work = poll_fn(|context| {
            DRIVING.set(Some(self.number));
            scopeguard::defer!(DRIVING.set(None));
            let mut elapsed = self.start.elapsed();
            loop {
                match self.next_step(elapsed, context.waker()) {
                    Step::Poll(task) => {
                        let now = self.now();
                        polls = (now, if polls.0 == now { polls.1 + 1 } else { 0 });
                        assert!(polls.1 < MOST_POLLS, "a task spins, so that time stands still");
                        self.poll(&task);
                    }
                    Step::Wake(waker) => waker.wake(),
                    Step::Call(call) => call(),
                    Step::Wait(None) => return Poll::Pending,
                    Step::Wait(Some(until)) => {
                        alarm.as_mut().reset(self.start + until);
                        std::task::ready!(alarm.poll_unpin(context));
                        elapsed = self.start.elapsed();
                    }
                    Step::Stop => return Poll::Ready(()),
                }
            }
        });
        // Tokio would otherwise hold the machine's tasks back.
        tokio::task::unconstrained(work).await;
    }

    /// Tokio's timers count milliseconds, so virtual time runs ahead of the runtime's by up to one.
    fn next_step(&self, elapsed: Duration, driver: &Waker) -> Step {
        let schedule = &mut *self.schedule.lock();
        schedule.now = schedule.now.max(elapsed);
        while !schedule.stopped {
            if !schedule.ready.is_empty() {
                return Step::Poll(schedule.ready.swap_remove(fastrand::usize(..schedule.ready.len())));
            }
            let (now, first) = (schedule.now, schedule.timers.first_entry());
            let due = first.as_ref().map(|timer| timer.key().0);
            let due = if self.is_virtual { due.map(|at| Duration::from_millis(at.as_millis() as u64)) } else { due };
            let Some(timer) = first.filter(|_| due <= Some(now)) else {
                schedule.driver = Some(driver.clone());
                return Step::Wait(due);
            };
            let ((at, _), timer) = timer.remove_entry();
            schedule.now = now.max(at);
            match timer {
                Timer::Wake(process, waker) if !schedule.process(process).hold(&waker) => return Step::Wake(waker),
                Timer::Wake(..) => {}
                Timer::Run(task) => schedule.ready.push(task),
                Timer::Call(call) => return Step::Call(call),
            }
        }
        Step::Stop
    }

    fn poll(&self, task: &Task) {
        task.woken.store(false, Ordering::SeqCst);
        let Some((waker, mut work)) = TASKS.with_borrow_mut(|tasks| tasks.unfinished.get_mut(&task.id)?.take()) else {
            return;
        };
        IS_LOCKER.set(Some(task.is_locker));
        scopeguard::defer!(IS_LOCKER.set(None));
        let held = self.schedule.lock().process(task.process).hold(&waker);
        if held || inside(task.process, || work.poll_unpin(&mut Context::from_waker(&waker))).is_pending() {
            TASKS.with_borrow_mut(|tasks| tasks.unfinished.insert(task.id, Some((waker, work))));
        } else {
            TASKS.with_borrow_mut(|tasks| tasks.unfinished.remove(&task.id));
        }
    }

    /// Drops the tasks and timers of a machine that has stopped. Destructors set more, so this takes a few rounds.
    pub(super) fn clear(&self) {
        loop {
            let tasks = TASKS.with_borrow_mut(|tasks| std::mem::take(&mut tasks.unfinished));
            let timers = std::mem::take(&mut self.schedule.lock().timers);
            if tasks.is_empty() && timers.is_empty() {
                return;
            }
        }
    }
}

impl ProcessState {
    /// If the process is paused, keeps the waker for later and returns true.
    fn hold(&mut self, waker: &Waker) -> bool {
        self.held.extend((self.pauses > 0).then(|| waker.clone()));
        self.pauses > 0
    }
}
