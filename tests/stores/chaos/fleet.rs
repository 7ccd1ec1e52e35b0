//! Each store's servers as they run in production, and what goes wrong with them.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::Duration;

use tokio_postgres::SimpleQueryMessage;

use super::TTL;
use super::client::connect;
use super::tools::within;
use crate::daemon::{Daemon, program};
use crate::site::{Kind, addrs, postgres_url, redis_url};
use crate::support::DEADLINE;
use crate::support::relay::Relay;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Fault {
    /// A server is asked to stop. A Consul agent then leaves its cluster.
    Restart,
    Crash,
    /// A crash that closes none of the clients' connections.
    PowerCut,
    Pause,
    /// A power cut of the primary, which its standby or replica replaces.
    Promotion,
    /// The same, when the last writes have not been replicated.
    LaggingPromotion,
    ReplicaCrash,
    /// A full Redis evicts the keys that expire first.
    Eviction,
    /// A Consul agent crashes, and is forced to leave.
    ForcedLeave,
    /// Of every etcd member at once, or of the server behind Consul's agents or the API server.
    Blackout,
}

impl Fault {
    pub(super) fn of(kind: Kind) -> &'static [Self] {
        use Fault::*;
        match kind {
            Kind::Postgres => &[Restart, PowerCut, Pause, Promotion, LaggingPromotion],
            Kind::Redis => &[Crash, Pause, Promotion, LaggingPromotion, ReplicaCrash, Eviction],
            Kind::Redlock => &[Crash, PowerCut, Pause, Eviction],
            Kind::Etcd => &[Restart, PowerCut, Pause, Blackout],
            Kind::Consul => &[Restart, ForcedLeave, Pause, Blackout],
            Kind::Kubernetes => &[PowerCut, Pause, Blackout],
            Kind::ZooKeeper | Kind::Local => &[],
        }
    }
}

pub(crate) struct Fleet {
    pub(crate) kind: Kind,
    /// On PostgreSQL and Redis the primary comes first. On Consul and Kubernetes the first is one that clients do not see.
    pub(crate) servers: Vec<Daemon>,
    /// From the standby or replica to the primary.
    replication: Option<Relay>,
}

impl Fleet {
    pub(crate) fn start(kind: Kind) -> Self {
        let redis = || Daemon::redis("--maxmemory-policy volatile-ttl --repl-diskless-sync-delay 0");
        let mut servers = match kind {
            Kind::Postgres => vec![Daemon::postgres()],
            Kind::Redis => vec![redis(), redis()],
            Kind::Redlock => vec![redis(), redis(), redis()],
            Kind::Etcd => Daemon::etcd(3),
            Kind::Consul => Daemon::consul_with_agents(2),
            Kind::Kubernetes => Daemon::etcd(1),
            Kind::ZooKeeper | Kind::Local => panic!("not for {kind:?}"),
        };
        let replication = matches!(kind, Kind::Postgres | Kind::Redis).then(|| Relay::to(&[servers[0].addr]));
        match (kind, &replication) {
            (Kind::Postgres, Some(link)) => servers.push(Daemon::postgres_standby(link.addrs[0])),
            (Kind::Kubernetes, _) => servers.push(Daemon::kubernetes(servers[0].addr)),
            _ => {}
        }
        let fleet = Self { kind, servers, replication };
        fleet.await_replica();
        // A server that has just started lacks its namespace or its leader.
        let mutex = crate::site::Site { kind, addrs: Vec::new(), path: String::new() }
            .store_at(&fleet.addrs_for(0), zklock::store::Store::builder().ttl(TTL))
            .mutex("ready")
            .unwrap();
        assert!(within(DEADLINE, || pollster::block_on(mutex.with_lock(async |_| ())).is_ok()));
        fleet
    }

    /// Clients differ in which server they try first.
    pub(crate) fn addrs_for(&self, client: usize) -> Vec<SocketAddr> {
        let mut addrs = addrs(match self.kind {
            Kind::Redis => &self.servers[..1],
            Kind::Consul | Kind::Kubernetes => &self.servers[1..],
            _ => &self.servers,
        });
        let first = client % addrs.len();
        addrs.rotate_left(first);
        addrs
    }

    /// `draw` picks among equal servers. `links` are the clients'.
    pub(crate) fn inflict(&mut self, fault: Fault, draw: usize, length: Duration, links: &[Relay]) {
        let victim = match (self.kind, fault) {
            (_, Fault::ReplicaCrash) => 1,
            (Kind::Postgres | Kind::Redis, _) => 0,
            (Kind::Consul | Kind::Kubernetes, Fault::Blackout) => 0,
            (Kind::Consul | Kind::Kubernetes, _) if fault != Fault::Pause => 1 + draw % (self.servers.len() - 1),
            _ => draw % self.servers.len(),
        };
        match fault {
            Fault::Pause => {
                self.servers[victim].signal("STOP");
                sleep(length);
                self.servers[victim].signal("CONT");
            }
            Fault::Promotion | Fault::LaggingPromotion => {
                if fault == Fault::LaggingPromotion {
                    self.lag();
                    sleep(length / 3);
                }
                self.fail_over(links);
            }
            Fault::Eviction => evict(self.servers[victim].addr),
            Fault::Blackout if self.kind == Kind::Etcd => {
                self.servers.iter_mut().for_each(|server| server.stop("KILL"));
                self.servers.iter_mut().for_each(Daemon::resume);
            }
            // Half of the clients are cut off with the agent, or else they would hear at once.
            Fault::Restart if self.kind == Kind::Consul => {
                links.iter().step_by(2).for_each(Relay::silence);
                self.stop(victim, true);
                links.iter().for_each(Relay::heal);
                self.servers[victim].resume();
            }
            _ => {
                links.iter().filter(|_| fault == Fault::PowerCut).for_each(Relay::sever);
                self.stop(victim, fault == Fault::Restart);
                if fault == Fault::ForcedLeave {
                    self.force_leave(victim);
                }
                sleep(length / 4);
                self.servers[victim].resume();
            }
        }
        self.await_replica();
    }

    fn stop(&mut self, server: usize, gently: bool) {
        let signals = if self.kind == Kind::Postgres { ["QUIT", "INT"] } else { ["KILL", "TERM"] };
        self.servers[server].stop(signals[usize::from(gently)]);
    }

    /// From now on, nothing reaches the standby or replica.
    pub(crate) fn lag(&self) {
        self.replication.as_ref().unwrap().silence();
    }

    /// Replaces the primary, which then follows its successor.
    pub(crate) fn fail_over(&mut self, links: &[Relay]) {
        links.iter().for_each(Relay::sever);
        self.stop(0, false);
        self.replication.take().unwrap().cut();
        self.promote();
        self.servers.swap(0, 1);
        let link = self.replication.insert(Relay::to(&[self.servers[0].addr])).addrs[0];
        if self.kind == Kind::Postgres {
            return self.servers[1].follow(link);
        }
        links.iter().for_each(|link| link.redirect(self.servers[0].addr));
        self.servers[1].resume();
    }

    pub(crate) fn promote(&self) {
        match self.kind {
            Kind::Postgres => assert_eq!(sql(self.servers[1].addr, "SELECT pg_promote()"), ["t"]),
            _ => drop(redis(self.servers[1].addr, "REPLICAOF NO ONE")),
        }
    }

    fn await_replica(&self) {
        let Some(link) = &self.replication else { return };
        let primary = self.servers[0].addr;
        if self.kind == Kind::Redis {
            redis(self.servers[1].addr, &format!("REPLICAOF 127.0.0.1 {}", link.addrs[0].port()));
        }
        let follows = || match self.kind {
            Kind::Redis => redis(primary, "INFO replication").contains("state=online"),
            _ => sql(primary, "SELECT count(*) > 0 FROM pg_stat_replication WHERE state = 'streaming'") == ["t"],
        };
        assert!(within(DEADLINE, follows), "the standby or replica does not follow");
    }

    /// Consul ends the agent's sessions when it removes its node, which waits for the gossip to miss the agent.
    fn force_leave(&self, agent: usize) {
        let consul = |words: &str| {
            let mut command = std::process::Command::new(program("consul"));
            command.args(words.split(' ')).env("CONSUL_HTTP_ADDR", self.servers[0].addr.to_string());
            String::from_utf8(command.output().unwrap().stdout).unwrap()
        };
        let name = format!("agent{agent}");
        let has_left = || {
            consul(&format!("force-leave {name}"));
            sleep(Duration::from_millis(200));
            !consul("catalog nodes").contains(&name)
        };
        assert!(within(DEADLINE, has_left), "{name} is still there");
    }
}

/// Fills a server with keys that expire later than any lock, until it has evicted some, and empties it again.
pub(crate) fn evict(server: SocketAddr) {
    let number = |section: &str, name: &str| -> usize {
        let info = redis(server, &format!("INFO {section}"));
        info.lines().find_map(|line| line.strip_prefix(name)?.parse().ok()).unwrap()
    };
    let (before, filler) = (number("stats", "evicted_keys:"), "x".repeat(20_000));
    redis(server, &format!("CONFIG SET maxmemory {}", number("memory", "used_memory:") + 500_000));
    let mut written = 0;
    while number("stats", "evicted_keys:") < before + 30 {
        written += 1;
        let mut client = redis::Client::open(redis_url(server)).unwrap();
        let _ = redis::Cmd::set_ex(format!("filler{written}"), &filler, 86_400).exec(&mut client);
    }
    redis(server, "CONFIG SET maxmemory 0");
    redis(server, &(1..=written).fold("DEL".into(), |words: String, n| format!("{words} filler{n}")));
}

/// The reply to a command, as soon as the server serves.
pub(crate) fn redis(server: SocketAddr, words: &str) -> String {
    let (mut client, mut command, mut reply) =
        (redis::Client::open(redis_url(server)).unwrap(), redis::Cmd::new(), None);
    command.arg(Vec::from_iter(words.split(' ')));
    within(DEADLINE, || reply.insert(command.query(&mut client)).is_ok());
    reply.unwrap().unwrap()
}

/// The first row of a statement, as soon as the server serves.
pub(crate) fn sql(server: SocketAddr, statement: &str) -> Vec<String> {
    let (runtime, url) =
        (tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap(), postgres_url(server, "postgres"));
    let mut client = None;
    within(DEADLINE, || client.insert(runtime.block_on(connect(&url))).is_ok());
    let messages = runtime.block_on(client.unwrap().unwrap().simple_query(statement)).unwrap();
    let row =
        messages.iter().find_map(|message| if let SimpleQueryMessage::Row(row) = message { Some(row) } else { None });
    row.map_or_else(Vec::new, |row| (0..row.len()).map(|column| row.get(column).unwrap().into()).collect())
}
