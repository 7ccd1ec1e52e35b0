//! The released library and today's, on every store that both have.

use std::net::SocketAddr;
use std::process::{Command, Stdio};

use zklock::{Error, Guard};

use crate::daemon::Daemon;
use crate::harness::{Running, start};
use crate::site::{Kind, Site, kubeconfig, postgres_url};
use crate::support::relay::Relay;
use crate::support::{NORMAL, SHORT, granted, let_tasks_run, soon, until, until_some};
use crate::{FORMAT_1, RELEASES};

fn start_peer(program: &str, site: &Site) -> Running {
    let server = |addr: &SocketAddr| match site.kind {
        Kind::Postgres => postgres_url(addr, "postgres"),
        Kind::Kubernetes => kubeconfig(*addr, "admin").display().to_string(),
        _ => addr.to_string(),
    };
    let mut command = Command::new(program);
    start(
        command
            .args([&format!("{:?}", site.kind), &site.path])
            .args(site.addrs.iter().map(server))
            .stdin(Stdio::piped()),
    )
}

async fn token_of(peer: &Running) -> i64 {
    until_some("its token", async || peer.out().trim().parse().ok()).await
}

/// We hold while each release waits, and then it holds while we wait. `lock` waits if its argument is true.
async fn take_turns<F: Future<Output = Result<Guard, Error>> + Send + 'static>(site: &Site, lock: impl Fn(bool) -> F) {
    let has_it = |release: &_| *release != FORMAT_1 || ![Kind::Consul, Kind::Kubernetes].contains(&site.kind);
    for release in RELEASES.into_iter().filter(has_it) {
        take_turns_with(&release.program("peer"), site, &lock).await;
    }
}

async fn take_turns_with<F>(peer: &str, site: &Site, lock: impl Fn(bool) -> F)
where
    F: Future<Output = Result<Guard, Error>> + Send + 'static,
{
    let guard = soon(lock(true)).await.unwrap();
    let relay = Relay::to(&site.addrs);
    let peer = start_peer(peer, &Site { kind: site.kind, addrs: relay.addrs.clone(), path: site.path.clone() });
    // A release has no way to say that it waits, so the time counts from when a server has answered it.
    until("the peer's first answer", async || relay.round_trips() >= 2).await;
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    assert_eq!(peer.out() + &peer.err(), "");

    let first = guard.token().get();
    guard.unlock().await.unwrap();
    let second = token_of(&peer).await;
    assert_err!(lock(false).await, Error::Busy { .. });
    let waiter = tokio::spawn(lock(true));
    // As in `assert_queued`, these tries are refused only once the waiter has had its answer.
    for _ in 0..2 {
        let_tasks_run().await;
        assert_err!(lock(false).await, Error::Busy { .. });
    }
    let_tasks_run().await;
    assert!(!waiter.is_finished());
    peer.finish().await.is(0, "");
    let third = granted(waiter).await;
    assert!(first < second && second < third.token().get(), "{:?}", site.kind);
    third.unlock().await.unwrap();
}

#[tokio::test]
async fn every_store_excludes_across_releases_and_its_tokens_grow() {
    for kind in
        [Kind::ZooKeeper, Kind::Etcd, Kind::Redis, Kind::Redlock, Kind::Postgres, Kind::Consul, Kind::Kubernetes]
    {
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

/// The table is the release's own, and is altered while the release holds a lock.
#[tokio::test]
async fn a_release_keeps_its_table_on_postgres_and_waits_out_our_mark() {
    for release in RELEASES {
        let server = Daemon::postgres();
        let site = Site { kind: Kind::Postgres, addrs: vec![server.addr], path: "job".into() };
        let peer = start_peer(&release.program("peer"), &site);
        assert_eq!(token_of(&peer).await, 1);
        let client = site.client(SHORT).await;
        client.mutex_at("other").lock().await.unwrap().unlock().await.unwrap();
        assert_err!(client.mutex.try_lock().await, Error::Busy { .. });
        peer.finish().await.is(0, "");

        let (holder, relay) = site.relayed(SHORT).await;
        let guard = holder.lock().await;
        relay.sever();
        relay.silence();
        let peer = start_peer(&release.program("peer"), &site);
        let token = token_of(&peer).await;
        assert!(guard.check().is_err(), "two holders");
        peer.finish().await.is(0, "");
        assert!(guard.token().get() < token && token < client.lock().await.token().get());
    }
}

#[tokio::test]
async fn a_release_waits_out_our_lock_delay_on_consul() {
    let site = Site::new(Kind::Consul).await;
    let (holder, relay) = site.relayed(SHORT).await;
    let guard = holder.lock().await;
    relay.silence();
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let url = |path: &str| format!("http://{}/v1/{path}", site.addrs[0]);
    let key: serde_json::Value =
        client.get(url(&format!("kv/{}", guard.node_path()))).send().await.unwrap().json().await.unwrap();
    client.put(url(&format!("session/destroy/{}", key[0]["Session"].as_str().unwrap()))).send().await.unwrap();
    let peer = start_peer(&crate::FORMAT_2.program("peer"), &site);
    assert!(token_of(&peer).await > guard.token().get());
    assert!(guard.check().is_err(), "two holders");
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
