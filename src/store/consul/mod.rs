//! Consul: a key that a session holds, as `consul lock` does it.

mod agents;

use std::rc::Rc;
use std::time::Duration;

pub(super) use agents::Agents;
use agents::Reply;
use serde_json::{Value, json};
use tokio::task::spawn_local;

use super::DelayKind;
use super::backend::{Acquisition, Answer, Backend, CleanUps, Countdown, Fault, Grant, Renewal, Timing};
use super::http::{LastWrite, Watches};
use crate::error::LossReason;
use crate::time::Moment;

/// The flags by which `consul lock` knows a key for a lock's.
const FLAGS: u64 = 0x2ddc_cbc0_58a5_0c18;
/// Consul shortens any longer lock-delay to this, so no lease may be longer.
pub(super) const LONGEST_LOCK_DELAY: Duration = Duration::from_secs(60);
/// Between attempts while a crashed holder's lock-delay lasts. Its end changes no key.
const DELAY_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Consul {
    agents: Agents,
    watches: Watches,
    clean_ups: CleanUps,
    identity: String,
    timing: Timing,
}

impl Consul {
    pub(super) fn new(agents: Agents, identity: String, timing: Timing) -> Self {
        Self { agents, watches: Watches::default(), clean_ups: CleanUps::default(), identity, timing }
    }

    /// A health check would end the session for nothing. It still ends with no warning to the holder when its
    /// agent leaves, so the lock-delay covers what may be left of the holder's lease.
    async fn create_session(&self) -> Result<String, Fault> {
        let ttl = format!("{}ms", self.timing.ttl.as_nanos().div_ceil(1_000_000));
        let session = json!({ "Name": self.identity, "TTL": ttl, "LockDelay": ttl, "Checks": [], "NodeChecks": [] });
        let reply = self.agents.put("create a session for", "session/create", &session).await?;
        reply.body["ID"].as_str().map(String::from).ok_or_else(not_consul)
    }

    /// Returns whether the session still exists.
    async fn renew_session(&self, id: &str) -> Result<bool, Fault> {
        let reply = self.agents.put("renew a session for", &format!("session/renew/{id}"), &Value::Null).await?;
        Ok(reply.status.is_success())
    }

    /// That makes a lock that is still on its way fail. A session that may not be destroyed runs out by itself.
    async fn destroy_session(self: Rc<Self>, id: String) -> Result<(), Fault> {
        let destroyed = self.agents.put("destroy a session for", &format!("session/destroy/{id}"), &Value::Null).await;
        self.clean_ups.forgive("a session", destroyed)
    }

    async fn transaction(self: Rc<Self>, steps: [Value; 2]) -> Result<Reply, Fault> {
        self.agents.put("write the key of", "txn", &steps.into_iter().map(|step| json!({ "KV": step })).collect()).await
    }
}

fn not_consul() -> Fault {
    Fault::Refused("the reply is not Consul's; check the address".into())
}

/// As Go's `path.Join(path, ".lock")`, without a leading slash.
fn key_of(path: &str) -> String {
    let mut names = Vec::new();
    for name in path.split('/').chain([".lock"]) {
        match name {
            "" | "." => {}
            ".." => drop(names.pop()),
            name => names.push(name),
        }
    }
    names.join("/")
}

impl Backend for Consul {
    const ATTEMPTS: usize = 12;

    fn acquisition(self: Rc<Self>, path: &str) -> impl Acquisition {
        let (session, index, delayed, locking, may_hold, granted) = Default::default();
        ConsulAcquisition { consul: self, key: key_of(path), session, index, delayed, locking, may_hold, granted }
    }
}

struct ConsulAcquisition {
    consul: Rc<Consul>,
    key: String,
    /// Its id, and when the last confirmed create or renewal was sent. It is made once the key is free.
    session: Option<(String, Moment)>,
    /// Of the last read or write of the key.
    index: u64,
    /// When the present lock-delay was first met.
    delayed: Option<Moment>,
    /// The last transaction that locks.
    locking: LastWrite<Reply>,
    /// Whether the session may have the key.
    may_hold: bool,
    granted: bool,
}

impl ConsulAcquisition {
    /// The key's entry, or null if it is missing.
    async fn read(&mut self) -> Result<Value, Fault> {
        let reply = self.consul.agents.read(&self.key).await?;
        self.index = reply.index;
        Ok(reply.body[0].clone())
    }

    fn holds(&self, entry: &Value) -> bool {
        self.session.as_ref().is_some_and(|(id, _)| entry["Session"] == **id)
    }

    async fn finish_locking(&mut self) -> Option<Result<Reply, Fault>> {
        let outcome = self.locking.finish().await?;
        self.granted = outcome.as_ref().is_ok_and(|reply| reply.status.is_success());
        self.may_hold |= self.granted || matches!(outcome, Err(Fault::Down(_)));
        Some(outcome)
    }

    /// A session with most of its time left, and when that time began.
    async fn fresh_session(&mut self) -> Result<(String, Moment), Fault> {
        let sent = Moment::now();
        let session = match self.session.clone() {
            Some((id, since)) if sent.since(since) < self.consul.timing.ttl / 6 => (id, since),
            Some((id, _)) if self.consul.renew_session(&id).await? => (id, sent),
            _ => (self.consul.create_session().await?, sent),
        };
        Ok(self.session.insert(session).clone())
    }
}

impl Acquisition for ConsulAcquisition {
    async fn attempt(&mut self) -> Result<Answer, Fault> {
        loop {
            let entry = self.read().await?;
            if !entry.is_null() && entry["Flags"] != FLAGS {
                return Err(Fault::Refused(format!("the key {:?} is a semaphore's, or other data", self.key).into()));
            } else if entry["Session"].as_str().is_some_and(|id| !id.is_empty()) && !self.holds(&entry) {
                self.delayed = None;
                return Ok(Answer::Taken);
            }
            let (session, since) = self.fresh_session().await?;
            let unchanged = match entry["ModifyIndex"].as_u64() {
                Some(index) => json!({ "Verb": "check-index", "Key": self.key, "Index": index }),
                None => json!({ "Verb": "check-not-exists", "Key": self.key }),
            };
            let lock = json!({ "Verb": "lock", "Key": self.key, "Flags": FLAGS, "Session": session });
            self.locking.start(self.consul.clone().transaction([unchanged, lock]));
            let Some(reply) = self.finish_locking().await.transpose()? else { continue };
            if reply.status.is_success() {
                let locked = reply.body["Results"].as_array().and_then(|results| results.last());
                let token = locked.and_then(|result| result["KV"]["ModifyIndex"].as_i64()).ok_or_else(not_consul)?;
                self.index = token.cast_unsigned();
                return Ok(Answer::Granted(Grant { token, node: self.key.clone(), since }));
            }
            let error = &reply.body["Errors"][0];
            match error["What"].as_str().ok_or_else(not_consul)? {
                what if what.contains("lock delay") => {
                    // Consul does not say when the delay ends, so the holder is taken to have had our TTL.
                    let until = *self.delayed.get_or_insert_with(Moment::now) + self.consul.timing.ttl;
                    return Ok(Answer::Delayed(Countdown { kind: DelayKind::LockDelay, until }));
                }
                // Someone else was first.
                _ if error["OpIndex"] == 0 => {}
                what => {
                    self.session.take_if(|_| what.contains("invalid session"));
                    return Err(Fault::Down(format!("{what:?}").into()));
                }
            }
        }
    }

    async fn wait(&mut self) -> Result<(), Fault> {
        let Consul { agents, watches, timing, .. } = &*self.consul;
        let limit = if self.delayed.is_some() { DELAY_PAUSE } else { timing.renewal_interval() };
        watches.wait(limit, agents.watch(&self.key, self.index, limit)).await
    }

    /// A deposed leader may still answer a renewal, and a session outlives its key. So it counts only if
    /// a consistent read then finds the key ours.
    async fn renew(&mut self) -> Result<Renewal, Fault> {
        let Some((id, _)) = &self.session else { return Ok(Renewal::Gone(LossReason::SessionExpired)) };
        if !self.consul.renew_session(id).await? {
            return Ok(Renewal::Gone(LossReason::SessionExpired));
        }
        let entry = self.read().await?;
        Ok(if self.holds(&entry) { Renewal::Kept } else { Renewal::Gone(LossReason::NodeDeleted) })
    }

    async fn lost(&mut self) -> Result<LossReason, Fault> {
        let consul = self.consul.clone();
        let watch = async {
            loop {
                consul.agents.watch(&self.key, self.index, consul.timing.renewal_interval()).await?;
                let entry = self.read().await?;
                if !self.holds(&entry) {
                    return Ok(if entry.is_null() { LossReason::NodeDeleted } else { LossReason::SessionExpired });
                }
            }
        };
        consul.watches.guard(watch).await
    }

    /// The key goes first, since a session that is destroyed with it starts a lock-delay.
    async fn release(&mut self) -> Result<Renewal, Fault> {
        self.finish_locking().await;
        let Some((id, _)) = self.session.clone() else { return Ok(Renewal::Kept) };
        let ours = json!({ "Verb": "check-session", "Key": self.key, "Session": id });
        let delete = self.consul.clone().transaction([ours, json!({ "Verb": "delete", "Key": self.key })]);
        let stood = !self.may_hold || delete.await?.status.is_success();
        let destroy = self.consul.clone().destroy_session(id);
        if self.granted {
            spawn_local(destroy);
        } else {
            destroy.await?;
        }
        Ok(if stood { Renewal::Kept } else { Renewal::Gone(LossReason::NodeDeleted) })
    }
}
