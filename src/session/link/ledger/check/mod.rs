//! Checks the lease against every order of events within a bound. docs/lease.md describes the model.

mod client;
mod servers;
mod world;

use client::Mistake;
use stateright::{Checker, HasDiscoveries, Model};
use world::{Bound, SAFE, World};

type Seconds = u32;

const T: Seconds = 64;

const SMALL: Bound = Bound { steps_per_timeout: 4, steps: 5, requests: 4, unanswered: 2 };

/// `ZKLOCK_LEASE_BOUND` has the four numbers of a [`Bound`], with commas between them.
fn bound() -> Bound {
    let Ok(text) = std::env::var("ZKLOCK_LEASE_BOUND") else { return SMALL };
    let numbers: Result<Vec<u32>, _> = text.split(',').map(str::parse).collect();
    let Ok(&[steps_per_timeout @ (4 | 8 | 16 | 32 | 64), steps, requests, unanswered]) = numbers.as_deref() else {
        panic!("ZKLOCK_LEASE_BOUND must be like 8,10,4,2, and start with 4, 8, 16, 32 or 64");
    };
    Bound { steps_per_timeout, steps, requests, unanswered }
}

#[test]
fn no_lease_outlasts_the_session() {
    let world = World { bound: bound(), mistake: None, late_pings: false };
    let checker = world.checker().finish_when(HasDiscoveries::AnyFailures).spawn_dfs().join();
    println!("{:?}: {} states", checker.model().bound, checker.unique_state_count());
    checker.assert_properties();
}

/// Asserts that some lease outlasts the earliest expiry, and prints the shortest way to one.
fn assert_unsafe(mistake: Option<Mistake>, late_pings: bool) {
    let world = World { bound: bound(), mistake, late_pings };
    let checker = world.checker().finish_when(HasDiscoveries::AnyOf([SAFE].into())).spawn_bfs().join();
    println!("{} states: {:?}", checker.unique_state_count(), checker.assert_any_discovery(SAFE).into_actions());
}

/// The lease assumes that the leader's pings are at most `T/4` apart, and cannot do without that.
#[test]
fn finds_a_ping_that_is_late() {
    assert_unsafe(None, true);
}

macro_rules! mistakes {
    ($($test:ident: $mistake:ident,)*) => {$(
        #[test]
        fn $test() {
            assert_unsafe(Some(Mistake::$mistake), false);
        }
    )*};
}

mistakes! {
    finds_a_read_that_renews: ReadRenews,
    finds_a_sync_that_renews_for_seven_eighths: SyncRenewsForSevenEighths,
    finds_a_write_that_needs_no_chain: WriteNeedsNoChain,
    finds_a_read_that_starts_a_chain: ReadStartsChain,
    finds_a_sync_that_renews_for_half: SyncRenewsForHalf,
    finds_a_read_that_counts_as_a_write: ReadCountsAsWrite,
    finds_a_sync_that_counts_as_a_write: SyncCountsAsWrite,
    finds_a_chain_of_two: ChainOfTwo,
    finds_a_tie_that_counts_as_later: TieCountsAsLater,
}
