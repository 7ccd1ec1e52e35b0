//! The clients' tasks: each takes one kind of lock over and over, in every way that the API allows.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::join_all;
use zklock::sim::machine::{sleep, trace};
use zklock::sim::rig::timeout;
use zklock::{Error, Guard, Hold, Locker, LossReason, Owner};

use super::plan::{part, pick};
use super::{Fault, Run, keys};
use crate::history::{Lock, PERMITS, Reading, Tenure, Write};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Work {
    Mutex,
    /// Through an `Owner`, twice over.
    Reenter,
    /// `with_lock` inside `with_lock`.
    Nest,
    /// Both of the above's paths.
    MultiLock,
    /// Held across heartbeats.
    SlowMutex,
    Read,
    Write,
    Downgrade,
    Semaphore,
    Election,
    Controller,
    Broker,
    Cached,
    /// The plain mutex at the cached one's path.
    Uncached,
    /// Several mutexes side by side, whose requests travel together.
    Shards,
    /// The textbook algorithm, on the mutex's path.
    Curator,
    /// A short-lived locker that takes one of the locks above and many keys, and removes their nodes as it closes.
    Keys,
    /// Stores data in those keys' nodes, or takes sequence numbers under them.
    Writer,
    /// The slow mutex, held for a whole session timeout. Only a fault starts it.
    Linger,
}

impl Work {
    #[rustfmt::skip]
    pub(super) const ALL: &[Self] = &[
        Self::Mutex, Self::Reenter, Self::Nest, Self::MultiLock, Self::SlowMutex, Self::Read, Self::Write,
        Self::Downgrade, Self::Semaphore, Self::Election, Self::Controller, Self::Broker, Self::Curator,
        Self::Cached, Self::Uncached, Self::Shards, Self::Keys, Self::Writer,
    ];
}

pub(super) struct Task {
    pub(super) run: Rc<Run>,
    pub(super) client: usize,
    pub(super) work: Work,
    pub(super) locker: Locker,
}

/// The untimed form of a verb, or with a limit its timed form.
macro_rules! take {
    ($limit:expr, $lock:expr, $untimed:ident, $timed:ident $(, $owner:expr)?) => {
        match $limit {
            Some(limit) => $lock.$timed($($owner,)? limit).await?,
            None => $lock.$untimed($($owner)?).await?,
        }
    };
}

/// Drops `work` when it is woken for the `wakes`-th time, without polling it again.
pub(super) async fn cancel_at<T>(mut wakes: usize, work: impl Future<Output = T>) -> Option<T> {
    let mut work = pin!(work);
    poll_fn(|context| {
        let Some(left) = wakes.checked_sub(1) else { return Poll::Ready(None) };
        wakes = left;
        work.as_mut().poll(context).map(Some)
    })
    .await
}

impl Task {
    pub(super) fn new(run: &Rc<Run>, client: usize, work: Work) -> Self {
        Self { run: run.clone(), client, work, locker: run.clients[client].locker.clone() }
    }

    pub(super) async fn run(self) {
        let (plan, t) = (&self.run.plan, self.run.plan.timeout);
        loop {
            sleep(part(plan.think, 0.0, pick(&[0.0, 1.0, 1.0]))).await;
            self.run.unless_frozen().await;
            if self.run.stopping.get() {
                return;
            }
            self.run.attempts.update(|attempts| attempts + 1);
            let short = part(pick(&[plan.ensemble.latency * 20, t]), 0.0, 1.0);
            let outcome = match (fastrand::u8(..16) < plan.impatience).then(|| fastrand::u8(..4)) {
                None => Some(self.attempt(None).await),
                Some(0) => Some(self.attempt(Some(Duration::ZERO)).await),
                Some(1) => Some(self.attempt(Some(short)).await),
                Some(2) => timeout(short, self.attempt(None)).await,
                Some(_) => cancel_at(fastrand::usize(1..8), self.attempt(None)).await,
            };
            if let Some(Err(error)) = outcome {
                trace!("client {} fails at {:?}: {error}", self.client, self.work);
                if !self.is_expected(&error) {
                    self.run.judge.flaw(format!("{:?} failed: {error}", self.work));
                }
                sleep(t / 8).await;
            }
        }
    }

    fn is_expected(&self, error: &Error) -> bool {
        match error {
            Error::Busy { .. } | Error::Unreachable { .. } => self.run.plan.impatience > 0 || !self.run.plan.gentle,
            Error::Lost { .. } => !self.run.plan.gentle,
            Error::PermissionDenied { .. } | Error::SequenceExhausted { .. } => self.run.plan.has(Fault::ChangeAcl),
            _ => false,
        }
    }

    pub(super) async fn attempt(&self, limit: Option<Duration>) -> Result<(), Error> {
        let (locker, owner) = (&self.locker, Owner::new());
        let mutex = |lock: Lock| locker.mutex(&lock.path());
        let (reentrant, rwlock) =
            (locker.reentrant_mutex(&Lock::OtherMutex.path())?, locker.rwlock(&Lock::ReadWrite.path())?);
        let mut epoch = None;
        let (guard, locks, shared): (Guard, &[Lock], bool) = match self.work {
            Work::Mutex => (take!(limit, mutex(Lock::Mutex)?, lock, lock_timeout), &[Lock::Mutex], false),
            Work::SlowMutex | Work::Linger => {
                (take!(limit, mutex(Lock::SlowMutex)?, lock, lock_timeout), &[Lock::SlowMutex], false)
            }
            Work::Reenter => {
                let outer = take!(limit, reentrant, lock, lock_timeout, &owner);
                let inner = reentrant.try_lock(&owner).await?;
                assert_eq!(inner.token(), outer.token());
                (inner, &[Lock::OtherMutex], false)
            }
            Work::Nest => {
                let inner = async |hold: Hold| self.hold(&hold, &[Lock::OtherMutex], false, None).await;
                return reentrant.with_lock(|_| reentrant.with_lock(inner)).await?;
            }
            Work::MultiLock => {
                let both = &[Lock::Mutex, Lock::OtherMutex];
                (take!(limit, locker.multi_lock(both.map(Lock::path))?, lock, lock_timeout), both, false)
            }
            Work::Read => (take!(limit, rwlock.read(), lock, lock_timeout, &owner), &[Lock::ReadWrite], true),
            Work::Write => (take!(limit, rwlock.write(), lock, lock_timeout, &owner), &[Lock::ReadWrite], false),
            Work::Downgrade => {
                let writer = take!(limit, rwlock.write(), lock, lock_timeout, &owner);
                // Its token must be that of no other hold in the history, so the write hold goes unrecorded.
                sleep(part(self.run.plan.ensemble.latency, 0.0, 40.0)).await;
                let reader = take!(limit, rwlock.read(), lock, lock_timeout, &owner);
                assert_eq!(reader.token(), writer.token());
                (reader, &[Lock::ReadWrite], true)
            }
            Work::Semaphore => {
                let (path, count) = (Lock::Semaphore.path(), locker.shared_count("/permits", PERMITS as i32)?);
                let semaphore = match fastrand::bool() {
                    true => locker.semaphore(&path, PERMITS)?,
                    false => locker.semaphore_with_count(&path, &count)?,
                };
                let permits = &[Lock::Semaphore; PERMITS][..pick(&[1, 1, PERMITS])];
                (take!(limit, semaphore.permits(permits.len())?, lock, lock_timeout), permits, true)
            }
            Work::Election => {
                let election = locker.election(&Lock::Election.path())?;
                if fastrand::bool() {
                    return election.lead(async |hold| self.hold(&hold, &[Lock::Election], false, None).await).await;
                }
                (take!(limit, election, campaign, campaign_timeout), &[Lock::Election], false)
            }
            Work::Controller => {
                let term = take!(limit, locker.controller(self.client as i32)?, campaign, campaign_timeout);
                epoch = Some(term.epoch());
                (term.into(), &[Lock::Controller], false)
            }
            Work::Broker => {
                (take!(limit, locker.cluster("/")?.broker(1, "")?, register, register_timeout), &[Lock::Broker], false)
            }
            Work::Uncached => (take!(limit, mutex(Lock::Cached)?, lock, lock_timeout), &[Lock::Cached], false),
            Work::Cached => {
                let cached = mutex(Lock::Cached)?.cached(part(self.run.plan.timeout, 0.0, pick(&[0.0, 0.1, 2.0])));
                (take!(limit, cached, lock, lock_timeout), &[Lock::Cached], false)
            }
            Work::Shards => {
                let shards = Lock::ALL.iter().filter(|lock| matches!(lock, Lock::Shard(_)));
                let cycles = shards.map(async |&shard| {
                    self.run.attempts.update(|attempts| attempts + 1);
                    let guard = take!(limit, mutex(shard)?, lock, lock_timeout);
                    self.hold(&guard, &[shard], false, None).await;
                    Ok(())
                });
                return join_all(cycles).await.into_iter().collect();
            }
            Work::Curator => return self.attempt_as_curator().await,
            Work::Keys => return Box::pin(keys::use_and_close(self, limit)).await,
            Work::Writer => return keys::write(self).await,
        };
        self.hold(&guard, locks, shared, epoch).await;
        if fastrand::bool() { guard.unlock().await } else { Ok(()) }
    }

    /// Each attempt has a session of its own, whose end releases the lock. It has no lease, so it counts as
    /// the holder for exactly as long as its node stands.
    async fn attempt_as_curator(&self) -> Result<(), Error> {
        let locker = super::connect(&self.run.plan, self.client);
        let (node, token) = zklock::sim::rig::curator::lock(&locker, Lock::Mutex.path()).await?;
        let tenure = Tenure { client: self.client, lock: Lock::Mutex, token, ..Tenure::default() };
        let index = self.run.judge.granted(tenure, &node, None);
        let _record = scopeguard::guard((), |()| self.run.judge.released(index));
        sleep(self.dwell()).await;
        self.run.unless_frozen().await;
        Ok(())
    }

    pub(super) fn dwell(&self) -> Duration {
        if self.work == Work::Linger {
            return self.run.plan.timeout;
        }
        let slow = matches!(self.work, Work::SlowMutex | Work::Election | Work::Controller | Work::Broker);
        part(self.run.plan.timeout, 0.0, if slow { pick(&[0.01, 0.1, 0.1, 1.5]) } else { pick(&[0.0, 0.0, 0.01, 0.1]) })
    }

    /// Holds for a while. `locks` has an entry for each of the hold's nodes.
    async fn hold(&self, hold: &Hold, locks: &[Lock], shared: bool, epoch: Option<i32>) {
        let (judge, client) = (&self.run.judge, self.client);
        let record = |(&lock, node): (&Lock, &str)| {
            let token =
                if lock == Lock::Semaphore { 0 } else { hold.token_for(&lock.path()).unwrap_or(hold.token()).get() };
            let place = epoch.map_or(token, i64::from);
            judge.granted(
                Tenure { client, lock, shared, cached: self.work == Work::Cached, token, place, ..Tenure::default() },
                node,
                Some(hold),
            )
        };
        let tenures = Vec::from_iter(locks.iter().zip(zklock::sim::rig::node_paths(hold)).map(record));
        let tenures = scopeguard::guard(tenures, |tenures| tenures.into_iter().for_each(|index| judge.released(index)));
        let work = async {
            if !shared && fastrand::u8(..4) == 0 {
                let _ = self.increment(hold, locks[0], tenures[0]).await;
            }
            if fastrand::u8(..8) == 0 {
                timeout(self.dwell(), hold.contended()).await;
            } else {
                sleep(self.dwell()).await;
            }
            self.run.unless_frozen().await;
        };
        // Checked at both ends, since `with_lock` drops a body whose hold has ended.
        let _gentle = scopeguard::guard((), |()| match hold.check() {
            Err(Error::Lost { reason: LossReason::LeaseExpired, .. }) if self.run.plan.gentle => {
                judge.flaw(format!("a server within the documented latency cost client {client} {locks:?}"));
            }
            _ => {}
        });
        tokio::select! {
            biased;
            () = work => return,
            _ = hold.lost() => {}
        }
        // A holder that winds down slowly, so that its successor can only come by expiry.
        sleep(part(self.run.plan.timeout, 0.0, pick(&[0.0, 1.5]))).await;
        assert!(hold.check().is_err(), "a lost hold passed a check");
        let late = self.locker.transaction(hold).set_data(&locks[0].register(), "-1").commit().await;
        assert!(late.is_err(), "a lost hold's write landed");
    }

    /// Reads the lock's register and writes one more, with no check of its version.
    async fn increment(&self, hold: &Hold, lock: Lock, index: usize) -> Result<(), Error> {
        let note = |note: &dyn Fn(&mut Tenure)| note(&mut self.run.judge.history.borrow_mut().tenures[index]);
        let (data, stat) = self.locker.read(&lock.register()).await?;
        let read = Reading::new(&data, stat.version);
        note(&|tenure| (tenure.read, tenure.write) = (Some(read), Some(Write::Unknown)));
        let commit = self.locker.transaction(hold).set_data(&lock.register(), (read.value + 1).to_string()).commit();
        // Some are abandoned on their way.
        let limit = if fastrand::u8(..4) == 0 { part(self.run.plan.ensemble.latency, 0.0, 4.0) } else { Duration::MAX };
        let write = match timeout(limit, commit).await {
            Some(Ok(())) => Write::Acknowledged,
            None | Some(Err(Error::UnknownOutcome { .. })) => Write::Unknown,
            Some(Err(_)) => Write::Refused,
        };
        note(&|tenure| tenure.write = Some(write));
        Ok(())
    }
}
