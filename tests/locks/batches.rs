//! Many locks at once, whose requests travel together.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use zklock::{Error, Guard, Locker};
use zklock_testcontainers::{self as kit, Cut, Op};
use zookeeper_client as zk;

use crate::support::*;

const KEYS: usize = 200;

fn key(index: usize) -> String {
    format!("/locks/k{index}")
}

async fn lock_all(locker: &Locker) -> Vec<Result<Guard, Error>> {
    soon(join_all((0..KEYS).map(async |index| locker.mutex(&key(index))?.lock().await))).await
}

async fn unlock_all(guards: Vec<Guard>) {
    soon(try_join_all(guards.into_iter().map(Guard::unlock))).await.unwrap();
}

/// A locker behind a slow proxy, with nothing recorded. Every locker node exists.
async fn prepared(world: &World<'_>) -> (Locker, Proxy) {
    world.used_locker_nodes(KEYS).await;
    let (locker, proxy) = world.proxied(QUIET).await;
    proxy.delay(Duration::from_millis(400));
    proxy.clear();
    (locker, proxy)
}

/// Each guard's node is the only one at its path, and its token is that node's `czxid`.
async fn assert_sole_holders(world: &World<'_>, guards: &[Guard]) {
    for guard in guards {
        assert_eq!(world.queue(guard.path()).await, [guard.node_path()]);
        assert_eq!(world.raw.check_stat(guard.node_path()).await.unwrap().unwrap().czxid, guard.token().get());
    }
}

#[tokio::test]
async fn free_locks_share_their_requests_and_still_take_one_round_trip() {
    let world = World::new().await;
    let (locker, proxy) = prepared(&world).await;
    // The first holders may watch their nodes before the last are granted, which `round_trips` would count.
    let without_own_watches = || ops(&proxy).into_iter().filter(|op| *op != Op::GetData).count();
    // Those reads are refused, so a grant that waited for one would never come.
    proxy.refuse(Op::GetData, THROTTLED, usize::MAX);
    proxy.hold_replies();
    let (outcomes, sent_before_any_reply) = tokio::join!(lock_all(&locker), async {
        for index in 0..KEYS {
            world.queue_of(&key(index), 1).await;
        }
        until_sent(&locker, &proxy).await;
        let sent = without_own_watches();
        proxy.release_replies();
        sent
    });
    assert_eq!(without_own_watches(), sent_before_any_reply, "{:?}", ops(&proxy));
    proxy.disarm();
    let guards: Vec<_> = outcomes.into_iter().map(Result::unwrap).collect();
    assert_sole_holders(&world, &guards).await;
    unlock_all(guards).await;
    assert!(without_own_watches() < KEYS, "{:?}", ops(&proxy));
}

#[tokio::test]
async fn a_missing_closed_or_taken_path_harms_no_other_in_its_batch() {
    let world = World::new().await;
    let (locker, _proxy) = prepared(&world).await;
    world.delete(&key(50)).await;
    world.raw.allow(&key(100), zk::Permission::READ).await;
    let _rival = lock(&world.locker().await, &key(150)).await;
    let mut outcomes = soon(join_all((0..KEYS).map(async |index| locker.mutex(&key(index))?.try_lock().await))).await;
    assert_err!(outcomes.remove(150), Error::Busy { .. });
    assert_err!(outcomes.remove(100), Error::PermissionDenied { .. });
    let mut guards: Vec<_> = outcomes.into_iter().map(Result::unwrap).collect();
    assert_sole_holders(&world, &guards).await;

    // The same for the deletes: one node is gone, and one may not be deleted.
    let stuck = guards.remove(120);
    world.raw.allow(stuck.path(), zk::Permission::READ).await;
    world.delete(guards[60].node_path()).await;
    guards.insert(120, stuck);
    let paths = Vec::from_iter(guards.iter().map(|guard| guard.path().to_owned()));
    for (index, outcome) in soon(join_all(guards.into_iter().map(Guard::unlock))).await.into_iter().enumerate() {
        match index {
            120 => assert_err!(outcome, Error::PermissionDenied { .. }),
            60 => assert!(matches!(outcome, Ok(()) | Err(Error::Lost { .. }))),
            _ => assert_eq!((outcome, world.queue(&paths[index]).await), (Ok(()), vec![])),
        }
    }
}

#[tokio::test]
async fn a_batch_whose_request_or_reply_is_lost_leaves_one_node_each_and_then_none() {
    for lose in [kit::Proxy::swallow_reply, kit::Proxy::drop_request] {
        let world = World::new().await;
        let (locker, proxy) = prepared(&world).await;
        let heal_after = async |trap: zklock_testcontainers::Trap| {
            until("the loss", async || trap.sprung()).await;
            proxy.heal();
        };
        let trap = lose(&proxy, Op::Multi, Cut::Reset);
        let (guards, ()) = tokio::join!(lock_all(&locker), heal_after(trap));
        let guards: Vec<_> = guards.into_iter().map(Result::unwrap).collect();
        assert_sole_holders(&world, &guards).await;

        let trap = lose(&proxy, Op::Multi, Cut::Reset);
        tokio::join!(unlock_all(guards), heal_after(trap));
        for index in 0..KEYS {
            assert_eq!(world.queue(&key(index)).await, [""; 0]);
        }
    }
}

#[tokio::test]
async fn callers_of_one_path_keep_their_order_and_get_tokens_of_their_own() {
    let world = World::new().await;
    let (locker, _proxy) = prepared(&world).await;
    let cycle = async |index: usize| locker.mutex(&key(index % 50))?.with_lock(async |hold| hold.token()).await;
    let tokens = soon(join_all((0..KEYS).map(cycle))).await;
    for index in 50..KEYS {
        assert!(tokens[index - 50].clone().unwrap() < tokens[index].clone().unwrap(), "{index}");
    }
}

#[tokio::test]
async fn no_batch_passes_a_low_request_limit() {
    let server = server_builder().jvm_flags(["-Djute.maxbuffer=20000"]).start().unwrap();
    let world = World::on(&server).await;
    let (locker, proxy) = world.proxied_with(Locker::builder().identity("i".repeat(300)).session_timeout(QUIET)).await;
    // A slow first handshake is joined by a second one.
    catch_up(&locker).await;
    proxy.clear();
    proxy.delay(Duration::from_millis(100));
    // Few enough that the server can still close the session in one transaction.
    for length in [1, 100, 400, 900] {
        let paths =
            Vec::from_iter((0..(30_000 / (length + 100))).map(|index| format!("/{}{index}", "p".repeat(length))));
        for _ in 0..2 {
            let locks = paths.iter().map(async |path| locker.mutex(path)?.lock().await);
            unlock_all(soon(try_join_all(locks)).await.unwrap()).await;
        }
    }
    assert!(ops(&proxy).contains(&Op::Multi) && ops(&proxy).contains(&Op::MultiRead));
    assert_eq!(proxy.connections(), 0);
}

#[tokio::test]
async fn a_batched_listing_still_waits_behind_an_unknown_ephemeral_node() {
    let world = World::new().await;
    let (locker, _proxy) = prepared(&world).await;
    world.create(&format!("{}/x-", key(100)), b"", zk::CreateMode::EphemeralSequential).await;
    world.create(&format!("{}/x-", key(101)), b"", zk::CreateMode::PersistentSequential).await;
    let outcomes = soon(join_all((0..KEYS).map(async |index| locker.mutex(&key(index))?.try_lock().await))).await;
    assert_eq!(Vec::from_iter((0..KEYS).filter(|index| outcomes[*index].is_err())), [100]);
}
