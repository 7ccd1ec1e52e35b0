//! Whether a member that has nobody left to wait for may be granted the lock. No I/O.
//!
//! Three things can still be wrong:
//!
//! 1. Its session may have expired. A lease rules that out.
//! 2. The view may be out of order. Replies and events keep the server's order only within one connection.
//! 3. Its own node may have gone before the node that it waited for, as in a recursive delete. Then the
//!    next in the queue has been granted the lock.
//!
//! So the line grants with no further read if the watch on the member's own node is in place and has not fired, the
//! connection has not changed since the listing, and the node that went was no writer that could have downgraded.
//! Otherwise it lists first.

use super::view::Basis;
use crate::session::WatchState;

/// What the line knows when the last obstacle has gone.
#[derive(Debug, Clone, Copy)]
pub(super) struct Evidence {
    /// Whether the session has enough lease left for a new hold.
    pub(super) lease: bool,
    /// See [`View::is_complete`](super::view::View::is_complete).
    pub(super) complete: bool,
    pub(super) basis: Basis,
    /// The watch on the member's own node.
    pub(super) own_watch: WatchState,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Grant,
    /// A new listing settles whatever is in doubt.
    List,
    /// A listing would only grow old meanwhile.
    AwaitLease,
}

pub(super) fn decide(Evidence { lease, complete, basis, own_watch }: Evidence) -> Verdict {
    let own_node_stood = match (own_watch, basis) {
        // Its deletion would have been announced before any later change.
        (WatchState::Armed, _) => true,
        // The listing showed it, with nothing in its way.
        (_, Basis::JustListed) => true,
        // It stood when no other session was ahead of it. If it has gone since, its watch will soon say
        // so, just as if it had gone after the grant.
        (WatchState::Asked, Basis::Listed) => true,
        // The last read of it may be T/8 old.
        (WatchState::Polled, Basis::Listed) => false,
        (_, Basis::Amended) => false,
    };
    mark!("a grant doubts its view", lease && !complete && own_node_stood);
    mark!("a grant doubts its own node", lease && complete && !own_node_stood);
    match (lease, complete && own_node_stood) {
        (false, _) => Verdict::AwaitLease,
        (true, false) => Verdict::List,
        (true, true) => Verdict::Grant,
    }
}

#[cfg(test)]
mod tests {
    use Verdict::*;

    use super::*;

    #[test]
    fn the_whole_truth_table() {
        let bases = [Basis::JustListed, Basis::Listed, Basis::Amended];
        for (own_watch, verdicts) in [
            (WatchState::Armed, [Grant, Grant, Grant]),
            (WatchState::Asked, [Grant, Grant, List]),
            (WatchState::Polled, [Grant, List, List]),
        ] {
            let row = |lease, complete| bases.map(|basis| decide(Evidence { lease, complete, basis, own_watch }));
            assert_eq!(row(true, true), verdicts, "{own_watch:?}");
            assert_eq!(row(true, false), [List; 3], "{own_watch:?}");
            assert_eq!([row(false, true), row(false, false)], [[AwaitLease; 3]; 2], "{own_watch:?}");
        }
    }
}
