//! The examples in its rustdoc, named after their files, except those that must not compile. Their hidden lines that start a
//! server and connect have become parameters.

use zklock::Locker;

use crate::context::Outcome;

fn blocking_any() -> Outcome {
    let store = zklock::store::Store::local()?;
    let mutex = zklock::blocking::AnyMutex::new(store.mutex("/jobs/backup")?);
    let guard = mutex.lock()?;
    assert!(matches!(mutex.try_lock(), Err(zklock::Error::Busy { .. })));
    guard.unlock()?;
    Ok(())
}

fn blocking_cancel(locker: zklock::blocking::Locker) -> Outcome {
    let (mutex, cancel) = (locker.mutex("/jobs/backup")?, zklock::blocking::Cancel::new());
    let _taken = mutex.lock()?;
    std::thread::scope(|threads| {
        let waiter = threads.spawn(|| cancel.run(|| mutex.lock()));
        cancel.cancel();
        assert!(matches!(waiter.join().unwrap(), Err(zklock::Error::Cancelled)));
    });
    Ok(())
}

fn blocking_reentrant(servers: String) -> Outcome {
    let locker = zklock::blocking::Locker::connect(&servers)?;
    let mutex = locker.reentrant_mutex("/accounts/42")?;

    let outer = mutex.lock()?;
    mutex.acquire()?;
    assert_eq!(mutex.hold_count(), 2);
    mutex.release()?;
    assert!(mutex.is_held_by_current_thread());
    Ok(())
}

async fn fence_gate() -> Outcome {
    use zklock::{Error, FencingToken, fence::Gate};

    let ledger = Gate::new("ledger", Vec::new());
    ledger.enter(FencingToken::new(34)).await?.push("from the new holder");

    let late = ledger.enter(FencingToken::new(33)).await;
    assert!(matches!(late, Err(Error::StaleToken { highest: 34, .. })));
    Ok(())
}

async fn fence_postgres_1(guard: zklock::Guard, mut db: tokio_postgres::Client) -> Outcome {
    let transaction = db.transaction().await?;
    zklock::fence::postgres::check(&transaction, guard.path(), guard.token()).await?;
    transaction.execute("UPDATE accounts SET balance = balance - 10 WHERE id = 42", &[]).await?;
    transaction.commit().await?;
    Ok(())
}

async fn fence_postgres_2(db: tokio_postgres::Client) -> Outcome {
    let accounts = zklock::fence::postgres::Versioned::new("accounts", "id", "version");
    let row = db.query_one("SELECT balance, version FROM accounts WHERE id = 42", &[]).await?;
    let (balance, version): (i64, i64) = (row.get(0), row.get(1));
    accounts.compare_and_set(&db, &42_i32, version, &[("balance", &(balance - 10))]).await?;
    Ok(())
}

async fn fence_redis(guard: zklock::Guard, mut cache: redis::aio::MultiplexedConnection) -> Outcome {
    let debit = redis::Cmd::decr("balance:42", 10);
    let balance: i64 = zklock::fence::redis::run(&mut cache, "fence:42", guard.token(), &debit).await?;
    Ok(())
}

async fn fence_transaction_1(locker: Locker) -> Outcome {
    let guard = locker.mutex("/plan-lock")?.lock().await?;
    locker.transaction(&guard).create("/plan", "draft").set_data("/plan", "final").commit().await?;
    assert_eq!(locker.read("/plan").await?.0, b"final");
    Ok(())
}

async fn fence_transaction_2(locker: Locker) -> Outcome {
    let guard = locker.mutex("/plan-lock")?.lock().await?;
    locker.create("/plan", "").await?;
    use zklock::Error;

    let (_, plan) = locker.read("/plan").await?;
    let once = locker.transaction(&guard).check_version("/plan", plan.version).set_data("/plan", "next");
    let mut in_doubt = false;
    loop {
        match once.clone().commit().await {
            Err(Error::UnknownOutcome { .. }) => in_doubt = true,
            Err(Error::Unreachable { .. }) => {}
            Err(Error::BadVersion { .. }) if in_doubt => break,
            outcome => break outcome?,
        }
    }
    Ok(())
}

async fn guard_hold(locker: Locker) -> Outcome {
    let guard = locker.mutex("/reports/daily")?.lock().await?;
    let hold = guard.hold();
    hold.check()?;

    drop(guard);
    assert_eq!(hold.lost().await, zklock::LossReason::Released);
    Ok(())
}

async fn lib(servers: String) -> Outcome {
    let locker = zklock::Locker::connect(&servers).await?; // "zk1:2181,zk2:2181/shop"
    let guard = locker.mutex("/accounts/42")?.lock().await?;
    println!("send {} with every write", guard.token());
    guard.unlock().await?;
    Ok(())
}

async fn lock(locker: Locker) -> Outcome {
    use std::sync::Arc;
    use zklock::DistributedLock;

    let lock: Arc<dyn DistributedLock> = Arc::new(locker.mutex("/jobs/backup")?);
    lock.lock().await?.unlock().await?;
    lock.with_lock(|hold| async move { println!("token {}", hold.token()) }).await?;
    Ok(())
}

async fn locker_builder(servers: String) -> Outcome {
    use std::time::Duration;

    let locker = zklock::Locker::builder()
        .session_timeout(Duration::from_secs(10))
        .identity("billing-3")
        .connect(&servers)
        .await?;
    Ok(())
}

async fn locker_data(locker: Locker) -> Outcome {
    let append = |old: Option<&[u8]>| [old.unwrap_or_default(), b"x"].concat();
    locker.update("/tally", append).await?;
    assert_eq!(locker.update("/tally", append).await?, b"xx");
    Ok(())
}

async fn locker_1(servers: String) -> Outcome {
    let locker = zklock::Locker::connect(&servers).await?;
    locker.mutex("/accounts/42")?.with_lock(|hold| async move { println!("{}", hold.token()) }).await?;
    locker.close().await;
    Ok(())
}

async fn locker_2(locker: Locker) -> Outcome {
    let (report, period) = (locker.mutex("/jobs/report")?, std::time::Duration::from_secs(600));
    let guard = report.lock().await?;
    locker.start_cooldown(&guard, period).await?;
    guard.unlock().await?;

    let guard = report.lock().await?;
    assert!(matches!(locker.start_cooldown(&guard, period).await, Err(zklock::Error::CoolingDown { .. })));
    Ok(())
}

async fn locker_service_1(locker: Locker) -> Outcome {
    use futures_util::TryStreamExt;

    let mut config = locker.observe_data("/config")?;
    assert_eq!(config.try_next().await?, Some(None));
    locker.create("/config", "fast").await?;
    assert_eq!(config.try_next().await?.flatten().unwrap().0, b"fast");
    Ok(())
}

async fn locker_service_2(locker: Locker) -> Outcome {
    use futures_util::TryStreamExt;
    use zklock::TreeChange;

    locker.create("/topics/orders", "6").await?;
    let mut topics = locker.observe_tree("/topics")?;
    assert_eq!(topics.try_next().await?.unwrap().get("/topics/orders"), Some(&b"6"[..]));

    locker.delete("/topics/orders").await?;
    let tree = topics.try_next().await?.unwrap();
    assert!(tree.changes().eq([("/topics/orders", TreeChange::Deleted)]));
    Ok(())
}

async fn recipe_any() -> Outcome {
    use zklock::{DistributedLock, DistributedLockExt, Error};

    async fn back_up(lock: &impl DistributedLock) -> Result<(), Error> {
        lock.with_lock(|hold| async move { println!("token {}", hold.token()) }).await
    }
    back_up(&zklock::store::Store::local()?.mutex("/a")?).await?;
    Ok(())
}

async fn recipe_cached(locker: Locker) -> Outcome {
    let order = locker.mutex("/orders/42")?.cached(std::time::Duration::from_secs(60));
    let first = order.with_lock(|hold| async move { hold.token() }).await?;
    let second = order.with_lock(|hold| async move { hold.token() }).await?;
    assert_eq!(first, second);
    Ok(())
}

async fn recipe_candidate() -> Outcome {
    let store = zklock::store::Store::local()?;
    let candidate = zklock::Election::new(store.mutex("/scheduler")?);
    candidate.lead(|hold| async move { println!("leading with token {}", hold.token()) }).await?;
    Ok(())
}

async fn recipe_cluster_controller(locker: Locker) -> Outcome {
    let term = locker.controller(7)?.campaign().await?;
    assert_eq!(term.epoch(), 1);
    locker.transaction(&term).create("/assignment", "p0:7").commit().await?;

    locker.cluster("/")?.force_election().await?;
    let late = locker.transaction(&term).set_data("/assignment", "p0:8").commit().await;
    assert!(matches!(late, Err(zklock::Error::ControllerMoved { .. })));
    Ok(())
}

async fn recipe_cluster(locker: Locker) -> Outcome {
    let cluster = locker.cluster("/search")?;
    let registration = cluster.broker(7, "10.0.0.7:9092")?.register().await?;
    let term = cluster.controller(7)?.campaign().await?;

    assert_eq!(cluster.brokers().await?[0].data, b"10.0.0.7:9092");
    assert_eq!(cluster.leader().await?.unwrap().epoch, term.epoch());
    Ok(())
}

async fn recipe_count(locker: Locker) -> Outcome {
    let limit = locker.shared_count("/exports-limit", 2)?;
    let exports = locker.semaphore_with_count("/exports", &limit)?;
    limit.set(5).await?;
    let all = exports.permits(5)?.lock().await?;
    Ok(())
}

async fn recipe_election_1(servers: String) -> Outcome {
    let locker = zklock::Locker::builder().identity("10.0.0.7:8080").connect(&servers).await?;
    let election = locker.election("/scheduler")?;

    let guard = election.campaign().await?;
    assert_eq!(election.leader().await?.unwrap().identity, "10.0.0.7:8080");
    guard.unlock().await?; // resigns

    election.lead(|hold| async move { println!("leading with token {}", hold.token()) }).await?;
    Ok(())
}

async fn recipe_election_2(locker: Locker) -> Outcome {
    use futures_util::TryStreamExt;

    let election = locker.election("/scheduler")?;
    let mut leaders = election.observe();
    assert_eq!(leaders.try_next().await?, Some(None));
    let guard = election.campaign().await?;
    assert_eq!(leaders.try_next().await?.flatten().unwrap().token, guard.token());
    Ok(())
}

async fn recipe_multi(locker: Locker) -> Outcome {
    let transfer = locker.multi_lock(["/accounts/7", "/accounts/3"])?.lock().await?;
    assert_ne!(transfer.token_for("/accounts/3"), transfer.token_for("/accounts/7"));
    transfer.unlock().await?;
    Ok(())
}

async fn recipe_mutex(locker: Locker) -> Outcome {
    let mutex = locker.mutex("/accounts/42")?;

    let guard = mutex.lock().await?;
    assert!(matches!(mutex.try_lock().await, Err(zklock::Error::Busy { .. })));
    let first = guard.token();
    guard.unlock().await?;

    let second = mutex.with_lock(|hold| async move { hold.token() }).await?;
    assert!(second > first);
    Ok(())
}

async fn recipe_presence(locker: Locker) -> Outcome {
    let me = locker.presence("/workers/w1", "10.0.0.7:80").await?;
    me.set("10.0.0.7:80 busy").await?;
    assert_eq!(locker.read("/workers/w1").await?.0, b"10.0.0.7:80 busy");
    me.remove().await?;
    Ok(())
}

async fn recipe_reentrant(locker: Locker) -> Outcome {
    let mutex = locker.reentrant_mutex("/accounts/42")?;

    let helper = async || mutex.with_lock(|hold| async move { hold.token() }).await;
    let same = mutex.with_lock(|hold| async move { helper().await == Ok(hold.token()) }).await?;
    assert!(same);

    let owner = zklock::Owner::new();
    let (outer, inner) = (mutex.lock(&owner).await?, mutex.lock(&owner).await?);
    drop(inner);
    outer.check()?;
    Ok(())
}

async fn recipe_reentrant_multi(locker: Locker) -> Outcome {
    let owner = zklock::Owner::new();
    let both = locker.reentrant_multi_lock(["/accounts/3", "/accounts/7"])?.lock(&owner).await?;
    let one = locker.reentrant_mutex("/accounts/7")?.lock(&owner).await?;
    assert_eq!(both.token_for("/accounts/7"), Some(one.token()));
    Ok(())
}

async fn recipe_rwlock(locker: Locker) -> Outcome {
    let catalog = locker.rwlock("/catalog")?;
    catalog.read().with_lock(|_| async { println!("reading") }).await?;

    catalog.write().plain().lock().await?.unlock().await?;

    let owner = zklock::Owner::new();
    let writing = catalog.write().lock(&owner).await?;
    let reading = catalog.read().lock(&owner).await?;
    writing.unlock().await?;
    reading.check()?;
    Ok(())
}

async fn recipe_semaphore(locker: Locker) -> Outcome {
    let exports = locker.semaphore("/exports", 3)?;
    let one = exports.lock().await?;
    let two = exports.permits(2)?.lock().await?;
    assert!(matches!(exports.try_lock().await, Err(zklock::Error::Busy { .. })));
    Ok(())
}

fn session_acl() -> Outcome {
    use zklock::{Acl, Locker, Permissions};

    let builder = Locker::builder()
        .digest("billing", "s3cret")
        .acl([Acl::creator(Permissions::ALL), Acl::anyone(Permissions::READ)]);
    Ok(())
}

fn store_builder() -> Outcome {
    use std::time::Duration;

    let settings = zklock::store::Store::builder().ttl(Duration::from_secs(10));
    let store = settings.local()?; // or .redis("redis://cache:6379"), .etcd("e1:2379,e2:2379"), ..
    Ok(())
}

fn store_grant() -> Outcome {
    use std::time::{Duration, Instant};
    use zklock::{FencingToken, LockId, LossReason, store::Grant};

    let (id, token) = (LockId::new("/jobs/backup"), FencingToken::new(7));
    let (guard, grant) = Grant::issue(&id, token, Instant::now(), Duration::MAX, || async { Ok(()) });
    assert!(guard.check().is_ok());
    grant.end(LossReason::SessionExpired);
    assert!(guard.check().is_err());
    Ok(())
}

async fn store() -> Outcome {
    let store = zklock::store::Store::local()?;
    let mutex = store.mutex("/accounts/42")?;

    let first = mutex.lock().await?;
    store.simulate_loss("/accounts/42");
    assert!(first.check().is_err());
    assert!(mutex.lock().await?.token() > first.token());
    Ok(())
}

async fn store_mutex() -> Outcome {
    let store = zklock::store::Store::local()?;
    let mutex = store.mutex("/jobs/backup")?;
    let guard = mutex.lock().await?;
    assert!(matches!(mutex.try_lock().await, Err(zklock::Error::Busy { .. })));
    guard.unlock().await?;
    Ok(())
}

fn tls() -> Outcome {
    use zklock::{Locker, Tls};

    let tls = Tls::from_ca_file("/etc/zk/ca.pem").client_files("/etc/zk/billing.pem", "/etc/zk/billing.key");
    let builder = Locker::builder().tls(tls);
    Ok(())
}

async fn kit_image() -> Outcome {
    use zklock_testcontainers::ZooKeeperImage;
    use zklock_testcontainers::testcontainers::runners::AsyncRunner;

    let container = ZooKeeperImage::default().start().await?;
    let servers = format!("127.0.0.1:{}", container.get_host_port_ipv4(ZooKeeperImage::PORT).await?);
    Ok(())
}

fn kit_lib() -> Outcome {
    use zklock_testcontainers::{Cut, ZooKeeper};

    let zk = ZooKeeper::start()?;
    let proxy = zk.proxy()?;
    // Point the service under test at `proxy.connect_string()`, then:
    proxy.cut(Cut::Silence);
    proxy.expire_sessions()?;
    proxy.heal();
    assert_eq!(zk.counts()?.ephemerals, 0);
    Ok(())
}
