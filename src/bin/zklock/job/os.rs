//! The few calls that have no safe wrapper.

#![allow(unsafe_code)]

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::unistd::{getpid, tcsetpgrp};

/// Whether whoever started us, such as `nohup`, had this signal ignored. It must be blocked.
pub(super) fn is_ignored(which: Signal) -> bool {
    // SAFETY: neither disposition runs any code. This program installs no handler that could be lost.
    unsafe {
        matches!(signal(which, SigHandler::SigDfl), Ok(SigHandler::SigIgn)) && signal(which, SigHandler::SigIgn).is_ok()
    }
}

/// With SIGCHLD ignored, the system would discard our children's exit codes.
pub(super) fn keep_exit_codes() {
    // SAFETY: the default disposition runs no code.
    let _ = unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) };
}

/// Whether CONT, which must be blocked, has come since the last stop signal. Each discards the other.
pub(super) fn was_continued() -> bool {
    let mut pending = *SigSet::empty().as_ref();
    // SAFETY: both calls get a set that is initialised.
    unsafe { libc::sigpending(&mut pending) == 0 && libc::sigismember(&pending, libc::SIGCONT) == 1 }
}

/// Has the kernel kill `group` when `file` becomes ready, as a pipe's end does when the other closes.
#[cfg(target_os = "linux")]
pub(super) fn kill_when_ready(file: std::os::fd::BorrowedFd, group: super::group::Group) -> io::Result<()> {
    /// The `libc` crate lacks it.
    const F_SETSIG: libc::c_int = 10;
    let settings = [(libc::F_SETOWN, -group.0.as_raw()), (F_SETSIG, libc::SIGKILL), (libc::F_SETFL, libc::O_ASYNC)];
    for (setting, value) in settings {
        // SAFETY: the descriptor is open, and each of these takes an integer.
        Errno::result(unsafe { libc::fcntl(std::os::fd::AsRawFd::as_raw_fd(&file), setting, value) })?;
    }
    Ok(())
}

/// Has `command` start as the leader of a new process group, and only with the agent's consent. It
/// gets the signal mask `mask`, and the foreground of `terminal` if one is given.
pub(super) fn prepare(command: &mut Command, agent: UnixStream, terminal: Option<OwnedFd>, mask: SigSet) {
    let before_exec = move || -> io::Result<()> {
        let handshake =
            (&agent).write_all(&getpid().as_raw().to_ne_bytes()).and_then(|()| (&agent).read_exact(&mut [0]));
        handshake.map_err(|_| Errno::ECANCELED)?;
        if let Some(terminal) = &terminal {
            let _ = tcsetpgrp(terminal, getpid());
        }
        Ok(mask.thread_set_mask()?)
    };
    // SAFETY: between fork and exec this makes only async-signal-safe calls, and allocates nothing.
    unsafe { command.process_group(0).pre_exec(before_exec) };
}
