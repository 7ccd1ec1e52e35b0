//! Asking for a lock on the guess that it is free, so that several requests share one round trip.
//!
//! A guess queues like any waiter, and also tells its caller at once if it has to wait. The caller must then
//! give back whatever it asked for on the strength of that guess.
//!
//! A multi-lock guesses that all its paths are free. If one is not, the caller keeps its place there, and gives back
//! every node that sorts after it.
//!
//! A semaphore guesses that its turnstile is free and so is a permit, so the permit's node follows at once. After a
//! wrong guess that node is deleted, since Curator counts it. A caller does not guess if the limit is a shared count,
//! or if another caller of its locker is at the turnstile.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::sync::oneshot;

use super::{Attempt, Data, Joined, Kind, Rule};
use crate::error::Error;
use crate::lock::{BRIEFLY, Guard};
use crate::user_code::contain_waker;

pub(crate) struct Guess {
    place: Joined,
    /// Its sender is dropped unused once the place has been granted or refused.
    wrong: oneshot::Receiver<()>,
}

pub(crate) enum Guessed {
    Free(Guard),
    /// The caller keeps its place in the queue.
    Taken(Joined),
}

impl Attempt {
    /// A try may not guess: the early nodes of two tries could make both of them fail.
    pub(crate) fn may_guess(&self) -> bool {
        self.patient && self.queues.session.room.is_ample()
    }

    /// Takes a place in the queue at `path`, before this returns. Its token will be no other node's.
    pub(crate) fn guess(&self, path: &Arc<str>, kind: Kind, data: &Data, rule: Rule) -> Result<Guess, Error> {
        let (tell, wrong) = oneshot::channel();
        Ok(Guess { place: self.join_with(path, kind, data, rule, Some(tell))?, wrong })
    }

    /// Waits for the servers, but not for a holder.
    pub(crate) async fn settle(&self, Guess { place, wrong }: Guess) -> Result<Guessed, Error> {
        self.wait_at(Some(&place.ticket.path));
        if contain_waker(wrong).await.is_ok() {
            return Ok(Guessed::Taken(place));
        }
        let guard = place.granted().await?;
        self.advance();
        Ok(Guessed::Free(guard))
    }

    /// Whether one of this locker's callers is in the queue at `path`.
    pub(crate) fn has_neighbour_at(&self, path: &str) -> bool {
        self.queues.inboxes.get(path).is_some()
    }
}

impl Guess {
    /// Gives up `guesses`, and waits briefly until their nodes are gone.
    pub(crate) async fn withdraw_all(guesses: impl IntoIterator<Item = Self>) {
        let mut guesses = guesses.into_iter().peekable();
        let Some(clock) = guesses.peek().map(|guess| guess.place.ticket.queues.session.clock) else { return };
        let outcomes = guesses.map(|mut guess| contain_waker(guess.place.ticket.hand_back()));
        clock.timeout(BRIEFLY, join_all(outcomes)).await;
    }
}
