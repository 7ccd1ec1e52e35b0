//! Shards: a fixed number of pieces of work, spread over the processes that are there.
//!
//! Each [`member`] has a presence. One of them is elected [`planner`], and writes a [`plan`]. Each shard is a mutex, and
//! only that gives safety: the plan says no more than who is to ask for it. [`report`] shows it all to others.

mod member;
pub(crate) mod plan;
mod planner;
mod report;
mod tasks;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use plan::Plan;
pub use report::{ShardMember, ShardReport};

use crate::blocking::also_blocking;
use crate::data::{Updates, observe_in_tree};
use crate::error::Error;
use crate::lock::reentry::{Access, Scope};
use crate::lock::{Guard, Hold, Participant, Wait};
use crate::locker::Locker;
use crate::queue::{Attempt, Data, Dialect, Kind};
use crate::session::path;
use crate::time::ahead_of;
use crate::user_code::log;

const MOST_SHARDS: u32 = 16_384;
/// Bytes. The node of each shard has a copy.
const LONGEST_DATA: usize = 4096;

/// The children of a group's node.
const PLAN: &str = "plan";
const PLANNER: &str = "planner";
const MEMBERS: &str = "members";
const SHARDS: &str = "shards";

/// A group of processes that share a fixed number of shards evenly, and move as few as they can when one comes or goes.
///
/// [`Locker::shards`] makes one. Each shard is a mutex, so it never has two valid holds, and each owner's
/// [token](Hold::token) is greater than the last one's.
///
/// The planner starts from the stored plan. Members that start together get one plan, because it waits until none has
/// come for 0.2 s, and for at most a second. A newcomer that is slow to queue interrupts nothing. 16,384 shards fit one
/// locker under a path of 32 bytes, with the chroot.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let zk = zklock_testcontainers::ZooKeeper::start()?;
/// # let locker = zklock::Locker::connect(&zk.connect_string()).await?;
/// # let shutdown = tokio::time::sleep(std::time::Duration::from_secs(1));
/// let group = locker.shards("/indexer", 256)?.with_data("10.0.0.7:80")?;
/// group.serve_until(shutdown, |shard, hold| async move {
///     println!("serving shard {shard} with token {}", hold.token());
///     hold.revoked().await;
///     println!("flushing shard {shard}");
/// }).await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Shards {
    locker: Locker,
    pub(crate) root: Arc<str>,
    pub(crate) count: u32,
    data: Data,
    grace: Option<Duration>,
}

also_blocking!(
    /// Shards.
    impl Locker {
        /// The group at `path`, whose shards are numbered from 0 to `count - 1`. Does no I/O.
        ///
        /// # Errors
        ///
        /// [`Error::InvalidInput`] for a bad path, or a count that is not from 1 to 16,384. [`Error::LimitExceeded`] if the
        /// path is so long that one locker could not hold all the shards.
        pub fn shards(&self, path: &str, count: u32) -> Result<Shards, Error> {
            let root = self.queues.lock_id(path)?.path;
            if !(1..=MOST_SHARDS).contains(&count) {
                return Err(Error::invalid(
                    format!("shard count {count}"),
                    format!("it must be from 1 to {MOST_SHARDS}"),
                ));
            }
            // No other client shares these nodes, so they have one kind of name.
            let locker = crate::Locker { dialect: Dialect::Curator, ..self.clone() };
            let group = self::Shards { locker, root, count, data: Data::default(), grace: None };
            let (room, member) = (&self.queues.session.room, group.path_of_member(&uuid::Uuid::nil().to_string()));
            self.queues.lock_id(&member)?;
            room.check(path, room.bytes(&group.path_of(count - 1)) * count as usize + 2 * room.bytes(&member))?;
            Ok(group)
        }
    }
);

also_blocking!(
    /// Settings, and seeing who owns what.
    impl Shards {
        /// A handle on the same group whose member carries `data`, such as its address, in place of the locker's
        /// [`identity`](crate::Builder::identity). Others read it in [`owners`](Self::owners).
        ///
        /// # Errors
        ///
        /// [`Error::InvalidInput`] for more than 4,096 bytes, or the text `__REVOKE__` alone or before a colon.
        pub fn with_data(&self, data: impl Into<Vec<u8>>) -> Result<Self, Error> {
            let data = data.into();
            if data.len() > LONGEST_DATA {
                let cause = format!("it has {} bytes, and the limit is {LONGEST_DATA}", data.len());
                return Err(Error::invalid(format!("data for {:?}", self.root), cause));
            }
            Ok(Self { data: Data::queued(&self.root, Kind::Mutex, data)?, ..self.clone() })
        }

        /// The holder of each shard, by its number. It does not join the group. An owner that has crashed is still
        /// reported until its session expires. Cancel safe.
        ///
        /// It reads the node of every shard. To route requests, keep the latest item of [`observe_owners`](Self::observe_owners).
        ///
        /// # Errors
        ///
        /// [`Error::InvalidInput`] if the group has another count, [`Error::BadData`] if its plan is unreadable,
        /// [`Error::PermissionDenied`], or [`Error::Unreachable`] after the connect timeout.
        pub async fn owners(&self) -> Result<Vec<Option<Participant>>, Error> {
            self.owners_in(&report::read(&self.locker, &self.root).await?)
        }

        /// The [`owners`](Self::owners) now, and after each change. It reads only the nodes that change, and otherwise
        /// behaves as the stream of [`Locker::observe_data`].
        pub fn observe_owners(&self) -> Updates<Result<Vec<Option<Participant>>, Error>> {
            let group = self.clone();
            let owners = move |tree| group.owners_in(&report::legible(tree, &group.root)?);
            observe_in_tree(&self.locker.queues, self.root.clone(), owners)
        }
    }
);

impl Shards {
    /// A handle on the same group whose bodies have this long to return once they are asked to. The default is the session timeout.
    #[must_use]
    pub fn with_grace(&self, grace: Duration) -> Self {
        Self { grace: Some(grace), ..self.clone() }
    }

    /// Joins the group, and runs `body` for each shard that this member gets, until `shutdown` is done. Every call is a member of its own.
    ///
    /// A body works until [`Hold::revoked`], which comes when the next owner has queued, or sooner if the lease runs low. It then flushes and returns. It is
    /// dropped if it takes longer than the [grace](Self::with_grace), or if its hold is lost. One that panics or returns unasked starts
    /// again with a new hold, after a pause that grows from 0.2 to 20 s.
    ///
    /// A body is also asked to end if an operator revokes its hold. If its shard is to move and only a tenth of the
    /// session timeout is left of its lease, it is asked without a successor, so that it can still flush.
    ///
    /// After `shutdown` the member leaves, and asks each body to end once its successor has queued. It first waits for
    /// the servers to confirm that it leaves, unless they are silent for 3 s. Then it waits for the planner, and then
    /// for its successors. Each of those two waits lasts at most 2 s, or three times as long as the servers took if
    /// that is longer. After that it asks its bodies to end anyway. The call returns when all bodies have ended. It
    /// waits through outages and session expiry.
    ///
    /// A member whose task has stalled keeps its shards for as long as its session lives.
    ///
    /// The bodies run side by side within this future, so none may block. Work that a body spawns is not dropped with it, and has to
    /// watch the hold itself.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] if the group has another count, [`Error::BadData`] if its plan is unreadable when this member
    /// joins, and those of [`Lock::lock`](crate::Lock::lock). The member first leaves, as after `shutdown`. But if its locker is
    /// full, it serves the shards that fit, logs a warning, and tries the others again.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops each body, and then releases its shard.
    pub async fn serve_until<F: Future<Output = ()>>(
        &self,
        shutdown: impl Future,
        body: impl FnMut(u32, Hold) -> F,
    ) -> Result<(), Error> {
        let body = Mutex::new(body);
        self.serve(shutdown.map(drop), &|shard, guard| self.run(shard, guard, &body)).await
    }

    /// Runs one body to its end, or that of its grace or its hold, and releases.
    async fn run<F: Future<Output = ()>>(&self, shard: u32, guard: Guard, body: &Mutex<impl FnMut(u32, Hold) -> F>) {
        let within_grace = async |hold: Hold| {
            let overdue = async {
                hold.revoked().await;
                hold.clock().sleep(self.grace.unwrap_or(hold.lease().grace())).await;
            };
            let work = body.lock()(shard, hold.clone());
            if ahead_of(overdue, work).await.is_none() {
                log!(
                    warn,
                    path = hold.path(),
                    "dropped a shard's body, which was asked to end and has used up its grace"
                );
            }
        };
        // The panic hook has printed it.
        let _ = AssertUnwindSafe(Self::scope(&guard).run(guard, within_grace)).catch_unwind().await;
    }

    pub(crate) fn scope(guard: &Guard) -> Scope {
        Scope::new(&guard.client().lock(guard.path()), Access::MUTEX, guard)
    }

    async fn take(&self, shard: u32) -> Result<Guard, Error> {
        let path = Arc::from(self.path_of(shard));
        let take = async |attempt: Attempt| attempt.keeping_node().take_turn(&path, Kind::Mutex, &self.data).await;
        self.locker.queues.within(&path, Wait::Forever, take).await
    }

    fn child(&self, name: &str) -> String {
        path::join(&self.root, name)
    }

    fn path_of(&self, shard: u32) -> String {
        report::path_of(&self.root, shard)
    }

    fn path_of_member(&self, name: &str) -> String {
        format!("{}/{MEMBERS}/{name}", self.root)
    }

    /// The stored plan, if it has our count.
    fn plan_in(&self, data: &[u8]) -> Result<Plan, Error> {
        let (path, plan) = (self.child(PLAN), Plan::parse(&self.child(PLAN), data)?);
        if plan.count != self.count {
            let cause =
                format!("the group has {}; to change that, stop all its members and delete {path:?}", plan.count);
            return Err(Error::invalid(format!("shard count {} for {:?}", self.count, self.root), cause));
        }
        Ok(plan)
    }

    fn owners_in(&self, tree: &crate::Tree) -> Result<Vec<Option<Participant>>, Error> {
        tree.get(&self.child(PLAN)).map(|data| self.plan_in(data)).transpose()?;
        Ok((0..self.count).map(|shard| report::queue(tree, &self.path_of(shard)).next()).collect())
    }
}

/// An observer's next item. Its stream ends only when the locker closes.
async fn next<T>(updates: &mut Updates<Result<T, Error>>) -> Result<T, Error> {
    updates.next().await.unwrap_or(Err(Error::Closed))
}
