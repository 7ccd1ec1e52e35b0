//! Three broker processes elect a controller, which assigns partitions with fenced writes.
//! The first controller is killed. The second is paused, and wakes to have its late write refused.
//!
//! `cargo run --example controller` starts a ZooKeeper of its own.

mod broker;

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::{Pid, Signal, kill_process};
use zklock::ControllerInfo;
use zklock::blocking::Locker;
use zklock_testcontainers::ZooKeeper;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const PATIENCE: Duration = Duration::from_secs(60);

fn main() -> Result<()> {
    match &env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => demonstrate(),
        [servers, id] => Ok(broker::run(servers, id.parse()?)?),
        _ => Err("give no arguments for the demonstration, or SERVERS and BROKER_ID for one broker".into()),
    }
}

fn demonstrate() -> Result<()> {
    let zk = ZooKeeper::builder().tick_time(Duration::from_millis(500)).start()?;
    let locker = Locker::connect(&zk.connect_string())?;
    locker.create(broker::ASSIGNMENT, "")?;
    let (said, heard) = mpsc::channel();
    let mut brokers = BTreeMap::new();
    for id in 1..=3 {
        brokers.insert(id, Process::start(&zk.connect_string(), id, said.clone())?);
    }

    let first = settled(&locker, 3)?;
    println!("== killing broker {}", first.broker_id);
    brokers.remove(&first.broker_id);

    let second = settled(&locker, 2)?;
    println!("== pausing broker {}", second.broker_id);
    let paused = Pid::from_child(&brokers[&second.broker_id].0);
    kill_process(paused, Signal::STOP)?;

    let third = settled(&locker, 1)?;
    println!("== resuming broker {}", second.broker_id);
    kill_process(paused, Signal::CONT)?;
    while !heard.recv_timeout(PATIENCE)?.starts_with(&format!("broker {} had a late write", second.broker_id)) {}

    assert_eq!(settled(&locker, 2)?, third, "the resumed broker must come back as an ordinary member");
    assert!(first.epoch < second.epoch && second.epoch < third.epoch);
    Ok(())
}

/// Waits until `live` brokers are registered, and the controller has given each of them partitions.
fn settled(locker: &Locker, live: usize) -> Result<ControllerInfo> {
    let (cluster, start) = (locker.cluster("/")?, Instant::now());
    while start.elapsed() < PATIENCE {
        let (brokers, assignment) = (cluster.brokers()?, String::from_utf8(locker.read(broker::ASSIGNMENT)?.0)?);
        if let Some(controller) = cluster.leader()?
            && let Some(owners) = assignment.strip_prefix(&format!("epoch {}:", controller.epoch))
            && brokers.len() == live
            && brokers.iter().any(|broker| broker.id == controller.broker_id)
            && (1..=3).all(|id| owners.contains(&id.to_string()) == brokers.iter().any(|broker| broker.id == id))
        {
            println!("after {:.1?}, the partitions' owners in {assignment}", start.elapsed());
            return Ok(controller);
        }
        thread::sleep(Duration::from_millis(50));
    }
    Err(format!("no assignment to {live} brokers within {PATIENCE:?}").into())
}

/// A broker process that is killed when this is dropped.
struct Process(Child);

impl Process {
    fn start(servers: &str, id: i32, said: mpsc::Sender<String>) -> Result<Self> {
        let mut child =
            Command::new(env::current_exe()?).arg(servers).arg(id.to_string()).stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(child.stdout.take().ok_or("no pipe")?);
        thread::spawn(move || {
            output
                .lines()
                .map_while(|line| line.ok())
                .inspect(|line| println!("  {line}"))
                .try_for_each(|line| said.send(line))
        });
        Ok(Self(child))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
