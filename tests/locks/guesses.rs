//! What is asked for on the guess that it is free: a multi-lock's paths, a permit, and a container.

use std::collections::HashSet;
use std::time::Duration;

use zklock::{Error, Locker};
use zklock_testcontainers::{Cut, Op};
use zookeeper_client as zk;

use crate::support::*;

const DELAY: Duration = Duration::from_millis(400);

#[tokio::test]
async fn a_free_multi_lock_takes_one_round_trip_and_has_a_token_per_path() {
    let world = World::new().await;
    world.used_locker_nodes(32).await;
    let paths = Vec::from_iter((0..32).map(|index| format!("/locks/k{index}")));
    let (locker, proxy) = world.proxied(QUIET).await;
    proxy.delay(DELAY);
    proxy.clear();
    let guard = soon(locker.multi_lock(&paths).unwrap().lock()).await.unwrap();
    assert_eq!(proxy.round_trips(), 1);
    assert_eq!(HashSet::<_>::from_iter(paths.iter().map(|path| guard.token_for(path).unwrap())).len(), 32);
    guard.unlock().await.unwrap();
    assert_eq!(proxy.round_trips(), 2);
}

#[tokio::test]
async fn a_multi_lock_keeps_its_place_at_the_first_taken_path_and_nothing_after_it() {
    let world = World::new().await;
    world.used_locker_nodes(4).await;
    let [a, b, c, d] = [0, 1, 2, 3].map(|index| format!("/locks/k{index}"));
    let (other, (locker, proxy)) = (world.locker().await, world.proxied(QUIET).await);
    let (at_b, at_d) = (lock(&other, &b).await, lock(&other, &d).await);
    proxy.delay(DELAY);
    let multi = locker.multi_lock([&a, &b, &c, &d]).unwrap();
    let waiter = world.enqueue(&d, async move { multi.lock().await }).await;
    let behind = world.waiter(&other, &b).await;
    for (path, length) in [(&c, 0), (&d, 1), (&a, 1), (&b, 3)] {
        world.queue_of(path, length).await;
    }
    drop((at_b, at_d));
    let guard = granted(waiter).await;
    assert!(!behind.is_finished());
    drop(guard);
    granted(behind).await.check().unwrap();
}

#[tokio::test]
async fn a_failed_try_of_a_multi_lock_has_left_nothing_when_it_returns() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let _holder = lock(&world.locker().await, "/b").await;
    proxy.delay(DELAY / 8);
    assert_err!(locker.multi_lock(["/a", "/b", "/c"]).unwrap().try_lock().await, Error::Busy { .. });
    assert_eq!(
        [world.queue("/a").await.len(), world.queue("/b").await.len(), world.queue("/c").await.len()],
        [0, 1, 0]
    );
}

#[tokio::test]
async fn a_free_permit_takes_one_round_trip_and_a_later_transaction_than_the_turnstile() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let semaphore = locker.semaphore("/s", 2).unwrap();
    semaphore.lock().await.unwrap().unlock().await.unwrap();
    catch_up(&locker).await;
    proxy.delay(DELAY);
    proxy.clear();
    let _guard = soon(semaphore.lock()).await.unwrap();
    assert_eq!(proxy.round_trips(), 1);
    let creates = proxy.requests().into_iter().filter(|sent| sent.op == Op::Create);
    assert_eq!(Vec::from_iter(creates.map(|sent| sent.path.unwrap().contains("/leases/"))), [false, true]);
}

#[tokio::test]
async fn a_permit_is_given_back_while_someone_else_is_first_in_the_turnstile() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let semaphore = locker.semaphore("/s", 2).unwrap();
    semaphore.lock().await.unwrap().unlock().await.unwrap();
    let first = lock(&world.locker().await, "/s/locks").await;
    catch_up(&locker).await;
    proxy.delay(DELAY);
    let waiter = world.enqueue("/s/leases", async move { semaphore.lock().await }).await;
    world.queue_of("/s/leases", 0).await;
    catch_up(&locker).await;
    assert!(!waiter.is_finished());
    drop(first);
    granted(waiter).await.check().unwrap();
}

/// The server reaps only a container that has had a child.
#[tokio::test]
async fn a_container_made_on_a_guess_gets_its_child_even_if_the_caller_has_gone() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied_with(Locker::builder().container_parents(true).session_timeout(NORMAL)).await;
    world.create("/new", b"", zk::CreateMode::Container).await;
    let (trap, mutex) = (proxy.drop_request(Op::Create, Cut::Reset), locker.mutex("/new").unwrap());
    tokio::select! {
        _ = mutex.lock() => panic!("granted through a cut"),
        () = until("the loss", async || trap.sprung()) => proxy.heal(),
    }
    let used = async || world.raw.check_stat("/new").await.unwrap().is_none_or(|stat| stat.cversion == 2);
    until("a child to come and go", used).await;
}

#[tokio::test]
async fn one_of_several_simultaneous_tries_gets_a_multi_lock() {
    let world = World::new().await;
    world.used_locker_nodes(3).await;
    let lockers = futures_util::future::join_all((0..4).map(|_| world.locker())).await;
    let locks = Vec::from_iter(
        lockers.iter().map(|locker| locker.multi_lock(["/locks/k0", "/locks/k1", "/locks/k2"]).unwrap()),
    );
    for _ in 0..50 {
        let tries = soon(futures_util::future::join_all(locks.iter().map(|lock| lock.try_lock()))).await;
        let [winner] = <[_; 1]>::try_from(Vec::from_iter(tries.into_iter().flatten())).unwrap();
        winner.unlock().await.unwrap();
    }
}

#[tokio::test]
async fn the_guesses_of_many_waiters_do_not_use_up_their_locker() {
    let world = World::new().await;
    let paths = Vec::from_iter((10..30).map(|key| format!("/{}{key}", "k".repeat(900))));
    let holder = lock(&world.locker().await, &paths[0]).await;
    let wide = world.locker().await.multi_lock(&paths).unwrap();
    tokio::select! {
        outcome = futures_util::future::try_join_all((0..120).map(|_| wide.lock())) => panic!("{outcome:?}"),
        _ = world.queue_of(&paths[0], 121) => holder.check().unwrap(),
    }
}

#[tokio::test]
async fn a_permit_that_was_made_before_its_turnstile_does_not_stay_to_look_like_a_holder() {
    let world = World::new().await;
    let semaphore = world.locker().await.semaphore("/s", 1).unwrap();
    let _holder = semaphore.lock().await.unwrap();
    world.queue_of("/s/locks", 0).await;
    world.delete("/s/locks").await;
    let other = world.locker().await;
    let theirs = other.semaphore("/s", 1).unwrap();
    let _waiter = world.enqueue("/s/locks", async move { theirs.lock().await }).await;
    catch_up_by(&other, 6).await;
    let holds = async || Vec::from_iter(semaphore.participants().await.unwrap().iter().map(|one| one.holds));
    until("one holder and one waiter", async || holds().await == [true, false]).await;
}
