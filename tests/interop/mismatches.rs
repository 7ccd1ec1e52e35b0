//! What cannot share a path: what we refuse, and what nobody can prevent.

use zklock::Locker;

use crate::party::Lock::{Multi, Mutex, Read, SemaphoreMutex, Write};
use crate::party::*;
use crate::support::*;

#[tokio::test]
async fn another_recipe_on_javas_path_is_refused_and_leaves_nothing() {
    let cases = [
        (Mutex, Read, "a mutex"),
        (Mutex, Write, "a mutex"),
        (Mutex, SemaphoreMutex, "a mutex"),
        (Read, Mutex, "a read/write lock"),
        (Write, Multi, "a read/write lock"),
        (Write, SemaphoreMutex, "a read/write lock"),
        (SemaphoreMutex, Mutex, "a semaphore"),
        (SemaphoreMutex, Write, "a semaphore"),
    ];
    let refusals = cases.map(|(theirs, ours, recipe)| assert_refused((CURATOR, theirs), (RUST, ours), recipe));
    futures_util::future::join_all(refusals).await;
}

/// kazoo counts every child as a lease, so `locks` and `leases` would take two of its permits for good.
#[tokio::test]
async fn our_semaphore_on_kazoos_is_refused_and_leaves_nothing() {
    let lock = Lock::Semaphore { limit: 2, permits: 1 };
    assert_refused((KAZOO, lock), (RUST_AS_KAZOO, lock), "kazoo").await;
}

#[tokio::test]
async fn another_java_recipe_does_not_wait_for_ours() {
    for (one, other) in [(Mutex, Write), (Mutex, SemaphoreMutex), (Write, SemaphoreMutex)] {
        assert_admits((RUST, one), (CURATOR, other)).await;
        assert_admits((RUST, other), (CURATOR, one)).await;
    }
}

#[tokio::test]
async fn we_wait_for_a_client_that_does_not_know_our_names_and_it_does_not_wait_for_us() {
    for (theirs, ours) in [(KAZOO, RUST), (CURATOR, RUST_AS_KAZOO)] {
        assert_excludes((theirs, Mutex), (ours, Mutex)).await;
        assert_admits((ours, Mutex), (theirs, Mutex)).await;
    }
}

#[tokio::test]
async fn curator_does_not_wait_for_kazoo_even_with_patterns() {
    assert_excludes((CURATOR, Mutex), (PATTERNED, Mutex)).await;
    assert_admits((PATTERNED, Mutex), (CURATOR, Mutex)).await;
}

/// Curator sorts every child as text, and `0` comes before any sequence number.
#[tokio::test]
async fn a_lock_below_javas_blocks_it_unless_its_node_is_a_container() {
    for containers in [true, false] {
        let world = world().await;
        let locker = world.locker_with(Locker::builder().container_parents(containers)).await;
        let below = lock(&locker, "/lock/0").await;
        let waiter = CURATOR.join(&world, "java").await.enqueue(&world, Mutex).await;
        below.unlock().await.unwrap();
        if !containers {
            assert_waits(&world, &waiter).await;
            world.delete("/lock/0").await;
        }
        held(waiter).await.release().await;
    }
}

#[tokio::test]
async fn a_java_multi_lock_in_another_order_waits_in_a_circle_until_one_side_gives_up() {
    let world = world().await;
    let (java, rust) = (CURATOR.join(&world, "java").await, RUST.join(&world, "rust").await);
    let first = lock(&world.locker().await, PATH).await;
    let ours = rust.enqueue(&world, Multi).await;
    let theirs =
        world.enqueue(PATH, async move { java.session().call(&format!("acquire multi {OTHER} {PATH}")).await }).await;
    first.unlock().await.unwrap();
    world.queue_of(OTHER, 2).await;
    assert_waits(&world, &ours).await;
    assert!(!theirs.is_finished());
    ours.abort();
    soon(theirs).await.unwrap();
}
