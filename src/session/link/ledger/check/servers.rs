//! The servers, as one connection meets them. Links are ordered, and a message can wait in one for ever.

use std::collections::VecDeque;

use super::client::Request;
use super::{Seconds, T};

/// Where a connection leads.
#[derive(Debug, Clone, Copy, Default, PartialEq, Hash)]
pub(super) struct Route {
    pub(super) through_follower: bool,
    /// The leader at its end has lost its quorum to a later one.
    pub(super) deposed: bool,
}

pub(super) const LEADER: Route = Route { through_follower: false, deposed: false };
pub(super) const FOLLOWER: Route = Route { through_follower: true, deposed: false };

#[derive(Debug, Clone, Copy, PartialEq, Hash)]
pub(super) enum ToLeader {
    Forward(Request),
    /// The answer to a ping, if it names the session.
    Report,
}

#[derive(Debug, Clone, Copy, PartialEq, Hash)]
pub(super) enum ToFollower {
    /// One ping, or several in a row.
    Pings,
    Answer,
}

#[derive(Debug, Clone, Default, PartialEq, Hash)]
pub(super) struct Servers {
    /// How long it is until the leader that has a quorum can expire the session.
    pub(super) timer: Seconds,
    pub(super) expired: bool,
    pub(super) route: Route,
    since_ping: Seconds,
    /// The follower has heard from the session since its last report.
    pub(super) noted: bool,
    /// How many of the client's latest requests are on their way to its server.
    pub(super) to_server: usize,
    pub(super) to_leader: VecDeque<ToLeader>,
    /// Unless it is empty, it starts with pings.
    pub(super) to_follower: VecDeque<ToFollower>,
    /// How many of the leader's answers are on their way from the client's server to the client.
    to_client: usize,
}

/// A method returns `None` if its event cannot happen, or would lead nowhere.
impl Servers {
    pub(super) fn with_new_session() -> Self {
        Self { timer: T, ..Self::default() }
    }

    /// What the connection has left in the links is dropped, since it could only put off the expiry.
    pub(super) fn hang_up(&self) -> Self {
        Self { timer: self.timer, expired: self.expired, ..Self::default() }
    }

    /// Time passes. The leader pings every `T/4`, before the other events of that moment or, if `late`, after them.
    pub(super) fn step(&mut self, step: Seconds, late: bool) {
        self.ping_if_due();
        self.timer = self.timer.saturating_sub(step);
        if self.pings_matter() {
            self.since_ping += step;
        }
        if !late {
            self.ping_if_due();
        }
    }

    pub(super) fn send(&mut self) {
        self.to_server += 1;
    }

    /// The client's server receives the next of the `unanswered` requests.
    pub(super) fn reach_server(&mut self, unanswered: &VecDeque<(Request, Seconds)>) -> Option<()> {
        let (request, _) = unanswered[unanswered.len() - self.to_server];
        self.to_server -= 1;
        if !self.route.through_follower {
            self.renew();
        } else if request != Request::Handshake {
            self.noted = self.can_renew();
        }
        match request {
            Request::Read if self.expired && self.route == LEADER => return None,
            Request::Read => {}
            _ if self.route.through_follower => self.to_leader.push_back(ToLeader::Forward(request)),
            _ => self.decide(request)?,
        }
        Some(())
    }

    pub(super) fn reach_leader(&mut self) -> Option<()> {
        match self.to_leader.pop_front()? {
            ToLeader::Forward(request) => self.decide(request)?,
            ToLeader::Report => self.renew(),
        }
        Some(())
    }

    /// The leader answers `request`. If it refuses, or has no quorum for a write, no later answer comes either.
    fn decide(&mut self, request: Request) -> Option<()> {
        match request {
            Request::Write if self.expired || self.route.deposed => return None,
            // A follower takes the leader's answer to a `sync` for a success, whatever became of the session.
            Request::Sync if self.route.through_follower => {}
            _ if self.expired && !self.route.deposed => return None,
            Request::Handshake => self.renew(),
            _ => {}
        }
        self.to_follower.push_back(ToFollower::Answer);
        self.pass_answers();
        Some(())
    }

    /// An answer with no ping ahead of it goes to the client's link at once, where it can wait just as long.
    fn pass_answers(&mut self) {
        while self.to_follower.front() == Some(&ToFollower::Answer) {
            self.to_follower.pop_front();
            self.to_client += 1;
        }
    }

    /// The follower answers a ping, which may be the `last` of its row.
    pub(super) fn answer_ping(&mut self, last: bool) {
        if std::mem::take(&mut self.noted) {
            self.to_leader.push_back(ToLeader::Report);
        }
        if last {
            self.to_follower.pop_front();
            self.pass_answers();
        }
    }

    /// The answer to the oldest of the `unanswered` requests arrives. A server answers a read by itself.
    pub(super) fn reach_client(&mut self, unanswered: &VecDeque<(Request, Seconds)>) -> Option<()> {
        let (request, _) = unanswered.front()?;
        self.to_client = self.to_client.checked_sub(usize::from(*request != Request::Read))?;
        Some(())
    }

    pub(super) fn pings_matter(&self) -> bool {
        self.route.through_follower && self.can_renew()
    }

    pub(super) fn ping(&mut self) {
        self.since_ping = 0;
        if self.to_follower.back() != Some(&ToFollower::Pings) {
            self.to_follower.push_back(ToFollower::Pings);
        }
    }

    /// Drops the pings and reports, once none of them can renew the session.
    fn drop_pings(&mut self) {
        (self.noted, self.since_ping) = Default::default();
        self.to_leader.retain(|message| *message != ToLeader::Report);
        self.to_follower.retain(|message| *message != ToFollower::Pings);
        self.pass_answers();
    }

    fn ping_if_due(&mut self) {
        if self.since_ping >= T / 4 {
            self.ping();
        }
    }

    pub(super) fn expire(&mut self) {
        self.expired = true;
        self.drop_pings();
    }

    /// A new leader takes office, and restarts the session's timer.
    pub(super) fn elect(&mut self) {
        (self.timer, self.route.deposed) = (T, true);
        self.drop_pings();
    }

    pub(super) fn can_renew(&self) -> bool {
        !self.expired && !self.route.deposed
    }

    fn renew(&mut self) {
        if self.can_renew() {
            self.timer = T;
        }
    }
}
