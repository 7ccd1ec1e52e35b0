//! `make sim`: makes run after run on every core, and ends with a line that depends only on the seeds.
//!
//! That line ends with a digest of who held what and when. A change that leaves the digest as it was has not changed
//! the protocol's behaviour in those runs. A trace has every request, reply, event, commit, fault and grant. In `client
//! 2 #41.7`, 41 is the connection and 7 is the request's number.
//!
//! # Marks
//!
//! A line such as `mark!("a stray is deleted")` stands on a rare branch that guards a promise, in `session`, `queue` or
//! `recipe`. Without the feature `sim` it compiles to nothing. After 250 runs or more, this names the rarest marks. If
//! those runs began at seed 1, as in `.ci/run`, an unreached mark fails it.
//!
//! Mark each such branch that you add. If fewer than three of the 250 runs reach it, aim a fault at it in
//! `run/plots.rs`, since any change to the protocol gives each seed another run.
//!
//! # Scenes
//!
//! `scenes.rs`, `lease.rs`, `reconnects.rs`, `locker_nodes.rs` and `deadlocks.rs` have tests with a fixed plot, each
//! played on twenty seeds. Put a test there if it has to show that something does not happen, or if it keeps a case
//! that a random run has found. A seed alone does not keep a case.

#[path = "../chaos/checker.rs"]
#[allow(dead_code, reason = "the fault campaign uses the rest")]
mod checker;
#[path = "../chaos/history.rs"]
#[allow(dead_code, reason = "the fault campaign uses the rest")]
mod history;
mod marks;
mod run;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use run::{Outcome, run};

/// How long it runs if it is not told how many runs to make.
const DEFAULT_LENGTH: Duration = Duration::from_secs(60);
/// From seed 1, this many runs have to reach every mark. `.ci/run` makes them.
const RUNS_FOR_MARKS: usize = 250;
const PROGRESS_EVERY: u64 = 5000;
/// Lines of a flawed run's trace that are printed. The whole trace goes to a file.
const EXCERPT: usize = 40;

fn setting(name: &str, least: u64) -> Result<Option<u64>, String> {
    match std::env::var_os(name).unwrap_or_default().to_string_lossy().trim() {
        "" => Ok(None),
        text => match text.replace('_', "").parse() {
            Ok(number) if number >= least => Ok(Some(number)),
            _ => Err(format!("{name} must be a whole number from {least} to {}, not {text:?}", u64::MAX)),
        },
    }
}

fn main() -> ExitCode {
    let (seed, runs) = match (setting("ZKLOCK_SIM_SEED", 0), setting("ZKLOCK_SIM_RUNS", 1)) {
        (Ok(seed), Ok(runs)) => (seed.unwrap_or_else(|| fastrand::u32(..).into()), runs),
        (Err(message), _) | (_, Err(message)) => {
            eprintln!("{message}");
            return ExitCode::from(2);
        }
    };
    println!("ZKLOCK_SIM_SEED={seed}");
    let outcomes = run_all(seed, runs);
    if let Some((index, _)) = outcomes.last().filter(|(_, outcome)| !outcome.flaws.is_empty()) {
        explain(seed.wrapping_add(*index));
    }
    let sum = |count: fn(&Outcome) -> usize| outcomes.iter().map(|(_, outcome)| count(outcome)).sum::<usize>();
    let (faults, grants, flaws) = (sum(|run| run.faults), sum(|run| run.grants), sum(|run| run.flaws.len()));
    println!("{} deadlocks were broken", sum(|run| run.deadlocks));
    let mut marks = Vec::from_iter(marks::tally(outcomes.iter().map(|(_, outcome)| outcome.marks.iter().copied())));
    marks.sort_by_key(|(_, runs)| *runs);
    let unreached = marks.partition_point(|(_, runs)| *runs == 0);
    let lacks_marks = unreached > 0 && seed == 1 && outcomes.len() >= RUNS_FOR_MARKS;
    println!("{} of {} marks were reached", marks.len() - unreached, marks.len());
    if outcomes.len() >= RUNS_FOR_MARKS {
        marks.iter().take(unreached + 5).for_each(|(words, runs)| println!("{runs:6} runs: {words}"));
    }
    let mut digest = DefaultHasher::new();
    outcomes.iter().for_each(|(_, outcome)| outcome.digest.hash(&mut digest));
    println!(
        "{} runs, {faults} faults, {grants} grants, {flaws} flaws, digest {:08x}",
        outcomes.len(),
        digest.finish() as u32
    );
    ExitCode::from(u8::from(flaws > 0 || lacks_marks))
}

/// Each run's index and outcome, in order, up to the first that has a flaw.
fn run_all(seed: u64, runs: Option<u64>) -> Vec<(u64, Outcome)> {
    let (start, next, end) = (Instant::now(), AtomicU64::new(0), AtomicU64::new(runs.unwrap_or(u64::MAX)));
    let work = || {
        let mut outcomes = Vec::new();
        while (runs.is_some() || start.elapsed() < DEFAULT_LENGTH)
            && let index = next.fetch_add(1, Ordering::SeqCst)
            && index < end.load(Ordering::SeqCst)
        {
            if index > 0 && index % PROGRESS_EVERY == 0 {
                eprintln!("at run {index}");
            }
            let outcome = run(seed.wrapping_add(index), false);
            if !outcome.flaws.is_empty() {
                end.fetch_min(index + 1, Ordering::SeqCst);
            }
            outcomes.push((index, outcome));
        }
        outcomes
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut outcomes: Vec<_> = std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..cores).map(|_| scope.spawn(work)));
        threads.into_iter().flat_map(|thread| thread.join().expect("a run contains its panics")).collect()
    });
    outcomes.retain(|(index, _)| *index < end.load(Ordering::SeqCst));
    outcomes.sort_by_key(|(index, _)| *index);
    outcomes
}

/// Makes a flawed run again, with its trace.
fn explain(seed: u64) {
    let Outcome { trace, flaws, .. } = run(seed, true);
    let lines = Vec::from_iter(trace.lines());
    let end = lines.iter().position(|line| line.contains("FLAW")).map_or(lines.len(), |flaw| flaw + 1);
    lines[end.saturating_sub(EXCERPT)..end].iter().for_each(|line| println!("{line}"));
    flaws.iter().take(3).for_each(|flaw| println!("flaw: {flaw}"));
    let file = std::env::temp_dir().join(format!("zklock-sim-{seed}.trace"));
    match std::fs::write(&file, &trace) {
        Ok(()) => println!("the whole trace is in {}", file.display()),
        Err(error) => println!("cannot write the whole trace to {}: {error}", file.display()),
    }
    println!("to repeat it: ZKLOCK_SIM_SEED={seed} ZKLOCK_SIM_RUNS=1 make sim");
}
