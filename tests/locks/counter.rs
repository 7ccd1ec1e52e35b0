//! A locker node whose sequence counter runs out. The server then repeats numbers, or goes negative.

use std::cell::{Cell, RefCell};

use futures_util::future::join_all;
use zklock::{Error, Locker};
use zklock_testcontainers::ZooKeeper;
use zookeeper_client::{self as zk};

use crate::support::*;

fn server_at(next: i32) -> ZooKeeper {
    server_builder().sequence_counter("/a", next).start().unwrap()
}

async fn connect(server: &ZooKeeper) -> (Locker, zk::Client) {
    let servers = server.connect_string();
    (Locker::connect(&servers).await.unwrap(), zk::Client::connect(&servers).await.unwrap())
}

#[tokio::test]
async fn a_crowd_passes_the_last_number_one_at_a_time_and_the_node_keeps_its_data_and_acl() {
    let server = server_at(i32::MAX - 10);
    let (_, raw) = connect(&server).await;
    let acl = [zk::Acl::new(zk::Permission::ALL, zk::AuthId::new("ip", "0.0.0.0/0"))];
    let before = raw.set_data("/a", b"notes", None).await.unwrap();
    raw.set_acl("/a", &acl, None).await.unwrap();

    let lockers = join_all((0..3).map(async |_| connect(&server).await.0)).await;
    let (inside, tokens) = (Cell::new(false), RefCell::new(Vec::new()));
    let contend = async |task: usize| {
        for _ in 0..5 {
            let guard = lock(&lockers[task % 3], "/a").await;
            assert!(!inside.replace(true));
            tokens.borrow_mut().push(guard.token());
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
            inside.set(false);
            guard.unlock().await.unwrap();
        }
    };
    join_all((0..15).map(contend)).await;

    assert!(tokens.borrow().is_sorted_by(|a, b| a < b));
    let (data, after) = raw.get_data("/a").await.unwrap();
    assert_eq!((data.as_slice(), after.num_children), (&b"notes"[..], 0));
    assert!(after.czxid > before.czxid);
    assert_eq!(raw.get_acl("/a").await.unwrap().0, acl);
}

#[tokio::test]
async fn the_last_holder_keeps_the_lock_and_may_downgrade_while_the_rest_wait_for_a_new_node() {
    let server = server_at(i32::MAX - 1);
    let ((ours, _), (theirs, _)) = (connect(&server).await, connect(&server).await);
    let (rwlock, owner) = (ours.rwlock("/a").unwrap(), zklock::Owner::new());
    let writing = rwlock.write().lock(&owner).await.unwrap();
    let waiters = [&ours, &theirs].map(|locker| {
        let rwlock = locker.rwlock("/a").unwrap();
        tokio::spawn(async move { rwlock.write().with_lock(async |hold| hold.node_path().to_owned()).await })
    });
    for locker in [&ours, &theirs] {
        assert_err!(locker.rwlock("/a").unwrap().write().try_lock(&zklock::Owner::new()).await, Error::Busy { .. });
    }
    let reading = soon(rwlock.read().lock(&owner)).await.unwrap();
    drop(writing);
    catch_up(&ours).await;
    catch_up(&theirs).await;
    assert!(waiters.iter().all(|waiter| !waiter.is_finished()));
    drop(reading);
    for waiter in waiters {
        assert!(soon(waiter).await.unwrap().unwrap().contains("__WRIT__00000000"));
    }
}

#[tokio::test]
async fn where_the_node_cannot_be_recreated_the_error_names_cause_and_remedy() {
    let server = server_at(i32::MAX);
    let (locker, raw) = connect(&server).await;
    let refused = async |cause: &str| {
        let error = soon(locker.mutex("/a").unwrap().lock()).await.unwrap_err();
        assert!(matches!(error, Error::SequenceExhausted { .. }), "{error}");
        assert!(error.to_string().contains(cause) && error.to_string().contains("delete it"), "{error}");
    };
    raw.create("/a/config", b"", &open(zk::CreateMode::Persistent)).await.unwrap();
    refused("not contenders").await;
    raw.delete("/a/config", None).await.unwrap();

    let anyone = |permission| zk::Acl::new(permission, zk::AuthId::anyone());
    raw.set_acl("/", &[anyone(zk::Permission::READ | zk::Permission::ADMIN)], None).await.unwrap();
    refused("no permission").await;
    raw.set_acl("/", &[anyone(zk::Permission::ALL)], None).await.unwrap();

    let admin = zk::Acl::new(zk::Permission::ALL, zk::AuthId::new("digest", "ann:c2VjcmV0"));
    let users = anyone(zk::Permission::READ | zk::Permission::CREATE | zk::Permission::DELETE);
    raw.set_acl("/a", &[admin, users], None).await.unwrap();
    refused("ADMIN").await;

    raw.delete("/a", None).await.unwrap();
    lock(&locker, "/a").await.check().unwrap();
}

#[tokio::test]
async fn a_permit_with_the_last_number_is_granted_after_a_wrong_guess_behind_it() {
    let server = server_builder().sequence_counter("/s/leases", i32::MAX - 3).start().unwrap();
    let (holder, raw) = connect(&server).await;
    let held = holder.semaphore("/s", 1).unwrap().lock().await.unwrap();
    let (second, third) = (connect(&server).await.0, connect(&server).await.0);
    let start = |locker: &Locker| {
        let semaphore = locker.semaphore("/s", 1).unwrap();
        tokio::spawn(async move { semaphore.lock().await })
    };
    let children = async |path| raw.list_children(path).await.unwrap();
    // Its own wrong guess takes one number.
    let last = start(&second);
    until("the last number", async || children("/s/leases").await.iter().any(|name| name.ends_with("2147483646")))
        .await;
    catch_up(&second).await;
    let behind = start(&third);
    until("the third caller", async || children("/s/locks").await.len() == 2).await;
    catch_up(&third).await;
    drop(held);
    drop(granted(last).await);
    drop(granted(behind).await);
}

#[tokio::test]
async fn a_holder_of_the_last_number_makes_way_for_rivals_that_have_no_node() {
    for cached in [true, false] {
        let server = server_at(i32::MAX - 1);
        let ((ours, _), (theirs, _)) = (connect(&server).await, connect(&server).await);
        let mutex = ours.mutex("/a").unwrap();
        if cached {
            mutex.cached(DEADLINE * 10).lock().await.unwrap().unlock().await.unwrap();
        } else {
            mutex.with_lock(async |hold| soon(hold.contended()).await).await.unwrap();
        }
        // It has to let go unasked, since a rival that waits for the queue to drain leaves no trace.
        until("a free lock", async || theirs.participants("/a").await.unwrap().is_empty()).await;
        drop(lock(&theirs, "/a").await);
    }
}

#[tokio::test]
async fn an_observer_sees_a_child_that_came_after_the_last_number() {
    let server = server_at(i32::MAX);
    let (locker, raw) = connect(&server).await;
    let mut names = locker.observe_children("/a").unwrap();
    assert!(next(&mut names).await.is_empty());
    raw.create("/a/x", &[], &open(zk::CreateMode::Persistent)).await.unwrap();
    assert_eq!(next(&mut names).await, ["x"]);
}
