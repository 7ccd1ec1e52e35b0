//! Carries the frames of one client connection.

use std::future::pending;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use futures_util::StreamExt;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::timeout;

use super::state::{Direction, State, Verdict};
use super::{Cut, Shared, wire};

/// A frame, or the end of the stream, and when to pass it on.
type Parcel = (Instant, Option<BytesMut>);

struct Link {
    shared: Arc<Shared>,
    id: u64,
}

/// Registers the link at once, so that no later cut misses it.
pub(super) fn serve(shared: Arc<Shared>, mut client: TcpStream) -> impl Future<Output = ()> {
    let id = shared.state.lock().open();
    let link = Link { shared, id };
    async move {
        let _ = client.set_nodelay(true);
        let end = tokio::select! {
            biased;
            cut = link.shared.until(|state| state.end(id)) => cut,
            () = link.relay(&mut client) => Cut::Close,
        };
        link.shared.state.lock().close(id);
        if end == Cut::Reset {
            let _ = client.set_zero_linger();
        } else {
            // Closing with unread input would send a reset instead of a clean end.
            let _ = client.shutdown().await;
            let mut sink = tokio::io::sink();
            let _ = timeout(Duration::from_secs(10), tokio::io::copy(&mut client, &mut sink)).await;
        }
    }
}

impl Link {
    async fn relay(&self, client: &mut TcpStream) {
        let (from_client, to_client) = client.split();
        let (requests, queued) = unbounded_channel();
        let read_requests = async {
            let arrived = |state: &mut State, frame: &[u8], handshake: bool| {
                if !handshake {
                    state.request_arrived(self.id, frame);
                }
            };
            self.receive(from_client, requests, arrived).await;
            self.shared.state.lock().client_left(self.id);
            pending().await
        };
        let talk_to_server = async {
            self.until_open(Direction::ToServer).await;
            let upstream = self.shared.state.lock().upstream;
            let _ = self.converse(upstream, queued, to_client).await;
            self.until_open(Direction::ToServer).await;
        };
        tokio::select! {
            biased;
            () = read_requests => {}
            () = talk_to_server => {}
        }
    }

    async fn converse(
        &self,
        upstream: SocketAddr,
        requests: UnboundedReceiver<Parcel>,
        to_client: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let mut server = TcpStream::connect(upstream).await?;
        server.set_nodelay(true)?;
        let (from_server, to_server) = server.split();
        let (replies, queued) = unbounded_channel();
        let arrived = |state: &mut State, frame: &[u8], handshake: bool| {
            if handshake {
                state.handshake_answered(self.id, upstream, frame);
            }
        };
        let feed = async {
            let _ = tokio::join!(
                self.send(Direction::ToServer, requests, to_server),
                self.receive(from_server, replies, arrived),
            );
            pending().await
        };
        tokio::select! {
            biased;
            never = feed => never,
            outcome = self.send(Direction::ToClient, queued, to_client) => outcome,
        }
    }

    async fn receive(
        &self,
        from: impl AsyncRead + Unpin,
        queue: UnboundedSender<Parcel>,
        arrived: impl Fn(&mut State, &[u8], bool),
    ) {
        let mut frames = wire::frames(from);
        let mut handshake = true;
        while let Some(Ok(frame)) = frames.next().await {
            let mut state = self.shared.state.lock();
            arrived(&mut state, &frame, std::mem::take(&mut handshake));
            let _ = queue.send((Instant::now() + state.one_way_delay, Some(frame)));
        }
        let delay = self.shared.state.lock().one_way_delay;
        let _ = queue.send((Instant::now() + delay, None));
    }

    async fn send(
        &self,
        direction: Direction,
        mut queue: UnboundedReceiver<Parcel>,
        mut to: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let mut handshake = true;
        while let Some((due, frame)) = queue.recv().await {
            sleep_until(due).await;
            let Some(frame) = frame else { break };
            let judge = |state: &mut State| match state.is_open(self.id, direction) {
                false => None,
                true if handshake => Some(state.judge_handshake(direction, &frame)),
                true => Some(state.judge(self.id, direction, &frame)),
            };
            match self.shared.until(judge).await {
                Verdict::Pass => to.write_all(&frame).await?,
                Verdict::Replace(other) => to.write_all(&other).await?,
                Verdict::Lost => {
                    self.shared.changed.notify_waiters();
                    return pending().await;
                }
            }
            handshake = false;
        }
        self.until_open(direction).await;
        to.shutdown().await
    }

    async fn until_open(&self, direction: Direction) {
        let open = |state: &mut State| state.is_open(self.id, direction).then_some(());
        self.shared.until(open).await;
    }
}

/// Tokio's timer is up to 2 ms late and a sleeping thread some tenths of one, so each hands the
/// last stretch to something finer.
async fn sleep_until(due: Instant) {
    let left = move |margin| due.saturating_duration_since(Instant::now() + margin);
    let (timer_margin, thread_margin) = (Duration::from_millis(3), Duration::from_micros(300));
    if !left(timer_margin).is_zero() {
        tokio::time::sleep(left(timer_margin)).await;
    }
    if !left(thread_margin).is_zero() {
        let _ = tokio::task::spawn_blocking(move || std::thread::sleep(left(thread_margin))).await;
    }
    while Instant::now() < due {
        tokio::task::yield_now().await;
    }
}
