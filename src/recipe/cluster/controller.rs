//! The controller: whoever first creates `/controller`, and with it raises `/controller_epoch`.

use std::ops::Deref;
use std::rc::Rc;
use std::time::Duration;

use serde_json::Value;

use super::Cluster;
use crate::blocking::also_blocking;
use crate::data::Updates;
use crate::data::observe::{Sight, Subject};
use crate::error::{Cause, Error};
use crate::lock::reentry::{Access, Scope, forbid_nested_wait};
use crate::lock::{FencingToken, Guard, Hold, LockId, Participant, ParticipantKind, Wait};
use crate::queue::{Claimant, Data, Queues, Seat, mzxid};
use crate::recipe::election::serve_term;
use crate::session::{Link, Stat, Until};

/// A candidate in Kafka's controller election. There is no queue: when the controller goes, all
/// candidates race, and the first to commit wins the next epoch.
///
/// One transaction creates `/controller` and raises the epoch. A term's transactions check that `/controller` exists
/// and that the epoch's version is unchanged, and otherwise fail with [`Error::ControllerMoved`]. Deleting
/// `/controller`, or rewriting either node, ends the term. Deleting `/controller_epoch` restarts the epochs and that
/// version, but fencing tokens keep growing.
///
/// docs/elections.md has the nodes' formats. Version 1 of `/controller` is read too. [`with_data`](Self::with_data)
/// adds the key `data` to it: a string, or an array of bytes if the data is not UTF-8.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let zk = zklock_testcontainers::ZooKeeper::start()?;
/// # let locker = zklock::Locker::connect(&zk.connect_string()).await?;
/// let term = locker.controller(7)?.campaign().await?;
/// assert_eq!(term.epoch(), 1);
/// locker.transaction(&term).create("/assignment", "p0:7").commit().await?;
///
/// locker.cluster("/")?.force_election().await?;
/// let late = locker.transaction(&term).set_data("/assignment", "p0:8").commit().await;
/// assert!(matches!(late, Err(zklock::Error::ControllerMoved { .. })));
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Controller {
    cluster: Cluster,
    broker_id: i32,
    data: Data,
}

also_blocking!(
    /// Standing for controller, and seeing who that is.
    impl Controller {
        /// A handle on the same candidate whose node carries `data` during its terms. Others read it as the
        /// [`Participant::data`](crate::Participant::data) at the controller's path.
        ///
        /// # Errors
        ///
        /// [`Error::InvalidInput`] for more than 65,536 bytes.
        pub fn with_data(&self, data: impl Into<Vec<u8>>) -> Result<Self, Error> {
            Ok(Self { data: Data::new(self.id().path(), data.into())?, ..self.clone() })
        }

        /// Waits to become controller for as long as it takes, through outages and session expiry.
        ///
        /// # Errors
        ///
        /// [`Error::BadData`] if either node is unreadable, which is then left as it is.
        /// [`Error::Deadlock`] inside [`lead`](Self::lead), [`Error::PermissionDenied`],
        /// [`Error::LimitExceeded`], [`Error::AuthFailed`] or [`Error::Closed`].
        ///
        /// # Cancel safety
        ///
        /// Dropping the future leaves no node behind. It may use up an epoch.
        pub async fn campaign(&self) -> Result<Term, Error> {
            self.win(Wait::Forever).await.map(Term::new)
        }

        /// Becomes controller if there is none. Cancel safe.
        ///
        /// # Errors
        ///
        /// [`Error::Busy`] if there is one, [`Error::Unreachable`] after the connect timeout, and those
        /// of [`campaign`](Self::campaign).
        pub async fn try_campaign(&self) -> Result<Term, Error> {
            self.win(Wait::Never).await.map(Term::new)
        }

        /// Campaigns for at most `timeout`. Zero means [`try_campaign`](Self::try_campaign). Cancel safe.
        ///
        /// # Errors
        ///
        /// [`Error::Busy`] if the time ran out behind a controller, [`Error::Unreachable`] if it ran out
        /// while waiting for a server, and those of [`campaign`](Self::campaign).
        pub async fn campaign_timeout(&self, timeout: Duration) -> Result<Term, Error> {
            self.win(timeout.into()).await.map(Term::new)
        }

        /// The controller, whichever broker that is. Cancel safe.
        ///
        /// # Errors
        ///
        /// As [`Cluster::leader`].
        pub async fn leader(&self) -> Result<Option<ControllerInfo>, Error> {
            self.cluster.leader().await
        }

        /// As [`Cluster::observe`].
        pub fn observe(&self) -> Updates<Result<Option<ControllerInfo>, Error>> {
            self.cluster.observe()
        }
    }
);

impl Controller {
    pub(super) fn new(cluster: Cluster, broker_id: i32) -> Self {
        Self { cluster, broker_id, data: Data::default() }
    }

    /// As [`Election::lead`](crate::Election::lead). `body` also gets each term's epoch.
    ///
    /// # Errors
    ///
    /// As [`campaign`](Self::campaign).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the body, then resigns.
    pub async fn lead<F: Future>(&self, mut body: impl FnMut(Hold, i32) -> F) -> Result<F::Output, Error> {
        loop {
            let Term { guard, epoch } = self.campaign().await?;
            if let Some(output) = serve_term(self.scope(&guard), guard, |hold| body(hold, epoch)).await {
                return Ok(output);
            }
        }
    }

    pub(crate) fn scope(&self, guard: &Guard) -> Scope {
        Scope::new(self.id(), Access::CLUSTER, guard)
    }

    fn id(&self) -> &LockId {
        &self.cluster.office.0.id
    }

    /// Returns the epoch too. The guard keeps its node after a loss, as that of a lock does.
    pub(crate) async fn win(&self, wait: Wait) -> Result<(Guard, i32), Error> {
        forbid_nested_wait(self.id(), wait)?;
        let bid = Bid { office: self.cluster.office.clone(), broker_id: self.broker_id, data: self.data.clone() };
        self.cluster.queues.within(self.id().path(), wait, async |attempt| attempt.claim(&bid).await).await
    }
}

/// A [`Guard`] on the controller's node, with its epoch. It derefs to its [`Hold`], and dropping it
/// resigns. If it is lost and kept, the node goes a session timeout after the loss.
#[derive(Debug)]
#[must_use = "dropping a term resigns"]
pub struct Term {
    guard: Guard,
    epoch: i32,
}

also_blocking!(
    /// Its epoch, and resigning.
    impl Term {
        /// One more than the last controller's. Send it with every order to a broker, and have brokers
        /// refuse one lower than the highest they have seen.
        pub fn epoch(&self) -> i32 {
            self.epoch
        }

        /// Resigns, and waits for the server to confirm it. It never removes a successor's node.
        ///
        /// # Errors
        ///
        /// As [`Guard::unlock`].
        ///
        /// # Cancel safety
        ///
        /// Dropping the future is the same as dropping the term.
        #[doc(alias = "unlock")]
        pub async fn resign(self) -> Result<(), Error> {
            self.guard.unlock().await
        }
    }
);

impl Term {
    /// A view of this term that can be cloned and sent, and does not keep it.
    pub fn hold(&self) -> Hold {
        self.guard.hold()
    }

    fn new((guard, epoch): (Guard, i32)) -> Self {
        Self { guard: guard.into_term(), epoch }
    }
}

impl Deref for Term {
    type Target = Hold;

    fn deref(&self) -> &Hold {
        &self.guard
    }
}

impl From<Term> for Guard {
    fn from(term: Term) -> Self {
        term.guard
    }
}

/// Who the controller is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct ControllerInfo {
    /// The id that it stood under.
    pub broker_id: i32,
    /// The epoch of its term.
    pub epoch: i32,
    /// The fencing token of its term.
    pub token: FencingToken,
}

/// The controller as a participant, if `path` is its node.
pub(crate) async fn controller_at(link: &Link, path: &str) -> Result<Option<Participant>, Error> {
    if !path.ends_with("/controller") {
        return Ok(None);
    }
    let node = link.data(path).await.map_err(|fault| fault.at("read", path))?;
    let Some((data, stat)) = node.filter(|(_, stat)| stat.ephemeral_owner != 0) else { return Ok(None) };
    let json: Value = serde_json::from_slice(&data).unwrap_or_default();
    let who = json["brokerid"].as_i64().map_or(data, |id| format!("broker {id}").into());
    let own = json["data"].as_str().map(Vec::from).or_else(|| serde_json::from_value(json["data"].clone()).ok());
    let controller = Participant::new(path.into(), ParticipantKind::Controller, &who, &stat);
    Ok(Some(Participant { holds: true, data: own.unwrap_or(who), ..controller }))
}

/// Deletes the controller's node at `path`, if it is that of the term with `token`. False if it has gone already.
pub(crate) async fn depose(queues: &Queues, path: &str, token: FencingToken) -> Result<bool, Error> {
    let seat = Seat { id: queues.lock_id(path)?, counter: format!("{path}_epoch").into() };
    let vacate = move |link: Rc<Link>| async move { seat.vacate(&link, token.get()).await };
    queues.session.ask(path, vacate).await
}

/// The controller's two nodes.
#[derive(Debug, Clone)]
pub(super) struct Office(pub(super) Seat);

impl Office {
    fn broker_id(&self, data: &[u8]) -> Result<i32, Error> {
        let bad = |cause: Cause| Error::bad_data(self.path(), cause);
        let json: Value = serde_json::from_slice(data)
            .map_err(|error| bad(Cause::new(format!("it is not JSON ({error})"), error)))?;
        if !matches!(json["version"].as_i64(), Some(1 | 2)) {
            return Err(bad("its \"version\" should be 1 or 2".into()));
        }
        let id = json["brokerid"].as_i64().and_then(|id| id.try_into().ok());
        id.ok_or_else(|| bad("its \"brokerid\" should be a 32-bit integer".into()))
    }
}

impl Subject for Office {
    type Value = Option<ControllerInfo>;

    fn path(&self) -> &str {
        self.0.id.path()
    }

    async fn look(&self, link: &Link) -> Result<Sight<Self::Value>, Error> {
        let seen = self.0.read(link).await?;
        let epoch = self.0.count(&seen)?;
        let info = seen.node.as_ref().map(|(data, stat)| {
            Ok(ControllerInfo { broker_id: self.broker_id(data)?, epoch, token: FencingToken::new(stat.czxid) })
        });
        let changes = [(self.path(), &seen.node), (&*self.0.counter, &seen.counter)];
        Ok((info.transpose()?, changes.map(|(path, node)| (path.into(), Until::DataDiffers(mzxid(node)))).into()))
    }
}

#[derive(Clone)]
struct Bid {
    office: Office,
    broker_id: i32,
    data: Data,
}

impl Claimant for Bid {
    const MAY_REWRITE: bool = false;

    fn seat(&self) -> &Seat {
        &self.office.0
    }

    fn data(&self) -> Vec<u8> {
        let (id, now) = (self.broker_id, crate::clock::Clock::own().since_1970().as_millis());
        let data = self.data.get().map(|data| str::from_utf8(data).map_or_else(|_| Value::from(data), Value::from));
        let more = data.map(|data| format!(r#","data":{data}"#)).unwrap_or_default();
        format!(r#"{{"version":2,"brokerid":{id},"timestamp":"{now}","kraftControllerEpoch":-1{more}}}"#).into()
    }

    fn meet(&self, data: &[u8], _: &Stat) -> Result<(), Error> {
        self.office.broker_id(data).map(drop)
    }

    fn explain(error: Error, epoch: i32) -> Error {
        if let Error::Lost { path, reason, .. } = error {
            Error::ControllerMoved { path, epoch, reason }
        } else {
            error
        }
    }
}
