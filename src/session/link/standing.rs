//! Standing watches: one per path, shared by all who wait there, for as long as any of them does.
//!
//! A path gets one if a tree is followed from it, or if both its node and its children are watched.
//! It then has no other watch. Before 3.9 a server keeps one kind per path and connection, and the client
//! can use freed memory if two events that nobody listens to overtake a request for a watch on their path.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::rc::Rc;

use tokio::sync::Notify;

use super::Link;
use super::connections::{Attachment, Reach};
use super::suspects::Shape;
use crate::session::connection::{Connection, Depth, Event, Events, Happened, Reply};
use crate::session::{Fault, path};
use crate::time::local_sleep;

/// The changes that a subscriber wants to hear of. Each includes its node being created or deleted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Interest {
    Node,
    Children,
    Tree,
}

/// What has happened since a subscriber last asked.
pub(crate) enum News {
    /// The watch has just been set, so anything may have changed. From now on nothing is missed.
    Anything,
    /// These nodes have changed.
    At(BTreeSet<String>),
    /// The server refuses the watch. It is asked again every `T/8`.
    Refused(Fault),
}

#[derive(Default)]
pub(super) struct StandingWatches {
    by_path: RefCell<BTreeMap<String, Rc<Standing>>>,
    /// The absolute paths of those that are being removed.
    removing: RefCell<BTreeSet<String>>,
    removed: Notify,
}

impl StandingWatches {
    pub(super) fn has(&self, path: &str) -> bool {
        self.by_path.borrow().contains_key(path)
    }

    pub(super) fn len(&self) -> usize {
        self.by_path.borrow().len()
    }

    fn is_removing_over(&self, path: &str) -> bool {
        let removing = self.removing.borrow();
        let mut lineage = std::iter::successors(Some(path), |path| path::parent(path)).chain(["/"]);
        !removing.is_empty() && lineage.any(|path| removing.contains(path))
    }
}

struct Standing {
    path: String,
    subscribers: RefCell<Vec<Rc<Subscriber>>>,
    /// What the server has.
    armed: Cell<Option<Depth>>,
    /// A subscriber has come or gone.
    turnover: Notify,
}

struct Subscriber {
    interest: Interest,
    news: RefCell<Option<News>>,
    told: Notify,
}

impl Subscriber {
    fn depth(&self) -> Depth {
        if self.interest == Interest::Tree { Depth::Tree } else { Depth::Node }
    }

    fn tell(&self, news: News) {
        self.news.replace(Some(news));
        self.told.notify_waiters();
    }

    fn hear(&self, root: &str, path: &str, happened: Happened) {
        let wanted = match (self.interest, happened) {
            (Interest::Tree, _) => true,
            (Interest::Node, Happened::ChildCameOrWent) | (Interest::Children, Happened::Rewritten) => false,
            (Interest::Node, _) => path == root,
            (Interest::Children, _) => path == root || path::parent_or_root(path) == root,
        };
        if wanted && let News::At(paths) = self.news.borrow_mut().get_or_insert(News::At(BTreeSet::new())) {
            paths.insert(path.into());
            self.told.notify_waiters();
        }
    }
}

impl Standing {
    /// `None` if nobody is left.
    fn wanted(&self) -> Option<Depth> {
        self.subscribers.borrow().iter().map(|subscriber| subscriber.depth()).max()
    }

    fn tell_all(&self, depth: Depth, news: impl Fn() -> News) {
        self.subscribers.borrow().iter().filter(|one| one.depth() <= depth).for_each(|one| one.tell(news()));
    }
}

/// See [`Link::subscribe`].
pub(crate) struct Subscription(Rc<Standing>, Rc<Subscriber>);

impl Subscription {
    /// Waits for news. The first is never [`News::At`]. Cancel safe.
    pub(crate) async fn next(&self) -> News {
        loop {
            if let Some(news) = self.1.news.take() {
                return news;
            }
            self.1.told.notified().await;
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.0.subscribers.borrow_mut().retain(|other| !Rc::ptr_eq(other, &self.1));
        self.0.turnover.notify_waiters();
    }
}

impl Link {
    /// Hears of changes at `path`, across connections, for as long as the result lives.
    pub(crate) fn subscribe(&self, path: &str, interest: Interest) -> Subscription {
        let mut by_path = self.standing.by_path.borrow_mut();
        let standing = by_path.entry(path.into()).or_insert_with(|| {
            let (subscribers, armed, turnover) = Default::default();
            let standing = Rc::new(Standing { path: path.into(), subscribers, armed, turnover });
            self.background.link().into_iter().for_each(|link| self.spawn(link.keep_standing(standing.clone())));
            standing
        });
        let subscriber = Rc::new(Subscriber { interest, news: RefCell::default(), told: Notify::new() });
        if standing.armed.get() >= Some(subscriber.depth()) {
            subscriber.tell(News::Anything);
        }
        standing.subscribers.borrow_mut().push(subscriber.clone());
        standing.turnover.notify_waiters();
        Subscription(standing.clone(), subscriber)
    }

    /// Sends a request for any kind of watch on the absolute `path`, at a moment when that is safe.
    pub(super) async fn ask_for_watch<T>(
        &self,
        path: &str,
        request: impl Fn(&dyn Connection) -> Reply<T>,
    ) -> Result<T, Fault> {
        loop {
            // The wait must not take a place among the requests that are under way: the removal needs one.
            while self.standing.is_removing_over(path) {
                mark!("a watch waits for the removal of a standing one");
                self.standing.removed.notified().await;
            }
            let ask = async |on: &Attachment| match self.standing.is_removing_over(path) {
                true => Ok(None),
                false => Ok(Some(self.exchange(on, Reach::Server, &request).await?.0)),
            };
            if let Some(answer) = self.persist(&[Fault::Throttled, Fault::Unknown], Shape::at(path), ask).await? {
                return Ok(answer);
            }
        }
    }

    /// Keeps the watch that its subscribers need on the server, until they have all gone.
    async fn keep_standing(self: Rc<Self>, standing: Rc<Standing>) {
        let path = self.absolute(&standing.path);
        self.watches.recall(&standing.path).await;
        self.flush().await;
        while let Some(depth) = standing.wanted() {
            match self.ask_for_watch(&path, |connection| connection.watch_standing(&path, depth)).await {
                Ok(events) => self.relay(&standing, depth, events).await,
                Err(fault) => {
                    standing.tell_all(Depth::Tree, || News::Refused(fault.clone()));
                    local_sleep(self.timeout() / 8).await;
                }
            }
        }
        self.standing.by_path.borrow_mut().remove(&standing.path);
    }

    /// Passes events on, until the connection ends or this watch is no longer the one that is wanted.
    async fn relay(&self, standing: &Standing, depth: Depth, mut events: Box<dyn Events>) {
        debug_assert!(!self.watches.has(&standing.path), "a path has two kinds of watch");
        standing.armed.set(Some(depth));
        standing.tell_all(depth, || News::Anything);
        while standing.wanted() == Some(depth) {
            tokio::select! {
                biased;
                () = standing.turnover.notified() => {}
                event = poll_fn(|context| events.poll_next(context)) => {
                    let Some(Event(path, happened)) = event else { return standing.armed.set(None) };
                    let subscribers = standing.subscribers.borrow();
                    let covered = subscribers.iter().filter(|one| one.depth() <= depth);
                    covered.for_each(|one| one.hear(&standing.path, self.relative(&path), happened));
                }
            }
        }
        standing.armed.set(None);
        let path = self.absolute(&standing.path);
        self.standing.removing.borrow_mut().insert(path.clone());
        self.flush().await;
        events.remove().await;
        self.standing.removing.borrow_mut().remove(&path);
        self.standing.removed.notify_waiters();
    }

    /// Waits until every request that has been sent is answered, even those that nobody waits for.
    async fn flush(&self) {
        let _ = self.read(Shape::at("/"), |connection| connection.stat("/")).await;
    }
}
