//! How long a group of shards takes to settle, and what a change and an idle group cost.

use std::time::{Duration, Instant};

use futures_util::future::{join_all, try_join_all};
use zklock::Locker;
use zklock_testcontainers::{Op, ZooKeeper};

use crate::group::Record;
use crate::report::{short, spread};

/// At the default session timeout, each locker sends four heartbeats in this time.
const IDLE: Duration = Duration::from_secs(10);
/// By then a change has had all its requests, such as those that watch the new nodes.
const AFTERMATH: Duration = Duration::from_secs(3);

pub(crate) async fn table(server: &ZooKeeper, rounds: usize) -> String {
    let mut text = "### Shards, on loopback\n\n\
        | shards | members | s to settle | requests | one more member moves | in s | requests | idle requests per member and s |\n\
        |--:|--:|--:|--:|--:|--:|--:|--:|\n"
        .to_owned();
    for (count, members) in [(1000, 5), (1000, 50), (10_000, 50)] {
        eprintln!("{count} shards on {members} members");
        let mut times = Vec::new();
        for round in 0..rounds {
            let servers = format!("{}/shards-{count}-{members}-{round}", server.connect_string());
            times.push(trial(&servers, count, members, async || 0).await.0);
        }
        let range = |step: usize| {
            let [low, median, high] = spread(times.iter().map(|(seconds, _)| seconds[step])).map(short);
            format!("{median} ({low}–{high})")
        };
        // A proxy would slow the timed rounds down.
        let proxy = server.proxy().unwrap();
        let servers = format!("{}/shards-{count}-{members}", proxy.connect_string());
        let mut spans = [AFTERMATH, AFTERMATH, IDLE].into_iter();
        let requests = async || {
            let span = spans.next().unwrap();
            tokio::time::sleep(span).await;
            let sent = proxy.requests();
            proxy.clear();
            assert!(
                span != IDLE || sent.iter().all(|sent| matches!(sent.op, Op::Multi | Op::Sync | Op::Ping)),
                "{sent:?}"
            );
            sent.len()
        };
        let ((_, moved), [first, next, idle]) = trial(&servers, count, members, requests).await;
        assert!(times.iter().all(|(_, theirs)| *theirs == moved));
        let idle = short(idle as f64 / (members + 1) as f64 / IDLE.as_secs_f64());
        text +=
            &format!("| {count} | {members} | {} | {first} | {moved} | {} | {next} | {idle} |\n", range(0), range(1));
    }
    text + "\n"
}

/// The seconds until a new group is served and until one more member has its share, and how many shards that has
/// moved. `requests` is asked after each of the two, and once more.
async fn trial(
    servers: &str,
    count: u32,
    size: usize,
    mut requests: impl AsyncFnMut() -> usize,
) -> (([f64; 2], usize), [usize; 3]) {
    let (record, mut lockers, mut members) = (Record::default(), Vec::new(), Vec::new());
    let (mut seconds, mut sent, mut moved) = ([0.0; 2], [0; 3], 0);
    for (step, newcomers) in [0..size, size..size + 1].into_iter().enumerate() {
        let (start, before) = (Instant::now(), record.turns().total);
        let join = async |member| {
            let locker = Locker::connect(servers).await?;
            Ok::<_, zklock::Error>((record.join(&locker.shards("/group", count)?, member), locker))
        };
        for (member, locker) in try_join_all(newcomers.map(join)).await.unwrap() {
            members.push(member);
            lockers.push(locker);
        }
        record.until_even(count as usize, &Vec::from_iter(0..members.len())).await;
        seconds[step] = start.elapsed().as_secs_f64();
        sent[step] = requests().await;
        moved = record.turns().total - before;
    }
    sent[2] = requests().await;
    members.iter().for_each(|member| member.task.abort());
    join_all(lockers.iter().map(Locker::close)).await;
    ((seconds, moved), sent)
}
