//! What all locks share, whichever store grants them.

mod any;
mod distributed;
mod guard;
mod hold;
mod id;
mod lease;
mod participant;
mod reentrant;
pub(crate) mod reentry;
mod term;
mod verbs;
mod wait;

pub(crate) use any::AnyStoreRecipe;
pub use any::ReentrantMutex;
pub(crate) use distributed::Exclusive;
pub use distributed::{DistributedLock, DistributedLockExt};
pub use guard::Guard;
pub(crate) use guard::{BRIEFLY, Confirmation, Release, WeakGuard};
pub(crate) use hold::Counter;
pub use hold::{FencingToken, Hold};
pub(crate) use id::ClientId;
pub use id::LockId;
pub(crate) use lease::{Lease, USUAL_GRACE};
pub use participant::{Participant, ParticipantKind};
pub use reentrant::Reentrant;
pub use verbs::Lock;
pub(crate) use verbs::{Recipe, acquire};
pub(crate) use wait::Wait;
