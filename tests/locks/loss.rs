//! A holder hears of a loss before anyone else gets the lock, and a dead node grants nothing.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use zklock::{Error, Locker, LossReason, SessionEvent};
use zklock_testcontainers::Cut;

use crate::cleanup::for_each_cut;
use crate::support::*;

#[tokio::test]
async fn a_cut_holder_is_told_before_its_successor_is_granted() {
    for_each_cut(async |world, cut| {
        let (locker, proxy) = world.proxied(SHORT).await;
        let guard = lock(&locker, "/a").await;
        let next = world.waiter(&world.locker().await, "/a").await;
        proxy.cut(cut);
        assert_eq!(soon(guard.lost()).await, LossReason::LeaseExpired);
        assert!(!next.is_finished());
        assert!(granted(next).await.token() > guard.token());
        assert_err!(guard.unlock().await, Error::Lost { reason: LossReason::LeaseExpired, .. });
    })
    .await;
}

#[tokio::test]
async fn a_short_outage_costs_a_holder_nothing() {
    for_each_cut(async |world, cut| {
        let (locker, proxy) = world.proxied(NORMAL).await;
        let guard = lock(&locker, "/a").await;
        proxy.cut(cut);
        tokio::time::sleep(NORMAL / 4).await;
        let low = guard.valid_for();
        proxy.heal();
        until("a renewal", async || guard.check().map(|()| guard.valid_for() > low + NORMAL / 8).unwrap()).await;
    })
    .await;
}

#[tokio::test]
async fn loss_is_final_and_the_node_stays_until_the_guard_goes() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(NORMAL).await;
    let (guard, session) = (lock(&locker, "/a").await, locker.session_id());
    let (neighbour, rival) = (world.waiter(&locker, "/a").await, world.waiter(&world.locker().await, "/a").await);
    let queue = world.queue("/a").await;
    proxy.cut(Cut::Reset);
    soon(guard.lost()).await;
    proxy.heal();

    lock(&locker, "/other").await.check().unwrap();
    assert_eq!(locker.session_id(), session);
    assert_err!(guard.check(), Error::Lost { reason: LossReason::LeaseExpired, .. });
    assert!(!neighbour.is_finished() && !rival.is_finished());
    drop(guard);
    assert_eq!(granted(neighbour).await.node_path(), queue[1]);
    granted(rival).await.check().unwrap();
}

#[tokio::test]
async fn no_guard_is_handed_out_on_a_stale_lease() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(SHORT).await;
    let mutex = locker.mutex("/a").unwrap();
    // Granted, but not picked up until the lease has gone.
    let mut unpolled = Box::pin(mutex.lock());
    assert!(futures_util::FutureExt::now_or_never(&mut unpolled).is_none());
    let stale = world.queue_of("/a", 1).await.remove(0);
    world.until_watched(&stale).await;
    proxy.cut(Cut::Silence);
    let rival = lock(&world.locker().await, "/a").await;
    // The watch has shown that the grant is there, so one poll would return it.
    let unpolled = begun(unpolled);
    proxy.heal();
    let token = rival.token();
    drop(rival);
    assert!(soon(unpolled).await.unwrap().token() > token);
}

#[tokio::test]
async fn with_lock_drops_its_body_on_loss_and_checks_after_it() {
    let world = World::new().await;
    let mutex = world.locker().await.mutex("/a").unwrap();
    let endless = mutex.with_lock(async |hold| {
        world.delete(hold.node_path()).await;
        std::future::pending::<()>().await;
    });
    assert_err!(soon(endless).await, Error::Lost { reason: LossReason::NodeDeleted, .. });

    let operator = zklock::blocking::Locker::from(world.locker().await);
    let never_yields = mutex.with_lock(async |hold| {
        operator.evict(&operator.participants("/a").unwrap()[0]).unwrap();
        hold.lost_blocking(DEADLINE)
    });
    assert_err!(never_yields.await, Error::Lost { reason: LossReason::NodeDeleted, .. });
}

#[tokio::test]
async fn with_lock_does_not_reenter_a_lost_hold() {
    let world = World::new().await;
    let mutex = world.locker().await.reentrant_mutex("/a").unwrap();
    let operator = zklock::blocking::Locker::from(world.locker().await);
    let mut inner = None;
    let outer = mutex.with_lock(async |hold| {
        operator.evict(&operator.participants("/a").unwrap()[0]).unwrap();
        hold.lost_blocking(DEADLINE);
        inner = Some(mutex.with_lock(async |_| panic!("entered a lost hold")).await);
    });
    assert_err!(soon(outer).await, Error::Lost { reason: LossReason::NodeDeleted, .. });
    assert_err!(inner.unwrap(), Error::Lost { reason: LossReason::NodeDeleted, .. });
}

#[tokio::test]
async fn a_holder_whose_node_is_deleted_is_told_without_a_heartbeat() {
    let world = World::new().await;
    let (locker, _proxy) = world.proxied(QUIET).await;
    for watched in [false, true] {
        let guard = lock(&locker, "/a").await;
        if watched {
            world.until_watched(guard.node_path()).await;
        }
        world.delete(guard.node_path()).await;
        assert_eq!(soon(guard.lost()).await, LossReason::NodeDeleted);
    }
}

#[tokio::test]
async fn a_waiter_whose_node_goes_during_a_cut_is_not_granted_on_it() {
    for_each_cut(async |world, cut| {
        let holder = lock(&world.locker().await, "/a").await;
        let (locker, proxy) = world.proxied(NORMAL).await;
        let (second, third) = (world.waiter(&locker, "/a").await, world.waiter(&world.locker().await, "/a").await);
        let dead = world.queue("/a").await.remove(1);
        world.until_watched(&dead).await;
        let mut events = locker.events();
        proxy.cut(cut);
        until_event(&mut events, SessionEvent::Disconnected).await;
        world.delete(&dead).await;
        drop(holder);
        let third = granted(third).await;
        proxy.heal();
        world.queue_of("/a", 2).await;
        assert!(!second.is_finished());
        drop(third);
        assert_ne!(granted(second).await.node_path(), dead);
    })
    .await;
}

#[tokio::test]
async fn a_release_that_a_waiter_missed_during_a_cut_still_reaches_it() {
    for_each_cut(async |world, cut| {
        let holder = lock(&world.locker().await, "/a").await;
        let (locker, proxy) = world.proxied(NORMAL).await;
        let waiter = world.waiter(&locker, "/a").await;
        let node = world.queue("/a").await.remove(1);
        world.until_watched(&node).await;
        let mut events = locker.events();
        proxy.cut(cut);
        until_event(&mut events, SessionEvent::Disconnected).await;
        holder.unlock().await.unwrap();
        proxy.heal();
        assert_eq!(granted(waiter).await.node_path(), node);
    })
    .await;
}

#[tokio::test]
async fn code_that_blocks_its_runtime_cannot_starve_the_session() {
    let world = World::new().await;
    let locker = world.locker_with(Locker::builder().session_timeout(SHORT)).await;
    let guard = lock(&locker, "/a").await;
    std::thread::sleep(SHORT + Duration::from_secs(1));
    guard.check().unwrap();
    assert_eq!(world.queue("/a").await, [guard.node_path()]);
}

/// The test runs itself as the process that is paused.
#[tokio::test]
async fn a_paused_holder_fails_its_very_first_check_and_its_write() {
    const SERVERS: &str = "PAUSED_HOLDER_SERVERS";
    if let Ok(servers) = std::env::var(SERVERS) {
        let locker = Locker::builder().session_timeout(SHORT).connect(&servers).await.unwrap();
        let guard = lock(&locker, "/a").await;
        eprintln!("holding");
        std::io::stdin().read_line(&mut String::new()).unwrap();
        assert_err!(guard.check(), Error::Lost { .. });
        assert_err!(locker.transaction(&guard).create("/late", "").commit().await, Error::Lost { .. });
        return;
    }
    let world = World::new().await;
    let mut child = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "loss::a_paused_holder_fails_its_very_first_check_and_its_write", "--nocapture"])
        .env(SERVERS, world.connect_string())
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "holding");
    let pid = Pid::from_child(&child);
    kill_process(pid, Signal::STOP).unwrap();
    let _successor = lock(&world.locker().await, "/a").await;
    writeln!(child.stdin.as_ref().unwrap()).unwrap();
    kill_process(pid, Signal::CONT).unwrap();
    assert!(child.wait().unwrap().success(), "{}", lines.collect::<Vec<_>>().join("\n"));
    assert_eq!(world.raw.check_stat("/late").await, Ok(None));
}

#[tokio::test]
async fn a_job_that_has_the_guard_keeps_the_next_holder_out_after_its_caller_has_gone() {
    let world = World::new().await;
    let locker = world.locker().await;
    let mutex = locker.mutex("/a").unwrap();
    let ((started, has_started), (finish, may_finish)) = (tokio::sync::oneshot::channel(), std::sync::mpsc::channel());
    let work = move |_| started.send(()).map(|()| may_finish.recv());
    let caller = tokio::spawn(async move {
        let guard = mutex.lock().await?;
        let job = tokio::task::spawn_blocking(move || (work(guard.token()), guard));
        job.await.unwrap().1.unlock().await
    });
    soon(has_started).await.unwrap();
    let next = world.waiter(&locker, "/a").await;
    caller.abort();
    assert!(caller.await.unwrap_err().is_cancelled());
    catch_up(&locker).await;
    assert!(!next.is_finished());
    finish.send(()).unwrap();
    granted(next).await.check().unwrap();
}
