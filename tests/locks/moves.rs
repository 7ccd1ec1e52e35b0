//! What a session leaves behind on one connection does no harm on the next.

use std::time::Duration;

use zklock::{Error, Locker, SessionEvent};
use zklock_testcontainers::{Cut, Op};

use crate::support::*;

fn write_xids(proxy: &Proxy) -> Vec<i32> {
    let writes = proxy.requests_with_xids().into_iter();
    writes
        .filter(|(_, sent)| matches!(sent.op, Op::Create | Op::Delete | Op::Multi | Op::Sync))
        .map(|(xid, _)| xid)
        .collect()
}

/// The server would answer the new write with the result of the old one, should that be committed late.
#[tokio::test]
async fn no_write_gets_the_number_of_an_abandoned_one() {
    for cancelled_waits in [0, 3] {
        let world = World::new().await;
        let (locker, proxy) = world.proxied(QUIET).await;
        let (_holder, mutex) = (lock(&world.locker().await, "/taken").await, locker.mutex("/a").unwrap());
        // The client removes their watches with requests that it does not tell us of.
        let cancel_waits = async || {
            for _ in 0..cancelled_waits {
                let outcome = locker.mutex("/taken").unwrap().lock_timeout(Duration::from_millis(200)).await;
                assert!(outcome.is_err());
                world.queue_of("/taken", 1).await;
            }
        };
        cancel_waits().await;
        mutex.lock().await.unwrap().unlock().await.unwrap();
        let trap = proxy.drop_request(Op::Multi, Cut::Reset);
        assert_err!(locker.create("/lost", "").await, Error::UnknownOutcome { .. });
        assert!(trap.sprung());
        let abandoned = *write_xids(&proxy).last().unwrap();
        proxy.clear();
        proxy.heal();
        while write_xids(&proxy).last().is_none_or(|last| *last < abandoned) {
            assert_err!(soon(locker.compare_and_set("/a", 7, "")).await, Error::BadVersion { .. });
        }
        assert!(!write_xids(&proxy).contains(&abandoned), "{abandoned} in {:?}", proxy.requests_with_xids());
    }
}

#[tokio::test]
async fn a_new_connection_carries_nothing_until_a_write_has_passed() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let guard = lock(&locker, "/a").await;
    world.until_watched(guard.node_path()).await;
    let mut events = locker.events();
    proxy.cut(Cut::Reset);
    until_event(&mut events, SessionEvent::Disconnected).await;
    proxy.delay(Duration::from_millis(200));
    proxy.clear();
    proxy.heal();
    soon(locker.read("/a")).await.unwrap();
    assert_eq!((ops(&proxy)[0], proxy.round_trips()), (Op::Multi, 2), "{:?}", proxy.requests());
}

#[tokio::test]
async fn a_locker_that_closes_during_an_outage_ends_its_session_when_it_can() {
    for cut in [Cut::Reset, Cut::Silence] {
        let world = World::new().await;
        let builder = Locker::builder().session_timeout(QUIET).connect_timeout(Duration::from_secs(1));
        let (locker, proxy) = world.proxied_with(builder).await;
        let _guard = lock(&locker, "/a").await;
        proxy.cut(cut);
        locker.close().await;
        assert_eq!(world.queue("/a").await.len(), 1);
        proxy.heal();
        world.queue_of("/a", 0).await;
    }
}

#[tokio::test]
async fn connections_that_end_as_soon_as_they_are_made_are_spaced_out() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(NORMAL).await;
    let (session, start) = (locker.session_id(), std::time::Instant::now());
    proxy.clear();
    proxy.refuse(Op::GetData, -118, 10);
    soon(locker.read("/")).await.unwrap();
    assert!(start.elapsed() > Duration::from_secs(1) && proxy.connections() >= 10, "{:?}", start.elapsed());
    assert_eq!(locker.session_id(), session);
}

#[tokio::test]
async fn a_neighbour_does_not_start_while_an_abandoned_commit_may_land() {
    for multi in [false, true] {
        let world = World::new().await;
        let (locker, proxy) = world.proxied(QUIET).await;
        let guard = if multi {
            locker.multi_lock(["/a", "/b"]).unwrap().lock().await.unwrap()
        } else {
            lock(&locker, "/a").await
        };
        let neighbour = world.waiter(&locker, "/a").await;
        world.until_watched(&world.queue("/a").await[1]).await;
        proxy.delay(Duration::from_secs(2));
        let commit = locker.transaction(&guard).create("/late", "").commit();
        assert!(tokio::time::timeout(Duration::from_millis(300), commit).await.is_err());
        drop(guard);
        let _next = granted(neighbour).await;
        let at_the_start = world.raw.check_stat("/late").await.unwrap();
        soon(locker.children("/")).await.unwrap();
        assert_eq!(world.raw.check_stat("/late").await.unwrap(), at_the_start);
    }
}

#[tokio::test]
async fn a_try_of_many_requests_goes_on_while_the_server_answers() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied_with(Locker::builder().connect_timeout(Duration::from_secs(1))).await;
    proxy.delay(Duration::from_millis(40));
    // Each missing parent takes two round trips.
    let locks = |parent| locker.multi_lock((0..100).map(|key| format!("/{parent}{}/{key}", "/x".repeat(25)))).unwrap();
    soon(locks("tried").try_lock()).await.unwrap().unlock().await.unwrap();

    let late = locks("timed").lock_timeout(Duration::from_millis(1500)).await;
    assert_err!(late, error @ Error::Unreachable { answering: true, .. } if error.to_string().contains("allow more time"));
    proxy.cut(Cut::Silence);
    assert_err!(soon(locks("silent").try_lock()).await, Error::Unreachable { answering: false, .. });
}

/// The lease has to cover a try at each silent host, however slow some answer has lately been.
#[tokio::test]
async fn a_holder_gets_past_silent_hosts_in_time() {
    let case = async |silent: usize, one_slow_answer: bool| {
        let world = World::new().await;
        let proxies = Vec::from_iter((0..silent + 1).map(|_| world.server.proxy()));
        let servers = Vec::from_iter(proxies.iter().map(Proxy::connect_string)).join(",") + &world.root;
        let locker = Locker::connect(&servers).await.unwrap();
        let guard = lock(&locker, "/a").await;
        let serving = proxies.iter().rfind(|proxy| ops(proxy).contains(&Op::Create)).unwrap();
        if one_slow_answer {
            serving.delay(Duration::from_secs(2));
            soon(locker.create("/slow", "")).await.unwrap();
            serving.delay(Duration::ZERO);
        }
        // Its own server comes last in the round.
        proxies.iter().filter(|proxy| proxy.addr() != serving.addr()).for_each(|proxy| proxy.cut(Cut::Silence));
        soon(locker.create("/renewed", "")).await.unwrap();
        tokio::select! {
            () = reconnect(&locker, serving) => guard.check().unwrap(),
            reason = guard.lost() => panic!("{reason}"),
        }
    };
    tokio::join!(case(3, false), case(1, true));
}
