//! The released library and today's, on every store that both have.

use std::process::{Command, Stdio};

use zklock::{Error, Guard};

use crate::harness::start;
use crate::site::{Kind, Site, postgres_url};
use crate::support::{NORMAL, granted, settle, soon, until_some};

/// We hold while each release waits, and then it holds while we wait. `lock` waits if its argument is true.
async fn take_turns<F: Future<Output = Result<Guard, Error>> + Send + 'static>(site: &Site, lock: impl Fn(bool) -> F) {
    for release in crate::RELEASES {
        take_turns_with(&release.program("peer"), site, &lock).await;
    }
}

async fn take_turns_with<F>(peer: &str, site: &Site, lock: impl Fn(bool) -> F)
where
    F: Future<Output = Result<Guard, Error>> + Send + 'static,
{
    let guard = soon(lock(true)).await.unwrap();
    let url = |addr: &_| if site.kind == Kind::Postgres { postgres_url(*addr, "postgres") } else { addr.to_string() };
    let mut command = Command::new(peer);
    let peer = start(
        command.args([&format!("{:?}", site.kind), &site.path]).args(site.addrs.iter().map(url)).stdin(Stdio::piped()),
    );
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    assert_eq!(peer.out() + &peer.err(), "");

    let first = guard.token().get();
    guard.unlock().await.unwrap();
    let second = until_some("its token", async || peer.out().trim().parse::<i64>().ok()).await;
    assert_err!(lock(false).await, Error::Busy { .. });
    let waiter = tokio::spawn(lock(true));
    settle().await;
    assert!(!waiter.is_finished());
    peer.finish().await.is(0, "");
    let third = granted(waiter).await;
    assert!(first < second && second < third.token().get(), "{:?}", site.kind);
    third.unlock().await.unwrap();
}

#[tokio::test]
async fn every_store_excludes_across_releases_and_its_tokens_grow() {
    for kind in [Kind::ZooKeeper, Kind::Etcd, Kind::Redis, Kind::Redlock, Kind::Postgres] {
        let site = Site::new(kind).await;
        let (client, mut others) = (site.client(NORMAL).await, Vec::new());
        // With other locks held, PostgreSQL takes the next one on its shared connection.
        for _ in 0..2 {
            take_turns(&site, |waits| {
                let mutex = client.mutex.clone();
                async move { if waits { mutex.lock().await } else { mutex.try_lock().await } }
            })
            .await;
            for _ in 0..5 {
                others.push(client.mutex_at(&format!("{}-{}", site.path, others.len())).lock().await.unwrap());
            }
        }
    }
}

#[tokio::test]
async fn multi_locks_and_cached_mutexes_exclude_the_released_multi_lock() {
    let site = Site::new(Kind::ZooKeeper).await;
    let locker = zklock::Locker::connect(&site.addrs[0].to_string()).await.unwrap();
    take_turns(&site, |waits| {
        let both = locker.multi_lock([&site.path, &format!("{}-more", site.path)]).unwrap();
        async move { if waits { both.lock().await } else { both.try_lock().await } }
    })
    .await;
    take_turns(&site, |waits| {
        let cached = locker.mutex(&site.path).unwrap().cached(crate::support::QUIET);
        async move { if waits { cached.lock().await } else { cached.try_lock().await } }
    })
    .await;
}
