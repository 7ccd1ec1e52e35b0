//! These tests mostly wait, so `make test` runs them beside the others. It picks them by this module's name.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::sleep;
use zklock::{Builder, Error, Locker};
use zklock_testcontainers::{Proxy, ZooKeeper};

use crate::crossing::Crossing;
use crate::rig;
use crate::support::relay::Relay;
use crate::support::*;

const SLOW: Duration = Duration::from_millis(1500);
const TOO_SLOW: Duration = Duration::from_secs(5);
/// Each of two newcomers begins up to three handshakes before the first is answered. Each locker may move once.
const HANDSHAKES: usize = 12;

/// Longer than two session timeouts.
fn span() -> Duration {
    Duration::from_secs(std::env::var("ZKLOCK_SLOW_SECONDS").map_or(45, |seconds| seconds.parse().unwrap()))
}

fn addresses(proxies: &[Proxy]) -> String {
    Vec::from_iter(proxies.iter().map(Proxy::connect_string)).join(",")
}

fn connections(proxies: &[Proxy]) -> usize {
    proxies.iter().map(Proxy::connections).sum()
}

/// `zklock run`, with a job that lasts until its input is closed.
struct Job(std::process::Child);

impl Job {
    async fn start(servers: &str, path: &str, configure: &impl Fn(&mut Command)) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_zklock"));
        configure(command.env_clear());
        command.args(["--connect", servers, "run", path, "--", "/bin/sh", "-c", ": >started; read -r _ || :"]);
        command.current_dir(&dir).stdin(Stdio::piped());
        let job = Self(command.spawn().unwrap());
        until("the job to start", async || dir.path().join("started").exists()).await;
        job
    }

    async fn finish(mut self) {
        assert_eq!(self.0.try_wait().unwrap(), None, "the job was stopped");
        self.0.stdin.take();
        assert!(until_some("the job to end", async || self.0.try_wait().unwrap()).await.success());
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.0.kill();
    }
}

/// Clients come before and after `slow_down`, and hold, wait and take turns for the whole span.
async fn everything_works(
    servers: &str,
    builder: Builder,
    configure_job: impl Fn(&mut Command),
    slow_down: impl Fn(),
    connections: impl Fn() -> usize,
) {
    let connect = async || builder.clone().connect(servers).await.unwrap();
    let (old, busy, idle) = (connect().await, connect().await, connect().await);
    let (held, early_job) = (lock(&old, "/held").await, Job::start(servers, "/early", &configure_job).await);
    drop(lock(&old, "/turns").await);
    let (me, mut trees) = (busy.presence("/workers/busy", "").await.unwrap(), old.observe_tree("/workers").unwrap());
    // Until the leases no longer rest on their handshakes.
    sleep(NORMAL / 2).await;
    slow_down();
    let before = connections();

    let newcomer = async {
        let (locker, job) = tokio::join!(connect(), Job::start(servers, "/late", &configure_job));
        let guard = soon(locker.mutex("/new/path").unwrap().try_lock()).await.unwrap();
        let settled = connections();
        assert!(settled - before <= HANDSHAKES, "{} connections", settled - before);
        sleep(span()).await;
        guard.unlock().await.unwrap();
        assert_eq!(connections(), settled, "it still reconnects");
        job.finish().await;
    };
    let take_turns = async |locker| {
        let start = Instant::now();
        while start.elapsed() < span() {
            slowly(async { lock(locker, "/turns").await.unlock().await.unwrap() }).await;
        }
    };
    let long_idle = async {
        sleep(NORMAL * 3 / 2).await;
        let guard = lock(&idle, "/idle").await;
        sleep(span() - NORMAL).await;
        guard.unlock().await.unwrap();
    };
    let service = async {
        let mut names = busy.observe_children("/workers").unwrap();
        let _late = soon(old.presence_sequential("/workers/", "")).await.unwrap();
        me.set("slow").await.unwrap();
        next_where(&mut trees, |tree| tree.len() == 3 && tree.get("/workers/busy") == Some(b"slow")).await;
        assert_eq!(next(&mut names).await.len(), 2);
    };
    tokio::join!(newcomer, take_turns(&old), take_turns(&busy), long_idle, service, lasts_the_span(&held));
    held.unlock().await.unwrap();
    early_job.finish().await;
}

/// Fails unless `work` has had to wait for a slow answer.
async fn slowly(work: impl Future<Output = ()>) {
    let start = Instant::now();
    work.await;
    assert!(start.elapsed() >= SLOW, "nothing was slow");
}

async fn lasts_the_span(hold: &zklock::Hold) {
    assert!(tokio::time::timeout(span(), hold.lost()).await.is_err(), "{hold:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_disk_only_sets_the_pace() {
    let server = ZooKeeper::builder().controlled_disk().start().unwrap();
    let proxy = server.proxy().unwrap();
    let slow_down = || server.slow_disk(SLOW).unwrap();
    everything_works(&proxy.connect_string(), Locker::builder(), |_| {}, slow_down, || proxy.connections()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_link_only_sets_the_pace() {
    let server = ZooKeeper::start().unwrap();
    let proxy = server.proxy().unwrap();
    everything_works(
        &(proxy.connect_string() + "/shop"),
        Locker::builder(),
        |_| {},
        || proxy.delay(SLOW),
        || proxy.connections(),
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn slow_disks_or_links_only_set_the_pace_of_an_ensemble() {
    let case = async |disks: bool| {
        let ensemble =
            tokio::task::spawn_blocking(|| ZooKeeper::builder().controlled_disk().start_ensemble(3).unwrap());
        let ensemble = ensemble.await.unwrap();
        let proxies = [0, 1, 2].map(|member| ensemble.proxy(member).unwrap());
        let slow_down = || match disks {
            true => (0..3).for_each(|member| ensemble.slow_disk(member, SLOW).unwrap()),
            false => proxies.iter().for_each(|proxy| proxy.delay(SLOW)),
        };
        everything_works(&addresses(&proxies), Locker::builder(), |_| {}, slow_down, || connections(&proxies)).await;
    };
    tokio::join!(case(true), case(false));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_disk_or_link_only_sets_the_pace_with_tls_and_sasl() {
    let case = async |disk: bool| {
        let server = rig::secured("TLSv1.3").tick_time(NORMAL / 10).controlled_disk();
        let server = server.property("zookeeper.sessionRequireClientSASLAuth", true);
        let server = tokio::task::spawn_blocking(move || server.start().unwrap()).await.unwrap();
        let relay = Relay::to(&[server.secure_addr().unwrap()]);
        let file = |name| rig::file(name).display().to_string();
        let environment = [
            ("ZKLOCK_TLS_CA", file("ca.pem")),
            ("ZKLOCK_TLS_CERT", file("ann.pem")),
            ("ZKLOCK_TLS_KEY", file("ann.key")),
            ("ZKLOCK_SASL", "ann:hunter2".into()),
        ];
        let configure_job = |job: &mut Command| {
            job.envs(environment.clone());
        };
        let builder = Locker::builder().tls(rig::tls_as("ann")).sasl("ann", "hunter2");
        // A server that has just started takes long over its first login, which is not the slowness that is meant.
        builder.clone().connect_timeout(DEADLINE).connect(&relay.connect_string()).await.unwrap().close().await;
        if !disk {
            let counted = Relay::to(&[server.secure_addr().unwrap()]);
            counted.delay(SLOW);
            let _locker = builder.clone().connect(&counted.connect_string()).await.unwrap();
            assert_eq!(counted.round_trips(), 5);
        }
        let slow_down = || if disk { server.slow_disk(SLOW).unwrap() } else { relay.delay(SLOW) };
        everything_works(&relay.connect_string(), builder, configure_job, slow_down, || relay.connections()).await;
    };
    tokio::join!(case(true), case(false));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_login_whose_replies_cross_fits_the_default_connect_timeout() {
    let crossing = Crossing::with_tls(rig::SERVER.addr()).await;
    let relay = Relay::to(&[crossing.addr]);
    let builder = Locker::builder().tls(rig::tls_as("ann")).sasl("ann", "hunter2");
    // A server that has just started takes long over its first login, which is not the slowness that is meant.
    rig::patient().sasl("ann", "hunter2").connect(&rig::SERVER.connect_string()).await.unwrap().close().await;
    relay.delay(SLOW);
    let _locker = builder.connect(&relay.connect_string()).await.unwrap();
    assert!(crossing.crossed() > 0);
    assert_eq!(relay.round_trips(), 5);
    // Up to three handshakes begin before the first is over.
    assert!(relay.connections() <= 3, "{} connections", relay.connections());
}

#[tokio::test(flavor = "multi_thread")]
async fn sessions_and_places_outlast_answers_that_are_too_slow_for_a_lease() {
    let case = async |disk: bool| {
        let server = tokio::task::spawn_blocking(|| ZooKeeper::builder().controlled_disk().start().unwrap());
        let server = server.await.unwrap();
        let world = World::on(&server).await;
        let clients = join_all((0..3).map(|_| world.proxied(NORMAL))).await;
        let holder = lock(&clients[0].0, "/a").await;
        let waiters = [world.waiter(&clients[1].0, "/a").await, world.waiter(&clients[2].0, "/a").await];
        let (queue, sessions) =
            (world.queue("/a").await, || Vec::from_iter(clients.iter().map(|(locker, _)| locker.session_id())));
        let before = sessions();
        let set_pace = |pace| match disk {
            true => server.slow_disk(pace).unwrap(),
            false => clients.iter().for_each(|(_, proxy)| proxy.delay(pace)),
        };
        clients.iter().for_each(|(_, proxy)| proxy.clear());
        set_pace(TOO_SLOW);
        // Until every lease has run out, tries are short, since the server might be a dead one behind a load balancer.
        sleep(NORMAL / 2).await;
        let hurried = Vec::from_iter(clients.iter().map(|(_, proxy)| proxy.connections()));
        sleep(span() + NORMAL / 2).await;
        for ((_, proxy), hurried) in clients.iter().zip(hurried) {
            let (later, requests) = (proxy.connections() - hurried, proxy.requests().len());
            println!("{hurried} connections in a hurry, {later} later, and {requests} requests");
            assert!(
                hurried <= 10 && later <= 5 && requests < 2 * (span() + NORMAL).as_secs() as usize,
                "{:?}",
                proxy.requests()
            );
        }
        set_pace(Duration::ZERO);

        assert_err!(holder.unlock().await, Error::Lost { .. });
        for (waiter, node) in waiters.into_iter().zip(&queue[1..]) {
            assert_eq!(granted(waiter).await.node_path(), node);
        }
        assert_eq!(sessions(), before);
    };
    tokio::join!(case(true), case(false));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_waiter_on_a_slow_link_keeps_its_place_across_a_reconnect() {
    let world = World::new().await;
    let holder = lock(&world.locker().await, "/a").await;
    let (locker, proxy) = world.proxied(NORMAL).await;
    proxy.delay(SLOW);
    let waiter = world.waiter(&locker, "/a").await;
    let node = world.queue("/a").await.remove(1);
    world.until_watched(&node).await;
    proxy.clear();
    slowly(reconnect(&locker, &proxy)).await;
    drop(holder);
    let guard = granted(waiter).await;
    assert_eq!(guard.node_path(), node);
    lasts_the_span(&guard).await;
    assert!(proxy.connections() < 6, "{}", proxy.connections());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_holder_outlasts_a_reconnect_over_a_link_that_has_just_turned_slow() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(NORMAL).await;
    let guard = lock(&locker, "/a").await;
    proxy.delay(SLOW);
    slowly(reconnect(&locker, &proxy)).await;
    assert!(tokio::time::timeout(NORMAL, guard.lost()).await.is_err(), "{guard:?}");
}
