//! Exclusion, order and tokens, with nothing going wrong.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use zklock::{DistributedLock, Error, Guard, Hold, Locker, LossReason};

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_crowd_of_sessions_and_tasks_never_overlaps_and_its_tokens_grow() {
    let world = World::new().await;
    let lockers = [world.locker().await, world.locker().await, world.locker().await];
    let (inside, tokens) = (Arc::new(AtomicBool::new(false)), Arc::new(Mutex::new(Vec::new())));
    let tasks = (0..12).map(|task| {
        let (mutex, inside, tokens) = (lockers[task % 3].mutex("/a").unwrap(), inside.clone(), tokens.clone());
        tokio::spawn(async move {
            for _ in 0..50 {
                let guard = mutex.lock().await.unwrap();
                assert!(!inside.swap(true, Ordering::SeqCst));
                tokens.lock().push(guard.token());
                tokio::task::yield_now().await;
                inside.store(false, Ordering::SeqCst);
            }
        })
    });
    soon(join_all(tasks)).await.into_iter().for_each(Result::unwrap);
    assert_eq!(tokens.lock().len(), 600);
    assert!(tokens.lock().is_sorted_by(|a, b| a < b));
    world.queue_of("/a", 0).await;
    until("no watches", async || world.watched().is_empty()).await;
}

#[tokio::test]
async fn grants_follow_the_queue_across_sessions_and_tasks() {
    let world = World::new().await;
    let lockers = [world.locker().await, world.locker().await];
    let mut holder = lock(&lockers[0], "/a").await;
    let mut waiters = Vec::new();
    for session in [1, 0, 0, 1, 1, 0, 1] {
        waiters.push(world.waiter(&lockers[session], "/a").await);
    }
    let queue = world.queue("/a").await;
    for (waiter, node) in waiters.into_iter().zip(&queue[1..]) {
        assert!(!waiter.is_finished());
        drop(holder);
        holder = granted(waiter).await;
        assert_eq!(holder.node_path(), node);
    }
}

#[tokio::test]
async fn the_node_has_curators_name_the_identity_and_the_token_as_its_czxid() {
    let world = World::new().await;
    let locker = world.locker_with(Locker::builder().identity("billing-3")).await;
    let guard = lock(&locker, "/a/b").await;
    let (id, number) = guard.node_path().strip_prefix("/a/b/_c_").unwrap().split_at(36);
    assert_eq!((id.matches('-').count(), number), (4, "-lock-0000000000"));
    let (data, stat) = world.raw.get_data(guard.node_path()).await.unwrap();
    assert_eq!((data.as_slice(), stat.czxid), (&b"billing-3"[..], guard.token().get()));
    assert_eq!(Some(stat.ephemeral_owner), locker.session_id());

    let default = lock(&world.locker().await, "/c").await;
    let (data, _) = world.raw.get_data(default.node_path()).await.unwrap();
    assert!(String::from_utf8(data).unwrap().ends_with(&format!(":{}", std::process::id())));
}

#[tokio::test]
async fn a_taken_lock_is_busy_for_a_try_a_zero_timeout_and_a_timeout() {
    let world = World::new().await;
    let (ours, theirs) = (world.locker().await, world.locker().await);
    let guard = lock(&ours, "/a").await;
    for locker in [&ours, &theirs] {
        let mutex = locker.mutex("/a").unwrap();
        assert_err!(mutex.try_lock().await, Error::Busy { path, .. } if path == "/a");
        assert_err!(mutex.lock_timeout(Duration::ZERO).await, Error::Busy { .. });
        assert_err!(mutex.lock_timeout(Duration::from_secs(1)).await, Error::Busy { .. });
        assert_err!(mutex.with_lock_timeout(Duration::from_secs(1), |_| async {}).await, Error::Busy { .. });
        world.queue_of("/a", 1).await;
    }
    guard.unlock().await.unwrap();
    theirs.mutex("/a").unwrap().try_lock().await.unwrap().unlock().await.unwrap();
    ours.mutex("/a").unwrap().lock_timeout(Duration::MAX).await.unwrap().unlock().await.unwrap();
}

#[tokio::test]
async fn a_try_right_after_a_drop_finds_the_lock_free() {
    let world = World::new().await;
    let mutex = world.locker().await.mutex("/a").unwrap();
    for _ in 0..200 {
        drop(mutex.try_lock().await.unwrap());
    }
}

#[tokio::test]
async fn a_try_behind_a_patient_waiter_is_busy() {
    let world = World::new().await;
    let (holder, locker) = (lock(&world.locker().await, "/a").await, world.locker().await);
    let waiter = world.waiter(&locker, "/a").await;
    assert_err!(locker.mutex("/a").unwrap().try_lock().await, Error::Busy { .. });
    drop(holder);
    granted(waiter).await.check().unwrap();
}

#[tokio::test]
async fn a_release_ends_every_view_and_may_come_from_any_thread() {
    fn sendable<T: Send + Sync + 'static>() {}
    sendable::<(Guard, Hold, Locker, Error, zklock::blocking::Guard)>();
    fn unwind_safe<T: std::panic::UnwindSafe + std::panic::RefUnwindSafe>() {}
    unwind_safe::<(Hold, Error)>();

    let world = World::new().await;
    let guard = lock(&world.locker().await, "/a").await;
    let hold = guard.hold();
    assert!((NORMAL / 8..=NORMAL / 2).contains(&hold.valid_for()));
    std::thread::spawn(move || drop(guard)).join().unwrap();
    assert_err!(hold.check(), Error::Lost { reason: LossReason::Released, .. });
    assert_eq!((hold.lost().await, hold.valid_for()), (LossReason::Released, Duration::ZERO));
    world.queue_of("/a", 0).await;
}

#[tokio::test]
async fn it_works_as_a_trait_object() {
    let world = World::new().await;
    let lock: Arc<dyn DistributedLock> = Arc::new(world.locker().await.mutex("/a").unwrap());
    let nested =
        tokio::spawn(async move { lock.with_lock(|_| async { (lock.try_lock().await, lock.lock().await) }).await });
    let (tried, waited) = soon(nested).await.unwrap().unwrap();
    assert_err!(tried, Error::Busy { .. });
    assert_err!(waited, Error::Deadlock { .. });
}
