//! The process that holds the lock, and stops the command before the lock can move on.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use async_io::Async;
use futures_util::{AsyncReadExt, AsyncWriteExt};
use nix::unistd::{Pid, getppid};
use serde_json::json;
use tokio::time::{sleep, timeout};
use zklock::{Error, Hold, LossReason};

use super::family::Family;
use super::grace::Grace;
use super::group::Group;
use super::nesting::{HELD_VARIABLE, Held, MARKS_VARIABLE};
use super::{on_store, on_zookeeper};
use crate::args::{Connection, DETECT_VARIABLE, Job};
use crate::failure::{BUSY, Failure, LOST, OTHER};
use crate::text::{say, span};

pub(super) const AGENT_NAME: &str = "zklock-agent";
/// Set in the agent's environment, and in no other.
pub(super) const AGENT_VARIABLE: &str = "ZKLOCK_INTERNAL_AGENT";
/// Timers stand still while the system is suspended and the lease does not, so none is trusted for long.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// The socket to the front process.
pub(super) type FrontSocket = Async<UnixStream>;
type Variables = BTreeMap<&'static str, String>;

pub(crate) fn is_agent() -> bool {
    std::env::var_os(AGENT_VARIABLE).is_some()
}

/// Takes the job's lock, holds it while the command runs, and releases it.
pub(crate) async fn serve(connection: &Connection, job: &Job) -> Result<(), Failure> {
    let front = Async::new(UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?))?;
    let default_id = || format!("{}:{}", gethostname::gethostname().to_string_lossy(), getppid());
    let identity = job.common().id.clone().unwrap_or_else(default_id);
    match connection.other_store()? {
        Some(name) => on_store::serve(&front, connection, job, connection.store(name, identity)?).await,
        None => on_zookeeper::serve(&front, connection, job, identity).await,
    }
}

/// Cron mails whatever a job prints, and for a try a busy lock is the normal case.
pub(super) fn not_granted(error: Error, wait_limit: Duration) -> Failure {
    let busy = matches!(error, Error::Busy { cause: None, .. } | Error::CoolingDown { .. });
    if busy && wait_limit.is_zero() && !io::stderr().is_terminal() { Failure::silent(BUSY) } else { error.into() }
}

pub(super) fn unconfirmed(session_timeout: Duration) {
    say(format!("no server confirmed the release; the lock may stay taken for {}", span(session_timeout)));
}

/// A fresh grant can have so little lease that the command would be stopped before the next renewal.
/// This waits, for at most `limit`, until it has what is `needed` and lasts `beyond` that moment.
pub(super) async fn wait_for_enough_lease(hold: &Hold, needed: Duration, beyond: Option<Instant>, limit: Duration) {
    let renewed = async {
        let too_short = |left| left < needed || beyond.is_some_and(|beyond| Instant::now() + left <= beyond);
        while hold.check().is_ok() && too_short(hold.valid_for()) {
            sleep(Duration::from_millis(10)).await;
        }
    };
    let _ = timeout(limit, renewed).await;
}

/// The variables that the command gets. `held` is what this job and those around it hold.
pub(super) fn variables(job: &Job, hold: &Hold, epoch: Option<String>, held: &Held) -> Variables {
    let mut variables = Variables::from([
        ("ZKLOCK_TOKEN", hold.token().to_string()),
        ("ZKLOCK_PATH", hold.path().into()),
        (HELD_VARIABLE, json!(held.nodes).to_string()),
        (MARKS_VARIABLE, json!(held.marks).to_string()),
    ]);
    variables.extend(epoch.map(|epoch| ("ZKLOCK_EPOCH", epoch)));
    variables.extend(job.detects_deadlocks().then(|| (DETECT_VARIABLE, "1".into())));
    variables
}

/// Lets the command start, and returns when all its processes have ended. False if it is sure not to have started.
pub(super) async fn run_command(
    mut front: &FrontSocket,
    hold: &Hold,
    variables: Variables,
    mut grace: Grace,
) -> Result<bool, Failure> {
    let lost = |cause: String, result: &str| format!("lock {:?} is lost: {cause}; {result}", hold.path());
    let group = tokio::select! {
        biased;
        cause = loss_or_near_loss(hold, &mut grace, || ()) => {
            return Err(Failure::new(LOST, lost(cause, "the command was not started")));
        }
        group = request_start(front, variables) => match group {
            Some(group) => group,
            None => return Ok(false),
        },
    };
    let mut family = Family::new(group, grace.margin)
        .map_err(|error| Failure::new(OTHER, format!("cannot have the system guard the command: {error}")))?;
    family.allow(|| hold.valid_for());
    // The command's process waits for this byte before its `exec`, so it never runs unguarded.
    if hold.check().is_ok() {
        let _ = front.write_all(&[0]).await;
    }

    let (mut started, mut revoked) = (true, false);
    let cause = loop {
        let mut byte = [0];
        tokio::select! {
            biased;
            cause = loss_or_near_loss(hold, &mut grace, || family.allow(|| hold.valid_for())) => break Some(cause),
            read = front.read(&mut byte) => {
                started = !matches!(read, Ok(1));
                break None;
            }
            () = hold.revoked(), if !revoked => revoked = true,
        }
        if hold.check().is_ok() {
            family.terminate();
            // On a thread, since a write to stderr can block and the lease has to be watched.
            let message = format!("asked to let go of {:?}; sent TERM to the command", hold.path());
            tokio::task::spawn_blocking(|| say(message));
        }
    };
    // When the lease runs out, the command is killed at once, before the next holder can start. If the
    // node or session is gone, that holder may be running already, so the command keeps its grace.
    let stopping = Instant::now();
    family.stop(grace.full, || match (hold.valid_for(), hold.check()) {
        (_, Err(Error::Lost { reason: LossReason::NodeDeleted | LossReason::SessionExpired, .. })) => {
            grace.full.saturating_sub(stopping.elapsed())
        }
        (left, _) => left,
    });
    // Only now, since a write to stderr can block.
    cause.map_or(Ok(started), |cause| Err(Failure::new(LOST, lost(cause, "the command was stopped"))))
}

/// Tells the front to start the command, and learns its group. `None` if the front has hung up.
async fn request_start(mut front: &FrontSocket, variables: Variables) -> Option<Group> {
    front.write_all(format!("{}\n", json!(variables)).as_bytes()).await.ok()?;
    let mut id = [0; 4];
    front.read_exact(&mut id).await.ok()?;
    Some(i32::from_ne_bytes(id)).filter(|id| *id > 1).map(|id| Group(Pid::from_raw(id)))
}

/// Returns, with the cause, when the hold has ended or has only `grace` left. It calls `tick` at each look.
async fn loss_or_near_loss(hold: &Hold, grace: &mut Grace, mut tick: impl FnMut()) -> String {
    loop {
        tick();
        let slack = grace.slack(hold.valid_for());
        match timeout(slack.min(LONGEST_SLEEP), hold.lost()).await {
            Ok(reason) => return reason.to_string(),
            Err(_) if slack.is_zero() => return "no server confirmed its lease in time".into(),
            Err(_) => {}
        }
    }
}

/// Returns when the front closes the socket, or dies.
pub(super) async fn front_closed(mut front: &FrontSocket) {
    let _ = front.read(&mut [0]).await;
}
