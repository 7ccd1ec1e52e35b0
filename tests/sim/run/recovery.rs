//! When all else has ended, a locker that has been through the faults must be as quick and as tidy as a new one.

use std::time::Duration;

use futures_util::future::try_join_all;
use zklock::sim::machine::{now, sleep, trace};
use zklock::sim::model;
use zklock::{Error, Locker};

use super::Run;
use super::keys::KEPT;
use super::plan::pick;

impl Run {
    pub(super) async fn check_recovery(&self) -> Result<(), Error> {
        trace!("RECOVERED");
        let client = fastrand::usize(..self.clients.len());
        self.check_round_trips(client).await?;
        let (locker, keys) = (&self.clients[client].locker, fastrand::usize(KEPT * 2..KEPT * 3));
        self.check_batches(client, keys).await?;
        self.check_sweep(locker).await;
        Ok(())
    }

    /// A free lock takes one round trip, once its locker node is there.
    async fn check_round_trips(&self, client: usize) -> Result<(), Error> {
        let (locker, trip, kind) = (&self.clients[client].locker, self.plan.timeout / 16, fastrand::u8(..3));
        let (mutex, both) = (locker.mutex("/free/a")?, locker.multi_lock(["/free/a", "/free/b"])?);
        let semaphore = locker.semaphore("/free/c", 3)?.permits(pick(&[1, 3]))?;
        let take = async || match kind {
            0 => mutex.try_lock().await,
            1 => both.lock().await,
            _ => semaphore.lock().await,
        };
        take().await?.unlock().await?;
        model::with(|model| model.uplinks[client].delays.push(trip));
        let (start, guard) = (now(), take().await?);
        if now() - start >= trip * 2 {
            self.judge.flaw(format!("{guard:?} took {:?}, where a round trip takes {trip:?}", now() - start));
        }
        model::with(|model| model.uplinks[client].delays.clear());
        guard.unlock().await
    }

    /// Many locks at once share their creates, listings and deletes, so they take fewer requests than there are locks.
    async fn check_batches(&self, client: usize, keys: usize) -> Result<(), Error> {
        let mutex = |key| self.clients[client].locker.mutex(&format!("/idle/{key}/lock"));
        let mutexes = (0..keys).map(mutex).collect::<Result<Vec<_>, _>>()?;
        let sent = || model::with(|model| model.uplinks[client].requests - model.uplinks[client].skips);
        let mut before = 0;
        // The first round makes the locker nodes.
        for _ in 0..2 {
            before = sent();
            try_join_all(mutexes.iter().map(async |mutex| mutex.lock().await?.unlock().await)).await?;
        }
        // A session thread that lags gathers fewer, and a node that stands for 50 ms costs a request for its watch.
        if sent() - before >= keys && self.plan.lag.is_zero() && self.plan.ensemble.latency <= Duration::from_millis(5)
        {
            self.judge.flaw(format!("{keys} free locks took {} requests", sent() - before));
        }
        Ok(())
    }

    /// Of those keys, only the last few are left after a minute, or after a close.
    async fn check_sweep(&self, locker: &Locker) {
        let count = || model::with(|model| model.servers[0].tree.nodes["/sim/idle"].children.len());
        if fastrand::bool() {
            locker.close().await;
        } else {
            let all = count();
            sleep(Duration::from_secs(40)).await;
            assert_eq!(count(), all, "locker nodes were removed early");
            sleep(Duration::from_secs(32)).await;
        }
        sleep(self.plan.timeout / 2).await;
        if !self.plan.kazoo && count() != KEPT {
            self.judge.flaw(format!("{} idle keys are left", count()));
        }
    }
}
