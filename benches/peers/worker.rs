//! The Rust clients' side of the benchmark.
//!
//! Every client runs in a process of its own and speaks the same lines:
//!
//! | it reads | it answers |
//! |---|---|
//! | `SERVERS ROOT SESSIONS TASKS PATHS HOLD_MS RECIPE` | `started`, once its tasks run |
//! | `mark` | its clock and its CPU time, in nanoseconds |
//! | `stop` | `PATH TOKEN ASKED GRANTED RELEASED` for each grant, then `end` |
//!
//! Task `i` uses session `i % SESSIONS` and the lock `ROOT/(i % PATHS)`. It locks, holds, waits for
//! its release to be confirmed, and starts again. The recipe is one of these:
//!
//! | recipe | what a task takes |
//! |---|---|
//! | `Mutex`, `Cached` | that mutex, plain or cached |
//! | `NewKey` | a mutex at a new path below it each time, at the default settings |
//! | `MultiLock` | all the mutexes at once |
//! | `Semaphore` | one of three permits at that path |

use std::io::Write;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use zookeeper_client as zk;

use crate::trial::{Client, Recipe};

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

fn now() -> i64 {
    START.elapsed().as_nanos() as i64
}

pub(crate) fn cpu_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime).try_into().unwrap()
}

#[derive(Clone)]
enum Session {
    Ours(zklock::Locker),
    Theirs(zk::Client),
    Floor(zk::Client),
}

/// The handles that a task keeps.
enum Lock {
    Mutex,
    Cached(zklock::CachedMutex),
    Multi(zklock::MultiLock),
    Semaphore(zklock::Semaphore),
}

impl Session {
    fn lock(&self, recipe: Recipe, path: &str, all: impl Iterator<Item = String>) -> Lock {
        let Self::Ours(locker) = self else { return Lock::Mutex };
        match recipe {
            Recipe::Mutex | Recipe::NewKey => Lock::Mutex,
            Recipe::Cached => Lock::Cached(locker.mutex(path).unwrap().cached(Duration::from_millis(500))),
            Recipe::MultiLock => Lock::Multi(locker.multi_lock(all).unwrap()),
            Recipe::Semaphore => Lock::Semaphore(locker.semaphore(path, 3).unwrap()),
        }
    }

    async fn open(client: Client, servers: &str) -> Self {
        let raw = async || zk::Client::connector().with_session_timeout(Duration::from_secs(20)).connect(servers).await;
        match client {
            Client::Zklock => Self::Ours(zklock::Locker::connect(servers).await.unwrap()),
            Client::Floor => Self::Floor(raw().await.unwrap()),
            _ => Self::Theirs(raw().await.unwrap()),
        }
    }

    /// Awaits `held` with the token, or else the sequence number, between the grant and the release.
    async fn cycle<F: Future>(&self, path: &str, lock: &Lock, held: impl FnOnce(i64) -> F) {
        match self {
            Self::Ours(locker) => {
                let guard = match lock {
                    Lock::Mutex => locker.mutex(path).unwrap().lock().await,
                    Lock::Cached(lock) => lock.lock().await,
                    Lock::Multi(lock) => lock.lock().await,
                    Lock::Semaphore(lock) => lock.lock().await,
                };
                let guard = guard.unwrap();
                held(guard.token().get()).await;
                guard.unlock().await.unwrap();
            }
            Self::Theirs(client) => {
                let prefix = zk::LockPrefix::new_curator(path, "lock-").unwrap();
                let lock = client.lock(prefix, b"", zk::Acls::anyone_all()).await.unwrap();
                let node = lock.lock_path();
                held(node[node.len() - 10..].parse().unwrap()).await;
                // Its own release cannot be awaited, and would send the delete a second time.
                client.delete(node, None).await.unwrap();
                std::mem::forget(lock);
            }
            Self::Floor(client) => {
                let (stem, options) =
                    (format!("{path}/n-"), zk::CreateMode::EphemeralSequential.with_acls(zk::Acls::anyone_all()));
                let (_, number) = client.create(&stem, b"", &options).await.unwrap();
                held(number.into_i64()).await;
                client.delete(&format!("{stem}{number}"), None).await.unwrap();
            }
        }
    }
}

/// Serves one trial.
pub(crate) fn run(client: Client) {
    let mut input = std::io::stdin().lines().map(Result::unwrap);
    let order = input.next().unwrap();
    let words: Vec<_> = order.split(' ').collect();
    let [sessions, tasks, paths, hold] = [2, 3, 4, 5].map(|index| words[index].parse::<usize>().unwrap());
    let recipe = Recipe::ALL.into_iter().find(|recipe| format!("{recipe:?}") == words[6]).unwrap();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let sessions: Vec<_> = (0..sessions).map(|_| runtime.block_on(Session::open(client, words[0]))).collect();
    let grants = Arc::new(Mutex::new(Vec::new()));
    let spawn = |task: usize| {
        let (session, grants, path) = (sessions[task % sessions.len()].clone(), grants.clone(), task % paths);
        let (name, index) = (format!("{}/{path}", words[1]), task % sessions.len());
        let lock = session.lock(recipe, &name, (0..paths).map(|path| format!("{}/{path}", words[1])));
        runtime.spawn(async move {
            for round in 0.. {
                let key = if recipe == Recipe::NewKey { round * tasks + task } else { path } as i64;
                let new_key = (recipe == Recipe::NewKey).then(|| format!("{name}/{key}"));
                let (asked, grants) = (now(), &grants);
                let held = |token| async move {
                    let granted = now();
                    if hold > 0 {
                        tokio::time::sleep(Duration::from_millis(hold as u64)).await;
                    }
                    grants.lock().push((index, [key, token, asked, granted, now()]));
                };
                session.cycle(new_key.as_ref().unwrap_or(&name), &lock, held).await;
            }
        })
    };
    let tasks: Vec<_> = (0..tasks).map(spawn).collect();
    println!("started");
    while input.next().unwrap() == "mark" {
        println!("{} {}", now(), cpu_time().as_nanos());
    }
    assert!(!tasks.iter().any(|task| task.is_finished()), "a task failed");

    let grants = std::mem::take(&mut *grants.lock());
    tasks.iter().for_each(tokio::task::JoinHandle::abort);
    for session in (0..sessions.len()).filter(|_| recipe == Recipe::Cached) {
        let share = grants.iter().filter(|(index, _)| *index == session).count() * sessions.len();
        assert!(2 * share > grants.len(), "session {session} got less than half of its share");
    }
    let mut output = std::io::BufWriter::new(std::io::stdout());
    for (_, [path, token, asked, granted, released]) in grants {
        writeln!(output, "{path} {token} {asked} {granted} {released}").unwrap();
    }
    writeln!(output, "end").unwrap();
}
