//! The command never outlasts its lock.

use nix::sys::signal::{Signal, kill};
use zklock_testcontainers::{self as kit, Cut};

use crate::harness::{Running, STUBBORN, Site, WORK, start};
use crate::support::{Proxy, until};

async fn behind_proxy(site: &Site, flags: &str, script: &str) -> (Running, Proxy) {
    let proxy = site.server.proxy();
    (site.holding(&format!("--connect {}{} {flags}", proxy.connect_string(), site.root), script).await, proxy)
}

/// Exits with 0 only if no process of `STUBBORN` is left when it starts.
pub(crate) async fn rival(site: &Site) -> Running {
    let rival = start(&mut site.zklock("run /a -- flock -n alive true"));
    site.queue_of("/a", 2).await;
    assert!(site.alive());
    rival
}

#[tokio::test]
async fn on_a_silent_link_the_whole_group_is_dead_before_a_rival_starts() {
    let site = Site::new().await;
    let (job, proxy) = behind_proxy(&site, "--session-timeout 8s run /a", STUBBORN).await;
    let rival = rival(&site).await;
    proxy.cut(Cut::Silence);
    rival.end().await.is(0, "");
    job.end().await.is(76, "no server confirmed its lease in time; the command was stopped");
    assert!(site.has("termed"), "TERM comes before KILL");
}

/// As with a headless service in Kubernetes. A member that is out of the quorum accepts, and hangs up.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_job_moves_between_the_addresses_of_one_name() {
    let site = Site::new().await;
    let first = site.server.proxy();
    let port = first.addr().port();
    let others = [2, 3].map(|last| kit::Proxy::start_on(([127, 0, 0, last], port).into(), site.server.addr()).unwrap());
    let members = [&*first, &others[0], &others[1]];
    others.iter().for_each(|member| member.cut(Cut::Close));
    site.write("hosts", "127.0.0.1 zk.test\n127.0.0.2 zk.test\n127.0.0.3 zk.test\n");
    let mut command = site.job(&format!("--connect zk.test:{port}{} run /a", site.root), WORK);
    command.env("LD_PRELOAD", "libnss_wrapper.so").env("NSS_WRAPPER_HOSTS", site.dir.path().join("hosts"));
    let mut job = start(&mut command);
    until("the job", async || site.has("started") || !job.is_running()).await;
    assert!(job.is_running(), "`make test` installs libnss-wrapper: {:?}", job.end().await);

    for pair in members.windows(2) {
        pair[1].heal();
        pair[0].cut(Cut::Close);
        until("a watch through the next", async || pair[1].requests().iter().any(|sent| sent.watch)).await;
    }
    site.write("finish", "");
    job.end().await.is(0, "");
}

#[tokio::test]
async fn a_stopped_zklock_still_has_its_command_killed_in_time() {
    let site = Site::new().await;
    let (job, proxy) = behind_proxy(&site, "--session-timeout 8s run /a", STUBBORN).await;
    let rival = rival(&site).await;
    job.signal(Signal::SIGSTOP);
    proxy.cut(Cut::Silence);
    rival.end().await.is(0, "");
    job.signal(Signal::SIGCONT);
    job.end().await.is(76, "is lost");
}

#[tokio::test]
async fn a_command_outlasts_many_leases_and_a_reconnect_with_the_longest_grace() {
    let site = Site::new().await;
    let (job, proxy) = behind_proxy(&site, "--session-timeout 8s run --grace 2s /a", WORK).await;
    proxy.clear();
    proxy.cut(Cut::Reset);
    proxy.heal();
    until("the reconnect", async || proxy.connections() > 0).await;
    tokio::time::sleep(std::time::Duration::from_secs(9)).await;
    site.write("finish", "");
    job.end().await.is(0, "");
}

/// A short lease at the start would be taken for slow servers, and shorten the grace. At this session timeout, the
/// waiter's first heartbeat would come after 7.5 s.
#[tokio::test]
async fn a_lease_that_has_aged_in_the_queue_is_renewed_before_the_command_starts() {
    let site = Site::new().await;
    let (holder, proxy) = (site.holding("run /a", WORK).await, site.server.proxy());
    let words = format!("--connect {}{} --session-timeout 1m run /a -- true", proxy.connect_string(), site.root);
    let waiter = start(&mut site.zklock(&words));
    site.queue_of("/a", 2).await;
    until("its watch", async || proxy.requests().iter().any(|sent| sent.watch)).await;
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    proxy.clear();
    site.write("finish", "");
    holder.end().await.is(0, "");
    waiter.end().await.is(0, "");
    assert!(proxy.requests().iter().any(|sent| sent.op == kit::Op::Multi), "{:?}", proxy.requests());
}

#[tokio::test]
async fn a_deleted_node_or_an_expired_session_stops_the_command() {
    for expire in [false, true] {
        let site = Site::new().await;
        let (job, proxy) = behind_proxy(&site, "run --grace 1s /a", STUBBORN).await;
        if expire {
            proxy.expire_sessions().unwrap();
        } else {
            site.delete(&site.queue("/a").await[0]).await;
        }
        job.end().await.is(76, "the command was stopped");
        assert!(site.has("termed") && !site.alive());
    }
}

#[tokio::test]
async fn killing_zklock_leaves_no_command_running_and_frees_the_lock() {
    let site = Site::new().await;
    let job = site.holding("--session-timeout 10m run --grace 200ms /a", STUBBORN).await;
    let rival = rival(&site).await;
    job.signal(Signal::SIGKILL);
    rival.end().await.is(0, "");
}

#[tokio::test]
async fn killing_the_agent_leaves_no_command_running() {
    let site = Site::new().await;
    let job = site.holding("run /a", STUBBORN).await;
    kill(job.agent(), Signal::SIGKILL).unwrap();
    job.end().await.is(76, "was killed");
    until("the group to die", async || !site.alive()).await;
}

#[tokio::test]
async fn an_unconfirmed_release_is_reported_and_keeps_the_commands_code() {
    let site = Site::new().await;
    let (job, proxy) =
        behind_proxy(&site, "--session-timeout 60s --connect-timeout 4s run /a", &format!("{WORK}; exit 5")).await;
    proxy.cut(Cut::Silence);
    site.write("finish", "");
    job.end().await.is(5, "no server confirmed the release");
}
