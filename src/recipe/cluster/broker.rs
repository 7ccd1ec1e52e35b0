//! Membership: an ephemeral node per broker under `/brokers/ids`.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::{Cluster, seat};
use crate::blocking::also_blocking;
use crate::data::{Updates, observe_in_tree};
use crate::error::Error;
use crate::fence::transaction::Transaction;
use crate::lock::reentry::{Access, Scope, forbid_nested_wait};
use crate::lock::{FencingToken, Guard, Hold, LockId, Wait};
use crate::queue::{Claimant, Data, Queues, Seat};
use crate::recipe::election::serve_term;
use crate::session::{Link, Stat, path};
use crate::user_code::log;

const IDS: &str = "brokers/ids";
/// Kafka has no such nodes. They keep a broker from deleting its successor's registration.
const GENERATIONS: &str = "brokers/generations";

/// A member of a [`Cluster`]. Its registration is an exclusive lock on its id.
#[derive(Debug, Clone)]
pub struct Broker {
    queues: Arc<Queues>,
    entry: Entry,
}

also_blocking!(
    /// Registering.
    impl Broker {
        /// A handle on the same member that registers with other data.
        ///
        /// # Errors
        ///
        /// [`Error::InvalidInput`] for more than 65,536 bytes.
        pub fn with_data(&self, data: impl Into<Vec<u8>>) -> Result<Self, Error> {
            Ok(Self { queues: self.queues.clone(), entry: Entry::new(self.entry.seat.clone(), data.into())? })
        }

        /// Replaces the data of `registration`, which stays valid and keeps its token. Later registrations of
        /// this handle and its clones use the new data, even if this write fails.
        ///
        /// After a write whose outcome is unknown, one rewrite of the node by someone else may be taken for
        /// that write, and then does not end the registration.
        ///
        /// # Errors
        ///
        /// [`Error::InvalidInput`] for more than 65,536 bytes or another lock's hold, and those of
        /// [`Transaction::commit`].
        ///
        /// # Cancel safety
        ///
        /// If the future is dropped, the outcome is unknown.
        pub async fn set(&self, registration: &Hold, data: impl Into<Vec<u8>>) -> Result<(), Error> {
            let (path, data) = (self.id().path(), data.into());
            if (registration.client(), registration.node_path()) != (self.id().client, path) {
                return Err(Error::invalid(
                    format!("hold on {:?}", registration.path()),
                    format!("it is not this locker's registration at {path:?}"),
                ));
            }
            *self.entry.data.lock() = Data::new(path, data.clone())?;
            Transaction::new(self.queues.clone(), registration).set_data(path, data).commit().await
        }

        /// Registers until the guard is dropped or lost. While another session has the id, as it does
        /// just after a crash and restart, this logs a warning and waits. Cancel safe.
        ///
        /// If a lost guard is kept, the node goes a session timeout after the loss.
        ///
        /// # Errors
        ///
        /// As [`Controller::campaign`](crate::Controller::campaign).
        pub async fn register(&self) -> Result<Guard, Error> {
            self.win(Wait::Forever).await.map(Guard::into_term)
        }

        /// Registers if the id is free. Cancel safe.
        ///
        /// # Errors
        ///
        /// [`Error::Busy`] if it is not; otherwise as
        /// [`Controller::try_campaign`](crate::Controller::try_campaign).
        pub async fn try_register(&self) -> Result<Guard, Error> {
            self.win(Wait::Never).await.map(Guard::into_term)
        }

        /// Waits for the id for at most `timeout`. Zero means [`try_register`](Self::try_register).
        /// Cancel safe.
        ///
        /// # Errors
        ///
        /// As [`Controller::campaign_timeout`](crate::Controller::campaign_timeout).
        pub async fn register_timeout(&self, timeout: Duration) -> Result<Guard, Error> {
            self.win(timeout.into()).await.map(Guard::into_term)
        }
    }
);

impl Broker {
    pub(super) fn new(cluster: &Cluster, id: i32, data: Vec<u8>) -> Result<Self, Error> {
        let seat = seat(&cluster.queues, &cluster.root, &format!("{IDS}/{id}"), &format!("{GENERATIONS}/{id}"))?;
        Ok(Self { queues: cluster.queues.clone(), entry: Entry::new(seat, data)? })
    }

    /// Runs `body` while registered, and registers again after each loss, as
    /// [`Election::lead`](crate::Election::lead) stands again.
    ///
    /// # Errors
    ///
    /// As [`register`](Self::register).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the body, then the registration.
    pub async fn serve<F: Future>(&self, mut body: impl FnMut(Hold) -> F) -> Result<F::Output, Error> {
        loop {
            let guard = self.register().await?;
            if let Some(output) = serve_term(self.scope(&guard), guard, &mut body).await {
                return Ok(output);
            }
        }
    }

    pub(crate) fn scope(&self, guard: &Guard) -> Scope {
        Scope::new(self.id(), Access::CLUSTER, guard)
    }

    fn id(&self) -> &LockId {
        &self.entry.seat.id
    }

    /// The guard keeps its node after a loss, as that of a lock does.
    pub(crate) async fn win(&self, wait: Wait) -> Result<Guard, Error> {
        forbid_nested_wait(self.id(), wait)?;
        let claim = self.queues.within(self.id().path(), wait, async |attempt| attempt.claim(&self.entry).await);
        Ok(claim.await?.0)
    }
}

/// A registered broker.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct BrokerInfo {
    /// Its id.
    pub id: i32,
    /// What it registered with, or has [set](Broker::set) since.
    pub data: Vec<u8>,
    /// The token of its registration, which Kafka calls the broker epoch. It grows with each restart.
    pub token: FencingToken,
}

#[derive(Clone)]
struct Entry {
    seat: Seat,
    data: Arc<Mutex<Data>>,
}

impl Entry {
    fn new(seat: Seat, data: Vec<u8>) -> Result<Self, Error> {
        Ok(Self { data: Arc::new(Data::new(seat.id.path(), data)?.into()), seat })
    }
}

impl std::fmt::Debug for Entry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.seat.id.path().fmt(f)
    }
}

impl Claimant for Entry {
    const MAY_REWRITE: bool = true;

    fn seat(&self) -> &Seat {
        &self.seat
    }

    fn data(&self) -> Vec<u8> {
        self.data.lock().get().unwrap_or_default().into()
    }

    fn meet(&self, _: &[u8], stat: &Stat) -> Result<(), Error> {
        log!(warn, node = self.seat.id.path(), owner = stat.ephemeral_owner, "this broker id is still registered");
        Ok(())
    }
}

/// The parent of the brokers' nodes.
#[derive(Clone)]
pub(super) struct Roster(Arc<str>);

impl Roster {
    pub(super) fn under(root: &str) -> Self {
        Self(path::join(root, IDS).into())
    }

    pub(super) async fn read(self, queues: &Queues) -> Result<Vec<BrokerInfo>, Error> {
        let path = self.0.clone();
        let read = move |link: Rc<Link>| async move { link.synced(&self.0, || self.look(&link)).await };
        queues.session.look(&path, read).await
    }

    async fn look(&self, link: &Link) -> Result<Vec<BrokerInfo>, Error> {
        let listing = link.children(&self.0).await.map_err(|fault| fault.at("list", &self.0))?;
        let read = async |name: String| {
            let path = path::join(&self.0, &name);
            let node = link.data(&path).await.map_err(|fault| fault.at("read", &path))?;
            node.map(|(data, stat)| self.describe(&name, data, stat.czxid)).transpose()
        };
        let found = join_all(listing.into_iter().flat_map(|(names, _)| names).map(read)).await;
        by_id(found.into_iter().filter_map(Result::transpose))
    }

    pub(super) fn observe(self, queues: &Arc<Queues>) -> Updates<Result<Vec<BrokerInfo>, Error>> {
        observe_in_tree(queues, self.0.clone(), move |tree| {
            let tree = tree.needing(|_| true)?;
            let nodes = tree.children(&self.0).filter_map(|name| Some((name, tree.node(&path::join(&self.0, name))?)));
            by_id(nodes.map(|(name, (data, stat))| self.describe(name, data.into(), stat.czxid)))
        })
    }

    fn describe(&self, name: &str, data: Vec<u8>, czxid: i64) -> Result<BrokerInfo, Error> {
        match name.parse().ok().filter(|id: &i32| *id >= 0 && id.to_string() == name) {
            Some(id) => Ok(BrokerInfo { id, data, token: FencingToken::new(czxid) }),
            None => Err(Error::bad_data(&path::join(&self.0, name), "its name should be a broker id")),
        }
    }
}

fn by_id(brokers: impl Iterator<Item = Result<BrokerInfo, Error>>) -> Result<Vec<BrokerInfo>, Error> {
    let mut brokers = brokers.collect::<Result<Vec<_>, _>>()?;
    brokers.sort_unstable_by_key(|broker| broker.id);
    Ok(brokers)
}
