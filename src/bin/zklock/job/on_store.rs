//! The agent's work on any store but ZooKeeper. There, `run` and `elect` take the same lock.

use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};
use zklock::store::{Mutex, Store};
use zklock::{Error, Guard};

use super::agent::{
    FrontSocket, front_closed, not_granted, run_command, unconfirmed, variables, wait_for_enough_lease,
};
use super::grace::Grace;
use super::nesting::{Held, waits_for_itself};
use super::waiting;
use crate::args::{Connection, Job};
use crate::connect::SHORT_CLOSE_TIMEOUT;
use crate::failure::{Failure, LOST};

pub(super) async fn serve(
    front: &FrontSocket,
    connection: &Connection,
    job: &Job,
    store: Store,
) -> Result<(), Failure> {
    super::warnings::show_on_stderr();
    let (ttl, limit) = (store.ttl(), job.common().wait_limit());
    let cap = (ttl < connection.session_timeout()).then_some("since this store allows no longer TTL");
    let (mutex, grace) = (store.mutex(job.path())?, Grace::new(job.common().grace, ttl, cap)?);
    let (held, lock) = (Held::inherited(job)?, (connection.url(), job.path()));
    let granted = async {
        // One URL can mean several servers, as under two kubeconfigs, so the lock also has to be busy.
        if limit == Duration::MAX && held.has_marked(lock) {
            match mutex.try_lock().await {
                Err(Error::Busy { .. }) if held.has_marked(lock) => return Err(waits_for_itself("a run", job.path())),
                Err(Error::Busy { .. }) => {}
                outcome => return Ok(outcome?),
            }
        }
        wait(&mutex, limit, connection.connect_timeout).await.map_err(|error| not_granted(error, limit))
    };
    let work = async {
        let guard = tokio::select! {
            biased;
            () = front_closed(front) => return Ok(()),
            guard = granted => guard?,
            never = waiting::show(None, job.path(), Instant::now()) => match never {},
        };
        wait_for_enough_lease(&guard, grace.full + ttl / 8, None, ttl).await;
        run_command(front, &guard, variables(job, &guard, None, &held.with_mark(lock)), grace).await?;
        match guard.unlock().await {
            Ok(()) => {}
            // Some stores show only now that someone has removed the lock.
            Err(Error::Lost { path, reason, .. }) => {
                return Err(Failure::new(LOST, format!("lock {path:?} was lost while the command ran: {reason}")));
            }
            Err(_) => unconfirmed(ttl),
        }
        Ok(())
    };
    let outcome = work.await;
    let _ = timeout(SHORT_CLOSE_TIMEOUT, store.close()).await;
    outcome
}

/// Only `lock` gives up on servers that have never answered, and only a timed call tells busy from unreachable.
async fn wait(mutex: &Mutex, limit: Duration, connect_timeout: Duration) -> Result<Guard, Error> {
    if limit <= connect_timeout {
        return mutex.lock_timeout(limit).await;
    }
    tokio::select! {
        biased;
        guard = mutex.lock() => guard,
        guard = async {
            sleep(limit - connect_timeout).await;
            mutex.lock_timeout(connect_timeout).await
        } => guard,
    }
}
