//! The fault campaign, and proof that its checker can fail. docs/checks.md has its results.
//!
//! These variables steer `make chaos`. `T` is the session timeout, 3 s.
//!
//! - `ZKLOCK_CHAOS_SEED` fixes the faults and the clients' choices, but not the timing. By default it is random, and
//!   printed.
//! - `ZKLOCK_CHAOS_SECONDS`: after the opening rounds, random rounds start for at least this long. The default is 30,
//!   or 0 if the next variable is set.
//! - `ZKLOCK_CHAOS_FAULTS`: rounds start until at least this many faults have struck.
//! - `ZKLOCK_CHAOS_GRANTS` is the least number of grants from one random round to the next, 200 by default.
//! - `ZKLOCK_CHAOS_TICKS` is the number of ticks in `T`, from 2 to 20, and 6 by default.
//! - `ZKLOCK_CHAOS_MEMBERS` is 3, the default, or 5. The servers are always local processes, and their slow disks need
//!   Linux and `cc`.
//! - `ZKLOCK_CHAOS_ONLY` names the kinds of fault to deal, as the summary does: `Restore,Crowd`.
//! - With `ZKLOCK_CHAOS_LAST_NUMBERS=0`, queues start at sequence number 0, and not [near the last](numbers).
//! - `ZKLOCK_CHAOS_PATIENCE` is how many seconds without progress count as a stall, 90 by default.
//!
//! A campaign spends much of its time waiting for faults to end, and shares no port or file with another. So the
//! quickest way to many faults is to run several side by side. Three to five keep two cores busy:
//!
//! ```sh
//! binary=$(cargo test --test chaos --no-run 2>&1 | sed -n 's/.*Executable.*(\(.*\))/\1/p')
//! for seed in 1 2 3; do
//!     ZKLOCK_CHAOS_SEED=$seed ZKLOCK_CHAOS_FAULTS=200 ZKLOCK_CHAOS_GRANTS=50 \
//!         "$binary" --exact the_promises_hold_under_faults --nocapture >"chaos-$seed.log" 2>&1 &
//! done
//! wait
//! grep -E '^(faults:|grants:|from being told|test result:)' chaos-*.log
//! ```

#[path = "../support/child.rs"]
#[allow(dead_code, unreachable_pub, reason = "each test binary uses a part of this")]
mod child;

mod campaign;
mod checker;
mod client;
mod cues;
mod dealer;
mod faults;
mod history;
mod naive;
mod numbers;
mod process;
mod rewinds;
mod service;
mod tools;

use std::time::{Duration, Instant};

use campaign::{Campaign, Settings};
use checker::{Flaw, Verdict, check};
use dealer::Dealer;
use faults::{Fault, Kind};
use history::{Generation, Lock, Write};
use naive::Mistake;
use tools::{setting, within};

const USUAL: Settings = Settings {
    seed: 0,
    members: 3,
    clients: 4,
    steady_client: true,
    last_numbers: true,
    session_timeout: Duration::from_secs(3),
    tick: Duration::from_millis(500),
    patience: Duration::from_secs(90),
    mistake: None,
};

/// For the textbook lock.
const NAIVE: Settings = Settings { clients: 2, steady_client: false, last_numbers: false, ..USUAL };

/// The kinds of fault that `ZKLOCK_CHAOS_ONLY` names, or all.
fn wanted_kinds() -> Vec<Kind> {
    let names = setting("ZKLOCK_CHAOS_ONLY", String::new());
    let kind = |name: &str| {
        let kind = Kind::all().find(|kind| format!("{kind:?}") == name.trim());
        kind.unwrap_or_else(|| panic!("ZKLOCK_CHAOS_ONLY has {name:?}, not one of {:?}", Vec::from_iter(Kind::all())))
    };
    if names.is_empty() { Kind::all().collect() } else { names.split(',').map(kind).collect() }
}

#[test]
fn the_promises_hold_under_faults() {
    client::run_if_ordered();
    let seed = setting("ZKLOCK_CHAOS_SEED", fastrand::u32(..).into());
    let least_faults = setting("ZKLOCK_CHAOS_FAULTS", 0);
    let length = Duration::from_secs(setting("ZKLOCK_CHAOS_SECONDS", if least_faults == 0 { 30 } else { 0 }));
    let between = setting("ZKLOCK_CHAOS_GRANTS", 200);
    let ticks = setting("ZKLOCK_CHAOS_TICKS", 6);
    assert!((2..=20).contains(&ticks), "ZKLOCK_CHAOS_TICKS must be from 2 to 20, as servers grant no other timeout");
    let (members, tick) = (setting("ZKLOCK_CHAOS_MEMBERS", USUAL.members), USUAL.session_timeout / ticks);
    println!("ZKLOCK_CHAOS_SEED={seed} ZKLOCK_CHAOS_MEMBERS={members} ZKLOCK_CHAOS_TICKS={ticks}");

    let patience = Duration::from_secs(setting("ZKLOCK_CHAOS_PATIENCE", USUAL.patience.as_secs()));
    let last_numbers = setting("ZKLOCK_CHAOS_LAST_NUMBERS", 1) != 0;
    let mut dealer = Dealer::new(seed, USUAL.clients, USUAL.session_timeout, &wanted_kinds());

    let mut campaign = Campaign::start(Settings { seed, members, tick, patience, last_numbers, ..USUAL });
    for faults in dealer.opening() {
        if campaign.is_moving() {
            play(&mut campaign, &faults, 0);
        }
    }
    let start = Instant::now();
    while (start.elapsed() < length || campaign.faults() < least_faults) && campaign.is_moving() {
        play(&mut campaign, &dealer.round(), between);
    }
    let kept = campaign.finish();
    println!("clients that kept their session through the search for leaks: {kept} of {}", campaign.clients.len());

    let mut verdict = check(&campaign.history.lock());
    verdict.flaws.sort_by_key(|(flaw, _)| *flaw as u8);
    summarise(&campaign, &verdict);
    for alike in verdict.flaws.chunk_by(|a, b| a.0 == b.0) {
        alike.iter().take(5).for_each(|(flaw, details)| println!("{flaw:?} (one of {}): {details}", alike.len()));
    }
    assert!(verdict.flaws.is_empty(), "{} flaws with ZKLOCK_CHAOS_SEED={seed}", verdict.flaws.len());
}

/// Runs a round, and waits for so many grants that the next faults meet busy queues.
fn play(campaign: &mut Campaign, faults: &[Fault], grants: usize) {
    let names: Vec<_> = faults.iter().map(|f| format!("{:?}({}, {:.1?})", f.kind, f.client, f.length)).collect();
    let before = campaign.history.lock().tenures.len();
    println!("{:.3?}, {before} grants: {}", history::now(), names.join(" "));
    campaign.round(faults);
    within(campaign.settings.patience, || campaign.history.lock().tenures.len() >= before + grants);
}

fn summarise(campaign: &Campaign, verdict: &Verdict) {
    let history = campaign.history.lock();
    let count = |wanted: &dyn Fn(&history::Tenure) -> bool| history.tenures.iter().filter(|t| wanted(t)).count();
    let grants: Vec<_> = Lock::judged().map(|lock| (lock, count(&|tenure| tenure.lock == lock))).collect();
    let outcomes = [Write::Acknowledged, Write::Refused, Write::Unknown];
    println!("faults: {} {:?}", campaign.faults(), campaign.struck);
    println!("grants: {} {grants:?}", history.tenures.len());
    println!("grants that followed another process's: {}", verdict.hand_overs);
    println!("grants on a last sequence number: {}", count(&|tenure| tenure.place == numbers::LAST));
    println!("grants of an unknown generation: {}", count(&|tenure| tenure.generation == Generation::Unknown));
    println!("rounds after which observers and presences had to converge: {}", campaign.rounds);
    println!("attempts given up: {}", history.given_up);
    println!("writes: {:?}", outcomes.map(|outcome| (outcome, count(&|tenure| tenure.write == Some(outcome)))));
    println!("holds whose lease ran out: {}", count(&|tenure| tenure.told.is_some()));
    for (from, margins) in [("the lease's end", &verdict.lease_margins), ("being told", &verdict.told_margins)] {
        if let Some(least) = margins.iter().min() {
            println!("from {from} to the successor's grant: at least {least:.3?} in {} cases", margins.len());
        }
    }
}

#[test]
fn the_checker_catches_a_lock_that_trusts_the_session_state() {
    let mut campaign = Campaign::start(Settings { mistake: Some(Mistake::TrustsSessionState), ..NAIVE });
    let length = USUAL.session_timeout * 2;
    // It takes a cut that strikes the holder, not the waiter.
    let caught = (0..20).any(|_| {
        let last = campaign.history.lock().tenures.last().unwrap().client;
        campaign.round(&[Fault {
            kind: Kind::Expire,
            client: 1 - last,
            delay: Duration::from_millis(50),
            length,
            seed: 0,
        }]);
        check(&campaign.history.lock()).has(Flaw::Overlap)
    });
    assert!(caught);
}

#[test]
fn the_checker_catches_a_lock_that_skips_clean_up() {
    // A long session, so that no expiry cleans up for it.
    let (session_timeout, patience) = (Duration::from_secs(10), Duration::from_secs(4));
    let settings = Settings { session_timeout, patience, mistake: Some(Mistake::SkipsCleanUp), ..NAIVE };
    let mut campaign = Campaign::start(settings);
    assert!(within(USUAL.patience, || campaign.history.lock().given_up > 3));
    campaign.round(&[]);
    campaign.finish();
    let verdict = check(&campaign.history.lock());
    assert!(verdict.has(Flaw::Leak) && verdict.has(Flaw::Stall) && !verdict.has(Flaw::Overlap), "{verdict:?}");
}
