//! The semaphore and its shared count.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::task::JoinHandle;
use zklock::{DeadlockKind, Error, Guard, Locker, LossReason, Semaphore};
use zklock_testcontainers::{Cut, Op};
use zookeeper_client::CreateMode::Persistent;

use crate::support::*;

async fn queue_at(world: &World<'_>, semaphore: &Semaphore, permits: usize) -> JoinHandle<Result<Guard, Error>> {
    let semaphore = semaphore.permits(permits).unwrap();
    world.enqueue("/s/locks", async move { semaphore.lock().await }).await
}

async fn semaphore(world: &World<'_>, limit: usize) -> Semaphore {
    world.locker().await.semaphore("/s", limit).unwrap()
}

#[tokio::test]
async fn simultaneous_tries_get_exactly_the_permits_there_are() {
    let world = World::new().await;
    let semaphores = [semaphore(&world, 4).await, semaphore(&world, 4).await];
    let tries = soon(join_all((0..7).map(|index| semaphores[index % 2].try_lock()))).await;
    assert_eq!(tries.iter().filter(|outcome| outcome.is_ok()).count(), 4);
    assert_eq!(tries.iter().filter(|outcome| matches!(outcome, Err(Error::Busy { .. }))).count(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn callers_that_each_want_most_permits_neither_deadlock_nor_exceed_the_limit() {
    let world = World::new().await;
    let semaphores = [semaphore(&world, 5).await, semaphore(&world, 5).await];
    let taken = Arc::new(AtomicUsize::new(0));
    let tasks = [3, 4, 3, 1, 2, 5].into_iter().enumerate().map(|(index, permits)| {
        let (semaphore, taken) = (semaphores[index % 2].permits(permits).unwrap(), taken.clone());
        tokio::spawn(async move {
            for _ in 0..20 {
                let body = semaphore.with_lock(|_| async {
                    assert!(taken.fetch_add(permits, Ordering::SeqCst) + permits <= 5);
                    tokio::time::sleep(Duration::from_millis(2)).await;
                    taken.fetch_sub(permits, Ordering::SeqCst);
                });
                body.await.unwrap();
            }
        })
    });
    soon(join_all(tasks)).await.into_iter().for_each(Result::unwrap);
}

#[tokio::test]
async fn cancelling_after_each_request_leaves_every_permit_available() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let all = locker.semaphore("/s", 2).unwrap().permits(2).unwrap();
    let holder = semaphore(&world, 2).await.lock().await.unwrap();
    proxy.delay(Duration::from_millis(40));
    for requests in 1..=7 {
        proxy.clear();
        tokio::select! {
            outcome = all.lock() => panic!("{outcome:?}"),
            () = until("the request", async || ops(&proxy).len() >= requests) => {}
        }
        catch_up(&locker).await;
        world.queue_of("/s/locks", 0).await;
        world.queue_of("/s/leases", 1).await;
    }
    holder.unlock().await.unwrap();
    all.lock_timeout(DEADLINE).await.unwrap().check().unwrap();
}

#[tokio::test]
async fn a_lost_reply_or_an_expiry_while_waiting_costs_no_permit() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(NORMAL).await;
    let holder = semaphore(&world, 2).await.lock().await.unwrap();
    world.queue_of("/s/locks", 0).await;
    let trap = proxy.swallow_reply(Op::Create, Cut::Reset);
    let waiter = queue_at(&world, &locker.semaphore("/s", 2).unwrap(), 2).await;
    until("the cut", async || trap.sprung()).await;
    proxy.heal();
    let before = world.queue_of("/s/leases", 3).await;
    proxy.expire_sessions().unwrap();
    until("new leases", async || world.queue("/s/leases").await.get(2).is_some_and(|last| *last != before[2])).await;
    drop(holder);
    granted(waiter).await.unlock().await.unwrap();
    assert_eq!((world.queue("/s/leases").await.len(), world.queue("/s/locks").await.len()), (0, 0));
}

#[tokio::test]
async fn leases_whose_replies_are_lost_are_all_granted_in_whatever_order_they_are_found() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(NORMAL).await;
    let all = locker.semaphore("/s", 300).unwrap();
    all.lock().await.unwrap().unlock().await.unwrap();
    let gate = lock(&world.locker().await, "/s/locks").await;
    let waiter = queue_at(&world, &all, 300).await;
    world.until_watched(&world.queue("/s/locks").await[1]).await;
    let trap = proxy.swallow_reply(Op::Create, Cut::Reset);
    drop(gate);
    until("the cut", async || trap.sprung()).await;
    proxy.heal();
    let _guard = granted(waiter).await;
    world.queue_of("/s/leases", 300).await;
}

#[tokio::test]
async fn several_permits_are_lost_with_any_one() {
    let world = World::new().await;
    let guard = semaphore(&world, 3).await.permits(3).unwrap().lock().await.unwrap();
    world.delete(&world.queue("/s/leases").await[2]).await;
    assert_eq!(soon(guard.lost()).await, LossReason::NodeDeleted);
}

#[tokio::test]
async fn a_shared_limit_is_followed_live() {
    let world = World::new().await;
    let locker = world.locker().await;
    let semaphore = locker.semaphore_with_count("/s", &locker.shared_count("/limits/s", 1).unwrap()).unwrap();
    let first = semaphore.lock().await.unwrap();
    assert_eq!(world.raw.get_data("/limits/s").await.unwrap().0, [0, 0, 0, 1]);
    world.queue_of("/s/locks", 0).await;
    let second = queue_at(&world, &semaphore, 1).await;
    catch_up_by(&locker, 6).await;
    assert!(!second.is_finished());

    let count = world.locker().await.shared_count("/limits/s", 9).unwrap();
    count.set(2).await.unwrap();
    let second = granted(second).await;
    count.set(-1).await.unwrap();
    first.unlock().await.and(second.unlock().await).unwrap();
    assert_err!(semaphore.try_lock().await, Error::Busy { .. });
    assert_eq!(count.get().await, Ok(-1));
}

#[tokio::test]
async fn what_can_never_work_is_refused() {
    let world = World::new().await;
    let locker = world.locker().await;
    assert_err!(locker.semaphore("/s", 0), Error::InvalidInput { .. });
    let two = locker.semaphore("/s", 2).unwrap();
    assert_err!(two.permits(0), Error::InvalidInput { .. });
    assert_err!(two.permits(3), Error::InvalidInput { .. });
    let third = two.with_lock(|_| two.with_lock(|_| two.lock()));
    assert_err!(soon(third).await.unwrap().unwrap(), Error::Deadlock { cause: DeadlockKind::NestedPermits, .. });
    let endless = locker.semaphore("/e", usize::MAX).unwrap().permits(usize::MAX).unwrap();
    assert_err!(soon(endless.lock()).await, Error::LimitExceeded { .. });

    assert_err!(
        locker.semaphore_with_count("/s", &locker.shared_count("/s/leases", 1).unwrap()),
        Error::InvalidInput { .. }
    );
    world.create("/text", b"three", Persistent).await;
    let text = locker.shared_count("/text", 1).unwrap();
    assert_err!(text.set(1).await, Error::BadData { .. });
    assert_err!(locker.semaphore_with_count("/s", &text).unwrap().lock().await, Error::BadData { .. });
    assert_eq!(world.raw.get_data("/text").await.unwrap().0, b"three");
}

#[tokio::test]
async fn a_crowd_of_tries_is_granted_at_a_few_requests_each() {
    const TRIES: usize = 200;
    let world = World::new().await;
    let proxy = world.server.proxy();
    let servers = proxy.connect_string() + &world.root;
    for lockers in [1, 40] {
        let connect = async |_| {
            let builder = Locker::builder().session_timeout(QUIET).connect_timeout(DEADLINE);
            builder.connect(&servers).await.unwrap().semaphore(&format!("/s{lockers}"), TRIES).unwrap()
        };
        let semaphores = join_all((0..lockers).map(connect)).await;
        proxy.clear();
        let tries = join_all((0..TRIES + 20).map(|index| semaphores[index % lockers].try_lock())).await;
        assert_eq!(tries.iter().filter(|outcome| outcome.is_ok()).count(), TRIES);
        assert_eq!(tries.iter().filter(|outcome| matches!(outcome, Err(Error::Busy { .. }))).count(), 20);
        let sent = ops(&proxy);
        let listings = sent.iter().filter(|op| **op == Op::GetChildren).count();
        assert!(listings < 10 * tries.len() && sent.len() < 35 * tries.len(), "{listings} of {}", sent.len());
    }
}

#[tokio::test]
async fn a_crowd_of_waiters_passes_a_full_semaphore_at_a_few_requests_each() {
    const WAITERS: usize = 200;
    let world = World::new().await;
    let proxy = world.server.proxy();
    let servers = proxy.connect_string() + &world.root;
    for lockers in [1, 40] {
        let connect = async |_| {
            let locker = Locker::builder().session_timeout(QUIET).connect(&servers).await.unwrap();
            locker.semaphore_with_count("/s", &locker.shared_count("/limit", 3).unwrap()).unwrap()
        };
        let semaphores = join_all((0..lockers).map(connect)).await;
        proxy.clear();
        let work = |_| tokio::time::sleep(Duration::from_millis(30));
        let turns = soon(join_all((0..WAITERS).map(|index| semaphores[index % lockers].with_lock(work)))).await;
        turns.into_iter().for_each(Result::unwrap);
        assert!(ops(&proxy).len() < 40 * WAITERS, "{}", ops(&proxy).len());
    }
}
