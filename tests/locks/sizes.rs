//! Calls that are too large for a server or a locker, and those that only just fit.

use std::time::Duration;

use futures_util::future::join_all;
use zklock::{Acl, Error, Locker, LossReason, Owner, Permissions};
use zklock_testcontainers::Op;

use crate::support::*;

/// With it, 450 nodes fill a locker's room.
fn long_path(key: usize) -> String {
    format!("/{key:03900}")
}

#[tokio::test]
async fn a_transaction_counts_with_the_acls_that_the_server_will_store() {
    let world = World::new().await;
    let logins = Locker::builder().session_timeout(QUIET).digest("ann", "pw").digest("bob", "pw");
    let (locker, proxy) = world.proxied_with(logins.acl([Acl::creator(Permissions::ALL)])).await;
    let guard = lock(&locker, "/a").await;
    let creates = |count| (0..count).fold(locker.transaction(&guard), |all, key| all.create(&format!("/{key}"), ""));
    creates(5000).commit().await.unwrap();
    proxy.clear();
    for transaction in [creates(16_000), creates(16_000).with_parents()] {
        assert_err!(transaction.commit().await, Error::InvalidInput { cause, .. } if cause.contains("1000000"));
    }
    assert!(!ops(&proxy).contains(&Op::Multi) && !ops(&proxy).contains(&Op::Sync), "{:?}", ops(&proxy));

    let wide = Locker::builder().digest("u".repeat(40_000), "pw").acl([(); 2].map(|()| Acl::creator(Permissions::ALL)));
    assert_err!(wide.connect_lazy("localhost"), Error::InvalidInput { what, .. } if what == "ACL");
}

#[tokio::test]
async fn what_can_never_fit_is_refused_with_nothing_sent() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let guard = lock(&locker, "/a").await;
    world.until_watched(guard.node_path()).await;
    proxy.clear();
    let is_named = |error: &Error| matches!(error, Error::LimitExceeded { cause, .. } if cause.contains("1800000"));

    let paths = || (0..500).map(long_path);
    assert_err!(locker.multi_lock(paths()).unwrap().try_lock().await, error if is_named(error));
    assert_err!(locker.multi_lock(paths()).unwrap().lock().await, error if is_named(error));
    assert_err!(locker.reentrant_multi_lock(paths()).unwrap().try_lock(&Owner::new()).await, error if is_named(error));
    let shared = locker.semaphore_with_count("/s", &locker.shared_count("/count", 1).unwrap()).unwrap();
    for semaphore in [locker.semaphore("/s", usize::MAX).unwrap(), shared] {
        for count in [30_000, usize::MAX] {
            assert_err!(semaphore.permits(count).unwrap().lock().await, error if is_named(error));
        }
    }
    let writes = (0..100_000).fold(locker.transaction(&guard), |all, key| all.create_or_set(&format!("/{key}"), ""));
    assert_err!(writes.commit().await, Error::InvalidInput { cause, .. } if cause.contains("1000000"));
    assert_eq!(ops(&proxy), []);
    drop(lock(&locker, "/b").await);
}

#[tokio::test]
async fn nodes_on_their_way_out_make_a_caller_wait_and_not_fail() {
    let world = World::new().await;
    let (locker, other, path) = (world.locker().await, world.locker().await, long_path(0));
    let one = other.semaphore(&path, 300).unwrap().lock().await.unwrap();
    // Its first permits are a wrong guess, and are still there when it asks for the next.
    let all = locker.semaphore(&path, 300).unwrap().permits(300).unwrap();
    let waiter = tokio::spawn(async move { all.lock().await });
    let leases = format!("{path}/leases");
    let asked_again = async || world.queue(&leases).await.last().is_some_and(|last| last.ends_with("600"));
    until("the second set of permits", async || waiter.is_finished() || asked_again().await).await;
    drop(one);
    granted(waiter).await.unlock().await.unwrap();
}

#[tokio::test]
async fn dropped_presences_make_a_caller_wait_and_not_fail() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(NORMAL).await;
    let presences = join_all((0..440).map(async |key| locker.presence(&long_path(key), "").await.unwrap())).await;
    proxy.delay(Duration::from_millis(50));
    drop(presences);
    drop(soon(locker.multi_lock((500..600).map(long_path)).unwrap().lock()).await.unwrap());
}

#[tokio::test]
async fn a_lost_transaction_leaves_room_for_its_retry() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let guard = lock(&locker, "/a").await;
    let creates = (0..240).fold(locker.transaction(&guard), |all, key| all.create_ephemeral(&long_path(key), ""));
    proxy.refuse(Op::Multi, -4, 1);
    assert_err!(creates.clone().commit().await, Error::UnknownOutcome { .. });
    world.until_watched(&long_path(239)).await;
    assert_eq!(locker.exists(&long_path(0)).await, Ok(None));
    soon(creates.commit()).await.unwrap();
    // Its nodes count once, so 200 more fit beside them, and 220 do not.
    let many = |count: usize| locker.multi_lock((1000..1000 + count).map(long_path)).unwrap();
    soon(many(200).lock()).await.unwrap().unlock().await.unwrap();
    assert_err!(soon(many(220).lock()).await, Error::LimitExceeded { .. });
}

#[tokio::test]
async fn idle_cached_nodes_make_way_for_a_caller() {
    let world = World::new().await;
    let locker = world.locker().await;
    let cached = |key| locker.mutex(&long_path(key)).unwrap().cached(Duration::from_secs(3600));
    let busy = cached(0).lock().await.unwrap();
    for key in 1..200 {
        cached(key).lock().await.unwrap().unlock().await.unwrap();
    }
    assert_eq!(world.queue(&long_path(199)).await.len(), 1);
    let many = soon(locker.multi_lock((200..600).map(long_path)).unwrap().lock()).await.unwrap();
    world.queue_of(&long_path(199), 0).await;
    assert_eq!(busy.check().and(many.check()), Ok(()));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_that_the_server_hangs_up_on_is_named_and_harms_no_other() {
    let server = server_builder().property("jute.maxbuffer", 20_000).start().unwrap();
    let world = World::on(&server).await;
    let (locker, proxy) = world.proxied(DEADLINE).await;
    let (held, large) = (lock(&locker, "/held").await, vec![b'x'; 30_000]);
    let is_named = |error: &Error| error.to_string().contains("jute.maxbuffer");

    let mutex = locker.mutex("/a").unwrap().with_data(&*large).unwrap();
    let neighbour = async {
        loop {
            lock(&locker, "/b").await.unlock().await.unwrap();
        }
    };
    tokio::select! {
        outcome = soon(mutex.lock()) => assert_err!(outcome, error if is_named(error)),
        () = neighbour => {}
    }
    proxy.clear();
    assert_err!(mutex.lock().await, error if is_named(error));
    assert_eq!(proxy.connections(), 0, "it is not tried again at once");

    assert_err!(soon(locker.presence("/p", &*large)).await, error if is_named(error));
    assert_err!(soon(locker.presence("/q", "").await.unwrap().set(&*large)).await, error if is_named(error));
    let broker = locker.cluster("/").unwrap().broker(1, large).unwrap();
    assert_err!(soon(broker.register()).await, error if is_named(error));
    held.check().unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn many_requests_past_the_limit_cost_few_connections_whatever_their_sizes() {
    let server = server_builder().property("jute.maxbuffer", 20_000).start().unwrap();
    let world = World::on(&server).await;
    let (locker, proxy) = world.proxied(NORMAL).await;
    let held = lock(&locker, "/held").await;
    proxy.clear();
    let mutex = |key: usize| locker.mutex(&format!("/{key:02}")).unwrap().with_data(vec![0; 30_000 + key]).unwrap();
    for outcome in soon(join_all((0..60).map(async |key| mutex(key).lock().await))).await {
        assert_err!(outcome, error if error.to_string().contains("jute.maxbuffer"));
    }
    let reconnects = ops(&proxy).iter().filter(|op| **op == Op::GetEphemerals).count();
    assert!(reconnects < 40, "{reconnects} reconnects");
    held.check().unwrap();
}

#[tokio::test]
async fn creates_that_are_only_unlucky_are_never_refused() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(NORMAL).await;
    lock(&locker, "/a").await.unlock().await.unwrap();
    proxy.clear();
    proxy.refuse(Op::Create, -4, 7);
    lock(&locker, "/a").await.unlock().await.unwrap();
    assert_eq!(ops(&proxy).iter().filter(|op| **op == Op::Create).count(), 8);
}

#[tokio::test]
async fn a_server_that_hangs_up_on_every_create_is_named() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(NORMAL).await;
    proxy.clear();
    // The client ends the connection on this code.
    proxy.refuse(Op::Create, -4, usize::MAX);
    assert_err!(soon(locker.mutex("/a").unwrap().lock()).await, error if error.to_string().contains("ZooKeeper 3.6"));
    assert_eq!(ops(&proxy).iter().filter(|op| **op == Op::Create).count(), 5);
}

#[tokio::test]
async fn the_holder_of_the_longest_path_can_be_revoked_and_evicted() {
    let world = World::new().await;
    let (locker, path) = (world.locker().await, |letter: &str| format!("/{}", letter.repeat(4095 - world.root.len())));
    assert_err!(locker.mutex(&(path("m") + "m")), Error::InvalidInput { .. });
    let permit = locker.semaphore(&path("s"), 1).unwrap().lock().await.unwrap();
    for guard in [lock(&locker, &path("m")).await, permit] {
        let holder = locker.participants(guard.path()).await.unwrap().remove(0);
        assert_eq!(locker.revoke(&holder).await, Ok(true));
        soon(guard.revoked()).await;
        assert_eq!(locker.evict(&holder).await, Ok(true));
        assert_eq!(soon(guard.lost()).await, LossReason::NodeDeleted);
    }
}
