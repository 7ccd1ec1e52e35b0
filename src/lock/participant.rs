//! What anyone can see of those who hold a lock or wait for it.

use std::time::SystemTime;

use super::FencingToken;

/// A holder of a lock or a waiter for it, in any process and any language.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Participant {
    /// Its node's data, with invalid UTF-8 replaced. It comes from another process: escape it
    /// before it goes to a terminal. After a revocation it is `__REVOKE__`.
    pub identity: String,
    /// Its data as bytes: what its recipe's `with_data` gave it, or else its locker's identity. After
    /// a revocation it is `__REVOKE__`, until a zklock contender has seen that and put its data back.
    pub data: Vec<u8>,
    /// What it asked for.
    pub kind: ParticipantKind,
    /// Whether its turn has come.
    pub holds: bool,
    /// Its node's `czxid`. That is its token, unless it is a reader that downgraded.
    pub token: FencingToken,
    /// When it joined the queue, by the server's clock.
    pub since: SystemTime,
    /// The session that owns its node.
    pub session_id: i64,
    /// Its node, relative to the chroot.
    pub node_path: String,
    /// When its node was last written.
    pub(crate) mzxid: i64,
}

/// What a [`Participant`] asked for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ParticipantKind {
    /// A mutex or the lead in selector mode; with kazoo's names, also a write lock.
    Mutex,
    /// A read lock.
    Read,
    /// A write lock.
    Write,
    /// A semaphore's permit.
    Permit,
    /// The lead in latch mode.
    Latch,
    /// The office of controller, at a path that ends in `/controller`. Its identity is `broker N`, whatever
    /// its data. Those who stand by have no node, and are not listed.
    Controller,
    /// An ephemeral sequential node of a client that we do not know. We wait behind it.
    Unknown,
}
