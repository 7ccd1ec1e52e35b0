//! What each kind of store has to provide: single requests to take, renew and release a lock.
//!
//! Leases, retries, deadlines and cancellation are the same for all kinds, and are in `contender.rs`.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use super::{Delay, DelayKind};
use crate::error::{Cause, LossReason};
use crate::time::Moment;
use crate::user_code::log;

/// A store's connections. It lives on the store's thread.
pub(super) trait Backend: 'static {
    /// How many of a store's contenders for one path ask the servers. The others wait for their turn in memory.
    const CONTENDERS: usize = 1;
    /// How many attempts are under way at a time. Renewals pass the others.
    const ATTEMPTS: usize = 256;
    /// Whether the servers keep a lock whose session has ended until its holder gives it back.
    const OUTLASTS_SESSION: bool = false;

    /// Does no I/O, so that there is something to call `release` on before anything is sent.
    fn acquisition(self: Rc<Self>, path: &str) -> impl Acquisition;
}

/// The requests of one `lock` call, from its first attempt to its release. Any call may be dropped
/// half-way, and `release` comes last whatever happened. A call that failed is made again.
pub(super) trait Acquisition {
    /// Takes the lock if it can.
    async fn attempt(&mut self) -> Result<Answer, Fault>;

    /// Returns when another attempt is worthwhile, and after about a third of the TTL at the latest.
    async fn wait(&mut self) -> Result<(), Fault>;

    /// Has the servers keep the lock for another TTL.
    async fn renew(&mut self) -> Result<Renewal, Fault>;

    /// Returns if the store learns, between renewals, that the lock is gone. Fails if it would no longer learn that.
    async fn lost(&mut self) -> Result<LossReason, Fault> {
        std::future::pending().await
    }

    /// Gives up the lock, the place in the queue, and whatever an unanswered request may have made.
    /// For a hold, the result says whether it still stood.
    async fn release(&mut self) -> Result<Renewal, Fault>;
}

pub(super) enum Answer {
    Granted(Grant),
    /// Someone else is ahead.
    Taken,
    /// Nobody is seen to hold it, but its last holder may not have heard yet. The servers count the delay.
    Delayed(Countdown),
    /// The holder seems to have crashed. Only this store counts the delay, so even a try waits for it.
    Doubtful(Countdown),
}

/// A [`Delay`] that is running.
#[derive(Clone, Copy)]
pub(super) struct Countdown {
    pub(super) kind: DelayKind,
    pub(super) until: Moment,
}

impl Countdown {
    pub(super) fn now(self) -> Delay {
        Delay { kind: self.kind, left: self.until.since(Moment::now()) }
    }
}

pub(super) struct Grant {
    pub(super) token: i64,
    /// Where the hold lives in the store.
    pub(super) node: String,
    /// The servers keep the lock until at least a TTL after this.
    pub(super) since: Moment,
}

pub(super) enum Renewal {
    Kept,
    Gone(LossReason),
}

const TIMED_OUT: &str = "timed out";

/// Why a request failed, in words that hold no secret.
#[derive(Debug, Clone)]
pub(super) enum Fault {
    /// No server could serve it. Trying again may help.
    Down(Cause),
    /// As `Down`, but the request is sure not to have arrived.
    Unsent(Cause),
    /// The servers answer, but cannot be relied on yet.
    NotYet(Cause),
    Login(Cause),
    /// What we may not do, as for [`Error::PermissionDenied`](crate::Error::PermissionDenied).
    Denied(&'static str),
    Refused(Cause),
}

impl Fault {
    pub(super) fn timed_out() -> Self {
        Self::Down(TIMED_OUT.into())
    }

    pub(super) fn is_time_out(&self) -> bool {
        matches!(self, Self::Down(cause) if cause.text == TIMED_OUT)
    }

    /// Whether trying again may help.
    pub(super) fn may_pass(&self) -> bool {
        matches!(self, Self::Down(_) | Self::Unsent(_) | Self::NotYet(_))
    }

    /// For a failure that came before the request was sent.
    pub(super) fn unsent(self) -> Self {
        if let Self::Down(cause) = self { Self::Unsent(cause) } else { self }
    }

    /// For a failure below the store's own protocol. No retry helps against a refused certificate.
    pub(super) fn of_transport(cause: Cause) -> Self {
        let text = cause.text.clone();
        if text.contains("invalid peer certificate") || text.contains("received fatal alert") {
            Self::Login(cause.reworded(format!("the TLS handshake failed: {text}")))
        } else if text.contains("refused (os error") {
            Self::Unsent(cause)
        } else {
            Self::Down(cause)
        }
    }
}

/// What a store leaves behind when a clean-up is refused harms no lock, so that is only worth one warning.
#[derive(Default)]
pub(super) struct CleanUps {
    warned: Cell<bool>,
}

impl CleanUps {
    /// Fails only if another try at removing `what` may help.
    pub(super) fn forgive<T>(&self, what: &str, outcome: Result<T, Fault>) -> Result<(), Fault> {
        match outcome {
            Err(fault) if fault.may_pass() => return Err(fault),
            Err(fault) => self.refused(what, &fault),
            Ok(_) => {}
        }
        Ok(())
    }

    pub(super) fn any_refused(&self) -> bool {
        self.warned.get()
    }

    pub(super) fn refused(&self, what: &str, fault: &Fault) {
        if !self.warned.replace(true) {
            log!(warn, ?fault, "a release was not allowed to remove {what}");
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Timing {
    pub(super) ttl: Duration,
    pub(super) connect_timeout: Duration,
}

impl Timing {
    /// The time between renewals.
    pub(super) fn renewal_interval(self) -> Duration {
        self.ttl / 3
    }

    /// How much sooner a hold ends than the servers' TTL: room for clock drift, and for stopping work.
    pub(super) fn margin(self) -> Duration {
        self.ttl / 8
    }

    /// How long a server may be silent at first. A renewal or a try can meet two such and still be in time.
    pub(super) fn request_timeout(self) -> Duration {
        (self.ttl / 6).min(self.connect_timeout / 3)
    }
}
