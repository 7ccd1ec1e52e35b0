//! Replacing a locker's servers while it runs, and what it costs to ask them for the ensemble's members.

use zklock::{Error, Locker, SessionEvent};
use zklock_testcontainers::{Cut, Op};

use crate::support::*;

#[tokio::test]
async fn a_hold_moves_to_the_new_servers_and_the_old_ones_are_not_tried_again() {
    let world = World::new().await;
    let ((locker, old), new) = (world.proxied(NORMAL).await, world.server.proxy());
    let (guard, mut events) = (lock(&locker, "/a").await, locker.events());
    let blocking = zklock::blocking::Locker::from(locker.clone());
    blocking.set_servers(&(new.connect_string() + &world.root + "/")).unwrap();
    old.cut(Cut::Reset);
    until_event(&mut events, SessionEvent::Reconnected).await;
    old.heal();
    new.cut(Cut::Reset);
    until_event(&mut events, SessionEvent::Disconnected).await;
    let outcome = locker.mutex("/b").unwrap().lock_timeout(SHORT / 5).await;
    assert_err!(outcome, Error::Unreachable { servers, .. } if *servers == new.connect_string());
    new.heal();
    until_event(&mut events, SessionEvent::Reconnected).await;
    guard.check().unwrap();
}

#[tokio::test]
async fn new_servers_are_tried_before_the_round_over_the_old_ones_has_ended() {
    let world = World::new().await;
    let silent = [(); 8].map(|()| world.server.proxy());
    silent.iter().for_each(|proxy| proxy.cut(Cut::Silence));
    let servers = silent.each_ref().map(Proxy::connect_string).join(",");
    let locker = Locker::builder().connect_lazy(&(servers + &world.root)).unwrap();
    let tried = || silent.iter().filter(|proxy| proxy.connections() > 0).count();
    until("a try", async || tried() > 0).await;
    locker.set_servers(&world.connect_string()).unwrap();
    drop(lock(&locker, "/a").await);
    assert!(tried() < silent.len());
}

#[tokio::test]
async fn a_list_that_keeps_changing_still_lets_a_slow_handshake_finish() {
    let world = World::new().await;
    let links = [(); 3].map(|()| world.server.proxy());
    links.iter().for_each(|link| link.delay(SHORT / 25));
    let list =
        |round: usize| format!("{},{}{}", links[0].connect_string(), links[1 + round % 2].connect_string(), world.root);
    let (locker, mut round) = (Locker::builder().connect_lazy(&list(0)).unwrap(), 0);
    until("a session", async || {
        round += 1;
        locker.set_servers(&list(round)).unwrap();
        locker.session_id().is_some()
    })
    .await;
}

#[tokio::test]
async fn junk_and_another_chroot_are_refused_and_change_nothing() {
    let world = World::new().await;
    let ((locker, proxy), other) = (world.proxied(NORMAL).await, world.server.proxy());
    let (host, root) = (other.connect_string(), &world.root);
    for (servers, cause) in [
        (host.clone(), "chroot"),
        (format!("{host}{root}/below"), "chroot"),
        (root.clone(), "names no server"),
        (format!("{host} {host}{root}"), "commas"),
        #[cfg(feature = "sim")]
        (format!("sim999.zklock.invalid:1{root}"), "mixes"),
    ] {
        assert_err!(locker.set_servers(&servers), error @ Error::InvalidInput { .. } if error.to_string().contains(cause));
    }
    other.cut(Cut::Reset);
    reconnect(&locker, &proxy).await;
    locker.close().await;
    assert_err!(locker.set_servers(&world.connect_string()), Error::Closed);
}

#[tokio::test]
async fn a_configuration_that_is_empty_or_refused_costs_one_read_per_connection() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let reads = || proxy.requests().iter().filter(|sent| sent.op == Op::GetConfig).count();
    let guard = lock(&locker, "/a").await;
    // No node, no right, and not implemented.
    for (connections, code) in (1..).zip([-101, -102, -6]) {
        soon(locker.read("/a")).await.unwrap();
        assert_eq!(reads(), connections);
        proxy.refuse(Op::GetConfig, code, 1);
        reconnect(&locker, &proxy).await;
    }
    catch_up(&locker).await;
    assert_eq!((reads(), guard.check()), (4, Ok(())));
}
