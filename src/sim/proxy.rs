//! A link to the simulated servers that a test can break.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::address;
use super::journal::note_trouble;
use super::machine::Machine;
use super::model::{ProxyFaults, Uplink};
use super::zookeeper::{LONGEST_DELAY, operate};
use crate::error::Error;

/// A way for a link to fail.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Cut {
    /// Connections end at once, and new ones are refused. What a locker has sent already still arrives.
    Close,
    /// The same, but what is on its way is lost.
    Reset,
    /// Nothing passes either way, not even the closing of a connection. New connections hear nothing.
    Silence,
}

impl Cut {
    /// Every kind, for a test to loop over.
    pub const ALL: [Self; 3] = [Self::Close, Self::Reset, Self::Silence];
}

/// A link to all the servers of a [`ZooKeeper`](super::ZooKeeper), which can fail on demand. Dropping it closes it for good.
pub struct Proxy {
    machine: Arc<Machine>,
    uplink: usize,
}

impl Proxy {
    pub(super) fn new(machine: Arc<Machine>) -> Self {
        let uplink = machine.with_model(|model| {
            model.uplinks.push(Uplink::default());
            model.uplinks.len() - 1
        });
        Self { machine, uplink }
    }

    /// What to give to [`Locker::connect`](crate::Locker::connect). You may add a chroot to it.
    pub fn connect_string(&self) -> String {
        address::connect_string(&self.host(), self.machine.with_model(|model| model.servers.len()))
    }

    /// Cuts the live connections, and new ones until [`heal`](Self::heal).
    pub fn cut(&self, how: Cut) {
        self.change(format_args!("the test cuts it with {how:?}"), |faults| faults.cut = Some(how));
    }

    /// Ends a cut. A silenced connection that is still open goes on with nothing lost. A delay and held replies stay as they are.
    pub fn heal(&self) {
        self.change(format_args!("the test heals it"), |faults| faults.cut = None);
    }

    /// Delays each direction by half of `round_trip`, and keeps the order.
    pub fn delay(&self, round_trip: Duration) {
        let round_trip = round_trip.min(LONGEST_DELAY);
        self.change(format_args!("the test delays it by {round_trip:?}"), |faults| faults.round_trip = round_trip);
    }

    /// Holds back all that the servers send. Requests still pass.
    pub fn hold_replies(&self) {
        self.change(format_args!("the test holds its replies back"), |faults| faults.holds_replies = true);
    }

    /// Delivers what was held back, and stops holding.
    pub fn release_replies(&self) {
        self.change(format_args!("the test lets its replies through"), |faults| faults.holds_replies = false);
    }

    /// Refuses each request with this probability, as an overloaded server does. Zero ends that.
    pub fn throttle(&self, share: f64) {
        self.change(format_args!("the test throttles a share of {share}"), |faults| faults.throttled_share = share);
    }

    /// Ends on the servers every session that has used this link, also during a cut. In virtual time, that takes a few milliseconds.
    ///
    /// It gives a holder no warning, so its successor can start first. To test exclusion, use [`Cut::Silence`].
    ///
    /// # Errors
    ///
    /// [`Error::Other`] while no server leads.
    pub fn expire_sessions(&self) -> Result<(), Error> {
        operate(&self.machine, "end the sessions of", |model| {
            note_trouble(|| format!("the test ends the session of {}", model.uplinks[self.uplink].users()));
            model.end_sessions_of(self.uplink);
        })
    }

    fn host(&self) -> String {
        address::host(&self.machine, Some(self.uplink))
    }

    fn change(&self, words: fmt::Arguments<'_>, change: impl FnOnce(&mut ProxyFaults)) {
        self.machine.with_model(|model| {
            note_trouble(|| format!("the link of {}: {words}", model.uplinks[self.uplink].users()));
            model.change_proxy(self.uplink, change);
        });
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.machine.with_model(|model| {
            let uplink = &mut model.uplinks[self.uplink];
            uplink.is_dropped = true;
            if !uplink.lockers.is_empty() && !std::thread::panicking() {
                note_trouble(|| format!("the test drops the proxy of {}", uplink.users()));
            }
            model.change_proxy(self.uplink, |faults| *faults = ProxyFaults::default());
        });
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Proxy").field(&self.host()).finish()
    }
}
