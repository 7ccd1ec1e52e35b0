//! Plain writes, and the steps of a transaction that depend on what exists.

use futures_util::future::join_all;
use zklock::Error;
use zklock_testcontainers::{Cut, Op};

use crate::support::*;

#[tokio::test]
async fn plain_writes_do_what_they_say_or_name_what_is_in_the_way() {
    let world = World::new().await;
    let locker = world.locker().await;
    assert_eq!(locker.exists("/d").await, Ok(None));
    assert_err!(locker.set("/d", "").await, Error::NoNode { .. });
    assert_err!(locker.delete("/d").await, Error::NoNode { .. });
    assert_eq!(locker.create_sequential("/d/job-", "a").await.unwrap(), "/d/job-0000000000");
    assert_eq!(locker.create_sequential("/d/", "b").await.unwrap(), "/d/0000000001");
    let stat = locker.set("/d", "x").await.unwrap();
    assert_eq!((stat.version, locker.exists("/d").await), (1, Ok(Some(stat))));
    assert_err!(locker.delete("/d").await, Error::NotEmpty { .. });
    locker.delete("/d/0000000001").await.unwrap();
    assert_eq!(locker.children("/d").await.unwrap(), ["job-0000000000"]);
    assert_err!(locker.create_sequential("job-", "").await, Error::InvalidInput { .. });
    assert_err!(locker.delete_recursive("/").await, Error::InvalidInput { .. });
    assert_err!(locker.delete("/").await, Error::InvalidInput { .. });
}

#[tokio::test]
async fn a_recursive_delete_is_batched_and_outlasts_a_lost_reply_and_a_rival() {
    let world = World::new().await;
    let ((locker, proxy), other) = (world.proxied(QUIET).await, world.locker().await);
    let guard = lock(&other, "/tree-lock").await;
    let paths = (0..3000).map(|index| format!("/tree/{}/{}/{index}", index % 7, index % 50));
    let paths = paths.chain(["/tree".to_owned() + &"/deep".repeat(40)]);
    let plant = paths.fold(other.transaction(&guard).with_parents(), |steps, path| steps.create(&path, ""));
    plant.clone().commit().await.unwrap();
    let trap = proxy.swallow_reply(Op::Multi, Cut::Reset);
    let (outcome, ()) = tokio::join!(locker.delete_recursive("/tree"), async {
        until("the cut", async || trap.sprung()).await;
        proxy.heal();
    });
    outcome.unwrap();
    assert_eq!(other.children("/").await.unwrap(), ["tree-lock"]);
    assert!(ops(&proxy).len() < 500, "{} requests", ops(&proxy).len());

    plant.commit().await.unwrap();
    assert_eq!(tokio::join!(locker.delete_recursive("/tree"), other.delete_recursive("/tree")), (Ok(()), Ok(())));
    assert_eq!(other.exists("/tree").await, Ok(None));
    locker.delete_recursive("/tree").await.unwrap();
}

#[tokio::test]
async fn a_transaction_makes_what_is_missing_and_nothing_if_it_fails() {
    let world = World::new().await;
    let locker = world.locker().await;
    let guard = lock(&locker, "/lock").await;
    let start = || locker.transaction(&guard).create_or_set("/a/b/c", "1");
    assert_err!(start().commit().await, Error::NoNode { .. });
    assert_err!(start().with_parents().delete("/missing").commit().await, Error::NoNode { path, .. } if path == "/missing");
    assert_eq!(locker.exists("/a").await, Ok(None));

    start().create_or_set("/a/b/c", "2").create_ephemeral("/a/e/me", "").with_parents().commit().await.unwrap();
    assert_eq!(locker.read("/a/b/c").await.unwrap().0, b"2");
    start().delete("/a/b/c").create_or_set("/a/b/c", "3").commit().await.unwrap();
    let (data, stat) = locker.read("/a/b/c").await.unwrap();
    assert_eq!((&*data, stat.version), (&b"3"[..], 0));

    guard.unlock().await.unwrap();
    assert_eq!(world.queue("/a/e").await, ["/a/e/me"]);
    locker.close().await;
    world.queue_of("/a/e", 0).await;
}

#[tokio::test]
async fn transactions_that_race_to_make_the_same_nodes_all_commit() {
    let world = World::new().await;
    let racers = join_all((0..4).map(async |index| {
        let (locker, proxy) = world.proxied(NORMAL).await;
        let guard = lock(&locker, &format!("/lock{index}")).await;
        // They start each round together, and none hears of a step before the others have taken theirs.
        proxy.delay(std::time::Duration::from_millis(50));
        (locker, guard, proxy)
    }))
    .await;
    for round in 0..10 {
        let path = format!("/{round}/deep/shared");
        soon(join_all(racers.iter().map(async |(locker, guard, _)| {
            locker.transaction(guard).with_parents().create_or_set(&path, "").commit().await.unwrap();
        })))
        .await;
        assert_eq!(world.raw.get_data(&format!("/{round}/deep/shared")).await.unwrap().1.version, 3);
    }
}

#[tokio::test]
async fn the_documented_retry_commits_once_whether_the_request_or_the_reply_was_lost() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let guard = lock(&locker, "/lock").await;
    locker.create("/plan", "").await.unwrap();
    for (version, reply) in [(0, true), (1, false)] {
        let once = locker.transaction(&guard).check_version("/plan", version).set_data("/plan", "next");
        let _ =
            if reply { proxy.swallow_reply(Op::Multi, Cut::Reset) } else { proxy.drop_request(Op::Multi, Cut::Reset) };
        assert_err!(once.clone().commit().await, Error::UnknownOutcome { .. });
        proxy.heal();
        let again = once.commit().await;
        assert!(if reply { matches!(again, Err(Error::BadVersion { .. })) } else { again.is_ok() }, "{again:?}");
        assert_eq!(locker.read("/plan").await.unwrap().1.version, version + 1);
    }
}

#[tokio::test]
async fn ephemeral_nodes_count_against_the_lockers_limit_until_they_go() {
    let world = World::new().await;
    let locker = world.locker().await;
    let guard = lock(&locker, "/lock").await;
    let create = |batch: usize| {
        let paths = (0..200).map(|index| format!("/e{batch}/{index:04000}"));
        paths.fold(locker.transaction(&guard).with_parents(), |steps, path| steps.create_ephemeral(&path, "")).commit()
    };
    create(0).await.unwrap();
    create(1).await.unwrap();
    assert_err!(create(2).await, Error::LimitExceeded { .. });
    locker.delete_recursive("/e0").await.unwrap();
    until("room again", async || create(2).await.is_ok()).await;
}

#[tokio::test]
async fn a_sequential_node_never_lands_beside_the_chroot() {
    let world = World::new().await;
    let locker = world.locker().await;
    for prefix in ["", "/"] {
        assert_err!(locker.create_sequential(prefix, "").await, Error::InvalidInput { .. });
        assert_err!(locker.presence_sequential(prefix, "").await, Error::InvalidInput { .. });
    }
}
