//! `InterProcessMutex`, `InterProcessReadWriteLock`, `InterProcessMultiLock` and `Revoker`.

use zklock::{Error, LossReason, ParticipantKind};

use crate::crowd::Crowd;
use crate::party::Lock::{Multi, Mutex, Read, Write};
use crate::party::*;
use crate::peer::Library;
use crate::support::*;

#[tokio::test]
async fn a_mutex_excludes_both_ways() {
    for curator in CURATORS {
        assert_exclusion((curator, Mutex), (RUST, Mutex)).await;
    }
}

#[tokio::test]
async fn a_mutex_crowd_keeps_order_and_count() {
    Crowd { ours: RUST, theirs: &CURATORS, lock: Mutex, readers: false }.run().await;
}

#[tokio::test]
async fn readers_and_writers_follow_the_same_rules() {
    for curator in CURATORS {
        assert_read_write_rules(curator, RUST).await;
    }
}

#[tokio::test]
async fn a_read_write_crowd_keeps_order_and_count() {
    Crowd { ours: RUST, theirs: &CURATORS, lock: Write, readers: true }.run().await;
}

#[tokio::test]
async fn a_multi_lock_excludes_both_ways() {
    for curator in CURATORS {
        assert_exclusion((curator, Multi), (RUST, Multi)).await;
    }
}

#[tokio::test]
async fn a_multi_lock_crowd_keeps_order_and_count() {
    Crowd { ours: RUST, theirs: &CURATORS, lock: Multi, readers: false }.run().await;
}

#[tokio::test]
async fn a_multi_lock_that_fails_on_its_second_path_frees_its_first() {
    let world = world().await;
    let (java, rust) = (CURATOR.join(&world, "java").await, RUST.join(&world, "rust").await);
    let other = lock(rust.locker(), OTHER).await;
    assert!(java.finds_busy(Multi).await && !rust.finds_busy(Mutex).await);
    other.unlock().await.unwrap();
    java.session().call(&format!("acquire mutex {OTHER}")).await;
    assert!(rust.finds_busy(Multi).await && !java.finds_busy(Mutex).await);
}

#[tokio::test]
async fn a_queued_java_writer_waits_for_our_downgraded_reader() {
    for curator in CURATORS {
        assert_downgrade_excludes(RUST, curator).await;
    }
}

#[tokio::test]
async fn our_queued_writer_waits_for_a_downgraded_java_reader() {
    assert!(Library::NewCurator.version().await >= (5, 7));
    assert_downgrade_excludes(NEW_CURATOR, RUST).await;
}

/// Its read node goes to the back of the queue, where nothing tells it from a waiter's.
#[tokio::test]
async fn a_downgrade_by_curator_before_5_5_lets_any_queued_writer_in() {
    let flawed = Library::Curator.version().await < (5, 5);
    for writer in [CURATOR, RUST] {
        if flawed {
            let (_reading, waiter) = downgrade(&world().await, CURATOR, writer).await;
            held(waiter).await.release().await;
        } else {
            assert_downgrade_excludes(CURATOR, writer).await;
        }
    }
}

#[tokio::test]
async fn a_downgrade_admits_the_readers_before_the_next_writer() {
    for (first, second) in [(RUST, CURATOR), (RUST, NEW_CURATOR), (NEW_CURATOR, RUST)] {
        let world = world().await;
        let holder = first.join(&world, "holder").await;
        let writing = holder.acquire(Write).await;
        let reader = second.join(&world, "reader").await.enqueue(&world, Read).await;
        let writer = second.join(&world, "writer").await.enqueue(&world, Write).await;
        let reading = holder.acquire(Read).await;
        writing.release().await;
        // The writer's nearest node goes, and the downgraded one is all that is left before it.
        held(reader).await.release().await;
        assert_waits(&world, &writer).await;
        assert_eq!(listed(&world.locker().await).await, ["holder*", "writer"]);
        reading.release().await;
        held(writer).await.release().await;
    }
}

#[tokio::test]
async fn javas_revoker_reaches_our_holder_and_strands_no_waiter() {
    for (curator, lock) in [(CURATOR, Mutex), (NEW_CURATOR, Mutex), (CURATOR, Read), (CURATOR, Write)] {
        let world = world().await;
        let ours = RUST.join(&world, "rust").await.acquire(lock).await;
        let theirs = if lock == Read { Write } else { lock };
        let waiter = curator.join(&world, "waiter").await.enqueue(&world, theirs).await;
        world.until_watched(ours.guard().node_path()).await;
        assert!(!ours.guard().is_revoked());

        let revoker = curator.join(&world, "revoker").await;
        revoker.session().call(&format!("revoke {}", revoker.participants(lock).await[0])).await;
        soon(ours.guard().revoked()).await;
        assert_waits(&world, &waiter).await;
        ours.release().await;
        held(waiter).await.release().await;
    }
}

#[tokio::test]
async fn our_revocation_reaches_a_java_holder() {
    for (curator, lock) in [(CURATOR, Mutex), (NEW_CURATOR, Mutex), (CURATOR, Read), (CURATOR, Write)] {
        let world = world().await;
        let (java, rust) = (curator.join(&world, "java").await, RUST.join(&world, "rust").await);
        java.session().call(&format!("make-revocable {lock}")).await;
        let theirs = java.acquire(lock).await;
        let waiter = rust.enqueue(&world, if lock == Read { Write } else { lock }).await;

        let holder = &rust.locker().participants(PATH).await.unwrap()[0];
        assert_eq!(rust.locker().revoke(holder).await, Ok(true));
        java.session().call("await-revocation").await;
        assert_waits(&world, &waiter).await;
        theirs.release().await;
        assert!(!held(waiter).await.guard().is_revoked());
    }
}

#[tokio::test]
async fn an_evicted_java_holder_goes_on_and_ours_is_told() {
    let world = world().await;
    let (java, rust) = (CURATOR.join(&world, "java").await, RUST.join(&world, "rust").await);
    let evict = async || rust.locker().evict(&rust.locker().participants(PATH).await.unwrap()[0]).await;
    let _theirs = java.acquire(Mutex).await;
    let waiter = rust.enqueue(&world, Mutex).await;
    assert_eq!(evict().await, Ok(true));
    let ours = held(waiter).await;
    assert!(!java.finds_busy(Mutex).await, "it re-enters a lock that it has lost");

    assert_eq!(evict().await, Ok(true));
    assert_eq!(soon(ours.guard().lost()).await, LossReason::NodeDeleted);
}

#[tokio::test]
async fn both_sides_list_the_same_participants() {
    use ParticipantKind as Kind;
    for (locks, kinds, expected) in [
        ([Mutex; 4], [Kind::Mutex; 4], ["jé*", "rust", "jé", "rust"]),
        (
            [Read, Read, Write, Write],
            [Kind::Read, Kind::Read, Kind::Write, Kind::Write],
            ["jé*", "rust*", "jé", "rust"],
        ),
    ] {
        let world = world().await;
        let mut waiters = Vec::new();
        for (lock, (client, name)) in locks.into_iter().zip([(CURATOR, "jé"), (RUST, "rust")].repeat(2)) {
            waiters.push(client.join(&world, name).await.enqueue(&world, lock).await);
        }
        let (java, locker) = (CURATOR.join(&world, "observer").await, world.locker().await);
        assert_eq!(listed(&locker).await, expected);
        let ours = locker.participants(PATH).await.unwrap();
        assert!(ours.iter().map(|one| one.kind).eq(kinds));

        // Each side of Curator's read/write lock lists only its own kind.
        let mut theirs = java.participants(locks[0]).await;
        if locks[0] == Read {
            theirs.extend(java.participants(Write).await);
        }
        assert_eq!(theirs, ours.into_iter().map(|one| one.node_path).collect::<Vec<_>>());
    }
}

#[tokio::test]
async fn null_data_from_java_reads_as_empty() {
    let world = world().await;
    let java = CURATOR.join(&world, "java").await;
    let rust = RUST.join(&world, "rust").await;
    java.session().call(&format!("acquire null-mutex {PATH}")).await;
    let waiter = rust.enqueue(&world, Mutex).await;
    assert_eq!(listed(rust.locker()).await, ["*", "rust"]);
    // Only null makes this throw, so it shows that the data is not merely empty.
    let thrown = soon(java.session().try_call(&format!("participants selector {PATH}"))).await.unwrap_err();
    assert!(thrown.contains("NullPointerException"), "{thrown}");
    java.session().call(&format!("release null-mutex {PATH}")).await;

    let ours = held(waiter).await;
    let node = ours.guard().node_path();
    java.session().call(&format!("set-null {node}")).await;
    assert_eq!(rust.locker().read(node).await.unwrap().0, b"");
    catch_up(rust.locker()).await;
    assert!(ours.guard().check().is_ok() && !ours.guard().is_revoked());
    java.session().call(&format!("revoke {node}")).await;
    soon(ours.guard().revoked()).await;

    let count = rust.locker().shared_count(COUNT, 1).unwrap();
    count.get().await.unwrap();
    java.session().call(&format!("set-null {COUNT}")).await;
    assert_err!(count.get().await, Error::BadData { .. });
}

#[tokio::test]
async fn tokens_grow_when_javas_container_is_reaped() {
    let world = world().await;
    let (java, rust) = (CURATOR.join(&world, "java").await, RUST.join(&world, "rust").await);
    let mut tokens = Vec::new();
    for _ in 0..3 {
        let theirs = java.acquire(Mutex).await;
        let waiter = rust.enqueue(&world, Mutex).await;
        theirs.release().await;
        let ours = held(waiter).await;
        assert!(ours.guard().node_path().ends_with("-0000000001"));
        tokens.push(ours.guard().token());
        ours.release().await;
        until("the reaper", async || world.raw.check_stat(PATH).await.unwrap().is_none()).await;
    }
    assert!(tokens.is_sorted_by(|a, b| a < b));
}
