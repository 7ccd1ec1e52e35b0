//! The command's processes: its own group, and the groups that its descendants make, as `timeout` does.
//!
//! Those are found through Linux's `/proc`. A process that starts a session is a daemon, and leaves the family.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use std::{fs, io, mem};

use nix::sys::signal::Signal;
use nix::unistd::{Pid, getpgid, getpid, getppid, getsid};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::agent::AGENT_NAME;
use super::failsafe::{Deadline, Tripwire};
use super::group::{Group, wait_until};

/// How often we look for new groups while the command runs, so that each has a tripwire.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Family {
    groups: BTreeMap<Group, Branch>,
    /// Each with whether it is below a nested run. They cannot be found through the front once that has died.
    processes: BTreeMap<Pid, bool>,
    front: Pid,
    /// The groups of the front and its other children, which are older than the command.
    spared: Vec<Pid>,
    /// Whether every orphan that falls to the front is the command's. It is not so if the front has older children.
    adopts: bool,
    looked: Instant,
    deadline: Deadline,
    /// How long after the command's time is up the kernel steps in.
    margin: Duration,
}

struct Branch {
    /// A nested run passes our TERM on to it.
    nested: bool,
    _tripwire: Option<Tripwire>,
}

impl Family {
    /// The `command` must not have started yet.
    pub(super) fn new(command: Group, margin: Duration) -> io::Result<Self> {
        let front = getppid();
        let older = Vec::from_iter(children(front).into_iter().filter(|pid| ![command.0, getpid()].contains(pid)));
        // Each group's tripwire takes two descriptors.
        let files = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
        Ok(Self {
            groups: [(command, Branch { nested: false, _tripwire: Some(Tripwire::new(command)?) })].into(),
            processes: [(command.0, false)].into(),
            front,
            spared: older.iter().chain(&[front, getpid()]).filter_map(|pid| getpgid(Some(*pid)).ok()).collect(),
            adopts: older.is_empty(),
            looked: Instant::now(),
            deadline: Deadline::new()?,
            margin,
        })
    }

    /// Lets it run for the time that is `left`. Without another call, it dies then, whatever becomes of this process.
    pub(super) fn allow(&mut self, left: impl FnOnce() -> Duration) {
        self.deadline.postpone(|| left() + self.margin);
        if self.looked.elapsed() >= LOOK_INTERVAL {
            self.look();
        }
    }

    pub(super) fn terminate(&mut self) {
        self.look();
        let direct = self.groups.iter().filter(|(_, branch)| !branch.nested);
        direct.for_each(|(group, _)| group.interrupt(Signal::SIGTERM));
    }

    /// TERM, and KILL after `grace` or as soon as no time is `left`.
    pub(super) fn stop(mut self, grace: Duration, left: impl Fn() -> Duration) {
        if !left().is_zero() {
            self.terminate();
        }
        wait_until(grace, || {
            self.allow(&left);
            left().is_zero() || self.is_gone()
        });
        self.look();
        let groups = Vec::from_iter(self.groups.keys().copied());
        groups.iter().for_each(|group| group.signal(Signal::SIGKILL));
        // The deadline must not strike while we wait for them to go.
        drop(self);
        groups.into_iter().for_each(Group::kill);
    }

    fn is_gone(&mut self) -> bool {
        if self.groups.keys().all(|group| group.is_gone()) {
            self.look();
        }
        self.groups.is_empty()
    }

    fn look(&mut self) {
        // Orphans fall to the front. Those that we know are on top of the stack, and so keep their mark.
        let orphans = if self.adopts && getppid() == self.front { children(self.front) } else { Vec::new() };
        let mut stack = Vec::from_iter(orphans.into_iter().map(|pid| (pid, false)));
        stack.extend(mem::take(&mut self.processes));
        while let Some((pid, nested)) = stack.pop() {
            let Ok(group) = getpgid(Some(pid)) else { continue };
            let foreign = getsid(Some(pid)) != getsid(None) || self.spared.contains(&group) || self.is_agent(pid);
            if foreign || self.processes.contains_key(&pid) {
                continue;
            }
            self.processes.insert(pid, nested);
            let branch = || Branch { nested, _tripwire: Tripwire::new(Group(group)).ok() };
            self.groups.entry(Group(group)).or_insert_with(branch);
            let children = children(pid);
            let nested = nested || children.iter().any(|child| self.is_agent(*child));
            stack.extend(children.into_iter().map(|child| (child, nested)));
        }
        self.groups.retain(|group, _| !group.is_gone());
        self.looked = Instant::now();
    }

    /// A nested run's agent has to outlive its command, to release its lock.
    fn is_agent(&self, pid: Pid) -> bool {
        let leads_a_new_group = getpgid(Some(pid)) == Ok(pid) && !self.groups.contains_key(&Group(pid));
        leads_a_new_group
            && fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|words| words.starts_with(AGENT_NAME.as_bytes()))
    }
}

fn children(parent: Pid) -> Vec<Pid> {
    let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
    let lists = String::from_iter(threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()));
    lists.split_whitespace().filter_map(|pid| pid.parse().ok()).map(Pid::from_raw).collect()
}
