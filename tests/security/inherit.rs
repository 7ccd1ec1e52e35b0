//! The ACLs of a locker that has credentials and no ACL of its own.

use std::time::Duration;

use zklock::{Acl, Builder, Error, Locker, Permissions};
use zklock_testcontainers::Op;
use zookeeper_client as zk;

use crate::rig::*;
use crate::support::{NORMAL, QUIET, World, close_after_others, granted, lock, open, ops, soon, until, use_once};

fn ann() -> Builder {
    patient().digest("ann", "hunter2")
}

/// Each way to log in, with the servers for it.
fn logins() -> [(&'static str, Builder, String); 3] {
    let plain = SERVER.connect_string();
    [
        ("digest", ann(), plain.clone()),
        ("sasl", patient().sasl("ann", "hunter2"), plain),
        ("x509", patient().tls(tls_as("ann")), secure(&SERVER)),
    ]
}

/// Makes the chroot in `servers` with this ACL.
async fn make_chroot(login: &Builder, servers: &str, acl: impl IntoIterator<Item = Acl>) {
    login.clone().acl(acl).connect(servers).await.unwrap().close().await;
}

/// Makes a node in every way that a locker can. Returns their paths, and what keeps them there.
async fn make_everything(locker: &Locker) -> (Vec<String>, impl Sized + use<>) {
    let (guard, permit) = (lock(locker, "/locks/a").await, locker.semaphore("/pool", 2).unwrap().lock().await.unwrap());
    let keys = locker.multi_lock((0..8).map(|key| format!("/keys/{key}"))).unwrap().lock().await.unwrap();
    let batch =
        futures_util::future::join_all((0..8).map(async |key| lock(locker, &format!("/batch/{key}")).await)).await;
    let (term, presence) = (locker.controller(1).unwrap().campaign().await, locker.presence("/workers/w", "").await);
    let numbered = locker.presence_sequential("/workers/n-", "").await.unwrap();
    locker.create("/data/plain", "secret").await.unwrap();
    locker.create_sequential("/jobs/job-", "secret").await.unwrap();
    locker.shared_count("/counts/c", 1).unwrap().get().await.unwrap();
    locker.start_cooldown(&guard, Duration::from_secs(60)).await.unwrap();
    let writes = locker.transaction(&guard).with_parents().create("/t/a/b", "secret").create_ephemeral("/t/e", "");
    writes.create_or_set("/t/a/c", "secret").commit().await.unwrap();
    let tree = crate::support::next(&mut locker.observe_tree("/").unwrap()).await;
    let paths = Vec::from_iter(tree.iter().map(|(path, _)| path.to_owned()));
    assert!(paths.len() > 55, "{paths:?}");
    (paths, (guard, permit, keys, batch, term.unwrap(), presence.unwrap(), numbered))
}

#[tokio::test]
async fn a_protected_tree_stays_protected_and_open_to_its_owner() {
    for (scheme, login, servers) in logins() {
        let (servers, outside) = [servers, SERVER.connect_string()].map(|at| format!("{at}/closed-{scheme}")).into();
        make_chroot(&login, &servers, [Acl::creator(Permissions::ALL)]).await;
        let owner = login.clone().connect(&servers).await.unwrap();
        let (paths, held) = make_everything(&owner).await;
        let holder = owner.participants("/locks/a").await.unwrap().remove(0);
        for stranger in [patient(), patient().digest("eve", "letmein")] {
            let stranger = stranger.create_chroot(false).connect(&outside).await.unwrap();
            for path in &paths {
                assert_err!(stranger.read(path).await, Error::PermissionDenied { .. });
                assert_err!(stranger.set(path, "").await, Error::PermissionDenied { .. });
            }
            assert_err!(stranger.evict(&holder).await, Error::PermissionDenied { .. });
            for path in ["/locks/a", "/locks/new"] {
                assert_err!(soon(stranger.mutex(path).unwrap().lock()).await, Error::PermissionDenied { .. });
            }
        }
        let mutex = login.connect(&servers).await.unwrap().mutex("/locks/a").unwrap();
        let waiter = tokio::spawn(async move { mutex.lock().await });
        until("the waiter", async || owner.participants("/locks/a").await.unwrap().len() == 2).await;
        drop(held);
        drop(granted(waiter).await);
    }
}

#[tokio::test]
async fn an_open_tree_stays_open() {
    for (_, login, servers) in logins() {
        let world = World::on(&SERVER).await;
        let (paths, _held) = make_everything(&login.connect(&(servers + &world.root)).await.unwrap()).await;
        for path in paths {
            assert_eq!(world.raw.get_acl(&path).await.unwrap().0, *zk::Acls::anyone_all(), "{path}");
        }
    }
}

#[tokio::test]
async fn whoever_may_use_a_tree_can_queue_with_us_and_its_idle_nodes_still_go() {
    let (servers, use_it) =
        (SERVER.connect_string() + "/team", Permissions::READ | Permissions::CREATE | Permissions::DELETE);
    let [ann, eve] = [("ann", "hunter2"), ("eve", "letmein")].map(|(user, password)| patient().sasl(user, password));
    make_chroot(&ann, &servers, ["ann", "eve"].map(|user| Acl::new("sasl", user, use_it))).await;
    let (ann, eve) = (ann.connect(&servers).await.unwrap(), eve.connect(&servers).await.unwrap());
    let (guard, mutex) = (lock(&ann, "/locks/a").await, eve.mutex("/locks/a").unwrap());
    let waiter = tokio::spawn(async move { mutex.lock().await });
    until("the waiter", async || eve.participants("/locks/a").await.unwrap().len() == 2).await;
    ann.create("/data", "ann's").await.unwrap();
    ann.set("/data", "still ann's").await.unwrap();
    assert_err!(eve.set("/data", "eve's").await, Error::PermissionDenied { .. });
    drop(guard);
    granted(waiter).await.unlock().await.unwrap();
    close_after_others(&ann).await;
    assert_eq!(eve.children("/").await.unwrap(), ["data", "last"]);
}

#[tokio::test]
async fn one_digest_does_not_shut_another_out_of_a_tree_that_anyone_may_use() {
    let use_it = Permissions::READ | Permissions::CREATE | Permissions::DELETE;
    for (name, rights) in [("/commons", use_it), ("/writable-commons", use_it | Permissions::WRITE)] {
        let servers = SERVER.connect_string() + name;
        make_chroot(&ann(), &servers, [Acl::anyone(rights)]).await;
        let (ann, eve) = (
            ann().connect(&servers).await.unwrap(),
            patient().digest("eve", "letmein").connect(&servers).await.unwrap(),
        );
        let guard = lock(&ann, "/locks/a").await;
        assert_err!(eve.mutex("/locks/a").unwrap().try_lock().await, Error::Busy { .. });
        use_once(&eve, ["/locks/b"]).await;
        eve.create("/locks/data", "").await.unwrap();
        eve.set("/locks/data", "eve's").await.unwrap();
        assert_eq!(ann.set("/locks/data", "ann's").await.is_ok(), rights != use_it);
        guard.unlock().await.unwrap();
        close_after_others(&eve).await;
        assert_eq!(ann.children("/locks").await.unwrap(), ["data"]);
    }
}

#[tokio::test]
async fn an_acl_that_the_server_masks_is_never_copied() {
    let (servers, no_admin) =
        (SERVER.connect_string() + "/masked", Permissions::READ | Permissions::CREATE | Permissions::DELETE);
    make_chroot(&ann(), &servers, [Acl::creator(no_admin)]).await;
    let explicit = ann().acl([Acl::creator(no_admin)]).connect(&servers).await.unwrap();
    let (guard, locker) = (lock(&explicit, "/old").await, ann().connect(&servers).await.unwrap());
    let asks =
        |error: &Error| matches!(error, Error::PermissionDenied { .. }) && error.to_string().contains("explicit");
    for path in ["/old", "/new/er"] {
        assert_err!(soon(locker.mutex(path).unwrap().lock()).await, error if asks(error));
        assert_err!(locker.create(&format!("{path}/data"), "").await, error if asks(error));
        assert_err!(soon(locker.presence(&format!("{path}/me"), "")).await, error if asks(error));
    }
    assert_eq!(locker.children("/").await.unwrap(), ["old"]);
    assert_eq!(locker.participants("/old").await.unwrap()[0].token, guard.token());
    assert_eq!(locker.children("/old").await.unwrap().len(), 1);
}

#[tokio::test]
async fn a_steady_lock_sends_what_it_would_without_credentials() {
    let (world, mut sent) = (World::on(&SERVER).await, Vec::new());
    for builder in [Locker::builder(), ann()] {
        let (locker, proxy) = world.proxied_with(builder.session_timeout(QUIET)).await;
        use_once(&locker, ["/steady"]).await;
        proxy.delay(Duration::from_millis(400));
        proxy.clear();
        for _ in 0..3 {
            use_once(&locker, ["/steady"]).await;
        }
        sent.push((proxy.round_trips(), ops(&proxy).into_iter().filter(|op| *op == Op::GetAcl).count()));
    }
    assert_eq!(sent, [(6, 0); 2]);
}

#[tokio::test]
async fn a_tree_that_is_protected_later_is_followed() {
    let world = World::on(&SERVER).await;
    let locker = world.locker_with(ann().session_timeout(NORMAL)).await;
    use_once(&locker, ["/a"]).await;
    let owner =
        zk::Client::connector().with_auth("digest", b"ann:hunter2").connect(&world.connect_string()).await.unwrap();
    for path in ["/", "/a"] {
        owner.set_acl(path, &zk::Acls::creator_all(), None).await.unwrap();
    }
    locker.create("/data", "").await.unwrap();
    for path in ["/data", lock(&locker, "/new").await.node_path()] {
        assert_eq!(world.raw.get_data(path).await, Err(zk::Error::NoAuth));
    }
    let read_contender = async || world.raw.get_data(lock(&locker, "/a").await.node_path()).await;
    until("protected contenders", async || read_contender().await == Err(zk::Error::NoAuth)).await;
}

#[tokio::test]
async fn a_transaction_that_inherited_acls_make_too_large_is_refused_unsent() {
    let world = World::on(&SERVER).await;
    let entries =
        (0..100).map(|host| zk::Acl::new(zk::Permission::READ, zk::AuthId::new("ip", &format!("10.0.0.{host}"))));
    let acl = Vec::from_iter(entries.chain(zk::Acls::anyone_all().iter().cloned()));
    world.raw.create("/wide", &[], &zk::CreateMode::Persistent.with_acls(zk::Acls::new(&acl))).await.unwrap();
    world.raw.create("/narrow", &[], &open(zk::CreateMode::Persistent)).await.unwrap();
    let locker = world.locker_with(ann()).await;
    let guard = lock(&locker, "/a").await;
    let under =
        |parent| (0..2000).fold(locker.transaction(&guard), |all, key| all.create(&format!("{parent}/{key}"), ""));
    assert_err!(under("/wide").commit().await, Error::InvalidInput { cause, .. } if cause.contains("inherit"));
    under("/narrow").commit().await.unwrap();
    assert!(world.queue("/wide").await.is_empty() && guard.check().is_ok());
}

#[cfg(feature = "cli")]
#[tokio::test]
async fn the_command_inherits_unless_it_is_given_an_acl() {
    let servers = SERVER.connect_string() + "/command-tree";
    make_chroot(&ann(), &servers, [Acl::creator(Permissions::ALL)]).await;
    let stranger = patient().create_chroot(false).connect(&servers).await.unwrap();
    for (flags, path, is_open) in [("", "/inherited", false), ("--acl anyone", "/open", true)] {
        let mut zklock = std::process::Command::new(env!("CARGO_BIN_EXE_zklock"));
        zklock.env_clear().env("ZKLOCK_CONNECT", &servers).env("ZKLOCK_DIGEST", "ann:hunter2");
        let output = zklock.args(format!("{flags} run {path} -- /bin/sh -c true").split_whitespace()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        match stranger.read(path).await {
            read if is_open => drop(read.unwrap()),
            read => assert_err!(read, Error::PermissionDenied { .. }),
        }
    }
}
