//! Redis and Redlock: a key with a random value on a majority of the servers, of which there may be one.

mod server;

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{Stream, StreamExt};
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Msg, PushInfo, PushKind};
pub(super) use server::parse;
use server::{Server, fault};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::backend::{Acquisition, Answer, Backend, Fault, Grant, Renewal, Timing};
use super::connection::SharedConnection;
use crate::error::LossReason;
use crate::time::Moment;

/// Sent whole each time. With `EVALSHA`, a step that had to load it first could be overtaken.
const SCRIPT: &str = include_str!("steps.lua");
const COUNTER: &str = "zklock-token";
/// How long a release that a majority has confirmed waits for the others, to learn whether the lock still stood.
const STRAGGLERS: Duration = Duration::from_millis(250);

/// Whom to wake, by key.
type Waiters = Arc<parking_lot::Mutex<HashMap<String, Arc<Notify>>>>;

pub(super) struct Redis {
    servers: Vec<(Server, SharedConnection<MultiplexedConnection>)>,
    config: AsyncConnectionConfig,
    waiters: Waiters,
    restart_delay: Duration,
    timing: Timing,
}

impl Redis {
    pub(super) fn new(servers: Vec<Server>, restart_delay: Duration, timing: Timing) -> Self {
        let waiters = Waiters::default();
        let to_wake = waiters.clone();
        let wake = move |push: PushInfo| {
            let waiters = to_wake.lock();
            if push.kind == PushKind::Disconnection {
                waiters.values().for_each(|waiter| waiter.notify_one());
            } else if let Some(waiter) = Msg::from_push_info(push).and_then(|msg| waiters.get(msg.get_channel_name())) {
                waiter.notify_one();
            }
            Ok::<_, ()>(())
        };
        let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let servers = servers.into_iter().map(|server| (server, SharedConnection::new(timing, 1, 1024))).collect();
        Self { servers, config: config.set_push_sender(wake), waiters, restart_delay, timing }
    }

    async fn ask(&self, server: usize, step: &Step) -> Result<(i64, i64), Fault> {
        let (server, connection) = &self.servers[server];
        let connect = async |_| server.connect(&self.config).await;
        let request = async |mut connection: MultiplexedConnection| {
            let mut other = connection.clone();
            let listen = async {
                match step.listen {
                    Some(true) => other.subscribe(&step.key).await,
                    Some(false) => other.unsubscribe(&step.key).await,
                    None => Ok(()),
                }
            };
            let (listened, reply) = tokio::join!(biased; listen, step.eval.query_async(&mut connection));
            listened.and(reply).map_err(fault)
        };
        connection.ask(connect, request).await
    }
}

impl Backend for Redis {
    fn acquisition(self: Rc<Self>, path: &str) -> impl Acquisition {
        let (key, owner) = (format!("zklock:{path}"), format!("{}:", uuid::Uuid::new_v4().simple()));
        RedisAcquisition {
            redis: self,
            key,
            owner,
            round: 0,
            token: 0,
            wake_up: None,
            pause: Duration::ZERO,
            split_votes: 0,
        }
    }
}

/// One call of `steps.lua`, which goes to every server.
struct Step {
    eval: redis::Cmd,
    key: String,
    /// Whether to subscribe or unsubscribe first.
    listen: Option<bool>,
}

/// The servers' answers to one step, with the number that came with each.
#[derive(Default)]
struct Votes {
    yes: Vec<i64>,
    no: Vec<i64>,
    faults: Vec<Fault>,
}

impl Votes {
    /// A refusal ends the call only if so many servers refuse that no majority is left.
    fn fault(self, spare: usize) -> Fault {
        let (temporary, permanent): (Vec<_>, Vec<_>) = self.faults.into_iter().partition(|fault| fault.may_pass());
        let faults = if permanent.len() > spare { permanent } else { temporary };
        faults.into_iter().next().unwrap_or_else(|| Fault::Down("no majority".into()))
    }
}

struct RedisAcquisition {
    redis: Rc<Redis>,
    key: String,
    /// A random id. With `round` it makes the key's value.
    owner: String,
    /// Counts attempts, so that a late request of an earlier one cannot undo a later one.
    round: u64,
    /// Zero until a majority has granted the lock.
    token: i64,
    /// Notified when a release is published. Set at the first wait.
    wake_up: Option<Arc<Notify>>,
    /// The longest that the next wait may be. Zero while an attempt has no answer.
    pause: Duration,
    /// How many rounds won some servers but not enough.
    split_votes: u32,
}

impl RedisAcquisition {
    fn majority(&self) -> usize {
        self.redis.servers.len() / 2 + 1
    }

    /// How many servers a majority can do without.
    fn spare(&self) -> usize {
        self.redis.servers.len() - self.majority()
    }

    /// Sends the step `name` of `steps.lua` to every server. The requests go on when the result is dropped.
    ///
    /// `extra` is the restart delay for `take`, the token for `renew`, and whether to wake waiters for `release`.
    fn send(&self, name: &str, extra: i64, listen: Option<bool>) -> impl Stream<Item = Reply> + Unpin + use<> {
        let mut eval = redis::cmd("EVAL");
        eval.arg(SCRIPT).arg(2).arg(&self.key).arg(COUNTER).arg(name).arg(&self.owner).arg(self.round);
        eval.arg(millis(self.redis.timing.ttl)).arg(extra);
        let step = Rc::new(Step { eval, key: self.key.clone(), listen: listen.filter(|_| self.wake_up.is_some()) });
        let ask = |server| {
            let (redis, step) = (self.redis.clone(), step.clone());
            tokio::task::spawn_local(async move { redis.ask(server, &step).await })
        };
        let replies: FuturesUnordered<_> = (0..self.redis.servers.len()).map(ask).collect();
        replies.map(|reply| reply.unwrap_or_else(|error| Err(Fault::Down(error.to_string()))))
    }

    /// Counts answers until a majority has said the same, so that a silent minority costs no time.
    async fn vote(&self, name: &str, extra: i64, listen: Option<bool>) -> Votes {
        let mut votes = Votes::default();
        self.count(&mut self.send(name, extra, listen), &mut votes, |yes, no| yes.max(no)).await;
        votes
    }

    /// Adds `replies` to `votes`, until the `tally` of the yeses and the noes is a majority.
    async fn count(
        &self,
        replies: &mut (impl Stream<Item = Reply> + Unpin),
        votes: &mut Votes,
        tally: fn(usize, usize) -> usize,
    ) {
        while tally(votes.yes.len(), votes.no.len()) < self.majority()
            && let Some(reply) = replies.next().await
        {
            match reply {
                Ok((1, token)) => votes.yes.push(token),
                Ok((0, left)) => votes.no.push(left),
                Ok(_) => votes.faults.push(Fault::NotYet(format!("up for less than {:?}", self.redis.restart_delay))),
                Err(fault) => votes.faults.push(fault),
            }
        }
    }
}

/// The script's answer: 1 and a token for yes, 0 and the holder's time left for no, or -1 during the restart delay.
type Reply = Result<(i64, i64), Fault>;

impl Acquisition for RedisAcquisition {
    async fn attempt(&mut self) -> Result<Answer, Fault> {
        self.round += 1;
        self.pause = Duration::ZERO;
        let since = Moment::now();
        let mut votes = self.vote("take", millis(self.redis.restart_delay), Some(true)).await;
        let won = votes.yes.len();
        if won >= self.majority() {
            self.token = votes.yes.iter().copied().max().unwrap_or_default();
            // A majority must know the token, so that the next holder's majority has a server that does.
            if self.redis.servers.len() > 1 {
                votes = self.vote("renew", self.token, None).await;
            }
            if votes.yes.len() >= self.majority() {
                return Ok(Answer::Granted(Grant { token: self.token, node: self.key.clone(), since }));
            }
        }
        let expiry = votes.no.iter().filter_map(|left| u64::try_from(*left).ok()).min();
        self.pause = expiry.map_or(Duration::MAX, |left| Duration::from_millis(left + 1));
        if self.redis.servers.len() > 1 {
            // Servers that have not answered may have said yes too. Waking others here would have
            // waiters wake each other for ever, over the servers that the holder lacks.
            drop(self.send("release", 0, None));
        }
        if won > 0 {
            self.split_votes = (self.split_votes + 1).min(20);
            self.pause = self.pause.min(Duration::from_millis(fastrand::u64(1..4 << self.split_votes)));
        }
        if votes.yes.len() + votes.no.len() < self.majority() {
            self.pause = Duration::ZERO;
            return Err(votes.fault(self.spare()));
        }
        Ok(Answer::Taken)
    }

    async fn wait(&mut self) -> Result<(), Fault> {
        if let Some(wake_up) = &self.wake_up {
            let _ = timeout(self.pause.min(self.redis.timing.renewal_interval()), wake_up.notified()).await;
        } else {
            // From now on each attempt subscribes first, so no release falls between it and the wait.
            self.redis.waiters.lock().insert(self.key.clone(), self.wake_up.insert(Arc::default()).clone());
        }
        Ok(())
    }

    async fn renew(&mut self) -> Result<Renewal, Fault> {
        let votes = self.vote("renew", self.token, None).await;
        if votes.no.len() > self.spare() {
            return Ok(Renewal::Gone(LossReason::NodeDeleted));
        }
        if votes.yes.len() < self.majority() {
            return Err(votes.fault(self.spare()));
        }
        if self.redis.servers.len() > 1 {
            // Spreads to the servers that lack the key, so that a hold outlives a rolling restart.
            drop(self.send("take", millis(self.redis.restart_delay), None));
        }
        Ok(Renewal::Kept)
    }

    async fn release(&mut self) -> Result<Renewal, Fault> {
        self.redis.waiters.lock().remove(&self.key);
        // Waiters are woken only if our key may have kept them out: we held the lock, won some servers, or
        // made an attempt that got no answer.
        let wake = self.token != 0 || self.split_votes > 0 || self.pause.is_zero();
        let (mut replies, mut votes) = (self.send("release", wake.into(), Some(false)), Votes::default());
        self.count(&mut replies, &mut votes, |yes, no| yes + no).await;
        if votes.yes.len() + votes.no.len() < self.majority() {
            return Err(votes.fault(self.spare()));
        }
        if self.token != 0 {
            let _ = timeout(STRAGGLERS, self.count(&mut replies, &mut votes, |yes, no| yes.max(no))).await;
        }
        Ok(if votes.no.len() > self.spare() { Renewal::Gone(LossReason::NodeDeleted) } else { Renewal::Kept })
    }
}

fn millis(span: Duration) -> i64 {
    span.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(i64::MAX)
}
