//! What only the leader does: decide writes, count acknowledgements, ping, and expire sessions.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::messages::{Answer, Forwarded, ToPeer, Transaction, Write};
use super::{Effect, Member, Model, Pipe, Tree};
use crate::session::{Fault, Op};
use crate::sim::journal::note_trouble;
use crate::sim::machine::{now, since_1970, trace};

/// The session of changes that no client has asked for.
const SERVER: i64 = -1;
pub(super) const OPERATOR: i64 = -2;

pub(super) struct Office {
    /// The tree as it will be once all that is proposed is committed.
    proposed: Tree,
    /// Proposals, each with the syncs that wait for it.
    outstanding: VecDeque<(Arc<Transaction>, Vec<Forwarded>)>,
    pub(super) followers: BTreeMap<Member, Follower>,
    /// The last proposal that each member has logged.
    logged: BTreeMap<Member, i64>,
    sessions: BTreeMap<i64, Tracked>,
    /// Writes are decided on a thread of their own, so a handshake can overtake them.
    arrivals: Pipe<Forwarded>,
    tick: Duration,
}

pub(super) struct Follower {
    pub(super) heard: Duration,
}

struct Tracked {
    expires: Duration,
    /// The member that it was last attached to, if this leader knows.
    owner: Option<Member>,
}

impl Office {
    /// Every session's timer starts afresh.
    pub(super) fn new(tree: Tree, tick: Duration) -> Self {
        let (outstanding, followers, logged, sessions, arrivals) = Default::default();
        let mut office = Self { proposed: tree, outstanding, followers, logged, sessions, arrivals, tick };
        for (&session, &timeout) in &office.proposed.sessions {
            office.sessions.insert(session, Tracked { expires: expiry(timeout, tick), owner: None });
        }
        office
    }

    /// Takes on a follower, and returns the proposals that it has to log.
    pub(super) fn admit(&mut self, member: Member) -> VecDeque<Arc<Transaction>> {
        self.followers.insert(member, Follower { heard: now() });
        self.outstanding.iter().map(|(transaction, _)| transaction.clone()).collect()
    }

    /// The zxid and the time of its next proposal.
    fn begin(&mut self) -> (i64, i64) {
        self.proposed.time = since_1970().as_millis() as i64;
        (self.proposed.zxid + 1, self.proposed.time)
    }

    /// Applies `ops` to the proposed tree, all or none. The error has the step that failed.
    fn run(
        &mut self,
        ops: &[Op],
        session: i64,
        zxid: i64,
    ) -> Result<(Vec<Effect>, crate::session::Written), (usize, Fault)> {
        let mut undos = Vec::new();
        let (mut effects, mut written) = (Vec::new(), crate::session::Written::default());
        for (step, op) in ops.iter().enumerate() {
            let effect = self.proposed.check(op, session).map_err(|fault| {
                undos.drain(..).rev().for_each(|undo| self.proposed.undo(undo));
                (step, fault)
            })?;
            if let Some(effect) = effect {
                undos.push(self.proposed.undo_of(&effect));
                self.proposed.apply(&effect, zxid);
                match &effect {
                    Effect::SetData(path, _) => written.stats.push(self.proposed.nodes[path].stat),
                    Effect::Create { path, .. } => written.names.push(super::split(path).1.into()),
                    _ => {}
                }
                effects.push(effect);
            }
        }
        Ok((effects, written))
    }

    fn apply(&mut self, effects: Vec<Effect>, zxid: i64) -> Vec<Effect> {
        for effect in &effects {
            self.proposed.apply(effect, zxid);
            match effect {
                Effect::OpenSession(session, timeout) => {
                    self.sessions.insert(*session, Tracked { expires: expiry(*timeout, self.tick), owner: None })
                }
                Effect::CloseSession(session) => self.sessions.remove(session),
                _ => None,
            };
        }
        effects
    }

    /// The effects of a write, and its answer.
    fn decide(&mut self, from: Member, session: i64, write: Write, zxid: i64) -> (Vec<Effect>, Result<Answer, Fault>) {
        // A write is checked against the session, but does not renew it.
        let owner = self.sessions.get_mut(&session).map(|tracked| *tracked.owner.get_or_insert(from));
        match write {
            Write::Open(timeout) => {
                let effects = self.apply(vec![Effect::OpenSession(session, timeout)], zxid);
                self.sessions.entry(session).and_modify(|tracked| tracked.owner = Some(from));
                (effects, Ok(Answer::Done))
            }
            Write::Close => (self.apply(self.proposed.end_of(session), zxid), Ok(Answer::Done)),
            Write::Multi(_) if owner.is_none() => (Vec::new(), Ok(Answer::Multi(Err((0, Fault::Unknown))))),
            _ if owner != Some(from) => (Vec::new(), Err(Fault::Unknown)),
            Write::Multi(ops) => match self.run(&ops, session, zxid) {
                Ok((effects, written)) => (effects, Ok(Answer::Multi(Ok(written)))),
                Err(failure) => (Vec::new(), Ok(Answer::Multi(Err(failure)))),
            },
            Write::Single(op) => match self.run(&[op], session, zxid) {
                Ok((effects, _)) => {
                    let created =
                        if let [Effect::Create { path, .. }] = &effects[..] { Some(path.clone()) } else { None };
                    (effects, Ok(created.map_or(Answer::Done, |path| Answer::Created(path, zxid))))
                }
                Err((_, fault)) => (Vec::new(), Err(fault)),
            },
        }
    }
}

impl Tree {
    /// The effects of closing a session.
    pub fn end_of(&self, session: i64) -> Vec<Effect> {
        self.ephemerals_of(session)
            .map(|path| Effect::Delete(path.clone()))
            .chain([Effect::CloseSession(session)])
            .collect()
    }
}

/// Sessions expire at the first tick after their timeout.
fn expiry(timeout: Duration, tick: Duration) -> Duration {
    tick * ((now() + timeout).as_nanos() / tick.as_nanos() + 1) as u32
}

impl Model {
    fn office(&mut self, leader: Member) -> &mut Office {
        self.servers[leader].office.as_mut().expect("it leads")
    }

    /// What a leader does every half tick.
    pub(super) fn lead(&mut self, leader: Member) {
        let (limit, quorum) = (self.settings.sync_limit, self.quorum());
        let office = self.office(leader);
        office.followers.retain(|_, follower| now() <= follower.heard + limit);
        if office.followers.len() + 1 < quorum {
            return self.look(leader);
        }
        let expired =
            Vec::from_iter(office.sessions.iter().filter(|(_, tracked)| tracked.expires <= now()).map(|(id, _)| *id));
        self.broadcast(leader, || ToPeer::Ping);
        for session in expired {
            trace!("server {leader} expires session {session}");
            if let Some((_, uplink)) = self.sessions_by_uplink.range((session, 0)..(session + 1, 0)).next()
                && self.leader() == Some(leader)
            {
                note_trouble(|| format!("the servers expire a session of {}", self.uplinks[*uplink].users()));
            }
            self.change(leader, SERVER, |tree| tree.end_of(session));
        }
        if self.settings.reaps_containers && fastrand::u8(..4) == 0 {
            self.change(leader, SERVER, |tree| {
                let empty = tree
                    .nodes
                    .iter()
                    .filter(|(_, node)| node.container && node.counter > 0 && node.children.is_empty());
                empty.map(|(path, _)| Effect::Delete(path.clone())).collect()
            });
        }
    }

    fn broadcast(&mut self, leader: Member, message: impl Fn() -> ToPeer) {
        for follower in Vec::from_iter(self.office(leader).followers.keys().copied()) {
            self.send_peer(leader, follower, message());
        }
    }

    /// Restarts a session's timer. False if it has ended.
    pub(super) fn touch(&mut self, leader: Member, session: i64) -> bool {
        let Office { sessions, proposed, tick, .. } = self.office(leader);
        sessions.get_mut(&session).map(|tracked| tracked.expires = expiry(proposed.sessions[&session], *tick)).is_some()
    }

    /// Moves a session to `member`. False if it has ended.
    pub(super) fn revalidate(&mut self, leader: Member, session: i64, member: Member) -> bool {
        self.office(leader).sessions.entry(session).and_modify(|tracked| tracked.owner = Some(member));
        self.touch(leader, session)
    }

    pub(super) fn submit(&mut self, leader: Member, request: Forwarded) {
        let delay = self.latency() / 4;
        self.office(leader).arrivals.send(request, delay, move |model| model.decide_arrivals(leader));
    }

    pub(super) fn decide_arrivals(&mut self, leader: Member) {
        while self.servers[leader].is_running()
            && let Some(office) = &mut self.servers[leader].office
            && let Some(mut request) = office.arrivals.receive()
        {
            let Forwarded { from, session, xid, .. } = request;
            match (request.write.take(), office.outstanding.back_mut()) {
                (None, Some((_, syncs))) => syncs.push(request),
                (None, None) => self.answer_sync(leader, &request),
                (Some(write), _) => {
                    let (zxid, time) = office.begin();
                    let (effects, answer) = office.decide(from, session, write, zxid);
                    self.propose(leader, Transaction { zxid, time, session, xid, effects, answer });
                }
            }
        }
    }

    fn answer_sync(&mut self, leader: Member, sync: &Forwarded) {
        if self.office(leader).followers.contains_key(&sync.from) {
            self.send_peer(leader, sync.from, ToPeer::Synced(sync.session, sync.xid));
        }
    }

    /// Has the newest leader make the changes that `choose` picks, with no check. False if there are none.
    pub fn operate(&mut self, choose: impl FnOnce(&Tree) -> Vec<Effect>) -> bool {
        let leader = self.leader().filter(|leader| self.servers[*leader].is_running());
        leader.is_some_and(|leader| self.change(leader, OPERATOR, choose))
    }

    /// The zxid that the newest leader has last proposed, if it is running.
    pub(crate) fn last_proposal(&self) -> Option<i64> {
        let leader = Some(&self.servers[self.leader()?]).filter(|leader| leader.is_running())?;
        Some(leader.office.as_ref()?.proposed.zxid)
    }

    fn change(&mut self, leader: Member, session: i64, choose: impl FnOnce(&Tree) -> Vec<Effect>) -> bool {
        let office = self.office(leader);
        let (zxid, time) = office.begin();
        let effects = office.apply(choose(&office.proposed), zxid);
        let any = !effects.is_empty();
        if any {
            self.propose(leader, Transaction { zxid, time, session, xid: 0, effects, answer: Ok(Answer::Done) });
        }
        any
    }

    fn propose(&mut self, leader: Member, transaction: Transaction) {
        let (office, transaction) = (self.office(leader), Arc::new(transaction));
        office.proposed.zxid = transaction.zxid;
        office.outstanding.push_back((transaction.clone(), Vec::new()));
        self.broadcast(leader, || ToPeer::Propose(transaction.clone()));
        self.servers[leader].unlogged.push_back(transaction);
        self.flush(leader);
    }

    pub(super) fn count_ack(&mut self, leader: Member, member: Member, zxid: i64) {
        let quorum = self.quorum();
        self.office(leader).logged.insert(member, zxid);
        loop {
            let office = self.office(leader);
            let acks = |zxid| office.logged.values().filter(|logged| **logged >= zxid).count();
            if office.outstanding.front().is_none_or(|(first, _)| acks(first.zxid) < quorum) {
                return;
            }
            let syncs = office.outstanding.pop_front().map(|(_, syncs)| syncs).unwrap_or_default();
            self.broadcast(leader, || ToPeer::Commit);
            self.commit_next(leader);
            syncs.iter().for_each(|sync| self.answer_sync(leader, sync));
        }
    }
}
