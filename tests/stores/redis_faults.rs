//! Redis when it forgets a lock, and when it is set up so that it could.

use std::time::Duration;

use pollster::block_on;
use zklock::Error;
use zklock::store::{Delay, DelayKind, Store};

use crate::chaos::fleet::{Fault, evict, redis};
use crate::chaos::scene::{Scene, assert_explains, job, succeed, take};
use crate::daemon::Daemon;
use crate::site::{Kind, redis_url};
use crate::support::sources::source;
use crate::support::{QUIET, SHORT, soon, until};

fn trusting(server: &Daemon) -> Store {
    Kind::Redis.open(&[server.addr], Store::builder().ttl(QUIET).restart_delay(Duration::ZERO))
}

#[test]
fn a_server_that_has_just_started_says_how_long_it_waits() {
    let server = Daemon::redis("");
    let store = Kind::Redis.open(&[server.addr], Store::builder().ttl(QUIET));
    let error = block_on(job(&store).lock_timeout(Duration::from_secs(2))).unwrap_err();
    assert!(matches!(error, Error::Unreachable { .. }) && error.to_string().contains("`restart_delay`"), "{error}");
    assert_explains(&error, "just started");
    assert_eq!(source::<Delay>(&Err::<(), _>(error)).kind, DelayKind::RedisStarted);
}

#[test]
fn a_restart_or_the_promotion_of_a_replica_that_lacks_the_key_gives_no_second_holder() {
    let mut scene = Scene::new(Kind::Redis);
    for fault in [Fault::Promotion, Fault::PowerCut] {
        let guard = take(&job(&scene.holder));
        scene.links[0].silence();
        if fault == Fault::Promotion {
            let replica = scene.fleet.servers[1].addr;
            redis(replica, "CONFIG SET replica-read-only no");
            redis(replica, "FLUSHALL");
        }
        scene.inflict(fault);
        block_on(succeed(&guard, &scene.rival).unlock()).unwrap();
        scene.links[0].heal();
    }
}

#[test]
fn nothing_is_granted_or_renewed_that_a_replica_lacks() {
    let scene = Scene::new(Kind::Redis);
    let guard = take(&job(&scene.holder));
    scene.fleet.lag();
    let refused = block_on(scene.rival.mutex("other").unwrap().lock_timeout(Duration::from_secs(3)));
    assert_err!(refused, Error::Unreachable { cause: Some(cause), .. } if cause.contains("replicas"));
    assert_eq!(block_on(guard.lost()), zklock::LossReason::LeaseExpired);
}

#[test]
fn a_holder_that_still_reaches_the_old_primary_loses_before_the_new_one_grants() {
    let scene = Scene::new(Kind::Redis);
    let guard = take(&job(&scene.holder));
    scene.fleet.promote();
    scene.links[1].redirect(scene.fleet.servers[1].addr);
    assert_err!(block_on(job(&scene.rival).try_lock()), Error::Busy { .. });
    assert_eq!(redis(scene.fleet.servers[1].addr, "EXISTS zklock-promotion"), "1", "the wait has not begun");
    let error = block_on(scene.rival.mutex("other").unwrap().lock_timeout(Duration::from_secs(1))).unwrap_err();
    assert_explains(&error, "promoted");
    let _successor = succeed(&guard, &scene.rival);

    // The holder's store looks its address up again before it takes another lock.
    drop(guard);
    scene.links[0].redirect(scene.fleet.servers[1].addr);
    assert_err!(block_on(job(&scene.holder).try_lock()), Error::Busy { .. });
}

#[test]
fn a_hold_outlasts_a_replica_that_joins_and_one_that_restarts() {
    let mut scene = Scene::new(Kind::Redis);
    let store = Kind::Redis.open(&scene.links[0].addrs, Store::builder().restart_delay(Duration::ZERO));
    let guard = take(&job(&store));
    scene.inflict(Fault::ReplicaCrash);
    let _second = Daemon::redis(&format!("--replicaof 127.0.0.1 {}", scene.fleet.servers[0].addr.port()));
    tokio::runtime::Runtime::new().unwrap().block_on(crate::load::until_renewed(&guard));
    block_on(guard.unlock()).unwrap();
}

#[test]
fn a_replica_that_has_had_nothing_to_confirm_counts_at_the_next_renewal() {
    let (primary, replica) = (Daemon::redis("--repl-diskless-sync-delay 0"), Daemon::redis(""));
    let store = Kind::Redis.open(&[primary.addr], Store::builder().ttl(SHORT).restart_delay(Duration::ZERO));
    let guard = take(&job(&store));
    redis(replica.addr, &format!("REPLICAOF 127.0.0.1 {}", primary.addr.port()));
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        until("the replica", async || redis(replica.addr, "INFO replication").contains("master_link_status:up")).await;
        crate::load::until_renewed(&guard).await;
        redis(replica.addr, "REPLICAOF NO ONE");
        assert_eq!(soon(guard.lost()).await, zklock::LossReason::LeaseExpired);
    });
}

#[test]
fn a_replica_that_never_confirms_blocks_no_grant() {
    let primary = Daemon::redis("--repl-diskless-sync no");
    let mut listener = std::net::TcpStream::connect(primary.addr).unwrap();
    std::io::Write::write_all(&mut listener, b"SYNC\r\n").unwrap();
    let online = async || redis(primary.addr, "INFO replication").contains("state=online");
    tokio::runtime::Runtime::new().unwrap().block_on(until("the listener", online));
    let mutex = job(&trusting(&primary));
    (0..20).for_each(|_| block_on(block_on(mutex.try_lock()).unwrap().unlock()).unwrap());
}

#[test]
fn an_evicted_key_keeps_rivals_out_until_its_holder_has_heard() {
    let server = Daemon::redis("--maxmemory-policy volatile-ttl");
    let (guard, rival) = (take(&job(&trusting(&server))), job(&trusting(&server)));
    evict(server.addr);
    assert_eq!(redis(server.addr, "EXISTS zklock:job"), "0");
    let error = block_on(rival.try_lock()).unwrap_err();
    assert_explains(&error, "evicted");
    assert!(matches!(error, Error::Busy { cause: Some(Delay { kind: DelayKind::KeyGone, .. }), .. }));
    assert_err!(block_on(guard.unlock()), Error::Lost { .. });
    block_on(rival.try_lock()).unwrap().check().unwrap();
}

#[test]
fn the_deadline_of_a_holder_that_never_came_back_goes_with_any_later_grant() {
    let server = Daemon::redis("");
    redis(server.addr, "ZADD zklock-deadlines 1 zklock:abandoned 1 someone:1");
    block_on(take(&job(&trusting(&server))).unlock()).unwrap();
    assert_eq!(redis(server.addr, "EXISTS zklock-deadlines"), "0");
}

#[test]
fn a_policy_that_evicts_any_key_is_refused_once_there_is_a_limit() {
    let server = Daemon::redis("--maxmemory-policy allkeys-lru");
    let mutex = job(&trusting(&server));
    block_on(take(&mutex).unlock()).unwrap();
    redis(server.addr, "CONFIG SET maxmemory 1gb");
    let named = |cause: &str| cause.contains("maxmemory-policy allkeys-lru") && cause.contains("noeviction");
    assert_err!(block_on(mutex.lock()), Error::Other { cause, .. } if named(cause));
}

#[test]
fn a_missing_right_is_named_and_one_that_only_a_clean_up_needs_fails_no_release() {
    let (server, warnings) = (Daemon::redis(""), || crate::warnings::count("its deadline"));
    let as_app = |rights: &str| {
        redis(server.addr, &format!("ACL SETUSER app reset on >app &zklock* +@all {rights}"));
        let builder = Store::builder().restart_delay(Duration::ZERO).credentials("app", "app");
        builder.redis(&redis_url(server.addr)).unwrap()
    };
    for (rights, named) in [("~zklock* -@dangerous", "+info"), ("~zklock:* ~zklock-token", "~zklock*")] {
        assert_err!(block_on(job(&as_app(rights)).lock()), Error::Other { cause, .. } if cause.contains(named));
    }
    for (rights, paths) in [("~zklock* -zrem", ["a", "b"]), ("~zklock* resetchannels", ["c", "d"])] {
        let (store, before) = (as_app(rights), warnings());
        paths.into_iter().for_each(|path| block_on(take(&store.mutex(path).unwrap()).unlock()).unwrap());
        assert_eq!(warnings(), before + 1);
    }
}
