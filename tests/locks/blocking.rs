//! The API for threads.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::Duration;

use tokio::runtime;
use tokio::sync::oneshot;
use tokio::task::{LocalSet, spawn_blocking};
use zklock::blocking::{Cancel, Locker};
use zklock::{DeadlockKind, Error, LossReason, SessionEvent};

use crate::support::*;

/// Runs `test` on a thread that has no runtime.
async fn on_a_thread(test: impl FnOnce(Locker) + Send + 'static) -> World<'static> {
    let world = World::new().await;
    let servers = world.connect_string();
    thread::spawn(move || test(Locker::connect(&servers).unwrap())).join().unwrap();
    world
}

#[tokio::test]
async fn threads_exclude_each_other() {
    on_a_thread(|locker| {
        let (plain, reentrant) = (locker.mutex("/a").unwrap(), locker.reentrant_mutex("/a").unwrap());
        let counter = AtomicU32::new(0);
        let bump = |_| {
            let old = counter.load(Ordering::SeqCst);
            thread::yield_now();
            counter.store(old + 1, Ordering::SeqCst);
        };
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| (0..40).for_each(|_| plain.with_lock(bump).unwrap()));
                scope.spawn(|| {
                    (0..40).for_each(|_| reentrant.with_lock(|_| reentrant.with_lock(bump)).unwrap().unwrap())
                });
            }
        });
        assert_eq!(counter.into_inner(), 240);
    })
    .await;
}

#[tokio::test]
async fn reentry_is_counted_per_thread() {
    on_a_thread(|locker| {
        let mutex = locker.reentrant_mutex("/a").unwrap();
        let guard = mutex.lock().unwrap();
        assert_eq!(locker.reentrant_mutex("/a").unwrap().acquire().unwrap().token(), guard.token());
        assert_eq!((mutex.hold_count(), mutex.is_held_by_current_thread()), (2, true));
        thread::scope(|scope| {
            scope.spawn(|| {
                assert_eq!((mutex.hold_count(), mutex.is_held_by_current_thread()), (0, false));
                assert_err!(mutex.release(), Error::NotOwner { .. });
                assert_err!(mutex.try_lock(), Error::Busy { .. });
                assert_err!(mutex.acquire_timeout(Duration::from_secs(1)), Error::Busy { .. });
            });
        });
        mutex.release().unwrap();
        assert_err!(mutex.release(), Error::NotOwner { .. });
        assert!(mutex.is_held_by_current_thread());
        guard.unlock().unwrap();
        assert_eq!((mutex.hold_count(), mutex.is_held_by_current_thread()), (0, false));
    })
    .await;
}

#[tokio::test]
async fn a_lost_hold_cannot_be_reentered_and_its_release_says_so() {
    on_a_thread(|locker| {
        let mutex = locker.reentrant_mutex("/a").unwrap();
        let hold = mutex.acquire().unwrap();
        assert_eq!(hold.lost_blocking(Duration::from_millis(1)), None);
        assert!(locker.evict(&locker.participants("/a").unwrap()[0]).unwrap());
        assert_eq!(hold.lost_blocking(DEADLINE), Some(LossReason::NodeDeleted));
        assert_eq!((mutex.hold_count(), mutex.is_held_by_current_thread()), (1, false));
        assert_err!(mutex.acquire(), Error::Lost { .. });
        assert_err!(mutex.release(), Error::Lost { .. });
        let evicted = mutex.with_lock(|hold| {
            locker.evict(&locker.participants("/a").unwrap()[0]).unwrap();
            hold.lost_blocking(DEADLINE)
        });
        assert_err!(evicted, Error::Lost { .. });
    })
    .await;
}

#[tokio::test]
async fn a_thread_that_ends_releases_what_it_acquired() {
    on_a_thread(|locker| {
        let mutex = locker.reentrant_mutex("/a").unwrap();
        let theirs = mutex.clone();
        let hold = thread::spawn(move || theirs.acquire().unwrap()).join().unwrap();
        assert_eq!(hold.lost_blocking(DEADLINE), Some(LossReason::Released));
        mutex.lock_timeout(DEADLINE).unwrap().check().unwrap();
    })
    .await;
}

#[tokio::test]
async fn dropping_a_guard_waits_for_the_release() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let mutex = Locker::from(locker).mutex("/a").unwrap();
    let guard = mutex.lock().unwrap();
    proxy.delay(Duration::from_millis(200));
    drop(guard);
    assert_eq!(world.queue("/a").await, [""; 0]);
}

#[tokio::test]
async fn it_works_inside_a_runtime_that_has_used_up_its_budget() {
    let world = World::new().await;
    let locker = Locker::connect(&world.connect_string()).unwrap();
    while tokio::task::coop::has_budget_remaining() {
        tokio::task::coop::consume_budget().await;
    }
    let mutex = locker.mutex("/a").unwrap();
    assert_err!(mutex.with_lock(|_| mutex.lock()).unwrap(), Error::Deadlock { cause: DeadlockKind::Nested, .. });
}

#[tokio::test]
async fn every_recipe_has_a_blocking_form() {
    on_a_thread(|locker| {
        let rwlock = locker.rwlock("/rw").unwrap();
        let token = rwlock.write().acquire().unwrap().token();
        let reading = rwlock.read().lock().unwrap();
        rwlock.write().release().unwrap();
        assert_eq!((reading.token(), rwlock.participants().unwrap().len()), (token, 1));
        assert_err!(rwlock.write().lock(), Error::Deadlock { cause: DeadlockKind::Upgrade, .. });
        assert_err!(rwlock.write().plain().try_lock(), Error::Busy { .. });

        let count = locker.shared_count("/count", 1).unwrap();
        count.set(count.get().unwrap() + 1).unwrap();
        let semaphore = locker.semaphore_with_count("/s", &count).unwrap();
        let _both = semaphore.permits(2).unwrap().lock().unwrap();
        assert_err!(semaphore.try_lock(), Error::Busy { .. });

        let pair = locker.multi_lock(["/y", "/x"]).unwrap().lock().unwrap();
        locker.transaction(&pair).create("/data", "1").commit().unwrap();
        locker.compare_and_set("/data", locker.read("/data").unwrap().1.version, "2").unwrap();
        assert_eq!(locker.update("/data", |old| old.unwrap().repeat(2)).unwrap(), b"22");

        let events = locker.events();
        locker.close();
        assert_eq!(events.collect::<Vec<_>>(), [SessionEvent::Closed]);
    })
    .await;
}

#[tokio::test]
async fn calls_work_in_the_destructor_of_a_thread_local() {
    struct AtExit(Option<Box<dyn FnOnce()>>);
    impl Drop for AtExit {
        fn drop(&mut self) {
            self.0.take().into_iter().for_each(|work| work());
        }
    }
    thread_local!(static AT_EXIT: RefCell<AtExit> = const { RefCell::new(AtExit(None)) });

    on_a_thread(|locker| {
        let (report, outcome) = std::sync::mpsc::channel();
        let (mutex, semaphore) = (locker.reentrant_mutex("/a").unwrap(), locker.semaphore("/s", 1).unwrap());
        let (early, late) = (mutex.clone(), locker.reentrant_mutex("/b").unwrap());
        let _taken = (semaphore.lock().unwrap(), locker.mutex("/s/locks").unwrap().lock().unwrap());
        let ending = thread::spawn(move || {
            // Used first, so destroyed after the thread-locals that the lock uses.
            AT_EXIT.with(|_| ());
            let guard = early.lock().unwrap();
            let work = move || {
                let nested = early.with_lock_timeout(Duration::ZERO, |_| early.hold_count());
                drop(guard);
                let paired = early.acquire().and_then(|_| early.try_lock()?.unlock()).and_then(|()| early.release());
                let plain = locker.mutex("/c").unwrap();
                let refused = plain.with_lock(|_| matches!(plain.lock(), Err(Error::Deadlock { .. })));
                let busy = matches!(semaphore.try_lock(), Err(Error::Busy { .. }));
                report.send((nested, paired, refused, busy, late.acquire())).unwrap();
            };
            AT_EXIT.with_borrow_mut(|at_exit| at_exit.0 = Some(Box::new(work)));
        });
        let (nested, paired, refused, busy, unpaired) = outcome.recv_timeout(DEADLINE).unwrap();
        assert_eq!((nested, paired, refused, busy), (Ok(2), Ok(()), Ok(true), true));
        assert_eq!(unpaired.unwrap().lost_blocking(DEADLINE), Some(LossReason::Released));
        ending.join().unwrap();
        mutex.lock_timeout(DEADLINE).unwrap().check().unwrap();
    })
    .await;
}

#[tokio::test]
async fn a_cancel_ends_one_threads_waits_and_leaves_the_others_and_its_holds() {
    on_a_thread(|locker| {
        let (mutex, election) = (locker.reentrant_mutex("/a").unwrap(), locker.election("/e").unwrap());
        let (guard, _term) = (mutex.lock().unwrap(), election.campaign().unwrap());
        let queued = |path, length| {
            let start = std::time::Instant::now();
            while locker.participants(path).unwrap().len() != length {
                assert!(start.elapsed() < DEADLINE, "{path} never had {length} contenders");
            }
        };
        let cancel = Cancel::new();
        thread::scope(|threads| {
            let locking = threads.spawn(|| {
                cancel.run(|| {
                    let own = locker.reentrant_mutex("/own").unwrap();
                    let _held = own.lock().unwrap();
                    assert_err!(mutex.acquire(), Error::Cancelled);
                    assert_eq!(mutex.hold_count(), 0);
                    own.lock().unwrap().check().unwrap();
                });
                locker.mutex("/later").unwrap().lock().unwrap().unlock().unwrap();
            });
            let leading = threads.spawn(|| cancel.run(|| election.lead(|_| ())));
            let watching = threads.spawn(|| cancel.run(|| locker.observe_tree("/nothing").unwrap().count()));
            let bystander = threads.spawn(|| mutex.lock().map(drop));
            queued("/a", 3);
            queued("/e", 2);
            cancel.cancel();
            locking.join().unwrap();
            assert_err!(leading.join().unwrap(), Error::Cancelled);
            assert!(watching.join().unwrap() <= 1);
            queued("/a", 2);
            queued("/e", 1);
            drop(guard);
            bystander.join().unwrap().unwrap();
        });
    })
    .await;
}

#[tokio::test]
async fn threads_have_observers_presences_and_a_reentrant_multi_lock() {
    on_a_thread(|locker| {
        let me = locker.presence("/w/1", "a").unwrap();
        let (mut value, mut names) = (locker.observe_data("/w/1").unwrap(), locker.observe_children("/w").unwrap());
        let mut trees = locker.observe_tree("/w").unwrap();
        assert_eq!(names.next().unwrap().unwrap(), ["1"]);
        me.set("b").unwrap();
        assert_eq!(value.next().unwrap().unwrap().unwrap().0, b"b");
        assert_eq!(trees.next().unwrap().unwrap().get("/w/1"), Some(&b"b"[..]));
        drop(me);
        assert!(names.next().unwrap().unwrap().is_empty());

        let multi = locker.reentrant_multi_lock(["/a", "/b"]).unwrap().with_data("x").unwrap();
        let (outer, inner) = (multi.acquire().unwrap(), multi.lock().unwrap());
        assert_eq!((multi.hold_count(), outer.token_for("/b")), (2, inner.token_for("/b")));
        assert_eq!(locker.reentrant_mutex("/b").unwrap().try_lock().unwrap().token(), inner.token_for("/b").unwrap());
        thread::scope(|threads| drop(threads.spawn(|| assert_err!(multi.try_lock(), Error::Busy { .. }))));
        drop(inner);
        multi.release().unwrap();
        assert_err!(multi.release(), Error::NotOwner { .. });
        assert!(locker.participants("/a").unwrap().is_empty());
    })
    .await;
}

#[tokio::test]
async fn a_task_neither_enters_nor_waits_for_what_another_task_of_its_thread_holds() {
    let locker = Locker::from(World::new().await.locker().await);
    macro_rules! check {
        ($held:expr, $wanted:expr) => {
            let (held, wanted) = ($held.clone(), $wanted.clone());
            let holder = tokio::spawn(async move {
                let hold = held.acquire().unwrap();
                let other = tokio::spawn(async move {
                    assert_eq!((wanted.hold_count(), wanted.is_held_by_current_thread()), (0, false));
                    assert_err!(wanted.release(), Error::NotOwner { .. });
                    assert_err!(wanted.try_lock(), Error::Busy { .. });
                    assert_err!(wanted.acquire_timeout(DEADLINE), Error::Deadlock { .. });
                    assert_err!(wanted.acquire(), Error::Deadlock { cause: DeadlockKind::SameThread, .. });
                    assert_err!(wanted.with_lock(|_| ()), Error::Deadlock { .. });
                });
                other.await.unwrap();
                assert_eq!((held.hold_count(), held.lock().unwrap().token()), (1, hold.token()));
                held.release().unwrap();
            });
            holder.await.unwrap();
            $wanted.lock().unwrap().unlock().unwrap();
        };
    }
    let (mutex, rwlock) = (locker.reentrant_mutex("/b").unwrap(), locker.rwlock("/rw").unwrap());
    let multi = locker.reentrant_multi_lock(["/a", "/b"]).unwrap();
    check!(mutex, mutex);
    check!(multi, multi);
    check!(mutex, multi);
    check!(multi, mutex);
    check!(rwlock.write(), rwlock.write());
    check!(rwlock.write(), rwlock.read());
    check!(rwlock.read(), rwlock.write());
}

#[tokio::test]
async fn tasks_of_a_local_set_and_of_a_nested_runtime_do_not_share_a_guard() {
    on_a_thread(|locker| {
        let (mutex, tasks) = (locker.reentrant_mutex("/a").unwrap(), LocalSet::new());
        let runtime = runtime::Builder::new_current_thread().build().unwrap();
        let refused = async |locker: Locker| {
            assert_err!(locker.reentrant_mutex("/a").unwrap().lock_timeout(DEADLINE), Error::Deadlock { .. });
            assert_err!(locker.mutex("/a").unwrap().lock_timeout(DEADLINE), Error::Deadlock { .. });
            assert_err!(locker.multi_lock(["/a", "/b"]).unwrap().lock_timeout(DEADLINE), Error::Deadlock { .. });
        };
        let (theirs, other) = (mutex.clone(), refused(locker.clone()));
        let holder = tasks.spawn_local(async move {
            let _guard = theirs.lock().unwrap();
            tokio::task::spawn_local(other).await.unwrap();
        });
        tasks.block_on(&runtime, holder).unwrap();

        let guard = mutex.lock().unwrap();
        runtime.block_on(runtime.spawn(refused(locker))).unwrap();
        assert_eq!(runtime.block_on(async { mutex.lock().unwrap().token() }), guard.token());
    })
    .await;
}

#[tokio::test]
async fn tasks_of_one_thread_read_together_unless_a_writer_waits_between_them() {
    let world = World::new().await;
    let locker = world.locker().await;
    let rwlock = Locker::from(locker.clone()).rwlock("/rw").unwrap();
    let read = || {
        let side = rwlock.read().clone();
        tokio::spawn(async move { side.with_lock(|hold| hold.token()) })
    };
    let first = rwlock.read().lock().unwrap();
    assert!(read().await.unwrap().unwrap() > first.token());
    let side = locker.rwlock("/rw").unwrap().write().plain();
    let writer = world.enqueue("/rw", async move { side.lock().await }).await;
    assert_err!(read().await.unwrap(), Error::Deadlock { .. });
    drop(first);
    granted(writer).await.check().unwrap();
}

#[tokio::test]
async fn a_task_takes_what_it_has_acquired_to_its_next_thread() {
    let world = World::new().await;
    let mutex = Locker::from(world.locker().await).reentrant_mutex("/a").unwrap();
    let runtime = runtime::Builder::new_current_thread().build().unwrap();
    let ((acquired, has_acquired), (go_on, may_go_on)) = (oneshot::channel(), oneshot::channel());
    let theirs = mutex.clone();
    let task = runtime.spawn(async move {
        let (hold, first) = (theirs.acquire().unwrap(), thread::current().id());
        acquired.send(()).unwrap();
        may_go_on.await.unwrap();
        assert_ne!(thread::current().id(), first);
        assert_eq!(theirs.acquire_timeout(DEADLINE).unwrap().token(), hold.token());
        assert_eq!((theirs.hold_count(), theirs.release(), theirs.release()), (2, Ok(()), Ok(())));
    });
    // Whichever thread is in a runtime's `block_on` runs its tasks.
    let drivers = thread::spawn(move || {
        runtime.block_on(has_acquired).unwrap();
        go_on.send(()).unwrap();
        thread::spawn(move || runtime.block_on(task)).join().unwrap().unwrap();
        mutex.try_lock().unwrap().unlock()
    });
    assert_eq!(drivers.join().unwrap(), Ok(()));
}

#[test]
fn a_job_does_not_inherit_what_an_earlier_one_left_on_its_thread() {
    let runtime = runtime::Builder::new_current_thread().enable_all().max_blocking_threads(1).build().unwrap();
    let kept = runtime.block_on(async {
        let world = World::new().await;
        let mutex = Locker::from(world.locker().await).reentrant_mutex("/a").unwrap();
        let job = async || {
            let mutex = mutex.clone();
            spawn_blocking(move || mutex.acquire()).await.unwrap()
        };
        let forgotten = job().await.unwrap();
        assert_err!(job().await, Error::Deadlock { .. });
        world.delete(forgotten.node_path()).await;
        soon(forgotten.lost()).await;
        job().await.unwrap()
    });
    drop(runtime);
    assert_eq!(kept.lost_blocking(DEADLINE), Some(LossReason::Released));
}

#[cfg(target_os = "linux")]
#[test]
fn a_task_keeps_what_it_has_acquired_when_its_thread_ends_and_a_runtime_that_ends_releases_it() {
    let outside = tokio::runtime::Runtime::new().unwrap();
    let world = outside.block_on(World::new());
    let locker = zklock::blocking::Locker::connect(&world.connect_string()).unwrap();
    let [released, forgotten] = ["/released", "/forgotten"].map(|path| locker.reentrant_mutex(path).unwrap());
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime.worker_threads(1).enable_all().thread_keep_alive(std::time::Duration::from_millis(50));
    let runtime = runtime.build().unwrap();
    let task = runtime.spawn(async move {
        let (thread, holds) = tokio::task::block_in_place(|| {
            // There is one worker, so this runs only once another thread has taken it over.
            pollster::block_on(tokio::spawn(async {})).unwrap();
            let thread = std::fs::canonicalize("/proc/thread-self").unwrap();
            (thread, [released.acquire().unwrap(), forgotten.acquire().unwrap()])
        });
        // The system lists a thread until the destructors of its locals have run.
        while thread.exists() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        assert!(holds.iter().all(|hold| hold.check().is_ok()));
        released.release().unwrap();
        tokio::task::block_in_place(|| forgotten.hold_count())
    });
    assert_eq!(runtime.block_on(soon(task)).unwrap(), 1);
    assert_eq!(outside.block_on(world.queue("/forgotten")).len(), 1);
    drop(runtime);
    outside.block_on(world.queue_of("/forgotten", 0));
}
