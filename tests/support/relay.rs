//! A TCP link that can fall silent, be cut or be slow, whatever it carries.
//!
//! The test kit's proxy carries only ZooKeeper's protocol, and only without TLS.

use std::net::SocketAddr;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

/// Relays have a thread of their own, so they go on while a test blocks its runtime.
static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap());

#[derive(Clone, Copy, Default, PartialEq)]
enum Mode {
    #[default]
    Open,
    HoldReplies,
    Silent,
    Cut,
}

#[derive(Default)]
struct State {
    mode: Mode,
    /// How many more replies pass while replies are held.
    passes: AtomicUsize,
    holding: AtomicBool,
    round_trip: Duration,
    connections: usize,
    round_trips: AtomicUsize,
    severances: usize,
    redirection: Option<SocketAddr>,
    dropped: bool,
}

impl State {
    fn spends_a_pass(&self) -> bool {
        let spent = self.mode == Mode::HoldReplies
            && self.passes.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
        self.holding.fetch_or(!spent, Relaxed);
        spent
    }
}

/// A port for each of some servers. A fault applies to all of them.
///
/// Open connections outlive it, so a client that is dropped later can still release its locks.
pub struct Relay {
    pub addrs: Vec<SocketAddr>,
    state: watch::Sender<State>,
}

impl Relay {
    pub fn to(servers: &[SocketAddr]) -> Self {
        let state = watch::Sender::new(State::default());
        let listen = |&server: &SocketAddr| {
            let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
            listener.set_nonblocking(true).unwrap();
            let addr = listener.local_addr().unwrap();
            RUNTIME.spawn(accept(listener, server, state.clone()));
            addr
        };
        Self { addrs: servers.iter().map(listen).collect(), state }
    }

    /// The relay's addresses, separated by commas.
    pub fn connect_string(&self) -> String {
        self.addrs.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
    }

    /// Holds back both directions until [`Self::heal`]. Nothing is lost, as in TCP.
    pub fn silence(&self) {
        self.set(Mode::Silent);
    }

    /// Passes requests on, and holds back replies until [`Self::heal`].
    pub fn hold_replies(&self) {
        self.hold_replies_after(0);
    }

    /// Like [`Self::hold_replies`], but first lets `passes` replies through. A reply is what one read brings.
    pub fn hold_replies_after(&self, passes: usize) {
        self.state.send_modify(|state| {
            (state.mode, state.passes, state.holding) = (Mode::HoldReplies, passes.into(), false.into());
        });
    }

    /// Whether anything has been held back since the last [`Self::hold_replies_after`].
    pub fn has_held(&self) -> bool {
        self.state.borrow().holding.load(Relaxed)
    }

    /// Closes every connection, and each new one until [`Self::heal`].
    pub fn cut(&self) {
        self.set(Mode::Cut);
    }

    /// Closes the server's side of every open connection, and leaves the client's open and silent. New ones pass.
    pub fn sever(&self) {
        self.state.send_modify(|state| state.severances += 1);
    }

    /// Takes new connections to `server`, as a name or a virtual address does after a fail-over.
    pub fn redirect(&self, server: SocketAddr) {
        self.state.send_modify(|state| state.redirection = Some(server));
    }

    /// Delivers what was held back, and passes everything again. A delay stays.
    pub fn heal(&self) {
        self.set(Mode::Open);
    }

    /// Adds half of `round_trip` to each direction, and all of it to making a connection.
    pub fn delay(&self, round_trip: Duration) {
        self.state.send_modify(|state| state.round_trip = round_trip);
    }

    /// How many connections clients have made.
    pub fn connections(&self) -> usize {
        self.state.borrow().connections
    }

    /// The most round trips that one connection has finished, TCP's own included. Count only with a delay.
    pub fn round_trips(&self) -> usize {
        self.state.borrow().round_trips.load(Relaxed)
    }

    fn set(&self, mode: Mode) {
        self.state.send_modify(|state| state.mode = mode);
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.state.send_modify(|state| state.dropped = true);
    }
}

async fn accept(listener: std::net::TcpListener, server: SocketAddr, state: watch::Sender<State>) {
    let listener = TcpListener::from_std(listener).unwrap();
    loop {
        let Ok((mut client, _)) = listener.accept().await else { continue };
        // After the test, the server's port may be someone else's. The relay keeps its own port, since a client that
        // still dials it must not reach another test's relay.
        if state.borrow().dropped {
            continue;
        }
        state.send_modify(|state| state.connections += 1);
        let (state, mut changes) = (state.clone(), state.subscribe());
        let (server, severances) = (state.borrow().redirection.unwrap_or(server), state.borrow().severances);
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = changes.wait_for(|state| state.mode == Mode::Cut || state.severances > severances) => {}
                () = connect(&mut client, server, &state) => {}
            }
            if state.borrow().severances > severances {
                let _ = tokio::io::copy(&mut client, &mut tokio::io::sink()).await;
            }
        });
    }
}

async fn connect(client: &mut TcpStream, server: SocketAddr, state: &watch::Sender<State>) {
    let established = Instant::now() + state.borrow().round_trip;
    wait_until(established).await;
    let Ok(mut server) = TcpStream::connect(server).await else { return };
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    let ((requests, to_client), (replies, to_server)) = (client.split(), server.split());
    let (asked, mut round_trips) = (AtomicBool::new(false), 1);
    let count_reply = || {
        round_trips += usize::from(asked.swap(false, Relaxed));
        state.borrow().round_trips.fetch_max(round_trips, Relaxed);
    };
    tokio::join!(
        forward(requests, to_server, state, &[Mode::Silent], || asked.store(true, Relaxed)),
        forward(replies, to_client, state, &[Mode::Silent, Mode::HoldReplies], count_reply),
    );
}

/// Passes on one direction, and then its end, except while the mode is one of `held_in`.
async fn forward(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    state: &watch::Sender<State>,
    held_in: &[Mode],
    mut before_each: impl FnMut(),
) {
    let (sender, mut on_the_way) = mpsc::unbounded_channel();
    let read = async move {
        let mut buffer = vec![0; 16_384];
        while let Ok(size @ 1..) = from.read(&mut buffer).await
            && sender.send((Instant::now() + state.borrow().round_trip / 2, buffer[..size].to_vec())).is_ok()
        {}
    };
    let write = async move {
        let mut changes = state.subscribe();
        loop {
            let next = on_the_way.recv().await;
            if let Some((due, _)) = next {
                wait_until(due).await;
            }
            let _ = changes.wait_for(|state| !held_in.contains(&state.mode) || state.spends_a_pass()).await;
            let Some((_, bytes)) = next else { return drop(to.shutdown().await) };
            before_each();
            if to.write_all(&bytes).await.is_err() {
                return;
            }
        }
    };
    tokio::join!(read, write);
}

/// A timer for a moment that has just passed can still take a millisecond.
async fn wait_until(due: Instant) {
    if due > Instant::now() {
        sleep_until(due).await;
    }
}
