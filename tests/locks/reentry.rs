//! Who counts as the holder, for async code.

use std::cell::Cell;
use std::time::Duration;

use zklock::{Error, LossReason, Owner};

use crate::support::*;

#[tokio::test]
async fn an_owner_reenters_through_any_handle_until_its_last_guard_goes() {
    let world = World::new().await;
    let (locker, owner) = (world.locker().await, Owner::new());
    let handle = || locker.clone().reentrant_mutex("/a").unwrap();
    let (first, second) = (handle().lock(&owner).await.unwrap(), handle().try_lock(&owner.clone()).await.unwrap());
    assert_eq!((first.token(), handle().hold_count(&owner)), (second.token(), 2));

    first.unlock().await.unwrap();
    second.check().unwrap();
    assert_err!(handle().try_lock(&Owner::new()).await, Error::Busy { .. });
    let other_locker = world.locker().await.reentrant_mutex("/a").unwrap();
    assert_err!(other_locker.try_lock(&owner).await, Error::Busy { .. });

    second.unlock().await.unwrap();
    assert_eq!((world.queue("/a").await.len(), handle().hold_count(&owner)), (0, 0));
}

#[tokio::test]
async fn reentering_a_lost_hold_fails_until_it_is_let_go() {
    let world = World::new().await;
    let (mutex, owner) = (world.locker().await.reentrant_mutex("/a").unwrap(), Owner::new());
    let guard = mutex.lock(&owner).await.unwrap();
    world.delete(guard.node_path()).await;
    soon(guard.lost()).await;
    assert_err!(mutex.lock(&owner).await, Error::Lost { reason: LossReason::NodeDeleted, .. });
    drop(guard);
    mutex.lock(&owner).await.unwrap().check().unwrap();
}

#[tokio::test]
async fn one_owners_concurrent_calls_share_one_place_and_survive_each_other() {
    let world = World::new().await;
    let holder = lock(&world.locker().await, "/a").await;
    let (mutex, owner) = (world.locker().await.reentrant_mutex("/a").unwrap(), Owner::new());
    let call = || {
        let (mutex, owner) = (mutex.clone(), owner.clone());
        async move { mutex.lock(&owner).await }
    };
    let cancelled = world.enqueue("/a", call()).await;
    let (second, third) = (tokio::spawn(call()), tokio::spawn(call()));
    assert_err!(mutex.try_lock(&owner).await, Error::Busy { .. });
    assert_err!(mutex.lock_timeout(&owner, Duration::from_millis(300)).await, Error::Busy { .. });
    assert_eq!(world.queue("/a").await.len(), 2);
    cancelled.abort();
    drop(holder);
    let (second, third) = (granted(second).await, granted(third).await);
    assert_eq!(second.token(), third.token());
}

#[tokio::test]
async fn with_lock_reenters_inside_itself_but_not_in_a_spawned_task() {
    let world = World::new().await;
    let locker = world.locker().await;
    let mutex = locker.reentrant_mutex("/a").unwrap();
    let outer = mutex.with_lock(async |hold| {
        let inner = locker.reentrant_mutex("/a").unwrap().with_lock(async |inner| inner.token()).await;
        assert_eq!(inner, Ok(hold.token()));
        let spawned = mutex.clone();
        tokio::spawn(async move { spawned.with_lock_timeout(Duration::ZERO, |_| async {}).await }).await.unwrap()
    });
    assert_err!(soon(outer).await.unwrap(), Error::Busy { .. });
}

#[tokio::test]
async fn branches_on_one_thread_exclude_each_other_even_inside_another_lock() {
    let world = World::new().await;
    let locker = world.locker().await;
    let (outer, inner) = (locker.reentrant_mutex("/outer").unwrap(), locker.reentrant_mutex("/inner").unwrap());
    let inside = Cell::new(false);
    let branch = async || {
        let body = inner.with_lock(async |hold| {
            assert!(!inside.replace(true));
            settle().await;
            inside.set(false);
            hold.token()
        });
        body.await.unwrap()
    };
    let both = async || {
        let (a, b) = tokio::join!(branch(), branch());
        assert_ne!(a, b);
    };
    soon(both()).await;
    soon(outer.with_lock(|_| both())).await.unwrap();
}

#[tokio::test]
async fn any_other_wait_for_an_enclosing_lock_is_an_error() {
    let world = World::new().await;
    let locker = world.locker().await;
    let (plain, reentrant) = (locker.mutex("/a").unwrap(), locker.reentrant_mutex("/a").unwrap());
    let nested = async || {
        assert_err!(plain.lock().await, Error::Deadlock { .. });
        assert_err!(plain.with_lock(|_| async {}).await, Error::Deadlock { .. });
        assert_err!(reentrant.lock_timeout(&Owner::new(), DEADLINE).await, Error::Deadlock { .. });
        assert_err!(locker.multi_lock(["/b", "/a"]).unwrap().lock().await, Error::Deadlock { .. });
    };
    soon(plain.with_lock(|_| nested())).await.unwrap();
    soon(reentrant.with_lock(|_| nested())).await.unwrap();
}
