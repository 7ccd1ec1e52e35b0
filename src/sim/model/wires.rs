//! A locker's side of the model: zklock's [`Network`] and [`Connection`], which run on that locker's own thread.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::sync::{Notify, mpsc, oneshot};

use super::client::{Pending, Uplink};
use super::messages::{Answer, Request, Scope, Watched, Write};
use super::{Member, Model, SocketId};
use crate::error::Error;
use crate::session::connection::{
    Address, Connection, Depth, Event, Events, Network, Rejection, Reply, SILENT, SessionKey, Watch,
};
use crate::session::{Acl, Change, Contents, Fault, Mode, Op, Stat, Written};
use crate::sim::address;
use crate::sim::machine::Machine;
use crate::time::{local_sleep, local_timeout};

/// The network as one locker sees it. A server's port is its index, plus one. Any higher port is that of a
/// load balancer, which picks a member at random.
pub(crate) struct Wires {
    machine: Arc<Machine>,
    name: String,
    /// The uplink behind each host that it has been given.
    uplinks: RefCell<BTreeMap<String, usize>>,
    /// What the servers grant it.
    timeout: Duration,
}

impl Wires {
    pub(crate) fn new(machine: Arc<Machine>, name: String, uplinks: BTreeMap<String, usize>, asked: Duration) -> Self {
        let timeout = machine.with_model(|model| {
            let timeout = asked.max(model.settings.tick * 2);
            uplinks.values().for_each(|uplink| model.uplinks[*uplink].lockers.push((name.clone(), timeout)));
            timeout
        });
        Self { machine, name, uplinks: uplinks.into(), timeout }
    }

    /// A host that `set_servers` has brought gets its uplink on first use.
    fn uplink(&self, host: &str) -> usize {
        let add = |model: &mut Model| {
            let named = address::parse(host).and_then(|(_, uplink)| uplink);
            let uplink = named.filter(|uplink| *uplink < model.uplinks.len()).unwrap_or_else(|| {
                model.uplinks.push(Uplink::default());
                let uplink = model.uplinks.len() - 1;
                model.uplinks[uplink].is_dropped = named.is_some();
                uplink
            });
            model.uplinks[uplink].lockers.push((self.name.clone(), self.timeout));
            uplink
        };
        *self.uplinks.borrow_mut().entry(host.into()).or_insert_with(|| self.machine.with_model(add))
    }

    async fn handshake(
        &self,
        client: usize,
        member: Member,
        session: Option<i64>,
    ) -> Result<ModelConnection, Rejection> {
        let unavailable = |cause: &str| Rejection::Unavailable(cause.into());
        // It can never come back, so callers are not left to wait for it.
        let dropped = |what| {
            let cause = format!("its `sim::{what}` has been dropped; keep that in a variable");
            Rejection::Refused(Error::invalid("connect string", cause))
        };
        if self.machine.has_stopped() {
            return Err(session.map_or_else(|| dropped("ZooKeeper"), |_| Rejection::SessionGone));
        }
        let delay = self.machine.with_model(|model| {
            model.uplinks[client].connections += 1;
            (!model.uplinks[client].is_dropped).then(|| model.link_delay(client) * 2 * model.settings.handshake_trips)
        });
        local_sleep(delay.ok_or_else(|| dropped("Proxy"))?).await;
        let (id, ended, accepted) =
            self.machine.with_model(|model| model.open_socket(client, member, session, self.timeout));
        let (socket, key) =
            (Socket(self.machine.clone(), id), SessionKey { id: 0, timeout: self.timeout, secret: Rc::new(()) });
        let mut connection = ModelConnection { socket, ended, key };
        // The real client waits this long for each answer, and ends its handshake with a ping.
        let (limit, silent, refused) =
            (self.timeout * 3 / 5, || unavailable(SILENT), || unavailable("it does not serve"));
        let accepted = local_timeout(limit, accepted).await.ok_or_else(silent)?.map_err(|_| refused())?;
        connection.key.id = accepted.ok_or(Rejection::SessionGone)?;
        local_timeout(limit, connection.ask(Request::Ping, Some)).await.ok_or_else(silent)?.map_err(|_| refused())?;
        Ok(connection)
    }
}

impl Drop for Wires {
    fn drop(&mut self) {
        self.machine.with_model(|model| {
            self.uplinks
                .get_mut()
                .values()
                .for_each(|uplink| model.uplinks[*uplink].lockers.retain(|(name, _)| *name != self.name))
        });
    }
}

/// One of a model's sockets.
#[derive(Clone)]
struct Socket(Arc<Machine>, SocketId);

impl Socket {
    fn with<T>(&self, work: impl FnOnce(&mut Model, SocketId) -> T) -> T {
        self.0.with_model(|model| work(model, self.1))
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
        let members = self.machine.with_model(|model| model.servers.len());
        let member = Some(usize::from(address.port) - 1).filter(|member| *member < members);
        let handshake = self.handshake(
            self.uplink(&address.host),
            member.unwrap_or_else(|| fastrand::usize(..members)),
            session.map(|session| session.id),
        );
        handshake.map(|outcome| Ok(Box::new(outcome?) as Box<dyn Connection>)).boxed_local()
    }
}

struct ModelConnection {
    socket: Socket,
    key: SessionKey,
    ended: Arc<Notify>,
}

impl ModelConnection {
    /// `unpack` gives `None` for an answer of the wrong kind, on which the real client hangs up.
    fn ask<T: 'static>(&self, request: Request, unpack: impl FnOnce(Answer) -> Option<T> + 'static) -> Reply<T> {
        ask(self.socket.clone(), request, None, unpack).boxed_local()
    }

    fn watch<T: 'static>(&self, request: Request, unpack: fn(Answer) -> Option<T>) -> Reply<(T, Watch)> {
        let (socket, watched, (listener, event)) =
            (self.socket.clone(), request.watched().expect("it sets a watch"), oneshot::channel());
        let listener = Some((watched.clone(), listener));
        let mut event = scopeguard::guard(event, move |event| {
            let fired = event.is_terminated();
            drop(event);
            socket.with(|model, id| {
                model.sockets[id].unseen += if fired { 0 } else { 2 };
                model.remove_if_unheard(id, watched);
            });
        });
        let watch = async move { (&mut *event).await.ok() }.boxed_local();
        ask(self.socket.clone(), request, listener, unpack).map(|answer| Ok((answer?, watch))).boxed_local()
    }
}

async fn ask<T>(
    socket: Socket,
    request: Request,
    listener: Option<(Watched, oneshot::Sender<Change>)>,
    unpack: impl FnOnce(Answer) -> Option<T>,
) -> Result<T, Fault> {
    let (reply, answer) = oneshot::channel();
    socket.with(|model, id| model.request(id, request, Pending { reply, listener }));
    unpack(answer.await.unwrap_or(Err(Fault::Unknown))?).ok_or_else(|| {
        socket.with(Model::hang_up);
        Fault::Unknown
    })
}

impl Connection for ModelConnection {
    fn session(&self) -> SessionKey {
        self.key.clone()
    }

    fn next_xid(&self) -> RangeInclusive<u32> {
        let (xid, seen, unseen) =
            self.socket.with(|model, id| (model.sockets[id].xid, model.sockets[id].seen, model.sockets[id].unseen));
        assert!((seen..=seen + unseen).contains(&xid), "the model's bounds on xids are wrong");
        seen + 1..=seen + unseen + 1
    }

    fn is_open(&self) -> bool {
        self.socket.with(|model, id| model.sockets[id].open)
    }

    fn ended(&self) -> LocalBoxFuture<'_, ()> {
        Box::pin(async {
            let ended = self.ended.notified();
            if self.is_open() {
                ended.await;
            }
        })
    }

    fn hang_up(&self) {
        self.socket.with(Model::hang_up);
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
        let (socket, watched, (listener, events)) =
            (self.socket.clone(), (path.to_owned(), Scope::Standing(depth)), mpsc::unbounded_channel());
        let asked = self.ask(Request::Watch(path.into(), depth), Answer::done);
        Box::pin(async move {
            socket.with(|model, id| {
                let state = &mut model.sockets[id];
                state.standing.extend(state.open.then(|| (watched.clone(), listener)));
            });
            asked.await.map(|()| Box::new(Standing { socket, watched, events }) as Box<dyn Events>)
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
    socket: Socket,
    watched: Watched,
    events: mpsc::UnboundedReceiver<Event>,
}

impl Events for Standing {
    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Event>> {
        self.events.poll_recv(context)
    }

    fn remove(self: Box<Self>) -> LocalBoxFuture<'static, ()> {
        Box::pin(async move {
            self.socket.with(|model, id| model.sockets[id].standing.remove(&self.watched));
            let _ = ask(self.socket, Request::Unwatch(self.watched), None, Some).await;
        })
    }
}

impl Drop for ModelConnection {
    fn drop(&mut self) {
        self.hang_up();
    }
}
