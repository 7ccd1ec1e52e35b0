//! One client under one workload, once.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use zklock_testcontainers::{Op, Proxy};
use zookeeper_client as zk;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Client {
    Zklock,
    Curator,
    Kazoo,
    /// The lock that the zookeeper-client crate comes with.
    Crate,
    /// A bare create and delete, which excludes nobody.
    Floor,
}

impl Client {
    pub(crate) const ALL: [Self; 5] = [Self::Zklock, Self::Curator, Self::Kazoo, Self::Crate, Self::Floor];

    pub(crate) fn name(self) -> &'static str {
        ["zklock", "Curator", "kazoo", "zookeeper-client", "floor"][self as usize]
    }

    fn command(self) -> Command {
        let source = |file| format!("{}/benches/peers/{file}", env!("CARGO_MANIFEST_DIR"));
        let jars = ["curator-client", "curator-framework", "curator-recipes", "zookeeper", "guava", "slf4j-nop"];
        let jars = jars.map(|jar| format!("/usr/share/java/{jar}.jar")).join(":");
        let (program, arguments) = match self {
            Self::Curator => ("java".into(), vec!["-cp".into(), jars, source("Worker.java")]),
            Self::Kazoo => ("/usr/bin/python3".into(), vec![source("worker.py")]),
            _ => (std::env::current_exe().unwrap(), vec!["--worker".into(), self.name().into()]),
        };
        let mut command = Command::new(program);
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped());
        command
    }
}

/// What each task takes. worker.rs describes them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Recipe {
    Mutex,
    Cached,
    NewKey,
    MultiLock,
    Semaphore,
}

impl Recipe {
    pub(crate) const ALL: [Self; 5] = [Self::Mutex, Self::Cached, Self::NewKey, Self::MultiLock, Self::Semaphore];
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Workload {
    pub(crate) name: &'static str,
    pub(crate) recipe: Recipe,
    pub(crate) sessions: usize,
    pub(crate) tasks: usize,
    pub(crate) paths: usize,
    pub(crate) hold_ms: u64,
}

impl Workload {
    pub(crate) fn is_for(self, client: Client) -> bool {
        match client {
            Client::Zklock | Client::Curator => true,
            Client::Kazoo | Client::Crate => self.recipe == Recipe::Mutex,
            Client::Floor => self.recipe == Recipe::Mutex && self.tasks == self.paths,
        }
    }
}

/// A way to the servers.
pub(crate) struct Network {
    pub(crate) name: &'static str,
    pub(crate) direct: String,
    pub(crate) proxy: Option<Proxy>,
}

impl Network {
    pub(crate) fn servers(&self) -> String {
        self.proxy.as_ref().map_or(self.direct.clone(), Proxy::connect_string)
    }

    /// The median time of a read.
    pub(crate) async fn round_trip(&self) -> Duration {
        let (client, mut times) = (zk::Client::connect(&self.servers()).await.unwrap(), Vec::new());
        for _ in 0..25 {
            let start = Instant::now();
            client.check_stat("/").await.unwrap();
            times.push(start.elapsed());
        }
        times.sort();
        times[times.len() / 2]
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Outcome {
    pub(crate) per_second: f64,
    /// Milliseconds from asking to the grant. With a hold time, from the last release to the grant.
    pub(crate) p50: f64,
    pub(crate) p99: f64,
    pub(crate) requests: Option<f64>,
    pub(crate) cpu_micros: f64,
    /// With new keys, the most locker nodes that any look has found.
    pub(crate) most_nodes: Option<i32>,
}

pub(crate) struct Worker {
    client: Client,
    process: Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl Worker {
    pub(crate) fn start(client: Client) -> Self {
        let mut process = client.command().spawn().expect("a peer is missing; `make bench` installs them");
        Self { client, output: BufReader::new(process.stdout.take().unwrap()).lines(), process }
    }

    fn ask(&mut self, line: &str) -> String {
        writeln!(self.process.stdin.as_ref().unwrap(), "{line}").unwrap();
        self.line()
    }

    fn line(&mut self) -> String {
        self.output.next().unwrap_or_else(|| panic!("the {} worker failed", self.client.name())).unwrap()
    }

    pub(crate) async fn trial(&mut self, network: &Network, work: Workload, length: Duration) -> Outcome {
        static TRIALS: AtomicUsize = AtomicUsize::new(0);
        let root = format!("/{}", TRIALS.fetch_add(1, Ordering::Relaxed));
        let (admin, persistent) = (zk::Client::connect(&network.direct).await.unwrap(), zk::CreateMode::Persistent);
        let mut parents = admin.new_multi_writer();
        for path in std::iter::once(root.clone()).chain((0..work.paths).map(|path| format!("{root}/{path}"))) {
            parents.add_create(&path, &[], &persistent.with_acls(zk::Acls::anyone_all())).unwrap();
        }
        parents.commit().await.unwrap();

        let Workload { sessions, tasks, paths, hold_ms, recipe, .. } = work;
        self.ask(&format!("{} {root} {sessions} {tasks} {paths} {hold_ms} {recipe:?}", network.servers()));
        // Long enough for every task to have joined its queue.
        let filling = Duration::from_millis(2 * (tasks / paths).min(1500) as u64);
        tokio::time::sleep(length.min(Duration::from_millis(800)) / 2 + filling).await;
        network.proxy.iter().for_each(Proxy::clear);
        let [start, cpu_before] = numbers(&self.ask("mark"));
        let (mut most_nodes, parent) = (None, format!("{root}/0"));
        let count_nodes = async {
            loop {
                most_nodes = most_nodes.max(admin.check_stat(&parent).await.unwrap().map(|stat| stat.num_children));
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        tokio::select! {
            () = tokio::time::sleep(length) => {}
            () = count_nodes, if recipe == Recipe::NewKey && tasks > 1 => {}
        }
        let [end, cpu_after] = numbers(&self.ask("mark"));
        let requests =
            network.proxy.as_ref().map(|proxy| proxy.requests().iter().filter(|sent| sent.op != Op::Ping).count());

        let first = self.ask("stop");
        let lines = std::iter::successors(Some(first), |line| (line != "end").then(|| self.line()));
        let mut grants: Vec<[i64; 5]> = lines.filter(|line| line != "end").map(|line| numbers(&line)).collect();
        grants.retain(|[.., released]| *released <= end);
        grants.sort_by_key(|[_, _, _, granted, _]| *granted);
        let (mut last, mut waits, mut releases) = (HashMap::new(), Vec::new(), Vec::new());
        for [path, token, asked, granted, released] in grants {
            let (old_token, freed) = last.insert(path, (token, released)).unwrap_or((-1, asked));
            let grows = old_token < token || old_token == token && recipe == Recipe::Cached;
            assert!(grows && freed <= granted, "{} broke exclusion or order", self.client.name());
            if released > start {
                releases.push(released);
                waits.push((granted - if hold_ms > 0 { freed } else { asked }) as f64 / 1e6);
            }
        }
        assert!(!waits.is_empty(), "{} granted nothing", self.client.name());
        waits.sort_by(f64::total_cmp);
        let count = waits.len() as f64;
        // With few grants, where the window's edges fall would show in the rate.
        let (intervals, span) = match releases[..] {
            [first, .., last] if count < 60.0 => (count - 1.0, last - first),
            _ => (count, end - start),
        };
        Outcome {
            per_second: intervals * 1e9 / span as f64,
            p50: waits[waits.len() / 2],
            p99: waits[waits.len() * 99 / 100],
            requests: requests.map(|requests| requests as f64 / count),
            cpu_micros: (cpu_after - cpu_before) as f64 / 1e3 / count,
            most_nodes,
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn numbers<const N: usize>(line: &str) -> [i64; N] {
    line.split(' ').map(|word| word.parse().unwrap()).collect::<Vec<_>>().try_into().unwrap()
}
