//! Losing a server costs no lock, no place in the queue and no order.

use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt};
use tokio::time::sleep;
use zklock::{Guard, Locker, SessionEvent};
use zklock_testcontainers::{Cut, Op};

use crate::support::*;
use crate::{Trio, connect};

/// Each with a session of its own, on whichever member it picks.
async fn holders(trio: &Trio, count: usize) -> Vec<(Locker, Guard)> {
    let mut holders = Vec::new();
    for index in 0..count {
        let locker = trio.locker().await;
        let guard = lock(&locker, &format!("/locks/{index}")).await;
        holders.push((locker, guard));
    }
    holders
}

/// Waits out every lease from before the call, and counts the holds that have ended.
async fn losses(holders: &[(Locker, Guard)]) -> usize {
    sleep(NORMAL / 2).await;
    holders.iter().filter(|(_, guard)| guard.check().is_err()).count()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_create_whose_reply_is_lost_is_adopted_on_another_follower() {
    let trio = Trio::start();
    let onlooker = trio.locker_on(trio.leader, NORMAL).await;
    for cut in Cut::ALL {
        let proxy = trio.ensemble.proxy(trio.followers[0]).unwrap();
        let locker = connect(&(proxy.connect_string() + "/shop/eu"), NORMAL).await;
        lock(&locker, "/a").await.unlock().await.unwrap();
        let trap = proxy.swallow_reply(Op::Create, cut);
        let (guard, nodes) = tokio::join!(lock(&locker, "/a"), async {
            until("the create", async || trap.sprung()).await;
            let nodes = onlooker.children("/shop/eu/a").await.unwrap();
            proxy.redirect(trio.ensemble.addr(trio.followers[1]).unwrap());
            proxy.heal();
            nodes
        });
        assert_eq!(nodes, [guard.node_path().strip_prefix("/a/").unwrap()]);
        assert_eq!(onlooker.children("/shop/eu/a").await.unwrap(), nodes);
        guard.unlock().await.unwrap();
        assert!(onlooker.children("/shop/eu/a").await.unwrap().is_empty());
    }
}

/// The create waits in a stalled link with a handshake behind it, which moves the session back there.
#[tokio::test(flavor = "multi_thread")]
async fn a_create_that_takes_effect_after_it_was_given_up_leaves_no_orphan() {
    let Trio { ref ensemble, leader, followers: [stalled, other] } = Trio::oblivious(NORMAL / 10);
    let onlooker = connect(&ensemble.addr(leader).unwrap().to_string(), NORMAL).await;
    // The leader handles the two on different threads, so the create does not always get through.
    for _ in 0..10 {
        let proxy = ensemble.proxy(stalled).unwrap();
        let locker = connect(&proxy.connect_string(), NORMAL).await;
        lock(&locker, "/a").await.unlock().await.unwrap();
        let session = locker.session_id();
        let (id, follower) = (session.unwrap(), ensemble.addr(stalled).unwrap());
        // A follower passes on its clients' requests in order, so this one's answers show how far it has got.
        let probe = zookeeper_client::Client::connector().with_session_timeout(NORMAL * 2);
        let probe = probe.connect(&follower.to_string()).await.unwrap();
        proxy.clear();
        ensemble.stall(stalled, leader).unwrap();
        let (guard, ()) = tokio::join!(lock(&locker, "/a"), async {
            until("the create", async || ops(&proxy).contains(&Op::Create)).await;
            until_connection(follower, &[id], |figure| figure("queued") > 0).await;
            soon(probe.check_stat("/")).await.unwrap();
            proxy.cut(Cut::Close);
            proxy.heal();
            until_connection(follower, &[id], |figure| figure("sent") == 0).await;
            soon(probe.check_stat("/")).await.unwrap();
            proxy.redirect(ensemble.addr(other).unwrap());
        });
        guard.unlock().await.unwrap();
        ensemble.heal().unwrap();
        soon(probe.sync("/")).await.unwrap();
        if !onlooker.children("/a").await.unwrap().is_empty() {
            drop(lock(&onlooker, "/a").await);
            drop(lock(&locker, "/a").await);
            return assert_eq!(locker.session_id(), session);
        }
    }
    panic!("the create never took effect late");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_leader_election_costs_no_holder_its_lock_and_no_waiter_its_place() {
    let trio = Trio::start();
    let (mut holders, rival) = (holders(&trio, 12).await, trio.locker().await);
    let mutex = rival.mutex("/locks/0").unwrap();
    let waiter = tokio::spawn(async move { mutex.lock().await });
    let queue = until_some("the waiter", async || rival.children("/locks/0").await.ok().filter(|q| q.len() == 2)).await;
    trio.ensemble.kill(trio.leader).unwrap();
    assert_eq!(losses(&holders).await, 0);
    assert!(!waiter.is_finished());
    holders.clear();
    let guard = granted(waiter).await;
    assert!(queue.iter().any(|node| guard.node_path().ends_with(node)));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_silently_dead_follower_costs_no_holder_its_lock() {
    let trio = Trio::start();
    let holders = holders(&trio, 45).await;
    let mut events: Vec<_> = holders.iter().map(|(locker, _)| locker.events()).collect();
    trio.ensemble.pause(trio.followers[0]).unwrap();
    let lost = losses(&holders).await;
    let firsts = events.iter_mut().filter_map(|events| events.next().now_or_never().flatten());
    let moved = firsts.filter(|event| *event == SessionEvent::Disconnected).count();
    assert!(lost == 0 && moved > 0, "{lost} of the {moved} holders that had to move lost their locks");
}

#[tokio::test(flavor = "multi_thread")]
async fn back_off_does_not_sleep_through_the_rest_of_a_session() {
    let trio = Trio::start();
    let outage = async |share: u32| {
        let proxies: Vec<_> = (0..3).map(|member| trio.ensemble.proxy(member).unwrap()).collect();
        let servers: Vec<_> = proxies.iter().map(|proxy| proxy.connect_string()).collect();
        let locker = connect(&servers.join(","), NORMAL).await;
        let session = locker.session_id();
        proxies.iter().for_each(|proxy| proxy.cut(Cut::Reset));
        sleep(NORMAL * share / 20).await;
        proxies.iter().for_each(|proxy| proxy.heal());
        drop(lock(&locker, &format!("/locks/{share}")).await);
        assert_eq!(locker.session_id(), session, "after {share} twentieths of the timeout");
    };
    join_all((8..=15).map(outage)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn tokens_grow_across_leader_changes_and_a_full_restart() {
    let trio = Trio::start();
    let (ensemble, locker) = (&trio.ensemble, trio.locker().await);
    let mut tokens = vec![lock(&locker, "/a").await.token()];
    for _ in 0..2 {
        ensemble.restart(ensemble.leader().unwrap()).unwrap();
        tokens.push(lock(&locker, "/a").await.token());
    }
    (0..3).for_each(|member| ensemble.kill(member).unwrap());
    (0..3).for_each(|member| ensemble.restart(member).unwrap());
    tokens.push(lock(&trio.locker().await, "/a").await.token());
    // The high half of a token is the leader's epoch.
    assert!(tokens.is_sorted_by(|a, b| a.get() >> 32 < b.get() >> 32), "{tokens:?}");
}
