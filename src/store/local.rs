//! The in-process store. It has no thread and nothing to renew, so it follows its callers' clock, also a paused one.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, TryAcquireError};
use tokio::task::coop::consume_budget;

use super::backend::Timing;
use super::handle::Service;
use crate::clock::Clock;
use crate::error::{Cause, Error, LossReason};
use crate::lock::{ClientId, Confirmation, FencingToken, Guard, Hold, Lease, LockId, Release, Wait};
use crate::user_code::contain_waker;
use crate::{platform, thread};

const NAME: &str = "this process";

pub(super) struct Local {
    client: ClientId,
    timing: Timing,
    locks: Arc<Mutex<Locks>>,
}

#[derive(Default)]
struct Locks {
    by_path: HashMap<Arc<str>, PathState>,
    last_token: i64,
    closed: bool,
}

struct PathState {
    /// It has one permit, which its waiters get in order.
    turns: Arc<Semaphore>,
    holder: Option<(Hold, OwnedSemaphorePermit)>,
    /// How many [`Place`]s it has.
    places: usize,
}

/// One call's part in the lock at a path, from its wait to its release.
struct Place {
    locks: Arc<Mutex<Locks>>,
    path: Arc<str>,
    token: Option<FencingToken>,
}

impl Local {
    pub(super) fn new(timing: Timing) -> Result<Self, Error> {
        thread::check_caller(Clock::Tokio, NAME)?;
        platform::start_timers().map_err(|error| Error::failed(NAME, "start a thread for", Cause::of(error)))?;
        Ok(Self { client: ClientId::unique(Clock::Tokio), timing, locks: Arc::default() })
    }

    fn join(&self, path: &Arc<str>) -> Result<(Place, Arc<Semaphore>), Error> {
        let mut locks = self.locks.lock();
        if locks.closed {
            return Err(Error::Closed);
        }
        let new = || PathState { turns: Arc::new(Semaphore::new(1)), holder: None, places: 0 };
        let state = locks.by_path.entry(path.clone()).or_insert_with(new);
        state.places += 1;
        Ok((Place { locks: self.locks.clone(), path: path.clone(), token: None }, state.turns.clone()))
    }

    fn grant(&self, id: &LockId, turn: OwnedSemaphorePermit) -> Result<Hold, Error> {
        let Locks { by_path, last_token, closed } = &mut *self.locks.lock();
        let state = by_path.get_mut(id.path()).filter(|_| !*closed).ok_or(Error::Closed)?;
        *last_token += 1;
        let lease = Arc::new(Lease::standing(self.timing.ttl - self.timing.margin()));
        let hold = Hold::new(id.clone(), id.path().into(), FencingToken::new(*last_token), lease);
        state.holder = Some((hold.clone(), turn));
        Ok(hold)
    }
}

#[async_trait]
impl Service for Local {
    fn client(&self) -> ClientId {
        self.client
    }

    fn servers(&self) -> &str {
        NAME
    }

    fn ttl(&self) -> Duration {
        self.timing.ttl
    }

    async fn acquire(&self, id: &LockId, wait: Wait) -> Result<Guard, Error> {
        thread::check_caller(Clock::Tokio, id.path())?;
        // A loop that never has to wait would otherwise keep its thread from all other tasks.
        consume_budget().await;
        let (mut place, turns) = self.join(&id.path)?;
        let turn = match (turns.clone().try_acquire_owned(), wait) {
            (Ok(turn), _) => Some(Ok(turn)),
            (Err(TryAcquireError::NoPermits), Wait::Never) => None,
            (_, Wait::For(limit)) => Clock::Tokio.timeout(limit, contain_waker(pin!(turns.acquire_owned()))).await,
            _ => Some(contain_waker(pin!(turns.acquire_owned())).await),
        };
        let hold = self.grant(id, turn.ok_or_else(|| Error::busy(id.path()))?.map_err(|_| Error::Closed)?)?;
        place.token = Some(hold.token());
        Ok(Guard::new(hold, place))
    }

    fn simulate_loss(&self, path: &str) -> bool {
        let holder = self.locks.lock().by_path.get_mut(path).and_then(|state| state.holder.take());
        holder.is_some_and(|(hold, _turn)| hold.end(LossReason::SessionExpired) == LossReason::SessionExpired)
    }

    async fn close(&self) {
        if thread::is_forked() {
            return;
        }
        let (queues, holders): (Vec<_>, Vec<_>) = {
            let mut locks = self.locks.lock();
            locks.closed = true;
            locks.by_path.values_mut().map(|state| (state.turns.clone(), state.holder.take())).unzip()
        };
        // Each loss is logged last, since a subscriber that blocks must not keep the others from hearing.
        holders.iter().flatten().for_each(|(hold, _)| _ = hold.end_quietly(LossReason::Closed));
        queues.iter().for_each(|turns| turns.close());
        holders.iter().flatten().for_each(|(hold, _)| hold.log_end());
    }
}

impl Release for Place {
    fn release(self: Box<Self>) -> Confirmation {
        Box::pin(std::future::ready(Ok(())))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        // In a forked process the map may have been locked at the fork.
        let Some(mut locks) = (!thread::is_forked()).then(|| self.locks.lock()) else { return };
        let Some(state) = locks.by_path.get_mut(&self.path) else { return };
        let holder = state.holder.take_if(|(hold, _)| Some(hold.token()) == self.token);
        state.places -= 1;
        if state.places == 0 {
            locks.by_path.remove(&self.path);
        }
        // Giving up the turn wakes the next caller.
        drop((locks, holder));
    }
}
