//! Checks the lease against every order of events within a bound. docs/lease.md describes the model.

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
