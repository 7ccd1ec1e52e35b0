//! `prune`, and `status` over the large trees that call for it.

use zklock::{Acl, Locker, Permissions};
use zookeeper_client::CreateMode::{EphemeralSequential, Persistent, PersistentSequential};

use crate::harness::Site;
use crate::support::{lock, ops};

#[tokio::test]
async fn it_deletes_only_used_empty_nodes_below_the_path_and_only_with_consent() {
    let site = Site::new().await;
    let locker = site.locker().await;
    let rights = Permissions::READ | Permissions::CREATE | Permissions::DELETE;
    let other = site.locker_with(Locker::builder().parent_acl([Acl::anyone(rights)])).await;
    site.create("/l/data", b"config", Persistent).await;
    site.create("/l/never", b"", Persistent).await;
    for (locker, path) in
        [(&locker, "/l/a"), (&locker, "/l/deep/b"), (&locker, "/l/data"), (&locker, "/outside"), (&other, "/l/acl")]
    {
        lock(locker, path).await.unlock().await.unwrap();
    }
    let _held = lock(&locker, "/l/held").await;

    site.delete(&site.create("/l/queue/item-", b"", PersistentSequential).await).await;
    site.call("run --keep-locker-nodes /l/kept -- true").await.is(0, "");

    let dry = site.call("prune --dry-run --unmarked /l").await;
    assert!(dry.err.contains("any directory that has been emptied") && dry.err.contains("\"/l/acl\""), "{dry:?}");
    assert_eq!(dry.is(0, "would delete 5 nodes"), "/l/a\n/l/deep\n/l/deep/b\n/l/kept\n/l/queue\n");
    assert_eq!(site.call("prune --dry-run /l").await.is(0, "would delete 3 nodes"), "/l/a\n/l/deep\n/l/deep/b\n");
    site.call("prune /l").await.is(2, "pass --yes to delete 3 nodes");
    site.call("prune --yes /outside").await.is(0, "nothing to prune");
    site.call("prune --yes /missing").await.is(0, "does not exist");
    site.call("prune --yes l").await.is(2, "invalid path");
    site.call("prune --yes /l").await.is(0, "deleted 3 of 3 nodes");
    site.call("prune --yes /l").await.is(0, "need --unmarked");
    assert_eq!(locker.children("/l").await.unwrap(), ["acl", "data", "held", "kept", "never", "queue"]);

    lock(&other, "/closed/a").await.unlock().await.unwrap();
    site.call("prune --dry-run --unmarked /closed").await.is(0, "an ACL protects 1 node;");

    let owner = site.locker_with(Locker::builder().digest("ann", "pw").acl([Acl::creator(Permissions::ALL)])).await;
    lock(&owner, "/l/private").await.unlock().await.unwrap();
    site.call("prune --yes --unmarked /l").await.is(77, "\"/l/private\"");
    assert_eq!(locker.children("/l").await.unwrap(), ["acl", "data", "held", "never", "private"]);
}

#[tokio::test]
async fn a_walk_goes_in_batches_and_past_a_path_that_is_too_long_for_us() {
    let site = Site::new().await;
    site.used_locker_nodes(3000).await;
    site.create(&format!("/locks/{}/lock-", "x".repeat(5000)), b"far", EphemeralSequential).await;
    let _held = lock(&site.locker().await, "/locks/k7").await;
    let proxy = site.server.proxy();
    let connect = format!("--connect {}{}", proxy.connect_string(), site.root);
    assert_eq!(site.call(&format!("{connect} status --json -r /")).await.is(0, "").lines().count(), 2);
    assert!(ops(&proxy).len() < 50, "{}", ops(&proxy).len());
    site.call("prune --yes --unmarked /locks").await.is(0, "deleted 2999 of 2999 nodes");
    assert_eq!(site.queue("/locks").await.len(), 2);
}
