//! Running a user's test over many seeds.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use super::ZooKeeper;
use super::faults::pick;
use super::machine::{Ending, Machine, run_beside};
use super::model::Settings;
use super::watchdog::{STOOD_STILL, watch};

const SEED: &str = "ZKLOCK_SIM_SEED";
/// The default of a real server.
const TICK: Duration = Duration::from_secs(2);
/// The servers never stop ticking, so nothing else would end a test that waits for ever.
const LONGEST_RUN: Duration = Duration::from_secs(24 * 3600);
const REPLACES_THE_HOOK: &str = "each try replaced the panic hook, through which `sim::explore` sees the panics of tasks; \
    call `std::panic::set_hook` before `explore`";

/// Runs `test` once for each seed from 0 to `seeds - 1`, each time on a new ensemble of three, in virtual time.
///
/// ```
/// use std::time::Duration;
/// use zklock::{Locker, sim};
///
/// sim::explore(20, |zk: sim::ZooKeeper| async move {
///     let mut mutexes = Vec::new();
///     for _ in 0..2 {
///         mutexes.push(Locker::connect(&zk.connect_string()).await.unwrap().mutex("/a").unwrap());
///     }
///     zk.start_faults();
///     let first = mutexes[0].lock().await.unwrap();
///     if let Ok(_second) = mutexes[1].lock_timeout(Duration::from_secs(600)).await {
///         assert!(first.check().is_err(), "the first holder must have been told");
///     }
/// });
/// ```
///
/// The test runs on a paused tokio runtime with one thread, so call this from a plain `#[test]`. `tokio::spawn`, `sleep`, `timeout` and
/// `tokio::time::Instant` work there. Time moves only while every task awaits, and then at once. So the test can do no real I/O, and must
/// not spin or block. A blocking call on one of its lockers fails. Nothing strikes before [`start_faults`](ZooKeeper::start_faults).
/// Session timeouts are at least 4 s, as on a real server.
///
/// `ZKLOCK_SIM_SEED=7` runs only that seed. A seed decides the faults, the timing, and what `fastrand` draws on this thread. It cannot
/// repeat a `select!` that is not `biased`, the order of a `HashMap`, other sources of chance or time, or other threads.
///
/// A loop must sleep if its calls can end without a server, as failed ones and those of a cached mutex do.
///
/// # Panics
///
/// At the first seed in which anything on this thread panics, also a task that nobody joins, or a call whose panic is caught.
/// The message has the seed, and the last faults and grants. For a panic that is part of the test, use
/// [`resume_unwind`](std::panic::resume_unwind). A run also fails if it has not ended after 24 virtual hours, or if virtual
/// time stands still for 20 real seconds. It sees panics through a hook, which passes them on to yours. A run during which
/// another hook takes that one's place is made again.
#[track_caller]
pub fn explore<F: Future<Output = ()>>(seeds: u64, test: impl Fn(ZooKeeper) -> F) {
    assert!(seeds > 0, "sim::explore needs at least one seed, or it would test nothing");
    let is_outside = tokio::runtime::Handle::try_current().is_err();
    assert!(is_outside, "sim::explore makes its own runtime; call it from a plain #[test], not a #[tokio::test]");
    let chosen = std::env::var_os(SEED).unwrap_or_default();
    let seeds = match chosen.to_string_lossy().trim() {
        "" => 0..=seeds - 1,
        text => match text.parse() {
            Ok(seed) => seed..=seed,
            Err(_) => panic!("{SEED} must be a whole number from 0 to {}, not {text:?}", u64::MAX),
        },
    };
    let ((runs, watched), stood_still) = (mpsc::channel(), AtomicBool::new(false));
    let run = |runs: &Sender<_>, seed| {
        run_beside(seed, false, async {
            let (machine, latency) = (Machine::entered(), Duration::from_micros(pick(&[200, 1000, 5000])));
            let _ = runs.send((seed, machine.clone()));
            let zookeeper = ZooKeeper::on(machine.clone(), Settings::for_users(3, TICK, latency));
            let mut test = pin!(test(zookeeper.clone()));
            let has_ended = tokio::time::timeout(LONGEST_RUN, &mut test).await.is_ok();
            // What the test releases when it is dropped is no part of its story.
            machine.journal.lock().close(machine.now());
            has_ended
        })
    };
    let first_failure = std::thread::scope(|scope| {
        let (runs, stood_still) = (runs, &stood_still);
        scope.spawn(move || watch(&watched, stood_still));
        seeds.into_iter().find_map(|seed| {
            // Another test, or this one's first run, may have set a hook.
            let mut tries = (0..3).map(|_| run(&runs, seed));
            let Some(ending) = tries.find(|ending| !ending.lost_its_hook || !ending.panics.is_empty()) else {
                return Some(format!("seed {seed} failed: {REPLACES_THE_HOOK}"));
            };
            let Ending { output, panics, journal, .. } = ending;
            let failure = match (panics.first(), output) {
                _ if stood_still.load(Ordering::SeqCst) => STOOD_STILL.into(),
                (Some(panic), _) => format!("it {panic}"),
                (None, Some(true)) => return None,
                (None, Some(false)) => "it had not ended after 24 virtual hours".into(),
                (None, None) => "the simulator has panicked".into(),
            };
            Some(format!(
                "seed {seed} failed: {failure}\n\nThe last faults and grants were:\n{journal}\n\n\
                 To repeat it, run this test with {SEED}={seed}"
            ))
        })
    });
    if let Some(report) = first_failure {
        panic!("{report}");
    }
}
