//! Following a node, its children or its whole tree.

use std::collections::BTreeMap;

use futures_util::{Stream, StreamExt};
use zklock::{Acl, Error, Locker, LossReason, Permissions, Tree, TreeChange};
use zklock_testcontainers::Op;
use zookeeper_client as zk;

use crate::support::*;

const ADD_WATCH: Op = Op::Other(106);
const REMOVE_WATCHES: Op = Op::RemoveWatches;

fn picture(tree: &Tree) -> BTreeMap<&str, &str> {
    tree.iter().map(|(path, data)| (path, str::from_utf8(data).unwrap())).collect()
}

/// Polls a stream of `locker` until it has set its watches and read again, and fails if it has an item.
async fn assert_silent<T: std::fmt::Debug>(locker: &Locker, stream: &mut (impl Stream<Item = T> + Unpin)) {
    tokio::select! {
        biased;
        item = stream.next() => panic!("{item:?}"),
        () = catch_up_by(locker, 6) => {}
    }
}

#[tokio::test]
async fn each_kind_starts_on_a_missing_path_and_follows_it_through_its_life() {
    let world = World::new().await;
    let (locker, writer) = (world.locker().await, world.locker().await);
    let mut value = locker.observe_data("/deep/a").unwrap();
    let mut names = locker.observe_children("/deep/a").unwrap();
    let mut trees = locker.observe_tree("/deep/a").unwrap();
    for _ in 0..2 {
        assert_eq!(next(&mut value).await, None);
        next_where(&mut names, Vec::is_empty).await;
        next_where(&mut trees, Tree::is_empty).await;

        writer.create("/deep/a", "1").await.unwrap();
        assert_eq!(next(&mut value).await.unwrap().0, b"1");
        let stat = writer.set("/deep/a", "2").await.unwrap();
        assert_eq!(next(&mut value).await, Some((b"2".into(), stat)));
        for path in ["/deep/a/z", "/deep/a/b/c", "/deep/ab"] {
            writer.create(path, "x").await.unwrap();
        }
        assert_eq!(next(&mut names).await, ["b", "z"]);
        let tree = next_where(&mut trees, |tree| tree.len() == 4).await;
        let expected = [("/deep/a", "2"), ("/deep/a/b", ""), ("/deep/a/b/c", "x"), ("/deep/a/z", "x")];
        assert_eq!(picture(&tree), expected.into());
        assert_eq!(tree.stat("/deep/a"), Some(stat));
        writer.delete_recursive("/deep").await.unwrap();
    }
    locker.close().await;
    soon(async { tokio::join!(value.count(), names.count(), trees.count()) }).await;
}

#[tokio::test]
async fn no_final_state_is_missed_across_a_cut_or_an_expiry() {
    let world = World::new().await;
    let ((locker, proxy), writer) = (world.proxied(NORMAL).await, world.locker().await);
    let mut value = locker.observe_data("/t/again").unwrap();
    let mut names = locker.observe_children("/t").unwrap();
    let mut trees = locker.observe_tree("/t").unwrap();
    for path in ["/t/again", "/t/same", "/t/0"] {
        writer.create(path, "x").await.unwrap();
    }
    let (mut node, ..) = (next(&mut value).await.unwrap(), next(&mut names).await, next(&mut trees).await);
    for (round, expire) in [false, true, false].into_iter().enumerate() {
        tokio::join!(
            assert_silent(&locker, &mut value),
            assert_silent(&locker, &mut names),
            assert_silent(&locker, &mut trees)
        );
        let (old, new) = (format!("/t/{round}"), format!("/t/{}", round + 1));
        while_cut_off(&locker, &proxy, expire, async {
            writer.delete("/t/again").await.unwrap();
            writer.create("/t/again", "x").await.unwrap();
            writer.delete(&old).await.unwrap();
            writer.create(&new, "x").await.unwrap();
        })
        .await;
        let before = std::mem::replace(&mut node, next(&mut value).await.unwrap());
        assert!(before.0 == node.0 && before.1.czxid < node.1.czxid);
        assert_eq!(next(&mut names).await, [&new[3..], "again", "same"]);
        assert_eq!(
            Vec::from_iter(next(&mut trees).await.changes()),
            [(&*old, TreeChange::Deleted), (&*new, TreeChange::Created), ("/t/again", TreeChange::Updated)]
        );
    }
}

#[tokio::test]
async fn idle_observers_send_nothing_whether_or_not_their_paths_exist() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    locker.create("/there/child", "").await.unwrap();
    let mut streams = Vec::new();
    for path in ["/there", "/missing/deep"] {
        streams.push(locker.observe_data(path).unwrap().map(|item| _ = item.unwrap()).boxed());
        streams.push(locker.observe_children(path).unwrap().map(|item| _ = item.unwrap()).boxed());
        streams.push(locker.observe_tree(path).unwrap().map(|item| _ = item.unwrap()).boxed());
    }
    streams.push(locker.election("/no/election").unwrap().observe().map(|item| _ = item.unwrap()).boxed());
    let cluster = locker.cluster("/no/cluster").unwrap();
    streams.push(cluster.observe_brokers().map(|item| _ = item.unwrap()).boxed());
    streams.push(cluster.observe().map(|item| _ = item.unwrap()).boxed());
    let count = streams.len();
    let mut all = futures_util::stream::select_all(streams);
    assert_eq!(soon(all.by_ref().take(count).count()).await, count);
    until("the requests to end", async || {
        proxy.clear();
        assert_silent(&locker, &mut all).await;
        ops_but_barriers(&proxy).is_empty()
    })
    .await;
    assert_silent(&locker, &mut all).await;
    assert_eq!(ops_but_barriers(&proxy), []);
    drop(all);
    until("both trees' watches to be removed", async || {
        ops(&proxy).iter().filter(|op| **op == REMOVE_WATCHES).count() >= 2 && world.watched().is_empty()
    })
    .await;
}

#[tokio::test]
async fn a_reader_that_falls_behind_gets_one_tree_with_the_sum_of_the_changes() {
    let world = World::new().await;
    let locker = world.locker().await;
    locker.create("/t/kept", "old").await.unwrap();
    let (mut slow, mut fast) = (locker.observe_tree("/t").unwrap(), locker.observe_tree("/t").unwrap());
    let first = next(&mut slow).await;
    for round in 0..50 {
        locker.create("/t/brief", "").await.unwrap();
        locker.set("/t/kept", round.to_string()).await.unwrap();
        locker.delete("/t/brief").await.unwrap();
    }
    locker.create("/t/last", "").await.unwrap();
    next_where(&mut fast, |tree| tree.get("/t/last").is_some()).await;
    let last = next(&mut slow).await;
    assert_eq!(Vec::from_iter(last.changes()), [("/t/kept", TreeChange::Updated), ("/t/last", TreeChange::Created)]);
    assert_eq!((first.get("/t/kept"), last.get("/t/kept")), (Some(&b"old"[..]), Some(&b"49"[..])));
}

#[tokio::test]
async fn locks_keep_their_watches_while_observers_come_and_go_on_their_paths() {
    let world = World::new().await;
    let (locker, other) = (world.locker().await, world.locker().await);
    for stay in [true, false] {
        let holder = lock(&locker, "/a").await;
        let (node, foreign) = (holder.node_path().to_owned(), world.waiter(&other, "/a").await);
        let waiter = world.waiter(&locker, "/a").await;
        world.until_watched(&node).await;
        let mut trees = Vec::from_iter(["/", "/a", &node].map(|path| locker.observe_tree(path).unwrap()));
        let mut names = locker.observe_children(&node).unwrap();
        for tree in &mut trees {
            assert!(next(tree).await.get(&node).is_some());
        }
        next(&mut names).await;
        assert_silent(&locker, &mut names).await;
        let observers = stay.then_some((trees, names));
        world.delete(&node).await;
        assert_eq!(soon(holder.lost()).await, LossReason::NodeDeleted);
        drop(granted(foreign).await);
        granted(waiter).await.unlock().await.unwrap();
        if let Some((mut trees, _)) = observers {
            next_where(&mut trees[0], |tree| tree.children("/a").count() == 0).await;
            next_where(&mut trees[2], Tree::is_empty).await;
        }
    }
}

#[tokio::test]
async fn a_tree_is_followed_through_throttling_and_a_refused_watch() {
    let world = World::new().await;
    let ((locker, proxy), writer) = (world.proxied(SHORT).await, world.locker().await);
    proxy.refuse(ADD_WATCH, -6, 1);
    let mut trees = locker.observe_tree("/t").unwrap();
    let refusal = soon(trees.next()).await.unwrap().unwrap_err();
    assert!(refusal.to_string().contains("watch"), "{refusal}");
    for op in [ADD_WATCH, Op::MultiRead, Op::Sync] {
        proxy.refuse(op, THROTTLED, 3);
    }
    for round in 0..3 {
        writer.create(&format!("/t/{round}"), "").await.unwrap();
        next_where(&mut trees, |tree| tree.len() == round + 2).await;
    }
}

#[tokio::test]
async fn a_node_that_may_not_be_read_is_named_once_and_the_stream_recovers() {
    let world = World::new().await;
    let locker = world.locker().await;
    let secret = Locker::builder().digest("ann", "pw").acl([Acl::creator(Permissions::ALL)]);
    let secret = world.locker_with(secret.parent_acl([Acl::anyone(Permissions::ALL)])).await;
    secret.create("/t/secret", "x").await.unwrap();
    let (mut value, mut trees) = (locker.observe_data("/t/secret").unwrap(), locker.observe_tree("/t/secret").unwrap());
    assert_err!(soon(value.next()).await.unwrap(), Error::PermissionDenied { path, .. } if path == "/t/secret");
    assert_err!(soon(trees.next()).await.unwrap(), Error::PermissionDenied { path, .. } if path == "/t/secret");
    assert_silent(&locker, &mut trees).await;
    world.raw.auth("digest", b"ann:pw").await.unwrap();
    world.raw.set_acl("/t/secret", &zk::Acls::anyone_all(), None).await.unwrap();
    assert_eq!(next(&mut value).await.unwrap().0, b"x");
    assert_eq!(next(&mut trees).await.get("/t/secret"), Some(&b"x"[..]));

    for path in ["t", "/t/", "/t//u", ""] {
        assert_err!(locker.observe_data(path).map(drop), Error::InvalidInput { .. });
        assert_err!(locker.observe_children(path).map(drop), Error::InvalidInput { .. });
        assert_err!(locker.observe_tree(path).map(drop), Error::InvalidInput { .. });
    }
}

#[tokio::test]
async fn a_tree_has_all_but_its_private_nodes_and_names_those() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(NORMAL).await;
    for path in ["/t/a/private/below", "/t/b", "/t/gone/private"] {
        locker.create(path, "1").await.unwrap();
    }
    for path in ["/t/a/private", "/t/gone/private"] {
        world.raw.allow(path, zk::Permission::ADMIN).await;
    }
    let paths = |tree: &zklock::Tree| Vec::from_iter(tree.iter().map(|(path, _)| path.to_owned()));
    let mut trees = locker.observe_tree("/t").unwrap();
    let tree = next(&mut trees).await;
    assert_eq!(paths(&tree), ["/t", "/t/a", "/t/b", "/t/gone"]);
    assert!(tree.unreadable().eq(["/t/a/private", "/t/gone/private"]));

    locker.set("/t/a/private/below", "2").await.unwrap();
    locker.set("/t/b", "2").await.unwrap();
    assert!(next(&mut trees).await.changes().eq([("/t/b", TreeChange::Updated)]));
    world.delete("/t/gone/private").await;
    let tree = next(&mut trees).await;
    assert!(tree.unreadable().eq(["/t/a/private"]) && tree.changes().count() == 0);

    world.raw.allow("/t/a/private", zk::Permission::ALL).await;
    let tree = next(&mut trees).await;
    assert_eq!((tree.get("/t/a/private/below"), tree.unreadable().count()), (Some(&b"2"[..]), 0));

    while_cut_off(&locker, &proxy, false, world.raw.allow("/t/a", zk::Permission::ADMIN)).await;
    let tree = next(&mut trees).await;
    assert_eq!(paths(&tree), ["/t", "/t/b", "/t/gone"]);
    assert!(tree.unreadable().eq(["/t/a"]) && tree.changes().all(|(_, change)| change == TreeChange::Deleted));
}

#[tokio::test]
async fn a_list_of_brokers_is_never_a_part_of_them() {
    let world = World::new().await;
    let cluster = world.locker().await.cluster("/").unwrap();
    let _broker = cluster.broker(1, "").unwrap().register().await.unwrap();
    world.raw.allow("/brokers/ids/1", zk::Permission::ADMIN).await;
    let first = soon(cluster.observe_brokers().next()).await.unwrap();
    assert_err!(first, Error::PermissionDenied { path, .. } if path == "/brokers/ids/1");
}

#[tokio::test]
async fn an_observer_that_loses_its_right_to_read_says_so_and_recovers() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(SHORT).await;
    locker.create("/v", "1").await.unwrap();
    let mut values = locker.observe_data("/v").unwrap();
    next(&mut values).await;
    let allow = async |rights| {
        world.raw.allow("/v", rights).await;
    };
    while_cut_off(&locker, &proxy, false, allow(zookeeper_client::Permission::ADMIN)).await;
    assert_err!(soon(values.next()).await.unwrap(), zklock::Error::PermissionDenied { .. });
    allow(zookeeper_client::Permission::ALL).await;
    assert_eq!(next(&mut values).await.unwrap().0, b"1");
}
