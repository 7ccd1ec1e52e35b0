//! Letting the callers that wait for the same thing share one piece of work, and its requests.
//!
//! The work belongs to none of them. It goes on while any of them waits, and is dropped with the last.

use std::any::{Any, TypeId};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::ops::Deref;
use std::rc::{Rc, Weak};

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, WeakShared};
use tokio::sync::Semaphore;

/// How many looks at one thing may be under way. Further callers share the next.
const MOST_LOOKS: usize = 2;

/// The kind of work, a path, and a hash of whatever else tells it from other work there.
type Key = (TypeId, Rc<str>, u64);

/// Each value that has a [`Common`], and no other.
#[derive(Default)]
pub(crate) struct Sharing(RefCell<BTreeMap<Key, Weak<dyn Any>>>);

/// A value that all callers at one path have in common, for as long as any of them keeps it.
pub(crate) struct Common<T> {
    value: T,
    key: Key,
    all: Rc<Sharing>,
}

impl<T> Deref for Common<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Drop for Common<T> {
    fn drop(&mut self) {
        self.all.0.borrow_mut().remove(&self.key);
    }
}

struct Group<T> {
    /// The work that a newcomer may still join.
    open: RefCell<Option<WeakShared<LocalBoxFuture<'static, T>>>>,
    looks: Semaphore,
}

impl<T> Default for Group<T> {
    fn default() -> Self {
        Self { open: RefCell::new(None), looks: Semaphore::new(MOST_LOOKS) }
    }
}

impl<T: Clone + 'static> Group<T> {
    async fn join<F: Future<Output = T> + 'static>(&self, start: impl FnOnce() -> F) -> T {
        let open = self.open.borrow().as_ref().and_then(WeakShared::upgrade);
        let work = open.unwrap_or_else(|| {
            let work = start().boxed_local().shared();
            self.open.replace(work.downgrade());
            work
        });
        work.await
    }
}

impl Sharing {
    pub(crate) fn common<T: Default + 'static>(self: &Rc<Self>, path: &str) -> Rc<Common<T>> {
        self.get((TypeId::of::<T>(), path.into(), 0))
    }

    fn get<T: Default + 'static>(self: &Rc<Self>, key: Key) -> Rc<Common<T>> {
        let known = self.0.borrow().get(&key).and_then(Weak::upgrade);
        known.and_then(|known| known.downcast().ok()).unwrap_or_else(|| {
            let new = Rc::new(Common { value: T::default(), key: key.clone(), all: self.clone() });
            self.0.borrow_mut().insert(key, Rc::downgrade(&new) as _);
            new
        })
    }

    /// Runs `work`, or joins the same work of another caller, however far that has got. Work is the same if its
    /// future has the same type, and it has the same `path` and `variant`.
    pub(crate) async fn wait<F>(self: &Rc<Self>, path: &str, variant: impl Hash, work: impl FnOnce() -> F) -> F::Output
    where
        F: Future<Output: Clone> + 'static,
    {
        let group = self.get::<Group<F::Output>>((TypeId::of::<F>(), path.into(), digest(variant)));
        let start = || {
            let group = group.clone();
            work().inspect(move |_| drop(group.open.take()))
        };
        group.join(start).await
    }

    /// As [`wait`](Self::wait), but it joins only work that has not begun. So what that reads is no older than this call.
    pub(crate) async fn look<F>(self: &Rc<Self>, path: &str, variant: impl Hash, work: impl FnOnce() -> F) -> F::Output
    where
        F: Future<Output: Clone> + 'static,
    {
        let group = self.get::<Group<F::Output>>((TypeId::of::<F>(), path.into(), digest(variant)));
        let start = || {
            let (group, work) = (group.clone(), work());
            async move {
                let _turn = group.looks.acquire().await;
                group.open.take();
                work.await
            }
        };
        group.join(start).await
    }
}

pub(crate) fn digest(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures_util::future::join_all;

    use super::*;

    /// Work that ends once it is let through, and says how many were begun before it.
    struct Counter(Cell<usize>, Semaphore);

    impl Counter {
        fn new() -> Rc<Self> {
            Rc::new(Self(Cell::new(0), Semaphore::new(0)))
        }

        async fn count(self: Rc<Self>) -> usize {
            let serial = self.0.replace(self.0.get() + 1);
            drop(self.1.acquire().await);
            serial
        }

        async fn let_through<T>(&self, callers: impl Future<Output = T>) -> T {
            let output = tokio::join!(biased; callers, async { self.1.add_permits(1) }).0;
            self.1.forget_permits(1);
            output
        }
    }

    #[tokio::test]
    async fn a_wait_is_joined_until_it_ends_and_a_look_until_it_begins() {
        let (sharing, counter) = (Rc::<Sharing>::default(), Counter::new());
        for round in 0..2 {
            let waits = join_all((0..9).map(|_| sharing.wait("/a", (), || counter.clone().count())));
            assert_eq!(counter.let_through(waits).await, [round; 9]);
        }
        let looks = join_all((0..6).map(|_| sharing.look("/a", (), || counter.clone().count())));
        assert_eq!(counter.let_through(looks).await, [2, 3, 4, 4, 4, 4]);
        assert!(sharing.0.borrow().is_empty());
    }

    #[tokio::test]
    async fn the_work_outlives_the_caller_that_began_it_but_not_the_last() {
        let (sharing, counter) = (Rc::<Sharing>::default(), Counter::new());
        let wait = || Box::pin(sharing.wait("/a", (), || counter.clone().count()));
        let [mut first, mut second] = [wait(), wait()];
        assert!((&mut first).now_or_never().is_none() && (&mut second).now_or_never().is_none());
        drop(first);
        assert_eq!(counter.let_through(second).await, 0);
        assert!(wait().now_or_never().is_none());
        assert!(sharing.0.borrow().is_empty() && Rc::strong_count(&counter) == 1);
    }
}
