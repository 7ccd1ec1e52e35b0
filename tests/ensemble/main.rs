//! What takes more than one server to show. Each test has an ensemble of its own.

#[path = "../support/mod.rs"]
#[macro_use]
mod support;

mod failover;
mod lease;
mod members;

use std::time::Duration;

use zklock::Locker;
use zklock_testcontainers::{Backend, Ensemble, ZooKeeper};

/// One ensemble at a time: many JVMs that start together slow the running ones until their holders lose their locks.
fn start(builder: &zklock_testcontainers::Builder, members: usize) -> Ensemble {
    static STARTING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let _turn = STARTING.lock();
    builder.start_ensemble(members).unwrap_or_else(|error| panic!("{error}"))
}

/// Three members, known by the roles that they start in.
struct Trio {
    ensemble: Ensemble,
    leader: usize,
    followers: [usize; 2],
}

impl Trio {
    /// With ZooKeeper's usual settings.
    fn start() -> Self {
        Self::of(ZooKeeper::builder())
    }

    /// With links that can stall, and members that serve for a minute after they are cut off.
    fn oblivious(tick: Duration) -> Self {
        let sync_limit = 60_000 / tick.as_millis();
        Self::of(ZooKeeper::builder().backend(Backend::Local).tick_time(tick).config("syncLimit", sync_limit))
    }

    fn of(builder: zklock_testcontainers::Builder) -> Self {
        let ensemble = start(&builder, 3);
        let leader = ensemble.leader().unwrap();
        Self { ensemble, leader, followers: [(leader + 1) % 3, (leader + 2) % 3] }
    }

    fn addr(&self, member: usize) -> String {
        self.ensemble.addr(member).unwrap().to_string()
    }

    /// A locker that knows only this member.
    async fn locker_on(&self, member: usize, session_timeout: Duration) -> Locker {
        connect(&self.addr(member), session_timeout).await
    }

    /// A locker that knows every member.
    async fn locker(&self) -> Locker {
        connect(&self.ensemble.connect_string(), support::NORMAL).await
    }
}

async fn connect(servers: &str, session_timeout: Duration) -> Locker {
    let builder = Locker::builder().session_timeout(session_timeout).connect_timeout(support::DEADLINE);
    builder.connect(servers).await.unwrap()
}
