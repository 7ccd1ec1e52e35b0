//! What the session thread has seen of the servers, so that a caller's error can name the right cause.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::error::Error;
use crate::time::Moment;

/// More servers than this are left out of a message.
const MOST_NAMED: usize = 9;

#[derive(Debug, Default)]
pub(crate) struct Health {
    answered: AtomicU64,
    throttled: AtomicU64,
    refusal: Mutex<Option<Error>>,
    /// What the last attempt at each server or name has met, since the last connection.
    attempts: Mutex<BTreeMap<String, String>>,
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
            attempts.entry(server).or_insert_with(|| so_far.into());
        }
    }

    /// An attempt at `server` has failed for this cause, or else is no longer worth a word.
    pub(super) fn note_end(&self, server: &str, cause: Option<String>) {
        let mut attempts = self.attempts.lock();
        match cause {
            Some(cause) => attempts.get_mut(server).into_iter().for_each(|known| known.clone_from(&cause)),
            None => drop(attempts.remove(server)),
        }
    }

    pub(super) fn note_connection(&self) {
        self.set_refusal(None);
        self.attempts.lock().clear();
    }

    /// What the last attempts to connect have met, in words. `None` while there is a connection.
    pub(super) fn attempts(&self) -> Option<String> {
        let attempts = Vec::from_iter(self.attempts.lock().iter().map(|(server, cause)| format!("{server}: {cause}")));
        (!attempts.is_empty()).then(|| attempts.join("; "))
    }
}
