//! Ephemeral nodes whose names their user chooses.
//!
//! Unlike a contender's, such a name has no UUID by which to tell the node of one create from that of another.
//! After a lost reply, a node is adopted if it has the exact name and the data, belongs to this session, and is
//! nobody else's in the [books](super::books). Any other node of that create is deleted as a stray.
//!
//! A write can name a node's version, but not its owner. So a node with an exact name starts at a version that one
//! which has just been made in its place does not have.
//!
//! A node with an exact name can also be an older one of the same session. Its owner sees that from the `czxid`, and
//! drops the booking. A restore also brings versions back, so a write is sent only on the connection on which its
//! version was read. After a reconnect, the node is read again first.

use super::Link;
use super::books::{Booking, Space};
use crate::session::{Change, Fault, Mode, MultiFault, Op, Stat, Until};
use crate::time::local_sleep;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Name {
    Exact(String),
    /// The server adds a number.
    Prefix(String),
}

impl Name {
    pub(crate) fn path(&self) -> &str {
        let (Self::Exact(path) | Self::Prefix(path)) = self;
        path
    }
}

/// A node of this session. If this is dropped before the node is gone, that is deleted as a stray.
pub(crate) struct Ephemeral<'a> {
    link: &'a Link,
    booking: Booking,
    path: String,
    czxid: i64,
}

impl<'a> Ephemeral<'a> {
    /// The create of `booking` has made this node.
    pub(super) fn confirm(link: &'a Link, mut booking: Booking, path: String, czxid: i64) -> Self {
        booking.confirm(&path);
        Self { link, booking, path, czxid }
    }

    pub(crate) fn path(&self) -> &str {
        &self.path
    }

    /// `None` if the node has gone, even if another has its name now.
    async fn stat(&self) -> Result<Option<Stat>, Fault> {
        let ours = self.link.stat(self.path()).await?.filter(|stat| stat.ephemeral_owner == self.link.session_id());
        if ours.is_none() {
            self.booking.settle();
        }
        mark!("a named node has gone before a write", ours.is_none());
        Ok(ours.filter(|stat| stat.czxid == self.czxid))
    }

    /// Waits until it has gone.
    pub(crate) async fn gone(&self) {
        tokio::select! {
            biased;
            () = self.booking.missing() => self.booking.settle(),
            () = self.deleted() => {}
        }
    }

    async fn deleted(&self) {
        let mut mzxid = self.czxid;
        while self.link.watch(self.path(), Until::DataDiffers(Some(mzxid))).await == Change::Changed {
            match self.stat().await {
                Ok(Some(stat)) => mzxid = stat.mzxid,
                Ok(None) => return,
                Err(_) => local_sleep(self.link.timeout() / 8).await,
            }
        }
        self.booking.settle();
    }

    /// Whether a read shows other data than this.
    pub(crate) async fn differs_from(&self, data: &[u8]) -> bool {
        self.link.data(self.path()).await.is_ok_and(|node| node.is_some_and(|(found, _)| found != data))
    }

    /// Returns false if it has gone.
    pub(crate) async fn set(&self, data: &[u8]) -> Result<bool, Fault> {
        // With a version, an earlier try that is stalled in a server cannot land after a later one.
        self.alter(|path, version| Op::SetData { path, data: data.into(), version }).await
    }

    pub(crate) async fn delete(&self) -> Result<(), Fault> {
        if self.alter(|path, version| Op::Delete { path, version }).await? {
            self.booking.settle();
        }
        Ok(())
    }

    /// The same with no read first, for a name that is never used twice.
    pub(crate) async fn delete_unique(&self) -> Result<(), Fault> {
        self.link.delete(self.path()).await.inspect(|()| self.booking.settle())
    }

    /// Before each try, it checks that the node at the path is still this one.
    async fn alter(&self, op: impl Fn(String, Option<i32>) -> Op) -> Result<bool, Fault> {
        while let (since, Some(stat)) = (self.link.disconnects(), self.stat().await?) {
            match self.link.multi_since(since, &[op(self.path().into(), Some(stat.version))], || true).await {
                Ok(_) => return Ok(true),
                Err(MultiFault { fault, .. }) if fault.is_stale() => {}
                Err(MultiFault { fault, .. }) => return Err(fault),
            }
        }
        Ok(false)
    }
}

impl Link {
    /// Creates a node. After [`Fault::Unknown`] there is none, and it is safe to try again. One with an exact
    /// name starts at `version`, unless its ACL forbids writes.
    pub(crate) async fn create_ephemeral(
        &self,
        name: &Name,
        data: &[u8],
        version: usize,
        space: Space,
    ) -> Result<Ephemeral<'_>, Fault> {
        let acl = self.acl_for(&self.absolute(name.path()), &self.config.node_acl).await?;
        let (path, mode) = match name {
            Name::Exact(path) => (path, Mode::Ephemeral),
            Name::Prefix(prefix) => {
                // While a create at the prefix is under way, no stray there can be told from its node.
                self.books.tidy_at(prefix).await;
                (prefix, Mode::EphemeralSequential)
            }
        };
        let booking = self.book(path, space);
        let version = if mode == Mode::Ephemeral { version } else { 0 };
        let created = match self.create_at_version(path, data, mode, &acl, version).await.transpose() {
            Some(created) => created.map(|czxid| (czxid, -1)),
            None => self.create(path, data, mode, &acl, &booking.voucher()).await,
        };
        let (path, czxid) = match (created, name) {
            (Ok((czxid, _)), Name::Exact(_)) => (path.clone(), czxid),
            (Ok((czxid, number)), Name::Prefix(_)) => (format!("{path}{number:010}"), czxid),
            (Err(Fault::Unknown), Name::Exact(_)) => match self.data(path).await {
                Ok(Some((found, stat)))
                    if stat.ephemeral_owner == self.session_id() && found == data && !self.books.is_owned(path) =>
                {
                    mark!("a named node is adopted after a lost reply");
                    (path.clone(), stat.czxid)
                }
                _ => return Err(Fault::Unknown),
            },
            (Err(Fault::Unknown), Name::Prefix(_)) => {
                mark!("a numbered node loses its reply");
                drop(booking);
                self.connected().await;
                self.books.tidy_at(path).await;
                return Err(Fault::Unknown);
            }
            (Err(refusal), _) => {
                booking.settle();
                return Err(refusal);
            }
        };
        Ok(Ephemeral::confirm(self, booking, path, czxid))
    }
}
