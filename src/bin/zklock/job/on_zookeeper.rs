//! The agent's work on ZooKeeper: open a session, take the job's lock, and close the session.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use tokio::time::sleep;
use zklock::{Error, Hold, Locker, Owner};

use super::agent::{FrontSocket, front_closed, not_granted, run_command, unconfirmed, wait_for_enough_lease};
use super::grace::Grace;
use super::variables::{enclosing_nodes, variables};
use super::{waiting, warnings};
use crate::args::{Connection, Job};
use crate::connect::{SHORT_CLOSE_TIMEOUT, close};
use crate::failure::{Failure, UNREACHABLE};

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
    let builder = connection.builder()?.dialect(job.dialect()).identity(identity);
    let enclosing = enclosing_nodes(job)?;
    if job.detects_deadlocks() {
        warnings::show_on_stderr();
    }
    let builder = builder.detect_deadlocks(job.detects_deadlocks()).running_under(&enclosing);
    let builder = builder.container_parents(matches!(job, Job::Run { container_parents: true, .. }));
    let wait_limit = common.wait_limit();
    let locker = tokio::select! {
        biased;
        locker = builder.connect(&connection.connect) => locker?,
        () = front_closed(front) => return Ok(()),
        () = sleep(wait_limit), if !wait_limit.is_zero() => {
            return Err(Failure::new(UNREACHABLE, format!("no answer from {} within {wait_limit:?}", connection.connect)));
        }
    };

    let session_timeout = locker.session_timeout().unwrap_or(connection.session_timeout);
    // A session's first lease ends at most 7/8 of the session timeout after its handshake. After a slow
    // handshake it is renewed so late that less than the grace would be left, so the command starts
    // only once the lease reaches past that point.
    let slow_start = start.elapsed() > session_timeout / 16;
    let first_lease_end = slow_start.then(|| Instant::now() + session_timeout * 7 / 8);
    let work = async {
        let grace = Grace::new(common.grace, session_timeout)?;
        let acquire = async {
            let grant = acquire(&locker, job, wait_limit.saturating_sub(start.elapsed())).await?;
            wait_for_enough_lease(&grant.hold, grace.full + session_timeout / 8, first_lease_end, session_timeout)
                .await;
            // Last of all, since from here on the period is used up.
            if let Job::Run { cooldown: Some(period), .. } = job {
                locker.start_cooldown(&grant.hold, *period).await?;
            }
            Ok::<_, Error>(grant)
        };
        let grant = tokio::select! {
            biased;
            () = front_closed(front) => return Ok(false),
            grant = acquire => grant.map_err(|error| not_granted(error, wait_limit))?,
            never = waiting::show(Some(&locker), job.path(), start) => match never {},
        };
        let held = enclosing.into_iter().chain([grant.hold.node_path().into()]).collect();
        let variables = variables(job, &grant.hold, grant.epoch.clone(), held);
        tokio::select! {
            outcome = run_command(front, &grant.hold, variables, grace) => outcome.map(|()| true),
            never = sync_repeatedly(&locker, &grant.hold, session_timeout / 32) => match never {},
        }
    };
    let outcome = work.await;
    let held = matches!(outcome, Ok(true));
    let closed = close(&locker, if held { connection.connect_timeout } else { SHORT_CLOSE_TIMEOUT }).await;
    if held && !closed {
        unconfirmed(session_timeout);
    }
    outcome.map(drop)
}

async fn acquire(locker: &Locker, job: &Job, limit: Duration) -> Result<Grant, Error> {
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
