//! Redis and Redlock: a key with a random value on a majority of the servers, of which there may be one.

mod link;
mod server;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{Stream, StreamExt};
use link::{Link, Step, Waiters};
use server::Server;
pub(super) use server::parse;
use tokio::sync::Notify;
use tokio::task::yield_now;
use tokio::time::timeout;

use super::DelayKind;
use super::backend::{Acquisition, Answer, Backend, CleanUps, Countdown, Fault, Grant, Renewal, Timing};
use super::connection::SharedConnection;
use crate::error::{Cause, LossReason};
use crate::time::Moment;

/// Sent whole each time. With `EVALSHA`, a step that had to load it first could be overtaken.
const SCRIPT: &str = include_str!("steps.lua");
/// The last token, the ends of the holds, and when a promotion was first seen.
const SHARED_KEYS: [&str; 3] = ["zklock-token", "zklock-deadlines", "zklock-promotion"];
/// How long a release that a majority has confirmed waits for the others, to learn whether the lock still stood.
const STRAGGLERS: Duration = Duration::from_millis(250);

/// The script's verdicts.
const NO: i64 = 0;
const YES: i64 = 1;
const EVICTED: i64 = 2;
const STARTED: i64 = 3;

/// The script's verdict and its number.
type Reply = Result<(i64, i64), Fault>;

pub(super) struct Redis {
    servers: Vec<(Server, SharedConnection<Rc<Link>>)>,
    waiters: Waiters,
    clean_ups: CleanUps,
    restart_delay: Duration,
    timing: Timing,
}

impl Redis {
    pub(super) fn new(servers: Vec<Server>, restart_delay: Duration, timing: Timing) -> Self {
        let servers = servers.into_iter().map(|server| (server, SharedConnection::new(timing, 1, 1024))).collect();
        Self { servers, waiters: Waiters::default(), clean_ups: CleanUps::default(), restart_delay, timing }
    }

    /// A yes counts only once the `needed` replicas have it, which are the most that the hold has met.
    /// So a holder cannot go on with an old primary when one of them has been promoted.
    async fn ask(&self, server: usize, name: &str, step: &Step, needed: &Cell<usize>) -> Reply {
        let (server, connection) = &self.servers[server];
        let connect = async |_| Link::open(server, self.waiters.clone()).await;
        let send = async |link: Rc<Link>| {
            let reply @ (verdict, _, replicas) = link.send(step).await?;
            if name == "take" && verdict == YES {
                link.note_replicas(replicas)?;
            }
            Ok((reply, link, Moment::now()))
        };
        connection.discard_if(|link| link.is_closed());
        let ((verdict, number, replicas), link, written) = connection.ask(connect, send).await?;
        needed.set(needed.get().max(replicas));
        let needed = needed.get();
        // A Redlock's grant is confirmed by the renewal that agrees on its token.
        let counts = name == "renew" || name == "take" && self.servers.len() == 1;
        if verdict != YES || needed == 0 || !counts {
            return Ok((verdict, number));
        }
        // Less than a server may be silent for.
        let limit = self.timing.request_timeout() * 3 / 4;
        let confirm = async |_| link.replicated(written, needed, limit).await;
        let confirmed = if replicas < needed { replicas } else { connection.ask(connect, confirm).await? };
        if confirmed < needed {
            return Err(Fault::NotYet(format!(
                "only {confirmed} of the server's {needed} replicas have the lock; revive the others, or drop them with CLIENT KILL"
            ).into()));
        }
        Ok((verdict, number))
    }
}

impl Backend for Redis {
    fn acquisition(self: Rc<Self>, path: &str) -> impl Acquisition {
        let (key, owner) = (format!("zklock:{path}"), format!("{}:", uuid::Uuid::new_v4().simple()));
        let replicas = no_replicas(&self);
        let (round, token, wake_up, pause, split_votes) = Default::default();
        RedisAcquisition { redis: self, key, owner, round, token, replicas, wake_up, pause, split_votes }
    }
}

/// The servers' answers to one step, with the number that came with each.
#[derive(Default)]
struct Votes {
    yes: Vec<i64>,
    no: Vec<i64>,
    /// Whether a no came from a server that has only the hold's deadline left.
    evicted: bool,
    faults: Vec<Fault>,
}

impl Votes {
    fn add(&mut self, reply: Reply) {
        match reply {
            Ok((YES, number)) => self.yes.push(number),
            Ok((verdict @ (NO | EVICTED), left)) => {
                self.no.push(left);
                self.evicted |= verdict == EVICTED;
            }
            Ok((verdict, left)) => {
                let kind = if verdict == STARTED { DelayKind::RedisStarted } else { DelayKind::RedisPromoted };
                self.faults.push(Fault::NotYet(Cause::of(countdown(kind, left).now())));
            }
            Err(fault) => self.faults.push(fault),
        }
    }

    /// A refusal ends the call only if so many servers refuse that no majority is left.
    fn fault(self, spare: usize) -> Fault {
        let (temporary, permanent): (Vec<_>, Vec<_>) = self.faults.into_iter().partition(Fault::may_pass);
        let arrived = !self.yes.is_empty() || temporary.iter().any(|fault| matches!(fault, Fault::Down(_)));
        let faults = if permanent.len() > spare { permanent } else { temporary };
        match faults.into_iter().min_by_key(|fault| !matches!(fault, Fault::NotYet(_))) {
            Some(Fault::Unsent(cause)) if arrived => Fault::Down(cause),
            fault => fault.unwrap_or_else(|| Fault::Down("no majority".into())),
        }
    }
}

fn countdown(kind: DelayKind, millis: i64) -> Countdown {
    Countdown { kind, until: Moment::now() + Duration::from_millis(millis.unsigned_abs()) }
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
    /// For each server, the most replicas that it has had since the last attempt began.
    replicas: Rc<[Cell<usize>]>,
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
    fn send(&self, name: &'static str, extra: i64, listen: Option<bool>) -> impl Stream<Item = Reply> + Unpin + use<> {
        let mut eval = redis::cmd("EVAL");
        eval.arg(SCRIPT).arg(4).arg(&self.key).arg(&SHARED_KEYS).arg(name).arg(&self.owner).arg(self.round);
        eval.arg(millis(self.redis.timing.ttl)).arg(extra);
        let step = Rc::new(Step { eval, key: self.key.clone(), listen: listen.filter(|_| self.wake_up.is_some()) });
        let ask = |server| {
            let (redis, step, replicas) = (self.redis.clone(), step.clone(), self.replicas.clone());
            tokio::task::spawn_local(async move { redis.ask(server, name, &step, &replicas[server]).await })
        };
        let replies: FuturesUnordered<_> = (0..self.redis.servers.len()).map(ask).collect();
        replies.map(|reply| reply.unwrap_or_else(|error| Err(Fault::Down(Cause::of(error)))))
    }

    /// Counts answers until a majority has said the same, so that a silent minority costs no time.
    async fn vote(&self, name: &'static str, extra: i64, listen: Option<bool>) -> Votes {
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
            votes.add(reply);
        }
    }
}

impl Acquisition for RedisAcquisition {
    async fn attempt(&mut self) -> Result<Answer, Fault> {
        self.round += 1;
        (self.pause, self.replicas) = (Duration::ZERO, no_replicas(&self.redis));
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
        if votes.evicted {
            return Ok(Answer::Delayed(countdown(DelayKind::KeyGone, votes.no.into_iter().max().unwrap_or(0))));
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
        // The runtime reads its sockets, and then the client sees if one has closed. A release that
        // went there could not be told from one that has arrived.
        yield_now().await;
        yield_now().await;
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
        if votes.yes.contains(&1) {
            let refusal =
                Fault::Refused("the Redis user needs +zscore, +zrem, +publish and the channels &zklock*".into());
            self.redis.clean_ups.refused("its deadline or to wake waiters, so the next holder may be late", &refusal);
        }
        Ok(if votes.no.len() > self.spare() { Renewal::Gone(LossReason::NodeDeleted) } else { Renewal::Kept })
    }
}

fn no_replicas(redis: &Redis) -> Rc<[Cell<usize>]> {
    redis.servers.iter().map(|_| Cell::new(0)).collect()
}

fn millis(span: Duration) -> i64 {
    span.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(i64::MAX)
}
