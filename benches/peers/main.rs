//! zklock beside Curator, kazoo and zookeeper-client's lock. Run it with `make bench`.
//!
//! It writes `target/bench/results.md` and `chart.svg`. `BENCH_ROUNDS` sets the number of rounds, and
//! arguments keep only the parts whose "workload, network" contains one of them.

#[path = "../../tests/support/group.rs"]
#[allow(dead_code, unreachable_pub, reason = "the tests use the rest")]
mod group;
mod local;
mod report;
mod shards;
mod trial;
mod worker;

use std::time::Duration;

use report::{Contest, short, spread};
use trial::{Client, Network, Recipe, Worker, Workload};
use zklock_testcontainers::{Backend, ZooKeeper};

const TRIAL: Duration = Duration::from_millis(1500);

const FREE: Workload =
    Workload { name: "A free lock", recipe: Recipe::Mutex, sessions: 1, tasks: 1, paths: 1, hold_ms: 0 };
const WORKLOADS: [Workload; 9] = [
    FREE,
    Workload { name: "The gap between 8 sessions that hold for 120 ms", sessions: 8, tasks: 8, hold_ms: 120, ..FREE },
    Workload { name: "64 tasks of one session", tasks: 64, ..FREE },
    Workload { name: "1,000 waiters in 8 sessions", sessions: 8, tasks: 1000, ..FREE },
    Workload { name: "256 independent locks", tasks: 256, paths: 256, ..FREE },
    Workload { name: "A multi-lock of 32 paths", recipe: Recipe::MultiLock, paths: 32, ..FREE },
    Workload { name: "A new key", recipe: Recipe::NewKey, ..FREE },
    Workload { name: "One permit of a semaphore", recipe: Recipe::Semaphore, ..FREE },
    Workload {
        name: "1,000 cached waiters (turns share a token)",
        recipe: Recipe::Cached,
        sessions: 8,
        tasks: 1000,
        ..FREE
    },
];

/// It comes last, since the servers go on reaping Curator's containers for minutes.
const EVER_NEW: Workload =
    Workload { name: "256 tasks on ever new keys for a minute", recipe: Recipe::NewKey, tasks: 256, ..FREE };

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    match &arguments[..] {
        [flag, name] if flag == "--worker" => {
            worker::run(Client::ALL.into_iter().find(|client| client.name() == name).unwrap())
        }
        parts => tokio::runtime::Runtime::new().unwrap().block_on(compare(parts)),
    }
}

async fn compare(parts: &[String]) {
    let wanted = |title: &str| parts.is_empty() || parts.iter().any(|part| title.contains(part));
    let rounds: usize =
        std::env::var("BENCH_ROUNDS").map_or(3, |rounds| rounds.parse().expect("BENCH_ROUNDS is a number"));
    // The single server does not sync to disk, so that the clients' own costs show. The ensemble does.
    let servers = ZooKeeper::builder().backend(Backend::Local).jvm_flags(["-Xmx1g"]);
    let server = servers.clone().start().unwrap();
    let proxy = server.proxy().unwrap();
    proxy.delay(Duration::from_millis(40));
    let far = Network { name: "40 ms", direct: server.connect_string(), proxy: Some(proxy) };
    let loopback = Network { name: "loopback", direct: server.connect_string(), proxy: None };
    let mut networks = vec![loopback, far];
    let any_ensemble = WORKLOADS.iter().chain([&EVER_NEW]).any(|work| wanted(&format!("{}, ensemble", work.name)));
    let ensemble = any_ensemble.then(|| servers.config("forceSync", "yes").start_ensemble(3).unwrap());
    if let Some(ensemble) = &ensemble {
        let follower = ensemble.addr((ensemble.leader().unwrap() + 1) % 3).unwrap();
        networks.push(Network { name: "ensemble", direct: follower.to_string(), proxy: None });
    }

    eprintln!("warming up the servers and Curator");
    let mut curator = Worker::start(Client::Curator);
    for network in networks.iter().filter(|network| network.proxy.is_none()) {
        curator.trial(network, WORKLOADS[4], 5 * TRIAL).await;
        curator.trial(network, WORKLOADS[2], 3 * TRIAL).await;
    }

    let (mut contests, mut text) = (Vec::new(), String::from("Measured round trips:"));
    let mut round_trips = Vec::new();
    for network in &networks {
        round_trips.push(network.round_trip().await);
        text += &format!(" {}, {:.2?};", network.name, round_trips[round_trips.len() - 1]);
    }
    text = format!("{}. Rounds: {rounds}.\n\n", text.trim_end_matches(';'));
    for work in WORKLOADS {
        for (network, &round_trip) in networks.iter().zip(&round_trips) {
            if wanted(&format!("{}, {}", work.name, network.name)) {
                let entries = contest(&mut curator, network, work, rounds).await;
                contests.push(Contest { work, network: network.name, round_trip, entries });
            }
        }
    }
    text += &report::tables(&contests);
    if wanted("growth") {
        text += &growth(&networks[0], rounds).await;
    }
    if wanted("local") {
        text += &local::table(&server).await;
    }
    if wanted("holds") {
        text += &local::many_holds(&server, rounds).await;
    }

    if wanted("shards") {
        text += &shards::table(&server, rounds).await;
    }
    let mut long_contests = Vec::new();
    for (network, &round_trip) in networks.iter().zip(&round_trips).filter(|(network, _)| network.proxy.is_none()) {
        if wanted(&format!("{}, {}", EVER_NEW.name, network.name)) {
            let entries = contest(&mut curator, network, EVER_NEW, rounds).await;
            long_contests.push(Contest { work: EVER_NEW, network: network.name, round_trip, entries });
        }
    }
    text += &report::tables(&long_contests);

    let directory = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("bench");
    std::fs::create_dir_all(&directory).unwrap();
    std::fs::write(directory.join("results.md"), &text).unwrap();
    std::fs::write(directory.join("chart.svg"), report::chart(&contests, &["loopback", "40 ms"])).unwrap();
    println!("{text}Written to {}", directory.display());
}

/// The clients take turns, in an order that shifts each round, so that they share the machine's noise.
async fn contest(
    curator: &mut Worker,
    network: &Network,
    work: Workload,
    rounds: usize,
) -> Vec<(Client, Vec<trial::Outcome>)> {
    let clients = Client::ALL.into_iter().filter(|client| work.is_for(*client));
    let mut entries: Vec<_> = clients.map(|client| (client, Vec::new())).collect();
    let (rounds, length) = match (work.recipe, &network.proxy) {
        // Curator takes 96 round trips for one such grant.
        (Recipe::MultiLock, Some(_)) => (rounds, 8 * TRIAL),
        _ if work.name == EVER_NEW.name => (rounds.div_ceil(3), Duration::from_secs(60)),
        // The clients are within a few percent of each other, and the machine's speed drifts by more.
        (_, None) if work.name == FREE.name => (20 * rounds + 1, TRIAL / 8),
        _ => (rounds, TRIAL),
    };
    for round in 0..rounds {
        eprint!("{}, {}, round {} of {rounds}:", work.name, network.name, round + 1);
        for turn in 0..entries.len() {
            let index = (round + turn) % entries.len();
            let (client, outcomes) = &mut entries[index];
            let outcome = match client {
                Client::Curator => curator.trial(network, work, length).await,
                _ => Worker::start(*client).trial(network, work, length).await,
            };
            eprint!(" {} {}/s", client.name(), short(outcome.per_second));
            outcomes.push(outcome);
        }
        eprintln!();
    }
    entries
}

async fn growth(network: &Network, rounds: usize) -> String {
    let mut text =
        "### From 10 to 10,000 waiters, on loopback\n\n| waiters | sessions | grants/s | CPU µs |\n|--:|--:|--:|--:|\n"
            .to_owned();
    for sessions in [1, 8] {
        for tasks in [10, 100, 1000, 10_000] {
            eprintln!("{tasks} waiters in {sessions} sessions");
            let mut outcomes = Vec::new();
            for _ in 0..rounds {
                outcomes.push(
                    Worker::start(Client::Zklock).trial(network, Workload { sessions, tasks, ..FREE }, TRIAL).await,
                );
            }
            let [low, median, high] = spread(outcomes.iter().map(|outcome| outcome.per_second)).map(short);
            let cpu = short(spread(outcomes.iter().map(|outcome| outcome.cpu_micros))[1]);
            text += &format!("| {tasks} | {sessions} | {median} ({low}–{high}) | {cpu} |\n");
        }
    }
    text + "\n"
}
