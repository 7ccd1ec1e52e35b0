//! What the command gets, and what comes back.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;

use crate::harness::{STUBBORN, Site, WORK, start};
use crate::support::{granted, lock, ops, until, until_heartbeats};

#[tokio::test]
async fn streams_and_arguments_pass_through_untouched() {
    let site = Site::new().await;
    site.write("input", "in\n");
    let mut job =
        site.job("run /a", r#"cat; printf '%s|' "$0" "$1" "$2"; printf %s "$3" | od -An -tx1; echo oops >&2; exit 3"#);
    job.args(["$(touch x); *", "--try", ""]).arg(OsStr::from_bytes(b"\xff"));
    job.stdin(File::open(site.dir.path().join("input")).unwrap());
    let outcome = start(&mut job).end().await;
    assert_eq!(outcome.err, "oops\n");
    assert_eq!(outcome.is(3, "oops"), "in\n$(touch x); *|--try|| ff\n");
    assert!(site.queue("/a").await.is_empty());
}

#[tokio::test]
async fn the_command_gets_its_nodes_token_and_can_take_another_lock() {
    let site = Site::new().await;
    let inner =
        r#"echo "$ZKLOCK_PATH $ZKLOCK_TOKEN ${ZKLOCK_EPOCH-none}" >started; until [ -e finish ]; do sleep 0.05; done"#;
    let mut job = site.job(&format!("run /outer -- {} run /inner", crate::harness::ZKLOCK), inner);
    let job = start(job.env("ZKLOCK_EPOCH", "9"));
    let seen = site.line("started").await;
    let locker = site.locker().await;
    assert_eq!(seen, format!("/inner {} none", locker.participants("/inner").await.unwrap()[0].token));
    assert!(locker.participants("/outer").await.unwrap()[0].identity.ends_with(&format!(":{}", job.pid())));
    site.write("finish", "");
    job.end().await.is(0, "");
}

#[tokio::test]
async fn exit_codes_are_a_shells() {
    let site = Site::new().await;
    site.write("plain", "");
    site.call("run /a -- no-such-program").await.is(127, "cannot run \"no-such-program\"");
    site.call("run /a -- ./plain").await.is(126, "Permission denied");
    start(&mut site.job("run /a", "kill -KILL $$")).end().await.is(137, "");
    start(&mut site.job("run /a", "exit 255")).end().await.is(255, "");
    assert!(site.queue("/a").await.is_empty());
}

#[tokio::test]
async fn a_busy_lock_is_75_and_leaves_no_node() {
    let site = Site::new().await;
    let guard = lock(&site.locker().await, "/a").await;
    site.call("run --try /a -- touch ran").await.is(75, "");
    site.call("run --wait 0 /a -- touch ran").await.is(75, "");
    site.call("run --wait 2.5 /a -- touch ran").await.is(75, "\"/a\" is busy");
    assert_eq!(site.queue("/a").await, [guard.node_path()]);
    assert!(!site.has("ran"));
}

#[tokio::test]
async fn jobs_run_in_queue_order_and_never_together() {
    let site = Site::new().await;
    let guard = lock(&site.locker().await, "/a").await;
    let mut jobs = Vec::new();
    for n in 1..=4 {
        jobs.push(start(&mut site.job("run /a", &format!("printf '({n}' >>log; sleep 0.05; printf ')' >>log"))));
        site.queue_of("/a", n + 1).await;
    }
    drop(guard);
    for job in jobs {
        job.end().await.is(0, "");
    }
    assert_eq!(std::fs::read_to_string(site.dir.path().join("log")).unwrap(), "(1)(2)(3)(4)");
}

#[tokio::test]
async fn a_waiter_without_a_terminal_does_not_follow_the_queue() {
    let site = Site::new().await;
    let (locker, proxy) = (site.locker().await, site.server.proxy());
    let guard = lock(&locker, "/a").await;
    let words = format!("--connect {}{} --session-timeout 10s run /a -- true", proxy.connect_string(), site.root);
    let job = start(&mut site.zklock(&words));
    site.until_awaited(guard.node_path()).await;
    // At a terminal it would have begun to follow well within the time between two heartbeats.
    until_heartbeats(&proxy, 2).await;
    proxy.clear();
    let behind = site.waiter(&locker, "/a").await;
    // An event would come before the answer to the first of these.
    until_heartbeats(&proxy, 2).await;
    assert_eq!(proxy.notifications(), 0, "{:?}", ops(&proxy));
    drop(guard);
    job.end().await.is(0, "");
    drop(granted(behind).await);
}

#[tokio::test]
async fn each_flag_selects_its_recipe() {
    let site = Site::new().await;
    for (holder, admitted, refused, node) in [
        ("run --read /rw", Some("run --read /rw"), "run --write /rw", "/rw __READ__"),
        ("run --write /w", None, "run --read /w", "/w __WRIT__"),
        ("run --permits 1 /s", Some("run --permits 2 /s"), "run --permits 1 /s", "/s/leases -lease-"),
        ("run --dialect kazoo /k", None, "run /k", "/k __lock__"),
        ("elect /e", None, "elect /e", "/e -latch-"),
        ("elect --selector /l", None, "run /l", "/l -lock-"),
    ] {
        let _ = std::fs::remove_file(site.dir.path().join("started"));
        let job = site.holding(holder, WORK).await;
        let (parent, marker) = node.split_once(' ').unwrap();
        assert!(site.queue_of(parent, 1).await[0].contains(marker), "{holder}");
        if let Some(admitted) = admitted {
            site.call(&format!("{admitted} --try -- true")).await.is(0, "");
        }
        site.call(&format!("{refused} --try -- true")).await.is(75, "");
        std::fs::remove_file(site.dir.path().join("started")).unwrap();
        job.end().await.is(0, "");
    }
}

#[tokio::test]
async fn a_standby_controller_takes_over_with_the_next_epoch() {
    let site = Site::new().await;
    let first = site.holding("controller --broker-id 1", &format!("echo $ZKLOCK_EPOCH $ZKLOCK_PATH; {WORK}")).await;
    site.call("controller --try --broker-id 2 -- true").await.is(75, "");
    let mut second = start(&mut site.job("controller --broker-id 2", "echo $ZKLOCK_EPOCH"));
    site.until_awaited("/controller").await;
    assert!(second.is_running());
    assert!(String::from_utf8(site.raw.get_data("/controller").await.unwrap().0).unwrap().contains("\"brokerid\":1"));
    site.write("finish", "");
    assert_eq!(first.end().await.is(0, ""), "1 /controller\n");
    assert_eq!(second.end().await.is(0, ""), "2\n");
}

#[tokio::test]
async fn what_the_command_leaves_behind_does_not_outlive_the_lock() {
    let site = Site::new().await;
    let job = site
        .holding("run --grace 200ms /a", &STUBBORN.replace("& wait", "& until [ -e finish ]; do sleep 0.05; done"))
        .await;
    let rival = start(&mut site.zklock("run /a -- flock -n alive true"));
    until("the rival", async || site.queue("/a").await.len() == 2).await;
    site.write("finish", "");
    job.end().await.is(0, "");
    rival.end().await.is(0, "");
}

#[tokio::test]
async fn with_a_cooldown_a_short_job_runs_on_one_of_five_hosts() {
    let site = Site::new().await;
    let cron = async |words: &str| start(&mut site.job(words, "echo run >>runs")).end().await;
    cron("run --try --cooldown 30m /a").await.is(0, "");
    for _ in 0..4 {
        cron("run --try --cooldown 30m /a").await.is(75, "");
    }
    cron("run --cooldown 150m /a").await.is(75, "cooling down from its last run, for another 2h");
    assert_eq!(site.line("runs").await, "run");
    assert!(site.queue("/a").await.is_empty());
    for words in ["run --cooldown 1ms /a", "run /a", "run --cooldown 30m --bookkeeping /other /a"] {
        cron(words).await.is(0, "");
    }
}

#[tokio::test]
async fn container_parents_go_with_the_last_run() {
    let builder = crate::support::server_builder().property("znode.container.checkIntervalMs", 100);
    let server = builder.start().unwrap();
    let (site, world) = (Site::new().await, crate::support::World::on(&server).await);
    for words in ["/kept", "--container-parents /keys/7"] {
        site.call(&format!("--connect {} run {words} -- true", world.connect_string())).await.is(0, "");
    }
    crate::support::until("the containers to go", async || world.raw.list_children("/").await.unwrap() == ["kept"])
        .await;
}
