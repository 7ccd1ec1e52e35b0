//! One locker at its stated limits. These have a binary of their own, since they count its memory.

#[macro_use]
mod support;

use std::alloc::System;
use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use support::*;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use zklock::{Error, Guard, Locker, LossReason};
use zklock_testcontainers::Op;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;
static ALONE: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

const MANY: usize = 10_000;
/// A server that is busy with these tests may be silent for 4 s.
const PATIENT: Duration = Duration::from_secs(40);

fn live_bytes() -> usize {
    let stats = ALLOCATOR.stats();
    stats.bytes_allocated.saturating_sub(stats.bytes_deallocated)
}

/// Waits until the memory in use, since `before`, is within `bytes` per contender.
async fn until_memory(what: &str, before: usize, bytes: usize) {
    let each = || live_bytes().saturating_sub(before) / MANY;
    let within = async {
        while each() > bytes {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    assert!(tokio::time::timeout(DEADLINE, within).await.is_ok(), "{what}: {} bytes each", each());
    println!("{what}: {} bytes each", each());
}

const WHILE_IN_USE: usize = 4096;
/// The ZooKeeper client keeps its buffers at the largest size that they have had.
const AFTERWARDS: usize = 512;
/// It also keeps room for as many watches as it has had at once: one per holder, and two per waiter.
const AFTER_A_WATCH: usize = 320;
/// Its receive buffer doubles until it holds what arrives at once. The most is four listings of 600 kB.
const AFTER_REPLIES: usize = (4 << 20) / MANY;
/// A reconnect frees all of these.
const AFTER_A_RECONNECT: usize = 32;

fn key(index: usize) -> String {
    format!("/keys/{index}")
}

/// A task per key. Each locks its key once the gate lets it through.
fn spawn_behind(gate: &Arc<Semaphore>, locker: &Locker) -> Vec<JoinHandle<Result<Guard, Error>>> {
    let spawn = |index| {
        let (gate, mutex) = (gate.clone(), locker.mutex(&key(index)).unwrap());
        tokio::spawn(async move {
            gate.acquire().await.unwrap().forget();
            mutex.lock().await
        })
    };
    (0..MANY).map(spawn).collect()
}

/// Lets the tasks queue a batch at a time, since the client's buffers grow with the largest burst.
async fn admit(world: &World<'_>, gate: &Semaphore) {
    let nodes = async || world.raw.count_descendants_number("/keys").await.unwrap();
    let before = nodes().await;
    for batch in 1..=MANY / 500 {
        gate.add_permits(500);
        until("a batch to queue", async || nodes().await == before + 500 * batch).await;
    }
}

async fn unrecorded(world: &World<'_>) -> (Locker, Proxy) {
    // What a locker remembers in order to remove its locker nodes is counted in a test of its own.
    let (locker, proxy) = world.proxied_with(Locker::builder().session_timeout(PATIENT).keep_locker_nodes(true)).await;
    proxy.record(false);
    (locker, proxy)
}

#[tokio::test(flavor = "multi_thread")]
async fn ten_thousand_holds_and_waits_survive_a_reconnect_and_notice_deleted_nodes() {
    let _alone = ALONE.lock().await;
    let world = World::new().await;
    let ((holder, holder_proxy), (waiter, waiter_proxy)) = (unrecorded(&world).await, unrecorded(&world).await);
    let persistent = open(zookeeper_client::CreateMode::Persistent);
    world.raw.mkdir("/keys", &persistent).await.unwrap();
    for batch in Vec::from_iter(0..MANY).chunks(1000) {
        let mut keys = world.raw.new_multi_writer();
        batch.iter().for_each(|index| keys.add_create(&key(*index), &[], &persistent).unwrap());
        keys.commit().await.unwrap();
    }

    let (before, gate) = (live_bytes(), Arc::new(Semaphore::new(0)));
    let holders = spawn_behind(&gate, &holder);
    admit(&world, &gate).await;
    let guards = join_all(holders.into_iter().map(granted)).await;
    until("a watch on every node", async || world.watched().len() == MANY).await;
    until_memory("holders of 10,000 locks", before, WHILE_IN_USE).await;

    let mut waiters = spawn_behind(&gate, &waiter);
    let with_their_tasks = live_bytes();
    admit(&world, &gate).await;
    soon(waiter.children("/")).await.unwrap();
    until_memory("waiters for 10,000 locks, besides their own tasks", with_their_tasks, WHILE_IN_USE).await;

    reconnect(&waiter, &waiter_proxy).await;
    reconnect(&holder, &holder_proxy).await;
    assert!(guards.iter().all(|guard| guard.check().is_ok()) && waiters.iter().all(|waiter| !waiter.is_finished()));

    // One just after the reconnect, while the watches are being set again, and one afterwards.
    for index in [MANY - 2, MANY / 2] {
        let start = Instant::now();
        world.delete(guards[index].node_path()).await;
        assert_eq!(soon(guards[index].lost()).await, LossReason::NodeDeleted);
        println!("a deleted node was noticed after {:?}", start.elapsed());
        soon(&mut waiters[index]).await.unwrap().unwrap().unlock().await.unwrap();
        until("a watch on every node", async || world.watched().len() >= 2 * MANY - 4).await;
    }
    holder_proxy.record(true);
    holder_proxy.clear();
    until("two heartbeats", async || ops(&holder_proxy).iter().filter(|op| **op == Op::Multi).count() >= 2).await;
    holder_proxy.record(false);
    assert!(ops(&holder_proxy).iter().all(|op| *op == Op::Multi), "{:?}", ops(&holder_proxy));
    let dead = world.queue(&key(MANY - 1)).await.remove(1);
    world.delete(&dead).await;
    world.queue_of(&key(MANY - 1), 2).await;

    waiters.iter().for_each(JoinHandle::abort);
    drop((guards, waiters));
    until("every node to go", async || world.raw.count_descendants_number("/keys").await == Ok(MANY)).await;
    until("every watch to go", async || world.watched().is_empty()).await;
    until_memory("after both", before, AFTERWARDS + 3 * AFTER_A_WATCH + AFTER_REPLIES).await;
    reconnect(&waiter, &waiter_proxy).await;
    reconnect(&holder, &holder_proxy).await;
    until_memory("after both have reconnected", before, AFTER_A_RECONNECT).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn ten_thousand_waiters_on_one_lock_drain_in_order() {
    let _alone = ALONE.lock().await;
    let world = World::new().await;
    let lockers = [unrecorded(&world).await, unrecorded(&world).await];
    let holder = lock(&world.locker_with(Locker::builder().session_timeout(PATIENT)).await, "/a").await;
    let (granted, mut order) = tokio::sync::mpsc::unbounded_channel();
    let before = live_bytes();
    for index in 0..MANY {
        let (mutex, granted) = (lockers[index / 500 % 2].0.mutex("/a").unwrap(), granted.clone());
        tokio::spawn(async move {
            let guard = mutex.lock().await.unwrap();
            granted.send(guard.token()).unwrap();
        });
    }
    let queued = async || world.raw.check_stat("/a").await.unwrap().unwrap().num_children as usize == MANY + 1;
    until("every waiter", queued).await;
    reconnect(&lockers[0].0, &lockers[0].1).await;
    until_memory("10,000 waiters for one lock", before, WHILE_IN_USE).await;

    let mut last = holder.token();
    drop(holder);
    for _ in 0..MANY {
        let token = soon(order.recv()).await.unwrap();
        assert!(std::mem::replace(&mut last, token) < token);
    }
    world.queue_of("/a", 0).await;
    until_memory("after they have drained", before, AFTERWARDS + AFTER_A_WATCH + 2 * AFTER_REPLIES).await;
    for (locker, proxy) in &lockers {
        reconnect(locker, proxy).await;
    }
    until_memory("after a reconnect", before, AFTER_A_RECONNECT).await;
}

/// `ZKLOCK_TEST_KEYS` sets another number of keys.
#[tokio::test(flavor = "multi_thread")]
async fn keys_that_are_locked_once_pile_up_neither_on_the_server_nor_in_memory() {
    const WORKERS: usize = 200;
    let _alone = ALONE.lock().await;
    let keys = std::env::var("ZKLOCK_TEST_KEYS").map_or(3 * MANY, |keys| keys.parse().unwrap());
    let world = World::new().await;
    let (locker, before) = (world.locker_with(Locker::builder().session_timeout(PATIENT)).await, live_bytes());
    let (most_nodes, most_bytes) = (Cell::new(0), Cell::new(0));
    let worker = async |first: usize| {
        for index in (first..keys).step_by(WORKERS) {
            use_once(&locker, [key(index)]).await;
            if first == 0 {
                let nodes = world.raw.check_stat("/keys").await.unwrap().unwrap().num_children as usize;
                most_nodes.set(most_nodes.get().max(nodes));
                most_bytes.set(most_bytes.get().max(live_bytes().saturating_sub(before)));
            }
        }
    };
    join_all((0..WORKERS).map(worker)).await;
    println!("{keys} keys: at most {} locker nodes and {} bytes", most_nodes.get(), most_bytes.get());
    // Each worker has a key in use.
    assert!(most_nodes.get() <= MANY + WORKERS && most_bytes.get() <= 512 * MANY + WORKERS * 4 * WHILE_IN_USE);
    locker.close().await;
    assert_eq!(world.raw.count_descendants_number("/keys").await, Ok(16));
}

#[tokio::test(flavor = "multi_thread")]
async fn ten_thousand_keys_under_containers_leave_nothing_behind() {
    let _alone = ALONE.lock().await;
    let reaping = server_builder().property("znode.container.checkIntervalMs", "200");
    let server = reaping.property("znode.container.maxPerMinute", "100000000").start().unwrap();
    let world = World::on(&server).await;
    let locker = world.locker_with(Locker::builder().session_timeout(PATIENT).container_parents(true)).await;
    let (counts, before) = (server.counts().unwrap(), live_bytes());
    let worker = async |first: usize| {
        let mut random = fastrand::Rng::with_seed(first as u64);
        for index in (first..MANY).step_by(100) {
            let patience = if index % 3 == 0 { Duration::from_millis(random.u64(1..100)) } else { DEADLINE };
            let outcome = locker.mutex(&key(index)).unwrap().lock_timeout(patience).await;
            assert!(outcome.is_ok() || patience < DEADLINE, "{outcome:?}");
        }
    };
    join_all((0..100).map(worker)).await;
    until("the tree and the watch table to empty", async || server.counts().unwrap() == counts).await;
    until_memory("after 10,000 keys", before, 32).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn past_its_limit_a_locker_refuses_at_once_and_the_server_can_still_end_its_session() {
    let _alone = ALONE.lock().await;
    let server = server_builder().start().unwrap();
    let world = World::on(&server).await;
    let locker = world.locker_with(Locker::builder().session_timeout(PATIENT)).await;
    let mut guards = Vec::new();
    let refusal = loop {
        match locker.mutex(&format!("/{:04000}", guards.len())).unwrap().try_lock().await {
            Ok(guard) => guards.push(guard),
            Err(error) => break error,
        }
    };
    assert!(matches!(&refusal, Error::LimitExceeded { cause, .. } if cause.contains("1800000")), "{refusal}");
    assert_eq!(guards.len(), 1_800_000 / (world.root.len() + 4001 + 64));
    let freed = guards[0].path().to_owned();
    guards.swap_remove(0).unlock().await.unwrap();
    guards.push(lock(&locker, &freed).await);

    // The server has to read that one large transaction back from its log.
    locker.close().await;
    server.kill().unwrap();
    server.restart().unwrap();
    assert_eq!(server.counts().unwrap().ephemerals, 0);
}
