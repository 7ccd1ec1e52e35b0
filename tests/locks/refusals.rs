//! Servers that are overloaded or strict.

use std::time::Duration;

use futures_util::future::join_all;
use zklock::{Error, Locker, LossReason, SessionEvent};
use zklock_testcontainers::{Cut, Op, ZooKeeper};
use zookeeper_client as zk;

use crate::support::*;

fn count(proxy: &Proxy, op: Op) -> usize {
    ops(proxy).into_iter().filter(|sent| *sent == op).count()
}

/// Whether anyone may delete the children of `path`.
async fn allow_deletes(world: &World<'_>, path: &str, allowed: bool) {
    use zk::Permission as P;
    let rights = if allowed { P::ALL } else { P::READ | P::WRITE | P::CREATE | P::ADMIN };
    world.raw.allow(path, rights).await;
}

#[tokio::test]
async fn a_waiter_behind_a_node_that_it_may_not_read_is_still_granted() {
    let world = World::new().await;
    let secret = Locker::builder().digest("ann", "pw").acl([zklock::Acl::creator(zklock::Permissions::ALL)]);
    let secret = world.locker_with(secret.parent_acl([zklock::Acl::anyone(zklock::Permissions::ALL)])).await;
    let holder = lock(&secret, "/a").await;
    let (locker, proxy) = world.proxied(SHORT).await;
    let waiter = world.waiter(&locker, "/a").await;
    let path = Some(world.root.clone() + holder.node_path());
    until("a look at the holder", async || proxy.requests().iter().any(|sent| sent.path == path)).await;
    drop(holder);
    granted(waiter).await.check().unwrap();
}

#[tokio::test]
async fn a_waiter_whose_watches_are_throttled_after_a_reconnect_is_still_granted() {
    let world = World::new().await;
    let holder = lock(&world.locker().await, "/a").await;
    let (locker, proxy) = world.proxied(NORMAL).await;
    let waiter = world.waiter(&locker, "/a").await;
    let node = world.queue("/a").await.remove(1);
    world.until_watched(&node).await;
    catch_up(&locker).await;
    proxy.clear();
    for op in [Op::GetData, Op::Multi, Op::GetChildren] {
        proxy.refuse(op, THROTTLED, 5);
    }
    reconnect(&locker, &proxy).await;
    let is_watch = |sent: &zklock_testcontainers::Request| sent.op == Op::GetData && sent.watch;
    until("a watch to be throttled", async || proxy.requests().iter().any(is_watch)).await;
    drop(holder);
    assert_eq!(granted(waiter).await.node_path(), node);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_really_throttles_serves_every_waiter_across_reconnects() {
    let strict = server_builder().controlled_disk().property("zookeeper.throttled_op_wait_time", 5);
    let server = strict.property("zookeeper.request_throttle_max_requests", 1).start().unwrap();
    let world = World::on(&server).await;
    let lockers = join_all((0..4).map(|_| world.proxied(NORMAL))).await;
    let sessions: Vec<_> = lockers.iter().map(|(locker, _)| locker.session_id()).collect();
    server.slow_disk(Duration::from_millis(10)).unwrap();
    let inside = tokio::sync::Mutex::new(());
    let work = async |(locker, proxy): &(Locker, Proxy)| {
        for _ in 0..5 {
            let (guard, ()) = tokio::join!(lock(locker, "/a"), reconnect(locker, proxy));
            let alone = inside.try_lock().expect("two holders");
            locker.children("/a").await.unwrap();
            drop(alone);
            guard.unlock().await.unwrap();
        }
    };
    join_all(lockers.iter().map(work)).await;
    assert_eq!(Vec::from_iter(lockers.iter().map(|(locker, _)| locker.session_id())), sessions);
    // Without throttling, each grant takes one create, and at most one more after its reconnect.
    let creates: usize = lockers.iter().map(|(_, proxy)| count(proxy, Op::Create)).sum();
    let deletes: usize = lockers.iter().map(|(_, proxy)| count(proxy, Op::Delete)).sum();
    println!("{creates} creates and {deletes} deletes for 20 grants");
    assert!(creates + deletes > 41, "the server throttled nothing");
}

#[tokio::test]
async fn a_read_whose_sync_is_refused_is_repeated_behind_one_that_passes() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    proxy.refuse(Op::Sync, THROTTLED, 2);
    proxy.clear();
    locker.read("/").await.unwrap();
    assert_eq!(ops(&proxy), [Op::Sync, Op::GetData, Op::Sync, Op::Sync, Op::GetData]);

    proxy.refuse(Op::Sync, -1, 2);
    let refused = locker.read("/").await;
    assert_err!(refused, Error::Other { action: "sync", cause, .. } if cause.contains("code -1"));
    assert_eq!(sources::source::<zookeeper_client::Error>(&refused), &zookeeper_client::Error::UnexpectedErrorCode(-1));
}

#[tokio::test]
async fn a_throttled_write_is_sent_again_but_only_while_its_hold_stands() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let guard = lock(&locker, "/a").await;
    proxy.clear();
    proxy.refuse(Op::Multi, THROTTLED, 3);
    locker.transaction(&guard).create("/once", "").commit().await.unwrap();
    assert_eq!(count(&proxy, Op::Multi), 4);

    proxy.refuse(Op::Multi, THROTTLED, usize::MAX);
    let commit = tokio::spawn(locker.transaction(&guard).create("/never", "").commit());
    until("a refusal", async || count(&proxy, Op::Multi) > 4).await;
    drop(guard);
    assert_err!(soon(commit).await.unwrap(), Error::Lost { reason: LossReason::Released, .. });
}

#[tokio::test]
async fn a_server_that_throttles_everything_is_not_stormed_or_called_unreachable() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied_with(Locker::builder().connect_timeout(Duration::from_secs(3))).await;
    proxy.throttle(1.0);
    proxy.clear();
    let tries = (0..1000).map(async |key| locker.mutex(&format!("/{key}")).unwrap().try_lock().await);
    for outcome in soon(join_all(tries)).await {
        assert_err!(outcome, Error::Unreachable { answering: true, .. });
    }
    assert!(ops(&proxy).len() < 10_000, "{} requests", ops(&proxy).len());
    proxy.throttle(0.0);
    lock(&locker, "/a").await.check().unwrap();
}

/// These are all of ZooKeeper 3.9's codes but "no node" and "throttled", and one that it does not have.
#[tokio::test]
async fn each_code_is_a_prompt_error_or_else_ends_the_connection() {
    let refusals = [-1, -2, -3, -5, -6, -8, -13, -14, -100, -108, -113, -114, -119, -120, -121, -123, -125, -999];
    let with_variants = [-102, -103, -110, -111];
    let breaks = [-4, -7, -12, -112, -115, -118, -122, -124];
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let (mutex, held) = (locker.mutex("/a").unwrap(), lock(&locker, "/held").await);
    mutex.lock().await.unwrap().unlock().await.unwrap();
    // The read that sets this watch must not be counted below.
    world.until_watched(held.node_path()).await;
    for code in refusals.into_iter().chain(with_variants).chain(breaks) {
        for op in [Op::Create, Op::GetChildren, Op::GetData, Op::Multi] {
            proxy.clear();
            proxy.refuse(op, code, 1);
            let outcome = match op {
                Op::GetData => soon(locker.read("/a")).await.map(drop),
                Op::Multi => soon(locker.transaction(&held).set_data("/a", "").commit()).await,
                _ => soon(mutex.try_lock()).await.map(drop),
            };
            let case = format!("{op:?} with {code}: {outcome:?}");
            let unknown = matches!(outcome, Err(Error::UnknownOutcome { .. }));
            if breaks.contains(&code) {
                assert!(if op == Op::Multi { unknown } else { outcome.is_ok() }, "{case}");
            } else {
                let message = outcome.unwrap_err().to_string();
                assert!(!unknown && count(&proxy, op) == 1 && proxy.connections() == 0, "{case}");
                assert_eq!(message.contains(&format!("(code {code})")), refusals.contains(&code), "{case}");
            }
            world.queue_of("/a", 0).await;
            soon(locker.children("/")).await.unwrap();
        }
    }
    held.check().unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn local_sessions_that_cannot_be_upgraded_are_named_at_once() {
    let ensemble = ZooKeeper::builder().config("localSessionsEnabled", true).start_ensemble(3).unwrap();
    for member in 0..3 {
        let proxy = Proxy::Real(ensemble.proxy(member).unwrap());
        let locker = Locker::builder().connect_timeout(DEADLINE).connect(&proxy.connect_string()).await.unwrap();
        let named = |error: &Error| error.to_string().contains("localSessionsUpgradingEnabled");
        assert_err!(soon(locker.mutex("/a").unwrap().lock()).await, error if named(error));
        assert_err!(soon(locker.controller(1).unwrap().campaign()).await, error if named(error));
        assert!(count(&proxy, Op::Create) < 4 && count(&proxy, Op::Multi) < 6, "{:?}", ops(&proxy));
        assert_eq!(locker.read("/controller_epoch").await.unwrap().1.version, 0);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_small_request_limit_costs_no_hold_at_a_reconnect_and_no_waiter_its_turn() {
    let server = server_builder().property("jute.maxbuffer", 32_768).start().unwrap();
    let world = World::on(&server).await;
    let (locker, proxy) = world.proxied(NORMAL).await;
    let guards = join_all((0..700).map(async |key| lock(&locker, &format!("/keys/{key}")).await)).await;
    until("every watch", async || world.watched().len() == 700).await;
    reconnect(&locker, &proxy).await;
    world.delete(guards[699].node_path()).await;
    assert_eq!(soon(guards[699].lost()).await, LossReason::NodeDeleted);
    assert!(guards[..699].iter().all(|guard| guard.check().is_ok()));

    // A waiter in a long queue reads the few nodes before it by name, and these names are long.
    let path = format!("/{}", "x".repeat(3000));
    let stem = format!("{path}/_c_{}-lock-", "0".repeat(32));
    let rivals =
        async |count| join_all((0..count).map(|_| world.create(&stem, b"", zk::CreateMode::EphemeralSequential))).await;
    rivals(16).await;
    let (ahead, first) = (world.queue(&path).await, world.waiter(&locker, &path).await);
    rivals(70).await;
    let _last = world.waiter(&locker, &path).await;
    world.until_watched(&ahead[15]).await;
    proxy.clear();
    for node in ahead.iter().rev() {
        world.delete(node).await;
    }
    granted(first).await.check().unwrap();
    assert_eq!(proxy.connections(), 0);
}

#[tokio::test]
async fn a_node_that_could_not_be_deleted_goes_once_it_can() {
    let world = World::new().await;
    let (locker, rival) = (world.locker().await, world.locker().await);
    let (guard, term) = (lock(&locker, "/a").await, locker.controller(1).unwrap().campaign().await.unwrap());
    let (next, session) = (world.waiter(&rival, "/a").await, locker.session_id());
    for path in ["/a", "/"] {
        allow_deletes(&world, path, false).await;
    }
    assert_err!(guard.unlock().await, Error::PermissionDenied { action: "delete", .. });
    assert_err!(term.resign().await, Error::PermissionDenied { action: "delete", .. });
    // A failed try leaves a node too.
    assert_err!(locker.mutex("/a").unwrap().try_lock().await, Error::Busy { .. });
    for path in ["/a", "/"] {
        allow_deletes(&world, path, true).await;
    }
    let next = granted(next).await;
    assert_eq!(world.queue_of("/a", 1).await, [next.node_path()]);
    assert_eq!(soon(rival.controller(2).unwrap().campaign()).await.unwrap().epoch(), 2);
    assert_eq!(locker.session_id(), session);
}

#[tokio::test(flavor = "multi_thread")]
async fn nodes_that_stay_count_against_the_limit_so_that_the_server_can_restart() {
    let server = server_builder().start().unwrap();
    let world = World::on(&server).await;
    let rights = zklock::Permissions::READ | zklock::Permissions::CREATE;
    let (locker, proxy) = world.proxied_with(Locker::builder().parent_acl([zklock::Acl::anyone(rights)])).await;
    let mut keys = 0;
    let use_key = async |key| soon(locker.mutex(&format!("/{key:04000}")).unwrap().with_lock(|_| async {})).await;
    while use_key(keys).await.is_ok() {
        keys += 1;
        assert!(keys < 500);
    }
    let cause = format!("{keys} of its nodes were released but cannot be deleted: no permission to delete");
    // The last node is counted just after its caller has been answered.
    let refused =
        async || matches!(use_key(keys).await, Err(Error::LimitExceeded { cause: said, .. }) if said.contains(&cause));
    until("a refusal that counts every node", refused).await;
    proxy.clear();
    // This measures a rate. The retries that have come due in that time are ahead of the barrier.
    tokio::time::sleep(Duration::from_secs(2)).await;
    catch_up(&locker).await;
    assert!(count(&proxy, Op::Delete) < keys / 2, "{} deletes", count(&proxy, Op::Delete));

    locker.close().await;
    server.kill().unwrap();
    server.restart().unwrap();
    assert_eq!(server.counts().unwrap().ephemerals, 0);
}

#[tokio::test]
async fn a_new_session_that_is_cut_in_its_handshake_is_opened_again() {
    let world = World::new().await;
    let proxy = world.server.proxy();
    // The client ends its handshake with a ping.
    let trap = proxy.swallow_reply(Op::Ping, Cut::Reset);
    let locker = Locker::builder().connect_lazy(&(proxy.connect_string() + &world.root)).unwrap();
    let (election, mut events) = (locker.election("/a").unwrap(), locker.events());
    let (led, ()) = tokio::join!(soon(election.lead(|_| async { 7 })), async {
        until("the cut", async || trap.sprung()).await;
        assert!(!proxy.sessions().is_empty());
        proxy.expire_sessions().unwrap();
        proxy.heal();
    });
    assert_eq!(led, Ok(7));
    assert!(matches!(soon(futures_util::StreamExt::next(&mut events)).await, Some(SessionEvent::Connected { .. })));
}
