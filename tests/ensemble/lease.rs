//! Attacks on the lease.
//!
//! The moment of a cut matters to the millisecond, so each attack is made on many sessions at once,
//! spread over the leader's cycle of pings and expiries.
//!
//! Each strikes 16 sessions at once, on members that serve for a minute after they are cut off. It asserts that no hold
//! is valid when its successor is granted.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use zklock::{Hold, Locker};
use zklock_testcontainers::{Cut, Op};

use crate::support::*;
use crate::{Trio, connect};

const T: Duration = Duration::from_secs(4);
/// The coarsest that the servers allow for `T`, and one at which sessions expire almost on time.
const TICKS: [Duration; 2] = [Duration::from_secs(2), Duration::from_millis(250)];
const SESSIONS: u32 = 16;

fn path(index: u32) -> String {
    format!("/locks/{index}")
}

/// Lockers for `servers`, whose heartbeats are out of step with each other.
async fn crowd(servers: &str) -> Vec<Locker> {
    crowd_at(|_| servers.into()).await
}

/// The same, with an address for each index.
async fn crowd_at(servers: impl Fn(u32) -> String) -> Vec<Locker> {
    let one = async |index| {
        sleep(T / 4 * index / SESSIONS).await;
        let locker = connect(&servers(index), T).await;
        drop(lock(&locker, &path(index)).await);
        locker
    };
    join_all((0..SESSIONS).map(one)).await
}

/// Waits for the lock of `hold`, and asserts on getting it that `hold` has ended.
fn successor(rival: &Locker, hold: Hold) -> JoinHandle<()> {
    let mutex = rival.mutex(hold.path()).unwrap();
    tokio::spawn(async move {
        let told = async {
            hold.lost().await;
            Instant::now()
        };
        let granted = async {
            let guard = mutex.lock().await.unwrap();
            assert!(hold.check().is_err(), "{guard:?} overlaps {hold:?}");
            assert!(guard.token() > hold.token());
            Instant::now()
        };
        let (told, granted) = tokio::join!(biased; told, granted);
        println!("margin {:.3?}", granted - told);
    })
}

async fn all_succeed(successors: Vec<JoinHandle<()>>) {
    soon(join_all(successors)).await.into_iter().for_each(Result::unwrap);
}

/// Repeats `attack`, which returns how many sessions it hit, until it has hit one.
async fn until_it_lands(mut attack: impl AsyncFnMut() -> usize) {
    let start = Instant::now();
    loop {
        let hit = attack().await;
        println!("the attack landed on {hit} of {SESSIONS} sessions");
        if hit > 0 {
            return;
        }
        assert!(start.elapsed() < DEADLINE * 5, "the attack never landed");
    }
}

/// Holders on `member` have a write acknowledged, and then the member is cut from the others.
async fn cut_just_after_a_write(trio: &Trio, member: usize) {
    let rival = trio.locker_on(trio.followers[1], T).await;
    let lockers = crowd(&trio.addr(member)).await;
    // By now the handshake proves nothing.
    sleep(T).await;
    let guards = join_all(lockers.iter().zip(0..).map(async |(locker, index)| lock(locker, &path(index)).await)).await;
    trio.ensemble.isolate(member).unwrap();
    all_succeed(guards.iter().map(|guard| successor(&rival, guard.hold())).collect()).await;
    // The member still serves the old nodes, so a client that went by its reads would notice nothing.
    assert!(trio.ensemble.counts(member).unwrap().ephemerals >= guards.len());
}

#[tokio::test(flavor = "multi_thread")]
async fn holders_on_a_follower_cut_from_the_quorum_are_told_first() {
    for tick in TICKS {
        let trio = Trio::oblivious(tick);
        cut_just_after_a_write(&trio, trio.followers[0]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn holders_on_an_isolated_leader_are_told_first() {
    let trio = Trio::oblivious(TICKS[0]);
    let (rival, lockers) = (trio.locker_on(trio.followers[1], T).await, crowd(&trio.addr(trio.leader)).await);
    let guards = join_all(lockers.iter().zip(0..).map(async |(locker, index)| lock(locker, &path(index)).await)).await;
    trio.ensemble.isolate(trio.leader).unwrap();
    let successors = guards.iter().map(|guard| successor(&rival, guard.hold())).collect();
    // Restarted, the followers elect at once, while the old leader still takes itself to lead.
    trio.followers.iter().for_each(|&member| trio.ensemble.kill(member).unwrap());
    trio.followers.iter().for_each(|&member| trio.ensemble.restart(member).unwrap());
    all_succeed(successors).await;
}

/// Each session's first write after the silence is the create for a free lock. Its link is cut again
/// as soon as that is answered.
#[tokio::test(flavor = "multi_thread")]
async fn a_write_after_a_long_silence_grants_nothing_by_itself() {
    for tick in TICKS {
        let trio = Trio::oblivious(tick);
        let rival = trio.locker_on(trio.followers[1], T).await;
        let attack = async |index: u32| {
            let proxy = trio.ensemble.proxy(trio.followers[0]).unwrap();
            let locker = connect(&proxy.connect_string(), T).await;
            drop(lock(&locker, &path(index)).await);
            sleep(T).await;
            proxy.cut(Cut::Silence);
            sleep(T * 3 / 4 + (T / 4 + tick) * index / SESSIONS).await;
            proxy.heal();
            // Either the session has survived and proves that anew, or a new one gets the lock.
            let guard = lock(&locker, &path(index)).await;
            proxy.cut(Cut::Silence);
            soon(successor(&rival, guard.hold())).await.unwrap();
        };
        join_all((0..SESSIONS).map(attack)).await;
    }
}

/// The leader's pings wait in a stalled link, so the follower reports no session, yet answers reads
/// and forwards writes. The pings and the commits then arrive, but the reports never get back.
///
/// It lands on a session that is granted its lock by such a commit. A longer stall is more dangerous,
/// but a client leaves a silent server and then never sees the commit. So the stalls get shorter.
#[tokio::test(flavor = "multi_thread")]
async fn a_write_that_overtakes_the_followers_report_proves_no_lease() {
    let trio = Trio::oblivious(TICKS[1]);
    let Trio { ref ensemble, leader, followers: [follower, _] } = trio;
    let rival = trio.locker_on(leader, NORMAL).await;
    let mut stalls = [T * 3 / 4, T * 3 / 16, T / 8].into_iter();
    until_it_lands(async || {
        let lockers = crowd(&trio.addr(follower)).await;
        sleep(T).await;
        ensemble.stall(leader, follower).unwrap();
        sleep(stalls.next().unwrap_or(T / 16)).await;
        let attempt = async |(locker, index): (&Locker, u32)| {
            let guard = timeout(T, locker.mutex(&path(index)).unwrap().lock()).await.ok()?.unwrap();
            soon(successor(&rival, guard.hold())).await.unwrap();
            Some(())
        };
        let flap = async {
            sleep(T / 16).await;
            ensemble.stall(follower, leader).unwrap();
            ensemble.unstall(leader, follower).unwrap();
            sleep(T / 16).await;
            ensemble.stall(leader, follower).unwrap();
        };
        let (grants, ()) = tokio::join!(join_all(lockers.iter().zip(0..).map(attempt)), flap);
        ensemble.heal().unwrap();
        lock(&lockers[0], &path(0)).await.check().unwrap();
        grants.into_iter().flatten().count()
    })
    .await;
}

/// On waking, the leader's expiry of the sessions races with the writes that have waited for it.
/// Whichever wins, each client's link is cut as soon as it has its lock.
///
/// It lands on a session whose create reaches the follower during the pause. A client sends none once
/// it has left the silent follower, so the creates go out as the pause begins.
#[tokio::test(flavor = "multi_thread")]
async fn a_write_that_waited_for_a_paused_leader_proves_no_lease() {
    let trio = Trio::oblivious(TICKS[0]);
    let rival = trio.locker_on(trio.followers[1], NORMAL).await;
    until_it_lands(async || {
        let proxies: Vec<_> = (0..SESSIONS).map(|_| trio.ensemble.proxy(trio.followers[0]).unwrap()).collect();
        let lockers = crowd_at(|index| proxies[index as usize].connect_string()).await;
        sleep(T).await;
        trio.ensemble.pause(trio.leader).unwrap();
        proxies.iter().for_each(|proxy| proxy.clear());
        let attempt = async |(locker, index): (&Locker, u32)| {
            let guard = lock(locker, &path(index)).await;
            proxies[index as usize].cut(Cut::Silence);
            soon(successor(&rival, guard.hold())).await.unwrap();
        };
        let wake = async {
            sleep(T + TICKS[0]).await;
            let waiting = proxies.iter().filter(|proxy| ops(proxy).contains(&Op::Create)).count();
            trio.ensemble.resume(trio.leader).unwrap();
            waiting
        };
        tokio::join!(join_all(lockers.iter().zip(0..).map(attempt)), wake).1
    })
    .await;
}
