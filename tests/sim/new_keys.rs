//! Locks on ever new keys, whose locker nodes have to go as fast as they come.

use std::cell::RefCell;
use std::time::Duration;

use futures_util::future::join_all;
use zklock::Locker;
use zklock::sim::{self, ZooKeeper};

/// How many keys have nodes at each grant, while `tasks` callers lock `/keys/N` and then `suffix` for `keys` keys in all.
/// The round trip takes 40 ms, and no caller waits for its release.
async fn piles(zk: ZooKeeper, tasks: usize, keys: usize, suffix: &str) -> Vec<usize> {
    let link = zk.proxy();
    let locker = Locker::connect(&link.connect_string()).await.unwrap();
    link.delay(Duration::from_millis(40));
    let piles = RefCell::new(Vec::new());
    let work = async |first| {
        for key in (first..keys).step_by(tasks) {
            let _guard = locker.mutex(&format!("/keys/{key}{suffix}")).unwrap().lock().await.unwrap();
            let pile = zk.with_model(|model| model.servers[model.leader().unwrap()].tree.nodes["/keys"].children.len());
            piles.borrow_mut().push(pile);
        }
    };
    join_all((0..tasks).map(work)).await;
    piles.take()
}

#[test]
fn hundreds_of_callers_never_have_more_locker_nodes_than_ten_thousand() {
    sim::explore(1, |zk| async move {
        let most = piles(zk, 256, 12_000, "").await.into_iter().max().unwrap();
        assert!((8000..=10_000).contains(&most), "{most}");
    });
}

#[test]
#[ignore = "it takes minutes in a debug build"]
fn the_nodes_of_keys_with_parents_of_their_own_level_off() {
    sim::explore(1, |zk| async move {
        let most = piles(zk, 512, 80_000, "/a/lock").await.into_iter().max().unwrap();
        assert!(most <= 8000 + 512 * 15, "{most}");
    });
}
