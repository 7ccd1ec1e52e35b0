//! Times a free lock and unlock on several stores. `docs/stores.md` has the command.

use std::time::Instant;

use crate::site::{Kind, Site};
use crate::support::NORMAL;

/// The stores take turns, so that noise falls on all alike. The first turns warm the servers up.
#[tokio::test]
#[ignore = "a measurement, not a check"]
async fn time_a_free_lock_and_unlock() {
    const WARM_UP: usize = 2000;
    const TIMED: usize = 2000;
    let mut stores = Vec::new();
    for kind in [Kind::ZooKeeper, Kind::Etcd, Kind::Redis, Kind::Redlock, Kind::Postgres, Kind::Local] {
        stores.push((kind, Site::new(kind).await.client(NORMAL).await, Vec::new()));
    }
    for _ in 0..(WARM_UP + TIMED) / 100 {
        for (_, client, times) in &mut stores {
            for _ in 0..100 {
                let start = Instant::now();
                client.mutex.lock().await.unwrap().unlock().await.unwrap();
                times.push(start.elapsed().as_secs_f64() * 1000.0);
            }
        }
    }
    let mut zookeeper = None;
    println!("| store | median cycle | against ZooKeeper |\n|---|---|---|");
    for (kind, _, times) in &mut stores {
        let median = *times[WARM_UP..].select_nth_unstable_by(TIMED / 2, f64::total_cmp).1;
        println!("| {kind:?} | {median:.2} ms | {:.2} |", median / *zookeeper.get_or_insert(median));
    }
}
