//! Seeing who is there, and asking them to go.

use std::time::{Duration, SystemTime};

use zklock::ParticipantKind::{Latch, Mutex, Permit, Read, Unknown, Write};
use zklock::{Error, Locker, LossReason, Owner, Participant, ParticipantKind};
use zookeeper_client::CreateMode::{EphemeralSequential, Persistent};

use crate::support::*;

fn summary(participants: Result<Vec<Participant>, Error>) -> Vec<(ParticipantKind, bool)> {
    participants.unwrap().iter().map(|participant| (participant.kind, participant.holds)).collect()
}

#[tokio::test]
async fn a_mutex_lists_its_holder_then_its_waiters() {
    let world = World::new().await;
    let ann = world.locker_with(Locker::builder().identity("ann")).await;
    let guard = lock(&ann, "/a").await;
    let _waiter = world.waiter(&world.locker_with(Locker::builder().identity("bob")).await, "/a").await;
    let [holder, waiter] = ann.mutex("/a").unwrap().participants().await.unwrap().try_into().unwrap();
    assert_eq!((holder.identity.as_str(), holder.kind, holder.holds), ("ann", Mutex, true));
    assert_eq!((holder.token, holder.node_path.as_str()), (guard.token(), guard.node_path()));
    assert_eq!(Some(holder.session_id), ann.session_id());
    assert!(holder.since > SystemTime::now() - DEADLINE && holder.since <= waiter.since);
    assert_eq!((waiter.identity.as_str(), waiter.holds), ("bob", false));
}

#[tokio::test]
async fn readers_writers_and_permits_say_who_holds() {
    let world = World::new().await;
    let locker = world.locker().await;
    let rwlock = locker.rwlock("/rw").unwrap();
    let mut tasks = Vec::new();
    for side in [rwlock.read(), rwlock.read(), rwlock.write(), rwlock.read()].map(Clone::clone) {
        tasks.push(world.enqueue("/rw", async move { side.lock(&Owner::new()).await }).await);
    }
    assert_eq!(summary(rwlock.participants().await), [(Read, true), (Read, true), (Write, false), (Read, false)]);

    let semaphore = locker.semaphore("/s", 2).unwrap();
    let _both = semaphore.permits(2).unwrap().lock().await.unwrap();
    world.queue_of("/s/locks", 0).await;
    for semaphore in [semaphore.clone(), semaphore.clone()] {
        tasks.push(world.enqueue("/s/locks", async move { semaphore.lock().await }).await);
    }
    let expected = [(Permit, true), (Permit, true), (Permit, false), (Permit, false)];
    until("two holders and two waiters", async || summary(semaphore.participants().await) == expected).await;
}

#[tokio::test]
async fn odd_data_a_missing_path_and_churn_give_a_list() {
    let world = World::new().await;
    let locker = world.locker().await;
    assert_eq!(locker.participants("/missing").await, Ok(vec![]));
    world.create("/odd/config", b"", Persistent).await;
    world.create("/odd/x-", b"\xff\xfe", EphemeralSequential).await;
    world.create("/odd/_c_0b1c2d3e-aaaa-4bbb-8ccc-012345678901-latch-", b"", EphemeralSequential).await;
    let odd = locker.participants("/odd").await.unwrap();
    let odd: Vec<_> = odd.iter().map(|participant| (participant.kind, participant.identity.as_str())).collect();
    assert_eq!(odd, [(Unknown, "\u{fffd}\u{fffd}"), (Latch, "")]);

    let busy = world.locker().await;
    let churn = futures_util::future::join_all((0..8).map(async |_| {
        loop {
            drop(lock(&busy, "/a").await);
        }
    }));
    let look = async {
        let mut seen = 0;
        while seen < 200 {
            let participants = locker.participants("/a").await.unwrap();
            assert_eq!(participants.iter().filter(|participant| participant.holds).count(), participants.len().min(1));
            seen += participants.len();
        }
    };
    tokio::select! {
        _ = churn => unreachable!(),
        () = soon(look) => {}
    }
}

#[tokio::test]
async fn revocation_only_asks_and_reaches_a_waiter_when_it_is_granted() {
    let world = World::new().await;
    let (locker, operator) = (world.locker().await, world.locker().await);
    let guard = lock(&locker, "/a").await;
    let waiter = world.waiter(&locker, "/a").await;
    world.raw.overwrite(guard.node_path(), b"something else").await;
    assert!(!guard.revoked_blocking(Duration::from_millis(300)));

    let participants = operator.participants("/a").await.unwrap();
    for participant in participants.iter().rev() {
        assert_eq!(operator.revoke(participant).await, Ok(true));
    }
    soon(guard.revoked()).await;
    assert!(guard.is_revoked() && guard.check().is_ok() && !waiter.is_finished());
    guard.unlock().await.unwrap();
    assert_eq!(operator.revoke(&participants[0]).await, Ok(false));

    let next = granted(waiter).await;
    soon(next.revoked()).await;
    next.check().unwrap();
    assert_eq!(operator.evict(&participants[1]).await, Ok(true));
    assert_eq!(soon(next.lost()).await, LossReason::NodeDeleted);
}

#[tokio::test]
async fn a_latchs_node_is_never_rewritten() {
    let world = World::new().await;
    let node = world.create("/l/_c_0b1c2d3e-aaaa-4bbb-8ccc-012345678901-latch-", b"java", EphemeralSequential).await;
    let locker = world.locker().await;
    assert_err!(locker.revoke(&locker.participants("/l").await.unwrap()[0]).await, Error::InvalidInput { .. });
    assert_eq!(world.raw.get_data(&node).await.unwrap().0, b"java");
}
