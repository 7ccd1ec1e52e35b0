//! One fault at a time, with one holder and one rival, for the tests that pin down what a store then does.

use std::time::Duration;

use pollster::block_on;
use zklock::store::{Mutex, Store};
use zklock::{Error, Guard};

use super::fleet::{Fault, Fleet};
use crate::site::Kind;
use crate::support::relay::Relay;
use crate::support::{DEADLINE, SHORT};

pub(crate) struct Scene {
    pub(crate) fleet: Fleet,
    /// The holder's and the rival's.
    pub(crate) links: [Relay; 2],
    pub(crate) holder: Store,
    pub(crate) rival: Store,
}

impl Scene {
    pub(crate) fn new(kind: Kind) -> Self {
        let fleet = Fleet::start(kind);
        let links = [0, 1].map(|client| Relay::to(&fleet.addrs_for(client)));
        let [holder, rival] = [0, 1].map(|client| kind.open(&links[client].addrs, Store::builder().ttl(SHORT)));
        Self { fleet, links, holder, rival }
    }

    pub(crate) fn inflict(&mut self, fault: Fault) {
        self.fleet.inflict(fault, 0, Duration::ZERO, &self.links);
    }
}

pub(crate) fn job(store: &Store) -> Mutex {
    store.mutex("job").unwrap()
}

#[track_caller]
pub(crate) fn take(mutex: &Mutex) -> Guard {
    block_on(mutex.lock_timeout(DEADLINE)).unwrap()
}

/// Takes the lock of `guard`, which must have ended by then.
#[track_caller]
pub(crate) fn succeed(guard: &Guard, rival: &Store) -> Guard {
    let successor = take(&rival.mutex(guard.path()).unwrap());
    assert!(guard.check().is_err(), "two holders");
    assert!(successor.token() > guard.token());
    successor
}

/// Asserts that `error` names the `cause` of a wait, the time left and a setting.
#[track_caller]
pub(crate) fn assert_explains(error: &Error, cause: &str) {
    let text = error.to_string();
    let left = text.split("for another ").nth(1).and_then(|rest| rest.split_once("s ")?.0.parse::<u64>().ok());
    assert!(text.contains(cause) && left.is_some() && text.contains("`ttl` sets"), "{text}");
}
