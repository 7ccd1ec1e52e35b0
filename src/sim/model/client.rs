//! The links between the clients and the servers, their faults, and what the real client keeps for each connection.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, mpsc, oneshot};

use super::messages::{Answer, Request, ToClient, ToServer, Watched, Write};
use super::{Member, Model, Pipe, ProxyFaults, SocketId};
use crate::session::connection::Event;
use crate::session::{Change, Fault, Mode, Op};
use crate::sim::Cut;
use crate::sim::journal::note_trouble;
use crate::sim::machine::trace;

/// The faults that one client's links suffer now, and what it has sent.
#[derive(Default)]
pub struct Uplink {
    /// Nothing passes.
    pub silences: usize,
    /// Nothing comes back.
    pub held_replies: usize,
    /// New connections fail.
    pub refusals: usize,
    /// Round trips, of which the longest counts.
    pub delays: Vec<Duration>,
    /// Shares of requests that the servers throttle, of which the greatest counts.
    pub throttles: Vec<f64>,
    pub trap: Option<Trap>,
    /// The servers hang up on a create with more data than this.
    pub longest_data: Option<usize>,
    /// Its next handshake loses the id of the session that it asks for.
    pub blanks_session: bool,
    pub requests: usize,
    /// Those of the requests that only use up an xid.
    pub skips: usize,
    pub connections: usize,
    /// The member that it last connected to.
    server: Member,
    /// How many ephemeral nodes it has asked for, by the first two names of their paths.
    pub creates: BTreeMap<String, usize>,

    /// The name and the session timeout of each locker that uses it.
    pub(crate) lockers: Vec<(String, Duration)>,
    pub(super) by_test: ProxyFaults,
    /// Whether it was a proxy's, and that has been dropped.
    pub(crate) is_dropped: bool,
}

impl Uplink {
    /// Its lockers, in words.
    pub(crate) fn users(&self) -> String {
        let names = Vec::from_iter(self.lockers.iter().map(|(name, _)| name.as_str()));
        if names.is_empty() { "no open locker".into() } else { names.join(" and ") }
    }

    fn is_silent(&self) -> bool {
        self.silences > 0 || self.by_test.cut == Some(Cut::Silence)
    }

    fn passes_replies(&self) -> bool {
        !self.is_silent() && self.held_replies == 0 && !self.by_test.holds_replies
    }

    fn refuses(&self) -> bool {
        self.refusals > 0 || self.is_dropped || matches!(self.by_test.cut, Some(Cut::Close | Cut::Reset))
    }
}

/// Breaks the connection at the next write that is no heartbeat.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trap {
    LoseRequest,
    LoseReply,
}

#[derive(Default)]
pub(super) struct Socket {
    pub(super) client: usize,
    member: Member,
    to_server: Pipe<ToServer>,
    to_client: Pipe<ToClient>,
    /// Whether the client still has it open, and whether the server does.
    pub(super) open: bool,
    served: bool,
    ended: Arc<Notify>,
    connected: Option<oneshot::Sender<Option<i64>>>,
    pub(super) xid: u32,
    /// As the real client does, it removes watches with requests of its own, and tells only a bound on those.
    pub(super) seen: u32,
    pub(super) unseen: u32,
    pending: BTreeMap<u32, Pending>,
    listeners: BTreeMap<Watched, Vec<oneshot::Sender<Change>>>,
    pub(super) standing: BTreeMap<Watched, mpsc::UnboundedSender<Event>>,
}

/// All sockets, by id. An outage brings thousands of handshakes that fail, so theirs can be forgotten. Those then read as closed.
#[derive(Default)]
pub(super) struct Sockets {
    by_id: Vec<Option<Box<Socket>>>,
    closed: Socket,
}

impl Sockets {
    pub(super) fn get(&self, id: SocketId) -> Option<&Socket> {
        self.by_id[id].as_deref()
    }
}

impl Index<SocketId> for Sockets {
    type Output = Socket;

    fn index(&self, id: SocketId) -> &Socket {
        self.get(id).unwrap_or(&self.closed)
    }
}

impl IndexMut<SocketId> for Sockets {
    fn index_mut(&mut self, id: SocketId) -> &mut Socket {
        self.by_id[id].as_deref_mut().unwrap_or(&mut self.closed)
    }
}

pub(super) struct Pending {
    pub(super) reply: oneshot::Sender<Result<Answer, Fault>>,
    pub(super) listener: Option<(Watched, oneshot::Sender<Change>)>,
}

impl Model {
    pub(super) fn link_delay(&self, client: usize) -> Duration {
        let Uplink { delays, by_test, .. } = &self.uplinks[client];
        delays.iter().chain([&by_test.round_trip]).map(|trip| *trip / 2).fold(self.latency(), Duration::max)
    }

    /// Starts a handshake. Returns the socket, the signal of its end, and the server's answer.
    pub(super) fn open_socket(
        &mut self,
        client: usize,
        member: Member,
        session: Option<i64>,
        timeout: Duration,
    ) -> (SocketId, Arc<Notify>, oneshot::Receiver<Option<i64>>) {
        let (id, (connected, accepted)) = (self.sockets.by_id.len(), oneshot::channel());
        self.sockets.by_id.push(Some(Box::new(Socket {
            client,
            member,
            open: true,
            served: true,
            connected: Some(connected),
            ..Socket::default()
        })));
        self.live_sockets.push(id);
        self.uplinks[client].server = member;
        trace!("client {client} #{id} connects to server {member} with session {session:?}");
        let session = session.filter(|_| !std::mem::take(&mut self.uplinks[client].blanks_session));
        match self.uplinks[client].refuses() {
            false => self.send_to_server(id, ToServer::Connect(session, timeout)),
            true => self.hang_up(id),
        }
        (id, self.sockets[id].ended.clone(), accepted)
    }

    /// Delivers what has been held back on any client's link.
    pub(super) fn catch_up_sockets(&mut self) {
        for id in self.live_sockets.clone() {
            self.deliver_to_server(id);
            self.deliver_to_client(id);
        }
        self.live_sockets.retain(|id| {
            let Socket { open, ref to_server, xid, .. } = self.sockets[*id];
            let is_live = open || !to_server.0.is_empty();
            self.sockets.by_id[*id].take_if(|_| !is_live && xid == 0);
            is_live
        });
    }

    /// Has the requests vanish that wait on connections which a client has given up.
    pub(super) fn lose_what_was_left_behind(&mut self, client: usize) {
        for id in &self.live_sockets {
            if let Socket { client: theirs, open: false, to_server, .. } = &mut self.sockets[*id]
                && *theirs == client
            {
                to_server.0.retain(|(_, message)| matches!(message, ToServer::HangUp));
            }
        }
    }

    fn send_to_server(&mut self, id: SocketId, message: ToServer) {
        let delay = self.link_delay(self.sockets[id].client);
        self.sockets[id].to_server.send(message, delay, move |model| model.deliver_to_server(id));
    }

    pub(super) fn send_to_client(&mut self, id: SocketId, message: ToClient) {
        let (delay, socket) = (self.link_delay(self.sockets[id].client), &mut self.sockets[id]);
        let served = socket.served;
        socket.served &= !matches!(message, ToClient::HangUp);
        if served && socket.open {
            socket.to_client.send(message, delay, move |model| model.deliver_to_client(id));
        }
    }

    pub(super) fn deliver_to_server(&mut self, id: SocketId) {
        let Socket { client, member, .. } = self.sockets[id];
        while !self.uplinks[client].is_silent()
            && self.servers[member].pauses == 0
            && let Some(message) = self.sockets[id].to_server.receive()
        {
            if self.sockets[id].served {
                self.hear_client(member, id, message);
            }
        }
    }

    pub(super) fn deliver_to_client(&mut self, id: SocketId) {
        let client = self.sockets[id].client;
        while self.uplinks[client].passes_replies()
            && let Some(message) = self.sockets[id].to_client.receive()
        {
            let socket = &mut self.sockets[id];
            match message {
                ToClient::Connected(session) => drop(socket.connected.take().map(|sender| sender.send(session))),
                ToClient::Reply(xid, answer) => {
                    trace!("client {client} #{id}.{xid} <- {}", brief(&answer));
                    let Some(Pending { reply, listener }) = socket.pending.remove(&xid) else { continue };
                    let armed = answer.is_ok();
                    let _ = reply.send(answer);
                    if let Some((watched, listener)) = listener {
                        if armed {
                            socket.listeners.entry(watched.clone()).or_default().push(listener);
                        }
                        self.remove_if_unheard(id, watched);
                    }
                }
                ToClient::Event(watched, change) => {
                    trace!("client {client} #{id} hears {change:?} of {}", watched.0);
                    socket
                        .listeners
                        .remove(&watched)
                        .into_iter()
                        .flatten()
                        .for_each(|listener| _ = listener.send(change));
                }
                ToClient::StandingEvent(watched, event) => {
                    trace!("client {client} #{id} hears {event:?}");
                    if let Some(listener) = socket.standing.get(&watched) {
                        let _ = listener.send(event);
                        continue;
                    }
                    // The real client sends a removal for it, and may use freed memory if that has to wait.
                    let mut asked = socket.pending.values().flat_map(|pending| &pending.listener);
                    assert!(
                        !asked.any(|((path, _), _)| *path == event.0),
                        "nobody hears {event:?}, and a watch is asked for there"
                    );
                    (socket.xid, socket.unseen) = (socket.xid + 1, socket.unseen + 1);
                }
                ToClient::HangUp => self.hang_up(id),
            }
        }
    }

    /// Removes a watch from the server once nobody listens to it.
    pub(super) fn remove_if_unheard(&mut self, id: SocketId, watched: Watched) {
        let socket = &mut self.sockets[id];
        let asked = socket
            .pending
            .values()
            .any(|pending| pending.listener.as_ref().is_some_and(|(other, _)| *other == watched));
        if !asked && socket.listeners.get(&watched).is_some_and(|all| all.iter().all(oneshot::Sender::is_closed)) {
            socket.listeners.remove(&watched);
            socket.xid += 1;
            let xid = socket.xid;
            self.send_to_server(id, ToServer::Request(xid, Request::Unwatch(watched)));
        }
    }

    /// The client's end closes. What it has sent still arrives.
    pub(super) fn hang_up(&mut self, id: SocketId) {
        let socket = &mut self.sockets[id];
        if std::mem::take(&mut socket.open) {
            trace!("client {} #{id} ends", socket.client);
            (socket.connected, socket.pending, socket.listeners, socket.to_client) = Default::default();
            socket.standing.clear();
            socket.ended.notify_waiters();
            self.send_to_server(id, ToServer::HangUp);
        }
    }

    /// Ends a client's connections. With `lose`, what is on its way to the servers is lost.
    pub fn break_links(&mut self, client: usize, lose: bool) {
        for id in self.live_sockets.clone() {
            if self.sockets[id].client == client && self.sockets[id].open {
                self.sockets[id].to_server.0.retain(|_| !lose);
                self.hang_up(id);
            }
        }
    }

    /// The member that a client last connected to.
    pub fn server_of(&self, client: usize) -> Member {
        self.uplinks[client].server
    }

    pub(super) fn throttles(&self, id: SocketId, request: &Request) -> bool {
        let uplink = &self.uplinks[self.sockets[id].client];
        let share = uplink.throttles.iter().copied().fold(uplink.by_test.throttled_share, f64::max);
        share > 0.0
            && !matches!(request, Request::Ping | Request::Unwatch(_) | Request::Write(Write::Close))
            && fastrand::f64() < share
    }

    pub(super) fn request(&mut self, id: SocketId, request: Request, pending: Pending) {
        let socket = &mut self.sockets[id];
        if !socket.open {
            return;
        }
        let numbered = !matches!(request, Request::Ping);
        (socket.xid, socket.seen) = (socket.xid + u32::from(numbered), socket.seen + u32::from(numbered));
        let (xid, uplink) = (if numbered { socket.xid } else { 0 }, &mut self.uplinks[socket.client]);
        trace!("client {} #{id}.{xid} -> {}", socket.client, brief(&request));
        socket.pending.insert(xid, pending);
        uplink.requests += 1;
        uplink.skips += usize::from(matches!(&request, Request::Stat { path, .. } if path == "/"));
        let ops = match &request {
            Request::Write(Write::Single(op)) => std::slice::from_ref(op),
            Request::Write(Write::Multi(ops)) => ops,
            _ => &[],
        };
        for op in ops.iter().filter(|op| matches!(op, Op::Create { mode: Mode::EphemeralSequential, .. })) {
            *uplink.creates.entry(Vec::from_iter(op.path().split('/').take(3)).join("/")).or_default() += 1;
        }
        let changes = match &request {
            Request::Write(Write::Multi(ops)) => !matches!(ops[..], [Op::Check { .. }]),
            request => matches!(request, Request::Write(_)),
        };
        let is_too_long =
            |op: &Op| matches!((op, uplink.longest_data), (Op::Create { data, .. }, Some(most)) if data.len() > most);
        let trap = ops.iter().any(is_too_long).then_some(Trap::LoseRequest).or(uplink.trap.take_if(|_| changes));
        if let Some(trap) = trap {
            let fate = if trap == Trap::LoseReply { "is sent, but its reply is lost" } else { "is lost" };
            note_trouble(|| format!("fault: a write of {} {fate}", uplink.users()));
        }
        if trap != Some(Trap::LoseRequest) {
            self.send_to_server(id, ToServer::Request(xid, request));
        }
        if trap.is_some() {
            self.hang_up(id);
        }
    }
}

fn brief(value: &impl std::fmt::Debug) -> String {
    let text = format!("{value:?}").replace('"', "");
    text.split([' ']).take_while(|word| !["data:", "czxid:"].contains(word)).collect::<Vec<_>>().join(" ")
}
