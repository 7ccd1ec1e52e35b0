//! The faults that a right program survives. Each is applied, lasts a while and is undone. They overlap freely.

use std::ops::Range;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;

use super::journal::note_trouble;
use super::machine::{sleep, trace};
use super::model::{self, Member, Model, Trap};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    KillLeader,
    RollingRestart,
    IsolateLeader,
    /// The server of the client, which goes on serving it.
    IsolateServer,
    /// Each member, by the toss of a coin.
    IsolateSome,
    PauseLeader,
    PauseServer,
    /// The two directions between the leader and the client's server stall in turn.
    FlapQuorumLink,
    SlowDisk,
    SlowDisks,
    VerySlowDisks,
    /// One member is silent while the others elect a leader.
    SilentElection,

    SilenceClient,
    CloseClient,
    ResetClient,
    LoseReply,
    LoseRequest,
    HoldReplies,
    Expire,
    SlowLink,
    VerySlowLink,
    Throttle,
}

use Fault::*;

impl Fault {
    #[rustfmt::skip]
    pub const ALL: &[Self] = &[
        KillLeader, RollingRestart, IsolateLeader, IsolateServer, IsolateSome, PauseLeader, PauseServer, FlapQuorumLink,
        SlowDisk, SlowDisks, VerySlowDisks, SilentElection, SilenceClient, CloseClient, ResetClient, LoseReply, LoseRequest,
        HoldReplies, Expire, SlowLink, VerySlowLink, Throttle,
    ];

    /// Strikes the uplink `client` or its servers, in proportion to its session timeout `t`. Returns whether it found something to strike.
    pub async fn inflict(self, client: usize, t: Duration) -> bool {
        let span = if self == Expire { t * 2 } else { some_span(t) };
        let (size, leader, server, who) = model::with(|model| {
            (model.servers.len(), model.leader().unwrap_or(0), model.server_of(client), model.uplinks[client].users())
        });
        trace!("FAULT {self:?} for {span:.3?} (client {client}, its server {server}, leader {leader})");
        let tell = |what: String| note_trouble(|| format!("fault for {span:.1?}: {what}"));
        let slow_disks = |members: Range<Member>, whose: &str, sync: Duration| {
            tell(format!("each sync to disk takes {sync:.1?} on {whose}"));
            during(span, move |model, begins| {
                members.clone().for_each(|member| list(&mut model.servers[member].slow_disk, sync, begins))
            })
        };
        let slow_link = |trip: Duration| {
            tell(format!("the link of {who} has a round trip of {trip:.1?}"));
            during(span, move |model, begins| list(&mut model.uplinks[client].delays, trip, begins))
        };
        let (target, whose) = match self {
            KillLeader | IsolateLeader | PauseLeader => (leader, "the ensemble's leader".into()),
            _ => (server, format!("the server of {who}")),
        };
        match self {
            IsolateLeader | IsolateServer | IsolateSome | SilentElection if size == 1 => return false,
            FlapQuorumLink if server == leader => return false,
            KillLeader => {
                tell(format!("{whose} is down"));
                kill(target, span).await;
            }
            RollingRestart => {
                tell("the servers restart, one after the other".into());
                for member in 0..size {
                    kill(member, span / 2 / size as u32).await;
                    sleep(span / 2 / size as u32).await;
                }
            }
            IsolateLeader | IsolateServer => {
                tell(format!("{whose} is cut off from the other servers"));
                isolate(&[target], size, span).await;
            }
            IsolateSome => {
                let members = Vec::from_iter((0..size).filter(|_| fastrand::bool()));
                if members.is_empty() {
                    return false;
                }
                tell(format!("{} of the {size} servers can reach no other", members.len()));
                isolate(&members, size, span).await;
            }
            PauseLeader | PauseServer => {
                tell(format!("{whose} is frozen"));
                during(span, |model, begins| model.set_paused(target, begins)).await;
            }
            FlapQuorumLink => {
                let (mut directions, first) = ([(leader, server), (server, leader)], part(t, 0.0, 1.0));
                fastrand::shuffle(&mut directions);
                let total = first + span;
                note_trouble(|| {
                    format!("fault for {total:.1?}: the link from {whose} to the ensemble's leader stalls")
                });
                // The second stall begins just before the first ends.
                tokio::join!(stall(&directions[..1], first), async {
                    sleep(part(first, 0.98, 1.0)).await;
                    stall(&directions[1..], span).await;
                });
            }
            SlowDisk => slow_disks(server..server + 1, &whose, part(t, 0.0, 3.0 / 40.0)).await,
            SlowDisks => slow_disks(0..size, "every server", part(t, 0.03, 3.0 / 40.0)).await,
            VerySlowDisks => slow_disks(0..size, "every server", part(t, 0.1, 0.7)).await,
            SilentElection => {
                let (silent, election) = (fastrand::usize(..size), part(t, 0.0, 0.3));
                tell(format!("one server is frozen, after the others have taken {election:.1?} to elect a leader"));
                let others = (0..size).filter(|member| *member != silent).map(|member| kill(member, election));
                let elect = join_all(others).map(|_| model::with(Model::elect));
                tokio::join!(biased; during(election + span, |model, begins| model.set_paused(silent, begins)), elect);
            }

            SilenceClient | Expire => {
                tell(format!("{who} is cut off silently"));
                silence(client, span).await;
            }
            CloseClient | ResetClient => {
                tell(format!("{who} is disconnected"));
                model::with(|model| model.break_links(client, self == ResetClient));
                during(span, |model, begins| count(&mut model.uplinks[client].refusals, begins)).await;
            }
            LoseReply | LoseRequest => {
                let trap = if self == LoseReply { Trap::LoseReply } else { Trap::LoseRequest };
                model::with(|model| model.uplinks[client].trap = Some(trap));
                sleep(t).await;
                return model::with(|model| model.uplinks[client].trap.take().is_none());
            }
            HoldReplies => {
                tell(format!("the replies to {who} are held back"));
                during(span, |model, begins| count(&mut model.uplinks[client].held_replies, begins)).await;
            }
            SlowLink => slow_link(part(t, 0.03, 0.115)).await,
            VerySlowLink => slow_link(part(t, 0.125, 0.7)).await,
            Throttle => {
                let share = pick(&[0.05, 0.3, 0.7, 1.0]);
                tell(format!("the servers refuse {:.0}% of the requests of {who} as overload", share * 100.0));
                during(span, |model, begins| list(&mut model.uplinks[client].throttles, share, begins)).await;
            }
        }
        true
    }
}

pub fn pick<T: Copy>(choices: &[T]) -> T {
    choices[fastrand::usize(..choices.len())]
}

/// At least one of `all`.
pub fn some_of<T: Copy>(all: &[T]) -> Vec<T> {
    let (share, surely) = (pick(&[0.1, 0.3, 0.6, 1.0]), fastrand::usize(..all.len()));
    let chosen = all.iter().enumerate().filter(|(index, _)| *index == surely || fastrand::f64() < share);
    chosen.map(|(_, one)| *one).collect()
}

/// A part of `span`, between these two shares of it.
pub fn part(span: Duration, least: f64, most: f64) -> Duration {
    span.mul_f64(least + (most - least) * fastrand::f64())
}

/// How long a fault lasts, where the session timeout is `t`.
pub fn some_span(t: Duration) -> Duration {
    part(t, 0.0, pick(&[0.05, 0.5, 1.4, 2.5]))
}

/// Applies a fault, waits, and undoes it. `set` gets `true` and then `false`.
pub async fn during(span: Duration, set: impl Fn(&mut Model, bool)) {
    model::with(|model| set(model, true));
    sleep(span).await;
    model::with(|model| {
        set(model, false);
        model.catch_up();
    });
}

pub fn count(faults: &mut usize, begins: bool) {
    *faults = if begins { *faults + 1 } else { *faults - 1 };
}

pub fn list<T: PartialEq>(faults: &mut Vec<T>, fault: T, begins: bool) {
    match faults.iter().position(|other| *other == fault) {
        Some(index) if !begins => drop(faults.remove(index)),
        _ => faults.push(fault),
    }
}

pub async fn silence(client: usize, span: Duration) {
    during(span, |model, begins| count(&mut model.uplinks[client].silences, begins)).await;
}

pub async fn kill(member: Member, span: Duration) {
    during(span, |model, begins| if begins { model.kill(member) } else { model.servers[member].kills -= 1 }).await;
}

pub async fn stall(links: &[(Member, Member)], span: Duration) {
    during(span, |model, begins| links.iter().for_each(|link| count(model.stalls.entry(*link).or_default(), begins)))
        .await;
}

pub async fn isolate(members: &[Member], size: usize, span: Duration) {
    let links = Vec::from_iter(
        members.iter().flat_map(|&a| (0..size).filter(move |b| a != *b).flat_map(move |b| [(a, b), (b, a)])),
    );
    stall(&links, span).await;
}
