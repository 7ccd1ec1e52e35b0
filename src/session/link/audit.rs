//! Holding the [books](super::books) against the server, and deleting the nodes that nobody wants.
//!
//! The two can differ for two reasons. Servers that are restored from a copy have the session's nodes of that
//! time, so each new connection lists them. And a create can wait in a stalled server while its session moves
//! on. The leader usually refuses it then. But a handshake that waited in the same server moves the session
//! back, and the create takes effect. So the listing is repeated for as long as a lost create could still land.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::OptionFuture;

use super::Link;
use super::books::{Booking, Space};
use super::connections::{Attachment, Reach};
use super::suspects::Shape;
use crate::session::{Fault, MultiFault, Op, path};
use crate::time::{Moment, local_sleep};
use crate::user_code::log;

impl Link {
    /// Space for a node at `path` or directly under it, if its create could be sent at once.
    pub(crate) fn try_space(&self, path: &str) -> Option<Space> {
        self.is_usable().then(|| self.books.try_space(self.room.bytes(path)))?
    }

    /// Waits for that. The caller has its share of the room, so only nodes on their way out can be in the way.
    pub(crate) async fn space(&self, path: &str) -> Space {
        let space = self.books.space(self.room.bytes(path)).await;
        self.connected().await;
        space
    }

    /// Books the node of a create at `path`, which is about to be sent.
    pub(crate) fn book(&self, path: &str, space: Space) -> Booking {
        self.books.book(path, space)
    }

    /// The same for a seat's node, which is only ever deleted together with a check of its `counter`.
    pub(crate) fn book_seat(&self, path: &Arc<str>, counter: &Arc<str>, space: Space) -> Booking {
        self.books.note_counter(path.clone(), counter.clone());
        self.book(path, space)
    }

    /// After a create at `stem` has lost its reply: the node that it has made, if the next connection shows one.
    pub(crate) async fn find(&self, stem: &str) -> Result<Option<String>, Fault> {
        if !self.usable().await.unlisted.get() {
            return Ok(self.books.unowned_at(stem).pop());
        }
        let parent = path::parent_or_root(stem);
        let names = self.children(parent).await?.into_iter().flat_map(|(names, _)| names);
        Ok(names.map(|name| path::join(parent, &name)).find(|path| path.starts_with(stem)))
    }

    /// Lists the session's nodes on a new connection, right behind its first heartbeat, and then opens that for use.
    pub(super) async fn audit_connection(&self, attachment: &Attachment) {
        let mut pauses = self.pauses();
        while !attachment.proven.get() {
            let (serial, sent) = (self.books.next_serial(), Moment::now());
            let listed = self.exchange(attachment, Reach::Server, |connection| connection.ephemerals("/")).await;
            // Only behind a write does it show all that the quorum has committed.
            let current = attachment.first_write.get().is_some_and(|write| write <= sent);
            match listed {
                Err(Fault::Unknown) => return,
                _ if !current => {
                    mark!("an audit overtakes the first write");
                    self.leases.first_write(attachment).await;
                    continue;
                }
                Err(Fault::Throttled) => {
                    mark!("a connection's audit is throttled");
                    local_sleep(pauses.next().unwrap_or_default()).await;
                    continue;
                }
                Err(fault) => {
                    log!(warn, error = %fault.at("list the session's nodes under", "/"), "trying that again later");
                    attachment.unlisted.set(true);
                    self.books.lost.notify_one();
                }
                Ok((paths, _)) => {
                    if !paths.is_empty() {
                        self.throttle.note_create();
                    }
                    self.books.compare(serial, self.relative_paths(paths));
                }
            }
            attachment.proven.set(true);
            self.connections.note_opening();
            self.leases.note_proof();
        }
    }

    /// The session's nodes whose paths start with `prefix`. This takes no right to read them.
    async fn ephemerals(&self, prefix: &str) -> Result<BTreeSet<String>, Fault> {
        let prefix = self.absolute(prefix);
        Ok(self.relative_paths(self.read(Shape::at(&prefix), |connection| connection.ephemerals(&prefix)).await?))
    }

    fn relative_paths(&self, paths: Vec<String>) -> BTreeSet<String> {
        paths.iter().map(|path| self.relative(path).to_owned()).collect()
    }

    /// Lists the session's nodes every `T/2`, for as long as a lost create could still take effect.
    pub(super) async fn audit_after_losses(&self) {
        loop {
            self.books.lost.notified().await;
            let mut until = Moment::now() + self.longest_stall();
            loop {
                local_sleep(self.timeout() / 2).await;
                if self.books.lost.notified().now_or_never().is_some() {
                    until = Moment::now() + self.longest_stall();
                }
                let last = until <= Moment::now();
                if self.audit().await.is_ok() && last {
                    break;
                }
            }
        }
    }

    /// Lists the session's nodes when an owner has let go of one without knowing it gone, at most every `T/8`.
    pub(super) async fn audit_when_unsure(&self) {
        loop {
            self.books.unsure.notified().await;
            mark!("an owner lets go of a node that may stand");
            if self.audit().await.is_err() {
                self.books.lost.notify_one();
            }
            local_sleep(self.timeout() / 8).await;
        }
    }

    async fn audit(&self) -> Result<(), Fault> {
        let serial = self.books.next_serial();
        self.ephemerals("/").await.map(|listed| self.books.compare(serial, listed))
    }

    pub(super) async fn remove_strays(self: &Rc<Self>) {
        loop {
            self.books.due.notified().await;
            self.books.take_strays().into_iter().for_each(|path| self.spawn(self.clone().remove_stray(path)));
        }
    }

    async fn remove_stray(self: Rc<Self>, path: String) {
        mark!("a stray is deleted");
        log!(warn, node = path, "deleting a node of this session that nobody owns");
        let is_booked = || self.books.covers(&path);
        let delete = async || self.delete_own(&path, is_booked).await.map_err(|fault| fault.at("delete", &path));
        let gone = match delete().await {
            Ok(gone) => gone,
            Err(error) => {
                mark!("a stray's delete is refused");
                self.books.note_refusal(&path);
                self.insist(error, delete).await
            }
        };
        self.books.close_stray(path, gone);
    }

    /// Deletes the node at `path` if it is this session's. False if it stays because it `is_claimed`.
    pub(crate) async fn delete_own(&self, path: &str, is_claimed: impl Fn() -> bool) -> Result<bool, Fault> {
        let counter = self.books.counter_of(path);
        loop {
            let since = self.disconnects();
            // The counter is read first, so that a seat which changes hands after the second read fails the check.
            let fence = OptionFuture::from(counter.as_deref().map(|counter| self.stat(counter))).await.transpose()?;
            let version = match self.stat(path).await {
                Ok(Some(stat)) if stat.ephemeral_owner == self.session_id() => Some(stat.version),
                Err(_) if self.ephemerals(path).await?.contains(path) => None,
                _ => return Ok(true),
            };
            let fence = counter.as_deref().zip(fence.flatten());
            let check = fence.map(|(counter, stat)| Op::Check { path: counter.into(), version: Some(stat.version) });
            let ops = Vec::from_iter(check.into_iter().chain([Op::Delete { path: path.into(), version }]));
            match self.multi_since(since, &ops, || !is_claimed()).await {
                Ok(_) => return Ok(true),
                Err(MultiFault { fault: Fault::Unwanted, .. }) if is_claimed() => return Ok(false),
                Err(MultiFault { fault, .. }) if fault.is_stale() => {}
                Err(MultiFault { fault, .. }) => return Err(fault),
            }
        }
    }
}
