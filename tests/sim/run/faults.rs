//! The faults of a run: those of `sim::explore`, and those that only zklock itself has to survive. They overlap freely.

use std::rc::Rc;

use futures_util::future::join_all;
use zklock::Permissions;
use zklock::sim::faults::{Fault as Common, count, during, isolate, kill, list, silence, some_span, stall};
use zklock::sim::machine::{self, sleep, trace};
use zklock::sim::model::{self, Effect, Model, Tree, split};

use super::plan::{part, pick};
use super::work::{Task, Work};
use super::{Run, plots, rewinds};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Fault {
    /// One of those that users' tests get too.
    Common(Common),
    /// The two directions between the leader and the idle client's server stall in turn, and that client asks for a lock
    /// just before the stall changes direction.
    FlapAtGrant,
    /// All members go back to a copy of their data.
    Restore,
    /// All members start with no sessions, and other data.
    Refill,

    PauseClient,
    /// A client is paused or silenced for about its whole timeout, and is cut off again just after.
    BarelyBack,
    /// A client's next handshake opens a new session, in place of the one that it asks for.
    OtherSession,
    /// Many callers of one client keep giving up while it is cut off.
    Crowd,
    /// The next few nested calls give up just as their clients are cut off, so that their notes stay.
    GiveUpUnheard,
    /// A client is cut off for less than T/4.
    ShortOutage,
    /// A follower is killed or frozen for long.
    LoseFollower,
    /// All servers are down for less than T/4.
    ShortElection,
    /// See the functions in [`plots`] for these.
    FillRoom,
    Oversize,
    MakeWard,
    LowerLimit,
    Administer,
    DeleteAtGrant,
    SlowCaller,
    HideHolder,
    StrandPresence,

    /// A session is closed from outside.
    Evict,
    DeleteNode,
    /// A contender is asked to let go, which uses up the watches on its node.
    Revoke,
    /// A locker node is deleted, with all that is in it. Some of those are revoked first.
    DeleteParent,
    /// The same while a client is cut off, which then comes back to servers that throttle.
    DeleteUnseen,
    /// A right is taken from a locker node, or the right to read from a contender's.
    ChangeAcl,
    /// A locker node gets persistent children whose names end in numbers.
    Litter,
    /// A locker node's counter jumps to just below its limit.
    ExhaustCounter,
    /// The same under every recipe at once.
    ExhaustCounters,
    /// A busy cached mutex gets one of the last numbers, and a rival comes.
    ExhaustUnderCache,
    /// A semaphore's waiter gets one of the last numbers, and another caller asks for a permit behind it.
    ExhaustUnderPermit,
}

use Fault::*;

/// The nodes at which contenders queue.
fn locker_nodes(tree: &Tree) -> Vec<&String> {
    let is_queue = |path: &&String| {
        let is_plain = !path.ends_with("Semaphore") && !path.contains("litter");
        path.starts_with("/sim/locks/") && is_plain && tree.nodes[*path].stat.ephemeral_owner == 0
    };
    tree.nodes.keys().filter(is_queue).collect()
}

fn locker_node(tree: &Tree) -> Option<String> {
    fastrand::choice(locker_nodes(tree)).cloned()
}

/// Leaves the node at `path` fewer numbers than `most`.
pub(super) fn exhaust(tree: &Tree, path: &str, most: i32) -> Option<Effect> {
    Some(Effect::SetCounter(path.into(), tree.nodes.get(path)?.counter.max(i32::MAX - fastrand::i32(0..most))))
}

fn delete_parent(tree: &Tree) -> Option<Vec<Effect>> {
    let parent = locker_node(tree)?;
    let children = Vec::from_iter(tree.nodes.keys().filter(|path| split(path).0 == parent).cloned());
    let revoked = children.iter().filter(|_| fastrand::u8(..4) == 0);
    let revocations = Vec::from_iter(revoked.map(|path| Effect::SetData(path.clone(), "__REVOKE__".into())));
    Some(revocations.into_iter().chain(children.into_iter().chain([parent]).map(Effect::Delete)).collect())
}

/// Curator's mutex would wait behind such children for ever, and an observer of the election expects none.
fn litter(tree: &Tree) -> Option<Vec<Effect>> {
    let parent = locker_node(tree).filter(|path| !path.ends_with("/Mutex") && !path.ends_with("/Election"))?;
    let (first, rights) = (tree.nodes[&parent].counter, Permissions::ALL);
    let paths = (first..first.checked_add(pick(&[1, 12]))?).map(|number| format!("{parent}/litter-{number:010}"));
    Some(paths.map(|path| Effect::Create { path, data: Vec::new(), rights, owner: 0, container: false }).collect())
}

fn contender(tree: &Tree) -> Option<String> {
    fastrand::choice(Vec::from_iter(tree.ephemerals())).map(|(path, _)| path.clone())
}

impl Fault {
    pub(super) const GENTLE: [Self; 6] = [
        Common(Common::SlowDisk),
        Common(Common::SlowDisks),
        Common(Common::SlowLink),
        ShortOutage,
        LoseFollower,
        ShortElection,
    ];

    pub(super) fn all() -> Vec<Self> {
        #[rustfmt::skip]
        let own = [
            PauseClient, BarelyBack, Evict, DeleteNode, Revoke, DeleteParent, ChangeAcl, ExhaustCounter, FlapAtGrant, DeleteUnseen,
            Restore, Refill, OtherSession, Crowd, ExhaustCounters, ExhaustUnderCache, ExhaustUnderPermit, FillRoom, Oversize,
            MakeWard, LowerLimit, Administer, Litter, GiveUpUnheard, DeleteAtGrant, SlowCaller, HideHolder, StrandPresence,
        ];
        Common::ALL.iter().copied().map(Common).chain(own).collect()
    }

    /// Returns whether it found something to strike.
    pub(super) async fn inflict(self, run: &Rc<Run>) -> bool {
        let (t, size) = (run.plan.timeout, run.plan.ensemble.members);
        let idle = run.clients.len() - 1;
        let client = if self == FlapAtGrant { idle } else { fastrand::usize(..idle) };
        let span = some_span(t);
        let (leader, server) = model::with(|model| (model.leader().unwrap_or(0), model.server_of(client)));
        if !matches!(self, Common(_)) {
            trace!("FAULT {self:?} for {span:.3?} (client {client}, its server {server}, leader {leader})");
        }
        let operate = |choose: &dyn Fn(&Tree) -> Option<Vec<Effect>>| {
            model::with(|model| model.operate(|tree| choose(tree).unwrap_or_default()))
        };
        match self {
            Common(fault) => return fault.inflict(client, t).await,
            FlapAtGrant if server == leader => return false,
            FlapAtGrant => {
                let (first, task) = (part(t, 0.5, 1.0), Task::new(run, client, Work::Linger));
                machine::spawn(run.clients[client].process, async move {
                    sleep(part(first, 0.9, 0.98)).await;
                    let _ = task.attempt(Some(t / 4)).await;
                });
                stall(&[(leader, server)], first).await;
                stall(&[(server, leader)], t).await;
            }
            Restore => rewinds::restore(run, span).await,
            Refill => rewinds::refill(run).await,

            PauseClient => machine::pause(run.clients[client].process, span).await,
            BarelyBack => {
                let away = part(t, 0.6, 1.0) + part(run.plan.ensemble.tick, 0.0, 1.0);
                if fastrand::bool() {
                    machine::pause(run.clients[client].process, away).await
                } else {
                    silence(client, away).await
                }
                sleep(part(run.plan.ensemble.latency, 0.0, 20.0)).await;
                let server = model::with(|model| model.server_of(client));
                if fastrand::bool() { isolate(&[server], size, t).await } else { silence(client, t).await }
            }
            OtherSession => model::with(|model| {
                model.uplinks[client].blanks_session = true;
                model.break_links(client, true);
            }),
            Crowd => plots::crowd(run, client).await,
            // Outages are gentle only one at a time.
            ShortOutage | LoseFollower | ShortElection if machine::now() < run.next_outage.get() => return false,
            LoseFollower if server == leader => return false,
            ShortOutage | LoseFollower | ShortElection => {
                let span = if self == LoseFollower { span } else { part(t, 0.1, 0.25) };
                run.next_outage.set(machine::now() + span + t + run.plan.ensemble.tick);
                match (self, fastrand::bool()) {
                    (ShortOutage, true) => silence(client, span).await,
                    (ShortOutage, false) => {
                        model::with(|model| model.break_links(client, fastrand::bool()));
                        during(span, |model, begins| count(&mut model.uplinks[client].refusals, begins)).await;
                    }
                    (LoseFollower, true) => during(span, |model, begins| model.set_paused(server, begins)).await,
                    (LoseFollower, false) => kill(server, span).await,
                    _ => drop(join_all((0..size).map(|member| kill(member, span))).await),
                }
                model::with(Model::elect);
            }
            GiveUpUnheard => run.nesting.unheard.set(6),
            FillRoom => plots::fill_room(run, client),
            Oversize => plots::oversize(run, client),
            MakeWard => plots::make_ward(run, client),
            LowerLimit => return plots::lower_limit(run, client, span),
            Administer => plots::administer(run, client, span),
            DeleteAtGrant => plots::delete_at_grant(run, client).await,
            SlowCaller => plots::slow_caller(run, client).await,
            HideHolder => plots::hide_holder(run, client),
            StrandPresence => plots::strand_presence(run, client).await,
            Litter => return operate(&litter),

            Evict => return operate(&|tree| Some(tree.end_of(*fastrand::choice(tree.sessions.keys())?))),
            DeleteNode => return operate(&|tree| Some(vec![Effect::Delete(contender(tree)?)])),
            Revoke => {
                let queued = |tree: &Tree| {
                    contender(tree).filter(|path| path.starts_with("/sim/locks/") || path.starts_with("/sim/brokers/"))
                };
                return operate(&|tree| Some(vec![Effect::SetData(queued(tree)?, "__REVOKE__".into())]));
            }
            DeleteParent => return operate(&delete_parent),
            DeleteUnseen => {
                model::with(|model| model.break_links(client, true));
                let struck = operate(&delete_parent);
                during(part(t, 0.0, 0.1), |model, begins| count(&mut model.uplinks[client].refusals, begins)).await;
                during(span, |model, begins| list(&mut model.uplinks[client].throttles, 0.3, begins)).await;
                return struck;
            }
            ChangeAcl => {
                use Permissions as P;
                let (target, rights) = pick(&[
                    (locker_node as fn(&Tree) -> _, P::READ | P::CREATE),
                    (locker_node, P::READ | P::DELETE),
                    (locker_node, P::CREATE | P::DELETE),
                    (contender, P::WRITE),
                ]);
                let path = std::cell::OnceCell::new();
                let struck =
                    operate(&|tree| Some(vec![Effect::SetRights(path.get_or_init(|| target(tree)).clone()?, rights)]));
                sleep(span).await;
                let paths = Vec::from_iter(path.into_inner().flatten());
                restore_rights(&paths);
                run.restricted.borrow_mut().extend(paths);
                return struck;
            }
            ExhaustCounter => return operate(&|tree| Some(vec![exhaust(tree, &locker_node(tree)?, 8)?])),
            ExhaustCounters => {
                // A caller that waits for a queue to drain has no node, and so no note by which a deadlock could be found.
                let is_nested = |path: &&String| run.plan.nests_in_order && split(path).0 == "/sim/nested";
                let all = |tree: &Tree| {
                    Vec::from_iter(locker_nodes(tree).into_iter().chain(tree.nodes.keys().filter(is_nested)).cloned())
                };
                return operate(&|tree| all(tree).iter().map(|path| exhaust(tree, path, 4)).collect());
            }
            ExhaustUnderCache => plots::exhaust_under_cache(run, client).await,
            ExhaustUnderPermit => plots::exhaust_under_permit(run, client).await,
        }
        true
    }
}

/// Gives all rights back on `paths`. It takes a leader, and can be lost with that leader.
pub(super) fn restore_rights(paths: &[String]) {
    let restore = |tree: &Tree| {
        let present = paths.iter().filter(|path| tree.nodes.contains_key(*path));
        present.map(|path| Effect::SetRights(path.clone(), Permissions::ALL)).collect()
    };
    model::with(|model| model.operate(restore));
}
