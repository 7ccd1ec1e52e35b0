//! The agent's work on ZooKeeper: open a session, take the job's lock, and close the session.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use tokio::time::sleep;
use zklock::{Error, Hold, Locker, Owner, ParticipantKind};

use super::agent::{
    FrontSocket, front_closed, not_granted, run_command, unconfirmed, variables, wait_for_enough_lease,
};
use super::grace::Grace;
use super::nesting::{Held, waits_for_itself};
use super::refund::refund;
use super::{program, waiting, warnings};
use crate::args::{Connection, Job};
use crate::connect::{SHORT_CLOSE_TIMEOUT, close};
use crate::failure::{Failure, UNREACHABLE};
use crate::text::{name, say};

struct Grant {
    hold: Hold,
    /// Only a controller has one.
    epoch: Option<String>,
    _guard: Box<dyn Send>,
}

pub(super) async fn serve(
    front: &FrontSocket,
    connection: &Connection,
    job: &Job,
    identity: String,
) -> Result<(), Failure> {
    let (common, start) = (job.common(), Instant::now());
    let builder = connection.builder()?.dialect(job.dialect()).identity(&identity);
    let enclosing = Held::inherited(job)?;
    if job.detects_deadlocks() {
        warnings::show_on_stderr();
    }
    let builder = builder.detect_deadlocks(job.detects_deadlocks()).running_under(&enclosing.nodes);
    let builder = builder.container_parents(matches!(job, Job::Run { container_parents: true, .. }));
    let wait_limit = common.wait_limit();
    // Merely by holding the lock for a moment, this host would turn the other hosts' tries away.
    if job.cooldown().is_some() && wait_limit.is_zero() {
        program::check(&common.command[0])?;
    }
    let locker = tokio::select! {
        biased;
        locker = builder.connect(&connection.connect) => locker?,
        () = front_closed(front) => return Ok(()),
        () = sleep(wait_limit), if !wait_limit.is_zero() => {
            return Err(Failure::new(UNREACHABLE, format!("no answer from {} within {wait_limit:?}", connection.connect)));
        }
    };

    let session_timeout = locker.session_timeout().unwrap_or(connection.session_timeout());
    let capped = session_timeout.as_millis() < connection.session_timeout().as_millis();
    // A session's first lease ends at most 7/8 of the session timeout after its handshake. After a slow
    // handshake it is renewed so late that less than the grace would be left, so the command starts
    // only once the lease reaches past that point.
    let slow_start = start.elapsed() > session_timeout / 16;
    let first_lease_end = slow_start.then(|| Instant::now() + session_timeout * 7 / 8);
    let work = async {
        let cap = capped.then_some("or raise the servers' maxSessionTimeout, which has cut the session short");
        let grace = Grace::new(common.grace, session_timeout, cap)?;
        let granted = async {
            let grant = match try_if_nested(&locker, job, &enclosing).await? {
                Some(grant) => grant,
                None => take_lock(&locker, job, wait_limit.saturating_sub(start.elapsed()))
                    .await
                    .map_err(|error| not_granted(error, wait_limit))?,
            };
            // The grace starts short on a short lease. Between two heartbeats a waiter's lease is short on quick
            // servers too, so a write renews it. If that fails, the lease shows it.
            if grant.hold.valid_for() < session_timeout * 15 / 32 {
                let _ = locker.transaction(&grant.hold).commit().await;
            }
            wait_for_enough_lease(&grant.hold, grace.full + session_timeout / 8, first_lease_end, session_timeout)
                .await;
            Ok::<_, Failure>(grant)
        };
        let Grant { hold, epoch, _guard } = tokio::select! {
            biased;
            () = front_closed(front) => return Ok(false),
            grant = granted => grant?,
            never = waiting::show(Some(&locker), job.path(), start) => match never {},
        };
        // Last of all, since from here on the period is used up. A signal must not leave that write in doubt.
        if let Some(period) = job.cooldown() {
            program::check(&common.command[0])?;
            locker.start_cooldown(&hold, period).await.map_err(|error| not_granted(error, wait_limit))?;
        }
        // Only now, so that a try which does not run stays silent.
        if let Some(asked) = connection.session_timeout.filter(|_| capped) {
            say(format!(
                "warning: the servers' maxSessionTimeout has cut --session-timeout from {asked:?} to {session_timeout:?}"
            ));
        }
        let mut held = enclosing.with_mark(locker.session_id());
        held.nodes.push(hold.node_path().into());
        let started = tokio::select! {
            started = run_command(front, &hold, variables(job, &hold, epoch, &held), grace) => started?,
            never = sync_repeatedly(&locker, &hold, session_timeout / 32) => match never {},
        };
        // With a period of zero, the stamp may have replaced one that still counts for other runs.
        if !started
            && job.cooldown().is_some_and(|period| !period.is_zero())
            && let Err(error) = refund(&locker, &hold, connection.bookkeeping(), &identity).await
        {
            say(format!("warning: the command did not start, but its cooldown did: {error}"));
        }
        Ok(true)
    };
    let outcome = work.await;
    let held = matches!(outcome, Ok(true));
    let closed = close(&locker, if held { connection.connect_timeout } else { SHORT_CLOSE_TIMEOUT }).await;
    if held && !closed {
        unconfirmed(session_timeout);
    }
    outcome.map(drop)
}

/// Takes the lock if an enclosing run shares it, and fails if that run is in the way. `None` if a wait can end.
async fn try_if_nested(locker: &Locker, job: &Job, enclosing: &Held) -> Result<Option<Grant>, Failure> {
    let mut busy = false;
    while job.common().wait_limit() == Duration::MAX
        && let Some((outer, queue)) = enclosing.in_the_way(locker, job).await
    {
        // A reader is only kept from joining other readers by a writer, and that one may have given up since.
        let only_readers = queue.iter().all(|participant| participant.kind == ParticipantKind::Read);
        if busy && !(only_readers && matches!(job, Job::Run { read: true, .. })) {
            return Err(waits_for_itself(&format!("\"{}\"", name(&outer)), job.path()));
        }
        match take_lock(locker, job, Duration::ZERO).await {
            Err(Error::Busy { .. }) => busy = true,
            outcome => return Ok(Some(outcome?)),
        }
    }
    Ok(None)
}

async fn take_lock(locker: &Locker, job: &Job, limit: Duration) -> Result<Grant, Error> {
    let owner = Owner::new();
    let guard = match job {
        Job::Run { path, read: true, .. } => locker.rwlock(path)?.read().lock_timeout(&owner, limit).await?,
        Job::Run { path, write: true, .. } => locker.rwlock(path)?.write().lock_timeout(&owner, limit).await?,
        Job::Run { path, permits: Some(n), .. } => locker.semaphore(path, n.get())?.lock_timeout(limit).await?,
        Job::Run { path, .. } => locker.mutex(path)?.lock_timeout(limit).await?,
        Job::Elect { path, selector: true, .. } => {
            locker.election(path)?.selector_mode().campaign_timeout(limit).await?
        }
        Job::Elect { path, .. } => locker.election(path)?.campaign_timeout(limit).await?,
        Job::Controller { broker_id, .. } => {
            let term = locker.controller(*broker_id)?.campaign_timeout(limit).await?;
            return Ok(Grant { hold: term.hold(), epoch: Some(term.epoch().to_string()), _guard: Box::new(term) });
        }
    };
    Ok(Grant { hold: guard.hold(), epoch: None, _guard: Box::new(guard) })
}

/// Reads for the sake of the `sync` that goes before each read. A renewal counts the lease from an
/// earlier answered `sync` or write (docs/lease.md). With one always recent, enough lease is left for
/// the grace even if the servers become slow from one moment to the next.
async fn sync_repeatedly(locker: &Locker, hold: &Hold, pause: Duration) -> Infallible {
    loop {
        sleep(pause).await;
        let _ = locker.children(hold.node_path()).await;
    }
}
