//! A locker follows `reconfig`, and is wary of the addresses that it learns in that way.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use tokio::net::TcpSocket;
use zklock::{Builder, Error, Locker, LockerState, SessionEvent};
use zklock_testcontainers::{Backend, Cut, Op, Proxy, ZooKeeper};
use zookeeper_client as zk;

use crate::support::*;
use crate::{connect, start};

fn reconfigurable() -> zklock_testcontainers::Builder {
    let builder = ZooKeeper::builder().backend(Backend::Local).config("reconfigEnabled", true);
    // The digest of `super:test`.
    builder.property("zookeeper.DigestAuthenticationProvider.superDigest", "super:D/InIHSb7yEEbrWz8b9l71RjZJU=")
}

async fn operator(server: SocketAddr) -> zk::Client {
    let connector = || zk::Client::connector().with_session_timeout(NORMAL).with_auth("digest", b"super:test");
    until_some("a server that serves", async || connector().connect(&server.to_string()).await.ok()).await
}

/// Adds the members whose lines are `joining`, and removes those whose ids are `leaving`. Both are safe to repeat.
async fn reconfig(server: SocketAddr, joining: &[&str], leaving: &[&str]) {
    until("a reconfig", async || {
        let (joinings, leavings) = (joining.iter().copied(), leaving.iter().copied());
        let update = zk::EnsembleUpdate::Incremental { joinings, leavings };
        operator(server).await.update_ensemble(update, None).await.is_ok()
    })
    .await;
}

/// A quorum of one. It can announce any address, as that of an observer which never starts.
struct Solo {
    server: ZooKeeper,
    /// They keep the ports in the configuration from other programs.
    ports: Vec<TcpSocket>,
}

impl Solo {
    fn start(builder: zklock_testcontainers::Builder) -> Self {
        let mut ports = Vec::new();
        let builder = builder.config("standaloneEnabled", false).config("server.1", Self::peer(&mut ports));
        Self { server: builder.start().unwrap(), ports }
    }

    fn peer(ports: &mut Vec<TcpSocket>) -> String {
        let [quorum, election] = [(); 2].map(|()| {
            let socket = TcpSocket::new_v4().unwrap();
            socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
            socket.set_reuseaddr(true).unwrap();
            ports.push(socket);
            ports.last().unwrap().local_addr().unwrap().port()
        });
        format!("127.0.0.1:{quorum}:{election}")
    }

    fn proxy(&self) -> Proxy {
        self.server.proxy().unwrap()
    }

    /// The member's id is its port, and its client address a wildcard, as in most configurations.
    async fn announce(&mut self, address: SocketAddr) {
        let line = format!("server.{0}={1}:observer;{0}", address.port(), Self::peer(&mut self.ports));
        reconfig(self.server.addr(), &[&line], &[]).await;
    }
}

/// Returns once the locker has taken in the present configuration. The first read comes behind the event of a change,
/// and the second behind the read that follows from that.
async fn catch_up(locker: &Locker) {
    for _ in 0..2 {
        soon(locker.read("/")).await.unwrap();
    }
}

async fn locker_through(given: &Proxy, builder: Builder) -> Locker {
    let locker = builder.connect_timeout(DEADLINE).connect(&(given.connect_string() + "/shop")).await.unwrap();
    catch_up(&locker).await;
    locker
}

async fn move_from(proxy: &Proxy, locker: &Locker) {
    let mut events = locker.events();
    proxy.cut(Cut::Reset);
    assert_eq!(next_event(&mut events).await, SessionEvent::Disconnected);
    assert_eq!(next_event(&mut events).await, SessionEvent::Reconnected);
}

async fn next_event(events: &mut zklock::Updates<SessionEvent>) -> SessionEvent {
    soon(futures_util::StreamExt::next(events)).await.unwrap()
}

/// Waits until the locker has come back to `proxy` often enough to have been round all its servers.
async fn rounds_over(proxy: &Proxy) {
    proxy.clear();
    until("a few rounds", async || proxy.connections() > 4).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hold_outlasts_every_server_of_the_connect_string() {
    let ensemble = start(&reconfigurable(), 5);
    assert!(ensemble.isolate(0).is_err() && ensemble.stall(0, 1).is_err());
    let address = |member| ensemble.addr(member).unwrap();
    let configuration = String::from_utf8(operator(address(0)).await.get_config().await.unwrap().0).unwrap();
    let line = |id: usize| configuration.lines().find(|line| line.starts_with(&format!("server.{id}="))).unwrap();
    reconfig(address(0), &[], &["3", "4", "5"]).await;
    let locker = connect(&format!("{},{}/shop", address(0), address(1)), NORMAL * 2).await;
    catch_up(&locker).await;
    assert_eq!([0, 1].map(|member| ensemble.counts(member).unwrap().watches), [0; 2]);
    let (guard, session) = (lock(&locker, "/a").await, locker.session_id());
    for (old, new) in [(1, [line(3)].as_slice()), (2, &[line(4), line(5)])] {
        reconfig(address(1), new, &[]).await;
        catch_up(&locker).await;
        reconfig(address(2), &[], &[&old.to_string()]).await;
        ensemble.kill(old - 1).unwrap();
    }
    drop(lock(&locker, "/b").await);
    assert_eq!((guard.check(), locker.session_id()), (Ok(()), session));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cut_proxy_stays_cut_unless_a_server_has_joined_and_the_given_ones_come_first() {
    let mut solo = Solo::start(reconfigurable());
    let (given, founder, joiners) = (solo.proxy(), solo.proxy(), [solo.proxy(), solo.proxy()]);
    solo.announce(founder.addr()).await;
    let locker = locker_through(&given, Locker::builder()).await;
    let stays_cut = async || {
        joiners.iter().for_each(Proxy::clear);
        while_cut_off_at(&given, &locker, rounds_over(&given)).await;
        assert_eq!([&founder, &joiners[0], &joiners[1]].map(Proxy::connections), [0; 3]);
    };
    stays_cut().await;

    for joiner in &joiners {
        solo.announce(joiner.addr()).await;
    }
    catch_up(&locker).await;
    move_from(&given, &locker).await;
    given.heal();
    let used = joiners.iter().position(|joiner| !joiner.sessions().is_empty()).unwrap();
    joiners.iter().for_each(Proxy::clear);
    move_from(&joiners[used], &locker).await;
    assert_eq!(joiners[1 - used].connections(), 0);

    let ids = joiners.each_ref().map(|joiner| joiner.addr().port().to_string());
    reconfig(solo.server.addr(), &[], &[&ids[0], &ids[1]]).await;
    catch_up(&locker).await;
    stays_cut().await;
    assert_eq!(solo.server.watched_paths().unwrap(), ["/zookeeper/config"]);
}

/// The locker has to stay disconnected during `work`, and to get its session back afterwards.
async fn while_cut_off_at(proxy: &Proxy, locker: &Locker, work: impl Future<Output = ()>) {
    let mut events = locker.events();
    proxy.cut(Cut::Reset);
    assert_eq!(next_event(&mut events).await, SessionEvent::Disconnected);
    work.await;
    assert_eq!(locker.state(), LockerState::Disconnected);
    proxy.heal();
    assert_eq!(next_event(&mut events).await, SessionEvent::Reconnected);
    catch_up(locker).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn another_zookeeper_at_an_announced_address_gets_no_login_no_say_and_no_session() {
    let (foreign, mut solo) = (server_builder().start().unwrap(), Solo::start(with_logins()));
    let (given, strangers) = ([solo.proxy(), solo.proxy()], [(); 2].map(|()| foreign.proxy().unwrap()));
    let brief = locker_through(&given[1], Locker::builder().session_timeout(SHORT)).await;
    let holder = locker_through(&given[0], logged_in()).await;
    let guard = lock(&holder, "/a").await;
    for stranger in &strangers {
        solo.announce(stranger.addr()).await;
    }
    tokio::join!(catch_up(&holder), catch_up(&brief));
    while_cut_off_at(&given[0], &holder, rounds_over(&strangers[0])).await;
    guard.check().unwrap();

    let mut events = brief.events();
    given[1].cut(Cut::Reset);
    until_event(&mut events, SessionEvent::Expired).await;
    rounds_over(&given[1]).await;
    let outcome = brief.mutex("/b").unwrap().lock_timeout(Duration::from_millis(100)).await;
    assert_err!(outcome, error @ Error::Unreachable { .. } if error.to_string().contains("no session of ours"));
    for stranger in &strangers {
        assert_eq!((stranger.sessions(), stranger.requests()), (vec![], vec![]));
    }
}

fn with_logins() -> zklock_testcontainers::Builder {
    let jaas = r#"Server { org.apache.zookeeper.server.auth.DigestLoginModule required user_ann="hunter2"; };"#;
    let builder =
        reconfigurable().file("jaas.conf", jaas).property("java.security.auth.login.config", "{files}/jaas.conf");
    builder.config("authProvider.1", "org.apache.zookeeper.server.auth.SASLAuthenticationProvider")
}

fn logged_in() -> Builder {
    let builder = Locker::builder().digest("ann", "hunter2").acl([zklock::Acl::creator(zklock::Permissions::ALL)]);
    #[cfg(feature = "sasl")]
    let builder = builder.sasl("ann", "hunter2");
    builder
}

#[tokio::test(flavor = "multi_thread")]
async fn logins_follow_to_a_server_that_knows_the_session_even_if_it_insists_on_them() {
    for insists in [false, true] {
        let builder = with_logins().property("zookeeper.enforce.auth.enabled", insists);
        let mut solo = Solo::start(builder.property("zookeeper.enforce.auth.schemes", "digest"));
        let (given, joiner) = (solo.proxy(), solo.proxy());
        let locker = locker_through(&given, logged_in()).await;
        let guard = lock(&locker, "/private").await;
        solo.announce(joiner.addr()).await;
        catch_up(&locker).await;
        move_from(&given, &locker).await;
        guard.unlock().await.unwrap();
        assert_eq!(ops(&joiner).first(), Some(&Op::Auth));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_idle_session_gets_past_silent_given_servers_and_its_successor_opens_where_it_has_attached() {
    let mut solo = Solo::start(reconfigurable());
    let (given, silent, joiner) = (solo.proxy(), [(); 4].map(|()| solo.proxy()), solo.proxy());
    // Another locker makes the chroot. That write would give this one a lease, and with a lease each try is short anyway.
    locker_through(&given, Locker::builder()).await.close().await;
    let locker = locker_through(&given, Locker::builder()).await;
    silent.iter().for_each(|proxy| proxy.cut(Cut::Silence));
    let servers = Vec::from_iter(silent.iter().chain([&given]).map(Proxy::connect_string));
    locker.set_servers(&(servers.join(",") + "/shop")).unwrap();
    solo.announce(joiner.addr()).await;
    catch_up(&locker).await;
    // As during an election, it misses its first turn.
    joiner.cut(Cut::Reset);
    tokio::join!(move_from(&given, &locker), async {
        until("a try at the joiner", async || joiner.connections() > 0).await;
        joiner.heal();
    });

    silent.iter().for_each(|proxy| proxy.cut(Cut::Reset));
    let mut events = locker.events();
    joiner.expire_sessions().unwrap();
    until_event(&mut events, SessionEvent::Expired).await;
    drop(lock(&locker, "/a").await);
    assert_eq!(joiner.sessions().last().copied(), locker.session_id());
}

#[tokio::test(flavor = "multi_thread")]
async fn announced_servers_that_are_out_of_reach_do_not_keep_a_session_from_the_given_one() {
    let mut solo = Solo::start(reconfigurable());
    let (given, silent) = (solo.proxy(), [(); 4].map(|()| solo.proxy()));
    locker_through(&given, Locker::builder()).await.close().await;
    let locker = locker_through(&given, Locker::builder()).await;
    for proxy in &silent {
        proxy.cut(Cut::Silence);
        solo.announce(proxy.addr()).await;
    }
    catch_up(&locker).await;
    let tries = || silent.iter().map(Proxy::connections).sum::<usize>();
    while_cut_off_at(&given, &locker, until("a second round", async || tries() > silent.len())).await;
}

#[cfg(feature = "tls")]
#[tokio::test(flavor = "multi_thread")]
async fn with_tls_an_announced_port_is_used_only_if_it_speaks_tls() {
    use crate::support::pki::{pem, tls_as};
    use crate::support::relay::Relay;

    let builder = reconfigurable().secure_port().file("ca.pem", pem("ca.pem"));
    let builder = builder.file("server.pem", pem("server.key") + &pem("server.pem"));
    let builder = builder.config("ssl.keyStore.location", "{files}/server.pem");
    let mut solo = Solo::start(builder.config("ssl.trustStore.location", "{files}/ca.pem"));
    let [given, secure] = [(); 2].map(|()| Relay::to(&[solo.server.secure_addr().unwrap()]));
    let builder = Locker::builder().connect_timeout(DEADLINE).tls(tls_as("ann"));
    let (locker, plain) = (builder.connect(&given.connect_string()).await.unwrap(), Relay::to(&[solo.server.addr()]));
    assert_err!(locker.set_servers("a..b"), error @ Error::InvalidInput { .. } if error.to_string().contains("certificate"));
    let (guard, mut events) = (lock(&locker, "/a").await, locker.events());
    solo.announce(plain.addrs[0]).await;
    solo.announce(secure.addrs[0]).await;
    catch_up(&locker).await;
    secure.cut();
    given.cut();
    until("tries at the plain port", async || plain.connections() > 4).await;
    assert_eq!(locker.state(), LockerState::Disconnected);
    secure.heal();
    until_event(&mut events, SessionEvent::Reconnected).await;
    guard.check().unwrap();
}
