//! The Rust blocks of its README and `docs/`. Each fragment is the body of a function, whose parameters it takes for granted.

use crate::context::*;

mod readme {
    #[tokio::main]
    async fn main() -> Result<(), zklock::Error> {
        let locker = zklock::Locker::connect("zk1:2181,zk2:2181,zk3:2181/shop").await?;
        locker.mutex("/accounts/42")?.with_lock(|hold| async move {
            // Dropped if the lock is lost. Send the token with every write.
            println!("withdrawing with token {}", hold.token());
        }).await?;
        locker.close().await;
        Ok(())
    }
}

async fn deadlocks_1() -> Outcome {
    let locker = Locker::builder().detect_deadlocks(true).connect("zk1:2181/shop").await?;
    Ok(())
}

async fn elections_1(locker: Locker) -> Outcome {
    let election = locker.election("/scheduler")?;
    election.lead(|hold| async move { schedule(hold.token()).await }).await?;
    Ok(())
}

async fn elections_2(locker: Locker, broker_id: i32) -> Outcome {
    let term = locker.controller(broker_id)?.campaign().await?;
    locker.transaction(&term).set_data("/assignment", "the plan").commit().await?;
    send_orders(term.epoch()).await;
    term.resign().await?;
    Ok(())
}

async fn elections_3(locker: Locker, id: i32) -> Outcome {
    let cluster = locker.cluster("/")?;
    cluster.broker(id, "10.0.0.7:9092")?.serve(|hold| serve_clients(hold)).await?;
    Ok(())
}

async fn fencing_1(token: FencingToken) -> Outcome {
    let ledger = zklock::fence::Gate::new("ledger", Vec::new());
    ledger.enter(token).await?.push("payment");     // or enter_blocking(token)
    Ok(())
}

async fn fencing_2(guard: zklock::Guard, mut cache: redis::aio::MultiplexedConnection) -> Outcome {
    use zklock::fence::redis::run;

    let balance: i64 = run(&mut cache, "fence:42", guard.token(), &redis::Cmd::get("balance:42")).await?;
    run::<()>(&mut cache, "fence:42", guard.token(), &redis::Cmd::set("balance:42", balance - 10)).await?;
    Ok(())
}

async fn fencing_3(guard: zklock::Guard, mut db: tokio_postgres::Client) -> Outcome {
    let transaction = db.transaction().await?;
    zklock::fence::postgres::check(&transaction, "/accounts/42", guard.token()).await?;
    transaction.execute("UPDATE accounts SET balance = balance - 10 WHERE id = 42", &[]).await?;
    transaction.commit().await?;
    Ok(())
}

async fn fencing_4(guard: zklock::Guard, mut db: tokio_postgres::Client) -> Outcome {
    let transaction = db.transaction().await?;
    for path in guard.paths() {
        zklock::fence::postgres::check(&transaction, path, guard.token_for(path).unwrap()).await?;
    }
    Ok(())
}

async fn fencing_5(mut db: tokio_postgres::Client) -> Outcome {
    let row = db.query_one("SELECT balance, version FROM accounts WHERE id = 42", &[]).await?;
    let (balance, version): (i64, i64) = (row.get(0), row.get(1));

    let accounts = zklock::fence::postgres::Versioned::new("accounts", "id", "version");
    match accounts.compare_and_set(&db, &42, version, &[("balance", &(balance - 10))]).await {
        Ok(new_version) => {}
        Err(zklock::Error::BadVersion { .. }) => {} // someone else was first: read again
        Err(error) => return Err(error.into()),
    }
    Ok(())
}

async fn fencing_6(locker: Locker, guard: zklock::Guard) -> Outcome {
    locker.transaction(&guard).set_data("/plan", "final").delete("/draft").commit().await?;
    Ok(())
}

async fn fencing_7(locker: Locker) -> Outcome {
    let (old, stat) = locker.read("/config").await?;
    locker.compare_and_set("/config", stat.version, edit(&old)).await?;

    locker.update("/log", |old| [old.unwrap_or_default(), b"x"].concat()).await?;
    Ok(())
}

async fn fencing_8(locker: Locker, guard: zklock::Guard) -> Outcome {
    let (_, plan) = locker.read("/plan").await?;
    let once = locker.transaction(&guard).check_version("/plan", plan.version).set_data("/plan", "next");
    let mut in_doubt = false;
    loop {
        match once.clone().commit().await {
            Err(Error::UnknownOutcome { .. }) => in_doubt = true,
            Err(Error::Unreachable { .. }) => {}
            Err(Error::BadVersion { .. }) if in_doubt => break, // An earlier copy has landed.
            outcome => break outcome?,
        }
    }
    Ok(())
}

fn porting_from_curator_1(locker: zklock::blocking::Locker) -> Outcome {
    let mutex = locker.reentrant_mutex("/accounts/42")?;        // a zklock::blocking::Locker
    let guard = mutex.lock_timeout(Duration::from_secs(30))?;
    work(guard.token());
    guard.unlock()?;                                            // or drop it
    Ok(())
}

fn porting_from_curator_2(locker: zklock::blocking::Locker) -> Outcome {
    let new = locker.update("/counter", |old| {
        let old = old.and_then(|bytes| bytes.try_into().ok()).map_or(0, i64::from_be_bytes);
        (old + 1).to_be_bytes().into()
    })?;
    Ok(())
}

async fn porting_from_curator_3(mutex: zklock::ReentrantMutex) -> Outcome {
    // Inside a `with_lock` on the same lock. A spawned task is not inside.
    mutex.with_lock(|_| async { mutex.with_lock(|_| adjust()).await }).await??;

    // For the same `Owner`. Make one per request, and pass it where Java relied on the thread.
    let owner = zklock::Owner::new();
    let outer = mutex.lock(&owner).await?;
    let inner = mutex.lock(&owner).await?;
    Ok(())
}

async fn recipes_1() -> Outcome {
    let locker = Locker::builder()
        .session_timeout(Duration::from_secs(20))
        .identity("billing-3")
        .connect("zk1:2181,zk2:2181,zk3:2181/shop")
        .await?;
    Ok(())
}

async fn recipes_2(locker: Locker) -> Outcome {
    // The outer error is the lock's, and the inner one is the body's.
    let account = locker.mutex("/accounts/42")?;
    let balance = account.with_lock(|hold| async move { withdraw(hold.token()).await }).await??;
    Ok(())
}

fn recipes_3(mutex: zklock::blocking::Mutex) -> Outcome {
    let cancel = zklock::blocking::Cancel::new();
    let outcome = cancel.run(|| mutex.lock());   // On the waiting thread. It fails with `Error::Cancelled` ...
    cancel.cancel();                             // ... once any other thread calls this, on a clone.
    Ok(())
}

async fn recipes_4(locker: Locker) -> Outcome {
    let order = locker.mutex("/orders/42")?.cached(Duration::from_millis(500));
    order.with_lock(|hold| async move { update(hold.token()).await }).await?;
    Ok(())
}

fn recipes_5() -> Outcome {
    let account = zklock::blocking::Locker::connect("localhost:2181")?.reentrant_mutex("/accounts/42")?;
    let outer = account.lock()?;
    let inner = account.lock()?; // The same thread, so no I/O. The last guard releases.
    Ok(())
}

async fn recipes_6(mutex: zklock::ReentrantMutex) -> Outcome {
    let owner = zklock::Owner::new();
    let guard = mutex.lock(&owner).await?;
    mutex.with_lock_as(&owner, |_| mutex.with_lock(|_| adjust())).await??;
    Ok(())
}

async fn recipes_7(locker: Locker) -> Outcome {
    let guard = locker.mutex("/jobs/report")?.try_lock().await?;
    locker.start_cooldown(&guard, Duration::from_secs(30 * 60)).await?;   // `Error::CoolingDown` if it is too early
    Ok(())
}

async fn security_1() -> Outcome {
    use zklock::{Acl, Locker, Permissions, Tls};

    let locker = Locker::builder()
        .tls(Tls::from_ca_file("ca.pem").client_files("billing.pem", "billing.key"))
        .acl([Acl::creator(Permissions::ALL)])
        .connect("zk1:2281,zk2:2281,zk3:2281/billing")
        .await?;
    Ok(())
}

async fn service_1(locker: Locker) -> Outcome {
    let mut topics = locker.observe_tree("/topics")?;
    while let Some(tree) = topics.try_next().await? {
        for (path, change) in tree.changes() {
            println!("{change:?} {path}: {:?}", tree.get(path));
        }
    }
    Ok(())
}

async fn service_2(locker: Locker) -> Outcome {
    let me = locker.presence("/workers/w1", "10.0.0.7:80").await?;
    me.set("10.0.0.7:80 busy").await?;
    me.remove().await?;                  // or drop it
    Ok(())
}

async fn stores_1() -> Outcome {
    use zklock::store::Store;

    let store = Store::builder().redis("rediss://:password@cache:6379/0")?;
    let guard = store.mutex("/jobs/backup")?.lock().await?;

    let reentrant = store.reentrant_mutex("/jobs/backup")?;
    let for_threads = zklock::blocking::AnyMutex::new(store.mutex("/jobs/backup")?);
    store.election("/scheduler")?.lead(|hold| async move { println!("leading with {}", hold.token()) }).await?;
    Ok(())
}

fn stores_2() -> Outcome {
    let tls = zklock::Tls::from_ca_file("ca.pem").client_files("billing.pem", "billing.key");
    let store = zklock::store::Store::builder().tls(tls).etcd("https://e1:2379,https://e2:2379")?;
    Ok(())
}

async fn stores_3() -> Outcome {
    let store = Store::local()?;
    let guard = store.mutex("/jobs/backup")?.lock().await?;
    store.simulate_loss("/jobs/backup");
    assert!(guard.check().is_err());
    Ok(())
}

fn stores_4() -> Outcome {
    let (name, now) = (zklock::LockId::new("/jobs/backup"), std::time::Instant::now());
    let release = || async { Ok(()) };
    let (guard, grant) = zklock::store::Grant::issue(&name, FencingToken::new(7), now, Duration::from_secs(15), release);
    grant.end(zklock::LossReason::SessionExpired);
    Ok(())
}

mod testing {
    use crate::context::*;

    use zklock_testcontainers::{Cut, Op, ZooKeeper};
    use zookeeper_client::Client;

    async fn registration_survives_a_lost_reply() -> Result<(), Box<dyn std::error::Error>> {
        let zk = ZooKeeper::start()?;
        let proxy = zk.proxy()?;
        let client = Client::connect(&proxy.connect_string()).await?;

        let trap = proxy.swallow_reply(Op::Create, Cut::Reset);
        let (registered, ()) = tokio::join!(register(&client, "/worker-1"), async {
            while !trap.sprung() {
                tokio::time::sleep(std::time::Duration::from_millis(10)).await;
            }
            proxy.heal();
        });
        assert!(registered);
        assert_eq!(zk.counts()?.ephemerals, 1);
        Ok(())
    }
}

async fn testing_2() -> Outcome {
    let (zk, short) = (ZooKeeper::start()?, Duration::from_secs(4));
    let proxy = zk.proxy()?;
    let first = Locker::builder().session_timeout(short).connect(&proxy.connect_string()).await?;
    let second = Locker::connect(&zk.connect_string()).await?;

    let old = first.election("/scheduler")?.campaign().await?;
    proxy.cut(Cut::Silence);
    let new = second.election("/scheduler")?.campaign().await?;
    assert!(old.check().is_err() && new.token() > old.token());
    Ok(())
}

async fn testing_3() -> Outcome {
    use zklock_testcontainers::ZooKeeperImage;
    use zklock_testcontainers::testcontainers::runners::AsyncRunner;

    let container = ZooKeeperImage::default().start().await?;
    let port = container.get_host_port_ipv4(ZooKeeperImage::PORT).await?;
    let locker = Locker::connect(&format!("127.0.0.1:{port}")).await?;
    Ok(())
}

async fn testing_4() -> Outcome {
    let zk = ZooKeeper::builder().network("my-test").start_async().await?;
    let for_containers = zk.network_connect_string()?;   // Pass it to a container that has `.with_network("my-test")`.
    Ok(())
}

fn testing_5() -> Outcome {
    let ensemble = Ensemble::start(3)?;
    let old = ensemble.leader()?;
    ensemble.isolate(old)?;
    assert_ne!(ensemble.leader()?, old);
    ensemble.heal()?;
    ensemble.wait_ready()?;
    Ok(())
}

mod tutorial {
    use zklock::{Error, Locker};

    #[tokio::main]
    async fn main() -> Result<(), Error> {
        let servers = std::env::var("ZOOKEEPER").unwrap_or("localhost:2181".into());
        let locker = Locker::connect(&servers).await?;

        let account = locker.mutex("/accounts/42")?;
        account.with_lock(|hold| async move { println!("mine, with token {}", hold.token()) }).await?;

        locker.close().await;
        Ok(())
    }

    use zklock::Hold;
    use zklock::fence::Gate;

    type Ledger = Gate<i64>;

    /// Fails with `Error::StaleToken` if a later holder has been here.
    async fn withdraw(ledger: &Ledger, hold: &Hold, amount: i64) -> Result<i64, Error> {
        let mut balance = ledger.enter(hold.token()).await?;
        *balance -= amount;
        Ok(*balance)
    }

    /// The first `?` is for the lock. What it leaves is the outcome of the withdrawal.
    async fn pay(locker: &Locker, ledger: &Ledger, amount: i64) -> Result<i64, Error> {
        let account = locker.mutex("/accounts/42")?;
        account.with_lock(|hold| async move { withdraw(ledger, &hold, amount).await }).await?
    }

    async fn a_holder_that_is_cut_off_cannot_write_late() -> Result<(), Box<dyn std::error::Error>> {
        use std::time::Duration;
        use zklock_testcontainers::{Cut, ZooKeeper};

        let server = ZooKeeper::start_async().await?;
        let proxy = server.proxy()?;
        let impatient = Locker::builder().session_timeout(Duration::from_secs(6));
        let unlucky = impatient.connect(&proxy.connect_string()).await?;
        let healthy = Locker::connect(&server.connect_string()).await?;
        let ledger = Ledger::new("ledger", 100);

        let guard = unlucky.mutex("/accounts/42")?.lock().await?;
        proxy.cut(Cut::Silence);

        // This waits until the server gives up on the silent session.
        assert_eq!(pay(&healthy, &ledger, 30).await?, 70);

        // The old holder has been told. If it writes all the same, the fence refuses.
        assert!(guard.check().is_err());
        assert!(matches!(withdraw(&ledger, &guard, 50).await, Err(Error::StaleToken { .. })));
        Ok(())
    }
}
