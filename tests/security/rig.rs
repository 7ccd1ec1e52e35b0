//! Secured servers, and the steps that the tests on them share.

use std::net::SocketAddr;
use std::sync::LazyLock;
use std::time::Duration;

use zklock::{Acl, Builder, Error, Locker, Permissions, SessionEvent};
use zklock_testcontainers::ZooKeeper;

pub(crate) use crate::support::pki::*;
use crate::support::relay::Relay;
use crate::support::sources::in_full;
use crate::support::{DEADLINE, server_builder, soon, until_event};

const JAAS: &str = r#"Server {
    org.apache.zookeeper.server.auth.DigestLoginModule required user_ann="hunter2" user_eve="letmein";
};"#;

pub(crate) fn secured(protocol: &str) -> zklock_testcontainers::Builder {
    server_builder()
        .secure_port()
        .file("server.pem", pem("server.key") + &pem("server.pem"))
        .file("ca.pem", pem("ca.pem"))
        .config("ssl.keyStore.location", "{files}/server.pem")
        .config("ssl.trustStore.location", "{files}/ca.pem")
        .config("ssl.protocol", protocol)
        .config("ssl.enabledProtocols", protocol)
        .config("ssl.ciphersuites", "TLS_AES_128_GCM_SHA256,TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256")
        .file("jaas.conf", JAAS)
        .property("java.security.auth.login.config", "{files}/jaas.conf")
        .config("authProvider.1", "org.apache.zookeeper.server.auth.SASLAuthenticationProvider")
}

/// TLS 1.3 with client certificates on one port, and optional SASL on both.
pub(crate) static SERVER: LazyLock<ZooKeeper> = LazyLock::new(|| secured("TLSv1.3").start().unwrap());

/// The same with TLS 1.2, and no session without SASL.
pub(crate) static STRICT: LazyLock<ZooKeeper> =
    LazyLock::new(|| secured("TLSv1.2").property("zookeeper.sessionRequireClientSASLAuth", true).start().unwrap());

pub(crate) fn secure(server: &ZooKeeper) -> String {
    server.secure_addr().unwrap().to_string()
}

/// With a connect timeout so long that only a prompt refusal ends a test in time.
pub(crate) fn patient() -> Builder {
    Locker::builder().connect_timeout(DEADLINE * 10).session_timeout(DEADLINE * 10)
}

pub(crate) fn private() -> Builder {
    Locker::builder().connect_timeout(DEADLINE).acl([Acl::creator(Permissions::ALL)])
}

pub(crate) async fn refused(builder: Builder, servers: &str, cause: &str) {
    let outcome = soon(builder.connect(servers)).await;
    assert_err!(outcome, error @ Error::AuthFailed { .. } if error.to_string().contains(cause));
    assert_err!(outcome, error @ Error::AuthFailed { source: Some(_), .. } if !in_full(error).contains("hunter2"));
}

/// Keeps the link cut until `locker` reports `event`.
pub(crate) async fn cut_until(relay: &Relay, locker: &Locker, event: SessionEvent) {
    let mut events = locker.events();
    relay.cut();
    until_event(&mut events, event).await;
    relay.heal();
}

/// Shows that the identity which `builder` gives still opens a private lock after a reconnect, and in
/// a new session.
pub(crate) async fn survives_renewal(builder: Builder, server: SocketAddr, path: &str) {
    let relay = Relay::to(&[server]);
    let locker = builder.session_timeout(Duration::from_secs(6)).connect(&relay.connect_string()).await.unwrap();
    let (mutex, first) = (locker.mutex(path).unwrap(), locker.session_id());
    for event in [SessionEvent::Disconnected, SessionEvent::Expired] {
        soon(mutex.lock()).await.unwrap().unlock().await.unwrap();
        cut_until(&relay, &locker, event).await;
    }
    soon(mutex.lock()).await.unwrap().unlock().await.unwrap();
    assert_ne!(locker.session_id(), first);
    let stranger = Locker::connect(&SERVER.connect_string()).await.unwrap();
    assert_err!(stranger.participants(path).await, Error::PermissionDenied { .. });
}
