//! Ten thousand callers of one locker. Its requests grow with the paths and the changes, and its other lock stays.
//!
//! These load the machine, so they run one at a time, apart from the other tests.

#[macro_use]
mod support;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use support::*;
use tokio::sync::MutexGuard;
use tokio::task::JoinSet;
use zklock::{Error, Guard, Locker, SessionEvent};
use zklock_testcontainers::{Cut, Op};
use zookeeper_client::CreateMode::Persistent;

const MANY: usize = 10_000;
/// Requests for callers that have gone, at which a connection takes no more.
const MOST_DESERTED: usize = 128;

/// A locker with the default session timeout, and a lock of it that must not be lost.
struct Rig {
    world: World<'static>,
    locker: Locker,
    proxy: Proxy,
    bystander: Guard,
    _alone: MutexGuard<'static, ()>,
}

impl Rig {
    async fn new() -> Self {
        static ALONE: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        let (_alone, world) = (ALONE.lock().await, World::new().await);
        let (locker, proxy) = world.proxied(NORMAL).await;
        let bystander = lock(&locker, "/bystander").await;
        Self { world, locker, proxy, bystander, _alone }
    }

    /// How many requests since the last call were of this kind, at or under `path`.
    fn count(&self, path: &str, wanted: impl Fn(Op) -> bool) -> usize {
        let path = self.world.root.clone() + path;
        let is_there = |sent: &Option<String>| sent.as_ref().is_some_and(|sent| sent.starts_with(&path));
        let count = self.proxy.requests().iter().filter(|sent| wanted(sent.op) && is_there(&sent.path)).count();
        self.proxy.clear();
        self.bystander.check().unwrap();
        count
    }

    async fn reconnect(&self) {
        reconnect(&self.locker, &self.proxy).await;
        self.locker.children("/bystander").await.unwrap();
    }
}

async fn until_count(what: &str, count: &AtomicUsize, least: usize) {
    until(what, async || count.load(Ordering::SeqCst) >= least).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn callers_that_give_up_during_an_outage_cost_no_requests() {
    let rig = Rig::new().await;
    rig.world.used_locker_nodes(MANY).await;
    for (cut, callers, paths) in [(Cut::Reset, MANY, 1), (Cut::Reset, MANY, MANY), (Cut::Silence, 500, 1)] {
        let mut events = rig.locker.events();
        rig.proxy.cut(cut);
        if cut == Cut::Reset {
            until_event(&mut events, SessionEvent::Disconnected).await;
        }
        rig.proxy.clear();
        let mut crowd = JoinSet::new();
        for index in 0..callers {
            let mutex = rig.locker.mutex(&format!("/locks/k{}", index % paths)).unwrap();
            crowd.spawn(async move {
                for _ in 0..4 {
                    assert_err!(mutex.lock_timeout(Duration::from_millis(100)).await, Error::Unreachable { .. });
                }
            });
        }
        crowd.join_all().await;
        rig.proxy.heal();
        lock(&rig.locker, "/locks/k0").await.unlock().await.unwrap();
        // On a silent link, the first call of each caller is sent before anything seems wrong.
        let first_calls = if cut == Cut::Silence { callers + MOST_DESERTED } else { 0 };
        let creates = rig.count("/locks", |op| op == Op::Create);
        assert!((1..=first_calls + 1).contains(&creates), "{creates} creates after {cut:?}");
        let nodes = async || rig.world.raw.count_descendants_number("/locks").await.unwrap();
        until("every node to go", async || nodes().await == MANY).await;
        // Each outage starts on a whole lease.
        until("a renewal", async || rig.bystander.valid_for() > NORMAL * 2 / 5).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn waiters_that_give_up_during_an_outage_cost_only_their_deletes() {
    let rig = Rig::new().await;
    let (_holder, mut crowd) = (lock(&rig.world.locker().await, "/a").await, JoinSet::new());
    for _ in 0..MANY {
        let mutex = rig.locker.mutex("/a").unwrap();
        crowd.spawn(async move { mutex.lock().await });
    }
    until("every waiter's watch", async || rig.world.watched().len() > MANY).await;
    while_cut_off(&rig.locker, &rig.proxy, false, async {
        // Each withdrawal is now with the locker's thread, which also has to make the next connection.
        crowd.shutdown().await;
        rig.proxy.clear();
    })
    .await;
    rig.world.queue_of("/a", 1).await;
    let requests = rig.count("/a/", |_| true);
    assert!(requests < MANY / 20, "{requests}");
}

#[tokio::test(flavor = "multi_thread")]
async fn holders_that_await_a_rival_share_one_lookout() {
    let rig = Rig::new().await;
    let (rwlock, semaphore) = (rig.locker.rwlock("/a").unwrap(), rig.locker.semaphore("/s", 1000).unwrap());
    let reader = rwlock.read().plain();
    let mut guards = join_all((0..MANY).map(|_| async { reader.lock().await.unwrap() })).await;
    // Permits pass their turnstile one by one, so there are fewer.
    for _ in 0..1000 {
        guards.push(semaphore.lock().await.unwrap());
    }
    let is_listing = |op| matches!(op, Op::GetChildren | Op::MultiRead);
    rig.proxy.clear();
    let mut lookouts =
        JoinSet::from_iter(guards.iter().map(Guard::hold).map(|hold| async move { hold.contended().await }));

    let other = rig.world.locker().await;
    for _ in 0..5 {
        other.rwlock("/a").unwrap().read().plain().lock().await.unwrap().unlock().await.unwrap();
    }
    rig.reconnect().await;
    assert!(lookouts.try_join_next().is_none());
    let (writer, permit) = (other.rwlock("/a").unwrap().write().plain(), other.semaphore("/s", 1000).unwrap());
    let _rivals = JoinSet::from_iter([async move { tokio::join!(writer.lock(), permit.lock()) }]);
    soon(lookouts.join_all()).await;
    // Each of about 20 changes costs a listing and a watch, at most.
    let listings = rig.count("/", is_listing);
    assert!(listings < 60, "{listings}");
    assert!(guards.iter().all(|guard| guard.check().is_ok()));
}

#[tokio::test(flavor = "multi_thread")]
async fn observers_of_one_path_share_their_reads() {
    let rig = Rig::new().await;
    rig.world.create("/config/a", b"0", Persistent).await;
    let (items, mut crowd) = (Arc::new(AtomicUsize::new(0)), JoinSet::new());
    for index in 0..MANY {
        let values = match index % 3 {
            0 => rig.locker.observe_data("/config/a").unwrap().map(|node| node.unwrap().unwrap().0).boxed(),
            1 => rig.locker.observe_children("/config").unwrap().map(|names| names.unwrap().concat().into()).boxed(),
            _ => rig
                .locker
                .observe_tree("/config")
                .unwrap()
                .map(|tree| tree.unwrap().get("/config/a").unwrap().into())
                .boxed(),
        };
        let items = items.clone();
        crowd.spawn(values.for_each(move |_: Vec<u8>| std::future::ready(_ = items.fetch_add(1, Ordering::SeqCst))));
    }
    until_count("the first items", &items, MANY).await;
    // Callers that come back for their next item one by one share only what is under way, so this gives them a round trip.
    rig.proxy.delay(Duration::from_millis(20));
    rig.proxy.clear();
    for round in 1..=3 {
        let mut change = rig.world.raw.new_multi_writer();
        change.add_set_data("/config/a", round.to_string().as_bytes(), None).unwrap();
        change.add_create(&format!("/config/{round}"), &[], &open(Persistent)).unwrap();
        let commit = async { drop(change.commit().await.unwrap()) };
        if round == 2 {
            while_cut_off(&rig.locker, &rig.proxy, false, commit).await
        } else {
            commit.await
        }
        until_count("the next items", &items, MANY * (round + 1)).await;
    }
    let requests = rig.count("/config", |_| true);
    assert!(requests < 100, "{requests}");
}

#[tokio::test(flavor = "multi_thread")]
async fn candidates_for_one_seat_and_readers_of_one_node_share_their_reads() {
    let rig = Rig::new().await;
    let first = rig.world.locker().await.controller(0).unwrap().campaign().await.unwrap();
    let (mut candidates, mut readers) = (JoinSet::new(), JoinSet::new());
    while_cut_off(&rig.locker, &rig.proxy, false, async {
        for index in 0..MANY {
            let (candidate, locker) = (rig.locker.controller(index as i32 + 1).unwrap(), rig.locker.clone());
            candidates.spawn(begun(async move { candidate.campaign().await.unwrap() }));
            readers.spawn(begun(async move { locker.read("/controller_epoch").await.unwrap().0 }));
        }
        rig.proxy.delay(Duration::from_millis(20));
        rig.proxy.clear();
    })
    .await;
    assert!(soon(readers.join_all()).await.iter().all(|epoch| epoch == b"1"));
    first.resign().await.unwrap();
    for epoch in 2..5 {
        assert_eq!(soon(candidates.join_next()).await.unwrap().unwrap().epoch(), epoch);
    }
    let requests = rig.count("/controller", |_| true);
    assert!(requests < 200, "{requests}");
}

/// Starts all the calls at once. They take turns, so the deadline is for each next one, and not for all.
async fn one_after_another<T>(calls: impl Iterator<Item = impl Future<Output = Result<T, Error>>>) {
    let mut calls = FuturesUnordered::from_iter(calls);
    while let Some(outcome) = soon(calls.next()).await {
        outcome.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn callers_that_rewrite_one_node_take_turns() {
    const WRITERS: usize = MANY / 10;
    let rig = Rig::new().await;
    let (count, append) =
        (rig.locker.shared_count("/count", 0).unwrap(), |old: Option<&[u8]>| [old.unwrap(), b"x"].concat());
    rig.locker.create("/tally", "").await.unwrap();
    // A caller loses its first try, and in its turn only to first tries that win.
    let assert_few_writes = || {
        let writes = rig.count("/", |op| op == Op::Multi);
        assert!((WRITERS..WRITERS * 3).contains(&writes), "{writes}");
    };
    rig.proxy.clear();
    one_after_another((0..WRITERS).map(|_| rig.locker.update("/tally", append))).await;
    assert_few_writes();
    assert_eq!(rig.locker.read("/tally").await.unwrap().0.len(), WRITERS);
    one_after_another((0..WRITERS).map(|_| count.set(7))).await;
    assert_few_writes();
    assert_eq!(count.get().await.unwrap(), 7);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reconnect_costs_one_listing_and_the_watch_of_each_hold() {
    let rig = Rig::new().await;
    rig.world.used_locker_nodes(MANY).await;
    let guards = join_all((0..MANY).map(async |key| lock(&rig.locker, &format!("/locks/k{key}")).await)).await;
    let all_watched = async || until("every watch", async || rig.world.watched().len() == MANY + 1).await;
    all_watched().await;
    while_cut_off(&rig.locker, &rig.proxy, false, async {
        until("the watches to go", async || rig.world.watched().is_empty()).await;
        rig.proxy.clear();
    })
    .await;
    all_watched().await;
    let mut sent = ops(&rig.proxy);
    // The heartbeats, and the reads that use up the xid of one that was cut off.
    sent.retain(|op| !matches!(op, Op::Multi | Op::Exists));
    assert_eq!((sent.remove(0), sent), (Op::GetEphemerals, vec![Op::GetData; MANY + 1]));
    guards.iter().chain([&rig.bystander]).try_for_each(|guard| guard.check()).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_xids_of_many_past_observers_are_not_skipped_in_one_burst() {
    let rig = Rig::new().await;
    let churn = async |count: usize| {
        let one = async |key| drop(next(&mut rig.locker.observe_tree(&format!("/tree{key}")).unwrap()).await);
        futures_util::stream::iter(0..count).for_each_concurrent(200, one).await;
    };
    // The client removes each of their watches with an unknown number of requests.
    churn(4000).await;
    rig.proxy.swallow_reply(Op::Multi, Cut::Reset);
    let write = async || rig.locker.transaction(&rig.bystander).create_or_set("/data", "").commit().await;
    let mut events = rig.locker.events();
    let heal = async {
        until_event(&mut events, SessionEvent::Disconnected).await;
        rig.proxy.heal();
    };
    tokio::join!(write(), heal).0.ok();
    rig.proxy.clear();
    churn(6000).await;
    write().await.unwrap();

    let requests = rig.proxy.requests();
    let bursts = requests.split(|sent| sent.op != Op::Exists || sent.path.as_deref() != Some("/"));
    let longest = bursts.map(<[_]>::len).max().unwrap();
    assert!(longest <= 15_000, "{longest}");
    rig.bystander.check().unwrap();
}
