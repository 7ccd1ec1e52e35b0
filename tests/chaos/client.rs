//! A client process: this test binary again, with its orders in the environment.
//!
//! It has one `Locker`, with a proxy of its own to each server. Its tasks take three mutexes, a cached one, five more
//! whose requests are batched, a read/write lock, a semaphore of two, an election, the controller, a broker's
//! registration and a group of seven shards. Some attempts are tries, have a short timeout, or are dropped at a random
//! moment. A timed attempt may fail only with `Busy` or `Unreachable`, and an untimed one never.
//!
//! An exclusive holder reads its lock's register and writes one more in a `Transaction`, with no version check. On the
//! busiest mutex, one holder in 48 does so and the rest release at once. A holder whose lease runs out keeps its guard
//! for another `T`. It must pass no later check, and its late write must fail.
//!
//! The *steady* client's session lasts 5 `T`, so that it outlives a restart of every server. It has few tasks on the
//! busiest mutex, and meets no fault of its own but one crowd.

use std::iter::repeat_n;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{join_all, join3};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use zklock::{Error, Guard, Hold, Locker, LossReason, Owner};

use crate::child::rerun_input;
use crate::cues::{Cue, Cues};
use crate::history::{Lock, PERMITS, Reading, Report, Tenure, Write, now, observe};
use crate::naive::{self, Mistake};
use crate::process::{idle, report, running, serve};
use crate::{numbers, service};

/// The test whose first step is [`run_if_ordered`].
pub(crate) const ENTRY: &str = "the_promises_hold_under_faults";

/// How many times longer the session of the steady client lasts than those of the others.
pub(crate) const STEADY_FACTOR: u32 = 5;
/// How many tasks a [`Cue::Crowd`] brings, and how long each waits for a lock.
const CROWD: (usize, Duration) = (500, Duration::from_millis(100));
/// How often a task that waits for a cue to come or go looks for it.
const CUE_POLL: Duration = Duration::from_millis(20);

/// Whether this process's last turn on the cached mutex was on a node with the last sequence number. Its tasks then
/// keep that node busy, so that only the library can end the wait of those whose numbers have run out.
static CACHES_LAST_NUMBER: AtomicBool = AtomicBool::new(false);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Orders {
    pub(crate) client: usize,
    pub(crate) clients: usize,
    /// Whether this is the steady client, which has a longer session and fewer tasks.
    pub(crate) steady: bool,
    pub(crate) seed: u64,
    pub(crate) servers: String,
    pub(crate) session_timeout: Duration,
    /// Selects a wrong lock in place of the library.
    pub(crate) mistake: Option<Mistake>,
    pub(crate) cues: Cues,
}

/// In a client process this never returns.
pub(crate) fn run_if_ordered() {
    let Some(orders) = rerun_input() else { return };
    let orders: Orders = serde_json::from_str(&orders).unwrap();
    serve(async {
        match orders.mistake {
            Some(mistake) => naive::run(&orders, mistake).await,
            None => run(&orders).await,
        }
    });
}

async fn run(orders: &Orders) {
    let (session_timeout, extra) =
        if orders.steady { (orders.session_timeout * STEADY_FACTOR, 3) } else { (orders.session_timeout, 47) };
    let locker = Locker::builder().session_timeout(session_timeout).connect_lazy(&orders.servers).unwrap();
    let mut random = Rng::with_seed(orders.seed);
    // Several tasks on one path exercise the hand-over within a session.
    let locks = Lock::ALL.iter().chain(repeat_n(&Lock::Mutex, extra)).chain(&[Lock::Cached; 3]);
    let locks = locks.chain(&[Lock::OtherMutex, Lock::ReadWrite]);
    let mut task = |&lock| Task {
        client: orders.client,
        session_timeout: orders.session_timeout,
        cues: orders.cues.clone(),
        locker: locker.clone(),
        lock,
        cached: false,
        near_last_number: false,
        random: random.fork(),
        reports: JoinSet::new(),
    };
    let regulars = join_all(locks.map(&mut task).map(|task| tokio::spawn(task.run())));
    let member = task(&Lock::InGroup(0)).run_as_member();
    let crowds = async {
        while running() {
            if orders.cues.has(Cue::Crowd) {
                join_all((0..CROWD.0).map(|_| tokio::spawn(task(&Lock::Mutex).run_in_crowd()))).await;
            }
            sleep(CUE_POLL).await;
        }
    };
    tokio::select! {
        _ = join3(regulars, member, crowds) => {}
        outcome = service::run(&locker, orders) => panic!("the service ended: {outcome:?}"),
    }
    idle().await;
}

struct Task {
    client: usize,
    session_timeout: Duration,
    cues: Cues,
    locker: Locker,
    lock: Lock,
    /// Whether the present attempt is for a cached mutex.
    cached: bool,
    /// Whether its last grant was under a locker node that will soon run out of numbers.
    near_last_number: bool,
    random: Rng,
    /// Holds that are over, and are reported once their generation is known.
    reports: JoinSet<()>,
}

impl Task {
    async fn run(mut self) {
        while running() {
            self.cached =
                self.lock == Lock::Cached && (self.random.u8(..8) > 0 || CACHES_LAST_NUMBER.load(Ordering::Relaxed));
            let shared = self.lock == Lock::Semaphore || self.lock == Lock::ReadWrite && self.random.u8(..3) > 0;
            let short = Duration::from_micros(self.random.u64(..30_000) >> self.random.u8(..5));
            let outcome = match self.random.u8(..if self.lock == Lock::Mutex { 80 } else { 20 }) {
                0 => Some(self.attempt(shared, Some(Duration::ZERO)).await),
                1 => Some(self.attempt(shared, Some(short)).await),
                2 | 3 => timeout(short, self.attempt(shared, None)).await.ok(),
                _ => Some(self.attempt(shared, None).await.map_err(|error| panic!("an untimed wait failed: {error}"))),
            };
            self.settle(outcome, shared).await;
            // The other locks leave most of the CPU to the busiest.
            match self.lock {
                Lock::Mutex => {}
                // Until the next full second, so that they all start together.
                Lock::Shard(_) => sleep(Duration::from_nanos((1_000_000_000 - now().subsec_nanos()).into())).await,
                // The queue is to have waiters when its numbers run out.
                _ if self.near_last_number => sleep(short).await,
                Lock::Cached => sleep(short * 20).await,
                _ => sleep(short * 100).await,
            }
        }
        self.reports.join_all().await;
    }

    /// Most of a crowd asks for a lock of its own, whose long path soon fills the locker's room for nodes if the
    /// callers that have gone still count. The rest join the busiest mutex, where their holds are judged.
    async fn run_in_crowd(mut self) {
        let own = self.locker.mutex(&format!("/locks/Crowd{}", "-".repeat(250))).unwrap();
        let judged = self.random.u8(..10) == 0;
        while self.cues.has(Cue::Crowd) {
            if judged {
                let outcome = self.attempt(false, Some(CROWD.1)).await;
                self.settle(Some(outcome), false).await;
            } else if let Err(error) = own.lock_timeout(CROWD.1).await {
                self.settle(Some(Err(error)), false).await;
            }
        }
        self.reports.join_all().await;
    }

    /// Joins the group and leaves it, again and again. One body in eight does not return when it is asked to.
    async fn run_as_member(mut self) {
        let group = self.locker.shards("/group", Lock::GROUP_SIZE.into()).unwrap().with_grace(self.session_timeout / 4);
        let mut holders = JoinSet::new();
        while running() {
            let until = now() + self.session_timeout.mul_f64(self.random.f64() * 6.0);
            let shutdown = async {
                while running() && now() < until {
                    sleep(CUE_POLL).await;
                }
            };
            let body = |shard: u32, hold: Hold| {
                let (lock, (cues, locker)) = (Lock::InGroup(shard as u8), (self.cues.clone(), self.locker.clone()));
                let mut holder =
                    Self { lock, cues, locker, random: self.random.fork(), reports: JoinSet::new(), ..self };
                let ((running, ended), is_deaf) = (oneshot::channel::<()>(), self.random.u8(..8) == 0);
                // A task of its own, which can still report once the body has been dropped.
                let theirs = hold.clone();
                holders.spawn(async move {
                    report(Report::Held(holder.hold(&theirs, false, numbers::of(theirs.node_path())).await));
                    drop(running);
                });
                async move {
                    let mut ended = std::pin::pin!(ended);
                    while is_deaf || timeout(CUE_POLL * 5, &mut ended).await.is_err() {
                        let at = now();
                        hold.check().inspect(|()| report(Report::Serving(lock, at))).ok();
                        sleep(CUE_POLL * 5 * is_deaf.into()).await;
                    }
                }
            };
            group.serve_until(shutdown, body).await.unwrap();
            while holders.try_join_next().is_some() {}
        }
        holders.join_all().await;
    }

    /// Takes the outcome of an attempt, or `None` for one that was cancelled.
    async fn settle(&mut self, outcome: Option<Result<(Guard, i64), Error>>, shared: bool) {
        match outcome {
            Some(Ok((guard, place))) => self.use_guard(guard, shared, place).await,
            None | Some(Err(Error::Busy { .. } | Error::Unreachable { .. })) => report(Report::GaveUp),
            Some(Err(error)) => panic!("{:?}: {error}", self.lock),
        }
    }

    /// The guard, and its [place](Tenure::place).
    async fn attempt(&self, shared: bool, limit: Option<Duration>) -> Result<(Guard, i64), Error> {
        macro_rules! take {
            ($lock:expr, $untimed:ident, $timed:ident $(, $owner:expr)?) => {
                match limit {
                    Some(limit) => $lock.$timed($($owner,)? limit).await?,
                    None => $lock.$untimed($($owner)?).await?,
                }
            };
        }
        let (locker, path) = (&self.locker, &self.lock.path());
        let guard = match self.lock {
            _ if self.cached => take!(locker.mutex(path)?.cached(self.session_timeout / 8), lock, lock_timeout),
            Lock::Mutex | Lock::OtherMutex | Lock::SlowMutex | Lock::Cached | Lock::Shard(_) => {
                take!(locker.mutex(path)?, lock, lock_timeout)
            }
            Lock::ReadWrite if shared => take!(locker.rwlock(path)?.read(), lock, lock_timeout, &Owner::new()),
            Lock::ReadWrite => take!(locker.rwlock(path)?.write(), lock, lock_timeout, &Owner::new()),
            Lock::Semaphore => take!(locker.semaphore(path, PERMITS)?, lock, lock_timeout),
            Lock::Election => take!(locker.election(path)?, campaign, campaign_timeout),
            Lock::Controller => {
                let term = take!(locker.controller(self.client as i32)?, campaign, campaign_timeout);
                let epoch = term.epoch().into();
                return Ok((term.into(), epoch));
            }
            Lock::InGroup(_) => unreachable!("only the group takes it"),
            Lock::Broker => {
                let guard = take!(locker.cluster("/")?.broker(1, "")?, register, register_timeout);
                let token = guard.token().get();
                return Ok((guard, token));
            }
        };
        let number = numbers::of(guard.node_path());
        Ok((guard, number))
    }

    async fn use_guard(&mut self, guard: Guard, shared: bool, place: i64) {
        let node = (!numbers::queues(self.lock).is_empty()).then(|| guard.node_path().to_owned());
        self.near_last_number = node.is_some() && numbers::is_preset(place);
        if self.lock == Lock::Cached {
            CACHES_LAST_NUMBER.store(self.cached && place == numbers::LAST, Ordering::Relaxed);
        }
        let (mut tenure, locker) = (self.hold(&guard, shared, place).await, self.locker.clone());
        while self.reports.try_join_next().is_some() {}
        self.reports.spawn(async move {
            if let Some(node) = node {
                tenure.generation = numbers::generation(&locker, &node, tenure.token).await;
            }
            report(Report::Held(tenure));
        });
        if self.random.bool() {
            let outcome = guard.unlock().await;
            assert!(matches!(outcome, Ok(()) | Err(Error::Lost { .. } | Error::Unreachable { .. })), "{outcome:?}");
        }
    }

    async fn hold(&mut self, hold: &Hold, shared: bool, place: i64) -> Tenure {
        let Self { client, lock, cached, ref locker, ref cues, .. } = *self;
        let (granted, session, token) = (now(), locker.session_id(), hold.token().get());
        let mut tenure = Tenure { client, session, lock, shared, cached, token, place, granted, ..Tenure::default() };
        let dwell = match lock {
            Lock::Mutex | Lock::Cached | Lock::Shard(_) => Duration::ZERO,
            Lock::OtherMutex | Lock::ReadWrite | Lock::Semaphore => Duration::from_millis(self.random.u64(..100)),
            _ => self.session_timeout.mul_f64(self.random.f64().powi(2) / 5.0),
        };
        let brief = dwell.is_zero() && self.random.u8(..if lock == Lock::Mutex { 48 } else { 4 }) > 0;
        let (mut read, mut write) = (None, None);
        let update = async {
            if brief {
                tokio::task::yield_now().await;
                return Ok(());
            }
            let (data, stat) = locker.read(&lock.register()).await?;
            let next = read.insert(Reading::new(&data, stat.version)).value + 1;
            if !dwell.is_zero() {
                sleep(dwell).await;
            }
            if !shared {
                write = Some(Write::Unknown);
                write =
                    Some(match locker.transaction(hold).set_data(&lock.register(), next.to_string()).commit().await {
                        Ok(()) => Write::Acknowledged,
                        Err(Error::UnknownOutcome { .. }) => Write::Unknown,
                        Err(_) => Write::Refused,
                    });
            }
            // This keeps a holder that is cut off from releasing before its lease is put to the test.
            locker.read(&lock.register()).await.map(drop)
        };
        let update_and_linger = async {
            let _ = update.await;
            while cues.has(Cue::Linger) {
                sleep(CUE_POLL).await;
            }
            if let Lock::InGroup(_) = lock {
                hold.revoked().await;
            }
        };
        let work = async {
            tokio::select! {
                () = update_and_linger => {}
                _ = hold.lost() => {}
            }
        };
        let promised = observe(&mut tenure, || hold.check().ok().map(|()| hold.valid_for()), work).await;
        if let Err(Error::Lost { reason, .. }) = hold.check() {
            if reason == LossReason::LeaseExpired && tenure.valid_until.is_some() {
                (tenure.told, tenure.valid_until) = (Some(now()), Some(promised));
            }
            // A holder that winds down slowly, so that its successor can only come by expiry.
            sleep(if reason == LossReason::LeaseExpired { self.session_timeout } else { Duration::ZERO }).await;
            assert!(hold.check().is_err(), "a lost hold passed a check: {tenure:?}");
            let late = locker.transaction(hold).set_data(&lock.register(), "-1").commit().await;
            assert!(late.is_err(), "a lost hold's write landed: {tenure:?}");
        }
        Tenure { read, write, released: now(), ..tenure }
    }
}
