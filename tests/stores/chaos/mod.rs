//! The fault campaign on the other stores, judged by the checker of ZooKeeper's. docs/checks.md describes it.
//!
//! Each holder updates a register behind `fence::postgres`, in a database that meets no fault. At the end a new store
//! must get every lock.
//!
//! Without `ZKLOCK_CHAOS_FAULTS`, as in `make test`, each fault of the servers strikes once. `ZKLOCK_CHAOS_SEED`,
//! `ZKLOCK_CHAOS_PATIENCE` and `ZKLOCK_CHAOS_ONLY` apply as on ZooKeeper.

#[path = "../../chaos/checker.rs"]
mod checker;
#[path = "../../chaos/history.rs"]
#[allow(dead_code, reason = "a part of it is only for ZooKeeper")]
mod history;
#[path = "../../chaos/process.rs"]
mod process;
#[path = "../../chaos/tools.rs"]
mod tools;

mod campaign;
mod client;
pub(crate) mod fleet;
pub(crate) mod scene;

use std::thread;
use std::time::Duration;

use campaign::Campaign;
use checker::{Flaw, check};
use fleet::Fault;
use history::Write;
use tools::setting;

use crate::site::Kind;

const TTL: Duration = Duration::from_secs(2);

/// Runs a campaign on each store that `ZKLOCK_CHAOS_STORE` names, or on all of `kinds`, side by side.
pub(crate) fn run(kinds: &[Kind]) {
    client::run_if_ordered();
    let (names, seed) = (setting("ZKLOCK_CHAOS_STORE", String::new()), setting("ZKLOCK_CHAOS_SEED", fastrand::u32(..)));
    let kind = |name: &str| {
        let kind = kinds.iter().find(|kind| format!("{kind:?}").eq_ignore_ascii_case(name.trim()));
        *kind.unwrap_or_else(|| {
            panic!("the store must be zookeeper, etcd, redis, redlock, postgres, consul or kubernetes")
        })
    };
    let kinds = if names.is_empty() { kinds.to_vec() } else { names.split(',').map(kind).collect() };
    println!("ZKLOCK_CHAOS_SEED={seed}");
    let flaws: usize = thread::scope(|scope| {
        let campaigns = Vec::from_iter(kinds.iter().map(|&kind| scope.spawn(move || run_on(kind, seed.into()))));
        campaigns.into_iter().map(|campaign| campaign.join().unwrap()).sum()
    });
    assert_eq!(flaws, 0, "flaws with ZKLOCK_CHAOS_SEED={seed}");
}

/// Deals each of the store's faults once, and again until there have been enough. Returns the number of flaws.
fn run_on(kind: Kind, seed: u64) -> usize {
    let (mut campaign, least_faults) = (Campaign::start(kind, seed, false), setting("ZKLOCK_CHAOS_FAULTS", 1));
    let (mut deck, only) = (Fault::of(kind).to_vec(), setting("ZKLOCK_CHAOS_ONLY", String::new()));
    deck.retain(|fault| only.is_empty() || only.split(',').any(|name| name.trim() == format!("{fault:?}")));
    assert!(!deck.is_empty(), "ZKLOCK_CHAOS_ONLY must name some of {:?}", Fault::of(kind));
    while campaign.struck.values().sum::<usize>() < least_faults && campaign.is_moving() {
        campaign.random.shuffle(&mut deck);
        deck.iter().for_each(|fault| campaign.round(*fault));
    }
    campaign.finish();

    let history = campaign.history.lock();
    let (verdict, faults) = (check(&history), campaign.struck.values().sum::<usize>());
    let writes = [Write::Acknowledged, Write::Refused]
        .map(|outcome| (outcome, history.tenures.iter().filter(|tenure| tenure.write == Some(outcome)).count()));
    println!("{kind:?} faults: {faults} {:?}", campaign.struck);
    println!(
        "{kind:?} grants: {}, after another process: {}, leases run out: {}, writes: {writes:?}, flaws: {}",
        history.tenures.len(),
        verdict.hand_overs,
        history.tenures.iter().filter(|tenure| tenure.told.is_some()).count(),
        verdict.flaws.len(),
    );
    verdict.flaws.iter().take(8).for_each(|(flaw, details)| println!("{kind:?} {flaw:?}: {details}"));
    verdict.flaws.len()
}

pub(crate) fn catch_hasty_redis() {
    let mut campaign = Campaign::start(Kind::Redis, 0, true);
    let caught = (0..20).any(|_| {
        campaign.round(Fault::Crash);
        check(&campaign.history.lock()).has(Flaw::Overlap)
    });
    assert!(caught);
}
