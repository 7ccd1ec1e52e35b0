//! One connection to a Redis server: the steps that it carries, and their way to the server's replicas.

use std::cell::Cell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Msg, PushInfo, PushKind};
use tokio::sync::{Mutex, Notify};

use super::server::{Server, fault};
use crate::store::backend::Fault;
use crate::time::Moment;

/// Whom to wake, by key.
pub(super) type Waiters = Arc<parking_lot::Mutex<HashMap<String, Arc<Notify>>>>;

/// How long a replica that has confirmed nothing yet is given to do so, and how often.
const PROBE: Duration = Duration::from_millis(250);
const PROBE_PAUSE: Duration = Duration::from_secs(1);

/// One call of `steps.lua`, which goes to every server.
pub(super) struct Step {
    pub(super) eval: redis::Cmd,
    pub(super) key: String,
    /// Whether to subscribe or unsubscribe first.
    pub(super) listen: Option<bool>,
}

pub(super) struct Link {
    connection: MultiplexedConnection,
    closed: Arc<AtomicBool>,
    /// The most replicas that a grant has met here.
    replicas: Cell<usize>,
    /// No replica is probed before this.
    next_probe: Cell<Moment>,
    /// When the last `WAIT` was sent, how many replicas it asked for, and how many it got.
    confirmed: Mutex<(Moment, usize, usize)>,
}

impl Link {
    pub(super) async fn open(server: &Server, waiters: Waiters) -> Result<Rc<Self>, Fault> {
        let closed = Arc::new(AtomicBool::new(false));
        let theirs = closed.clone();
        let wake = move |push: PushInfo| {
            let waiters = waiters.lock();
            if push.kind == PushKind::Disconnection {
                theirs.store(true, Relaxed);
                waiters.values().for_each(|waiter| waiter.notify_one());
            } else if let Some(waiter) = Msg::from_push_info(push).and_then(|msg| waiters.get(msg.get_channel_name())) {
                waiter.notify_one();
            }
            Ok::<_, ()>(())
        };
        let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let connection = server.connect(&config.set_push_sender(wake)).await?;
        let (replicas, next_probe, confirmed) = Default::default();
        Ok(Rc::new(Self { connection, closed, replicas, next_probe, confirmed }))
    }

    pub(super) fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }

    /// Returns the script's verdict, its number, and how many replicas follow the server.
    ///
    /// One that has confirmed nothing counts only if it does so when asked. It may be loading its data for minutes.
    pub(super) async fn send(&self, step: &Step) -> Result<(i64, i64, usize), Fault> {
        let (mut connection, mut other) = (self.connection.clone(), self.connection.clone());
        let listen = async {
            match step.listen {
                Some(true) => other.subscribe(&step.key).await,
                Some(false) => other.unsubscribe(&step.key).await,
                None => Ok(()),
            }
        };
        let (listened, reply) = tokio::join!(biased; listen, step.eval.query_async(&mut connection));
        let (verdict, number, mut replicas, online) = listened.and(reply).map_err(fault)?;
        if online > replicas && self.next_probe.get() <= Moment::now() {
            self.next_probe.set(Moment::now() + PROBE_PAUSE);
            replicas = self.wait(online, PROBE).await?.max(replicas);
        }
        Ok((verdict, number, replicas))
    }

    /// For a grant. A replica that has left may be the primary now, which only a new connection would reach.
    pub(super) fn note_replicas(&self, replicas: usize) -> Result<(), Fault> {
        if replicas < self.replicas.get() {
            return Err(Fault::Down("a replica has left, and may have been promoted".into()));
        }
        self.replicas.set(replicas);
        Ok(())
    }

    /// How many replicas have all that was written here before `written`. It waits for `needed`, at most for `limit`.
    ///
    /// A `WAIT` holds up the connection, so all who have written before it was sent share it.
    pub(super) async fn replicated(&self, written: Moment, needed: usize, limit: Duration) -> Result<usize, Fault> {
        let mut last = self.confirmed.lock().await;
        let (sent, asked, got) = *last;
        if sent <= written || got < needed && asked < needed {
            *last = (Moment::now(), needed, self.wait(needed, limit).await?);
        }
        Ok(last.2)
    }

    async fn wait(&self, replicas: usize, limit: Duration) -> Result<usize, Fault> {
        let mut wait = redis::cmd("WAIT");
        wait.arg(replicas).arg(super::millis(limit)).query_async(&mut self.connection.clone()).await.map_err(fault)
    }
}
