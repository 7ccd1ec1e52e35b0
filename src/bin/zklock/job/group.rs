//! A process group, such as the command's.

use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::text::say;

/// Only a parent can wait for a process, so the end of a group has to be polled for.
const POLL: Duration = Duration::from_millis(5);
/// How long a killed group may take to go. Zombies count as members, and nobody may ever reap them.
const KILL_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Group(pub(super) Pid);

impl Group {
    pub(super) fn signal(self, signal: Signal) {
        let _ = killpg(self.0, signal);
    }

    /// Sends a signal that even a stopped process is to act on.
    pub(super) fn interrupt(self, signal: Signal) {
        self.signal(signal);
        self.signal(Signal::SIGCONT);
    }

    pub(super) fn is_gone(self) -> bool {
        killpg(self.0, None) == Err(Errno::ESRCH)
    }

    /// Waits for the group to end, for at most `limit`.
    pub(super) fn wait(self, limit: Duration) {
        wait_until(limit, || self.is_gone());
    }

    pub(super) fn kill(self) {
        if killpg(self.0, Signal::SIGKILL) == Err(Errno::EPERM) {
            say(format!("no permission to kill process group {}; it may go on without the lock", self.0));
        }
        self.wait(KILL_TIMEOUT);
    }
}

pub(super) fn wait_until(limit: Duration, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() && start.elapsed() < limit {
        std::thread::sleep(POLL);
    }
}
