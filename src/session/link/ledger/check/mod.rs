//! Checks the lease against every order of events within a bound. docs/lease.md has the argument that this checks.
//!
//! A model drives the real ledger, and `stateright` tries every order of its events. No lease may outlast the earliest
//! moment at which the servers could expire the session. Each must also leave `T/8` for a slow clock, and `T/2` if the
//! client is on the leader or the leader has changed. The check fails, too, unless some chain extends a lease through a
//! follower, on the leader, and across a change of leader.
//!
//! - The client sends reads, syncs and writes at any time. It hangs up at any time, and reconnects to a leader or a
//!   follower.
//! - A link keeps its order, and delays each message for any time.
//! - The follower answers reads, forwards the rest, and reports the session only in its answer to a ping.
//! - The leader pings at any time, and at least every `T/4`. It expires the session at any time from `T` after it last
//!   heard of it.
//! - An election comes at any time, and starts the session's timer afresh. The old leader and its follower still answer
//!   handshakes, syncs and reads.
//!
//! # Bounds
//!
//! Time passes in steps. Any number of events can happen between two steps, and they all have the same clock reading. A
//! bound limits each connection, but not the number of connections or elections. None of these has a counterexample:
//!
//! | bound | step | a connection lasts | its requests | under way at once | states |
//! |---|---|---|--:|--:|--:|
//! | `4,4,3,2`, the default | T/4 | T | 3 | 2 | 303,874 |
//! | `8,8,3,2` | T/8 | T | 3 | 2 | 8,830,736 |
//! | `4,6,4,3` | T/4 | 3T/2 | 4 | 3 | 23,661,864 |
//!
//! On one core of an AMD EPYC, this module's tests take about 9 s. The larger bounds take about 30 s and 90 s with:
//!
//! ```text
//! ZKLOCK_LEASE_BOUND=8,8,3,2 cargo test --release --lib no_lease_outlasts -- --nocapture
//! ```
//!
//! # What the model leaves out
//!
//! - Errors smaller than a step can escape. A chain that waits `T/8` in place of `T/4` passes the default bound, and
//!   fails with steps of `T/8`.
//! - All clocks run at one rate, and the lease's assumptions hold.
//! - A leader checks and commits a write in one event. There are no refused or throttled requests, and no request
//!   numbers.
//! - Of the client, only the ledger's arithmetic is real code. The model feeds it each answer in order, as the session
//!   should. The pace of heartbeats and the conditions for a grant are not checked.

mod client;
mod servers;
mod world;

use client::Request::{Read, Sync, Write};
use client::{Mistake, Request};
use servers::{FOLLOWER, LEADER, Route};
use stateright::{Checker, HasDiscoveries, Model};
use world::{SAFE, World};

type Seconds = u32;

const T: Seconds = 64;

/// The steps in `T`, and for each connection its steps, its requests, and how many are under way at once.
const SMALL: [u32; 4] = [4, 4, 3, 2];

fn world([steps_in_t, steps, requests, window]: [u32; 4]) -> World {
    assert!([4, 8, 16, 32, 64].contains(&steps_in_t), "T must have 4, 8, 16, 32 or 64 steps");
    // Only a write gives a lease, so a last read or `sync` would show nothing.
    let requests = (1..requests).map(|_| vec![Read, Sync, Write]).chain([vec![Write]]).collect();
    let routes = vec![LEADER, FOLLOWER, Route { deposed: true, ..LEADER }, Route { deposed: true, ..FOLLOWER }];
    let (step, window) = (T / steps_in_t, window as usize);
    World { step, span: step * steps, routes, requests, window, mistake: None, late_pings: false }
}

#[test]
fn no_lease_outlasts_the_session() {
    let bound = std::env::var("ZKLOCK_LEASE_BOUND").map_or(SMALL, |text| {
        let numbers = text.split(',').map(|number| number.parse().ok()).collect::<Option<Vec<_>>>();
        numbers.and_then(|numbers| numbers.try_into().ok()).expect("ZKLOCK_LEASE_BOUND must be like 4,4,3,2")
    });
    let checker = world(bound).checker().finish_when(HasDiscoveries::AnyFailures).spawn_dfs().join();
    println!("{bound:?}: {} states", checker.unique_state_count());
    checker.assert_properties();
}

/// The small bound, narrowed to one route and one series of requests so that the search is short.
fn narrow(route: Route, requests: &[Request]) -> World {
    World { routes: vec![route], requests: requests.iter().map(|request| vec![*request]).collect(), ..world(SMALL) }
}

/// Asserts that some lease outlasts the earliest expiry, and prints a way to one.
fn assert_unsafe(world: World) {
    let checker = world.checker().finish_when(HasDiscoveries::AnyOf([SAFE].into())).spawn_bfs().join();
    println!("{} states: {:?}", checker.unique_state_count(), checker.assert_any_discovery(SAFE).into_actions());
}

/// The lease assumes that the leader's pings are at most `T/4` apart, and cannot do without that.
#[test]
fn finds_a_ping_that_is_late() {
    assert_unsafe(World { late_pings: true, window: 1, ..narrow(FOLLOWER, &[Sync, Sync, Write]) });
}

macro_rules! mistakes {
    ($($test:ident: $mistake:ident, $route:ident, $requests:expr, $window:literal;)*) => {$(
        #[test]
        fn $test() {
            assert_unsafe(World { mistake: Some(Mistake::$mistake), window: $window, ..narrow($route, &$requests) });
        }
    )*};
}

mistakes! {
    finds_a_read_that_renews: ReadRenews, FOLLOWER, [Write, Read], 1;
    finds_a_sync_that_renews_for_seven_eighths: SyncRenewsForSevenEighths, LEADER, [Write, Sync], 1;
    finds_a_write_that_needs_no_chain: WriteNeedsNoChain, FOLLOWER, [Write], 1;
    finds_a_read_that_starts_a_chain: ReadStartsChain, FOLLOWER, [Read, Write], 1;
    finds_a_sync_that_renews_for_half: SyncRenewsForHalf, LEADER, [Write, Sync], 1;
    finds_a_read_that_counts_as_a_write: ReadCountsAsWrite, FOLLOWER, [Write, Read, Read], 1;
    finds_a_sync_that_counts_as_a_write: SyncCountsAsWrite, FOLLOWER, [Write, Sync, Sync], 1;
    finds_a_chain_of_two: ChainOfTwo, FOLLOWER, [Sync, Write], 1;
    finds_a_tie_that_counts_as_later: TieCountsAsLater, FOLLOWER, [Sync, Sync, Write], 2;
}
