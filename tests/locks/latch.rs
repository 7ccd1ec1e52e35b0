//! Candidates that stand until they are told to stop: latches, and `lead_until`.

use std::future::{pending, ready};
use std::time::Duration;

use tokio::sync::oneshot;
use zklock::blocking::{self, Cancel};
use zklock::store::Store;
use zklock::{Error, LossReason};

use crate::support::*;

#[tokio::test]
async fn a_latch_stands_again_after_each_loss_until_it_is_dropped() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(NORMAL).await;
    let latch = locker.election("/e").unwrap().with_data("me").unwrap().latch();
    drop(locker);
    let first = soon(latch.leading()).await.unwrap();
    let rival = world.locker().await.election("/e").unwrap();
    assert_eq!(rival.leader().await.unwrap().unwrap().identity, "me");

    let standby = rival.latch();
    world.queue_of("/e", 2).await;
    assert_eq!(standby.leading_timeout(Duration::ZERO).await.map(|hold| hold.is_some()), Ok(false));
    proxy.expire_sessions().unwrap();
    let second = soon(standby.leading()).await.unwrap();
    soon(first.lost()).await;
    world.queue_of("/e", 2).await;
    assert!(latch.hold().is_none());

    drop(standby);
    assert_err!(second.check(), Error::Lost { reason: LossReason::Released, .. });
    let third = soon(latch.leading()).await.unwrap();
    world.delete(third.node_path()).await;
    soon(third.lost()).await;
    let fourth = soon(latch.leading()).await.unwrap();
    assert!([first, second, third, fourth.clone()].is_sorted_by(|a, b| a.token() < b.token()));
    assert_eq!(latch.hold().map(|hold| hold.token()), Some(fourth.token()));
    drop(latch);
    world.queue_of("/e", 0).await;
}

#[tokio::test]
async fn a_latch_reports_a_refusal_gets_over_it_and_ends_with_its_locker() {
    let world = World::new().await;
    let (locker, in_the_way) = (world.locker().await, lock(&world.locker().await, "/e").await);
    let latch = locker.election("/e").unwrap().latch();
    assert_err!(soon(latch.leading()).await, Error::WrongRecipe { .. });
    drop(in_the_way);
    until("a term", async || latch.hold().is_some()).await;

    let standby = locker.election("/e").unwrap().latch();
    let (waited, ()) = soon(futures_util::future::join(standby.leading(), locker.close())).await;
    assert_err!(waited, Error::Closed);
    assert_err!(soon(latch.leading()).await, Error::Closed);
    assert_err!(soon(locker.election("/e").unwrap().latch().leading()).await, Error::Closed);
}

#[test]
fn a_blocking_latch_needs_no_runtime_on_any_store_and_its_wait_can_be_cancelled() {
    let store = blocking::Store::local().unwrap();
    let election = store.election("/e").unwrap();
    let first = election.latch();
    first.leading().unwrap();
    let (second, cancel) = (election.latch(), Cancel::new());
    cancel.cancel();
    assert_err!(cancel.run(|| second.leading()), Error::Cancelled);
    drop(first);
    assert!(second.leading_timeout(DEADLINE).unwrap().is_some() && second.hold().is_some());
    store.close();
    assert_err!(second.leading(), Error::Closed);
}

#[tokio::test]
async fn lead_until_stops_waiting_at_once_but_lets_a_term_finish() {
    let world = World::new().await;
    let election = world.locker().await.election("/e").unwrap();
    assert_eq!(election.lead_until(ready(()), |_| pending::<()>()).await, Ok(None));

    let rival = election.campaign().await.unwrap();
    assert_eq!(soon(election.lead_until(world.queue_of("/e", 2), |_| pending::<()>())).await, Ok(None));
    drop(rival);
    world.queue_of("/e", 0).await;

    // The first term is lost, and the second is asked to end.
    let ((stop, stopped), mut terms) = (oneshot::channel::<()>(), 0);
    let mut stop = Some(stop);
    let outcome = election.lead_until(stopped, |hold| {
        terms += 1;
        let (world, is_first) = (&world, terms == 1);
        stop.take_if(|_| !is_first);
        async move {
            if is_first {
                world.delete(hold.node_path()).await;
            }
            hold.revoked().await;
            world.queue("/e").await == [hold.node_path()]
        }
    });
    assert_eq!((soon(outcome).await, terms), (Ok(Some(true)), 2));
    assert!(world.queue("/e").await.is_empty());
}

#[tokio::test]
async fn lead_until_stands_no_more_if_its_last_term_is_lost() {
    let store = Store::local().unwrap();
    let (election, (stop, stopped)) = (store.election("/e").unwrap(), oneshot::channel::<()>());
    let mut stop = Some(stop);
    let outcome = election.lead_until(stopped, |hold| {
        stop.take().expect("there is only one term");
        let store = &store;
        async move {
            hold.revoked().await;
            store.close().await;
        }
    });
    assert_eq!(soon(outcome).await, Ok(None));
}

#[tokio::test]
async fn the_blocking_lead_until_revokes_its_term_when_it_is_stopped() {
    let world = World::new().await;
    let (election, stop) = (blocking::Locker::from(world.locker().await).election("/e").unwrap(), Cancel::new());
    let outcome = election.lead_until(&stop, |hold| {
        let before = hold.is_revoked();
        stop.cancel();
        (before, hold.revoked_blocking(DEADLINE), hold.check())
    });
    assert_eq!(outcome, Ok(Some((false, true, Ok(())))));
    assert_eq!(election.lead_until(&stop, |_| ()), Ok(None));
}
