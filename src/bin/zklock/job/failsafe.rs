//! Has the kernel kill the command when the agent cannot: because it is dead, stopped or starved. Only Linux can.

#[cfg(not(target_os = "linux"))]
pub(super) use elsewhere::{Deadline, Tripwire};
#[cfg(target_os = "linux")]
pub(super) use linux::{Deadline, Tripwire};

#[cfg(target_os = "linux")]
mod linux {
    use std::io::{self, PipeReader, PipeWriter};
    use std::os::fd::AsFd;
    use std::time::Duration;

    use nix::sys::signal::{SigEvent, SigevNotify, Signal};
    use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
    use nix::time::ClockId;

    use crate::job::group::Group;
    use crate::job::os;

    /// Kills a group when it is dropped, or when this process dies.
    ///
    /// Whichever end of the pipe closes first sets off the other. The command has neither, so it cannot disarm them.
    pub(in crate::job) struct Tripwire {
        _pipe: (PipeReader, PipeWriter),
    }

    impl Tripwire {
        pub(in crate::job) fn new(group: Group) -> io::Result<Self> {
            let pipe = io::pipe()?;
            [pipe.0.as_fd(), pipe.1.as_fd()].into_iter().try_for_each(|end| os::kill_when_ready(end, group))?;
            Ok(Self { _pipe: pipe })
        }
    }

    /// Kills this process, and so sets off its tripwires, unless it is postponed or dropped in time.
    pub(in crate::job) struct Deadline {
        timer: Timer,
        at: Duration,
    }

    impl Deadline {
        /// The lease's clock, which counts system suspend.
        const CLOCK: ClockId = ClockId::CLOCK_BOOTTIME;

        /// It runs from the first [`postpone`](Self::postpone).
        pub(in crate::job) fn new() -> io::Result<Self> {
            let kill = SigEvent::new(SigevNotify::SigevSignal { signal: Signal::SIGKILL, si_value: 0 });
            Ok(Self { timer: Timer::new(Self::CLOCK, kill)?, at: Duration::ZERO })
        }

        /// Moves it to `left` from now, if that is later. The clock is read first, so a pause here adds no time.
        pub(in crate::job) fn postpone(&mut self, left: impl FnOnce() -> Duration) {
            let Ok(now) = Self::CLOCK.now() else { return };
            self.at = self.at.max(Duration::from(now) + left());
            let _ = self.timer.set(Expiration::OneShot(self.at.into()), TimerSetTimeFlags::TFD_TIMER_ABSTIME);
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod elsewhere {
    use std::io;
    use std::time::Duration;

    use crate::job::group::Group;

    pub(in crate::job) struct Tripwire;

    impl Tripwire {
        pub(in crate::job) fn new(_: Group) -> io::Result<Self> {
            Ok(Self)
        }
    }

    pub(in crate::job) struct Deadline;

    impl Deadline {
        pub(in crate::job) fn new() -> io::Result<Self> {
            Ok(Self)
        }

        pub(in crate::job) fn postpone(&mut self, _: impl FnOnce() -> Duration) {}
    }
}
