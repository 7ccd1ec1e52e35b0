//! A kubeconfig means what it does to kubectl, or is refused by name.

use std::path::Path;
use std::process::{Command, Output, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::mock::{Mock, failure};
use crate::daemon::program;
use crate::harness::ZKLOCK;
use crate::support::pki::{file, pem};

const V1: &str = "client.authentication.k8s.io/v1";

/// A working directory, with kubeconfigs and their files in `sub`, and a server that refuses everyone.
struct Bench {
    dir: TempDir,
    mock: Mock,
}

impl Bench {
    fn new() -> Self {
        let bench = Self { dir: TempDir::new().unwrap(), mock: Mock::start(|_| failure("400 Bad Request", "heard")) };
        ["sub", ".kube"].into_iter().for_each(|name| std::fs::create_dir(bench.dir.path().join(name)).unwrap());
        ["ca.pem", "ann.pem", "ann.key"].into_iter().for_each(|name| bench.write(name, pem(name)));
        bench.write("token", "from-file\n");
        std::os::unix::fs::symlink("/bin/sh", bench.dir.path().join("sub/shell")).unwrap();
        bench
    }

    fn write(&self, name: &str, text: impl ToString) {
        std::fs::write(self.dir.path().join("sub").join(name), text.to_string()).unwrap();
    }

    /// Writes `sub/config`. The fields of `cluster` are added to a server and its authority.
    fn configure(&self, cluster: &Value, user: &Value) {
        let mut all = json!({ "server": format!("https://{}", self.mock.addr), "certificate-authority": "ca.pem" });
        all.as_object_mut().unwrap().extend(cluster.as_object().unwrap().clone());
        self.write("config", super::config(all, user.clone()));
    }

    /// Returns the error output, and for a request that arrived its path's prefix, namespace and login.
    fn run(&self, program: &Path, words: &str, list: &str) -> (String, Option<Vec<String>>) {
        let mut command = Command::new(program);
        command.args(words.split(' ')).env_clear().env("HOME", self.dir.path()).env("KUBECONFIG", list);
        let Output { stderr, .. } = command.current_dir(&self.dir).stdin(Stdio::null()).output().unwrap();
        let heard = self.mock.take().pop().map(|request| {
            let (prefix, rest) = request.target.split_once("/api").unwrap();
            let namespace = rest.split('/').skip_while(|word| *word != "namespaces").nth(1).unwrap();
            [prefix.into(), namespace.into()].into_iter().chain(request.login).collect()
        });
        (String::from_utf8(stderr).unwrap(), heard)
    }

    fn zklock(&self, list: &str) -> (String, Option<Vec<String>>) {
        let outcome = self.run(ZKLOCK.as_ref(), "--connect kubernetes:// run --try /a -- /bin/true", list);
        assert!(!outcome.0.contains("hunter2"), "{outcome:?}");
        outcome
    }

    fn kubectl(&self, list: &str) -> (String, Option<Vec<String>>) {
        self.run(&program("kubectl"), "create configmap a", list)
    }

    fn agree(&self, list: &str) {
        let (ours, theirs) = (self.zklock(list), self.kubectl(list));
        assert!(theirs.1.is_some() && ours.1 == theirs.1, "{list}: zklock {ours:?}, kubectl {theirs:?}");
    }
}

/// A plug-in that prints a credential with `status`, in which the shell expands variables.
fn plugin(version: &str, status: Value) -> Value {
    let credential = json!({ "apiVersion": version, "kind": "ExecCredential", "status": status });
    let script = format!("printf %s \"{}\"", credential.to_string().replace('"', "\\\""));
    json!({
        "apiVersion": V1, "interactiveMode": "IfAvailable", "command": "./shell", "args": ["-c", script],
        "env": [{ "name": "WORD", "value": "from-env" }],
    })
}

fn encoded(name: &str) -> String {
    BASE64_STANDARD.encode(pem(name))
}

#[test]
fn the_server_hears_the_same_from_kubectl_and_from_us() {
    let (bench, token, none) = (Bench::new(), json!({ "token": "inline" }), json!({}));
    let (addr, exec) = (bench.mock.addr, plugin(V1, json!({ "token": "$WORD" })));
    let both = json!({ "token": "plugged", "clientCertificateData": pem("eve.pem"), "clientKeyData": pem("eve.key") });
    let unchecked =
        json!({ "certificate-authority": "", "insecure-skip-tls-verify": true, "tls-server-name": "api.test" });
    for (cluster, user) in [
        (&json!({ "server": format!("http://{addr}") }), json!({ "token": "inline", "as": "bob" })),
        (&json!({ "server": format!("http://{addr}") }), json!({ "exec": exec })),
        (&json!({ "server": format!("https://{addr}/behind/proxy/") }), token.clone()),
        (&json!({ "certificate-authority": null, "certificate-authority-data": encoded("ca.pem") }), token.clone()),
        (&unchecked, token),
        (&none, json!({ "token": "", "tokenFile": "token" })),
        (&none, json!({ "token": "inline", "tokenFile": "token" })),
        (&none, json!({ "token": "inline", "tokenFile": "missing" })),
        (&none, json!({ "username": "ann", "password": "secret" })),
        (&none, json!({ "token": "inline", "as": "bob", "as-uid": "7", "as-groups": ["a", "b"] })),
        (&none, json!({ "client-certificate": "ann.pem", "client-key-data": encoded("ann.key"), "exec": exec })),
        (&none, json!({ "token": "inline", "exec": exec })),
        (&none, json!({ "exec": exec })),
        (&none, json!({ "exec": plugin(V1, both) })),
    ] {
        println!("{cluster} {user}");
        bench.configure(cluster, &user);
        bench.agree("sub/config");
    }
}

#[test]
fn a_list_of_kubeconfigs_is_merged_as_kubectl_does_it() {
    let bench = Bench::new();
    bench.configure(&json!({}), &json!({ "token": "inline", "as": "bob" }));
    bench.write("empty", "");
    bench.write("user", "users:\n- name: test\n  user:\n    <<: {tokenFile: token}\ncurrent-context: ''\n");
    bench.write("context", "current-context: other\ncontexts: [{name: other, context: {cluster: test, user: test}}]");
    for list in ["missing:sub/config", ":sub/empty::sub/user:sub/config:", "sub/context:sub/config:sub/user"] {
        bench.agree(list);
    }
    for name in ["config", "ca.pem"] {
        std::fs::rename(bench.dir.path().join("sub").join(name), bench.dir.path().join(".kube").join(name)).unwrap();
    }
    bench.agree("");
}

#[test]
fn a_plugin_is_told_what_kubectl_tells_it() {
    let (bench, mut exec) = (Bench::new(), plugin(V1, Value::Null));
    (exec["args"][1], exec["provideClusterInfo"]) = ("printf %s \"$KUBERNETES_EXEC_INFO\" >told".into(), true.into());
    let extension = json!({ "name": "client.authentication.k8s.io/exec", "extension": { "audience": "a" } });
    bench.configure(&json!({ "tls-server-name": "api.test", "extensions": [extension] }), &json!({ "exec": exec }));
    let told = |_| serde_json::from_slice::<Value>(&std::fs::read(bench.dir.path().join("told")).unwrap()).unwrap();
    assert_eq!(told(bench.zklock("sub/config")), told(bench.kubectl("sub/config")));
}

#[test]
fn what_kubectl_refuses_is_refused_by_name() {
    let (bench, token, none) = (Bench::new(), json!({ "token": "hunter2" }), json!({}));
    let mut always = plugin(V1, token.clone());
    always["interactiveMode"] = "Always".into();
    for (cluster, user, named) in [
        (&json!({ "insecure-skip-tls-verify": true }), &token, "insecure-skip-tls-verify"),
        (&json!({ "insecure-skip-tls-verify": "hunter2" }), &token, "insecure-skip-tls-verify"),
        (&json!({ "certificate-authority-data": encoded("ca.pem") }), &token, "certificate-authority-data"),
        (&json!({ "certificate-authority": "token" }), &token, "certificate-authority"),
        (&json!({ "certificate-authority": file("rogue.pem") }), &token, "certificate"),
        (&json!({ "tls-server-name": "api.test" }), &token, "api.test"),
        (&none, &json!({ "token": "hunter2\nx" }), "token"),
        (&none, &json!({ "tokenFile": "missing" }), "tokenFile"),
        (&none, &json!({ "token": "hunter2", "username": "ann", "password": "hunter2" }), "username"),
        (&none, &json!({ "token": "hunter2", "as-groups": ["a"] }), "`as`"),
        (&none, &json!({ "token": "hunter2", "client-certificate": "ann.pem" }), "client-key"),
        (&none, &json!({ "auth-provider": { "name": "gcp", "config": { "id-token": "hunter2" } } }), "auth-provider"),
        (&none, &json!({ "exec": plugin("v0", token.clone()) }), "apiVersion"),
        (&none, &json!({ "exec": plugin(V1, json!({})) }), "plug-in"),
        (&none, &json!({ "exec": always }), "interactiveMode"),
    ] {
        bench.configure(cluster, user);
        let (ours, theirs) = (bench.zklock("sub/config"), bench.kubectl("sub/config"));
        assert!(ours.0.contains(named) && ours.1.is_none() && theirs.1.is_none(), "{named}: {ours:?} {theirs:?}");
    }
}

#[test]
fn what_we_cannot_do_is_refused_by_name() {
    let (bench, token) = (Bench::new(), json!({ "token": "hunter2" }));
    let refused = |list, named| {
        let (error, heard) = bench.zklock(list);
        assert!(error.contains(named) && heard.is_none(), "{named}: {error}");
    };
    let addr = bench.mock.addr;
    for (cluster, user, named) in [
        (json!({ "proxy-url": format!("http://me:hunter2@{addr}") }), &token, "proxy-url"),
        (json!({ "server": format!("https://me:hunter2@{addr}") }), &token, "`server`"),
        (json!({ "server": addr.to_string() }), &token, "`server`"),
        (
            json!({ "server": format!("https://localhost:{}", addr.port()), "tls-server-name": "127.0.0.1" }),
            &token,
            "tls-server-name",
        ),
        (json!({}), &json!({ "token": "hunter2", "as": "bob", "as-user-extra": { "a": ["b"] } }), "as-user-extra"),
    ] {
        bench.configure(&cluster, user);
        refused("sub/config", named);
    }
    bench.write("broken", "users: [{token: hunter2");
    refused("sub/broken:sub/config", "sub/broken");
    bench.write("twice", "users: [{name: a}, {name: a}]");
    refused("sub/twice:sub/config", "twice");
    refused("missing", "no pod");
}
