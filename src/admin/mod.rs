//! What an operator does to all the locks under a path.

mod prune;
mod survey;
mod unused;
mod walk;

pub(crate) use prune::prune;
pub use survey::Survey;
pub(crate) use survey::survey;
pub use unused::Unused;
pub(crate) use unused::find_unused;
