//! The life of one `lock` call on any store: wait, hold and renew, leave.
//!
//! It runs on the store's thread, so it can still release the lock after the caller has dropped its
//! future or its guard.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::future::pending;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use backon::ExponentialBackoff;
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::{sleep, timeout};

use super::backend::{Acquisition, Answer, Backend, Fault, Grant, Renewal};
use super::connection::BEFORE_WATCHING;
use super::status::Status;
use super::worker::Context;
use crate::clock::Clock;
use crate::error::{Error, LossReason};
use crate::exit::Unfinished;
use crate::lock::{BRIEFLY, Confirmation, FencingToken, Guard, Hold, Lease, LockId, Release, Wait};
use crate::time::{Moment, back_off};
use crate::user_code::{contain_waker, log};

type Reply = oneshot::Sender<Result<Guard, Error>>;

pub(super) struct Request {
    pub(super) id: LockId,
    pub(super) wait: Wait,
    /// When the call was made. Its deadline counts from here.
    pub(super) start: Moment,
    pub(super) reply: Reply,
    pub(super) leaving: Leaving,
}

/// Filled when the caller drops its call or its guard, so that an exit of the process waits for the contender.
pub(super) type Leaving = Arc<OnceLock<Unfinished>>;

/// What all of a store's contenders share.
pub(super) struct Shared {
    paths: RefCell<HashMap<Arc<str>, Rc<PathState>>>,
    attempts: Semaphore,
}

impl Shared {
    pub(super) fn new(attempts: usize) -> Self {
        Self { paths: RefCell::default(), attempts: Semaphore::new(attempts) }
    }
}

/// What the contenders for one path share.
struct PathState {
    /// Only a contender that has one of these asks the servers. It keeps it until it has released.
    turns: Semaphore,
    status: watch::Sender<Status>,
}

pub(super) async fn contend<B: Backend>(backend: Rc<B>, context: &Context, shared: &Shared, request: Request) {
    let Request { id, wait, start, reply, leaving } = request;
    let new = || Rc::new(PathState { turns: Semaphore::new(B::CONTENDERS), status: watch::Sender::default() });
    let state = shared.paths.borrow_mut().entry(id.path.clone()).or_insert_with(new).clone();
    let (attempts, outlasts_session, in_doubt) = (&shared.attempts, B::OUTLASTS_SESSION, Cell::new(false));
    Contender { context, attempts, state: &state, id: &id, wait, start, leaving, outlasts_session, in_doubt }
        .run(backend.acquisition(id.path()), reply)
        .await;
    // Only the map and this contender refer to it, so nobody else here wants the path.
    if Rc::strong_count(&state) == 2 {
        shared.paths.borrow_mut().remove(id.path());
    }
}

struct Contender<'a> {
    context: &'a Context,
    attempts: &'a Semaphore,
    state: &'a PathState,
    id: &'a LockId,
    wait: Wait,
    start: Moment,
    leaving: Leaving,
    outlasts_session: bool,
    /// Whether a hold's connection has failed since its last renewal.
    in_doubt: Cell<bool>,
}

impl Contender<'_> {
    async fn run(&self, mut acquisition: impl Acquisition, mut reply: Reply) {
        let mut turn = None;
        let outcome = tokio::select! {
            biased;
            () = reply.closed() => Err(Error::Closed),
            () = self.context.until_closed() => Err(Error::Closed),
            outcome = async {
                turn = Some(self.state.turns.acquire().await);
                Box::pin(self.attempt_until_granted(&mut acquisition)).await
            } => outcome,
            error = self.deadline() => Err(error),
        };
        match outcome {
            Ok(grant) => Box::pin(self.hold(&mut acquisition, grant, reply)).await,
            Err(error) if turn.is_none() => drop(reply.send(Err(error))),
            Err(error) => {
                let mut leaving = Box::pin(self.leave(&mut acquisition, false));
                // What a failed `try_lock` put in the queue must not make the next one fail.
                let leave_first = self.wait == Wait::Never && matches!(error, Error::Busy { .. });
                let left = leave_first && timeout(BRIEFLY, &mut leaving).await.is_ok();
                let _ = reply.send(Err(error));
                if !left {
                    let _ = leaving.await;
                }
            }
        }
    }

    async fn attempt_until_granted(&self, acquisition: &mut impl Acquisition) -> Result<Grant, Error> {
        let (mut pauses, mut _behind) = (None, None);
        loop {
            let slot = self.attempts.acquire().await;
            let answer = acquisition.attempt().await;
            drop(slot);
            if let Ok(answer) = &answer {
                let delay =
                    if let Answer::Delayed(delay) | Answer::Doubtful(delay) = answer { Some(*delay) } else { None };
                self.context.reached.store(true, Relaxed);
                self.note(|status| (status.down, status.delay) = (None, delay));
            }
            let step = match answer {
                Ok(Answer::Granted(grant)) if self.lease_end(grant.since) > Moment::now() => return Ok(grant),
                // The answer took so long that the lease is used up.
                Ok(Answer::Granted(_)) => Err(Fault::timed_out()),
                Ok(Answer::Doubtful(delay)) if self.wait == Wait::Never => {
                    self.note(|status| status.doubt_until = delay.until);
                    acquisition.wait().await
                }
                Ok(_) if self.wait == Wait::Never => return Err(self.state.status.borrow().busy_error(self.id.path())),
                Ok(_) => {
                    _behind = Some(Status::behind(&self.state.status));
                    acquisition.wait().await
                }
                Err(fault) => Err(fault),
            };
            match step {
                Ok(()) => pauses = None,
                Err(fault) => self.recover(fault, &mut pauses).await?,
            }
        }
    }

    /// Returns when the call has to give up, with the reason.
    async fn deadline(&self) -> Error {
        let limit = if let Wait::For(limit) = self.wait { limit } else { self.context.timing.connect_timeout };
        let mut status = self.state.status.subscribe();
        let left = || {
            let doubt = if self.wait == Wait::Never { self.state.status.borrow().doubt_until } else { self.start };
            (self.start.max(doubt) + limit).since(Moment::now())
        };
        let mut busy = status.borrow().is_busy();
        while !busy && !left().is_zero() {
            busy = timeout(left(), status.wait_for(Status::is_busy)).await.is_ok();
        }
        match self.wait {
            Wait::Forever if self.context.reached.load(Relaxed) => pending().await,
            Wait::For(_) => sleep(left()).await,
            _ => {}
        }
        match &*status.borrow() {
            status @ Status { down: None, .. } if busy || Moment::now() < status.doubt_until => {
                status.busy_error(self.id.path())
            }
            Status { down, .. } => self.context.unreachable(self.id.path(), limit, down.clone()),
        }
    }

    fn note(&self, change: impl FnOnce(&mut Status)) {
        Status::update(&self.state.status, change);
    }

    /// Hands out the guard, keeps its lease going until the hold ends, and leaves.
    async fn hold(&self, acquisition: &mut impl Acquisition, grant: Grant, reply: Reply) {
        let Context { timing, holds, .. } = self.context;
        let lease = Arc::new(Lease::new(Clock::Real, self.lease_end(grant.since)));
        let hold = Hold::new(self.id.clone(), grant.node, FencingToken::new(grant.token), lease.clone());
        holds.lock().insert(self.id.path.clone(), hold.clone());
        self.note(|status| (status.hold, status.doubt_until) = (Some(hold.clone()), Moment::default()));
        let (confirm, confirmed) = oneshot::channel();
        let (alive, dropped) = oneshot::channel();
        let unanswered = self.context.unreachable(self.id.path(), timing.connect_timeout, None);
        let (leaving, limit) = (self.leaving.clone(), timing.connect_timeout);
        let unlock = Unlock { _alive: alive, leaving, confirmed, limit, unanswered };
        let _ = reply.send(Ok(Guard::new(hold.clone(), unlock)));

        let reason = hold.end(tokio::select! {
            biased;
            reason = hold.lost() => reason,
            () = self.context.until_closed() => LossReason::Closed,
            reason = self.renew(acquisition, &lease, grant.since) => reason,
        });
        // On etcd, the next holder from this store may have replaced the entry already. If so, it stays.
        let successor = holds.lock().remove_entry(self.id.path()).filter(|(_, other)| other.check().is_ok());
        holds.lock().extend(successor);
        if reason == LossReason::LeaseExpired {
            self.note(|status| status.down = Some("a lease ran out".into()));
        }
        if reason == LossReason::LeaseExpired || reason == LossReason::SessionExpired && self.outlasts_session {
            // Even if the servers are back, the holder gets the margin to stop its work and drop the guard.
            let _ = timeout(timing.margin(), dropped).await;
        }
        let _ = confirm.send(match self.leave(acquisition, reason == LossReason::Released).await {
            Ok(Renewal::Gone(found)) if reason == LossReason::Released => {
                log!(warn, path = self.id.path(), token = grant.token, reason = %found, "lost");
                crate::telemetry::count_loss(found);
                Err(hold.error(found))
            }
            outcome => outcome.map(drop),
        });
    }

    /// Returns only if the servers say that the lock is gone.
    async fn renew(&self, acquisition: &mut impl Acquisition, lease: &Lease, since: Moment) -> LossReason {
        let mut due = since + self.context.timing.renewal_interval();
        let (mut pauses, mut failed_watches) = (None, None);
        loop {
            match timeout(due.since(Moment::now()), acquisition.lost()).await {
                Ok(Ok(reason)) => return reason,
                // The lock may have gone unseen, so the renewal comes early, unless the watch fails again and again.
                Ok(Err(fault)) => {
                    self.in_doubt.set(fault.may_pass());
                    let pauses =
                        failed_watches.get_or_insert_with(|| back_off(BEFORE_WATCHING, self.context.timing.ttl));
                    let pause = pauses.next().filter(|_| fault.may_pass()).unwrap_or(Duration::MAX);
                    sleep(pause.min(due.since(Moment::now()))).await;
                }
                Err(_) => failed_watches = None,
            }
            let sent = Moment::now();
            due = match acquisition.renew().await {
                Ok(Renewal::Gone(reason)) => return reason,
                Ok(Renewal::Kept) => {
                    lease.extend(self.lease_end(sent));
                    self.in_doubt.set(false);
                    pauses = None;
                    sent + self.context.timing.renewal_interval()
                }
                Err(fault) => {
                    self.in_doubt.set(true);
                    Moment::now() + self.back_off(&fault, &mut pauses)
                }
            };
        }
    }

    /// Releases, and keeps trying until the servers would have dropped the lock or the waiter anyway.
    /// If the caller awaits a `verdict`, the result says whether the lock still stood.
    async fn leave(&self, acquisition: &mut impl Acquisition, verdict: bool) -> Result<Renewal, Error> {
        let release = async {
            // The verdict is settled once the lock is found gone, or a try may have released it.
            let (mut pauses, mut settled) = (None, (!verdict).then_some(Renewal::Kept));
            loop {
                // A release on a connection that has failed could not be told from one that arrived.
                if settled.is_none() && self.in_doubt.get() {
                    match acquisition.renew().await {
                        Ok(Renewal::Gone(reason)) => settled = Some(Renewal::Gone(reason)),
                        Err(fault @ (Fault::Down(_) | Fault::Unsent(_))) => {
                            self.recover(fault, &mut pauses).await?;
                            continue;
                        }
                        _ => {}
                    }
                }
                match acquisition.release().await {
                    Ok(stood) => {
                        self.note(|status| status.down = None);
                        return Ok(settled.unwrap_or(stood));
                    }
                    Err(fault) => {
                        self.in_doubt.set(true);
                        settled = settled.or(matches!(fault, Fault::Down(_)).then_some(Renewal::Kept));
                        self.recover(fault, &mut pauses).await?;
                    }
                }
            }
        };
        let ttl = self.context.timing.ttl;
        timeout(ttl, release).await.unwrap_or_else(|_| Err(self.context.unreachable(self.id.path(), ttl, None)))
    }

    /// Waits before the next try, or fails if trying again cannot help.
    async fn recover(&self, fault: Fault, pauses: &mut Option<ExponentialBackoff>) -> Result<(), Error> {
        let (pause, path) = (self.back_off(&fault, pauses), self.id.path());
        let cause = match fault {
            Fault::Login(cause) => return Err(Error::auth_failed(&self.context.servers, cause)),
            Fault::Denied(action) => return Err(Error::PermissionDenied { path: path.into(), action }),
            Fault::Refused(cause) => return Err(Error::failed(path, "use", cause)),
            Fault::Down(cause) | Fault::Unsent(cause) => cause,
            Fault::NotYet(cause) => {
                self.context.reached.store(true, Relaxed);
                cause
            }
        };
        self.note(|status| status.down = Some(cause));
        sleep(pause).await;
        Ok(())
    }

    /// `pauses` is `None` after a success.
    fn back_off(&self, fault: &Fault, pauses: &mut Option<ExponentialBackoff>) -> Duration {
        let pauses = pauses.get_or_insert_with(|| {
            log!(warn, path = self.id.path(), servers = self.context.servers, ?fault, "a request failed");
            back_off(Duration::from_millis(10), Duration::from_millis(640).min(self.context.timing.ttl / 16))
        });
        pauses.next().unwrap_or_default()
    }

    fn lease_end(&self, since: Moment) -> Moment {
        since + (self.context.timing.ttl - self.context.timing.margin())
    }
}

/// The guard's side of a release. The contender starts to release when the hold ends, so this only
/// waits for the outcome.
struct Unlock {
    /// Dropping it tells the contender that the guard is gone.
    _alive: oneshot::Sender<()>,
    leaving: Leaving,
    confirmed: oneshot::Receiver<Result<(), Error>>,
    limit: Duration,
    unanswered: Error,
}

impl Release for Unlock {
    fn release(self: Box<Self>) -> Confirmation {
        let Self { leaving, confirmed, limit, unanswered, .. } = *self;
        leaving.get_or_init(Unfinished::new);
        Box::pin(async move {
            Clock::Real.timeout(limit, contain_waker(confirmed)).await.and_then(Result::ok).unwrap_or(Err(unanswered))
        })
    }
}
