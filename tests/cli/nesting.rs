//! A run inside a run on the same path.

use crate::harness::{Site, WORK, ZKLOCK, start};
use crate::support::{granted, lock};

const REFUSED: &str = "this run is nested in it";

#[tokio::test]
async fn a_run_that_would_wait_for_its_own_outer_run_exits_with_78() {
    let site = Site::new().await;
    let (chrooted, absolute) = (format!("--connect {}/x run /a", site.connect_string()), "run /x/a");
    for levels in [
        &["run /a", "run /a"][..],
        &["run /a", "run /b", "elect /c", "run /a"],
        &["run --dialect kazoo /k", "run /k"],
        &["run --read /rw", "run --write /rw"],
        &["run --write /rw", "run --read /rw"],
        &["run --permits 2 /s", "run --permits 2 /s", "run --permits 2 /s"],
        &["elect /e", "elect /e"],
        &["run /l", "elect --selector /l"],
        &["controller --broker-id 1", "run /a", "controller --broker-id 2"],
        &[&chrooted, absolute],
    ] {
        site.call(&format!("{} -- touch ran", levels.join(&format!(" -- {ZKLOCK} ")))).await.is(78, REFUSED);
    }
    for limit in ["--try", "--wait 0"] {
        site.call(&format!("run /a -- {ZKLOCK} run {limit} /a -- touch ran")).await.is(75, "");
    }
    assert!(!site.has("ran"));
}

#[tokio::test]
async fn a_reader_joins_its_outer_reader_unless_a_writer_is_between_them() {
    let site = Site::new().await;
    let inner = format!("{ZKLOCK} run --read /a -- echo in");
    let job = site.holding("run --read /a", &format!("{inner}; {WORK}; {inner}")).await;
    let writer = start(&mut site.zklock("run --write /a -- true"));
    site.queue_of("/a", 2).await;
    site.write("finish", "");
    assert_eq!(job.end().await.is(78, REFUSED), "in\n");
    writer.end().await.is(0, "");
}

#[tokio::test]
async fn a_nested_run_waits_for_a_permit_that_someone_else_holds() {
    let site = Site::new().await;
    let permit = site.locker().await.semaphore("/s", 2).unwrap().lock().await.unwrap();
    let job = start(&mut site.zklock(&format!("run --permits 2 /s -- {ZKLOCK} run --permits 2 /s -- true")));
    site.queue_of("/s/leases", 3).await;
    drop(permit);
    job.end().await.is(0, "");
}

#[tokio::test]
async fn the_same_path_under_another_chroot_is_another_lock() {
    let (site, other) = (Site::new().await, Site::new().await);
    let inner = format!("{ZKLOCK} --connect {}", other.connect_string());
    let guard = lock(&other.locker().await, "/a").await;
    let job = start(&mut site.zklock(&format!("run /a -- {inner} run /a -- true")));
    other.queue_of("/a", 2).await;
    drop(guard);
    job.end().await.is(0, "");

    let term = other.locker().await.controller(3).unwrap().campaign().await.unwrap();
    let job = start(&mut site.zklock(&format!("controller --broker-id 1 -- {inner} controller --broker-id 2 -- true")));
    other.until_watched("/controller").await;
    term.resign().await.unwrap();
    job.end().await.is(0, "");
}

#[tokio::test]
async fn a_variable_that_has_outlived_its_hold_counts_for_nothing() {
    let site = Site::new().await;
    let held = start(&mut site.job("run /a", "echo $ZKLOCK_HELD")).end().await.is(0, "");
    let locker = site.locker().await;
    let guard = lock(&locker, "/a").await;
    let job = start(site.zklock("run /a -- true").env("ZKLOCK_HELD", held));
    site.queue_of("/a", 2).await;
    let behind = site.waiter(&locker, "/a").await;
    drop(guard);
    job.end().await.is(0, "");
    drop(granted(behind).await);
}
