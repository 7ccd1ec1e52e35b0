//! Locks on ever new keys, whose locker nodes have to go as fast as they come.

use std::cell::Cell;
use std::time::Duration;

use futures_util::future::join_all;
use zklock::Locker;
use zklock::sim::{self, ZooKeeper};

/// The most locker nodes that there are while `tasks` callers use `keys` keys in all, at a round trip of 40 ms.
async fn most_nodes(zk: ZooKeeper, tasks: usize, keys: usize) -> usize {
    let link = zk.proxy();
    let locker = Locker::connect(&link.connect_string()).await.unwrap();
    link.delay(Duration::from_millis(40));
    let most = Cell::new(0);
    let work = async |first| {
        for key in (first..keys).step_by(tasks) {
            let guard = locker.mutex(&format!("/keys/{key}")).unwrap().lock().await.unwrap();
            let nodes =
                zk.with_model(|model| model.servers[model.leader().unwrap()].tree.nodes["/keys"].children.len());
            most.set(most.get().max(nodes));
            guard.unlock().await.unwrap();
        }
    };
    join_all((0..tasks).map(work)).await;
    most.get()
}

#[test]
fn there_are_never_more_locker_nodes_than_ten_thousand_and_those_in_use() {
    sim::explore(1, |zk| async move {
        let most = most_nodes(zk, 256, 14_000).await;
        assert!((8000..=10_256).contains(&most), "{most}");
    });
}
