//! What costs no round trip: re-entry, `check()`, a cached lock, and holding.

use std::hint::black_box;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use zklock::{Locker, Owner};
use zklock_testcontainers::{Op, ZooKeeper};

use crate::report::{short, spread};
use crate::worker::cpu_time;

/// Nanoseconds per call.
async fn time(mut call: impl AsyncFnMut()) -> String {
    const CALLS: u32 = 200_000;
    let mut rounds = Vec::new();
    for _ in 0..9 {
        let start = Instant::now();
        for _ in 0..CALLS {
            call().await;
        }
        rounds.push(start.elapsed().as_nanos() as f64 / f64::from(CALLS));
    }
    let [low, median, high] = spread(rounds.into_iter()).map(short);
    format!("{median} ns ({low}–{high})")
}

pub(crate) async fn table(server: &ZooKeeper) -> String {
    let locker = Locker::connect(&server.connect_string()).await.unwrap();
    let (mutex, owner) = (locker.reentrant_mutex("/local/task").unwrap(), Owner::new());
    let threaded = zklock::blocking::Locker::from(locker.clone()).reentrant_mutex("/local/thread").unwrap();
    let (guard, _entered) = (mutex.lock(&owner).await.unwrap(), threaded.lock().unwrap());
    let nested = locker.reentrant_mutex("/local/scope").unwrap();
    let nesting = nested.with_lock(|_| time(async || nested.with_lock(|_| async {}).await.unwrap()));
    let cached = locker.mutex("/local/cached").unwrap().cached(Duration::from_millis(500));
    let rows = [
        ("`check()`", time(async || black_box(&guard).check().unwrap()).await),
        ("re-enter and leave, by thread", time(async || drop(black_box(threaded.lock().unwrap()))).await),
        ("re-enter and leave, by `Owner`", time(async || drop(black_box(mutex.lock(&owner).await.unwrap()))).await),
        ("re-enter and leave, by `with_lock`", nesting.await.unwrap()),
        (
            "`cached`: lock and unlock again (turns share a token)",
            time(async || cached.lock().await.unwrap().unlock().await.unwrap()).await,
        ),
        ("`cached`: a rival's wait for an idle lock (its `try_lock` would fail once)", rival(server).await),
        ("1 idle hold", idle(server, 1).await),
        ("10,000 idle holds", idle(server, 10_000).await),
    ];
    let rows = rows.map(|(what, cost)| format!("| {what} | {cost} |\n")).concat();
    format!("### Without a round trip\n\n| work | cost |\n|---|---|\n{rows}\n")
}

/// Both lockers are a round trip from the server.
async fn rival(server: &ZooKeeper) -> String {
    const ROUND_TRIP: Duration = Duration::from_millis(40);
    let (proxy, mut waits) = (server.proxy().unwrap(), Vec::new());
    proxy.delay(ROUND_TRIP);
    let mutex = async || Locker::connect(&proxy.connect_string()).await.unwrap().mutex("/local/idle").unwrap();
    let (idle, rival) = (mutex().await.cached(Duration::from_secs(60)), mutex().await);
    for _ in 0..9 {
        idle.lock().await.unwrap().unlock().await.unwrap();
        tokio::time::sleep(5 * ROUND_TRIP).await;
        let start = Instant::now();
        let guard = rival.lock().await.unwrap();
        waits.push(start.elapsed().div_duration_f64(ROUND_TRIP));
        guard.unlock().await.unwrap();
    }
    let [low, median, high] = spread(waits.into_iter()).map(short);
    format!("{median} round trips of 40 ms ({low}–{high})")
}

/// The time to take and then release that many locks at once, on locker nodes that exist.
pub(crate) async fn many_holds(server: &ZooKeeper, rounds: usize) -> String {
    let servers = server.connect_string();
    let lockers = try_join_all([(); 8].map(|()| Locker::connect(&servers))).await.unwrap();
    let micros = async |holds: usize| {
        let start = Instant::now();
        let lock = |key: usize| {
            let mutex = lockers[key % lockers.len()].mutex(&format!("/holds/{key}")).unwrap();
            tokio::spawn(async move { mutex.lock().await.unwrap() })
        };
        let guards = try_join_all(Vec::from_iter((0..holds).map(lock))).await.unwrap();
        let unlocks = guards.into_iter().map(|guard| tokio::spawn(async { guard.unlock().await.unwrap() }));
        try_join_all(Vec::from_iter(unlocks)).await.unwrap();
        start.elapsed().as_secs_f64() * 1e6 / holds as f64
    };
    micros(100_000).await;
    let mut pairs = Vec::new();
    for _ in 0..rounds {
        let mut few = Vec::new();
        for _ in 0..9 {
            few.push(micros(1000).await);
        }
        pairs.push((spread(few.into_iter())[1], micros(100_000).await));
    }
    let cell = |value: fn(&(f64, f64)) -> f64| {
        let [low, median, high] = spread(pairs.iter().map(value)).map(short);
        format!("{median} ({low}–{high})")
    };
    let cells = [cell(|pair| pair.0), cell(|pair| pair.1), cell(|pair| pair.1 / pair.0)].join(" | ");
    let head = "| µs per lock at 1,000 | at 100,000 | ratio |\n|--:|--:|--:|";
    format!("### Many holds in 8 lockers, on loopback\n\n{head}\n| {cells} |\n\n")
}

/// Measures CPU time with no proxy in this process, and then counts requests with one.
async fn idle(server: &ZooKeeper, holds: usize) -> String {
    const SPAN: Duration = Duration::from_secs(10);
    let hold_all = async |servers: String| {
        let locker = Locker::connect(&servers).await.unwrap();
        let locks = (0..holds).map(async |key| locker.mutex(&format!("/idle/{key}"))?.lock().await);
        let guards = try_join_all(locks).await.unwrap();
        tokio::time::sleep(Duration::from_secs(1)).await;
        (locker, guards)
    };
    let (locker, guards) = hold_all(server.connect_string()).await;
    let before = cpu_time();
    tokio::time::sleep(SPAN).await;
    let percent = 100.0 * (cpu_time() - before).div_duration_f64(SPAN);
    assert!(guards.iter().all(|guard| guard.check().is_ok()));
    locker.close().await;

    let proxy = server.proxy().unwrap();
    let (locker, _guards) = hold_all(proxy.connect_string()).await;
    proxy.clear();
    tokio::time::sleep(SPAN).await;
    let rate = |op| short(proxy.requests().iter().filter(|sent| sent.op == op).count() as f64 / SPAN.as_secs_f64());
    let (writes, reads, pings) = (rate(Op::Multi), rate(Op::MultiRead), rate(Op::Ping));
    locker.close().await;
    format!("{percent:.2}% of a core; {writes} writes, {reads} batched reads and {pings} pings a second")
}
