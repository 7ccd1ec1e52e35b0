//! The time by which a locker or a store lives, and with it all that differs from one run of the protocol to the next.
//!
//! Apart from the network, this is the simulator's one seam. So that a seed decides all of a simulated run, the code for
//! ZooKeeper takes chance only from here and from `fastrand`, never iterates over a hash map, and marks every `select!` as `biased`.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

#[cfg(feature = "sim")]
use crate::sim::machine::VirtualClock;
use crate::time::{Moment, ahead_of, real_sleep};
use crate::{platform, thread};

/// It belongs to a locker or a store, and to their locks and leases, on whichever thread those are used.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Clock {
    Real,
    /// That of the caller's tokio runtime, which a test may have paused. It is for the store that has no thread.
    Tokio,
    #[cfg(feature = "sim")]
    Virtual(VirtualClock),
}

impl Clock {
    /// The clock of the locker or store on whose own thread this runs. Code that runs on a caller's thread must
    /// ask its locker, lock or hold for the clock.
    pub(crate) fn own() -> Self {
        #[cfg(feature = "sim")]
        if let Some(clock) = VirtualClock::of_running_locker() {
            return Self::Virtual(clock);
        }
        Self::Real
    }

    pub(crate) fn now(self) -> Moment {
        match self {
            Self::Real => Moment(platform::now()),
            Self::Tokio => {
                static ORIGIN: LazyLock<(Instant, u64)> = LazyLock::new(|| (Instant::now(), platform::now()));
                let (now, (origin, reading)) = (tokio::time::Instant::now().into_std(), *ORIGIN);
                // A clock may have been paused before the origin was taken.
                Moment(reading.saturating_sub((origin - now).as_nanos() as u64)) + (now - origin)
            }
            #[cfg(feature = "sim")]
            Self::Virtual(clock) => clock.now(),
        }
    }

    /// Works on any thread. Returns at once in a forked process, which has no thread to end the wait.
    pub(crate) async fn sleep(self, span: Duration) {
        match self {
            _ if thread::is_forked() => {}
            // Tokio's timer is large, and the futures of every lock would otherwise keep room for it.
            Self::Tokio if tokio_keeps_its_own_time() => Box::pin(tokio::time::sleep(span)).await,
            Self::Real | Self::Tokio => real_sleep(span).await,
            #[cfg(feature = "sim")]
            Self::Virtual(clock) => clock.sleep(span).await,
        }
    }

    /// The caller's runtime, if this is its clock and a test has paused that.
    pub(crate) fn paused_runtime(self) -> Option<tokio::runtime::Handle> {
        tokio::runtime::Handle::try_current().ok().filter(|_| self == Self::Tokio && tokio_keeps_its_own_time())
    }

    /// The output of `work`, or `None` if `limit` passes first.
    pub(crate) fn timeout<T>(self, limit: Duration, work: impl Future<Output = T>) -> impl Future<Output = Option<T>> {
        ahead_of(self.sleep(limit), work)
    }

    pub(crate) fn uuid(self) -> uuid::Uuid {
        match self {
            #[cfg(feature = "sim")]
            Self::Virtual(_) => uuid::Builder::from_random_bytes(fastrand::u128(..).to_be_bytes()).into_uuid(),
            _ => uuid::Uuid::new_v4(),
        }
    }

    /// The time of day. It only labels things, and decides nothing.
    pub(crate) fn since_1970(self) -> Duration {
        match self {
            #[cfg(feature = "sim")]
            Self::Virtual(clock) => clock.since_1970(),
            _ => std::time::UNIX_EPOCH.elapsed().unwrap_or_default(),
        }
    }
}

/// A timer for one of our own threads, which wakes no other.
pub(crate) fn local_sleep(span: Duration) -> impl Future<Output = ()> {
    #[cfg(feature = "sim")]
    return match Clock::own() {
        Clock::Virtual(clock) => futures_util::future::Either::Left(clock.sleep(span)),
        _ => futures_util::future::Either::Right(tokio::time::sleep(span)),
    };
    #[cfg(not(feature = "sim"))]
    tokio::time::sleep(span)
}

/// Whether the caller's runtime has had its clock paused. If not, our own timers keep the same time as tokio's, and
/// they also work in a runtime that has none. Tokio's cannot fire while the caller's thread is parked.
fn tokio_keeps_its_own_time() -> bool {
    let (before, theirs, after) = (Instant::now(), tokio::time::Instant::now().into_std(), Instant::now());
    !(before..=after).contains(&theirs) && !thread::is_parked()
}
