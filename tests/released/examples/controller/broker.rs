//! One broker: it registers, follows its assignment, and stands for controller. As controller it follows
//! the brokers and the topics, and assigns each partition. It has one session, and nothing polls.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use zklock::{Cluster, Error, Hold, Locker, Tree};

/// Each child is a topic, and its data is its number of partitions.
pub(crate) const TOPICS: &str = "/topics";
/// Its data is the epoch of the controller that wrote it last. Each child lists one broker's partitions.
pub(crate) const ASSIGNMENTS: &str = "/assignments";

pub(crate) async fn run(servers: &str, id: i32) -> Result<Infallible, Error> {
    let locker = Locker::builder().session_timeout(Duration::from_secs(4)).connect(servers).await?;
    let cluster = locker.cluster("/")?;
    let (broker, candidate) = (cluster.broker(id, format!("pid {}", std::process::id()))?, cluster.controller(id)?);
    // After a loss, each of these drops its body, comes back, and runs it anew.
    tokio::select! {
        failure = broker.serve(|_| serve(&locker, id)) => failure?,
        failure = candidate.lead(|term, epoch| control(&locker, &cluster, id, term, epoch)) => failure?,
    }
}

/// An observer's next item. Its stream ends only when the locker closes.
pub(crate) async fn next<T>(stream: &mut (impl Stream<Item = Result<T, Error>> + Unpin)) -> Result<T, Error> {
    stream.next().await.unwrap_or(Err(Error::Closed))
}

async fn serve(locker: &Locker, id: i32) -> Result<Infallible, Error> {
    let mut assignment = locker.observe_data(&format!("{ASSIGNMENTS}/{id}"))?;
    loop {
        let (partitions, _) = next(&mut assignment).await?.unzip();
        println!("broker {id} serves [{}]", String::from_utf8_lossy(&partitions.unwrap_or_default()));
    }
}

async fn control(locker: &Locker, cluster: &Cluster, id: i32, term: Hold, epoch: i32) -> Result<Infallible, Error> {
    println!("broker {id} is controller in epoch {epoch}");
    tokio::spawn(write_late(locker.clone(), id, term.clone()));
    let (mut brokers, mut topics) = (cluster.observe_brokers(), locker.observe_tree(TOPICS)?);
    let (mut members, mut tree) = (next(&mut brokers).await?, next(&mut topics).await?);
    loop {
        match assign(locker, &term, epoch, &Vec::from_iter(members.iter().map(|broker| broker.id)), &tree).await {
            // The write may have landed or not, so it is planned anew. Returning would resign for good.
            Err(
                Error::UnknownOutcome { .. }
                | Error::Unreachable { .. }
                | Error::BadVersion { .. }
                | Error::NodeExists { .. },
            ) => continue,
            // If the term is over, `lead` discards this error and stands again.
            outcome => outcome?,
        }
        tokio::select! {
            changed = next(&mut brokers) => members = changed?,
            changed = next(&mut topics) => tree = changed?,
        }
    }
}

/// Deals the partitions out among `brokers`, in one fenced transaction.
async fn assign(locker: &Locker, term: &Hold, epoch: i32, brokers: &[i32], topics: &Tree) -> Result<(), Error> {
    // The version keeps a write whose reply was lost from landing after a later one.
    let (write, stamp) = (locker.transaction(term), epoch.to_string());
    let (mut write, assigned) = match locker.exists(ASSIGNMENTS).await? {
        Some(stat) => (
            write.check_version(ASSIGNMENTS, stat.version).set_data(ASSIGNMENTS, stamp),
            locker.children(ASSIGNMENTS).await?,
        ),
        None => (write.create(ASSIGNMENTS, stamp), Vec::new()),
    };
    for gone in assigned.iter().filter(|name| !brokers.iter().any(|id| id.to_string() == **name)) {
        write = write.delete(&format!("{ASSIGNMENTS}/{gone}"));
    }
    let partitions = partitions(topics);
    for (index, id) in brokers.iter().enumerate() {
        let share = Vec::from_iter(partitions.iter().skip(index).step_by(brokers.len()).cloned());
        write = write.create_or_set(&format!("{ASSIGNMENTS}/{id}"), share.join(" "));
    }
    write.commit().await
}

fn partitions(topics: &Tree) -> Vec<String> {
    let count = |topic| str::from_utf8(topics.get(&format!("{TOPICS}/{topic}"))?).ok()?.parse().ok();
    topics
        .children(TOPICS)
        .flat_map(|topic| (0..count(topic).unwrap_or(0_u16)).map(move |n| format!("{topic}-{n}")))
        .collect()
}

/// Stands for work that a controller has handed off, and that writes when its term is already over.
async fn write_late(locker: Locker, id: i32, term: Hold) {
    term.lost().await;
    if let Err(error @ Error::ControllerMoved { .. }) =
        locker.transaction(&term).set_data(ASSIGNMENTS, "late").commit().await
    {
        println!("broker {id} had a late write refused: {error}");
    }
}
