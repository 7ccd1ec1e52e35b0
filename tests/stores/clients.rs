//! URLs, variables and settings, beside what `redis-cli` and `etcdctl` make of them.

use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use futures_util::future::join_all;
use zklock::Error;
use zklock::store::{Builder, Store};

use crate::daemon::{Daemon, Port, supervised};
use crate::harness::{Outcome, Site, start};
use crate::support::pki::file;
use crate::support::until;

/// `variables` are words of the form `NAME=value`. In them, `PKI/` stands for the certificates' directory.
async fn run(command: &mut Command, variables: &str) -> Outcome {
    let variables = variables.replace("PKI/", &file("").to_string_lossy());
    start(command.envs(variables.split_whitespace().map(|word| word.split_once('=').unwrap()))).end().await
}

/// Asserts that the command exits with `code`, and that it says `message` and no password.
async fn lock(site: &Site, url: &str, variables: &str, (code, message): (i32, &str)) {
    // Only a row that expects no answer has to wait the connect timeout out.
    let (timeout, path) = (if code == 69 { "1s" } else { "1m" }, uuid::Uuid::new_v4());
    let ttl = if url.to_lowercase().starts_with("redis") { 3 } else { 20 };
    let words = format!("--connect {url} --session-timeout {ttl} --connect-timeout {timeout} run /{path} -- true");
    let outcome = run(&mut site.zklock(&words), variables).await;
    let said = outcome.err.contains(message) && !outcome.err.contains("hunter2");
    assert!(outcome.code == Some(code) && said, "{url} with {variables}: {outcome:?}");
}

const LOCKS: (i32, &str) = (0, "");
const DENIED: (i32, &str) = (77, "");

#[tokio::test]
async fn a_redis_url_logs_in_as_it_does_for_redis_cli() {
    let users = "--requirepass s@c --user ann on >a:b+ ~* &* +@all --user open on nopass ~* &* +@all";
    let (site, server) = (Site::new().await, Daemon::redis(users));
    // Each row has the URL, the variables, whether `redis-cli` gets in, and what the command does.
    let rows = [
        ("redis://s%40c@HOST", "", true, LOCKS),
        ("REDIS://ann:a%3Ab+@HOST/1", "", true, LOCKS),
        ("redis://open:@HOST", "", true, LOCKS),
        ("redis://open@HOST", "", false, DENIED),
        ("redis://HOST", "REDISCLI_AUTH=s@c", true, LOCKS),
        ("redis://HOST", "REDISCLI_AUTH=hunter2", false, DENIED),
        ("redis://s%40c@HOST", "REDISCLI_AUTH=hunter2 ZKLOCK_LOGIN=ann:hunter2", true, LOCKS),
        ("redis://hunter2@HOST", "REDISCLI_AUTH=s@c ZKLOCK_LOGIN=default:s@c", false, DENIED),
        ("redis://ann:@HOST", "REDISCLI_AUTH=a:b+ ZKLOCK_LOGIN=ann:a:b+", false, DENIED),
        ("redis://HOST", "REDISCLI_AUTH=hunter2 ZKLOCK_LOGIN=ann:a:b+", false, LOCKS),
        ("redis://ann@HOST", "ZKLOCK_LOGIN=ann:a:b+", false, LOCKS),
        ("redis://s%40c@HOST//1", "", true, (2, "[/db]")),
        ("redis://s%40c@HOST/1/../2", "", true, (2, "[/db]")),
    ];
    join_all(rows.map(async |(url, variables, gets_in, expected)| {
        let url = url.replace("HOST", &server.addr.to_string());
        let peer = run(site.program("redis-cli").args(["-u", &url, "ping"]), variables).await;
        assert_eq!(peer.out == "PONG\n", gets_in, "{url} with {variables}: {peer:?}");
        lock(&site, &url, variables, expected).await;
    }))
    .await;
}

#[tokio::test]
async fn an_inherited_login_goes_to_no_redlock_server_that_has_its_own() {
    let (site, servers) = (Site::new().await, [(); 3].map(|()| Daemon::redis("--requirepass inner")));
    let [a, b, c] = servers.each_ref().map(|server| server.addr);
    let url = format!("redis://{a}?protocol=3,redis://inner@{b},redis://:inner@{c}");
    lock(&site, &url, "ZKLOCK_LOGIN=default:hunter2", LOCKS).await;
}

#[tokio::test]
async fn a_sentinel_is_refused_by_name() {
    let (site, port) = (Site::new().await, Port::reserve());
    let (addr, mut command) = (port.addr, supervised("KILL", "touch sentinel.conf", "redis-server"));
    command.args(["sentinel.conf", "--sentinel", "--bind", "127.0.0.1", "--logfile", "log"]);
    let mut sentinel = command.args(["--port", &addr.port().to_string()]).spawn().unwrap();
    until("the Sentinel", async || std::net::TcpStream::connect(addr).is_ok()).await;
    for (url, code) in [
        (format!("redis://{addr}"), 70),
        (format!("redis://:hunter2@{addr}/1"), 70),
        (format!("redis+sentinel://:hunter2@{addr},{addr}/mymaster"), 2),
    ] {
        lock(&site, &url, "", (code, "a Sentinel")).await;
    }
    sentinel.wait().unwrap();
}

/// Each row has the variables, whether `etcdctl` gets in, and what the command does. `HOST` stands for `addr`.
async fn compare_on_etcd(site: &Site, scheme: &str, addr: SocketAddr, rows: &[(&str, bool, (i32, &str))]) {
    join_all(rows.iter().map(async |&(variables, gets_in, expected)| {
        let (variables, mut peer) = (variables.replace("HOST", &addr.to_string()), site.program("etcdctl"));
        let timeout = if gets_in { "1m" } else { "1s" };
        peer.args(["get", "a", "--dial-timeout", timeout, "--command-timeout", timeout]);
        if !variables.contains(&addr.to_string()) {
            peer.arg(format!("--endpoints={}{addr}", if scheme == "etcd" { "" } else { "https://" }));
        }
        let peer = run(&mut peer, &variables).await;
        assert_eq!(peer.code == Some(0), gets_in, "{variables}: {peer:?}");
        lock(site, &format!("{scheme}://{addr}"), &variables, expected).await;
    }))
    .await;
}

#[tokio::test]
async fn the_login_of_etcdctl_is_used_for_its_servers_only() {
    let (site, server, other) = (Site::new().await, Daemon::etcd(1).remove(0), Port::reserve());
    compare_on_etcd(&site, "etcd", server.addr, &[("ETCDCTL_USER=root:hunter2", true, LOCKS)]).await;
    let mut raw = etcd_client::Client::connect([server.addr.to_string()], None).await.unwrap();
    raw.user_add("root", "a:b", None).await.unwrap();
    raw.user_grant_role("root", "root").await.unwrap();
    raw.auth_enable().await.unwrap();
    let elsewhere = format!("ETCDCTL_USER=root:a:b ETCDCTL_ENDPOINTS={}", other.addr);
    let rows = [
        ("ETCDCTL_USER=root:a:b", true, LOCKS),
        ("ETCDCTL_USER=root ETCDCTL_PASSWORD=a:b ETCDCTL_CACERT=", true, LOCKS),
        ("ETCDCTL_USER=root:a:b ETCDCTL_PASSWORD=hunter2", false, DENIED),
        ("ETCDCTL_PASSWORD=a:b", false, DENIED),
        ("ETCDCTL_USER=hunter2", false, (2, "ETCDCTL_PASSWORD")),
        ("ETCDCTL_USER=root:a:b ETCDCTL_ENDPOINTS=http://HOST", true, LOCKS),
        ("ETCDCTL_USER=root:a:b ETCDCTL_ENDPOINTS=https://HOST", false, (2, "ETCDCTL_ENDPOINTS")),
        (&elsewhere, false, (2, "ETCDCTL_ENDPOINTS")),
        (&format!("{elsewhere} ZKLOCK_LOGIN=root:a:b"), false, LOCKS),
        ("ETCDCTL_USER=root:a:b ETCDCTL_CACERT=PKI/ca.pem", false, (69, "")),
        ("ETCDCTL_USER=root:a:b ETCDCTL_INSECURE_TRANSPORT=false", false, (69, "")),
        ("ETCDCTL_INSECURE_TRANSPORT=no", false, (2, "ETCDCTL_INSECURE_TRANSPORT")),
        ("ETCDCTL_AUTH_JWT_TOKEN=hunter2", false, (2, "ETCDCTL_AUTH_JWT_TOKEN")),
    ];
    compare_on_etcd(&site, "etcd", server.addr, &rows).await;
    let discovery = "ETCDCTL_USER=root:a:b ETCDCTL_DISCOVERY_SRV=etcd.invalid";
    lock(&site, &format!("ETCD://{}", server.addr), discovery, (2, "ETCDCTL_DISCOVERY_SRV")).await;
}

#[tokio::test]
async fn the_tls_of_etcdctl_is_used() {
    let options = "--cert-file server.pem --key-file server.key --trusted-ca-file ca.pem --client-cert-auth";
    let (site, server) = (Site::new().await, Daemon::etcd_with(1, "https", options).remove(0));
    let ann = |more| format!("ETCDCTL_CERT=PKI/ann.pem ETCDCTL_KEY=PKI/ann.key {more}");
    let explicit = "ZKLOCK_TLS_CA=PKI/ca.pem ZKLOCK_TLS_CERT=PKI/ann.pem ZKLOCK_TLS_KEY=PKI/ann.key";
    let rows = [
        (&*ann("ETCDCTL_CACERT=PKI/ca.pem"), true, LOCKS),
        (&ann("ETCDCTL_CACERT=PKI/rogue.pem SSL_CERT_FILE=PKI/ca.pem"), false, (77, "certificate")),
        (&ann("ETCDCTL_CACERT=missing.pem"), false, (2, "ETCDCTL_CACERT")),
        (&ann("SSL_CERT_FILE=PKI/ca.pem"), true, (2, "also needs ETCDCTL_CACERT")),
        (&ann("ETCDCTL_INSECURE_SKIP_TLS_VERIFY=true"), true, (2, "ETCDCTL_INSECURE_SKIP_TLS_VERIFY")),
        ("ETCDCTL_CACERT=PKI/ca.pem ETCDCTL_CERT=PKI/ann.pem", false, (2, "ETCDCTL_KEY")),
        (&format!("ETCDCTL_CACERT=PKI/rogue.pem {explicit}"), false, LOCKS),
    ];
    tokio::join!(
        compare_on_etcd(&site, "etcd", server.addr, &rows),
        compare_on_etcd(&site, "etcds", server.addr, &rows[..2])
    );
}

#[test]
fn a_setting_that_the_store_would_ignore_is_refused_by_name() {
    let closed = Port::reserve();
    let open = |builder: Builder, store| match store {
        "etcd" => builder.etcd(&closed.addr.to_string()),
        "redis" => builder.redis(&closed.addr.to_string()),
        "postgres" => builder.postgres(&format!("postgres://me@{}/db", closed.addr)),
        "consul" => builder.consul(&closed.addr.to_string()),
        "kubernetes" => builder.kubeconfig(crate::site::kubeconfig(closed.addr, "admin")).kubernetes("default"),
        _ => builder.local(),
    };
    let every = ["etcd", "redis", "postgres", "consul", "kubernetes", "local"];
    for (name, builder, stores) in [
        ("credentials", Store::builder().credentials("me", "hunter2"), &every[..3]),
        ("acl_token", Store::builder().acl_token("hunter2"), &["consul"]),
        ("kubeconfig", Store::builder().kubeconfig("config"), &["kubernetes"]),
        ("restart_delay", Store::builder().restart_delay(Duration::ZERO), &["redis"]),
        ("identity", Store::builder().identity("me"), &every),
    ] {
        for store in every {
            match open(builder.clone(), store) {
                outcome if store == "local" || stores.contains(&store) => drop(outcome.unwrap()),
                outcome => assert_err!(outcome, Error::InvalidInput { what, .. } if what.contains(name)),
            }
        }
    }
}

#[test]
fn an_address_that_another_client_would_read_differently_is_refused() {
    let closed = Port::reserve();
    assert_err!(Store::builder().consul("https://127.0.0.1"), Error::InvalidInput { cause, .. } if cause.contains("port"));
    assert_err!(Store::builder().redis(&format!("redis://a\tb@{}", closed.addr)), Error::InvalidInput { .. });
}
