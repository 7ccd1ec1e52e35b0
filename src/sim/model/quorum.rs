//! Who leads and who follows, and what a member does with its peers' messages and its disk.

use std::time::Duration;

use super::leader::Office;
use super::messages::ToPeer;
use super::server::Server;
use super::{Member, Model, Tree, after};
use crate::sim::machine::{now, trace};

/// A sync of a member's log that is under way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct DiskSync {
    began: Duration,
    /// The last proposal that it covers.
    upto: i64,
    incarnation: u64,
}

impl Model {
    pub(super) fn quorum(&self) -> usize {
        self.servers.len() / 2 + 1
    }

    /// The newest leader, which may be cut off.
    pub fn leader(&self) -> Option<Member> {
        let leaders = (0..self.servers.len()).filter(|member| self.servers[*member].office.is_some());
        leaders.max_by_key(|member| self.servers[*member].epoch)
    }

    /// Runs every half tick.
    pub(super) fn tick(&mut self, member: Member) {
        after(self.settings.tick / 2, move |model| model.tick(member));
        match self.servers[member].leader {
            _ if !self.servers[member].is_running() => {}
            Some(leader) if leader == member => self.lead(member),
            Some(_) if now() > self.servers[member].heard + self.settings.sync_limit => self.look(member),
            Some(_) => {}
            None => self.elect(),
        }
    }

    /// A member gives up its role, and hangs up on its clients and peers.
    pub(super) fn look(&mut self, member: Member) {
        let Some(leader) = self.servers[member].leader.take() else { return };
        trace!("server {member} stops serving");
        self.hang_up_on_all(member);
        let server = &mut self.servers[member];
        (server.unlogged, server.waiting, server.touched) = Default::default();
        server.incarnation += 1;
        let others = server.office.take().map_or(vec![leader], |office| office.followers.into_keys().collect());
        for other in others {
            self.peers.retain(|link, _| *link != (member, other) && *link != (other, member));
            self.servers[other].office.as_mut().map(|office| office.followers.remove(&member));
            // Across a stalled link, a follower learns of this only from the silence.
            if leader == member && self.servers[other].is_running() && !self.is_stalled(member, other) {
                self.look(other);
            }
        }
        after(self.settings.tick.mul_f64(fastrand::f64() / 2.0), Self::elect);
    }

    pub fn kill(&mut self, member: Member) {
        self.servers[member].kills += 1;
        self.look(member);
    }

    /// What has been committed, as a copy of the most advanced member's data has it.
    pub fn copy(&self) -> Tree {
        self.servers.iter().map(|server| &server.tree).max_by_key(|tree| tree.zxid).expect("there is a member").clone()
    }

    /// Replaces the data of every member, all of which must have been killed. Their zxids go on from the `tree`'s.
    pub fn rewind(&mut self, tree: &Tree) {
        self.committed = tree.zxid;
        for server in &mut self.servers {
            assert!(server.kills > 0, "it is running");
            (server.tree, server.epoch, server.logged, server.unreported) =
                (tree.clone(), tree.zxid >> 32, [].into(), None);
        }
    }

    fn can_talk(&self, a: Member, b: Member) -> bool {
        self.servers[a].is_running() && self.servers[b].is_running() && !self.is_stalled(a, b) && !self.is_stalled(b, a)
    }

    /// Members without a leader join the newest one. Failing that, a quorum of them elects the one with the longest log.
    pub fn elect(&mut self) {
        let looking = |model: &Self, near: Member| {
            let members = 0..model.servers.len();
            Vec::from_iter(
                members.filter(|member| model.servers[*member].leader.is_none() && model.can_talk(near, *member)),
            )
        };
        if let Some(leader) = self.leader() {
            for member in looking(self, leader) {
                if self.servers[member].epoch <= self.servers[leader].epoch {
                    self.follow(member, leader);
                }
            }
        }
        let log = |server: &Server| (server.epoch, server.logged.back().map_or(server.tree.zxid, |last| last.zxid));
        for candidate in 0..self.servers.len() {
            let voters = looking(self, candidate);
            let best = voters.iter().all(|voter| log(&self.servers[*voter]) <= log(&self.servers[candidate]));
            if best && voters.len() >= self.quorum() && voters.contains(&candidate) {
                self.take_office(candidate);
                voters.into_iter().filter(|voter| *voter != candidate).for_each(|voter| self.follow(voter, candidate));
            }
        }
    }

    fn take_office(&mut self, member: Member) {
        let epoch = self.servers.iter().map(|server| server.epoch).max().unwrap_or(0) + 1;
        trace!("server {member} leads epoch {epoch}");
        while !self.servers[member].logged.is_empty() {
            self.commit_next(member);
        }
        let server = &mut self.servers[member];
        (server.epoch, server.leader, server.tree.zxid) = (epoch, Some(member), epoch << 32);
        server.office = Some(Office::new(server.tree.clone(), self.settings.tick));
    }

    fn follow(&mut self, member: Member, leader: Member) {
        trace!("server {member} follows server {leader}");
        self.peers.retain(|link, _| *link != (member, leader) && *link != (leader, member));
        let source = &mut self.servers[leader];
        let (tree, epoch) = (source.tree.clone(), source.epoch);
        let office = source.office.as_mut().expect("it leads");
        let logged = office.admit(member);
        let server = &mut self.servers[member];
        (server.tree, server.logged, server.epoch, server.leader, server.heard) =
            (tree, logged, epoch, Some(leader), now());
        if let Some(zxid) = server.logged.back().map(|last| last.zxid) {
            self.send_peer(member, leader, ToPeer::Logged(zxid));
        }
    }

    pub(super) fn hear_peer(&mut self, from: Member, to: Member, message: ToPeer) {
        let from_leader =
            !matches!(message, ToPeer::Touches(_) | ToPeer::Forward(_) | ToPeer::Logged(_) | ToPeer::Revalidate(..));
        // Nobody listens to a peer that it has given up.
        let Server { office, leader, heard, .. } = &mut self.servers[to];
        match office.as_mut().and_then(|office| office.followers.get_mut(&from)) {
            Some(follower) if !from_leader => follower.heard = now(),
            None if *leader == Some(from) && from_leader => *heard = now(),
            _ => return,
        }
        match message {
            ToPeer::Ping => {
                let touched = std::mem::take(&mut self.servers[to].touched);
                self.send_peer(to, from, ToPeer::Touches(touched.into_iter().collect()));
            }
            ToPeer::Propose(transaction) => {
                self.servers[to].unlogged.push_back(transaction);
                self.flush(to);
            }
            ToPeer::Commit => self.commit_next(to),
            ToPeer::Synced(session, xid) => self.match_commit(to, session, xid, &Ok(super::messages::Answer::Done)),
            ToPeer::Revalidated(socket, session, valid) => self.finish_handshake(socket, valid.then_some(session)),
            ToPeer::Touches(sessions) => sessions.into_iter().for_each(|session| _ = self.touch(to, session)),
            ToPeer::Forward(request) => self.submit(to, request),
            ToPeer::Logged(zxid) => self.count_ack(to, from, zxid),
            ToPeer::Revalidate(socket, session) => {
                let valid = self.revalidate(to, session, from);
                self.send_peer(to, from, ToPeer::Revalidated(socket, session, valid));
            }
        }
    }

    /// Syncs the log, unless a sync is under way. What comes meanwhile waits for the next.
    pub(super) fn flush(&mut self, member: Member) {
        let server = &mut self.servers[member];
        let Some(upto) = server.unlogged.back().map(|last| last.zxid).filter(|_| server.syncing.is_none()) else {
            return;
        };
        server.syncing = Some(DiskSync { began: now(), upto, incarnation: server.incarnation });
        self.time_sync(member);
    }

    /// Has the sync that is under way end no later than the disk's present speed allows.
    pub(super) fn time_sync(&mut self, member: Member) {
        let (least, server) = (self.latency().max(self.by_test.each_sync), &self.servers[member]);
        let Some(sync) = server.syncing else { return };
        let end = sync.began + server.slow_disk.iter().copied().fold(least, Duration::max);
        after(end.saturating_sub(now()), move |model| {
            let server = &mut model.servers[member];
            if server.syncing.take_if(|current| *current == sync).is_some() && server.incarnation == sync.incarnation {
                while server.unlogged.front().is_some_and(|first| first.zxid <= sync.upto) {
                    server.logged.extend(server.unlogged.pop_front());
                }
                server.unreported = Some(sync.upto);
            }
            model.catch_up_server(member);
        });
    }

    /// Does what a member could not while it was paused, or had just synced its log.
    pub(super) fn catch_up_server(&mut self, member: Member) {
        if !self.servers[member].is_running() {
            return;
        }
        match (self.servers[member].unreported.take(), self.servers[member].leader) {
            (Some(zxid), Some(leader)) if leader == member => self.count_ack(leader, member, zxid),
            (Some(zxid), Some(leader)) => self.send_peer(member, leader, ToPeer::Logged(zxid)),
            _ => {}
        }
        self.flush(member);
        self.decide_arrivals(member);
    }

    /// Pauses a member, or lets it go on. A leader's overdue ping goes before anything else, as the lease assumes.
    pub fn set_paused(&mut self, member: Member, paused: bool) {
        let server = &mut self.servers[member];
        server.pauses = if paused { server.pauses + 1 } else { server.pauses - 1 };
        if server.is_running() && server.office.is_some() {
            self.lead(member);
        }
    }
}
