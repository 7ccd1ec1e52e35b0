//! Nested runs that wait for each other, and what `status` says of cycles.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use zklock::{Locker, Owner};

use crate::harness::{Running, Site, ZKLOCK, start};
use crate::support::{lock, soon, until};

/// It takes `outer`, and once the file `go-{outer}` is there, `inner` inside that.
async fn nested(site: &Site, flags: [&str; 2], outer: &str, inner: &str) -> Running {
    let script = format!(
        "echo >{outer}; while [ -e {outer} ] && [ ! -e go-{outer} ]; do sleep 0.05; done; {ZKLOCK} run {} /{inner} -- true",
        flags[1]
    );
    let job = start(&mut site.job(&format!("run {} --id job-{outer} /{outer}", flags[0]), &script));
    site.line(outer).await;
    job
}

#[tokio::test]
async fn the_last_nested_run_exits_with_78_whichever_level_has_the_flag() {
    for flags in [["--detect-deadlocks", ""], ["", "--detect-deadlocks"]] {
        let site = Site::new().await;
        let (first, second) = (nested(&site, flags, "a", "b").await, nested(&site, flags, "b", "a").await);
        site.write("go-a", "");
        site.queue_of("/b", 2).await;
        site.write("go-b", "");
        second.end().await.is(78, r#""job-a" holds "/a" and waits for "/b"; "job-b" holds "/b" and waits for "/a""#);
        first.end().await.is(0, "");
    }
}

#[tokio::test]
async fn a_run_inside_a_run_on_its_own_path_is_a_cycle_at_any_depth() {
    let site = Site::new().await;
    let words = format!("run --detect-deadlocks --id top /a -- {ZKLOCK} run /b -- {ZKLOCK} run /a -- touch ran");
    site.call(&words).await.is(78, r#""top" holds "/a" and waits for "/a""#);
    assert!(!site.has("ran"));
    start(site.zklock("run --detect-deadlocks /a -- true").env("ZKLOCK_HELD", "/a")).end().await.is(2, "ZKLOCK_HELD");
    start(site.zklock("run /a -- true").env("ZKLOCK_HELD", "/a")).end().await.is(0, "");
}

#[tokio::test]
async fn status_proves_a_cycle_that_a_stopped_member_keeps_from_being_broken() {
    let site = Site::new().await;
    let (locker, owner) =
        (site.locker_with(Locker::builder().identity("lib").detect_deadlocks(true)).await, Owner::new());
    let held = locker.reentrant_mutex("/b").unwrap().lock(&owner).await.unwrap();
    let _job = nested(&site, ["--detect-deadlocks --session-timeout 10m", "--session-timeout 10m"], "a", "b").await;
    site.write("go-a", "");
    site.queue_of("/zklock/waits", 1).await;
    // The inner run's default identity ends in the id of its front process, whose one child is its agent.
    let front = locker.participants("/b").await.unwrap()[1].identity.rsplit(':').next().unwrap().to_owned();
    let agent = std::fs::read_to_string(format!("/proc/{front}/task/{front}/children")).unwrap();
    let agent = Pid::from_raw(agent.trim().parse().unwrap());
    kill(agent, Signal::SIGSTOP).unwrap();
    let resume = scopeguard::guard(agent, |agent| kill(agent, Signal::SIGCONT).unwrap());

    let victim = site.enqueue("/a", async move { locker.reentrant_mutex("/a")?.lock(&owner).await }).await;
    site.queue_of("/zklock/waits", 2).await;
    let line = r#"deadlock: "job-a" holds "/a" and waits for "/b"; "lib" holds "/b" and waits for "/a""#;
    for words in ["status /a", "status /b", "status -r /"] {
        let text = site.call(words).await.is(0, "");
        assert!(text.ends_with(&format!("\n{line}\n")) && !text.contains("possible"), "{text}");
    }
    let json: Value = serde_json::from_str(&site.call("status --json /b").await.is(0, "")).unwrap();
    assert_eq!(json["deadlocks"][0]["proven"], true);
    assert_eq!(json["deadlocks"][0]["cycle"][1], json!({ "holder": "lib", "node": held.node_path(), "path": "/b" }));
    drop(resume);
    assert_err!(soon(victim).await.unwrap(), zklock::Error::Deadlock { .. });
}

#[tokio::test]
async fn status_marks_a_cycle_of_sessions_as_possible() {
    let site = Site::new().await;
    let ann = site.locker_with(Locker::builder().identity("ann")).await;
    let bob = site.locker_with(Locker::builder().identity("bob")).await;
    let _held = (lock(&ann, "/a").await, lock(&bob, "/b").await, lock(&bob, "/c").await);
    let _waits = (site.waiter(&ann, "/a").await, site.waiter(&ann, "/b").await, site.waiter(&bob, "/c").await);
    assert!(!site.call("status -r /").await.is(0, "").contains("deadlock"));
    let _last = site.waiter(&bob, "/a").await;
    let text = site.call("status -r /").await.is(0, "");
    assert!(text.ends_with("\npossible deadlock: \"ann\" holds \"/a\" and waits for \"/b\"; \"bob\" holds \"/b\" and waits for \"/a\"\n"), "{text}");
    let json = site.call("status --json -r /").await.is(0, "");
    let proven =
        json.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["deadlocks"][0]["proven"].as_bool());
    assert_eq!(Vec::from_iter(proven), [Some(false), Some(false), None]);
}

#[tokio::test]
async fn a_run_that_may_not_write_its_note_says_so_and_tries_again() {
    let site = Site::new().await;
    let read_only = zookeeper_client::CreateMode::Persistent.with_acls(zookeeper_client::Acls::anyone_read());
    site.raw.create("/zklock", &[], &read_only).await.unwrap();
    let flags = ["--detect-deadlocks", "--session-timeout 5s"];
    let (first, second) = (nested(&site, flags, "a", "b").await, nested(&site, flags, "b", "a").await);
    for (job, go) in [(&first, "go-a"), (&second, "go-b")] {
        site.write(go, "");
        until("a warning", async || job.err().contains("zklock: warning: cannot detect deadlocks")).await;
    }
    site.delete("/zklock").await;
    second.end().await.is(78, "no permission to create \"/zklock/waits\"");
    first.end().await.is(0, "no permission to create \"/zklock/waits\"");
}
