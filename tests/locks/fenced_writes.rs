//! Transactions under a hold, and optimistic locking.

use std::pin::pin;

use futures_util::future::join_all;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::block_in_place;
use zklock::{Error, Locker, LossReason};
use zklock_testcontainers::{Cut, Op};

use crate::support::*;

#[tokio::test]
async fn a_transaction_commits_whole_or_names_the_step_that_failed() {
    let world = World::new().await;
    let locker = world.locker().await;
    let guard = lock(&locker, "/lock").await;
    let start = || locker.transaction(&guard).create("/undone", "");
    locker.transaction(&guard).create("/d", "1").create("/d/b", "").create("/d/a", "").commit().await.unwrap();
    assert_eq!(locker.children("/d").await.unwrap(), ["a", "b"]);

    assert_err!(start().create("/d", "").commit().await, Error::NodeExists { path, .. } if path == "/d");
    assert_err!(start().set_data("/x", "").delete("/d/a").commit().await, Error::NoNode { path, .. } if path == "/x");
    assert_err!(start().delete("/d").commit().await, Error::NotEmpty { .. });
    assert_err!(start().check_version("/d", 7).commit().await, Error::BadVersion { .. });
    assert_err!(start().delete("d").commit().await, Error::InvalidInput { .. });
    assert_err!(locker.read("/undone").await, Error::NoNode { .. });
    assert_err!(world.locker().await.transaction(&guard).commit().await, Error::InvalidInput { .. });

    let largest = vec![7; 999_000];
    locker.transaction(&guard).check_version("/d", 0).set_data("/d", largest.clone()).commit().await.unwrap();
    assert!(locker.read("/d").await.unwrap().0 == largest);
}

#[tokio::test]
async fn the_server_refuses_a_holder_that_does_not_know_yet_that_a_node_has_gone() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let guard = locker.multi_lock(["/a", "/b"]).unwrap().lock().await.unwrap();
    proxy.hold_replies();
    world.delete(&world.queue("/b").await[0]).await;
    guard.check().unwrap();
    let (outcome, ()) = tokio::join!(locker.transaction(&guard).create("/late", "").commit(), async {
        until("the multi", async || ops(&proxy).contains(&Op::Multi)).await;
        proxy.release_replies();
    });
    assert_err!(outcome, Error::Lost { reason: LossReason::NodeDeleted, .. });
    assert_eq!(world.raw.check_stat("/late").await, Ok(None));
}

#[tokio::test]
async fn a_lost_reply_is_an_unknown_outcome_and_is_not_sent_again() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let guard = lock(&locker, "/lock").await;
    locker.create("/d", "").await.unwrap();
    proxy.swallow_reply(Op::Multi, Cut::Reset);
    assert_err!(locker.transaction(&guard).set_data("/d", "x").commit().await, Error::UnknownOutcome { .. });
    proxy.heal();
    assert_eq!(locker.read("/d").await.unwrap().1.version, 1);

    proxy.swallow_reply(Op::Multi, Cut::Close);
    assert_err!(locker.update("/d", |old| old.unwrap().repeat(2)).await, Error::UnknownOutcome { .. });
    proxy.heal();
    assert_eq!(locker.read("/d").await.unwrap().0, b"xx");
}

#[tokio::test]
async fn a_write_that_found_no_server_is_never_sent_later() {
    let world = World::new().await;
    let (locker, proxy) =
        world.proxied_with(Locker::builder().connect_timeout(std::time::Duration::from_secs(3))).await;
    let mut events = locker.events();
    proxy.cut(Cut::Reset);
    until_event(&mut events, zklock::SessionEvent::Disconnected).await;
    assert_err!(locker.create("/d", "").await, Error::Unreachable { .. });
    proxy.heal();
    until_event(&mut events, zklock::SessionEvent::Reconnected).await;
    assert_err!(locker.read("/d").await, Error::NoNode { .. });
}

#[tokio::test]
async fn a_read_that_is_cut_off_still_comes_after_a_sync() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let trap = proxy.drop_request(Op::Sync, Cut::Reset);
    let (read, ()) = tokio::join!(locker.read("/"), async {
        until("the cut", async || trap.sprung()).await;
        proxy.clear();
        proxy.heal();
    });
    read.unwrap();
    let sent = ops(&proxy);
    assert!(sent.len() == 4 && sent.ends_with(&[Op::Sync, Op::GetData]), "{sent:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_update_that_is_left_unpolled_in_its_turn_does_not_stop_the_next() {
    let world = World::new().await;
    let ((locker, _proxy), rival) = (world.proxied(SHORT).await, world.locker().await);
    locker.create("/d", "").await.unwrap();
    let in_turn = Notify::new();
    let lose_the_first_race = || {
        let (mut tries, rival, in_turn) = (0, &rival, &in_turn);
        move |_: Option<&[u8]>| {
            tries += 1;
            match tries {
                1 => drop(block_in_place(|| Handle::current().block_on(rival.set("/d", ""))).unwrap()),
                _ => in_turn.notify_one(),
            }
            b"x".to_vec()
        }
    };
    let mut unpolled = pin!(locker.update("/d", lose_the_first_race()));
    tokio::select! {
        biased;
        () = in_turn.notified() => {}
        outcome = &mut unpolled => panic!("{outcome:?}"),
    }
    assert_eq!(soon(locker.update("/d", lose_the_first_race())).await.unwrap(), b"x");
}

#[tokio::test]
async fn racing_updates_are_all_applied_and_a_stale_version_is_refused() {
    let world = World::new().await;
    let lockers = [world.locker().await, world.locker().await];
    let append = |old: Option<&[u8]>| [old.unwrap_or_default(), b"x"].concat();
    soon(join_all((0..20).map(|index| lockers[index % 2].update("/deep/d", append))))
        .await
        .into_iter()
        .for_each(|outcome| drop(outcome.unwrap()));
    let (data, stat) = lockers[0].read("/deep/d").await.unwrap();
    assert_eq!(data.len(), 20);
    assert_eq!(lockers[1].compare_and_set("/deep/d", stat.version, "a").await.unwrap().version, stat.version + 1);
    assert_err!(lockers[0].compare_and_set("/deep/d", stat.version, "b").await, Error::BadVersion { .. });
    assert_err!(lockers[0].compare_and_set("/deep/d", -1, "b").await, Error::InvalidInput { .. });
}

#[tokio::test]
async fn a_new_leader_takes_over_the_ephemeral_node_of_one_whose_process_lives() {
    let world = World::new().await;
    let (old, new) = (world.locker().await, world.locker().await);
    let guard = lock(&old, "/lock").await;
    old.transaction(&guard).replace_ephemeral("/leader", "old").create("/plan", "kept").commit().await.unwrap();
    guard.unlock().await.unwrap();

    let guard = lock(&new, "/lock").await;
    let writes = || new.transaction(&guard);
    assert_eq!(new.read("/leader").await.unwrap().1.ephemeral_owner, old.session_id());
    assert_err!(writes().create_ephemeral("/leader", "new").commit().await, Error::NodeExists { .. });
    let refusal = writes().create_or_set("/leader", "new").commit().await;
    assert_err!(refusal, error if error.to_string().contains("replace_ephemeral"));
    assert_err!(writes().replace_ephemeral("/plan", "").commit().await, Error::NodeExists { .. });
    assert_eq!(new.read("/plan").await.map(|(data, stat)| (data, stat.ephemeral_owner)), Ok((b"kept".into(), None)));
    for _ in 0..3 {
        writes().replace_ephemeral("/leader", "new").commit().await.unwrap();
    }
    writes().create_or_set("/leader", "").replace_ephemeral("/leader", "newer").commit().await.unwrap();

    old.close().await;
    catch_up(&new).await;
    let (data, stat) = new.read("/leader").await.unwrap();
    assert_eq!((data, stat.ephemeral_owner), (b"newer".into(), new.session_id()));
}
