//! How many ephemeral nodes a locker may have.
//!
//! The server ends a session with one transaction that names all its nodes, and cannot read back one of over
//! 2 MB. Two counts keep a session below that. The [`Room`] here counts the nodes that callers want, and
//! refuses a caller at once. The session's books count the nodes that exist, and make a create wait for those
//! that are on their way out.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::error::Error;

/// Bytes of path in all the nodes of a session.
pub(super) const SESSION_BYTES: usize = 1_800_000;
/// What a node's name and framing add to its locker node's path.
const NAME_BYTES: usize = 64;

#[derive(Debug)]
pub(crate) struct Room {
    chroot_bytes: usize,
    /// The sum of all [`Share`]s. Only [`overdraw`](Self::overdraw) can take it past [`SESSION_BYTES`].
    used: AtomicUsize,
    /// How many of the session's nodes cannot be deleted, and the last reason.
    stuck: Mutex<Option<(usize, Error)>>,
}

/// One node's part of the room.
#[derive(Debug)]
pub(crate) struct Share(Arc<Room>, usize);

impl Drop for Share {
    fn drop(&mut self) {
        self.0.used.fetch_sub(self.1, Relaxed);
    }
}

impl Room {
    pub(super) fn new(chroot: &str) -> Arc<Self> {
        Arc::new(Self { chroot_bytes: chroot.len(), used: AtomicUsize::new(0), stuck: Mutex::default() })
    }

    /// What a node at `path`, or directly under it, counts for.
    pub(crate) fn bytes(&self, path: &str) -> usize {
        self.chroot_bytes + path.len() + NAME_BYTES
    }

    /// Refuses a call whose nodes count for `bytes`, if they would not fit even an empty locker. `path` is for the error.
    pub(crate) fn check(&self, path: &str, bytes: usize) -> Result<(), Error> {
        let too_many = || exceeded(path, &format!("and this call alone needs {bytes}; ask for fewer at a time"));
        if bytes > SESSION_BYTES { Err(too_many()) } else { Ok(()) }
    }

    pub(crate) fn share(self: &Arc<Self>, path: &str) -> Result<Share, Error> {
        let bytes = self.bytes(path);
        let add = |used| Some(used + bytes).filter(|sum| *sum <= SESSION_BYTES);
        if self.used.fetch_update(Relaxed, Relaxed, add).is_ok() {
            return Ok(Share(self.clone(), bytes));
        }
        mark!("a locker's room is full");
        let remedy = match &*self.stuck.lock() {
            Some((count, error)) => format!("{count} of its nodes were released but cannot be deleted: {error}"),
            None => "release some, or spread them over more lockers".into(),
        };
        Err(exceeded(path, &format!("at {bytes} for this one; {remedy}")))
    }

    /// The share of a node that exists whether or not there is room, such as one that the server refuses to delete.
    pub(crate) fn overdraw(self: &Arc<Self>, path: &str) -> Share {
        self.used.fetch_add(self.bytes(path), Relaxed);
        Share(self.clone(), self.bytes(path))
    }

    /// Whether half of it is free. Only then is any spent on nodes that merely save time.
    pub(crate) fn is_ample(&self) -> bool {
        self.used.load(Relaxed) < SESSION_BYTES / 2
    }

    /// Counts a node that cannot be deleted, for as long as the result lives.
    pub(super) fn count_stuck(&self, error: Error) -> impl Sized {
        let mut stuck = self.stuck.lock();
        *stuck = Some((stuck.take().map_or(1, |(count, _)| count + 1), error));
        scopeguard::guard(&self.stuck, |stuck| {
            let mut stuck = stuck.lock();
            *stuck = stuck.take().map(|(count, error)| (count - 1, error)).filter(|(count, _)| *count > 0);
        })
    }
}

fn exceeded(path: &str, details: &str) -> Error {
    let limit =
        format!("a locker's holders, waiters and other ephemeral nodes may have {SESSION_BYTES} bytes of path in all");
    Error::limit(path, format!("{limit}, {details}"))
}
