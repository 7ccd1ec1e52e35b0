//! The elected member that keeps the stored plan in step with the members.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::try_join;

use super::plan::Plan;
use super::{MEMBERS, PLAN, PLANNER, Shards, next};
use crate::data::Stat;
use crate::data::observe::ERROR_PAUSE;
use crate::error::Error;
use crate::lock::{Hold, Wait};
use crate::session::unless;
use crate::user_code::log;

/// Members tend to start together, and a plan for each would move many shards twice. So a plan for newcomers waits until
/// none has come for this long, or at most for the longest time.
const QUIET: Duration = Duration::from_millis(200);
const LONGEST_GATHERING: Duration = Duration::from_secs(1);

/// Stands for planner, and plans in each term.
pub(super) async fn stand(group: &Shards) -> Result<Infallible, Error> {
    let election = group.locker.election(&group.child(PLANNER))?;
    let election = group.data.get().map_or(Ok(election.clone()), |data| election.with_data(data))?;
    loop {
        let term = match election.win(Wait::Forever).await {
            // The member's shards have filled its locker, and others can plan meanwhile.
            Err(Error::LimitExceeded { .. }) => {
                election.id().client.clock.sleep(ERROR_PAUSE).await;
                continue;
            }
            outcome => outcome?,
        };
        match unless(term.lost(), plan(group, &term)).await {
            None | Some(Err(Error::Lost { .. })) => {}
            Some(Err(error)) => return Err(error),
        }
    }
}

async fn plan(group: &Shards, term: &Hold) -> Result<Infallible, Error> {
    let clock = term.clock();
    let mut rosters = group.locker.observe_children(&group.child(MEMBERS))?;
    let mut plans = group.locker.observe_data(&group.child(PLAN))?;
    let (mut members, mut stored) = try_join(next(&mut rosters), next(&mut plans)).await?;
    // `last` stands in for a plan that someone has deleted.
    let (mut last, mut gathering_since, mut is_quiet) = (Plan::empty(group.count), None, false);
    loop {
        members.retain(|name| uuid::Uuid::try_parse(name).is_ok());
        let (mut pause, version) = (None, stored.as_ref().map(|(_, stat)| *stat));
        // Each member sees to a plan that is unreadable or has another count.
        if let Ok(known) = stored.as_ref().map_or(Ok(last.clone()), |(data, _)| group.plan_in(data)) {
            let (new, now) = (known.for_members(&members), clock.now());
            let gathers = !is_quiet && can_wait(&known, &new);
            if gathers && now.since(*gathering_since.get_or_insert(now)) < LONGEST_GATHERING {
                pause = Some(QUIET);
            } else {
                gathering_since = None;
                if (new != known || stored.is_none()) && !write(group, term, &new, version).await? {
                    pause = Some(QUIET);
                }
            }
            last = known;
        }
        is_quiet = false;
        tokio::select! {
            biased;
            changed = next(&mut plans) => stored = changed?,
            changed = next(&mut rosters) => members = changed?,
            () = clock.sleep(pause.unwrap_or_default()), if pause.is_some() => is_quiet = true,
        }
    }
}

/// Whether there are newcomers, and no shard of a member that has gone is waiting for one that was there before.
fn can_wait(old: &Plan, new: &Plan) -> bool {
    let staying = old.shares.keys().filter(|name| new.shares.contains_key(*name)).count();
    staying < new.shares.len() && (staying == 0 || staying == old.shares.len())
}

/// Replaces the plan that had this `stat`. False if that may have to be tried again, with no change to say so.
async fn write(group: &Shards, term: &Hold, plan: &Plan, stat: Option<Stat>) -> Result<bool, Error> {
    let (path, write) = (group.child(PLAN), group.locker.transaction(term));
    // The version keeps a write whose reply was lost from landing after a later one.
    let write = match stat {
        Some(stat) => write.check_version(&path, stat.version).set_data(&path, plan.to_bytes()),
        None => write.create(&path, plan.to_bytes()),
    };
    match write.commit().await {
        Ok(()) => log!(info, path = &*group.root, members = plan.shares.len(), "planned the shards"),
        Err(Error::BadVersion { .. } | Error::NoNode { .. } | Error::NodeExists { .. }) => {}
        Err(Error::UnknownOutcome { .. } | Error::Unreachable { .. }) => return Ok(false),
        Err(error) => return Err(error),
    }
    Ok(true)
}
