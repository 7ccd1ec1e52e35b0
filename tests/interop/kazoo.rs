//! kazoo's `Lock`, `ReadLock` and `WriteLock`: in its dialect, and with patterns for our default names.

use crate::crowd::Crowd;
use crate::party::Lock::{Mutex, Read, Write};
use crate::party::*;
use crate::peer::Library;

/// The two ways to share a path, with each release.
const PAIRS: [(Client, Client); 4] =
    [(KAZOO, RUST_AS_KAZOO), (NEW_KAZOO, RUST_AS_KAZOO), (PATTERNED, RUST), (NEW_PATTERNED, RUST)];

#[tokio::test]
async fn a_mutex_excludes_both_ways() {
    for (kazoo, rust) in PAIRS {
        assert_exclusion((kazoo, Mutex), (rust, Mutex)).await;
    }
}

#[tokio::test]
async fn readers_and_writers_follow_the_same_rules() {
    for (kazoo, rust) in PAIRS {
        assert_read_write_rules(kazoo, rust).await;
    }
}

#[tokio::test]
async fn a_queued_writer_waits_for_our_downgraded_reader() {
    for (kazoo, rust) in PAIRS {
        assert_downgrade_excludes(rust, kazoo).await;
    }
}

#[tokio::test]
async fn a_mutex_crowd_in_kazoos_dialect_keeps_order_and_count() {
    Crowd { ours: RUST_AS_KAZOO, theirs: &[KAZOO, NEW_KAZOO], lock: Mutex, readers: false }.run().await;
}

#[tokio::test]
async fn a_mutex_crowd_with_patterns_keeps_order_and_count() {
    Crowd { ours: RUST, theirs: &[PATTERNED, NEW_PATTERNED], lock: Mutex, readers: false }.run().await;
}

#[tokio::test]
async fn a_read_write_crowd_in_kazoos_dialect_keeps_order_and_count() {
    Crowd { ours: RUST_AS_KAZOO, theirs: &[NEW_KAZOO], lock: Write, readers: true }.run().await;
}

#[tokio::test]
async fn a_read_write_crowd_with_patterns_keeps_order_and_count() {
    Crowd { ours: RUST, theirs: &[NEW_PATTERNED], lock: Write, readers: true }.run().await;
}

/// This is why the read/write crowds take only the newer release.
#[tokio::test]
async fn a_reader_in_kazoo_before_2_9_waits_for_any_later_writer() {
    assert!(Library::NewKazoo.version().await >= (2, 9));
    let flawed = Library::Kazoo.version().await < (2, 9);
    for second in [KAZOO, RUST_AS_KAZOO] {
        let world = world().await;
        let first = RUST_AS_KAZOO.join(&world, "first").await.acquire(Write).await;
        let reader = KAZOO.join(&world, "reader").await.enqueue(&world, Read).await;
        let writer = second.join(&world, "writer").await.enqueue(&world, Write).await;
        first.release().await;
        assert_waits(&world, &writer).await;
        if flawed {
            let nodes = world.queue_of(PATH, 2).await;
            assert_waits(&world, &reader).await;
            writer.abort();
            assert_eq!(world.queue_of(PATH, 1).await, nodes[..1]);
        }
        held(reader).await.release().await;
    }
}

#[tokio::test]
async fn both_sides_list_the_same_contenders() {
    for (kazoo, rust) in PAIRS {
        let world = world().await;
        let mut waiters = Vec::new();
        for (client, name) in [(kazoo, "pý"), (rust, "rüst")].repeat(2) {
            waiters.push(client.join(&world, name).await.enqueue(&world, Mutex).await);
        }
        assert_eq!(listed(&world.locker().await).await, ["pý*", "rüst", "pý", "rüst"]);
        assert_eq!(kazoo.join(&world, "observer").await.participants(Mutex).await, ["pý", "rüst", "pý", "rüst"]);
    }
}
