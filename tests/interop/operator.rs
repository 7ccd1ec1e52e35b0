//! Curator and kazoo beside deadlock detection, cooldowns and `prune`.

use std::time::Duration;

use zklock::{Locker, Owner};
use zookeeper_client::CreateMode::Persistent;

use crate::party::Lock::{Multi, Mutex};
use crate::party::*;
use crate::support::*;

async fn prune(locker: &Locker) -> usize {
    locker.prune(&mut locker.find_emptied("/", drop).await.unwrap(), drop).await.unwrap()
}

#[tokio::test]
async fn after_an_unmarked_node_is_pruned_curator_makes_it_again_and_a_used_kazoo_lock_fails() {
    for client in [CURATOR, NEW_CURATOR, KAZOO, NEW_KAZOO] {
        let world = world().await;
        world.create(PATH, b"", Persistent).await;
        let (peer, locker) = (client.join(&world, "peer").await, world.locker().await);
        let holder = peer.acquire(Mutex).await;
        assert_eq!(prune(&locker).await, 0);
        holder.release().await;
        assert_eq!(locker.find_unused("/", drop).await.unwrap().paths().len(), 0);
        assert_eq!(prune(&locker).await, 1);
        if let Client::Theirs(crate::peer::Library::Kazoo | crate::peer::Library::NewKazoo, _) = client {
            let error = peer.session().try_call(&format!("acquire {Mutex}")).await.unwrap_err();
            assert!(error.contains("NoNodeError"), "{error}");
            client.join(&world, "new").await.acquire(Mutex).await.release().await;
        } else {
            let _holder = peer.acquire(Mutex).await;
            assert!(RUST.join(&world, "rust").await.finds_busy(Mutex).await);
        }
    }
}

#[tokio::test]
async fn a_cycle_through_curator_is_only_possible_and_its_queues_have_nothing_new() {
    for curator in CURATORS {
        let world = world().await;
        let (locker, owner) =
            (world.locker_with(Locker::builder().identity("rust").detect_deadlocks(true)).await, Owner::new());
        let other = locker.reentrant_mutex(OTHER).unwrap().lock(&owner).await.unwrap();
        locker.start_cooldown(&other, Duration::from_secs(60)).await.unwrap();
        let java = curator.join(&world, "java").await.start(Multi);
        let java = world.enqueue(OTHER, java).await;
        let mutex = locker.reentrant_mutex(PATH).unwrap();
        let ours = world.enqueue(PATH, async move { mutex.lock(&owner).await }).await;
        world.queue_of("/zklock/waits", 1).await;

        let everyone = Vec::from_iter(locker.survey("/").await.unwrap().locks.into_values().flatten());
        let found = locker.deadlocks(&everyone).await.unwrap();
        assert!(matches!(&found[..], [only] if !only.proven && only.cycle.len() == 2), "{found:?}");
        assert_eq!((everyone.len(), world.queue(PATH).await.len(), world.queue(OTHER).await.len()), (4, 2, 2));
        drop(other);
        let java = held(java).await;
        assert!(!ours.is_finished());
        java.release().await;
        drop(granted(ours).await);
    }
}
