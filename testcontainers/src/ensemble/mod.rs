//! Several servers with a quorum.

mod links;
#[cfg(feature = "docker")]
mod network;
mod peer;
mod relays;

use std::fmt;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use parking_lot::Mutex;

use self::links::Links;
use crate::backend::Platform;
use crate::error::{Error, Result};
use crate::runtime::block_on;
use crate::server::{POLL, START_PATIENCE, Server, retry_port_race};
use crate::{Backup, Builder, Counts, Proxy, admin};

/// Real ZooKeeper servers that replicate one tree, removed on drop or when the process ends.
///
/// Members are numbered from 0; ZooKeeper's id for member `i` is `i + 1`. A member is *healthy*
/// unless it has been killed, paused or isolated through this handle.
///
/// With `reconfigEnabled=true`, local members share one configuration that has their client addresses, so
/// that `reconfig` works. They then cannot be isolated or stalled.
pub struct Ensemble {
    // Dropped before the links: a network in use cannot be removed.
    members: Vec<Member>,
    links: Links,
    /// Keeps concurrent changes to the links in step with the members' conditions.
    link_changes: Mutex<()>,
}

struct Member {
    server: Server,
    condition: Mutex<Condition>,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Condition {
    killed: bool,
    paused: bool,
    isolated: bool,
}

impl Member {
    fn is_healthy(&self) -> bool {
        *self.condition.lock() == Condition::default()
    }
}

impl Ensemble {
    /// Starts 3 or 5 members with the default settings and waits until all serve.
    ///
    /// For other settings use [`Builder::start_ensemble`].
    pub fn start(size: usize) -> Result<Self> {
        Builder::new().start_ensemble(size)
    }

    /// As [`start`](Self::start), without blocking. It works under any runtime.
    pub async fn start_async(size: usize) -> Result<Self> {
        Builder::new().start_ensemble_async(size).await
    }

    pub(crate) fn launch(builder: &Builder, size: usize) -> Result<Self> {
        if !matches!(size, 3 | 5) {
            let problem = format!("an ensemble has 3 or 5 members, not {size}");
            return Err(Error::Invalid(problem));
        }
        block_on(retry_port_race(|| async {
            let platform = Platform::choose(builder).await?;
            let hosts = join_all((0..size).map(|_| platform.host(builder))).await;
            let hosts: Vec<_> = hosts.into_iter().collect::<Result<_>>()?;
            let mut ensemble =
                Self { members: Vec::new(), links: Links::start(&hosts, builder).await?, link_changes: Mutex::new(()) };
            for (i, host) in hosts.into_iter().enumerate() {
                let builder = ensemble.links.configure(builder.clone(), i);
                ensemble
                    .members
                    .push(Member { server: Server::launch(host, &builder, i + 1).await?, condition: Mutex::default() });
            }
            ensemble.wait_for_leader(size).await?;
            Ok(ensemble)
        }))
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// The client addresses of all members, separated by commas.
    pub fn connect_string(&self) -> String {
        let addrs = self.members.iter().map(|m| m.server.addr().to_string());
        addrs.collect::<Vec<_>>().join(",")
    }

    /// The same for other containers; an error without [`Builder::network`].
    pub fn network_connect_string(&self) -> Result<String> {
        Ok(self.members.iter().map(|m| m.server.host.network_addr()).collect::<Result<Vec<_>>>()?.join(","))
    }

    /// The client address of member `i`.
    pub fn addr(&self, i: usize) -> Result<SocketAddr> {
        Ok(self.member(i)?.server.addr())
    }

    /// Waits until a healthy member leads a majority, and returns its number.
    ///
    /// Fails at once if too few members are healthy.
    pub fn leader(&self) -> Result<usize> {
        block_on(self.wait_for_leader(self.majority()))
    }

    /// Waits until there is a leader and every healthy member serves.
    pub fn wait_ready(&self) -> Result<()> {
        block_on(self.wait_for_leader(self.size())).map(drop)
    }

    /// Kills member `i` with `SIGKILL`, if it runs. Its data stays.
    pub fn kill(&self, i: usize) -> Result<()> {
        let member = self.member(i)?;
        member.condition.lock().killed = true;
        block_on(member.server.kill())
    }

    /// Kills member `i` if it runs and starts it on the same port and data.
    ///
    /// Waits until it serves, unless it is isolated or too few members are healthy.
    pub fn restart(&self, i: usize) -> Result<()> {
        let member = self.member(i)?;
        self.kill(i)?;
        block_on(member.server.relaunch())?;
        let mut condition = member.condition.lock();
        (condition.killed, condition.paused) = (false, false);
        drop(condition);
        if member.is_healthy() && self.healthy().len() >= self.majority() {
            block_on(member.server.wait_serving())?;
        }
        Ok(())
    }

    /// Copies the data of all members at one instant. They are frozen meanwhile.
    pub fn back_up(&self) -> Result<Backup> {
        block_on(Backup::take(&self.servers()))
    }

    /// Kills all members and starts each on its part of `backup`, as
    /// [`ZooKeeper::restore`](crate::ZooKeeper::restore) does. Killed and paused members start too.
    ///
    /// Waits until all serve that are not isolated, unless those are too few.
    pub fn restore(&self, backup: &Backup) -> Result<()> {
        let servers = self.servers();
        block_on(backup.check(&servers))?;
        self.members.iter().for_each(|member| member.condition.lock().killed = true);
        block_on(backup.put_back(&servers))?;
        for member in &self.members {
            let mut condition = member.condition.lock();
            (condition.killed, condition.paused) = (false, false);
        }
        if self.healthy().len() >= self.majority() {
            self.wait_ready()?;
        }
        Ok(())
    }

    /// As [`restore`](Self::restore), with the data of the ensemble's first start: no session, and no
    /// node but those of [`Builder::sequence_counter`].
    pub fn wipe(&self) -> Result<()> {
        self.restore(&Backup::first())
    }

    /// Freezes member `i` with `SIGSTOP`. Its connections stay open.
    pub fn pause(&self, i: usize) -> Result<()> {
        let member = self.member(i)?;
        member.condition.lock().paused = true;
        block_on(member.server.pause())
    }

    /// Lets a paused member go on.
    pub fn resume(&self, i: usize) -> Result<()> {
        let member = self.member(i)?;
        block_on(member.server.resume())?;
        member.condition.lock().paused = false;
        Ok(())
    }

    /// Slows one member's disk, as [`ZooKeeper::slow_disk`](crate::ZooKeeper::slow_disk) does.
    ///
    /// The member still counts as healthy. Zero restores the disk; [`Self::heal`] does not.
    pub fn slow_disk(&self, member: usize, each_sync: Duration) -> Result<()> {
        block_on(self.member(member)?.server.slow_disk(each_sync))
    }

    /// Silently cuts member `i` from all its peers, both ways, until [`Self::heal`].
    ///
    /// Clients still reach it, and it serves them until it notices, after `syncLimit` ticks.
    ///
    /// It needs no root and no firewall. Local members talk through relays in the test process, and a container is
    /// unplugged from a private network. After a long isolation, containers rejoin only when TCP next retransmits,
    /// which can take about as long as the isolation lasted.
    pub fn isolate(&self, i: usize) -> Result<()> {
        self.set_isolated(i, true)
    }

    /// Holds back what member `from` sends to member `to`, until [`Self::unstall`] or [`Self::heal`].
    /// The other direction stays open, and both members still count as healthy.
    ///
    /// Fails for containers: it needs [`Backend::Local`](crate::Backend::Local).
    pub fn stall(&self, from: usize, to: usize) -> Result<()> {
        self.set_stalled(from, to, true)
    }

    /// Delivers what [`Self::stall`] held back, in order, and stops holding.
    pub fn unstall(&self, from: usize, to: usize) -> Result<()> {
        self.set_stalled(from, to, false)
    }

    /// Ends every isolation and stall. Follow it with [`Self::wait_ready`] to see the members rejoin.
    pub fn heal(&self) -> Result<()> {
        if let Some(relays) = self.links.relays() {
            relays.clear_stalls();
        }
        (0..self.size()).try_for_each(|i| self.set_isolated(i, false))
    }

    /// Asks member `i` how many nodes it has, and how many watches its own clients hold.
    pub fn counts(&self, i: usize) -> Result<Counts> {
        block_on(admin::member_counts(self.addr(i)?))
    }

    /// Starts a new fault proxy for clients of member `i`.
    pub fn proxy(&self, i: usize) -> Result<Proxy> {
        Proxy::start(self.addr(i)?)
    }

    /// Everything member `i` has printed, across restarts.
    pub fn log(&self, i: usize) -> Result<String> {
        block_on(self.member(i)?.server.log())
    }

    fn member(&self, i: usize) -> Result<&Member> {
        self.members.get(i).ok_or_else(|| {
            let last = self.size() - 1;
            Error::Invalid(format!("there is no member {i}; they are 0 to {last}"))
        })
    }

    fn servers(&self) -> Vec<&Server> {
        self.members.iter().map(|member| &member.server).collect()
    }

    fn majority(&self) -> usize {
        self.size() / 2 + 1
    }

    fn healthy(&self) -> Vec<(usize, &Server)> {
        let healthy = self.members.iter().enumerate().filter(|(_, m)| m.is_healthy());
        healthy.map(|(i, member)| (i, &member.server)).collect()
    }

    fn set_stalled(&self, from: usize, to: usize, stalled: bool) -> Result<()> {
        self.member(from).and(self.member(to))?;
        match self.links.relays() {
            _ if from == to => return Err(Error::Invalid(format!("member {from} has no link to itself"))),
            Some(relays) => relays.set_stalled([from, to], stalled),
            None if matches!(self.links, Links::Direct(_)) => return Err(links::no_relays()),
            None => return Err(Error::Invalid("only the local backend can stall one direction".into())),
        }
        Ok(())
    }

    fn set_isolated(&self, i: usize, isolated: bool) -> Result<()> {
        let member = self.member(i)?;
        let _changing = self.link_changes.lock();
        if member.condition.lock().isolated != isolated {
            block_on(self.links.set_isolated(i, isolated))?;
            member.condition.lock().isolated = isolated;
        }
        Ok(())
    }

    /// Waits until `wanted` healthy members serve, or all of them, under one leader; returns it.
    async fn wait_for_leader(&self, wanted: usize) -> Result<usize> {
        let deadline = Instant::now() + START_PATIENCE;
        loop {
            let healthy = self.healthy();
            if healthy.len() < self.majority() {
                return Err(Error::Invalid(format!(
                    "only {} of {} members are healthy, too few to elect a leader; restart, \
                     resume or heal first",
                    healthy.len(),
                    self.size()
                )));
            }
            let (mut leaders, mut serving, mut not_serving) = (Vec::new(), 0, healthy[0]);
            for &(i, server) in &healthy {
                match admin::mode(server.addr()).await {
                    Some(mode) => {
                        serving += 1;
                        leaders.extend((mode == "leader").then_some(i));
                    }
                    None => not_serving = (i, server),
                }
                // Another thread may have killed it meanwhile.
                if let Err(error) = server.check_running().await
                    && self.members[i].is_healthy()
                {
                    return Err(error);
                }
            }
            if let [leader] = leaders[..]
                && serving >= wanted.min(healthy.len())
            {
                return Ok(leader);
            }
            if Instant::now() > deadline {
                let (i, server) = not_serving;
                let reason = format!("member {i} found no quorum within {START_PATIENCE:?}");
                return Err(server.failure(&reason).await);
            }
            tokio::time::sleep(POLL * 2).await;
        }
    }
}

impl fmt::Debug for Ensemble {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Ensemble").field(&self.connect_string()).finish()
    }
}
