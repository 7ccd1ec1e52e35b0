//! The read/write lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::task::JoinHandle;
use zklock::{Dialect, Error, Guard, Locker, Owner, RwLockSide};
use zklock_testcontainers::{Cut, Op};

use crate::support::*;

async fn queue_at(world: &World<'_>, side: &RwLockSide) -> JoinHandle<Result<Guard, Error>> {
    let side = side.clone();
    world.enqueue("/a", async move { side.lock(&Owner::new()).await }).await
}

/// Runs `case` in each dialect, with all its locks in one session and with each in its own.
async fn in_every_setting(case: impl AsyncFn(&World<'_>, [zklock::RwLock; 4])) {
    for dialect in [Dialect::Curator, Dialect::Kazoo] {
        for sessions in [1, 4] {
            let world = World::new().await;
            let lockers = join_all((0..sessions).map(|_| world.locker_with(Locker::builder().dialect(dialect)))).await;
            case(&world, std::array::from_fn(|index| lockers[index % sessions].rwlock("/a").unwrap())).await;
        }
    }
}

#[tokio::test]
async fn a_downgrade_whose_reply_is_lost_makes_one_node() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(NORMAL).await;
    let (rwlock, owner) = (locker.rwlock("/a").unwrap(), Owner::new());
    let writing = rwlock.write().lock(&owner).await.unwrap();
    let trap = proxy.swallow_reply(Op::Create, Cut::Reset);
    let (reading, ()) = tokio::join!(soon(rwlock.read().lock(&owner)), async {
        until("the cut", async || trap.sprung()).await;
        proxy.heal();
    });
    writing.unlock().await.unwrap();
    assert_eq!(world.queue("/a").await, [reading.as_ref().unwrap().node_path()]);
}

#[tokio::test]
async fn a_reader_that_waits_only_for_the_server_is_not_told_busy() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let rwlock = locker.rwlock("/a").unwrap();
    let _reading = rwlock.read().lock(&Owner::new()).await.unwrap();
    proxy.hold_replies();
    assert_err!(rwlock.read().lock_timeout(&Owner::new(), Duration::from_millis(300)).await, Error::Unreachable { .. });
}

#[tokio::test]
async fn a_reader_reenters_past_a_queued_writer_and_an_upgrade_fails_at_once() {
    let world = World::new().await;
    let (rwlock, owner) = (world.locker().await.rwlock("/a").unwrap(), Owner::new());
    let reading = rwlock.read().lock(&owner).await.unwrap();
    let writer = queue_at(&world, rwlock.write()).await;
    assert_eq!(rwlock.read().try_lock(&owner).await.unwrap().token(), reading.token());
    assert_err!(soon(rwlock.write().lock(&owner)).await, Error::Deadlock { .. });
    drop(reading);
    drop(granted(writer).await);

    let upgrade = rwlock.read().with_lock(|_| rwlock.write().with_lock(|_| async {}));
    assert_err!(soon(upgrade).await.unwrap(), Error::Deadlock { .. });
    let nested = rwlock.write().with_lock(|_| rwlock.read().with_lock(|_| rwlock.write().with_lock(async |_| 7)));
    assert_eq!(soon(nested).await, Ok(Ok(Ok(7))));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_crowd_that_reads_writes_downgrades_and_gives_up_never_conflicts() {
    in_every_setting(async |world, locks| {
        // Readers inside, or minus one for a writer.
        let inside = Arc::new(AtomicI32::new(0));
        let tasks = (0..8).map(|seed| {
            let (rwlock, inside, mut random) =
                (locks[seed % 4].clone(), inside.clone(), fastrand::Rng::with_seed(seed as u64));
            tokio::spawn(async move {
                let mut grants = 0;
                for _ in 0..40 {
                    let (owner, patience) =
                        (Owner::new(), Duration::from_millis([2, 60_000, 60_000][random.usize(..3)]));
                    let reading = if random.bool() {
                        let Ok(reading) = rwlock.read().lock_timeout(&owner, patience).await else { continue };
                        assert!(inside.fetch_add(1, Ordering::SeqCst) >= 0);
                        reading
                    } else {
                        let Ok(_writing) = rwlock.write().lock_timeout(&owner, patience).await else { continue };
                        assert_eq!(inside.swap(-1, Ordering::SeqCst), 0);
                        let reading = rwlock.read().lock(&owner).await.unwrap();
                        assert_eq!(inside.swap(1, Ordering::SeqCst), -1);
                        reading
                    };
                    tokio::time::sleep(Duration::from_millis(1)).await;
                    assert!(inside.fetch_sub(1, Ordering::SeqCst) > 0);
                    drop(reading);
                    grants += 1;
                }
                grants
            })
        });
        let grants: usize = soon(join_all(tasks)).await.into_iter().map(Result::unwrap).sum();
        assert!((1..8 * 40).contains(&grants), "{grants} grants, so either all calls or none gave up");
        world.queue_of("/a", 0).await;
    })
    .await;
}

#[tokio::test]
async fn plain_sides_need_no_owner_and_never_reenter() {
    let world = World::new().await;
    let rwlock = world.locker().await.rwlock("/a").unwrap();
    let (read, write) = (rwlock.read().plain(), rwlock.write().plain());
    let readers = (read.lock().await.unwrap(), read.try_lock().await.unwrap());
    assert_err!(write.try_lock().await, zklock::Error::Busy { .. });
    drop(readers);
    let _writer = soon(write.lock()).await.unwrap();
    assert_err!(write.try_lock().await, zklock::Error::Busy { .. });
    assert_err!(read.try_lock().await, zklock::Error::Busy { .. });
}
