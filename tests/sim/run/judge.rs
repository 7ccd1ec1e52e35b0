//! Writes a run's history for the campaign's checker, and makes the checks that take a view inside the servers.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use zklock::Hold;
use zklock::sim::machine::{self, Process, trace};
use zklock::sim::model::{Cause, Effect, Tree, split};

use super::fairness::Fairness;
use crate::history::{History, Lock, Reading, Rewind, Tenure, Time};

pub(super) const CHROOT: &str = "/sim";

/// Holders write their index in the history here, under their fence.
pub(super) const STAMPS: &str = "/registers";

pub(super) type Generations = BTreeMap<String, i64>;

#[derive(Default)]
pub(super) struct Judge {
    pub(super) history: RefCell<History>,
    /// Those that the checker cannot see.
    pub(super) flaws: RefCell<Vec<String>>,
    pub(super) fairness: Fairness,
    /// Each client that has written under its last hold of a lock.
    pub(super) writers: RefCell<BTreeSet<(usize, String)>>,
    /// Every ephemeral node so far, by path and `czxid`.
    nodes: RefCell<BTreeMap<(String, i64), Life>>,
    /// The parents and tokens of the nodes that an operator has deleted, and when that first happened.
    /// A token alone would not do, since the servers hand it out again after a rewind.
    broken: RefCell<BTreeMap<(String, i64), Time>>,
    /// When each locker node was made, as a count of those made before.
    generations: RefCell<Generations>,
    made: Cell<i64>,
    /// When a contender last found others under each locker node. For ever, once that has been short of numbers.
    contested: RefCell<BTreeMap<String, Time>>,
    /// The holds that have not been released, by their index in the history.
    live: RefCell<BTreeMap<usize, Live>>,
    /// For each tenure, its node.
    held: RefCell<Vec<(String, i64)>>,
    by_curator: RefCell<BTreeSet<usize>>,
    last_stamp: Cell<Time>,
}

struct Life {
    session: i64,
    /// What it was created with.
    data: Vec<u8>,
    /// Its locker node's. Sequence numbers start again with each.
    generation: i64,
    /// When it first went.
    ended: Option<Time>,
    /// Whether it is there now. A restore can bring it back.
    stands: bool,
    /// Whether it is older than the last rewind, so that it may have had another place in its queue.
    rewound: bool,
    /// Whether it was deleted while it had another session's node to wait for.
    ended_waiting: bool,
}

struct Live {
    /// `None` for Curator's, which holds for as long as its node stands.
    hold: Option<Hold>,
    process: Process,
}

impl Judge {
    pub(super) fn flaw(&self, flaw: String) {
        trace!("FLAW {flaw}");
        self.flaws.borrow_mut().push(flaw);
    }

    /// The time, made unique, so that the history keeps the order of what happens at one instant.
    fn stamp(&self) -> Time {
        self.last_stamp.set(machine::now().max(self.last_stamp.get() + Duration::from_nanos(1)));
        self.last_stamp.get()
    }

    /// Sees an effect as it is committed. `tree` is still without it.
    pub(super) fn commit(&self, effect: &Effect, tree: &Tree, cause: Cause) {
        if let Some(flaw) = super::keys::lost_data(effect, tree).filter(|_| !cause.by_operator) {
            self.flaw(flaw);
        }
        match effect {
            Effect::Create { path, owner: 0, .. } => {
                self.generations.borrow_mut().insert(path.clone(), self.made.replace(self.made.get() + 1));
                self.fairness.note_made(path.strip_prefix(CHROOT).unwrap_or(path), machine::now());
            }
            Effect::SetCounter(path, _) => drop(self.contested.borrow_mut().insert(path.clone(), Time::MAX)),
            Effect::Create { path, owner, data, .. } => {
                if !tree.nodes[split(path).0].children.is_empty() {
                    let mut contested = self.contested.borrow_mut();
                    let last = contested.entry(split(path).0.into()).or_default();
                    *last = machine::now().max(*last);
                }
                let generation = self.generations.borrow().get(split(path).0).copied().unwrap_or(-1);
                let life = Life {
                    session: *owner,
                    data: data.clone(),
                    generation,
                    ended: None,
                    stands: true,
                    rewound: false,
                    ended_waiting: false,
                };
                self.nodes.borrow_mut().insert((path.clone(), cause.zxid), life);
            }
            Effect::Delete(path) if tree.nodes[path].stat.ephemeral_owner != 0 => {
                let (key, now) = ((path.clone(), tree.nodes[path].stat.czxid), self.stamp());
                if cause.by_operator {
                    self.excuse(path, key.1);
                } else if let Some(tenure) = self.valid_hold_on(&key).filter(|tenure| {
                    self.broken_at(path, key.1).is_none()
                        && tenure.session == Some(tree.nodes[path].stat.ephemeral_owner)
                }) {
                    // It does not take a successor to show that.
                    self.flaw(format!("{path} went while its hold was valid: {tenure:?}"));
                }
                let mut nodes = self.nodes.borrow_mut();
                let life = nodes.get_mut(&key).expect("its create was committed");
                (life.ended, life.stands) = (life.ended.or(Some(now)), false);
                life.ended_waiting = !life.rewound && zklock::sim::rig::is_waiting(path, tree);
            }
            Effect::SetData(path, data) if path.strip_prefix(CHROOT) == Some(STAMPS) && self.rewinds() == 0 => {
                self.check_fenced_write(String::from_utf8_lossy(data).parse().expect("an index"));
            }
            _ => {}
        }
    }

    /// A write of this exclusive hold is being committed. The next hold, or turn on a cached node, must not have begun.
    fn check_fenced_write(&self, writer: usize) {
        let (history, held) = (self.history.borrow(), self.held.borrow());
        let mut since = history.tenures.iter().zip(&*held).skip(writer);
        let (writer, _) = since.next().expect("it was recorded");
        let follows = |(next, node): &(&Tenure, &(String, i64))| {
            next.lock == writer.lock && self.broken_at(&node.0, node.1).is_none()
        };
        if let Some((next, _)) = since.find(follows) {
            self.flaw(format!("a write of {writer:?} landed after the grant of {next:?}"));
        }
    }

    /// A try that `began` then has found the lock at `path` busy. So it may, behind its own `client`'s write in doubt.
    pub(super) fn check_was_taken(&self, client: usize, path: &str, began: Time) {
        if !self.writers.borrow().contains(&(client, path.into()))
            && self.contested.borrow().get(&format!("{CHROOT}{path}")).is_none_or(|last| *last < began)
        {
            self.flaw(format!("a try found {path} busy, with nobody ahead of it"));
        }
    }

    /// An operator deletes the node at `path` that has this `token`.
    pub(super) fn excuse(&self, path: &str, token: i64) {
        self.broken.borrow_mut().entry((split(path).0.into(), token)).or_insert(self.stamp());
    }

    /// Whether the node of this `session` at `path` has gone, with no operator or restore to blame.
    pub(super) fn has_deleted_own(&self, path: &str, session: Option<i64>) -> bool {
        let (path, nodes) = (format!("{CHROOT}{path}"), self.nodes.borrow());
        nodes.range((path.clone(), 0)..=(path.clone(), i64::MAX)).any(|((_, czxid), life)| {
            Some(life.session) == session && !life.stands && !life.rewound && self.broken_at(&path, *czxid).is_none()
        })
    }

    /// The holds that have not been released. Curator's have no `Hold`.
    pub(super) fn holds(&self) -> Vec<(Lock, Option<Hold>)> {
        let history = self.history.borrow();
        self.live.borrow().iter().map(|(index, live)| (history.tenures[*index].lock, live.hold.clone())).collect()
    }

    /// What it has to go back to, if the servers are given the data that they have now.
    pub(super) fn generations(&self) -> Generations {
        self.generations.borrow().clone()
    }

    /// The servers now have `tree`. A grant of the old history can still reach its task for `delay`.
    pub(super) fn rewind(&self, tree: &Tree, generations: Generations, delay: Duration) {
        let now = self.stamp();
        self.generations.replace(generations);
        for ((path, czxid), life) in self.nodes.borrow_mut().iter_mut() {
            let stands = tree
                .nodes
                .get(path)
                .is_some_and(|node| (node.stat.czxid, node.stat.ephemeral_owner) == (*czxid, life.session));
            life.ended = life.ended.or((!stands).then_some(now));
            (life.stands, life.rewound, life.ended_waiting) = (stands, true, false);
        }
        // The node of another history may have had the same path and zxid.
        for (path, session) in tree.ephemerals() {
            let mut nodes = self.nodes.borrow_mut();
            let life = nodes.get_mut(&(path.clone(), tree.nodes[path].stat.czxid)).expect("its create was committed");
            (life.session, life.stands) = (session, true);
        }
        let registers = registers(tree);
        self.history.borrow_mut().rewinds.push(Rewind { from: now, to: now + delay, registers });
    }

    pub(super) fn rewinds(&self) -> usize {
        self.history.borrow().rewinds.len()
    }

    /// The data with which the contender at `path` was created, whatever has become of it.
    pub(super) fn data_of(&self, path: &str) -> Option<String> {
        let (path, nodes) = (format!("{CHROOT}{path}"), self.nodes.borrow());
        let (_, life) = nodes.range((path.clone(), 0)..=(path, i64::MAX)).next()?;
        String::from_utf8(life.data.clone()).ok()
    }

    fn broken_at(&self, path: &str, token: i64) -> Option<Time> {
        self.broken.borrow().get(&(split(path).0.into(), token)).copied()
    }

    fn valid_hold_on(&self, node: &(String, i64)) -> Option<Tenure> {
        let (live, held) = (self.live.borrow(), self.held.borrow());
        let (index, _) =
            live.iter().find(|(index, live)| held[**index] == *node && live.hold.is_some() && live.is_valid())?;
        Some(self.history.borrow().tenures[*index].clone())
    }

    /// Records a grant on the node at `path`, and returns its index in the history. `asked` is when its call
    /// began, if that went straight to this queue.
    pub(super) fn granted(&self, mut tenure: Tenure, path: &str, hold: Option<&Hold>, asked: Option<Time>) -> usize {
        let (path, nodes) = (format!("{CHROOT}{path}"), self.nodes.borrow());
        // A reader that has downgraded has its writer's token, and a node whose name no other has.
        let mut lives = nodes.range((path.clone(), tenure.token)..=(path.clone(), i64::MAX));
        let (node, life) =
            lives.next().unwrap_or_else(|| panic!("{tenure:?} was granted on {path}, which was never created"));
        // A downgrade waits for nobody.
        if life.ended_waiting && hold.is_some() && node.1 == tenure.token {
            self.flaw(format!("{tenure:?} was granted on {path}, which was deleted while it had to wait"));
        }
        if zklock::sim::rig::is_contender(&path) {
            tenure.place = life.generation << 32 | path[path.len() - 10..].parse::<i64>().expect("a sequence number");
        }
        (tenure.granted, tenure.session) = (self.stamp(), Some(life.session));
        trace!("client {} HOLDS {:?} on {path} (shared: {})", tenure.client, tenure.lock, tenure.shared);
        asked.and_then(|asked| self.fairness.check(&tenure, asked)).into_iter().for_each(|flaw| self.flaw(flaw));
        asked.inspect(|_| _ = self.writers.borrow_mut().remove(&(tenure.client, tenure.lock.path())));
        let (lock, index) = (tenure.lock, self.held.borrow().len());
        self.by_curator.borrow_mut().extend(hold.is_none().then_some(index));
        self.held.borrow_mut().push(node.clone());
        self.history.borrow_mut().tenures.push(tenure);
        self.live.borrow_mut().insert(index, Live { hold: hold.cloned(), process: machine::current() });
        self.look_at(lock);
        index
    }

    /// Notes which holds of `lock` are valid now.
    fn look_at(&self, lock: Lock) {
        let (now, mut history) = (self.stamp(), self.history.borrow_mut());
        for (index, live) in self.live.borrow().iter() {
            if history.tenures[*index].lock == lock && live.is_valid() {
                history.tenures[*index].valid_until = Some(now);
            }
        }
    }

    /// Call it just before the release.
    pub(super) fn released(&self, index: usize) {
        let Tenure { lock, client, .. } = self.history.borrow().tenures[index];
        trace!("client {client} releases {lock:?}");
        self.look_at(lock);
        self.fairness.stir(lock, machine::now());
        self.live.borrow_mut().remove(&index);
        self.history.borrow_mut().tenures[index].released = self.stamp();
    }

    /// Long after the last fault, no hold may be valid whose node has gone.
    pub(super) fn check_holders_were_told(&self) {
        for (index, live) in self.live.borrow().iter().filter(|(_, live)| live.hold.is_some() && live.is_valid()) {
            let node = &self.held.borrow()[*index];
            if !self.nodes.borrow()[node].stands {
                self.flaw(format!("process {} was never told that {} has gone", live.process, node.0));
            }
        }
    }

    /// The history, in which holds whose node an operator deleted promise nothing but their fenced writes.
    pub(super) fn finish(&self) -> History {
        let mut history = self.history.take();
        for ((index, tenure), node) in history.tenures.iter_mut().enumerate().zip(&*self.held.borrow()) {
            if self.by_curator.borrow().contains(&index) {
                let ended = self.nodes.borrow()[node].ended.unwrap_or(Time::MAX);
                tenure.valid_until = tenure.valid_until.min(Some(ended)).filter(|until| *until > tenure.granted);
            }
            let broken_at = [node.1, tenure.token].iter().filter_map(|token| self.broken_at(&node.0, *token)).min();
            tenure.valid_until.take_if(|until| broken_at.is_some_and(|at| at <= *until));
        }
        history
    }
}

impl Live {
    fn is_valid(&self) -> bool {
        self.hold.as_ref().is_none_or(|hold| machine::inside(self.process, || hold.check().is_ok()))
    }
}

pub(super) fn registers(tree: &Tree) -> Vec<(Lock, Reading)> {
    let read = |&lock: &Lock| {
        let register = &tree.nodes[&format!("{CHROOT}{}", lock.register())];
        (lock, Reading::new(&register.data, register.stat.version))
    };
    Lock::ALL.iter().map(read).collect()
}
