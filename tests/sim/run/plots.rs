//! The faults that bring callers of their own, most of them at paths of their own.

use std::cell::Cell;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use zklock::sim::faults::{count, during, list, silence};
use zklock::sim::machine::{self, sleep};
use zklock::sim::model::{self, Effect, Trap, Tree};
use zklock::{Error, Guard, ParticipantKind, Permissions};

use super::Run;
use super::faults::{exhaust, restore_rights};
use super::judge::CHROOT;
use super::plan::{part, pick};
use super::work::{Task, Work};
use crate::history::PERMITS;

/// The parent of the ephemeral nodes that transactions make.
pub(super) const WARDS: &str = "/wards";
/// The servers hang up on a node with more data.
pub(super) const LONGEST_DATA: usize = 32 * 1024;
/// The bytes that a locker's nodes may count for.
const ROOM: usize = 1_800_000;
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

    /// Starts to give everyone just these rights on the node at `path`, until all is healed.
    fn restrict(&self, path: &str, rights: Permissions) {
        let path = format!("{CHROOT}{path}");
        if !self.healed.get() {
            operate_on(&path, Effect::SetRights(path.clone(), rights));
            self.restricted.borrow_mut().push(path);
        }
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

/// A new locker asks for more nodes than it has room for. Its idle cached node makes way.
pub(super) fn fill_room(run: &Rc<Run>, client: usize) {
    let (path, theirs) = (run.new_path(&"x".repeat(fastrand::usize(3500..4000))), run.clone());
    let fit = ROOM / (CHROOT.len() + path.len() + 64);
    run.attempts.update(|attempts| attempts + fit / 8);
    run.start_task(client, async move {
        let locker = super::connect(&theirs.plan, client);
        let is_refused = |call: Option<Result<_, _>>| matches!(call, Some(Err(Error::LimitExceeded { .. })));
        let all = locker.semaphore(&path, fit + 1).and_then(|semaphore| semaphore.permits(fit + 1)).expect("valid");
        assert!(is_refused(all.lock().now_or_never()), "a call that can never fit was begun");
        let mutex = locker.mutex(&path).expect("valid");
        drop(mutex.cached(theirs.plan.timeout).lock().await);
        let mut calls = Vec::from_iter((0..fit + 2).map(|_| Box::pin(mutex.lock())));
        let refused = calls.iter_mut().map(|call| is_refused(call.now_or_never())).filter(|refused| *refused);
        assert_eq!(refused.count(), 2, "a locker has room for {fit} such nodes");
    });
}

/// A contender's data is more than the servers take. Its call must fail, and not break connections for ever.
pub(super) fn oversize(run: &Rc<Run>, client: usize) {
    let mutex = run.clients[client].locker.mutex(&run.new_path("large")).expect("valid");
    let mutex = mutex.with_data(vec![b'x'; LONGEST_DATA + 1]).expect("valid");
    run.attempts.update(|attempts| attempts + 40);
    run.start_task(client, async move {
        let outcome = mutex.lock().await;
        assert!(matches!(outcome, Err(Error::Other { .. })), "{outcome:?}");
    });
}

/// A holder's transaction makes an ephemeral node, and perhaps loses its reply. The node must last as long as the session.
pub(super) fn make_ward(run: &Rc<Run>, client: usize) {
    let (path, theirs) = (run.new_path("ward"), run.clone());
    run.start_task(client, async move {
        let (locker, node) = (&theirs.clients[client].locker, format!("{WARDS}{path}"));
        let Ok(guard) = locker.mutex(&path).expect("valid").lock().await else { return };
        let (session, trap) = (locker.session_id(), pick(&[None, Some(Trap::LoseReply), Some(Trap::LoseRequest)]));
        model::with(|model| model.uplinks[client].trap = trap.filter(|_| !theirs.healed.get()));
        let _ = locker.transaction(&guard).create_ephemeral(&node, "").commit().await;
        model::with(|model| model.uplinks[client].trap = None);
        drop(guard);
        sleep(theirs.plan.timeout * 2).await;
        let is_open = model::with(|model| model.copy().sessions.contains_key(&session.unwrap_or(0)));
        if is_open && theirs.judge.has_deleted_own(&node, session) {
            theirs.judge.flaw(format!("{node} was deleted by its own session"));
        }
    });
}

/// The semaphore's shared limit drops to 1 for a while, with callers waiting.
pub(super) fn lower_limit(run: &Rc<Run>, client: usize, span: Duration) -> bool {
    let (count, theirs) = (run.clients[client].locker.shared_count("/permits", PERMITS as i32), run.clone());
    let is_first = run.limit_lowered.get().is_none();
    if is_first {
        run.limit_lowered.set(Some(Duration::MAX));
        for _ in 0..4 {
            let task = Task::new(run, fastrand::usize(..run.clients.len() - 1), Work::Semaphore);
            run.start_task(task.client, async move { task.attempt(None).await });
        }
        run.attempts.update(|attempts| attempts + 4);
        run.start_task(client, async move {
            let count = count.expect("valid");
            sleep(part(theirs.plan.ensemble.latency, 0.0, 40.0)).await;
            for (limit, span) in [(1, span), (PERMITS as i32, Duration::ZERO)] {
                theirs.limit_lowered.set(Some(Duration::MAX));
                while count.set(limit).await.is_err() {
                    sleep(theirs.plan.timeout / 8).await;
                }
                theirs.limit_lowered.set((limit == 1).then(machine::now));
                sleep(span).await;
            }
        });
    }
    is_first
}

/// An operator prunes the tree, and then revokes or evicts some participant, all through a locker.
pub(super) fn administer(run: &Rc<Run>, client: usize, span: Duration) {
    let theirs = run.clone();
    let work = async move {
        let locker = &theirs.clients[client].locker;
        let mut unused = locker.find_unused("/", |_| {}).await?;
        theirs.attempts.update(|attempts| attempts + 4 + unused.paths().len() / 4);
        sleep(span / 8).await;
        locker.prune(&mut unused, |_| {}).await?;
        let locks = locker.survey("/").await?.locks.into_iter();
        let known = locks.filter(|(path, _)| path.starts_with("/locks/") || path == "/controller");
        let Some(target) = fastrand::choice(Vec::from_iter(known.flat_map(|(_, queue)| queue))) else {
            return Ok(true);
        };
        if matches!(target.kind, ParticipantKind::Latch | ParticipantKind::Controller) || fastrand::bool() {
            theirs.judge.excuse(&format!("{CHROOT}{}", target.node_path), target.token.get());
            return locker.evict(&target).await;
        }
        locker.revoke(&target).await
    };
    run.start_task(client, async move {
        let outcome = work.await;
        assert!(
            matches!(outcome, Ok(_) | Err(Error::Unreachable { .. } | Error::PermissionDenied { .. })),
            "{outcome:?}"
        );
    });
}

/// A cached node is deleted as it is granted, behind a slow link. It must not serve another turn.
pub(super) async fn delete_at_grant(run: &Rc<Run>, client: usize) {
    let (t, locker, judge) = (run.plan.timeout, run.clients[client].locker.clone(), run.judge.clone());
    let cached = locker.mutex(&run.new_path("deleted")).expect("valid").cached(t);
    run.start_task(client, async move {
        let Ok(first) = cached.lock().await else { return };
        let node = format!("{CHROOT}{}", first.node_path());
        operate_on(&node, Effect::Delete(node.clone()));
        let is_gone = matches!(locker.transaction(&first).commit().await, Err(Error::Lost { .. }));
        drop(first);
        if cached.lock().await.is_ok_and(|second| is_gone && node.ends_with(second.node_path())) {
            judge.flaw(format!("{node} served a turn after it was found gone"));
        }
    });
    during(t, |model, begins| list(&mut model.uplinks[client].delays, t / 16, begins)).await;
}

/// A caller is not polled until an outage has used up the lease of its grant. It must not be handed that grant.
pub(super) async fn slow_caller(run: &Rc<Run>, client: usize) {
    let (t, locker, path) = (run.plan.timeout, run.clients[client].locker.clone(), run.new_path("slow"));
    run.start_task(client, async move {
        let mut call = pin!(async {
            match fastrand::bool() {
                true => locker.mutex(&path)?.lock().await,
                false => locker.cluster(&path)?.controller(1)?.campaign().await.map(Guard::from),
            }
        });
        assert!((&mut call).now_or_never().is_none());
        sleep(t).await;
        call.await.and_then(|guard| guard.check()).expect("a guard is valid when it is handed out");
    });
    sleep(t / 8).await;
    silence(client, t * 3 / 4).await;
}

/// A waiter may not read the holder's node, so some servers never tell it of the release.
pub(super) fn hide_holder(run: &Rc<Run>, client: usize) {
    let (path, theirs) = (run.new_path("hidden"), run.clone());
    let mutex = |client: usize| run.clients[client].locker.mutex(&path).expect("valid");
    let (holder, waiter) = (mutex(client), mutex(run.clients.len() - 1));
    run.attempts.update(|attempts| attempts + 2);
    run.start_task(client, async move {
        let Ok(guard) = holder.lock().await else { return };
        theirs.restrict(guard.node_path(), Permissions::WRITE);
        theirs.start_task(theirs.clients.len() - 1, async move { waiter.lock().await });
        sleep(part(theirs.plan.timeout, 0.0, 0.5)).await;
    });
}

/// A numbered presence loses its reply where nothing may be deleted, and another follows behind a slow link.
pub(super) async fn strand_presence(run: &Rc<Run>, client: usize) {
    let (t, parent, theirs) = (run.plan.timeout, run.new_path("stranded"), run.clone());
    run.attempts.update(|attempts| attempts + 8);
    let path = format!("{CHROOT}{parent}");
    run.start_task(client, async move {
        let (locker, prefix) = (&theirs.clients[client].locker, format!("{parent}/p-"));
        let _ = locker.create(&parent, "").await;
        theirs.restrict(&parent, Permissions::READ | Permissions::CREATE);
        model::with(|model| model.uplinks[client].trap = (!theirs.healed.get()).then_some(Trap::LoseReply));
        for _ in 0..3 {
            drop(locker.presence_sequential(&prefix, "").await);
        }
    });
    during(t * 2, |model, begins| list(&mut model.uplinks[client].delays, t / 16, begins)).await;
    restore_rights(&[path]);
}

/// Starts to change the node at `path`, if it is there.
pub(super) fn operate_on(path: &str, effect: Effect) {
    model::with(|model| model.operate(|tree| Vec::from_iter(tree.nodes.contains_key(path).then_some(effect))));
}

/// A restore can bring a lowered limit back.
pub(super) fn restore_limit() {
    let path = format!("{CHROOT}/permits");
    operate_on(&path, Effect::SetData(path.clone(), (PERMITS as i32).to_be_bytes().into()));
}

pub(super) fn delete_wards() {
    let root = format!("{CHROOT}{WARDS}");
    let all =
        |tree: &Tree| tree.nodes[&root].children.iter().map(|name| Effect::Delete(format!("{root}/{name}"))).collect();
    model::with(|model| model.operate(all));
}
