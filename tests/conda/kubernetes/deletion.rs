//! A release deletes a Lease whose name was made up, and never anyone else's.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use reqwest::Method;
use serde_json::{Value, json};
use tokio::time::timeout;
use zklock::store::Store;

use super::mock::{Mock, failure, vacant};
use super::{LEASES, config, cycle, named, request, trusting};
use crate::site::{Site, kubeconfig};
use crate::support::{QUIET, soon, until};

async fn find(site: &Site, leases: &str, name: &str) -> Value {
    let path = format!("{leases}?fieldSelector=metadata.name={name}");
    request(site.addrs[0], Method::GET, &path, Value::Null).await["items"][0].clone()
}

#[tokio::test]
async fn only_a_lease_with_a_made_up_name_goes_and_tokens_keep_growing() {
    let site = named("stays").await;
    let (client, mut last) = (site.client(QUIET).await, 0);
    for (path, stays) in [("/goes", false), ("/goes", false), ("stays", true)] {
        let guard = soon(client.mutex_at(path).lock()).await.unwrap();
        let name = guard.node_path().to_owned();
        assert!(std::mem::replace(&mut last, guard.token().get()) < last);
        guard.unlock().await.unwrap();
        assert_eq!(find(&site, LEASES, &name).await.is_object(), stays);
    }
}

#[tokio::test]
async fn a_late_release_spares_the_next_holder() {
    let site = named("/released-late").await;
    let (holder, relay) = site.relayed(QUIET).await;
    for deleted in [false, true] {
        let guard = holder.lock().await;
        let (name, mut lease) = (guard.node_path().to_owned(), find(&site, LEASES, guard.node_path()).await);
        let path = format!("{LEASES}/{name}");
        relay.silence();
        assert!(timeout(Duration::from_millis(300), guard.unlock()).await.is_err());
        lease["spec"]["holderIdentity"] = "next".into();
        if deleted {
            request(site.addrs[0], Method::DELETE, &path, Value::Null).await;
            lease["metadata"] = json!({ "name": name });
        }
        let lease = request(site.addrs[0], Method::PUT, &path, lease).await;
        relay.heal();
        // This call has its turn only after the release.
        assert_err!(soon(holder.mutex.try_lock()).await, zklock::Error::Busy { .. });
        assert_eq!(find(&site, LEASES, &name).await["metadata"], lease["metadata"]);
        request(site.addrs[0], Method::DELETE, &path, Value::Null).await;
    }
}

#[tokio::test]
async fn a_lease_that_a_finalizer_would_keep_is_emptied() {
    let site = named("/finalized").await;
    let guard = site.client(QUIET).await.lock().await;
    let (name, mut lease) = (guard.node_path().to_owned(), find(&site, LEASES, guard.node_path()).await);
    lease["metadata"]["finalizers"] = json!(["example.com/keep"]);
    request(site.addrs[0], Method::PUT, &format!("{LEASES}/{name}"), lease).await;
    guard.unlock().await.unwrap();
    assert_eq!(find(&site, LEASES, &name).await["spec"]["holderIdentity"], "");
}

#[tokio::test]
async fn a_role_without_delete_still_releases() {
    let (site, metadata) = (named("/undeletable").await, json!({ "name": "bob" }));
    let (addr, base) = (site.addrs[0], "apis/rbac.authorization.k8s.io/v1/namespaces/default");
    let verbs = ["get", "create", "update", "watch"];
    let rules = json!([{ "apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": verbs }]);
    request(addr, Method::POST, &format!("{base}/roles"), json!({ "metadata": metadata, "rules": rules })).await;
    let binding = json!({ "metadata": metadata, "roleRef": { "kind": "Role", "name": "bob" }, "subjects": [{ "kind": "User", "name": "bob" }] });
    request(addr, Method::POST, &format!("{base}/rolebindings"), binding).await;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config(trusting(addr), json!({ "token": "admin", "as": "bob" })).to_string()).unwrap();
    let store = Store::builder().kubeconfig(file.path()).kubernetes("").unwrap();
    until("the Role to count", async || cycle(&store, "bobs").await.is_ok()).await;

    let guard = soon(store.mutex(&site.path).unwrap().lock()).await.unwrap();
    let name = guard.node_path().to_owned();
    guard.unlock().await.unwrap();
    assert_eq!(find(&site, LEASES, &name).await["spec"]["holderIdentity"], "");
}

#[tokio::test]
async fn a_deletion_costs_no_request_and_a_refused_one_costs_one_and_a_warning() {
    let warnings = || crate::warnings::count("bob");
    let before = warnings();
    let mock = Mock::start(|request| match request.method == "DELETE" && request.target.contains("kept") {
        true => failure("403 Forbidden", "a policy denies this to bob"),
        false => vacant(request),
    });
    let store = Store::builder().ttl(QUIET).kubeconfig(kubeconfig(mock.addr, "bob")).kubernetes("").unwrap();
    for (path, methods) in [("/a", "GET POST DELETE"), ("/kept", "GET POST DELETE PUT"), ("/kept", "GET POST PUT")] {
        cycle(&store, path).await.unwrap();
        assert_eq!(mock.methods(), methods);
    }
    assert_eq!(warnings(), before + 1);
}

#[tokio::test]
async fn a_waiter_whose_watch_comes_too_late_still_sees_a_deletion() {
    let requests = AtomicUsize::new(0);
    let mock = Mock::start(move |request| match requests.fetch_add(1, Relaxed) {
        0 => {
            let spec = json!({ "holderIdentity": "other", "leaseDurationSeconds": 600 });
            ("200 OK", json!({ "metadata": { "name": "a", "resourceVersion": "3" }, "spec": spec }))
        }
        1 => ("200 OK", json!({ "type": "ERROR", "object": failure("410 Gone", "too old").1 })),
        _ => vacant(request),
    });
    let store = Store::builder().ttl(QUIET).kubeconfig(kubeconfig(mock.addr, "bob")).kubernetes("").unwrap();
    cycle(&store, "a").await.unwrap();
}
