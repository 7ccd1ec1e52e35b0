//! The wrapper, and the macro that gives it an async type's methods.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::StreamExt;

use super::Guard;
use super::cancel::{unless_cancelled, wait_for};
use super::guard::Owned;
use crate::error::Error;
use crate::lock::DistributedLock;
use crate::time::block_on;

/// The blocking form of a locker, store, lock or other handle. `from` makes one.
///
/// Your code names it as [`Locker`](super::Locker), [`Mutex`](super::Mutex) and so on. Their pages list the methods.
#[derive(Debug, Clone)]
#[must_use = "it does nothing until it is used, and a transaction nothing until it is committed"]
pub struct Blocking<T>(pub(crate) T);

impl<T> Blocking<T> {
    pub(crate) fn inner(&self) -> &T {
        &self.0
    }

    pub(crate) fn into_inner(self) -> T {
        self.0
    }
}

/// Takes an `impl` block, and also writes its blocking form, so that the two cannot differ.
///
/// Each method there calls the async one, and passes what that returns through [`Outcome`]. Its signature is the
/// same text, but read with the names of `blocking` in scope, and those of a `use` before the block.
/// Every method must be `pub`, and have no named type parameters. The block needs a one-line doc comment, without
/// which rustfmt would leave it alone.
macro_rules! also_blocking {
    (
        $(use $form:path as $alias:ident;)?
        #[$heading:meta] impl $(<$r:ident: $bound:ident>)? $type:ident $(<$arg:ident>)? { $($methods:tt)* }
    ) => {
        #[$heading]
        impl $(<$r: $bound>)? $type $(<$arg>)? { $($methods)* }

        #[allow(clippy::type_complexity, reason = "the signatures are the async ones")]
        const _: () = {
            use $crate::blocking::*;
            $(use $form as $alias;)?

            #[$heading]
            impl $(<$r: $bound>)? $type $(<$arg>)? { also_blocking!(@each $type $($methods)*); }
        };
    };
    (@each $type:ident $($(#[$attribute:meta])* pub $($word:ident)+ ($($inputs:tt)*) $(-> $output:ty)? $body:block)*) => {
        $(also_blocking!(@one $type $($word)+ ($($inputs)*) $($output)?);)*
    };
    // The next five rules tell the kinds of method apart, and the last writes one.
    (@one $type:ident async fn $name:ident (&self $($inputs:tt)*) $($output:ty)?) => {
        also_blocking!(@write $type $name awaited [&self,] [self.inner(),] ($($inputs)*) $($output)?);
    };
    (@one $type:ident async fn $name:ident ($(mut)? self $($inputs:tt)*) $output:ty) => {
        also_blocking!(@write $type $name awaited [self,] [self.into_inner(),] ($($inputs)*) $output);
    };
    (@one $type:ident fn $name:ident (&self $($inputs:tt)*) $($output:ty)?) => {
        also_blocking!(@write $type $name of [&self,] [self.inner(),] ($($inputs)*) $($output)?);
    };
    (@one $type:ident fn $name:ident ($(mut)? self $($inputs:tt)*) $output:ty) => {
        also_blocking!(@write $type $name of [self,] [self.into_inner(),] ($($inputs)*) $output);
    };
    (@one $type:ident fn $name:ident ($($inputs:tt)*) $output:ty) => {
        also_blocking!(@write $type $name of [] [] (, $($inputs)*) $output);
    };
    (
        @write $type:ident $name:ident $convert:ident [$($receiver:tt)*] [$($unwrapped:tt)*]
        ($(, $input:ident: $kind:ty)* $(,)?) $($output:ty)?
    ) => {
        #[doc = concat!(
            "As the async [`", stringify!($name), "`](self::", stringify!($type), "::", stringify!($name), "), for threads."
        )]
        pub fn $name($($receiver)* $($input: $kind),*) $(-> $output)? {
            Outcome::$convert(self::$type::$name($($unwrapped)* $($input),*))
        }
    };
}
pub(crate) use also_blocking;

/// What a blocking method returns, where the async one returns an `A`.
pub(crate) trait Outcome<A>: Sized {
    fn of(output: A) -> Self;

    fn awaited(call: impl Future<Output = A>) -> Self {
        Self::of(block_on(call))
    }
}

impl<T> Outcome<T> for T {
    fn of(output: T) -> T {
        output
    }
}

impl<T: Handle> Outcome<T> for Blocking<T> {
    fn of(handle: T) -> Self {
        handle.into()
    }
}

impl<T: Handle> Outcome<Result<T, Error>> for Result<Blocking<T>, Error> {
    fn of(handle: Result<T, Error>) -> Self {
        handle.map(Blocking::from)
    }
}

/// A call that returns a guard may have to wait for someone else, so a `Cancel` can end it.
impl<T: Owned> Outcome<Result<T, Error>> for Result<Guard<T>, Error> {
    fn of(owned: Result<T, Error>) -> Self {
        owned.map(Guard::new)
    }

    fn awaited(call: impl Future<Output = Result<T, Error>>) -> Self {
        wait_for(call).map(Guard::new)
    }
}

/// An async type that [`Blocking`] wraps.
pub(crate) trait Handle {
    fn on_wrap(&self) {}
}

impl Handle for crate::Locker {
    fn on_wrap(&self) {
        self.queues.session.lingers.store(true, Ordering::Relaxed);
    }
}

impl Handle for crate::store::Store {}
impl<R> Handle for crate::Lock<R> {}
impl<R> Handle for crate::Reentrant<R> {}
impl Handle for crate::RwLock {}
impl Handle for crate::SharedCount {}
impl Handle for crate::Election {}
impl Handle for crate::Latch {}
impl Handle for crate::Shards {}
impl Handle for crate::Cluster {}
impl Handle for crate::Controller {}
impl Handle for crate::Broker {}
impl Handle for crate::Transaction {}
impl<T> Handle for crate::Updates<T> {}

impl<T: Handle> From<T> for Blocking<T> {
    fn from(handle: T) -> Self {
        handle.on_wrap();
        Self(handle)
    }
}

impl<T: Handle + From<Arc<dyn DistributedLock>>> From<Arc<dyn DistributedLock>> for Blocking<T> {
    fn from(lock: Arc<dyn DistributedLock>) -> Self {
        Self(lock.into())
    }
}

/// It lets a count be passed to `semaphore_with_count`.
impl Deref for super::SharedCount {
    type Target = crate::SharedCount;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> Iterator for super::Updates<T> {
    type Item = T;

    fn next(&mut self) -> Option<T> {
        block_on(unless_cancelled(self.0.next()))?
    }
}

impl super::Locker {
    /// Connects with the default settings, as the async [`connect`](crate::Locker::connect) does.
    pub fn connect(servers: &str) -> Result<Self, Error> {
        crate::Locker::builder().connect_blocking(servers)
    }
}
