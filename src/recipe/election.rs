//! Leader election: the lowest number leads.

use std::sync::Arc;

use futures_util::Stream;

use super::candidate::campaign_verbs;
use crate::data::observe::{Sight, Subject};
use crate::error::Error;
use crate::lock::reentry::{Access, forbid_nested_wait};
use crate::lock::{Guard, LockId, Participant, Wait};
use crate::queue::{Data, Dialect, Kind, Listing, Queues, describe};
use crate::session::{Link, Until};

/// A first-come, first-served leader election. It shares a path with Curator's `LeaderLatch`.
///
/// The leader has a [`Guard`], with the lease, loss signal and fencing token of a
/// [`Mutex`](crate::Mutex). Others know a candidate by its locker's
/// [`identity`](crate::Builder::identity), or by its [own data](Self::with_data). Every call is a candidate of its own.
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
    queues: Arc<Queues>,
    id: LockId,
    kind: Kind,
    data: Data,
}

campaign_verbs!(Election);

impl Election {
    pub(crate) fn new(queues: Arc<Queues>, path: &str, dialect: Dialect) -> Result<Self, Error> {
        // kazoo has no latch: its election is its lock.
        let kind = if dialect == Dialect::Curator { Kind::Latch } else { dialect.mutex() };
        Ok(Self { id: queues.lock_id(path)?, queues, kind, data: Data::default() })
    }

    /// Shares the path with Curator's `LeaderSelector` instead of its `LeaderLatch`. All candidates
    /// must be in the same mode. In [`Dialect::Kazoo`] it changes nothing.
    #[must_use]
    pub fn selector_mode(self) -> Self {
        Self { kind: if self.kind == Kind::Latch { Kind::Mutex } else { self.kind }, ..self }
    }

    /// A handle on the same election whose nodes carry `data`, as [`Mutex::with_data`](crate::Mutex::with_data) describes.
    /// So a leader's address comes and goes with its term. Curator reads it as the participant's id.
    ///
    /// # Errors
    ///
    /// As [`Mutex::with_data`](crate::Mutex::with_data).
    pub fn with_data(&self, data: impl Into<Vec<u8>>) -> Result<Self, Error> {
        Ok(Self { data: Data::queued(self.id.path(), self.kind, data.into())?, ..self.clone() })
    }

    /// The first candidate in line, in either mode. A leader that has crashed is still reported
    /// until its session expires, so only [`Hold::check`](crate::Hold::check) tells a candidate that it leads. Cancel safe.
    ///
    /// # Errors
    ///
    /// As [`Locker::participants`](crate::Locker::participants).
    pub async fn leader(&self) -> Result<Option<Participant>, Error> {
        Head(self.id.path.clone()).read(&self.queues).await
    }

    /// The [`leader`](Self::leader) now, and after each change. It does not stand as a candidate.
    ///
    /// The stream waits through outages and session expiry, and ends when the locker closes. A slow
    /// reader skips leaders that have come and gone. An error is reported once, and the stream
    /// looks again every second until it clears. Waiting for an item is cancel safe.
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
    pub fn observe(&self) -> impl Stream<Item = Result<Option<Participant>, Error>> + Send + Unpin + use<> {
        Head(self.id.path.clone()).observe(&self.queues)
    }

    /// The leader, then the other candidates in order. Cancel safe.
    ///
    /// # Errors
    ///
    /// As [`Locker::participants`](crate::Locker::participants).
    pub async fn participants(&self) -> Result<Vec<Participant>, Error> {
        self.queues.participants(&self.id.path).await
    }

    pub(crate) fn id(&self) -> &LockId {
        &self.id
    }

    pub(crate) fn access(&self) -> Access {
        self.kind.access()
    }

    /// The guard keeps its node after a loss, as that of a lock does.
    pub(crate) async fn acquire(&self, wait: Wait) -> Result<Guard, Error> {
        forbid_nested_wait(&self.id, wait)?;
        self.queues.acquire(&self.id, self.kind, &self.data, wait).await
    }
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
