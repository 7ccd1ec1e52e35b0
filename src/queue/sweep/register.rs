//! The locker nodes that a locker has used, and when each is due for removal. No I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use crate::queue::{PERMITS, TURNSTILE, shrink_if_sparse};
use crate::session::path;
use crate::time::Moment;

/// The locks that were used last are never due.
const KEPT: usize = 16;
/// Any other is due once it has been idle for this long.
const IDLE: Duration = Duration::from_secs(60);
/// With more locks than this, the oldest are due at once. New keys keep coming while those go, so this leaves room
/// for a few hundred busy callers below 10,000.
const MOST: usize = 8000;
/// So that nodes go in batches, the limit is undercut by this many, and a timer is late by [`SLACK`].
const HEADROOM: usize = 256;
const SLACK: Duration = Duration::from_secs(1);
/// A node that has children at this many looks is forgotten. A zklock contender there has a register of its own.
const MOST_LOOKS: u8 = 8;
/// How long a parent waits for a child that the locker is still using.
const PATIENCE: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::queue) enum Role {
    /// A node above a lock's.
    Parent,
    Lock,
    /// A lock whose queues are two children of its node.
    Semaphore,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Entry {
    pub(super) role: Role,
    /// When it was last used, or looked at.
    since: Moment,
    looks: u8,
    /// For a parent: its `czxid`, and how many of its children we have removed.
    pub(super) removed: Option<(i64, i64)>,
    /// Whether a delete of ours may have taken effect.
    pub(super) in_doubt: bool,
    /// For a parent: whether we have taken on its other children. We do that only once.
    has_adopted: bool,
}

impl Entry {
    fn new(role: Role, since: Moment) -> Self {
        Self { role, since, looks: 0, removed: None, in_doubt: false, has_adopted: false }
    }

    pub(super) fn removed_under(&self, czxid: i64) -> i64 {
        self.removed.filter(|(parent, _)| *parent == czxid).map_or(0, |(_, count)| count)
    }
}

/// A path is in at most one of `recent`, `older` and `due`.
#[derive(Default)]
pub(super) struct Register {
    /// Oldest first.
    recent: VecDeque<(Arc<str>, Entry)>,
    older: HashMap<Arc<str>, Entry>,
    /// The paths of `older`, oldest first.
    by_age: BTreeSet<(Moment, Arc<str>)>,
    /// By the depth of the path.
    due: BTreeMap<(usize, Arc<str>), Entry>,
    /// Once the locker has closed, no node gets another look.
    closed: bool,
}

fn key(path: &str) -> (usize, Arc<str>) {
    (path::depth(path), path.into())
}

impl Register {
    /// Notes a use of the lock at `path`. Returns whether [`take_due`](Self::take_due) may now have an earlier answer.
    pub(super) fn remember(&mut self, path: Arc<str>, role: Role, now: Moment) -> bool {
        let known = match self.recent.iter().rposition(|(recent, _)| *recent == path) {
            Some(index) => self.recent.remove(index).map(|(_, entry)| entry),
            None => self.take(&path),
        };
        self.recent.push_back((path, Entry::new(known.map_or(role, |known| known.role.max(role)), now)));
        let Some((path, entry)) = (self.recent.len() > KEPT).then(|| self.recent.pop_front()).flatten() else {
            return false;
        };
        let is_oldest = self.by_age.first().is_none_or(|(oldest, _)| entry.since < *oldest);
        self.file(path, entry);
        is_oldest || self.excess() > 0
    }

    fn file(&mut self, path: Arc<str>, entry: Entry) {
        self.by_age.insert((entry.since, path.clone()));
        self.older.insert(path, entry);
    }

    /// Takes an entry out of `older` or `due`.
    fn take(&mut self, path: &str) -> Option<Entry> {
        let Some((path, entry)) = self.older.remove_entry(path) else { return self.finish(path) };
        self.by_age.remove(&(entry.since, path));
        Some(entry)
    }

    fn excess(&self) -> usize {
        (self.recent.len() + self.older.len()).saturating_sub(MOST)
    }

    /// Makes due what has to go by `now`, and returns when to ask again.
    pub(super) fn take_due(&mut self, now: Moment) -> Option<Moment> {
        let idle = self.by_age.iter().take_while(|(since, _)| *since + IDLE <= now).count();
        self.make_due(if self.excess() > 0 { idle.max(self.excess() + HEADROOM) } else { idle });
        self.by_age.first().map(|(since, _)| *since + IDLE + SLACK)
    }

    /// Makes all but the most recent due.
    pub(super) fn close(&mut self) {
        self.closed = true;
        self.make_due(self.older.len());
    }

    fn make_due(&mut self, count: usize) {
        for _ in 0..count {
            let Some((path, entry)) = self.by_age.pop_first().and_then(|(_, path)| self.older.remove_entry(&path))
            else {
                break;
            };
            if entry.role == Role::Semaphore {
                for queue in [TURNSTILE, PERMITS].map(|name| path::join(&path, name)) {
                    self.promote(&queue, Role::Lock);
                }
            }
            self.due.insert(key(&path), entry);
        }
        shrink_if_sparse(&mut self.older);
    }

    /// Makes `path` due in this `role`, unless it has its own time as a lock.
    fn promote(&mut self, path: &str, role: Role) -> Option<&mut Entry> {
        if self.is_recent(path) || self.older.get(path).is_some_and(|entry| entry.role != Role::Parent) {
            return None;
        }
        let known = self.take(path).unwrap_or(Entry::new(role, Moment::default()));
        Some(self.due.entry(key(path)).or_insert(Entry { role: known.role.max(role), ..known }))
    }

    fn is_recent(&self, path: &str) -> bool {
        self.recent.iter().any(|(recent, _)| **recent == *path)
    }

    /// Whether the node at `path` will come due by itself, or is kept.
    pub(super) fn knows(&self, path: &str) -> bool {
        self.is_recent(path) || self.older.contains_key(path)
    }

    /// Makes the `children` of a due `parent` due too. False if that has been done before.
    pub(super) fn adopt(&mut self, parent: &str, children: &[String]) -> bool {
        let is_first = self.due_mut(parent).is_some_and(|entry| !std::mem::replace(&mut entry.has_adopted, true));
        children.iter().filter(|_| is_first).for_each(|child| _ = self.promote(child, Role::Lock));
        is_first
    }

    /// As [`postpone`](Self::postpone), for a parent that comes due again when a child of ours goes.
    pub(super) fn await_children(&mut self, parent: &str, now: Moment) -> Option<Entry> {
        self.postpone(parent, now + PATIENCE)
    }

    /// A child of `path` has gone. If we removed it, `czxid` is that of the node at `path`.
    pub(super) fn note_parent(&mut self, path: &str, czxid: Option<i64>) {
        if let Some((entry, czxid)) = self.promote(path, Role::Parent).zip(czxid) {
            (entry.removed, entry.looks) = (Some((czxid, entry.removed_under(czxid) + 1)), 0);
        }
    }

    pub(super) fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// The most names that a due path has.
    pub(super) fn greatest_depth(&self) -> usize {
        self.due.last_key_value().map_or(0, |((depth, _), _)| *depth)
    }

    /// At most `count` of the due paths that have the most names. They stay due.
    pub(super) fn deepest_due(&self, count: usize) -> Vec<Arc<str>> {
        let deepest = self.greatest_depth();
        let level = self.due.keys().rev().take_while(|(depth, _)| *depth == deepest);
        level.take(count).map(|(_, path)| path.clone()).collect()
    }

    /// `None` if the lock has been used again.
    pub(super) fn due_mut(&mut self, path: &str) -> Option<&mut Entry> {
        self.due.get_mut(&key(path))
    }

    /// Forgets a due path.
    pub(super) fn finish(&mut self, path: &str) -> Option<Entry> {
        if self.has_due() { self.due.remove(&key(path)) } else { None }
    }

    /// Has a due path come up again later. Returns its entry if it is forgotten instead.
    pub(super) fn postpone(&mut self, path: &str, now: Moment) -> Option<Entry> {
        let entry = self.finish(path)?;
        if self.closed || entry.looks + 1 == MOST_LOOKS {
            return Some(entry);
        }
        self.file(path.into(), Entry { since: now, looks: entry.looks + 1, in_doubt: false, ..entry });
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Moment {
        Moment::default() + Duration::from_secs(seconds)
    }

    fn drain(register: &mut Register) -> Vec<String> {
        let mut paths = Vec::new();
        while register.has_due() {
            paths.extend(
                register.deepest_due(9).iter().inspect(|path| _ = register.finish(path)).map(|p| p.to_string()),
            );
        }
        paths
    }

    #[test]
    fn a_lock_is_due_after_an_idle_minute_unless_it_is_among_the_last_sixteen() {
        let mut register = Register::default();
        let wakes = Vec::from_iter((0..19).map(|key| register.remember(format!("/{key}").into(), Role::Lock, at(key))));
        assert_eq!(wakes.iter().position(|wake| *wake), Some(16));
        register.remember("/1".into(), Role::Lock, at(30));
        assert_eq!((register.take_due(at(59)), drain(&mut register)), (Some(at(61)), vec![]));
        assert_eq!((register.take_due(at(61)), drain(&mut register)), (Some(at(63)), vec!["/0".into()]));
        assert_eq!((register.take_due(at(9999)), drain(&mut register)), (None, vec!["/3".into(), "/2".into()]));
        register.close();
        assert!(!register.has_due());
    }

    #[test]
    fn nodes_that_stay_occupied_are_forgotten_in_the_end_and_never_crowd_the_register() {
        let (mut register, mut looks) = (Register::default(), 0);
        for key in 0..3 * MOST {
            register.remember(format!("/{key}").into(), Role::Lock, Moment(key as u64));
            while register.excess() > 0 {
                register.take_due(Moment(key as u64));
                for path in register.deepest_due(MOST) {
                    looks += 1;
                    register.postpone(&path, Moment(key as u64));
                }
            }
        }
        assert!(looks <= 3 * MOST * usize::from(MOST_LOOKS) && register.older.len() + register.due.len() <= MOST);
    }
}
