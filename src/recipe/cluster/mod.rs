//! Brokers and their controller, in the nodes and formats of Kafka.

mod broker;
mod controller;

use std::sync::Arc;

use broker::Roster;
pub use broker::{Broker, BrokerInfo};
use controller::Office;
pub use controller::{Controller, ControllerInfo, Term};
pub(super) use controller::{controller_at, depose};

use crate::blocking::also_blocking;
use crate::data::Updates;
use crate::data::observe::Subject;
use crate::error::Error;
use crate::queue::{Queues, Seat};
use crate::session::path;

/// A set of brokers and their one [`Controller`], laid out under a root as Kafka does.
///
/// It also serves those who only look on. Its streams behave as
/// [`Election::observe`](crate::Election::observe) does, and its reads are cancel safe.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let zk = zklock_testcontainers::ZooKeeper::start()?;
/// # let locker = zklock::Locker::connect(&zk.connect_string()).await?;
/// let cluster = locker.cluster("/search")?;
/// let registration = cluster.broker(7, "10.0.0.7:9092")?.register().await?;
/// let term = cluster.controller(7)?.campaign().await?;
///
/// assert_eq!(cluster.brokers().await?[0].data, b"10.0.0.7:9092");
/// assert_eq!(cluster.leader().await?.unwrap().epoch, term.epoch());
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Cluster {
    queues: Arc<Queues>,
    root: Arc<str>,
    office: Office,
}

also_blocking!(
    /// Members, and what anyone can see of them.
    impl Cluster {
        /// The candidate for controller with this id. It need not be a registered broker.
        ///
        /// # Errors
        ///
        /// [`Error::InvalidInput`] for a negative id.
        pub fn controller(&self, broker_id: i32) -> Result<Controller, Error> {
            Ok(Controller::new(self.clone(), checked(broker_id)?))
        }

        /// The member with this id. `data` is for others to read, such as its address.
        ///
        /// # Errors
        ///
        /// [`Error::InvalidInput`] for a negative id, or more than 65,536 bytes of data.
        pub fn broker(&self, id: i32, data: impl Into<Vec<u8>>) -> Result<Broker, Error> {
            Broker::new(self, checked(id)?, data.into())
        }

        /// The controller. One that has crashed is still reported until its session expires.
        ///
        /// # Errors
        ///
        /// [`Error::BadData`] if either of its nodes is unreadable, [`Error::PermissionDenied`], or
        /// [`Error::Unreachable`] after the connect timeout.
        pub async fn leader(&self) -> Result<Option<ControllerInfo>, Error> {
            self.office.clone().read(&self.queues).await
        }

        /// The [`leader`](Self::leader) now, and after each change.
        pub fn observe(&self) -> Updates<Result<Option<ControllerInfo>, Error>> {
            self.office.clone().observe(&self.queues)
        }

        /// Deposes the controller, and returns who that was. It may win again, in a new epoch.
        ///
        /// Its successor can start before it hears of this. Its transactions fail from this moment on.
        ///
        /// # Errors
        ///
        /// As [`leader`](Self::leader).
        ///
        /// # Cancel safety
        ///
        /// If the future is dropped or no server answers, the controller may or may not be deposed.
        pub async fn force_election(&self) -> Result<Option<ControllerInfo>, Error> {
            let Some(deposed) = self.leader().await? else { return Ok(None) };
            depose(&self.queues, self.office.path(), deposed.token).await.map(|_| Some(deposed))
        }

        /// The registered brokers, by id.
        ///
        /// # Errors
        ///
        /// [`Error::BadData`] for a node whose name is no id, [`Error::PermissionDenied`], or
        /// [`Error::Unreachable`] after the connect timeout.
        pub async fn brokers(&self) -> Result<Vec<BrokerInfo>, Error> {
            Roster::under(&self.root).read(&self.queues).await
        }

        /// The [`brokers`](Self::brokers) now, and whenever one comes, goes, registers anew or changes its data.
        pub fn observe_brokers(&self) -> Updates<Result<Vec<BrokerInfo>, Error>> {
            Roster::under(&self.root).observe(&self.queues)
        }
    }
);

impl Cluster {
    pub(crate) fn new(queues: Arc<Queues>, root: &str) -> Result<Self, Error> {
        path::validate(&queues.session.servers.chroot, root)?;
        let office = Office(seat(&queues, root, "controller", "controller_epoch")?);
        Ok(Self { queues, root: root.into(), office })
    }
}

fn seat(queues: &Queues, root: &str, node: &str, counter: &str) -> Result<Seat, Error> {
    let id = |name| queues.lock_id(&path::join(root, name));
    Ok(Seat { id: id(node)?, counter: id(counter)?.path })
}

fn checked(id: i32) -> Result<i32, Error> {
    if id < 0 { Err(Error::invalid(format!("broker id {id}"), "it must not be negative")) } else { Ok(id) }
}
