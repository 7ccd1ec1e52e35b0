//! A test of your own service: does its registration survive a lost reply?
//!
//! `cargo run -p zklock-testcontainers --example own_test`. In your project, put `#[tokio::test]`
//! in place of `#[tokio::main]`.

use zklock_testcontainers::{Cut, Op, ZooKeeper};
use zookeeper_client::{Acls, Client, CreateMode, Error};

/// The code under test. Without the arm for `NodeExists`, its retry would never succeed.
async fn register(client: &Client, path: &str) -> bool {
    let options = CreateMode::Ephemeral.with_acls(Acls::anyone_all());
    for _ in 0..10 {
        if let Ok(_) | Err(Error::NodeExists) = client.create(path, b"", &options).await {
            return true;
        }
    }
    false
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let zk = ZooKeeper::start()?;
    let proxy = zk.proxy()?;
    let client = Client::connect(&proxy.connect_string()).await?;

    let trap = proxy.swallow_reply(Op::Create, Cut::Reset);
    let (registered, ()) = tokio::join!(register(&client, "/worker-1"), async {
        while !trap.sprung() {
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
        proxy.heal();
    });
    assert!(registered);
    assert_eq!(zk.counts()?.ephemerals, 1);

    proxy.expire_sessions()?;
    assert_eq!(zk.counts()?.ephemerals, 0);
    println!("The registration survived a lost reply and ended with its session.");
    Ok(())
}
