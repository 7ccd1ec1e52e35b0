//! A test's handle on the simulated servers.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::journal::note_trouble;
use super::machine::{self, Machine};
use super::model::{self, Effect, Model, Settings, Tree};
use super::storms::Storms;
use super::{Proxy, address};
use crate::error::Error;

/// Longer delays count as this, so that no time overflows.
pub(super) const LONGEST_DELAY: Duration = Duration::from_secs(24 * 3600);
/// How long a change from outside may take to commit, on the real clock.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(10);

/// ZooKeeper's servers, simulated in this process. It needs no Java, Docker or socket.
///
/// From [`start`](Self::start) it is one server, and in [`explore`](super::explore) an ensemble of three. Its clones are the
/// same servers, which stop when the last is dropped. Its methods have the names and results of those in the crate
/// `zklock-testcontainers`, and act on all servers together. Those that return a `Result` fail once a run of `explore` has ended.
///
/// It does not model TLS, logins, or any ACL but one [`Acl::anyone`](crate::Acl::anyone). A locker that asks for those gets
/// [`Error::InvalidInput`]. Only zklock's lockers in this process can connect.
///
/// It has no limit on the size of a request or a reply.
#[derive(Clone)]
pub struct ZooKeeper(Arc<Running>);

struct Running {
    machine: Arc<Machine>,
    storms: Storms,
}

/// What the servers hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// All nodes, including ZooKeeper's own.
    pub nodes: usize,
    /// Ephemeral nodes.
    pub ephemerals: usize,
    /// Watches of all kinds.
    pub watches: usize,
}

impl ZooKeeper {
    /// Starts one server on the real clock, with a thread of its own. It works from any thread or runtime, for async and blocking lockers.
    ///
    /// It grants whatever session timeout a locker asks for, from 200 ms up, so a test can keep its waits short.
    ///
    /// It does not follow `tokio::time::pause`, under which your own timeouts would pass at once. For virtual time, use
    /// [`explore`](super::explore).
    ///
    /// # Panics
    ///
    /// If the system refuses the thread.
    #[must_use = "the server stops when this is dropped"]
    pub fn start() -> Self {
        let (tick, latency) = (Duration::from_millis(100), Duration::ZERO);
        Self::on(machine::start_in_real_time(), Settings::for_users(1, tick, latency))
    }

    pub(super) fn on(machine: Arc<Machine>, settings: Settings) -> Self {
        machine.enter(|| model::start(settings, 0));
        Self(Arc::new(Running { machine, storms: Storms::default() }))
    }

    /// What to give to [`Locker::connect`](crate::Locker::connect). You may add a chroot to it.
    pub fn connect_string(&self) -> String {
        address::connect_string(&address::host(&self.0.machine, None), self.with_model(|model| model.servers.len()))
    }

    /// A new link to the servers, which can fail on demand. Give each locker its own, to cut it off alone.
    #[must_use = "the link closes when this is dropped"]
    pub fn proxy(&self) -> Proxy {
        Proxy::new(self.0.machine.clone())
    }

    /// Kills the servers, if they run. Their data stays.
    pub fn kill(&self) -> Result<(), Error> {
        self.control("kill", "the test kills the servers", |model| model.set_all_killed(true))
    }

    /// Kills the servers if they run, and starts them on the same data. Each session then has a whole timeout to come back.
    pub fn restart(&self) -> Result<(), Error> {
        self.control("restart", "the test restarts the servers", |model| {
            model.set_all_killed(true);
            model.set_all_paused(false);
            model.set_all_killed(false);
        })
    }

    /// Freezes the servers. Their connections stay open.
    pub fn pause(&self) -> Result<(), Error> {
        self.control("pause", "the test freezes the servers", |model| model.set_all_paused(true))
    }

    /// Lets paused servers go on.
    pub fn resume(&self) -> Result<(), Error> {
        self.control("resume", "the test lets the servers go on", |model| model.set_all_paused(false))
    }

    /// Makes each sync to disk take this long, so that writes wait for it. Zero ends that.
    pub fn slow_disk(&self, each_sync: Duration) -> Result<(), Error> {
        let words = format!("the test has each sync to disk take {each_sync:?}");
        self.control("slow down", &words, |model| model.set_all_disks(each_sync.min(LONGEST_DELAY)))
    }

    /// How many nodes and watches there are, to show that nothing leaks. It fails while no server leads.
    pub fn counts(&self) -> Result<Counts, Error> {
        ask(&self.0.machine, "count the nodes of", |model| {
            let tree = &model.servers[model.leader()?].tree;
            let watches = model.servers.iter().map(model::Server::watch_count).sum();
            Some(Counts { nodes: tree.nodes.len(), ephemerals: tree.ephemerals().count(), watches })
        })
    }

    /// The paths that have a watch, sorted. As on a real server, it leaves out watches on a node's children.
    pub fn watched_paths(&self) -> Result<Vec<String>, Error> {
        ask(&self.0.machine, "list the watches of", |model| {
            let paths = BTreeSet::from_iter(model.servers.iter().flat_map(model::Server::watched_nodes));
            Some(paths.into_iter().map(String::from).collect())
        })
    }

    /// Starts random faults, until [`stop_faults`](Self::stop_faults): cuts, lost replies, expiries, slow links and disks, throttling,
    /// restarts, elections and splits between the servers.
    ///
    /// They strike every locker, with a proxy or without, and only in ways that a right program survives. They never turn the
    /// servers' history back, and never delete a holder's node or session from outside. Holds are lost, and calls fail
    /// with [`Error::Unreachable`] or [`Error::UnknownOutcome`].
    ///
    /// Faults come in storms of up to three. A fault lasts for up to 2.5 session timeouts, and the calm between storms for up to three. Only in
    /// [`explore`](super::explore) does a seed repeat them.
    pub fn start_faults(&self) {
        self.0.storms.start(&self.0.machine);
    }

    /// Ends the random faults, and heals everything, also what the test itself has cut, delayed, killed or paused.
    /// Lockers can then take a session timeout or two to recover.
    pub fn stop_faults(&self) {
        self.0.storms.stop();
        let _ = self.control("heal", "everything is healed", Model::heal);
    }

    #[doc(hidden)]
    pub fn with_model<T>(&self, work: impl FnOnce(&mut Model) -> T) -> T {
        self.0.machine.with_model(work)
    }

    #[doc(hidden)]
    pub fn operate(&self, choose: impl FnOnce(&Tree) -> Vec<Effect>) -> Result<(), Error> {
        operate(&self.0.machine, "change", |model| model.operate(choose))
    }

    fn control(&self, action: &'static str, words: &str, change: impl FnOnce(&mut Model)) -> Result<(), Error> {
        ask(&self.0.machine, action, |model| {
            note_trouble(|| words.into());
            change(model);
            model.catch_up();
            Some(())
        })
    }
}

/// Runs `work`, which gives `None` if it needs a leader and there is none.
fn ask<T>(
    machine: &Arc<Machine>,
    action: &'static str,
    work: impl FnOnce(&mut Model) -> Option<T>,
) -> Result<T, Error> {
    let failure = |cause| Error::other(&address::host(machine, None), action, cause);
    if machine.has_stopped() {
        return Err(failure("it has been dropped, or its run of `sim::explore` has ended"));
    }
    machine.with_model(work).ok_or_else(|| failure("no server is serving now"))
}

/// Has the leader propose what `propose` asks of it. On the real clock, it also waits for the commit.
pub(super) fn operate<T>(
    machine: &Arc<Machine>,
    action: &'static str,
    propose: impl FnOnce(&mut Model) -> T,
) -> Result<(), Error> {
    let zxid = ask(machine, action, |model| {
        model.last_proposal()?;
        propose(model);
        model.last_proposal()
    })?;
    let deadline = Instant::now() + COMMIT_TIMEOUT;
    let is_committed = |model: &mut Model| {
        let is_committed = model.servers[model.leader()?].tree.zxid >= zxid;
        (is_committed || Instant::now() < deadline).then_some(is_committed)
    };
    while !machine.is_virtual && !ask(machine, action, is_committed)? {
        std::thread::sleep(Duration::from_micros(100));
    }
    Ok(())
}

impl Drop for Running {
    fn drop(&mut self) {
        self.storms.stop();
        // The machine of a run in virtual time also runs its lockers, and ends with the run.
        if !self.machine.is_virtual {
            self.machine.stop();
            self.machine
                .with_model(|model| (0..model.uplinks.len()).for_each(|uplink| model.break_links(uplink, true)));
        }
    }
}

impl fmt::Debug for ZooKeeper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ZooKeeper").field(&address::host(&self.0.machine, None)).finish()
    }
}
