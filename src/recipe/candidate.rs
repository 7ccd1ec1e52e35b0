//! Standing for leader, over any exclusive lock.

use std::sync::Arc;

use crate::error::Error;
use crate::lock::reentry::{Access, Scope, forbid_nested_wait};
use crate::lock::{DistributedLock, Guard, Hold, LockId, Wait};
use crate::time::sleep;
use crate::user_code::log;

/// The verbs of an election, for a type with `id()`, `access()` and `acquire(&self, Wait)`.
macro_rules! campaign_verbs {
    ($recipe:ty) => {
        impl $recipe {
            /// Waits to lead for as long as it takes, through outages and session expiry. Unlocking or
            /// dropping the guard resigns.
            ///
            /// The guard is for one term. If that is lost and the guard is kept, the next candidate leads a
            /// session timeout later. To stand again, call this again, or use [`lead`](Self::lead).
            ///
            /// # Errors
            ///
            /// As [`Mutex::lock`](crate::Mutex::lock). [`Error::WrongRecipe`] means that earlier candidates
            /// on ZooKeeper are in the other mode.
            ///
            /// # Cancel safety
            ///
            /// Dropping the future withdraws the candidate and leaves nothing behind.
            #[doc(alias = "resign")]
            pub async fn campaign(&self) -> Result<Guard, Error> {
                self.acquire(Wait::Forever).await.map(Guard::into_term)
            }

            /// Leads if nobody else does. Cancel safe.
            ///
            /// # Errors
            ///
            /// As [`Mutex::try_lock`](crate::Mutex::try_lock).
            pub async fn try_campaign(&self) -> Result<Guard, Error> {
                self.acquire(Wait::Never).await.map(Guard::into_term)
            }

            /// Waits to lead for at most `timeout`. Zero means [`try_campaign`](Self::try_campaign). Cancel safe.
            ///
            /// # Errors
            ///
            /// As [`Mutex::lock_timeout`](crate::Mutex::lock_timeout).
            pub async fn campaign_timeout(&self, timeout: std::time::Duration) -> Result<Guard, Error> {
                self.acquire(timeout.into()).await.map(Guard::into_term)
            }

            /// Runs `body` while leading. On loss it drops the body at its next await, stands again, and
            /// calls `body` anew in the next term. Once a body returns while still leading, it resigns and
            /// returns that output.
            ///
            /// # Errors
            ///
            /// As [`campaign`](Self::campaign). Closing the locker or store ends it with [`Error::Closed`].
            ///
            /// # Cancel safety
            ///
            /// Dropping the future drops the body, then resigns.
            pub async fn lead<F: Future>(&self, mut body: impl FnMut($crate::Hold) -> F) -> Result<F::Output, Error> {
                loop {
                    if let Some(output) = $crate::recipe::candidate::serve_term(
                        self.id(),
                        self.access(),
                        self.campaign().await?,
                        &mut body,
                    )
                    .await
                    {
                        return Ok(output);
                    }
                }
            }
        }
    };
}

pub(super) use campaign_verbs;

/// Leader election over a lock of any store: whoever holds it leads.
///
/// It cannot say who else leads. On ZooKeeper, an [`Election`](crate::Election) can.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), zklock::Error> {
/// # let store = zklock::store::Store::local()?;
/// let candidate = zklock::Candidate::new(store.mutex("/scheduler")?);
/// candidate.lead(|hold| async move { println!("leading with token {}", hold.token()) }).await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Candidate(Arc<dyn DistributedLock>);

campaign_verbs!(Candidate);

impl Candidate {
    /// Every call on the result is a candidate of its own.
    pub fn new(lock: impl DistributedLock + 'static) -> Self {
        Self(Arc::new(lock))
    }

    pub(crate) fn id(&self) -> &LockId {
        self.0.id()
    }

    pub(crate) fn access(&self) -> Access {
        Access::MUTEX
    }

    /// The guard keeps its node after a loss, as that of a lock does.
    pub(crate) async fn acquire(&self, wait: Wait) -> Result<Guard, Error> {
        forbid_nested_wait(self.id(), wait)?;
        self.0.acquire(wait).await
    }

    /// What a candidate of any kind does between a lost term and its next campaign.
    pub(crate) async fn pause_after(error: Error) {
        log!(warn, %error, "standing again");
        // A store whose grants arrive lost must not make the caller spin.
        sleep(std::time::Duration::from_millis(10)).await;
    }
}

impl From<Arc<dyn DistributedLock>> for Candidate {
    fn from(lock: Arc<dyn DistributedLock>) -> Self {
        Self(lock)
    }
}

/// Runs `body` and releases. `None` if the hold ended first, so that it is time to stand again.
pub(super) async fn serve_term<F: Future>(
    id: &LockId,
    access: Access,
    guard: Guard,
    body: impl FnOnce(Hold) -> F,
) -> Option<F::Output> {
    match Scope::new(id, access, &guard).run(guard, body).await {
        Ok(output) => Some(output),
        Err(error) => {
            Candidate::pause_after(error).await;
            None
        }
    }
}
