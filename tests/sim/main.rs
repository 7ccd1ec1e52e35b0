//! The simulator repeats itself, and its model answers as ZooKeeper does.
//!
//! These tests also use the hidden modules of `zklock::sim`, of which no release promises anything.

#[path = "../chaos/checker.rs"]
#[allow(dead_code, reason = "the fault campaign uses the rest")]
mod checker;
mod deadlocks;
mod explore;
#[path = "../support/group.rs"]
#[allow(dead_code, unreachable_pub, reason = "the tests on real servers use the rest")]
mod group;
#[path = "../chaos/history.rs"]
#[allow(dead_code, reason = "the fault campaign uses the rest")]
mod history;
mod lease;
mod locker_nodes;
mod new_keys;
mod paused_store;
mod reconnects;
mod run;
mod scenes;
mod shards;
mod silences;
mod zookeeper;

use run::run;
use zklock::sim::rig::{script_on_model, script_on_server};
use zklock_testcontainers::ZooKeeper;

#[test]
fn a_seed_gives_the_same_trace_on_any_thread_and_after_any_other_run() {
    let first = [3, 9, 11].map(|seed| run(seed, true));
    let mut again = std::thread::spawn(|| [11, 9, 3].map(|seed| run(seed, true))).join().unwrap();
    again.reverse();
    for (first, again) in first.iter().zip(&again) {
        first.trace.lines().zip(again.trace.lines()).for_each(|(first, again)| assert_eq!(first, again));
        assert!(first == again);
    }
    assert!(first[0].trace != first[1].trace);
    for (seed, outcome) in [3, 9, 11].into_iter().zip(first) {
        assert_eq!(outcome.flaws, [""; 0]);
        assert!(["FAULT", "HOLDS", "commit"].iter().all(|word| outcome.trace.contains(word)));
        assert_eq!(run(seed, false).digest, outcome.digest, "tracing changed the run");
    }
}

#[tokio::test]
async fn scripts_get_the_same_answers_and_events_from_the_model_as_from_zookeeper() {
    let builder = ZooKeeper::builder().property("znode.container.checkIntervalMs", 3_600_000);
    let ensemble = builder.start_ensemble(3).unwrap_or_else(|error| panic!("{error}"));
    let servers = [0, 1, 2].map(|member| ensemble.addr(member).unwrap());
    // One kind of server has to explain all the scripts.
    let mut kinds = vec![[false, false], [true, false], [true, true]];
    let mut seen = String::new();
    for seed in 0..20 {
        let real = script_on_server(seed, &servers).await;
        let mut differences = Vec::new();
        kinds.retain(|&kind| {
            let model = std::thread::spawn(move || script_on_model(seed, kind)).join().unwrap();
            let same = real.iter().zip(&model).take_while(|(real, model)| real == model).count();
            differences.push((same, model.get(same).cloned()));
            model == real
        });
        let (same, modelled) = differences.into_iter().max().unwrap();
        assert!(
            !kinds.is_empty(),
            "{}\nscript {seed}: {:?}, but the model says {modelled:?}",
            real[..same].join("\n"),
            real.get(same)
        );
        seen += &real.concat();
    }
    for kind in [
        "NoNode",
        "NodeExists",
        "NotEmpty",
        "BadVersion",
        "NoAuth",
        "-108",
        "Some(Gone)",
        "Some(Changed)",
        "saw None",
        "gone: true",
        "ephemerals: Ok({\"/script",
    ] {
        assert!(seen.contains(kind), "no script met {kind}");
    }
}
