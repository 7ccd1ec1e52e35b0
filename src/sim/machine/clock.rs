//! The clock of one process of a machine, which any thread can read and wait on.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::{Machine, Process, Timer, current, driver};
use crate::thread;
use crate::time::Moment;

/// What a machine's clock shows at its start. No real clock is near zero, which zklock takes to be long ago.
const UPTIME: Duration = Duration::from_secs(1_000_000);
const LONGEST_SLEEP: Duration = Duration::from_secs(1 << 30);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct VirtualClock {
    machine: u32,
    process: Process,
}

impl VirtualClock {
    /// That of the current process of `machine`.
    pub(in crate::sim) fn of(machine: &Machine) -> Self {
        Self { machine: machine.number, process: current() }
    }

    /// That of the locker whose task this thread is polling, if it is polling one.
    pub(crate) fn of_running_locker() -> Option<Self> {
        let (machine, is_locker) = driver::running_task()?;
        assert!(is_locker, "code on a caller's task has not asked its locker for the clock");
        Some(Self { machine, process: current() })
    }

    /// `None` if the run has ended.
    pub(in crate::sim) fn machine(self) -> Option<Arc<Machine>> {
        Machine::find(self.machine)
    }

    fn rate(self, machine: &Machine) -> f64 {
        machine.schedule.lock().process(self.process).rate
    }

    fn elapsed(self, machine: &Machine) -> Duration {
        machine.now().mul_f64(self.rate(machine))
    }

    /// After the run it is the end of time, so that no hold outlives its run.
    pub(crate) fn now(self) -> Moment {
        self.machine().map_or(Moment(u64::MAX), |machine| Moment::default() + (UPTIME + self.elapsed(&machine)))
    }

    pub(crate) fn since_1970(self) -> Duration {
        self.machine().map(|machine| machine.since_1970 + self.elapsed(&machine)).unwrap_or_default()
    }

    pub(crate) fn sleep(self, span: Duration) -> Sleep {
        // As a real timer does, it errs on the late side.
        let until = self.machine().map(|machine| {
            machine.now() + span.min(LONGEST_SLEEP).div_f64(self.rate(&machine)) + Duration::from_micros(1)
        });
        Sleep { clock: self, until: until.unwrap_or_default(), timer: None }
    }

    /// Runs what would be a locker's thread as a task of the machine.
    pub(crate) fn start_locker<F: Future + 'static>(self, work: impl FnOnce() -> F + 'static) {
        driver::spawn_as(self.process, true, async { work().await });
    }

    /// Refuses a caller for whom this clock would never move.
    pub(crate) fn admit_caller(self) -> Result<(), &'static str> {
        if self.machine().is_none() {
            Err("its run of `sim::explore` has ended; connect anew in each run")
        } else if thread::is_parked() {
            Err(
                "time in `sim::explore` stands still during a blocking call; use the async API, or `sim::ZooKeeper::start`",
            )
        } else {
            Ok(())
        }
    }
}

/// The time on the clock of the current process.
pub fn local_now() -> Duration {
    let machine = Machine::entered();
    VirtualClock::of(&machine).elapsed(&machine)
}

/// Waits for `span` on the clock of the current process.
pub fn sleep(span: Duration) -> Sleep {
    VirtualClock::of(&Machine::entered()).sleep(span)
}

pub struct Sleep {
    clock: VirtualClock,
    /// A true time.
    until: Duration,
    /// The number of its timer, once it has one.
    timer: Option<u64>,
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let Some(machine) = self.clock.machine() else { return Poll::Ready(()) };
        let (_, timer) = (machine.now(), Timer::Wake(self.clock.process, context.waker().clone()));
        let mut schedule = machine.schedule.lock();
        if schedule.now >= self.until {
            return Poll::Ready(());
        }
        let replaced = match self.timer {
            Some(number) => schedule.timers.insert((self.until, number), timer),
            None => {
                self.timer = Some(schedule.set_timer(self.until, timer).1);
                None
            }
        };
        drop((schedule, replaced));
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if let Some((number, machine)) = self.timer.and_then(|number| Some((number, self.clock.machine()?))) {
            let _removed = machine.schedule.lock().timers.remove(&(self.until, number));
        }
    }
}
