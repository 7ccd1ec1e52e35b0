//! Removing the locker nodes that a locker no longer uses, so that locks per key do not pile up.
//!
//! The [`register`] says which nodes are due. Each is read, judged by the [`rules`] that `prune` also uses, and deleted
//! at the version of its mark. The server refuses that if the node has got a child or data meanwhile.
//!
//! One task per locker does this, and no `lock()` waits for it. It takes the deepest paths first, and deletes a node
//! only on the connection that read it. After a lost reply it reads again.
//!
//! Each node takes a request of its own, for its ACL. The only request that has the `Stat`s of many nodes also fetches
//! their data, and a reply with hundreds of full nodes can be more than the server has memory for.
//!
//! The node's parent then comes due, and goes if its `cversion` shows no children but those that were removed. A node
//! that has children comes up again later, which covers a Curator holder, since that removes nothing itself. A closing
//! locker first ends its session, which frees its locks, and then opens another for the nodes that are due.
//!
//! One race remains: within the delete's round trip, others could delete the node, make it again and bring it to the
//! mark's version. To pin the node with a child of our own would rule that out, but other clients would take that child
//! for a holder or a leader.

mod register;
pub(crate) mod rules;

use std::collections::{BTreeSet, HashSet};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::FutureExt;
use futures_util::future::{join, join_all};
use parking_lot::Mutex;
pub(super) use register::Role;
use register::{Entry, Register};
use scopeguard::ScopeGuard;
use tokio::sync::Notify;

use super::inbox::Inboxes;
use super::{Listing, PERMITS, Queues, TURNSTILE};
use crate::error::Error;
use crate::session::{Acls, Fault, Link, Links, MARK, Stat, digest, is_marked, path};
use crate::time::{Moment, local_timeout};
use crate::user_code::log;

/// How many paths it remembers to have unmarked.
const MOST_SPARED: usize = 32_768;
/// A parent with at most this many children, among more than this many siblings, is taken to be that of one key.
const FEW: i32 = 8;
/// How many nodes are worked on at a time, so that a burst of removals holds up no lock for long.
const ROUND: usize = 2048;

/// What becomes of a locker's idle locker nodes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Upkeep {
    Remove,
    Keep,
    /// They are containers.
    LeaveToServer,
}

pub(super) struct Sweeper {
    upkeep: Upkeep,
    /// It is cleared for good when a kazoo contender is seen, since a kazoo lock makes its node only once.
    marks: AtomicBool,
    /// Whether it has logged that nodes stay.
    has_warned: AtomicBool,
    inboxes: Arc<Inboxes>,
    register: Mutex<Register>,
    /// The nodes that have to be unmarked.
    to_spare: Mutex<BTreeSet<Arc<str>>>,
    /// The hashes of some paths that have been among those.
    spared_lately: Mutex<HashSet<u64>>,
    /// There is work sooner than the task has planned.
    news: Notify,
}

enum Verdict {
    Remove,
    Missing,
    /// It has children, so it may be removable later.
    Occupied,
    /// It is a marked parent that has had other children than the nodes which we removed.
    Shared,
    /// It is marked, but its ACL would be lost.
    Guarded,
    NotOurs,
}

impl Queues {
    /// Unmarks the node at `parent` while `create` takes a sequence number there. It would otherwise go once it is
    /// empty, and its numbers would start again.
    pub(crate) async fn keep_node<T>(&self, parent: &str, create: impl Future<Output = T>) -> T {
        let parent = Arc::<str>::from(parent);
        let later = scopeguard::guard(parent.clone(), |parent| self.sweeper.spare(parent));
        let theirs = parent.clone();
        let unmark = move |link: Rc<Link>| async move { Ok(link.unmark(&theirs).await) };
        let (output, found) = join(create, self.session.look(&parent, unmark.clone())).await;
        // If it was missing, a lock may have made it since.
        if found == Ok(true) || found == Ok(false) && self.session.look(&parent, unmark).await.is_ok() {
            ScopeGuard::into_inner(later);
        }
        output
    }
}

impl Sweeper {
    pub(super) fn new(inboxes: Arc<Inboxes>, upkeep: Upkeep) -> Self {
        let (has_warned, register, to_spare, spared_lately, news) = Default::default();
        let marks = AtomicBool::new(upkeep == Upkeep::Remove);
        Self { upkeep, marks, has_warned, inboxes, register, to_spare, spared_lately, news }
    }

    /// Whether a new locker node is to be marked.
    pub(super) fn marks(&self) -> bool {
        self.marks.load(Relaxed)
    }

    /// Notes that the locker's last contender has left the lock at `path`.
    pub(super) fn remember(&self, path: Arc<str>, role: Role) {
        if self.upkeep == Upkeep::Remove && self.register.lock().remember(path, role, Moment::now()) {
            self.news.notify_one();
        }
    }

    /// Has the node at `path` unmarked, if this locker or someone in its `listing` relies on that very node.
    pub(super) fn inspect(&self, path: &Arc<str>, listing: &Listing) {
        let kazoo = listing.nodes.iter().any(|node| node.kind.is_kazoo());
        if kazoo && self.marks.swap(false, Relaxed) {
            log!(info, path = &**path, "met a kazoo contender, so new locker nodes will stay");
        }
        if kazoo || listing.has_other_sequence || self.upkeep == Upkeep::Keep {
            // A listing that has shared its request does not show the mark.
            let is_new = || {
                let mut lately = self.spared_lately.lock();
                if lately.len() >= MOST_SPARED {
                    lately.clear();
                }
                lately.insert(digest(path))
            };
            if listing.marked.unwrap_or_else(is_new) {
                self.spare(path.clone());
            }
        }
    }

    /// Has the node at `path` unmarked, so that it stays for good.
    fn spare(&self, path: Arc<str>) {
        // In a forked process the set may have been locked at the fork.
        if !crate::thread::is_forked() {
            self.to_spare.lock().insert(path);
            self.news.notify_one();
        }
    }

    /// The task, which runs for as long as the locker does.
    pub(super) async fn run(self: Arc<Self>, mut links: Links) {
        let sweeper = self.clone();
        links.after_close(move || {
            sweeper.register.lock().close();
            let work = sweeper.has_work().then_some(sweeper)?;
            Some(Box::new(|link| async move { work.sweep(link).await }.boxed_local()))
        });
        loop {
            let next = self.register.lock().take_due(Moment::now());
            if !self.has_work() {
                match next {
                    Some(next) => drop(local_timeout(next.since(Moment::now()), self.news.notified()).await),
                    None => self.news.notified().await,
                }
            } else if links.with(|link| self.sweep(link)).await.is_err() {
                links.changed().await;
            }
        }
    }

    fn has_work(&self) -> bool {
        self.register.lock().has_due() || !self.to_spare.lock().is_empty()
    }

    /// Works off what is due, children before their parents. Work that is dropped half way stays due.
    async fn sweep(&self, link: Rc<Link>) {
        let mut depth = 0;
        while self.has_work() {
            let spared = self.to_spare.lock().clone();
            join_all(spared.iter().map(|path| link.unmark(path))).await;
            self.to_spare.lock().retain(|path| !spared.contains(path));

            // A caller can make a key in each round trip, and removing it takes two for each of its levels. So rounds
            // grow with the callers and the depth, or the callers would win.
            depth = depth.max(self.register.lock().greatest_depth());
            let count = ROUND.max(4 * depth * self.inboxes.len());
            let due = self.register.lock().deepest_due(count);
            join_all(rules::batches(&link.chroot, &due, |path| path).map(|batch| self.remove(&link, batch))).await;
        }
    }

    async fn remove(&self, link: &Link, paths: &[Arc<str>]) {
        let since = link.disconnects();
        let nodes = link.acls(paths.iter().flat_map(|path| [path, path::parent_or_root(path)]).collect()).await;
        let (mut doomed, mut occupied, mut of_keys, mut obstacle) = (Vec::new(), Vec::new(), Vec::new(), None);
        for path in paths {
            let mut register = self.register.lock();
            let Some(entry) = register.due_mut(path) else { continue };
            match judge(&nodes, path, entry) {
                Verdict::Remove => {
                    entry.in_doubt = true;
                    doomed.push((&**path, MARK));
                }
                Verdict::Missing => {
                    mark!("a removal has lost its reply", entry.in_doubt);
                    let ours = entry.in_doubt;
                    self.gone(link, &mut register, path, stat_of_parent(&nodes, path).filter(|_| ours));
                }
                Verdict::Occupied if entry.role != Role::Parent => occupied.push(path),
                Verdict::Occupied if is_of_one_key(&nodes, path) => of_keys.push(path),
                Verdict::Occupied => self.give_up(register.postpone(path, Moment::now()), path),
                Verdict::Shared => self.give_up(register.finish(path), path),
                Verdict::Guarded => {
                    register.finish(path);
                    obstacle = Some(Error::other(path, "remove", "its ACL is not its parent's, and would be lost"));
                }
                Verdict::NotOurs => drop(register.finish(path)),
            }
        }
        let outcomes = link.delete_each(since, &doomed).await;
        for ((path, _), outcome) in doomed.into_iter().zip(outcomes) {
            let mut register = self.register.lock();
            mark!(
                "a locker node is used just before its removal",
                matches!(outcome, Err(Fault::NotEmpty | Fault::BadVersion))
            );
            match outcome {
                Ok(()) => self.gone(link, &mut register, path, stat_of_parent(&nodes, path)),
                // It stays due, so it is read again.
                Err(Fault::Unknown | Fault::Unwanted) => {}
                Err(Fault::NotEmpty) => self.give_up(register.postpone(path, Moment::now()), path),
                Err(Fault::NoNode | Fault::BadVersion) => drop(register.finish(path)),
                Err(refusal) => {
                    register.finish(path);
                    obstacle = Some(refusal.at("delete", path));
                }
            }
        }
        if let Some(error) = obstacle.filter(|_| !self.has_warned.swap(true, Relaxed)) {
            log!(warn, %error, "idle locker nodes stay, and may pile up");
        }
        let look_inside = async |path: &Arc<str>| {
            Listing::read(link, path).await.iter().for_each(|listing| self.inspect(path, listing));
            self.register.lock().postpone(path, Moment::now());
        };
        let adoptions = join_all(of_keys.into_iter().map(|path| self.adopt_children(link, path)));
        join(join_all(occupied.into_iter().map(look_inside)), adoptions).await;
    }

    /// For a key's `parent` that still has children. It can go only if one locker removes them all, so we take on
    /// those that other lockers have used.
    async fn adopt_children(&self, link: &Link, parent: &str) {
        let names = link.children(parent).await.ok().flatten().into_iter().flat_map(|(names, _)| names);
        let children = Vec::from_iter(names.map(|name| path::join(parent, &name)));
        let mut register = self.register.lock();
        if children.iter().any(|child| register.knows(child) || self.is_in_use(child)) {
            self.give_up(register.await_children(parent, Moment::now()), parent);
        } else if !register.adopt(parent, &children) {
            self.give_up(register.postpone(parent, Moment::now()), parent);
        }
    }

    /// Whether the locker has a contender at the lock at `path`.
    fn is_in_use(&self, path: &str) -> bool {
        [path.into(), path::join(path, TURNSTILE), path::join(path, PERMITS)]
            .iter()
            .any(|queue: &String| self.inboxes.get(queue).is_some())
    }

    /// The node at `path` has gone, so its parent may go too. If we removed it, `parent` is that parent's `Stat`.
    fn gone(&self, link: &Link, register: &mut Register, path: &str, parent: Option<&Stat>) {
        link.note_gone(path);
        register.finish(path);
        // A lock's own node comes due when that lock is idle.
        if let Some(above) = path::parent(path).filter(|above| !self.is_in_use(above)) {
            register.note_parent(above, parent.map(|stat| stat.czxid));
        }
    }

    /// Unmarks a parent that we give up. Once it is empty, `prune` would take it for a locker node.
    fn give_up(&self, given_up: Option<Entry>, path: &str) {
        if given_up.is_some_and(|entry| entry.role == Role::Parent && entry.removed.is_some()) {
            self.spare(path.into());
        }
    }
}

fn stat_of<'a>(nodes: &'a Acls, path: &str) -> Option<&'a Stat> {
    nodes[path].as_ref().ok()?.as_ref().map(|(_, stat)| stat)
}

fn stat_of_parent<'a>(nodes: &'a Acls, path: &str) -> Option<&'a Stat> {
    stat_of(nodes, path::parent_or_root(path))
}

fn is_of_one_key(nodes: &Acls, path: &str) -> bool {
    let stats = stat_of(nodes, path).zip(stat_of_parent(nodes, path));
    // Its siblings may be on their way out too.
    stats.is_some_and(|(own, above)| {
        own.num_children <= FEW && i64::from(above.num_children) + rules::children_gone(above) > FEW.into()
    })
}

fn judge(nodes: &Acls, path: &str, entry: &Entry) -> Verdict {
    match (&nodes[path], &nodes[path::parent_or_root(path)]) {
        (Ok(None), _) | (_, Ok(None)) => Verdict::Missing,
        (Ok(Some((acl, stat))), Ok(Some((above, _)))) if is_marked(stat) => {
            if !rules::would_lose_no_acl(acl, stat, above) {
                // One parent or one node that an operator has guarded is no pile.
                if entry.role == Role::Parent || stat.aversion > 0 { Verdict::NotOurs } else { Verdict::Guarded }
            } else if entry.role == Role::Parent && rules::children_gone(stat) > entry.removed_under(stat.czxid) {
                Verdict::Shared
            } else if stat.num_children > 0 {
                Verdict::Occupied
            } else {
                Verdict::Remove
            }
        }
        _ => Verdict::NotOurs,
    }
}
