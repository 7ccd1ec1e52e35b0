//! Three broker processes elect a controller, which assigns the topics' partitions with fenced writes.
//! The first controller loses the reply to a write, and is then killed. The second is paused, and wakes
//! to have its late write refused.
//!
//! `cargo run --example controller` starts a ZooKeeper of its own.

mod broker;

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use broker::{ASSIGNMENTS, TOPICS, next};
use rustix::process::{Pid, Signal, kill_process};
use tokio::sync::mpsc;
use tokio::time::timeout;
use zklock::{ControllerInfo, Locker};
use zklock_testcontainers::{Cut, Op, Proxy, ZooKeeper};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const PATIENCE: Duration = Duration::from_secs(120);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    match &env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => timeout(PATIENCE, demonstrate()).await?,
        [servers, id] => match broker::run(servers, id.parse()?).await? {},
        _ => Err("give no arguments for the demonstration, or SERVERS and BROKER_ID for one broker".into()),
    }
}

async fn demonstrate() -> Result<()> {
    let zk = ZooKeeper::builder().tick_time(Duration::from_millis(500)).start()?;
    let locker = Locker::connect(&zk.connect_string()).await?;
    locker.create(&format!("{TOPICS}/orders"), "4").await?;
    let (said, mut heard) = mpsc::unbounded_channel();
    let mut brokers = BTreeMap::new();
    for id in 1..=3 {
        brokers.insert(id, Process::start(zk.proxy()?, id, said.clone())?);
    }

    let first = settled(&locker, 3, 4).await?;
    println!("== adding a topic, while broker {} loses the reply to its next transaction", first.broker_id);
    let trap = brokers[&first.broker_id].proxy.swallow_reply(Op::Multi, Cut::Reset);
    locker.create(&format!("{TOPICS}/payments"), "2").await?;
    trap.wait(PATIENCE)?;
    brokers[&first.broker_id].proxy.heal();

    let first = settled(&locker, 3, 6).await?;
    println!("== killing broker {}", first.broker_id);
    brokers.remove(&first.broker_id);

    let second = settled(&locker, 2, 6).await?;
    println!("== pausing broker {}", second.broker_id);
    let paused = Pid::from_child(&brokers[&second.broker_id].child);
    kill_process(paused, Signal::STOP)?;

    let third = settled(&locker, 1, 6).await?;
    println!("== resuming broker {}", second.broker_id);
    kill_process(paused, Signal::CONT)?;
    while !heard.recv().await.ok_or("no output")?.starts_with(&format!("broker {} had a late write", second.broker_id))
    {
    }

    assert_eq!(settled(&locker, 2, 6).await?, third, "the resumed broker must come back as an ordinary member");
    assert!(first.epoch < second.epoch && second.epoch < third.epoch);
    Ok(())
}

/// Waits until `live` brokers are registered, and one of them has dealt `partitions` out among them all.
async fn settled(locker: &Locker, live: usize, partitions: usize) -> Result<ControllerInfo> {
    let (cluster, start, mut trees) = (locker.cluster("/")?, Instant::now(), locker.observe_tree("/")?);
    loop {
        let tree = next(&mut trees).await?;
        let text = |path: &str| String::from_utf8_lossy(tree.get(path).unwrap_or_default()).into_owned();
        let ids = Vec::from_iter(tree.children("/brokers/ids"));
        let assigned = ids.iter().map(|id| text(&format!("{ASSIGNMENTS}/{id}")).split_whitespace().count());
        if ids.len() == live
            && tree.children(ASSIGNMENTS).eq(ids.iter().copied())
            && assigned.sum::<usize>() == partitions
            && let Some(controller) = cluster.leader().await?
            && text(ASSIGNMENTS) == controller.epoch.to_string()
            && ids.contains(&&*controller.broker_id.to_string())
        {
            println!(
                "after {:.1?}, brokers {ids:?} have {partitions} partitions in epoch {}",
                start.elapsed(),
                controller.epoch
            );
            return Ok(controller);
        }
    }
}

/// A broker process, behind a proxy of its own. It is killed when this is dropped.
struct Process {
    child: Child,
    proxy: Proxy,
}

impl Process {
    fn start(proxy: Proxy, id: i32, said: mpsc::UnboundedSender<String>) -> Result<Self> {
        let arguments = [proxy.connect_string(), id.to_string()];
        let mut child = Command::new(env::current_exe()?).args(arguments).stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(child.stdout.take().ok_or("no pipe")?);
        thread::spawn(move || {
            output
                .lines()
                .map_while(|line| line.ok())
                .inspect(|line| println!("  {line}"))
                .try_for_each(|line| said.send(line))
        });
        Ok(Self { child, proxy })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
