//! Chooses the faults of each round.
//!
//! A random round has a fault for each of two to four clients and, half the time, one for the servers. They run side by
//! side, most for up to 1.4 session timeouts.

use std::time::Duration;

use fastrand::Rng;

use crate::faults::Kind::*;
use crate::faults::{Fault, Kind, OF_CLIENTS, OF_SERVERS};

/// The first rounds of a campaign. No other fault reaches what these do, so no run goes without them.
const OPENING: [&[Kind]; 3] = [&[OtherSession, Crowd], &[Restore], &[Refill]];

/// Deals faults from shuffled decks, so that even a short run meets most kinds.
pub(crate) struct Dealer {
    random: Rng,
    clients: usize,
    session_timeout: Duration,
    of_clients: Deck,
    of_servers: Deck,
}

struct Deck {
    all: Vec<Kind>,
    left: Vec<Kind>,
}

impl Deck {
    fn draw(&mut self, random: &mut Rng) -> Option<Kind> {
        if self.left.is_empty() {
            self.left = self.all.clone();
            random.shuffle(&mut self.left);
        }
        self.left.pop()
    }
}

impl Dealer {
    /// Deals only the kinds that are `wanted`.
    pub(crate) fn new(seed: u64, clients: usize, session_timeout: Duration, wanted: &[Kind]) -> Self {
        let deck = |kinds: &[Kind]| Deck {
            all: kinds.iter().copied().filter(|kind| wanted.contains(kind)).collect(),
            left: Vec::new(),
        };
        let (of_clients, of_servers) = (deck(&OF_CLIENTS), deck(&OF_SERVERS));
        Self { random: Rng::with_seed(seed), clients, session_timeout, of_clients, of_servers }
    }

    pub(crate) fn opening(&mut self) -> Vec<Vec<Fault>> {
        let wanted = [&self.of_clients.all[..], &self.of_servers.all].concat();
        // This crowd is the steady client's, whose session lasts through the whole outage.
        let steady = self.clients;
        let round = |kinds: &[Kind]| -> Vec<_> {
            let kinds = kinds.iter().filter(|kind| wanted.contains(kind));
            kinds.map(|&kind| self.fault(kind, if kind == Crowd { steady } else { 0 })).collect()
        };
        OPENING.into_iter().map(round).filter(|faults| !faults.is_empty()).collect()
    }

    /// Faults that run side by side: half the time one of the servers, and one each for some of the clients.
    pub(crate) fn round(&mut self) -> Vec<Fault> {
        let mut faults = Vec::new();
        if (self.random.bool() || self.of_clients.all.is_empty())
            && let Some(kind) = self.of_servers.draw(&mut self.random)
        {
            faults.push(self.fault(kind, 0));
            // This fault cuts and heals the links of every client, so it would undo their own faults.
            if kind == SilentElection {
                return faults;
            }
        }
        let count = self.random.usize(2..=self.clients);
        for client in self.random.choose_multiple(0..self.clients, count) {
            faults.extend(self.of_clients.draw(&mut self.random).map(|kind| self.fault(kind, client)));
        }
        faults
    }

    fn fault(&mut self, kind: Kind, client: usize) -> Fault {
        let share = match kind {
            // Until the session has expired, or the session that the client has left.
            Expire | OtherSession => 1.6,
            // Long enough for the crowd to give up more often than a locker has room for nodes.
            Crowd => 2.0,
            // Slowness takes several answers to tell.
            SlowDisk | VerySlowDisk | SlowDisks | VerySlowDisks | SlowLink | VerySlowLink => {
                0.7 + self.random.f64() * 0.7
            }
            // The copy's age: time for locks to change hands, and too little for its sessions to expire.
            Restore => 0.05 + self.random.f64() * 0.5,
            // Too short to cost a lease, between that and expiry, or around and past expiry.
            _ => self.random.choice([0.0, 0.0, 0.4, 0.9]).unwrap() + self.random.f64() * 0.5,
        };
        let delay = self.session_timeout.mul_f64(self.random.f64().powi(2) / 3.0);
        Fault { kind, client, delay, length: self.session_timeout.mul_f64(share), seed: self.random.u64(..) }
    }
}
