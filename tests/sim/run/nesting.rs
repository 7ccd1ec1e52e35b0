//! Callers that take several locks, one inside the other, and have deadlocks detected.
//!
//! They wait without a deadline in any order, so a cycle that is not broken shows as a task that is never
//! served. Each call records its waits, and an alarm must name callers that all waited at one moment.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use zklock::sim::faults::silence;
use zklock::sim::machine::{self, sleep, trace};
use zklock::sim::rig::timeout;
use zklock::{Blocker, Error, Owner};

use super::plan::{part, pick};
use super::work::cancel_at;
use super::{Fault, Run};

const MUTEXES: [&str; 3] = ["/nested/a", "/nested/b", "/nested/c"];
const READ_WRITE: [&str; 2] = ["/nested/x", "/nested/y"];

#[derive(Debug, Clone, Copy, PartialEq)]
enum Step {
    Mutex(&'static str),
    Multi([&'static str; 2]),
    Read(&'static str),
    Write(&'static str),
}

impl Step {
    fn paths(&self) -> &[&'static str] {
        match self {
            Self::Mutex(path) | Self::Read(path) | Self::Write(path) => std::slice::from_ref(path),
            Self::Multi(paths) => paths,
        }
    }
}

struct Wait {
    /// The number of its call, which is also the data of that call's nodes.
    call: String,
    step: Step,
    span: (Duration, Duration),
}

#[derive(Default)]
pub(super) struct Nesting {
    /// Only those without a deadline.
    waits: RefCell<Vec<Wait>>,
    /// The held nodes of each cycle that has had a victim.
    broken: RefCell<BTreeSet<BTreeSet<String>>>,
    /// How many more calls are to suffer [`Fault::GiveUpUnheard`].
    pub(super) unheard: Cell<usize>,
}

impl Nesting {
    pub(super) fn start(run: &Rc<Run>) {
        for _ in 0..run.plan.nesting_tasks {
            let (client, run) = (fastrand::usize(..run.clients.len() - 1), run.clone());
            run.busy.update(|busy| busy + 1);
            machine::spawn(run.clients[client].process, async move {
                while run.think().await {
                    // Each note costs every locker that has one a few requests.
                    let number = run.attempts.replace(run.attempts.get() + 4);
                    Call { run: &run, client, name: number.to_string() }.make().await;
                }
                run.busy.update(|busy| busy - 1);
            });
        }
    }

    pub(super) fn deadlocks(&self) -> usize {
        self.broken.borrow().len()
    }
}

struct Call<'a> {
    run: &'a Run,
    client: usize,
    name: String,
}

impl Call<'_> {
    async fn make(&self) {
        let (plan, owner) = (&self.run.plan, Owner::new());
        let mut paths = [&MUTEXES[..], &READ_WRITE].concat();
        fastrand::shuffle(&mut paths);
        paths.truncate(fastrand::usize(1..5));
        if plan.nests_in_order {
            paths.sort_by(|a, b| b.cmp(a));
        }
        let mut steps = Vec::new();
        while let Some(path) = paths.pop() {
            steps.push(
                match paths.pop_if(|next| MUTEXES.contains(&path) && MUTEXES.contains(next) && fastrand::bool()) {
                    Some(next) => Step::Multi([path, next]),
                    None if MUTEXES.contains(&path) => Step::Mutex(path),
                    None => pick(&[Step::Read(path), Step::Read(path), Step::Write(path)]),
                },
            );
        }
        trace!("call {} takes {steps:?}", self.name);
        let work = self.nest(&steps, &owner, true);
        let unheard = &self.run.nesting.unheard;
        let outcome = match (fastrand::u8(..32) < plan.impatience).then(fastrand::bool) {
            _ if unheard.replace(unheard.get().saturating_sub(1)) > 0 => {
                let outcome = timeout(part(Duration::from_secs(3), 0.4, 1.0), work).await;
                if outcome.is_none() && !self.run.healed.get() {
                    silence(self.client, plan.timeout / 3).await;
                }
                outcome
            }
            None => Some(work.await),
            Some(true) => timeout(part(Duration::from_secs(4), 0.0, 1.0), work).await,
            Some(false) => cancel_at(self.run, fastrand::usize(1..20), work).await,
        };
        match outcome {
            None | Some(Ok(()) | Err(Error::Busy { .. } | Error::Unreachable { .. } | Error::Lost { .. })) => {}
            Some(Err(Error::PermissionDenied { .. })) if plan.has(Fault::ChangeAcl) => {}
            Some(Err(Error::Deadlock { path, cycle, .. })) => self.check_alarm(&path, &cycle),
            Some(Err(error)) => self.run.judge.flaw(format!("call {} failed: {error}", self.name)),
        }
    }

    /// Takes the first step through the `owner` or by `with_lock`, and the rest under it. `all_scoped` says
    /// whether every step before it was taken by `with_lock`.
    fn nest<'a>(
        &'a self,
        steps: &'a [Step],
        owner: &'a Owner,
        all_scoped: bool,
    ) -> LocalBoxFuture<'a, Result<(), Error>> {
        let Some((&step, rest)) = steps.split_first() else { return self.run.unless_frozen().map(Ok).boxed_local() };
        let timed = fastrand::u8(..32) < self.run.plan.impatience;
        let limit = if timed { part(Duration::from_secs(6), 0.0, 1.0) } else { Duration::MAX };
        // `with_lock` knows nothing of owners, so it can only come before their guards.
        let scoped = all_scoped && fastrand::bool();
        async move {
            let waits = &self.run.nesting.waits;
            let index = (!timed).then(|| {
                waits.borrow_mut().push(Wait { call: self.name.clone(), step, span: (machine::now(), Duration::MAX) });
                waits.borrow().len() - 1
            });
            let waiting =
                scopeguard::guard(index, |index| _ = index.map(|at| waits.borrow_mut()[at].span.1 = machine::now()));
            let body = async move {
                drop(waiting);
                sleep(part(pick(&[Duration::from_millis(20), Duration::from_millis(700)]), 0.0, 1.0)).await;
                self.nest(rest, owner, scoped).await
            };
            macro_rules! under {
                ($lock:expr) => {
                    if scoped {
                        $lock.with_lock_timeout(limit, |_| body).await?
                    } else {
                        let _guard = $lock.lock_timeout(owner, limit).await?;
                        body.await
                    }
                };
            }
            let (locker, name) = (&self.run.clients[self.client].locker, &*self.name);
            match step {
                Step::Multi(paths) if scoped && fastrand::bool() => {
                    locker.multi_lock(paths)?.with_data(name)?.with_lock_timeout(limit, |_| body).await?
                }
                Step::Multi(paths) => under!(locker.reentrant_multi_lock(paths)?.with_data(name)?),
                Step::Mutex(path) => under!(locker.reentrant_mutex(path)?.with_data(name)?),
                Step::Read(path) => under!(locker.rwlock(path)?.with_data(name)?.read()),
                Step::Write(path) => under!(locker.rwlock(path)?.with_data(name)?.write()),
            }
        }
        .boxed_local()
    }

    fn check_alarm(&self, path: &str, cycle: &[Blocker]) {
        trace!("call {} is told of a DEADLOCK: {cycle:?}", self.name);
        let waits = self.run.nesting.waits.borrow();
        // The error names a holder by its locker if its node is revoked or may not be read.
        let call_of = |held: &Blocker| self.run.judge.data_of(&held.node_path);
        let wait_of = |(index, held): (usize, &Blocker)| {
            let (holder, next) = (call_of(held)?, &cycle[(index + 1) % cycle.len()]);
            let wait = waits.iter().find(|wait| wait.call == holder && wait.step.paths().contains(&&*next.path))?;
            Some((wait, next))
        };
        let together = cycle.iter().enumerate().map(wait_of).collect::<Option<Vec<_>>>().is_some_and(|members| {
            let overlaps_all =
                |one: &Wait| members.iter().all(|(other, _)| one.span.0 <= other.span.1 && other.span.0 <= one.span.1);
            // One reader waits for another only through a writer.
            let has_writer = |path| waits.iter().any(|wait| wait.step == Step::Write(path) && overlaps_all(wait));
            members.iter().all(|(wait, next)| match wait.step {
                Step::Read(path) if next.node_path.contains("__READ__") || next.node_path.contains("__rlock__") => {
                    overlaps_all(wait) && has_writer(path)
                }
                _ => overlaps_all(wait),
            })
        });
        let is_own = cycle.first().is_some_and(|first| first.path == path)
            && cycle.last().and_then(call_of).is_some_and(|last| last == self.name);
        let is_first =
            self.run.nesting.broken.borrow_mut().insert(cycle.iter().map(|held| held.node_path.clone()).collect());
        if self.run.plan.nests_in_order || !together || !is_own {
            self.run.judge.flaw(format!("a false alarm for call {}: {cycle:?}", self.name));
        } else if !is_first {
            self.run.judge.flaw(format!("a second victim, call {}: {cycle:?}", self.name));
        }
    }
}
