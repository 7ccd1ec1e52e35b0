//! The stores and certificates that Java's client takes.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Once;

use zklock::{Error, Locker, SessionEvent, Tls};
use zklock_testcontainers::ZooKeeper;

use crate::rig::*;
use crate::support::relay::Relay;
use crate::support::sources::in_full;
use crate::support::{lock, soon};

const PASSWORD: &str = "hunter2";

fn shell(script: &str) {
    tool(Command::new("sh").args(["-ec", script]).current_dir(file("")), "openssl and default-jre-headless");
}

/// A file that `java.sh` makes.
fn made(name: &str) -> PathBuf {
    static SCRIPT: Once = Once::new();
    SCRIPT.call_once(|| shell(include_str!("java.sh")));
    file(name)
}

fn trusting(store: &str) -> Tls {
    Tls::from_trust_store(made(store), PASSWORD)
}

fn with_key(store: &str) -> Tls {
    trusting("trust.p12").key_store(made(store), PASSWORD)
}

/// Shows that `tls` has the identity `CN=ann`.
async fn is_ann(tls: Tls) {
    let owner = private().tls(tls_as("ann")).connect(&secure(&SERVER)).await.unwrap();
    let path = format!("/ann-{}", fastrand::u64(..));
    let _guard = lock(&owner, &path).await;
    let locker = private().tls(tls.clone()).connect(&secure(&SERVER)).await.unwrap_or_else(|e| panic!("{tls:?}: {e}"));
    assert_eq!(locker.participants(&path).await.unwrap().len(), 1);
}

/// The message of the error, after checking that nothing shows the password.
fn refusal(tls: Tls) -> String {
    let builder = Locker::builder().tls(tls);
    let error = builder.clone().connect_lazy("127.0.0.1:1").unwrap_err();
    let shown = format!("{builder:?} {}", in_full(&error));
    assert!(matches!(error, Error::InvalidInput { .. }) && !shown.contains("hunter"), "{shown}");
    error.to_string()
}

/// A server that has `store` as its key store and its trust store.
fn server_with(store: &str) -> ZooKeeper {
    let mut server = secured("TLSv1.2").file("store.p12", std::fs::read(made(store)).unwrap());
    for role in ["ssl.keyStore", "ssl.trustStore"] {
        server = server.config(format!("{role}.location"), "{files}/store.p12");
        server = server.config(format!("{role}.password"), PASSWORD);
    }
    server.start().unwrap()
}

#[tokio::test]
async fn the_stores_of_keytool_and_openssl_give_the_identity() {
    for tls in [
        with_key("modern.p12"),
        trusting("cacerts").key_store(made("legacy.p12"), PASSWORD),
        trusting("both.jks").key_store(made("both.jks"), PASSWORD),
        Tls::from_trust_store(made("cacerts"), "").key_store(made("openssl.p12"), PASSWORD),
        Tls::from_trust_store(made("openssl-trust.p12"), "").key_store(made("umlaut.p12"), "hünter2"),
    ] {
        is_ann(tls).await;
    }
}

#[tokio::test]
async fn each_line_that_an_error_suggests_makes_a_store_that_works() {
    for (store, cause) in [
        ("it's $(old).jks", "a JKS store"),
        ("old.jceks", "a JCEKS store"),
        ("two.p12", r#"several keys, ["ann", "other"]"#),
    ] {
        let message = refusal(with_key(store));
        let (problem, line) = message.split_once(" with: ").unwrap();
        assert!(problem.contains(cause), "{message}");
        shell(&format!("{} -srcstorepass {PASSWORD} -deststorepass {PASSWORD}", line.replace("ALIAS", "ann")));
        is_ann(with_key(&format!("{store}.p12"))).await;
    }
}

#[test]
fn each_wrong_store_is_named_with_its_remedy() {
    let whole = std::fs::read(made("modern.p12")).unwrap();
    std::fs::write(file("half.p12"), &whole[..whole.len() / 2]).unwrap();
    std::fs::copy(made("old.jceks"), file("line\nbreak")).unwrap();
    shell("mkfifo pipe.p12");
    for (tls, cause) in [
        (trusting("pipe.p12"), "it is a pipe"),
        (Tls::from_trust_store("hunter2", made("trust.p12").to_str().unwrap()), "the file first"),
        (Tls::from_trust_store(format!("MII{}", "hunter2/".repeat(99)), ""), "may be a secret"),
        (Tls::from_trust_store(made("trust.p12"), "hunter3"), "the password is wrong"),
        (Tls::from_trust_store(made("trust.p12"), "hunter2\n"), "white space"),
        (Tls::from_trust_store(made("trust.p12"), "hunter🔒"), "emoji"),
        (Tls::from_trust_store(made("trust.p12"), ""), "needs a password"),
        (trusting("ca.pem"), "it is PEM"),
        (trusting("/dev/null"), "not a PKCS #12 store"),
        (trusting("half.p12"), "damaged"),
        (trusting("slow.p12"), "too many iterations"),
        (trusting("line\nbreak"), "-srckeystore './STORE'"),
        (trusting("modern.p12"), "no trusted certificate"),
        (with_key("trust.p12"), "no private key"),
        (with_key("rsa:1024.p12"), "RSA of 2,048"),
        (with_key("rsa-pss.p12"), "not RSA-PSS"),
        (Tls::from_ca_file(made("trust.p12")), "give it as a trust store"),
        (Tls::from_ca_file(made("old.jceks")), "keytool -importkeystore"),
        (trusting("trust.p12").client_files(made("v1.pem"), made("eve.key")), "does not belong"),
    ] {
        let message = refusal(tls);
        assert!(message.contains(cause), "{cause}: {message}");
    }
}

#[tokio::test]
async fn a_hold_survives_the_renewal_of_its_key_store() {
    let (me, relay) = (made("renewed.p12"), Relay::to(&[SERVER.secure_addr().unwrap()]));
    std::fs::copy(made("modern.p12"), &me).unwrap();
    let locker = private().tls(with_key("renewed.p12")).connect(&relay.connect_string()).await.unwrap();
    let guard = lock(&locker, "/renewed-store").await;

    std::fs::write(&me, "").unwrap();
    cut_until(&relay, &locker, SessionEvent::Disconnected).await;
    soon(locker.read("/renewed-store")).await.unwrap();
    std::fs::copy(made("eve.p12"), &me).unwrap();
    cut_until(&relay, &locker, SessionEvent::Disconnected).await;
    assert_err!(soon(locker.read("/renewed-store")).await, Error::PermissionDenied { .. });
    guard.check().unwrap();
}

#[tokio::test]
async fn a_self_signed_certificate_of_keytool_is_trusted_for_its_name_and_its_time() {
    let with = |store| patient().tls(trusting(store).key_store(made(store), PASSWORD));
    let server = server_with("own.p12");
    lock(&soon(with("own.p12").connect(&secure(&server))).await.unwrap(), "/own").await.unlock().await.unwrap();
    refused(with("own.p12"), &secure(&server).replace("127.0.0.1", "localhost"), "not valid for name").await;
    refused(with("expired.p12"), &secure(&server), "not signed by an authority").await;
    refused(with("expired.p12"), &secure(&server_with("expired.p12")), "Expired").await;
}

#[tokio::test]
async fn a_self_signed_certificate_of_openssl_is_trusted_for_its_name() {
    let with = |trusted| patient().tls(Tls::from_ca_file(made(trusted)).client_files(file("ann.pem"), file("ann.key")));
    made("own.pem");
    let server = secured("TLSv1.3").file("server.pem", pem("rsa.key") + &pem("own.pem")).start().unwrap();
    lock(&soon(with("own.pem").connect(&secure(&server))).await.unwrap(), "/own").await.unlock().await.unwrap();
    // That is its common name, which does not count beside an alternative name.
    refused(with("own.pem"), &secure(&server).replace("127.0.0.1", "localhost"), "not valid for name").await;
    refused(with("twin.pem"), &secure(&server), "a self-signed certificate").await;
}

#[tokio::test]
async fn only_a_trusted_authority_can_vouch_for_a_server() {
    // It has the name and the key of the server's issuer.
    let trusted = std::fs::read_to_string(made("no-authority.pem")).unwrap() + &pem("rogue.pem");
    let tls = Tls::from_ca_pem(trusted).client_files(file("ann.pem"), file("ann.key"));
    refused(patient().tls(tls), &secure(&SERVER), "not signed by an authority").await;
}

#[tokio::test]
async fn a_revoked_certificate_is_refused_although_it_is_trusted_directly() {
    for client in ["ann.pem", "v1.pem"] {
        let tls = Tls::from_ca_file(made("revoked.pem")).client_files(file(client), file("ann.key"));
        refused(patient().tls(tls), &secure(&SERVER), "Revoked").await;
    }
}

#[tokio::test]
async fn a_version_1_client_certificate_counts_as_any_other() {
    let tls = |ca| Tls::from_ca_file(file(ca)).client_files(made("v1.pem"), file("ann.key"));
    is_ann(tls("ca.pem")).await;
    refused(patient().tls(tls("rogue.pem")), &secure(&SERVER), "not signed by an authority").await;
    refused(patient().tls(tls("ca.pem")), &secure(&SERVER).replace("127.0.0.1", "localhost"), "not valid for").await;
    let locker = soon(patient().tls(tls("ca.pem")).sasl("ann", PASSWORD).connect(&secure(&STRICT))).await.unwrap();
    let (guard, data) = (lock(&locker, "/large").await, vec![7; 900_000]);
    soon(locker.transaction(&guard).create_or_set("/large-data", data.clone()).commit()).await.unwrap();
    assert!(soon(locker.read("/large-data")).await.unwrap().0 == data);
    survives_renewal(private().tls(tls("ca.pem")), SERVER.secure_addr().unwrap(), "/version-1").await;
}

#[cfg(feature = "redis")]
#[test]
fn a_store_whose_client_needs_version_3_says_how_to_get_it() {
    let tls = trusting("cacerts").client_files(made("v1.pem"), file("ann.key"));
    let store = zklock::store::Store::builder().tls(tls).redis("rediss://127.0.0.1:1");
    assert_err!(store, error @ Error::InvalidInput { .. } if error.to_string().contains("-extfile"));
}

#[cfg(feature = "cli")]
#[test]
fn the_command_takes_stores_and_their_passwords() {
    std::fs::write(made("password"), "hunter2\r\n\n").unwrap();
    let run = |password: &str| {
        let mut zklock = Command::new(env!("CARGO_BIN_EXE_zklock"));
        zklock.env_clear().current_dir(file("")).env("ZKLOCK_CONNECT", secure(&SERVER));
        zklock.env("ZKLOCK_TLS_TRUST_STORE", "trust.p12").env("ZKLOCK_TLS_TRUST_STORE_PASSWORD_FILE", "password");
        let words = "--tls-key-store modern.p12 --connect-timeout 60s --acl creator run /stores -- /bin/sh -c true";
        zklock.env("ZKLOCK_TLS_KEY_STORE_PASSWORD", password).args(words.split(' ')).output().unwrap().status.code()
    };
    assert_eq!([run(PASSWORD), run("wrong"), run("hunter2\nmore")], [0, 2, 2].map(Some));
}
