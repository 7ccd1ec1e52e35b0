//! Kubernetes: a `coordination.k8s.io` Lease, used as client-go's leader election uses it.
//!
//! The server enforces nothing but the version of each write. A rival may take a Lease once it has itself
//! seen no change to it for the Lease's duration, so no two wall clocks have to agree.

mod cluster;

use std::cell::RefCell;
use std::collections::HashMap;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

pub(super) use cluster::Cluster;
use cluster::{fault, lease_name};
use futures_util::StreamExt;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{PostParams, WatchEvent, WatchParams};
use kube::{Api, ResourceExt};
use tokio::task::{JoinHandle, spawn_local};

use super::backend::{Acquisition, Answer, Backend, Delay, Fault, Grant, Renewal, Timing};
use super::connection::{SharedConnection, Watches};
use crate::error::LossReason;
use crate::time::Moment;

/// Past this many, the sightings of Leases are forgotten. That only makes their next waiter wait longer.
const MOST_SIGHTINGS: usize = 65_536;

pub(super) struct Kubernetes {
    cluster: Cluster,
    api: SharedConnection<Api<Lease>>,
    /// A watch uses up its connection. With a pool of its own, it leaves renewals one that is open.
    watching: SharedConnection<Api<Lease>>,
    watches: Watches,
    /// For each Lease of someone else, its version and when that was first seen. It outlasts a call, so that
    /// short waits add up.
    sightings: RefCell<HashMap<String, (i64, Moment)>>,
    identity: String,
    timing: Timing,
}

impl Kubernetes {
    pub(super) fn new(cluster: Cluster, identity: String, timing: Timing) -> Self {
        let (watches, sightings) = Default::default();
        let [api, watching] = [(); 2].map(|()| SharedConnection::new(timing, 1, 32));
        Self { cluster, api, watching, watches, sightings, identity, timing }
    }

    async fn ask<T>(
        &self,
        action: &'static str,
        request: impl AsyncFnOnce(Api<Lease>) -> kube::Result<T>,
    ) -> Result<T, Fault> {
        let request = async |api| request(api).await.map_err(|error| fault(action, error));
        self.api.ask(async |_| self.cluster.connect().await, request).await
    }

    async fn get(&self, name: &str) -> Result<Option<Lease>, Fault> {
        self.ask("get the Lease of", async |api| api.get_opt(name).await).await
    }

    /// Creates `lease`, or replaces the version that it was read at. `None` if someone else was first.
    /// Its uid keeps a late write from making a deleted Lease again.
    async fn write(self: Rc<Self>, lease: Lease) -> Result<Option<Lease>, Fault> {
        let (new, params) = (lease.metadata.resource_version.is_none(), PostParams::default());
        let write = async |api: Api<Lease>| match if new {
            api.create(&params, &lease).await
        } else {
            api.replace(&lease.name_any(), &params, &lease).await
        } {
            Err(kube::Error::Api(status)) if status.code == 409 || status.code == 404 && !new => Ok(None),
            outcome => outcome.map(Some),
        };
        self.ask(if new { "create the Lease of" } else { "update the Lease of" }, write).await
    }

    /// Returns when the Lease may no longer be at `seen`.
    async fn watch(&self, name: &str, seen: i64) -> Result<(), Fault> {
        const ACTION: &str = "watch the Lease of";
        let params = WatchParams::default().fields(&format!("metadata.name={name}")).disable_bookmarks();
        // If that version is too old for the server, the watch starts from the present.
        for start in [seen.to_string(), "0".into()] {
            let open = async |api: Api<Lease>| api.watch(&params, &start).await.map_err(|error| fault(ACTION, error));
            let mut events = pin!(self.watching.ask(async |_| self.cluster.connect().await, open).await?);
            loop {
                match events.next().await.transpose().map_err(|error| fault(ACTION, error))? {
                    Some(WatchEvent::Error(status)) if status.code == 410 => break,
                    Some(WatchEvent::Error(status)) => return Err(fault(ACTION, kube::Error::Api(status))),
                    Some(WatchEvent::Added(lease) | WatchEvent::Modified(lease)) if version(&lease)? <= seen => {}
                    Some(_) => return Ok(()),
                    None => return Err(Fault::Down("the server ended a watch".into())),
                }
            }
        }
        Err(Fault::Down("the server refused a watch".into()))
    }

    /// How long the holder of `lease` still has, if it does not renew.
    fn time_left(&self, lease: &Lease) -> Result<Duration, Fault> {
        let (mut sightings, sighting) = (self.sightings.borrow_mut(), (version(lease)?, Moment::now()));
        if sightings.len() >= MOST_SIGHTINGS {
            sightings.clear();
        }
        let first = sightings.entry(lease.name_any()).or_insert(sighting);
        if first.0 != sighting.0 {
            *first = sighting;
        }
        Ok((first.1 + duration(lease)).since(sighting.1))
    }
}

fn version(lease: &Lease) -> Result<i64, Fault> {
    let version = lease.metadata.resource_version.as_ref().and_then(|version| version.parse().ok());
    version
        .ok_or_else(|| Fault::Refused("the server's resource versions are not numbers, so they are no tokens".into()))
}

/// Empty if it is free.
fn holder(lease: &Lease) -> &str {
    lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()).unwrap_or_default()
}

fn duration(lease: &Lease) -> Duration {
    Duration::from_secs(lease.spec.as_ref().and_then(|spec| spec.lease_duration_seconds?.try_into().ok()).unwrap_or(0))
}

/// Whether it has run out by our wall clock. That only decides whether a try is worth a wait.
fn looks_old(lease: &Lease) -> bool {
    let renewed = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref());
    renewed.is_none_or(|renewed| Timestamp::now().duration_since(renewed.0).unsigned_abs() > duration(lease))
}

impl Backend for Kubernetes {
    const ATTEMPTS: usize = 16;

    fn acquisition(self: Rc<Self>, path: &str) -> impl Acquisition {
        // To client-go, whoever has the holder's identity is the holder.
        let identity = format!("{}_{}", self.identity, uuid::Uuid::new_v4());
        let (ours, writing, rival) = Default::default();
        LeaseAcquisition {
            kubernetes: self,
            name: lease_name(path),
            identity,
            ours,
            has_written: false,
            writing,
            rival,
        }
    }
}

struct LeaseAcquisition {
    kubernetes: Rc<Kubernetes>,
    name: String,
    identity: String,
    /// The Lease as we last wrote it. `None` if a later write may have changed it.
    ours: Option<Box<Lease>>,
    has_written: bool,
    /// The last write. It goes on when its call is dropped, so that the release can come after it.
    writing: Option<JoinHandle<Result<Option<Lease>, Fault>>>,
    /// The version of someone else's Lease that the last attempt found, and when that runs out.
    rival: Option<(i64, Moment)>,
}

impl LeaseAcquisition {
    /// Writes `lease` with a new `holder`, or none. Returns its new version, unless someone else was first.
    async fn write(&mut self, mut lease: Lease, holder: Option<String>) -> Result<Option<i64>, Fault> {
        let (now, spec) = (Some(MicroTime(Timestamp::now())), lease.spec.get_or_insert_default());
        if holder.is_some() && spec.holder_identity != holder {
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        // client-go compares times in whole seconds, so it can take a Lease up to one second early.
        let seconds = if holder.is_some() { self.kubernetes.timing.ttl.as_secs_f64().ceil() as i32 + 1 } else { 1 };
        (spec.holder_identity, spec.renew_time) = (Some(holder.unwrap_or_default()), now);
        (spec.lease_duration_seconds, self.ours, self.has_written) = (Some(seconds), None, true);
        self.writing = Some(spawn_local(self.kubernetes.clone().write(lease)));
        self.finish_writing().await?;
        self.ours.as_deref().map(version).transpose()
    }

    async fn finish_writing(&mut self) -> Result<(), Fault> {
        if let Some(writing) = &mut self.writing {
            let outcome = writing.await;
            self.writing = None;
            self.ours = outcome.map_err(|error| Fault::Down(error.to_string()))??.map(Box::new);
        }
        Ok(())
    }

    /// Reads the Lease, and returns it if it is ours.
    async fn read_ours(&self) -> Result<Result<Lease, LossReason>, Fault> {
        let lease = self.kubernetes.get(&self.name).await?.ok_or(LossReason::NodeDeleted);
        Ok(lease
            .and_then(|lease| if holder(&lease) == self.identity { Ok(lease) } else { Err(LossReason::Superseded) }))
    }

    /// Renews or releases the Lease, if it is still ours.
    async fn rewrite(&mut self, new_holder: Option<String>) -> Result<Renewal, Fault> {
        self.finish_writing().await?;
        loop {
            let lease = match self.ours.take().filter(|lease| holder(lease) == self.identity) {
                Some(lease) => *lease,
                None => match self.read_ours().await? {
                    Ok(lease) => lease,
                    Err(reason) => return Ok(Renewal::Gone(reason)),
                },
            };
            if self.write(lease, new_holder.clone()).await?.is_some() {
                return Ok(Renewal::Kept);
            }
        }
    }
}

impl Acquisition for LeaseAcquisition {
    async fn attempt(&mut self) -> Result<Answer, Fault> {
        loop {
            let mut lease = self.kubernetes.get(&self.name).await?.unwrap_or_default();
            if !["", &self.identity].contains(&holder(&lease))
                && let left = self.kubernetes.time_left(&lease)?
                && !left.is_zero()
            {
                let version = version(&lease)?;
                let renewed =
                    self.rival.replace((version, Moment::now() + left)).is_some_and(|rival| rival.0 != version);
                let cause = "the holder of its Lease seems to have stopped renewing it";
                let delay = Delay { until: Moment::now() + left, cause, setting: Delay::HOLDERS_TTL };
                return Ok(if looks_old(&lease) && !renewed { Answer::Doubtful(delay) } else { Answer::Taken });
            }
            lease.metadata.name = Some(self.name.clone());
            let since = Moment::now();
            if let Some(token) = self.write(lease, Some(self.identity.clone())).await? {
                self.kubernetes.sightings.borrow_mut().remove(&self.name);
                return Ok(Answer::Granted(Grant { token, node: self.name.clone(), since }));
            }
        }
    }

    async fn wait(&mut self) -> Result<(), Fault> {
        let (kubernetes, Some((version, until))) = (&self.kubernetes, self.rival) else { return Ok(()) };
        // The server ends a watch after about five minutes.
        let limit = until.since(Moment::now()).min(kubernetes.timing.renewal_interval()).min(Duration::from_secs(240));
        kubernetes.watches.wait(limit, kubernetes.watch(&self.name, version)).await
    }

    async fn renew(&mut self) -> Result<Renewal, Fault> {
        self.rewrite(Some(self.identity.clone())).await
    }

    async fn lost(&mut self) -> Result<LossReason, Fault> {
        let watch = async {
            let mut seen = self.ours.as_deref().map_or(Ok(0), version)?;
            loop {
                self.kubernetes.watch(&self.name, seen).await?;
                match self.read_ours().await? {
                    Ok(lease) => seen = version(&lease)?,
                    Err(reason) => return Ok(reason),
                }
            }
        };
        self.kubernetes.watches.guard(watch).await
    }

    /// The Lease stays. Deleting it would end the hold of whoever had taken it meanwhile.
    async fn release(&mut self) -> Result<Renewal, Fault> {
        if self.has_written { self.rewrite(None).await } else { Ok(Renewal::Kept) }
    }
}
