//! Keeping a mutex's node after a release, so that the next local caller needs no round trip.
//!
//! To the queue, the node is one long hold. The local callers take turns on it, in the order that [`turns`]
//! keeps. A [`watcher`] has it given up when someone else wants it, or nobody does.

mod turns;
mod watcher;

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::ready;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::task::coop::consume_budget;
use turns::{Caller, Next, Node, Turns};

use super::{Attempt, Data, Kind, Queues, confirm, shrink_if_sparse};
use crate::error::{Error, LossReason};
use crate::lock::{Confirmation, Guard, Hold, Release};
use crate::thread;
use crate::user_code::contain_waker;

/// A locker's caches, by path.
#[derive(Default)]
pub(super) struct Caches(Arc<Mutex<HashMap<Arc<str>, Weak<Cache>>>>);

/// One path's local callers, and its node if one is kept. It does not keep the session open.
struct Cache {
    all: Caches,
    path: Arc<str>,
    turns: Mutex<Turns>,
    /// The watcher has news, or the node has been given up.
    changed: Notify,
    alarm_is_late: Notify,
}

impl Caches {
    /// Gives up every node that is between turns.
    pub(super) fn give_up_idle(&self) {
        let caches = Vec::from_iter(self.0.lock().values().filter_map(Weak::upgrade));
        for cache in caches {
            let idle = cache.turns.lock().node.take_if(|node| node.idle_until.is_some());
            mark!("an idle cached node makes room", idle.is_some());
            drop(idle);
            cache.changed.notify_waiters();
        }
    }
}

impl Queues {
    fn cache(&self, path: &Arc<str>) -> Arc<Cache> {
        let mut all = self.caches.0.lock();
        all.get(path).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (turns, changed, alarm_is_late) = Default::default();
            let cache = Cache { all: Caches(self.caches.0.clone()), path: path.clone(), turns, changed, alarm_is_late };
            let cache = Arc::new(cache);
            all.insert(path.clone(), Arc::downgrade(&cache));
            cache
        })
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        // In a forked process the map may have been locked at the fork.
        let Some(mut all) = (!thread::is_forked()).then(|| self.all.0.lock()) else { return };
        if all.get(&self.path).is_some_and(|cache| cache.strong_count() == 0) {
            all.remove(&self.path);
        }
        shrink_if_sparse(&mut all);
    }
}

impl Attempt {
    /// As [`take_turn`](Self::take_turn), but the release keeps the node for `keep`.
    pub(crate) async fn take_cached(
        &self,
        path: &Arc<str>,
        kind: Kind,
        data: &Data,
        keep: Duration,
    ) -> Result<Guard, Error> {
        // A loop that never has to wait would otherwise keep its thread from all other tasks.
        consume_budget().await;
        let cache = self.queues.cache(path);
        let (caller, first) = cache.turns.lock().arrive();
        let mut place = Place { queues: self.queues.clone(), cache, caller, keep, turn: None, left: false };
        if let Some(first) = first {
            if !self.patient {
                return Err(Error::busy(path));
            }
            place.cache.tell_turn(None);
            self.wait_at(Some(path));
            let _ = contain_waker(first).await;
        }
        let turn = loop {
            let changed = pin!(place.cache.changed.notified());
            // The watcher sees a disconnect too, but the user may have heard of it first.
            if !self.queues.session.status().connected {
                place.cache.turns.lock().close();
            }
            let next = place.cache.turns.lock().next(caller, data);
            match next {
                Next::Turn(node) => break node,
                Next::AwaitListing => {
                    self.wait_at(None);
                    contain_waker(changed).await;
                }
                Next::Queue(old) => {
                    // The new node's create follows the old one's delete.
                    drop(old);
                    break Box::pin(self.fill(&place.cache, kind, data)).await?;
                }
            }
        };
        let turn = Hold::over(path.clone(), &turn, [turn.clone()].into());
        place.cache.tell_turn(Some(&turn));
        place.turn = Some(turn.clone());
        Ok(Guard::new(turn, place))
    }

    /// Queues for a node, and puts it in the cache with its turn under way.
    async fn fill(&self, cache: &Arc<Cache>, kind: Kind, data: &Data) -> Result<Hold, Error> {
        let kept = self.hold_node(&cache.path, kind, data).await?.into_kept();
        let hold = kept.hold.clone();
        cache.turns.lock().node = Some(Node::new(kept, data.clone()));
        // Whether or not the task ever runs, no turn starts and nobody waits for one once it is gone.
        let watched = scopeguard::guard((cache.clone(), hold.clone()), |(cache, hold)| cache.amend(&hold, Turns::lose));
        self.queues.session.spawn(|links| async move { watched.0.watch(links, &watched.1).await });
        Ok(hold)
    }
}

impl Cache {
    /// Tells the turn that is under way, which may be a `new` one, if a local caller waits.
    fn tell_turn(&self, new: Option<&Hold>) {
        let mut turns = self.turns.lock();
        if let Some((node, turn)) =
            turns.node.as_mut().zip(new).filter(|(node, new)| node.kept.hold.node_path() == new.node_path())
        {
            node.turn = Some(turn.clone());
        }
        let awaited = turns.awaited_turn();
        drop(turns);
        awaited.iter().for_each(Hold::contend);
    }
}

/// A local caller, waiting or in its turn. Every way out passes through [`leave`](Self::leave).
struct Place {
    queues: Arc<Queues>,
    cache: Arc<Cache>,
    caller: Caller,
    keep: Duration,
    turn: Option<Hold>,
    left: bool,
}

impl Place {
    /// If the node has to go, returns the outcome of its release.
    fn leave(&mut self) -> Option<oneshot::Receiver<Error>> {
        if std::mem::replace(&mut self.left, true) || thread::is_forked() {
            return None;
        }
        // It may have been a transaction that found the node gone, and that tells only the turn.
        let ending = self.turn.as_ref().map(|turn| turn.end(LossReason::Released));
        let (mut turns, now, mut late) = (self.cache.turns.lock(), self.queues.session.clock.now(), false);
        if let Some(mut lost) = turns.lost.remove(&self.caller) {
            mark!("a cached node is lost during a turn");
            drop(turns);
            return Some(lost.give_up());
        }
        if let (Some(node), Some(_)) = (&mut turns.node, ending) {
            let until = if self.queues.session.room.is_ample() { now + self.keep } else { now };
            (node.turn, node.idle_until) = (None, Some(until));
            late = node.alarm.is_none_or(|alarm| until < alarm);
        }
        if ending.is_some_and(|reason| reason != LossReason::Released) {
            mark!("a turn ends before its node does");
            turns.close();
        }
        let (next, spent) = (turns.leave(self.caller), turns.spent(now));
        drop(turns);
        if spent.is_some() {
            // The first caller may be waiting for that node's listing.
            self.cache.changed.notify_waiters();
        } else if late {
            self.cache.alarm_is_late.notify_waiters();
        }
        let outcome = spent.map(|mut node| node.give_up());
        drop(next);
        outcome
    }
}

impl Release for Place {
    fn release(mut self: Box<Self>) -> Confirmation {
        match self.leave() {
            Some(outcome) => async move { confirm(&self.queues.session, &self.cache.path, outcome).await }.boxed(),
            None => ready(Ok(())).boxed(),
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.leave();
    }
}
