//! SASL DIGEST-MD5, and the plain digest scheme.

use std::time::Duration;

use zklock::{Builder, Error, Locker, LossReason, SessionEvent};
use zklock_testcontainers::Cut;

use crate::crossing::Crossing;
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
    let watched = async || until("a watch", async || proxy.requests().iter().any(|sent| sent.watch)).await;
    watched().await;
    for _ in 0..3 {
        proxy.clear();
        reconnect(&locker, &proxy).await;
        watched().await;
    }
    guard.check().unwrap();
    let operator = builder.connect(&STRICT.connect_string()).await.unwrap();
    operator.evict(&operator.participants("/sasl-cut").await.unwrap()[0]).await.unwrap();
    assert_eq!(soon(guard.lost()).await, LossReason::NodeDeleted);
}

/// Each login that a server answers by itself, with a path for its private lock.
fn logins() -> [(&'static str, Builder); 2] {
    [("/crossed-sasl", private().sasl("ann", "hunter2")), ("/crossed-digest", private().digest("ann", "hunter2"))]
}

/// The replies of every handshake cross here, so to try again would not help.
#[tokio::test]
async fn a_handshake_whose_replies_cross_is_not_taken_for_a_refusal() {
    for (path, builder) in logins() {
        let crossing = Crossing::with_tls(SERVER.addr()).await;
        let relay = Relay::to(&[crossing.addr]);
        let locker = builder.tls(tls_as("ann")).connect(&relay.connect_string()).await.unwrap();
        let (guard, before) = (lock(&locker, path).await, crossing.crossed());
        cut_until(&relay, &locker, SessionEvent::Disconnected).await;
        soon(guard.unlock()).await.unwrap();
        assert!(0 < before && before < crossing.crossed(), "{path}");
    }
}

#[tokio::test]
async fn a_wrong_password_is_named_although_the_replies_cross() {
    let crossing = Crossing::with_tls(SERVER.addr()).await;
    let builder = patient().tls(tls_as("ann")).sasl("ann", "wrong");
    refused(builder, &crossing.addr.to_string(), "rejected the credentials").await;
    assert!(crossing.crossed() > 0);
}

#[tokio::test]
async fn a_login_without_tls_works_although_the_replies_of_every_handshake_cross() {
    for (path, builder) in logins() {
        let crossing = Crossing::without_tls(SERVER.addr()).await;
        let locker = builder.connect(&crossing.addr.to_string()).await.unwrap();
        lock(&locker, &format!("{path}-plain")).await.unlock().await.unwrap();
        // The first goes straight to the server, and fails.
        assert!(crossing.crossed() > 1, "{path}");
    }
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
    until("a refusal", async || matches!(locker.read("/").await, Err(Error::AuthFailed { .. }))).await;
    proxy.cut(Cut::Reset);
    until("the outage to be named", async || matches!(locker.read("/").await, Err(Error::Unreachable { .. }))).await;
}

#[test]
fn a_bad_user_is_refused_and_the_password_is_never_shown() {
    for user in ["", "a\"b", "a\\", &"a".repeat(2000)] {
        let builder = Locker::builder().sasl(user, "hunter2");
        assert!(!format!("{builder:?}").contains("hunter2"));
        assert_err!(builder.connect_lazy("127.0.0.1:1"), Error::InvalidInput { what, .. } if what == "SASL user");
    }
}
