//! No way out of a call leaves a node behind while the session lives.

use std::future::poll_fn;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::join_all;
use zklock::{Error, Locker};
use zklock_testcontainers::{Cut, Op};

use crate::support::*;

/// Runs `case` for each kind of cut, side by side.
pub(crate) async fn for_each_cut(case: impl AsyncFn(World<'static>, Cut)) {
    join_all(Cut::ALL.map(async |cut| case(World::new().await, cut).await)).await;
}

/// Polls `work` at most `polls` times, each time only after it has asked to be. True if it finished.
async fn finishes_within<T>(polls: usize, work: impl Future<Output = T>) -> bool {
    let (mut work, mut left) = (pin!(work), polls);
    let polling = poll_fn(|context| match left.checked_sub(1) {
        None => false.into(),
        Some(fewer) => {
            left = fewer;
            work.as_mut().poll(context).map(|_| true)
        }
    });
    tokio::time::timeout(Duration::from_secs(1), polling).await.unwrap_or(false)
}

#[tokio::test]
async fn a_create_whose_reply_is_lost_is_adopted() {
    for_each_cut(async |world, cut| {
        let holder = lock(&world.locker().await, "/a").await;
        let (locker, proxy) = world.proxied(NORMAL).await;
        let trap = proxy.swallow_reply(Op::Create, cut);
        let waiter = world.waiter(&locker, "/a").await;
        let created = world.queue("/a").await.remove(1);
        until("the cut", async || trap.sprung()).await;
        proxy.heal();
        drop(holder);
        let guard = granted(waiter).await;
        assert_eq!(guard.node_path(), created);
        assert_eq!(guard.token().get(), world.raw.check_stat(&created).await.unwrap().unwrap().czxid);
        assert_eq!(world.queue("/a").await, [created]);
    })
    .await;
}

#[tokio::test]
async fn a_lost_request_or_reply_at_any_step_leaves_one_node_and_then_none() {
    for_each_cut(async |world, cut| {
        for (op, reaches_server) in
            [Op::Create, Op::GetChildren, Op::Delete].into_iter().flat_map(|op| [(op, true), (op, false)])
        {
            let (locker, proxy) = world.proxied(NORMAL).await;
            let path = format!("/{op:?}/{reaches_server}");
            let trap = if reaches_server { proxy.swallow_reply(op, cut) } else { proxy.drop_request(op, cut) };
            let cycle = async {
                let guard = lock(&locker, &path).await;
                assert_eq!(world.queue(&path).await, [guard.node_path()]);
                guard.unlock().await.unwrap();
                assert_eq!(world.queue(&path).await, [""; 0]);
            };
            tokio::join!(cycle, async {
                until("the cut", async || trap.sprung()).await;
                proxy.heal();
            });
        }
    })
    .await;
}

#[tokio::test]
async fn a_create_that_outlives_its_call_is_removed_when_the_link_returns() {
    for_each_cut(async |world, cut| {
        let (locker, proxy) = world.proxied(NORMAL).await;
        lock(&locker, "/a").await.unlock().await.unwrap();
        let session = locker.session_id();
        proxy.swallow_reply(Op::Create, cut);
        let outcome = locker.mutex("/a").unwrap().lock_timeout(Duration::from_secs(1)).await;
        assert_err!(outcome, Error::Unreachable { .. });
        world.queue_of("/a", 1).await;
        proxy.heal();
        world.queue_of("/a", 0).await;
        assert_eq!(locker.session_id(), session);
    })
    .await;
}

#[tokio::test]
async fn a_release_during_a_cut_reaches_the_server_before_the_session_ends() {
    for_each_cut(async |world, cut| {
        let (locker, proxy) = world.proxied(NORMAL).await;
        let (guard, session) = (lock(&locker, "/a").await, locker.session_id());
        let next = world.waiter(&world.locker().await, "/a").await;
        let mut events = locker.events();
        proxy.cut(cut);
        drop(guard);
        until_event(&mut events, zklock::SessionEvent::Disconnected).await;
        proxy.heal();
        granted(next).await.check().unwrap();
        assert_eq!(locker.session_id(), session);
    })
    .await;
}

#[tokio::test]
async fn a_failed_try_is_withdrawn_across_a_cut() {
    for_each_cut(async |world, cut| {
        let _holder = lock(&world.locker().await, "/a").await;
        let (locker, proxy) = world.proxied(NORMAL).await;
        let session = locker.session_id();
        proxy.drop_request(Op::Delete, cut);
        assert_err!(locker.mutex("/a").unwrap().try_lock().await, Error::Busy { .. });
        assert_eq!(world.queue("/a").await.len(), 2);
        proxy.heal();
        world.queue_of("/a", 1).await;
        assert_eq!(locker.session_id(), session);
    })
    .await;
}

#[tokio::test]
async fn our_own_abandoned_node_does_not_make_a_free_lock_busy() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(NORMAL).await;
    let mutex = locker.mutex("/a").unwrap();
    mutex.lock().await.unwrap().unlock().await.unwrap();
    let mut events = locker.events();
    proxy.swallow_reply(Op::Create, Cut::Reset);
    let abandoned = world.waiter(&locker, "/a").await;
    abandoned.abort();
    assert!(abandoned.await.unwrap_err().is_cancelled());
    until_event(&mut events, zklock::SessionEvent::Disconnected).await;
    let tried = begun(mutex.try_lock());
    proxy.delay(Duration::from_millis(50));
    proxy.heal();
    tried.await.unwrap().check().unwrap();
}

#[tokio::test]
async fn an_unlock_that_is_not_confirmed_says_so_and_goes_on() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied_with(Locker::builder().connect_timeout(Duration::from_secs(3))).await;
    let guard = lock(&locker, "/a").await;
    proxy.cut(Cut::Reset);
    assert_err!(guard.unlock().await, Error::Unreachable { .. });
    proxy.heal();
    world.queue_of("/a", 0).await;
}

#[tokio::test]
async fn a_slow_release_does_not_discard_the_result() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(NORMAL).await;
    proxy.drop_request(Op::Delete, Cut::Silence);
    assert_eq!(locker.mutex("/a").unwrap().with_lock(|_| async { 7 }).await, Ok(7));
    proxy.heal();
    world.queue_of("/a", 0).await;
}

#[tokio::test]
async fn dropping_the_future_at_each_await_leaves_nothing() {
    let world = World::new().await;
    let locker = world.locker().await;
    for polls in 0.. {
        let mutex = locker.mutex("/a").unwrap();
        let finished = finishes_within(polls, mutex.with_lock(|_| tokio::task::yield_now())).await;
        lock(&locker, "/a").await.unlock().await.unwrap();
        assert_eq!(world.queue("/a").await, [""; 0]);
        if finished {
            assert!(polls > 2);
            break;
        }
    }
}

/// The steps that matter are the session's, which go on between the caller's polls.
#[tokio::test]
async fn dropping_the_future_after_each_request_leaves_nothing() {
    let world = World::new().await;
    let (rival, mut lockers) = (world.locker().await, Vec::new());
    // A free lock whose parents are missing takes 9 requests to its watch, or 4 if its locker guesses that. A taken one takes 5.
    let cases = [("missing", 9), ("guessed", 4), ("taken", 5)];
    for (case, requests) in cases.into_iter().flat_map(|(case, most)| (1..=most).map(move |count| (case, count))) {
        let (path, taken) = (format!("/{case}{requests}/a"), case == "taken");
        let (locker, proxy) = world.proxied(QUIET).await;
        use_once(&locker, (case == "guessed").then(|| format!("/first{requests}"))).await;
        proxy.delay(Duration::from_millis(40));
        let holder = if taken { Some(lock(&rival, &path).await) } else { None };
        let mutex = locker.mutex(&path).unwrap();
        proxy.clear();
        tokio::select! {
            outcome = mutex.with_lock(|_| std::future::pending::<()>()) => panic!("{outcome:?}"),
            () = until("the request", async || ops(&proxy).len() >= requests) => {}
        }
        drop(holder);
        lock(&locker, &path).await.unlock().await.unwrap();
        world.queue_of(&path, 0).await;
        // Closing it would remove what it has left.
        lockers.push((locker, proxy));
    }
    until("no watches", async || world.watched().is_empty()).await;
}

#[tokio::test]
async fn a_panic_under_the_lock_releases_it() {
    let world = World::new().await;
    let locker = world.locker().await;
    let mutex = locker.mutex("/a").unwrap();
    let task = tokio::spawn(async move { mutex.with_lock(|_| async { panic!("on purpose") }).await });
    assert!(task.await.unwrap_err().is_panic());
    world.queue_of("/a", 0).await;
}
