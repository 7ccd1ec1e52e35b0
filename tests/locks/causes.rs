//! What a call says when it fails for want of a server.

use std::io;
use std::time::Duration;

use zklock::{Builder, Error, Locker};
use zklock_testcontainers::Cut;

use crate::support::sources::source;
use crate::support::*;

/// Both ways to connect must come to name `cause`.
async fn assert_named(servers: &str, cause: &str) {
    let builder = || Builder::default().session_timeout(DEADLINE).connect_timeout(Duration::from_secs(1));
    let is_named = |error: Error| match &error {
        Error::Unreachable { cause: said, .. } => said.is_some() && error.to_string().contains(cause),
        other => panic!("{other}"),
    };
    until(cause, async || is_named(builder().connect(servers).await.unwrap_err())).await;
    let mutex = builder().connect_lazy(servers).unwrap().mutex("/a").unwrap();
    until(cause, async || is_named(mutex.lock_timeout(Duration::from_millis(100)).await.unwrap_err())).await;
}

#[tokio::test]
async fn a_refused_port_and_a_silent_one_are_told_apart() {
    let world = World::new().await;
    // It is bound, so no other test gets it, but it does not listen.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let closed = closed.local_addr().unwrap();
    assert_named(&closed.to_string(), &format!("{closed}: Connection refused")).await;
    let refused = Locker::builder().connect_timeout(Duration::from_secs(1)).connect(&closed.to_string()).await;
    assert_eq!(source::<io::Error>(&refused).kind(), io::ErrorKind::ConnectionRefused);

    let silent = world.server.proxy();
    silent.cut(Cut::Silence);
    assert_named(&silent.connect_string(), &format!("{}: it does not answer", silent.addr())).await;
}

#[tokio::test]
async fn a_name_that_does_not_resolve_is_named() {
    // No resolver sends a query for a label of over 63 bytes.
    let name = "z".repeat(70);
    assert_named(&name, &format!("the name {name}: failed to lookup")).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_has_its_fill_of_connections_is_named() {
    let server = server_builder().config("maxClientCnxns", 2).start().unwrap();
    let mut lockers = Vec::new();
    for _ in 0..2 {
        lockers.push(Locker::connect(&server.connect_string()).await.unwrap());
    }
    assert_named(&server.connect_string(), "maxClientCnxns").await;
}

#[tokio::test]
async fn a_cause_is_forgotten_once_there_is_a_connection() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let mutex = locker.mutex("/a").unwrap();
    let fail = async || mutex.lock_timeout(Duration::from_millis(200)).await;
    let outage = async { assert_err!(fail().await, Error::Unreachable { cause: Some(_), .. }) };
    while_cut_off(&locker, &proxy, false, outage).await;
    locker.children("/").await.unwrap();
    proxy.hold_replies();
    assert_err!(fail().await, Error::Unreachable { cause: None, .. });
}
