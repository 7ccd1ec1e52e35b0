//! Consul's variables, beside what `consul` makes of them.

use std::net::SocketAddr;
use std::process::Command;

use futures_util::future::join_all;

use crate::daemon::{Daemon, program};
use crate::harness::{Outcome, Site, start};
use crate::support::pki::{file, tool};
use crate::support::until;

const LOCKS: (i32, &str) = (0, "");
const DENIED: (i32, &str) = (77, "");

/// `variables` are words of the form `NAME=value`. In them, `PKI/` stands for the certificates' directory.
async fn run(command: &mut Command, variables: &str) -> Outcome {
    let variables = variables.replace("PKI/", &file("").to_string_lossy());
    start(command.envs(variables.split_whitespace().map(|word| word.split_once('=').unwrap()))).end().await
}

async fn consul_writes(site: &Site, addr: SocketAddr, variables: &str) -> bool {
    let mut command = site.program(program("consul").to_str().unwrap());
    run(command.args(["kv", "put", "-http-addr", &addr.to_string(), "a"]), variables).await.code == Some(0)
}

/// Each row has the variables, whether `consul` gets in, and the command's exit code and message. The first row
/// gets in once the server is ready.
async fn compare(site: &Site, addr: SocketAddr, rows: &[(&str, bool, (i32, &str))]) {
    until("Consul", async || consul_writes(site, addr, rows[0].0).await).await;
    join_all(rows.iter().enumerate().map(async |(row, &(variables, gets_in, (code, message)))| {
        assert_eq!(consul_writes(site, addr, variables).await, gets_in, "{variables}");
        // Only a row that expects no answer has to wait the connect timeout out.
        let timeout = if code == 69 { "1s" } else { "1m" };
        let words = format!("--connect consul://{addr} --connect-timeout {timeout} run /{row} -- true");
        let outcome = run(&mut site.zklock(&words), variables).await;
        let said = outcome.err.contains(message) && !outcome.err.contains("hunter2");
        assert!(outcome.code == Some(code) && said, "{variables}: {outcome:?}");
    }))
    .await;
}

#[tokio::test]
async fn the_token_of_consul_is_used_and_never_sent_in_clear_against_its_variables() {
    let settings = r#"acl { enabled = true, default_policy = "deny", tokens { master = "root" } }"#;
    let (site, server) = (Site::new().await, Daemon::consul("http", settings));
    for (name, text) in [("right", "root\r\n"), ("marked", "\u{feff}root\n"), ("wrong", "hunter2"), ("blank", "\n")] {
        site.write(name, text);
    }
    let root = |more: &str| format!("CONSUL_HTTP_TOKEN=root {more}");
    let rows = [
        (&*root(""), true, LOCKS),
        ("CONSUL_HTTP_TOKEN=hunter2 CONSUL_HTTP_TOKEN_FILE=right", true, LOCKS),
        ("CONSUL_HTTP_TOKEN_FILE=marked", false, LOCKS),
        (&root("CONSUL_HTTP_TOKEN_FILE=wrong"), false, DENIED),
        (&root("CONSUL_HTTP_TOKEN_FILE=blank"), true, LOCKS),
        (&root("CONSUL_HTTP_TOKEN_FILE=hunter2"), false, (2, "CONSUL_HTTP_TOKEN_FILE")),
        (&root("CONSUL_HTTP_SSL=false CONSUL_CACERT=PKI/ca.pem CONSUL_HTTP_SSL_VERIFY=false"), true, LOCKS),
        (&root("CONSUL_HTTP_SSL=1"), false, (69, "")),
        (&root("CONSUL_HTTP_SSL=yes"), true, (2, "CONSUL_HTTP_SSL")),
        (&root(&format!("CONSUL_HTTP_ADDR=localhost:{}", server.addr.port())), true, LOCKS),
        (&root(&format!("CONSUL_HTTP_ADDR=https://localhost:{}", server.addr.port())), true, (2, "CONSUL_HTTP_ADDR")),
        (&root("CONSUL_HTTP_AUTH=me:hunter2"), true, (2, "CONSUL_HTTP_AUTH")),
        (&root("CONSUL_NAMESPACE=team"), false, (2, "CONSUL_NAMESPACE")),
    ];
    compare(&site, server.addr, &rows).await;
    let mut command = site.zklock(&format!("--connect consul://{} run /a -- true", server.addr));
    run(&mut command, &root("CONSUL_PARTITION=team")).await.is(2, "CONSUL_PARTITION");
}

#[tokio::test]
async fn the_tls_of_consul_is_used() {
    let site = Site::new().await;
    let words = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=named -keyout named.key \
        -out named.pem -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1,DNS:consul.invalid";
    let mut openssl = site.program("openssl");
    openssl.args(words.split(' ')).arg("-CA").arg(file("ca.pem")).arg("-CAkey").arg(file("ca.key"));
    tool(&mut openssl, "openssl");
    let [certificate, key] = ["named.pem", "named.key"].map(|name| site.dir.path().join(name));
    let settings =
        format!(r#"cert_file = {certificate:?}, key_file = {key:?}, ca_file = "ca.pem", verify_incoming_https = true"#);
    let server = Daemon::consul("https", &settings);

    let ann =
        |more| format!("CONSUL_HTTP_SSL=true CONSUL_CLIENT_CERT=PKI/ann.pem CONSUL_CLIENT_KEY=PKI/ann.key {more}");
    let explicit = "ZKLOCK_TLS_CA=PKI/ca.pem ZKLOCK_TLS_CERT=PKI/ann.pem ZKLOCK_TLS_KEY=PKI/ann.key";
    let rows = [
        (&*ann("CONSUL_CACERT=PKI/ca.pem"), true, LOCKS),
        (&ann("CONSUL_CACERT=PKI/rogue.pem SSL_CERT_FILE=PKI/ca.pem"), false, (77, "certificate")),
        (&ann("CONSUL_CACERT=PKI/ca.pem CONSUL_CAPATH=missing"), true, LOCKS),
        (&ann("CONSUL_CAPATH=PKI/ca.pem"), true, (2, "CONSUL_CAPATH")),
        (&ann("CONSUL_HTTP_SSL_VERIFY=false"), true, (2, "CONSUL_HTTP_SSL_VERIFY")),
        (&ann("CONSUL_CACERT=PKI/ca.pem CONSUL_TLS_SERVER_NAME=consul.invalid"), true, LOCKS),
        (&ann("CONSUL_CACERT=PKI/ca.pem CONSUL_TLS_SERVER_NAME=consul.invalid:1"), true, LOCKS),
        (&ann("CONSUL_CACERT=PKI/ca.pem CONSUL_TLS_SERVER_NAME=127.0.0.1"), true, LOCKS),
        (&ann("CONSUL_CACERT=PKI/ca.pem CONSUL_TLS_SERVER_NAME=other.invalid"), false, (77, "certificate")),
        (&ann("CONSUL_CACERT=PKI/ca.pem CONSUL_TLS_SERVER_NAME=127.0.0.2"), false, (70, "CONSUL_TLS_SERVER_NAME")),
        (&format!("CONSUL_CACERT=PKI/rogue.pem CONSUL_HTTP_SSL_VERIFY=false {explicit}"), false, LOCKS),
        (&format!("CONSUL_TLS_SERVER_NAME=other.invalid {explicit}"), false, (77, "certificate")),
    ];
    compare(&site, server.addr, &rows).await;
}
