//! What only Docker has. Run it with `ZKLOCK_TEST_IMAGE` set to an image of `scripts/build-image.sh`.

use zklock_testcontainers::testcontainers::ImageExt;
use zklock_testcontainers::testcontainers::core::{CmdWaitFor, ExecCommand};
use zklock_testcontainers::{ZooKeeper, ZooKeeperImage};

const REMEDY: &str = "run `scripts/build-image.sh bookworm`, and set ZKLOCK_TEST_IMAGE=zklock-zookeeper:3.8";

#[tokio::test]
async fn the_image_serves_as_soon_as_the_async_runner_returns() {
    use zklock_testcontainers::testcontainers::runners::AsyncRunner;
    let container = ZooKeeperImage::default().start().await.expect(REMEDY);
    let servers = format!("127.0.0.1:{}", container.get_host_port_ipv4(ZooKeeperImage::PORT).await.unwrap());
    let client = zookeeper_client::Client::connector().with_fail_eagerly().connect(&servers).await.unwrap();
    assert_eq!(client.list_children("/").await.unwrap(), ["zookeeper"]);
}

#[test]
fn the_image_serves_as_soon_as_the_sync_runner_returns() {
    use std::io::Write;

    use zklock_testcontainers::testcontainers::runners::SyncRunner;
    let container = ZooKeeperImage::default().start().expect(REMEDY);
    let port = container.get_host_port_ipv4(ZooKeeperImage::PORT).unwrap();
    let mut socket = std::net::TcpStream::connect(("127.0.0.1", port)).unwrap();
    socket.write_all(b"srvr").unwrap();
    assert!(std::io::read_to_string(socket).unwrap().contains("Mode: standalone"));
}

#[tokio::test]
async fn a_container_in_our_network_reaches_a_server_and_an_ensemble() {
    use zklock_testcontainers::testcontainers::runners::AsyncRunner;
    let network = format!("zklock-test-{}", std::process::id());
    let builder = ZooKeeper::builder().network(&network);
    let (server, ensemble) = tokio::try_join!(builder.start_async(), builder.start_ensemble_async(3)).expect(REMEDY);
    let ours = ZooKeeperImage::default().with_network(&network).start().await.unwrap();
    let addresses =
        format!("{},{}", server.network_connect_string().unwrap(), ensemble.network_connect_string().unwrap());
    assert_eq!(addresses.split(',').count(), 4);
    for address in addresses.split(',') {
        let ask = format!("exec 3<>/dev/tcp/{} && echo srvr >&3 && grep -q ^Mode <&3", address.replace(':', "/"));
        ours.exec(ExecCommand::new(["bash", "-c", &ask]).with_cmd_ready_condition(CmdWaitFor::exit_code(0)))
            .await
            .unwrap();
    }
    // The user's network is no way around an isolation.
    let old = ensemble.leader().unwrap();
    ensemble.isolate(old).unwrap();
    assert_ne!(ensemble.leader().unwrap(), old);
}
