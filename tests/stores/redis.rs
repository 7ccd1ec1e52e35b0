//! What is particular to one Redis server.

use std::net::SocketAddr;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{AsyncCommands, cmd};
use zklock::store::Store;
use zklock::{Error, LossReason};

use crate::conformance::refusal;
use crate::daemon::{Daemon, Port};
use crate::site::{Kind, Site, redis_url};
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
async fn a_wrong_password_or_address_is_named() {
    let server = Daemon::redis("--requirepass s@cret");
    let addr = server.addr;
    let by_url = Store::builder().redis(&format!("redis://:s%40cret@{addr}/1"));
    for store in [by_url, Store::builder().credentials("default", "s@cret").redis(&addr.to_string())] {
        soon(store.unwrap().mutex("job").unwrap().lock()).await.unwrap().unlock().await.unwrap();
    }
    for url in [format!("redis://:hunter2@{addr}"), redis_url(addr)] {
        assert_err!(refusal(Store::builder().redis(&url)).await, Error::AuthFailed { .. });
    }
    for bad in ["".into(), format!("http://:hunter2@{addr}"), format!("redis://:hunter2@{addr}/x")] {
        assert_err!(Store::builder().redis(&bad), Error::InvalidInput { cause, .. } if !cause.contains("hunter2"));
    }
    let closed = Port::reserve();
    let url = format!("redis://:hunter2@{}", closed.addr);
    let store = Store::builder().connect_timeout(Duration::from_secs(1)).redis(&url);
    assert_err!(refusal(store).await, Error::Unreachable { servers, .. } if servers.contains("refused"));
}
