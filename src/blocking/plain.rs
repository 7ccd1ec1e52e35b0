//! The blocking recipes that are not reentrant.

use std::time::Duration;

use super::cancel::wait_for;
use super::{Guard, thread, verbs};
use crate::error::Error;
use crate::lock::{Hold, Participant, Wait};
use crate::time::block_on;

/// The blocking form of [`zklock::Mutex`](crate::Mutex). A thread that locks it twice waits for itself.
#[derive(Debug, Clone)]
pub struct Mutex(pub(super) crate::Mutex);

/// The blocking form of [`zklock::CachedMutex`](crate::CachedMutex), which says what it trades.
#[derive(Debug, Clone)]
pub struct CachedMutex(crate::CachedMutex);

/// The blocking form of [`zklock::Semaphore`](crate::Semaphore).
#[derive(Debug, Clone)]
pub struct Semaphore(pub(super) crate::Semaphore);

/// The blocking form of [`zklock::MultiLock`](crate::MultiLock).
#[derive(Debug, Clone)]
pub struct MultiLock(pub(super) crate::MultiLock);

macro_rules! plain {
    ($($recipe:ty),*) => {$(
        verbs!($recipe, Guard);

        impl $recipe {
            /// A handle on the same lock whose nodes carry `data`.
            ///
            /// # Errors
            ///
            /// As the async [`Mutex::with_data`](crate::Mutex::with_data).
            pub fn with_data(&self, data: impl Into<Vec<u8>>) -> Result<Self, Error> {
                self.0.with_data(data).map(Self)
            }

            /// Who holds and who waits, in order.
            ///
            /// # Errors
            ///
            /// As the async [`Locker::participants`](crate::Locker::participants).
            pub fn participants(&self) -> Result<Vec<Participant>, Error> {
                block_on(self.0.participants())
            }

            fn take(&self, wait: Wait) -> Result<Guard, Error> {
                wait_for(self.0.acquire(wait)).map(thread::adopt).map(Guard::new)
            }
        }
    )*};
}

plain!(Mutex, CachedMutex, Semaphore, MultiLock);

impl Mutex {
    /// A handle on the same lock whose release keeps the node for up to `keep`, or until someone else asks for it.
    pub fn cached(&self, keep: Duration) -> CachedMutex {
        CachedMutex(self.0.cached(keep))
    }
}

impl Semaphore {
    /// A handle on the same semaphore that takes `count` permits at once, all or none.
    ///
    /// # Errors
    ///
    /// As the async [`Semaphore::permits`](crate::Semaphore::permits).
    pub fn permits(&self, count: usize) -> Result<Self, Error> {
        self.0.permits(count).map(Self)
    }
}

/// The blocking form of [`zklock::SharedCount`](crate::SharedCount).
#[derive(Debug, Clone)]
pub struct SharedCount(pub(super) crate::SharedCount);

impl SharedCount {
    /// The current value.
    ///
    /// # Errors
    ///
    /// As the async [`SharedCount::get`](crate::SharedCount::get).
    pub fn get(&self) -> Result<i32, Error> {
        block_on(self.0.get())
    }

    /// Sets the value.
    ///
    /// # Errors
    ///
    /// As the async [`SharedCount::set`](crate::SharedCount::set).
    pub fn set(&self, value: i32) -> Result<(), Error> {
        block_on(self.0.set(value))
    }
}
