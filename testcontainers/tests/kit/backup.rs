use std::net::SocketAddr;
use std::time::Duration;

use zklock_testcontainers::{Builder, Error, ZooKeeper};
use zookeeper_client::{Acls, Client, CreateMode};

use crate::support::*;

fn builder() -> Builder {
    let builder = ZooKeeper::builder().tick_time(Duration::from_millis(500)).config("initLimit", 40);
    builder.config("maxSessionTimeout", 40_000).sequence_counter("/queue", 41)
}

/// What a new client finds under the root, sorted.
async fn names(server: SocketAddr) -> Vec<String> {
    let client = connect(server).await;
    client.sync("/").await.unwrap();
    let mut names = client.list_children("/").await.unwrap();
    names.retain(|name| name != "zookeeper");
    names.sort();
    names
}

async fn next_number(client: &Client) -> i64 {
    let options = CreateMode::PersistentSequential.with_acls(Acls::anyone_all());
    client.create("/queue/x-", b"", &options).await.unwrap().1.into_i64()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_goes_back_to_a_copy_or_to_its_first_start() {
    let zk = builder().start().unwrap();
    let connector = Client::connector().with_session_timeout(Duration::from_secs(40)).with_detached();
    let client = connector.connect(&zk.connect_string()).await.unwrap();
    client.create("/held", b"", &EPHEMERAL).await.unwrap();
    let backup = zk.back_up().unwrap();
    client.delete("/held", None).await.unwrap();
    let session = client.into_session();

    for _ in 0..2 {
        connect(zk.addr()).await.create("/later", b"", &PERSISTENT).await.unwrap();
        zk.restore(&backup).unwrap();
        assert_eq!(names(zk.addr()).await, ["held", "queue"]);
    }
    let resumed = Client::connector().with_session(session.clone()).connect(&zk.connect_string()).await.unwrap();
    assert_eq!(resumed.session_id(), session.id());
    assert_eq!(next_number(&resumed).await, 41);

    zk.wipe().unwrap();
    assert_eq!(names(zk.addr()).await, ["queue"]);
    assert_eq!(next_number(&connect(zk.addr()).await).await, 41);

    zk.kill().unwrap();
    zk.restore(&backup).unwrap();
    let error = zk.restore(&shared().back_up().unwrap()).unwrap_err();
    assert!(matches!(error, Error::Invalid(_)), "{error}");
    assert_eq!(names(zk.addr()).await, ["held", "queue"]);

    let client = connect(zk.addr()).await;
    zk.pause().unwrap();
    let _of_a_paused_server = zk.back_up().unwrap();
    assert!(stays_pending(client.check_stat("/")).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn all_members_of_an_ensemble_go_back_together() {
    let ensemble = builder().start_ensemble(3).unwrap();
    let client = connect(ensemble.connect_string()).await;
    client.create("/early", b"", &PERSISTENT).await.unwrap();
    let backup = ensemble.back_up().unwrap();
    client.create("/later", b"", &PERSISTENT).await.unwrap();

    ensemble.kill(0).unwrap();
    ensemble.pause(1).unwrap();
    ensemble.restore(&backup).unwrap();
    for i in 0..3 {
        assert_eq!(names(ensemble.addr(i).unwrap()).await, ["early", "queue"]);
    }
    ensemble.wipe().unwrap();
    for i in 0..3 {
        assert_eq!(names(ensemble.addr(i).unwrap()).await, ["queue"]);
    }
    assert_eq!(next_number(&connect(ensemble.connect_string()).await).await, 41);
}
