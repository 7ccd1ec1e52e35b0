//! What is particular to etcd.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use etcd_client::GetOptions;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use zklock::store::Store;
use zklock::{Error, LossReason};

use crate::conformance::{cut_off, insists_on_tls, refusal, until_watching};
use crate::daemon::{Daemon, Port, supervised};
use crate::load::until_renewed;
use crate::site::{Kind, Site};
use crate::support::relay::Relay;
use crate::support::sources::{in_full, source};
use crate::support::{DEADLINE, NORMAL, QUIET, SHORT, assert_queued, granted, soon, until, until_some};

conformance!(Etcd);

async fn raw(addr: SocketAddr) -> etcd_client::Client {
    etcd_client::Client::connect([addr.to_string()], None).await.unwrap()
}

async fn until_keys(site: &Site, count: i64) {
    let (mut raw, all) = (raw(site.addrs[0]).await, Some(GetOptions::new().with_prefix()));
    until("the keys", async || raw.get(format!("{}/", site.path), all.clone()).await.unwrap().count() == count).await;
}

/// How many watches a server has.
async fn watches(addr: SocketAddr) -> usize {
    let (mut stream, mut metrics) = (tokio::net::TcpStream::connect(addr).await.unwrap(), String::new());
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await.unwrap();
    soon(stream.read_to_string(&mut metrics)).await.unwrap();
    metrics.lines().find_map(|line| line.strip_prefix("etcd_debugging_mvcc_watcher_total ")).unwrap().parse().unwrap()
}

/// Takes the lock, prints its key, and holds on until it is killed.
fn etcdctl_lock(site: &Site) -> Child {
    let mut command = supervised("KILL", "", "etcdctl");
    command.args(["--endpoints", &site.addrs[0].to_string(), "lock", "--ttl", "5", &site.path]);
    command.env("ETCDCTL_API", "3").stdout(Stdio::piped()).spawn().unwrap()
}

#[tokio::test]
async fn etcdctl_and_we_wait_for_each_other() {
    let server = Daemon::etcd(1).remove(0);
    let site = Site { kind: Kind::Etcd, addrs: vec![server.addr], path: "/lock".into() };
    let client = site.client(QUIET).await;
    let guard = client.lock().await;
    let mut etcdctl = etcdctl_lock(&site);
    let mut says = BufReader::new(etcdctl.stdout.take().unwrap()).lines();
    let held = tokio::task::spawn_blocking(move || says.next().unwrap().unwrap());
    until_keys(&site, 2).await;
    // The holder watches its key, and so does etcdctl once it has decided to wait.
    until("both watches", async || held.is_finished() || watches(server.addr).await == 2).await;
    assert!(!held.is_finished());

    guard.unlock().await.unwrap();
    assert!(soon(held).await.unwrap().starts_with(&site.path));
    assert_err!(client.mutex.try_lock().await, Error::Busy { .. });
    let waiter = client.waiter();
    until_keys(&site, 2).await;
    etcdctl.wait().unwrap();
    granted(waiter).await.check().unwrap();
}

#[tokio::test]
async fn waiters_keep_their_order_through_a_compaction_and_a_departure() {
    let site = Site::new(Kind::Etcd).await;
    let (one, other) = (site.client(QUIET).await, site.client(QUIET).await);
    let guard = one.lock().await;
    let mut waiters = Vec::new();
    for (client, keys) in [&one, &other, &other, &one].into_iter().zip(2..) {
        waiters.push(client.waiter());
        until_keys(&site, keys).await;
    }
    waiters.remove(1).abort();
    until_keys(&site, 4).await;
    let mut raw = raw(site.addrs[0]).await;
    let revision = raw.put("/compacted", "", None).await.unwrap().header().unwrap().revision();
    raw.compact(revision, Some(etcd_client::CompactionOptions::new().with_physical())).await.unwrap();
    assert_queued(&*one.mutex, &waiters[0]).await;
    assert_queued(&*other.mutex, &waiters[1]).await;
    assert!(waiters.iter().all(|waiter| !waiter.is_finished()));

    guard.unlock().await.unwrap();
    for waiter in waiters {
        granted(waiter).await.unlock().await.unwrap();
    }
    until_keys(&site, 0).await;
}

#[tokio::test]
async fn a_deleted_key_is_a_loss_for_a_holder_and_a_new_place_for_a_waiter() {
    let site = Site::new(Kind::Etcd).await;
    let client = site.client(SHORT).await;
    let (guard, waiter) = (client.lock().await, client.waiter());
    until_keys(&site, 2).await;
    let all = Some(etcd_client::DeleteOptions::new().with_prefix());
    let deleted = raw(site.addrs[0]).await.delete(format!("{}/", site.path), all).await.unwrap();
    let successor = granted(waiter).await;
    assert!(successor.token().get() > deleted.header().unwrap().revision());
    assert_eq!(soon(guard.lost()).await, LossReason::NodeDeleted);
    // The store's thread answers this after it has dealt with the loss.
    assert_err!(client.mutex.try_lock().await, Error::Busy { .. });
    assert!(client.store().simulate_loss(&site.path));
}

#[tokio::test]
async fn a_hold_outlives_the_leader_and_a_silent_member() {
    let mut members = Daemon::etcd(3);
    let relays: Vec<_> = members.iter().map(|member| Relay::to(&[member.addr])).collect();
    let endpoints: Vec<_> = relays.iter().map(|relay| relay.addrs[0].to_string()).collect();
    let ttl = NORMAL * 3 / 4;
    let store = Store::builder().ttl(ttl).connect_timeout(DEADLINE).etcd(&endpoints.join(",")).unwrap();
    let mutex = store.mutex("/a").unwrap();
    let guard = soon(mutex.lock()).await.unwrap();
    let leads = async |addr| {
        let status = raw(addr).await.status().await.unwrap();
        status.leader() == status.header().unwrap().member_id()
    };
    let find = async || futures_util::future::join_all(members.iter().map(|member| leads(member.addr))).await;
    let leader = until_some("a leader", async || find().await.iter().position(|leads| *leads)).await;
    members[leader].kill();
    relays[(leader + 1) % 3].silence();

    until("the lease to age", async || guard.valid_for() < ttl * 2 / 3).await;
    until("a renewal", async || guard.check().map(|()| guard.valid_for() > ttl * 2 / 3).unwrap()).await;
    let first = guard.token();
    guard.unlock().await.unwrap();
    assert!(soon(mutex.lock()).await.unwrap().token() > first);
}

#[tokio::test]
async fn a_wrong_password_or_address_is_named() {
    let server = Daemon::etcd(1).remove(0);
    let mut raw = raw(server.addr).await;
    until("etcd", async || raw.user_add("root", "secret", None).await.is_ok()).await;
    raw.user_grant_role("root", "root").await.unwrap();
    raw.auth_enable().await.unwrap();
    let url = format!("http://{}/", server.addr);
    let mutex = Store::builder().credentials("root", "secret").etcd(&url).unwrap().mutex("/a").unwrap();
    let _guard = soon(mutex.lock()).await.unwrap();
    assert_err!(mutex.lock_timeout(Duration::from_secs(1)).await, Error::Busy { .. });
    for builder in [Store::builder(), Store::builder().credentials("root", "hunter2")] {
        assert_err!(refusal(builder.etcd(&url)).await, Error::AuthFailed { .. });
    }

    for bad in [
        "",
        "a:1,",
        "a:port",
        "ftp://a:1",
        "https://a:1,http://b:1",
        "a:1?tls=true",
        "a:1:2",
        "::1",
        "me:hunter2@a:1",
        "a b",
    ] {
        assert_err!(Store::builder().etcd(bad), error @ Error::InvalidInput { .. } if !in_full(error).contains("hunter2"));
    }
    let closed = Port::reserve();
    let store = Store::builder().connect_timeout(Duration::from_secs(1)).etcd(&closed.addr.to_string());
    let outcome = refusal(store).await;
    assert_err!(outcome, Error::Unreachable { cause: Some(cause), .. } if cause.contains("refused"));
    source::<etcd_client::Error>(&outcome);
}

#[tokio::test]
async fn a_release_finds_that_the_key_or_its_etcd_lease_has_gone() {
    let site = Site::new(Kind::Etcd).await;
    let (client, mut raw) = (site.client(QUIET).await, raw(site.addrs[0]).await);
    for revoke in [false, true] {
        let guard = client.lock().await;
        let etcd_lease = raw.get(guard.node_path(), None).await.unwrap().kvs()[0].lease();
        if revoke {
            raw.lease_revoke(etcd_lease).await.map(drop)
        } else {
            raw.delete(guard.node_path(), None).await.map(drop)
        }
        .unwrap();
        assert_err!(guard.unlock().await, Error::Lost { .. });
    }
    let remove = async |hold: zklock::Hold| raw.delete(hold.node_path(), None).await.map(drop).unwrap();
    assert_err!(client.mutex.with_lock(remove).await, Error::Lost { .. });
}

#[tokio::test]
async fn a_deleted_key_is_heard_of_at_once_and_by_a_release_after_a_cut() {
    let remove = async |site: &Site, key: &str| drop(raw(site.addrs[0]).await.delete(key, None).await.unwrap());
    let site = Site::new(Kind::Etcd).await;
    let (client, relay) = site.relayed(QUIET).await;
    for after_a_cut in [false, true] {
        let guard = client.lock().await;
        if after_a_cut {
            until_watching(&site, &client).await;
            cut_off(&site, &client, &relay).await;
            let left = guard.valid_for();
            let old_end = Instant::now() + left;
            relay.heal();
            until("a renewal", async || Instant::now() + guard.valid_for() > old_end + Duration::from_millis(50)).await;
            until_watching(&site, &client).await;
        }
        remove(&site, guard.node_path()).await;
        assert_eq!(soon(guard.lost()).await, LossReason::NodeDeleted);
    }
    crate::conformance::a_release_after_a_cut_finds_a_loss(Kind::Etcd, remove).await;
}

#[tokio::test]
async fn it_logs_in_again_when_a_change_to_the_users_outdates_its_jwt() {
    let server = Daemon::etcd_with(1, "http", "--auth-token jwt,priv-key=server.key,sign-method=HS256").remove(0);
    let mut open = raw(server.addr).await;
    until("etcd", async || open.user_add("root", "secret", None).await.is_ok()).await;
    open.user_grant_role("root", "root").await.unwrap();
    open.auth_enable().await.unwrap();
    let store = Store::builder().ttl(SHORT).credentials("root", "secret").etcd(&server.addr.to_string()).unwrap();
    let guard = soon(store.mutex("/a").unwrap().lock()).await.unwrap();
    let root = Some(etcd_client::ConnectOptions::new().with_user("root", "secret"));
    let mut root = etcd_client::Client::connect([server.addr.to_string()], root).await.unwrap();
    root.user_add("unrelated", "secret", None).await.unwrap();
    until_renewed(&guard).await;
    until_renewed(&guard).await;
    guard.unlock().await.unwrap();
    store.mutex("/b").unwrap().try_lock().await.unwrap().unlock().await.unwrap();
}

#[tokio::test]
async fn thousands_of_waiters_have_only_a_few_keys() {
    let site = Site::new(Kind::Etcd).await;
    let (_guard, client) = (site.client(QUIET).await.lock().await, site.client(QUIET).await);
    let _waiters = Vec::from_iter((0..2000).map(|_| client.waiter()));
    crate::support::let_tasks_run().await;
    until_keys(&site, 9).await;
    // The store takes its calls in order, and this one needs all the steps that a further key would.
    soon(client.mutex_at(&format!("{}-other", site.path)).lock()).await.unwrap().unlock().await.unwrap();
    let all = Some(GetOptions::new().with_prefix().with_count_only());
    assert_eq!(raw(site.addrs[0]).await.get(format!("{}/", site.path), all).await.unwrap().count(), 9);
}

#[tokio::test]
async fn a_frozen_member_is_left_within_the_connect_timeout_whatever_the_ttl() {
    let site = Site::new(Kind::Etcd).await;
    let frozen = Relay::to(&site.addrs);
    frozen.silence();
    let endpoints = format!("{},{}", frozen.addrs[0], site.addrs[0]);
    // Each store picks its first member at random.
    while frozen.connections() == 0 {
        let mutex = Store::builder().ttl(QUIET).etcd(&endpoints).unwrap().mutex(&site.path).unwrap();
        mutex.try_lock().await.unwrap().unlock().await.unwrap();
    }
}

#[tokio::test]
async fn plain_data_under_the_path_is_no_contender() {
    let site = Site::new(Kind::Etcd).await;
    let mut raw = raw(site.addrs[0]).await;
    let leased = etcd_client::PutOptions::new().with_lease(raw.lease_grant(600, None).await.unwrap().id());
    for (name, options) in [("host", None), ("beef", None), ("0", None), ("cafe", Some(leased))] {
        raw.put(format!("{}/{name}", site.path), "data", options).await.unwrap();
    }
    site.client(QUIET).await.mutex.try_lock().await.unwrap().unlock().await.unwrap();
}

#[tokio::test]
async fn tls_is_checked_both_ways_and_never_dropped() {
    let options = "--cert-file server.pem --key-file server.key --trusted-ca-file ca.pem --client-cert-auth";
    let (server, plain) = (Daemon::etcd_with(1, "https", options).remove(0), Site::new(Kind::Etcd).await.addrs[0]);
    let at = |addr| move |builder: zklock::store::Builder| builder.etcd(&format!("https://{addr}"));
    insists_on_tls(at(server.addr), at(plain)).await;
}
