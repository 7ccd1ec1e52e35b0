//! Tests a small service twice under random faults: with its fence, and without. It needs no server.
//!
//! Run it with `cargo run --features sim --example tested_service`. In a project, each `explore` is a plain `#[test]`.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::sleep;
use zklock::fence::Gate;
use zklock::{Error, FencingToken, Locker, sim};

const SEEDS: u64 = 500;

/// Stands in for a database on another machine. It has one counter.
struct Database {
    counter: Gate<u64>,
    is_fenced: bool,
    accepted_writes: AtomicU64,
}

impl Database {
    /// Without the fence, all requests look alike.
    fn seen_as(&self, token: FencingToken) -> FencingToken {
        if self.is_fenced { token } else { FencingToken::new(1) }
    }

    async fn read(&self, token: FencingToken) -> Result<u64, Error> {
        Ok(*self.counter.enter(self.seen_as(token)).await?)
    }

    /// A request that has been sent arrives even if its sender has stopped waiting, and some take long.
    async fn write(self: Arc<Self>, token: FencingToken, value: u64) -> Result<(), Error> {
        let request = tokio::spawn(async move {
            sleep(Duration::from_secs(if fastrand::u8(..4) == 0 { 10 } else { 0 })).await;
            *self.counter.enter(self.seen_as(token)).await? = value;
            self.accepted_writes.fetch_add(1, Relaxed);
            Ok(())
        });
        request.await.unwrap()
    }
}

/// The service under test. It adds one to the counter, under a lock.
async fn increment(locker: &Locker, database: &Arc<Database>) -> Result<(), Error> {
    let mutex = locker.mutex("/counter")?;
    let work = async |token| database.clone().write(token, database.read(token).await? + 1).await;
    mutex.with_lock(|hold| work(hold.token())).await?
}

/// Two instances of the service work while faults strike. Each write that the database accepts must count.
async fn no_update_is_lost(zk: sim::ZooKeeper, is_fenced: bool) {
    let database = Arc::new(Database { counter: Gate::new("counter", 0), is_fenced, accepted_writes: 0.into() });
    let instance = async |name: &str| {
        let builder = Locker::builder().identity(name).session_timeout(Duration::from_secs(4));
        let locker = builder.connect_lazy(&zk.connect_string()).unwrap();
        for _ in 0..2 {
            while increment(&locker, &database).await.is_err() {
                sleep(Duration::from_secs(1)).await;
            }
        }
    };
    zk.start_faults();
    tokio::join!(instance("ann"), instance("bob"));
    zk.stop_faults();

    // Every request that is on its way arrives.
    sleep(Duration::from_secs(11)).await;
    let counter = database.read(FencingToken::new(i64::MAX)).await.unwrap();
    assert_eq!(counter, database.accepted_writes.load(Relaxed), "an update was lost");
}

fn main() {
    sim::explore(SEEDS, |zk| no_update_is_lost(zk, true));
    println!("With its fence, the service passes {SEEDS} seeds. Without it, this happens:");

    let failure = std::panic::catch_unwind(|| sim::explore(SEEDS, |zk| no_update_is_lost(zk, false)));
    let report = failure.expect_err("no seed showed the lost update").downcast::<String>().unwrap();
    assert!(report.contains("an update was lost"));
}
