//! Every queue starts close to its last sequence number, and so again after each refill.
//!
//! Tasks hardly pause until their queue's locker node has been made anew, so it has waiters when its numbers run out.

use std::time::Duration;

use fastrand::Rng;
use zklock::Locker;
use zklock_testcontainers::Builder;

use crate::campaign::CHROOT;
use crate::history::{Generation, Lock};

/// The highest number that still orders a queue.
pub(crate) const LAST: i64 = i32::MAX as i64 - 1;

/// The locks whose contenders have sequence numbers.
pub(crate) fn queued_locks() -> impl Iterator<Item = Lock> {
    Lock::ALL.iter().copied().filter(|lock| !matches!(lock, Lock::Controller | Lock::Broker))
}

/// The locker nodes of a lock.
pub(crate) fn queues(lock: Lock) -> Vec<String> {
    let children: &[&str] = match lock {
        Lock::Controller | Lock::Broker | Lock::InGroup(_) => &[],
        Lock::Semaphore => &["/locks", "/leases"],
        _ => &[""],
    };
    children.iter().map(|child| lock.path() + child).collect()
}

/// Leaves each queue enough numbers for all clients to arrive, and few enough to use up in seconds.
pub(crate) fn preset(mut builder: Builder, seed: u64) -> Builder {
    let mut random = Rng::with_seed(seed);
    for lock in queued_locks() {
        let left = match lock {
            Lock::Mutex => 30..100,
            Lock::SlowMutex | Lock::Election | Lock::Shard(_) => 2..8,
            _ => 6..20,
        };
        for queue in queues(lock) {
            builder = builder.sequence_counter(format!("{CHROOT}{queue}"), i32::MAX - random.i32(left.clone()));
        }
    }
    builder
}

/// The sequence number of a node that was granted.
pub(crate) fn of(node: &str) -> i64 {
    let (stem, digits) = node.split_at(node.len() - 10);
    let number = digits.parse().unwrap();
    assert!((0..=LAST).contains(&number) && !stem.ends_with("--"), "{node} was granted, whose number orders nothing");
    number
}

/// Whether a locker node that was preset gave this number. No run counts that far from zero.
pub(crate) fn is_preset(number: i64) -> bool {
    number > LAST / 2
}

/// The generation of the locker node under which `node` was made, with `token` as its `czxid`.
///
/// A number does not tell: two clients that both find the queue empty can make the locker node anew in turn.
pub(crate) async fn generation(locker: &Locker, node: &str, token: i64) -> Generation {
    if is_preset(of(node)) {
        return Generation::First;
    }
    let (queue, _) = node.rsplit_once('/').unwrap();
    // An answer that comes after an outage may be about another history.
    match tokio::time::timeout(Duration::from_millis(500), locker.exists(queue)).await {
        Ok(Ok(Some(stat))) if (1..token).contains(&stat.czxid) => Generation::Later(stat.czxid),
        _ => Generation::Unknown,
    }
}
