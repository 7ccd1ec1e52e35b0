//! Signals to zklock, while it waits and while it holds.

use nix::sys::signal::Signal::{self, *};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};

use crate::harness::{Site, WORK, ZKLOCK, start};
use crate::support::{lock, until};

const ENDING: [Signal; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];

/// With every signal's default action, whatever the test runner was started with.
fn job(site: &Site, script: &str) -> crate::harness::Running {
    let words = ["--default-signal", ZKLOCK, "--session-timeout=10m", "run", "/a", "--", "sh", "-c", script];
    start(site.program("env").args(words))
}

#[tokio::test]
async fn a_waiter_withdraws_and_exits() {
    let site = Site::new().await;
    let guard = lock(&site.locker().await, "/a").await;
    for signal in ENDING {
        let job = job(&site, "touch ran");
        site.queue_of("/a", 2).await;
        job.signal(signal);
        job.end().await.is(128 + signal as i32, "");
        assert_eq!(site.queue("/a").await, [guard.node_path()], "{signal}");
    }
    let job = job(&site, "touch ran");
    site.queue_of("/a", 2).await;
    job.signal(SIGKILL);
    site.queue_of("/a", 1).await;
    assert!(!site.has("ran"));
}

#[tokio::test]
async fn a_holder_forwards_waits_and_then_releases() {
    for signal in ENDING.into_iter().chain([SIGUSR1]) {
        let site = Site::new().await;
        let traps = format!("trap 'echo >heard' {}; trap 'echo >again' USR2", signal as i32);
        let mut job = job(&site, &format!("exec 2>/dev/null; ulimit -c 0; {traps}; {WORK}; exit 7"));
        site.line("started").await;
        job.signal(signal);
        site.line("heard").await;
        // It handles signals in order, so it is done with the first when it has passed this one on.
        job.signal(SIGUSR2);
        site.line("again").await;
        assert!(job.is_running() && site.queue("/a").await.len() == 1, "{signal}");
        site.write("finish", "");
        job.end().await.is(7, "");
        assert!(site.queue("/a").await.is_empty(), "{signal}");
    }
}

#[tokio::test]
async fn a_command_that_dies_of_the_signal_gives_128_more() {
    let site = Site::new().await;
    let job = job(&site, "echo >started; exec sleep 100");
    site.line("started").await;
    job.signal(SIGTERM);
    job.end().await.is(143, "");
}

#[tokio::test]
async fn under_nohup_a_hangup_reaches_neither_waiter_nor_command() {
    let site = Site::new().await;
    let guard = lock(&site.locker().await, "/a").await;
    let job = start(site.program("nohup").args([ZKLOCK, "run", "/a", "--", "sh", "-c", "kill -HUP $$; echo alive"]));
    site.queue_of("/a", 2).await;
    job.signal(SIGHUP);
    // It handles signals in order, so a waiter that stops for this one has let the hangup pass.
    job.signal(SIGTSTP);
    let change = || waitpid(job.pid(), Some(WaitPidFlag::WUNTRACED | WaitPidFlag::WNOHANG)).unwrap();
    until("it to stop", async || matches!(change(), WaitStatus::Stopped(..))).await;
    job.signal(SIGCONT);
    site.queue_of("/a", 2).await;
    drop(guard);
    assert_eq!(job.end().await.is(0, ""), "alive\n");
}

#[tokio::test]
async fn a_parent_that_ignores_children_does_not_lose_the_exit_code() {
    let site = Site::new().await;
    let words = ["--ignore-signal=CHLD", ZKLOCK, "run", "/a", "--", "sh", "-c", "exit 4"];
    start(site.program("env").args(words)).end().await.is(4, "");
}

/// Whether the system still has a TSTP for the process.
#[cfg(target_os = "linux")]
fn has_pending_tstp(job: &crate::harness::Running) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{}/status", job.pid())).unwrap();
    let mask = status.lines().find_map(|line| line.strip_prefix("ShdPnd:")).unwrap();
    u64::from_str_radix(mask.trim(), 16).unwrap() & (1 << (SIGTSTP as i32 - 1)) != 0
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_cont_that_overtakes_a_tstp_leaves_neither_waiter_nor_holder_stopped() {
    for pause in [2, 20] {
        let site = Site::new().await;
        let guard = lock(&site.locker().await, "/a").await;
        let job = job(&site, &format!("exec 2>/dev/null; trap 'echo >heard' USR1; {WORK}; exit 0"));
        let interrupt = async || {
            job.signal(SIGTSTP);
            // A CONT discards a TSTP that has not been taken, and then there would be nothing to overtake.
            let taken = async {
                while has_pending_tstp(&job) {
                    tokio::task::yield_now().await;
                }
            };
            crate::support::soon(taken).await;
            tokio::time::sleep(std::time::Duration::from_millis(pause)).await;
            job.signal(SIGCONT);
        };
        let before = site.queue_of("/a", 2).await;
        interrupt().await;
        until("a new place", async || site.queue("/a").await.get(1).is_some_and(|node| *node != before[1])).await;
        drop(guard);
        site.line("started").await;
        interrupt().await;
        // This is passed on after the TSTP, and takes effect only if both processes run.
        job.signal(SIGUSR1);
        site.line("heard").await;
        site.write("finish", "");
        job.end().await.is(0, "");
    }
}

#[tokio::test]
async fn a_cont_reaches_the_stopped_children_of_a_command_that_does_not_stop() {
    let site = Site::new().await;
    let job = job(&site, &format!("trap '' TSTP; env --default-signal bash -c '{WORK}'"));
    let child = site.line("started").await;
    job.signal(SIGTSTP);
    // If that shell is just starting a `sleep`, it may be the `sleep` that stops.
    let stopped = async || {
        let children = std::fs::read_to_string(format!("/proc/{child}/task/{child}/children")).unwrap();
        let status = |pid| std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        children.split_whitespace().chain([&*child]).any(|pid| status(pid).contains("(stopped)"))
    };
    crate::support::until("the child to stop", stopped).await;
    job.signal(SIGCONT);
    site.write("finish", "");
    job.end().await.is(0, "");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn orphans_that_fall_to_us_are_reaped() {
    use std::os::unix::process::CommandExt;

    let site = Site::new().await;
    let mut command = site
        .job("run /a", &format!("(sh -c 'echo $$ >orphan; until [ -e go ]; do sleep 0.05; done' &); {WORK}; exit 3"));
    // SAFETY: it is one system call. Orphans then fall to this process, as to a container's first.
    unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_child_subreaper(true)?)) };
    let job = start(&mut command);
    let (orphan, _) = (site.line("orphan").await, site.line("started").await);
    let status = || std::fs::read_to_string(format!("/proc/{orphan}/status"));
    assert!(status().unwrap().contains(&format!("PPid:\t{}\n", job.pid())));
    site.write("go", "");
    crate::support::until("the orphan to be reaped", async || status().is_err()).await;
    site.write("finish", "");
    job.end().await.is(3, "");
}
