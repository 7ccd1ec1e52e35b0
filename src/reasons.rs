//! What the fields of an [`Error`](crate::Error) can say.

use std::fmt;
use std::time::Duration;

/// Why a [`Hold`](crate::Hold) ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LossReason {
    /// The servers did not confirm the session in time, so the lock may soon go to someone else.
    LeaseExpired,
    /// The session ended.
    SessionExpired,
    /// Someone deleted the holder's node.
    NodeDeleted,
    /// Someone rewrote a controller's or broker's node, or the node that counts its epochs.
    Superseded,
    /// The locker was closed.
    Closed,
    /// The guard was unlocked or dropped.
    Released,
}

impl fmt::Display for LossReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::LeaseExpired => "its lease ran out",
            Self::SessionExpired => "its session expired",
            Self::NodeDeleted => "its node was deleted",
            Self::Superseded => "its node or its epoch was rewritten",
            Self::Closed => "its locker was closed",
            Self::Released => "it was released",
        })
    }
}

/// Why a wait would never end: see [`Error::Deadlock`](crate::Error::Deadlock).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeadlockKind {
    /// An enclosing `with_lock` holds the lock, and this call does not re-enter it.
    Nested,
    /// Enclosing `with_lock` calls hold so many of a semaphore's permits that too few are left.
    NestedPermits,
    /// The caller holds the read lock, and has asked for the write lock.
    Upgrade,
    /// A blocking call would stop the thread on which another task holds the lock.
    SameThread,
    /// A log subscriber, waker or destructor made a blocking call on a thread that zklock needs to answer it.
    LibraryThread,
    /// [Deadlock detection](crate::Builder::detect_deadlocks) has found a cycle, and the caller joined it last.
    Cycle,
}

impl fmt::Display for DeadlockKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Nested => {
                "an enclosing `with_lock` holds it; to re-enter, use `with_lock` on a reentrant lock, \
                 or make the outer call `with_lock_as`"
            }
            Self::NestedPermits => "enclosing `with_lock` calls hold too many of its permits",
            Self::Upgrade => "the caller holds it for reading; release the read lock before taking the write lock",
            Self::SameThread => {
                "another task took it on this thread, and cannot release it while the thread waits; \
                 use the async API in tasks, and release what a `spawn_blocking` job has acquired before it returns"
            }
            Self::LibraryThread => "a log subscriber, waker or destructor made a blocking call on zklock's own thread",
            Self::Cycle => "the caller is the last to have joined a cycle of waits",
        })
    }
}

/// A kind of lock: see [`Error::WrongRecipe`](crate::Error::WrongRecipe). Only locks of one kind exclude or
/// re-enter each other on a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RecipeKind {
    /// Also a multi-lock's parts, an election in selector mode, and every lock with kazoo's names.
    Mutex,
    /// A read/write lock.
    ReadWrite,
    /// An election in latch mode.
    Latch,
    /// A semaphore.
    Semaphore,
    /// A semaphore one level up, which keeps its permits at this path.
    ParentSemaphore,
    /// kazoo's `Semaphore`, which zklock cannot share.
    KazooSemaphore,
    /// A controller or a broker, whose own node is at the path.
    Cluster,
}

impl fmt::Display for RecipeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Mutex => "a mutex (or an election in selector mode)",
            Self::ReadWrite => "a read/write lock",
            Self::Latch => "an election in latch mode",
            Self::Semaphore => "a semaphore",
            Self::ParentSemaphore => "a semaphore on the parent path",
            Self::KazooSemaphore => "kazoo's own Semaphore",
            Self::Cluster => "a controller or a broker",
        })
    }
}

/// A store's wait for a hold to run out, where it cannot know whether that hold has ended.
///
/// It is the `cause` of an [`Error::Busy`](crate::Error::Busy). While a Redis server grants no lock at all, it is
/// the `source` of an [`Error::Unreachable`](crate::Error::Unreachable).
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error(
    "{kind}, so the lock is withheld for another {}s at most, in case it is still in use; {} sets that wait",
    left.as_millis().div_ceil(1000).max(1),
    kind.setting()
)]
#[non_exhaustive]
pub struct Delay {
    /// What has happened.
    pub kind: DelayKind,
    /// How much of the wait was left, at most.
    pub left: Duration,
}

/// What a [`Delay`] waits out.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DelayKind {
    /// The holder's session ended without a release, on PostgreSQL.
    SessionEnded,
    /// The same on Consul, which then has a lock-delay on the key.
    LockDelay,
    /// The holder of a Kubernetes Lease seems to have crashed. Each store counts this wait for itself.
    LeaseNotRenewed,
    /// The holder's key on Redis is gone before its time.
    KeyGone,
    /// Redis has started, and may have forgotten a hold.
    RedisStarted,
    /// A Redis replica has become the primary, and may lack a hold.
    RedisPromoted,
    /// A PostgreSQL standby has become the primary, and may lack a hold.
    PostgresPromoted,
}

impl DelayKind {
    /// What decides how long the delay is.
    fn setting(self) -> &'static str {
        match self {
            Self::RedisStarted | Self::RedisPromoted => "`restart_delay` or `ttl`",
            Self::PostgresPromoted => "`ttl`",
            _ => "the holder's `ttl`",
        }
    }
}

impl fmt::Display for DelayKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::SessionEnded => "its last holder's session ended without a release",
            Self::LockDelay => "its last holder's session ended without a release, and Consul has a lock-delay on it",
            Self::LeaseNotRenewed => "the holder of its Lease seems to have stopped renewing it",
            Self::KeyGone => "its key has been evicted or deleted",
            Self::RedisStarted => "Redis has just started",
            Self::RedisPromoted => "Redis seems to have been promoted from a replica",
            Self::PostgresPromoted => "PostgreSQL has been promoted from a standby",
        })
    }
}

/// A lock in a cycle of waits, and who holds it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Blocker {
    /// The lock's path.
    pub path: String,
    /// The first 200 characters of the holder's identity. It comes from another process: escape it before
    /// it goes to a terminal.
    pub holder: String,
    /// The holder's node, relative to the chroot.
    pub node_path: String,
}

impl Blocker {
    pub(crate) fn new(node_path: &str, identity: &[u8]) -> Self {
        let path = node_path.rsplit_once('/').unwrap_or_default().0.into();
        Self {
            path,
            holder: String::from_utf8_lossy(identity).chars().take(200).collect(),
            node_path: node_path.into(),
        }
    }
}
