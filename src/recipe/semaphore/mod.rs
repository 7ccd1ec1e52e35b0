//! The semaphore, in the layout of Curator's `InterProcessSemaphoreV2`.
//!
//! A caller takes the mutex at `locks/`, creates its nodes under `leases/`, waits until they are
//! within the limit, and releases the mutex. That turnstile makes it fair. Since a caller creates
//! all its permits in one pass, no two callers each hold a part of what both need.
//!
//! A caller may ask for its permits in the same round trip as for the turnstile. Curator counts every permit
//! as taken, so it gives them back at once unless it is first there. It also does so if there is no room,
//! since only a permit's node that is younger than the turnstile's shows as waiting.

mod reads;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::Duration;

use futures_util::TryFutureExt;
use futures_util::future::{join, try_join};
pub(super) use reads::participants_at;
use reads::{check_path, has_more_than, until_contended, vet_path};

use super::count::{CountNode, Reading, SharedCount};
use super::participants;
use crate::blocking::also_blocking;
use crate::error::{DeadlockKind, Error};
use crate::lock::reentry::{Access, enclosing_permits};
use crate::lock::{Guard, Lock, LockId, Participant, Recipe, Wait};
use crate::queue::{Attempt, Data, Guessed, Joined, Kind, PERMITS, PermitCall, Queues, Rule, TURNSTILE};
use crate::session::{path, shared};

/// How long a try waits at the turnstile before it looks for room a second time.
const FIRST_PAUSE: Duration = Duration::from_millis(100);

/// A fair semaphore. It shares a path with Curator's `InterProcessSemaphoreV2`, and with a limit of
/// one, with `InterProcessSemaphoreMutex`.
///
/// [`Lock`] has its verbs. Locking it takes one permit; [`permits`](Self::permits) gives a handle that takes several at
/// once. It is not reentrant. A fixed limit is stored nowhere, so every user of the path must pass
/// the same one.
///
/// It keeps its nodes under `locks` and `leases` in its path, so take no other lock on those two. Callers ask for
/// permits one at a time, through a mutex at `locks`. So while permits are free, even a try waits there for the callers
/// ahead of it. When a shared count drops, holders keep their permits, and nobody is granted one beyond the new limit.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let zk = zklock_testcontainers::ZooKeeper::start()?;
/// # let locker = zklock::Locker::connect(&zk.connect_string()).await?;
/// let exports = locker.semaphore("/exports", 3)?;
/// let one = exports.lock().await?;
/// let two = exports.permits(2)?.lock().await?;
/// assert!(matches!(exports.try_lock().await, Err(zklock::Error::Busy { .. })));
/// # Ok(()) }
/// ```
pub type Semaphore = Lock<SemaphoreRecipe>;

#[derive(Debug, Clone)]
pub struct SemaphoreRecipe {
    queues: Arc<Queues>,
    id: LockId,
    turnstile: Arc<str>,
    permits_path: Arc<str>,
    limit: Limit,
    permits: usize,
    data: Data,
    /// Whether the path has ever been seen to be free of other recipes.
    vetted: Arc<AtomicBool>,
}

#[derive(Debug, Clone, Hash)]
enum Limit {
    Fixed(usize),
    Shared(CountNode),
}

also_blocking!(
    /// Several permits at once.
    impl Semaphore {
        /// A handle on the same semaphore that takes `count` permits at once, all or none.
        ///
        /// # Errors
        ///
        /// [`Error::InvalidInput`] for zero, or for more than a fixed limit.
        pub fn permits(&self, count: usize) -> Result<Self, Error> {
            let invalid = |cause| Err(Error::invalid(format!("number of permits {count}"), cause));
            match self.0.limit {
                _ if count == 0 => invalid("it must be at least 1".into()),
                Limit::Fixed(limit) if count > limit => invalid(format!("the semaphore has only {limit}")),
                _ => Ok(Self(SemaphoreRecipe { permits: count, ..self.0.clone() })),
            }
        }
    }
);

impl Recipe for SemaphoreRecipe {
    fn id(&self) -> &LockId {
        &self.id
    }

    async fn take(&self, wait: Wait) -> Result<Guard, Error> {
        let room = &self.queues.session.room;
        let permits = room.bytes(&self.permits_path).saturating_mul(self.permits);
        room.check(self.id.path(), permits.saturating_add(room.bytes(&self.turnstile)))?;
        let take = |attempt: Attempt| async move {
            let attempt = attempt.in_semaphore();
            loop {
                match self.pass_turnstile(&attempt).await {
                    Ok(guard) if guard.check().is_ok() => return Ok(guard),
                    Ok(_) | Err(Error::Lost { .. }) => {}
                    Err(error) => return Err(error),
                }
            }
        };
        self.queues.within(self.id.path(), wait, take).await
    }

    fn with_data(&self, data: Vec<u8>) -> Result<Self, Error> {
        Ok(Self { data: Data::queued(self.id.path(), Kind::Permit, data)?, ..self.clone() })
    }

    fn participants(&self) -> impl Future<Output = Result<Vec<Participant>, Error>> {
        participants::at(&self.queues, &self.id.path)
    }

    fn access(&self) -> Access {
        Access::Permits(self.permits)
    }

    fn check_wait(&self, wait: Wait) -> Result<(), Error> {
        match self.limit {
            Limit::Fixed(limit) if wait != Wait::Never && enclosing_permits(&self.id) > limit - self.permits => {
                Err(Error::deadlock(self.id.path(), DeadlockKind::NestedPermits))
            }
            _ => Ok(()),
        }
    }
}

impl SemaphoreRecipe {
    pub(crate) fn fixed(queues: Arc<Queues>, path: &str, limit: usize) -> Result<Self, Error> {
        if limit == 0 {
            return Err(Error::invalid("semaphore limit", "it must be at least 1"));
        }
        Self::new(queues, path, Limit::Fixed(limit))
    }

    pub(crate) fn shared(queues: Arc<Queues>, path: &str, count: &SharedCount) -> Result<Self, Error> {
        if count.node.path.strip_prefix(path).is_some_and(|rest| rest.is_empty() || rest.starts_with('/')) {
            return Err(Error::invalid(
                format!("count path {:?}", count.node.path),
                "it must lie outside the semaphore's path",
            ));
        }
        Self::new(queues, path, Limit::Shared(count.node.clone()))
    }

    fn new(queues: Arc<Queues>, path: &str, limit: Limit) -> Result<Self, Error> {
        let (id, child) = (queues.lock_id(path)?, |name| path::join(path, name).into());
        let (turnstile, permits_path) = (child(TURNSTILE), child(PERMITS));
        Ok(Self {
            id,
            turnstile,
            permits_path,
            queues,
            limit,
            permits: 1,
            data: Data::default(),
            vetted: Arc::default(),
        })
    }

    async fn pass_turnstile(&self, attempt: &Attempt) -> Result<Guard, Error> {
        let (session, path) = (&self.queues.session, &self.id.path);
        if !self.vetted.load(Ordering::Relaxed) {
            // The turnstile's own node would stay, and other clients take any child for a contender.
            let path = path.clone();
            session.repeat(shared(path.clone(), move |link| vet_path(link, path))).await?;
            self.vetted.store(true, Ordering::Relaxed);
        }
        let (turnstile, guessed) = match self.limit {
            Limit::Fixed(limit) if attempt.may_guess() && !attempt.has_neighbour_at(&self.turnstile) => {
                self.guess_turnstile(attempt, limit).await?
            }
            _ => (self.take_turnstile(attempt).await?, None),
        };
        let permits = match guessed {
            Some(permits) => Ok(permits),
            None => self.take_permits(attempt, &turnstile).await,
        };
        let guard = match permits {
            Ok(permits) => Guard::over(path.clone(), permits),
            Err(error) => return Err(Guard::roll_back(vec![turnstile], error).await),
        };
        let limit = self.limit.clone();
        self.queues.look_out(&guard, move |link, hold| until_contended(link, hold, limit.clone()));
        Ok(guard)
    }

    /// Takes the turnstile. If that was free and there was room, it also returns the permits.
    async fn guess_turnstile(&self, attempt: &Attempt, limit: usize) -> Result<(Guard, Option<Vec<Guard>>), Error> {
        let (attempt, call) = (&attempt.without_detection(), PermitCall::new(limit.try_into().unwrap_or(i64::MAX)));
        let guess = attempt.guess(&self.turnstile, Kind::Mutex, &self.data, Rule::Turn)?;
        let places = self.ask_for_permits(attempt, &call, self.permits - 1)?;
        let last = attempt.guess(&self.permits_path, Kind::Permit, &self.data, Rule::Among(call))?;
        let turnstile = match join(attempt.settle(guess), self.check_path()).await {
            (Err(error), _) => return Err(error),
            (Ok(Guessed::Free(turnstile)), Ok(())) => turnstile,
            // A failed check is made again, by the way that waits for its nodes to go.
            (Ok(Guessed::Free(turnstile)), Err(_)) => return Ok((turnstile, None)),
            (Ok(Guessed::Taken(place)), _) => {
                mark!("guessed permits are given back");
                drop((places, last));
                return Ok((attempt.await_turn(place).await?, None));
            }
        };
        let Ok(Guessed::Free(last)) = attempt.settle(last).await else { return Ok((turnstile, None)) };
        let others = attempt.await_all(places).await.ok();
        Ok((turnstile, others.map(|others| others.into_iter().chain([last]).collect())))
    }

    fn ask_for_permits(&self, attempt: &Attempt, call: &Arc<PermitCall>, count: usize) -> Result<Vec<Joined>, Error> {
        let rules = std::iter::repeat_n(Rule::Among(call.clone()), count);
        rules.map(|rule| attempt.join(&self.permits_path, Kind::Permit, &self.data, rule)).collect()
    }

    /// Another recipe makes its node and then looks for permits. We do the reverse, in the same round trip.
    async fn check_path(&self) -> Result<(), Error> {
        let path = self.id.path.clone();
        self.queues.session.repeat(move |link| check_path(link, path)).await
    }

    async fn take_turnstile(&self, attempt: &Attempt) -> Result<Guard, Error> {
        let attempt = &attempt.without_detection();
        match attempt.take_turn(&self.turnstile, Kind::Mutex, &self.data).await {
            Err(Error::Busy { .. }) => {}
            outcome => return outcome,
        }
        mark!("a try waits at the turnstile");
        // Whoever is in the turnstile may only be passing through, so even a try waits while there is room.
        let patient = attempt.patiently();
        tokio::select! {
            biased;
            turnstile = patient.take_turn(&self.turnstile, Kind::Mutex, &self.data) => turnstile,
            full = self.until_full() => full.and(Err(Error::busy(self.id.path()))),
        }
    }

    /// Looks at ever longer intervals. A watch on the permits would wake every try for each one that passes.
    async fn until_full(&self) -> Result<(), Error> {
        let mut pause = FIRST_PAUSE;
        loop {
            let (permits, room) = (self.permits_path.clone(), self.read_limit().await?.0.saturating_sub(self.weight()));
            if self.queues.session.repeat(move |link| has_more_than(link, permits, room)).await? {
                return Ok(());
            }
            self.queues.session.clock.sleep(pause).await;
            pause = pause.saturating_mul(2);
        }
    }

    async fn take_permits(&self, attempt: &Attempt, turnstile: &Guard) -> Result<Vec<Guard>, Error> {
        let (mut first, mut shared) = self.read_limit().await?;
        loop {
            let call = PermitCall::new(first);
            let places = self.ask_for_permits(attempt, &call, self.permits)?;
            // So the permits are in the turnstile's session. If that ends, they fail and we start again.
            turnstile.check()?;
            let granted = try_join(attempt.await_all(places), self.check_path()).map_ok(|(permits, ())| permits);
            let Some((count, reading)) = shared else { return granted.await };
            let mut highest = first;
            let permits = tokio::select! {
                biased;
                permits = granted => permits?,
                Err(error) = self.follow(count, reading, &call.limit, &mut highest) => return Err(error),
            };
            // News of a release can overtake news of a lower limit. Then we wait again, still first in line.
            (first, shared) = self.read_limit().await?;
            if first >= highest {
                return Ok(permits);
            }
            mark!("a limit drops during a wait for permits");
            Guard::unlock_all(permits).await;
        }
    }

    fn weight(&self) -> i64 {
        self.permits.try_into().unwrap_or(i64::MAX)
    }

    /// The limit, and where it came from if it can change.
    async fn read_limit(&self) -> Result<(i64, Option<(&CountNode, Reading)>), Error> {
        match &self.limit {
            Limit::Fixed(limit) => Ok(((*limit).try_into().unwrap_or(i64::MAX), None)),
            Limit::Shared(count) => {
                let node = count.clone();
                let reading = self.queues.session.repeat(move |link| node.read(link)).await?;
                Ok((reading.value.into(), Some((count, reading))))
            }
        }
    }

    /// Keeps `limit` up to date, and notes the `highest` that a grant may have relied on.
    async fn follow(
        &self,
        count: &CountNode,
        mut known: Reading,
        limit: &AtomicI64,
        highest: &mut i64,
    ) -> Result<Infallible, Error> {
        loop {
            let node = count.clone();
            known = self.queues.session.repeat(move |link| node.next(link, known)).await?;
            *highest = (*highest).max(known.value.into());
            limit.store(known.value.into(), Ordering::SeqCst);
            self.queues.reconsider(&self.permits_path);
        }
    }
}
