//! Several locks as one.

use std::time::Duration;

use zklock::{Error, Locker, LossReason, Owner};

use crate::support::*;

#[tokio::test]
async fn opposite_orders_do_not_deadlock_and_each_path_has_growing_tokens() {
    let world = World::new().await;
    let tokens = std::cell::RefCell::new(Vec::new());
    let race = async |locker: Locker, paths: &[&str]| {
        for _ in 0..50 {
            let guard = locker.multi_lock(paths).unwrap().lock().await.unwrap();
            tokens.borrow_mut().push((guard.token_for("/a").unwrap(), guard.token_for("/b").unwrap()));
            assert_eq!(guard.token_for("/c"), None);
        }
    };
    let (first, second) = (world.locker().await, world.locker().await);
    soon(async { tokio::join!(race(first, &["/a", "/b"]), race(second, &["/b", "/a", "/b"])) }).await;
    assert!(tokens.borrow().is_sorted_by(|old, new| old.0 < new.0 && old.1 < new.1));
}

#[tokio::test]
async fn a_call_that_fails_times_out_or_is_cancelled_half_way_rolls_back() {
    let world = World::new().await;
    let _holder = lock(&world.locker().await, "/b").await;
    let multi = world.locker().await.multi_lock(["/a", "/b", "/c"]).unwrap();
    assert_err!(multi.try_lock().await, Error::Busy { .. });
    world.queue_of("/a", 0).await;
    assert_err!(multi.lock_timeout(Duration::from_secs(2)).await, Error::Busy { .. });
    world.queue_of("/a", 0).await;
    world.queue_of("/b", 1).await;
    let cancelled = multi.clone();
    let waiter = world.enqueue("/b", async move { cancelled.lock().await }).await;
    world.queue_of("/a", 1).await;
    waiter.abort();
    world.queue_of("/a", 0).await;
    world.queue_of("/b", 1).await;
    world.queue_of("/c", 0).await;
}

#[tokio::test]
async fn a_part_lost_while_waiting_is_taken_again_and_one_lost_later_ends_the_hold() {
    let world = World::new().await;
    let holder = lock(&world.locker().await, "/b").await;
    let multi = world.locker().await.multi_lock(["/a", "/b"]).unwrap();
    let waiter = world.enqueue("/b", async move { multi.lock().await }).await;
    // The paths are asked for at once, and "/a" needs a locker node first, so its node can come second.
    let early = world.queue_of("/a", 1).await.remove(0);
    world.until_watched(&early).await;
    world.delete(&early).await;
    drop(holder);
    let guard = granted(waiter).await;
    assert_eq!(world.queue("/a").await, [guard.node_path()]);

    world.delete(&world.queue("/b").await[0]).await;
    assert_eq!(soon(guard.lost()).await, LossReason::NodeDeleted);
    drop(guard);
    world.queue_of("/a", 0).await;
}

#[tokio::test]
async fn its_parts_can_be_reentered_with_their_own_tokens() {
    let world = World::new().await;
    let locker = world.locker().await;
    assert_err!(locker.multi_lock([""; 0]), Error::InvalidInput { .. });
    let (multi, part) = (locker.multi_lock(["/a", "/b"]).unwrap(), locker.reentrant_mutex("/b").unwrap());
    let tokens =
        multi.with_lock(async |hold| (hold.token_for("/b"), part.with_lock(async |part| part.token()).await.ok()));
    let (outer, inner) = soon(tokens).await.unwrap();
    assert_eq!(outer.unwrap(), inner.unwrap());
}

#[tokio::test]
async fn a_reentrant_one_counts_each_path_and_rolls_back_only_what_it_took() {
    let world = World::new().await;
    let ((locker, proxy), owner) = (world.proxied(QUIET).await, Owner::new());
    let multi = |paths: &[&str]| locker.reentrant_multi_lock(paths).unwrap();
    let part = locker.reentrant_mutex("/b").unwrap().lock(&owner).await.unwrap();
    let outer = soon(multi(&["/b", "/a"]).lock(&owner)).await.unwrap();
    assert_eq!(outer.token_for("/b"), Some(part.token()));
    proxy.clear();
    let inner = multi(&["/a", "/b"]).try_lock(&owner).await.unwrap();
    assert_eq!((inner.token_for("/a"), ops(&proxy)), (outer.token_for("/a"), vec![]));
    assert_err!(multi(&["/a", "/b"]).try_lock(&Owner::new()).await, Error::Busy { .. });

    let _taken = lock(&world.locker().await, "/d").await;
    assert_err!(multi(&["/a", "/c", "/d"]).try_lock(&owner).await, Error::Busy { .. });
    world.queue_of("/c", 0).await;
    outer.unlock().await.unwrap();
    inner.check().unwrap();
    inner.unlock().await.unwrap();
    world.queue_of("/a", 0).await;
    assert_eq!(world.queue("/b").await, [part.node_path()]);

    world.delete(part.node_path()).await;
    soon(part.lost()).await;
    assert_err!(soon(multi(&["/a", "/b"]).lock(&owner)).await, Error::Lost { .. });
    world.queue_of("/a", 0).await;
}

#[tokio::test]
async fn a_reentrant_one_nests_in_with_lock_either_way() {
    let world = World::new().await;
    let locker = world.locker().await;
    let (multi, part) = (locker.reentrant_multi_lock(["/a", "/b"]).unwrap(), locker.reentrant_mutex("/a").unwrap());
    let innermost = async |_| part.with_lock(async |hold| hold.token()).await.unwrap();
    let middle = async |_| multi.with_lock(innermost).await.unwrap();
    let tokens = part.with_lock(async |hold| (hold.token(), multi.with_lock(middle).await.unwrap()));
    let (outer, inner) = soon(tokens).await.unwrap();
    assert_eq!(outer, inner);
    assert!(world.queue("/a").await.is_empty() && world.queue("/b").await.is_empty());
}

#[tokio::test]
async fn a_hold_lists_its_paths_and_has_a_token_for_each() {
    let locker = World::new().await.locker().await;
    let guards = [
        (locker.multi_lock(["/b", "/a"]).unwrap().lock().await, vec!["/a", "/b"]),
        (locker.multi_lock(["/c"]).unwrap().lock().await, vec!["/c"]),
        (locker.semaphore("/d", 2).unwrap().permits(2).unwrap().lock().await, vec!["/d"]),
        (locker.mutex("/e").unwrap().cached(QUIET).lock().await, vec!["/e"]),
    ];
    for (guard, paths) in guards {
        let guard = guard.unwrap();
        assert_eq!(Vec::from_iter(guard.paths()), paths);
        assert!(guard.paths().all(|path| guard.token_for(path).is_some()));
    }
}

#[tokio::test]
async fn its_errors_name_all_its_paths() {
    let world = World::new().await;
    let (locker, paths) = (world.locker().await, ["/c", "/a", "/b"]);
    let names_all = |error: Error| match &error {
        Error::Busy { path, other_paths, .. } | Error::Lost { path, other_paths, .. } => {
            assert!(path == "/a" && **other_paths == ["/b", "/c"], "{error:?}");
            assert!(error.to_string().starts_with("lock \"/a\" and 2 more is "), "{error}");
        }
        other => panic!("{other}"),
    };
    let holder = lock(&world.locker().await, "/b").await;
    names_all(locker.multi_lock(paths).unwrap().try_lock().await.unwrap_err());
    names_all(locker.reentrant_multi_lock(paths).unwrap().try_lock(&Owner::new()).await.unwrap_err());
    drop(holder);

    let guard = soon(locker.multi_lock(paths).unwrap().lock()).await.unwrap();
    assert_eq!(guard.token_for(guard.path()), Some(guard.token()));
    assert_err!(locker.start_cooldown(&guard, QUIET).await, Error::InvalidInput { .. });
    world.delete(&world.queue("/c").await[0]).await;
    soon(guard.lost()).await;
    names_all(guard.check().unwrap_err());
}
