//! A model of a ZooKeeper ensemble, and of the links to it and within it.
//!
//! It keeps what zklock's promises rest on. Each link delivers in order, and can stall. A server answers
//! reads from its own tree, and forwards writes to the leader. Only the leader expires sessions, and it
//! hears of a follower's only in answer to its pings. A commit is matched to a request by session and xid.
//!
//! It also has commit delay, sessions that move, stale handshakes, watches, sequence counters, containers, ACL refusals
//! and throttling. Seeded scripts of requests and the `locks` tests run on both the model and a real ensemble, which
//! checks the tree, the watches and the sessions. Timing, elections and throttling only follow ZooKeeper's source.

mod client;
mod controls;
mod leader;
mod messages;
mod quorum;
mod server;
mod tree;
mod wires;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use client::Sockets;
pub use client::{Trap, Uplink};
pub(crate) use controls::ProxyFaults;
use controls::ServerFaults;
use messages::{Forwarded, ToPeer};
pub use server::Server;
pub(crate) use tree::rights;
pub use tree::{Effect, Tree, Znode, split};
pub(crate) use wires::Wires;

use crate::sim::machine::{self, Machine, now};

/// A server's index.
pub type Member = usize;
type SocketId = usize;
type OnCommit = Box<dyn FnMut(&Effect, &Tree, Cause)>;

thread_local! {
    static ON_COMMIT: RefCell<Option<OnCommit>> = const { RefCell::new(None) };
}

/// Runs `work` on the model of the machine that this thread has entered. Calls must not nest.
pub fn with<T>(work: impl FnOnce(&mut Model) -> T) -> T {
    work(Machine::entered().model.lock().as_mut().expect("the model has started"))
}

/// Has `witness` called with each effect, and the tree before it, when a leader first commits it on this thread.
/// That lasts until the thread starts another model.
pub fn on_commit(witness: impl FnMut(&Effect, &Tree, Cause) + 'static) {
    ON_COMMIT.set(Some(Box::new(witness)));
}

impl Machine {
    /// As [`with`], from any thread.
    pub(super) fn with_model<T>(self: &Arc<Self>, work: impl FnOnce(&mut Model) -> T) -> T {
        self.enter(|| with(work))
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Settings {
    pub members: usize,
    pub tick: Duration,
    /// After this long without a word, a leader and a follower give each other up.
    pub sync_limit: Duration,
    /// The longest that a healthy link takes one way, or a healthy disk for a sync.
    pub latency: Duration,
    /// Round trips before ZooKeeper's own handshake, as for TCP and TLS.
    pub handshake_trips: u32,
    /// Whether `exists` needs the right to read, as on newer servers.
    pub guarded_exists: bool,
    /// Whether an event needs that right, as on servers with the fix for CVE-2024-23944.
    pub guarded_events: bool,
    pub reaps_containers: bool,
}

impl Settings {
    /// Three members on a quick network, for sessions with this timeout.
    pub fn plain(timeout: Duration) -> Self {
        let (tick, latency) = (timeout / 10, Duration::from_millis(1));
        Self {
            members: 3,
            tick,
            sync_limit: tick * 5,
            latency,
            handshake_trips: 1,
            guarded_exists: false,
            guarded_events: true,
            reaps_containers: false,
        }
    }

    /// Those of a [`ZooKeeper`](super::ZooKeeper).
    pub(super) fn for_users(members: usize, tick: Duration, latency: Duration) -> Self {
        Self { members, latency, reaps_containers: true, ..Self::plain(tick * 10) }
    }
}

pub struct Model {
    pub settings: Settings,
    pub servers: Vec<Server>,
    /// From one member to another.
    peers: BTreeMap<(Member, Member), Pipe<ToPeer>>,
    /// How many faults stall each direction between members.
    pub stalls: BTreeMap<(Member, Member), usize>,
    sockets: Sockets,
    /// Those that are open, or may have messages on their way.
    live_sockets: Vec<SocketId>,
    /// One for each client.
    pub uplinks: Vec<Uplink>,
    /// Each open session, with each uplink that it has used.
    sessions_by_uplink: BTreeSet<(i64, usize)>,
    sessions_opened: i64,
    /// How many lockers have been made for it.
    pub(super) lockers: usize,
    /// The last transaction that any server has committed.
    committed: i64,
    /// Whether it takes lockers with credentials. Their nodes inherit ACLs, which works under open ones.
    pub ignores_logins: bool,
    by_test: ServerFaults,
}

/// Who made a change.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cause {
    pub zxid: i64,
    pub by_operator: bool,
}

/// Messages on their way, in order, each with the time at which it arrives.
struct Pipe<T>(VecDeque<(Duration, T)>);

impl<T> Default for Pipe<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> Pipe<T> {
    /// `deliver` is called when the message has arrived.
    fn send(&mut self, message: T, delay: Duration, deliver: impl FnOnce(&mut Model) + Send + 'static) {
        let arrival = self.0.back().map_or(Duration::ZERO, |(last, _)| *last).max(now() + delay);
        self.0.push_back((arrival, message));
        machine::call_at(arrival, || with(deliver));
    }

    fn receive(&mut self) -> Option<T> {
        self.0.front().filter(|(arrival, _)| *arrival <= now())?;
        self.0.pop_front().map(|(_, message)| message)
    }
}

fn after(delay: Duration, work: impl FnOnce(&mut Model) + Send + 'static) {
    machine::call_at(now() + delay, || with(work));
}

/// Gives the machine a model that has elected a leader.
pub fn start(settings: Settings, clients: usize) {
    ON_COMMIT.take();
    *Machine::entered().model.lock() = Some(Model {
        settings,
        servers: (0..settings.members).map(|_| Server::default()).collect(),
        peers: BTreeMap::new(),
        stalls: BTreeMap::new(),
        sockets: Sockets::default(),
        uplinks: (0..clients).map(|_| Uplink::default()).collect(),
        sessions_opened: 0,
        committed: 0,
        live_sockets: Vec::new(),
        sessions_by_uplink: BTreeSet::new(),
        lockers: 0,
        ignores_logins: false,
        by_test: ServerFaults::default(),
    });
    with(|model| {
        model.elect();
        (0..settings.members).for_each(|member| model.tick(member));
    });
}

impl Model {
    fn latency(&self) -> Duration {
        self.settings.latency.mul_f64(0.2 + 0.8 * fastrand::f64())
    }

    fn send_peer(&mut self, from: Member, to: Member, message: ToPeer) {
        let delay = self.latency();
        self.peers.entry((from, to)).or_default().send(message, delay, move |model| model.deliver_peer(from, to));
    }

    fn is_stalled(&self, from: Member, to: Member) -> bool {
        self.stalls.get(&(from, to)).is_some_and(|faults| *faults > 0)
    }

    fn deliver_peer(&mut self, from: Member, to: Member) {
        while !self.is_stalled(from, to)
            && self.servers[to].is_running()
            && let Some(message) = self.peers.get_mut(&(from, to)).and_then(Pipe::receive)
        {
            self.hear_peer(from, to, message);
        }
    }

    /// Delivers whatever a fault has held back. Call it when one ends.
    pub fn catch_up(&mut self) {
        for member in 0..self.servers.len() {
            self.catch_up_server(member);
        }
        for (from, to) in Vec::from_iter(self.peers.keys().copied()) {
            self.deliver_peer(from, to);
        }
        self.catch_up_sockets();
    }

    fn forward(&mut self, request: Forwarded) {
        match self.servers[request.from].leader {
            Some(leader) if leader == request.from => self.submit(leader, request),
            Some(leader) => self.send_peer(request.from, leader, ToPeer::Forward(request)),
            None => {}
        }
    }
}
