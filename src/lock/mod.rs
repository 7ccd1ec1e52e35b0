//! What all locks share, whichever store grants them.

mod distributed;
mod guard;
mod hold;
mod id;
mod lease;
mod participant;
pub(crate) mod reentry;
mod term;
pub(crate) mod verbs;
mod wait;

pub use distributed::DistributedLock;
pub use guard::Guard;
pub(crate) use guard::{BRIEFLY, Confirmation, Release, WeakGuard};
pub(crate) use hold::Epoch;
pub use hold::{FencingToken, Hold};
pub(crate) use id::ClientId;
pub use id::LockId;
pub(crate) use lease::{Lease, USUAL_GRACE};
pub use participant::{Participant, ParticipantKind};
pub(crate) use wait::Wait;
