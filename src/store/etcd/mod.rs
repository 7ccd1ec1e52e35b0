//! etcd: each contender has an etcd lease and a key, and the lowest create revision holds the lock.
//!
//! The keys are those of `etcdctl lock` and Go's `concurrency.Mutex`: `<path>/<etcd lease id in hex>`.

mod members;

use std::rc::Rc;

use etcd_client::{
    Client, Error as EtcdError, EventType, GetOptions, GetResponse, KeyValue, LeaseGrantOptions, PutOptions, SortOrder,
    SortTarget, Txn, TxnOp, TxnOpResponse, WatchOptions, WatchStream,
};
pub(super) use members::Etcd;

use super::backend::{Acquisition, Answer, Backend, Fault, Grant, Renewal};
use super::connection::BEFORE_WATCHING;
use crate::error::LossReason;
use crate::time::Moment;

/// How many keys to read at first. More than two, to see past a few locks on longer paths.
const PAGE: i64 = 8;

impl Backend for Etcd {
    /// Each costs the cluster an etcd lease to renew. Up to this many keep their order with other stores' waiters.
    const CONTENDERS: usize = 8;

    fn acquisition(self: Rc<Self>, path: &str) -> impl Acquisition {
        EtcdAcquisition {
            etcd: self,
            prefix: format!("{path}/"),
            etcd_lease: 0,
            renewed: None,
            revision: 0,
            ahead: Vec::new(),
            granted: false,
            seen: 0,
            own_watch: None,
        }
    }
}

struct EtcdAcquisition {
    etcd: Rc<Etcd>,
    prefix: String,
    /// Its id is chosen here, so that it can be revoked even if no reply ever came. Zero at first.
    etcd_lease: i64,
    /// When the last confirmed grant or renewal of the etcd lease was sent.
    renewed: Option<Moment>,
    /// The create revision of our key, or zero if it may not exist.
    revision: i64,
    /// The key just before ours, which `wait` watches.
    ahead: Vec<u8>,
    granted: bool,
    /// The latest revision at which our key is known to have stood.
    seen: i64,
    /// A holder's watch on its key, from `seen` on. It lasts from one renewal to the next.
    own_watch: Option<Box<WatchStream>>,
}

impl EtcdAcquisition {
    fn key(&self) -> String {
        self.key_of(self.etcd_lease)
    }

    /// Go prints a negative number with a sign.
    fn key_of(&self, etcd_lease: i64) -> String {
        format!("{}{}{:x}", self.prefix, if etcd_lease < 0 { "-" } else { "" }, etcd_lease.unsigned_abs())
    }

    /// Makes sure of an etcd lease with most of its time left, and returns when that time began.
    async fn fresh_etcd_lease(&mut self) -> Result<Moment, Fault> {
        if self.renewed.is_some_and(|renewed| Moment::now().since(renewed) > self.etcd.timing.ttl / 6)
            && let Renewal::Gone(_) = self.renew().await?
        {
            self.renewed = None;
        }
        if let Some(renewed) = self.renewed {
            return Ok(renewed);
        }
        // An earlier etcd lease has no key by now, so it can be left to expire.
        (self.etcd_lease, self.revision) = ((uuid::Uuid::new_v4().as_u64_pair().1 as i64) & i64::MAX | 1, 0);
        let seconds = self.etcd.timing.ttl.as_secs_f64().ceil() as i64;
        let options = LeaseGrantOptions::new().with_id(self.etcd_lease);
        let sent = Moment::now();
        self.etcd.ask(async |mut client| client.lease_grant(seconds, Some(options)).await).await?;
        Ok(*self.renewed.insert(sent))
    }

    /// Returns the Raft term of the leader that kept the etcd lease alive, and our key as a quorum knows it afterwards.
    /// Each round trip is asked for by itself, or else a slow member would count as a silent one.
    async fn keep_alive_and_read(&self) -> Result<Option<(Option<u64>, GetResponse)>, Fault> {
        // This sends one keep-alive too, but does not show the term of its reply.
        let opened = self.etcd.ask(async |mut client| client.lease_keep_alive(self.etcd_lease).await).await?;
        let Some((mut keeper, mut replies)) = opened else { return Ok(None) };
        let keep = async |_| {
            keeper.keep_alive().await?;
            replies.message().await
        };
        let kept = self.etcd.ask(keep).await?.flatten().filter(|reply| reply.ttl() > 0);
        let term = kept.and_then(|reply| reply.header().map(|header| header.raft_term()));
        Ok(self.etcd.ask(async |mut client| client.get(self.key(), None).await).await?.map(|own| (term, own)))
    }

    /// Puts our key if it may be missing, and in the same revision reads it and the keys before it.
    /// Returns its create revision and up to `limit` keys, newest first, or `None` if our key is gone.
    async fn put_and_list(&self, limit: i64) -> Result<Option<(i64, GetResponse)>, Fault> {
        let put = TxnOp::put(self.key(), "", Some(PutOptions::new().with_lease(self.etcd_lease)));
        let queue = GetOptions::new().with_prefix().with_max_create_revision(self.revision);
        let queue = queue.with_sort(SortTarget::Create, SortOrder::Descend).with_limit(limit);
        let reads = [TxnOp::get(self.key(), None), TxnOp::get(&*self.prefix, Some(queue))];
        let steps: Vec<_> = (self.revision == 0).then_some(put).into_iter().chain(reads).collect();
        let txn = async |client: Client| {
            client.kv_client().max_decoding_message_size(usize::MAX).txn(Txn::new().and_then(steps)).await
        };
        let Some(reply) = self.etcd.ask(txn).await? else { return Ok(None) };
        let mut replies = reply.op_responses();
        match (replies.pop(), replies.pop()) {
            (Some(TxnOpResponse::Get(queue)), Some(TxnOpResponse::Get(own))) => {
                Ok(own.kvs().first().map(|own| (own.create_revision(), queue)))
            }
            _ => Err(Fault::Refused("etcd's reply lacks the keys that were asked for".into())),
        }
    }
}

impl Acquisition for EtcdAcquisition {
    async fn attempt(&mut self) -> Result<Answer, Fault> {
        self.granted = false;
        let mut limit = PAGE;
        loop {
            let since = self.fresh_etcd_lease().await?;
            let found = self.put_and_list(limit).await?;
            let Some((revision, queue)) = found.filter(|(found, _)| [0, *found].contains(&self.revision)) else {
                // Our key is gone, and with it our place. Join again at the back.
                self.release().await?;
                self.renewed = None;
                continue;
            };
            (self.revision, self.seen) = (revision, queue.header().map_or(0, |header| header.revision()).max(revision));
            // The prefix of `/a` also covers plain data, and the contenders for `/a/b`.
            let contends =
                |other: &&KeyValue| other.lease() != 0 && other.key() == self.key_of(other.lease()).as_bytes();
            match queue.kvs().iter().filter(contends).find(|other| other.create_revision() < revision) {
                Some(ahead) => {
                    self.ahead = ahead.key().into();
                    return Ok(Answer::Taken);
                }
                None if queue.more() => limit = 0,
                None => {
                    self.granted = true;
                    return Ok(Answer::Granted(Grant { token: revision, node: self.key(), since }));
                }
            }
        }
    }

    /// Watches from now and then reads, instead of watching from a revision that may be compacted.
    async fn wait(&mut self) -> Result<(), Fault> {
        let watch = async |mut client: Client| -> Result<WatchStream, EtcdError> {
            let mut events = client.watch(&*self.ahead, None).await?;
            if let Some(refusal) = events.message().await?.filter(|created| created.canceled()) {
                return Err(EtcdError::WatchError(refusal.cancel_reason().into()));
            }
            Ok(events)
        };
        let still_there = async |mut client: Client| Ok(!client.get(&*self.ahead, None).await?.kvs().is_empty());
        if let Some(mut events) = self.etcd.ask(watch).await?
            && self.etcd.ask(still_there).await? == Some(true)
        {
            // Whatever comes, be it an event, an error or nothing, the next attempt finds the truth.
            let _ = tokio::time::timeout(self.etcd.timing.renewal_interval(), events.message()).await;
        }
        Ok(())
    }

    /// A leader answers a keep-alive on its own, even if it has been deposed. So it counts only if
    /// a quorum read that follows it finds the same Raft term.
    async fn renew(&mut self) -> Result<Renewal, Fault> {
        let sent = Moment::now();
        let Some((term, own)) = self.keep_alive_and_read().await? else {
            return Ok(Renewal::Gone(LossReason::SessionExpired));
        };
        if self.revision != 0 && own.kvs().first().map(KeyValue::create_revision) != Some(self.revision) {
            return Ok(Renewal::Gone(LossReason::NodeDeleted));
        }
        if term.is_none() || term != own.header().map(|header| header.raft_term()) {
            return Err(Fault::Down("the leader changed".into()));
        }
        (self.renewed, self.seen) = (Some(sent), own.header().map_or(self.seen, |header| header.revision()));
        Ok(Renewal::Kept)
    }

    async fn lost(&mut self) -> Result<LossReason, Fault> {
        if self.own_watch.is_none() {
            tokio::time::sleep(BEFORE_WATCHING).await;
            let (key, options) = (self.key(), WatchOptions::new().with_start_revision(self.seen + 1));
            self.own_watch = Some(self.etcd.watch(key, options).await?.into());
        }
        while let Some(events) = &mut self.own_watch
            && let Some(reply) = events.message().await.ok().flatten().filter(|reply| !reply.canceled())
        {
            if reply.events().iter().any(|event| event.event_type() == EventType::Delete) {
                return Ok(LossReason::NodeDeleted);
            }
        }
        self.own_watch = None;
        Err(Fault::Down("the watch on the holder's key has ended".into()))
    }

    /// Revoking the etcd lease deletes the key, and makes a put that is still on its way fail.
    async fn release(&mut self) -> Result<Renewal, Fault> {
        self.own_watch = None;
        let (etcd, etcd_lease) = (self.etcd.clone(), self.etcd_lease);
        let revoke = async move { etcd.ask(async |mut client| client.lease_revoke(etcd_lease).await).await };
        if self.granted {
            // Only a delete says whether the key was still there.
            let reply = self.etcd.ask(async |mut client| client.delete(self.key(), None).await).await?;
            tokio::task::spawn_local(revoke);
            if reply.is_none_or(|reply| reply.deleted() == 0) {
                return Ok(Renewal::Gone(LossReason::NodeDeleted));
            }
        } else if etcd_lease != 0 {
            revoke.await?;
        }
        Ok(Renewal::Kept)
    }
}
