//! Broker processes share a topic's partitions, and elect a controller that publishes who serves which. A third broker
//! joins, the controller leaves, and the next one is killed. Only the partitions that have to move do.
//!
//! `cargo run --example controller` starts a ZooKeeper of its own.

mod broker;

use std::collections::BTreeMap;
use std::env;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use broker::{PARTITIONS, ROUTES};
use futures_util::TryStreamExt;
use rustix::process::{Pid, Signal, kill_process};
use zklock::Locker;
use zklock_testcontainers::ZooKeeper;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    match &env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => tokio::time::timeout(Duration::from_secs(120), demonstrate()).await?,
        [servers, id] => broker::run(servers, id.parse()?).await,
        _ => Err("give no arguments for the demonstration, or SERVERS and BROKER_ID for one broker".into()),
    }
}

async fn demonstrate() -> Result<()> {
    let zk = ZooKeeper::builder().tick_time(Duration::from_millis(500)).start()?;
    let locker = Locker::connect(&zk.connect_string()).await?;
    locker.create(ROUTES, "").await?;
    let start =
        |id: i32| Command::new(env::current_exe()?).args([zk.connect_string(), id.to_string()]).spawn().map(Process);
    let mut brokers = BTreeMap::from([(1, start(1)?), (2, start(2)?)]);
    let (_, before) = settled(&locker, &brokers).await?;

    println!("== broker 3 joins");
    brokers.insert(3, start(3)?);
    let (controller, after) = settled(&locker, &brokers).await?;
    assert_eq!(before.iter().zip(&after).filter(|(before, after)| before != after).count(), 2);

    println!("== broker {controller} leaves");
    let mut leaver = brokers.remove(&controller).ok_or("no such broker")?;
    kill_process(Pid::from_child(&leaver.0), Signal::TERM)?;
    assert!(leaver.0.wait()?.success());
    let (controller, _) = settled(&locker, &brokers).await?;

    println!("== broker {controller} is killed");
    brokers.remove(&controller);
    settled(&locker, &brokers).await.map(drop)
}

/// Waits until one of the `brokers` is controller, and has published even shares for them. Returns its id, and each partition's broker.
async fn settled(locker: &Locker, brokers: &BTreeMap<i32, Process>) -> Result<(i32, Vec<i32>)> {
    let (start, mut changes) = (Instant::now(), locker.observe_data(ROUTES)?);
    loop {
        let (routes, _) = changes.try_next().await?.flatten().ok_or("no routes")?;
        let numbers = Vec::from_iter(str::from_utf8(&routes)?.split(' ').flat_map(str::parse::<i32>));
        if let [epoch, owners @ ..] = &numbers[..]
            && brokers
                .keys()
                .all(|id| owners.iter().filter(|owner| *owner == id).count() * brokers.len() == PARTITIONS as usize)
            && let Some(controller) = locker.cluster("/")?.leader().await?.filter(|leader| leader.epoch == *epoch)
            && brokers.contains_key(&controller.broker_id)
        {
            println!("after {:.1?}, the controller of epoch {epoch} has published {owners:?}", start.elapsed());
            return Ok((controller.broker_id, owners.into()));
        }
    }
}

/// A broker process. It is killed when this is dropped.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
