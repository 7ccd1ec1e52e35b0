//! Who counts as the holder, for async code.

use std::cell::Cell;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::sync::oneshot;
use zklock::{Dialect, Error, Locker, LossReason, Owner, RecipeKind, ReentrantMutex};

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

/// Whether a `with_lock` here re-enters. Somebody must hold the lock.
async fn is_inside(mutex: ReentrantMutex) -> bool {
    match mutex.with_lock_timeout(Duration::ZERO, |_| async {}).await {
        Err(Error::Busy { .. }) => false,
        outcome => outcome.map(|()| true).unwrap(),
    }
}

#[tokio::test]
async fn tasks_that_a_runtime_runs_inside_a_blocking_body_are_outside() {
    let world = World::new().await;
    let locker = world.locker().await;
    let mutex = locker.reentrant_mutex("/a").unwrap();
    let threaded = zklock::blocking::Locker::from(locker).mutex("/a").unwrap();
    let test = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let waiters = [(); 2].map(|()| {
            let mutex = mutex.clone();
            runtime.spawn(async move { mutex.with_lock(async |hold| hold.token()).await.unwrap() })
        });
        let first = threaded.with_lock(|hold| {
            assert!(runtime.block_on(is_inside(mutex.clone())));
            assert!(!runtime.block_on(runtime.spawn(is_inside(mutex.clone()))).unwrap());
            // A task that parks the holder's thread could never be served.
            let parking = threaded.clone();
            assert_err!(
                runtime.block_on(runtime.spawn(async move { parking.lock() })).unwrap(),
                Error::Deadlock { .. }
            );
            hold.token()
        });
        let [second, third] = waiters.map(|waiter| runtime.block_on(waiter).unwrap());
        assert!(first.unwrap() < second.min(third) && second != third);
    };
    let (plain_thread, pool_thread) = (test.clone(), test);
    soon(tokio::task::spawn_blocking(|| std::thread::spawn(plain_thread).join().unwrap())).await.unwrap();
    soon(tokio::task::spawn_blocking(pool_thread)).await.unwrap();
}

#[tokio::test]
async fn tasks_of_a_local_set_that_a_body_drives_are_outside_and_its_branches_inside() {
    let world = World::new().await;
    let mutex = world.locker().await.reentrant_mutex("/a").unwrap();
    let body = mutex.with_lock(async |_| {
        let tasks = tokio::task::LocalSet::new();
        assert!(!tasks.run_until(tasks.spawn_local(is_inside(mutex.clone()))).await.unwrap());
        assert!(tasks.run_until(is_inside(mutex.clone())).await);
        assert_eq!(join_all((0..100).map(|_| is_inside(mutex.clone()))).await, [true; 100]);
    });
    soon(body).await.unwrap();
}

#[tokio::test]
async fn a_call_that_moves_to_another_task_takes_only_its_own_lock_along() {
    let world = World::new().await;
    let locker = world.locker().await;
    let (outer, inner) = (locker.reentrant_mutex("/outer").unwrap(), locker.reentrant_mutex("/inner").unwrap());
    let ((started, has_started), (go_on, may_go_on)) = (oneshot::channel(), oneshot::channel());
    let left_behind = outer.clone();
    let mut call = Box::pin(async move {
        let body = async |_| {
            started.send(()).unwrap();
            may_go_on.await.unwrap();
            (is_inside(left_behind).await, is_inside(inner.clone()).await)
        };
        inner.with_lock(body).await
    });
    let body = outer.with_lock(async |_| {
        tokio::select! {
            _ = &mut call => unreachable!(),
            _ = has_started => go_on.send(()).unwrap(),
        }
        tokio::spawn(call).await.unwrap()
    });
    assert_eq!(soon(body).await, Ok(Ok((false, true))));
}

#[tokio::test]
async fn the_destructors_of_a_cancelled_body_are_inside() {
    let world = World::new().await;
    let mutex = world.locker().await.reentrant_mutex("/a").unwrap();
    let (inside, (started, has_started)) = (Cell::new(None), oneshot::channel());
    let body = mutex.with_lock(async |_| {
        scopeguard::defer!(inside.set(is_inside(mutex.clone()).now_or_never()));
        started.send(()).unwrap();
        std::future::pending::<()>().await
    });
    tokio::select! {
        _ = body => unreachable!(),
        _ = soon(has_started) => {}
    }
    assert_eq!(inside.get(), Some(true));
}

#[tokio::test]
async fn an_owner_or_a_thread_cannot_reenter_through_another_recipe() {
    let world = World::new().await;
    let (locker, owner) = (world.locker().await, Owner::new());
    let (mutex, rwlock) = (locker.reentrant_mutex("/a").unwrap(), locker.rwlock("/a").unwrap());
    for side in [rwlock.read(), rwlock.write()] {
        let guard = mutex.lock(&owner).await.unwrap();
        assert_err!(soon(side.lock(&owner)).await, Error::WrongRecipe { recipe: RecipeKind::Mutex, .. });
        assert_eq!((side.hold_count(&owner), world.queue("/a").await.len()), (0, 1));
        guard.unlock().await.unwrap();
        let guard = side.lock(&owner).await.unwrap();
        assert_err!(soon(mutex.lock(&owner)).await, Error::WrongRecipe { recipe: RecipeKind::ReadWrite, .. });
        guard.unlock().await.unwrap();
    }

    let locker = zklock::blocking::Locker::from(locker);
    let (mutex, rwlock) = (locker.reentrant_mutex("/a").unwrap(), locker.rwlock("/a").unwrap());
    for side in [rwlock.read(), rwlock.write()] {
        let under_mutex = mutex.with_lock(|_| (side.lock(), side.is_held_by_current_thread())).unwrap();
        assert!(matches!(under_mutex, (Err(Error::WrongRecipe { .. }), false)), "{under_mutex:?}");
        drop(under_mutex);
        assert_err!(side.with_lock(|_| mutex.acquire()).unwrap(), Error::WrongRecipe { .. });
    }
}

#[tokio::test]
async fn a_body_reenters_only_through_recipes_that_share_its_nodes() {
    let world = World::new().await;
    for (dialect, path, share) in [(Dialect::Curator, "/curator", false), (Dialect::Kazoo, "/kazoo", true)] {
        let locker = world.locker_with(Locker::builder().dialect(dialect)).await;
        let (mutex, rwlock) = (locker.reentrant_mutex(path).unwrap(), locker.rwlock(path).unwrap());
        let entered = |outcome| match outcome {
            Err(Error::WrongRecipe { .. }) => false,
            outcome => outcome.map(|()| true).unwrap(),
        };
        let ways_in = async |_| {
            let (read, write) = (rwlock.read().with_lock(async |_| ()), rwlock.write().with_lock(async |_| ()));
            [mutex.with_lock(async |_| ()).await, read.await, write.await].map(entered)
        };
        let (election, multi) = (locker.election(path).unwrap(), locker.multi_lock([path, "/b"]).unwrap());
        assert_eq!(soon(mutex.with_lock(ways_in)).await, Ok([true, share, share]));
        assert_eq!(soon(multi.with_lock(ways_in)).await, Ok([true, share, share]));
        assert_eq!(soon(rwlock.write().with_lock(ways_in)).await, Ok([share, true, true]));
        assert_eq!(soon(election.lead(ways_in)).await, Ok([share; 3]));
        assert_eq!(soon(election.selector_mode().lead(ways_in)).await, Ok([true, share, share]));
        assert_eq!(soon(locker.semaphore(path, 1).unwrap().with_lock(ways_in)).await, Ok([false; 3]));
    }
}

#[tokio::test]
async fn with_lock_as_lets_both_forms_reenter() {
    let world = World::new().await;
    let (mutex, owner) = (world.locker().await.reentrant_mutex("/a").unwrap(), Owner::new());
    let outer = mutex.lock(&owner).await.unwrap();
    let both = async |_| {
        (mutex.with_lock(async |hold| hold.token()).await, mutex.lock(&owner).await.map(|guard| guard.token()))
    };
    assert_eq!(soon(mutex.with_lock_as(&owner, both)).await, Ok((Ok(outer.token()), Ok(outer.token()))));
    assert_eq!(mutex.participants().await.unwrap()[0].token, outer.token());
    outer.unlock().await.unwrap();

    let (first, second) = soon(mutex.with_lock_as(&owner, both)).await.unwrap();
    assert_eq!(first.unwrap(), second.unwrap());
    assert_eq!(mutex.participants().await, Ok(Vec::new()));
}

#[tokio::test]
async fn an_owner_that_waits_for_the_enclosing_with_lock_is_not_waited_for() {
    let world = World::new().await;
    let (mutex, owner) = (world.locker().await.reentrant_mutex("/a").unwrap(), Owner::new());
    let body = async |_| {
        let (theirs, same) = (mutex.clone(), owner.clone());
        let _waiter = world.enqueue("/a", async move { theirs.lock(&same).await }).await;
        mutex.lock(&owner).await
    };
    assert_err!(soon(mutex.with_lock(body)).await.unwrap(), zklock::Error::Deadlock { .. });
}
