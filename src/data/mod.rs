//! Ordinary nodes: reads, writes, observers and presences. They need only the session.

mod calls;
mod follow;
pub(crate) mod observe;
mod presence;
mod presence_keeper;
mod recursive;
mod service;
mod stat;
mod tree;
mod updates;

pub use presence::Presence;
pub use stat::Stat;
pub use tree::{Tree, TreeChange};
pub(crate) use tree::{observe_in_tree, observe_tree};
pub use updates::Updates;
