//! A locker's task that writes its callers' notes, and ends the wait of each that is a cycle's victim.
//!
//! A note and its nodes can outlast their caller, if that has crashed, or has given up while cut off. So
//! the victim goes on waiting until every other member has confirmed the cycle, by writing the `czxid` of the
//! victim's node into its own note. The victim was the last to queue, so then they have all waited at one moment.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};

use super::note::Note;
use super::notes::{Cycle, Notes};
use crate::error::{DeadlockKind, Error};
use crate::queue::inbox::{Id, Inboxes};
use crate::queue::{NodeOwner, Queues, Want};
use crate::session::{Ephemeral, Fault, Link, Name, Until, path};
use crate::time::{back_off, local_sleep, local_timeout};
use crate::user_code::log;

/// The least time between two looks at the notes, and what each note adds to it.
const PAUSE: Duration = Duration::from_millis(200);
const PAUSE_PER_NOTE: Duration = Duration::from_micros(100);

/// The callers' side of the task, which starts with the first note of each session.
pub(crate) struct Detector {
    /// Nodes that count as held by every caller.
    pub(super) enclosing: Vec<String>,
    task: Mutex<Option<mpsc::UnboundedSender<Entry>>>,
    warnings: Arc<Warnings>,
}

/// Whether each has been logged.
#[derive(Default)]
struct Warnings {
    failed: AtomicBool,
    shortened: AtomicBool,
}

struct Entry {
    note: Note,
    /// The member of a line that waits.
    lock: Arc<str>,
    id: Id,
    /// The node is wanted for as long as the note is true.
    owner: NodeOwner,
}

impl Warnings {
    fn fail(&self, error: &Error) {
        if !self.failed.swap(true, Ordering::Relaxed) {
            log!(warn, %error, "cannot detect deadlocks, so callers wait as they would without that");
        }
    }
}

impl Detector {
    pub(crate) fn new(enclosing: Vec<String>) -> Self {
        Self { enclosing, task: Mutex::default(), warnings: Arc::default() }
    }

    /// `id` is the member that waits at `lock`. The note loses its owner if its session ends, or someone deletes it.
    pub(super) fn publish(&self, queues: &Queues, lock: Arc<str>, id: Id, mut note: Note) -> Option<Want> {
        if note.shorten() && !self.warnings.shortened.swap(true, Ordering::Relaxed) {
            let named = note.holds.len();
            log!(warn, named, "a caller holds too many locks for its note, so a deadlock may be missed");
        }
        let parent = queues.waits_path();
        let share = queues.share(&parent).inspect_err(|error| self.warnings.fail(error)).ok()?;
        let (owner, want, _) = NodeOwner::new(Some(share));
        let mut task = self.task.lock();
        task.take_if(|task| task.is_closed());
        let task = task.get_or_insert_with(|| {
            let (task, entries) = mpsc::unbounded_channel();
            let (inboxes, warnings) = (queues.inboxes.clone(), self.warnings.clone());
            queues.session.spawn(|mut links| async move {
                let run = async |link: Rc<Link>| {
                    let (own, changed) = Default::default();
                    NoteKeeper { link: &link, parent: &parent, inboxes, warnings, own, changed }.run(entries).await;
                };
                let _ = links.with(run).await;
            });
            task
        });
        task.send(Entry { note, lock, id, owner }).ok().map(|()| want)
    }
}

/// The detector's task in one session.
struct NoteKeeper<'a> {
    link: &'a Link,
    parent: &'a str,
    inboxes: Arc<Inboxes>,
    warnings: Arc<Warnings>,
    /// This session's notes, by path.
    own: RefCell<BTreeMap<String, Rc<(Entry, Ephemeral<'a>)>>>,
    /// One of those has come or gone.
    changed: Notify,
}

impl<'a> NoteKeeper<'a> {
    async fn run(&self, mut entries: mpsc::UnboundedReceiver<Entry>) {
        let mut work = FuturesUnordered::from_iter([self.follow_notes().boxed_local()]);
        loop {
            tokio::select! {
                biased;
                _ = work.next() => {}
                Some(entry) = entries.recv() => work.push(self.keep(entry).boxed_local()),
            }
        }
    }

    /// A note's life, from before its create until it is gone.
    async fn keep(&self, entry: Entry) {
        let node = match self.create(&entry).await {
            Ok(Some(node)) => node,
            Ok(None) => return,
            Err(error) => {
                self.warnings.fail(&error);
                // The caller then publishes it again, in case the rights have been put right.
                local_timeout(self.link.timeout(), entry.owner.dropped()).await;
                return;
            }
        };
        let own = Rc::new((entry, node));
        let (entry, node) = &*own;
        self.own.borrow_mut().insert(node.path().to_owned(), own.clone());
        self.changed.notify_one();
        entry.owner.unless_dropped(node.gone()).await;
        self.own.borrow_mut().remove(node.path());
        self.changed.notify_one();
        entry.owner.delete(self.link, node.path(), async || node.delete_unique().await).await;
    }

    /// `None` if the wait has ended meanwhile.
    async fn create(&self, entry: &Entry) -> Result<Option<Ephemeral<'a>>, Error> {
        while let Some(space) = entry.owner.unless_dropped(self.link.space(self.parent)).await {
            // It must not end in digits, as a contender's does.
            let name = Name::Exact(path::join(self.parent, &format!("{}-note", crate::clock::Clock::own().uuid())));
            match self.link.create_ephemeral(&name, &entry.note.encode(0), 0, space).await {
                Ok(node) => return Ok(Some(node)),
                Err(Fault::Unknown) => {}
                Err(Fault::NoNode) => self.link.make_parents(name.path()).await?,
                Err(fault) => return Err(fault.at("write a note under", self.parent)),
            }
        }
        Ok(None)
    }

    /// While this session has a note, looks for cycles whenever anyone's comes or goes.
    async fn follow_notes(&self) {
        let new_pauses = || back_off(PAUSE / 2, self.link.timeout() / 4);
        let (mut notes, mut pauses) = (Notes::new(self.link, self.parent), new_pauses());
        loop {
            if self.own.borrow().is_empty() {
                notes = Notes::new(self.link, self.parent);
                self.changed.notified().await;
                continue;
            }
            let _ = self.changed.notified().now_or_never();
            let since = self.link.disconnects();
            let outcome = async { Ok((notes.refresh().await?, self.act_on(&notes.cycles().await?).await?)) }.await;
            let (version, unconfirmed) = match outcome {
                Ok(outcome) => outcome,
                Err(error) => {
                    self.warnings.fail(&error);
                    local_sleep(self.link.timeout() / 4).await;
                    continue;
                }
            };
            local_sleep(PAUSE + PAUSE_PER_NOTE * notes.len() as u32).await;
            tokio::select! {
                biased;
                () = self.changed.notified() => pauses = new_pauses(),
                _ = self.link.until_reconnect(since, self.link.watch(self.parent, Until::ChildrenDiffer(version))) => pauses = new_pauses(),
                () = local_sleep(pauses.next().unwrap_or_default()), if unconfirmed || notes.incomplete => {}
            }
        }
    }

    /// Returns whether a victim in this session still lacks a confirmation.
    async fn act_on(&self, cycles: &[Cycle]) -> Result<bool, Error> {
        let own = |path: &String| self.own.borrow().get(path).filter(|own| own.0.owner.is_wanted()).cloned();
        let (mut unconfirmed, mut confirmations) = (false, BTreeMap::new());
        for Cycle { notes, blockers } in cycles {
            let Some(((victim, Note { czxid, .. }), others)) = notes.split_first() else { continue };
            let behind = Vec::from_iter(others.iter().filter(|(_, note)| note.seen < *czxid).map(|(path, _)| path));
            // Later cycles have later victims, so each note is left with the highest number.
            confirmations.extend(behind.iter().filter_map(|path| Some((*path, (own(path)?, *czxid)))));
            let Some(victim) = own(victim) else { continue };
            let Entry { lock, id, .. } = &victim.0;
            if behind.is_empty() {
                let (path, cycle) = (lock.to_string(), blockers.clone());
                self.inboxes.refuse(lock, *id, Error::Deadlock { path, cause: DeadlockKind::Cycle, cycle });
            }
            mark!("a victim waits for a confirmation", !behind.is_empty());
            unconfirmed |= !behind.is_empty();
        }
        let confirm = async |(own, czxid): &(Rc<(Entry, Ephemeral)>, i64)| {
            let (entry, node) = &**own;
            node.set(&entry.note.encode(*czxid)).await.map_err(|fault| fault.at("write", node.path()))
        };
        try_join_all(confirmations.values().map(confirm)).await?;
        Ok(unconfirmed)
    }
}
