//! Token checks at the resource, which stop a holder that was paused past the end of its hold.
//!
//! A [`FencingToken`] protects nothing until the resource refuses the old ones.
//!
//! | the resource is | use | cargo feature |
//! |---|---|---|
//! | in this process | [`Gate`] | none |
//! | in ZooKeeper | [`Locker::transaction`](crate::Locker::transaction) | none |
//! | in Redis | `fence::redis` | `redis` |
//! | in PostgreSQL | `fence::postgres` | `postgres` |
//!
//! Tokens compare only if they come from one lock in one store. Those of another store, or of an
//! ensemble that was rebuilt or restored from a backup, do not: see docs/fencing.md.

mod gate;
#[cfg(feature = "postgres")]
pub mod postgres;
#[cfg(feature = "redis")]
pub mod redis;
mod steps;
pub(crate) mod transaction;

pub use gate::{Entry, Gate};

use crate::error::Error;
use crate::lock::FencingToken;

/// The rule of every fence. An equal token passes, because one holder may write many times.
fn admit(resource: &str, token: FencingToken, highest: i64) -> Result<(), Error> {
    if token.get() < highest {
        return Err(Error::StaleToken { resource: resource.into(), token: token.get(), highest });
    }
    Ok(())
}
