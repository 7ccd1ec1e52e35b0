//! What is particular to Kubernetes.

mod deletion;
mod kubeconfigs;
mod logins;
mod mock;

use std::io;
use std::net::SocketAddr;
use std::process::{Child, Stdio};
use std::time::Duration;

use reqwest::Method;
use serde_json::{Value, json};
use zklock::store::Store;
use zklock::{Error, LossReason, Tls};

use crate::conformance::{refusal, until_watching};
use crate::daemon::supervised;
use crate::load::until_renewed;
use crate::site::{Kind, Site, kubeconfig};
use crate::support::pki::{file, tls_as};
use crate::support::sources::source;
use crate::support::{QUIET, SHORT, granted, soon, until};

conformance!(Kubernetes);

#[tokio::test]
async fn a_release_after_a_cut_finds_a_loss() {
    let remove = async |site: &Site, name: &str| {
        request(site.addrs[0], Method::DELETE, &format!("{LEASES}/{name}"), Value::Null).await;
    };
    crate::conformance::a_release_after_a_cut_finds_a_loss(Kind::Kubernetes, remove).await;
}

const LEASES: &str = "apis/coordination.k8s.io/v1/namespaces/default/leases";

async fn request(addr: SocketAddr, method: Method, path: &str, body: Value) -> Value {
    let client = reqwest::Client::builder().no_proxy().tls_danger_accept_invalid_certs(true).build().unwrap();
    let request = client.request(method, format!("https://{addr}/{path}")).bearer_auth("admin");
    let request = if body.is_null() { request } else { request.json(&body) };
    request.send().await.unwrap().error_for_status().unwrap().json().await.unwrap()
}

async fn lease(site: &Site) -> Value {
    request(site.addrs[0], Method::GET, &format!("{LEASES}/{}", site.path), Value::Null).await
}

async fn named(name: &str) -> Site {
    Site { path: name.into(), ..Site::new(Kind::Kubernetes).await }
}

fn config(cluster: Value, user: Value) -> Value {
    json!({
        "current-context": "test",
        "clusters": [{ "name": "test", "cluster": cluster }],
        "users": [{ "name": "test", "user": user }],
        "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "test", "namespace": "default" } }],
    })
}

fn trusting(addr: SocketAddr) -> Value {
    json!({ "server": format!("https://{addr}"), "certificate-authority": file("ca.pem") })
}

async fn cycle(store: &Store, path: &str) -> Result<(), Error> {
    soon(store.mutex(path)?.lock()).await?.unlock().await
}

/// A client-go candidate. It runs until its input is closed.
fn scheduler(site: &Site) -> Child {
    let words = format!(
        "--secure-port=0 --leader-elect-resource-namespace=default --leader-elect-resource-name={} \
         --leader-elect-lease-duration=8s --leader-elect-renew-deadline=7s --leader-elect-retry-period=500ms",
        site.path
    );
    let mut command = supervised("KILL", "", "kube-scheduler");
    command.arg("--kubeconfig").arg(kubeconfig(site.addrs[0], "admin")).args(words.split_whitespace());
    command.stderr(Stdio::null()).spawn().unwrap()
}

#[tokio::test]
async fn client_go_and_we_wait_for_each_other() {
    let site = named("shared-with-go").await;
    let store = site.store_at(&site.addrs, Store::builder().ttl(SHORT).identity("rust"));
    let mutex = store.mutex(&site.path).unwrap();
    let (guard, mut scheduler) = (soon(mutex.lock()).await.unwrap(), scheduler(&site));
    let holder = async || lease(&site).await["spec"]["holderIdentity"].as_str().unwrap().to_owned();
    for _ in 0..7 {
        until_renewed(&guard).await;
    }
    assert!(holder().await.starts_with("rust_"));

    let first = guard.token();
    guard.unlock().await.unwrap();
    until("the scheduler to lead", async || !holder().await.is_empty()).await;
    assert_err!(mutex.try_lock().await, Error::Busy { .. });
    assert_err!(mutex.lock_timeout(Duration::from_secs(10)).await, Error::Busy { .. });
    scheduler.wait().unwrap();
    assert!(soon(mutex.lock()).await.unwrap().token() > first);
}

#[tokio::test]
async fn a_try_outwaits_a_holder_that_crashed_long_ago() {
    let site = named("crashed").await;
    let spec =
        json!({ "holderIdentity": "gone", "leaseDurationSeconds": 2, "renewTime": "2020-01-01T00:00:00.000000Z" });
    request(site.addrs[0], Method::POST, LEASES, json!({ "metadata": { "name": site.path }, "spec": spec })).await;
    let start = std::time::Instant::now();
    site.client(QUIET).await.mutex.try_lock().await.unwrap().unlock().await.unwrap();
    assert!(start.elapsed() >= Duration::from_secs(2));
    assert_eq!(lease(&site).await["spec"]["holderIdentity"], "");
}

#[tokio::test]
async fn a_deleted_or_taken_lease_is_a_loss_at_once_and_tokens_keep_growing() {
    let site = named("deleted").await;
    let (client, path) = (site.client(QUIET).await, format!("{LEASES}/{}", site.path));
    let (guard, waiter) = (client.lock().await, site.client(QUIET).await.queued().await);
    until_watching(&site, &client).await;
    request(site.addrs[0], Method::DELETE, &path, Value::Null).await;
    assert_ne!(soon(guard.lost()).await, LossReason::Released);
    let second = granted(waiter).await;
    assert!(second.token() > guard.token());

    let mut taken = lease(&site).await;
    taken["spec"]["holderIdentity"] = "someone".into();
    request(site.addrs[0], Method::PUT, &path, taken).await;
    assert_eq!(soon(second.lost()).await, LossReason::Superseded);
    assert_err!(second.unlock().await, Error::Lost { .. });
    assert_eq!(lease(&site).await["spec"]["holderIdentity"], "someone");
}

#[tokio::test]
async fn each_missing_verb_is_named_and_the_documented_role_is_enough() {
    let site = named("guarded").await;
    let mutex = Store::builder()
        .kubeconfig(kubeconfig(site.addrs[0], "ann"))
        .kubernetes("")
        .unwrap()
        .mutex(&site.path)
        .unwrap();
    let grant = async |verb: &str| {
        let (base, metadata) = ("apis/rbac.authorization.k8s.io/v1/namespaces/default", json!({ "name": verb }));
        let rules = json!([{ "apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": [verb] }]);
        request(site.addrs[0], Method::POST, &format!("{base}/roles"), json!({ "metadata": metadata, "rules": rules }))
            .await;
        let binding = json!({ "metadata": metadata, "roleRef": { "kind": "Role", "name": verb }, "subjects": [{ "kind": "User", "name": "ann" }] });
        request(site.addrs[0], Method::POST, &format!("{base}/rolebindings"), binding).await;
    };
    let lacks = async |verb: &str, work: &dyn Fn() -> futures_util::future::BoxFuture<'static, Result<(), Error>>| {
        until(
            verb,
            async || matches!(work().await, Err(Error::PermissionDenied { action, .. }) if action.starts_with(verb)),
        )
        .await;
        grant(verb).await;
    };
    let cycle = || -> futures_util::future::BoxFuture<'static, _> {
        let mutex = mutex.clone();
        Box::pin(async move { mutex.lock_timeout(Duration::from_secs(2)).await?.unlock().await })
    };
    for verb in ["get", "create", "update", "watch"] {
        lacks(verb, &cycle).await;
    }
    until("a whole cycle", async || cycle().await.is_ok()).await;
}

#[tokio::test]
async fn a_wrong_token_authority_or_namespace_is_named() {
    let addr = Site::new(Kind::Kubernetes).await.addrs[0];
    let with = |token| Store::builder().kubeconfig(kubeconfig(addr, token));
    assert_err!(refusal(with("hunter2").kubernetes("default")).await, Error::AuthFailed { .. });
    assert_err!(refusal(with("admin").kubernetes("nowhere")).await, Error::Other { cause, .. } if cause.contains("nowhere"));
    assert_err!(with("admin").kubernetes("Not Valid"), Error::InvalidInput { .. });
    let missing = Store::builder().kubeconfig("/no/such/file").kubernetes("default");
    assert_err!(refusal(missing).await, Error::Other { cause, .. } if cause.contains("/no/such/file"));
    let dir = tempfile::TempDir::new().unwrap();
    let with_file = |text: String| {
        std::fs::write(dir.path().join("config"), text).unwrap();
        refusal(Store::builder().kubeconfig(dir.path().join("config")).kubernetes("default"))
    };
    assert_err!(with_file("users: [{token: hunter2".into()).await, Error::Other { source: None, .. });
    let plugin = |program| {
        let version = "client.authentication.k8s.io/v1beta1";
        config(trusting(addr), json!({ "exec": { "apiVersion": version, "command": program, "args": ["hunter2"] } }))
            .to_string()
    };
    assert_err!(with_file(plugin("echo")).await, Error::AuthFailed { source: None, .. });
    assert_eq!(source::<io::Error>(&with_file(plugin("/no/such/program")).await).kind(), io::ErrorKind::NotFound);

    let misled = with("admin").tls(Tls::from_ca_file(file("rogue.pem"))).kubernetes("default");
    let outcome = refusal(misled).await;
    assert_err!(outcome, Error::AuthFailed { cause, .. } if cause.contains("certificate"));
    assert_eq!(source::<reqwest::Error>(&outcome).url(), None);
    // The certificate alone makes it `eve`, who is known and has no rights.
    assert_err!(
        refusal(with("unknown").tls(tls_as("eve")).kubernetes("default")).await,
        Error::PermissionDenied { .. }
    );
}

#[tokio::test]
async fn only_a_try_of_the_command_outwaits_an_abandoned_lease_and_it_ignores_the_environments_proxy() {
    let (site, home, closed) =
        (named("abandoned").await, crate::harness::Site::new().await, crate::daemon::Port::reserve());
    let spec =
        json!({ "holderIdentity": "gone", "leaseDurationSeconds": 4, "renewTime": "2020-01-01T00:00:00.000000Z" });
    request(site.addrs[0], Method::POST, LEASES, json!({ "metadata": { "name": site.path }, "spec": spec })).await;
    let run = |words| {
        let mut command = crate::command::job(&home, &site, &site.addrs, words, "true");
        crate::harness::start(command.env("HTTPS_PROXY", format!("http://me:hunter2@{}", closed.addr))).end()
    };
    let outcome = run("run --wait 2s").await;
    let named = ["stopped renewing", "for another", "--session-timeout"].map(|part| outcome.err.contains(part));
    assert_eq!(named, [true; 3], "{outcome:?}");
    outcome.is(75, "--try");
    run("run --try").await.is(0, "");
}

/// That crate builds only with exactly one version of Kubernetes, which is the application's to choose.
#[test]
fn nothing_depends_on_k8s_openapi() {
    assert!(!include_str!("../../Cargo.lock").contains("k8s-openapi"));
}

#[tokio::test]
async fn a_slow_credential_plugin_keeps_no_call_past_its_deadline() {
    let (site, dir) = (named("plugged").await, tempfile::tempdir().unwrap());
    let (path, gate) = (kubeconfig(site.addrs[0], "unused"), dir.path().join("go"));
    let credential = json!({ "apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": { "token": "admin" } });
    let script =
        format!("while [ -d {:?} ] && [ ! -e {gate:?} ]; do sleep 0.05; done; echo '{credential}'", dir.path());
    let mut config: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    config["users"][0]["user"] = json!({ "exec": { "apiVersion": credential["apiVersion"], "command": "sh", "args": ["-c", script], "interactiveMode": "Never" } });
    std::fs::write(&path, config.to_string()).unwrap();
    let mutex = Store::builder().kubeconfig(path).kubernetes("").unwrap().mutex(&site.path).unwrap();
    assert_err!(soon(mutex.lock_timeout(Duration::from_secs(1))).await, Error::Unreachable { .. });
    std::fs::write(gate, "").unwrap();
    soon(mutex.lock()).await.unwrap().unlock().await.unwrap();
}
