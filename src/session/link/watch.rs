//! Waiting for a node to change, across connections.
//!
//! A watch lives only as long as its connection. Each waiter sets its own again on the next one, with
//! a read that also shows whether it has missed the change.
//!
//! The watches here fire once, and a path has one kind of them at a time: on its node, or on its
//! children. Where that is not enough, all the path's waiters share a [standing](super::standing) watch.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::hash::{BuildHasher, RandomState};
use std::ops::RangeInclusive;
use std::task::{Context, Poll, Waker, ready};

use futures_util::FutureExt;
use tokio::sync::{Notify, Semaphore};

use super::Link;
use super::requests::optional;
use super::standing::Interest;
use crate::session::connection::Watch;
use crate::session::{Change, Fault, Stat};
use crate::time::local_sleep;

/// Requests for a watch that are under way. After a reconnect, other requests wait behind no more than these.
const MOST_ASKED: usize = 1024;

/// The change to wait for. `None` stands for a node that is absent.
#[derive(Debug, Clone, Copy, Hash)]
pub(crate) enum Until {
    /// For the node that a contender waits behind, whose name is never used again.
    Gone,
    /// The node's `mzxid` is no longer this one.
    DataDiffers(Option<i64>),
    ChildrenDiffer(Option<ChildrenVersion>),
}

/// Changes whenever a node's children do. Its `pzxid` alone would not: once the node has run out of sequence
/// numbers, the server no longer moves that for a create.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ChildrenVersion {
    pzxid: i64,
    count: i32,
}

impl ChildrenVersion {
    pub(crate) fn of(stat: &Stat) -> Self {
        Self { pzxid: stat.pzxid, count: stat.num_children }
    }
}

/// What a waiter does about a node that it may not read, and so cannot watch.
#[derive(Clone, Copy, PartialEq, Eq)]
enum IfUnreadable {
    /// It asks every `T/8`, since a read does say when the node has gone.
    Poll,
    /// After one such pause, it takes the node to have changed.
    Return,
}

impl Until {
    fn met(self, stat: Option<&Stat>) -> bool {
        match self {
            Self::Gone => stat.is_none(),
            Self::DataDiffers(mzxid) => stat.map(|stat| stat.mzxid) != mzxid,
            Self::ChildrenDiffer(version) => stat.map(ChildrenVersion::of) != version,
        }
    }

    fn change(self, stat: Option<&Stat>) -> Option<Change> {
        self.met(stat).then_some(stat.map_or(Change::Gone, |_| Change::Changed))
    }

    /// A node has to appear before it can have children.
    fn interest(self) -> Interest {
        if let Self::ChildrenDiffer(Some(_)) = self { Interest::Children } else { Interest::Node }
    }
}

/// How closely a session follows one of its own nodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum WatchState {
    /// It has no watch of its own, so only a read shows that it stands.
    Polled,
    /// The server has been, or is about to be, asked for a watch.
    Asked,
    /// The server has the watch, and it has not fired.
    Armed,
}

pub(super) struct Watches {
    asking: Semaphore,
    /// Those who wait on such a watch, by a 64-bit hash of their path and a serial. All at one path have one interest.
    waiters: RefCell<BTreeMap<(u64, u64), Waiter>>,
    serial: Cell<u64>,
    /// Its key is random.
    hasher: RandomState,
    /// A waiter that was recalled has left.
    left: Notify,
}

struct Waiter {
    interest: Interest,
    /// Whether it has to make way for a standing watch.
    recalled: bool,
    waker: Waker,
}

impl Default for Watches {
    fn default() -> Self {
        let (waiters, serial, hasher, left) = Default::default();
        Self { asking: Semaphore::new(MOST_ASKED), waiters, serial, hasher, left }
    }
}

/// A waiter's share in its path's kind of watch.
struct Reserved<'a>(&'a Watches, (u64, u64));

impl Watches {
    pub(super) fn len(&self) -> usize {
        self.waiters.borrow().len()
    }

    pub(super) fn has(&self, path: &str) -> bool {
        self.waiters.borrow().range(self.at(path)).next().is_some()
    }

    fn at(&self, path: &str) -> RangeInclusive<(u64, u64)> {
        let hash = self.hasher.hash_one(path);
        (hash, 0)..=(hash, u64::MAX)
    }

    /// `None` if the other kind has the path.
    fn reserve(&self, path: &str, interest: Interest) -> Option<Reserved<'_>> {
        let (at, mut waiters) = (self.at(path), self.waiters.borrow_mut());
        let key = (at.start().0, self.serial.replace(self.serial.get() + 1));
        waiters.range(at).next().is_none_or(|(_, other)| other.interest == interest).then(|| {
            waiters.insert(key, Waiter { interest, recalled: false, waker: Waker::noop().clone() });
            Reserved(self, key)
        })
    }

    /// Has the waiters at `path` drop their watches, and waits until they have. No new one may come meanwhile.
    pub(super) async fn recall(&self, path: &str) {
        for (_, waiter) in self.waiters.borrow_mut().range_mut(self.at(path)) {
            mark!("a watch makes way for a standing one");
            waiter.recalled = true;
            waiter.waker.wake_by_ref();
        }
        while self.has(path) {
            self.left.notified().await;
        }
    }
}

impl Reserved<'_> {
    fn poll_recalled(&self, context: &mut Context<'_>) -> Poll<()> {
        match self.0.waiters.borrow_mut().get_mut(&self.1).filter(|waiter| !waiter.recalled) {
            Some(waiter) => waiter.waker.clone_from(context.waker()),
            None => return Poll::Ready(()),
        }
        Poll::Pending
    }
}

impl Drop for Reserved<'_> {
    fn drop(&mut self) {
        let waiter = self.0.waiters.borrow_mut().remove(&self.1);
        if waiter.is_some_and(|waiter| waiter.recalled) {
            self.0.left.notify_waiters();
        }
    }
}

// A session can have tens of thousands of these futures. So they keep no copy of their paths,
// and what only some of them get to is boxed.
impl Link {
    /// Waits for a change to someone else's node.
    pub(crate) fn watch<'a>(&'a self, path: &str, until: Until) -> impl Future<Output = Change> + use<'a> {
        let path = Box::<str>::from(path);
        self.follow(move || path.to_string(), until, None)
    }

    /// For a reader that looks again afterwards, and has to learn when it may no longer read. It began its
    /// last look at `since`: see [`until_reconnect`](Self::until_reconnect).
    pub(crate) async fn watch_readable(&self, since: u64, path: &str, until: Until) {
        self.until_reconnect(since, self.wait_for(|| path.into(), until, None, IfUnreadable::Return)).await;
    }

    /// Waits for a change to the node that `path` names. For one of this session's, `own` says how closely.
    pub(crate) fn follow(
        &self,
        path: impl Fn() -> String,
        until: Until,
        own: Option<&Cell<WatchState>>,
    ) -> impl Future<Output = Change> {
        self.wait_for(path, until, own, IfUnreadable::Poll)
    }

    #[allow(clippy::manual_async_fn, reason = "that would keep its arguments twice")]
    fn wait_for(
        &self,
        path: impl Fn() -> String,
        until: Until,
        own: Option<&Cell<WatchState>>,
        unreadable: IfUnreadable,
    ) -> impl Future<Output = Change> {
        let report = move |state| own.into_iter().for_each(|own| own.set(state));
        async move {
            while let Some(reserved) = self.reserve(path(), until) {
                let Some((mut watch, mut check)) = (match Box::pin(self.look(self.absolute(&path()), until)).await {
                    // Dropping the watch removes it. That of an `exists` which has found no node would never fire.
                    Ok((stat, watch)) => match until.change(stat.as_ref()) {
                        Some(change) => return change,
                        None => {
                            let unsure = stat.filter(|_| matches!(until, Until::Gone));
                            watch.map(|watch| {
                                (watch, unsure.map(|stat| Box::pin(self.check_readable(&path, stat.mzxid))))
                            })
                        }
                    },
                    Err(_) => None,
                }) else {
                    report(WatchState::Polled);
                    mark!("an unreadable node is polled");
                    drop(reserved);
                    Box::pin(local_sleep(self.timeout() / 8)).await;
                    if unreadable == IfUnreadable::Return {
                        return Change::Changed;
                    }
                    continue;
                };
                report(WatchState::Armed);
                let change = poll_fn(|context| {
                    if reserved.poll_recalled(context).is_ready() {
                        return Poll::Ready(None);
                    } else if let Poll::Ready(change) = watch.poll_unpin(context) {
                        return Poll::Ready(change);
                    }
                    let Some(checking) = &mut check else { return Poll::Pending };
                    let change = ready!(checking.poll_unpin(context));
                    check = None;
                    mark!("a read finds what a watch has not told", change.is_some());
                    if change.is_some() { Poll::Ready(change) } else { Poll::Pending }
                })
                .await;
                report(WatchState::Asked);
                match (change, until) {
                    (None, _) | (Some(Change::Changed), Until::Gone) => {}
                    (Some(change), _) => return change,
                }
            }
            report(WatchState::Polled);
            Box::pin(self.follow_standing(path(), until, unreadable)).await
        }
    }

    /// `None` if the path has a standing watch, or needs one.
    fn reserve(&self, path: String, until: Until) -> Option<Reserved<'_>> {
        if self.standing.has(&path) { None } else { self.watches.reserve(&path, until.interest()) }
    }

    /// Reads a node's `Stat`, and has the server watch it.
    async fn look(&self, path: String, until: Until) -> Result<(Option<Stat>, Option<Watch>), Fault> {
        let _slot = self.watches.asking.acquire().await;
        Ok(match until {
            Until::ChildrenDiffer(Some(_)) => {
                optional(self.ask_for_watch(&path, |connection| connection.watch_children(&path)).await)?.unzip()
            }
            Until::DataDiffers(Some(_)) => {
                optional(self.ask_for_watch(&path, |connection| connection.watch_data(&path)).await)?.unzip()
            }
            Until::Gone | Until::DataDiffers(None) | Until::ChildrenDiffer(None) => {
                let (stat, watch) = self.ask_for_watch(&path, |connection| connection.watch_node(&path)).await?;
                (stat, Some(watch))
            }
        })
    }

    /// Some servers take an `exists` watch on a node that we may not read, and never fire it. So after `T/8`
    /// this reads the node once, and goes on asking for as long as that is refused. `None` if the watch will do.
    async fn check_readable(&self, path: &impl Fn() -> String, mzxid: i64) -> Option<Change> {
        let mut refused = false;
        loop {
            local_sleep(self.timeout() / 8).await;
            match Box::pin(async { self.data(&path()).await }).await {
                Ok(None) => return Some(Change::Gone),
                // An event that was withheld has used the watch up.
                Ok(Some((_, stat))) => return (refused || stat.mzxid != mzxid).then_some(Change::Changed),
                Err(_) => refused = true,
            }
        }
    }

    async fn follow_standing(&self, path: String, until: Until, unreadable: IfUnreadable) -> Change {
        let subscription = self.subscribe(&path, until.interest());
        loop {
            subscription.next().await;
            // A read of the data, since it fails wherever the server might withhold an event.
            let stat = loop {
                match self.data(&path).await {
                    Ok(node) => break node.map(|(_, stat)| stat),
                    Err(Fault::NoAuth) if !until.met(None) => return Change::Changed,
                    Err(_) => local_sleep(self.timeout() / 8).await,
                }
                if unreadable == IfUnreadable::Return {
                    return Change::Changed;
                }
            };
            if let Some(change) = until.change(stat.as_ref()) {
                return change;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::task::Wake;

    use super::*;

    #[derive(Default)]
    struct Woken(AtomicBool);

    impl Wake for Woken {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Ordering::SeqCst);
        }
    }

    #[test]
    fn a_recall_wakes_only_the_waiters_at_its_path() {
        let (watches, woken) = (Watches::default(), <[Arc<Woken>; 2]>::default());
        let [here, elsewhere] = ["/a", "/b"].map(|path| watches.reserve(path, Interest::Node).unwrap());
        assert!(watches.reserve("/a", Interest::Children).is_none());
        let is_recalled = |reserved: &Reserved, woken: &Arc<Woken>| {
            reserved.poll_recalled(&mut Context::from_waker(&woken.clone().into())).is_ready()
        };
        assert!(!is_recalled(&here, &woken[0]) && !is_recalled(&elsewhere, &woken[1]));
        let mut recall = Box::pin(watches.recall("/a"));
        assert!((&mut recall).now_or_never().is_none());
        assert_eq!(woken.each_ref().map(|woken| woken.0.load(Ordering::SeqCst)), [true, false]);
        assert!(is_recalled(&here, &woken[0]) && !is_recalled(&elsewhere, &woken[1]));
        drop(here);
        assert!(recall.now_or_never().is_some());
    }
}
