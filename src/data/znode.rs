//! Plain reads and writes, and versioned ones for optimistic locking.

use std::rc::Rc;

use futures_util::FutureExt;

use crate::error::Error;
use crate::session::{self, Fault, Link, Mode, Op, Session, Written, path};

/// What the server records about a node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stat {
    /// How many times its data has been set. A node that is deleted and made again restarts at 0.
    pub version: i32,
    /// The transaction that created it.
    pub czxid: i64,
    /// The transaction that last set its data.
    pub mzxid: i64,
    /// The session that it goes with, if it is ephemeral. Compare it with [`Locker::session_id`](crate::Locker::session_id).
    pub ephemeral_owner: Option<i64>,
}

impl Stat {
    pub(crate) fn new(stat: &session::Stat) -> Self {
        let ephemeral_owner = Some(stat.ephemeral_owner).filter(|owner| *owner != 0);
        Self { version: stat.version, czxid: stat.czxid, mzxid: stat.mzxid, ephemeral_owner }
    }
}

/// The node at a checked path.
pub(crate) struct Znode<'a> {
    session: &'a Session,
    path: &'a str,
}

impl<'a> Znode<'a> {
    pub(crate) fn at(session: &'a Session, path: &'a str) -> Result<Self, Error> {
        path::validate(&session.servers.chroot, path).map(|()| Self { session, path })
    }

    /// For [`create_sequential`](Self::create_sequential).
    pub(crate) fn numbered(session: &'a Session, prefix: &'a str) -> Result<Self, Error> {
        path::validate_prefix(&session.servers.chroot, prefix).map(|()| Self { session, path: prefix })
    }

    pub(crate) async fn exists(&self) -> Result<Option<Stat>, Error> {
        match self.fetch("read", |link, path| async move { link.stat(&path).await }).await {
            Err(Error::NoNode { .. }) => Ok(None),
            found => Ok(Some(Stat::new(&found?))),
        }
    }

    pub(crate) async fn read(&self) -> Result<(Vec<u8>, Stat), Error> {
        let (data, stat) = self.fetch("read", |link, path| async move { link.data(&path).await }).await?;
        Ok((data, Stat::new(&stat)))
    }

    pub(crate) async fn children(&self) -> Result<Vec<String>, Error> {
        let (mut names, _) = self.fetch("list", |link, path| async move { link.children(&path).await }).await?;
        names.sort_unstable();
        Ok(names)
    }

    /// Syncs first, in the same round trip, so that the answer shows what other clients have written.
    async fn fetch<T, F>(&self, action: &'static str, request: fn(Rc<Link>, String) -> F) -> Result<T, Error>
    where
        T: Clone + Send + Sync + 'static,
        F: Future<Output = Result<Option<T>, Fault>> + 'static,
    {
        let path = self.path.to_owned();
        let synced = move |link: Rc<Link>| {
            let path = path.clone();
            async move { link.synced(&path, || request(link.clone(), path.clone()).map(Ok)).await }
        };
        let answer = self.session.look(self.path, synced).await?;
        answer.and_then(|found| found.ok_or(Fault::NoNode)).map_err(|fault| fault.at(action, self.path))
    }

    pub(crate) async fn create(&self, data: Vec<u8>) -> Result<(), Error> {
        self.create_as(Mode::Persistent, data).await.map(drop)
    }

    /// Returns the new node's path.
    pub(crate) async fn create_sequential(&self, data: Vec<u8>) -> Result<String, Error> {
        let name = self.create_as(Mode::PersistentSequential, data).await?.names.pop();
        let name = name.ok_or_else(|| Fault::Unknown.at("write", self.path))?;
        Ok(path::join(path::parent_or_root(self.path), &name))
    }

    async fn create_as(&self, mode: Mode, data: Vec<u8>) -> Result<Written, Error> {
        let acl = self.session.config.node_acl.clone();
        let create = Op::Create { path: self.path.into(), data, mode, acl };
        loop {
            match self.write(create.clone()).await {
                Err(Error::NoNode { .. }) => {}
                outcome => return outcome,
            }
            let path = self.path.to_owned();
            let make = move |link: Rc<Link>| {
                let path = path.clone();
                async move { link.make_parents(&path).await }
            };
            self.session.ask(self.path, make).await?;
        }
    }

    pub(crate) async fn compare_and_set(&self, version: i32, data: Vec<u8>) -> Result<Stat, Error> {
        if version == -1 {
            return Err(Error::invalid("version -1", "the server takes it to mean any version"));
        }
        self.set(Some(version), data).await
    }

    pub(crate) async fn set(&self, version: Option<i32>, data: Vec<u8>) -> Result<Stat, Error> {
        let written = self.write(Op::SetData { path: self.path.into(), data, version }).await?;
        written.stats.first().map(Stat::new).ok_or_else(|| Fault::Unknown.at("write", self.path))
    }

    pub(crate) async fn delete(&self) -> Result<(), Error> {
        self.refuse_root()?;
        let outcome = self.session.commit(vec![Op::Delete { path: self.path.into(), version: None }], None).await?;
        outcome.map(drop).map_err(|failure| failure.fault.at("delete", self.path))
    }

    pub(crate) async fn delete_recursive(&self) -> Result<(), Error> {
        self.refuse_root()?;
        super::recursive::delete(self.session, self.path).await
    }

    fn refuse_root(&self) -> Result<(), Error> {
        if self.path == "/" { Err(Error::invalid("path \"/\"", "the root cannot be deleted")) } else { Ok(()) }
    }

    pub(crate) async fn update(&self, mut change: impl FnMut(Option<&[u8]>) -> Vec<u8>) -> Result<Vec<u8>, Error> {
        let mut turn = None;
        loop {
            let old = match self.read().await {
                Err(Error::NoNode { .. }) => None,
                found => Some(found?),
            };
            let new = change(old.as_ref().map(|(data, _)| data.as_slice()));
            let outcome = match old {
                Some((_, stat)) => self.compare_and_set(stat.version, new.clone()).await.map(drop),
                None => self.create(new.clone()).await,
            };
            match outcome {
                Err(Error::BadVersion { .. } | Error::NoNode { .. } | Error::NodeExists { .. }) => {}
                outcome => return outcome.map(|()| new),
            }
            if turn.is_none() {
                turn = Some(self.session.turn(self.path).await?);
            }
        }
    }

    async fn write(&self, op: Op) -> Result<Written, Error> {
        self.session.commit(vec![op], None).await?.map_err(|failure| failure.fault.at("write", self.path))
    }
}
