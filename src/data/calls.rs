//! A locker's reads and writes of ordinary nodes.

use std::rc::Rc;

use futures_util::FutureExt;

use super::{Stat, recursive};
use crate::blocking::also_blocking;
use crate::error::Error;
use crate::fence::transaction::Transaction;
use crate::lock::Hold;
use crate::locker::Locker;
use crate::session::{Fault, Link, Mode, Op, Written, path};

also_blocking!(
    /// Reads and writes of ordinary nodes.
    impl Locker {
        /// Starts writes that commit only while `hold`, which must come from this locker, stands.
        pub fn transaction(&self, hold: &Hold) -> Transaction {
            Transaction::new(self.queues.clone(), hold)
        }

        /// What the server records about a node, or `None` if there is no such node. Cancel safe.
        ///
        /// # Errors
        ///
        /// As [`read`](Self::read), but for [`Error::NoNode`].
        pub async fn exists(&self, path: &str) -> Result<Option<Stat>, Error> {
            match self.fetch(path, "read", |link, path| async move { link.stat(&path).await }).await {
                Err(Error::NoNode { .. }) => Ok(None),
                found => Ok(Some(Stat::new(&found?))),
            }
        }

        /// A node's data and version, after this session's server has caught up with the leader.
        /// Cancel safe.
        ///
        /// # Errors
        ///
        /// [`Error::NoNode`], [`Error::PermissionDenied`], [`Error::InvalidInput`], or
        /// [`Error::Unreachable`] after the connect timeout.
        pub async fn read(&self, path: &str) -> Result<(Vec<u8>, Stat), Error> {
            let (data, stat) = self.fetch(path, "read", |link, path| async move { link.data(&path).await }).await?;
            Ok((data, Stat::new(&stat)))
        }

        /// The names of a node's children, sorted. Cancel safe.
        ///
        /// # Errors
        ///
        /// As [`read`](Self::read).
        pub async fn children(&self, path: &str) -> Result<Vec<String>, Error> {
            let (mut names, _) =
                self.fetch(path, "list", |link, path| async move { link.children(&path).await }).await?;
            names.sort_unstable();
            Ok(names)
        }

        /// Creates a persistent node and its missing parents. No lock guards it.
        ///
        /// # Errors
        ///
        /// [`Error::NodeExists`], and those of [`compare_and_set`](Self::compare_and_set).
        ///
        /// # Cancel safety
        ///
        /// If the future is dropped, the outcome is unknown.
        pub async fn create(&self, path: &str, data: impl Into<Vec<u8>>) -> Result<(), Error> {
            self.check_path(path)?;
            self.create_as(path, Mode::Persistent, data.into()).await.map(drop)
        }

        /// Creates a persistent node, and its missing parents, at `prefix` followed by a ten-digit number
        /// that grows within its parent. Returns its path.
        ///
        /// # Errors
        ///
        /// As [`set`](Self::set). Trying again after [`Error::UnknownOutcome`] may give two nodes, so put
        /// something in the data that tells them to be the same.
        ///
        /// # Cancel safety
        ///
        /// If the future is dropped, the outcome is unknown.
        pub async fn create_sequential(&self, prefix: &str, data: impl Into<Vec<u8>>) -> Result<String, Error> {
            path::validate_prefix(&self.queues.session.servers.chroot, prefix)?;
            let (parent, create) =
                (path::parent_or_root(prefix), self.create_as(prefix, Mode::PersistentSequential, data.into()));
            let name = self.queues.keep_node(parent, create).await?.names.pop();
            name.map(|name| path::join(parent, &name)).ok_or_else(|| Fault::Unknown.at("write", prefix))
        }

        /// Sets the data of a node that exists, whatever its version. No lock guards it.
        ///
        /// # Errors
        ///
        /// [`Error::UnknownOutcome`] if the reply is lost, and those of [`read`](Self::read).
        ///
        /// # Cancel safety
        ///
        /// If the future is dropped, the outcome is unknown.
        pub async fn set(&self, path: &str, data: impl Into<Vec<u8>>) -> Result<Stat, Error> {
            self.set_at(path, None, data.into()).await
        }

        /// Deletes a node that has no children. No lock guards it.
        ///
        /// # Errors
        ///
        /// [`Error::NotEmpty`], and those of [`set`](Self::set).
        ///
        /// # Cancel safety
        ///
        /// If the future is dropped, the outcome is unknown.
        pub async fn delete(&self, path: &str) -> Result<(), Error> {
            self.check_deletable(path)?;
            self.write("delete", Op::Delete { path: path.into(), version: None }).await.map(drop)
        }

        /// Deletes a node and all below it, if it exists. That takes many requests, and goes on after a lost
        /// reply. Any lock in there is broken, as by [`evict`](Self::evict).
        ///
        /// # Errors
        ///
        /// [`Error::InvalidInput`] for a bad path or the root, [`Error::PermissionDenied`], [`Error::Unreachable`],
        /// or [`Error::Other`] if someone keeps creating nodes there. A part may have been deleted by then.
        ///
        /// # Cancel safety
        ///
        /// If the future is dropped, a part may have been deleted.
        #[doc(alias = "delete_all")]
        pub async fn delete_recursive(&self, path: &str) -> Result<(), Error> {
            self.check_deletable(path)?;
            recursive::delete(&self.queues.session, path).await
        }

        /// Sets a node's data if it is still at `version`.
        ///
        /// # Errors
        ///
        /// [`Error::BadVersion`] if it is not, [`Error::UnknownOutcome`] if the reply is lost, and those
        /// of [`read`](Self::read).
        ///
        /// # Cancel safety
        ///
        /// If the future is dropped, the outcome is unknown.
        pub async fn compare_and_set(&self, path: &str, version: i32, data: impl Into<Vec<u8>>) -> Result<Stat, Error> {
            self.set_at(path, Some(version), data.into()).await
        }

        /// Replaces a node's data with `change` of it, and starts again whenever someone else wrote
        /// first. For a missing node `change` gets `None`, and the node is created. Returns what it wrote.
        ///
        /// Curator stores a `DistributedAtomicLong` as eight bytes, and an integer as four, with the most significant
        /// first. So a `change` that uses `i64::from_be_bytes` and `to_be_bytes` can run beside Java's `increment()`.
        ///
        /// ```
        /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
        /// # let zk = zklock_testcontainers::ZooKeeper::start()?;
        /// # let locker = zklock::Locker::connect(&zk.connect_string()).await?;
        /// let append = |old: Option<&[u8]>| [old.unwrap_or_default(), b"x"].concat();
        /// locker.update("/tally", append).await?;
        /// assert_eq!(locker.update("/tally", append).await?, b"xx");
        /// # Ok(()) }
        /// ```
        ///
        /// # Errors
        ///
        /// [`Error::UnknownOutcome`] if a reply is lost, since trying again could apply `change` twice.
        /// Otherwise as [`read`](Self::read).
        ///
        /// # Cancel safety
        ///
        /// If the future is dropped, the outcome is unknown.
        pub async fn update(&self, path: &str, change: impl FnMut(Option<&[u8]>) -> Vec<u8>) -> Result<Vec<u8>, Error> {
            let (mut change, mut turn) = (change, None);
            loop {
                let old = match self.read(path).await {
                    Err(Error::NoNode { .. }) => None,
                    found => Some(found?),
                };
                let new = change(old.as_ref().map(|(data, _)| data.as_slice()));
                let outcome = match old {
                    Some((_, stat)) => self.compare_and_set(path, stat.version, new.clone()).await.map(drop),
                    None => self.create(path, new.clone()).await,
                };
                match outcome {
                    Err(Error::BadVersion { .. } | Error::NoNode { .. } | Error::NodeExists { .. }) => {}
                    outcome => return outcome.map(|()| new),
                }
                if turn.is_none() {
                    turn = Some(self.queues.session.turn(path).await?);
                }
            }
        }
    }
);

impl Locker {
    pub(super) fn check_path(&self, path: &str) -> Result<(), Error> {
        path::validate(&self.queues.session.servers.chroot, path)
    }

    fn check_deletable(&self, path: &str) -> Result<(), Error> {
        if path == "/" {
            Err(Error::invalid("path \"/\"", "the root cannot be deleted"))
        } else {
            self.check_path(path)
        }
    }

    /// Syncs first, in the same round trip, so that the answer shows what other clients have written.
    async fn fetch<T, F>(
        &self,
        path: &str,
        action: &'static str,
        request: fn(Rc<Link>, String) -> F,
    ) -> Result<T, Error>
    where
        T: Clone + Send + Sync + 'static,
        F: Future<Output = Result<Option<T>, Fault>> + 'static,
    {
        self.check_path(path)?;
        let theirs = path.to_owned();
        let synced = move |link: Rc<Link>| async move {
            link.synced(&theirs, || request(link.clone(), theirs.clone()).map(Ok)).await
        };
        let answer = self.queues.session.look(path, synced).await?;
        answer.and_then(|found| found.ok_or(Fault::NoNode)).map_err(|fault| fault.at(action, path))
    }

    async fn create_as(&self, path: &str, mode: Mode, data: Vec<u8>) -> Result<Written, Error> {
        let acl = self.queues.session.config.node_acl.clone();
        let create = Op::Create { path: path.into(), data, mode, acl };
        loop {
            match self.write("write", create.clone()).await {
                Err(Error::NoNode { .. }) => {}
                outcome => return outcome,
            }
            let theirs = path.to_owned();
            let make = move |link: Rc<Link>| async move { link.make_parents(&theirs).await };
            self.queues.session.ask(path, make).await?;
        }
    }

    async fn set_at(&self, path: &str, version: Option<i32>, data: Vec<u8>) -> Result<Stat, Error> {
        self.check_path(path)?;
        if version == Some(-1) {
            return Err(Error::invalid("version -1", "the server takes it to mean any version"));
        }
        let written = self.write("write", Op::SetData { path: path.into(), data, version }).await?;
        written.stats.first().map(Stat::new).ok_or_else(|| Fault::Unknown.at("write", path))
    }

    async fn write(&self, action: &'static str, op: Op) -> Result<Written, Error> {
        let path = op.path().to_owned();
        self.queues.session.commit(vec![op], None).await?.map_err(|failure| failure.fault.at(action, &path))
    }
}
