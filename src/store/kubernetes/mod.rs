//! Kubernetes: a `coordination.k8s.io` Lease, used as client-go's leader election uses it.
//!
//! The server enforces nothing but the version of each write. A rival may take a Lease once it has itself
//! seen no change to it for the Lease's duration, so no two wall clocks have to agree. Versions come from one
//! counter for all Leases, so one that is deleted and made again repeats none.
//!
//! The crate `kube` is not used, since it needs `k8s-openapi`. That builds only with exactly one version feature,
//! so it would fail either the applications that choose one or those that do not.

mod access;
mod api;
mod cluster;
mod kubeconfig;
mod lease;
mod logins;
mod plugin;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use api::Api;
pub(super) use cluster::Cluster;
use lease::{Lease, lease_name};
use reqwest::Method;
use serde_json::Value;

use super::DelayKind;
use super::backend::{Acquisition, Answer, Backend, CleanUps, Countdown, Fault, Grant, Renewal, Timing};
use super::http::{LastWrite, Watches};
use crate::error::LossReason;
use crate::time::Moment;

/// Past this many, the sightings of Leases are forgotten. That only makes their next waiter wait longer.
const MOST_SIGHTINGS: usize = 65_536;

/// The version of someone else's Lease, and when it runs out.
type Sighting = (Option<i64>, Moment);

pub(super) struct Kubernetes {
    api: Api,
    watches: Watches,
    /// They outlast a call, so that short waits add up.
    sightings: RefCell<HashMap<String, Sighting>>,
    clean_ups: CleanUps,
    identity: String,
    timing: Timing,
}

impl Kubernetes {
    pub(super) fn new(cluster: Cluster, identity: String, timing: Timing) -> Self {
        let (watches, sightings, clean_ups) = Default::default();
        Self { api: Api::new(cluster, timing), watches, sightings, clean_ups, identity, timing }
    }

    /// When the holder of `lease` runs out of time, if it does not renew.
    fn runs_out(&self, name: &str, lease: &Lease) -> Moment {
        let (mut sightings, sighting) =
            (self.sightings.borrow_mut(), (lease.version, Moment::now() + lease.duration()));
        if sightings.len() >= MOST_SIGHTINGS {
            sightings.clear();
        }
        let first = sightings.entry(name.into()).or_insert(sighting);
        if first.0 != sighting.0 {
            *first = sighting;
        }
        first.1
    }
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
    ours: Option<Lease>,
    has_written: bool,
    writing: LastWrite<Option<Value>>,
    /// What the last attempt found.
    rival: Option<Sighting>,
}

impl LeaseAcquisition {
    /// Takes or renews `lease`, or creates it. Returns its new version, unless someone else was first.
    async fn hold(&mut self, lease: Lease) -> Result<Option<i64>, Fault> {
        let (kubernetes, name) = (self.kubernetes.clone(), self.name.clone());
        let method = if lease.version.is_some() { Method::PUT } else { Method::POST };
        let body = lease.given_to(&self.identity, kubernetes.timing.ttl);
        (self.ours, self.has_written) = (None, true);
        self.writing.start(async move { kubernetes.api.ask(method, &name, Some(body)).await });
        self.finish_writing().await?;
        Ok(self.ours.as_ref().and_then(|lease| lease.version))
    }

    async fn finish_writing(&mut self) -> Result<(), Fault> {
        if let Some(outcome) = self.writing.finish().await {
            self.ours = outcome?.map(Lease::parse).transpose()?;
        }
        Ok(())
    }

    /// Deletes or empties `lease`. Returns false if someone else was first.
    async fn free(&self, lease: Lease) -> Result<bool, Fault> {
        let Kubernetes { api, clean_ups, .. } = &*self.kubernetes;
        if let Some(deletion) = lease.deletion().filter(|_| !clean_ups.any_refused()) {
            match api.ask(Method::DELETE, &self.name, Some(deletion)).await {
                Err(fault @ (Fault::Denied(_) | Fault::Refused(_))) => {
                    clean_ups.refused("its Lease; give the Role `delete`", &fault);
                }
                outcome => return Ok(outcome?.is_some()),
            }
        }
        Ok(api.ask(Method::PUT, &self.name, Some(lease.given_to("", Duration::ZERO))).await?.is_some())
    }

    /// Reads the Lease, and returns it if it is ours.
    async fn read_ours(&self) -> Result<Result<Lease, LossReason>, Fault> {
        let lease = self.kubernetes.api.get(&self.name).await?.ok_or(LossReason::NodeDeleted);
        Ok(lease
            .and_then(|lease| if lease.holder() == self.identity { Ok(lease) } else { Err(LossReason::Superseded) }))
    }

    /// Renews the Lease if it is to be `kept`, or else releases it, if it is still ours.
    async fn rewrite(&mut self, kept: bool) -> Result<Renewal, Fault> {
        self.finish_writing().await?;
        loop {
            let lease = match self.ours.take().filter(|lease| lease.holder() == self.identity) {
                Some(lease) => lease,
                None => match self.read_ours().await? {
                    Ok(lease) => lease,
                    Err(reason) => return Ok(Renewal::Gone(reason)),
                },
            };
            if if kept { self.hold(lease).await?.is_some() } else { self.free(lease).await? } {
                return Ok(Renewal::Kept);
            }
        }
    }
}

impl Acquisition for LeaseAcquisition {
    async fn attempt(&mut self) -> Result<Answer, Fault> {
        loop {
            let lease = self.kubernetes.api.get(&self.name).await?.unwrap_or_else(|| Lease::missing(&self.name));
            if !["", &self.identity].contains(&lease.holder())
                && let until = self.kubernetes.runs_out(&self.name, &lease)
                && Moment::now() < until
            {
                let renewed = self.rival.replace((lease.version, until)).is_some_and(|rival| rival.0 != lease.version);
                let delay = Countdown { kind: DelayKind::LeaseNotRenewed, until };
                return Ok(if lease.looks_old() && !renewed { Answer::Doubtful(delay) } else { Answer::Taken });
            }
            let since = Moment::now();
            if let Some(token) = self.hold(lease).await? {
                self.kubernetes.sightings.borrow_mut().remove(&self.name);
                return Ok(Answer::Granted(Grant { token, node: self.name.clone(), since }));
            }
        }
    }

    async fn wait(&mut self) -> Result<(), Fault> {
        let (kubernetes, Some((version, until))) = (&self.kubernetes, self.rival) else { return Ok(()) };
        // The server ends a watch after about five minutes.
        let limit = until.since(Moment::now()).min(kubernetes.timing.renewal_interval()).min(Duration::from_secs(240));
        kubernetes.watches.wait(limit, kubernetes.api.watch(&self.name, version)).await
    }

    async fn renew(&mut self) -> Result<Renewal, Fault> {
        self.rewrite(true).await
    }

    async fn lost(&mut self) -> Result<LossReason, Fault> {
        let watch = async {
            let mut seen = self.ours.as_ref().and_then(|lease| lease.version);
            loop {
                self.kubernetes.api.watch(&self.name, seen).await?;
                match self.read_ours().await? {
                    Ok(lease) => seen = lease.version,
                    Err(reason) => return Ok(reason),
                }
            }
        };
        self.kubernetes.watches.guard(watch).await
    }

    async fn release(&mut self) -> Result<Renewal, Fault> {
        if self.has_written { self.rewrite(false).await } else { Ok(Renewal::Kept) }
    }
}
