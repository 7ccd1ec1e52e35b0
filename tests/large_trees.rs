//! Trees at and past their stated sizes. These have a binary of their own, since they count its memory.

#[macro_use]
mod support;

use std::alloc::System;
use std::time::Instant;

use futures_util::StreamExt;
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use support::*;
use zklock::{Error, TreeChange};
use zklock_testcontainers::Op;
use zookeeper_client::CreateMode;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;
static ALONE: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

fn live_bytes() -> usize {
    let stats = ALLOCATOR.stats();
    stats.bytes_allocated.saturating_sub(stats.bytes_deallocated)
}

async fn create_all(world: &World<'_>, paths: impl Iterator<Item = String>, data: &[u8]) {
    for batch in Vec::from_iter(paths).chunks(900_000 / (data.len() + 200)) {
        let mut nodes = world.raw.new_multi_writer();
        batch.iter().for_each(|path| nodes.add_create(path, data, &open(CreateMode::Persistent)).unwrap());
        nodes.commit().await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hundred_thousand_nodes_load_in_batches_and_then_a_change_costs_one_request() {
    const NODES: usize = 100_000;
    let _alone = ALONE.lock().await;
    let world = World::new().await;
    let topics = (0..1000).map(|topic| format!("/topics/{topic}"));
    let partitions = (0..NODES - 1001).map(|index| format!("/topics/{}/{index}", index % 1000));
    create_all(&world, ["/topics".into()].into_iter().chain(topics).chain(partitions), &[7; 100]).await;
    let (locker, proxy) = world.proxied(NORMAL).await;
    let guard = lock(&locker, "/lock").await;
    let reads = || ops(&proxy).into_iter().filter(|op| *op != Op::Multi).count();

    let (before, start) = (live_bytes(), Instant::now());
    let mut trees = locker.observe_tree("/topics").unwrap();
    assert_eq!(next(&mut trees).await.len(), NODES);
    let each = live_bytes().saturating_sub(before) / NODES;
    println!("loaded in {:?}, with {} requests and {each} bytes a node", start.elapsed(), reads());
    assert!(reads() < NODES / 20 && each < 400);

    proxy.clear();
    let allocated = ALLOCATOR.stats().bytes_allocated;
    let mut kept = Vec::new();
    for round in 0..10u8 {
        world.raw.set_data("/topics/7/7", &[round], None).await.unwrap();
        kept.push(next(&mut trees).await);
        assert!(kept[usize::from(round)].changes().eq([("/topics/7/7", TreeChange::Updated)]));
    }
    let each = (ALLOCATOR.stats().bytes_allocated - allocated) / 10;
    println!("ten changes took {} requests, and each allocated {each} bytes", reads());
    assert!(reads() <= 12 && each < 100_000);

    while_cut_off(&locker, &proxy, false, world.delete("/topics/7/7")).await;
    assert!(next(&mut trees).await.changes().eq([("/topics/7/7", TreeChange::Deleted)]));
    locker.delete_recursive("/topics").await.unwrap();
    next_where(&mut trees, zklock::Tree::is_empty).await;
    guard.unlock().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn large_nodes_after_small_ones_are_still_read_a_few_at_a_time() {
    let _alone = ALONE.lock().await;
    let world = World::new().await;
    let below = |parent: &'static str| (0..60).map(move |index| format!("{parent}/{index}"));
    create_all(&world, ["/t", "/t/a", "/t/b", "/t/c"].map(String::from).into_iter(), &[]).await;
    create_all(&world, below("/t/a").chain(below("/t/c")), &[7]).await;
    create_all(&world, below("/t/b"), &vec![7; 400_000]).await;
    let (locker, proxy) = world.proxied(QUIET).await;
    assert_eq!(next(&mut locker.observe_tree("/t").unwrap()).await.len(), 184);
    // Fewer than 32 large ones can come before the first that is sampled.
    assert!(ops(&proxy).iter().filter(|op| **op == Op::MultiRead).count() > 28, "{:?}", ops(&proxy));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tree_past_the_limit_is_refused_and_the_lockers_holds_go_on() {
    let _alone = ALONE.lock().await;
    let server = server_builder().jvm_flags(["-Xmx2g"]).start().unwrap();
    let world = World::on(&server).await;
    let paths = ["/big".into()].into_iter().chain((0..340).map(|index| format!("/big/{index}")));
    create_all(&world, paths, &vec![7; 800_000]).await;
    let locker = world.locker().await;
    let (guard, before) = (lock(&locker, "/lock").await, live_bytes());
    let mut trees = locker.observe_tree("/big").unwrap();
    assert_err!(soon(trees.next()).await.unwrap(), Error::LimitExceeded { cause, .. } if cause.contains("256 MiB"));
    assert!(soon(trees.next()).await.is_none());
    assert!(live_bytes().saturating_sub(before) < 32 << 20);
    guard.unlock().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hundred_thousand_locker_nodes_are_surveyed_and_pruned_in_batches() {
    let _alone = ALONE.lock().await;
    let world = World::new().await;
    world.used_locker_nodes(100_000).await;
    let (locker, proxy) = world.proxied(NORMAL).await;
    let guard = lock(&locker, "/locks/k7").await;

    let start = Instant::now();
    assert!(locker.survey("/").await.unwrap().locks.keys().eq(["/locks/k7"]));
    println!("the survey took {:?} and {} requests", start.elapsed(), ops(&proxy).len());
    assert!(ops(&proxy).len() < 500);
    let start = Instant::now();
    let mut unused = locker.find_emptied("/locks", drop).await.unwrap();
    assert_eq!(locker.prune(&mut unused, drop).await, Ok(99_999));
    println!("pruning took {:?}", start.elapsed());
    // One for each ACL.
    assert!(ops(&proxy).len() < 105_000);
    assert_eq!(world.queue("/locks").await, ["/locks/k7"]);
    guard.unlock().await.unwrap();
}
