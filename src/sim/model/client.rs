//! A client's side of the model: zklock's [`Network`] and [`Connection`], and the faults of its links.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::sync::{Notify, mpsc, oneshot};

use super::messages::{Answer, Request, Scope, ToClient, ToServer, Watched, Write};
use super::{Member, Model, Pipe, SocketId, with};
use crate::session::connection::{
    Address, Connection, Depth, Event, Events, Network, Rejection, Reply, SessionKey, Watch,
};
use crate::session::{Acl, Change, Contents, Fault, Mode, Op, Stat, Written};
use crate::sim::machine::{sleep, trace};
use crate::time::local_timeout;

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
    /// Its next handshake loses the id of the session that it asks for.
    pub blanks_session: bool,
    pub requests: usize,
    /// Those of the requests that only use up an xid.
    pub skips: usize,
    pub connections: usize,
    /// How many ephemeral nodes it has asked for, by the first two names of their paths.
    pub creates: BTreeMap<String, usize>,
}

/// Breaks the connection at the next write that is no heartbeat.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trap {
    LoseRequest,
    LoseReply,
}

pub(super) struct Socket {
    client: usize,
    member: Member,
    to_server: Pipe<ToServer>,
    to_client: Pipe<ToClient>,
    /// Whether the client still has it open, and whether the server does.
    open: bool,
    served: bool,
    ended: Rc<Notify>,
    connected: Option<oneshot::Sender<Option<i64>>>,
    xid: u32,
    /// As the real client does, it removes watches with requests of its own, and tells only a bound on those.
    seen: u32,
    unseen: u32,
    pending: BTreeMap<u32, Pending>,
    listeners: BTreeMap<Watched, Vec<oneshot::Sender<Change>>>,
    standing: BTreeMap<Watched, mpsc::UnboundedSender<Event>>,
}

struct Pending {
    reply: oneshot::Sender<Result<Answer, Fault>>,
    listener: Option<(Watched, oneshot::Sender<Change>)>,
}

impl Model {
    fn link_delay(&self, client: usize) -> Duration {
        self.uplinks[client].delays.iter().map(|trip| *trip / 2).fold(self.latency(), Duration::max)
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
        while self.uplinks[client].silences == 0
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
        while self.uplinks[client].silences + self.uplinks[client].held_replies == 0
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
    fn remove_if_unheard(&mut self, id: SocketId, watched: Watched) {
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
    fn hang_up(&mut self, id: SocketId) {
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
        for id in 0..self.sockets.len() {
            if self.sockets[id].client == client && self.sockets[id].open {
                self.sockets[id].to_server.0.retain(|_| !lose);
                self.hang_up(id);
            }
        }
    }

    /// The member that a client last connected to.
    pub fn server_of(&self, client: usize) -> Member {
        self.sockets.iter().rev().find(|socket| socket.client == client).map_or(0, |socket| socket.member)
    }

    pub(super) fn throttles(&self, id: SocketId, request: &Request) -> bool {
        let share = self.uplinks[self.sockets[id].client].throttles.iter().copied().fold(0.0, f64::max);
        share > 0.0
            && !matches!(request, Request::Ping | Request::Unwatch(_) | Request::Write(Write::Close))
            && fastrand::f64() < share
    }

    fn request(&mut self, id: SocketId, request: Request, pending: Pending) {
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
        let trap = uplink.trap.take_if(|_| changes);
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

/// The network as one client sees it. A server's port is its index, plus one. Any higher port is that of a
/// load balancer, which picks a member at random.
pub(crate) struct Wires {
    pub(crate) client: usize,
    pub(crate) timeout: Duration,
}

impl Wires {
    async fn handshake(&self, member: Member, session: Option<i64>) -> Result<ModelConnection, Rejection> {
        let client = self.client;
        let delay = with(|model| {
            model.uplinks[client].connections += 1;
            model.link_delay(client) * 2 * model.settings.handshake_trips
        });
        sleep(delay).await;
        let ((connected, accepted), ended) = (oneshot::channel(), Rc::new(Notify::new()));
        let id = with(|model| {
            let ((to_server, to_client, xid, seen, unseen, pending, listeners, standing), id) =
                (Default::default(), model.sockets.len());
            let (connected, ended, open, served) = (Some(connected), ended.clone(), true, true);
            model.sockets.push(Socket {
                client,
                member,
                to_server,
                to_client,
                open,
                served,
                ended,
                connected,
                xid,
                seen,
                unseen,
                pending,
                listeners,
                standing,
            });
            trace!("client {client} #{id} connects to server {member} with session {session:?}");
            let session = session.filter(|_| !std::mem::take(&mut model.uplinks[client].blanks_session));
            match model.uplinks[client].refusals {
                0 => model.send_to_server(id, ToServer::Connect(session, self.timeout)),
                _ => model.hang_up(id),
            }
            id
        });
        let mut connection =
            ModelConnection { id, ended, key: SessionKey { id: 0, timeout: self.timeout, secret: Rc::new(()) } };
        // The real client waits this long for each answer, and ends its handshake with a ping.
        let (limit, unavailable) = (self.timeout * 3 / 5, || Rejection::Unavailable("it does not serve".into()));
        let accepted = local_timeout(limit, accepted).await.and_then(Result::ok).ok_or_else(unavailable)?;
        connection.key.id = accepted.ok_or(Rejection::SessionGone)?;
        local_timeout(limit, connection.ask(Request::Ping, Some)).await.and_then(Result::ok).ok_or_else(unavailable)?;
        Ok(connection)
    }
}

impl Network for Wires {
    fn resolve(&self, host: &str, port: u16) -> LocalBoxFuture<'_, Result<Vec<Address>, crate::error::Cause>> {
        std::future::ready(Ok(vec![Address { host: host.into(), port, ip: None }])).boxed_local()
    }

    fn connect(
        &self,
        address: Address,
        session: Option<SessionKey>,
    ) -> LocalBoxFuture<'_, Result<Box<dyn Connection>, Rejection>> {
        let members = with(|model| model.servers.len());
        let member = Some(usize::from(address.port) - 1).filter(|member| *member < members);
        let handshake =
            self.handshake(member.unwrap_or_else(|| fastrand::usize(..members)), session.map(|session| session.id));
        handshake.map(|outcome| Ok(Box::new(outcome?) as Box<dyn Connection>)).boxed_local()
    }
}

struct ModelConnection {
    id: SocketId,
    key: SessionKey,
    ended: Rc<Notify>,
}

impl ModelConnection {
    /// `unpack` gives `None` for an answer of the wrong kind, on which the real client hangs up.
    fn ask<T: 'static>(&self, request: Request, unpack: impl FnOnce(Answer) -> Option<T> + 'static) -> Reply<T> {
        ask(self.id, request, None, unpack).boxed_local()
    }

    fn watch<T: 'static>(&self, request: Request, unpack: fn(Answer) -> Option<T>) -> Reply<(T, Watch)> {
        let (id, watched, (listener, event)) =
            (self.id, request.watched().expect("it sets a watch"), oneshot::channel());
        let listener = Some((watched.clone(), listener));
        let mut event = scopeguard::guard(event, move |event| {
            let fired = event.is_terminated();
            drop(event);
            with(|model| {
                model.sockets[id].unseen += if fired { 0 } else { 2 };
                model.remove_if_unheard(id, watched);
            });
        });
        let watch = async move { (&mut *event).await.ok() }.boxed_local();
        ask(id, request, listener, unpack).map(|answer| Ok((answer?, watch))).boxed_local()
    }
}

async fn ask<T>(
    id: SocketId,
    request: Request,
    listener: Option<(Watched, oneshot::Sender<Change>)>,
    unpack: impl FnOnce(Answer) -> Option<T>,
) -> Result<T, Fault> {
    let (reply, answer) = oneshot::channel();
    with(|model| model.request(id, request, Pending { reply, listener }));
    unpack(answer.await.unwrap_or(Err(Fault::Unknown))?).ok_or_else(|| {
        with(|model| model.hang_up(id));
        Fault::Unknown
    })
}

impl Connection for ModelConnection {
    fn session(&self) -> SessionKey {
        self.key.clone()
    }

    fn next_xid(&self) -> RangeInclusive<u32> {
        let (xid, seen, unseen) =
            with(|model| (model.sockets[self.id].xid, model.sockets[self.id].seen, model.sockets[self.id].unseen));
        assert!((seen..=seen + unseen).contains(&xid), "the model's bounds on xids are wrong");
        seen + 1..=seen + unseen + 1
    }

    fn is_open(&self) -> bool {
        with(|model| model.sockets[self.id].open)
    }

    fn ended(&self) -> LocalBoxFuture<'_, ()> {
        Box::pin(async {
            if self.is_open() {
                self.ended.notified().await;
            }
        })
    }

    fn hang_up(&self) {
        with(|model| model.hang_up(self.id));
    }

    fn close_session(&self) -> LocalBoxFuture<'_, bool> {
        self.ask(Request::Write(Write::Close), Some).map(|answer| answer.is_ok()).boxed_local()
    }

    fn stat(&self, path: &str) -> Reply<Option<Stat>> {
        self.ask(Request::Stat { path: path.into(), watch: false }, Answer::stat)
    }

    fn data(&self, path: &str) -> Reply<Contents> {
        self.ask(Request::Data { path: path.into(), watch: false }, Answer::data)
    }

    fn data_of_each(&self, paths: &[String]) -> Reply<Vec<Result<Contents, Fault>>> {
        self.ask(Request::DataOfEach(paths.to_vec()), Answer::data_of_each)
    }

    fn children(&self, path: &str) -> Reply<(Vec<String>, Stat)> {
        self.ask(Request::Children { path: path.into(), watch: false }, Answer::children)
    }

    fn children_of_each(&self, paths: &[String]) -> Reply<Vec<Result<Vec<String>, Fault>>> {
        self.ask(Request::ChildrenOfEach(paths.to_vec()), Answer::children_of_each)
    }

    fn acl(&self, path: &str) -> Reply<(Vec<Acl>, Stat)> {
        self.ask(Request::Acl(path.into()), Answer::acl)
    }

    fn ephemerals(&self, prefix: &str) -> Reply<Vec<String>> {
        self.ask(Request::Ephemerals(prefix.into()), Answer::ephemerals)
    }

    fn watch_node(&self, path: &str) -> Reply<(Option<Stat>, Watch)> {
        self.watch(Request::Stat { path: path.into(), watch: true }, Answer::stat)
    }

    fn watch_data(&self, path: &str) -> Reply<(Stat, Watch)> {
        self.watch(Request::Data { path: path.into(), watch: true }, |answer| Some(answer.data()?.1))
    }

    fn watch_children(&self, path: &str) -> Reply<(Stat, Watch)> {
        self.watch(Request::Children { path: path.into(), watch: true }, |answer| Some(answer.children()?.1))
    }

    fn watch_standing(&self, path: &str, depth: Depth) -> Reply<Box<dyn Events>> {
        let (id, watched, (listener, events)) =
            (self.id, (path.to_owned(), Scope::Standing(depth)), mpsc::unbounded_channel());
        let asked = self.ask(Request::Watch(path.into(), depth), Answer::done);
        Box::pin(async move {
            with(|model| {
                let socket = &mut model.sockets[id];
                socket.standing.extend(socket.open.then(|| (watched.clone(), listener)));
            });
            asked.await.map(|()| Box::new(Standing { id, watched, events }) as Box<dyn Events>)
        })
    }

    fn sync(&self) -> Reply<()> {
        self.ask(Request::Sync, Answer::done)
    }

    fn create(&self, path: &str, data: &[u8], mode: Mode, acl: &[Acl]) -> Reply<(i64, i64)> {
        let (asked, op) = (path.to_owned(), Op::Create { path: path.into(), data: data.into(), mode, acl: acl.into() });
        self.ask(Request::Write(Write::Single(op)), move |answer| match answer {
            Answer::Created(path, czxid) if matches!(mode, Mode::EphemeralSequential | Mode::PersistentSequential) => {
                Some((czxid, path.strip_prefix(&asked)?.parse().ok()?))
            }
            Answer::Created(_, czxid) => Some((czxid, -1)),
            _ => None,
        })
    }

    fn delete(&self, path: &str) -> Reply<()> {
        self.ask(Request::Write(Write::Single(Op::Delete { path: path.into(), version: None })), Answer::done)
    }

    fn multi(&self, ops: Vec<Op>) -> Reply<Result<Written, (usize, Fault)>> {
        self.ask(Request::Write(Write::Multi(ops)), Answer::multi)
    }
}

struct Standing {
    id: SocketId,
    watched: Watched,
    events: mpsc::UnboundedReceiver<Event>,
}

impl Events for Standing {
    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Event>> {
        self.events.poll_recv(context)
    }

    fn remove(self: Box<Self>) -> LocalBoxFuture<'static, ()> {
        Box::pin(async move {
            with(|model| model.sockets[self.id].standing.remove(&self.watched));
            let _ = ask(self.id, Request::Unwatch(self.watched), None, Some).await;
        })
    }
}

impl Drop for ModelConnection {
    fn drop(&mut self) {
        self.hang_up();
    }
}
