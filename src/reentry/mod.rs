//! Re-entry, as a thin layer over any lock: by explicit owner, or by enclosing `with_lock`.

mod owner;
mod scope;

pub use owner::Owner;
pub(crate) use scope::{Scope, forbid_nested_wait};

use crate::error::Error;
use crate::guard::Guard;
use crate::id::LockId;

/// The way in which a lock is held.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Access {
    Exclusive,
    Shared,
    Permits(usize),
}

/// A reader that asks to write would wait for itself.
fn upgrade_refused(id: &LockId) -> Error {
    let cause = "the caller holds it for reading; release the read lock before taking the write lock";
    Error::Deadlock { path: id.path().into(), cause }
}

/// Loss is final: a lost hold cannot be entered again.
pub(crate) fn revalidate(guard: Guard) -> Result<Guard, Error> {
    guard.check().map(|()| guard)
}
