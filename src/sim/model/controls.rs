//! What a user's test does to the servers and to its proxies. That lasts until it is undone, whatever the random faults do meanwhile.

use std::time::Duration;

use super::{Model, Uplink};
use crate::sim::Cut;

#[derive(Default)]
pub(super) struct ServerFaults {
    killed: bool,
    paused: bool,
    pub(super) each_sync: Duration,
}

#[derive(Default)]
pub(crate) struct ProxyFaults {
    pub(crate) cut: Option<Cut>,
    pub(crate) round_trip: Duration,
    pub(crate) holds_replies: bool,
    pub(crate) throttled_share: f64,
}

impl Model {
    pub(crate) fn set_all_killed(&mut self, killed: bool) {
        if std::mem::replace(&mut self.by_test.killed, killed) != killed {
            for member in 0..self.servers.len() {
                if killed { self.kill(member) } else { self.servers[member].kills -= 1 }
            }
            self.elect();
        }
    }

    pub(crate) fn set_all_paused(&mut self, paused: bool) {
        if std::mem::replace(&mut self.by_test.paused, paused) != paused {
            (0..self.servers.len()).for_each(|member| self.set_paused(member, paused));
        }
    }

    pub(crate) fn set_all_disks(&mut self, each_sync: Duration) {
        self.by_test.each_sync = each_sync;
        (0..self.servers.len()).for_each(|member| self.time_sync(member));
    }

    pub(crate) fn change_proxy(&mut self, client: usize, change: impl FnOnce(&mut ProxyFaults)) {
        let uplink = &mut self.uplinks[client];
        let was_silent = uplink.by_test.cut == Some(Cut::Silence);
        change(&mut uplink.by_test);
        let (cut, is_dropped) = (uplink.by_test.cut, uplink.is_dropped);
        if was_silent && cut != Some(Cut::Silence) {
            self.lose_what_was_left_behind(client);
        }
        if is_dropped || matches!(cut, Some(Cut::Close | Cut::Reset)) {
            self.break_links(client, was_silent || cut == Some(Cut::Reset));
        }
        self.catch_up();
    }

    pub(crate) fn end_sessions_of(&mut self, client: usize) {
        let sessions = self.sessions_by_uplink.iter().filter(|(_, uplink)| *uplink == client);
        for session in Vec::from_iter(sessions.map(|(session, _)| *session)) {
            // A locker that expires has lost its connection first, and so does not see its nodes go.
            (0..self.servers.len()).for_each(|member| self.hang_up_on_session(member, session));
            self.operate(|tree| tree.end_of(session));
        }
    }

    /// Ends every fault, random or not. No random one may be under way, since it would be undone twice.
    pub(crate) fn heal(&mut self) {
        (self.by_test, self.stalls) = Default::default();
        for client in 0..self.uplinks.len() {
            let Uplink { silences, held_replies, refusals, delays, throttles, trap, .. } = &mut self.uplinks[client];
            (*silences, *held_replies, *refusals, *delays, *throttles, *trap) = Default::default();
            if std::mem::take(&mut self.uplinks[client].by_test).cut == Some(Cut::Silence) {
                self.lose_what_was_left_behind(client);
            }
        }
        for member in 0..self.servers.len() {
            let server = &mut self.servers[member];
            (server.kills, server.slow_disk) = Default::default();
            while self.servers[member].pauses > 0 {
                self.set_paused(member, false);
            }
            self.time_sync(member);
        }
        self.elect();
    }
}
