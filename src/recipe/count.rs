//! Curator's `SharedCount`: one persistent node that holds a 4-byte big-endian integer.

use std::rc::Rc;
use std::sync::Arc;

use futures_util::TryFutureExt;

use crate::blocking::also_blocking;
use crate::error::Error;
use crate::queue::Queues;
use crate::session::{Fault, Link, Mode, MultiFault, Op, Until, path};

/// A number in ZooKeeper, in the format of Curator's `SharedCount`.
///
/// It serves as a limit that every user of a [`Semaphore`](crate::Semaphore) follows live: see
/// [`Locker::semaphore_with_count`](crate::Locker::semaphore_with_count).
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let zk = zklock_testcontainers::ZooKeeper::start()?;
/// # let locker = zklock::Locker::connect(&zk.connect_string()).await?;
/// let limit = locker.shared_count("/exports-limit", 2)?;
/// let exports = locker.semaphore_with_count("/exports", &limit)?;
/// limit.set(5).await?;
/// let all = exports.permits(5)?.lock().await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct SharedCount {
    queues: Arc<Queues>,
    pub(super) node: CountNode,
}

#[derive(Debug, Clone, Hash)]
pub(super) struct CountNode {
    pub(super) path: Arc<str>,
    seed: i32,
}

also_blocking!(
    /// Reading and setting.
    impl SharedCount {
        /// The current value. A missing node is made, with the seed. Cancel safe.
        ///
        /// # Errors
        ///
        /// [`Error::BadData`] if the node holds something else, [`Error::PermissionDenied`], or
        /// [`Error::Unreachable`] after the connect timeout.
        pub async fn get(&self) -> Result<i32, Error> {
            let node = self.node.clone();
            Ok(self.queues.session.ask(&self.node.path, move |link| node.read(link)).await?.value)
        }

        /// Sets the value. A semaphore's holders keep their permits when its limit drops.
        ///
        /// # Errors
        ///
        /// [`Error::UnknownOutcome`] if the reply is lost, and those of [`get`](Self::get). A node that
        /// holds something else is left as it is.
        ///
        /// # Cancel safety
        ///
        /// If the future is dropped, the value may or may not be set.
        pub async fn set(&self, value: i32) -> Result<(), Error> {
            let (session, mut turn) = (&self.queues.session, None);
            loop {
                let node = self.node.clone();
                let version = Some(session.ask(&self.node.path, move |link| node.read(link)).await?.version);
                let op = Op::SetData { path: self.node.path.to_string(), data: value.to_be_bytes().into(), version };
                match session.commit(vec![op], None).await? {
                    Ok(_) => return Ok(()),
                    Err(MultiFault { fault: Fault::BadVersion | Fault::NoNode, .. }) => {}
                    Err(MultiFault { fault, .. }) => return Err(fault.at("write", &self.node.path)),
                }
                if turn.is_none() {
                    turn = Some(session.turn(&self.node.path).await?);
                }
            }
        }
    }
);

impl SharedCount {
    pub(crate) fn new(queues: Arc<Queues>, path: &str, seed: i32) -> Result<Self, Error> {
        Ok(Self { node: CountNode { path: queues.lock_id(path)?.path, seed }, queues })
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Reading {
    pub(super) value: i32,
    version: i32,
    mzxid: i64,
    /// How many connections had ended when the read began.
    since: u64,
}

impl CountNode {
    pub(super) async fn read(self, link: Rc<Link>) -> Result<Reading, Error> {
        link.sharing.look(&self.path, self.seed, || self.clone().read_alone(link.clone())).await
    }

    async fn read_alone(self, link: Rc<Link>) -> Result<Reading, Error> {
        let path = &*self.path;
        loop {
            let since = link.disconnects();
            let read = || link.data(path).map_err(|fault| fault.at("read", path));
            if let Some((data, stat)) = link.synced(path, read).await? {
                let bytes = data.as_slice().try_into().map_err(|_| Error::BadData {
                    path: path.into(),
                    cause: format!("a shared count has 4 bytes, and this has {}", data.len()),
                    source: None,
                })?;
                return Ok(Reading {
                    value: i32::from_be_bytes(bytes),
                    version: stat.version,
                    mzxid: stat.mzxid,
                    since,
                });
            }
            let (data, acl) = (self.seed.to_be_bytes().into(), link.config.parent_acl.clone());
            let create = Op::Create { path: path.into(), data, mode: Mode::Persistent, acl };
            match link.multi(&[create]).await.map_err(|failure| failure.fault) {
                Ok(_) | Err(Fault::NodeExists | Fault::Unknown) => {}
                Err(Fault::NoNode) => link.make_path(path::parent_or_root(path), link.parent_mode(), false).await?,
                Err(fault) => return Err(fault.at("create", path)),
            }
        }
    }

    /// Waits until `known` is out of date.
    pub(super) async fn next(self, link: Rc<Link>, known: Reading) -> Result<Reading, Error> {
        link.until_reconnect(known.since, link.watch(&self.path, Until::DataDiffers(Some(known.mzxid)))).await;
        self.read(link).await
    }
}
