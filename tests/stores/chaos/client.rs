//! A client process: this test binary again, with its orders in the environment.

use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{join_all, maybe_done};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};
use zklock::fence::postgres::check;
use zklock::store::{Mutex, Store};
use zklock::{Error, Hold, LossReason};

use super::TTL;
use super::history::{Lock, Reading, Report, Tenure, Write, now, observe};
use super::process::{idle, report, running, serve};
use crate::site::Kind;
use crate::support::child::rerun_input;

/// The test whose first step is [`run_if_ordered`].
pub(super) const ENTRY: &str = "the_promise_holds_under_faults";

/// So many that some of PostgreSQL's go by its shared connections. Only the holds of the first are brief.
pub(super) const LOCKS: [Lock; 7] =
    [Lock::Mutex, Lock::SlowMutex, Lock::Shard(0), Lock::Shard(1), Lock::Shard(2), Lock::Shard(3), Lock::Shard(4)];

#[derive(Serialize, Deserialize)]
pub(super) struct Orders {
    pub(super) client: usize,
    pub(super) seed: u64,
    pub(super) kind: Kind,
    pub(super) servers: Vec<SocketAddr>,
    /// The URL of the database that has the fenced registers.
    pub(super) resource: String,
    /// Whether to make the mistake of trusting a Redis server that has just started.
    pub(super) hasty: bool,
}

pub(super) async fn connect(url: &str) -> Result<tokio_postgres::Client, tokio_postgres::Error> {
    let (client, connection) = tokio_postgres::connect(url, tokio_postgres::NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

/// In a client process this never returns.
pub(super) fn run_if_ordered() {
    let Some(orders) = rerun_input() else { return };
    let orders: Orders = serde_json::from_str(&orders).unwrap();
    serve(async {
        let builder = Store::builder().ttl(TTL);
        let builder = if orders.hasty { builder.restart_delay(Duration::ZERO) } else { builder };
        let (store, mut random) = (orders.kind.open(&orders.servers, builder), Rng::with_seed(orders.seed));
        let contend = |lock: Lock| contend(&orders, store.mutex(&lock.path()).unwrap(), lock, random.fork());
        join_all(LOCKS.into_iter().chain([Lock::Mutex]).map(contend)).await;
        idle().await;
    });
}

async fn contend(orders: &Orders, mutex: Mutex, lock: Lock, mut random: Rng) {
    let mut resource = connect(&orders.resource).await.unwrap();
    while running() {
        let short = Duration::from_micros(random.u64(..100_000) >> random.u8(..8));
        let outcome = match random.u8(..10) {
            0 => Some(mutex.try_lock().await),
            1 => Some(mutex.lock_timeout(short).await),
            2 => timeout(short, mutex.lock()).await.ok(),
            _ => Some(mutex.lock().await),
        };
        match outcome {
            Some(Ok(guard)) => {
                let dwell = if lock == Lock::Mutex || !running() { short / 8 } else { TTL.mul_f64(random.f64() / 2.0) };
                let (token, client) = (guard.token().get(), orders.client);
                let tenure = Tenure { client, lock, token, place: token, granted: now(), ..Tenure::default() };
                report(Report::Held(hold(&guard, tenure, &mut resource, dwell).await));
                if random.bool() {
                    let outcome = guard.unlock().await;
                    assert!(
                        matches!(outcome, Ok(()) | Err(Error::Lost { .. } | Error::Unreachable { .. })),
                        "{outcome:?}"
                    );
                }
            }
            None | Some(Err(Error::Busy { .. } | Error::Unreachable { .. })) => report(Report::GaveUp),
            // A Redis server that has nothing left to evict refuses new locks.
            Some(Err(Error::Other { cause, .. })) if cause.contains("OOM") => report(Report::GaveUp),
            Some(Err(error)) => panic!("{lock:?}: {error}"),
        }
        sleep(Duration::from_millis(random.u64(..200))).await;
    }
}

/// Reads the lock's register, dwells, and writes one more. It writes even if the hold has ended, so only
/// the fence keeps the register right.
async fn hold(hold: &Hold, mut tenure: Tenure, resource: &mut tokio_postgres::Client, dwell: Duration) -> Tenure {
    let register = tenure.lock.register();
    let mut fenced = async |statement: &str| {
        let transaction = resource.transaction().await.unwrap();
        match check(&transaction, &register, hold.token()).await {
            Err(Error::StaleToken { .. }) => return None,
            verdict => verdict.unwrap(),
        }
        let row = transaction.query_one(statement, &[&register]).await.unwrap();
        transaction.commit().await.unwrap();
        Some(Reading { value: row.get(0), version: row.get(1) })
    };
    let mut update = pin!(maybe_done(async {
        let read = fenced("SELECT value, version FROM registers WHERE name = $1").await?;
        sleep(dwell).await;
        let set = format!("value = {}, version = version + 1", read.value + 1);
        let written = fenced(&format!("UPDATE registers SET {set} WHERE name = $1 RETURNING value, version")).await;
        Some((read, if written.is_some() { Write::Acknowledged } else { Write::Refused }))
    }));
    let promised = observe(&mut tenure, || hold.check().ok().map(|()| hold.valid_for()), update.as_mut()).await;
    if matches!(hold.check(), Err(Error::Lost { reason: LossReason::LeaseExpired, .. })) && tenure.valid_until.is_some()
    {
        (tenure.told, tenure.valid_until) = (Some(now()), Some(promised));
    }
    update.as_mut().await;
    let (read, write) = update.take_output().flatten().unzip();
    Tenure { read, write, released: now(), ..tenure }
}
