//! Several mutexes as one.
//!
//! A caller asks for them all at once. It never waits for one while it has a node at a path that sorts
//! later, so no two callers wait for each other.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;

use futures_util::future::join;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::mutex::MutexRecipe;
use super::participants;
use crate::error::Error;
use crate::lock::reentry::{
    Access, Owner, Scope, Taken, forbid_nested_wait, on_behalf_of, reenter_enclosing, revalidate,
};
use crate::lock::{Guard, Lock, LockId, Participant, Recipe, Reentrant, Wait, acquire};
use crate::queue::{Attempt, Data, Guess, Guessed, Kind, Queues, Rule};

/// Paths whose participants are read at once. Each read has a deadline of its own.
const READS_IN_FLIGHT: usize = 64;

/// The mutexes at several paths, taken all or none. [`Lock`] has its verbs.
///
/// If all are free, that takes one round trip. Otherwise it takes them in sorted order from the first that is
/// not. A try always takes them one by one. One deadline covers them all. A call that fails or is cancelled releases what it has taken, and
/// the hold is lost when any part is. Each path has its own token: see
/// [`Hold::token_for`](crate::Hold::token_for). For re-entry, use a [`ReentrantMultiLock`].
///
/// If a path is taken, the call first gives back those that sort after it. A [`ReentrantMultiLock`] always takes its
/// paths one by one, and so does a locker that has used half of its room for nodes.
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
pub type MultiLock = Lock<MultiLockRecipe>;

/// A [`MultiLock`] that its holder can enter again, by the rules of [`Reentrant`], which has its verbs.
///
/// Each path counts by itself: the caller re-enters those that it holds already, through any reentrant
/// mutex or multi-lock of this locker, and waits for the rest. Whoever holds one path and then asks for
/// one that sorts before it can deadlock with another caller, so use a timeout or
/// [`detect_deadlocks`](crate::Builder::detect_deadlocks) there.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let zk = zklock_testcontainers::ZooKeeper::start()?;
/// # let locker = zklock::Locker::connect(&zk.connect_string()).await?;
/// let owner = zklock::Owner::new();
/// let both = locker.reentrant_multi_lock(["/accounts/3", "/accounts/7"])?.lock(&owner).await?;
/// let one = locker.reentrant_mutex("/accounts/7")?.lock(&owner).await?;
/// assert_eq!(both.token_for("/accounts/7"), Some(one.token()));
/// # Ok(()) }
/// ```
pub type ReentrantMultiLock = Reentrant<MultiLockRecipe>;

#[derive(Debug, Clone)]
pub struct MultiLockRecipe {
    queues: Arc<Queues>,
    /// Sorted by path, without duplicates, and not empty.
    ids: Arc<[LockId]>,
    /// Stands for this very set of paths in an [`Owner`].
    id: LockId,
    kind: Kind,
    data: Data,
}

impl Recipe for MultiLockRecipe {
    fn id(&self) -> &LockId {
        &self.id
    }

    async fn take(&self, wait: Wait) -> Result<Guard, Error> {
        self.check_fits()?;
        let outcome = self.queues.within(self.ids[0].path(), wait, |attempt| self.take_all(attempt)).await;
        outcome.map_err(|error| self.as_whole(error, wait))
    }

    fn with_data(&self, data: Vec<u8>) -> Result<Self, Error> {
        Ok(Self { data: Data::queued(self.ids[0].path(), self.kind, data)?, ..self.clone() })
    }

    async fn participants(&self) -> Result<Vec<Participant>, Error> {
        let lists = stream::iter(0..self.ids.len()).map(|index| participants::at(&self.queues, &self.ids[index].path));
        lists.buffered(READS_IN_FLIGHT).try_concat().await
    }

    fn check_wait(&self, wait: Wait) -> Result<(), Error> {
        self.ids.iter().try_for_each(|id| forbid_nested_wait(id, wait))
    }

    fn scope(&self, guard: &Guard) -> Scope {
        Scope::of_parts(self.ids.clone(), guard)
    }

    /// It goes path by path, since the caller may hold some already.
    async fn take_reentrant(&self, wait: Wait, owner: Option<&Owner>, _writer: Option<Guard>) -> Result<Guard, Error> {
        self.check_fits()?;
        let clock = self.queues.session.clock;
        let start = clock.now();
        loop {
            let (mut parts, taken) = (Vec::new(), Arc::<Taken>::default());
            for id in self.ids.iter() {
                let part = pin!(self.enter_part(id, wait.less(clock.now().since(start)), owner));
                match on_behalf_of(taken.clone(), part).await {
                    Ok(part) => parts.push(taken.add(part)),
                    Err(error) => return Err(Guard::roll_back(parts, self.as_whole(error, wait)).await),
                }
            }
            // An early part may have been lost while we waited for a later one. If the caller
            // held that part before, the next round fails on it.
            if let Ok(guard) = revalidate(Guard::over(self.ids[0].path.clone(), parts)) {
                return Ok(guard);
            }
        }
    }
}

impl MultiLockRecipe {
    pub(crate) fn new(
        queues: Arc<Queues>,
        paths: impl IntoIterator<Item: AsRef<str>>,
        kind: Kind,
    ) -> Result<Self, Error> {
        let mut ids = paths.into_iter().map(|path| queues.lock_id(path.as_ref())).collect::<Result<Vec<_>, _>>()?;
        ids.sort_by(|a, b| a.path().cmp(b.path()));
        ids.dedup();
        if ids.is_empty() {
            return Err(Error::invalid("list of paths", "it is empty"));
        }
        // No lock has such a path, since none contains a line break.
        let id = queues.client.lock(&String::from_iter(ids.iter().flat_map(|id| [id.path(), "\n"])));
        Ok(Self { queues, ids: ids.into(), id, kind, data: Data::default() })
    }

    fn paths(&self) -> impl Iterator<Item = &str> {
        self.ids.iter().map(LockId::path)
    }

    /// Refuses more paths than one locker can hold.
    fn check_fits(&self) -> Result<(), Error> {
        let room = &self.queues.session.room;
        let bytes = self.paths().map(|path| room.bytes(path)).sum();
        room.check(self.ids[0].path(), bytes).map_err(|error| error.about(self.paths()))
    }

    /// A wait that has run out is about all the paths and the caller's deadline, however far it had got.
    fn as_whole(&self, mut error: Error, wait: Wait) -> Error {
        if let (Error::Unreachable { waited, .. }, Wait::For(limit)) = (&mut error, wait) {
            *waited = limit;
        }
        if matches!(error, Error::Busy { .. } | Error::Unreachable { .. }) { error.about(self.paths()) } else { error }
    }

    async fn enter_part(&self, id: &LockId, wait: Wait, owner: Option<&Owner>) -> Result<Guard, Error> {
        let part =
            &MutexRecipe { queues: self.queues.clone(), id: id.clone(), kind: self.kind, data: self.data.clone() };
        match owner {
            Some(owner) => owner.enter(id, Access::MUTEX, wait, |wait, _| acquire(part, wait)).await,
            None => match reenter_enclosing(id, Access::MUTEX)? {
                Some((_, guard)) => revalidate(guard),
                None => acquire(part, wait).await,
            },
        }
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
            mark!("a multi-lock loses an early part");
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
}
