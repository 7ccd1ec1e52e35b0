//! Leader election: whoever holds a lock leads.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::FusedFuture;
use futures_util::{FutureExt, stream};

use super::Latch;
use super::mutex::MutexRecipe;
use crate::blocking::also_blocking;
use crate::clock::Clock;
use crate::data::Updates;
use crate::data::observe::{Sight, Subject};
use crate::errand::Errand;
use crate::error::Error;
use crate::lock::reentry::Scope;
use crate::lock::{AnyStoreRecipe, DistributedLock, Guard, Hold, Lock, LockId, Participant, Recipe, Wait, acquire};
use crate::queue::{Dialect, Kind, Listing, Queues, describe};
use crate::session::{Link, Until, unless};
use crate::user_code::log;

/// A leader election, on any store. Every call is a candidate of its own.
///
/// The leader has a [`Guard`], with the lease, loss signal and fencing token of a [`Mutex`](crate::Mutex).
///
/// One from [`Locker::election`](crate::Locker::election) is first come, first served, and shares a path with Curator's
/// `LeaderLatch`. Others know a candidate by its locker's [`identity`](crate::Builder::identity), or by its
/// [own data](Self::with_data). [Other stores](crate::store::Store::election) cannot say who leads.
///
/// On those stores [`leader`](Self::leader), [`participants`](Self::participants), [`observe`](Self::observe) and
/// [`with_data`](Self::with_data) give [`Error::InvalidInput`], and a lost term is given back sooner than on ZooKeeper.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let zk = zklock_testcontainers::ZooKeeper::start()?;
/// # let servers = zk.connect_string();
/// let locker = zklock::Locker::builder().identity("10.0.0.7:8080").connect(&servers).await?;
/// let election = locker.election("/scheduler")?;
///
/// let guard = election.campaign().await?;
/// assert_eq!(election.leader().await?.unwrap().identity, "10.0.0.7:8080");
/// guard.unlock().await?; // resigns
///
/// election.lead(|hold| async move { println!("leading with token {}", hold.token()) }).await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Election {
    lock: AnyStoreRecipe,
    /// For a locker's own election, the queue of that lock.
    queue: Option<MutexRecipe>,
}

also_blocking!(
    /// Standing for leader, and seeing who leads.
    impl Election {
        /// An election over a lock of any store, such as your own. Does no I/O.
        pub fn new(lock: impl DistributedLock + 'static) -> Self {
            Self { lock: AnyStoreRecipe(Arc::new(lock)), queue: None }
        }

        /// Waits to lead for as long as it takes, through outages and session expiry. Unlocking or
        /// dropping the guard resigns.
        ///
        /// The guard is for one term. If that is lost and the guard is kept, the next candidate leads a
        /// session timeout later. To stand again, call this again, or use [`lead`](Self::lead) or a [`latch`](Self::latch).
        ///
        /// # Errors
        ///
        /// As [`Lock::lock`]. [`Error::WrongRecipe`] means that earlier candidates
        /// on ZooKeeper are in the other mode.
        ///
        /// # Cancel safety
        ///
        /// Dropping the future withdraws the candidate and leaves nothing behind.
        #[doc(alias = "resign")]
        pub async fn campaign(&self) -> Result<Guard, Error> {
            self.win(Wait::Forever).await.map(Guard::into_term)
        }

        /// Leads if nobody else does. Cancel safe.
        ///
        /// # Errors
        ///
        /// As [`Lock::try_lock`].
        pub async fn try_campaign(&self) -> Result<Guard, Error> {
            self.win(Wait::Never).await.map(Guard::into_term)
        }

        /// Waits to lead for at most `timeout`. Zero means [`try_campaign`](Self::try_campaign). Cancel safe.
        ///
        /// # Errors
        ///
        /// As [`Lock::lock_timeout`].
        pub async fn campaign_timeout(&self, timeout: std::time::Duration) -> Result<Guard, Error> {
            self.win(timeout.into()).await.map(Guard::into_term)
        }

        /// Starts a candidate that stands again after each loss, until it is dropped. It does not wait.
        pub fn latch(&self) -> Latch {
            super::Latch::start(self)
        }

        /// Shares the path with Curator's `LeaderSelector` instead of its `LeaderLatch`. All candidates
        /// must be in the same mode. In [`Dialect::Kazoo`] and over any other lock it changes nothing.
        #[must_use]
        pub fn selector_mode(self) -> Self {
            match self.queue {
                Some(queue) if queue.kind == Kind::Latch => Self::in_queue(MutexRecipe { kind: Kind::Mutex, ..queue }),
                _ => self,
            }
        }

        /// A handle on the same election whose nodes carry `data`, as [`Lock::with_data`] describes.
        /// So a leader's address comes and goes with its term. Curator reads it as the participant's id.
        ///
        /// # Errors
        ///
        /// As [`Lock::with_data`].
        pub fn with_data(&self, data: impl Into<Vec<u8>>) -> Result<Self, Error> {
            match &self.queue {
                Some(queue) => queue.with_data(data.into()).map(Self::in_queue),
                None => self.lock.0.carrying(data.into()).map(Self::from),
            }
        }

        /// The first candidate in line, in either mode. A leader that has crashed is still reported
        /// until its session expires, so only [`Hold::check`] tells a candidate that it leads. Cancel safe.
        ///
        /// # Errors
        ///
        /// As [`Lock::participants`].
        pub async fn leader(&self) -> Result<Option<Participant>, Error> {
            match &self.queue {
                Some(queue) => Head(queue.id.path.clone()).read(&queue.queues).await,
                None => Ok(self.participants().await?.into_iter().next()),
            }
        }

        /// The [`leader`](Self::leader) now, and after each change. It does not stand as a candidate.
        ///
        /// The stream waits through outages and session expiry, and ends when the locker closes. A slow
        /// reader skips leaders that have come and gone. An error is reported once, and the stream
        /// looks again every second until it clears. Waiting for an item is cancel safe.
        ///
        /// For any election but a locker's own, the one item is [`Error::InvalidInput`].
        ///
        /// ```
        /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
        /// # let zk = zklock_testcontainers::ZooKeeper::start()?;
        /// # let locker = zklock::Locker::connect(&zk.connect_string()).await?;
        /// use futures_util::TryStreamExt;
        ///
        /// let election = locker.election("/scheduler")?;
        /// let mut leaders = election.observe();
        /// assert_eq!(leaders.try_next().await?, Some(None));
        /// let guard = election.campaign().await?;
        /// assert_eq!(leaders.try_next().await?.flatten().unwrap().token, guard.token());
        /// # Ok(()) }
        /// ```
        pub fn observe(&self) -> Updates<Result<Option<Participant>, Error>> {
            let Some(queue) = &self.queue else {
                let request = format!("request to observe {:?}", self.lock.id().path());
                return Updates::new(stream::iter([Err(Error::invalid(
                    request,
                    "only a locker's `election` can be observed",
                ))]));
            };
            Head(queue.id.path.clone()).observe(&queue.queues)
        }

        /// The leader, then the other candidates in order. Cancel safe.
        ///
        /// # Errors
        ///
        /// As [`Lock::participants`].
        pub async fn participants(&self) -> Result<Vec<Participant>, Error> {
            self.lock.participants().await
        }
    }
);

impl Election {
    /// Runs `body` while leading. On loss it drops the body at its next await, stands again, and
    /// calls `body` anew in the next term. Once a body returns while still leading, it resigns and
    /// returns that output.
    ///
    /// # Errors
    ///
    /// As [`campaign`](Self::campaign). Closing the locker or store ends it with [`Error::Closed`].
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the body, then resigns.
    pub async fn lead<F: Future>(&self, mut body: impl FnMut(Hold) -> F) -> Result<F::Output, Error> {
        loop {
            let guard = self.campaign().await?;
            if let Some(output) = serve_term(self.scope(&guard), guard, &mut body).await {
                return Ok(output);
            }
        }
    }

    /// As [`lead`](Self::lead), until `stop` is done. It then stops waiting, but lets a term finish: the hold is
    /// [revoked](Hold::revoked), and the body can flush and return. `None` if no body has returned while leading.
    ///
    /// # Errors
    ///
    /// As [`lead`](Self::lead).
    ///
    /// # Cancel safety
    ///
    /// As [`lead`](Self::lead).
    pub async fn lead_until<F: Future>(
        &self,
        stop: impl Future,
        mut body: impl FnMut(Hold) -> F,
    ) -> Result<Option<F::Output>, Error> {
        let mut stop = pin!(stop.map(drop).fuse());
        while !stop.is_terminated() {
            let Some(guard) = unless(&mut stop, self.campaign()).await.transpose()? else { break };
            let hold = guard.hold();
            let revoke_at_stop = (&mut stop).map(|()| hold.revoke()).then(|()| pending::<()>());
            if let Some(Some(output)) = unless(revoke_at_stop, serve_term(self.scope(&guard), guard, &mut body)).await {
                return Ok(Some(output));
            }
        }
        Ok(None)
    }

    pub(super) fn id(&self) -> &LockId {
        self.lock.id()
    }

    /// Runs `work` on the locker's thread, or on another of ours if there is no locker.
    pub(crate) fn errand(&self, work: impl Future<Output = ()> + Send + 'static) -> Result<Errand, Error> {
        match &self.queue {
            Some(queue) => Ok(Errand::on_session(&queue.queues.session, work)),
            None => Errand::elsewhere(self.id().client.clock, self.id().path(), work),
        }
    }

    pub(crate) fn at(queues: Arc<Queues>, path: &str, dialect: Dialect) -> Result<Self, Error> {
        // kazoo has no latch: its election is its lock.
        let kind = if dialect == Dialect::Curator { Kind::Latch } else { dialect.mutex() };
        MutexRecipe::new(queues, path, kind).map(Self::in_queue)
    }

    fn in_queue(queue: MutexRecipe) -> Self {
        Self { queue: Some(queue.clone()), ..Self::new(Lock(queue)) }
    }

    /// The guard keeps its node after a loss, as that of a lock does.
    pub(crate) async fn win(&self, wait: Wait) -> Result<Guard, Error> {
        acquire(&self.lock, wait).await
    }

    pub(crate) fn scope(&self, guard: &Guard) -> Scope {
        self.queue.as_ref().map_or_else(|| self.lock.scope(guard), |queue| queue.scope(guard))
    }
}

impl From<Arc<dyn DistributedLock>> for Election {
    fn from(lock: Arc<dyn DistributedLock>) -> Self {
        Self { lock: AnyStoreRecipe(lock), queue: None }
    }
}

/// Runs `body` and releases. `None` if the hold ended first, so that it is time to stand again.
pub(super) async fn serve_term<F: Future>(
    scope: Scope,
    guard: Guard,
    body: impl FnOnce(Hold) -> F,
) -> Option<F::Output> {
    let clock = guard.clock();
    match scope.run(guard, body).await {
        Ok(output) => Some(output),
        Err(error) => {
            pause_after(clock, error).await;
            None
        }
    }
}

/// What a candidate of any kind does between a lost term and its next campaign.
pub(crate) async fn pause_after(clock: Clock, error: Error) {
    log!(warn, %error, "standing again");
    // A store whose grants arrive lost must not make the caller spin.
    clock.sleep(Duration::from_millis(10)).await;
}

/// The first in line at a path.
#[derive(Clone)]
struct Head(Arc<str>);

impl Subject for Head {
    type Value = Option<Participant>;

    fn path(&self) -> &str {
        &self.0
    }

    async fn look(&self, link: &Link) -> Result<Sight<Self::Value>, Error> {
        loop {
            let mut listing = Listing::read(link, &self.0).await?;
            if listing.nodes.is_empty() {
                return Ok((None, vec![(self.0.to_string(), Until::ChildrenDiffer(listing.version))]));
            }
            // Only the leader's node is read and watched, so other candidates come and go unnoticed.
            listing.nodes.truncate(1);
            if let Some(leader) = describe(link, &self.0, &listing).await?.pop() {
                let change = (leader.node_path.clone(), Until::DataDiffers(Some(leader.mzxid)));
                return Ok((Some(leader), vec![change]));
            }
        }
    }
}
