//! The faults. Each is applied, lasts a while and is undone. They overlap freely.

use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use zklock::Permissions;
use zklock::sim::machine::{self, sleep, trace};
use zklock::sim::model::{self, Effect, Member, Model, Trap, Tree, split};

use super::plan::{part, pick};
use super::work::{Task, Work};
use super::{Run, plots, rewinds};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Fault {
    KillLeader,
    RollingRestart,
    IsolateLeader,
    /// The server of some client, which goes on serving it.
    IsolateServer,
    /// Each member, by the toss of a coin.
    IsolateSome,
    PauseLeader,
    PauseServer,
    /// The two directions between the leader and a client's server stall in turn.
    FlapQuorumLink,
    /// The same, and the idle client asks for a lock just before the stall changes direction.
    FlapAtGrant,
    SlowDisk,
    SlowDisks,
    VerySlowDisks,
    /// One member is silent while the others elect a leader.
    SilentElection,
    /// All members go back to a copy of their data.
    Restore,
    /// All members start with no sessions, and other data.
    Refill,

    SilenceClient,
    CloseClient,
    ResetClient,
    LoseReply,
    LoseRequest,
    HoldReplies,
    PauseClient,
    /// A client is paused or silenced for about its whole timeout, and is cut off again just after.
    BarelyBack,
    Expire,
    SlowLink,
    VerySlowLink,
    Throttle,
    /// A client's next handshake opens a new session, in place of the one that it asks for.
    OtherSession,
    /// Many callers of one client keep giving up while it is cut off.
    Crowd,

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

/// Applies a fault, waits, and undoes it. `set` gets `true` and then `false`.
pub(super) async fn during(span: Duration, set: impl Fn(&mut Model, bool)) {
    model::with(|model| set(model, true));
    sleep(span).await;
    model::with(|model| {
        set(model, false);
        model.catch_up();
    });
}

pub(super) fn count(faults: &mut usize, begins: bool) {
    *faults = if begins { *faults + 1 } else { *faults - 1 };
}

fn list<T: PartialEq>(faults: &mut Vec<T>, fault: T, begins: bool) {
    match faults.iter().position(|other| *other == fault) {
        Some(index) if !begins => drop(faults.remove(index)),
        _ => faults.push(fault),
    }
}

async fn kill(member: Member, span: Duration) {
    during(span, |model, begins| if begins { model.kill(member) } else { model.servers[member].kills -= 1 }).await;
}

async fn stall(links: &[(Member, Member)], span: Duration) {
    during(span, |model, begins| links.iter().for_each(|link| count(model.stalls.entry(*link).or_default(), begins)))
        .await;
}

async fn isolate(members: &[Member], size: usize, span: Duration) {
    let links = members.iter().flat_map(|&a| (0..size).filter(move |b| a != *b).flat_map(move |b| [(a, b), (b, a)]));
    stall(&Vec::from_iter(links), span).await;
}

/// The nodes at which contenders queue.
fn locker_nodes(tree: &Tree) -> Vec<&String> {
    let is_queue = |path: &&String| {
        path.starts_with("/sim/locks/") && !path.ends_with("Semaphore") && tree.nodes[*path].stat.ephemeral_owner == 0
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

fn contender(tree: &Tree) -> Option<String> {
    fastrand::choice(Vec::from_iter(tree.ephemerals())).map(|(path, _)| path.clone())
}

impl Fault {
    #[rustfmt::skip]
    pub(super) const ALL: &[Self] = &[
        KillLeader, RollingRestart, IsolateLeader, IsolateServer, IsolateSome, PauseLeader, PauseServer, FlapQuorumLink,
        SlowDisk, SlowDisks, VerySlowDisks, SilenceClient, CloseClient, ResetClient, LoseReply, LoseRequest, HoldReplies,
        PauseClient, BarelyBack, Expire, SlowLink, VerySlowLink, Throttle, Evict, DeleteNode, Revoke, DeleteParent,
        ChangeAcl, ExhaustCounter, FlapAtGrant, DeleteUnseen, SilentElection, Restore, Refill, OtherSession, Crowd,
        ExhaustCounters, ExhaustUnderCache, ExhaustUnderPermit,
    ];
    pub(super) const GENTLE: [Self; 3] = [SlowDisk, SlowDisks, SlowLink];

    /// Returns whether it found something to strike.
    pub(super) async fn inflict(self, run: &Rc<Run>) -> bool {
        let (t, size) = (run.plan.timeout, run.plan.ensemble.members);
        let idle = run.clients.len() - 1;
        let client = if self == FlapAtGrant { idle } else { fastrand::usize(..idle) };
        let span = part(t, 0.0, pick(&[0.05, 0.5, 1.4, 2.5]));
        let (leader, server) = model::with(|model| (model.leader().unwrap_or(0), model.server_of(client)));
        trace!("FAULT {self:?} for {span:.3?} (client {client}, its server {server}, leader {leader})");
        let silence = |span| during(span, move |model, begins| count(&mut model.uplinks[client].silences, begins));
        let slow_disks = async |members: std::ops::Range<Member>, sync| {
            let set = |model: &mut Model, begins| {
                members.clone().for_each(|member| list(&mut model.servers[member].slow_disk, sync, begins))
            };
            during(span, set).await;
        };
        let slow_link = |trip| during(span, move |model, begins| list(&mut model.uplinks[client].delays, trip, begins));
        let operate = |choose: &dyn Fn(&Tree) -> Option<Vec<Effect>>| {
            model::with(|model| model.operate(|tree| choose(tree).unwrap_or_default()))
        };
        match self {
            KillLeader => kill(leader, span).await,
            RollingRestart => {
                for member in 0..size {
                    kill(member, span / 8).await;
                    sleep(span / 8).await;
                }
            }
            IsolateLeader | IsolateServer | IsolateSome | FlapQuorumLink if size == 1 => return false,
            IsolateLeader => isolate(&[leader], size, span).await,
            IsolateServer => isolate(&[server], size, span).await,
            IsolateSome => isolate(&Vec::from_iter((0..size).filter(|_| fastrand::bool())), size, span).await,
            PauseLeader => during(span, |model, begins| model.set_paused(leader, begins)).await,
            PauseServer => during(span, |model, begins| model.set_paused(server, begins)).await,
            FlapQuorumLink | FlapAtGrant if server == leader => return false,
            FlapQuorumLink => {
                let mut directions = [(leader, server), (server, leader)];
                fastrand::shuffle(&mut directions);
                // The second stall begins just before the first ends.
                let first = part(t, 0.0, 1.0);
                tokio::join!(stall(&directions[..1], first), async {
                    sleep(part(first, 0.98, 1.0)).await;
                    stall(&directions[1..], span).await;
                });
            }
            FlapAtGrant => {
                let (first, task) = (part(t, 0.5, 1.0), Task::new(run, client, Work::Linger));
                machine::spawn(run.clients[client].process, async move {
                    sleep(part(first, 0.9, 0.98)).await;
                    let _ = task.attempt(Some(t / 4)).await;
                });
                stall(&[(leader, server)], first).await;
                stall(&[(server, leader)], t).await;
            }
            SlowDisk => slow_disks(server..server + 1, part(t, 0.0, 3.0 / 40.0)).await,
            SlowDisks => slow_disks(0..size, part(t, 0.03, 3.0 / 40.0)).await,
            VerySlowDisks => slow_disks(0..size, part(t, 0.1, 0.7)).await,
            SilentElection if size == 1 => return false,
            SilentElection => {
                let (silent, election) = (fastrand::usize(..size), part(t, 0.0, 0.3));
                let others = (0..size).filter(|member| *member != silent).map(|member| kill(member, election));
                let elect = join_all(others).map(|_| model::with(Model::elect));
                tokio::join!(biased; during(election + span, |model, begins| model.set_paused(silent, begins)), elect);
            }
            Restore => rewinds::restore(run, span).await,
            Refill => rewinds::refill(run).await,

            SilenceClient => silence(span).await,
            Expire => silence(t * 2).await,
            CloseClient | ResetClient => {
                model::with(|model| model.break_links(client, self == ResetClient));
                during(span, |model, begins| count(&mut model.uplinks[client].refusals, begins)).await;
            }
            LoseReply | LoseRequest => {
                let trap = if self == LoseReply { Trap::LoseReply } else { Trap::LoseRequest };
                model::with(|model| model.uplinks[client].trap = Some(trap));
                sleep(t).await;
                return model::with(|model| model.uplinks[client].trap.take().is_none());
            }
            HoldReplies => during(span, |model, begins| count(&mut model.uplinks[client].held_replies, begins)).await,
            PauseClient => machine::pause(run.clients[client].process, span).await,
            BarelyBack => {
                let away = part(t, 0.6, 1.0) + part(run.plan.ensemble.tick, 0.0, 1.0);
                if fastrand::bool() {
                    machine::pause(run.clients[client].process, away).await
                } else {
                    silence(away).await
                }
                sleep(part(run.plan.ensemble.latency, 0.0, 20.0)).await;
                let server = model::with(|model| model.server_of(client));
                if fastrand::bool() { isolate(&[server], size, t).await } else { silence(t).await }
            }
            SlowLink => slow_link(part(t, 0.03, 0.115)).await,
            VerySlowLink => slow_link(part(t, 0.125, 0.7)).await,
            Throttle => {
                let share = pick(&[0.05, 0.3, 0.7, 1.0]);
                during(span, |model, begins| list(&mut model.uplinks[client].throttles, share, begins)).await;
            }
            OtherSession => model::with(|model| {
                model.uplinks[client].blanks_session = true;
                model.break_links(client, true);
            }),
            Crowd => plots::crowd(run, client).await,

            Evict => return operate(&|tree| Some(tree.end_of(*fastrand::choice(tree.sessions.keys())?))),
            DeleteNode => return operate(&|tree| Some(vec![Effect::Delete(contender(tree)?)])),
            Revoke => {
                let queued = |tree: &Tree| contender(tree).filter(|path| path.starts_with("/sim/locks/"));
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
