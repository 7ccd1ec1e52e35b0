//! Credentials change while a store runs, and its server and namespace do not.

use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;
use zklock::Error;
use zklock::store::Store;

use super::mock::{Mock, failure, vacant};
use super::{config, cycle, lease, named, trusting};
use crate::site::kubeconfig;
use crate::support::pki::pem;
use crate::support::relay::Relay;
use crate::support::{DEADLINE, QUIET, assert_queued, granted, until, until_some};

fn edit(path: &Path, change: impl FnOnce(&mut Value)) {
    let mut config = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    change(&mut config);
    std::fs::write(path, config.to_string()).unwrap();
}

/// A store whose plug-in counts its runs, and then waits until there is a credential to print.
struct Plugged {
    dir: TempDir,
    store: Store,
}

impl Plugged {
    fn new(mock: &Mock) -> Self {
        let dir = TempDir::new().unwrap();
        let script = format!(
            "cd {:?}; echo >>runs; while [ -e runs ] && [ ! -e credential ]; do sleep 0.05; done; cat credential",
            dir.path()
        );
        let exec =
            json!({ "apiVersion": "client.authentication.k8s.io/v1beta1", "command": "sh", "args": ["-c", script] });
        let path = dir.path().join("config");
        std::fs::write(&path, config(trusting(mock.addr), json!({ "exec": exec })).to_string()).unwrap();
        Self {
            dir,
            store: Store::builder().ttl(QUIET).connect_timeout(DEADLINE).kubeconfig(path).kubernetes("").unwrap(),
        }
    }

    fn offer(&self, mut status: Value, seconds: u64) {
        let end = humantime::format_rfc3339(SystemTime::now() + Duration::from_secs(seconds));
        status["expirationTimestamp"] = end.to_string().into();
        let credential =
            json!({ "apiVersion": "client.authentication.k8s.io/v1beta1", "kind": "ExecCredential", "status": status });
        std::fs::write(self.dir.path().join("next"), credential.to_string()).unwrap();
        std::fs::rename(self.dir.path().join("next"), self.dir.path().join("credential")).unwrap();
    }

    fn runs(&self) -> usize {
        std::fs::read(self.dir.path().join("runs")).unwrap().len()
    }
}

#[tokio::test]
async fn a_waiter_stays_in_its_namespace_when_the_kubeconfig_names_another() {
    let site = named("switched").await;
    let (guard, relay) = (site.client(QUIET).await.lock().await, Relay::to(&site.addrs));
    let path = kubeconfig(relay.addrs[0], "admin");
    let mutex = Store::builder().ttl(QUIET).kubeconfig(&path).kubernetes("").unwrap().mutex(&site.path).unwrap();
    let theirs = mutex.clone();
    let waiter = tokio::spawn(async move { theirs.lock().await });
    until("a watch", async || relay.connections() >= 2).await;
    edit(&path, |config| config["contexts"][0]["context"]["namespace"] = "kube-system".into());
    relay.cut();
    until("further tries", async || relay.connections() >= 5).await;
    relay.heal();
    assert_queued(&mutex, &waiter).await;
    guard.unlock().await.unwrap();
    let _guard = granted(waiter).await;
    assert_ne!(lease(&site).await["spec"]["holderIdentity"], "");
}

#[tokio::test]
async fn a_new_token_is_taken_only_from_the_first_user_and_for_the_first_server() {
    let (valid, other) = (Arc::new(Mutex::new("first")), Mock::start(vacant));
    let accepted = valid.clone();
    let mock = Mock::start(move |r| if r.bears(*accepted.lock()) { vacant(r) } else { failure("401 No", "") });
    let path = kubeconfig(mock.addr, "first");
    let store = Store::builder().kubeconfig(&path).kubernetes("").unwrap();
    cycle(&store, "/a").await.unwrap();

    edit(&path, |config| {
        config["users"] =
            json!([{ "name": "test", "user": { "token": "second" } }, { "name": "b", "user": { "token": "b" } }]);
        config["clusters"].as_array_mut().unwrap().push(json!({ "name": "b", "cluster": trusting(other.addr) }));
        config["contexts"] = json!([{ "name": "b", "context": { "cluster": "b", "user": "b", "namespace": "b" } }]);
        config["current-context"] = "b".into();
    });
    *valid.lock() = "second";
    cycle(&store, "/a").await.unwrap();

    std::fs::copy(kubeconfig(other.addr, "third"), &path).unwrap();
    *valid.lock() = "third";
    assert_err!(cycle(&store, "/a").await, Error::AuthFailed { .. });

    std::fs::remove_file(path).unwrap();
    *valid.lock() = "second";
    cycle(&store, "/a").await.unwrap();
    assert!(mock.take().iter().all(|request| request.target.contains("/namespaces/default/")));
    assert_eq!(other.methods(), "");
}

#[tokio::test]
async fn a_kubeconfig_may_be_a_pipe() {
    let (mock, (reader, mut writer)) = (Mock::start(vacant), std::io::pipe().unwrap());
    write!(writer, "{}", config(trusting(mock.addr), json!({ "token": "first" }))).unwrap();
    drop(writer);
    let store = Store::builder().kubeconfig(format!("/dev/fd/{}", reader.as_raw_fd())).kubernetes("").unwrap();
    cycle(&store, "/a").await.unwrap();
}

#[tokio::test]
async fn a_plugins_certificate_is_renewed_before_it_expires_and_no_call_waits_for_that() {
    let certificate = |name| json!({ "clientCertificateData": pem(&format!("{name}.pem")), "clientKeyData": pem(&format!("{name}.key")) });
    let mock = Mock::start(vacant);
    let plugged = Plugged::new(&mock);
    let shows = async |name: &str| {
        cycle(&plugged.store, "/a").await.unwrap();
        mock.take().iter().all(|request| request.login.contains(&name.into()))
    };
    plugged.offer(certificate("ann"), 8);
    assert!(shows("ann").await);
    std::fs::remove_file(plugged.dir.path().join("credential")).unwrap();
    until("a second run", async || shows("ann").await && plugged.runs() == 2).await;
    assert!(shows("ann").await);
    plugged.offer(certificate("eve"), 3600);
    until("the new certificate", async || shows("eve").await).await;
    assert_eq!(plugged.runs(), 2);
}

#[tokio::test]
async fn a_revoked_token_runs_the_plugin_once_more() {
    let valid = Arc::new(Mutex::new("first"));
    let accepted = valid.clone();
    let mock = Mock::start(move |r| if r.bears(*accepted.lock()) { vacant(r) } else { failure("401 No", "") });
    let plugged = Plugged::new(&mock);
    for (token, runs) in [("first", 1), ("second", 2)] {
        *valid.lock() = token;
        plugged.offer(json!({ "token": token }), 3600);
        cycle(&plugged.store, "/a").await.unwrap();
        assert_eq!(plugged.runs(), runs);
    }
}

#[tokio::test]
async fn the_whole_store_waits_as_long_as_a_server_asks_and_runs_no_plugin_for_it() {
    for head in ["429 Too Many Requests\r\nRetry-After: 2", "503 Service Unavailable\r\nRetry-After: 2"] {
        let first = AtomicBool::new(true);
        let mock = Mock::start(move |request| match first.swap(false, Relaxed) {
            true => (head, "Too many requests, please try again later.".into()),
            false => vacant(request),
        });
        let plugged = Plugged::new(&mock);
        plugged.offer(json!({ "token": "first" }), 3600);
        let mutex = plugged.store.mutex("/a").unwrap();
        let others = async {
            let refused = until_some("the first request", async || mock.take().pop()).await;
            let brief = async || mutex.lock_timeout(Duration::from_millis(50)).await.unwrap_err();
            until("an error that names the wait", async || brief().await.to_string().contains("Retry-After")).await;
            tokio::try_join!(cycle(&plugged.store, "/b"), cycle(&plugged.store, "c")).map(|_| refused)
        };
        let ((), refused) = tokio::try_join!(cycle(&plugged.store, "/a"), others).unwrap();
        let requests = mock.take();
        assert!(requests.iter().all(|request| request.at >= refused.at + Duration::from_secs(2)));
        assert_eq!((requests.len(), plugged.runs()), (9, 1));
    }
}
