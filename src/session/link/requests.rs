//! ZooKeeper's operations. They are sent in the order of their first polls, except that one which waits for a
//! connection or a [jam](super::jams) can be passed.
//!
//! Whatever the server throttles is sent again. So are reads, and other requests that are safe to
//! repeat, when their connection ends. The rest then report [`Fault::Unknown`]. The next connection
//! passes a write before it carries anything else, so what is read on it shows whether they took
//! effect, unless they are [strays](super::audit).

use futures_util::future::try_join_all;

use super::Link;
use super::books::Voucher;
use super::connections::{Attachment, Reach};
use super::suspects::Shape;
use crate::error::Error;
use crate::session::connection::{Connection, Reply};
use crate::session::{Acl, Contents, Fault, Mode, Op, Stat, Written};

/// Bytes in a batch. A server drops the connection past its limit, which may be as low as twice this.
pub(super) const LONGEST_BATCH: usize = 16 * 1024;

/// Why a multi failed, and at which step if the server got that far.
#[derive(Debug)]
pub(crate) struct MultiFault {
    pub(crate) step: Option<usize>,
    pub(crate) fault: Fault,
}

impl Fault {
    /// For a [write on a version](Link::multi_since): whether to read the node again, and then perhaps retry.
    pub(crate) fn is_stale(&self) -> bool {
        matches!(self, Self::Unknown | Self::NoNode | Self::BadVersion | Self::Unwanted)
    }
}

impl Link {
    /// The path on the server. The chroot is applied here, so that it can be made like any parent.
    pub(super) fn absolute(&self, path: &str) -> String {
        if path == "/" && !self.chroot.is_empty() { self.chroot.clone() } else { [&self.chroot, path].concat() }
    }

    /// The reverse of [`absolute`](Self::absolute).
    pub(super) fn relative<'a>(&self, path: &'a str) -> &'a str {
        path.strip_prefix(&self.chroot).filter(|path| !path.is_empty()).unwrap_or("/")
    }

    pub(super) async fn read<T>(
        &self,
        shape: Shape,
        request: impl Fn(&dyn Connection) -> Reply<T>,
    ) -> Result<T, Fault> {
        let read = async |on: &Attachment| Ok(self.exchange(on, Reach::Server, &request).await?.0);
        self.persist(&[Fault::Throttled, Fault::Unknown], shape, read).await
    }

    /// It asks whether the write is still `wanted` just before each time that it sends it.
    pub(super) async fn write<T>(
        &self,
        shape: Shape,
        wanted: impl Fn() -> bool,
        request: impl Fn(&dyn Connection) -> Reply<T>,
    ) -> Result<T, Fault> {
        let write = async |on: &Attachment| {
            if !wanted() {
                return Err(Fault::Unwanted);
            }
            let (answer, exchange) = self.exchange(on, Reach::Quorum, &request).await?;
            self.note_write(on, exchange);
            Ok(answer)
        };
        self.persist(&[Fault::Throttled], shape, write).await
    }

    pub(crate) async fn stat(&self, path: &str) -> Result<Option<Stat>, Fault> {
        let path = self.absolute(path);
        self.read(Shape::at(&path), |connection| connection.stat(&path)).await
    }

    pub(crate) async fn data(&self, path: &str) -> Result<Option<Contents>, Fault> {
        let path = self.absolute(path);
        optional(self.read(Shape::at(&path), |connection| connection.data(&path)).await)
    }

    pub(crate) async fn children(&self, path: &str) -> Result<Option<(Vec<String>, Stat)>, Fault> {
        let path = self.absolute(path);
        optional(self.read(Shape::at(&path), |connection| connection.children(&path)).await)
    }

    /// Reads each of `paths`, in as few requests as any server takes. Up to three are read at one moment.
    pub(crate) async fn data_of_each(&self, paths: &[String]) -> Result<Vec<Result<Option<Contents>, Fault>>, Fault> {
        self.read_each(paths, |connection, batch| connection.data_of_each(batch)).await
    }

    /// Lists each of `paths`, in as few requests as any server takes.
    pub(crate) async fn children_of_each(
        &self,
        paths: &[String],
    ) -> Result<Vec<Result<Option<Vec<String>>, Fault>>, Fault> {
        self.read_each(paths, |connection, batch| connection.children_of_each(batch)).await
    }

    async fn read_each<T>(
        &self,
        paths: &[String],
        request: impl Fn(&dyn Connection, &[String]) -> Reply<Vec<Result<T, Fault>>>,
    ) -> Result<Vec<Result<Option<T>, Fault>>, Fault> {
        let absolute: Vec<_> = paths.iter().map(|path| self.absolute(path)).collect();
        let batches = batches(&absolute, |path| path.len() + 16);
        let shape = |batch: &[String]| Shape::new(false, batch.iter().map(|path| path.len() + 16).sum());
        let reads = batches.map(|batch| self.read(shape(batch), |connection| request(connection, batch)));
        Ok(try_join_all(reads).await?.into_iter().flatten().map(optional).collect())
    }

    /// The `Stat` of each of the first `paths`, as many as fit one batch. The reply carries their data too.
    pub(crate) async fn first_stats(&self, paths: &[String]) -> Result<Vec<Result<Option<Stat>, Fault>>, Fault> {
        let nodes =
            self.data_of_each(batches(paths, |path| self.chroot.len() + path.len() + 16).next().unwrap_or(&[])).await?;
        Ok(nodes.into_iter().map(|node| Ok(node?.map(|(_, stat)| stat))).collect())
    }

    pub(crate) async fn acl(&self, path: &str) -> Result<Option<(Vec<Acl>, Stat)>, Fault> {
        self.acl_at(&self.absolute(path)).await
    }

    pub(super) async fn acl_at(&self, absolute: &str) -> Result<Option<(Vec<Acl>, Stat)>, Fault> {
        optional(self.read(Shape::at(absolute), |connection| connection.acl(absolute)).await)
    }

    /// Runs `reads` once this session's server has caught up with the leader. The `sync` for that
    /// travels in the same round trip. `path` is for the error.
    pub(crate) async fn synced<T, F>(&self, path: &str, reads: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        self.send_outbox();
        let slot = self.throttle.slots_for(Shape::at("")).await;
        let attachment = self.usable().await;
        let mut reading = Box::pin(reads());
        let mut early = None;
        let synced = tokio::select! {
            biased;
            synced = self.sync_on(&attachment) => synced,
            never = async {
                early = Some((&mut reading).await);
                std::future::pending().await
            } => never,
        };
        drop(slot);
        if synced.is_ok() {
            return if let Some(answer) = early { answer } else { reading.await };
        }
        mark!("reads lose the sync ahead of them");
        // The reads were not behind a `sync` after all.
        drop(reading);
        let sync = async |on: &Attachment| self.sync_on(on).await;
        let synced = self.persist(&[Fault::Throttled, Fault::Unknown], Shape::at(""), sync).await;
        synced.map_err(|fault| fault.at("sync", path))?;
        Box::pin(reads()).await
    }

    /// Creates an ephemeral node, and returns its `czxid` and, if it has one, its sequence number.
    pub(crate) async fn create(
        &self,
        path: &str,
        data: &[u8],
        mode: Mode,
        acl: &[Acl],
        voucher: &Voucher,
    ) -> Result<(i64, i64), Fault> {
        debug_assert!(!voucher.is_wanted() || self.books.covers(path), "{path} is not in the books");
        let path = self.absolute(path);
        let shape = Shape::new(true, path.len() + data.len());
        let create = |connection: &dyn Connection| connection.create(&path, data, mode, acl);
        self.write(shape, || voucher.is_wanted(), create).await
    }

    /// Returns when the node is gone, whoever deleted it. Only for names that are never used twice.
    pub(crate) async fn delete(&self, path: &str) -> Result<(), Fault> {
        let path = self.absolute(path);
        loop {
            match self.write(Shape::at(&path), || true, |connection| connection.delete(&path)).await {
                Err(Fault::Unknown) => {}
                Ok(()) | Err(Fault::NoNode) => return Ok(()),
                Err(fault) => return Err(fault),
            }
        }
    }

    /// Commits all of `ops` or none.
    pub(crate) async fn multi(&self, ops: &[Op]) -> Result<Written, MultiFault> {
        self.multi_if(ops, || true).await
    }

    /// The same if they are still `wanted` at the moment of sending. Otherwise the fault is [`Fault::Unwanted`].
    pub(crate) async fn multi_if(&self, ops: &[Op], wanted: impl Fn() -> bool) -> Result<Written, MultiFault> {
        self.multi_repeating(&[Fault::Throttled], ops, wanted).await
    }

    /// As [`multi_if`](Self::multi_if), for `ops` that rest on versions which were read when [`disconnects`](Self::disconnects)
    /// was `since`. They are not sent on a later connection: after a restore, another node can have the same version.
    pub(crate) async fn multi_since(
        &self,
        since: u64,
        ops: &[Op],
        wanted: impl Fn() -> bool,
    ) -> Result<Written, MultiFault> {
        self.multi_if(ops, || self.disconnects() == since && wanted()).await
    }

    /// As [`multi_if`](Self::multi_if), but it reports [`Fault::Throttled`].
    pub(crate) async fn try_multi(&self, ops: &[Op], wanted: impl Fn() -> bool) -> Result<Written, MultiFault> {
        self.multi_repeating(&[], ops, wanted).await
    }

    /// As [`try_multi`](Self::try_multi), for small creates of persistent nodes that nobody waits for. If the server hangs
    /// up on creates, it is the contenders' own that have to [show it](super::suspects), so this one counts for nothing.
    pub(super) async fn guess_multi(&self, ops: &[Op]) -> Result<(), Fault> {
        let shape = Shape::new(false, ops.iter().map(|op| self.chroot.len() + op.size(&self.config)).sum());
        let absolute = || ops.iter().map(|op| op.clone().at(self.absolute(op.path()))).collect();
        let outcome = self.persist(&[], shape, async |on: &Attachment| self.multi_on(on, absolute()).await).await?;
        outcome.map(drop).map_err(|(_, fault)| fault)
    }

    async fn multi_repeating(
        &self,
        repeated: &[Fault],
        ops: &[Op],
        wanted: impl Fn() -> bool,
    ) -> Result<Written, MultiFault> {
        if ops.is_empty() {
            return Ok(Written::default());
        }
        let ops = &*self.with_acls(ops).await?;
        let creates = ops.iter().any(|op| matches!(op, Op::Create { .. }));
        let shape = Shape::new(creates, ops.iter().map(|op| self.chroot.len() + op.size(&self.config)).sum());
        // A probe's node is deleted in the same multi.
        let is_booked =
            |op: &Op| self.books.covers(op.path()) || ops.last().is_some_and(|last| last.path() == op.path());
        let absolute = || ops.iter().map(|op| op.clone().at(self.absolute(op.path()))).collect();
        let send = async |on: &Attachment| {
            if !wanted() {
                return Err(Fault::Unwanted);
            }
            debug_assert!(ops.iter().filter(|op| op.is_ephemeral()).all(is_booked), "a create is not in the books");
            self.multi_on(on, absolute()).await
        };
        let outcome = self.persist(repeated, shape, send).await;
        let outcome = outcome.map_err(|fault| MultiFault { step: None, fault })?;
        outcome.map_err(|(step, fault)| MultiFault { step: Some(step), fault })
    }

    async fn multi_on(&self, attachment: &Attachment, ops: Vec<Op>) -> Result<Result<Written, (usize, Fault)>, Fault> {
        let ephemeral = ops.iter().any(Op::is_ephemeral);
        let (outcome, exchange) = self.exchange(attachment, Reach::Quorum, |connection| connection.multi(ops)).await?;
        match outcome {
            // These two refusals come from the leader after it has checked the session, and pass the quorum.
            Ok(_) | Err((_, Fault::NoNode | Fault::NoAuth)) => self.note_write(attachment, exchange),
            // The leader says the same of an expired session as of a follower's local one. Only the second can still write.
            Err((step, Fault::Unknown)) if ephemeral => {
                Box::pin(self.near_safe_xid(attachment)).await;
                return Box::pin(self.write_nothing(attachment)).await.map(|()| Err((step, Fault::local_session())));
            }
            Err((_, Fault::Unknown)) => {
                attachment.connection.hang_up();
                return Err(Fault::Unknown);
            }
            Err(_) => {}
        }
        Ok(outcome)
    }

    /// Passes a write that changes nothing through the quorum.
    pub(super) async fn write_nothing(&self, attachment: &Attachment) -> Result<(), Fault> {
        self.multi_on(attachment, vec![Op::Check { path: self.absolute("/"), version: None }]).await.map(drop)
    }
}

/// Splits `items` into runs that fit one request, given the bytes of each.
pub(crate) fn batches<T>(items: &[T], size: impl Fn(&T) -> usize) -> impl Iterator<Item = &[T]> {
    lengths(items, LONGEST_BATCH, size).scan(items, |rest, length| rest.split_off(..length))
}

/// The lengths of the runs of `items` that have at most `limit` bytes each. A larger item is a run of its own.
pub(super) fn lengths<T>(mut items: &[T], limit: usize, size: impl Fn(&T) -> usize) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let fit = items.iter().take_while(|item| {
            bytes += size(item);
            bytes <= limit
        });
        let count = fit.count().max(1);
        items.split_off(..count).map(<[T]>::len)
    })
}

pub(super) fn optional<T>(answer: Result<T, Fault>) -> Result<Option<T>, Fault> {
    match answer {
        Err(Fault::NoNode) => Ok(None),
        answer => answer.map(Some),
    }
}
