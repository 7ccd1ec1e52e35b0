//! A store's servers, client processes behind relays, a fenced resource, and the history that they write.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::thread::{self, sleep};
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use rustix::process::Signal;

use super::TTL;
use super::client::{ENTRY, LOCKS, Orders};
use super::fleet::{Fault, Fleet, sql};
use super::history::{History, Lock, Reading, Report, now};
use super::tools::{setting, within};
use crate::daemon::Daemon;
use crate::site::{Kind, postgres_url};
use crate::support::child::Child;
use crate::support::relay::Relay;

const CLIENTS: usize = 4;

/// What strikes one client.
#[derive(Debug, Clone, Copy)]
enum Mishap {
    Silence,
    Cut,
    Sever,
    HoldReplies,
    Slow,
    Stop,
}

impl Mishap {
    const ALL: [Self; 6] = [Self::Silence, Self::Cut, Self::Sever, Self::HoldReplies, Self::Slow, Self::Stop];

    fn inflict(self, process: &Child, link: &Relay, length: Duration) {
        match self {
            Self::Silence => link.silence(),
            Self::Cut => link.cut(),
            Self::Sever => link.sever(),
            Self::HoldReplies => link.hold_replies(),
            Self::Slow => link.delay(length / 5),
            Self::Stop => process.signal(Signal::STOP),
        }
        sleep(length);
        link.heal();
        link.delay(Duration::ZERO);
        process.signal(Signal::CONT);
    }
}

pub(super) struct Campaign {
    processes: Vec<Child>,
    /// Each process's.
    links: Vec<Relay>,
    fleet: Fleet,
    resource: Daemon,
    pub(super) random: Rng,
    pub(super) history: Arc<Mutex<History>>,
    /// How often each kind of fault has struck.
    pub(super) struck: BTreeMap<String, usize>,
}

impl Campaign {
    pub(super) fn start(kind: Kind, seed: u64, hasty: bool) -> Self {
        let (fleet, resource, mut random) = (Fleet::start(kind), Daemon::postgres(), Rng::with_seed(seed));
        sql(resource.addr, zklock::fence::postgres::SCHEMA);
        sql(resource.addr, "CREATE TABLE registers (name text PRIMARY KEY, value int, version int)");
        for lock in LOCKS {
            sql(resource.addr, &format!("INSERT INTO registers VALUES ('{}', 0, 0)", lock.register()));
        }
        let history = Arc::<Mutex<History>>::default();
        let links = Vec::from_iter((0..CLIENTS).map(|client| Relay::to(&fleet.addrs_for(client))));
        let start = |(client, link): (usize, &Relay)| {
            let (seed, servers, resource) =
                (random.u64(..), link.addrs.clone(), postgres_url(resource.addr, "postgres"));
            let orders = Orders { client, seed, kind, servers, resource, hasty };
            let (mut process, history) =
                (Child::start(ENTRY, &serde_json::to_string(&orders).unwrap()), history.clone());
            let reports = process.take_lines().map(|line| serde_json::from_str(&line).unwrap_or(Report::Panic(line)));
            thread::spawn(move || reports.for_each(|report| history.lock().add(report)));
            process
        };
        let processes = links.iter().enumerate().map(start).collect();
        let campaign = Self { processes, links, fleet, resource, random, history, struck: BTreeMap::new() };
        campaign.await_progress();
        campaign
    }

    /// Whether nothing has stalled so far.
    pub(super) fn is_moving(&self) -> bool {
        self.history.lock().stalls.is_empty()
    }

    /// Has `fault` strike the servers while mishaps strike two clients, and then waits for the locks to move again.
    pub(super) fn round(&mut self, fault: Fault) {
        if !self.is_moving() {
            return;
        }
        let Self { processes, links, fleet, random, struck, .. } = self;
        let mut span = |most: f64| TTL.mul_f64(random.f64() * most);
        let [ours, first, second] = [(); 3].map(|()| (span(0.3), span(1.5)));
        let victims = random.choose_multiple(0..CLIENTS, 2).into_iter().zip([first, second]);
        let mishaps =
            Vec::from_iter(victims.map(|(client, times)| (random.choice(Mishap::ALL).unwrap(), client, times)));
        println!("{:.3?} {:?}: {fault:?} {ours:.1?}, {mishaps:.1?}", now(), fleet.kind);
        thread::scope(|scope| {
            for &(mishap, client, (delay, length)) in &mishaps {
                let (process, link) = (&processes[client], &links[client]);
                *struck.entry(format!("{mishap:?}")).or_default() += 1;
                scope.spawn(move || {
                    sleep(delay);
                    mishap.inflict(process, link, length);
                });
            }
            sleep(ours.0);
            fleet.inflict(fault, random.usize(..), ours.1, links);
            *struck.entry(format!("{fault:?}")).or_default() += 1;
        });
        self.await_progress();
    }

    /// Waits until every client and every lock has had a new grant.
    fn await_progress(&self) {
        let (healed, seen) = (now(), self.history.lock().tenures.len());
        let (mut clients, mut locks) = (BTreeSet::from_iter(0..CLIENTS), BTreeSet::from(LOCKS));
        let moved = within(patience(), || {
            for tenure in self.history.lock().tenures[seen..].iter().filter(|tenure| tenure.granted > healed) {
                clients.remove(&tenure.client);
                locks.remove(&tenure.lock);
            }
            clients.is_empty() && locks.is_empty()
        });
        if !moved {
            self.history.lock().stalls.push(format!("no grant for clients {clients:?} and locks {locks:?}"));
        }
    }

    /// Ends the clients' tasks and, while their stores are still open, takes every lock and reads the registers.
    pub(super) fn finish(&self) {
        self.processes.iter().for_each(|process| drop(process.send_line()));
        if !within(patience(), || self.history.lock().idle_clients == CLIENTS) {
            self.history.lock().stalls.push("a client's task never ended".into());
        }
        let store = self.fleet.kind.open(&self.links[0].addrs, zklock::store::Store::builder().ttl(TTL));
        let read = |lock: Lock| {
            if let Err(error) = pollster::block_on(store.mutex(&lock.path()).unwrap().lock_timeout(patience())) {
                self.history.lock().stalls.push(format!("nobody wants it, and yet: {error}"));
            }
            let row = sql(
                self.resource.addr,
                &format!("SELECT value, version FROM registers WHERE name = '{}'", lock.register()),
            );
            (lock, Reading::new(row[0].as_bytes(), row[1].parse().unwrap()))
        };
        let registers = LOCKS.map(read);
        self.history.lock().registers = registers.into();
    }
}

fn patience() -> Duration {
    Duration::from_secs(setting("ZKLOCK_CHAOS_PATIENCE", 90))
}
