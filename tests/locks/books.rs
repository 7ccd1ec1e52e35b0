//! Servers that contradict what the session knows: another session, a restored copy, other data.

use futures_util::StreamExt;
use zklock::{Error, Locker, LossReason, SessionEvent};
use zklock_testcontainers::{Backup, Cut, Op, ZooKeeper};
use zookeeper_client::CreateMode::Persistent;

use crate::support::*;

async fn behind_proxy(server: &ZooKeeper) -> (Locker, Proxy) {
    let proxy = Proxy::Real(server.proxy().unwrap());
    (Locker::builder().session_timeout(QUIET).connect(&proxy.connect_string()).await.unwrap(), proxy)
}

/// Restores `copy` while the locker is cut off, runs `meanwhile` on another locker, and lets the session come back.
async fn restore<T>(
    server: &ZooKeeper,
    copy: &Backup,
    (locker, proxy): (&Locker, &Proxy),
    meanwhile: impl AsyncFnOnce(&Locker) -> T,
) -> (Locker, T) {
    let (session, mut events) = (locker.session_id(), locker.events());
    proxy.cut(Cut::Reset);
    server.restore(copy).unwrap();
    let other = Locker::connect(&server.connect_string()).await.unwrap();
    let output = meanwhile(&other).await;
    proxy.heal();
    until_event(&mut events, SessionEvent::Reconnected).await;
    assert_eq!(locker.session_id(), session);
    (other, output)
}

#[tokio::test]
async fn an_attach_that_gives_another_session_is_an_expiry() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(SHORT).await;
    let (old, session, mut events) = (lock(&locker, "/a").await, locker.session_id(), locker.events());
    let other = world.locker().await;
    let waiter = world.waiter(&other, "/a").await;
    proxy.blank_session_id();
    proxy.cut(Cut::Reset);
    proxy.heal();
    assert_eq!(soon(events.next()).await, Some(SessionEvent::Disconnected));
    assert_eq!(soon(events.next()).await, Some(SessionEvent::Expired));
    assert_err!(old.check(), Error::Lost { .. });
    drop(granted(waiter).await);
    assert!(lock(&locker, "/a").await.token() > old.token() && locker.session_id() != session);
}

#[tokio::test(flavor = "multi_thread")]
async fn after_a_restore_the_nodes_that_were_given_up_go_and_the_others_are_as_their_owners_left_them() {
    let server = server_builder().start().unwrap();
    let (locker, proxy) = behind_proxy(&server).await;
    let (kept, released) = (lock(&locker, "/kept").await, lock(&locker, "/released").await);
    let permit = locker.semaphore("/permits", 1).unwrap().lock().await.unwrap();
    let term = locker.controller(1).unwrap().campaign().await.unwrap();
    let broker = locker.cluster("/").unwrap().broker(1, "old").unwrap();
    let registration = broker.register().await.unwrap();
    let removed = [locker.presence("/p/a", "").await.unwrap(), locker.presence_sequential("/p/s", "").await.unwrap()];
    let updated = locker.presence("/p/updated", "old").await.unwrap();
    locker.transaction(&kept).create_ephemeral("/p/ours", "").create_ephemeral("/p/b", "").commit().await.unwrap();
    let copy = server.back_up().unwrap();

    released.unlock().await.unwrap();
    permit.unlock().await.unwrap();
    term.resign().await.unwrap();
    for presence in removed {
        presence.remove().await.unwrap();
    }
    locker.delete("/p/b").await.unwrap();
    updated.set("new").await.unwrap();
    broker.set(&registration, "new").await.unwrap();
    let (later, _later_presence) = (lock(&locker, "/later").await, locker.presence("/p/later", "").await.unwrap());
    let check_restored = async |other: &Locker| assert_eq!(other.participants("/released").await.unwrap().len(), 1);
    let (other, ()) = restore(&server, &copy, (&locker, &proxy), check_restored).await;

    assert_err!(later.check(), Error::Lost { reason: LossReason::NodeDeleted, .. });
    drop(lock(&other, "/released").await);
    drop(soon(other.semaphore("/permits", 1).unwrap().lock()).await.unwrap());
    drop(soon(other.controller(2).unwrap().campaign()).await.unwrap());
    until("the presences", async || other.children("/p").await.unwrap() == ["later", "ours", "updated"]).await;
    until("the latest data", async || other.read("/p/updated").await.unwrap().0 == b"new").await;
    assert_eq!(soon(registration.lost()).await, LossReason::Superseded);
    kept.check().unwrap();
    assert_eq!(other.participants("/kept").await.unwrap()[0].node_path, kept.node_path());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_term_that_a_restore_has_undone_neither_writes_nor_removes_its_successor_in_the_same_epoch() {
    let server = server_builder().start().unwrap();
    let (locker, proxy) = behind_proxy(&server).await;
    let candidate = locker.controller(1).unwrap();
    let first = candidate.campaign().await.unwrap();
    let during_first = server.back_up().unwrap();
    first.resign().await.unwrap();
    let between = server.back_up().unwrap();

    let undone = candidate.campaign().await.unwrap();
    let hold = undone.hold();
    let meanwhile = async |other: &Locker| {
        let write = tokio::spawn(locker.transaction(&hold).create("/plan", "").commit());
        (other.controller(2).unwrap().campaign().await.unwrap(), write)
    };
    let (other, (successor, write)) = restore(&server, &between, (&locker, &proxy), meanwhile).await;
    assert_eq!(successor.epoch(), undone.epoch());
    assert_err!(soon(write).await.unwrap(), Error::ControllerMoved { .. });
    assert_err!(undone.resign().await, Error::Lost { .. });
    assert_eq!(other.exists("/plan").await, Ok(None));
    successor.resign().await.unwrap();

    // This copy has a node of the session at the same path, but that of an earlier term.
    let undone = candidate.campaign().await.unwrap();
    let (other, ()) = restore(&server, &during_first, (&locker, &proxy), async |_| {}).await;
    soon(undone.lost()).await;
    drop(undone);
    assert_eq!(soon(other.controller(2).unwrap().campaign()).await.unwrap().epoch(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn observers_show_other_values_at_the_same_zxids() {
    async fn fill(server: &ZooKeeper, value: &str) -> zklock::Stat {
        let locker = Locker::builder().session_timeout(QUIET).connect(&server.connect_string()).await.unwrap();
        locker.create("/config", value).await.unwrap();
        locker.create(&format!("/config/{value}"), value).await.unwrap();
        let stat = locker.read("/config").await.unwrap().1;
        locker.close().await;
        stat
    }
    let server = server_builder().start().unwrap();
    let before = fill(&server, "old").await;
    let (locker, proxy) = behind_proxy(&server).await;
    let (mut data, mut names) = (locker.observe_data("/config").unwrap(), locker.observe_children("/config").unwrap());
    let mut trees = locker.observe_tree("/config").unwrap();
    assert_eq!((next(&mut data).await.unwrap().0, next(&mut names).await), ("old".into(), vec!["old".into()]));
    assert_eq!(next(&mut trees).await.get("/config"), Some(&b"old"[..]));

    let refill = async {
        server.wipe().unwrap();
        assert_eq!(fill(&server, "new").await, before);
    };
    while_cut_off(&locker, &proxy, false, refill).await;
    assert_eq!((next(&mut data).await.unwrap().0, next(&mut names).await), ("new".into(), vec!["new".into()]));
    assert_eq!(Vec::from_iter(next(&mut trees).await.iter()), [("/config", &b"new"[..]), ("/config/new", b"new")]);
}

#[tokio::test]
async fn a_transactions_ephemeral_node_stays_its_callers_whatever_became_of_the_reply() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let guard = lock(&locker, "/a").await;
    world.create("/e", b"", Persistent).await;
    let create = |path: &str| locker.transaction(&guard).create_ephemeral(path, "").commit();
    create("/e/answered").await.unwrap();

    proxy.hold_replies();
    let abandoned = tokio::spawn(create("/e/abandoned"));
    world.queue_of("/e", 2).await;
    abandoned.abort();
    proxy.release_replies();

    proxy.swallow_reply(Op::Multi, Cut::Reset);
    assert_err!(create("/e/lost").await, Error::UnknownOutcome { .. });
    proxy.heal();
    for _ in 0..2 {
        locker.children("/e").await.unwrap();
        reconnect(&locker, &proxy).await;
    }
    catch_up(&locker).await;
    assert_eq!(locker.children("/e").await.unwrap(), ["abandoned", "answered", "lost"]);
}

#[tokio::test]
async fn a_server_that_throttles_or_refuses_the_listing_costs_no_hold_and_leaves_no_stray() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(SHORT).await;
    let held = lock(&locker, "/held").await;
    for code in [THROTTLED, -1] {
        lock(&locker, "/a").await.unlock().await.unwrap();
        proxy.refuse(Op::GetEphemerals, code, 2);
        let trap = proxy.swallow_reply(Op::Create, Cut::Reset);
        let heal = async {
            until("the lost reply", async || trap.sprung()).await;
            proxy.heal();
        };
        let guard = tokio::join!(lock(&locker, "/a"), heal).0;
        assert_eq!(world.queue("/a").await, [guard.node_path()]);
        guard.unlock().await.unwrap();
    }
    held.check().unwrap();
}

#[tokio::test]
async fn a_lost_create_is_adopted_even_if_the_server_will_not_list_the_sessions_nodes() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    lock(&locker, "/a").await.unlock().await.unwrap();
    proxy.refuse(Op::GetEphemerals, -6, usize::MAX);
    let trap = proxy.swallow_reply(Op::Create, Cut::Reset);
    let (guard, ()) = tokio::join!(lock(&locker, "/a"), async {
        until("the create", async || trap.sprung()).await;
        proxy.heal();
    });
    assert_eq!(world.queue("/a").await, [guard.node_path()]);
}
