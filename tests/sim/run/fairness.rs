//! Bounds on how long a caller waits, and on who may pass it. They apply while faults are absent or gentle.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use crate::history::{Lock, Tenure, Time};

#[derive(Default)]
pub(super) struct Fairness {
    /// Since when the bounds apply, and the *slack*: how long a few requests may take.
    pub(super) terms: Cell<Option<(Time, Duration)>>,
    /// Each lock's grants under those terms, with when their calls began.
    grants: RefCell<BTreeMap<Lock, Vec<(Time, Tenure)>>>,
    /// When each cached node had its first turn, by client and token.
    first_turns: RefCell<BTreeMap<(usize, i64), Time>>,
    /// When a call at each group of locks was last granted, ended, or made a persistent node.
    stirred: RefCell<BTreeMap<Lock, Time>>,
}

/// A multi-lock keeps one mutex while it waits for the other, so the two are idle only together.
pub(super) fn group(lock: Lock) -> Lock {
    if lock == Lock::OtherMutex { Lock::Mutex } else { lock }
}

impl Fairness {
    pub(super) fn stir(&self, lock: Lock, now: Time) -> Time {
        self.stirred.borrow_mut().insert(group(lock), now).unwrap_or_default()
    }

    /// A call that has to make its lock's persistent nodes can take fifteen round trips, so each node is progress.
    pub(super) fn note_made(&self, path: &str, now: Time) {
        for &lock in Lock::ALL {
            let home = match lock {
                Lock::Broker => "/brokers".into(),
                Lock::Controller => "/controller".into(),
                _ => lock.path(),
            };
            if path.starts_with(&home) || home.starts_with(path) {
                self.stir(lock, now);
            }
        }
    }

    /// What is wrong with the grant of `tenure` to a call that began at `asked`.
    pub(super) fn check(&self, tenure: &Tenure, asked: Time) -> Option<String> {
        let stirred = self.stir(tenure.lock, tenure.granted);
        let (since, slack) = self.terms.get()?;
        let (asked, mut grants, mut first_turns) =
            (asked.max(since), self.grants.borrow_mut(), self.first_turns.borrow_mut());
        let grants = grants.entry(tenure.lock).or_default();
        if tenure.cached {
            first_turns.entry((tenure.client, tenure.token)).or_insert(tenure.granted);
        }
        let has_passed = |(other_asked, other): &&(Time, Tenure)| match other.lock {
            _ if *other_asked <= asked + slack => false,
            Lock::Controller | Lock::Broker => false,
            Lock::ReadWrite => !(other.shared && tenure.shared),
            // A cached caller may not have queued yet, so it has a place only among those of its own locker.
            _ if tenure.cached => other.cached && other.client == tenure.client,
            // Those who were waiting when their locker got its node have their turns first.
            _ if other.cached => {
                let first = first_turns[&(other.client, other.token)];
                first == other.granted || *other_asked > first + slack
            }
            _ => true,
        };
        let passer = grants.iter().rev().take_while(|(_, other)| other.granted > asked).find(has_passed);
        let idle = tenure.granted.saturating_sub(stirred.max(asked));
        let flaw = match passer {
            Some((other_asked, other)) => Some(format!("was overtaken by {other:?}, asked for at {other_asked:?}")),
            None => (idle > slack).then(|| format!("came after its lock had been idle for {idle:?}")),
        };
        grants.push((asked, tenure.clone()));
        flaw.map(|flaw| format!("{tenure:?}, asked for at {asked:?}, {flaw}"))
    }
}
