//! One member: it follows the latest plan, and has a task for each shard that it holds or is to ask for.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::join;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::plan::Plan;
use super::tasks::Tasks;
use super::{PLAN, Shards, next, planner};
use crate::data::{Presence, Stat, Updates};
use crate::errand::Errand;
use crate::error::{Error, LossReason};
use crate::lock::{Guard, Hold};
use crate::session::unless;
use crate::telemetry::{Owning, count_move};
use crate::time::back_off;
use crate::user_code::log;

/// A member that leaves waits for the removal of its presence until no server has answered for this long. At the default
/// session timeout, servers that are so slow grant no locks.
const LONGEST_SILENCE: Duration = Duration::from_secs(3);
/// How long it then waits for each step towards its successors, unless that removal was slow.
const PATIENCE: Duration = Duration::from_secs(2);
/// The longer of those steps is a new plan, which takes no longer than this many removals.
const REMOVALS_PER_STEP: u32 = 3;
/// Before a shard starts again after trouble. A body that has run for the longest pause gets the first again.
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(20);

type Plans = Updates<Result<Option<(Vec<u8>, Stat)>, Error>>;

/// What the member tells the tasks of its shards.
#[derive(Default)]
struct Board {
    orders: Mutex<Orders>,
    changed: Notify,
}

#[derive(Default)]
struct Orders {
    /// The shards to serve. Any other is served only until its successor has queued.
    share: BTreeSet<u32>,
    /// Whether to wait for successors no longer. The share is then empty.
    quit: bool,
}

impl Board {
    fn post(&self, orders: Orders) {
        *self.orders.lock() = orders;
        self.changed.notify_waiters();
    }

    async fn until(&self, holds: impl Fn(&Orders) -> bool) {
        loop {
            let change = self.changed.notified();
            if holds(&self.orders.lock()) {
                return;
            }
            change.await;
        }
    }
}

impl Shards {
    /// A member's whole life. `run` runs the body of one shard, and releases its guard.
    pub(crate) async fn serve<F: Future<Output = ()>>(
        &self,
        shutdown: impl Future<Output = ()>,
        run: &impl Fn(u32, Guard) -> F,
    ) -> Result<(), Error> {
        let (session, mut shutdown) = (&self.locker.queues.session, pin!(shutdown));
        session.check_caller(&self.root)?;
        let (name, mut plans) = (session.clock.uuid().to_string(), self.locker.observe_data(&self.child(PLAN))?);
        let Some(presence) = unless(&mut shutdown, self.enter(&name)).await.transpose()? else {
            return Ok(());
        };

        // The planner does not run on this task, since a body that stalls would hold up the whole group.
        let ((failure, planner_failed), group) = (oneshot::channel(), self.clone());
        let _candidate = Errand::on_session(session, async move { _ = failure.send(planner::stand(&group).await) });

        let (board, mut tasks, mut busy) = (Board::default(), Tasks::new(), BTreeSet::new());
        let mut planner_failed = pin!(session.answer(planner_failed));
        let outcome = loop {
            tokio::select! {
                biased;
                () = &mut shutdown => break Ok(()),
                Err(error) = &mut planner_failed => break Err(error),
                plan = self.next_plan(&mut plans) => {
                    let mut plan = match plan {
                        Ok(plan) => plan,
                        Err(error) => break Err(error),
                    };
                    let share = plan.shares.remove(&name).unwrap_or_default();
                    board.post(Orders { share: share.iter().copied().collect(), quit: false });
                    for shard in share.into_iter().filter(|shard| busy.insert(*shard)) {
                        tasks.push(self.keep(shard, &board, run).map(move |end| end.map(|()| shard)));
                    }
                }
                Some(end) = tasks.next() => match end {
                    Ok(shard) => _ = busy.remove(&shard),
                    Err(error) => break Err(error),
                },
            }
        };

        // To leave is to remove the presence. The member stays a candidate, since it may be the one to plan for that.
        // If the group has another count now, no body may work beside its members for a moment longer.
        board.post(Orders { quit: matches!(outcome, Err(Error::InvalidInput { .. })), ..Orders::default() });
        let removal =
            session.until_silent_for(LONGEST_SILENCE, presence.remove()).map(|removed| removed.is_ok()).shared();
        let (successors, mut ended) = (self.await_successors(removal.clone(), &name, plans), pin!(tasks.count()));
        let hand_over = async {
            if unless(successors, &mut ended).await.is_none() {
                board.post(Orders { quit: true, ..Orders::default() });
                ended.await;
            }
        };
        join(removal, hand_over).await;
        outcome
    }

    /// Stores the count unless the group has one, and makes the presence only if the two agree.
    async fn enter(&self, name: &str) -> Result<Presence, Error> {
        let path = self.child(PLAN);
        loop {
            let outcome = match self.locker.read(&path).await {
                Err(Error::NoNode { .. }) => self.locker.create(&path, Plan::empty(self.count).to_bytes()).await,
                found => found.and_then(|(stored, _)| self.plan_in(&stored)).map(drop),
            };
            match outcome {
                Err(Error::NodeExists { .. } | Error::UnknownOutcome { .. } | Error::Unreachable { .. }) => {}
                outcome => break outcome?,
            }
        }
        let data = self.data.get().unwrap_or(self.locker.queues.session.config.identity.as_bytes());
        self.locker.presence(&self.path_of_member(name), data).await
    }

    /// Returns once the member with this `name` can expect no more successors. The `removal` of its presence shows how slow
    /// the servers are now, and so how long to wait for a plan without this member, and then for its successors to queue.
    async fn await_successors(&self, removal: impl Future<Output = bool>, name: &str, mut plans: Plans) {
        let clock = self.locker.queues.session.clock;
        let (start, is_removed) = (clock.now(), removal.await);
        let patience = PATIENCE.max(clock.now().since(start) * REMOVALS_PER_STEP);
        let (mut deadline, mut is_planned) = (is_removed.then(|| clock.now() + patience), false);
        while let Some(until) = deadline
            && let Some(Ok(plan)) = clock.timeout(until.since(clock.now()), self.next_plan(&mut plans)).await
        {
            if plan.shares.is_empty() {
                deadline = None;
            } else if !plan.shares.contains_key(name) && !std::mem::replace(&mut is_planned, true) {
                deadline = Some(clock.now() + patience);
            }
        }
    }

    /// While the plan is missing or unreadable, the last one stands. Cancel safe.
    async fn next_plan(&self, plans: &mut Plans) -> Result<Plan, Error> {
        loop {
            match next(plans).await?.map(|(stored, _)| self.plan_in(&stored)) {
                Some(Err(error @ Error::BadData { .. })) => log!(warn, %error, "keeping to the last plan"),
                Some(outcome) => return outcome,
                None => {}
            }
        }
    }

    /// Takes and serves one shard, again and again. Returns only while it is not in the member's share.
    async fn keep<F: Future<Output = ()>>(
        &self,
        shard: u32,
        board: &Board,
        run: &impl Fn(u32, Guard) -> F,
    ) -> Result<(), Error> {
        let (clock, given_away) =
            (self.locker.queues.session.clock, || board.until(|orders| !orders.share.contains(&shard)));
        let (mut pauses, mut is_new) = (None, true);
        while let Some(taken) = unless(given_away(), pin!(self.take(shard))).await {
            let start = clock.now();
            let trouble = match taken {
                Ok(guard) => {
                    let (hold, _owning) = (guard.hold(), Owning::start());
                    std::mem::take(&mut is_new).then(count_move);
                    unless(self.revoke_when_due(shard, board, &hold), pin!(run(shard, guard))).await;
                    let is_lost =
                        matches!(hold.check(), Err(Error::Lost { reason, .. }) if reason != LossReason::Released);
                    if hold.is_revoked() || is_lost {
                        pauses = None;
                        continue;
                    }
                    "its body has ended unasked".into()
                }
                // To leave would give the other members more than fits them too.
                Err(full @ Error::LimitExceeded { .. }) => full.to_string(),
                Err(error) => return Err(error),
            };
            pauses.take_if(|_| clock.now().since(start) >= LONGEST_PAUSE);
            let pause = pauses.get_or_insert_with(|| back_off(FIRST_PAUSE * 2, LONGEST_PAUSE)).next();
            let pause = pause.unwrap_or(LONGEST_PAUSE);
            log!(warn, path = &*self.root, shard, ?pause, trouble, "a shard will start again");
            unless(given_away(), clock.sleep(pause)).await;
        }
        Ok(())
    }

    /// Asks a body to end once the shard is another's, and that member has queued. A successor that is slow or
    /// stalled thus interrupts nothing. But the wait for it must not use up the lease that the body needs for its flush.
    async fn revoke_when_due(&self, shard: u32, board: &Board, hold: &Hold) -> Infallible {
        while !board.orders.lock().quit {
            board.until(|orders| !orders.share.contains(&shard)).await;
            let other_orders = board.until(|orders| orders.quit || orders.share.contains(&shard));
            let due = unless(running_out(hold), self.locker.queues.rival_of(hold));
            if unless(other_orders, Box::pin(due)).await.is_some() {
                break;
            }
        }
        hold.revoke();
        pending().await
    }
}

/// Returns once only a tenth of the session timeout is left of the lease of `hold`.
async fn running_out(hold: &Hold) {
    let least = hold.lease().grace() / 10;
    while let Some(spare) = hold.valid_for().checked_sub(least).filter(|spare| !spare.is_zero()) {
        hold.clock().sleep(spare).await;
    }
}
