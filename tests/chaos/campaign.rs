//! An ensemble, client processes behind proxies, and the history that they write.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tempfile::TempDir;
use zklock::Error;
use zklock::blocking::Locker;
use zklock_testcontainers::{Backend, Cut, Ensemble, Proxy, ZooKeeper};

use crate::child::Child;
use crate::client::{ENTRY, Orders, STEADY_FACTOR};
use crate::cues::Cues;
use crate::faults::{Fault, Kind};
use crate::history::{Generation, History, Lock, Reading, Report, Time, now};
use crate::naive::Mistake;
use crate::numbers;
use crate::service::ROUND;
use crate::tools::within;

pub(crate) const CHROOT: &str = "/chaos";

#[derive(Debug, Clone, Copy)]
pub(crate) struct Settings {
    pub(crate) seed: u64,
    pub(crate) members: usize,
    /// How many clients meet faults of their own.
    pub(crate) clients: usize,
    /// Whether one more client takes part, whose session is long enough to outlast a restart of every server.
    pub(crate) steady_client: bool,
    /// Whether the queues start close to their [last sequence number](crate::numbers).
    pub(crate) last_numbers: bool,
    pub(crate) session_timeout: Duration,
    pub(crate) tick: Duration,
    /// How long progress and clean-up may take.
    pub(crate) patience: Duration,
    pub(crate) mistake: Option<Mistake>,
}

impl Settings {
    fn all_clients(&self) -> usize {
        self.clients + usize::from(self.steady_client)
    }
}

pub(crate) struct Campaign {
    pub(crate) settings: Settings,
    pub(crate) clients: Vec<Client>,
    pub(crate) ensemble: Ensemble,
    pub(crate) history: Arc<Mutex<History>>,
    /// How often each kind of fault has struck.
    pub(crate) struck: BTreeMap<Kind, usize>,
    /// How many rounds of the [service](crate::service) have been announced.
    pub(crate) rounds: usize,
}

pub(crate) struct Client {
    pub(crate) process: Child,
    /// One for each member.
    pub(crate) proxies: Vec<Proxy>,
    pub(crate) cues: Cues,
    _directory_of_cues: TempDir,
}

impl Client {
    fn start(client: usize, settings: Settings, ensemble: &Ensemble, history: Arc<Mutex<History>>) -> Self {
        let proxies: Vec<_> = (0..ensemble.size()).map(|member| ensemble.proxy(member).unwrap()).collect();
        proxies.iter().for_each(|proxy| proxy.record(false));
        let servers = proxies.iter().map(Proxy::connect_string).collect::<Vec<_>>().join(",") + CHROOT;
        let Settings { seed, session_timeout, mistake, .. } = settings;
        let (clients, steady) = (settings.all_clients(), client == settings.clients);
        let (seed, directory) = (seed.rotate_left(8) ^ client as u64, TempDir::with_prefix("zklock-cues-").unwrap());
        let cues = Cues(directory.path().into());
        let orders = Orders { client, clients, steady, seed, servers, session_timeout, mistake, cues: cues.clone() };
        let mut process = Child::start(ENTRY, &serde_json::to_string(&orders).unwrap());
        let reports = process.take_lines().map(|line| serde_json::from_str(&line).unwrap_or(Report::Panic(line)));
        thread::spawn(move || reports.for_each(|report| history.lock().add(report)));
        Self { process, proxies, cues, _directory_of_cues: directory }
    }
}

impl Campaign {
    pub(crate) fn start(settings: Settings) -> Self {
        // A member that is cut off serves its clients for longer than their sessions last.
        let sync_limit = (settings.session_timeout.div_duration_f64(settings.tick) * 1.25).ceil().max(5.0);
        let builder = ZooKeeper::builder().backend(Backend::Local).controlled_disk().tick_time(settings.tick);
        let builder = if settings.last_numbers { numbers::preset(builder, settings.seed) } else { builder };
        let builder = builder.config("maxSessionTimeout", (settings.session_timeout * STEADY_FACTOR).as_millis());
        // ZooKeeper 3.8.0 seems to leave a gap in the log of a member that catches up. A snapshot soon covers that
        // gap, which would otherwise bring deleted nodes back at the next restore. ZooKeeper has fixed faults
        // of that kind since, such as ZOOKEEPER-4785.
        let builder = builder.config("snapCount", 1000);
        let ensemble = builder.config("syncLimit", sync_limit).start_ensemble(settings.members);
        let ensemble = ensemble.unwrap_or_else(|error| panic!("{error}"));
        let struck = Kind::all().map(|kind| (kind, 0)).collect();
        let mut campaign = Self { settings, clients: Vec::new(), ensemble, history: Arc::default(), struck, rounds: 0 };
        campaign.create_registers(0);
        let start = |client| Client::start(client, settings, &campaign.ensemble, campaign.history.clone());
        campaign.clients = (0..settings.all_clients()).map(start).collect();
        campaign.await_progress();
        campaign.await_new_locker_nodes();
        campaign.next_round();
        campaign
    }

    /// How many faults have struck.
    pub(crate) fn faults(&self) -> usize {
        self.struck.values().sum()
    }

    /// Whether nothing has stalled so far. After a stall, no further progress is awaited.
    pub(crate) fn is_moving(&self) -> bool {
        self.history.lock().stalls.is_empty()
    }

    /// The sessions that each client has had.
    pub(crate) fn sessions(&self) -> Vec<BTreeSet<i64>> {
        self.clients.iter().map(|client| client.proxies.iter().flat_map(Proxy::sessions).collect()).collect()
    }

    /// The clients that have opened no session besides these [`sessions`](Self::sessions).
    pub(crate) fn kept(&self, sessions: &[BTreeSet<i64>]) -> Vec<usize> {
        let now = self.sessions();
        (0..now.len()).filter(|&client| now[client] == sessions[client]).collect()
    }

    fn locker(&self) -> Locker {
        self.insist(|| Locker::connect(&(self.ensemble.connect_string() + CHROOT)))
    }

    /// Repeats a call of the campaign's own until it succeeds, as the servers may only just have started.
    fn insist<T>(&self, mut call: impl FnMut() -> Result<T, Error>) -> T {
        let start = Instant::now();
        loop {
            match call() {
                Ok(value) => return value,
                Err(Error::Unreachable { .. } | Error::UnknownOutcome { .. })
                    if start.elapsed() < self.settings.patience => {}
                Err(error) => panic!("{error}"),
            }
        }
    }

    pub(crate) fn create_registers(&self, value: usize) {
        let locker = self.locker();
        for lock in Lock::judged() {
            self.insist(|| match locker.create(&lock.register(), value.to_string()) {
                Err(Error::NodeExists { .. }) => Ok(()),
                outcome => outcome,
            });
        }
    }

    pub(crate) fn read_registers(&self) -> Vec<(Lock, Reading)> {
        let locker = self.locker();
        let read = |lock: Lock| {
            let (data, stat) = self.insist(|| locker.read(&lock.register()));
            (lock, Reading::new(&data, stat.version))
        };
        Lock::judged().map(read).collect()
    }

    /// Runs the faults side by side, and then waits for the locks to move again.
    pub(crate) fn round(&mut self, faults: &[Fault]) {
        let struck: Vec<_> = thread::scope(|scope| {
            let threads: Vec<_> = faults.iter().map(|fault| scope.spawn(|| fault.inflict(self))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        for (fault, struck) in faults.iter().zip(struck) {
            *self.struck.entry(fault.kind).or_default() += usize::from(struck);
        }
        self.ensemble.wait_ready().unwrap_or_else(|error| panic!("{error}"));
        self.await_progress();
        if faults.iter().any(|fault| fault.kind == Kind::Refill) {
            self.await_new_locker_nodes();
        }
        self.next_round();
        // A watch whose removal was throttled stays until its connection ends, and would count as a leak.
        for fault in faults.iter().filter(|fault| matches!(fault.kind, Kind::Throttle | Kind::HeavyThrottle)) {
            for proxy in &self.clients[fault.client].proxies {
                proxy.cut(Cut::Reset);
                proxy.heal();
            }
        }
    }

    /// Announces a round, and waits until every client's observers have seen every presence answer it.
    fn next_round(&mut self) {
        if self.settings.mistake.is_some() || !self.is_moving() {
            return;
        }
        self.rounds += 1;
        let (locker, round) = (self.locker(), self.rounds);
        let announce = || locker.update(ROUND, |_| round.to_string().into()).is_ok();
        let all_converged =
            || self.history.lock().converged.values().filter(|seen| **seen == round).count() == self.clients.len();
        if !within(self.settings.patience, announce) || !within(self.settings.patience, all_converged) {
            let mut history = self.history.lock();
            let stall = format!("observers or presences did not reach round {round}: {:?}", history.converged);
            history.stalls.push(stall);
        }
    }

    /// Waits until every client and every lock has had a new grant, and every shard of the group is served.
    pub(crate) fn await_progress(&self) {
        if !self.is_moving() {
            return;
        }
        let (healed, mut seen) = (now(), self.history.lock().tenures.len());
        let mut clients: BTreeSet<_> = (0..self.clients.len()).collect();
        let mut locks: BTreeSet<_> =
            if self.settings.mistake.is_some() { &[Lock::Mutex] } else { Lock::ALL }.iter().collect();
        let moved = within(self.settings.patience, || {
            let history = self.history.lock();
            for tenure in history.tenures[seen..].iter().filter(|tenure| tenure.granted > healed) {
                clients.remove(&tenure.client);
                locks.remove(&tenure.lock);
            }
            seen = history.tenures.len();
            clients.is_empty() && locks.is_empty()
        });
        if !moved {
            self.stalled(format!("no grant for clients {clients:?} and locks {locks:?}"), locks.into_iter().copied());
        } else if self.settings.mistake.is_none() {
            let is_unserved = |shard: &Lock| self.history.lock().served.get(shard) < Some(&healed);
            let unserved = || Vec::from_iter(Lock::of_group().filter(is_unserved));
            if !within(self.settings.patience, || unserved().is_empty()) {
                self.stalled(format!("nobody serves {:?}", unserved()), []);
            }
        }
    }

    /// Waits until every queue has used up its preset numbers, and has had a grant under a new locker node.
    ///
    /// The next faults could free a queue that is stuck at its last number, and so hide that it was.
    fn await_new_locker_nodes(&self) {
        if !self.settings.last_numbers || !self.is_moving() {
            return;
        }
        let since = self.history.lock().rewinds.last().map_or(Time::ZERO, |rewind| rewind.to);
        let (mut locks, mut seen) = (numbers::queued_locks().collect::<BTreeSet<_>>(), 0);
        let moved = within(self.settings.patience, || {
            let history = self.history.lock();
            for tenure in &history.tenures[seen..] {
                if tenure.granted > since && tenure.generation != Generation::First {
                    locks.remove(&tenure.lock);
                }
            }
            seen = history.tenures.len();
            locks.is_empty()
        });
        if !moved {
            self.stalled(format!("no grant after the last sequence number for {locks:?}"), locks);
        }
    }

    /// Notes a stall. It is printed at once, as winding down also waits in vain and the verdict is minutes away.
    fn stalled(&self, stall: String, locks: impl IntoIterator<Item = Lock>) {
        println!("stalled: {stall}");
        self.history.lock().stalls.push(stall);
        let (queues, sessions) = (Vec::from_iter(locks.into_iter().flat_map(numbers::queues)), self.sessions());
        // Each member is asked by itself, since servers that disagree also stall a queue.
        for member in 0..self.ensemble.size() {
            let Ok(locker) = Locker::connect(&format!("{}{CHROOT}", self.ensemble.addr(member).unwrap())) else {
                continue;
            };
            for queue in &queues {
                let mut nodes = locker.children(queue).unwrap_or_default();
                nodes.sort_by(|a, b| a[a.len() - 10..].cmp(&b[b.len() - 10..]));
                println!("  on member {member}, {queue} has {} nodes", nodes.len());
                for name in nodes.iter().take(3) {
                    let owner =
                        locker.exists(&format!("{queue}/{name}")).ok().flatten().and_then(|stat| stat.ephemeral_owner);
                    let client = sessions.iter().position(|theirs| owner.is_some_and(|owner| theirs.contains(&owner)));
                    println!("    {name} of session {owner:x?}, client {client:?}");
                }
            }
        }
    }

    /// Ends the clients' tasks and, while their sessions still live, notes what is left on the servers.
    ///
    /// Returns how many clients kept their session meanwhile. A new session hides what the last one had left.
    pub(crate) fn finish(&self) -> usize {
        let patience = self.settings.patience;
        let sessions = self.sessions();
        self.clients.iter().for_each(|client| drop(client.process.send_line()));
        if !within(patience, || self.history.lock().idle_clients == self.clients.len()) {
            self.history.lock().stalls.push("a client's task never ended".into());
        }
        let mut left = None;
        within(patience, || {
            let counts: Result<Vec<_>, _> = (0..self.ensemble.size()).map(|i| self.ensemble.counts(i)).collect();
            let add = |(nodes, watches): (usize, usize), member: &zklock_testcontainers::Counts| {
                (nodes.max(member.ephemerals), watches + member.watches)
            };
            left = counts.ok().map(|counts| counts.iter().fold((0, 0), add)).or(left);
            left == Some((0, 0))
        });
        let registers = self.read_registers();
        let mut history = self.history.lock();
        (history.left, history.registers) = (left.expect("the servers gave no counts"), registers);
        self.kept(&sessions).len()
    }
}
