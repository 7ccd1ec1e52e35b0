//! What is true of a line after every update. Debug builds and the simulator assert it.

use super::Line;
use super::members::Phase;
use crate::queue::node::{Kind, Node};

/// Longer lines are not checked, since the cost would grow with the square of their length.
const LONGEST_CHECKED: usize = 64;

impl Line {
    pub(super) fn assert_invariants(&self, has_session: bool) {
        if self.members.len() > LONGEST_CHECKED {
            return;
        }
        let by_phase = self.members.by_phase();
        assert_eq!(*by_phase, self.members.file_afresh());

        for member in self.members.ids().into_iter().filter_map(|id| self.members.get(id)) {
            match member.phase() {
                Phase::Unsent => assert!(member.is_awaited() || member.owes_child, "a node is due for nobody"),
                Phase::Unlisted(_) | Phase::Waiting(_) => assert!(member.is_awaited(), "a node waits for nobody"),
                Phase::Holding(..) => assert!(!member.is_awaited(), "a holder's caller was not told"),
                Phase::Creating | Phase::Fencing(_) | Phase::Leaving(_) => {}
            }
            assert_eq!(member.booking.is_none(), matches!(member.phase(), Phase::Unsent), "a node is not in the books");
            assert!(has_session || matches!(member.phase(), Phase::Unsent), "a node outlives its session");
        }

        for (first, other) in by_phase.holders.keys().zip(by_phase.holders.keys().skip(1)) {
            assert!(may_hold_together(first, other), "{first:?} and {other:?} both hold");
        }
        assert!(!self.view.foreign().iter().any(|node| by_phase.contains(node)), "a member waits behind its own line");

        // Else nothing would ever wake the line for them.
        let only_holders = self.members.len() == by_phase.holders.len() && by_phase.leaving.is_empty();
        let expects_news = !self.pending.is_empty() || !by_phase.holders.is_empty();
        assert!(!has_session || only_holders || expects_news, "members wait for nothing");
    }
}

fn may_hold_together(first: &Node, other: &Node) -> bool {
    let downgrade = first.kind.may_downgrade() && first.number == other.number;
    downgrade || !other.kind.waits_for(first.kind) || [first.kind, other.kind].contains(&Kind::Permit)
}
