//! The code of each released format and today's, on the same paths. `make compat` runs it.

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

use std::cell::Cell;

use harness::{Outcome, Running, Site, WORK, ZKLOCK, start};
use support::{close_after_others, lock, soon, until};

/// The commit of a release, as the Makefile names it.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Release(&'static str);

const FORMAT_1: Release = Release("fceec14");
/// It adds deadlock notes and cooldown stamps.
const FORMAT_2: Release = Release("963502c");
const RELEASES: [Release; 2] = [FORMAT_1, FORMAT_2];

impl Release {
    fn program(self, name: &str) -> String {
        let path = format!("{}/target/released/{}/{name}", env!("CARGO_MANIFEST_DIR"), self.0);
        assert!(std::path::Path::new(&path).exists(), "{path} is missing; run `make compat`");
        path
    }

    fn start(self, site: &Site, words: &str, script: Option<&str>) -> Running {
        let command = script.into_iter().flat_map(|script| ["--", "sh", "-c", script]);
        start(site.program(&self.program("zklock")).args(words.split_whitespace()).args(command))
    }

    async fn call(self, site: &Site, words: &str) -> Outcome {
        self.start(site, words, None).end().await
    }
}

#[tokio::test]
async fn both_exclude_each_other_beside_notes_and_stamps_and_tokens_grow_across_a_prune() {
    for release in RELEASES {
        let site = Site::new().await;
        let old = release.start(&site, "run --id old /locks/a", Some(&format!("echo $ZKLOCK_TOKEN >old; {WORK}")));
        site.line("started").await;
        let inner = format!("{ZKLOCK} run --cooldown 1h /locks/a -- sh -c 'echo $ZKLOCK_TOKEN >new'");
        let new = start(&mut site.job("run --detect-deadlocks --cooldown 1h /locks/b", &inner));
        site.queue_of("/zklock/waits", 1).await;
        release.call(&site, "run --try /locks/b -- true").await.is(75, "");
        let listed = release.call(&site, "status --json --recursive /").await.is(0, "");
        assert!(listed.lines().count() == 2 && !listed.contains("/zklock") && !site.has("new"), "{listed}");
        site.call("prune --yes --unmarked /locks").await.is(0, "nothing to prune");

        site.write("finish", "");
        old.end().await.is(0, "");
        new.end().await.is(0, "");
        site.call("prune --yes /locks").await.is(0, "deleted 1 of 1");
        site.call("prune --yes --unmarked /locks").await.is(0, "deleted 1 of 1");
        release.start(&site, "run /locks/a", Some("echo $ZKLOCK_TOKEN >last")).end().await.is(0, "");
        let token = async |file| site.line(file).await.parse::<i64>().unwrap();
        assert!(token("old").await < token("new").await && token("new").await < token("last").await);
    }
}

#[tokio::test]
async fn each_revokes_the_other() {
    let script = format!("exec 2>/dev/null; trap 'echo >heard' TERM; {WORK}");
    for release in RELEASES {
        let site = Site::new().await;
        let _old = release.start(&site, "run /a", Some(&script));
        site.line("started").await;
        site.call("revoke /a").await.is(0, "was asked to let go");
        site.line("heard").await;

        let site = Site::new().await;
        let new = site.holding("run --id new /a", &script).await;
        let waiter = release.start(&site, "run /a", Some("touch ran"));
        site.queue_of("/a", 2).await;
        release.call(&site, "revoke /a").await.is(0, "new was asked to let go");
        site.line("heard").await;
        let name = if release == FORMAT_1 { "__REVOKE__:new" } else { "\"new\"" };
        until("its name", async || release.call(&site, "status --json /a").await.is(0, "").contains(name)).await;
        assert!(!site.has("ran"));
        site.write("finish", "");
        new.end().await.is(0, "asked to let go");
        waiter.end().await.is(0, "");
    }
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
        for (release, old_first) in RELEASES.into_iter().flat_map(|release| [(release, true), (release, false)]) {
            let site = Site::new().await;
            let run = |old, words: &str, script: &str| {
                if old { release.start(&site, words, Some(script)) } else { start(&mut site.job(words, script)) }
            };
            let holder = run(old_first, holds, &format!("echo $ZKLOCK_TOKEN >first; {WORK}"));
            site.line("started").await;
            run(!old_first, &format!("{waits} --try"), "true").end().await.is(75, "");
            let waiter = run(!old_first, waits, "echo $ZKLOCK_TOKEN >second");
            // A waiter for a permit watches a node's children, which the server does not list. It has a lease by then.
            let is_in_the_way = |(path, _): &(String, i64)| path.starts_with("/a/") || path == "/controller";
            let waits =
                async || site.awaited().await.iter().any(is_in_the_way) || site.queue("/a/leases").await.len() == 2;
            until("it to wait", async || site.has("second") || waits().await).await;
            assert!(!site.has("second"), "{release:?} {holds}");
            site.write("finish", "");
            holder.end().await.is(0, "");
            waiter.end().await.is(0, "");
            let token = async |file| site.line(file).await.parse::<i64>().unwrap();
            assert!(token("first").await < token("second").await, "{release:?} {holds}");
        }
    }
}

/// Each side logs its token as it comes and as it goes, so an overlap or a smaller token breaks the order.
#[tokio::test]
async fn a_release_excludes_us_while_we_remove_the_locker_node_beside_it() {
    for release in RELEASES {
        let (site, removed) = (Site::new().await, Cell::new(0));
        let old = async {
            while removed.get() < 5 {
                let script = "echo $ZKLOCK_TOKEN >>log; sleep 0.02; echo $ZKLOCK_TOKEN >>log";
                release.start(&site, "run /a", Some(script)).end().await.is(0, "");
            }
        };
        let new = async {
            while removed.get() < 5 {
                let locker = site.locker().await;
                let guard = lock(&locker, "/a").await;
                let script = format!("echo {0} >>log; sleep 0.02; echo {0} >>log", guard.token());
                start(site.program("sh").args(["-c", &script])).end().await.is(0, "");
                let before = locker.exists("/a").await.unwrap().unwrap();
                guard.unlock().await.unwrap();
                close_after_others(&locker).await;
                let after = site.raw.check_stat("/a").await.unwrap();
                removed.set(removed.get() + usize::from(after.is_none_or(|after| after.czxid != before.czxid)));
                // A node that the release has made is not ours to remove.
                if after.is_some_and(|after| after.version == 0) {
                    let _ = site.raw.delete("/a", None).await;
                }
            }
        };
        soon(async { tokio::join!(old, new) }).await;
        let tokens = Vec::from_iter(site.line("log").await.lines().map(|token| token.parse::<i64>().unwrap()));
        assert!(
            tokens.len() > 10 && tokens.is_sorted() && tokens.chunk_by(i64::eq).all(|run| run.len() == 2),
            "{tokens:?}"
        );
    }
}

#[tokio::test]
async fn each_respects_the_others_stamps_and_prune_keeps_one_that_has_no_period() {
    let site = Site::new().await;
    FORMAT_2.call(&site, "run --cooldown 1h /old -- true").await.is(0, "");
    site.call("run --cooldown 1h /new -- true").await.is(0, "");
    site.call("prune --yes --unmarked /").await.is(0, "deleted 2 of 2");
    site.call("run --try --cooldown 1h /old -- true").await.is(75, "");
    FORMAT_2.call(&site, "run --try --cooldown 1h /new -- true").await.is(75, "");
}

#[tokio::test]
async fn a_deadlock_between_releases_is_broken() {
    let (site, old) = (Site::new().await, FORMAT_2.program("zklock"));
    let script = |zklock: &str, own: &str, other: &str| {
        format!("touch {own}; until [ -e {other} ]; do sleep 0.05; done; {zklock} run /{other} -- true")
    };
    let first = FORMAT_2.start(&site, "run --detect-deadlocks /a", Some(&script(&old, "a", "b")));
    let second = start(&mut site.job("run --detect-deadlocks /b", &script(ZKLOCK, "b", "a")));
    let outcomes = [first.end().await, second.end().await];
    assert_eq!(outcomes.iter().filter(|outcome| outcome.err.contains("would never end")).count(), 1, "{outcomes:?}");
}
