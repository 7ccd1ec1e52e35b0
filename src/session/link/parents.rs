//! What a session has learnt of which locker nodes exist. No I/O.
//!
//! It only guides guesses: whether to make a locker node ahead of a contender's create, and whether a request is
//! likely to fail the others in its batch. A wrong guess costs requests, and nothing else.
//!
//! Keys come in two kinds: under one node they are new each time, and under another they have long been there. So each
//! node that we know of has a credit, which says how far to trust that its unknown children are missing.

use std::cell::{RefCell, RefMut};
use std::collections::HashMap;
use std::time::Duration;

use crate::session::{Fault, digest, path};
use crate::time::Moment;

/// How long a container is taken to stay, and a refused batch is remembered. Servers reap containers once a minute by default.
const MEMORY: Duration = Duration::from_secs(10);
const MOST_PATHS: usize = 32_768;
/// A child that we make gives its parent this credit, and each wrong guess takes one. A wrong guess costs a refused
/// write, and a missed one costs that and two round trips.
const FULL_CREDIT: u8 = 4;
/// How far above a locker node it looks. This bounds the work and the bytes of one guess, however deep the path.
const MOST_LEVELS: usize = 8;

pub(super) struct Parents {
    are_containers: bool,
    learnt: RefCell<Learnt>,
}

#[derive(Default)]
struct Learnt {
    since: Moment,
    /// The credit of each node that probably exists, by the hash of its path.
    known: HashMap<u32, u8>,
    /// Until then, a create under an unknown node goes alone, since a batch of creates was refused.
    creates_apart: Moment,
    /// Until then, each guessed node is made by itself, since a batch had one that existed.
    guesses_apart: Moment,
}

impl Learnt {
    fn forget(&mut self, path: &str) {
        self.known.remove(&key(path));
        if self.known.capacity() > 64.max(8 * self.known.len()) {
            self.known.shrink_to_fit();
        }
    }
}

impl Parents {
    pub(super) fn new(are_containers: bool) -> Self {
        Self { are_containers, learnt: RefCell::default() }
    }

    fn learnt(&self) -> RefMut<'_, Learnt> {
        let mut learnt = self.learnt.borrow_mut();
        if learnt.known.len() >= MOST_PATHS || self.are_containers && learnt.since + MEMORY <= Moment::now() {
            (learnt.known, learnt.since) = (HashMap::new(), Moment::now());
        }
        learnt
    }

    /// The nodes to make, from the top down, so that the one at `path` exists. They count as known from now on.
    pub(super) fn guess<'a>(&self, path: &'a str) -> Vec<&'a str> {
        let known = &mut self.learnt().known;
        let (mut missing, mut credit) = (Vec::new(), None);
        for node in std::iter::once(path).chain(nodes_above(path)) {
            credit = known.get(&key(node)).copied();
            match credit {
                None => missing.push(node),
                Some(_) => break,
            }
        }
        match credit {
            Some(1..) => {}
            Some(0) if !self.are_containers => missing.clear(),
            _ => missing.truncate(1),
        }
        missing.reverse();
        known.extend(missing.iter().map(|node| (key(node), FULL_CREDIT)));
        missing
    }

    pub(super) fn note_made(&self, path: &str) {
        self.learnt().known.extend([path, path::parent_or_root(path)].map(|node| (key(node), FULL_CREDIT)));
    }

    /// The guessed nodes at `paths` were not made, because of `fault`.
    pub(super) fn note_wrong_guess<'a>(&self, paths: impl ExactSizeIterator<Item = &'a str> + Clone, fault: &Fault) {
        let mut learnt = self.learnt();
        // A server checks the parent's ACL before it looks whether the node is there.
        if matches!(fault, Fault::NodeExists | Fault::NoAuth) && paths.len() > 1 {
            learnt.guesses_apart = Moment::now() + MEMORY;
        }
        paths.clone().for_each(|path| learnt.forget(path));
        for path in paths {
            // Each node up to the one whose credit led to the guess.
            for above in nodes_above(path) {
                match learnt.known.get_mut(&key(above)) {
                    Some(credit) => {
                        *credit = credit.saturating_sub(1);
                        break;
                    }
                    None if *fault != Fault::NoNode => _ = learnt.known.insert(key(above), 0),
                    None => {}
                }
            }
        }
    }

    /// A contender was made under `path`. That is kept only if it could spare a wrong guess, or let a create share a batch.
    pub(super) fn note_use(&self, path: &str) {
        let mut learnt = self.learnt();
        let credit = nodes_above(path).find_map(|node| learnt.known.get(&key(node)).copied());
        if credit != Some(0) || self.are_containers || Moment::now() < learnt.creates_apart {
            learnt.known.entry(key(path)).or_default();
        }
    }

    pub(super) fn note_gone(&self, path: &str) {
        self.learnt().forget(path);
    }

    pub(super) fn note_refused_creates(&self) {
        self.learnt().creates_apart = Moment::now() + MEMORY;
    }

    /// Whether a create under `path` has to go alone.
    pub(super) fn is_doubtful(&self, path: &str) -> bool {
        let learnt = self.learnt();
        Moment::now() < learnt.creates_apart && !learnt.known.contains_key(&key(path))
    }

    pub(super) fn may_batch_guesses(&self) -> bool {
        self.learnt().guesses_apart <= Moment::now()
    }
}

/// A short hash will do, since a collision only spoils a guess.
fn key(path: &str) -> u32 {
    digest(path) as u32
}

fn nodes_above(path: &str) -> impl Iterator<Item = &str> {
    path::ancestors(path).chain(["/"]).take(MOST_LEVELS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_nodes_below_one_that_has_had_a_new_child_are_guessed_missing_once() {
        let parents = Parents::new(false);
        assert_eq!(parents.guess("/orders/1/pay"), ["/orders/1/pay"]);
        parents.note_wrong_guess(["/orders/1/pay"].into_iter(), &Fault::NoNode);
        ["/orders/1", "/orders/1/pay"].into_iter().for_each(|path| parents.note_made(path));
        assert_eq!(parents.guess("/orders/2/pay"), ["/orders/2", "/orders/2/pay"]);
        assert_eq!(parents.guess("/orders/2/ship"), ["/orders/2/ship"]);
        assert_eq!(parents.guess("/orders/2/pay"), [""; 0]);
        parents.note_gone("/orders/2/pay");
        assert_eq!(parents.guess("/orders/2/pay"), ["/orders/2/pay"]);
    }

    #[test]
    fn of_a_very_deep_path_only_the_last_node_is_guessed() {
        let parents = Parents::new(false);
        parents.note_made("/first");
        assert_eq!(parents.guess(&"/a".repeat(MOST_LEVELS)).len(), MOST_LEVELS);
        assert_eq!(parents.guess(&"/b".repeat(1000)).len(), 1);
    }

    #[test]
    fn keys_that_exist_soon_end_the_guessing_beside_them_and_nowhere_else() {
        let parents = Parents::new(false);
        let wrong_guesses = |prefix: &str| {
            let paths = (0..100).map(|key| format!("{prefix}/{key}/lock"));
            let guessed = paths.filter(|path| {
                let guess = parents.guess(path);
                parents.note_wrong_guess(guess.iter().copied(), &Fault::NodeExists);
                parents.note_use(path);
                !guess.is_empty()
            });
            guessed.count()
        };
        assert_eq!(wrong_guesses("/users"), 1);
        ["/jobs/new", "/accounts/new"].into_iter().for_each(|path| parents.note_made(path));
        assert!((1..=FULL_CREDIT.into()).contains(&wrong_guesses("/accounts")));
        assert_eq!(parents.guess("/jobs/next"), ["/jobs/next"]);
    }
}
