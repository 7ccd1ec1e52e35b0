//! Ephemeral nodes that come back.

use std::time::Duration;

use zklock::{Error, Locker};
use zklock_testcontainers::{Cut, Op};
use zookeeper_client::CreateMode;

use crate::locker_nodes::after_the_read_of;
use crate::support::*;

/// Waits until `path` has `data` and belongs to the locker's present session.
async fn until_present(world: &World<'_>, locker: &Locker, path: &str, data: &str) {
    until(&format!("{data} at {path}"), async || {
        let node = world.raw.get_data(path).await;
        node.is_ok_and(|(found, stat)| found == data.as_bytes() && Some(stat.ephemeral_owner) == locker.session_id())
    })
    .await;
}

#[tokio::test]
async fn it_returns_with_its_latest_data_after_a_deletion_or_an_expiry() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(NORMAL).await;
    let me = locker.presence("/deep/workers/w1", "first").await.unwrap();
    me.set("second").await.unwrap();
    assert_eq!(world.raw.get_data("/deep/workers/w1").await.unwrap().0, b"second");
    world.delete("/deep/workers/w1").await;
    until_present(&world, &locker, "/deep/workers/w1", "second").await;

    let session = locker.session_id();
    while_cut_off(&locker, &proxy, true, async {
        world.locker().await.delete_recursive("/deep").await.unwrap();
        assert!(tokio::time::timeout(Duration::from_millis(50), me.set("third")).await.is_err());
    })
    .await;
    until_present(&world, &locker, "/deep/workers/w1", "third").await;
    assert_ne!(locker.session_id(), session);
    drop(me);
    world.queue_of("/deep/workers", 0).await;
}

#[tokio::test]
async fn a_sequential_one_has_one_node_whichever_request_or_reply_is_lost() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(NORMAL).await;
    let twin = locker.presence_sequential("/w/n-", "same").await.unwrap();
    for reply in [true, false] {
        let trap = if reply {
            proxy.swallow_reply(Op::Create, Cut::Reset)
        } else {
            proxy.drop_request(Op::Create, Cut::Reset)
        };
        let (me, ()) = tokio::join!(locker.presence_sequential("/w/n-", "same"), async {
            until("the cut", async || trap.sprung()).await;
            proxy.heal();
        });
        let me = me.unwrap();
        assert_eq!(world.queue("/w").await, [twin.path(), me.path()]);
        let first = me.path();
        world.delete(&first).await;
        until("a new number", async || me.path() > first).await;
        me.remove().await.unwrap();
        assert_eq!(world.queue("/w").await, [twin.path()]);
    }
}

#[tokio::test]
async fn it_waits_for_another_sessions_node_and_never_touches_it() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied_with(Locker::builder().connect_timeout(Duration::from_secs(3))).await;
    world.create("/w/1", b"mine", CreateMode::Ephemeral).await;
    let early = locker.clone();
    let starting = tokio::spawn(async move { early.presence("/w/1", "mine").await });
    world.until_watched("/w/1").await;
    assert!(!starting.is_finished());
    world.delete("/w/1").await;
    let me = soon(starting).await.unwrap().unwrap();
    until_present(&world, &locker, "/w/1", "mine").await;

    while_cut_off(&locker, &proxy, false, async {
        world.delete("/w/1").await;
        world.create("/w/1", b"theirs", CreateMode::Ephemeral).await;
    })
    .await;
    let settled = async || Some(me.set("new").await).filter(|set| !matches!(set, Err(Error::Unreachable { .. })));
    assert_err!(until_some("the connection", settled).await, Error::NodeExists { .. });
    me.remove().await.unwrap();
    let (data, stat) = world.raw.get_data("/w/1").await.unwrap();
    assert_eq!((&*data, stat.version), (&b"theirs"[..], 0));
}

#[tokio::test]
async fn what_can_never_work_is_refused_and_leaves_the_path_free() {
    let world = World::new().await;
    let locker = world.locker().await;
    locker.create("/w/fixed", "").await.unwrap();
    assert_err!(locker.presence("/w/fixed", "").await, Error::NodeExists { .. });
    for path in ["/", "w", "/w/"] {
        assert_err!(locker.presence(path, "").await, Error::InvalidInput { .. });
    }
    assert_err!(locker.presence("/w/1", vec![0; 1_000_001]).await, Error::InvalidInput { .. });
    let me = locker.presence("/w/1", "small").await.unwrap();
    assert_err!(locker.presence("/w/1", "").await, Error::InvalidInput { .. });
    assert!(soon(locker.presence("/w/1/below", "")).await.is_err());
    assert_err!(me.set(vec![0; 1_000_001]).await, Error::InvalidInput { .. });
    assert_eq!(locker.read("/w/1").await.unwrap().0, b"small");

    drop(me);
    let me = soon(locker.presence("/w/1", "again")).await.unwrap();
    assert_eq!(locker.read("/w/1").await.unwrap().0, b"again");
    locker.close().await;
    assert_err!(me.set("late").await, Error::Closed);
    assert_eq!(world.queue("/w").await, ["/w/fixed"]);
}

#[tokio::test]
async fn a_node_that_takes_its_place_during_a_set_or_a_remove_is_not_hit() {
    for (removes, by_a_presence) in [(true, false), (false, false), (true, true), (false, true)] {
        let world = World::new().await;
        let ((locker, proxy), rival) = (world.proxied(QUIET).await, world.locker().await);
        let me = locker.presence("/me", "first").await.unwrap();
        let wait = |rival: zklock::Locker| tokio::spawn(async move { rival.presence("/me", "theirs").await });
        let mut next = by_a_presence.then(|| wait(rival.clone()));
        catch_up(&rival).await;
        let mut theirs = None;
        let replace = async {
            world.delete("/me").await;
            match next.take() {
                Some(next) => theirs = Some(soon(next).await.unwrap().unwrap()),
                None => drop(world.create("/me", b"theirs", zookeeper_client::CreateMode::Ephemeral).await),
            }
            world.raw.get_data("/me").await.unwrap()
        };
        let (made, stayed) = (std::cell::Cell::new(None), std::cell::Cell::new(None));
        let alter = async {
            if removes {
                return me.remove().await.unwrap();
            }
            let _ = tokio::time::timeout(SHORT, me.set("second")).await;
            stayed.set(Some(me));
        };
        after_the_read_of(&world, (Op::Exists, "/me"), &proxy, alter, async { made.set(Some(replace.await)) }).await;
        locker.exists("/").await.unwrap();
        assert_eq!(world.raw.get_data("/me").await.ok(), made.take(), "{removes} {by_a_presence}");
    }
}
