//! The mutex that keeps its node.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use zklock::{CachedMutex, Error, Locker, LossReason, ReentrantMutex};
use zklock_testcontainers::{Cut, Op};

use crate::support::*;

fn cached(locker: &Locker) -> CachedMutex {
    locker.mutex("/a").unwrap().cached(QUIET)
}

/// Leaves an idle node whose watches are in place, and returns its path.
async fn warm(world: &World<'_>, locker: &Locker) -> String {
    let node = soon(cached(locker).with_lock(async |hold| hold.node_path().to_owned())).await.unwrap();
    world.until_watched(&node).await;
    soon(cached(locker).lock()).await.unwrap().unlock().await.unwrap();
    catch_up(locker).await;
    node
}

#[tokio::test]
async fn turns_need_no_request_share_a_token_and_have_holds_of_their_own() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let node = warm(&world, &locker).await;
    proxy.hold_replies();
    proxy.clear();
    let first = cached(&locker).lock().await.unwrap();
    let ended = first.hold();
    assert_err!(cached(&locker).try_lock().await, Error::Busy { .. });
    assert_err!(cached(&locker).lock_timeout(Duration::from_millis(20)).await, Error::Busy { .. });
    first.unlock().await.unwrap();
    let second = soon(cached(&locker).try_lock()).await.unwrap();
    assert_eq!((second.token(), second.node_path()), (ended.token(), &*node));
    assert_eq!(ended.lost().await, LossReason::Released);
    assert_err!(locker.transaction(&ended).create("/late", "").commit().await, Error::Lost { .. });
    drop(second);
    let reentrant = ReentrantMutex::new(cached(&locker));
    soon(reentrant.with_lock(|_| reentrant.with_lock(async |_| ()))).await.unwrap().unwrap();
    let nested = soon(cached(&locker).with_lock(async |_| cached(&locker).lock().await)).await.unwrap();
    assert_err!(nested, Error::Deadlock { .. });
    assert_eq!(ops(&proxy), []);
}

#[tokio::test]
async fn an_idle_node_goes_after_the_latest_keep_or_with_its_locker() {
    let world = World::new().await;
    let locker = world.locker().await;
    for keep in [Duration::from_millis(50), Duration::ZERO] {
        warm(&world, &locker).await;
        locker.mutex("/a").unwrap().cached(keep).lock().await.unwrap().unlock().await.unwrap();
        world.queue_of("/a", 0).await;
    }
    drop(locker.mutex("/a").unwrap().cached(Duration::MAX).lock().await.unwrap());
    catch_up(&locker).await;
    assert_eq!(world.queue("/a").await.len(), 1);
    drop(locker);
    world.queue_of("/a", 0).await;

    let locker = world.locker().await;
    warm(&world, &locker).await;
    locker.close().await;
    assert_err!(soon(cached(&locker).lock()).await, Error::Closed);
}

#[tokio::test]
async fn a_rival_gets_an_idle_lock_without_a_listing_by_its_keeper() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    warm(&world, &locker).await;
    proxy.clear();
    let other = world.locker().await;
    drop(lock(&other, "/a").await);
    assert_eq!(ops(&proxy), [Op::Delete]);

    // A plain caller of the same locker is a rival too, and a try frees the lock for the next one.
    warm(&world, &locker).await;
    drop(lock(&locker, "/a").await);
    warm(&world, &locker).await;
    // A keeper that heard of the try at once could let go before the try has listed the queue.
    proxy.hold_replies();
    assert_err!(other.mutex("/a").unwrap().try_lock().await, Error::Busy { .. });
    proxy.release_replies();
    world.queue_of("/a", 0).await;
}

#[tokio::test]
async fn once_a_rival_has_queued_only_the_callers_that_were_waiting_go_before_it() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    warm(&world, &locker).await;
    let mutex = cached(&locker);
    let first = mutex.lock().await.unwrap();
    let (mut early, mut cancelled, mut late) = (mutex.lock().boxed(), mutex.lock().boxed(), mutex.lock().boxed());
    assert!((&mut cancelled).now_or_never().is_none() && (&mut early).now_or_never().is_none());
    let rival = world.waiter(&world.locker().await, "/a").await;
    until("word of the rival", async || proxy.notifications() > 0).await;
    // The answer comes after the event, so the keeper has seen that.
    locker.participants("/a").await.unwrap();
    assert!((&mut late).now_or_never().is_none());

    let token = first.token();
    drop((first, cancelled));
    let early = soon(early).await.unwrap();
    assert!(early.token() == token && !rival.is_finished());
    drop(early);
    assert!((&mut late).now_or_never().is_none());
    let between = granted(rival).await.token();
    assert!(token < between && between < soon(late).await.unwrap().token());
}

#[tokio::test]
async fn busy_sessions_exclude_each_other_and_none_starves() {
    let world = World::new().await;
    let (inside, served) = (Arc::new(AtomicBool::new(false)), Arc::new([const { AtomicUsize::new(0) }; 3]));
    let mut tasks = tokio::task::JoinSet::new();
    for session in 0..3 {
        let locker = world.locker().await;
        for _ in 0..20 {
            let (mutex, inside, served) = (cached(&locker), inside.clone(), served.clone());
            tasks.spawn(async move {
                let mut last = None;
                // Each session has to get ten nodes, however eager the others are.
                while served.iter().any(|nodes| nodes.load(Ordering::SeqCst) < 200) {
                    let guard = mutex.lock().await.unwrap();
                    assert!(!inside.swap(true, Ordering::SeqCst));
                    served[session].fetch_add((last.replace(guard.token()) < last).into(), Ordering::SeqCst);
                    tokio::task::yield_now().await;
                    inside.store(false, Ordering::SeqCst);
                }
            });
        }
    }
    soon(tasks.join_all()).await;
}

#[tokio::test]
async fn no_turn_starts_on_a_node_that_was_deleted_revoked_or_cut_off() {
    let world = World::new().await;
    let ((locker, proxy), operator) = (world.proxied(NORMAL).await, world.locker().await);
    let next_node = async || soon(cached(&locker).lock()).await.unwrap().node_path().to_owned();

    let node = warm(&world, &locker).await;
    let turn = cached(&locker).lock().await.unwrap();
    world.delete(&node).await;
    assert_eq!(soon(turn.lost()).await, LossReason::NodeDeleted);
    drop(turn);
    assert_ne!(next_node().await, node);

    // A revoked turn goes on, and an idle node goes at once.
    for during_turn in [true, false] {
        let node = warm(&world, &locker).await;
        let turn = Some(cached(&locker).lock().await.unwrap()).filter(|_| during_turn);
        assert!(operator.revoke(&operator.participants("/a").await.unwrap()[0]).await.unwrap());
        if let Some(turn) = turn {
            soon(turn.revoked()).await;
            catch_up(&locker).await;
            assert_eq!((turn.check(), world.queue("/a").await), (Ok(()), vec![node]));
        }
        world.queue_of("/a", 0).await;
    }

    for expire in [false, true] {
        let node = warm(&world, &locker).await;
        let cut_off = async {
            assert_err!(cached(&locker).lock_timeout(Duration::from_millis(100)).await, Error::Unreachable { .. });
        };
        while_cut_off(&locker, &proxy, expire, cut_off).await;
        assert_ne!(next_node().await, node);
    }
}

#[tokio::test]
async fn a_silent_server_ends_the_turns_before_a_rival_can_start() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(SHORT).await;
    warm(&world, &locker).await;
    proxy.cut(Cut::Silence);
    let rival = world.waiter(&world.locker().await, "/a").await;
    while let Ok(turn) = cached(&locker).lock_timeout(Duration::from_millis(100)).await {
        assert!(!rival.is_finished() || turn.check().is_err());
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    granted(rival).await.check().unwrap();
}

#[tokio::test]
async fn a_turn_with_a_write_unanswered_gives_the_node_up() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let node = warm(&world, &locker).await;
    let turn = cached(&locker).lock().await.unwrap();
    proxy.hold_replies();
    proxy.clear();
    tokio::select! {
        outcome = locker.transaction(&turn).create("/written", "").commit() => panic!("{outcome:?}"),
        () = until("the write", async || ops(&proxy).contains(&Op::Multi)) => drop(turn),
    }
    let mutex = cached(&locker);
    let next = tokio::spawn(begun(async move { mutex.lock().await }));
    until("the delete", async || ops(&proxy).contains(&Op::Delete)).await;
    until_sent(&locker, &proxy).await;
    let_tasks_run().await;
    assert!(!next.is_finished());
    proxy.release_replies();
    assert_ne!(granted(next).await.node_path(), node);
}

#[tokio::test]
async fn a_node_serves_only_handles_with_its_data() {
    let world = World::new().await;
    let locker = world.locker().await;
    for data in ["one", "two"] {
        let _turn = cached(&locker).with_data(data).unwrap().lock().await.unwrap();
        assert_eq!(cached(&locker).participants().await.unwrap()[0].data, data.as_bytes());
    }
}

#[tokio::test]
async fn threads_take_turns_too() {
    let world = World::new().await;
    let locker = world.locker().await;
    let node = warm(&world, &locker).await;
    let mutex = zklock::blocking::Locker::from(locker).mutex("/a").unwrap().cached(QUIET);
    let total = AtomicUsize::new(0);
    let add = |hold: zklock::Hold| {
        assert_eq!(hold.node_path(), node);
        total.store(total.load(Ordering::SeqCst) + 1, Ordering::SeqCst);
    };
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..1000).for_each(|_| mutex.with_lock(add).unwrap()));
        }
    });
    assert_eq!(total.into_inner(), 4000);
}

#[tokio::test]
async fn a_turn_that_is_lost_keeps_no_local_caller_waiting() {
    for loss in [LossReason::Closed, LossReason::SessionExpired, LossReason::NodeDeleted] {
        let world = World::new().await;
        let (locker, proxy) = world.proxied(NORMAL).await;
        let (first, mutex) = (cached(&locker).lock().await.unwrap(), cached(&locker));
        let waiter = tokio::spawn(async move { mutex.lock().await });
        soon(first.contended()).await;
        match loss {
            LossReason::Closed => locker.close().await,
            LossReason::SessionExpired => while_cut_off(&locker, &proxy, true, async {}).await,
            _ => world.delete(first.node_path()).await,
        }
        let second = soon(waiter).await.unwrap();
        assert_err!(first.check(), Error::Lost { .. });
        if loss == LossReason::Closed {
            assert_err!(second, Error::Closed);
            assert_err!(cached(&locker).try_lock().await, Error::Closed);
            continue;
        }
        let second = second.unwrap();
        assert!(second.token() > first.token());
        // The late release of the lost turn must not end its successor's.
        drop(first);
        assert_err!(cached(&locker).try_lock().await, Error::Busy { .. });
        assert_err!(world.locker().await.mutex("/a").unwrap().try_lock().await, Error::Busy { .. });
        catch_up(&locker).await;
        second.unlock().await.unwrap();
    }
}

#[tokio::test]
async fn idle_nodes_leave_room_for_other_locks() {
    let world = World::new().await;
    let (locker, long) = (world.locker().await, "k".repeat(900));
    for chunk in 0..25 {
        let mutexes = (0..100).map(|key| locker.mutex(&format!("/{long}{chunk}-{key}")).unwrap().cached(QUIET));
        let turns = mutexes.map(async |mutex| mutex.with_lock(async |_| ()).await);
        soon(futures_util::future::try_join_all(turns)).await.unwrap();
    }
    assert_eq!(world.queue(&format!("/{long}0-0")).await.len(), 1);
    world.queue_of(&format!("/{long}24-99"), 0).await;
}
