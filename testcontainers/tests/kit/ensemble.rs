use std::time::Duration;

use zklock_testcontainers::{Ensemble, Error, ZooKeeper};
use zookeeper_client::{Acls, CreateMode};

use crate::support::*;

fn quick(size: usize) -> Ensemble {
    let builder = ZooKeeper::builder()
        .tick_time(Duration::from_millis(500))
        .config("initLimit", 20)
        .config("maxSessionTimeout", 40_000)
        .sequence_counter("/queue", 41);
    builder.start_ensemble(size).unwrap()
}

/// Commits a node through member `i`, whatever elections are under way.
async fn write(ensemble: &Ensemble, i: usize, path: &str) {
    let client = connect(ensemble.addr(i).unwrap()).await;
    eventually("a write", async || {
        let outcome = client.create(path, b"", &PERSISTENT).await;
        matches!(outcome, Ok(_) | Err(zookeeper_client::Error::NodeExists))
    })
    .await;
}

async fn everyone_has(ensemble: &Ensemble, path: &str) {
    ensemble.wait_ready().unwrap();
    for i in 0..ensemble.size() {
        let client = connect(ensemble.addr(i).unwrap()).await;
        eventually("replication", async || exists(&client, path).await).await;
    }
}

#[test]
fn other_sizes_are_refused() {
    for size in [0, 1, 4, usize::MAX] {
        assert!(matches!(Ensemble::start(size), Err(Error::Invalid(_))));
    }
}

#[tokio::test]
async fn survives_kills_and_pauses() {
    let ensemble = quick(3);
    assert!(matches!(ensemble.kill(3), Err(Error::Invalid(_))));
    let client = connect(ensemble.connect_string()).await;
    let options = CreateMode::PersistentSequential.with_acls(Acls::anyone_all());
    let (_, sequence) = client.create("/queue/", b"", &options).await.unwrap();
    assert_eq!(sequence.into_i64(), 41);

    let first = ensemble.leader().unwrap();
    ensemble.kill(first).unwrap();
    let second = ensemble.leader().unwrap();
    assert_ne!(second, first);
    write(&ensemble, second, "/after-kill").await;
    ensemble.kill(second).unwrap();
    assert!(ensemble.leader().is_err());
    ensemble.restart(first).unwrap();
    ensemble.restart(second).unwrap();
    everyone_has(&ensemble, "/after-kill").await;

    let paused = ensemble.leader().unwrap();
    ensemble.pause(paused).unwrap();
    write(&ensemble, ensemble.leader().unwrap(), "/after-pause").await;
    ensemble.resume(paused).unwrap();
    everyone_has(&ensemble, "/after-pause").await;
    assert!(ensemble.log(first).unwrap().contains("LEADING"));
}

/// Of two members the one with the higher id calls the other, so each takes a turn.
#[tokio::test(flavor = "multi_thread")]
async fn an_isolated_member_neither_hears_nor_is_heard() {
    let ensemble = quick(3);
    let mut waiting = vec![0, 1, 2];
    while !waiting.is_empty() {
        let leader = ensemble.leader().unwrap();
        let i = waiting.remove(waiting.iter().position(|i| *i == leader).unwrap_or(0));
        let inside = connect(ensemble.addr(i).unwrap()).await;
        ensemble.isolate(i).unwrap();
        ensemble.isolate(i).unwrap();
        let (lost, kept) = (format!("/lost-{i}"), format!("/kept-{i}"));
        let doomed = inside.create(&lost, b"", &PERSISTENT);

        let leader = ensemble.leader().unwrap();
        assert_ne!(leader, i);
        write(&ensemble, leader, &kept).await;
        assert!(doomed.await.is_err());
        drop(inside);
        assert!(!exists(&connect(ensemble.addr(leader).unwrap()).await, &lost).await);

        // A fresh process calls all its peers. One vote from them would end its search.
        let old = ensemble.log(i).unwrap().len();
        ensemble.restart(i).unwrap();
        let log = || ensemble.log(i).unwrap().split_off(old);
        let rounds = || log().matches("Notification time out").count();
        eventually("fruitless election rounds", async || rounds() >= 3).await;
        for peer in (0..3).filter(|peer| *peer != i) {
            assert!(!log().contains(&format!("n.sid:{}", peer + 1)), "{}", log());
        }
        assert!(log().contains(&format!("n.sid:{}", i + 1)));
        assert!(ensemble.counts(i).is_err());

        ensemble.heal().unwrap();
        everyone_has(&ensemble, &kept).await;
    }
}

#[tokio::test]
async fn isolated_followers_serve_stale_reads_and_catch_up() {
    // With this limit, nobody notices the silence while the test runs.
    let builder = ZooKeeper::builder().config("syncLimit", 100);
    let ensemble = builder.start_ensemble(5).unwrap();
    let leader = ensemble.leader().unwrap();
    let [a, b, c] = [1, 2, 3].map(|step| (leader + step) % 5);
    let stale = connect(ensemble.addr(a).unwrap()).await;
    let proxy = ensemble.proxy(c).unwrap();
    let fresh = connect(proxy.addr()).await;

    ensemble.isolate(a).unwrap();
    ensemble.isolate(b).unwrap();
    fresh.create("/news", b"", &EPHEMERAL).await.unwrap();
    // A follower that could hear would not be this many commits behind the others.
    for _ in 0..50 {
        fresh.set_data("/news", b"", None).await.unwrap();
    }
    assert!(!exists(&stale, "/news").await);
    let ephemerals = |i| ensemble.counts(i).unwrap().ephemerals;
    assert_eq!([a, b, c].map(ephemerals), [0, 0, 1]);

    ensemble.heal().unwrap();
    everyone_has(&ensemble, "/news").await;
    proxy.expire_sessions().unwrap();
    eventually("expiry", async || ephemerals(a) == 0).await;
}
