//! `zklock run` and `elect` on every store with servers.

use std::net::SocketAddr;
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use zklock::Error;

use crate::harness::{self, STUBBORN, WORK, ZKLOCK, start};
use crate::site::{Kind, Site, kubeconfig, redis_url};
use crate::support::relay::Relay;
use crate::support::{NORMAL, granted, until};

/// `words` are split at spaces, and the site's path follows them.
pub(crate) fn job(home: &harness::Site, site: &Site, addrs: &[SocketAddr], words: &str, script: &str) -> Command {
    let mut command = home.job(&format!("{words} {}", site.path), script);
    let url = match site.kind {
        Kind::Etcd => format!("etcd://{}", addrs[0]),
        Kind::Redis | Kind::Redlock => Vec::from_iter(addrs.iter().copied().map(redis_url)).join(","),
        Kind::Postgres => {
            command.env("ZKLOCK_LOGIN", "postgres:secret");
            format!("postgres://{}/postgres", addrs[0])
        }
        Kind::Kubernetes => {
            command.env("KUBECONFIG", kubeconfig(addrs[0], "admin"));
            "kubernetes://default".into()
        }
        Kind::Consul => format!("consul://{}", addrs[0]),
        Kind::ZooKeeper | Kind::Local => panic!("not for {:?}", site.kind),
    };
    command.env("ZKLOCK_CONNECT", url);
    command
}

pub(crate) async fn the_command_shares_the_lock_and_passes_on_the_token(kind: Kind) {
    let (site, home) = (Site::new(kind).await, harness::Site::new().await);
    let (client, run) =
        (site.client(NORMAL).await, |words, script| start(&mut job(&home, &site, &site.addrs, words, script)));
    let guard = client.lock().await;
    let (relay, script) = (Relay::to(&site.addrs), format!("echo $ZKLOCK_TOKEN >token; {WORK}; exit 3"));
    let leader = start(&mut job(&home, &site, &relay.addrs, "elect", &script));
    until("the candidate's first answer", async || relay.round_trips() >= 2).await;
    // These begin later and have more to do, so the candidate has had its verdict when they have had theirs.
    run("run --try", "true").end().await.is(75, "");
    run("run --wait 3s --connect-timeout 2s", "true").end().await.is(75, "busy");
    assert!(!home.has("token"));

    let first = guard.token().get();
    guard.unlock().await.unwrap();
    assert!(home.line("token").await.parse::<i64>().unwrap() > first);
    assert_err!(client.mutex.try_lock().await, Error::Busy { .. });
    home.write("finish", "");
    leader.end().await.is(3, "");
    // Without a release, this would take a whole TTL.
    client.mutex.lock_timeout(NORMAL / 2).await.unwrap().check().unwrap();
}

pub(crate) async fn the_command_stops_its_job_when_the_link_goes_silent(kind: Kind) {
    let (site, home) = (Site::new(kind).await, harness::Site::new().await);
    let relay = Relay::to(&site.addrs);
    let running = start(&mut job(&home, &site, &relay.addrs, "run --session-timeout 5", STUBBORN));
    home.line("started").await;
    let waiter = site.client(NORMAL).await.waiter();
    relay.silence();
    let _successor = granted(waiter).await;
    assert!(home.has("termed") && !home.alive());
    running.end().await.is(76, "the command was stopped");
    start(&mut job(&home, &site, &relay.addrs, "run --wait 1h --connect-timeout 1", "true"))
        .end()
        .await
        .is(69, &site.path);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_stopped_agent_has_its_job_killed_before_the_ttl_ends() {
    let (site, home) = (Site::new(Kind::Redis).await, harness::Site::new().await);
    let running = start(&mut job(&home, &site, &site.addrs, "run --session-timeout 5", STUBBORN));
    home.line("started").await;
    let waiter = site.client(NORMAL).await.waiter();
    kill(running.agent(), Signal::SIGSTOP).unwrap();
    let _successor = granted(waiter).await;
    assert!(!home.alive());
    running.end().await.is(76, "stood still");
}

#[tokio::test]
async fn a_nested_run_is_refused_only_while_its_outer_run_holds_that_lock() {
    let (site, home) = (Site::new(Kind::Redis).await, harness::Site::new().await);
    let (path, run) = (&site.path, |script: &str| start(&mut job(&home, &site, &site.addrs, "run", script)));
    run(&format!("{ZKLOCK} run {path}-2 -- {ZKLOCK} elect {path} -- true")).end().await.is(78, "nested in it");
    let elsewhere = format!("redis://{}/1", site.addrs[0]);
    run(&format!("export -p >outer; {ZKLOCK} --connect {elsewhere} run {path} -- true")).end().await.is(0, "");

    let client = site.client(NORMAL).await;
    let guard = client.lock().await;
    let mut stale = start(home.program("sh").args(["-c", &format!(". ./outer; exec {ZKLOCK} run {path} -- true")]));
    // A waiter subscribes to the lock's key.
    let mut redis = redis::Client::open(redis_url(site.addrs[0])).unwrap().get_connection().unwrap();
    let mut waiters = || redis::cmd("PUBSUB").arg("NUMSUB").arg(guard.node_path()).query::<(String, usize)>(&mut redis);
    until("it to wait", async || waiters().unwrap().1 > 0 || !stale.is_running()).await;
    guard.unlock().await.unwrap();
    stale.end().await.is(0, "");
}

#[tokio::test]
async fn a_login_in_the_url_wins_over_the_variable_and_a_refusal_names_stray_white_space() {
    let (site, home) = (Site::new(Kind::Postgres).await, harness::Site::new().await);
    for (in_url, variable, code, message) in [
        ("postgres:secret@", "outer:hunter2", 0, ""),
        ("postgres@", "postgres:secret", 0, ""),
        ("", "postgres:secret ", 77, "in ZKLOCK_LOGIN, the password ends in white space"),
    ] {
        let mut command = job(&home, &site, &site.addrs, "run", "true");
        command.env("ZKLOCK_CONNECT", format!("postgres://{in_url}{}/postgres", site.addrs[0]));
        let outcome = start(command.env("ZKLOCK_LOGIN", variable)).end().await;
        assert!(!outcome.err.contains("secret"), "{outcome:?}");
        outcome.is(code, message);
    }
    home.write(
        "services",
        &format!("[inner]\nhost=127.0.0.1\nport={}\nuser=postgres\npassword=secret\n", site.addrs[0].port()),
    );
    let mut command = job(&home, &site, &site.addrs, "run", "true");
    command.envs([("ZKLOCK_CONNECT", "postgres://?service=inner"), ("PGSERVICEFILE", "services")]);
    start(command.env("ZKLOCK_LOGIN", "outer:hunter2")).end().await.is(0, "");
}
