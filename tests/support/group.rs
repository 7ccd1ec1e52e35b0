//! Members of a group of shards, and a record of the bodies that they run.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinHandle;
use tokio::time::Instant;
use zklock::{Error, Hold, Shards};

/// One run of a body.
#[derive(Debug, Clone)]
pub struct Turn {
    pub member: usize,
    pub hold: Hold,
    pub began: Instant,
    pub ended: Option<Instant>,
}

#[derive(Default)]
pub struct Turns {
    /// Each shard's turns, in order.
    pub by_shard: BTreeMap<u32, Vec<Turn>>,
    /// How many bodies each member is running, if any.
    pub running: BTreeMap<usize, usize>,
    pub total: usize,
    /// The library catches a body's panic, so a body cannot assert.
    flaws: Vec<String>,
}

#[derive(Clone, Default)]
pub struct Record(Arc<(Mutex<Turns>, Notify)>);

impl Record {
    /// It fails if a shard has ever had two valid holds, or a token that did not grow.
    pub fn turns(&self) -> MutexGuard<'_, Turns> {
        let turns = self.0.0.lock();
        assert_eq!(turns.flaws, [""; 0]);
        turns
    }

    /// Notes a turn, which lasts for as long as the result lives.
    pub fn begin(&self, member: usize, shard: u32, hold: &Hold) -> impl Sized + use<> {
        let mut turns = self.0.0.lock();
        let Turns { by_shard, running, total, flaws } = &mut *turns;
        let earlier = by_shard.entry(shard).or_default();
        if let Some(last) = earlier.last().filter(|last| last.hold.check().is_ok() || last.hold.token() >= hold.token())
        {
            flaws.push(format!("member {member} got {hold:?} after {last:?}"));
        }
        earlier.push(Turn { member, hold: hold.clone(), began: Instant::now(), ended: None });
        *running.entry(member).or_default() += 1;
        *total += 1;
        self.0.1.notify_waiters();
        scopeguard::guard((self.clone(), earlier.len() - 1), move |(record, index)| {
            let mut turns = record.0.0.lock();
            turns.by_shard.get_mut(&shard).unwrap()[index].ended = Some(Instant::now());
            *turns.running.get_mut(&member).unwrap() -= 1;
            turns.running.retain(|_, count| *count > 0);
            record.0.1.notify_waiters();
        })
    }

    pub async fn until(&self, holds: impl Fn(&Turns) -> bool) {
        loop {
            let change = self.0.1.notified();
            if holds(&self.turns()) {
                return;
            }
            change.await;
        }
    }

    /// Waits until just these `members` run bodies, for all `count` shards, and their shares are even.
    pub async fn until_even(&self, count: usize, members: &[usize]) {
        let is_even = |share: usize| (count / members.len()..=count.div_ceil(members.len())).contains(&share);
        let share = |turns: &Turns, member| turns.running.get(member).copied().unwrap_or(0);
        self.until(|turns| {
            members.iter().all(|member| is_even(share(turns, member)))
                && members.iter().map(|member| share(turns, member)).sum::<usize>() == count
                && turns.running.values().sum::<usize>() == count
        })
        .await;
    }

    /// A member whose bodies return as soon as they are asked to.
    pub fn join(&self, group: &Shards, member: usize) -> Member {
        self.join_with(group, member, |_, hold| async move { hold.revoked().await })
    }

    pub fn join_with<F: Future<Output = ()> + Send>(
        &self,
        group: &Shards,
        member: usize,
        body: impl Fn(u32, Hold) -> F + Send + 'static,
    ) -> Member {
        let ((stop, stopped), group, record) = (oneshot::channel(), group.clone(), self.clone());
        let recorded = move |shard, hold: Hold| {
            let (turn, work) = (record.begin(member, shard, &hold), body(shard, hold));
            async move {
                let _turn = turn;
                work.await;
            }
        };
        Member { stop, task: tokio::spawn(async move { group.serve_until(stopped, recorded).await }) }
    }
}

/// Dropping it has it leave.
pub struct Member {
    pub stop: oneshot::Sender<()>,
    pub task: JoinHandle<Result<(), Error>>,
}

impl Member {
    pub async fn leave(self) {
        drop(self.stop);
        self.task.await.unwrap().unwrap();
    }
}
