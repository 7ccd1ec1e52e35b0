//! Waiting for a node to change.
//!
//! The client cannot reconnect once its watched paths pass 128 KiB, so watches draw on a budget.
//! Whoever has to wait for a share is served meanwhile by a sweep: batched reads at the heartbeat's pace.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};
use zookeeper_client as zk;

use super::requests::optional;
use super::{Fault, Link, Stat};

/// Bytes of path. The two are separate, so that holders cannot starve waiters of their wake-ups.
const OWN_BUDGET: usize = 56 * 1024;
const OTHERS_BUDGET: usize = 48 * 1024;
/// Nodes per read in a sweep. With the longest paths, the request stays under the server's limit.
const BATCH: usize = 200;
/// How often a missing parent is looked for. See [`Link::watch`].
const MISSING_PARENT_PAUSE: Duration = Duration::from_millis(250);

/// The change to wait for. `None` stands for a node that is absent.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Until {
    Gone,
    /// The node's `mzxid` is no longer this one.
    DataDiffers(Option<i64>),
    /// The node's `pzxid` is no longer this one.
    ChildrenDiffer(Option<i64>),
}

impl Until {
    fn met(self, stat: Option<&Stat>) -> bool {
        match self {
            Self::Gone => stat.is_none(),
            Self::DataDiffers(mzxid) => stat.map(|stat| stat.mzxid) != mzxid,
            Self::ChildrenDiffer(pzxid) => stat.map(|stat| stat.pzxid) != pzxid,
        }
    }
}

/// How the wait ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Change {
    Gone,
    Changed,
}

impl Change {
    fn of(stat: Option<&Stat>) -> Self {
        if stat.is_some() { Self::Changed } else { Self::Gone }
    }
}

/// How closely a session follows one of its own nodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Vigil {
    /// Only the sweep looks at it.
    Swept,
    /// The server has been, or is about to be, asked for a watch.
    Asked,
    /// The server has the watch, and it has not fired.
    Armed,
}

pub(super) struct Watches {
    own: Semaphore,
    others: Semaphore,
    /// For each path that the server is asked to watch: whether for its children, and by how many.
    asked: RefCell<HashMap<Rc<str>, (bool, usize)>>,
    swept: RefCell<BTreeMap<u64, Swept>>,
    next_id: Cell<u64>,
}

struct Swept {
    path: Rc<str>,
    until: Until,
    tell: oneshot::Sender<Change>,
}

impl Default for Watches {
    fn default() -> Self {
        let (asked, swept, next_id) = Default::default();
        Self { own: Semaphore::new(OWN_BUDGET), others: Semaphore::new(OTHERS_BUDGET), asked, swept, next_id }
    }
}

impl Watches {
    /// Data and child watches on one path can make the client use freed memory. So this reserves the
    /// path for one kind while the result lives, and is `None` if the other kind has it.
    fn reserve(&self, path: &Rc<str>, until: Until) -> Option<impl Sized> {
        let children = matches!(until, Until::ChildrenDiffer(_));
        match self.asked.borrow_mut().entry(path.clone()).or_insert((children, 0)) {
            (kind, count) if *kind == children => *count += 1,
            _ => return None,
        }
        Some(scopeguard::guard(path.clone(), |path| {
            let mut asked = self.asked.borrow_mut();
            match asked.get_mut(&path) {
                Some((_, count @ 2..)) => *count -= 1,
                _ => drop(asked.remove(&path)),
            }
        }))
    }

    fn by_sweep(&self, path: Rc<str>, until: Until) -> impl Future<Output = Change> {
        let id = self.next_id.replace(self.next_id.get() + 1);
        let (tell, told) = oneshot::channel();
        self.swept.borrow_mut().insert(id, Swept { path, until, tell });
        let entry = scopeguard::guard((), move |()| drop(self.swept.borrow_mut().remove(&id)));
        told.map(move |change| {
            drop(entry);
            change.unwrap_or(Change::Changed)
        })
    }
}

// A session can have tens of thousands of these futures. So they keep no copy of their arguments, as
// an `async fn` would, and what only some of them get to is boxed.
impl Link {
    /// Waits for a change to someone else's node.
    ///
    /// A path whose children are wanted is polled while it is missing, since it must not get a data watch.
    pub(crate) fn watch<'a>(&'a self, path: &str, until: Until) -> impl Future<Output = Change> + use<'a> {
        match until {
            Until::ChildrenDiffer(None) => Box::pin(self.until_created(path.into())).left_future(),
            _ => self.follow(path, until, None).right_future(),
        }
    }

    /// Waits until a node of this session is deleted or no longer has that `mzxid`.
    pub(crate) fn watch_own<'a>(
        &'a self,
        path: &str,
        mzxid: i64,
        vigil: &'a Cell<Vigil>,
    ) -> impl Future<Output = Change> + use<'a> {
        vigil.set(Vigil::Swept);
        self.follow(path, Until::DataDiffers(Some(mzxid)), Some(vigil))
    }

    async fn until_created(&self, path: String) -> Change {
        while self.stat(&path).await == Ok(None) {
            tokio::time::sleep(MISSING_PARENT_PAUSE).await;
        }
        Change::Changed
    }

    fn follow<'a>(
        &'a self,
        path: &str,
        until: Until,
        own: Option<&'a Cell<Vigil>>,
    ) -> impl Future<Output = Change> + use<'a> {
        let path: Rc<str> = self.absolute(path).into();
        async move {
            let budget = if own.is_some() { &self.watches.own } else { &self.watches.others };
            let share = tokio::select! {
                biased;
                share = budget.acquire_many(path.len() as u32) => share.ok(),
                change = self.watches.by_sweep(path.clone(), until) => return change,
            };
            match Box::pin(self.by_server(&path, until, own, share)).await {
                Some(change) => change,
                // Newer servers watch nothing that we may not read. A sweep still sees it change.
                None => self.watches.by_sweep(path, until).await,
            }
        }
    }

    async fn by_server(
        &self,
        path: &Rc<str>,
        until: Until,
        own: Option<&Cell<Vigil>>,
        _share: Option<SemaphorePermit<'_>>,
    ) -> Option<Change> {
        let _kind = self.watches.reserve(path, until)?;
        let report = |vigil| own.into_iter().for_each(|own| own.set(vigil));
        loop {
            report(Vigil::Asked);
            let Ok((stat, watcher)) = Box::pin(self.arm(path, until)).await else {
                report(Vigil::Swept);
                return None;
            };
            let Some(watcher) = watcher.filter(|_| !until.met(stat.as_ref())) else {
                return Some(Change::of(stat.as_ref()));
            };
            report(Vigil::Armed);
            let event = watcher.changed().await.event_type;
            report(Vigil::Asked);
            match (event, until) {
                (zk::EventType::NodeDeleted, _) => return Some(Change::Gone),
                (zk::EventType::Session, _) | (_, Until::Gone) => {}
                _ => return Some(Change::Changed),
            }
        }
    }

    async fn arm(&self, path: &str, until: Until) -> Result<(Option<Stat>, Option<zk::OneshotWatcher>), Fault> {
        if let Until::ChildrenDiffer(_) = until {
            let answer = optional(self.read(|| self.client.get_and_watch_children(path)).await)?;
            return Ok(answer.map(|(_, stat, watcher)| (stat, watcher)).unzip());
        }
        let (stat, watcher) = self.read(|| self.client.check_and_watch_stat(path)).await?;
        Ok((stat, Some(watcher)))
    }

    pub(super) async fn sweep(&self) {
        loop {
            tokio::time::sleep(self.timeout() / 8).await;
            let entries: Vec<_> =
                self.watches.swept.borrow().iter().map(|(id, entry)| (*id, entry.path.clone())).collect();
            futures_util::future::join_all(entries.chunks(BATCH).map(|batch| self.sweep_batch(batch))).await;
        }
    }

    async fn sweep_batch(&self, batch: &[(u64, Rc<str>)]) {
        let results = match self.read_batch(batch.iter().map(|(_, path)| &**path)).await {
            Ok(results) => results,
            Err(fault) => return tracing::warn!(?fault, "batched read refused; it needs ZooKeeper 3.6 or later"),
        };
        let mut swept = self.watches.swept.borrow_mut();
        for ((id, _), result) in batch.iter().zip(results) {
            if let Ok(stat) = result
                && swept.get(id).is_some_and(|entry| entry.until.met(stat.as_ref()))
                && let Some(entry) = swept.remove(id)
            {
                let _ = entry.tell.send(Change::of(stat.as_ref()));
            }
        }
    }
}
