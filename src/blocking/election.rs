//! Leader election for threads.

use std::time::Duration;

use super::Guard;
use super::cancel::{iterate, wait_for};
use crate::error::Error;
use crate::lock::reentry::{Access, Scope};
use crate::lock::{DistributedLock, Hold, LockId, Participant, Wait};
use crate::time::block_on;

/// The blocking form of [`zklock::Election`](crate::Election), whose docs apply to each method here,
/// errors included.
#[derive(Debug, Clone)]
pub struct Election(pub(super) crate::Election);

/// The blocking form of [`zklock::Candidate`](crate::Candidate), whose docs apply to each method here,
/// errors included.
#[derive(Debug, Clone)]
pub struct Candidate(crate::Candidate);

impl Candidate {
    /// Leader election over a lock of any store.
    pub fn new(lock: impl DistributedLock + 'static) -> Self {
        Self(crate::Candidate::new(lock))
    }
}

impl From<crate::Candidate> for Candidate {
    fn from(candidate: crate::Candidate) -> Self {
        Self(candidate)
    }
}

macro_rules! campaign_verbs {
    ($($recipe:ty),*) => {$(
        impl $recipe {
            /// Parks this thread until it leads. Unlocking or dropping the guard resigns.
            pub fn campaign(&self) -> Result<Guard, Error> {
                wait_for(self.0.campaign()).map(Guard::new)
            }

            /// Leads if nobody else does.
            pub fn try_campaign(&self) -> Result<Guard, Error> {
                wait_for(self.0.try_campaign()).map(Guard::new)
            }

            /// Waits to lead for at most `timeout`.
            pub fn campaign_timeout(&self, timeout: Duration) -> Result<Guard, Error> {
                wait_for(self.0.campaign_timeout(timeout)).map(Guard::new)
            }

            /// Runs `body` in each term, until it returns while still leading. Nothing can stop a thread, so
            /// the body should call [`Hold::check`] as it goes, and return when that fails. Until it
            /// does, a lost term on ZooKeeper keeps its node while its session lives, so no successor starts beside it.
            pub fn lead<T>(&self, mut body: impl FnMut(Hold) -> T) -> Result<T, Error> {
                loop {
                    let guard = wait_for(self.0.acquire(Wait::Forever))?;
                    if let Some(output) = serve_term(self.0.id(), self.0.access(), guard, &mut body) {
                        return Ok(output);
                    }
                }
            }
        }
    )*};
}

campaign_verbs!(Election, Candidate);

impl Election {
    /// Shares the path with Curator's `LeaderSelector` instead of its `LeaderLatch`.
    #[must_use]
    pub fn selector_mode(self) -> Self {
        Self(self.0.selector_mode())
    }

    /// A handle on the same election whose nodes carry `data`.
    pub fn with_data(&self, data: impl Into<Vec<u8>>) -> Result<Self, Error> {
        self.0.with_data(data).map(Self)
    }

    /// The first candidate in line.
    pub fn leader(&self) -> Result<Option<Participant>, Error> {
        block_on(self.0.leader())
    }

    /// The leader now, and after each change. Each step parks the thread.
    pub fn observe(&self) -> impl Iterator<Item = Result<Option<Participant>, Error>> + Send + use<> {
        iterate(self.0.observe())
    }

    /// The leader, then the other candidates in order.
    pub fn participants(&self) -> Result<Vec<Participant>, Error> {
        block_on(self.0.participants())
    }
}

/// Runs `body` and releases. `None` if the hold ended first, so that it is time to stand again.
pub(super) fn serve_term<T>(
    id: &LockId,
    access: Access,
    guard: crate::Guard,
    body: impl FnOnce(Hold) -> T,
) -> Option<T> {
    let guard = Guard::new(guard);
    let outcome = Scope::new(id, access, guard.inner()).run_blocking(&guard, body);
    guard.finish(outcome).map_err(|error| block_on(crate::Candidate::pause_after(error))).ok()
}
