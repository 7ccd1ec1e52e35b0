//! A token check in front of a resource that lives in this process.

use std::fmt;
use std::ops::{Deref, DerefMut};

use tokio::sync::{Mutex, MutexGuard};

use crate::error::Error;
use crate::lock::FencingToken;
use crate::time::block_on;

/// A value that only the newest holder of a lock can reach.
///
/// Keep one in the service that receives the writes, and one per lock. The check and the write are
/// one step: nobody else enters while an [`Entry`] exists.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), zklock::Error> {
/// use zklock::{Error, FencingToken, fence::Gate};
///
/// let ledger = Gate::new("ledger", Vec::new());
/// ledger.enter(FencingToken::new(34)).await?.push("from the new holder");
///
/// let late = ledger.enter(FencingToken::new(33)).await;
/// assert!(matches!(late, Err(Error::StaleToken { highest: 34, .. })));
/// # Ok(()) }
/// ```
pub struct Gate<T> {
    name: String,
    state: Mutex<(FencingToken, T)>,
}

impl<T> Gate<T> {
    /// A gate that has seen no token. `name` is for error messages.
    pub fn new(name: impl Into<String>, value: T) -> Self {
        Self::resume(name, value, FencingToken::new(i64::MIN))
    }

    /// A gate that has already seen `highest`. A gate keeps nothing across a restart, so save
    /// [`Entry::token`] with each write, and start from it.
    pub fn resume(name: impl Into<String>, value: T, highest: FencingToken) -> Self {
        Self { name: name.into(), state: Mutex::new((highest, value)) }
    }

    /// Waits until nobody is inside, and enters unless a higher token has. One token may enter any
    /// number of times, one after another.
    ///
    /// # Errors
    ///
    /// [`Error::StaleToken`] if a higher token has entered.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves the gate as it was.
    pub async fn enter(&self, token: FencingToken) -> Result<Entry<'_, T>, Error> {
        let mut state = self.state.lock().await;
        super::admit(&self.name, token, state.0.get())?;
        state.0 = token;
        Ok(Entry(state))
    }

    /// As [`enter`](Self::enter), parking this thread.
    ///
    /// # Errors
    ///
    /// As [`enter`](Self::enter).
    pub fn enter_blocking(&self, token: FencingToken) -> Result<Entry<'_, T>, Error> {
        block_on(self.enter(token))
    }

    /// Takes the value out.
    pub fn into_inner(self) -> T {
        self.state.into_inner().1
    }
}

impl<T> fmt::Debug for Gate<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gate").field("name", &self.name).finish_non_exhaustive()
    }
}

/// Access to the value behind a [`Gate`]. It may be held across an await.
#[derive(Debug)]
pub struct Entry<'a, T>(MutexGuard<'a, (FencingToken, T)>);

impl<T> Entry<'_, T> {
    /// The token that entered, which is the highest that the gate has seen.
    pub fn token(&self) -> FencingToken {
        self.0.0
    }
}

impl<T> Deref for Entry<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.1
    }
}

impl<T> DerefMut for Entry<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0.1
    }
}
