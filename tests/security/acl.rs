//! What an ACL keeps strangers from.

use zklock::{Acl, Error, Locker, Permissions};

use crate::rig::*;
use crate::support::{granted, lock, soon, until};

#[tokio::test]
async fn a_stranger_can_neither_queue_nor_read_nor_break_a_creators_lock() {
    let (plain, tls) = (SERVER.connect_string(), secure(&SERVER));
    for (path, servers, ann, eve) in [
        ("/x509", &tls, private().tls(tls_as("ann")), private().tls(tls_as("eve"))),
        ("/sasl", &plain, private().sasl("ann", "hunter2"), private().sasl("eve", "letmein")),
        ("/digest", &plain, private().digest("ann", "hunter2"), private().digest("ann", "wrong")),
    ] {
        let (owner, colleague) = (ann.clone().connect(servers).await.unwrap(), ann.connect(servers).await.unwrap());
        let guard = lock(&owner, path).await;
        let holder = colleague.participants(path).await.unwrap().remove(0);
        for stranger in [eve.connect(servers).await.unwrap(), Locker::connect(&plain).await.unwrap()] {
            assert_err!(soon(stranger.mutex(path).unwrap().lock()).await, Error::PermissionDenied { .. });
            assert_err!(stranger.participants(path).await, Error::PermissionDenied { .. });
            assert_err!(stranger.read(&holder.node_path).await, Error::PermissionDenied { .. });
            assert_err!(stranger.revoke(&holder).await, Error::PermissionDenied { .. });
            assert_err!(stranger.evict(&holder).await, Error::PermissionDenied { .. });
        }
        assert_eq!(colleague.participants(path).await.unwrap(), [holder]);

        let mutex = colleague.mutex(path).unwrap();
        let waiter = tokio::spawn(async move { mutex.lock().await });
        until("the waiter", async || owner.participants(path).await.unwrap().len() == 2).await;
        drop(guard);
        drop(granted(waiter).await);
    }
}

#[tokio::test]
async fn a_readable_lock_can_be_seen_and_not_joined() {
    let acl = [Acl::new("sasl", "ann", Permissions::ALL), Acl::anyone(Permissions::READ)];
    let owner = patient().sasl("ann", "hunter2").acl(acl).connect(&SERVER.connect_string()).await.unwrap();
    let guard = lock(&owner, "/readable").await;
    let stranger = Locker::connect(&SERVER.connect_string()).await.unwrap();
    let holder = stranger.participants("/readable").await.unwrap().remove(0);
    assert_eq!(holder.token, guard.token());
    assert_err!(stranger.mutex("/readable").unwrap().try_lock().await, Error::PermissionDenied { .. });
    assert_err!(stranger.evict(&holder).await, Error::PermissionDenied { .. });
}
