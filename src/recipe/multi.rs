//! Several mutexes as one.
//!
//! A caller asks for them all at once. It never waits for one while it has a node at a path that sorts
//! later, so no two callers wait for each other.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;

use futures_util::future::join;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::verbs;
use crate::error::Error;
use crate::lock::reentry::{Scope, Taken, forbid_nested_wait, on_behalf_of};
use crate::lock::{Guard, LockId, Participant, Wait};
use crate::queue::{Attempt, Data, Dialect, Guess, Guessed, Kind, Queues, Rule};

/// Paths whose participants are read at once. Each read has a deadline of its own.
const READS_IN_FLIGHT: usize = 64;

/// The mutexes at several paths, taken all or none.
///
/// If all are free, that takes one round trip. Otherwise it takes them in sorted order from the first that is
/// not. A try always takes them one by one. One deadline covers them all. A call that fails or is cancelled releases what it has taken, and
/// the hold is lost when any part is. Each path has its own token: see
/// [`Hold::token_for`](crate::Hold::token_for). For re-entry, use a [`ReentrantMultiLock`](crate::ReentrantMultiLock).
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let zk = zklock_testcontainers::ZooKeeper::start()?;
/// # let locker = zklock::Locker::connect(&zk.connect_string()).await?;
/// let transfer = locker.multi_lock(["/accounts/7", "/accounts/3"])?.lock().await?;
/// assert_ne!(transfer.token_for("/accounts/3"), transfer.token_for("/accounts/7"));
/// transfer.unlock().await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct MultiLock {
    queues: Arc<Queues>,
    /// Sorted by path, without duplicates, and not empty.
    pub(super) ids: Arc<[LockId]>,
    kind: Kind,
    data: Data,
}

verbs!(MultiLock);

impl MultiLock {
    pub(crate) fn new(
        queues: Arc<Queues>,
        paths: impl IntoIterator<Item: AsRef<str>>,
        dialect: Dialect,
    ) -> Result<Self, Error> {
        let mut ids = paths.into_iter().map(|path| queues.lock_id(path.as_ref())).collect::<Result<Vec<_>, _>>()?;
        ids.sort_by(|a, b| a.path().cmp(b.path()));
        ids.dedup();
        if ids.is_empty() {
            return Err(Error::invalid("list of paths", "it is empty"));
        }
        Ok(Self { queues, ids: ids.into(), kind: dialect.mutex(), data: Data::default() })
    }

    /// A handle on the same locks whose nodes carry `data`, as [`Mutex::with_data`](crate::Mutex::with_data) describes.
    ///
    /// # Errors
    ///
    /// As [`Mutex::with_data`](crate::Mutex::with_data).
    pub fn with_data(&self, data: impl Into<Vec<u8>>) -> Result<Self, Error> {
        Ok(Self { data: Data::queued(self.ids[0].path(), self.kind, data.into())?, ..self.clone() })
    }

    /// The participants at each path, path by path.
    ///
    /// # Errors
    ///
    /// As [`Locker::participants`](crate::Locker::participants).
    pub async fn participants(&self) -> Result<Vec<Participant>, Error> {
        let lists = stream::iter(0..self.ids.len()).map(|index| self.queues.participants(&self.ids[index].path));
        lists.buffered(READS_IN_FLIGHT).try_concat().await
    }

    pub(crate) async fn acquire(&self, wait: Wait) -> Result<Guard, Error> {
        self.check_fits()?;
        self.ids.iter().try_for_each(|id| forbid_nested_wait(id, wait))?;
        self.queues
            .within(self.ids[0].path(), wait, |attempt| self.take_all(attempt))
            .await
            .map_err(|error| self.as_whole(error))
    }

    /// Refuses more paths than one locker can hold.
    pub(super) fn check_fits(&self) -> Result<(), Error> {
        let room = &self.queues.session.room;
        let paths = self.ids.iter().map(LockId::path);
        room.check(self.ids[0].path(), paths.clone().map(|path| room.bytes(path)).sum())
            .map_err(|error| error.about(paths))
    }

    /// A wait that has run out is about all the paths, whichever it had got to.
    pub(super) fn as_whole(&self, error: Error) -> Error {
        match error {
            Error::Busy { .. } | Error::Unreachable { .. } => error.about(self.ids.iter().map(LockId::path)),
            other => other,
        }
    }

    /// Takes the mutex at one of its paths.
    pub(super) async fn acquire_part(&self, id: &LockId, wait: Wait) -> Result<Guard, Error> {
        forbid_nested_wait(id, wait)?;
        self.queues.acquire(id, self.kind, &self.data, wait).await
    }

    async fn take_all(&self, attempt: Attempt) -> Result<Guard, Error> {
        loop {
            let guessed = if attempt.may_guess() { &self.ids[..] } else { &[] };
            let guesses = guessed.iter().map(|id| attempt.guess(&id.path, self.kind, &self.data, Rule::Turn));
            let mut guesses = guesses.collect::<Result<_, _>>()?;
            let (mut parts, taken) = (Vec::new(), Arc::<Taken>::default());
            for id in self.ids.iter() {
                let part = on_behalf_of(taken.clone(), pin!(self.take_next(&attempt, id, &mut guesses))).await;
                match part {
                    Ok(part) => parts.push(taken.add(part)),
                    Err(error) => {
                        return Err(join(Guess::withdraw_all(guesses), Guard::roll_back(parts, error)).await.1);
                    }
                }
            }
            // An early part may have been lost while we waited for a later one.
            let guard = Guard::over(self.ids[0].path.clone(), parts);
            if guard.check().is_ok() {
                return Ok(guard);
            }
            guard.unlock_briefly().await;
        }
    }

    /// `guesses` is empty, or has one for `id` and one for each later path.
    async fn take_next(&self, attempt: &Attempt, id: &LockId, guesses: &mut VecDeque<Guess>) -> Result<Guard, Error> {
        let Some(guess) = guesses.pop_front() else { return attempt.take_turn(&id.path, self.kind, &self.data).await };
        match attempt.settle(guess).await? {
            Guessed::Free(guard) => Ok(guard),
            Guessed::Taken(place) => {
                join(Guess::withdraw_all(std::mem::take(guesses)), attempt.await_turn(place)).await.1
            }
        }
    }

    pub(crate) fn scope(&self, guard: &Guard) -> Scope {
        Scope::of_parts(self.ids.clone(), guard)
    }
}
