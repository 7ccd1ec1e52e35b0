//! Whatever becomes of zklock's own processes, the command is dead before the next holder starts.

use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP};
use nix::sys::signal::kill;

use crate::harness::{STUBBORN, Site, WORK, ZKLOCK, start};
use crate::loss::rival;
use crate::support::until;

/// Runs the rest in another process group.
const APART: &str = "timeout 1h";

/// The front is stopped first, so that neither process can react to the other's death.
#[tokio::test]
async fn killing_both_processes_kills_even_a_command_that_has_closed_its_descriptors() {
    let site = Site::new().await;
    site.write("stubborn", STUBBORN);
    let closing = r#"for fd in $(ls /proc/$$/fd); do eval "exec $fd>&-"; done; exec sh stubborn"#;
    let job = start(site.zklock("--session-timeout 5s run /a -- bash -c").arg(closing));
    site.line("started").await;
    let (rival, agent) = (rival(&site).await, job.agent());
    job.signal(SIGSTOP);
    kill(agent, SIGKILL).unwrap();
    job.signal(SIGKILL);
    rival.end().await.is(0, "");
}

#[tokio::test]
async fn a_stopped_agent_has_its_command_killed_whether_or_not_the_front_runs() {
    let case = async |words: &str, front_too: bool| {
        let site = Site::new().await;
        let job = site.holding(&format!("--session-timeout 5s {words}"), STUBBORN).await;
        let rival = start(&mut site.zklock(&format!("{words} -- flock -n alive true")));
        if front_too {
            job.signal(SIGSTOP);
        }
        kill(job.agent(), SIGSTOP).unwrap();
        rival.end().await.is(0, "");
        job.signal(SIGCONT);
        job.end().await.is(76, "stood still until its lease had ended");
    };
    tokio::join!(case("run /a", false), case("elect /a", true), case("controller --broker-id 1", true));
}

#[tokio::test]
async fn an_agent_that_is_continued_within_its_lease_costs_the_command_nothing() {
    let site = Site::new().await;
    let job = site.holding("--session-timeout 10m run /a", WORK).await;
    kill(job.agent(), SIGSTOP).unwrap();
    site.call("run --try /a -- true").await.is(75, "");
    kill(job.agent(), SIGCONT).unwrap();
    site.write("finish", "");
    job.end().await.is(0, "");
}

#[tokio::test]
async fn a_group_that_the_command_makes_ends_with_the_lock_and_a_daemon_does_not() {
    let site = Site::new().await;
    // `timeout` sends the group a second TERM, which could kill a `touch`.
    site.write("stubborn", &STUBBORN.replace("touch termed", ": >termed"));
    let daemon = "setsid flock daemon sh -c 'echo >up; while [ -e up ]; do sleep 0.05; done' &";
    let script = format!("{daemon} ({APART} sh stubborn &); until [ -e finish ]; do sleep 0.05; done");
    let job = site.holding("run --grace 1s /a", &script).await;
    site.line("up").await;
    let rival = rival(&site).await;
    site.write("finish", "");
    job.end().await.is(0, "");
    rival.end().await.is(0, "");
    assert!(site.has("termed"), "TERM comes before KILL");
    start(site.program("flock").args(["-n", "daemon", "true"])).end().await.is(1, "");
}

#[tokio::test]
async fn a_group_that_the_command_makes_dies_with_either_process() {
    let case = async |signal, of_agent: bool| {
        let site = Site::new().await;
        site.write("stubborn", STUBBORN);
        let job = site.holding("--session-timeout 8s run /a", &format!("{APART} sh stubborn; true")).await;
        let rival = rival(&site).await;
        if of_agent {
            // Each group has a pipe with two ends that signal.
            let armed = |file: std::fs::DirEntry| {
                let text = std::fs::read_to_string(file.path()).ok()?;
                let flags = text.lines().find_map(|line| line.strip_prefix("flags:"))?;
                (i32::from_str_radix(flags.trim(), 8).unwrap() & nix::libc::O_ASYNC != 0).then_some(())
            };
            let files = || std::fs::read_dir(format!("/proc/{}/fdinfo", job.agent())).unwrap().flatten();
            until("the agent to find the group", async || files().filter_map(armed).count() == 4).await;
        }
        kill(if of_agent { job.agent() } else { job.pid() }, signal).unwrap();
        rival.end().await.is(0, "");
    };
    tokio::join!(case(SIGKILL, false), case(SIGKILL, true), case(SIGSTOP, true));
}

#[tokio::test]
async fn a_nested_runs_command_ends_with_the_outer_lock_and_the_inner_lock_is_released() {
    let site = Site::new().await;
    let words = format!("run --grace 200ms /a -- {ZKLOCK} --session-timeout 10m run --grace 2m /b");
    let job = site.holding(&words, STUBBORN).await;
    let rival = rival(&site).await;
    job.signal(SIGKILL);
    rival.end().await.is(0, "");
    site.queue_of("/b", 0).await;
}

#[tokio::test]
async fn the_orphan_of_a_process_that_is_older_than_the_job_is_spared() {
    let site = Site::new().await;
    let helper = "timeout 60 sh -c 'echo >orphaned; until [ -e over ]; do sleep 0.05; done; echo >survived'";
    let sidecar = format!("(until [ -e started ]; do sleep 0.05; done; ({helper} &); echo >left) >/dev/null 2>&1 &");
    let job = "echo >started; until [ -e orphaned ] && [ -e left ]; do sleep 0.05; done";
    let script = format!("{sidecar} exec {ZKLOCK} run /a -- sh -c '{job}'");
    start(site.program("sh").args(["-c", &script])).end().await.is(0, "");
    site.write("over", "");
    site.line("survived").await;
}
