//! What the proxy has seen pass.

use std::collections::HashMap;

use super::wire::{self, Op, Request};

#[derive(Default)]
pub(super) struct Records {
    pub(super) off: bool,
    /// Each with its xid.
    pub(super) requests: Vec<(i32, Request)>,
    pub(super) connections: usize,
    pub(super) notifications: usize,
    /// The round of each unanswered request, by session and xid.
    pending: HashMap<(i64, i32), u32>,
    /// The highest round that each session has had a reply for.
    depth: HashMap<i64, u32>,
}

impl Records {
    pub(super) fn clear(&mut self) {
        *self = Self { off: self.off, ..Self::default() };
    }

    pub(super) fn round_trips(&self) -> u32 {
        self.depth.values().copied().max().unwrap_or(0)
    }

    pub(super) fn request_arrived(&mut self, session: i64, frame: &[u8]) {
        let upkeep = matches!(wire::op(frame), Some(Op::Ping | Op::Auth | Op::SetWatches | Op::GetConfig));
        if let Some(xid) = wire::xid(frame).filter(|_| !self.off && !upkeep) {
            let depth = self.depth.get(&session).copied().unwrap_or(0);
            self.pending.insert((session, xid), depth.saturating_add(1));
        }
    }

    pub(super) fn request_handled(&mut self, xid: i32, op: Op, frame: &[u8]) {
        if !self.off {
            self.requests.push((xid, wire::request(op, frame)));
        }
    }

    pub(super) fn reply_delivered(&mut self, session: i64, xid: i32) {
        if xid == wire::NOTIFICATION_XID {
            self.notifications += usize::from(!self.off);
        } else if let Some(round) = self.pending.remove(&(session, xid)) {
            let depth = self.depth.entry(session).or_default();
            *depth = round.max(*depth);
        }
    }
}
