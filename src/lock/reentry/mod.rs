//! Re-entry, as a thin layer over any lock: by thread, by explicit owner, or by enclosing `with_lock`.

mod callers;
mod enclosing;
mod owner;
mod record;
mod scope;

use callers::Callers;
pub(crate) use enclosing::{
    Holder, Taken, enclosing_permits, forbid_nested_wait, held_by_caller, on_behalf_of, reenter_enclosing,
};
pub use owner::Owner;
pub(crate) use record::{Entries, Frame, OnThisThread, inside, with_frames};
pub(crate) use scope::Scope;

use crate::error::{DeadlockKind, Error, RecipeKind};
use crate::lock::{Guard, LockId};

/// The way in which a lock is held.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Access {
    Exclusive(RecipeKind),
    Shared(RecipeKind),
    Permits(usize),
}

impl Access {
    pub(crate) const MUTEX: Self = Self::Exclusive(RecipeKind::Mutex);
    pub(crate) const CLUSTER: Self = Self::Exclusive(RecipeKind::Cluster);

    pub(crate) fn recipe(self) -> RecipeKind {
        match self {
            Self::Exclusive(recipe) | Self::Shared(recipe) => recipe,
            Self::Permits(_) => RecipeKind::Semaphore,
        }
    }

    fn is_exclusive(self) -> bool {
        matches!(self, Self::Exclusive(_))
    }

    /// The rules of re-entry: whether a caller whose strongest hold of `id` is this may ask for `wanted`.
    fn admit(self, id: &LockId, wanted: Self) -> Result<(), Error> {
        if self.recipe() != wanted.recipe() {
            Err(Error::WrongRecipe { path: id.path().into(), recipe: self.recipe() })
        } else if wanted.is_exclusive() && !self.is_exclusive() {
            // A reader that asks to write would wait for itself.
            Err(Error::deadlock(id.path(), DeadlockKind::Upgrade))
        } else {
            Ok(())
        }
    }
}

/// Loss is final: a lost hold cannot be entered again.
pub(crate) fn revalidate(guard: Guard) -> Result<Guard, Error> {
    guard.check().map(|()| guard)
}
