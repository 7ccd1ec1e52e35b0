//! Brokers and their controller, for threads.

use std::ops::Deref;
use std::time::Duration;

use super::Guard;
use super::cancel::{iterate, wait_for};
use super::election::serve_term;
use crate::error::Error;
use crate::lock::reentry::Access;
use crate::lock::{Hold, Wait};
use crate::recipe::{BrokerInfo, ControllerInfo};
use crate::time::block_on;

/// The blocking form of [`zklock::Cluster`](crate::Cluster), whose docs apply to each method here,
/// errors included.
#[derive(Debug, Clone)]
pub struct Cluster(pub(super) crate::Cluster);

impl Cluster {
    /// The candidate for controller with this id.
    pub fn controller(&self, broker_id: i32) -> Result<Controller, Error> {
        self.0.controller(broker_id).map(Controller)
    }

    /// The member with this id and data.
    pub fn broker(&self, id: i32, data: impl Into<Vec<u8>>) -> Result<Broker, Error> {
        self.0.broker(id, data).map(Broker)
    }

    /// The controller.
    pub fn leader(&self) -> Result<Option<ControllerInfo>, Error> {
        block_on(self.0.leader())
    }

    /// The controller now, and after each change. Each step parks the thread.
    pub fn observe(&self) -> impl Iterator<Item = Result<Option<ControllerInfo>, Error>> + Send + use<> {
        iterate(self.0.observe())
    }

    /// Deposes the controller, and returns who that was.
    pub fn force_election(&self) -> Result<Option<ControllerInfo>, Error> {
        block_on(self.0.force_election())
    }

    /// The registered brokers, by id.
    pub fn brokers(&self) -> Result<Vec<BrokerInfo>, Error> {
        block_on(self.0.brokers())
    }

    /// The brokers now, and after each change. Each step parks the thread.
    pub fn observe_brokers(&self) -> impl Iterator<Item = Result<Vec<BrokerInfo>, Error>> + Send + use<> {
        iterate(self.0.observe_brokers())
    }
}

/// The blocking form of [`zklock::Controller`](crate::Controller), whose docs apply to each method
/// here, errors included.
#[derive(Debug, Clone)]
pub struct Controller(crate::Controller);

impl Controller {
    /// A handle on the same candidate whose nodes carry `data`.
    pub fn with_data(&self, data: impl Into<Vec<u8>>) -> Result<Self, Error> {
        self.0.with_data(data).map(Self)
    }

    /// Parks this thread until it is controller.
    pub fn campaign(&self) -> Result<Term, Error> {
        wait_for(self.0.campaign()).map(Term::new)
    }

    /// Becomes controller if there is none.
    pub fn try_campaign(&self) -> Result<Term, Error> {
        wait_for(self.0.try_campaign()).map(Term::new)
    }

    /// Campaigns for at most `timeout`.
    pub fn campaign_timeout(&self, timeout: Duration) -> Result<Term, Error> {
        wait_for(self.0.campaign_timeout(timeout)).map(Term::new)
    }

    /// As [`Election::lead`](super::Election::lead). `body` also gets each term's epoch.
    pub fn lead<T>(&self, mut body: impl FnMut(Hold, i32) -> T) -> Result<T, Error> {
        loop {
            let (guard, epoch) = wait_for(self.0.acquire(Wait::Forever))?;
            if let Some(output) = serve_term(self.0.id(), Access::CLUSTER, guard, |hold| body(hold, epoch)) {
                return Ok(output);
            }
        }
    }

    /// The controller, whichever broker that is.
    pub fn leader(&self) -> Result<Option<ControllerInfo>, Error> {
        block_on(self.0.leader())
    }

    /// As [`Cluster::observe`].
    pub fn observe(&self) -> impl Iterator<Item = Result<Option<ControllerInfo>, Error>> + Send + use<> {
        iterate(self.0.observe())
    }
}

/// A [`Guard`] on the controller's node, with its epoch. Dropping it resigns.
#[derive(Debug)]
#[must_use = "dropping a term resigns"]
pub struct Term {
    guard: Guard,
    epoch: i32,
}

impl Term {
    fn new(term: crate::Term) -> Self {
        Self { epoch: term.epoch(), guard: Guard::new(term.into()) }
    }

    /// One more than the last controller's.
    pub fn epoch(&self) -> i32 {
        self.epoch
    }

    /// A view of this term that can be cloned and sent, and does not keep it.
    pub fn hold(&self) -> Hold {
        self.guard.hold()
    }

    /// Resigns, and waits for the server to confirm it.
    ///
    /// # Errors
    ///
    /// As the async [`Term::resign`](crate::Term::resign).
    pub fn resign(self) -> Result<(), Error> {
        self.guard.unlock()
    }
}

impl Deref for Term {
    type Target = Hold;

    fn deref(&self) -> &Hold {
        &self.guard
    }
}

/// The blocking form of [`zklock::Broker`](crate::Broker), whose docs apply to each method here,
/// errors included.
#[derive(Debug, Clone)]
pub struct Broker(crate::Broker);

impl Broker {
    /// A handle on the same member whose nodes carry `data`.
    pub fn with_data(&self, data: impl Into<Vec<u8>>) -> Result<Self, Error> {
        self.0.with_data(data).map(Self)
    }

    /// Replaces the data of `registration`, which stays valid, and of later registrations.
    pub fn set(&self, registration: &Hold, data: impl Into<Vec<u8>>) -> Result<(), Error> {
        block_on(self.0.set(registration, data))
    }

    /// Parks this thread until the id is free, and registers.
    pub fn register(&self) -> Result<Guard, Error> {
        wait_for(self.0.register()).map(Guard::new)
    }

    /// Registers if the id is free.
    pub fn try_register(&self) -> Result<Guard, Error> {
        wait_for(self.0.try_register()).map(Guard::new)
    }

    /// Waits for the id for at most `timeout`.
    pub fn register_timeout(&self, timeout: Duration) -> Result<Guard, Error> {
        wait_for(self.0.register_timeout(timeout)).map(Guard::new)
    }

    /// Runs `body` while registered, as [`Election::lead`](super::Election::lead) does while leading.
    pub fn serve<T>(&self, mut body: impl FnMut(Hold) -> T) -> Result<T, Error> {
        loop {
            let guard = wait_for(self.0.acquire(Wait::Forever))?;
            if let Some(output) = serve_term(self.0.id(), Access::CLUSTER, guard, &mut body) {
                return Ok(output);
            }
        }
    }
}
