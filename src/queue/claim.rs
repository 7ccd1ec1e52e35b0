//! Claiming an ephemeral node with a fixed name.
//!
//! One multi creates the node and adds one to a persistent counter. The name alone cannot tell one
//! holder's node from the next, so whatever a holder writes, its own delete included, also checks
//! the counter's version.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{Attempt, NodeOwner, Progress, Queues, Want, confirm};
use crate::error::{Error, LossReason};
use crate::lock::{Confirmation, Counter, FencingToken, Guard, Hold, Lease, LockId, Release};
use crate::session::{Booking, Change, Fault, Link, Links, Mode, MultiFault, Op, Share, Space, Stat, Until};

/// A node with a fixed name, and the counter of its holders.
#[derive(Debug, Clone)]
pub(crate) struct Seat {
    pub(crate) id: LockId,
    pub(crate) counter: Arc<str>,
}

/// Lets one claim of a locker at a time bid for a seat.
#[derive(Default)]
struct Bidding {
    turn: tokio::sync::Mutex<()>,
    /// How many turns have ended. A look that began before the last of them is out of date.
    turns: Cell<u64>,
}

/// Both nodes of a seat at one moment.
pub(crate) struct Snapshot {
    pub(crate) node: Option<(Vec<u8>, Stat)>,
    pub(crate) counter: Option<(Vec<u8>, Stat)>,
}

pub(crate) fn mzxid(node: &Option<(Vec<u8>, Stat)>) -> Option<i64> {
    node.as_ref().map(|(_, stat)| stat.mzxid)
}

impl Seat {
    pub(crate) async fn read(&self, link: &Link) -> Result<Snapshot, Error> {
        let paths = [self.id.path(), &self.counter].map(String::from);
        let mut found = link.data_of_each(&paths).await.map_err(|fault| fault.at("read", &paths[0]))?.into_iter();
        let [node, counter] =
            paths.map(|path| found.next().unwrap_or(Ok(None)).map_err(|fault| fault.at("read", &path)));
        Ok(Snapshot { node: node?, counter: counter? })
    }

    /// How many holders there have been.
    pub(crate) fn count(&self, seen: &Snapshot) -> Result<i32, Error> {
        let Some((data, _)) = &seen.counter else { return Ok(0) };
        let count = String::from_utf8_lossy(data).trim().parse().ok().filter(|count| *count >= 0);
        count.ok_or_else(|| self.bad_counter("it should hold a decimal number from 0 to 2147483647"))
    }

    fn bad_counter(&self, cause: &str) -> Error {
        Error::bad_data(&self.counter, cause)
    }

    /// Deletes the node that was made at `czxid`, and no later one. Returns false if someone else certainly deleted it first.
    pub(crate) async fn vacate(&self, link: &Link, czxid: i64) -> Result<bool, Error> {
        let mut maybe_done = false;
        loop {
            let (since, seen) = (link.disconnects(), self.read(link).await?);
            if seen.node.is_none_or(|(_, stat)| stat.czxid != czxid) {
                return Ok(maybe_done);
            }
            match self.delete(link, since, seen.counter.map(|(_, stat)| stat.version)).await {
                Ok(()) => return Ok(true),
                Err(Fault::Unknown) => maybe_done = true,
                Err(fault) if fault.is_stale() => {}
                Err(fault) => return Err(fault.at("delete", self.id.path())),
            }
        }
    }

    /// Deletes the node if the counter still has the `version` that it had when `since` connections had ended.
    async fn delete(&self, link: &Link, since: u64, version: Option<i32>) -> Result<(), Fault> {
        let fence = version.map(|at| Op::Check { path: self.counter.to_string(), version: Some(at) });
        let ops = Vec::from_iter(fence.into_iter().chain([Op::Delete { path: self.id.path().into(), version: None }]));
        link.multi_since(since, &ops, || true).await.map(drop).map_err(|failure| failure.fault)
    }
}

/// Someone who wants a seat.
pub(crate) trait Claimant: Clone + Send + 'static {
    /// Whether it may write its own node and keep its hold.
    const MAY_REWRITE: bool;

    fn seat(&self) -> &Seat;

    /// The data for its node.
    fn data(&self) -> Vec<u8>;

    /// Sees the node that is in its way. An error ends the claim.
    fn meet(&self, data: &[u8], stat: &Stat) -> Result<(), Error>;

    /// Words the `error` of a transaction under a hold that has brought the counter to `count`.
    fn explain(error: Error, _count: i32) -> Error {
        error
    }
}

impl Attempt {
    /// Waits until the seat is free, and takes it. Returns the counter's new value too.
    pub(crate) async fn claim(&self, claimant: &impl Claimant) -> Result<(Guard, i32), Error> {
        loop {
            let _share = self.queues.share(claimant.seat().id.path())?;
            let (reply, answer) = oneshot::channel();
            let (owner, want, outcome) = NodeOwner::new(None);
            let (patient, progress, reply) = (self.patient, self.progress.clone(), Some(reply).into());
            let claim = Claim { claimant: claimant.clone(), patient, progress, reply, owner };
            self.queues.session.spawn(|links| claim.run(links));
            let (hold, count) = self.queues.session.answer(answer).await?;
            let (queues, path) = (self.queues.clone(), claimant.seat().id.path.clone());
            let guard = Guard::new(hold, Ticket { queues, path, want, outcome, _share });
            mark!("a seat is lost before its caller runs", guard.check().is_err());
            // The caller may have been paused since the grant, or a restore may have undone it.
            if guard.check().is_ok() {
                return Ok((guard, count));
            }
        }
    }
}

struct Ticket {
    queues: Arc<Queues>,
    path: Arc<str>,
    want: Want,
    outcome: oneshot::Receiver<Error>,
    _share: Share,
}

impl Release for Ticket {
    fn release(self: Box<Self>) -> Confirmation {
        let Self { queues, path, want, outcome, .. } = *self;
        want.delay_exit();
        drop(want);
        async move { confirm(&queues.session, &path, outcome).await }.boxed()
    }
}

/// The task that bids for a seat, and owns the node that it wins.
struct Claim<C> {
    claimant: C,
    patient: bool,
    progress: Arc<Mutex<Progress>>,
    /// Taken when the caller is answered.
    reply: RefCell<Option<oneshot::Sender<Answer>>>,
    owner: NodeOwner,
}

/// A hold on the seat, and the counter's new value.
type Answer = Result<(Hold, i32), Error>;

/// A multi that took the seat.
struct Win {
    booking: Booking,
    zxid: i64,
    count: i32,
    /// The counter's, after the multi.
    version: i32,
    /// How many connections had ended when it was sent.
    since: u64,
}

impl Win {
    /// Waits for a lease, and says whether the win still counts. Servers that have meanwhile been restored from a
    /// copy can have an older node of this session in the seat, which the books do not tell from this one.
    async fn await_lease(&self, link: &Rc<Link>, seat: &Seat) -> (Arc<Lease>, bool) {
        let (mut since, mut counts) = (self.since, true);
        loop {
            let lease = link.renewed().await;
            if !counts || since == link.disconnects() {
                return (lease, counts);
            }
            since = link.disconnects();
            mark!("a win is checked again after a reconnect");
            counts = won(link, seat, self.version).await.is_ok_and(|zxid| zxid == Some(self.zxid));
        }
    }

    /// Deletes its node, or an older one of this session that a restore has put in the seat.
    async fn vacate(&self, link: &Link, seat: &Seat) -> Result<(), Fault> {
        mark!("a seat is vacated on a later connection", self.since != link.disconnects());
        let is_gone = match seat.delete(link, self.since, Some(self.version)).await {
            Ok(()) => true,
            Err(fault) if fault.is_stale() => link.delete_own(seat.id.path(), || self.booking.has_successor()).await?,
            Err(fault) => return Err(fault),
        };
        if is_gone {
            self.booking.settle();
        }
        Ok(())
    }
}

impl<C: Claimant> Claim<C> {
    async fn run(self, mut links: Links) {
        // A holder's claim ends with its session. A waiter's goes on in the next.
        let starts_over = || {
            let waits = self.reply.borrow().is_some();
            self.progress.lock().seat_taken &= !waits;
            waits
        };
        if let Err(error) = self.owner.run(&mut links, |link| self.serve(link), starts_over).await {
            self.reply.take().map(|reply| reply.send(Err(error)));
        }
    }

    async fn serve(&self, link: Rc<Link>) -> Result<(), Error> {
        let seat = self.claimant.seat().clone();
        let Some(win) = self.contend(&link, &seat).await? else { return Ok(()) };
        let _demand = link.demand();
        let (token, rewrites) = (FencingToken::new(win.zxid), Arc::<AtomicU32>::default());
        let disturbed = async {
            tokio::select! {
                biased;
                reason = until_disturbed(&link, seat.id.path(), win.zxid, &rewrites) => reason,
                _ = link.watch(&seat.counter, Until::DataDiffers(Some(win.zxid))) => LossReason::Superseded,
            }
        };
        let leaving = Cell::new(false);
        let held = async {
            let (lease, counts) = win.await_lease(&link, &seat).await;
            let hold = Hold::new(seat.id.clone(), seat.id.path().into(), token, lease);
            win.booking.backs(&hold);
            if !counts {
                hold.end(LossReason::Superseded);
            }
            let count = win.count;
            hold.set_counter(Counter {
                path: seat.counter.clone(),
                version: win.version,
                rewrites: C::MAY_REWRITE.then(|| rewrites.clone()),
                explain: Box::new(move |error| C::explain(error, count)),
            });
            self.reply.take().map(|reply| reply.send(Ok((hold.clone(), count))));
            let reason = disturbed.await;
            if !leaving.get() {
                hold.end(reason);
            }
            // Loss is final, and a node that is still there stays until the guard goes.
            std::future::pending::<()>().await;
        };
        let leave = async {
            self.owner.dropped().await;
            leaving.set(true);
            self.owner.delete(&link, seat.id.path(), async || win.vacate(&link, &seat).await).await;
        };
        // The watches outlive the delete, which would otherwise wait behind the requests that cancel them.
        // They go on being polled, since a request that is left lying keeps its place among those under way.
        tokio::select! {
            biased;
            () = leave => {}
            () = held => {}
        }
        Ok(())
    }

    /// `None` if the caller gave up. It does not stop for that while a create is in doubt.
    async fn contend(&self, link: &Rc<Link>, seat: &Seat) -> Result<Option<Win>, Error> {
        let (path, mut looked_again) = (seat.id.path(), false);
        let bidding = link.sharing.common::<Bidding>(path);
        loop {
            let (turns, since) = (bidding.turns.get(), link.disconnects());
            let look = link.sharing.look(path, (), || look(link.clone(), seat.clone()));
            let Some(seen) = self.owner.unless_dropped(look).await.transpose()? else { return Ok(None) };
            let count = seat.count(&seen)?;
            self.progress.lock().seat_taken = seen.node.is_some();
            let Some((data, stat)) = &seen.node else {
                let turn = async { (bidding.turn.lock().await, link.space(path).await) };
                let Some((_turn, space)) = self.owner.unless_dropped(turn).await else { return Ok(None) };
                if bidding.turns.get() != turns {
                    mark!("a neighbour's bid outdates a look");
                    continue;
                }
                let _ended = scopeguard::guard((), |()| bidding.turns.set(turns + 1));
                match &seen.counter {
                    None => make_counter(link, &seat.counter).await?,
                    Some((_, stat)) => match self.bid(link, seat, space, count, (since, stat.version)).await? {
                        None => {}
                        win => return Ok(win),
                    },
                }
                continue;
            };
            self.claimant.meet(data, stat)?;
            if self.patient {
                let (session, path, mzxid) = (link.clone(), seat.id.path.clone(), stat.mzxid);
                let change = async move { session.watch(&path, Until::DataDiffers(Some(mzxid))).await };
                let change = link.until_reconnect(since, link.sharing.wait(seat.id.path(), mzxid, || change));
                if self.owner.unless_dropped(change).await.is_none() {
                    return Ok(None);
                }
            // The look may have overtaken the delete for a guard that was dropped just before this call.
            } else if stat.ephemeral_owner != link.session_id() || std::mem::replace(&mut looked_again, true) {
                return Err(Error::busy(path));
            }
        }
    }

    /// `None` if it is time for another look. If the bid lands unnoticed, the books have its node deleted.
    async fn bid(
        &self,
        link: &Link,
        seat: &Seat,
        space: Space,
        seen: i32,
        (since, version): (u64, i32),
    ) -> Result<Option<Win>, Error> {
        let count = seen.checked_add(1).ok_or_else(|| seat.bad_counter("its number cannot grow any further"))?;
        let (path, acl) = (seat.id.path(), link.config.node_acl.clone());
        let set = |to: i32| Op::SetData {
            path: seat.counter.to_string(),
            data: to.to_string().into(),
            version: Some(version),
        };
        let ops =
            [Op::Create { path: path.into(), data: self.claimant.data(), mode: Mode::Ephemeral, acl }, set(count)];
        let mut booking = link.book_seat(&seat.id.path, &seat.counter, space);
        let outcome = link.multi_since(since, &ops, || self.owner.is_wanted()).await;
        let outcome = outcome.map_err(|failure| (failure.step, failure.fault));
        if outcome.as_ref().is_err_and(|(_, fault)| *fault != Fault::Unknown) {
            booking.settle();
        }
        let zxid = match outcome {
            // The counter's `mzxid` is the node's `czxid`, which some servers leave out of the reply.
            Ok(written) if !written.stats.is_empty() => Some(written.stats[0].mzxid),
            Ok(_) | Err((_, Fault::Unknown)) => {
                mark!("a bid loses its reply");
                // The bid may still wait in a stalled server. Once its version is used up, it has landed or never will.
                while let Err(MultiFault { fault: Fault::Unknown, .. }) = link.multi(&[set(seen)]).await {}
                won(link, seat, version.wrapping_add(1)).await?
            }
            Err((Some(0), Fault::NoNode)) => link.make_parents(path).await.map(|()| None)?,
            Err((_, Fault::NodeExists | Fault::BadVersion | Fault::NoNode | Fault::Unwanted)) => None,
            Err((Some(1), fault)) => return Err(fault.at("write", &seat.counter)),
            Err((_, fault)) => return Err(fault.at("create", path)),
        };
        Ok(zxid.map(|zxid| {
            booking.confirm(path);
            Win { booking, zxid, count, version: version.wrapping_add(1), since }
        }))
    }
}

async fn look(link: Rc<Link>, seat: Seat) -> Result<Rc<Snapshot>, Error> {
    link.synced(seat.id.path(), || seat.read(&link)).await.map(Rc::new)
}

/// The `czxid` of the seat's node, if this session made that by the bid which left the counter at `version`.
async fn won(link: &Link, seat: &Seat, version: i32) -> Result<Option<i64>, Error> {
    let stat = async |path: &str| link.stat(path).await.map_err(|fault| fault.at("read", path));
    let (node, counter) = tokio::join!(stat(seat.id.path()), stat(&seat.counter));
    let made_together = node?.zip(counter?).filter(|(node, counter)| {
        node.ephemeral_owner == link.session_id() && (counter.mzxid, counter.version) == (node.czxid, version)
    });
    Ok(made_together.map(|(node, _)| node.czxid))
}

/// Waits until the node that was made at `czxid` is deleted, or rewritten more often than its holder `rewrites` it.
async fn until_disturbed(link: &Link, path: &str, czxid: i64, rewrites: &AtomicU32) -> LossReason {
    // A lower zxid means that the servers have been restored to older data.
    let is_own_rewrite = |stat: &Stat, last: i64| {
        stat.czxid == czxid && stat.mzxid >= last && stat.version as u32 <= rewrites.load(Ordering::SeqCst)
    };
    let mut mzxid = czxid;
    while link.watch(path, Until::DataDiffers(Some(mzxid))).await == Change::Changed {
        if rewrites.load(Ordering::SeqCst) == 0 {
            return LossReason::Superseded;
        }
        mark!("a seat's holder sees a write that may be its own");
        match link.stat(path).await {
            Ok(None) => break,
            Ok(Some(stat)) if is_own_rewrite(&stat, mzxid) => mzxid = stat.mzxid,
            _ => return LossReason::Superseded,
        }
    }
    LossReason::NodeDeleted
}

/// The caller looks again afterwards, so it does not matter who made the counter, or whether anyone has.
async fn make_counter(link: &Link, path: &str) -> Result<(), Error> {
    let acl = link.config.parent_acl.clone();
    let create = Op::Create { path: path.into(), data: "0".into(), mode: Mode::Persistent, acl };
    match link.multi(&[create]).await.map_err(|failure| failure.fault) {
        Ok(_) | Err(Fault::NodeExists | Fault::Unknown) => Ok(()),
        Err(Fault::NoNode) => link.make_parents(path).await,
        Err(fault) => Err(fault.at("create", path)),
    }
}
