//! Waiting for a node to change, across connections.
//!
//! A watch lives only as long as its connection. Each waiter sets its own again on the next one, with
//! a read that also shows whether it has missed the change.
//!
//! The watches here fire once, and a path has one kind of them at a time: on its node, or on its
//! children. Where that is not enough, all the path's waiters share a [standing](super::standing) watch.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::future::pending;
use std::hash::BuildHasher;
use std::pin::pin;
use std::rc::Rc;

use futures_util::FutureExt;
use futures_util::future::{Either, select};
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
    /// The paths that have such a watch, each by a 64-bit hash with a random key.
    asked: RefCell<HashMap<u64, Asked>>,
}

struct Asked {
    interest: Interest,
    waiters: u32,
    /// Whether its waiters have to make way for a standing watch.
    recalled: bool,
    /// It has been recalled, or the last waiter has left after that.
    recalls: Rc<Notify>,
}

impl Default for Watches {
    fn default() -> Self {
        Self { asking: Semaphore::new(MOST_ASKED), asked: RefCell::default() }
    }
}

/// A waiter's share in its path's kind of watch.
struct Reserved<'a>(&'a Watches, u64, Rc<Notify>);

impl Watches {
    fn key(&self, path: &str) -> u64 {
        self.asked.borrow().hasher().hash_one(path)
    }

    pub(super) fn len(&self) -> usize {
        self.asked.borrow().len()
    }

    /// `None` if the other kind has the path.
    fn reserve(&self, path: &str, interest: Interest) -> Option<Reserved<'_>> {
        let (key, mut asked) = (self.key(path), self.asked.borrow_mut());
        let asked =
            asked.entry(key).or_insert_with(|| Asked { interest, waiters: 0, recalled: false, recalls: Rc::default() });
        (asked.interest == interest).then(|| {
            asked.waiters += 1;
            Reserved(self, key, asked.recalls.clone())
        })
    }

    /// Has the waiters at `path` drop their watches, and waits until they have.
    pub(super) async fn recall(&self, path: &str) {
        let key = self.key(path);
        let recall = |asked: &mut Asked| {
            asked.recalled = true;
            asked.recalls.notify_waiters();
            asked.recalls.clone()
        };
        while let Some(recalls) = { self.asked.borrow_mut().get_mut(&key).map(recall) } {
            recalls.notified().await;
        }
    }
}

impl Reserved<'_> {
    fn is_recalled(&self) -> bool {
        self.0.asked.borrow().get(&self.1).is_none_or(|asked| asked.recalled)
    }
}

impl Drop for Reserved<'_> {
    fn drop(&mut self) {
        let mut asked = self.0.asked.borrow_mut();
        if let Some(Asked { waiters: waiters @ 2.., .. }) = asked.get_mut(&self.1) {
            *waiters -= 1;
        } else if asked.remove(&self.1).is_some_and(|asked| asked.recalled) {
            self.2.notify_waiters();
        }
        if asked.capacity() > 64.max(8 * asked.len()) {
            asked.shrink_to_fit();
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
            while !self.standing.has(&path())
                && let Some(reserved) = self.watches.reserve(&path(), until.interest())
            {
                let Some(mut watch) = (match Box::pin(self.look(self.absolute(&path()), until)).await {
                    Ok((stat, watch)) => match until.change(stat.as_ref()) {
                        Some(change) => return change,
                        None => watch,
                    },
                    Err(_) => None,
                }) else {
                    report(WatchState::Polled);
                    drop(reserved);
                    Box::pin(local_sleep(self.timeout() / 8)).await;
                    if unreadable == IfUnreadable::Return {
                        return Change::Changed;
                    }
                    continue;
                };
                report(WatchState::Armed);
                let change = loop {
                    if reserved.is_recalled() {
                        break None;
                    }
                    if let Either::Left((change, _)) = select(&mut watch, pin!(reserved.2.notified())).await {
                        break change;
                    }
                };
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
            Until::Gone => {
                let (stat, watch) = self.ask_for_watch(&path, |connection| connection.watch_node(&path)).await?;
                // With no node, the watch would never fire. Dropping it removes it.
                let link = self.itself.upgrade();
                (stat, link.zip(stat).map(|(link, stat)| link.backed_by_reads(path, stat, watch).boxed_local()))
            }
            Until::DataDiffers(None) | Until::ChildrenDiffer(None) => {
                let (stat, watch) = self.ask_for_watch(&path, |connection| connection.watch_node(&path)).await?;
                (stat, Some(watch))
            }
        })
    }

    /// Some servers take an `exists` watch on a node that we may not read, and never fire it. So after `T/8`
    /// this reads the node at the absolute `path` once, and goes on asking for as long as that is refused.
    async fn backed_by_reads(self: Rc<Self>, path: String, watched: Stat, watch: Watch) -> Option<Change> {
        let read = async {
            let mut refused = false;
            loop {
                local_sleep(self.timeout() / 8).await;
                match Box::pin(self.data(self.relative(&path))).await {
                    Ok(None) => return Change::Gone,
                    // An event that was withheld has used the watch up.
                    Ok(Some((_, stat))) if refused || stat.mzxid != watched.mzxid => return Change::Changed,
                    Ok(Some(_)) => pending().await,
                    Err(_) => refused = true,
                }
            }
        };
        tokio::select! {
            biased;
            change = watch => change,
            change = read => Some(change),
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
    use super::*;

    #[test]
    fn a_recall_wakes_only_the_waiters_at_its_path() {
        let watches = Watches::default();
        let [here, elsewhere] = ["/a", "/b"].map(|path| watches.reserve(path, Interest::Node).unwrap());
        let mut recall = Box::pin(watches.recall("/a"));
        let woken = [&here, &elsewhere].map(|reserved| reserved.2.notified());
        assert!((&mut recall).now_or_never().is_none());
        assert_eq!(woken.map(|woken| woken.now_or_never().is_some()), [true, false]);
        assert!(here.is_recalled() && !elsewhere.is_recalled());
        drop(here);
        assert!(recall.now_or_never().is_some());
    }
}
