//! Decides the fate of every frame. No I/O happens here.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use super::records::Records;
use super::refusals::Refusals;
use super::wire::{self, Session};
use super::{Cut, Trap};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    ToServer,
    ToClient,
}

pub(super) enum Verdict {
    Pass,
    /// This goes in place of the frame.
    Replace(Vec<u8>),
    /// A fault took the frame, broke the link and applied its cut.
    Lost,
}

pub(super) struct Fault {
    pub(super) trap: Trap,
    /// The direction of the frame to lose.
    pub(super) lose: Direction,
    pub(super) then: Cut,
}

#[derive(Default)]
struct Link {
    /// Zero until the server has answered the handshake.
    session: i64,
    /// Faults that wait for a reply, by its xid.
    awaited: Vec<(i32, Fault)>,
    /// The xid and error code of each refused request that has no reply yet, oldest first.
    refused: VecDeque<(i32, i32)>,
    /// Nothing more passes, and the link closes once the silence is over.
    broken: bool,
    /// The link is to be closed or reset now.
    end: Option<Cut>,
}

pub(super) struct State {
    pub(super) upstream: SocketAddr,
    pub(super) one_way_delay: Duration,
    pub(super) hold_replies: bool,
    pub(super) faults: Vec<Fault>,
    /// Each takes the session id out of one handshake.
    pub(super) blankings: VecDeque<Trap>,
    pub(super) refusals: Refusals,
    pub(super) records: Records,
    pub(super) seen: Vec<i64>,
    /// Sessions that may be alive, each with the server it last used.
    pub(super) live: HashMap<i64, (Session, SocketAddr)>,
    cut: Option<Cut>,
    links: HashMap<u64, Link>,
    next_link: u64,
}

impl State {
    pub(super) fn new(upstream: SocketAddr) -> Self {
        Self {
            upstream,
            one_way_delay: Duration::ZERO,
            hold_replies: false,
            faults: Vec::new(),
            blankings: VecDeque::new(),
            refusals: Refusals::default(),
            records: Records::default(),
            seen: Vec::new(),
            live: HashMap::new(),
            cut: None,
            links: HashMap::new(),
            next_link: 0,
        }
    }

    pub(super) fn set_cut(&mut self, cut: Option<Cut>) {
        self.cut = cut;
        for link in self.links.values_mut() {
            link.end = link.end.or(match cut {
                Some(Cut::Silence) => None,
                None => link.broken.then_some(Cut::Close),
                loud => loud,
            });
        }
    }

    pub(super) fn disarm(&mut self) {
        self.faults.clear();
        self.blankings.clear();
        self.refusals.disarm();
        self.links.values_mut().for_each(|link| link.awaited.clear());
    }

    pub(super) fn open(&mut self) -> u64 {
        let link = Link { end: self.cut.filter(|cut| *cut != Cut::Silence), ..Link::default() };
        self.records.connections += 1;
        self.next_link += 1;
        self.links.insert(self.next_link, link);
        self.next_link
    }

    pub(super) fn close(&mut self, id: u64) {
        self.links.remove(&id);
    }

    pub(super) fn end(&self, id: u64) -> Option<Cut> {
        self.links.get(&id)?.end
    }

    /// What a client sent into the silence before it gave up is lost. Delivered late, an old
    /// handshake would take the session away from the client's next connection.
    pub(super) fn client_left(&mut self, id: u64) {
        if let Some(link) = self.links.get_mut(&id) {
            link.broken |= self.cut == Some(Cut::Silence);
        }
    }

    pub(super) fn is_open(&self, id: u64, direction: Direction) -> bool {
        let held = self.hold_replies && direction == Direction::ToClient;
        let intact = |link: &Link| !link.broken && link.end.is_none();
        self.cut.is_none() && !held && self.links.get(&id).is_some_and(intact)
    }

    pub(super) fn handshake_answered(&mut self, id: u64, server: SocketAddr, frame: &[u8]) {
        let session = wire::session(frame).filter(|session| session.timeout_ms > 0);
        if let (Some(session), Some(link)) = (session, self.links.get_mut(&id)) {
            link.session = session.id;
            if !self.seen.contains(&session.id) {
                self.seen.push(session.id);
            }
            self.live.insert(session.id, (session, server));
        }
    }

    pub(super) fn request_arrived(&mut self, id: u64, frame: &[u8]) {
        if let Some(link) = self.links.get(&id) {
            self.records.request_arrived(link.session, frame);
        }
    }

    /// Judges the first frame in each direction of an open link.
    pub(super) fn judge_handshake(&mut self, direction: Direction, frame: &[u8]) -> Verdict {
        if direction == Direction::ToServer
            && let Some(blanked) = wire::without_session_id(frame)
            && let Some(trap) = self.blankings.pop_front()
        {
            trap.spring();
            return Verdict::Replace(blanked);
        }
        Verdict::Pass
    }

    /// Judges a frame after the handshake on an open link.
    pub(super) fn judge(&mut self, id: u64, direction: Direction, frame: &[u8]) -> Verdict {
        let verdict = match direction {
            Direction::ToServer => self.judge_request(id, frame),
            Direction::ToClient => self.judge_reply(id, frame),
        };
        verdict.unwrap_or(Verdict::Pass)
    }

    fn judge_request(&mut self, id: u64, frame: &[u8]) -> Option<Verdict> {
        let (xid, op, link) = (wire::xid(frame)?, wire::op(frame)?, self.links.get_mut(&id)?);
        self.records.request_handled(xid, op, frame);
        if let Some(armed) = self.faults.iter().position(|fault| fault.trap.op == Some(op)) {
            let fault = self.faults.remove(armed);
            if fault.lose == Direction::ToServer {
                return self.strike(id, fault);
            }
            link.awaited.push((xid, fault));
            return None;
        }
        link.refused.push_back((xid, self.refusals.decide(op)?));
        Some(Verdict::Replace(wire::stand_in()))
    }

    fn judge_reply(&mut self, id: u64, frame: &[u8]) -> Option<Verdict> {
        let (xid, link) = (wire::xid(frame)?, self.links.get_mut(&id)?);
        if xid == wire::STAND_IN_XID {
            let (xid, code) = link.refused.pop_front()?;
            self.records.reply_delivered(link.session, xid);
            return wire::refusal(frame, xid, code).map(Verdict::Replace);
        }
        if let Some(at) = link.awaited.iter().position(|(awaited, _)| *awaited == xid) {
            let (_, fault) = link.awaited.remove(at);
            return self.strike(id, fault);
        }
        self.records.reply_delivered(link.session, xid);
        None
    }

    fn strike(&mut self, id: u64, fault: Fault) -> Option<Verdict> {
        self.links.get_mut(&id)?.broken = true;
        self.set_cut(Some(fault.then));
        fault.trap.spring();
        Some(Verdict::Lost)
    }
}
