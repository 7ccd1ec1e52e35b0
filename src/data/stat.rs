//! What the server records about a node.

use crate::session;

/// What the server records about a node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stat {
    /// How many times its data has been set. A node that is deleted and made again restarts at 0.
    pub version: i32,
    /// The transaction that created it.
    pub czxid: i64,
    /// The transaction that last set its data.
    pub mzxid: i64,
    /// The session that it goes with, if it is ephemeral. Compare it with [`Locker::session_id`](crate::Locker::session_id).
    pub ephemeral_owner: Option<i64>,
}

impl Stat {
    pub(crate) fn new(stat: &session::Stat) -> Self {
        let ephemeral_owner = Some(stat.ephemeral_owner).filter(|owner| *owner != 0);
        Self { version: stat.version, czxid: stat.czxid, mzxid: stat.mzxid, ephemeral_owner }
    }
}
