//! What every member does for its own clients: handshakes, reads, watches, and answering their writes.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::leader::{OPERATOR, Office};
use super::messages::{Answer, Forwarded, Request, Scope, ToClient, ToPeer, ToServer, Transaction, Watched, Write};
use super::quorum::DiskSync;
use super::{Cause, Effect, Member, Model, ON_COMMIT, SocketId, Tree, split};
use crate::session::connection::{Depth, Event, Happened};
use crate::session::{Change, Fault, Op};
use crate::sim::machine::trace;

#[derive(Default)]
pub struct Server {
    pub tree: Tree,
    /// Itself if it leads, and `None` while it serves nobody.
    pub(super) leader: Option<Member>,
    pub(super) office: Option<Office>,
    pub(super) epoch: i64,
    /// How often it has given up its role.
    pub(super) incarnation: u64,
    /// When it last heard from a peer.
    pub(super) heard: Duration,
    /// Proposals that are on its disk, and those that are not yet.
    pub(super) logged: VecDeque<Arc<Transaction>>,
    pub(super) unlogged: VecDeque<Arc<Transaction>>,
    pub(super) syncing: Option<DiskSync>,
    /// A proposal that it has logged, but not yet acknowledged.
    pub(super) unreported: Option<i64>,
    /// The sessions that it has heard from since the leader's last ping.
    pub(super) touched: BTreeSet<i64>,
    /// For each session, a request that waits for its commit, and all that came after it.
    pub(super) waiting: BTreeMap<i64, VecDeque<Waiting>>,
    /// Its open connections, with their sessions.
    sockets: BTreeMap<SocketId, i64>,
    pub(super) watches: BTreeMap<Watched, BTreeSet<SocketId>>,

    // The faults that it suffers now.
    pub kills: usize,
    pub(super) pauses: usize,
    pub slow_disk: Vec<Duration>,
}

pub(super) struct Waiting {
    socket: SocketId,
    xid: u32,
    /// `None` if it was throttled.
    request: Option<Request>,
    needs_commit: bool,
}

impl Server {
    /// The path of each watch that a client has set here.
    pub fn watched(&self) -> impl Iterator<Item = &str> {
        self.watches.keys().map(|(path, _)| path.as_str())
    }

    /// The same without the watches on children.
    pub(crate) fn watched_nodes(&self) -> impl Iterator<Item = &str> {
        self.watches.keys().filter(|(_, scope)| *scope != Scope::Children).map(|(path, _)| path.as_str())
    }

    pub(crate) fn watch_count(&self) -> usize {
        self.watches.values().map(BTreeSet::len).sum()
    }

    pub(super) fn is_running(&self) -> bool {
        self.kills == 0 && self.pauses == 0
    }
}

impl Model {
    pub(super) fn hear_client(&mut self, member: Member, socket: SocketId, message: ToServer) {
        let server = &self.servers[member];
        match (message, server.leader, server.sockets.get(&socket).copied()) {
            (ToServer::Connect(session, timeout), Some(leader), _) => {
                self.connect(member, leader, socket, session, timeout)
            }
            (ToServer::Request(xid, request), Some(leader), Some(session)) => {
                match leader == member {
                    true => _ = self.touch(leader, session),
                    false => _ = self.servers[member].touched.insert(session),
                }
                // A leader answers its own clients' syncs by itself, even if it is cut off.
                let needs_commit =
                    matches!(request, Request::Write(_)) || matches!(request, Request::Sync) && leader != member;
                let request = Some(request).filter(|request| !self.throttles(socket, request));
                self.enqueue(
                    member,
                    session,
                    Waiting { socket, xid, needs_commit: needs_commit && request.is_some(), request },
                );
            }
            _ => self.hang_up_on(member, socket),
        }
    }

    fn connect(&mut self, member: Member, leader: Member, socket: SocketId, session: Option<i64>, timeout: Duration) {
        let Some(session) = session else {
            self.sessions_opened += 1;
            self.servers[member].sockets.insert(socket, self.sessions_opened);
            let request = Some(Request::Write(Write::Open(timeout)));
            return self.enqueue(member, self.sessions_opened, Waiting { socket, xid: 0, request, needs_commit: true });
        };
        self.hang_up_on_session(member, session);
        self.servers[member].sockets.insert(socket, session);
        if leader == member {
            let valid = self.revalidate(leader, session, member);
            self.finish_handshake(socket, valid.then_some(session));
        } else {
            self.send_peer(member, leader, ToPeer::Revalidate(socket, session));
        }
    }

    pub(super) fn finish_handshake(&mut self, socket: SocketId, session: Option<i64>) {
        self.sessions_by_uplink.extend(session.zip(self.sockets.get(socket).map(|socket| socket.client)));
        self.send_to_client(socket, ToClient::Connected(session));
    }

    fn enqueue(&mut self, member: Member, session: i64, waiting: Waiting) {
        if waiting.needs_commit {
            let write = if let Some(Request::Write(write)) = &waiting.request { Some(write.clone()) } else { None };
            self.forward(Forwarded { from: member, session, xid: waiting.xid, write });
        }
        self.servers[member].waiting.entry(session).or_default().push_back(waiting);
        self.answer_reads(member, session);
    }

    /// Answers a session's requests up to the next that waits for a commit.
    fn answer_reads(&mut self, member: Member, session: i64) {
        while let Some(queue) = self.servers[member].waiting.get_mut(&session) {
            if queue.front().is_some_and(|first| first.needs_commit) {
                return;
            }
            let Some(Waiting { socket, xid, request, .. }) = queue.pop_front() else {
                return drop(self.servers[member].waiting.remove(&session));
            };
            let answer = request.ok_or(Fault::Throttled).and_then(|request| self.read(member, socket, request));
            self.send_to_client(socket, ToClient::Reply(xid, answer));
        }
    }

    fn read(&mut self, member: Member, socket: SocketId, request: Request) -> Result<Answer, Fault> {
        let Server { tree, watches, sockets, .. } = &mut self.servers[member];
        let answer = match &request {
            Request::Stat { path, .. } => match tree.readable(path) {
                Err(Fault::NoAuth) if self.settings.guarded_exists => return Err(Fault::NoAuth),
                _ => Answer::Stat(tree.nodes.get(path).map(|node| node.stat)),
            },
            Request::Data { path, .. } => Answer::Data(tree.contents(path)?),
            Request::DataOfEach(paths) => Answer::DataOfEach(paths.iter().map(|path| tree.contents(path)).collect()),
            Request::Children { path, .. } => {
                let node = tree.readable(path)?;
                Answer::Children(node.children.iter().cloned().collect(), node.stat)
            }
            Request::ChildrenOfEach(paths) => {
                let list = |path: &String| Ok(tree.readable(path)?.children.iter().cloned().collect());
                Answer::ChildrenOfEach(paths.iter().map(list).collect())
            }
            Request::Acl(path) => Answer::Acl(tree.acl(path)?),
            Request::Ephemerals(prefix) => {
                let ours = sockets.get(&socket).into_iter().flat_map(|session| tree.ephemerals_of(*session));
                Answer::Ephemerals(ours.filter(|path| path.starts_with(prefix)).cloned().collect())
            }
            Request::Unwatch(watched) => {
                if watches.get_mut(watched).is_some_and(|sockets| sockets.remove(&socket) && sockets.is_empty()) {
                    watches.remove(watched);
                }
                Answer::Done
            }
            Request::Ping | Request::Sync | Request::Write(_) | Request::Watch(..) => Answer::Done,
        };
        if let Some((path, scope)) =
            if let Request::Unwatch(watched) = &request { Some(watched.clone()) } else { request.watched() }
        {
            // Before 3.9, a server would mix the two up.
            for other in Scope::ALL.into_iter().filter(|other| *other != scope && scope.max(*other) > Scope::Children) {
                let clash = watches.get(&(path.clone(), other)).is_some_and(|sockets| sockets.contains(&socket));
                assert!(!clash, "#{socket} sent {request:?} while it had a watch of scope {other:?} there");
            }
        }
        if let Some(watched) = request.watched().filter(|_| sockets.contains_key(&socket)) {
            watches.entry(watched).or_default().insert(socket);
        }
        Ok(answer)
    }

    /// Applies the oldest proposal, fires its watches, and answers whoever waits for it.
    pub(super) fn commit_next(&mut self, member: Member) {
        let server = &mut self.servers[member];
        let transaction = server.logged.pop_front().or_else(|| server.unlogged.pop_front()).expect("it was proposed");
        let Transaction { zxid, time, session, xid, ref effects, ref answer } = *transaction;
        server.tree.time = time;
        let first = zxid > self.committed;
        self.committed = self.committed.max(zxid);
        for effect in effects {
            if first {
                trace!("commit {}.{}: {}", zxid >> 32, zxid as u32, describe(effect));
                let (tree, cause) = (&self.servers[member].tree, Cause { zxid, by_operator: session == OPERATOR });
                ON_COMMIT.with_borrow_mut(|witness| witness.as_mut().map(|witness| witness(effect, tree, cause)));
            }
            self.apply_and_fire(member, effect, zxid);
        }
        self.servers[member].tree.zxid = zxid;
        self.match_commit(member, session, xid, answer);
        if let Some(Effect::CloseSession(session)) = effects.last() {
            self.sessions_by_uplink.retain(|(other, _)| other != session);
            self.hang_up_on_session(member, *session);
        }
    }

    fn apply_and_fire(&mut self, member: Member, effect: &Effect, zxid: i64) {
        let tree = &mut self.servers[member].tree;
        let (path, change) = match effect {
            Effect::Create { path, .. } | Effect::SetData(path, _) => (path, Change::Changed),
            Effect::Delete(path) => (path, Change::Gone),
            _ => return tree.apply(effect, zxid),
        };
        let (parent, was_readable) = (split(path).0, tree.readable(path).is_ok());
        tree.apply(effect, zxid);
        let (readable, parent_readable) = (was_readable || tree.readable(path).is_ok(), tree.readable(parent).is_ok());
        let happened = if let Effect::SetData(..) = effect { Happened::Rewritten } else { Happened::CreatedOrDeleted };
        self.fire(member, (path.clone(), Scope::Node), change, readable);
        self.fire_standing(member, (path, Depth::Node), (path, happened), readable);
        for root in std::iter::successors(Some(&**path), |path| (*path != "/").then(|| split(path).0)) {
            self.fire_standing(member, (root, Depth::Tree), (path, happened), readable);
        }
        if change == Change::Gone {
            self.fire(member, (path.clone(), Scope::Children), change, readable);
        }
        if happened == Happened::CreatedOrDeleted {
            self.fire(member, (parent.into(), Scope::Children), Change::Changed, parent_readable);
            self.fire_standing(member, (parent, Depth::Node), (parent, Happened::ChildCameOrWent), parent_readable);
        }
    }

    fn fire_standing(&mut self, member: Member, (root, depth): (&str, Depth), event: (&str, Happened), readable: bool) {
        let watched = (root.to_owned(), Scope::Standing(depth));
        for socket in self.servers[member].watches.get(&watched).cloned().unwrap_or_default() {
            if readable || !self.settings.guarded_events {
                self.send_to_client(socket, ToClient::StandingEvent(watched.clone(), Event(event.0.into(), event.1)));
            }
        }
    }

    /// An event that is withheld still uses its watch up.
    fn fire(&mut self, member: Member, watched: Watched, change: Change, readable: bool) {
        for socket in self.servers[member].watches.remove(&watched).unwrap_or_default() {
            if readable || !self.settings.guarded_events {
                self.send_to_client(socket, ToClient::Event(watched.clone(), change));
            }
        }
    }

    /// Gives `answer` to the session's first waiting request if that has this xid, whichever connection it came on.
    pub(super) fn match_commit(&mut self, member: Member, session: i64, xid: u32, answer: &Result<Answer, Fault>) {
        let queue = self.servers[member].waiting.get_mut(&session);
        let Some(queue) = queue.filter(|queue| queue.front().is_some_and(|first| first.xid == xid)) else { return };
        let Some(Waiting { socket, request: Some(request), .. }) = queue.pop_front() else { return };
        // The server builds its reply for the kind of request that waits.
        let reply = match (&request, answer.clone()) {
            (_, Err(fault)) => Err(fault),
            (Request::Write(Write::Multi(_)), Ok(answer @ Answer::Multi(_))) => Ok(answer),
            (Request::Write(Write::Multi(_)), Ok(_)) => {
                Err(Fault::Other("the server failed to process the request".into()))
            }
            (Request::Write(Write::Single(Op::Create { .. })), answer) => answer,
            (_, Ok(_)) => Ok(Answer::Done),
        };
        match (request, reply) {
            (Request::Write(Write::Open(_)), _) => self.finish_handshake(socket, Some(session)),
            (_, Err(Fault::Unknown)) => self.hang_up_on(member, socket),
            (_, reply) => self.send_to_client(socket, ToClient::Reply(xid, reply)),
        }
        self.answer_reads(member, session);
    }

    pub(super) fn hang_up_on(&mut self, member: Member, socket: SocketId) {
        let server = &mut self.servers[member];
        if server.sockets.remove(&socket).is_some() {
            server.watches.retain(|_, sockets| !sockets.remove(&socket) || !sockets.is_empty());
        }
        self.send_to_client(socket, ToClient::HangUp);
    }

    pub(super) fn hang_up_on_session(&mut self, member: Member, session: i64) {
        let sockets = self.servers[member].sockets.iter().filter(|(_, other)| **other == session);
        Vec::from_iter(sockets.map(|(socket, _)| *socket))
            .into_iter()
            .for_each(|socket| self.hang_up_on(member, socket));
    }

    pub(super) fn hang_up_on_all(&mut self, member: Member) {
        Vec::from_iter(self.servers[member].sockets.keys().copied())
            .into_iter()
            .for_each(|socket| self.hang_up_on(member, socket));
    }
}

fn describe(effect: &Effect) -> String {
    match effect {
        Effect::Create { path, owner, .. } => format!("create {path} for session {owner}"),
        Effect::SetData(path, data) => format!("set {path} to {:?}", String::from_utf8_lossy(data)),
        other => format!("{other:?}"),
    }
}
