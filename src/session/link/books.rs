//! The books: every ephemeral node that the session has, or that a create may yet give it. No I/O.
//!
//! Whoever creates such a node has a [`Booking`] for it, from before the create is sent until the node is gone.
//! A listing of the session's nodes is held against the books. A node that only the server has is a stray,
//! which [`audit`](super::audit) deletes. A node that only the books have is missing, and its hold ends.
//!
//! A booking is *open* until its node is known, and then *confirmed*. A listed node that an open booking could own
//! stays until that booking is confirmed or dropped. A node counts as missing only if it was confirmed before the
//! listing was sent.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::ops::Bound;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use crate::error::LossReason;
use crate::lock::Hold;
use crate::session::room::SESSION_BYTES;

/// Orders bookings, confirmations and listings.
pub(super) type Serial = u64;
/// A 64-bit hash of a path, which takes far less room than the path, and a serial.
type Key = (u64, Serial);

#[derive(Default)]
pub(super) struct Books {
    /// One for each [`Booking`]. A confirmed one stands under its node's path and the serial of its confirmation.
    /// An open one stands under the path in its create, to which the server may add a number.
    entries: RefCell<BTreeMap<Key, Rc<Entry>>>,
    serial: Cell<Serial>,
    unbooked: Unbooked,
    /// Its key is random, so no path can be chosen to collide with another.
    hasher: RandomState,
    /// Nodes that the session may have, and for which no confirmed booking answers. One that an open
    /// booking covers stays here until that is confirmed or dropped.
    unowned: RefCell<BTreeSet<String>>,
    /// Strays that are being deleted, and whether the server has refused that. None of them is in `unowned`.
    strays: RefCell<BTreeMap<String, bool>>,
    /// For each seat that this session has bid for, the counter whose version a delete of its node has to check.
    counters: RefCell<BTreeMap<Arc<str>, Arc<str>>>,
    /// Something in `unowned` may have become a stray.
    pub(super) due: Notify,
    /// A booking was dropped while its create could still take effect.
    pub(super) lost: Notify,
    /// A confirmed booking was dropped, and the session may still have a node at its path.
    pub(super) unsure: Notify,
    /// A node has been found missing, or has left `unowned` or `strays`.
    news: Notify,
}

/// What the bookings have left of [`SESSION_BYTES`].
struct Unbooked(Arc<Semaphore>);

impl Default for Unbooked {
    fn default() -> Self {
        Self(Semaphore::new(SESSION_BYTES).into())
    }
}

#[derive(Default)]
struct Entry {
    confirmed: Cell<bool>,
    /// Only a confirmed one can be.
    missing: Cell<bool>,
    /// Whether the node is known to be gone, or never to come.
    settled: Cell<bool>,
    /// Whether its create need no longer be sent.
    deserted: Cell<bool>,
    hold: OnceCell<Hold>,
}

/// A node's part of what the session may have on the server. `None` if that is kept elsewhere.
pub(crate) struct Space(#[allow(dead_code, reason = "it is only kept")] pub(super) Option<OwnedSemaphorePermit>);

/// A node's entry in the books. If this is dropped before it is [settled](Self::settle), the node counts as a stray.
pub(crate) struct Booking {
    books: Rc<Books>,
    key: Key,
    entry: Rc<Entry>,
    _space: Space,
}

/// What a create has to show to be sent: that it is booked, and still wanted.
pub(crate) struct Voucher(Rc<Entry>);

impl Voucher {
    pub(super) fn is_wanted(&self) -> bool {
        !self.0.deserted.get()
    }
}

impl Booking {
    pub(crate) fn voucher(&self) -> Voucher {
        Voucher(self.entry.clone())
    }

    /// Its create has made the node at `path`.
    pub(crate) fn confirm(&mut self, path: &str) {
        debug_assert!(self.books.covers(path), "{path} was not booked");
        let mut entries = self.books.entries.borrow_mut();
        entries.remove(&self.key);
        self.key = self.books.key(path);
        self.entry.confirmed.set(true);
        entries.insert(self.key, self.entry.clone());
        self.books.look_again();
    }

    /// Its node is known to be gone, or never to come.
    pub(crate) fn settle(&self) {
        self.entry.settled.set(true);
    }

    pub(super) fn desert(&self) {
        self.entry.deserted.set(true);
    }

    /// Has `hold` end as soon as the node is found missing.
    pub(crate) fn backs(&self, hold: &Hold) {
        debug_assert!(self.entry.confirmed.get(), "a hold rests on a node that may not exist");
        self.entry.hold.get_or_init(|| hold.clone());
        if self.entry.missing.get() {
            hold.end(LossReason::NodeDeleted);
        }
    }

    /// Whether the node at its path may be that of a create which was sent after its own.
    pub(crate) fn has_successor(&self) -> bool {
        let (entries, (hash, own)) = (self.books.entries.borrow(), self.key);
        let mut at_path = entries.range((hash, 0)..=(hash, Serial::MAX));
        at_path.any(|((_, serial), entry)| *serial > own || !entry.confirmed.get())
    }

    /// Waits until a listing has lacked the node. Another session's may have its name, and even its `czxid`.
    pub(crate) async fn missing(&self) {
        self.books.until(|| self.entry.missing.get()).await;
    }
}

impl Drop for Booking {
    fn drop(&mut self) {
        let booked = self.books.entries.borrow_mut().remove(&self.key);
        debug_assert!(booked.is_some(), "a booking was not in the books");
        match (self.entry.settled.get(), self.entry.confirmed.get()) {
            (true, _) => {}
            (false, true) => self.books.unsure.notify_one(),
            (false, false) => self.books.lost.notify_one(),
        }
        self.books.look_again();
    }
}

impl Books {
    pub(super) fn next_serial(&self) -> Serial {
        self.serial.replace(self.serial.get() + 1)
    }

    fn key(&self, path: &str) -> Key {
        (self.hasher.hash_one(path), self.next_serial())
    }

    pub(super) fn try_space(&self, bytes: usize) -> Option<Space> {
        self.unbooked.0.clone().try_acquire_many_owned(bytes as u32).ok().map(|space| Space(Some(space)))
    }

    pub(super) async fn space(&self, bytes: usize) -> Space {
        let space = self.unbooked.0.clone().acquire_many_owned(bytes as u32).await;
        Space(Some(space.expect("the semaphore is never closed")))
    }

    pub(super) fn book(self: &Rc<Self>, path: &str, space: Space) -> Booking {
        let (key, entry) = (self.key(path), Rc::<Entry>::default());
        self.entries.borrow_mut().insert(key, entry.clone());
        Booking { books: self.clone(), key, entry, _space: space }
    }

    /// Takes in the session's nodes, as a listing that was sent at serial `sent` has them.
    pub(super) fn compare(&self, sent: Serial, listed: BTreeSet<String>) {
        let hashes = BTreeSet::from_iter(listed.iter().map(|path| self.hasher.hash_one(path.as_str())));
        let entries = self.entries.borrow();
        // A node that was confirmed later may have been made after the listing.
        let missing = entries
            .iter()
            .filter(|((hash, serial), entry)| entry.confirmed.get() && *serial < sent && !hashes.contains(hash));
        let mut missing = Vec::from_iter(missing.map(|((_, serial), entry)| (*serial, entry.clone())));
        // The order of the hashes differs from run to run.
        missing.sort_by_key(|(serial, _)| *serial);
        drop(entries);
        let unowned = listed.into_iter().filter(|path| !self.any_at(path, |entry| entry.confirmed.get()));
        unowned.for_each(|path| self.note_unowned(path));
        self.look_again();
        for (_, entry) in &missing {
            mark!("a held node is found missing", entry.hold.get().is_some());
            entry.missing.set(true);
            entry.hold.get().map(|hold| hold.end_quietly(LossReason::NodeDeleted));
        }
        if !missing.is_empty() {
            self.news.notify_waiters();
            self.log_losses();
        }
    }

    /// Logs and counts the holds that have ended. Those that end with their lease do not do that themselves.
    pub(super) fn log_losses(&self) {
        let lost = |((_, serial), entry): (&Key, &Rc<Entry>)| {
            entry.hold.get().filter(|hold| hold.valid_for().is_zero()).map(|hold| (*serial, hold.clone()))
        };
        // The order of the hashes differs from run to run.
        let lost = BTreeMap::from_iter(self.entries.borrow().iter().filter_map(lost));
        lost.values().for_each(Hold::log_end);
    }

    fn note_unowned(&self, path: String) {
        if !self.strays.borrow().contains_key(&path) {
            self.unowned.borrow_mut().insert(path);
        }
    }

    fn look_again(&self) {
        if !self.unowned.borrow().is_empty() {
            self.due.notify_one();
        }
    }

    fn any_at(&self, path: &str, wanted: impl Fn(&Entry) -> bool) -> bool {
        let hash = self.hasher.hash_one(path);
        self.entries.borrow().range((hash, 0)..=(hash, Serial::MAX)).any(|(_, entry)| wanted(entry))
    }

    /// Whether a confirmed booking answers for the node at `path`.
    pub(super) fn is_owned(&self, path: &str) -> bool {
        self.any_at(path, |entry| entry.confirmed.get() && !entry.missing.get())
    }

    /// Whether the node at `path` is in the books, or may be that of a create that is in flight or in doubt.
    pub(super) fn covers(&self, path: &str) -> bool {
        // A sequence number has ten characters, or eleven once it has overflowed.
        let mut stems = [10, 11].into_iter().filter_map(|digits| path.get(..path.len().checked_sub(digits)?));
        self.any_at(path, |_| true) || stems.any(|stem| self.any_at(stem, |entry| !entry.confirmed.get()))
    }

    /// The unowned nodes whose paths start with `prefix`.
    pub(super) fn unowned_at(&self, prefix: &str) -> Vec<String> {
        let unowned = self.unowned.borrow();
        let after = unowned.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        after.take_while(|path| path.starts_with(prefix)).cloned().collect()
    }

    /// The nodes that have become strays. The caller has to [`close`](Self::close_stray) each.
    pub(super) fn take_strays(&self) -> Vec<String> {
        let (mut unowned, mut new) = (self.unowned.borrow_mut(), Vec::new());
        let before = unowned.len();
        unowned.retain(|path| {
            let covered = self.covers(path);
            new.extend((!covered).then(|| path.clone()));
            covered && !self.is_owned(path)
        });
        let mut strays = self.strays.borrow_mut();
        for path in &new {
            let known = strays.insert(path.clone(), false);
            debug_assert!(known.is_none(), "{path} is being deleted twice");
        }
        if unowned.len() < before - new.len() {
            self.news.notify_waiters();
        }
        new
    }

    pub(super) fn note_refusal(&self, stray: &str) {
        self.strays.borrow_mut().insert(stray.into(), true);
        self.news.notify_waiters();
    }

    /// The stray is `gone`, or else a new booking covers it.
    pub(super) fn close_stray(&self, stray: String, gone: bool) {
        self.strays.borrow_mut().remove(&stray);
        if !gone {
            mark!("a stray gets an owner");
            self.note_unowned(stray);
            self.look_again();
        }
        self.news.notify_waiters();
    }

    /// Waits until no unowned node is left that has `prefix` and a number for its path, unless it cannot be deleted.
    pub(super) async fn tidy_at(&self, prefix: &str) {
        let from = (Bound::Included(prefix), Bound::Unbounded);
        let is_left = |paths: &mut dyn Iterator<Item = &String>| {
            paths.map_while(|path| path.strip_prefix(prefix)).any(|number| number.parse::<i32>().is_ok())
        };
        self.until(|| {
            let (unowned, strays) = (self.unowned.borrow(), self.strays.borrow());
            let mut deletable = strays.range::<str, _>(from).filter(|(_, refused)| !**refused).map(|(path, _)| path);
            !is_left(&mut unowned.range::<str, _>(from)) && !is_left(&mut deletable)
        })
        .await;
    }

    async fn until(&self, done: impl Fn() -> bool) {
        while !done() {
            self.news.notified().await;
        }
    }

    pub(super) fn note_counter(&self, seat: Arc<str>, counter: Arc<str>) {
        self.counters.borrow_mut().insert(seat, counter);
    }

    pub(super) fn counter_of(&self, seat: &str) -> Option<Arc<str>> {
        self.counters.borrow().get(seat).cloned()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn book(books: &Rc<Books>, path: &str) -> Booking {
        books.book(path, Space(None))
    }

    fn list(books: &Books, paths: &[&str]) -> Vec<String> {
        books.compare(books.next_serial(), paths.iter().map(|path| path.to_string()).collect());
        books.take_strays()
    }

    #[test]
    fn a_node_that_a_create_in_doubt_may_have_made_is_no_stray_until_that_is_decided() {
        let books = Rc::<Books>::default();
        let (mut adopted, given_up, exact) = (book(&books, "/a/x-"), book(&books, "/a/y-"), book(&books, "/b"));
        let listed = ["/a/x-0000000007", "/a/y--2147483648", "/a/z-0000000009", "/b"];
        assert_eq!(list(&books, &listed), ["/a/z-0000000009"]);
        assert_eq!(books.unowned_at("/a/x-"), ["/a/x-0000000007"]);

        adopted.confirm("/a/x-0000000007");
        drop(given_up);
        assert!(books.lost.notified().now_or_never().is_some());
        assert_eq!(books.take_strays(), ["/a/y--2147483648"]);
        exact.settle();
        drop(exact);
        assert_eq!(books.take_strays(), ["/b"]);
        assert!(books.lost.notified().now_or_never().is_none());
        assert!(list(&books, &listed).is_empty(), "each stray is handed out once");
    }

    #[test]
    fn only_a_node_that_was_confirmed_before_the_listing_can_be_missing() {
        let books = Rc::<Books>::default();
        let [mut early, mut late, mut there, open] = ["/a", "/b", "/c", "/d"].map(|path| book(&books, path));
        early.confirm("/a");
        there.confirm("/c");
        let sent = books.next_serial();
        late.confirm("/b");
        books.compare(sent, ["/c".to_owned()].into());
        let missing = [&early, &late, &there, &open].map(|booking| booking.missing().now_or_never().is_some());
        assert_eq!(missing, [true, false, false, false]);
    }

    #[test]
    fn a_node_whose_booking_is_dropped_unsettled_is_a_stray() {
        let books = Rc::<Books>::default();
        for (path, settled) in [("/a/n0000000001", true), ("/a/n0000000002", false)] {
            let mut booking = book(&books, "/a/n");
            booking.confirm(path);
            settled.then(|| booking.settle());
            drop(booking);
            assert_eq!(books.unsure.notified().now_or_never().is_none(), settled);
        }
        assert_eq!(list(&books, &["/a/n0000000002"]), ["/a/n0000000002"]);
        let is_tidy = |prefix| books.tidy_at(prefix).now_or_never().is_some();
        assert_eq!(["/a/n", "/a/", "/b/"].map(is_tidy), [false, true, true]);
        books.close_stray("/a/n0000000002".into(), true);
        assert!(is_tidy("/a/n"));
    }
}
