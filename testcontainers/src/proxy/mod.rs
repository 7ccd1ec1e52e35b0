//! A proxy that understands ZooKeeper's framing, breaks links and counts what passes.

mod expire;
mod link;
mod records;
mod refusals;
mod state;
mod trap;
mod wire;

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use self::state::{Direction, Fault, State};
pub use self::trap::Trap;
#[cfg(fuzzing)]
pub use self::wire::fuzz_frame;
pub use self::wire::{Op, Request};
use crate::error::{Error, Result};
use crate::listener::Listener;
use crate::runtime::block_on;

const MAX_DELAY: Duration = Duration::from_secs(24 * 60 * 60);

/// A way for a link to fail. Clients often take a different path for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cut {
    /// The client reads a clean end of stream.
    Close,
    /// The client gets a TCP reset.
    Reset,
    /// Nothing passes either way, not even the closing of a connection. New connections are
    /// accepted and hear nothing.
    Silence,
}

impl Cut {
    /// Every kind, for a test to loop over.
    pub const ALL: [Self; 3] = [Self::Close, Self::Reset, Self::Silence];
}

/// A link to one server that can fail on demand. Dropping it closes its port and connections.
///
/// It carries the plain client protocol only: no TLS and no four-letter commands.
pub struct Proxy {
    listener: Listener,
    shared: Arc<Shared>,
}

struct Shared {
    state: Mutex<State>,
    changed: Notify,
}

impl Shared {
    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.notify_waiters();
    }

    async fn until<T>(&self, ready: impl Fn(&mut State) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(value) = ready(&mut self.state.lock()) {
                return value;
            }
            changed.await;
        }
    }
}

impl Proxy {
    /// Listens on a free loopback port and forwards to `upstream`.
    pub fn start(upstream: SocketAddr) -> Result<Self> {
        Self::listen((Ipv4Addr::LOCALHOST, 0).into(), upstream)
    }

    /// Listens on `listen` and forwards to `server`. Both must be loopback addresses.
    ///
    /// Port 0 picks a free port. Linux has all of `127.0.0.0/8`, so proxies there can share one
    /// port, as the addresses of one host name do.
    pub fn start_on(listen: SocketAddr, server: SocketAddr) -> Result<Self> {
        match [listen, server].iter().find(|addr| !addr.ip().is_loopback()) {
            Some(addr) => Err(Error::Invalid(format!("{addr} is not on loopback; use an address such as 127.0.0.2"))),
            None => Self::listen(listen, server),
        }
    }

    fn listen(addr: SocketAddr, upstream: SocketAddr) -> Result<Self> {
        let shared = Arc::new(Shared { state: Mutex::new(State::new(upstream)), changed: Notify::new() });
        let for_links = shared.clone();
        let listener = Listener::start_on(addr, move |client| link::serve(for_links.clone(), client))?;
        Ok(Self { listener, shared })
    }

    /// The address for clients.
    pub fn addr(&self) -> SocketAddr {
        self.listener.addr
    }

    /// The address for clients, as text.
    pub fn connect_string(&self) -> String {
        self.addr().to_string()
    }

    /// Cuts the live connections, and new ones until [`Self::heal`].
    pub fn cut(&self, how: Cut) {
        self.shared.change(|state| state.set_cut(Some(how)));
    }

    /// Ends a cut. A silenced connection that is still open resumes without losing a byte.
    ///
    /// One that its client has left, or that lost a frame to a [`Trap`], is closed. Delay, held
    /// replies and armed traps stay as they are.
    pub fn heal(&self) {
        self.shared.change(|state| state.set_cut(None));
    }

    /// Sends new connections to another server.
    pub fn redirect(&self, upstream: SocketAddr) {
        self.shared.change(|state| state.upstream = upstream);
    }

    /// Delays every frame by half of `round_trip`, in order. Pipelined frames wait side by side.
    pub fn delay(&self, round_trip: Duration) {
        let one_way = round_trip.min(MAX_DELAY) / 2;
        self.shared.change(|state| state.one_way_delay = one_way);
    }

    /// Lets the next `op` reach the server, drops its reply and all that follows on that
    /// connection, and applies the cut until [`Self::heal`].
    ///
    /// The trap never springs if that connection ends before the reply comes.
    pub fn swallow_reply(&self, op: Op, then: Cut) -> Trap {
        self.arm(op, Direction::ToClient, then)
    }

    /// Drops the next `op` and all that follows on that connection, and applies the cut until
    /// [`Self::heal`].
    pub fn drop_request(&self, op: Op, then: Cut) -> Trap {
        self.arm(op, Direction::ToServer, then)
    }

    /// Passes on the next handshake that asks to resume a session with a session id of zero, so
    /// that the server opens a new session. The old session lives on until it expires.
    ///
    /// This cuts nothing: follow it with a [`Self::cut`] to make the client reconnect.
    pub fn blank_session_id(&self) -> Trap {
        let trap = Trap::new(None);
        self.shared.change(|state| state.blankings.push_back(trap.clone()));
        trap
    }

    /// Answers the next `times` requests of this kind with ZooKeeper's error `code`, such as -127
    /// for a throttled request. They take no effect, and the connection stays up.
    ///
    /// Each answer comes in its place among the other replies. A trap takes a request first.
    pub fn refuse(&self, op: Op, code: i32, times: usize) {
        self.shared.change(|state| state.refusals.arm(op, code, times));
    }

    /// Refuses each request with this probability, as an overloaded server does; zero ends it.
    ///
    /// The error is -127. As on a real server, pings, authentication and the closing of a session
    /// are exempt, but the restoring of watches is not.
    pub fn throttle(&self, share: f64) {
        self.shared.change(|state| state.refusals.throttled_share = share);
    }

    /// Removes every trap that has not sprung, that of [`Self::blank_session_id`] too, and what is
    /// left of every [`Self::refuse`].
    pub fn disarm(&self) {
        self.shared.change(State::disarm);
    }

    fn arm(&self, op: Op, lose: Direction, then: Cut) -> Trap {
        let trap = Trap::new(Some(op));
        let fault = Fault { trap: trap.clone(), lose, then };
        self.shared.change(|state| state.faults.push(fault));
        trap
    }

    /// Holds back all that the server sends. Requests still pass.
    pub fn hold_replies(&self) {
        self.shared.change(|state| state.hold_replies = true);
    }

    /// Delivers what was held back, and stops holding.
    pub fn release_replies(&self) {
        self.shared.change(|state| state.hold_replies = false);
    }

    /// The requests passed on to the server, refused or dropped by a trap, in order, pings included.
    pub fn requests(&self) -> Vec<Request> {
        self.requests_with_xids().into_iter().map(|(_, request)| request).collect()
    }

    /// The same requests, each after its xid: the number that its client gave it.
    pub fn requests_with_xids(&self) -> Vec<(i32, Request)> {
        self.shared.state.lock().records.requests.clone()
    }

    /// How many connections were accepted since the last [`Self::clear`], also during a cut.
    pub fn connections(&self) -> usize {
        self.shared.state.lock().records.connections
    }

    /// How many watch events were delivered.
    pub fn notifications(&self) -> usize {
        self.shared.state.lock().records.notifications
    }

    /// The longest chain of answered requests in which each was sent after a reply to the last.
    ///
    /// A request's round is one more than the highest round that its session had a reply for when
    /// it arrived. Pings, handshakes, authentication, restored watches and [`Op::GetConfig`] do not
    /// count. Set a [`Self::delay`] when counting, or a fast reply can overtake a pipelined request.
    pub fn round_trips(&self) -> u32 {
        self.shared.state.lock().records.round_trips()
    }

    /// Forgets the connections, requests, notifications and round trips so far.
    pub fn clear(&self) {
        self.shared.state.lock().records.clear();
    }

    /// Turns the recording of requests, notifications and round trips on or off. It starts on.
    pub fn record(&self, on: bool) {
        self.shared.state.lock().records.off = !on;
    }

    /// The id of every session that has used the proxy, in order of first appearance.
    pub fn sessions(&self) -> Vec<i64> {
        self.shared.state.lock().seen.clone()
    }

    /// Ends on the server every session that has used the proxy. Works during a cut.
    ///
    /// Their ephemeral nodes go, and their clients are told of the expiry when they reconnect.
    ///
    /// That gives a holder no warning, so its successor can start first. To test exclusion, use [`Cut::Silence`].
    pub fn expire_sessions(&self) -> Result<()> {
        let (upstream, live) = {
            let state = self.shared.state.lock();
            (state.upstream, state.live.clone())
        };
        block_on(async {
            for (id, (session, last_server)) in live {
                expire::expire(&session, [upstream, last_server]).await?;
                self.shared.state.lock().live.remove(&id);
            }
            Ok(())
        })
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Proxy").field(&self.addr()).finish()
    }
}
