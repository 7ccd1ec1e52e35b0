//! What every store with servers must bear at its default settings: slow answers, many waiters and many locks.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use futures_util::stream::FuturesUnordered;
use zklock::Guard;
use zklock::store::Store;

use crate::site::{Kind, Site};
use crate::support::relay::Relay;
use crate::support::{NORMAL, soon, until};

/// Waits until the lease of `guard` has been extended.
pub(crate) async fn until_renewed(guard: &Guard) {
    let mut last = guard.valid_for();
    let mut grew = |left| std::mem::replace(&mut last, left) < left;
    until("a renewal", async || guard.check().map(|()| grew(guard.valid_for())).unwrap()).await;
}

pub(crate) async fn slow_answers_only_set_the_pace(kind: Kind) {
    let site = Site::new(kind).await;
    let relay = Relay::to(&site.addrs);
    relay.delay(Duration::from_millis(700));
    let [holder, rival] = [(); 2].map(|()| site.store_at(&relay.addrs, Store::builder()).mutex(&site.path).unwrap());
    let guard = soon(holder.lock()).await.unwrap();
    let waiter = tokio::spawn(async move { rival.lock().await });
    until_renewed(&guard).await;
    // The connections are open, and now each answer takes a tenth of the TTL.
    relay.delay(NORMAL / 10);
    until_renewed(&guard).await;
    let first = guard.token();
    assert!(!waiter.is_finished());
    guard.unlock().await.unwrap();
    assert!(soon(waiter).await.unwrap().unwrap().token() > first);
}

pub(crate) async fn ten_thousand_waiters_cost_no_holder_its_lock(kind: Kind) {
    let site = Site::new(kind).await;
    let (client, relay) = site.relayed(NORMAL).await;
    let unrelated = soon(client.mutex_at(&format!("{}-other", site.path)).lock()).await.unwrap();
    let guard = site.client(NORMAL).await.lock().await;
    let mut waiters = FuturesUnordered::from_iter((0..10_000).map(|_| client.waiter()));
    until_renewed(&unrelated).await;
    assert!(relay.connections() <= 16 * site.addrs.len(), "{} connections", relay.connections());

    let mut last = guard.token();
    drop(guard);
    for _ in 0..50 {
        let guard = soon(waiters.next()).await.unwrap().unwrap().unwrap();
        assert!(std::mem::replace(&mut last, guard.token()) < last);
    }
    unrelated.unlock().await.unwrap();
    soon(client.close()).await;
    site.client(NORMAL).await.lock().await.check().unwrap();
}

pub(crate) async fn hundreds_of_locks_are_held_at_once(kind: Kind) {
    let site = Site::new(kind).await;
    let store = site.store_at(&site.addrs, Store::builder());
    let locks = (0..300).map(async |n| store.mutex(&format!("{}-{n}", site.path))?.lock().await);
    let guards = soon(try_join_all(locks)).await.unwrap();
    until_renewed(&guards[299]).await;
    soon(try_join_all(guards.into_iter().map(Guard::unlock))).await.unwrap();
}
