//! What is particular to Consul.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::Stdio;
use std::time::Duration;

use reqwest::Method;
use serde_json::{Value, json};
use zklock::store::Store;
use zklock::{Error, LossReason};

use crate::chaos::fleet::Fault;
use crate::chaos::scene::{self, Scene, assert_explains, succeed, take};
use crate::command::job;
use crate::conformance::{insists_on_tls, refusal};
use crate::daemon::{Daemon, program};
use crate::harness::{self, start};
use crate::site::{Kind, Site};
use crate::support::{QUIET, granted, soon, until, until_some};

conformance!(Consul);

async fn request(addr: SocketAddr, method: Method, path: &str, token: &str, body: Value) -> Option<Value> {
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let request =
        reqwest::Client::builder().no_proxy().build().unwrap().request(method, format!("http://{addr}/v1/{path}"));
    let request = if token.is_empty() { request } else { request.header("X-Consul-Token", token) };
    request.json(&body).send().await.ok()?.error_for_status().ok()?.json().await.ok()
}

#[tokio::test]
async fn consul_lock_and_we_wait_for_each_other() {
    let site = Site::new(Kind::Consul).await;
    let client = site.client(QUIET).await;
    let guard = client.lock().await;
    let mut command = std::process::Command::new(program("consul"));
    command.args([
        "lock",
        "-pass-stdin",
        "-timeout",
        "60s",
        "-http-addr",
        &site.addrs[0].to_string(),
        &site.path,
        "echo held; cat",
    ]);
    let mut peer = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut says = BufReader::new(peer.stdout.take().unwrap()).lines();
    let held = tokio::task::spawn_blocking(move || says.next().unwrap().unwrap());
    let sessions =
        async || request(site.addrs[0], Method::GET, "session/list", "", Value::Null).await.unwrap().to_string();
    until("its session", async || sessions().await.contains("Consul lock")).await;
    // Nothing shows that it has decided to wait. One that begins later looks at the key too, and then gives up.
    let mut later = std::process::Command::new(program("consul"));
    later.args(["lock", "-timeout", "1ms", "-http-addr", &site.addrs[0].to_string(), &site.path, "true"]);
    let refusal = soon(tokio::task::spawn_blocking(move || later.output())).await.unwrap().unwrap();
    assert!(String::from_utf8_lossy(&refusal.stderr).contains("timeout during lock acquisition"), "{refusal:?}");
    assert!(!held.is_finished());

    let first = guard.token();
    guard.unlock().await.unwrap();
    assert_eq!(soon(held).await.unwrap(), "held");
    assert_err!(client.mutex.try_lock().await, Error::Busy { .. });
    let waiter = client.queued().await;
    peer.wait().unwrap();
    assert!(granted(waiter).await.token() > first);
}

#[tokio::test]
async fn a_deleted_key_or_session_is_a_loss_at_once_and_other_data_is_left_alone() {
    let site = Site::new(Kind::Consul).await;
    let (client, ask) = (site.client(QUIET).await, async |method, path: String| {
        request(site.addrs[0], method, &path, "", json!("data")).await.unwrap()
    });
    let (first, key) = (client.lock().await, format!("kv{}/.lock", site.path));
    ask(Method::DELETE, key.clone()).await;
    assert_eq!(soon(first.lost()).await, LossReason::NodeDeleted);

    let second = client.lock().await;
    assert!(second.token() > first.token());
    ask(
        Method::PUT,
        format!("session/destroy/{}", ask(Method::GET, key.clone()).await[0]["Session"].as_str().unwrap()),
    )
    .await;
    assert_eq!(soon(second.lost()).await, LossReason::SessionExpired);

    assert_explains(&site.client(QUIET).await.mutex.try_lock().await.unwrap_err(), "lock-delay");

    ask(Method::PUT, key).await;
    assert_err!(client.mutex.try_lock().await, Error::Other { cause, .. } if cause.contains("other data"));
}

#[test]
fn an_agent_that_leaves_takes_its_sessions_along_and_there_is_no_second_holder() {
    let mut scene = Scene::new(Kind::Consul);
    for fault in [Fault::Restart, Fault::ForcedLeave] {
        // It knows only the first agent, and has so long a lease that it outlasts the gossip.
        let holder = Kind::Consul.open(&scene.links[0].addrs[..1], Store::builder().ttl(Duration::from_secs(12)));
        let guard = take(&scene::job(&holder));
        scene.links[0].silence();
        let rival = scene.rival.clone();
        std::thread::scope(|scope| {
            scope.spawn(|| pollster::block_on(succeed(&guard, &rival).unlock()).unwrap());
            scene.inflict(fault);
        });
        scene.links[0].heal();
    }
}

#[tokio::test]
async fn no_lease_outlasts_the_longest_lock_delay_and_a_release_after_a_cut_finds_a_loss() {
    let client = Site::new(Kind::Consul).await.client(QUIET).await;
    assert!(client.lock().await.valid_for() < Duration::from_secs(60));
    let remove = async |site: &Site, key: &str| {
        request(site.addrs[0], Method::DELETE, &format!("kv/{key}"), "", Value::Null).await.unwrap();
    };
    crate::conformance::a_release_after_a_cut_finds_a_loss(Kind::Consul, remove).await;
}

#[tokio::test]
async fn an_acl_token_is_sent_and_what_it_lacks_is_named() {
    let server =
        Daemon::consul("http", r#"acl { enabled = true, default_policy = "deny", tokens { master = "root" } }"#);
    let rules = r#"key_prefix "jobs/" { policy = "write" } key_prefix "seen/" { policy = "read" } session_prefix "" { policy = "write" }"#;
    let put = async |path, body| request(server.addr, Method::PUT, path, "root", body).await;
    until("ACLs", async || put("acl/policy", json!({ "Name": "locks", "Rules": rules })).await.is_some()).await;
    let token =
        until_some("a token", async || put("acl/token", json!({ "Policies": [{ "Name": "locks" }] })).await).await;
    let token = token["SecretID"].as_str().unwrap();
    let with = |token: &str| Store::builder().acl_token(token).consul(&server.addr.to_string());
    let store = with(token).unwrap();
    soon(store.mutex("/jobs/a").unwrap().lock()).await.unwrap().unlock().await.unwrap();
    assert_err!(store.mutex("/seen/a").unwrap().lock().await, Error::PermissionDenied { action, .. } if action.contains("write"));
    assert_err!(refusal(Ok(store)).await, Error::PermissionDenied { action, .. } if action.contains("read"));
    assert_err!(refusal(with("hunter2")).await, Error::AuthFailed { .. });

    let (site, home) =
        (Site { kind: Kind::Consul, addrs: vec![server.addr], path: "/jobs/b".into() }, harness::Site::new().await);
    let run = || job(&home, &site, &site.addrs, "run --id me", "true");
    start(run().env("CONSUL_HTTP_TOKEN", token)).end().await.is(0, "");
    start(&mut run()).end().await.is(77, "/jobs/b");
}

#[tokio::test]
async fn a_ttl_below_the_servers_least_is_named() {
    let server = Daemon::consul("http", r#"session_ttl_min = "10s""#);
    let store = Store::builder().ttl(Duration::from_secs(5)).connect_timeout(QUIET).consul(&server.addr.to_string());
    assert_err!(refusal(store).await, Error::Other { cause, .. } if cause.contains("TTL"));
}

#[tokio::test]
async fn tls_is_checked_both_ways_and_never_dropped() {
    let settings =
        r#"cert_file = "server.pem", key_file = "server.key", ca_file = "ca.pem", verify_incoming_https = true"#;
    let (server, plain) = (Daemon::consul("https", settings), Site::new(Kind::Consul).await.addrs[0]);
    let at = |addr| move |builder: zklock::store::Builder| builder.consul(&format!("https://{addr}"));
    insists_on_tls(at(server.addr), at(plain)).await;
}
