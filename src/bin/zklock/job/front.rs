//! The process that the user started: it stands in for the command toward the shell.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;
use std::{env, thread};

use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigSet, SigmaskHow, raise};
use nix::unistd::getpgrp;
use rustix::process::{Pid, WaitOptions, wait};

use super::agent::{AGENT_NAME, AGENT_VARIABLE};
use super::group::Group;
use super::terminal::Terminal;
use super::{os, program};
use crate::failure::{Failure, LOST};
use crate::text::say;

/// These go to the command. While there is none, they end the wait.
const FORWARDED: [Signal; 6] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2];
/// How long the command's helpers, such as a `tee` of its output, get to finish after it.
const HELPER_TIMEOUT: Duration = Duration::from_millis(250);
/// How often we look for a CONT while the command has yet to stop. Waiting for it would lose its order against TSTP.
const CONT_POLL: Duration = Duration::from_millis(50);

enum Event {
    Signal(Signal),
    Granted(BTreeMap<String, String>),
    AgentEnded(Option<i32>),
    CommandStopped(Option<Signal>),
    CommandEnded(ExitStatus),
}

struct Front {
    events: Receiver<Event>,
    sender: Sender<Event>,
    /// The signal mask that we were started with.
    mask: SigSet,
    terminal: Option<Terminal>,
    /// The latest agent's process.
    agent: Option<Pid>,
}

/// Runs `command` under the lock that this process's arguments name, and returns the exit code.
pub(crate) fn run(command: &[OsString]) -> Result<u8, Failure> {
    let mut front = Front::new()?;
    loop {
        let agent = front.start_agent()?;
        let signal = loop {
            match front.next() {
                Event::Granted(variables) => return front.supervise(command, variables, &agent),
                Event::AgentEnded(code) => return Err(agent_failure(code)),
                Event::Signal(signal) if signal != SIGWINCH => break signal,
                _ => {}
            }
        };
        // Even for Ctrl-Z: a suspended waiter would take the lock and sit on it.
        let _ = front.stop_agent(&agent);
        if signal != SIGTSTP {
            return Ok(front.exit_by(signal));
        }
        stop_here();
    }
}

impl Front {
    /// Must come before any thread, since threads and the agent inherit the blocked signals.
    fn new() -> io::Result<Self> {
        let job_control = [SIGTSTP, SIGWINCH];
        let blocked = SigSet::from_iter(FORWARDED.into_iter().chain(job_control).chain([SIGTTIN, SIGTTOU, SIGCONT]));
        let mask = blocked.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let handled =
            SigSet::from_iter(FORWARDED.into_iter().filter(|signal| !os::is_ignored(*signal)).chain(job_control));
        os::keep_exit_codes();
        // So that the agent can find the command's orphans.
        #[cfg(target_os = "linux")]
        let _ = nix::sys::prctl::set_child_subreaper(true);
        let (sender, events) = channel();
        let signals = sender.clone();
        thread::Builder::new()
            .spawn(move || while handled.wait().is_ok_and(|s| signals.send(Event::Signal(s)).is_ok()) {})?;
        Ok(Self { events, sender, mask, terminal: Terminal::open(), agent: None })
    }

    fn next(&self) -> Event {
        self.events.recv().expect("we hold a sender ourselves")
    }

    fn start_agent(&mut self) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut agent = Command::new(env::current_exe()?);
        agent.arg0(AGENT_NAME).args(env::args_os().skip(1)).env(AGENT_VARIABLE, "1").process_group(0);
        let mut agent = agent.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn()?;
        self.agent = Some(Pid::from_child(&agent));
        let (mut socket, sender) = (BufReader::new(ours.try_clone()?), self.sender.clone());
        thread::Builder::new().spawn(move || {
            let mut line = String::new();
            if let (Ok(_), Ok(variables)) = (socket.read_line(&mut line), serde_json::from_str(&line)) {
                let _ = sender.send(Event::Granted(variables));
            }
            // This fails if `watch_command` has reaped the agent.
            agent.wait().map(|status| sender.send(Event::AgentEnded(status.code())))
        })?;
        Ok(ours)
    }

    /// Has the agent release the lock or leave the queue, and waits until it has.
    fn stop_agent(&self, agent: &UnixStream) -> Result<(), Failure> {
        let _ = agent.shutdown(Shutdown::Write);
        let mut signals = Vec::new();
        let code = loop {
            match self.next() {
                Event::AgentEnded(code) => break code,
                Event::Signal(signal) if signal != SIGTSTP => signals.push(signal),
                _ => {}
            }
        };
        // A suspended waiter still has to act on these.
        signals.into_iter().for_each(|signal| drop(self.sender.send(Event::Signal(signal))));
        if code == Some(0) { Ok(()) } else { Err(agent_failure(code)) }
    }

    /// Starts the command, waits for it, has the lock released, and returns the exit code.
    fn supervise(
        &mut self,
        argv: &[OsString],
        variables: BTreeMap<String, String>,
        mut agent: &UnixStream,
    ) -> Result<u8, Failure> {
        let mut command = Command::new(&argv[0]);
        command.args(&argv[1..]).env_remove("ZKLOCK_EPOCH").envs(variables);
        os::prepare(&mut command, agent.try_clone()?, self.terminal.as_mut().and_then(Terminal::offer), self.mask);
        let group = match command.spawn() {
            Ok(child) => self.watch_command(&child)?,
            Err(error) => {
                self.take_terminal_back(None, false);
                let _ = agent.write_all(&[0]);
                self.stop_agent(agent)?;
                return Err(program::cannot_run(&argv[0], error));
            }
        };

        let Ending { status, failure, interrupted } = self.forward_until_exit(group);
        let signal = status.signal();
        let had_terminal = self.terminal.as_ref().is_some_and(Terminal::is_lent);
        self.take_terminal_back(Some(group), signal.is_some());
        if let Some(failure) = failure {
            return Err(failure);
        }
        group.wait(HELPER_TIMEOUT);
        self.stop_agent(agent)?;
        if signal == Some(SIGINT as i32) && (had_terminal || interrupted) {
            if !interrupted {
                // Ctrl-C went to the command alone. The script that runs us should have it too.
                Group(getpgrp()).signal(SIGINT);
            }
            return Ok(self.exit_by(SIGINT));
        }
        Ok(status.code().or(signal.map(|signal| 128 + signal)).unwrap_or(255) as u8)
    }

    /// Sends an event each time the command stops, and when it ends. It reaps every other child too, since
    /// orphans fall to us, and a zombie would keep the command's group from ending.
    fn watch_command(&self, child: &std::process::Child) -> io::Result<Group> {
        let (pid, agent, sender) = (Pid::from_child(child), self.agent, self.sender.clone());
        thread::Builder::new().spawn(move || {
            let (mut command, mut agent) = (Some(pid), agent);
            while let Ok(Some((child, status))) = rustix::io::retry_on_intr(|| wait(WaitOptions::UNTRACED)) {
                let is_it = |known: &mut Pid| *known == child;
                let event = match status.stopping_signal() {
                    Some(signal) if command == Some(child) => Event::CommandStopped(signal.try_into().ok()),
                    None if command.take_if(is_it).is_some() => {
                        Event::CommandEnded(ExitStatus::from_raw(status.as_raw()))
                    }
                    None if agent.take_if(is_it).is_some() => Event::AgentEnded(status.exit_status()),
                    _ => continue,
                };
                let _ = sender.send(event);
            }
        })?;
        Ok(Group(nix::unistd::Pid::from_raw(pid.as_raw_nonzero().get())))
    }

    /// Passes our signals to the command, and suspends this process when the command stops, until it ends.
    fn forward_until_exit(&mut self, group: Group) -> Ending {
        let (mut failure, mut interrupted) = (None, false);
        // We suspend when both the command has stopped and TSTP has come, whichever caused the other.
        let (mut stopped, mut asked) = (false, false);
        loop {
            // The command may never stop as a whole: it can handle TSTP, or be in a `vfork` whose child has stopped.
            let event = if asked { self.events.recv_timeout(CONT_POLL).ok() } else { Some(self.next()) };
            let Some(event) = event else {
                if os::was_continued() {
                    group.signal(SIGCONT);
                    asked = false;
                }
                continue;
            };
            match event {
                Event::CommandEnded(status) => return Ending { status, failure, interrupted },
                Event::AgentEnded(code) => {
                    group.kill();
                    failure = Some(agent_failure(code));
                }
                Event::CommandStopped(signal) => {
                    let needs_terminal = matches!(signal, Some(SIGTTIN | SIGTTOU));
                    if let Some(terminal) = &mut self.terminal {
                        terminal.wanted |= needs_terminal;
                        if needs_terminal && terminal.lend(group) {
                            group.signal(SIGCONT);
                            continue;
                        }
                        // A STOP of a command that lacks the terminal comes from a debugger or a CPU limiter,
                        // which will also continue it. Any other stop suspends the shell's whole job.
                        if !asked && (terminal.is_lent() || signal != Some(SIGSTOP)) {
                            stopped = true;
                            Group(getpgrp()).signal(SIGTSTP);
                        }
                    }
                    stopped |= asked;
                }
                Event::Signal(SIGTSTP) => {
                    asked = true;
                    if !stopped {
                        group.signal(SIGTSTP);
                    }
                }
                Event::Signal(signal @ (SIGWINCH | SIGUSR1 | SIGUSR2)) => group.signal(signal),
                Event::Signal(signal) => {
                    interrupted |= signal == SIGINT;
                    group.interrupt(signal);
                }
                Event::Granted(_) => {}
            }
            if stopped && asked {
                self.suspend(group);
                (stopped, asked) = (false, false);
            }
        }
    }

    fn suspend(&mut self, group: Group) {
        if self.terminal.as_ref().is_some_and(|terminal| terminal.is_lent() || terminal.is_ours()) {
            self.take_terminal_back(Some(group), false);
            say("the lock stays held while the command is suspended");
        }
        stop_here();
        if self.terminal.as_mut().is_some_and(|terminal| terminal.wanted && !terminal.lend(group)) {
            // In the background it may stop again at once, and we may be an orphan, which cannot stop.
            thread::sleep(Duration::from_millis(100));
        }
        group.signal(SIGCONT);
    }

    fn take_terminal_back(&mut self, from: Option<Group>, repair: bool) {
        self.terminal.iter_mut().for_each(|terminal| terminal.take_back(from, repair));
    }

    /// A shell leaves a loop after Ctrl-C only if its child died of it. It shows the same code.
    fn exit_by(&self, signal: Signal) -> u8 {
        if signal == SIGINT && self.terminal.as_ref().is_some_and(Terminal::is_ours) {
            raise_here(SIGINT);
        }
        128 + signal as u8
    }
}

struct Ending {
    status: ExitStatus,
    /// If the agent ended first.
    failure: Option<Failure>,
    /// Whether we passed on an INT.
    interrupted: bool,
}

/// An agent that exits by itself has said why.
fn agent_failure(code: Option<i32>) -> Failure {
    match code {
        Some(code @ 1..) => Failure::silent(code as u8),
        _ => Failure::new(
            LOST,
            format!(
                "the process that kept the lock ({AGENT_NAME}) was killed, or stood still until its lease had ended"
            ),
        ),
    }
}

/// Acts on a TSTP, unless a CONT has overtaken it.
fn stop_here() {
    if !os::was_continued() {
        raise_here(SIGTSTP);
    }
}

/// Lets a blocked signal take its default action.
fn raise_here(signal: Signal) {
    let set = SigSet::from(signal);
    let _ = raise(signal).and_then(|()| set.thread_unblock()).and_then(|()| set.thread_block());
}
