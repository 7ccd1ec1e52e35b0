//! `LeaderLatch`, `LeaderSelector` and kazoo's `Election`.

use futures_util::{Stream, StreamExt};
use zklock::{Error, Locker, Participant, SessionEvent, blocking};
use zklock_testcontainers::{Cut, Proxy};

use crate::crowd::Crowd;
use crate::party::Lock::{Latch, Mutex, Selector};
use crate::party::*;
use crate::support::*;

#[tokio::test]
async fn each_side_waits_while_the_other_leads() {
    for (curator, kazoo) in [(CURATOR, KAZOO), (NEW_CURATOR, NEW_KAZOO)] {
        tokio::join!(
            assert_exclusion((curator, Latch), (RUST, Latch)),
            assert_exclusion((curator, Selector), (RUST, Selector)),
            assert_exclusion((kazoo, Latch), (RUST_AS_KAZOO, Latch)),
        );
    }
}

#[tokio::test]
async fn a_latch_crowd_keeps_order_and_count() {
    Crowd { ours: RUST, theirs: &CURATORS, lock: Latch, readers: false }.run().await;
}

#[tokio::test]
async fn a_selector_crowd_keeps_order_and_count() {
    Crowd { ours: RUST, theirs: &CURATORS, lock: Selector, readers: false }.run().await;
}

#[tokio::test]
async fn a_kazoo_election_crowd_keeps_order_and_count() {
    Crowd { ours: RUST_AS_KAZOO, theirs: &[KAZOO, NEW_KAZOO], lock: Latch, readers: false }.run().await;
}

#[tokio::test]
async fn the_wrong_mode_is_refused_and_the_right_one_named() {
    tokio::join!(
        assert_refused((CURATOR, Latch), (RUST, Selector), "latch mode"),
        assert_refused((CURATOR, Latch), (RUST, Mutex), "latch mode"),
        assert_refused((CURATOR, Latch), (RUST, Lock::SemaphoreMutex), "latch mode"),
        assert_refused((CURATOR, Selector), (RUST, Latch), "selector mode"),
    );
}

#[tokio::test]
async fn java_in_the_wrong_mode_leads_beside_us() {
    assert_admits((RUST, Latch), (CURATOR, Selector)).await;
    assert_admits((RUST, Selector), (CURATOR, Latch)).await;
}

async fn next_leader(leaders: &mut (impl Stream<Item = Result<Option<Participant>, Error>> + Unpin)) -> Option<String> {
    soon(leaders.next()).await.unwrap().unwrap().map(|leader| leader.identity)
}

#[tokio::test]
async fn both_sides_name_the_same_leader() {
    for (curator, mode) in [(CURATOR, Latch), (CURATOR, Selector), (NEW_CURATOR, Latch), (NEW_CURATOR, Selector)] {
        let world = world().await;
        let (java, locker) = (curator.join(&world, "observer").await, world.locker().await);
        let mut leaders = locker.election(PATH).unwrap().observe();
        assert_eq!(next_leader(&mut leaders).await, None);

        let mut candidates = Vec::new();
        for (client, name) in [(curator, "jé"), (RUST, "rüst"), (curator, "last")] {
            candidates.push((name, client.join(&world, name).await.enqueue(&world, mode).await));
        }
        while !candidates.is_empty() {
            let mut expected: Vec<_> = candidates.iter().map(|(name, _)| name.to_string()).collect();
            let term = held(candidates.remove(0).1).await;
            assert_eq!(next_leader(&mut leaders).await.as_ref(), Some(&expected[0]));
            expected[0].push('*');
            assert_eq!(java.participants(mode).await, expected);
            assert_eq!(listed(&locker).await, expected);
            term.release().await;
        }
        assert_eq!(next_leader(&mut leaders).await, None);
    }
}

/// A Java latch does not watch its predecessor again after a change of data.
#[tokio::test]
async fn a_refused_revocation_strands_no_java_latch() {
    let world = world().await;
    let rust = RUST.join(&world, "rust").await;
    let term = rust.acquire(Latch).await;
    let waiter = CURATOR.join(&world, "java").await.enqueue(&world, Latch).await;
    assert_waits(&world, &waiter).await;
    let leader = &rust.locker().participants(PATH).await.unwrap()[0];
    assert_err!(rust.locker().revoke(leader).await, Error::InvalidInput { .. });
    term.release().await;
    held(waiter).await.release().await;
}

/// Silences a leader's link until it no longer `leads`, and has its session survive that.
async fn lose_the_lease(locker: &Locker, proxy: &Proxy, leads: impl Fn() -> bool) {
    let (session, mut events) = (locker.session_id(), locker.events());
    proxy.cut(Cut::Silence);
    until_event(&mut events, SessionEvent::Disconnected).await;
    until("the lease to run out", async || !leads()).await;
    proxy.heal();
    soon(locker.children("/")).await.unwrap();
    assert_eq!(locker.session_id(), session);
}

#[tokio::test]
async fn a_java_standby_takes_over_from_our_latch_which_stands_again() {
    let world = world().await;
    let (locker, proxy) = world.proxied(NORMAL).await;
    let latch = blocking::Locker::from(locker.clone()).election(PATH).unwrap().with_data("rust").unwrap().latch();
    let first = latch.leading_timeout(DEADLINE).unwrap().unwrap();
    let standby = CURATOR.join(&world, "java").await.enqueue(&world, Latch).await;
    let observer = CURATOR.join(&world, "observer").await;
    assert_eq!(observer.participants(Latch).await, ["rust*", "java"]);
    lose_the_lease(&locker, &proxy, || latch.hold().is_some()).await;

    let term = held(standby).await;
    world.queue_of(PATH, 2).await;
    assert_eq!(observer.participants(Latch).await, ["java*", "rust"]);
    assert!(latch.hold().is_none());
    term.release().await;
    assert!(latch.leading_timeout(DEADLINE).unwrap().unwrap().token() > first.token());
    let standby = observer.enqueue(&world, Latch).await;
    assert_waits(&world, &standby).await;
    drop(latch);
    held(standby).await.release().await;
    world.queue_of(PATH, 0).await;
}

#[tokio::test]
async fn a_java_standby_takes_over_from_a_leader_that_keeps_its_lost_guard() {
    let world = world().await;
    let (locker, proxy) = world.proxied(NORMAL).await;
    let guard = blocking::Locker::from(locker.clone()).election(PATH).unwrap().campaign().unwrap();
    let standby = CURATOR.join(&world, "java").await.enqueue(&world, Latch).await;
    lose_the_lease(&locker, &proxy, || guard.check().is_ok()).await;

    let _term = held(standby).await;
    assert_eq!(listed(&locker).await, ["java*"]);
}
