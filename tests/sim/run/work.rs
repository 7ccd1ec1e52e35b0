//! The clients' tasks: each takes one kind of lock over and over, in every way that the API allows.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::join_all;
use zklock::sim::machine::{self, local_now, now, sleep, trace};
use zklock::sim::rig::timeout;
use zklock::{Error, Guard, Hold, Locker, LossReason, Owner};

use super::judge::STAMPS;
use super::plan::{part, pick};
use super::{Fault, Run, keys};
use crate::history::{Lock, PERMITS, Reading, Tenure, Time, Write};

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

    /// Whether each of its calls needs one node in one queue, and the judge hears of all its writes.
    fn is_plain(self) -> bool {
        use Work::*;
        matches!(self, Mutex | Reenter | Read | Write | Election | Uncached | Shards)
    }

    /// The locks that it takes through [`Task::hold`].
    fn locks(self) -> &'static [Lock] {
        match self {
            Self::Mutex | Self::Curator => &[Lock::Mutex],
            Self::Reenter | Self::Nest => &[Lock::OtherMutex],
            Self::MultiLock => &[Lock::Mutex, Lock::OtherMutex],
            Self::SlowMutex | Self::Linger => &[Lock::SlowMutex],
            Self::Read | Self::Write | Self::Downgrade => &[Lock::ReadWrite],
            Self::Semaphore => &[Lock::Semaphore; PERMITS],
            Self::Election => &[Lock::Election],
            Self::Controller => &[Lock::Controller],
            Self::Broker => &[Lock::Broker],
            Self::Cached | Self::Uncached => &[Lock::Cached],
            Self::Shards => &[Lock::Shard(0), Lock::Shard(1), Lock::Shard(2), Lock::Shard(3), Lock::Shard(4)],
            Self::Keys | Self::Writer => &[],
        }
    }
}

pub(super) struct Task {
    pub(super) run: Rc<Run>,
    pub(super) client: usize,
    pub(super) work: Work,
    pub(super) locker: Locker,
    /// When its attempt began. `None` with a locker that first has to connect.
    pub(super) asked: Cell<Option<Time>>,
}

/// Drops `work` when it is woken for the `wakes`-th time, without polling it again. Wakes do not count during the
/// inspection, which wakes holders by its own calls and needs them to go on holding.
pub(super) async fn cancel_at<T>(run: &Run, mut wakes: usize, work: impl Future<Output = T>) -> Option<T> {
    let mut work = pin!(work);
    poll_fn(|context| {
        let Some(left) = wakes.checked_sub(usize::from(!run.inspecting.get())) else { return Poll::Ready(None) };
        wakes = left;
        work.as_mut().poll(context).map(Some)
    })
    .await
}

impl Task {
    pub(super) fn new(run: &Rc<Run>, client: usize, work: Work) -> Self {
        Self { run: run.clone(), client, work, locker: run.clients[client].locker.clone(), asked: Cell::new(None) }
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
            self.asked.set(Some(now()));
            let short = part(pick(&[plan.ensemble.latency * 20, t]), 0.0, 1.0);
            let outcome = match (fastrand::u8(..16) < plan.impatience).then(|| fastrand::u8(..4)) {
                None => Some(self.attempt(None).await),
                Some(0) => Some(self.attempt(Some(Duration::ZERO)).await),
                Some(1) => Some(self.attempt(Some(short)).await),
                Some(2) => timeout(short, self.attempt(None)).await,
                Some(_) => cancel_at(&self.run, fastrand::usize(1..8), self.attempt(None)).await,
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
        let plan = &self.run.plan;
        match error {
            Error::Busy { .. } | Error::Unreachable { .. } => plan.impatience > 0 || !plan.gentle,
            Error::Lost { .. } => !plan.gentle,
            Error::PermissionDenied { .. } => plan.has(Fault::ChangeAcl),
            Error::SequenceExhausted { .. } => plan.has(Fault::ChangeAcl) || plan.has(Fault::Litter),
            _ => false,
        }
    }

    /// A call must end by its `limit`, and may give up only then.
    async fn punctual<T>(
        &self,
        limit: Option<Duration>,
        call: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        // On a slow link, a handshake with TLS and SASL may take a new locker longer than its connect timeout.
        let is_new = self.locker.session_id().is_none();
        let (plan, began, start, outcome) = (&self.run.plan, now(), local_now(), call.await);
        let (took, limit) = (local_now() - start, limit.unwrap_or(Duration::MAX));
        let margin = plan.lag * 2 + Duration::from_micros(10);
        let is_early = took + margin < limit && matches!(outcome, Err(Error::Busy { .. } | Error::Unreachable { .. }));
        let is_late =
            took.saturating_sub(margin) > limit && !plan.has(Fault::PauseClient) && !plan.has(Fault::BarelyBack);
        if is_early || is_late && !limit.is_zero() {
            self.run.judge.flaw(format!("{:?} ended after {took:?}, with a limit of {limit:?}", self.work));
        }
        match &outcome {
            Err(error @ Error::Unreachable { .. }) if limit.is_zero() && plan.is_only_slow() && !is_new => {
                self.run.judge.flaw(format!("a try gave up on servers that answer: {error}"));
            }
            // A try that has stalled may go by what its locker last knew.
            Err(Error::Busy { path, .. }) if limit.is_zero() && took < plan.timeout / 4 && self.work.is_plain() => {
                self.run.judge.check_was_taken(self.client, path, began);
            }
            _ => {}
        }
        outcome
    }

    pub(super) async fn attempt(&self, limit: Option<Duration>) -> Result<(), Error> {
        /// The untimed form of a verb, or with a limit its timed form.
        macro_rules! take {
            ($lock:expr, $untimed:ident, $timed:ident $(, $owner:expr)?) => {
                match limit {
                    Some(span) => self.punctual(limit, $lock.$timed($($owner,)? span)).await?,
                    None => self.punctual(limit, $lock.$untimed($($owner)?)).await?,
                }
            };
        }
        let (locker, owner, mut locks) = (&self.locker, Owner::new(), self.work.locks());
        scopeguard::defer!(self.work.locks().iter().for_each(|lock| _ = self.run.judge.fairness.stir(*lock, now())));
        let mutex = |lock: Lock| locker.mutex(&lock.path());
        let (reentrant, rwlock) =
            (locker.reentrant_mutex(&Lock::OtherMutex.path())?, locker.rwlock(&Lock::ReadWrite.path())?);
        let mut epoch = None;
        let guard: Guard = match self.work {
            Work::Mutex | Work::SlowMutex | Work::Linger | Work::Uncached => {
                take!(mutex(locks[0])?, lock, lock_timeout)
            }
            Work::Reenter => {
                let outer = take!(reentrant, lock, lock_timeout, &owner);
                let inner = reentrant.try_lock(&owner).await?;
                assert_eq!(inner.token(), outer.token());
                inner
            }
            Work::Nest => {
                let inner = async |hold: Hold| self.hold(&hold, locks, None).await;
                return reentrant.with_lock(|_| reentrant.with_lock(inner)).await?;
            }
            Work::MultiLock => take!(locker.multi_lock(locks.iter().map(|lock| lock.path()))?, lock, lock_timeout),
            Work::Read => take!(rwlock.read(), lock, lock_timeout, &owner),
            Work::Write => take!(rwlock.write(), lock, lock_timeout, &owner),
            Work::Downgrade => {
                let writer = take!(rwlock.write(), lock, lock_timeout, &owner);
                // Its token must be that of no other hold in the history, so the write hold goes unrecorded.
                sleep(part(self.run.plan.ensemble.latency, 0.0, 30.0)).await;
                let reader = take!(rwlock.read(), lock, lock_timeout, &owner);
                assert_eq!(reader.token(), writer.token());
                reader
            }
            Work::Semaphore => {
                let (path, count) = (Lock::Semaphore.path(), locker.shared_count("/permits", PERMITS as i32)?);
                let (is_counted, start) = (fastrand::bool(), now());
                let semaphore = match is_counted {
                    false => locker.semaphore(&path, PERMITS)?,
                    true => locker.semaphore_with_count(&path, &count)?,
                };
                locks = &locks[..pick(&[1, 1, PERMITS])];
                let guard = take!(semaphore.permits(locks.len())?, lock, lock_timeout);
                let is_lowered = self.run.limit_lowered.get().is_some_and(|since| since < start);
                if is_counted && is_lowered && locks.len() > 1 && self.run.judge.rewinds() == 0 {
                    self.run.judge.flaw(format!("{guard:?} has more permits than the limit"));
                }
                guard
            }
            Work::Election => {
                let election = locker.election(&Lock::Election.path())?;
                if fastrand::bool() {
                    return election.lead(async |hold| self.hold(&hold, locks, None).await).await;
                }
                take!(election, campaign, campaign_timeout)
            }
            Work::Controller => {
                let term = take!(locker.controller(self.client as i32)?, campaign, campaign_timeout);
                epoch = Some(term.epoch());
                term.into()
            }
            Work::Broker => take!(locker.cluster("/")?.broker(1, "")?, register, register_timeout),
            Work::Cached => {
                let keep = part(self.run.plan.timeout, 0.0, pick(&[0.0, 0.1, 2.0]));
                take!(mutex(Lock::Cached)?.cached(keep), lock, lock_timeout)
            }
            Work::Shards => {
                let cycles = locks.iter().map(async |&shard| {
                    self.run.attempts.update(|attempts| attempts + 1);
                    scopeguard::defer!(_ = self.run.judge.fairness.stir(shard, now()););
                    let guard = take!(mutex(shard)?, lock, lock_timeout);
                    self.hold(&guard, &[shard], None).await;
                    Ok(())
                });
                return join_all(cycles).await.into_iter().collect();
            }
            Work::Curator => return self.attempt_as_curator().await,
            Work::Keys => return Box::pin(keys::use_and_close(self, limit)).await,
            Work::Writer => return keys::write(self).await,
        };
        self.hold(&guard, locks, epoch).await;
        if fastrand::bool() { guard.unlock().await } else { Ok(()) }
    }

    /// Each attempt has a session of its own, whose end releases the lock. It has no lease, so it counts as
    /// the holder for exactly as long as its node stands.
    async fn attempt_as_curator(&self) -> Result<(), Error> {
        let locker = super::connect(&self.run.plan, self.client);
        let (node, token) = zklock::sim::rig::curator::lock(&locker, Lock::Mutex.path()).await?;
        let tenure = Tenure { client: self.client, lock: Lock::Mutex, token, ..Tenure::default() };
        let index = self.run.judge.granted(tenure, &node, None, None);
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
    async fn hold(&self, hold: &Hold, locks: &[Lock], epoch: Option<i32>) {
        let (judge, client) = (&self.run.judge, self.client);
        let shared = matches!(self.work, Work::Read | Work::Downgrade | Work::Semaphore);
        hold.check().expect("a guard is valid when it is handed out");
        let record = |(&lock, node): (&Lock, &str)| {
            let token =
                if lock == Lock::Semaphore { 0 } else { hold.token_for(&lock.path()).unwrap_or(hold.token()).get() };
            let place = epoch.map_or(token, i64::from);
            judge.granted(
                Tenure { client, lock, shared, cached: self.work == Work::Cached, token, place, ..Tenure::default() },
                node,
                Some(hold),
                self.asked.get().filter(|_| lock == locks[0]),
            )
        };
        let tenures = Vec::from_iter(locks.iter().zip(zklock::sim::rig::node_paths(hold)).map(record));
        let tenures = scopeguard::guard(tenures, |tenures| tenures.into_iter().for_each(|index| judge.released(index)));
        let note_writer = || judge.writers.borrow_mut().extend(locks.iter().map(|lock| (client, lock.path())));
        let work = async {
            if !shared && fastrand::u8(..4) == 0 {
                note_writer();
                let _ = self.increment(hold, locks[0], tenures[0]).await;
            }
            match (self.work, fastrand::bool()) {
                (Work::SlowMutex, true) => self.start_cooldown(hold).await,
                (Work::Broker, true) => _ = self.locker.transaction(hold).set_data(hold.path(), "new").commit().await,
                _ => {}
            }
            if fastrand::u8(..8) == 0 {
                timeout(self.dwell(), hold.contended()).await;
            } else {
                sleep(self.dwell()).await;
            }
            self.run.unless_frozen().await;
            // This write races with the release.
            if !shared && fastrand::u8(..if self.work == Work::Cached { 3 } else { 12 }) == 0 {
                note_writer();
                let write = self.locker.transaction(hold).set_data(STAMPS, tenures[0].to_string());
                machine::spawn(machine::current(), async { drop(write.commit().await) });
                sleep(part(self.run.plan.ensemble.latency, 0.0, 2.0)).await;
            }
        };
        // Checked at both ends, since `with_lock` drops a body whose hold has ended.
        let is_safe = judge.fairness.terms.get().is_some();
        let _kept = scopeguard::guard((), |()| match hold.check() {
            Err(Error::Lost { reason, .. }) if is_safe && reason != LossReason::Released => {
                judge.flaw(format!("within the documented limits, client {client} lost {locks:?}: {reason}"));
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

    /// Two runs must be a period apart, which the servers count in milliseconds.
    async fn start_cooldown(&self, hold: &Hold) {
        let (period, start) = (self.run.plan.timeout / 2, now());
        if self.locker.start_cooldown(hold, period).await.is_ok()
            && let Some(last) = self.run.cooldown.replace(Some(start))
            && now() + Duration::from_millis(1) < last + period
            && self.run.judge.rewinds() == 0
        {
            self.run.judge.flaw(format!("a run began within {period:?} of that at {last:?}"));
        }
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
