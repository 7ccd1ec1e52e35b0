//! What the session thread has seen of the servers, so that a caller's error can name the right cause.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::error::{Cause, Error};
use crate::time::Moment;

/// More servers than this are left out of a message.
const MOST_NAMED: usize = 9;

#[derive(Debug, Default)]
pub(crate) struct Health {
    answered: AtomicU64,
    throttled: AtomicU64,
    refusal: Mutex<Option<Error>>,
    /// What the last attempt at each server or name has met, since the last connection. A higher number is later.
    attempts: Mutex<BTreeMap<String, (u64, Cause)>>,
}

impl Health {
    /// When a server last carried out a request.
    pub(super) fn answered(&self) -> Moment {
        Moment(self.answered.load(Relaxed))
    }

    /// When a server last said anything, if only that it is overloaded.
    pub(super) fn heard(&self) -> Moment {
        self.answered().max(Moment(self.throttled.load(Relaxed)))
    }

    pub(super) fn note_answer(&self, now: Moment) {
        self.answered.store(now.0, Relaxed);
    }

    pub(super) fn note_throttling(&self, now: Moment) {
        self.throttled.store(now.0, Relaxed);
    }

    /// Why a server has turned us away since the last connection.
    pub(super) fn refusal(&self) -> Option<Error> {
        self.refusal.lock().clone()
    }

    pub(super) fn set_refusal(&self, refusal: Option<Error>) {
        *self.refusal.lock() = refusal;
    }

    /// An attempt at `server` has begun. What an earlier one met says more.
    pub(super) fn note_start(&self, server: String, so_far: &str) {
        let mut attempts = self.attempts.lock();
        if attempts.len() < MOST_NAMED {
            attempts.entry(server).or_insert_with(|| (0, so_far.into()));
        }
    }

    /// An attempt at `server` has failed for this cause, or else is no longer worth a word.
    pub(super) fn note_end(&self, server: &str, cause: Option<Cause>) {
        let mut attempts = self.attempts.lock();
        let latest = attempts.values().map(|(number, _)| *number).max().unwrap_or(0);
        match cause {
            Some(cause) => drop(attempts.entry(server.into()).and_modify(|known| *known = (latest + 1, cause))),
            None => drop(attempts.remove(server)),
        }
    }

    pub(super) fn forget_attempts(&self) {
        self.set_refusal(None);
        self.attempts.lock().clear();
    }

    /// What the last attempts to connect have met, with the latest error among them. `None` while there is a connection.
    pub(super) fn attempts(&self) -> Option<Cause> {
        let attempts = self.attempts.lock();
        let (_, latest) = attempts.values().max_by_key(|(number, cause)| (cause.source.is_some(), *number))?;
        let each = Vec::from_iter(attempts.iter().map(|(server, (_, cause))| format!("{server}: {}", cause.text)));
        Some(latest.clone().reworded(each.join("; ")))
    }
}
