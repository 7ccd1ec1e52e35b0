//! A candidate that stands again after each loss, as Curator's `LeaderLatch` does.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Election, pause_after};
use crate::errand::Errand;
use crate::error::Error;
use crate::lock::{Hold, LockId, Wait};
use crate::thread;
use crate::user_code::{contain_waker, log};

/// Between a refusal and the next campaign.
const REFUSAL_PAUSE: Duration = Duration::from_secs(1);

/// A candidate that stands again after each loss, until it is dropped. It is Curator's `LeaderLatch`.
///
/// [`Election::latch`] makes one. It campaigns on one of the library's threads, so nobody has to await it. Dropping it
/// ends its hold at once, and resigns in the background. It keeps its locker or store open.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let store = zklock::store::Store::local()?;
/// let election = store.election("/scheduler")?;
/// let first = election.latch();
/// let term = first.leading().await?;
///
/// let second = election.latch();
/// assert!(first.hold().is_some() && second.hold().is_none());
/// drop(first);
/// assert!(second.leading().await?.token() > term.token());
/// # Ok(()) }
/// ```
#[must_use = "dropping a latch withdraws its candidate"]
pub struct Latch {
    id: LockId,
    standing: Arc<Standing>,
    _campaigns: Option<Errand>,
}

#[derive(Default)]
struct Standing {
    /// How the last campaign has ended, until the next begins.
    outcome: Mutex<Option<Result<Hold, Error>>>,
    changed: Notify,
}

impl Standing {
    fn set(&self, outcome: Option<Result<Hold, Error>>) {
        *self.outcome.lock() = outcome;
        self.changed.notify_waiters();
    }

    /// `None` while it waits, also if its last term has only just ended.
    fn get(&self) -> Option<Result<Hold, Error>> {
        self.outcome.lock().clone().filter(|outcome| !matches!(outcome, Ok(hold) if hold.check().is_err()))
    }
}

impl Latch {
    pub(super) fn start(election: &Election) -> Self {
        let (id, standing) = (election.id().clone(), Arc::<Standing>::default());
        let (candidate, theirs) = (election.clone(), standing.clone());
        let theirs = scopeguard::guard(theirs, |standing| standing.set(Some(Err(Error::Closed))));
        let campaigns = election.errand(async move { stand(&candidate, &theirs).await });
        Self { _campaigns: campaigns.map_err(|error| standing.set(Some(Err(error)))).ok(), id, standing }
    }

    /// The present term, if this candidate leads. It is Curator's `hasLeadership`. No I/O.
    pub fn hold(&self) -> Option<Hold> {
        (!thread::is_forked()).then(|| self.standing.get()?.ok()).flatten()
    }

    /// Waits until this candidate leads, and returns that term. Cancel safe.
    ///
    /// # Errors
    ///
    /// The error of its latest [`campaign`](Election::campaign). The latch tries again a second later, unless that is
    /// [`Error::Closed`], or the system has refused the one thread that all latches of other stores share.
    pub async fn leading(&self) -> Result<Hold, Error> {
        loop {
            thread::check_caller(self.id.client.clock, self.id.path())?;
            let change = pin!(self.standing.changed.notified());
            match self.standing.get() {
                Some(outcome) => return outcome,
                None => contain_waker(change).await,
            }
        }
    }

    /// As [`leading`](Self::leading), for at most `timeout`. `None` if it does not lead by then. It goes on standing.
    ///
    /// # Errors
    ///
    /// As [`leading`](Self::leading).
    pub async fn leading_timeout(&self, timeout: Duration) -> Result<Option<Hold>, Error> {
        self.id.client.clock.timeout(timeout, self.leading()).await.transpose()
    }
}

/// Returns when the locker or store has closed.
async fn stand(election: &Election, standing: &Standing) {
    let (clock, mut last_refusal) = (election.id().client.clock, None);
    loop {
        let panicked = |_| Err(Error::other(election.id().path(), "stand at", "its lock has panicked"));
        match AssertUnwindSafe(election.win(Wait::Forever)).catch_unwind().await.unwrap_or_else(panicked) {
            Ok(guard) => {
                standing.set(Some(Ok(guard.hold())));
                let loss = guard.error(guard.lost().await);
                drop(guard);
                last_refusal = None;
                pause_after(clock, loss).await;
            }
            Err(Error::Closed) => return,
            Err(error) => {
                if last_refusal.replace(error.clone()).as_ref() != Some(&error) {
                    log!(warn, %error, "a latch cannot stand, and will try again");
                }
                standing.set(Some(Err(error)));
                clock.sleep(REFUSAL_PAUSE).await;
            }
        }
        standing.set(None);
    }
}

impl fmt::Debug for Latch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Latch").field("path", &self.id.path()).field("hold", &self.hold()).finish()
    }
}
