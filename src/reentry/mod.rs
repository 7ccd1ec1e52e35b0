//! Re-entry, as a thin layer over any lock: by explicit owner, or by enclosing `with_lock`.

mod owner;
mod scope;

pub use owner::Owner;
pub(crate) use scope::{Scope, forbid_nested_wait};

use crate::error::Error;
use crate::guard::{Guard, WeakGuard};
use crate::id::LockId;

/// The way in which a lock is held.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Access {
    Exclusive,
    Shared,
    Permits(usize),
}

/// What one owner or scope holds of one lock.
#[derive(Debug, Clone, Default)]
struct Held {
    exclusive: WeakGuard,
    shared: WeakGuard,
}

impl Held {
    fn get(&self, access: Access) -> &WeakGuard {
        if access == Access::Exclusive { &self.exclusive } else { &self.shared }
    }

    fn set(&mut self, access: Access, guard: WeakGuard) {
        *(if access == Access::Exclusive { &mut self.exclusive } else { &mut self.shared }) = guard;
    }

    fn is_empty(&self) -> bool {
        self.exclusive.count() + self.shared.count() == 0
    }

    /// Another guard if the lock is held that way, `None` if it has to be acquired.
    fn reenter(&self, id: &LockId, access: Access) -> Result<Option<Guard>, Error> {
        match self.get(access).upgrade() {
            Some(guard) => revalidate(guard).map(Some),
            None if access == Access::Exclusive && self.shared.count() > 0 => Err(Error::Deadlock {
                path: id.path().into(),
                cause: "the caller holds it for reading; release the read lock before taking the write lock",
            }),
            None => Ok(None),
        }
    }
}

/// Another guard of a lock that an enclosing `with_lock` holds. Its write hold covers reading too.
pub(crate) fn reenter_scope(id: &LockId, access: Access) -> Result<Option<Guard>, Error> {
    let held = Scope::current().held(id);
    held.reenter(id, if held.exclusive.count() > 0 { Access::Exclusive } else { access })
}

/// Loss is final: a lost hold cannot be entered again.
pub(crate) fn revalidate(guard: Guard) -> Result<Guard, Error> {
    guard.check().map(|()| guard)
}
