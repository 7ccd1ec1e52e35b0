//! `sim::ZooKeeper` on the real clock, as a user has it. The `locks` tests also run every recipe on it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use zklock::sim::{Cut, ZooKeeper};
use zklock::{Acl, Builder, Error, Locker, LossReason, Permissions, SessionEvent, blocking};

const DEADLINE: Duration = Duration::from_secs(60);

async fn soon<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(DEADLINE, work).await.expect("it did not finish in time")
}

fn short() -> Builder {
    Locker::builder().session_timeout(Duration::from_secs(3))
}

#[tokio::test]
async fn a_holder_behind_each_kind_of_cut_is_told_before_its_successor_starts() {
    let attempt = async |cut| {
        let zk = ZooKeeper::start();
        let link = zk.proxy();
        let first = short().connect(&link.connect_string()).await.unwrap();
        let second = Locker::connect(&zk.connect_string()).await.unwrap();
        let old = first.mutex("/a").unwrap().lock().await.unwrap();
        link.cut(cut);
        let new = soon(second.mutex("/a").unwrap().lock()).await.unwrap();
        assert!(old.check().is_err() && new.token() > old.token(), "{cut:?}");

        link.heal();
        new.unlock().await.unwrap();
        soon(first.mutex("/a").unwrap().lock()).await.unwrap().unlock().await.unwrap();
        assert_eq!(zk.counts().unwrap().ephemerals, 0);
    };
    futures_util::future::join_all(Cut::ALL.map(attempt)).await;
}

#[test]
fn blocking_lockers_on_several_threads_take_turns_while_faults_strike() {
    let (zk, was_lost) = (ZooKeeper::start(), AtomicBool::new(false));
    let holds = parking_lot::Mutex::new(Vec::<zklock::Hold>::new());
    zk.start_faults();
    std::thread::scope(|scope| {
        let work = || {
            let builder = Locker::builder().session_timeout(Duration::from_millis(500));
            let mutex = builder.connect_blocking(&zk.connect_string()).unwrap().mutex("/a").unwrap();
            while !was_lost.load(SeqCst) {
                let guard = mutex.lock_timeout(DEADLINE).unwrap();
                let mut holds = holds.lock();
                // This thread may have been slow, so that the last hold is a later one.
                if let Some(last) = holds.last().filter(|last| last.token() < guard.token()) {
                    assert!(last.check().is_err());
                }
                holds.push((*guard).clone());
                drop(holds);
                std::thread::sleep(Duration::from_millis(400));
                was_lost.fetch_or(guard.check().is_err(), SeqCst);
            }
        };
        _ = [(); 3].map(|()| scope.spawn(work));
        // Not every choice of faults costs a holder its lock, so they are drawn anew until one has.
        let deadline = Instant::now() + DEADLINE;
        while !was_lost.load(SeqCst) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_secs(1));
            zk.stop_faults();
            zk.start_faults();
        }
        zk.stop_faults();
        assert!(was_lost.swap(true, SeqCst), "no fault cost a holder its lock");
    });
}

#[test]
fn one_server_serves_lockers_of_runtimes_that_come_and_go() {
    let zk = Arc::new(ZooKeeper::start());
    let tokens = [(); 2].map(|()| {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(async {
            let locker = Locker::connect(&(zk.connect_string() + "/app")).await.unwrap();
            let token = locker.mutex("/a").unwrap().with_lock(|hold| async move { hold.token() }).await.unwrap();
            locker.close().await;
            token
        })
    });
    assert!(tokens[0] < tokens[1]);
    let locker = blocking::Locker::connect(&zk.connect_string()).unwrap();
    assert_eq!(locker.children("/").unwrap(), ["app", "zookeeper"]);
}

#[tokio::test]
async fn a_hold_and_the_data_outlast_a_restart_and_a_pause_but_not_an_expiry() {
    let zk = ZooKeeper::start();
    let link = zk.proxy();
    let locker = Locker::builder().session_timeout(DEADLINE).connect(&link.connect_string()).await.unwrap();
    let (guard, mut events) = (locker.mutex("/a").unwrap().lock().await.unwrap(), locker.events());
    locker.create("/data", "kept").await.unwrap();

    zk.kill().unwrap();
    assert!(zk.counts().is_err() && link.expire_sessions().is_err());
    while soon(events.next()).await != Some(SessionEvent::Disconnected) {}
    zk.restart().unwrap();
    assert_eq!(soon(locker.read("/data")).await.unwrap().0, b"kept");

    zk.pause().unwrap();
    let outcome = locker.mutex("/b").unwrap().lock_timeout(Duration::from_millis(200)).await;
    assert!(matches!(outcome, Err(Error::Unreachable { .. })), "{outcome:?}");
    zk.resume().unwrap();
    soon(locker.transaction(&guard).set_data("/data", "changed").commit()).await.unwrap();

    link.expire_sessions().unwrap();
    assert_eq!(zk.counts().unwrap().ephemerals, 0);
    assert_eq!(soon(guard.lost()).await, LossReason::SessionExpired);
}

#[tokio::test]
async fn what_it_does_not_model_is_refused_by_name() {
    let zk = ZooKeeper::start();
    let settings = [
        #[cfg(feature = "tls")]
        ("TLS", Locker::builder().tls(zklock::Tls::from_ca_file("ca.pem"))),
        #[cfg(feature = "sasl")]
        ("SASL", Locker::builder().sasl("ann", "secret")),
        ("digest", Locker::builder().digest("ann", "secret")),
        ("ACL", Locker::builder().acl([Acl::creator(Permissions::ALL)])),
    ];
    for (name, builder) in settings {
        let error = builder.connect(&zk.connect_string()).await.unwrap_err();
        let text = error.to_string();
        assert!(
            matches!(error, Error::InvalidInput { .. }) && text.contains(name) && text.contains("real server"),
            "{text}"
        );
    }
}

#[tokio::test]
async fn a_server_or_a_proxy_that_was_dropped_is_named_as_the_cause() {
    let quick = Locker::builder().connect_timeout(Duration::from_secs(2));
    let refusal = async |servers: String| quick.clone().connect(&servers).await.unwrap_err().to_string();
    let (zk, dropped) = (ZooKeeper::start(), ZooKeeper::start().connect_string());
    let unlinked = zk.proxy().connect_string();
    for (servers, cause) in [
        (dropped, "`sim::ZooKeeper` has been dropped"),
        (unlinked, "`sim::Proxy` has been dropped"),
        (zk.connect_string() + ",127.0.0.1:1", "mixes"),
    ] {
        let text = refusal(servers).await;
        assert!(text.contains(cause), "{text}");
    }

    let (other, link) = (ZooKeeper::start(), zk.proxy());
    let (first, second) = (other.connect_string().to_uppercase(), link.connect_string());
    let lockers = [short().connect(&first).await.unwrap(), short().connect(&second).await.unwrap()];
    drop((other, link));
    for locker in lockers {
        let text = soon(locker.mutex("/a").unwrap().lock()).await.unwrap_err().to_string();
        assert!(text.contains("has been dropped"), "{text}");
    }
}
