//! Cycles of waits among threads, owners and `with_lock` calls. The simulator tests timing and false alarms.

use std::sync::Barrier;
use std::time::Duration;

use futures_util::future::join_all;
use zklock::{Builder, DeadlockKind, Error, Locker, Owner, blocking};
use zklock_testcontainers::Op;

use crate::support::*;

fn detecting(name: &str) -> Builder {
    Locker::builder().identity(name).detect_deadlocks(true).session_timeout(QUIET)
}

/// The one error among `outcomes`, which must be a deadlock.
#[track_caller]
fn victim<T: std::fmt::Debug>(outcomes: impl IntoIterator<Item = Result<T, Error>>) -> Error {
    let mut errors = Vec::from_iter(outcomes.into_iter().filter_map(Result::err));
    assert!(
        matches!(&errors[..], [Error::Deadlock { cause: DeadlockKind::Cycle, cycle, .. }] if !cycle.is_empty()),
        "{errors:?}"
    );
    errors.remove(0)
}

#[tokio::test]
async fn the_error_names_each_lock_and_holder_and_the_other_goes_on() {
    let world = World::new().await;
    let (ann, bob) = (world.locker_with(detecting("ann")).await, world.locker_with(detecting("bob\x1b")).await);
    let (anns, bobs) = (Owner::new(), Owner::new());
    let _a = ann.reentrant_mutex("/a").unwrap().lock(&anns).await.unwrap();
    let b = bob.rwlock("/b").unwrap().read().lock(&bobs).await.unwrap();
    let first = world.enqueue("/b", async move { ann.rwlock("/b")?.write().lock(&anns).await }).await;
    let error = victim([soon(bob.reentrant_mutex("/a").unwrap().lock(&bobs)).await]).to_string();
    let cycle = r#": "ann" holds "/a" and waits for "/b"; "bob\u{1b}" holds "/b" and waits for "/a""#;
    assert!(error.starts_with("waiting for lock \"/a\" would never end") && error.ends_with(cycle), "{error}");
    assert!(b.check().is_ok() && !first.is_finished());
    drop(b);
    let _b = granted(first).await;
    world.queue_of("/zklock/waits", 0).await;
    world.queue_of("/a", 1).await;
}

#[tokio::test]
async fn threads_count_every_kind_of_guard() {
    fn hold_and_ask(locker: &blocking::Locker, kind: usize, paths: [&str; 2], all: &Barrier) -> Result<(), Error> {
        let ask = || {
            all.wait();
            locker.mutex(paths[1])?.lock().map(drop)
        };
        match kind {
            0 => locker.mutex(paths[0])?.lock().and_then(|_held| ask()),
            1 => locker.reentrant_mutex(paths[0])?.lock().and_then(|_held| ask()),
            2 => locker.reentrant_mutex(paths[0])?.acquire().and_then(|_| ask()),
            3 => locker.multi_lock([paths[0], "/more"])?.lock().and_then(|_held| ask()),
            _ => locker.election(paths[0])?.selector_mode().lead(|_| ask())?,
        }
    }

    let world = World::new().await;
    let locker = blocking::Locker::from(world.locker_with(detecting("me").bookkeeping_path("/else/where")).await);
    let (paths, all) = (["/0", "/1", "/2", "/3", "/4", "/0"], std::sync::Arc::new(Barrier::new(5)));
    let threads = (0..5).map(|kind| {
        let (locker, all, (done, outcome)) = (locker.clone(), all.clone(), tokio::sync::oneshot::channel());
        std::thread::spawn(move || done.send(hold_and_ask(&locker, kind, [paths[kind], paths[kind + 1]], &all)));
        async { outcome.await.unwrap() }
    });
    assert_err!(Err::<(), _>(victim(soon(join_all(threads)).await)), Error::Deadlock { cycle, .. } if cycle.len() == 5);
    assert!(locker.exists("/else/where/waits").unwrap().is_some() && locker.exists("/zklock").unwrap().is_none());

    let mutex = locker.mutex("/0").unwrap();
    victim([soon(tokio::task::spawn_blocking(move || mutex.lock().and_then(|_held| mutex.lock()))).await.unwrap()]);
}

#[tokio::test]
async fn a_multi_lock_counts_its_earlier_parts_and_gives_them_back() {
    let world = World::new().await;
    let (locker, owner) = (world.locker_with(detecting("me")).await, Owner::new());
    let (b, gate) = (locker.reentrant_mutex("/b").unwrap().lock(&owner).await.unwrap(), lock(&locker, "/a2").await);
    let both = locker.multi_lock(["/a", "/a2", "/b"]).unwrap();
    let multi = world.enqueue("/a2", async move { both.lock().await }).await;
    world.queue_of("/a", 1).await;
    let single = world.enqueue("/a", async move { locker.reentrant_mutex("/a")?.lock(&owner).await }).await;
    drop(gate);
    assert_err!(soon(multi).await.unwrap(), Error::Deadlock { path, .. } if path == "/b");
    assert!(granted(single).await.check().is_ok() && b.check().is_ok());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_ring_of_300_scopes_in_ten_sessions_and_a_hundred_pairs_have_one_victim_each() {
    let world = World::new().await;
    let lockers = join_all((0..10).map(|_| world.locker_with(detecting("me")))).await;
    let ring = async |name: usize, size: usize| {
        let all = tokio::sync::Barrier::new(size);
        let member = async |index: usize| {
            let mutex = |at: usize| lockers[index % 10].mutex(&format!("/{name}/{}", at % size)).unwrap();
            let body = async |_| {
                all.wait().await;
                mutex(index + 1).lock().await.map(drop)
            };
            mutex(index).with_lock(body).await?
        };
        victim(join_all((0..size).map(member)).await);
    };
    soon(join_all((0..=100).map(|name| ring(name, if name == 0 { 300 } else { 2 })))).await;
    world.queue_of("/zklock/waits", 0).await;
}

#[tokio::test]
async fn only_a_long_wait_without_a_deadline_by_a_holder_that_has_opted_in_costs_requests() {
    let world = World::new().await;
    let _other = lock(&world.locker().await, "/b").await;
    let wait = async |builder, holds: bool, limit| {
        let ((locker, proxy), owner) = (world.proxied_with(builder).await, Owner::new());
        let own = locker.reentrant_mutex(&format!("/own/{}", locker.session_id().unwrap())).unwrap();
        let own = Some(own.lock(&owner).await.unwrap()).filter(|_| holds);
        let wanted = locker.reentrant_mutex("/b").unwrap();
        let waiter = world.enqueue("/b", async move { wanted.lock_timeout(&owner, limit).await }).await;
        (locker, proxy, (own, waiter))
    };
    let (off, timed) = (Locker::builder().session_timeout(QUIET), Duration::from_secs(3600));
    let exempt = [
        wait(off, true, Duration::MAX).await,
        wait(detecting(""), false, Duration::MAX).await,
        wait(detecting(""), true, timed).await,
    ];

    // This one begins last, so by the time that it has left a note, the others' waits have been long too.
    let (locker, proxy, _wait) = wait(detecting(""), true, Duration::MAX).await;
    let watches_notes = |sent: &zklock_testcontainers::Request| sent.op == Op::GetChildren && sent.watch;
    until("a watch on the notes", async || proxy.requests().iter().any(watches_notes)).await;
    proxy.clear();
    for (locker, proxy, _) in &exempt {
        catch_up(locker).await;
        let is_for_notes =
            |sent: &zklock_testcontainers::Request| sent.path.iter().any(|path| path.contains("/zklock"));
        assert!(!proxy.requests().iter().any(is_for_notes), "{:?}", proxy.requests());
    }

    // Once the note is there and has been read, the wait is silent again.
    catch_up(&locker).await;
    assert_eq!(ops_but_barriers(&proxy), []);
}

#[tokio::test]
async fn a_caller_with_more_locks_than_fit_a_note_still_names_the_first() {
    let world = World::new().await;
    let (locker, owner) = (world.locker_with(detecting("me")).await, Owner::new());
    let many = locker.reentrant_multi_lock((0..30).map(|index| format!("/{index:03000}"))).unwrap();
    let _held = many.lock(&owner).await.unwrap();
    let (first, mutex) = (format!("/{:03000}", 0), |path: &str| locker.mutex(path).unwrap());
    let (other, wanted) = (mutex("/z"), mutex(&first));
    let second = world.enqueue(&first, async move { other.with_lock(async |_| wanted.lock().await).await? }).await;
    victim([soon(locker.reentrant_mutex("/z").unwrap().lock(&owner)).await]);
    assert!(!second.is_finished());
}

#[test]
fn a_guard_that_spawn_blocking_has_returned_is_not_its_threads() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(1).build().unwrap();
    runtime.block_on(async {
        let world = World::new().await;
        let locker = world.locker_with(detecting("me")).await;
        let [mutex, other] = ["/a", "/b"].map(|path| blocking::Locker::from(locker.clone()).mutex(path).unwrap());
        let take = |mutex: blocking::Mutex| tokio::task::spawn_blocking(move || mutex.lock());
        let (first, second) = (take(mutex.clone()).await.unwrap().unwrap(), take(mutex));
        world.queue_of("/a", 2).await;
        // A thread that begins later, and really does wait for itself, is told no sooner than that one would be.
        let later = std::thread::spawn(move || other.lock().and_then(|_held| other.lock().map(drop)));
        until("the later thread to be told", async || later.is_finished()).await;
        assert_err!(later.join().unwrap(), Error::Deadlock { .. });
        catch_up(&locker).await;
        drop(first);
        assert!(soon(second).await.unwrap().is_ok());
    });
}
