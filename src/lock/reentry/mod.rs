//! Re-entry, as a thin layer over any lock: by explicit owner, or by enclosing `with_lock`.

mod enclosing;
mod holdings;
mod owner;
mod scope;

pub(crate) use enclosing::{
    HELD_BY_NEIGHBOUR, enclosing_permits, forbid_nested_wait, park_for_lock, reenter_enclosing,
};
pub(crate) use holdings::{Holder, Taken, held_by_caller, on_behalf_of};
pub use owner::Owner;
pub(crate) use scope::Scope;

use crate::error::Error;
use crate::lock::{Guard, LockId};

/// A kind of lock. Those of one kind exclude each other on a path, and only they may re-enter each other.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) enum Recipe {
    /// Also a multi-lock's parts, an election in selector mode, and every lock with kazoo's names.
    #[default]
    Mutex,
    ReadWrite,
    Latch,
    Semaphore,
    /// A controller or a broker, whose own node is at the path.
    Cluster,
}

impl Recipe {
    /// For [`Error::WrongRecipe`].
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Mutex => "a mutex (or an election in selector mode)",
            Self::ReadWrite => "a read/write lock",
            Self::Latch => "an election in latch mode",
            Self::Semaphore => "a semaphore",
            Self::Cluster => "a controller or a broker",
        }
    }
}

/// The way in which a lock is held.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Access {
    Exclusive(Recipe),
    Shared(Recipe),
    Permits(usize),
}

impl Access {
    pub(crate) const MUTEX: Self = Self::Exclusive(Recipe::Mutex);
    pub(crate) const CLUSTER: Self = Self::Exclusive(Recipe::Cluster);

    pub(crate) fn recipe(self) -> Recipe {
        match self {
            Self::Exclusive(recipe) | Self::Shared(recipe) => recipe,
            Self::Permits(_) => Recipe::Semaphore,
        }
    }

    fn is_exclusive(self) -> bool {
        matches!(self, Self::Exclusive(_))
    }

    /// The rules of re-entry: whether a caller whose strongest hold of `id` is this may ask for `wanted`.
    fn admit(self, id: &LockId, wanted: Self) -> Result<(), Error> {
        if self.recipe() != wanted.recipe() {
            Err(Error::WrongRecipe { path: id.path().into(), recipe: self.recipe().name() })
        } else if wanted.is_exclusive() && !self.is_exclusive() {
            // A reader that asks to write would wait for itself.
            let cause = "the caller holds it for reading; release the read lock before taking the write lock";
            Err(Error::deadlock(id.path(), cause))
        } else {
            Ok(())
        }
    }
}

/// Loss is final: a lost hold cannot be entered again.
pub(crate) fn revalidate(guard: Guard) -> Result<Guard, Error> {
    guard.check().map(|()| guard)
}
