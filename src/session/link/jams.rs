//! Two things for which a connection takes no new request for a while, so that no burst can starve a heartbeat.
//!
//! Callers that give up make way for others, but their requests stay on the wire. While many of those are
//! unanswered, the server is behind, and more requests would only pile up. And a write may have to wait until
//! many [xids](super::xids) have been used up.

use futures_util::FutureExt;

use super::Link;
use super::books::Booking;
use super::connections::{Attachment, Reach};
use super::throttle::MOST_UNDER_WAY;
use crate::session::Fault;

/// Unanswered requests whose callers have gone.
const MOST_DESERTED: usize = 128;
/// At most this many bursts of reads are spent on using up xids, unless a new connection would cost as much.
const MOST_BURSTS: u32 = 4;
/// About what a new connection costs besides its watches, in requests.
const COST_OF_A_MOVE: usize = 100;

impl Link {
    /// The caller of the create in `booking` has gone. That is not sent, unless it is on the wire already.
    pub(crate) fn desert(&self, booking: &Booking) {
        booking.desert();
        self.connections.latest().note_desertion();
    }

    /// Uses up `count` xids.
    pub(super) fn skip_xids(attachment: &Attachment, count: u32) {
        (0..count).for_each(|_| _ = attachment.connection.stat("/").now_or_never());
    }

    /// Whether a request may be sent. If not, [`clear_jams`](Self::clear_jams) sees to it.
    pub(super) fn is_clear(&self, attachment: &Attachment) -> bool {
        let clear = attachment.deserted.borrow().len() < MOST_DESERTED && self.is_near_safe_xid(attachment);
        if !clear {
            attachment.jammed.notify_one();
        }
        clear
    }

    fn is_near_safe_xid(&self, attachment: &Attachment) -> bool {
        self.connections.xids_to_skip(attachment) <= MOST_UNDER_WAY
    }

    /// For a heartbeat, which waits for nothing else.
    pub(super) async fn near_safe_xid(&self, attachment: &Attachment) {
        while !self.is_near_safe_xid(attachment) {
            attachment.jammed.notify_one();
            self.connections.opening().await;
        }
    }

    /// Returns when the session should go on with another connection.
    pub(super) async fn clear_jams(&self, attachment: &Attachment) {
        loop {
            attachment.jammed.notified().await;
            while !self.is_clear(attachment) {
                let leave = self.is_move_cheaper(attachment);
                mark!("deserted requests jam a connection", attachment.deserted.borrow().len() >= MOST_DESERTED);
                if !leave && !self.is_near_safe_xid(attachment) {
                    Self::skip_xids(attachment, MOST_UNDER_WAY - 1);
                }
                // Its answer comes after all the others, so a move loses no request.
                let answer = self.exchange(attachment, Reach::Server, |connection| connection.stat("/")).await;
                if leave || matches!(answer, Err(Fault::Unknown)) {
                    return;
                }
                if self.is_near_safe_xid(attachment) {
                    self.connections.note_opening();
                }
            }
            self.connections.note_opening();
        }
    }

    /// A new connection starts at xid 1. That helps only if it can set its watches and get some work done
    /// before it comes to the same numbers.
    fn is_move_cheaper(&self, attachment: &Attachment) -> bool {
        let affordable = (self.timeout() / 16).div_duration_f64(self.connections.patience().round_trip()) as u32;
        let cost = COST_OF_A_MOVE + self.watches.len() + self.standing.len();
        self.connections.xids_to_skip(attachment) > MOST_UNDER_WAY * affordable.clamp(1, MOST_BURSTS)
            && *attachment.connection.next_xid().start() as usize > 2 * cost
    }
}
