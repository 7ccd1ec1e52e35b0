//! Whatever waits for a change does not poll. Only virtual time can show that no timer would bring a request later.

use std::time::Duration;

use futures_util::StreamExt;
use tokio::time::sleep;
use zklock::sim::{self, ZooKeeper};
use zklock::{Locker, Owner};

const T: Duration = Duration::from_secs(20);

/// The locker under test, and then one to compare it with. Each has a link of its own, which the result keeps open.
async fn pair(zk: &ZooKeeper, detects: bool) -> ([Locker; 2], [sim::Proxy; 2]) {
    let links = [zk.proxy(), zk.proxy()];
    let ours = Locker::builder().detect_deadlocks(detects).connect(&links[0].connect_string()).await.unwrap();
    ([ours, Locker::connect(&links[1].connect_string()).await.unwrap()], links)
}

/// Over ten session timeouts, the first of the pair sends no more than the other, whose heartbeats may fall otherwise.
async fn assert_only_heartbeats(zk: &ZooKeeper) {
    sleep(T).await;
    zk.with_model(|model| model.uplinks.iter_mut().for_each(|uplink| uplink.requests = 0));
    sleep(T * 10).await;
    let requests = zk.with_model(|model| Vec::from_iter(model.uplinks.iter().map(|uplink| uplink.requests)));
    let [.., ours, plain] = requests[..] else { panic!("{requests:?}") };
    assert!(plain > 0 && ours <= plain + 4, "{requests:?}");
}

#[test]
fn a_holder_that_awaits_a_rival_sends_only_heartbeats() {
    sim::explore(2, async |zk| {
        let ([ours, plain], _links) = pair(&zk, false).await;
        let guard = ours.mutex("/a").unwrap().lock().await.unwrap();
        let _below = plain.mutex("/a/below").unwrap().lock().await.unwrap();
        tokio::select! {
            biased;
            () = guard.contended() => panic!("nobody waits"),
            () = assert_only_heartbeats(&zk) => {}
        }
    });
}

#[test]
fn a_waiter_that_has_left_its_note_sends_only_heartbeats() {
    sim::explore(2, async |zk| {
        let (lockers, _links) = pair(&zk, true).await;
        let (holder, mut kept) = (Locker::connect(&zk.connect_string()).await.unwrap(), Vec::new());
        for (index, locker) in lockers.iter().enumerate() {
            let (owner, wanted) = (Owner::new(), format!("/wanted/{index}"));
            let held = holder.mutex(&wanted).unwrap().lock().await.unwrap();
            let own = locker.reentrant_mutex(&format!("/own/{index}")).unwrap().lock(&owner).await.unwrap();
            let wanted = locker.reentrant_mutex(&wanted).unwrap();
            kept.push((held, own, tokio::spawn(async move { wanted.lock(&owner).await })));
        }
        assert_only_heartbeats(&zk).await;
        assert_eq!(holder.children("/zklock/waits").await.unwrap().len(), 1);
    });
}

#[test]
fn idle_observers_send_only_heartbeats_whether_or_not_their_paths_exist() {
    sim::explore(2, async |zk| {
        let ([ours, _plain], _links) = pair(&zk, false).await;
        ours.create("/there/child", "").await.unwrap();
        let mut streams = Vec::new();
        for path in ["/there", "/missing/deep"] {
            streams.push(ours.observe_data(path).unwrap().map(|item| _ = item.unwrap()).boxed());
            streams.push(ours.observe_children(path).unwrap().map(|item| _ = item.unwrap()).boxed());
            streams.push(ours.observe_tree(path).unwrap().map(|item| _ = item.unwrap()).boxed());
        }
        streams.push(ours.election("/no/election").unwrap().observe().map(|item| _ = item.unwrap()).boxed());
        let cluster = ours.cluster("/no/cluster").unwrap();
        streams.push(cluster.observe_brokers().map(|item| _ = item.unwrap()).boxed());
        streams.push(cluster.observe().map(|item| _ = item.unwrap()).boxed());
        let count = streams.len();
        let mut all = futures_util::stream::select_all(streams);
        assert_eq!(all.by_ref().take(count).count().await, count);
        tokio::select! {
            biased;
            item = all.next() => panic!("{item:?}"),
            () = assert_only_heartbeats(&zk) => {}
        }
    });
}
