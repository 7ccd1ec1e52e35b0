//! What a store's contenders for one path have learned. It tells one that runs out of time which error to return.

use tokio::sync::watch;

use super::backend::Countdown;
use crate::error::{Cause, Error};
use crate::lock::Hold;
use crate::time::Moment;

#[derive(Default)]
pub(super) struct Status {
    /// The latest hold of this store.
    pub(super) hold: Option<Hold>,
    /// How many contenders were told that someone else is ahead, when they last asked.
    behind: usize,
    /// Why the last request failed, if it did.
    pub(super) down: Option<Cause>,
    /// Until when a contender is finding out whether the holder has crashed.
    pub(super) doubt_until: Moment,
    /// What the last answer was waiting out, if anything.
    pub(super) delay: Option<Countdown>,
}

impl Status {
    pub(super) fn is_busy(&self) -> bool {
        self.down.is_none() && (self.behind > 0 || self.hold.as_ref().is_some_and(|hold| hold.check().is_ok()))
    }

    pub(super) fn busy_error(&self, path: &str) -> Error {
        Error::Busy { path: path.into(), other_paths: Box::default(), cause: self.delay.map(Countdown::now) }
    }

    /// Applies `change`, and wakes the contenders only if that makes the path busy. There can be thousands.
    pub(super) fn update(status: &watch::Sender<Self>, change: impl FnOnce(&mut Self)) {
        status.send_if_modified(|status| {
            let before = status.is_busy();
            change(status);
            !before && status.is_busy()
        });
    }

    /// Counts a contender as behind another, for as long as the result is kept.
    pub(super) fn behind(status: &watch::Sender<Self>) -> impl Drop {
        Self::update(status, |status| status.behind += 1);
        scopeguard::guard(status, |status| Self::update(status, |status| status.behind -= 1))
    }
}
