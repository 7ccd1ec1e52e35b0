//! What is particular to one Redis server.

use std::net::SocketAddr;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{AsyncCommands, cmd};
use zklock::store::Store;
use zklock::{Error, LossReason};

use crate::conformance::{a_release_after_a_cut_finds_a_loss, insists_on_tls, refusal};
use crate::daemon::{Daemon, Port};
use crate::load::until_renewed;
use crate::site::{Kind, Site, redis_url};
use crate::support::relay::Relay;
use crate::support::sources::{in_full, source};
use crate::support::{QUIET, SHORT, granted, soon, until};

conformance!(Redis);

pub(crate) async fn raw(addr: SocketAddr) -> MultiplexedConnection {
    let patient = redis::AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    redis::Client::open(redis_url(addr)).unwrap().get_multiplexed_async_connection_with_config(&patient).await.unwrap()
}

async fn until_listeners(addr: SocketAddr, key: &str, count: usize) {
    let (mut raw, mut ask) = (raw(addr).await, cmd("PUBSUB"));
    ask.arg("NUMSUB").arg(key);
    until("listeners", async || ask.query_async::<(String, usize)>(&mut raw).await.unwrap().1 == count).await;
}

#[tokio::test]
async fn a_key_that_changed_hands_is_a_loss_and_is_left_alone() {
    let site = Site::new(Kind::Redis).await;
    let client = site.client(SHORT).await;
    let guard = client.lock().await;
    let (mut raw, key) = (raw(site.addrs[0]).await, guard.node_path().to_owned());
    raw.set::<_, _, ()>(&key, "someone else's").await.unwrap();
    assert_eq!(soon(guard.lost()).await, LossReason::NodeDeleted);
    assert_err!(guard.unlock().await, Error::Lost { .. });
    assert_err!(client.mutex.try_lock().await, Error::Busy { .. });
    assert_eq!(raw.ttl::<_, i64>(&key).await.unwrap(), -1);
}

#[tokio::test]
async fn a_waiter_listens_again_after_a_reconnect_and_leaves_nothing_behind() {
    let server = Daemon::redis("");
    let site = Site { kind: Kind::Redis, addrs: vec![server.addr], path: "job".into() };
    let (holder, rival) = (site.client(QUIET).await, site.client(QUIET).await);
    let (guard, waiter) = (holder.lock().await, rival.waiter());
    until_listeners(server.addr, "zklock:job", 1).await;
    let mut raw = raw(server.addr).await;
    assert!(cmd("CLIENT").arg(&["KILL", "SKIPME", "yes"]).query_async::<u32>(&mut raw).await.unwrap() >= 2);
    until_listeners(server.addr, "zklock:job", 1).await;

    guard.unlock().await.unwrap();
    granted(waiter).await.unlock().await.unwrap();
    until_listeners(server.addr, "zklock:job", 0).await;
    assert_eq!(raw.keys::<_, Vec<String>>("*").await.unwrap(), ["zklock-token"]);
}

#[tokio::test]
async fn an_empty_restart_loses_the_lock_but_not_the_order_of_tokens() {
    let mut server = Daemon::redis("");
    let site = Site { kind: Kind::Redis, addrs: vec![server.addr], path: "job".into() };
    let guard = site.client(SHORT).await.lock().await;
    server.kill();
    server.start();
    assert!(site.client(SHORT).await.lock().await.token() > guard.token());
    assert_ne!(soon(guard.lost()).await, LossReason::Released);
}

#[tokio::test]
async fn a_server_that_quotes_the_greeting_does_not_give_the_password_away() {
    let server = Daemon::redis("--rename-command HELLO GREET");
    let store =
        Store::builder().connect_timeout(Duration::from_secs(1)).redis(&format!("redis://:hunter2@{}", server.addr));
    assert_err!(refusal(store).await, Error::Other { source: None, .. } | Error::Unreachable { source: None, .. });
}

#[tokio::test]
async fn a_wrong_password_or_address_is_named() {
    let server = Daemon::redis("--requirepass s@cret");
    let addr = server.addr;
    let trusting = || Store::builder().restart_delay(Duration::ZERO);
    let by_url = trusting().redis(&format!("redis://:s%40cret@{addr}/1"));
    for store in [
        by_url,
        trusting().credentials("", "s@cret").redis(&addr.to_string()),
        trusting().credentials("default", "s@cret").redis(&addr.to_string()),
    ] {
        soon(store.unwrap().mutex("job").unwrap().lock()).await.unwrap().unlock().await.unwrap();
    }
    for url in [format!("redis://:hunter2@{addr}"), redis_url(addr)] {
        assert_err!(refusal(Store::builder().redis(&url)).await, Error::AuthFailed { .. });
    }
    for bad in [
        "".into(),
        format!("http://:hunter2@{addr}"),
        format!("redis://:hunter2@{addr}/x"),
        format!("redis://:hunter2@{addr}?ssl=true&db=3"),
        format!("{addr},password=hunter2,ssl=True"),
        "127.0.0.1,password=hunter2".into(),
        format!("rediss://:hunter2@{addr}#insecure"),
    ] {
        assert_err!(Store::builder().redis(&bad), error @ Error::InvalidInput { .. } if !in_full(error).contains("hunter2"));
    }
    let closed = Port::reserve();
    let url = format!("redis://:hunter2@{}", closed.addr);
    let store = Store::builder().connect_timeout(Duration::from_secs(1)).redis(&url);
    let outcome = refusal(store).await;
    assert_err!(outcome, Error::Unreachable { cause: Some(cause), .. } if cause.contains("refused"));
    assert!(source::<redis::RedisError>(&outcome).is_connection_refusal());
}

#[tokio::test]
async fn a_release_finds_that_a_rival_has_had_the_key() {
    for kind in [Kind::Redis, Kind::Redlock] {
        let site = Site::new(kind).await;
        let guard = site.client(QUIET).await.lock().await;
        for addr in &site.addrs {
            let mut raw = raw(*addr).await;
            until("the key", async || raw.del(guard.node_path()).await.unwrap()).await;
            raw.zrem::<_, _, ()>("zklock-deadlines", guard.node_path()).await.unwrap();
        }
        let rival = site.client(QUIET).await.lock().await;
        assert_err!(guard.unlock().await, Error::Lost { .. });
        rival.unlock().await.unwrap();
    }
}

#[tokio::test]
async fn a_release_on_a_closed_connection_finds_a_loss() {
    let server = Daemon::redis("");
    let client = Site { kind: Kind::Redis, addrs: vec![server.addr], path: "job".into() }.client(QUIET).await;
    let mut ours = raw(server.addr).await;
    for _ in 0..100 {
        let guard = client.lock().await;
        redis::pipe()
            .del(guard.node_path())
            .cmd("CLIENT")
            .arg(&["KILL", "SKIPME", "yes"])
            .exec_async(&mut ours)
            .await
            .unwrap();
        assert_err!(guard.unlock().await, Error::Lost { .. });
    }
    for kind in [Kind::Redis, Kind::Redlock] {
        let remove = async |site: &Site, key: &str| {
            for addr in &site.addrs {
                raw(*addr).await.del::<_, ()>(key).await.unwrap();
            }
        };
        a_release_after_a_cut_finds_a_loss(kind, remove).await;
    }
}

#[tokio::test]
async fn a_full_server_renews_and_releases_and_refuses_only_new_locks() {
    let server = Daemon::redis("--maxmemory-policy noeviction");
    let client = Site { kind: Kind::Redis, addrs: vec![server.addr], path: "job".into() }.client(SHORT).await;
    let guard = client.lock().await;
    cmd("CONFIG").arg(&["SET", "maxmemory", "1"]).exec_async(&mut raw(server.addr).await).await.unwrap();
    until_renewed(&guard).await;
    until_renewed(&guard).await;
    guard.unlock().await.unwrap();
    assert_err!(client.mutex.try_lock().await, Error::Other { cause, .. } if cause.contains("memory"));
}

#[tokio::test]
async fn a_server_that_has_become_a_replica_is_left() {
    let (server, nobody) = (Daemon::redis(""), Port::reserve());
    let (relay, mut raw) = (Relay::to(&[server.addr]), raw(server.addr).await);
    let client = Site { kind: Kind::Redis, addrs: relay.addrs.clone(), path: "job".into() }.client(QUIET).await;
    client.lock().await.unlock().await.unwrap();
    cmd("REPLICAOF").arg("127.0.0.1").arg(nobody.addr.port()).exec_async(&mut raw).await.unwrap();
    let waiter = client.waiter();
    until("a new connection", async || relay.connections() > 1).await;
    cmd("REPLICAOF").arg(&["NO", "ONE"]).exec_async(&mut raw).await.unwrap();
    granted(waiter).await.unlock().await.unwrap();
}

#[tokio::test]
async fn a_cluster_is_refused_by_name() {
    let bus = Port::reserve();
    let server = Daemon::redis(&format!("--cluster-enabled yes --cluster-port {}", bus.addr.port()));
    for database in ["", "/1"] {
        let store = Store::builder().redis(&format!("{}{database}", redis_url(server.addr)));
        assert_err!(refusal(store).await, Error::Other { cause, .. } if cause.contains("Redis Cluster"));
    }
}

#[tokio::test]
async fn tls_is_checked_both_ways_and_never_dropped() {
    let (servers, plain) = ([(); 3].map(|()| Daemon::secure_redis()), Site::new(Kind::Redlock).await.addrs);
    let (secure, url) = (crate::site::addrs(&servers), |addr: &SocketAddr| format!("rediss://{addr}"));
    let single = |builder: zklock::store::Builder, addr| builder.restart_delay(Duration::ZERO).redis(&url(addr));
    insists_on_tls(|builder| single(builder, &secure[0]), |builder| single(builder, &plain[0])).await;
    let redlock = |builder: zklock::store::Builder, addrs: &[SocketAddr]| {
        builder.restart_delay(Duration::ZERO).redlock(addrs.iter().map(url))
    };
    insists_on_tls(|builder| redlock(builder, &secure), |builder| redlock(builder, &plain)).await;
}
