//! An explicit identity for re-entry.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Access, Holder, forbid_nested_wait, on_behalf_of, revalidate};
use crate::error::{Error, RecipeKind};
use crate::lock::{Guard, LockId, Wait, WeakGuard};

/// Whoever locks with the same `Owner`, or a clone of it, re-enters instead of waiting.
///
/// It does for a piece of async work what the thread does on the JVM. Make one per request or job:
/// tasks that share an `Owner` do not exclude each other.
#[derive(Debug, Clone, Default)]
pub struct Owner(Arc<Mutex<HashMap<LockId, Slot>>>);

#[derive(Debug, Default)]
struct Slot {
    held: Held,
    /// One call at a time goes to the store. The others then re-enter what it got.
    acquiring: Arc<tokio::sync::Mutex<()>>,
}

/// What an owner holds of one lock.
#[derive(Debug, Clone, Default)]
struct Held {
    recipe: Option<RecipeKind>,
    exclusive: WeakGuard,
    shared: WeakGuard,
}

impl Held {
    /// `None` for another recipe's access.
    fn get(&self, access: Access) -> Option<&WeakGuard> {
        (self.recipe == Some(access.recipe())).then_some(if access.is_exclusive() {
            &self.exclusive
        } else {
            &self.shared
        })
    }

    fn set(&mut self, access: Access, guard: WeakGuard) {
        self.recipe = Some(access.recipe());
        *(if access.is_exclusive() { &mut self.exclusive } else { &mut self.shared }) = guard;
    }

    fn strongest(&self) -> Option<Access> {
        let exclusive = (self.exclusive.count() > 0).then_some(Access::Exclusive(self.recipe?));
        exclusive.or((self.shared.count() > 0).then_some(Access::Shared(self.recipe?)))
    }

    fn is_empty(&self) -> bool {
        self.strongest().is_none()
    }

    /// Another guard if the lock is held that way, `None` if it has to be acquired.
    fn reenter(&self, id: &LockId, access: Access) -> Result<Option<Guard>, Error> {
        match self.get(access).and_then(WeakGuard::upgrade) {
            Some(guard) => revalidate(guard).map(Some),
            None => self.strongest().map_or(Ok(()), |held| held.admit(id, access)).map(|()| None),
        }
    }
}

impl Holder for Mutex<HashMap<LockId, Slot>> {
    fn guards(&self) -> Vec<WeakGuard> {
        self.lock().values().flat_map(|slot| [slot.held.exclusive.clone(), slot.held.shared.clone()]).collect()
    }
}

impl Owner {
    /// An owner that holds nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether it has no guard of any lock.
    pub(crate) fn holds_nothing(&self) -> bool {
        self.0.lock().values().all(|slot| slot.held.is_empty())
    }

    /// Whether it has a guard of that lock, valid or not.
    pub(super) fn holds(&self, id: &LockId) -> bool {
        self.0.lock().get(id).is_some_and(|slot| !slot.held.is_empty())
    }

    pub(crate) fn as_holder(&self) -> Arc<dyn Holder> {
        self.0.clone()
    }

    /// How many guards this owner has on a lock.
    pub(crate) fn count(&self, id: &LockId, access: Access) -> usize {
        self.0.lock().get(id).and_then(|slot| slot.held.get(access)).map_or(0, WeakGuard::count)
    }

    /// Another guard of what this owner holds with that very access, valid or not.
    pub(crate) fn guard(&self, id: &LockId, access: Access) -> Option<Guard> {
        self.0.lock().get(id)?.held.get(access)?.upgrade()
    }

    /// Re-enters, or else awaits `acquire` with the time left and the owner's write guard, if any.
    pub(crate) async fn enter<F>(
        &self,
        id: &LockId,
        access: Access,
        mut wait: Wait,
        acquire: impl FnOnce(Wait, Option<Guard>) -> F,
    ) -> Result<Guard, Error>
    where
        F: Future<Output = Result<Guard, Error>>,
    {
        if let Some(guard) = self.guard(id, access) {
            return revalidate(guard);
        }
        let (acquiring, holds_nothing) = self.slot(id, |slot| (slot.acquiring.clone(), slot.held.is_empty()));
        if holds_nothing {
            // The owner's other call may be waiting for a `with_lock` around this one.
            forbid_nested_wait(id, wait)?;
        }
        let _alone = match (acquiring.try_lock(), wait) {
            (Ok(alone), _) => alone,
            (Err(_), Wait::Never) => return Err(Error::busy(id.path())),
            (Err(_), Wait::Forever) => acquiring.lock().await,
            (Err(_), Wait::For(limit)) => {
                let clock = id.client.clock;
                let start = clock.now();
                let alone = clock.timeout(limit, acquiring.lock()).await.ok_or_else(|| Error::busy(id.path()))?;
                wait = wait.less(clock.now().since(start));
                alone
            }
        };
        let held = self.slot(id, |slot| slot.held.clone());
        if let Some(guard) = held.reenter(id, access)? {
            return Ok(guard);
        }
        let acquire = pin!(acquire(wait, held.exclusive.upgrade().map(revalidate).transpose()?));
        let guard = on_behalf_of(self.as_holder(), acquire).await?;
        self.slot(id, |slot| slot.held.set(access, guard.downgrade()));
        Ok(guard)
    }

    fn slot<T>(&self, id: &LockId, with: impl FnOnce(&mut Slot) -> T) -> T {
        let mut slots = self.0.lock();
        // Sweeping only when the map is full keeps it in proportion to what is held, at constant cost.
        if slots.len() == slots.capacity() {
            slots.retain(|_, slot| Arc::strong_count(&slot.acquiring) > 1 || !slot.held.is_empty());
            let live = slots.len();
            slots.shrink_to(2 * live);
            slots.reserve(live);
        }
        with(slots.entry(id.clone()).or_default())
    }
}
