//! What is particular to a majority of five Redis servers.

use std::time::Duration;

use redis::AsyncCommands;
use zklock::Error;
use zklock::store::{Mutex, Store};

use crate::daemon::{Daemon, Port};
use crate::redis::raw;
use crate::site::{Kind, Site, addrs, redis_url};
use crate::support::relay::Relay;
use crate::support::{QUIET, SHORT, soon, until};

conformance!(Redlock);

fn five() -> (Vec<Daemon>, Site) {
    let servers: Vec<_> = (0..5).map(|_| Daemon::redis("")).collect();
    let site = Site { kind: Kind::Redlock, addrs: addrs(&servers), path: "job".into() };
    (servers, site)
}

/// The site as a client sees it that reaches only some of the servers.
fn partly(site: &Site, reached: [usize; 3], closed: &[Port; 5]) -> Site {
    let addrs = (0..5).map(|n| if reached.contains(&n) { site.addrs[n] } else { closed[n].addr }).collect();
    Site { kind: Kind::Redlock, addrs, path: site.path.clone() }
}

async fn has_key(server: &Daemon) -> bool {
    raw(server.addr).await.exists("zklock:job").await.unwrap()
}

#[tokio::test]
async fn one_of_a_holders_three_restarts_empty_and_nobody_else_gets_in() {
    let ((mut servers, site), closed) = (five(), [(); 5].map(|()| Port::reserve()));
    let cautious = |site: &Site| -> Mutex {
        let urls = site.addrs.iter().copied().map(redis_url);
        Store::builder().ttl(SHORT).redlock(urls).unwrap().mutex("job").unwrap()
    };
    // This waits out the restart delay of the three that will be free.
    soon(cautious(&partly(&site, [2, 3, 4], &closed)).lock()).await.unwrap().unlock().await.unwrap();
    let guard = partly(&site, [0, 1, 2], &closed).client(QUIET).await.lock().await;
    servers[2].kill();
    servers[2].start();

    assert_err!(cautious(&site).try_lock().await, Error::Busy { .. });
    guard.check().unwrap();
    for server in &servers[2..] {
        until("the failed attempt to be undone", async || !has_key(server).await).await;
    }
    // The delay is what kept it out: a client without one does get in.
    assert!(site.client(QUIET).await.mutex.try_lock().await.unwrap().token() > guard.token());
}

#[tokio::test]
async fn a_token_from_one_servers_fast_clock_is_known_to_every_later_majority() {
    let ((servers, site), closed) = (five(), [(); 5].map(|()| Port::reserve()));
    let mut last = 8_000_000_000_000_000;
    raw(servers[0].addr).await.set::<_, _, ()>("zklock-token", last).await.unwrap();
    for reached in [[0, 1, 2], [2, 3, 4], [0, 1, 3], [1, 2, 4]] {
        let guard = partly(&site, reached, &closed).client(QUIET).await.lock().await;
        assert!(guard.token().get() > last);
        last = guard.token().get();
        guard.unlock().await.unwrap();
    }
}

#[tokio::test]
async fn two_silent_servers_cost_nothing_and_three_are_unreachable() {
    let mut site = Site::new(Kind::Redlock).await;
    let (two, third) = (Relay::to(&site.addrs[..2]), Relay::to(&site.addrs[2..3]));
    site.addrs.splice(..3, two.addrs.iter().chain(&third.addrs).copied());
    two.silence();
    let client = site.client(QUIET).await;
    let guard = client.lock().await;
    assert_err!(soon(site.client(QUIET).await.mutex.try_lock()).await, Error::Busy { .. });
    guard.unlock().await.unwrap();
    third.silence();
    assert_err!(client.mutex.lock_timeout(Duration::from_millis(300)).await, Error::Unreachable { .. });
}

#[tokio::test]
async fn a_hold_outlives_a_rolling_restart() {
    let (mut servers, site) = five();
    let guard = site.client(SHORT).await.lock().await;
    for server in &mut servers[..3] {
        server.kill();
        server.start();
        until("the key to come back", async || guard.check().is_err() || has_key(server).await).await;
    }
    guard.unlock().await.unwrap();
}

#[test]
fn too_few_servers_one_named_twice_and_partial_tls_are_refused() {
    let ports = [Port::reserve(), Port::reserve()];
    let [a, b] = [0, 1].map(|n| redis_url(ports[n].addr));
    let mixed = Store::builder().redlock(["rediss://127.0.0.1:1", "127.0.0.1:2", "127.0.0.1:3"]);
    assert_err!(mixed, Error::InvalidInput { cause, .. } if cause.contains("TLS"));
    assert_err!(Store::builder().redlock([&a, &b]), Error::InvalidInput { .. });
    assert_err!(Store::builder().redlock([&a, &b, &format!("{a}/1")]), Error::InvalidInput { .. });
}
