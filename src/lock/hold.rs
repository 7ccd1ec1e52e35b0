//! The view of a granted lock, and its token.

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, fence};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures_util::future::select_all;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Lease;
use crate::clock::Clock;
use crate::error::{Error, LossReason};
use crate::lock::{ClientId, LockId};
use crate::time::block_on;
use crate::user_code::{contain_waker, log};

/// A number that grows from one exclusive grant of a lock to the next.
///
/// Send it with every write, and have the resource refuse a token lower than the highest it has
/// seen. That stops a holder that was paused between [`Hold::check`] and its write. On ZooKeeper it
/// is the `czxid` of the holder's node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FencingToken(i64);

impl FencingToken {
    /// Rebuilds a token from its number, for the resource that receives it.
    pub const fn new(number: i64) -> Self {
        Self(number)
    }

    /// The number, for storing or sending.
    pub const fn get(self) -> i64 {
        self.0
    }
}

impl fmt::Display for FencingToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A view of a granted lock that does not own it. Clone it into whatever works under the lock.
///
/// Once a hold has ended it never becomes valid again.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let zk = zklock_testcontainers::ZooKeeper::start()?;
/// # let locker = zklock::Locker::connect(&zk.connect_string()).await?;
/// let guard = locker.mutex("/reports/daily")?.lock().await?;
/// let hold = guard.hold();
/// hold.check()?;
///
/// drop(guard);
/// assert_eq!(hold.lost().await, zklock::LossReason::Released);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Hold(Arc<HoldState>);

// Its mutexes guard only links and a callback, which a panic cannot leave half changed.
impl UnwindSafe for Hold {}
impl RefUnwindSafe for Hold {}

struct HoldState {
    lock: LockId,
    node_path: Box<str>,
    token: FencingToken,
    lease: Arc<Lease>,
    /// For a hold over several nodes, the hold on each, sorted by path.
    parts: Box<[Hold]>,
    /// The holds that this is a part of. Parts report to them, so that they never have to ask them all.
    wholes: Mutex<Vec<Weak<HoldState>>>,
    counter: OnceLock<Box<Counter>>,
    lookout: Mutex<Option<Lookout>>,
    ended: OnceLock<LossReason>,
    revoked: AtomicBool,
    contended: AtomicBool,
    /// Whether a caller has got it, and its end has yet to be logged and counted.
    unlogged: AtomicBool,
    writes: AtomicU32,
    changed: Notify,
}

/// Starts to look for rivals, which goes on until the hold is [marked](Hold::contend) or has ended.
type Lookout = Box<dyn FnOnce(&Hold) + Send>;

/// For a node whose name the next holder uses too: the counter that tells the two apart.
pub(crate) struct Counter {
    pub(crate) path: Arc<str>,
    pub(crate) version: i32,
    /// How often the holder may have rewritten its own node, if it is allowed to. A higher version is someone else's doing.
    pub(crate) rewrites: Option<Arc<AtomicU32>>,
    /// Puts the error of a transaction into the recipe's words.
    pub(crate) explain: Box<dyn Fn(Error) -> Error + Send + Sync>,
}

impl Hold {
    pub(crate) fn new(lock: LockId, node_path: String, token: FencingToken, lease: Arc<Lease>) -> Self {
        Self::with_parts(lock, node_path, token, lease, Box::default())
    }

    /// One hold that ends when any of `parts` does. It takes its token and node from `first`.
    pub(crate) fn over(path: Arc<str>, first: &Hold, parts: Box<[Hold]>) -> Self {
        let lock = LockId { client: first.client(), path };
        let whole = Self::with_parts(lock, first.node_path().into(), first.token(), first.lease(), parts);
        for part in &whole.0.parts {
            // Linked before the look, so that no change falls between the two.
            part.report_to(&whole);
            if let Err(reason) = part.remaining() {
                whole.end(reason);
            } else if !Arc::ptr_eq(&part.0.lease, &whole.0.lease) {
                // A locker starts a lease only when the last has ended.
                whole.end(LossReason::LeaseExpired);
            }
            if part.is_revoked() {
                whole.revoke();
            }
            if part.0.contended.load(SeqCst) {
                whole.contend();
            }
        }
        whole
    }

    fn with_parts(lock: LockId, node: String, token: FencingToken, lease: Arc<Lease>, parts: Box<[Hold]>) -> Self {
        let (wholes, counter, lookout, ended, revoked, contended, unlogged, writes, changed) = Default::default();
        let node_path = node.into();
        Self(Arc::new(HoldState {
            lock,
            node_path,
            token,
            lease,
            parts,
            wholes,
            counter,
            lookout,
            ended,
            revoked,
            contended,
            unlogged,
            writes,
            changed,
        }))
    }

    /// The fencing token of this grant. Re-entry and downgrade keep it.
    ///
    /// Shared holds (readers, permits) do not fence each other. A [`MultiLock`](crate::MultiLock)
    /// has a token per path and returns its first path's here: see [`token_for`](Self::token_for).
    pub fn token(&self) -> FencingToken {
        self.0.token
    }

    /// The fencing token for the lock at `path`, if this hold covers it.
    pub fn token_for(&self, path: &str) -> Option<FencingToken> {
        let part = self.0.parts.get(self.0.parts.partition_point(|part| part.path() < path));
        part.into_iter().chain([self]).find(|hold| hold.path() == path).map(Hold::token)
    }

    /// Whether the lock is still held. Reads the clock on every call, and does no I/O.
    ///
    /// # Errors
    ///
    /// [`Error::Lost`] once the hold has ended.
    pub fn check(&self) -> Result<(), Error> {
        self.remaining().map(drop).map_err(|reason| self.error(reason))
    }

    /// How long the hold lasts if the servers are never heard from again. Zero once it has ended.
    pub fn valid_for(&self) -> Duration {
        self.remaining().unwrap_or_default()
    }

    /// Waits until the hold ends, and says why. Cancel safe.
    pub async fn lost(&self) -> LossReason {
        self.until(|hold| hold.remaining().err()).await
    }

    /// Parks this thread until the hold ends, or returns `None` after `limit`.
    pub fn lost_blocking(&self, limit: Duration) -> Option<LossReason> {
        block_on(Clock::Real.timeout(limit, self.lost()))
    }

    /// Whether someone has asked the holder to let go, with [`Locker::revoke`](crate::Locker::revoke)
    /// or Curator's `Revoker`. It is only a request: the hold stays valid.
    pub fn is_revoked(&self) -> bool {
        self.0.revoked.load(SeqCst)
    }

    /// Waits until it is time to let go: the hold [is revoked](Self::is_revoked), or has ended.
    /// Cancel safe.
    pub async fn revoked(&self) {
        self.until(|hold| (hold.is_revoked() || hold.remaining().is_err()).then_some(())).await;
    }

    /// Parks this thread as [`revoked`](Self::revoked) waits, or returns false after `limit`.
    pub fn revoked_blocking(&self, limit: Duration) -> bool {
        block_on(Clock::Real.timeout(limit, self.revoked())).is_some()
    }

    /// Waits until someone else waits for the lock, in any process or language, or until the hold has ended.
    /// Use it to keep a lock for as long as nobody wants it. Cancel safe.
    ///
    /// A reader counts only waiting writers, and a permit only callers for whom there is no room. A try that
    /// comes and goes may be missed. Controllers, brokers and [other stores](crate::store) have no queue to
    /// look at, so there it waits only for the end.
    ///
    /// From the first call on, the locker lists the queue after each change, even if that call is dropped. Its
    /// holds at one path share those listings. A queue that has run out of sequence numbers counts as contended. Once
    /// it has seen a rival, every call returns at once. So you can poll with a short timeout between jobs.
    pub async fn contended(&self) {
        self.look_out();
        self.until(|hold| (hold.0.contended.load(SeqCst) || hold.remaining().is_err()).then_some(())).await;
    }

    /// Parks this thread as [`contended`](Self::contended) waits, or returns false after `limit`.
    pub fn contended_blocking(&self, limit: Duration) -> bool {
        block_on(Clock::Real.timeout(limit, self.contended())).is_some()
    }

    /// The path of the lock. For a multi-lock it is the first of its [`paths`](Self::paths), to which
    /// [`token`](Self::token) belongs.
    pub fn path(&self) -> &str {
        self.0.lock.path()
    }

    /// Each path that the hold covers, sorted. Only a multi-lock has more than one.
    /// [`token_for`](Self::token_for) has their tokens.
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        // A semaphore's parts are its permits, which share one path below the lock's.
        let several = matches!(&*self.0.parts, [first, second, ..] if first.path() != second.path());
        (if several { &self.0.parts[..] } else { std::slice::from_ref(self) }).iter().map(Hold::path)
    }

    /// Where the hold lives in the store. On ZooKeeper, the holder's znode, relative to the chroot.
    pub fn node_path(&self) -> &str {
        &self.0.node_path
    }

    /// Every node that the hold rests on.
    pub(crate) fn node_paths(&self) -> Vec<&str> {
        match &*self.0.parts {
            [] => vec![self.node_path()],
            parts => parts.iter().flat_map(Hold::node_paths).collect(),
        }
    }

    pub(crate) fn counter(&self) -> Option<&Counter> {
        self.0.counter.get().map(Box::as_ref)
    }

    pub(crate) fn set_counter(&self, counter: Counter) {
        self.0.counter.get_or_init(|| Box::new(counter));
    }

    /// Sets what the first call of [`contended`](Self::contended) starts, besides what its parts do.
    pub(crate) fn set_lookout(&self, lookout: impl FnOnce(&Hold) + Send + 'static) {
        *self.0.lookout.lock() = Some(Box::new(lookout));
    }

    fn look_out(&self) {
        // In a forked process nothing can look, and the hold ends as soon as it is awaited.
        let lookout = (!crate::thread::is_forked()).then(|| self.0.lookout.lock().take()).flatten();
        lookout.into_iter().for_each(|start| start(self));
        self.0.parts.iter().for_each(Hold::look_out);
    }

    /// Notes that someone waits for the lock.
    pub(crate) fn contend(&self) {
        self.0.contended.store(true, SeqCst);
        self.0.changed.notify_waiters();
        self.wholes().iter().for_each(Hold::contend);
    }

    /// The locker or store that granted it.
    pub(crate) fn client(&self) -> ClientId {
        self.0.lock.client
    }

    pub(crate) fn clock(&self) -> Clock {
        self.client().clock
    }

    pub(crate) fn lease(&self) -> Arc<Lease> {
        self.0.lease.clone()
    }

    pub(crate) fn error(&self, reason: LossReason) -> Error {
        Error::lost(self.path(), reason).about(self.paths())
    }

    /// Ends the hold, and returns the reason that stands: the first.
    pub(crate) fn end(&self, reason: LossReason) -> LossReason {
        let reason = self.end_quietly(reason);
        // Last, since a subscriber that blocks must not keep a holder from hearing of its loss.
        self.log_end();
        reason
    }

    /// As [`end`](Self::end), for whoever has more holds to end before it may call [`log_end`](Self::log_end).
    pub(crate) fn end_quietly(&self, reason: LossReason) -> LossReason {
        let reason = self.remaining().err().unwrap_or(reason);
        let reason = self.settle(reason);
        self.0.changed.notify_waiters();
        for whole in self.wholes() {
            whole.end_quietly(reason);
        }
        reason
    }

    /// Makes it a caller's hold. Only the end of one of those is logged and counted.
    pub(super) fn hand_out(&self) {
        // A swap, so that this sees the end if `log_end` has come first.
        self.0.unlogged.swap(true, SeqCst);
        if self.0.ended.get().is_some() {
            self.log_end();
        }
    }

    /// If the hold has ended, logs and counts that once, and the same for the holds that it is a part of.
    pub(crate) fn log_end(&self) {
        let Err(reason) = self.remaining() else { return };
        if self.0.unlogged.swap(false, SeqCst) {
            let (path, token) = (self.path(), self.token().get());
            if reason == LossReason::Released {
                log!(debug, path, token, "released");
            } else {
                log!(warn, path, token, %reason, "lost");
            }
            crate::telemetry::count_loss(reason);
            #[cfg(feature = "sim")]
            crate::sim::journal::note_hold(self, Some(reason));
        }
        self.wholes().iter().for_each(Hold::log_end);
    }

    /// Counts a write that was sent under this hold and may still land, until [`landed`](Self::landed).
    pub(crate) fn writing(&self) {
        self.0.writes.fetch_add(1, SeqCst);
        self.0.parts.iter().for_each(Hold::writing);
        // With the fence in `is_writing`, this orders the count against the end of the hold.
        fence(SeqCst);
    }

    /// The server has answered a write, so that it has landed or never will.
    pub(crate) fn landed(&self) {
        self.0.writes.fetch_sub(1, SeqCst);
        self.0.parts.iter().for_each(Hold::landed);
    }

    pub(crate) fn is_writing(&self) -> bool {
        fence(SeqCst);
        self.0.writes.load(SeqCst) > 0
    }

    pub(crate) fn revoke(&self) {
        self.0.revoked.store(true, SeqCst);
        self.0.changed.notify_waiters();
        self.wholes().iter().for_each(Hold::revoke);
    }

    fn report_to(&self, whole: &Hold) {
        let mut wholes = self.0.wholes.lock();
        wholes.retain(|other| other.strong_count() > 0);
        wholes.push(Arc::downgrade(&whole.0));
    }

    fn wholes(&self) -> Vec<Hold> {
        self.0.wholes.lock().iter().filter_map(Weak::upgrade).map(Self).collect()
    }

    fn remaining(&self) -> Result<Duration, LossReason> {
        if let Some(reason) = self.0.ended.get() {
            return Err(*reason);
        }
        self.0.lease.remaining().map_err(|reason| self.settle(reason))
    }

    /// Records `reason` unless there is one already, and returns the one that stands.
    fn settle(&self, reason: LossReason) -> LossReason {
        *self.0.ended.get_or_init(|| reason)
    }

    async fn until<T>(&self, outcome: impl Fn(&Self) -> Option<T>) -> T {
        loop {
            // Subscribed before the look, so that no change falls between the two.
            self.0.lease.set_alarm();
            let signals = [&self.0.changed, &self.0.lease.ended];
            let change = select_all(signals.map(|signal| Box::pin(signal.notified())));
            if let Some(outcome) = outcome(self) {
                return outcome;
            }
            contain_waker(change).await;
        }
    }
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hold")
            .field("node_path", &self.node_path())
            .field("token", &self.token().get())
            .field("remaining", &self.remaining())
            .finish()
    }
}
