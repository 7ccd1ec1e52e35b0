use std::time::Duration;

use zklock_testcontainers::{Backend, Builder, Ensemble, Error, Proxy, Trap, ZooKeeper};
use zookeeper_client::{Acls, CreateMode};

use crate::support::*;

#[test]
fn handles_can_be_shared_between_threads() {
    fn check<T: Send + Sync + 'static>() {}
    check::<(ZooKeeper, Ensemble, Builder, Proxy, Trap, Error)>();
}

#[test]
fn works_without_a_runtime() {
    let zk = shared();
    assert!(zk.addr().ip().is_loopback());
    assert!(zk.version().unwrap().starts_with("3."));
    assert!(zk.log().unwrap().contains("zoo.cfg"));
    assert!(zk.secure_addr().is_err());
}

#[tokio::test]
async fn counts_pauses_restarts_and_goes_away() {
    let zk = ZooKeeper::start().unwrap();
    let before = zk.counts().unwrap();
    assert!(zk.watched_paths().unwrap().is_empty());
    let client = connect(zk.addr()).await;
    client.create("/kept", b"", &PERSISTENT).await.unwrap();
    client.create("/mine", b"", &EPHEMERAL).await.unwrap();
    let _watch = client.check_and_watch_stat("/kept").await.unwrap();
    let after = zk.counts().unwrap();
    assert_eq!(after.nodes, before.nodes + 2);
    assert_eq!((after.ephemerals, after.watches), (1, 1));
    assert_eq!(zk.watched_paths().unwrap(), ["/kept"]);

    zk.pause().unwrap();
    let mut read = Box::pin(client.check_stat("/kept"));
    assert!(stays_pending(&mut read).await);
    zk.resume().unwrap();
    read.await.unwrap();

    zk.kill().unwrap();
    zk.kill().unwrap();
    assert!(zk.counts().is_err());
    assert!(zk.watched_paths().is_err());
    zk.restart().unwrap();
    assert!(exists(&client, "/mine").await);

    let addr = zk.addr();
    zk.pause().unwrap();
    drop(zk);
    eventually("a closed port", async || std::net::TcpStream::connect(addr).is_err()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn settings_reach_the_server() {
    let zk = ZooKeeper::builder()
        .tick_time(Duration::from_millis(500))
        .config("maxSessionTimeout", 17_000)
        .file("it's a.conf", "Server { org.apache.zookeeper.server.auth.DigestLoginModule required user_a=\"b\"; };")
        .property("java.security.auth.login.config", "{files}/it's a.conf")
        .property("user.name", "a \"b\" \\ $c")
        .sequence_counter("/a/b", i32::MAX - 1)
        .sequence_counter("/a", 7)
        .secure_port()
        .start()
        .unwrap();
    let log = zk.log().unwrap();
    assert!(log.contains("user.name=a \"b\" \\ $c"), "{log}");
    assert!(log.contains("successfully logged in"), "{log}");
    assert_ne!(zk.secure_addr().unwrap(), zk.addr());
    std::net::TcpStream::connect(zk.secure_addr().unwrap()).unwrap();

    let client = connect(zk.addr()).await;
    assert_eq!(client.session_timeout(), Duration::from_secs(17));
    let options = CreateMode::EphemeralSequential.with_acls(Acls::anyone_all());
    let next = async |prefix| client.create(prefix, b"", &options).await.unwrap().1.into_i64();
    assert_eq!(next("/a/x-").await, 7);
    assert_eq!(next("/a/b/x-").await, 2_147_483_646);
    assert_eq!(next("/a/b/y-").await, 2_147_483_647);
    assert_eq!(next("/a/b/z-").await, 2_147_483_647);
}

#[test]
fn a_failed_start_shows_the_log() {
    let error = ZooKeeper::builder().config("initLimit", "soon").start().unwrap_err();
    assert!(matches!(error, Error::Start { .. }), "{error}");
    assert!(error.to_string().contains("\"soon\""), "{error}");
}

#[test]
fn bad_settings_are_refused_by_name() {
    let new = ZooKeeper::builder;
    for (builder, cause) in [
        (new().tick_time(Duration::ZERO), "tick"),
        (new().tick_time(Duration::MAX), "tick"),
        (new().config("a=b", 1), "a=b"),
        (new().config("clientPort", 1), "clientPort"),
        (new().controlled_disk().config("forceSync", "no"), "forceSync"),
        (new().property("", 1), "name"),
        (new().file("../x", ""), "../x"),
        (new().sequence_counter("a/", 1), "a/"),
        (new().backend(Backend::Local).image("some"), "some"),
    ] {
        let error = builder.start().unwrap_err();
        assert!(matches!(&error, Error::Invalid(text) if text.contains(cause)), "{error}");
    }
}

#[tokio::test]
async fn an_async_start_leaves_the_runtime_free() {
    let mut starting = std::pin::pin!(ZooKeeper::start_async());
    assert!(futures_util::future::poll_immediate(&mut starting).await.is_none());
    let zk = starting.await.unwrap();
    assert!(exists(&connect(zk.addr()).await, "/").await);
    assert!(matches!(zk.network_connect_string(), Err(Error::Invalid(_))));
    assert!(matches!(Ensemble::start_async(2).await, Err(Error::Invalid(_))));
    assert!(matches!(ZooKeeper::builder().backend(Backend::Local).network("ours").start(), Err(Error::Invalid(_))));
}
