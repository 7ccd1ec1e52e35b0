//! The faults that bring callers of their own, at paths of their own.

use std::cell::Cell;
use std::rc::Rc;

use futures_util::future::join_all;
use zklock::Error;
use zklock::sim::faults::{count, during};
use zklock::sim::machine::{self, sleep};
use zklock::sim::model;

use super::Run;
use super::faults::exhaust;
use super::judge::CHROOT;
use super::plan::{part, pick};

const CROWD: usize = 150;
/// How many of a connection's requests may be for callers that have gone, before it takes no more.
const MOST_DESERTED: usize = 128;

impl Run {
    /// Runs `work` in the process of `client`. The run must see it end.
    fn start_task(self: &Rc<Self>, client: usize, work: impl Future + 'static) {
        let run = self.clone();
        run.busy.update(|busy| busy + 1);
        machine::spawn(run.clients[client].process, async move {
            work.await;
            run.busy.update(|busy| busy - 1);
        });
    }

    fn new_path(&self, name: &str) -> String {
        format!("/{name}{}", self.attempts.replace(self.attempts.get() + 1))
    }
}

/// Callers give up over and over while `client` is cut off. The creates must not grow with their attempts.
pub(super) async fn crowd(run: &Rc<Run>, client: usize) {
    let (t, root, paths) = (run.plan.timeout, run.new_path("crowd"), pick(&[1, 8, CROWD]));
    let (silent, outage) = (fastrand::bool(), part(t, 0.2, 0.6));
    let (end, theirs, key) = (machine::now() + outage - t / 10, run.clone(), format!("{CHROOT}{root}"));
    let (done, finished) = tokio::sync::oneshot::channel();
    run.start_task(client, async move {
        let (run, root) = (&theirs, &root);
        let caller = |index: usize| async move {
            let mutex = run.clients[client].locker.mutex(&format!("{root}/{}", index % paths)).expect("valid");
            while machine::now() < end {
                match mutex.lock_timeout(part(t, 0.02, 0.06)).await {
                    // A process that was paused gets to its last call only after the outage.
                    Ok(_) | Err(Error::Busy { .. } | Error::Unreachable { .. }) => {}
                    Err(error) => return run.judge.flaw(format!("one of a crowd failed: {error}")),
                }
            }
        };
        join_all((0..CROWD).map(caller)).await;
        done.send(())
    });
    run.attempts.update(|attempts| attempts + CROWD);
    if !silent {
        model::with(|model| model.break_links(client, true));
    }
    during(outage, |model, begins| {
        let uplink = &mut model.uplinks[client];
        count(if silent { &mut uplink.silences } else { &mut uplink.refusals }, begins);
    })
    .await;
    if { finished }.try_recv().is_ok() && !run.plan.containers {
        sleep(t).await;
        let creates = model::with(|model| model.uplinks[client].creates.get(&key).copied().unwrap_or(0));
        if creates > if silent { CROWD + MOST_DESERTED } else { 0 } {
            run.judge.flaw(format!("{creates} creates were sent for a crowd of {CROWD} that gave up"));
        }
    }
}

/// A cached mutex stays busy until its rival has been served, while their locker node runs out of numbers.
pub(super) async fn exhaust_under_cache(run: &Rc<Run>, client: usize) {
    let (t, path, served) = (run.plan.timeout, run.new_path("cached"), Rc::new(Cell::new(false)));
    let mutex = |client: usize| run.clients[client].locker.mutex(&path).expect("valid");
    let other = (client + 1) % (run.clients.len() - 1);
    let (first, cached, rival) = (mutex(other), mutex(client).cached(t / 2), mutex(other));
    run.attempts.update(|attempts| attempts + 4);
    run.start_task(other, async move {
        let _guard = first.lock().await;
        sleep(t / 4).await;
    });
    sleep(t / 16).await;
    model::with(|model| model.operate(|tree| Vec::from_iter(exhaust(tree, &format!("{CHROOT}{path}"), 3))));
    let done = served.clone();
    run.start_task(client, async move {
        while !done.get() {
            drop(cached.lock().await);
            sleep(t / 8).await;
        }
    });
    sleep(part(t, 0.0, 0.25)).await;
    run.start_task(other, async move {
        drop(rival.lock().await);
        served.set(true);
    });
}

/// Three callers take the only permit in turn, and the permits run out of numbers while the first holds it.
pub(super) async fn exhaust_under_permit(run: &Rc<Run>, client: usize) {
    let (t, path, other) = (run.plan.timeout, run.new_path("permit"), (client + 1) % (run.clients.len() - 1));
    let take = |client: usize, span| {
        let semaphore = run.clients[client].locker.semaphore(&path, 1).expect("valid");
        run.attempts.update(|attempts| attempts + 4);
        run.start_task(client, async move {
            let _guard = semaphore.lock().await;
            sleep(span).await;
        });
    };
    take(other, t / 2);
    sleep(t / 8).await;
    model::with(|model| model.operate(|tree| Vec::from_iter(exhaust(tree, &format!("{CHROOT}{path}/leases"), 4))));
    for client in [client, other] {
        sleep(t / 8).await;
        take(client, t / 64);
    }
}
