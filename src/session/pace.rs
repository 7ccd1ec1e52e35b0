//! How long a try at one server is waited for, before the next server is tried. No I/O.
//!
//! While there is a lease to save, a try takes about a third of what is left of it at most, or two thirds if nothing
//! has shown that a server is dead and not just slow. After that, each silent server that may only be slow triples the
//! time that the next one is given.

use std::time::Duration;

use super::dial::Resume;
use crate::time::Moment;

/// A handshake with a quick server takes less, also with TLS.
const QUICK_HANDSHAKE: Duration = Duration::from_millis(1250);
/// The round trips of TCP, TLS 1.2, ZooKeeper and SASL, and one to spare.
const HANDSHAKE_TRIPS: u32 = 7;

/// There is a lease to save. Any server may be dead, so no try may use up much of what is left.
#[derive(Clone, Copy)]
pub(super) struct Hurry {
    /// When the lease ends.
    pub(super) until: Moment,
    /// The network's.
    pub(super) round_trip: Duration,
    /// Whether the last server was left for its silence.
    pub(super) after_silence: bool,
}

/// One try, as far as its wait depends on it.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    /// Whether its server is in the connect string, and was not only announced.
    pub(super) is_given: bool,
    /// Whether the round has any server that was only announced.
    pub(super) beside_announced: bool,
    /// How many tries the round has left, with this one.
    pub(super) left_in_round: usize,
}

/// The waits of one search for a server.
pub(super) struct Pace {
    /// The session's.
    timeout: Duration,
    /// Whether the search is for a session that we have. Its handshakes cannot overlap.
    resumes: bool,
    hurry: Option<Hurry>,
    /// How long the last successful handshake took.
    last_handshake: Duration,
    /// The usual wait. It grows while the silent servers may only be slow.
    patience: Duration,
    /// The wait for an announced server once all have had a try. It does not grow, or it would hold up the given ones.
    patience_if_announced: Duration,
    /// Whether every server has had one try.
    all_tried: bool,
    /// Whether one of several servers has answered a try.
    others_answer: bool,
    /// Whether the latest wait was cut short to save the lease.
    was_hurried: bool,
}

impl Pace {
    pub(super) fn new(timeout: Duration, last_handshake: Duration, resume: Option<&Resume>) -> Self {
        let patience = quick(timeout).max(resume.map_or(Duration::ZERO, |resume| resume.latency) * HANDSHAKE_TRIPS);
        Self {
            timeout,
            resumes: resume.is_some(),
            hurry: resume.and_then(|resume| resume.hurry),
            last_handshake,
            patience,
            patience_if_announced: patience.max(timeout / 5),
            all_tried: false,
            others_answer: false,
            was_hurried: false,
        }
    }

    /// A try begins. Returns how long to wait for it.
    pub(super) fn begin(&mut self, turn: Turn) -> Duration {
        let patience = if self.all_tried && !turn.is_given { self.patience_if_announced } else { self.patience };
        self.all_tried |= turn.left_in_round == 1;
        let wait = self.hurried().map_or(patience, |most| most.min(patience));
        self.was_hurried = wait < self.patience;
        wait
    }

    /// One of this many `servers` has answered that it cannot serve.
    pub(super) fn note_unavailable(&mut self, servers: usize) {
        self.others_answer = servers > 1;
    }

    /// The latest try has had no answer. Returns how long to prefer the other servers.
    pub(super) fn note_silence(&mut self, turn: Turn) -> Duration {
        let shunned = self.patience.min(self.timeout / 5);
        let may_be_slow = match self.hurry {
            // A short try proves nothing, unless all the servers are silent.
            Some(_) if self.was_hurried => self.all_tried && !self.others_answer && self.patience < self.timeout / 2,
            Some(_) => self.all_tried,
            // The given servers may all be gone, and the session has to outlast their turns.
            None if self.resumes => self.all_tried || !turn.beside_announced,
            // Handshakes that overlap lose nothing by haste, so every server is first tried once.
            None => turn.left_in_round <= 2,
        };
        if may_be_slow && turn.is_given {
            self.patience = (self.patience * 3).min(self.timeout * 2);
        }
        shunned
    }

    /// The longest that a try may take while there is a lease to save.
    fn hurried(&self) -> Option<Duration> {
        let (hurry, quick) = (self.hurry?, quick(self.timeout));
        let left = Some(hurry.until.since(Moment::now())).filter(|left| !left.is_zero())?;
        let usual = (self.last_handshake * 2).clamp(quick / 5, quick);
        let affordable = match self.all_tried {
            false => quick.min(left / 3),
            true if self.others_answer || hurry.after_silence => left / 3,
            // Nothing speaks against a slow network. A longer handshake would leave no time for the write after it.
            true => left * 2 / 3,
        };
        Some(affordable.max(usual).max(hurry.round_trip * HANDSHAKE_TRIPS))
    }
}

fn quick(timeout: Duration) -> Duration {
    QUICK_HANDSHAKE.min(timeout / 8)
}
