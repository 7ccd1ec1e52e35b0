//! The released code and today's, on the same paths. `make compat` runs it.

#![allow(dead_code, reason = "these tests use a part of what they share with others")]

#[path = "../support/mod.rs"]
#[macro_use]
mod support;

#[path = "../stores/daemon.rs"]
mod daemon;
#[path = "../cli/harness.rs"]
mod harness;
#[path = "../stores/site.rs"]
mod site;

mod stores;

use harness::{Outcome, Running, Site, WORK, ZKLOCK, start};
use support::until;

const RELEASED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/released/zklock");

fn released(site: &Site, words: &str, script: Option<&str>) -> Running {
    assert!(std::path::Path::new(RELEASED).exists(), "{RELEASED} is missing; run `make compat`");
    let command = script.into_iter().flat_map(|script| ["--", "sh", "-c", script]);
    start(site.program(RELEASED).args(words.split_whitespace()).args(command))
}

async fn call_released(site: &Site, words: &str) -> Outcome {
    released(site, words, None).end().await
}

#[tokio::test]
async fn both_exclude_each_other_beside_notes_and_stamps_and_tokens_grow_across_a_prune() {
    let site = Site::new().await;
    let old = released(&site, "run --id old /locks/a", Some(&format!("echo $ZKLOCK_TOKEN >old; {WORK}")));
    site.line("started").await;
    let inner = format!("{ZKLOCK} run --cooldown 1h /locks/a -- sh -c 'echo $ZKLOCK_TOKEN >new'");
    let new = start(&mut site.job("run --detect-deadlocks --cooldown 1h /locks/b", &inner));
    site.queue_of("/zklock/waits", 1).await;
    call_released(&site, "run --try /locks/b -- true").await.is(75, "");
    let listed = call_released(&site, "status --json --recursive /").await.is(0, "");
    assert!(listed.lines().count() == 2 && !listed.contains("/zklock") && !site.has("new"), "{listed}");
    site.call("prune --yes /locks").await.is(0, "nothing to prune");

    site.write("finish", "");
    old.end().await.is(0, "");
    new.end().await.is(0, "");
    site.call("prune --yes /locks").await.is(0, "deleted 2 of 2");
    released(&site, "run /locks/a", Some("echo $ZKLOCK_TOKEN >last")).end().await.is(0, "");
    let token = async |file| site.line(file).await.parse::<i64>().unwrap();
    assert!(token("old").await < token("new").await && token("new").await < token("last").await);
}

#[tokio::test]
async fn each_revokes_the_other() {
    let script = format!("exec 2>/dev/null; trap 'echo >heard' TERM; {WORK}");
    let site = Site::new().await;
    let _old = released(&site, "run /a", Some(&script));
    site.line("started").await;
    site.call("revoke /a").await.is(0, "was asked to let go");
    site.line("heard").await;

    let site = Site::new().await;
    let new = site.holding("run --id new /a", &script).await;
    let waiter = released(&site, "run /a", Some("touch ran"));
    site.queue_of("/a", 2).await;
    call_released(&site, "revoke /a").await.is(0, "new was asked to let go");
    site.line("heard").await;
    until("its name", async || call_released(&site, "status /a").await.is(0, "").contains("__REVOKE__:new")).await;
    assert!(!site.has("ran"));
    site.write("finish", "");
    new.end().await.is(0, "asked to let go");
    waiter.end().await.is(0, "");
}

/// Each holds while the other is refused and then waits. Tokens grow from old to new, and back.
#[tokio::test]
async fn every_recipe_excludes_across_releases() {
    let same = [
        "run /a",
        "run --dialect kazoo /a",
        "run --write /a",
        "run --permits 1 /a",
        "elect /a",
        "elect --selector /a",
        "elect --dialect kazoo /a",
        "controller --broker-id 1",
    ];
    let mixed = [("run --read /a", "run --write /a"), ("run --write /a", "run --read /a")];
    for (holds, waits) in same.map(|words| (words, words)).into_iter().chain(mixed) {
        for old_first in [true, false] {
            let site = Site::new().await;
            let run = |old, words: &str, script: &str| {
                if old { released(&site, words, Some(script)) } else { start(&mut site.job(words, script)) }
            };
            let holder = run(old_first, holds, &format!("echo $ZKLOCK_TOKEN >first; {WORK}"));
            site.line("started").await;
            run(!old_first, &format!("{waits} --try"), "true").end().await.is(75, "");
            let waiter = run(!old_first, waits, "echo $ZKLOCK_TOKEN >second");
            support::settle().await;
            assert!(!site.has("second"), "{holds}");
            site.write("finish", "");
            holder.end().await.is(0, "");
            waiter.end().await.is(0, "");
            let token = async |file| site.line(file).await.parse::<i64>().unwrap();
            assert!(token("first").await < token("second").await, "{holds}");
        }
    }
}
