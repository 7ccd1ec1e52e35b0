//! Seeded scripts of requests, which must get the same answers and events from the model as from ZooKeeper.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;

use crate::session::connection::{Address, Connection, Depth, Events, Network, Rejection, Watch};
use crate::session::{Acl, Config, Mode, Op, Permissions, Roster, Servers, Stat, Tcp, Written};
use crate::sim::machine::{self, Machine, VirtualClock};
use crate::sim::model::{self, Settings, Wires};

const STEPS: usize = 150;
const TIMEOUT: Duration = Duration::from_secs(20);
/// Far less than the 4.5 s of silence after which the client sends a ping.
const NUDGE: Duration = Duration::from_millis(500);

/// What the script of `seed` sees on a model of three members. Depending on their version, servers
/// want the right to read for an event, and for `exists`.
pub fn script_on_model(seed: u64, [guarded_events, guarded_exists]: [bool; 2]) -> Vec<String> {
    let ending = machine::run(seed, false, async move {
        model::start(Settings { guarded_events, guarded_exists, ..Settings::plain(TIMEOUT) }, 1);
        let addresses = (1..=3).map(|port| Address { host: "zk".into(), port, ip: None });
        let machine = Machine::entered();
        let wires = Wires::new(machine.clone(), "script".into(), [("zk".into(), 0)].into(), TIMEOUT);
        let (done, lines) = tokio::sync::oneshot::channel();
        let script = move || async move { done.send(Script::run(seed, &wires, addresses.collect()).await) };
        VirtualClock::of(&machine).start_locker(script);
        lines.await.expect("the script ends")
    });
    ending.output.unwrap_or_else(|| panic!("{:?}", ending.panics))
}

/// What it sees on the real `servers`, which must not reap containers meanwhile. It needs a tokio runtime with one thread.
pub async fn script_on_server(seed: u64, servers: &[std::net::SocketAddr]) -> Vec<String> {
    let roster = Roster::new(Servers::parse("localhost").expect("valid"));
    let network = Tcp::new(Arc::new(Config::default()), Arc::new(roster)).expect("valid");
    let address = |server: &std::net::SocketAddr| Address {
        host: "localhost".into(),
        port: server.port(),
        ip: Some(server.ip()),
    };
    tokio::select! {
        lines = Script::run(seed, &network, servers.iter().map(address).collect()) => lines,
        never = keep_awake(&network, address(&servers[0])) => match never {},
    }
}

/// Has every member commit something at short intervals, by opening sessions that touch no node.
///
/// A member before 3.8.1 can miss the signal that a commit is ready, and then sleeps until its next request or commit
/// (ZOOKEEPER-4537). A script waits for each answer, so it brings neither. A new session would then time out, and a
/// close would get no answer or have a ping behind it, which hides its confirmation. The model has no such fault.
async fn keep_awake(network: &Tcp, address: Address) -> Infallible {
    loop {
        tokio::time::sleep(NUDGE).await;
        let _ = tokio::time::timeout(NUDGE, network.connect(address.clone(), None)).await;
    }
}

struct Script<'a> {
    random: Rng,
    network: &'a dyn Network,
    addresses: Vec<Address>,
    root: String,
    /// The first watches only nodes, the second only children, and the third has the standing watches.
    connections: Vec<Box<dyn Connection>>,
    watches: Vec<(String, Watch)>,
    standing: BTreeMap<String, Box<dyn Events>>,
    /// Sequential nodes, which later steps can name.
    created: Vec<String>,
    /// Transaction and session ids differ from server to server, so each is shown as its rank of first appearance.
    ids: BTreeMap<i64, usize>,
    lines: Vec<String>,
}

impl<'a> Script<'a> {
    async fn run(seed: u64, network: &'a dyn Network, addresses: Vec<Address>) -> Vec<String> {
        let (root, (connections, watches, standing, created, lines)) = (format!("/script{seed}"), Default::default());
        let mut script = Self {
            random: Rng::with_seed(seed),
            network,
            addresses,
            root,
            connections,
            watches,
            standing,
            created,
            ids: [(0, 0)].into(),
            lines,
        };
        for _ in 0..3 {
            let connection = script.connect(None).await.expect("a session");
            script.connections.push(connection);
        }
        script.connections[0]
            .create(&script.root, &[], Mode::Persistent, &[Acl::anyone(Permissions::ALL)])
            .await
            .expect("the root");
        for _ in 0..STEPS {
            script.collect_events().await;
            let line = script.step().await;
            script.lines.push(line);
        }
        for (who, connection) in script.connections.iter().enumerate() {
            script.lines.push(format!("{who} at the end: closed: {}", connection.close_session().await));
        }
        script.lines
    }

    async fn connect(&mut self, session: Option<usize>) -> Result<Box<dyn Connection>, Rejection> {
        let address = self.addresses[self.random.usize(..self.addresses.len())].clone();
        self.network.connect(address, session.map(|index| self.connections[index].session())).await
    }

    /// Waits until every server has what has been committed.
    async fn catch_up(&self) {
        for address in &self.addresses {
            let connection = self.network.connect(address.clone(), None).await.expect("a session");
            connection.close_session().await;
        }
    }

    /// A write on each connection comes after every event that it is owed.
    async fn collect_events(&mut self) {
        for connection in &self.connections {
            connection
                .multi(vec![Op::Check { path: "/".into(), version: None }])
                .await
                .expect("a heartbeat")
                .expect("the root");
        }
        let (first, closed) = (self.lines.len(), self.lines.last().is_some_and(|step| step.contains(": closed: ")));
        self.watches.retain_mut(|(what, watch)| {
            let event = watch.now_or_never();
            self.lines.extend(event.map(|event| format!("{what} saw {event:?}")));
            event.is_none()
        });
        for (path, events) in &mut self.standing {
            while let Poll::Ready(Some(event)) = events.poll_next(&mut Context::from_waker(Waker::noop())) {
                self.lines.push(format!("the standing watch on {path} saw {event:?}"));
            }
        }
        // A server deletes the nodes of a session in the order of a hash set.
        if closed {
            self.lines[first..].sort();
        }
    }

    fn id(&mut self, id: i64) -> usize {
        let next = self.ids.len();
        *self.ids.entry(id).or_insert(next)
    }

    fn stat(&mut self, stat: Stat) -> String {
        let ids = [stat.czxid, stat.mzxid, stat.pzxid, stat.ephemeral_owner].map(|id| self.id(id));
        format!("{ids:?} {:?}", [stat.version, stat.cversion, stat.num_children, stat.data_length])
    }

    fn path(&mut self) -> String {
        match self.random.choice(self.created.iter().rev().take(3)).filter(|_| self.random.u8(..4) == 0) {
            Some(path) => path.clone(),
            None => format!(
                "{}{}",
                self.root,
                self.random.choice(["/a", "/a", "/b", "/a/x", "/a/y", "/b/x"]).unwrap_or_default()
            ),
        }
    }

    fn create(&mut self, modes: &[Mode]) -> (Vec<u8>, Mode, Vec<Acl>) {
        use Permissions as P;
        let rights =
            [P::ALL, P::ALL, P::ALL, P::READ | P::CREATE, P::WRITE | P::CREATE | P::DELETE, P::READ | P::DELETE];
        (
            vec![7; self.random.usize(..3)],
            modes[self.random.usize(..modes.len())],
            vec![Acl::anyone(rights[self.random.usize(..rights.len())])],
        )
    }

    fn op(&mut self) -> Op {
        let (path, version) = (self.path(), self.random.bool().then(|| self.random.i32(0..2)));
        let (data, mode, acl) = self.create(&[Mode::Persistent, Mode::Ephemeral, Mode::PersistentSequential]);
        match self.random.u8(..4) {
            0 => Op::Check { path, version },
            1 => Op::SetData { path, data, version },
            2 => Op::Delete { path, version },
            _ => Op::Create { path, data, mode, acl },
        }
    }

    async fn step(&mut self) -> String {
        let (who, path) = (self.random.usize(..2), self.path());
        let (data, mode, acl) =
            self.create(&[Mode::Persistent, Mode::Container, Mode::Ephemeral, Mode::EphemeralSequential]);
        let (ops, paths) =
            (Vec::from_iter((0..self.random.usize(1..4)).map(|_| self.op())), [self.path(), self.path()]);
        let connection = &self.connections[who];
        let answer = match self.random.u8(..28) {
            0..=4 => {
                let answer = connection.create(&path, &data, mode, &acl).await;
                self.created.extend(
                    answer.iter().filter(|(_, number)| *number >= 0).map(|(_, number)| format!("{path}{number:010}")),
                );
                format!("create {mode:?} {acl:?}: {:?}", answer.map(|(czxid, number)| (self.id(czxid), number)))
            }
            5..=7 => format!("delete: {:?}", connection.delete(&path).await),
            8..=11 => {
                let answer = connection.multi(ops.clone()).await;
                let written =
                    |Written { stats, names }| (Vec::from_iter(stats.into_iter().map(|stat| self.stat(stat))), names);
                format!("{ops:?}: {:?}", answer.map(|outcome| outcome.map(written)))
            }
            12 => format!("exists: {:?}", connection.stat(&path).await.map(|stat| stat.map(|stat| self.stat(stat)))),
            13 => format!("data: {:?}", connection.data(&path).await.map(|(data, stat)| (data, self.stat(stat)))),
            14 => {
                let answer = connection.data_of_each(&paths).await.expect("a batch");
                format!(
                    "{paths:?}: {:?}",
                    Vec::from_iter(answer.into_iter().map(|node| node.map(|(data, stat)| (data, self.stat(stat)))))
                )
            }
            15 => {
                let answer = connection.children(&path).await;
                format!(
                    "children: {:?}",
                    answer.map(|(names, stat)| (std::collections::BTreeSet::from_iter(names), self.stat(stat)))
                )
            }
            16 => {
                let (answer, synced) = (connection.acl(&path).await, connection.sync().await);
                format!("acl: {:?}, sync: {synced:?}", answer.map(|(acl, stat)| (acl, self.stat(stat))))
            }
            17..=21 => {
                let answer = match who {
                    0 if data.is_empty() => connection.watch_node(&path).await,
                    0 => connection.watch_data(&path).await.map(|(stat, watch)| (Some(stat), watch)),
                    _ => connection.watch_children(&path).await.map(|(stat, watch)| (Some(stat), watch)),
                };
                let keep = |(stat, watch): (Option<Stat>, _)| {
                    self.watches.push((format!("{who}'s watch on {path}"), watch));
                    stat.map(|stat| self.stat(stat))
                };
                format!("watch: {:?}", answer.map(keep))
            }
            23 => {
                let answer = connection.children_of_each(&paths).await.expect("a batch");
                let sorted = answer.into_iter().map(|names| names.map(std::collections::BTreeSet::from_iter));
                format!("{paths:?}: {:?}", Vec::from_iter(sorted))
            }
            24 | 25 => match self.standing.remove(&path) {
                Some(events) => {
                    events.remove().await;
                    "standing watch removed".into()
                }
                None => {
                    let depth = [Depth::Node, Depth::Tree][who];
                    let answer = self.connections[2].watch_standing(&path, depth).await;
                    format!(
                        "standing watch at {depth:?}: {:?}",
                        answer.map(|events| drop(self.standing.insert(path.clone(), events)))
                    )
                }
            },
            26 => {
                let prefix = if data.is_empty() { &path } else { "/" };
                format!(
                    "ephemerals: {:?}",
                    connection.ephemerals(prefix).await.map(std::collections::BTreeSet::from_iter)
                )
            }
            22 => {
                connection.hang_up();
                self.connections[who] = self.connect(Some(who)).await.expect("the session");
                "moved".into()
            }
            _ => {
                // Its own watches may or may not fire as it ends.
                self.watches.retain(|(what, _)| !what.starts_with(&who.to_string()));
                let closed = connection.close_session().await;
                // A follower that commits the close during the handshake would hang up without an answer.
                self.catch_up().await;
                let gone = matches!(self.connect(Some(who)).await, Err(Rejection::SessionGone));
                self.connections[who] = self.connect(None).await.expect("a session");
                format!("closed: {closed}, gone: {gone}")
            }
        };
        format!("{who} at {path}: {answer}")
    }
}
