//! `Store::local()` on tokio's paused clock, which the feature `sim` makes available.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use zklock::Error;
use zklock::store::Store;

const HOUR: Duration = Duration::from_secs(3600);

#[tokio::test(start_paused = true)]
async fn a_free_lock_takes_no_time_and_a_hold_lasts() {
    let (store, start) = (Store::local().unwrap(), Instant::now());
    let guard = timeout(HOUR, store.mutex("/a").unwrap().lock()).await.unwrap().unwrap();
    assert_eq!(start.elapsed(), Duration::ZERO);
    timeout(HOUR * 24, guard.lost()).await.unwrap_err();
    guard.check().unwrap();
    timeout(HOUR, guard.unlock()).await.unwrap().unwrap();
    timeout(HOUR, store.close()).await.unwrap();
    assert_eq!(start.elapsed(), HOUR * 24);
}

#[tokio::test(start_paused = true)]
async fn a_latch_takes_over_in_no_time() {
    let (election, start) = (Store::local().unwrap().election("/a").unwrap(), Instant::now());
    let first = election.latch();
    assert!(first.leading_timeout(HOUR).await.unwrap().is_some());
    let second = election.latch();
    assert!(second.leading_timeout(HOUR).await.unwrap().is_none());
    drop(first);
    assert!(second.leading_timeout(HOUR).await.unwrap().is_some());
    assert_eq!(start.elapsed(), HOUR);
}

#[tokio::test]
async fn a_wait_ends_on_tokios_time_also_if_that_is_paused_later() {
    let mutex = Store::local().unwrap().mutex("/a").unwrap();
    let guard = mutex.lock().await.unwrap();
    tokio::time::pause();
    let start = Instant::now();
    tokio::spawn(async move {
        sleep(Duration::from_secs(60)).await;
        drop(guard);
    });
    let outcome = mutex.lock_timeout(Duration::from_secs(5)).await;
    assert!(matches!(outcome, Err(Error::Busy { .. })), "{outcome:?}");
    assert_eq!(start.elapsed().as_secs(), 5);
    mutex.lock_timeout(HOUR).await.unwrap().check().unwrap();
    assert_eq!(start.elapsed().as_secs(), 60);
}

#[tokio::test(start_paused = true)]
async fn a_leader_stands_again_on_tokios_time() {
    let (store, mut terms) = (Store::local().unwrap(), 0);
    let term = |_| {
        terms += 1;
        let is_lost = terms < 3 && store.simulate_loss("/leader");
        sleep(if is_lost { HOUR * 24 } else { Duration::ZERO })
    };
    timeout(HOUR, store.election("/leader").unwrap().lead(term)).await.unwrap().unwrap();
    assert_eq!(terms, 3);
}
