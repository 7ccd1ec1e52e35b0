//! One run: clients work while faults strike, all is healed, and the outcome is judged.
//!
//! Each run draws its own ensemble of 1, 3 or 5 members, its tick, its session timeout T, its recipes and its kinds of
//! fault. Two to five lockers each have up to seven tasks, which take one kind of lock over and over, and make fenced
//! writes. In half the runs, further tasks keep presences and observe. In half, further tasks take locks inside each
//! other with deadlock detection on.
//!
//! One run in five is *gentle*: it has only slowness or outages within the limits of docs/guarantees.md. After the
//! faults, three runs in four keep everyone holding or waiting for a while, and then go on for 2T of *calm*.
//!
//! The history goes to the fault campaign's checker. A run can also see inside the servers, so it checks more. At all
//! times:
//!
//! - No node goes while its hold is valid, unless an operator deletes it. No waiter is granted whose node was deleted
//!   while it had another session to wait for. No fenced write lands after the next grant or cached turn.
//! - A guard is valid when it is handed out. A timed call ends by its deadline, and gives up no sooner. A try is busy
//!   only behind somebody.
//! - No writer's data is deleted, no queue's numbers start again, and cooldowns and lowered limits hold.
//! - Each deadlock is broken, and has one victim. The callers that its error names all waited for those locks at one
//!   moment, with no deadline.
//! - No task panics, the line's invariants hold, and requests stay in proportion to the attempts, the faults and the
//!   time.
//!
//! In a gentle run and in the calm, no lock is lost. No call is overtaken by one that began over a *slack* later, and
//! no lock lies idle that long while a call waits. The slack is T in a gentle run, and about 60 one-way trips in the
//! calm.
//!
//! While all wait, sessions send little but heartbeats. Each queue has a holder, which keeps other recipes out and has
//! heard of any loss, revocation or rival. Surveys, observers and presences agree with the servers.
//!
//! In the end, every waiter is served, and no node is left that nobody owns. A free lock takes one round trip, many
//! share their requests, and idle locker nodes go.
//!
//! Runs that change ACLs at random use servers that never withhold an event, which real ones can: see docs/security.md.

mod fairness;
mod faults;
mod inspection;
mod judge;
mod keys;
mod nesting;
mod plan;
mod plots;
mod recovery;
mod rewinds;
mod service;
mod work;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;

use faults::Fault;
use futures_util::StreamExt;
use futures_util::future::join_all;
use judge::{CHROOT, Judge};
use nesting::Nesting;
use plan::{Plan, part, pick};
use service::Service;
use tokio::sync::Notify;
use work::{Task, Work};
use zklock::sim::machine::{self, Ending, Process, sleep, trace};
use zklock::sim::model::{self, Effect, Uplink};
use zklock::{Dialect, Locker, Permissions};

use crate::history::{Lock, Time};

/// What came of one run.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Outcome {
    /// How many faults struck.
    pub(crate) faults: usize,
    /// How many holds there were.
    pub(crate) grants: usize,
    /// How many cycles of waits were broken.
    pub(crate) deadlocks: usize,
    /// Each broken promise, in words.
    pub(crate) flaws: Vec<String>,
    /// The words of the marks that it reached.
    pub(crate) marks: BTreeSet<&'static str>,
    /// A hash of who held what and when.
    pub(crate) digest: u64,
    /// Every request, reply, commit, fault and grant, if that was asked for.
    pub(crate) trace: String,
}

/// Makes the run that `seed` stands for.
pub(crate) fn run(seed: u64, traced: bool) -> Outcome {
    let (Ending { output, panics, trace, .. }, marks) =
        zklock::sim::record_marks(|| machine::run(seed, traced, async { Run::start(Plan::draw()).finish().await }));
    let mut outcome = Outcome { trace, marks, ..output.unwrap_or_default() };
    outcome.flaws.splice(..0, panics);
    outcome
}

#[derive(Default)]
struct Run {
    plan: Plan,
    clients: Vec<Client>,
    judge: Rc<Judge>,
    service: Service,
    /// The keys on which a writer of data is at work.
    written: RefCell<Vec<&'static str>>,
    nesting: Nesting,
    attempts: Cell<usize>,
    /// Tasks that have not ended.
    busy: Cell<usize>,
    /// While this is set, holders keep holding and no attempt starts.
    frozen: Cell<bool>,
    thawed: Notify,
    /// Set for the last part of the freeze, in which the lockers are questioned.
    inspecting: Cell<bool>,
    healed: Cell<bool>,
    stopping: Cell<bool>,
    /// A gentle outage may begin from then on.
    next_outage: Cell<Time>,
    /// While a fault is at work on the semaphore's shared limit: since when that is known to be 1.
    limit_lowered: Cell<Option<Time>>,
    /// When the last call that started a cooldown began.
    cooldown: Cell<Option<Time>>,
    /// Nodes from which a fault has taken a right.
    restricted: RefCell<Vec<String>>,
}

struct Client {
    process: Process,
    locker: Locker,
    /// Whether its observer last saw a controller.
    sees_controller: Cell<bool>,
}

/// A locker in the current process.
fn connect(plan: &Plan, client: usize) -> Locker {
    let servers = zklock::sim::rig::connect_string(client) + CHROOT;
    let builder = Locker::builder().identity("").session_timeout(plan.timeout).connect_timeout(plan.timeout / 2);
    let builder =
        builder.container_parents(plan.containers).dialect(if plan.kazoo { Dialect::Kazoo } else { Dialect::Curator });
    let builder = builder.detect_deadlocks(plan.nesting_tasks > 0);
    let builder = if plan.inherits { builder.digest("user", "password") } else { builder };
    builder.connect_lazy(&servers).expect("the settings are valid")
}

/// The chroot and the registers.
fn first_nodes() -> Vec<Effect> {
    let paths = ["".into(), "/registers".into(), plots::WARDS.into()]
        .into_iter()
        .chain(Lock::ALL.iter().map(|lock| lock.register()));
    let create = |path| Effect::Create {
        path: format!("{CHROOT}{path}"),
        data: "0".into(),
        rights: Permissions::ALL,
        owner: 0,
        container: false,
    };
    paths.map(create).collect()
}

impl Run {
    fn start(plan: Plan) -> Rc<Self> {
        trace!("{plan:?}");
        let judge = Rc::new(Judge::default());
        machine::set_lag(plan.lag);
        model::start(plan.ensemble, plan.rates.len());
        let theirs = judge.clone();
        model::on_commit(move |effect, tree, cause| theirs.commit(effect, tree, cause));
        model::with(|model| model.ignores_logins = plan.inherits);
        model::with(|model| model.operate(|_| first_nodes()));
        judge.fairness.terms.set(plan.gentle.then_some((Time::ZERO, plan.timeout)));
        let client = |(client, rate): (usize, &f64)| {
            model::with(|model| model.uplinks[client].longest_data = Some(plots::LONGEST_DATA));
            let process = machine::add_process(*rate);
            Client {
                process,
                locker: machine::inside(process, || connect(&plan, client)),
                sees_controller: Cell::new(false),
            }
        };
        let clients = plan.rates.iter().enumerate().map(client).collect();
        let run = Rc::new(Self { plan, clients, judge, ..Self::default() });
        for (client, tasks) in run.plan.work.iter().enumerate() {
            for &work in tasks {
                let (task, ended) = (Task::new(&run, client, work), run.clone());
                run.busy.update(|busy| busy + 1);
                machine::spawn(run.clients[client].process, async move {
                    task.run().await;
                    ended.busy.update(|busy| busy - 1);
                });
            }
        }
        machine::spawn(run.clients[0].process, run.clone().observe(0));
        Service::start(&run);
        Nesting::start(&run);
        run
    }

    async fn observe(self: Rc<Self>, client: usize) {
        let Client { locker, sees_controller, .. } = &self.clients[client];
        let (mut controllers, mut highest) = (locker.cluster("/").expect("a valid path").observe(), 0);
        let mut setbacks = 0;
        while let Some(seen) = controllers.next().await {
            let Ok(controller) = seen else { continue };
            sees_controller.set(controller.is_some());
            let epoch = controller.map_or(highest, |controller| controller.epoch);
            setbacks += usize::from(std::mem::replace(&mut highest, epoch) > epoch);
            assert!(setbacks <= self.judge.rewinds(), "an observer went back to epoch {epoch}");
        }
    }

    /// Waits a little. False once it is time to stop changing things.
    async fn think(&self) -> bool {
        sleep(part(self.plan.timeout, 0.0, pick(&[0.01, 0.5, 2.0]))).await;
        self.unless_frozen().await;
        self.attempts.update(|attempts| attempts + 1);
        !self.stopping.get()
    }

    async fn unless_frozen(&self) {
        if self.frozen.get() {
            self.thawed.notified().await;
        }
    }

    /// Whether `done` comes true within this many session timeouts.
    async fn within(&self, timeouts: usize, done: impl Fn() -> bool) -> bool {
        for _ in 0..timeouts * 4 {
            if done() {
                return true;
            }
            sleep(self.plan.timeout / 4).await;
        }
        done()
    }

    /// Leaves out the reads that only use up an xid.
    fn requests(&self) -> usize {
        model::with(|model| {
            model.uplinks.iter().map(|uplink| uplink.requests - uplink.skips + uplink.connections).sum()
        })
    }

    async fn finish(self: Rc<Self>) -> Outcome {
        let (plan, t) = (&self.plan, self.plan.timeout);
        // Until the registers are committed.
        sleep(plan.ensemble.latency * 4).await;
        let strike = async |_| {
            sleep(part(plan.length, 0.0, 1.0)).await;
            pick(&plan.kinds).inflict(&self).await
        };
        let faults = join_all((0..plan.faults).map(strike)).await.into_iter().filter(|struck| *struck).count();
        trace!("HEALED");
        self.healed.set(true);
        sleep(plan.ensemble.sync_limit + t).await;
        faults::restore_rights(&self.restricted.borrow());
        plots::restore_limit();
        if fastrand::u8(..4) > 0 {
            self.freeze_and_inspect().await;
            trace!("CALM");
            let slack = (plan.ensemble.latency + plan.lag) * 60 + Time::from_millis(5);
            self.judge.fairness.terms.set(Some((machine::now(), slack)));
            sleep(t * 2).await;
        }
        self.check_progress_and_leaks().await;
        self.check_cost(faults);
        // The servers remove containers when they please.
        if !plan.containers && self.busy.get() == 0 {
            self.check_recovery().await.expect("all is healed");
        }

        let history = self.judge.finish();
        let mut flaws = self.judge.flaws.take();
        flaws.extend(
            crate::checker::check(&history).flaws.into_iter().map(|(flaw, details)| format!("{flaw:?}: {details}")),
        );
        let mut digest = DefaultHasher::new();
        history
            .tenures
            .iter()
            .for_each(|tenure| (tenure.client, tenure.token, tenure.granted, tenure.released).hash(&mut digest));
        let (grants, deadlocks) = (history.tenures.len(), self.nesting.deadlocks());
        Outcome { faults, grants, deadlocks, flaws, digest: digest.finish(), ..Outcome::default() }
    }

    async fn check_progress_and_leaks(&self) {
        trace!("STOPPING");
        self.stopping.set(true);
        // Each task may yet hold for 1.5 T, and wind down for as long.
        if !self.within(10 + 4 * self.busy.get(), || self.busy.get() == 0).await {
            self.judge.history.borrow_mut().stalls.push(format!("{} tasks were never served", self.busy.get()));
        }
        self.check_service().await;
        plots::delete_wards();
        // The sessions are still open, so any node that is left is one that nobody owns.
        // The observer's watches on the controller and its epoch stay, and so do those for wards that may yet land.
        let left = || {
            model::with(|model| {
                let watches = model
                    .servers
                    .iter()
                    .flat_map(|server| server.watched())
                    .filter(|path| !path.starts_with("/sim/controller") && !path.starts_with("/sim/wards"));
                (model.servers[0].tree.ephemerals().count(), watches.count())
            })
        };
        self.within(4, || left() == (0, 0) && !self.clients[0].sees_controller.get()).await;
        if self.clients[0].sees_controller.get() {
            self.judge.flaw("an observer still sees a controller that has gone".into());
        }
        sleep(self.plan.ensemble.latency * 10).await;
        let mut history = self.judge.history.borrow_mut();
        (history.left, history.registers) = (left(), model::with(|model| judge::registers(&model.servers[0].tree)));
    }

    /// Requests must stay in proportion to the attempts, the faults and the time.
    fn check_cost(&self, faults: usize) {
        let tasks = |kinds: &[Work]| self.plan.work.iter().flatten().filter(|work| kinds.contains(work)).count();
        let sessions = self.clients.len() + tasks(&[Work::Curator, Work::Keys]);
        let timeouts = machine::now().div_duration_f64(self.plan.timeout) as usize;
        // A seat has no queue, so every claimant looks again when it changes hands.
        let per_attempt = 40 + 6 * tasks(&[Work::Controller, Work::Broker]);
        let allowed = per_attempt * self.attempts.get() + 100 * faults + 40 * sessions * timeouts;
        // A connection may have to skip the numbers of all the writes that earlier ones have lately abandoned.
        // Those are mostly heartbeats: up to 64 a timeout, for 16 timeouts.
        // Each dropped watch may have used a number too, so a busy connection has to skip a wider range.
        let may_skip = |uplink: &Uplink| 1024 * uplink.connections + (uplink.requests - uplink.skips) / 8;
        if model::with(|model| model.uplinks.iter().any(|uplink| uplink.skips > may_skip(uplink))) {
            self.judge.flaw("too many reads only use up an xid".into());
        }
        if self.requests() > allowed {
            self.judge.flaw(format!(
                "{} requests for {} attempts and {faults} faults",
                self.requests(),
                self.attempts.get()
            ));
        }
    }
}
