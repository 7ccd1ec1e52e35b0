//! The faults. Each is applied, lasts a while and is undone.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use rustix::process::Signal;
use zklock_testcontainers::{Cut, Error, Op, Proxy};

use crate::campaign::Campaign;
use crate::cues::Cue;
use crate::history::now;
use crate::rewinds;
use crate::tools::within;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    KillLeader,
    RollingRestart,
    IsolateLeader,
    /// It goes on serving its clients.
    IsolateFollower,
    /// As many members as can be spared, the leader among them or not.
    IsolateMinority,
    IsolateMajority,
    PauseLeader,
    PauseFollower,
    /// The two directions between the leader and a follower stall in turn.
    FlapQuorumLink,
    /// One member's, the leader's or not.
    SlowDisk,
    VerySlowDisk,
    /// Every member's.
    SlowDisks,
    VerySlowDisks,
    /// All members go back to a copy that was taken a moment ago.
    Restore,
    /// All members start with no data, and the registers are made again.
    Refill,
    /// The leader is killed and the election drags on, while one address is silent for every client.
    SilentElection,

    SilenceClient,
    CloseClient,
    ResetClient,
    LoseReply,
    LoseRequest,
    HoldReplies,
    PauseClient,
    /// Silence until the session has expired.
    Expire,
    /// The session is closed from outside.
    Evict,
    SlowLink,
    VerySlowLink,
    /// Some requests are refused, as by an overloaded server.
    Throttle,
    /// Most are, or all.
    HeavyThrottle,
    /// A reconnect is answered with another session, while the client's holders keep their locks.
    OtherSession,
    /// Hundreds of tasks ask for a lock and give up, again and again, through an outage.
    Crowd,
}

use Kind::*;

pub(crate) const OF_SERVERS: [Kind; 16] = [
    KillLeader,
    RollingRestart,
    IsolateLeader,
    IsolateFollower,
    IsolateMinority,
    IsolateMajority,
    PauseLeader,
    PauseFollower,
    FlapQuorumLink,
    SlowDisk,
    VerySlowDisk,
    SlowDisks,
    VerySlowDisks,
    Restore,
    Refill,
    SilentElection,
];
pub(crate) const OF_CLIENTS: [Kind; 16] = [
    SilenceClient,
    CloseClient,
    ResetClient,
    LoseReply,
    LoseReply,
    LoseRequest,
    HoldReplies,
    PauseClient,
    Expire,
    Evict,
    SlowLink,
    VerySlowLink,
    Throttle,
    HeavyThrottle,
    OtherSession,
    Crowd,
];

impl Kind {
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        OF_SERVERS.into_iter().chain(OF_CLIENTS)
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Fault {
    pub(crate) kind: Kind,
    /// The client, for a client's fault.
    pub(crate) client: usize,
    /// From the start of the round.
    pub(crate) delay: Duration,
    pub(crate) length: Duration,
    /// For the remaining choices.
    pub(crate) seed: u64,
}

impl Fault {
    /// Returns whether it struck: a trap needs its request, and an eviction a server.
    pub(crate) fn inflict(self, campaign: &Campaign) -> bool {
        sleep(self.delay);
        if OF_SERVERS.contains(&self.kind) {
            self.on_servers(campaign).unwrap_or_else(|error| panic!("{self:?}: {error}"));
            return true;
        }
        self.on_client(campaign)
    }

    /// How long a sync or a round trip takes: within what holders must bear, or well beyond it.
    fn latency(self, campaign: &Campaign, random: &mut Rng) -> Duration {
        let (least, most) = match self.kind {
            VerySlowDisk | VerySlowDisks | VerySlowLink => (1.0 / 4.0, 3.0 / 4.0),
            _ => (1.0 / 40.0, 1.0 / 13.0),
        };
        campaign.settings.session_timeout.mul_f64(least + random.f64() * (most - least))
    }

    fn on_servers(self, campaign: &Campaign) -> Result<(), Error> {
        let (ensemble, mut random) = (&campaign.ensemble, Rng::with_seed(self.seed));
        let leader = ensemble.leader()?;
        let mut members: Vec<_> = (0..ensemble.size()).collect();
        random.shuffle(&mut members);
        let follower = *members.iter().find(|member| **member != leader).unwrap();
        let victims = match self.kind {
            KillLeader | IsolateLeader | PauseLeader => &[leader],
            IsolateMinority => &members[..members.len() / 2],
            IsolateMajority => &members[members.len() / 2..],
            SlowDisk | VerySlowDisk => &members[..1],
            SlowDisks | VerySlowDisks => &members[..],
            _ => &[follower],
        };
        match self.kind {
            RollingRestart => members.iter().try_for_each(|&member| ensemble.restart(member))?,
            Restore => rewinds::restore(campaign, self.length)?,
            Refill => rewinds::refill(campaign)?,
            SilentElection => {
                let silent = if random.bool() { leader } else { follower };
                let proxies = || campaign.clients.iter().map(|client| &client.proxies[silent]);
                proxies().for_each(|proxy| proxy.cut(Cut::Silence));
                let followers = members.iter().filter(|member| **member != leader);
                followers.take(members.len() / 2).try_for_each(|&member| ensemble.isolate(member))?;
                ensemble.kill(leader)?;
                sleep(self.length);
                ensemble.heal()?;
                // The clients have to find a member that serves while that address is still silent.
                let elected = ensemble.leader().map(|_| now())?;
                campaign.await_progress();
                println!("from the election to a grant for every client and lock: {:.1?}", now() - elected);
                proxies().for_each(Proxy::heal);
                ensemble.restart(leader)?;
            }
            KillLeader => {
                ensemble.kill(leader)?;
                sleep(self.length);
                ensemble.restart(leader)?;
            }
            PauseLeader | PauseFollower => {
                ensemble.pause(victims[0])?;
                sleep(self.length);
                ensemble.resume(victims[0])?;
            }
            SlowDisk | VerySlowDisk | SlowDisks | VerySlowDisks => {
                let slow = |each_sync| victims.iter().try_for_each(|&member| ensemble.slow_disk(member, each_sync));
                slow(self.latency(campaign, &mut random))?;
                sleep(self.length);
                slow(Duration::ZERO)?;
            }
            FlapQuorumLink => {
                let (from, to) = if random.bool() { (leader, follower) } else { (follower, leader) };
                ensemble.stall(from, to)?;
                sleep(self.length * 2 / 3);
                ensemble.stall(to, from)?;
                ensemble.unstall(from, to)?;
                sleep(Duration::from_millis(100));
                ensemble.stall(from, to)?;
                sleep(self.length * 2 / 3);
            }
            _ => {
                victims.iter().try_for_each(|&member| ensemble.isolate(member))?;
                sleep(self.length);
            }
        }
        ensemble.heal()
    }

    fn on_client(self, campaign: &Campaign) -> bool {
        let (client, mut random) = (&campaign.clients[self.client], Rng::with_seed(self.seed));
        let proxies = || client.proxies.iter();
        let cut = |how| {
            proxies().for_each(|proxy| proxy.cut(how));
            sleep(self.length);
            proxies().for_each(Proxy::heal);
        };
        match self.kind {
            CloseClient => cut(Cut::Close),
            ResetClient => cut(Cut::Reset),
            HoldReplies => {
                proxies().for_each(Proxy::hold_replies);
                sleep(self.length);
                proxies().for_each(Proxy::release_replies);
            }
            SlowLink | VerySlowLink => {
                let round_trip = self.latency(campaign, &mut random);
                proxies().for_each(|proxy| proxy.delay(round_trip));
                sleep(self.length);
                proxies().for_each(|proxy| proxy.delay(Duration::ZERO));
            }
            Throttle | HeavyThrottle => {
                let shares = if self.kind == Throttle { [0.02, 0.1, 0.25] } else { [0.5, 0.9, 1.0] };
                let share = random.choice(shares).unwrap();
                proxies().for_each(|proxy| proxy.throttle(share));
                // A reconnect, so that the restoring of watches can be refused too.
                if random.bool() {
                    proxies().for_each(|proxy| proxy.cut(Cut::Reset));
                    proxies().for_each(Proxy::heal);
                }
                sleep(self.length);
                proxies().for_each(|proxy| proxy.throttle(0.0));
            }
            // Only the link that was in use is cut, so the client moves to another server.
            LoseReply | LoseRequest => {
                let op = random.choice([Op::Create, Op::Create, Op::Delete, Op::Multi, Op::GetChildren]).unwrap();
                let how = random.choice(Cut::ALL).unwrap();
                let arm = if self.kind == LoseReply { Proxy::swallow_reply } else { Proxy::drop_request };
                let traps: Vec<_> = proxies().map(|proxy| arm(proxy, op, how)).collect();
                let sprung = || traps.iter().any(|trap| trap.sprung());
                within(campaign.settings.session_timeout, sprung);
                proxies().for_each(Proxy::disarm);
                sleep(self.length / 2);
                proxies().for_each(Proxy::heal);
                return sprung();
            }
            OtherSession => {
                return client.cues.during(Cue::Linger, || {
                    // Time for its tasks to be granted some locks.
                    sleep(campaign.settings.session_timeout / 4);
                    let traps: Vec<_> = proxies().map(Proxy::blank_session_id).collect();
                    proxies().for_each(|proxy| proxy.cut(Cut::Reset));
                    proxies().for_each(Proxy::heal);
                    let sprung = || traps.iter().any(|trap| trap.sprung());
                    within(campaign.settings.session_timeout, sprung);
                    proxies().for_each(Proxy::disarm);
                    sleep(self.length);
                    sprung()
                });
            }
            Crowd => client.cues.during(Cue::Crowd, || {
                cut(random.choice(Cut::ALL).unwrap());
                // The crowd is still there when the servers are back.
                sleep(campaign.settings.session_timeout / 6);
            }),
            PauseClient => {
                let from = now();
                client.process.signal(Signal::STOP);
                sleep(self.length);
                client.process.signal(Signal::CONT);
                campaign.history.lock().pauses.push((self.client, from, now()));
            }
            Evict => {
                // Cut off meanwhile, so that it opens no session that the history does not list.
                proxies().for_each(|proxy| proxy.cut(Cut::Silence));
                let (sessions, at) = (proxies().flat_map(Proxy::sessions), now());
                campaign.history.lock().evictions.extend(sessions.map(|session| (session, at)));
                let struck = proxies().all(|proxy| proxy.expire_sessions().is_ok());
                proxies().for_each(Proxy::heal);
                return struck;
            }
            _ => cut(Cut::Silence),
        }
        true
    }
}
