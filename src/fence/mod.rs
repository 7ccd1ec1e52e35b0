//! Writes that a lock, or a version, stands guard over.

mod transaction;
mod znode;

pub use transaction::Transaction;
pub use znode::Stat;
pub(crate) use znode::Znode;
