//! Ordinary nodes: reads, writes, observers and presences. They need only the session.

mod calls;
mod follow;
pub(crate) mod observe;
mod presence;
mod recursive;
mod service;
mod tree;
mod znode;

pub use presence::Presence;
pub(crate) use tree::observe_tree;
pub use tree::{Tree, TreeChange};
pub use znode::Stat;
