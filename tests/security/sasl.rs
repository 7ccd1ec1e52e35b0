//! SASL DIGEST-MD5, and the plain digest scheme.

use std::time::Duration;

use zklock::{Error, Locker, LossReason};
use zklock_testcontainers::Cut;

use crate::rig::*;
use crate::support::relay::Relay;
use crate::support::{Proxy, lock, reconnect, soon, until};

#[tokio::test]
async fn a_sasl_login_still_counts_after_a_reconnect_and_a_new_session() {
    survives_renewal(private().sasl("ann", "hunter2"), SERVER.addr(), "/sasl-renewal").await;
}

#[tokio::test]
async fn a_hold_and_its_watch_survive_a_reconnect_to_a_server_that_requires_sasl() {
    let (proxy, builder) = (Proxy::Real(STRICT.proxy().unwrap()), private().sasl("ann", "hunter2"));
    let locker = builder.clone().connect(&proxy.connect_string()).await.unwrap();
    let guard = lock(&locker, "/sasl-cut").await;
    until("a watch", async || proxy.requests().iter().any(|sent| sent.watch)).await;
    for _ in 0..3 {
        reconnect(&locker, &proxy).await;
    }
    guard.check().unwrap();
    let operator = builder.connect(&STRICT.connect_string()).await.unwrap();
    operator.evict(&operator.participants("/sasl-cut").await.unwrap()[0]).await.unwrap();
    assert_eq!(soon(guard.lost()).await, LossReason::NodeDeleted);
}

/// Now and then the server's SASL challenge overtakes its first reply, and the client gives that handshake up.
#[tokio::test]
async fn a_handshake_whose_replies_cross_is_not_taken_for_a_refusal() {
    let (relay, rounds) = (Relay::to(&[SERVER.secure_addr().unwrap()]), 60);
    let builder = private().tls(tls_as("ann")).sasl("ann", "hunter2");
    for _ in 0..rounds {
        let locker = builder.clone().connect(&relay.connect_string()).await.unwrap();
        lock(&locker, "/sasl-crossed").await.unlock().await.unwrap();
        locker.close().await;
    }
    println!("{rounds} sessions took {} connections", relay.connections());
}

#[tokio::test]
async fn a_digest_still_counts_after_a_reconnect_and_a_new_session() {
    survives_renewal(private().digest("ann", "hunter2"), SERVER.addr(), "/digest-renewal").await;
}

#[tokio::test]
async fn a_wrong_or_missing_login_is_named_without_waiting_for_the_timeout() {
    for servers in [SERVER.connect_string(), STRICT.connect_string()] {
        refused(patient().sasl("ann", "wrong"), &servers, "rejected the credentials").await;
        refused(patient().sasl("nobody", "wrong"), &servers, "rejected the credentials").await;
    }
    refused(patient(), &STRICT.connect_string(), "requires some").await;
}

#[tokio::test]
async fn a_refusal_is_not_blamed_for_a_later_outage() {
    let proxy = SERVER.proxy().unwrap();
    let builder = Locker::builder().sasl("ann", "wrong").connect_timeout(Duration::from_secs(2));
    let locker = builder.connect_lazy(&proxy.connect_string()).unwrap();
    let unreachable = async || matches!(locker.read("/").await, Err(Error::Unreachable { .. }));
    until("a refusal", async || !unreachable().await).await;
    proxy.cut(Cut::Reset);
    until("the outage to be named", unreachable).await;
}

#[test]
fn a_bad_user_is_refused_and_the_password_is_never_shown() {
    for user in ["", "a\"b", "a\\", &"a".repeat(2000)] {
        let builder = Locker::builder().sasl(user, "hunter2");
        assert!(!format!("{builder:?}").contains("hunter2"));
        assert_err!(builder.connect_lazy("127.0.0.1:1"), Error::InvalidInput { what, .. } if what == "SASL user");
    }
}
