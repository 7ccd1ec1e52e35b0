//! What the client processes report, and the clock that they share.
//!
//! `make sim` uses these types too. It is no test, and so has no serde.

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use tokio::time::timeout;

/// A reading of the host's monotonic clock, which is the same in every process.
pub(crate) type Time = Duration;

pub(crate) fn now() -> Time {
    rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).try_into().unwrap()
}

pub(crate) const PERMITS: usize = 2;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Lock {
    /// The busiest: many tasks, and most holds end at once.
    #[default]
    Mutex,
    OtherMutex,
    /// Held across heartbeats.
    SlowMutex,
    ReadWrite,
    Semaphore,
    Election,
    Controller,
    /// The registration of one broker id.
    Broker,
    /// A mutex that most callers cache.
    Cached,
    /// One of several mutexes that a client takes at the same moment, so that their requests travel together.
    Shard(u8),
    /// A shard of the group in which every client is a member.
    InGroup(u8),
}

impl Lock {
    pub(crate) const ALL: &[Self] = &[
        Self::Mutex,
        Self::OtherMutex,
        Self::SlowMutex,
        Self::ReadWrite,
        Self::Semaphore,
        Self::Election,
        Self::Controller,
        Self::Broker,
        Self::Cached,
        Self::Shard(0),
        Self::Shard(1),
        Self::Shard(2),
        Self::Shard(3),
        Self::Shard(4),
    ];

    pub(crate) const GROUP_SIZE: u8 = 7;

    pub(crate) fn of_group() -> impl Iterator<Item = Self> {
        (0..Self::GROUP_SIZE).map(Self::InGroup)
    }

    /// Those that tasks ask for, and the group's.
    pub(crate) fn judged() -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().chain(Self::of_group())
    }

    pub(crate) fn path(self) -> String {
        format!("/locks/{self:?}")
    }

    /// A counter that only this lock's exclusive holders increment, by a read and a blind write.
    pub(crate) fn register(self) -> String {
        format!("/registers/{self:?}")
    }
}

/// One hold, reported when it is over.
#[derive(Debug, Clone, Default)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Tenure {
    pub(crate) client: usize,
    pub(crate) session: Option<i64>,
    pub(crate) lock: Lock,
    pub(crate) shared: bool,
    /// Whether it is a turn on a kept node, which may share its token and place with the client's turn before.
    pub(crate) cached: bool,
    pub(crate) token: i64,
    /// The node's sequence number, a controller's epoch, or a broker's token.
    pub(crate) place: i64,
    /// Places compare only within one generation.
    pub(crate) generation: Generation,
    /// Read after the grant.
    pub(crate) granted: Time,
    /// Read before the last check that passed. If the lease ran out, the end that it had promised.
    pub(crate) valid_until: Option<Time>,
    /// When the holder saw that its lease had run out.
    pub(crate) told: Option<Time>,
    pub(crate) released: Time,
    pub(crate) read: Option<Reading>,
    /// What became of writing one more than was read.
    pub(crate) write: Option<Write>,
}

/// Runs `work` while `valid_for` gives an answer, and notes in `tenure` when it last did.
/// Returns how long that answer promised the hold would last.
pub(crate) async fn observe(tenure: &mut Tenure, valid_for: impl Fn() -> Option<Duration>, work: impl Future) -> Time {
    let (mut work, mut done, mut promised) = (pin!(work), false, Time::ZERO);
    loop {
        let before = now();
        let Some(left) = valid_for() else { return promised };
        (tenure.valid_until, promised) = (Some(before), promised.max(before + left));
        if done {
            return promised;
        }
        done = timeout(Duration::from_millis(20), &mut work).await.is_ok();
    }
}

/// One life of a locker node. The node is made anew when its sequence numbers run out.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Generation {
    #[default]
    First,
    /// A later one, by the locker node's `czxid`.
    Later(i64),
    /// A later one that the client could not tell.
    Unknown,
}

#[derive(Debug, Clone, Copy, Default)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Reading {
    pub(crate) value: i32,
    /// How many writes have landed. It passes the value once one of them rests on a stale read.
    pub(crate) version: i32,
}

impl Reading {
    pub(crate) fn new(data: &[u8], version: i32) -> Self {
        Self { value: str::from_utf8(data).unwrap().parse().unwrap(), version }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Write {
    Acknowledged,
    Refused,
    Unknown,
}

/// One line of a client's output.
#[derive(Debug)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Report {
    Held(Tenure),
    /// An attempt was cancelled, timed out or found the lock busy.
    GaveUp,
    /// A shard's body was running at this time, with a valid hold.
    Serving(Lock, Time),
    /// A panic, which is also how a client reports what the API must never do.
    Panic(String),
    /// A client's observers all agree that every client has its presence there, with at least this round.
    Converged {
        client: usize,
        round: usize,
    },
    /// Every task has ended, and the session is still open.
    Idle,
}

/// The servers were restored from a copy, or filled anew.
#[derive(Debug, Clone, Default)]
pub(crate) struct Rewind {
    /// Until then, the servers had the old history.
    pub(crate) from: Time,
    /// By then, they had the new history, and every grant of the old one had reached its task.
    pub(crate) to: Time,
    /// Each register on the new history, read no later than `to`.
    pub(crate) registers: Vec<(Lock, Reading)>,
}

#[derive(Debug, Default)]
pub(crate) struct History {
    pub(crate) tenures: Vec<Tenure>,
    pub(crate) given_up: usize,
    /// When each shard of the group was last seen to be served.
    pub(crate) served: BTreeMap<Lock, Time>,
    pub(crate) panics: Vec<String>,
    pub(crate) idle_clients: usize,
    /// The latest round in which each client's observers have converged.
    pub(crate) converged: BTreeMap<usize, usize>,
    /// Sessions that were closed from outside, and when that began. Their holders get no warning.
    pub(crate) evictions: Vec<(i64, Time)>,
    /// When each client was stopped, from and to.
    pub(crate) pauses: Vec<(usize, Time, Time)>,
    /// Each time that the servers' history went back, in order.
    pub(crate) rewinds: Vec<Rewind>,
    /// What was awaited in vain after healing.
    pub(crate) stalls: Vec<String>,
    /// The ephemeral nodes and the watches that were left when every task had ended and the sessions were still open.
    pub(crate) left: (usize, usize),
    /// Each register at the end.
    pub(crate) registers: Vec<(Lock, Reading)>,
}

impl History {
    pub(crate) fn add(&mut self, report: Report) {
        match report {
            Report::Held(tenure) => self.tenures.push(tenure),
            Report::GaveUp => self.given_up += 1,
            Report::Serving(shard, at) => _ = self.served.insert(shard, at),
            Report::Panic(message) => self.panics.push(message),
            Report::Converged { client, round } => drop(self.converged.insert(client, round)),
            Report::Idle => self.idle_clients += 1,
        }
    }
}
