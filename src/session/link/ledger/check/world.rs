//! What can happen next, and what must hold whatever happens.

use stateright::{Model, Property};

use super::client::{Client, Mistake, Request};
use super::servers::{FOLLOWER, LEADER, Route, Servers};
use super::{Seconds, T};

pub(super) const SAFE: &str = "no lease outlasts the earliest expiry";

/// How far each connection is explored. There may be any number of connections and of leaders.
pub(super) struct World {
    pub(super) step: Seconds,
    /// How long a connection lasts at most.
    pub(super) span: Seconds,
    pub(super) routes: Vec<Route>,
    /// What each request after the handshake may be.
    pub(super) requests: Vec<Vec<Request>>,
    /// How many requests may be under way at once.
    pub(super) window: usize,
    pub(super) mistake: Option<Mistake>,
    /// A ping may go last, and not first, among the events of the moment at which it is due.
    pub(super) late_pings: bool,
}

#[derive(Debug, Clone, PartialEq, Hash)]
pub(super) struct State {
    /// Time is counted from the handshake of the present connection.
    now: Seconds,
    requests: usize,
    client: Client,
    servers: Servers,
    /// The end of a lease that the last event gave. No event brings the expiry closer, so each lease is checked once.
    lease: Option<Seconds>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Event {
    Step,
    Connect(Route),
    HangUp,
    Send(Request),
    ReachServer,
    ReachLeader,
    ReachClient,
    Ping,
    AnswerPing { last: bool },
    Expire,
    Elect,
}

impl State {
    fn without_connection(servers: &Servers) -> Self {
        Self { now: 0, requests: 0, client: Client::default(), servers: servers.hang_up(), lease: None }
    }

    fn send(&mut self, request: Request) {
        self.client.unanswered.push_back((request, self.now));
        self.servers.send();
    }

    fn leaves(&self, margin: Seconds) -> bool {
        self.lease.is_none_or(|end| end + margin <= self.now + self.servers.timer)
    }

    /// Whether the lease is longer than the handshake alone could make it.
    fn is_chained(&self) -> bool {
        self.lease.is_some_and(|end| end > T * 7 / 8)
    }
}

impl Model for World {
    type State = State;
    type Action = Event;

    fn init_states(&self) -> Vec<State> {
        vec![State::without_connection(&Servers::with_new_session())]
    }

    fn actions(&self, State { now, requests, client, servers, .. }: &State, events: &mut Vec<Event>) {
        let unanswered = client.unanswered.len();
        let mut allow = |event, condition: bool| {
            if condition {
                events.push(event)
            }
        };
        if unanswered == 0 && !client.is_connected() {
            return self.routes.iter().for_each(|route| allow(Event::Connect(*route), true));
        }
        allow(Event::HangUp, true);
        allow(Event::Step, *now < self.span);
        if client.is_connected() && unanswered < self.window {
            for &request in self.requests.get(*requests).into_iter().flatten() {
                // After a write that cannot be acknowledged, no answer would come.
                allow(Event::Send(request), request != Request::Write || servers.can_renew());
            }
        }
        allow(Event::ReachServer, servers.to_server > 0);
        allow(Event::ReachLeader, !servers.to_leader.is_empty());
        allow(Event::ReachClient, unanswered > servers.to_server);
        allow(Event::Ping, servers.pings_matter());
        allow(Event::AnswerPing { last: true }, !servers.to_follower.is_empty());
        // The answer to an earlier ping of a row changes nothing unless it names the session.
        allow(Event::AnswerPing { last: false }, !servers.to_follower.is_empty() && servers.noted);
        // The leader may also take longer, since it expires sessions only once a tick.
        allow(Event::Expire, !servers.expired && servers.timer == 0);
        allow(Event::Elect, !servers.expired);
    }

    fn next_state(&self, before: &State, event: Event) -> Option<State> {
        let mut state = State { lease: None, ..before.clone() };
        let (client, servers, now) = (&mut state.client, &mut state.servers, before.now);
        match event {
            Event::HangUp => state = State::without_connection(servers),
            Event::Step => {
                state.now += self.step;
                servers.step(self.step, self.late_pings);
            }
            Event::Connect(route) => {
                state = State::without_connection(servers);
                state.servers.route = route;
                state.send(Request::Handshake);
            }
            Event::Send(request) => {
                state.requests += 1;
                state.send(request);
            }
            Event::ReachServer => servers.reach_server(&client.unanswered)?,
            Event::ReachLeader => servers.reach_leader()?,
            Event::ReachClient => {
                servers.reach_client(&client.unanswered)?;
                state.lease = client.take_answer(now, self.mistake).filter(|end| now < *end);
                if state.requests == self.requests.len() && client.unanswered.is_empty() {
                    // The connection has reached its bound, and its ledger would keep equal states apart.
                    *client = Client::default();
                }
            }
            Event::Ping => servers.ping(),
            Event::AnswerPing { last } => servers.answer_ping(last),
            Event::Expire => servers.expire(),
            Event::Elect => servers.elect(),
        }
        Some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        type Rule = Property<World>;
        vec![
            Rule::always(SAFE, |_, state| state.leaves(0)),
            Rule::always("T/8 is left for a slow clock", |_, state| state.leaves(T / 8)),
            Rule::always("T/2 is left on the leader, and under a later leader", |_, state| {
                state.servers.route == FOLLOWER || state.leaves(T / 2)
            }),
            Rule::sometimes("a handshake and a write give a lease", |_, state| {
                state.lease.is_some() && state.requests == 1
            }),
            Rule::sometimes("a chain through a follower extends a lease", |_, state| {
                state.is_chained() && state.servers.route == FOLLOWER
            }),
            Rule::sometimes("a chain on the leader extends a lease", |_, state| {
                state.is_chained() && state.servers.route == LEADER
            }),
            Rule::sometimes("a chain's lease is live under a new leader", |_, state| {
                state.is_chained() && state.servers.route.deposed
            }),
            Rule::sometimes("a chain leaves no more than T/8", |_, state| {
                state.is_chained() && !state.leaves(T / 8 + 1)
            }),
            Rule::sometimes("the session expires", |_, state| state.servers.expired),
        ]
    }
}
