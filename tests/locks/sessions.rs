//! Connecting, renewing and closing.

use std::time::{Duration, Instant};

use futures_util::StreamExt;
use zklock::{Acl, Error, Locker, LossReason, Permissions, SessionEvent};
use zklock_testcontainers::{Cut, Op};

use crate::support::*;

#[tokio::test]
async fn a_missing_chroot_is_made_and_a_jvm_style_string_works() {
    let world = World::new().await;
    let host = world.server.connect_string();
    let locker = Locker::connect(&format!(" {host}, {host},{}/x/y/ ", world.root)).await.unwrap();
    assert!(world.raw.check_stat("/x/y").await.unwrap().is_some());
    let guard = lock(&locker, "/a").await;
    assert_eq!(world.queue("/x/y/a").await, [format!("/x/y{}", guard.node_path())]);
}

#[tokio::test]
async fn the_granted_session_timeout_is_the_one_that_counts() {
    let world = World::new().await;
    let locker = world.locker_with(Locker::builder().session_timeout(3 * QUIET)).await;
    assert_eq!(locker.session_timeout(), Some(QUIET));
    assert!(lock(&locker, "/a").await.valid_for() <= QUIET / 2);
}

#[tokio::test]
async fn bad_input_is_named_before_anything_is_sent() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let guard = lock(&locker, "/a").await;
    world.until_watched(guard.node_path()).await;
    proxy.clear();
    for path in ["", "a", "/", "/a/", "/a/..", "/a\0", "/🔒", &"/a".repeat(3000)] {
        assert_err!(locker.mutex(path), Error::InvalidInput { .. });
    }
    let huge = "x".repeat(2 << 20);
    for (builder, cause) in [
        (Locker::builder().identity(&huge), "identity: it has 2097152 bytes"),
        (Locker::builder().digest("ann", &huge), "digest credentials"),
        (Locker::builder().digest("a:b", "c"), "digest user"),
        (Locker::builder().acl([]), "ACL"),
        (Locker::builder().session_timeout(Duration::ZERO), "session timeout"),
        (Locker::builder().session_timeout(Duration::MAX), "session timeout"),
        (Locker::builder().connect_timeout(Duration::ZERO), "connect timeout"),
    ] {
        let message = builder.connect(&proxy.connect_string()).await.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    assert_err!(locker.create("/big", huge.as_str()).await, Error::InvalidInput { .. });
    assert_err!(locker.transaction(&guard).set_data("/a", huge).commit().await, Error::InvalidInput { .. });
    assert_eq!((ops(&proxy), proxy.connections()), (vec![], 0));
    guard.check().unwrap();
}

#[tokio::test]
async fn secrets_stay_out_of_debug() {
    let world = World::new().await;
    let acl = [Acl::new("digest", "ann:c2VjcmV0", Permissions::ALL), Acl::anyone(Permissions::ALL)];
    let builder = Locker::builder().digest("ann", "hunter2").acl(acl);
    let locker = world.locker_with(builder.clone()).await;
    let text = format!("{builder:?} {locker:?} {:?}", locker.mutex("/a"));
    assert!(text.contains("ann") && !text.contains("hunter2") && !text.contains("c2VjcmV0"), "{text}");
}

#[tokio::test(flavor = "multi_thread")]
async fn with_the_server_down_every_call_ends_on_time_and_is_not_busy() {
    let world = World::alone().await;
    let limit = Duration::from_secs(2);
    let builder = Locker::builder().connect_timeout(limit);
    let locker = world.locker_with(builder.clone()).await;
    let (mutex, _holder) = (locker.mutex("/a").unwrap(), lock(&locker, "/a").await);
    world.server.kill();

    let (start, servers) = (Instant::now(), world.connect_string());
    let (timed, tried, connected) =
        soon(async { tokio::join!(mutex.lock_timeout(limit), mutex.try_lock(), builder.clone().connect(&servers)) })
            .await;
    assert!((limit..NORMAL / 2).contains(&start.elapsed()));
    assert_err!(timed, Error::Unreachable { waited, .. } if *waited == limit);
    assert_err!(tried, Error::Unreachable { .. });
    assert_err!(connected, Error::Unreachable { servers, .. } if *servers == world.server.connect_string());

    let early = builder.connect_lazy(&servers).unwrap().mutex("/b").unwrap();
    let early = tokio::spawn(async move { early.lock().await });
    world.server.restart();
    granted(early).await.check().unwrap();
}

#[tokio::test]
async fn after_expiry_a_new_session_has_the_same_chroot_and_credentials() {
    let world = World::new().await;
    let builder = Locker::builder().digest("ann", "pw").acl([Acl::creator(Permissions::ALL)]);
    let (locker, proxy) = world.proxied_with(builder).await;
    let mut events = locker.events();
    for _ in 0..2 {
        let (old, session) = (lock(&locker, "/a").await, locker.session_id());
        proxy.expire_sessions().unwrap();
        assert_eq!(soon(old.lost()).await, LossReason::SessionExpired);
        until_event(&mut events, SessionEvent::Expired).await;
        let Some(SessionEvent::Connected { session_id, .. }) = soon(events.next()).await else { panic!() };
        assert!(Some(session_id) != session && Some(session_id) == locker.session_id());
        let new = lock(&locker, "/a").await;
        assert!(new.token() > old.token());
        drop(old);
        assert_eq!(locker.participants("/a").await.unwrap()[0].node_path, new.node_path());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_of_the_old_session_that_the_server_still_keeps_grants_nothing() {
    let world = World::alone().await;
    let (locker, proxy) = world.proxied(SHORT).await;
    lock(&locker, "/a").await.unlock().await.unwrap();
    proxy.swallow_reply(Op::Create, Cut::Reset);
    let waiter = world.waiter(&locker, "/a").await;
    let (old, mut events) = (world.queue("/a").await.remove(0), locker.events());

    // The client gives up on its session, and the restarted server grants it a whole new timeout.
    world.server.kill();
    until_event(&mut events, SessionEvent::Expired).await;
    world.server.restart();
    proxy.heal();
    let guard = granted(waiter).await;
    assert_ne!(guard.node_path(), old);
    assert_eq!(world.queue("/a").await, [guard.node_path()]);
}

#[tokio::test]
async fn the_session_survives_an_outage_of_most_of_its_timeout() {
    let world = World::new().await;
    let holder = lock(&world.locker().await, "/a").await;
    let (locker, proxy) = world.proxied(NORMAL).await;
    let waiter = world.waiter(&locker, "/a").await;
    let (node, mut events) = (world.queue("/a").await.remove(1), locker.events());
    proxy.cut(Cut::Reset);
    tokio::time::sleep(Duration::from_secs(14)).await;
    proxy.heal();
    until_event(&mut events, SessionEvent::Reconnected).await;
    drop(holder);
    assert_eq!(granted(waiter).await.node_path(), node);
}

#[tokio::test]
async fn close_ends_holds_waits_events_and_later_calls() {
    let world = World::new().await;
    let locker = world.locker_with(Locker::builder().session_timeout(QUIET)).await;
    let (guard, events) = (lock(&locker, "/a").await, locker.events());
    let waiter = world.waiter(&locker, "/a").await;
    locker.clone().close().await;
    assert_eq!(world.queue("/a").await, [""; 0]);
    assert_err!(guard.check(), Error::Lost { reason: LossReason::Closed, .. });
    assert_err!(soon(waiter).await.unwrap(), Error::Closed);
    assert_err!(soon(locker.mutex("/b").unwrap().lock()).await, Error::Closed);
    assert_err!(soon(locker.read("/a")).await, Error::Closed);
    assert_err!(soon(locker.create("/c", "")).await, Error::Closed);
    assert_eq!(soon(events.collect::<Vec<_>>()).await, [SessionEvent::Closed]);
    soon(locker.close()).await;
}

#[tokio::test]
async fn a_guard_keeps_the_session_open_and_the_last_handle_closes_it() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let (guard, mut events) = (lock(&locker, "/a").await, locker.events());
    drop(locker);
    // Only the locker's thread can find a rival, so it has run since the drop.
    let _rival = world.waiter(&world.locker().await, "/a").await;
    soon(guard.contended()).await;
    guard.check().unwrap();
    assert!(!ops(&proxy).contains(&Op::CloseSession));
    drop(guard);
    until_event(&mut events, SessionEvent::Closed).await;
    assert!(ops(&proxy).contains(&Op::CloseSession));
}

#[tokio::test]
async fn the_state_follows_the_connection_through_expiry_until_the_close() {
    use zklock::LockerState::*;
    let world = World::new().await;
    let proxy = world.server.proxy();
    proxy.cut(Cut::Reset);
    let locker = Locker::builder().connect_lazy(&(proxy.connect_string() + &world.root)).unwrap();
    assert_eq!(locker.state(), Disconnected);
    proxy.heal();
    for expire in [false, true] {
        until("a connection", async || locker.state() == Connected).await;
        while_cut_off(&locker, &proxy, expire, async { assert_eq!(locker.state(), Disconnected) }).await;
    }
    until("a new session", async || locker.state() == Connected).await;
    locker.close().await;
    assert_eq!(locker.state(), Closed);
}
