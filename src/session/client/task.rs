//! Owning the task that serves a client's socket, so that it never reconnects by itself.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

use tokio::sync::Notify;
use tokio::task::AbortHandle;
use zookeeper_client as zk;

type Work = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Runs a client's handshake, and returns the task that it would have spawned.
pub(super) async fn capture<T>(handshake: impl Future<Output = T>) -> (T, Option<Work>) {
    struct Keep(Cell<Option<Work>>);

    impl spawns_core::Spawn for Keep {
        fn spawn(&self, task: spawns_core::Task) {
            self.0.set(Some(Box::into_pin(task.future)));
        }
    }

    let (keep, mut handshake) = (Keep(Cell::new(None)), pin!(handshake));
    let output = poll_fn(|context| {
        let _scope = spawns_core::enter(&keep);
        handshake.as_mut().poll(context)
    });
    (output.await, keep.0.take())
}

/// A client's task, on this thread's runtime. It ends with the first connection.
pub(super) struct SocketTask {
    handle: AbortHandle,
    end: Arc<End>,
}

#[derive(Default)]
struct End {
    reached: AtomicBool,
    signal: Notify,
}

impl End {
    fn reach(&self) {
        self.reached.store(true, Ordering::SeqCst);
        self.signal.notify_waiters();
    }
}

impl SocketTask {
    pub(super) fn start(mut work: impl Future<Output = ()> + Unpin + Send + 'static, states: zk::StateWatcher) -> Self {
        let end = Arc::new(End::default());
        let theirs = end.clone();
        // The poll that loses the connection also begins the next one. That gets no further than the
        // first packet of TCP, since the handshake waits for another poll.
        let task = tokio::spawn(poll_fn(move |context| {
            if Pin::new(&mut work).poll(context).is_pending() && states.peek_state() == zk::SessionState::SyncConnected
            {
                return Poll::Pending;
            }
            theirs.reach();
            Poll::Ready(())
        }));
        Self { handle: task.abort_handle(), end }
    }

    pub(super) fn is_running(&self) -> bool {
        !self.end.reached.load(Ordering::SeqCst)
    }

    pub(super) async fn ended(&self) {
        let signal = self.end.signal.notified();
        if self.is_running() {
            signal.await;
        }
    }

    /// The task is never polled again, as it runs on this thread. The runtime then drops its socket.
    pub(super) fn abort(&self) {
        self.handle.abort();
        self.end.reach();
    }
}
