//! The in-process store, and the input checks that all stores share.

use std::time::Duration;

use zklock::store::Store;
use zklock::{Error, LossReason, Owner, blocking};

use crate::site::{Kind, Site};
use crate::support::{QUIET, granted, let_tasks_run, soon};

conformance!(Local without a link);

#[tokio::test]
async fn a_holder_that_panics_frees_the_lock() {
    let client = Site::new(Kind::Local).await.client(QUIET).await;
    let guard = client.lock().await;
    let (first, waiter) = (guard.token(), client.waiter());
    tokio::spawn(async move { panic!("holding {guard:?}") }).await.unwrap_err();
    assert!(granted(waiter).await.token() > first);
}

#[tokio::test]
async fn a_simulated_loss_tells_the_holder_and_lets_the_next_one_in() {
    let site = Site::new(Kind::Local).await;
    let client = site.client(QUIET).await;
    assert!(!client.store().simulate_loss(&site.path));
    let (mutex, owner) = (client.store().reentrant_mutex(&site.path).unwrap(), Owner::new());
    let (guard, waiter) = (mutex.lock(&owner).await.unwrap(), client.queued().await);
    assert!(client.store().simulate_loss(&site.path));
    assert_err!(guard.check(), Error::Lost { reason: LossReason::SessionExpired, .. });
    assert_err!(mutex.lock(&owner).await, Error::Lost { .. });

    let successor = granted(waiter).await;
    assert!(successor.token() > guard.token());
    drop(guard);
    assert_err!(client.mutex.try_lock().await, Error::Busy { .. });
}

#[tokio::test]
async fn a_simulated_loss_stops_the_body() {
    let store = Store::local().unwrap();
    let body = async |_| {
        store.simulate_loss("job");
        std::future::pending::<()>().await;
    };
    assert_err!(soon(store.mutex("job").unwrap().with_lock(body)).await, Error::Lost { .. });
}

#[test]
fn threads_get_a_stores_locks_and_elections_and_can_close_it() {
    let store = blocking::Store::from(Store::local().unwrap());
    let (mutex, reentrant) = (store.mutex("job").unwrap(), store.reentrant_mutex("job").unwrap());
    let entries =
        reentrant.with_lock(|_| (reentrant.lock().map(|_| reentrant.hold_count()), mutex.try_lock().map(drop)));
    assert_eq!(entries, Ok((Ok(2), Err(Error::busy("job")))));
    let term = store.election("job").unwrap().campaign().unwrap();
    std::thread::scope(|threads| {
        let (tell, task) = std::sync::mpsc::channel();
        let waiter = threads.spawn(move || {
            tell.send(std::fs::canonicalize("/proc/thread-self").unwrap()).unwrap();
            mutex.lock()
        });
        // Only the wait for the lock puts that thread to sleep.
        let status = task.recv().unwrap().join("status");
        while !std::fs::read_to_string(&status).unwrap().contains("(sleeping)") {
            std::thread::yield_now();
        }
        store.close();
        assert_err!(waiter.join().unwrap(), Error::Closed);
    });
    assert_eq!(term.check(), Err(Error::lost("job", LossReason::Closed)));
}

#[tokio::test]
async fn waiters_are_served_in_order() {
    let client = Site::new(Kind::Local).await.client(QUIET).await;
    let guard = client.lock().await;
    let waiters: Vec<_> = (0..20).map(|_| client.waiter()).collect();
    let_tasks_run().await;
    drop(guard);
    for waiter in waiters {
        granted(waiter).await.unlock().await.unwrap();
    }
}

#[tokio::test]
async fn a_dropped_guard_never_makes_the_next_try_busy() {
    let mutex = Store::local().unwrap().mutex("job").unwrap();
    for _ in 0..500 {
        drop(mutex.try_lock().await.unwrap());
    }
}

#[test]
fn bad_paths_and_settings_are_refused() {
    let store = Store::local().unwrap();
    for path in ["", "a\0b", "a\nb", &"a".repeat(1025)] {
        assert_err!(store.mutex(path), Error::InvalidInput { .. });
    }
    for ttl in [Duration::ZERO, Duration::from_millis(999), Duration::MAX] {
        assert_err!(Store::builder().ttl(ttl).local(), Error::InvalidInput { what, .. } if what == "TTL");
    }
    assert_err!(Store::builder().connect_timeout(Duration::ZERO).local(), Error::InvalidInput { .. });
    assert!(!format!("{:?}", Store::builder().credentials("me", "hunter2")).contains("hunter2"));
}

#[tokio::test]
async fn a_leader_stands_again_after_a_loss() {
    let (store, mut tokens) = (Store::local().unwrap(), Vec::new());
    let term = |hold: zklock::Hold| {
        tokens.push(hold.token());
        let lose = tokens.len() < 3 && store.simulate_loss("/leader");
        async move {
            if lose {
                std::future::pending().await
            }
        }
    };
    soon(store.election("/leader").unwrap().lead(term)).await.unwrap();
    assert!(tokens.len() == 3 && tokens.is_sorted_by(|a, b| a < b));
}
