//! Hearing that someone waits.

use std::time::Duration;

use zklock::{Hold, Locker, Owner};

use crate::support::*;

/// `hold`, which is `locker`'s, is not contended until `rival` has run.
async fn becomes_contended<T>(locker: &Locker, hold: &Hold, rival: impl Future<Output = T>) -> T {
    let theirs = hold.clone();
    let contended = tokio::spawn(async move { theirs.contended().await });
    catch_up(locker).await;
    assert!(!contended.is_finished(), "nobody waits for {hold:?}");
    let output = rival.await;
    soon(contended).await.unwrap();
    output
}

#[tokio::test]
async fn a_mutex_hears_of_a_waiter_in_any_session_and_of_its_own_end() {
    let world = World::new().await;
    let (locker, other) = (world.locker().await, world.locker().await);
    for (path, rival) in [("/a", &locker), ("/b", &other)] {
        let guard = lock(&locker, path).await;
        let _waiter = becomes_contended(&locker, &guard, world.waiter(rival, path)).await;
        soon(guard.contended()).await;
        guard.check().unwrap();
    }
    let guard = lock(&locker, "/c").await;
    becomes_contended(&locker, &guard.hold(), async { drop(guard) }).await;
}

#[tokio::test]
async fn it_ignores_other_children_does_not_poll_and_outlasts_a_reconnect() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let (guard, other) = (lock(&locker, "/a").await, world.locker().await);
    let _below = lock(&other, "/a/below").await;
    let rival = async {
        proxy.clear();
        catch_up(&locker).await;
        assert!(ops_but_barriers(&proxy).len() < 4, "{:?}", ops(&proxy));
        while_cut_off(&locker, &proxy, false, async { drop(world.waiter(&other, "/a").await) }).await;
    };
    becomes_contended(&locker, &guard, rival).await;
    guard.check().unwrap();
}

#[tokio::test]
async fn a_reader_counts_only_writers_and_a_writer_not_its_own_downgrade() {
    let world = World::new().await;
    let locker = world.locker().await;
    let (rwlock, owner) = (locker.rwlock("/a").unwrap(), Owner::new());
    let (writer, reader) = (rwlock.write().lock(&owner).await.unwrap(), rwlock.read().lock(&owner).await.unwrap());
    let theirs = rwlock.clone();
    let second = world.enqueue("/a", async move { theirs.read().lock(&Owner::new()).await });
    let second = becomes_contended(&locker, &writer, second).await;
    drop(writer);
    let _second = granted(second).await;
    becomes_contended(&locker, &reader, world.enqueue("/a", async move { rwlock.write().lock(&Owner::new()).await }))
        .await;
    reader.check().unwrap();
}

#[tokio::test]
async fn a_permit_counts_only_callers_without_room_and_a_multi_lock_any_path() {
    let world = World::new().await;
    let (locker, other) = (world.locker().await, world.locker().await);
    let count = other.shared_count("/count", 2).unwrap();
    for theirs in [other.semaphore("/fixed", 2).unwrap(), other.semaphore_with_count("/shared", &count).unwrap()] {
        let (first, second) = (theirs.lock().await.unwrap(), theirs.lock().await.unwrap());
        becomes_contended(&other, &first, async { drop(tokio::spawn(async move { theirs.lock().await })) }).await;
        first.check().and(second.check()).unwrap();
    }
    let both = locker.multi_lock(["/a", "/b"]).unwrap().lock().await.unwrap();
    becomes_contended(&locker, &both, world.waiter(&other, "/b")).await;
    both.check().unwrap();
}

#[tokio::test]
async fn a_cached_turn_hears_of_local_callers_and_of_rivals() {
    let world = World::new().await;
    let locker = world.locker().await;
    let cached = locker.mutex("/a").unwrap().cached(QUIET);
    let first = cached.lock().await.unwrap();
    let mut next = None;
    becomes_contended(&locker, &first, async { next = Some(tokio::spawn(async move { cached.lock().await })) }).await;
    drop(first);
    let second = granted(next.unwrap()).await;
    becomes_contended(&locker, &second, world.waiter(&world.locker().await, "/a")).await;
    second.check().unwrap();
}

#[tokio::test]
async fn a_permit_hears_of_a_waiter_that_first_has_to_make_the_turnstile() {
    let world = World::new().await;
    let locker = world.locker().await;
    let permit = locker.semaphore("/s", 1).unwrap().lock().await.unwrap();
    world.queue_of("/s/locks", 0).await;
    world.delete("/s/locks").await;
    let (other, proxy) = world.proxied(NORMAL).await;
    proxy.delay(Duration::from_millis(50));
    let theirs = other.semaphore("/s", 1).unwrap();
    becomes_contended(&locker, &permit, async { drop(tokio::spawn(async move { theirs.lock().await })) }).await;
    permit.check().unwrap();
}

#[tokio::test]
async fn calls_that_never_wait_for_a_round_trip_share_one_look() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let guard = lock(&locker, "/a").await;
    let _waiter = world.waiter(&world.locker().await, "/a").await;
    world.until_watched(guard.node_path()).await;
    proxy.delay(Duration::from_millis(50));
    proxy.clear();
    soon(async {
        while !guard.contended_blocking(Duration::ZERO) {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    })
    .await;
    assert!(guard.contended_blocking(Duration::ZERO));
    assert!(ops(&proxy).len() < 4, "{:?}", ops(&proxy));
    guard.check().unwrap();
}
