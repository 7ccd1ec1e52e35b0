//! `InterProcessSemaphoreV2`, `InterProcessSemaphoreMutex` and `SharedCount`.

use zklock::Error;

use crate::crowd::Crowd;
use crate::party::Lock::{Counted, SemaphoreMutex};
use crate::party::*;
use crate::support::*;

const LEASES: &str = "/lock/leases";

const fn permits(permits: usize, limit: usize) -> Lock {
    Lock::Semaphore { limit, permits }
}

#[tokio::test]
async fn a_full_semaphore_excludes_both_ways() {
    for curator in CURATORS {
        let both_ways = |lock| assert_exclusion((curator, lock), (RUST, lock));
        tokio::join!(
            both_ways(permits(1, 3)),
            both_ways(permits(2, 3)),
            both_ways(SemaphoreMutex),
            both_ways(Counted { seed: 2 })
        );
    }
}

#[tokio::test]
async fn a_semaphore_crowd_keeps_order_and_count() {
    Crowd { ours: RUST, theirs: &CURATORS, lock: permits(1, 3), readers: false }.run().await;
}

#[tokio::test]
async fn a_semaphore_mutex_crowd_keeps_order_and_count() {
    Crowd { ours: RUST, theirs: &CURATORS, lock: SemaphoreMutex, readers: false }.run().await;
}

#[tokio::test]
async fn a_shared_count_crowd_keeps_order_and_count() {
    Crowd { ours: RUST, theirs: &CURATORS, lock: Counted { seed: 2 }, readers: false }.run().await;
}

#[tokio::test]
async fn our_cancelled_call_for_many_permits_strands_no_java_waiter() {
    let world = world().await;
    let _one = CURATOR.join(&world, "holder").await.acquire(permits(1, 3)).await;
    let (java, locker) = (CURATOR.join(&world, "waiter").await, world.locker().await);
    let all = locker.semaphore(PATH, 3).unwrap().permits(3).unwrap();
    let greedy = tokio::spawn(async move { all.lock().await });
    world.queue_of(LEASES, 4).await;
    let waiter = java.enqueue(&world, permits(2, 3)).await;
    assert_waits(&world, &waiter).await;
    catch_up(&locker).await;
    assert!(!greedy.is_finished());
    greedy.abort();
    let _two = held(waiter).await;
    assert_eq!(world.queue(LEASES).await.len(), 3);
}

/// Curator leaves the turnstile between one lease and the next.
#[tokio::test]
async fn javas_call_for_many_permits_can_wait_in_a_circle_until_one_side_gives_up() {
    let world = world().await;
    let both = permits(2, 2);
    let first = RUST.join(&world, "first").await.acquire(both).await;
    let java = CURATOR.join(&world, "java").await.enqueue(&world, both).await;
    let rust = RUST.join(&world, "rust").await.enqueue(&world, both).await;
    first.release().await;
    let locker = world.locker().await;
    until("the circle", async || listed(&locker).await == ["java*", "rust", "rust", "java"]).await;
    assert_waits(&world, &java).await;
    assert_waits(&world, &rust).await;
    rust.abort();
    held(java).await.release().await;
}

#[tokio::test]
async fn a_limit_set_by_one_side_wakes_the_other() {
    let lock = Counted { seed: 1 };
    for curator in CURATORS {
        let world = world().await;
        let (operator, locker) = (curator.join(&world, "operator").await, world.locker().await);
        let count = locker.shared_count(COUNT, 1).unwrap();
        let first = curator.join(&world, "first").await.acquire(lock).await;

        let waiter = RUST.join(&world, "rust").await.enqueue(&world, lock).await;
        assert_waits(&world, &waiter).await;
        operator.session().call(&format!("set-count {COUNT} 1 2")).await;
        let second = held(waiter).await;

        let waiter = curator.join(&world, "java").await.enqueue(&world, lock).await;
        assert_waits(&world, &waiter).await;
        count.set(3).await.unwrap();
        let third = held(waiter).await;

        // A lower limit leaves the holders alone, and admits nobody until they are under it.
        operator.session().call(&format!("set-count {COUNT} 1 1")).await;
        first.release().await;
        second.release().await;
        let semaphore = locker.semaphore_with_count(PATH, &count).unwrap();
        assert_err!(semaphore.try_lock().await, Error::Busy { .. });
        third.release().await;
        drop(semaphore.lock_timeout(DEADLINE).await.unwrap());
    }
}

#[tokio::test]
async fn both_sides_read_the_same_count_and_keep_the_first_seed() {
    let world = world().await;
    let (java, locker) = (CURATOR.join(&world, "java").await, world.locker().await);
    let theirs = async |path: &str| java.session().call(&format!("get-count {path} 7")).await.parse::<i32>().unwrap();
    assert_eq!(theirs("/by-java").await, 7);
    assert_eq!(locker.shared_count("/by-java", 9).unwrap().get().await, Ok(7));
    let count = locker.shared_count(COUNT, 9).unwrap();
    assert_eq!((count.get().await, theirs(COUNT).await), (Ok(9), 9));

    for value in [0x0102_0304, i32::MIN, i32::MAX - 1] {
        count.set(value).await.unwrap();
        until("Java to see it", async || theirs(COUNT).await == value).await;
        java.session().call(&format!("set-count {COUNT} 7 {}", value + 1)).await;
        assert_eq!(count.get().await, Ok(value + 1));
    }
}

#[tokio::test]
async fn both_sides_list_the_leases_and_java_can_revoke_ours() {
    let (world, lock) = (world().await, permits(1, 2));
    let java = CURATOR.join(&world, "java").await;
    let _theirs = java.acquire(lock).await;
    let ours = RUST.join(&world, "rust").await.acquire(lock).await;
    let _head = CURATOR.join(&world, "head").await.enqueue(&world, lock).await;
    let mut leases = world.queue_of(LEASES, 3).await;
    let _tail = RUST.join(&world, "tail").await.enqueue(&world, lock).await;
    assert_eq!(listed(&world.locker().await).await, ["java*", "rust*", "head", "tail"]);

    let mut theirs: Vec<_> = java.participants(lock).await.iter().map(|name| format!("{LEASES}/{name}")).collect();
    assert_eq!(leases[1], ours.guard().node_path());
    leases.sort();
    theirs.sort();
    assert_eq!(theirs, leases);

    java.session().call(&format!("revoke {}", ours.guard().node_path())).await;
    soon(ours.guard().revoked()).await;
}
