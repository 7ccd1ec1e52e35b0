//! TLS, with and without a client certificate.

use std::io;

use futures_rustls::rustls::crypto;
use zklock::{Error, Locker, SessionEvent, Tls};

use crate::rig::*;
use crate::support::relay::Relay;
use crate::support::sources::{in_full, source};
use crate::support::{DEADLINE, SHORT, lock, soon, until, until_some};

#[tokio::test]
async fn tls_works_in_a_program_that_also_links_ring() {
    // With both compiled in, rustls panics unless someone installs one. No test here does.
    assert!(!crypto::ring::ALL_KX_GROUPS.is_empty() && !crypto::aws_lc_rs::ALL_KX_GROUPS.is_empty());
    for server in [&*SERVER, &*STRICT] {
        let locker = soon(patient().tls(tls_as("ann")).sasl("ann", "hunter2").connect(&secure(server))).await.unwrap();
        lock(&locker, "/tls").await.unlock().await.unwrap();
    }
}

#[tokio::test]
async fn a_certificate_still_counts_after_a_reconnect_and_a_new_session() {
    survives_renewal(private().tls(tls_as("ann")), SERVER.secure_addr().unwrap(), "/tls-renewal").await;
}

#[tokio::test]
async fn each_wrong_certificate_is_named_without_waiting_for_the_timeout() {
    for server in [&*SERVER, &*STRICT] {
        let (address, with) = (secure(server), |tls| patient().tls(tls));
        refused(with(Tls::from_ca_file(file("rogue.pem"))), &address, "not signed by an authority").await;
        refused(with(Tls::from_ca_file(file("ca.pem"))), &address, "may require a client certificate").await;
        refused(with(tls_as("mallory")), &address, "may not trust the client certificate").await;
        refused(with(tls_as("ann")), &address.replace("127.0.0.1", "localhost"), "not valid for name").await;
        refused(with(tls_as("ann")), &server.connect_string(), "no TLS").await;
    }
}

#[tokio::test]
async fn a_server_that_hangs_up_is_unreachable_and_not_a_refusal() {
    let proxy = SERVER.proxy().unwrap();
    proxy.cut(zklock_testcontainers::Cut::Close);
    let builder = Locker::builder().connect_timeout(SHORT / 2).tls(tls_as("ann"));
    let locker = builder.connect_lazy(&proxy.connect_string()).unwrap();
    // A handshake and the search for its cause take up to four connections, so the next shows that both are over.
    until("a second handshake", async || proxy.connections() > 4).await;
    assert_err!(soon(locker.children("/")).await, Error::Unreachable { .. });
}

#[tokio::test]
async fn one_bad_server_does_not_keep_us_from_a_good_one() {
    let (bad, good) = (Relay::to(&[SERVER.addr()]), Relay::to(&[SERVER.secure_addr().unwrap()]));
    let servers = format!("{},{}", bad.connect_string(), good.connect_string());
    // Whichever is tried first, the good one answers only after the bad one has refused.
    good.silence();
    let heal = async {
        // A handshake and the two probes that find its cause come before the next handshake.
        until("a second handshake at the bad server", async || bad.connections() > 3).await;
        good.heal();
        std::future::pending().await
    };
    tokio::select! {
        locker = soon(patient().tls(tls_as("ann")).connect(&servers)) => drop(locker.unwrap()),
        () = heal => {}
    }
}

#[tokio::test]
async fn a_refusal_is_forgotten_with_its_server() {
    let locker = patient().tls(tls_as("ann")).connect_lazy(&SERVER.connect_string()).unwrap();
    assert_err!(soon(locker.children("/")).await, Error::AuthFailed { .. });
    locker.set_servers(&secure(&SERVER)).unwrap();
    soon(locker.children("/")).await.unwrap();
}

#[tokio::test]
async fn a_refused_renewal_recovers_once_the_file_is_replaced() {
    let (relay, me) = (Relay::to(&[SERVER.secure_addr().unwrap()]), file("rotating.pem"));
    bundle("ann", &me);
    let builder = Locker::builder().session_timeout(SHORT).connect_timeout(DEADLINE);
    let builder = builder.tls(Tls::from_ca_file(file("ca.pem")).client_files(&me, &me));
    let locker = builder.connect(&relay.connect_string()).await.unwrap();
    let mutex = locker.mutex("/rotation").unwrap();

    bundle("mallory", &me);
    cut_until(&relay, &locker, SessionEvent::Expired).await;
    assert_err!(soon(mutex.lock()).await, Error::AuthFailed { .. });
    std::fs::remove_file(&me).unwrap();
    until("the missing file", async || matches!(mutex.lock().await, Err(Error::InvalidInput { .. }))).await;
    bundle("ann", &me);
    until_some("the lock", async || mutex.lock().await.ok()).await.unlock().await.unwrap();
}

#[tokio::test]
async fn a_hold_survives_on_a_renewed_certificate_and_while_its_file_is_missing() {
    let (relay, me) = (Relay::to(&[SERVER.secure_addr().unwrap()]), file("renewed.pem"));
    bundle("ann", &me);
    let builder = private().tls(Tls::from_ca_file(file("ca.pem")).client_files(&me, &me));
    let locker = builder.connect(&relay.connect_string()).await.unwrap();
    let guard = lock(&locker, "/renewed").await;

    std::fs::remove_file(&me).unwrap();
    cut_until(&relay, &locker, SessionEvent::Disconnected).await;
    soon(locker.read("/renewed")).await.unwrap();
    // The new certificate has another subject, which shows that the server has seen it.
    bundle("eve", &me);
    cut_until(&relay, &locker, SessionEvent::Disconnected).await;
    assert_err!(soon(locker.read("/renewed")).await, Error::PermissionDenied { .. });
    guard.check().unwrap();
}

#[test]
fn bad_material_is_refused_at_once_and_never_quoted() {
    let (ca, key) = (|| Tls::from_ca_pem(pem("ca.pem")), pem("ann.key"));
    let secret = key.lines().nth(1).unwrap();
    for (tls, servers, cause) in [
        (Tls::from_ca_pem(""), "127.0.0.1:1", "no certificate"),
        (Tls::from_ca_pem(&key), "127.0.0.1:1", "no certificate"),
        (Tls::from_ca_file(file("absent")), "127.0.0.1:1", "absent"),
        (Tls::from_ca_file("/dev/zero"), "127.0.0.1:1", "4 MiB"),
        (ca().client_pem(&key, pem("ann.pem")), "127.0.0.1:1", "private key"),
        (ca().client_pem(pem("ann.pem"), key.replace('\n', " ")), "127.0.0.1:1", "private key"),
        (ca().client_pem(pem("eve.pem"), &key), "127.0.0.1:1", "does not belong"),
        (ca().client_files(file("ann.pem"), &key), "127.0.0.1:1", "as a file"),
        (ca(), "127.0.0..1:1", "no certificate can be valid"),
    ] {
        let builder = Locker::builder().tls(tls);
        let shown = format!("{builder:?} {}", in_full(&builder.clone().connect_lazy(servers).unwrap_err()));
        assert!(shown.contains(cause) && !shown.contains(secret), "{cause}: {shown}");
    }
    let absent = Locker::builder().tls(Tls::from_ca_file(file("absent"))).connect_lazy("127.0.0.1:1");
    assert_eq!(source::<io::Error>(&absent).kind(), io::ErrorKind::NotFound);
}

#[cfg(feature = "cli")]
#[test]
fn the_command_takes_tls_and_sasl_from_its_environment() {
    let run = |client: &str, login: &str| {
        let mut zklock = std::process::Command::new(env!("CARGO_BIN_EXE_zklock"));
        zklock.env_clear().env("ZKLOCK_CONNECT", secure(&STRICT)).env("ZKLOCK_SASL", login);
        zklock.env("ZKLOCK_TLS_CA", file("ca.pem")).env("ZKLOCK_TLS_CERT", file(&format!("{client}.pem")));
        zklock.env("ZKLOCK_TLS_KEY", file(&format!("{client}.key")));
        let words = "--connect-timeout 60s --acl creator run /command -- /bin/sh -c true";
        zklock.args(words.split(' ')).output().unwrap().status.code()
    };
    assert_eq!(
        [run("ann", "ann:hunter2"), run("ann", "ann:wrong"), run("mallory", "ann:hunter2")],
        [0, 77, 77].map(Some)
    );
}
