//! What can happen next, and what must hold whatever happens.

use stateright::{Model, Property};

use super::client::{Client, Mistake, Request};
use super::servers::{FOLLOWER, LEADER, Route, Servers};
use super::{Seconds, T};

pub(super) const SAFE: &str = "no lease outlasts the earliest expiry";

const ROUTES: [Route; 4] = [LEADER, FOLLOWER, Route { deposed: true, ..LEADER }, Route { deposed: true, ..FOLLOWER }];

/// How far each connection is explored. There may be any number of connections and of leaders.
#[derive(Debug, Clone, Copy)]
pub(super) struct Bound {
    pub(super) steps_per_timeout: u32,
    pub(super) steps: u32,
    /// The handshake is not counted.
    pub(super) requests: u32,
    pub(super) unanswered: u32,
}

pub(super) struct World {
    pub(super) bound: Bound,
    pub(super) mistake: Option<Mistake>,
    /// A ping may go last, and not first, among the events of the moment at which it is due.
    pub(super) late_pings: bool,
}

#[derive(Debug, Clone, PartialEq, Hash)]
pub(super) struct State {
    /// Time is counted from the handshake of the present connection.
    now: Seconds,
    requests: u32,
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
        let (bound, unanswered) = (self.bound, client.unanswered.len() as u32);
        let mut allow = |event, condition: bool| events.extend(condition.then_some(event));
        if unanswered == 0 && !client.is_connected() {
            return ROUTES.into_iter().for_each(|route| allow(Event::Connect(route), true));
        }
        allow(Event::HangUp, true);
        allow(Event::Step, *now < T * bound.steps / bound.steps_per_timeout);
        if client.is_connected() && *requests < bound.requests && unanswered < bound.unanswered {
            allow(Event::Send(Request::Read), true);
            allow(Event::Send(Request::Sync), true);
            // Otherwise neither the write nor any later request would be answered.
            allow(Event::Send(Request::Write), servers.can_renew());
        }
        allow(Event::ReachServer, unanswered > 0);
        allow(Event::ReachLeader, servers.route.through_follower);
        allow(Event::ReachClient, unanswered > 0);
        for event in [Event::Ping, Event::AnswerPing { last: true }, Event::AnswerPing { last: false }] {
            allow(event, servers.pings_matter());
        }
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
                let step = T / self.bound.steps_per_timeout;
                state.now = now + step;
                servers.step(step, self.late_pings);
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
                if state.requests == self.bound.requests && client.unanswered.is_empty() {
                    // The connection has reached its bound, and its ledger would keep equal states apart.
                    *client = Client::default();
                }
            }
            Event::Ping => servers.ping(),
            Event::AnswerPing { last } => servers.answer_ping(last)?,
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
