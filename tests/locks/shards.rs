//! Groups of shards.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::StreamExt;
use tokio::sync::Semaphore;
use zklock::blocking::{self, Cancel};
use zklock::{Error, Locker, LossReason, Shards};
use zklock_testcontainers::{Cut, Op};
use zookeeper_client as zk;

use crate::support::group::Record;
use crate::support::*;

async fn group(world: &World<'_>, count: u32) -> Shards {
    world.locker().await.shards("/g", count).unwrap()
}

#[tokio::test]
async fn a_join_and_a_leave_move_only_what_they_must_and_leave_no_node() {
    let (world, record) = (World::new().await, Record::default());
    let mut members = Vec::new();
    for (member, turns) in [(0, 24), (1, 24 + 12), (2, 24 + 12 + 8), (3, 24 + 12 + 8 + 6)] {
        members.push(record.join(&group(&world, 24).await, member));
        soon(record.until_even(24, &Vec::from_iter(0..=member))).await;
        assert_eq!(record.turns().total, turns);
    }
    // The planner is the first to leave each time.
    for (gone, turns) in [(0, 50 + 6), (1, 50 + 6 + 8), (2, 50 + 6 + 8 + 12)] {
        soon(members.remove(0).leave()).await;
        soon(record.until_even(24, &Vec::from_iter(gone + 1..4))).await;
        assert_eq!(record.turns().total, turns);
    }
    soon(members.remove(0).leave()).await;
    assert!(record.turns().by_shard.values().flatten().all(|turn| turn.hold.is_revoked() && turn.ended.is_some()));
    for path in ["/g/members", "/g/planner", "/g/shards/0", "/g/shards/23"] {
        world.queue_of(path, 0).await;
    }
    until("no watch", async || world.watched().is_empty()).await;
}

#[tokio::test]
async fn a_body_is_asked_to_end_once_its_successor_has_queued_which_then_needs_no_request() {
    let (world, record, flushed) = (World::new().await, Record::default(), Arc::new(Semaphore::new(0)));
    let ((old, old_link), (new, new_link)) = (world.proxied(QUIET).await, world.proxied(QUIET).await);
    let theirs = flushed.clone();
    let first = record.join_with(&old.shards("/g", 2).unwrap(), 0, move |_, hold| {
        let flushed = theirs.clone();
        async move {
            hold.revoked().await;
            flushed.acquire().await.unwrap().forget();
        }
    });
    soon(record.until_even(2, &[0])).await;
    let holds = [0, 1].map(|shard| record.turns().by_shard[&shard][0].hold.clone());
    let _second = record.join(&new.shards("/g", 2).unwrap(), 1);

    let mut stop = Some(first.stop);
    for (shard, shares) in [(1, &[0, 1][..]), (0, &[1])] {
        soon(holds[shard].revoked()).await;
        assert_eq!(world.queue(&format!("/g/shards/{shard}")).await.len(), 2);
        assert!(holds[shard].check().is_ok() && holds[0].is_revoked() == (shard == 0));
        until("the successor's watch", async || {
            new_link.requests().iter().any(|sent| {
                sent.op == Op::Exists && sent.path.as_ref().is_some_and(|path| path.ends_with(holds[shard].node_path()))
            })
        })
        .await;
        soon(new.children("/")).await.unwrap();
        old_link.clear();
        new_link.clear();
        flushed.add_permits(1);
        soon(record.until_even(2, shares)).await;
        // A member that has given up its last shard goes on to leave, and then only the requests for the shard count.
        if shares.contains(&0) {
            assert!(old_link.round_trips() + new_link.round_trips() <= 2, "{:?} {:?}", ops(&old_link), ops(&new_link));
            assert!(
                !ops(&new_link).iter().any(|op| matches!(op, Op::Create | Op::GetChildren)),
                "{:?}",
                ops(&new_link)
            );
        }
        let for_shard = |link: &zklock_testcontainers::Proxy| {
            let is_for_it = |path: &String| path.contains(&format!("/g/shards/{shard}"));
            Vec::from_iter(
                link.requests().iter().filter(|sent| sent.path.as_ref().is_some_and(is_for_it)).map(|sent| sent.op),
            )
        };
        assert_eq!((ops(&old_link)[0], for_shard(&old_link)), (Op::Delete, vec![Op::Delete]));
        // The successor may since have set the watch on its own node.
        assert!(matches!(for_shard(&new_link)[..], [] | [Op::GetData]), "{:?}", for_shard(&new_link));
        stop.take();
    }
    soon(first.task).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_crashed_planners_shards_move_and_no_other_is_interrupted() {
    let (world, record) = (World::new().await, Record::default());
    let (locker, link) = world.proxied(SHORT).await;
    let _first = record.join(&locker.shards("/g", 9).unwrap(), 0);
    soon(record.until_even(9, &[0])).await;
    let _others = [record.join(&group(&world, 9).await, 1), record.join(&group(&world, 9).await, 2)];
    soon(record.until_even(9, &[0, 1, 2])).await;
    let before = record.turns().total;

    link.cut(Cut::Silence);
    soon(record.until_even(9, &[1, 2])).await;
    assert_eq!(record.turns().total, before + 3);
    link.heal();
    soon(record.until_even(9, &[0, 1, 2])).await;
    assert_eq!(record.turns().total, before + 6);
}

#[tokio::test]
async fn members_serve_on_while_nobody_plans_and_can_still_leave() {
    let (world, record) = (World::new().await, Record::default());
    let (first, operator) = (record.join(&group(&world, 4).await, 0), world.locker().await);
    soon(record.until_even(4, &[0])).await;
    let usurper = operator.election("/g/planner").unwrap().latch();
    world.delete(&world.queue_of("/g/planner", 2).await[0]).await;
    soon(usurper.leading()).await.unwrap();
    // The member stands again once it has heard of its loss.
    world.queue_of("/g/planner", 2).await;
    let _second = record.join(&group(&world, 4).await, 1);
    world.queue_of("/g/planner", 3).await;
    assert!(
        record.turns().by_shard.values().flatten().all(|turn| turn.hold.check().is_ok() && !turn.hold.is_revoked())
    );

    soon(first.leave()).await;
    assert_eq!(operator.shard_report("/g").await.unwrap().unwrap().unowned, [0, 1, 2, 3]);
    drop(usurper);
    soon(record.until_even(4, &[1])).await;
    assert_eq!(record.turns().total, 8);
}

#[tokio::test]
async fn owners_have_each_holders_data_and_token_and_follow_the_moves() {
    let (world, record) = (World::new().await, Record::default());
    let outsider = group(&world, 4).await;
    let mut changes = outsider.observe_owners();
    assert_eq!(next(&mut changes).await, vec![None; 4]);
    assert_eq!(outsider.owners().await, Ok(vec![None; 4]));
    assert!(world.queue("/").await.is_empty());

    let mut members = Vec::new();
    for (member, address) in ["a:1", "b:2"].into_iter().enumerate() {
        members.push(record.join(&group(&world, 4).await.with_data(address).unwrap(), member));
        soon(record.until_even(4, &Vec::from_iter(0..=member))).await;
    }
    world.create("/g/unrelated", b"", zk::CreateMode::Persistent).await;
    world.raw.allow("/g/unrelated", zk::Permission::ADMIN).await;
    let owners = outsider.owners().await.unwrap();
    for (shard, (owner, address)) in owners.iter().zip(["a:1", "a:1", "b:2", "b:2"]).enumerate() {
        let holder = world.locker().await.participants(&format!("/g/shards/{shard}")).await.unwrap().pop();
        assert_eq!(*owner, holder);
        let (owner, turn) = (owner.as_ref().unwrap(), record.turns().by_shard[&(shard as u32)].last().unwrap().clone());
        assert_eq!((&*owner.identity, owner.token), (address, turn.hold.token()));
    }
    next_where(&mut changes, |seen| *seen == owners).await;
    drop(members);
    next_where(&mut changes, |seen| *seen == vec![None; 4]).await;
    world.raw.allow("/g/shards/2", zk::Permission::ADMIN).await;
    assert_err!(outsider.owners().await, Error::PermissionDenied { path, .. } if path == "/g/shards/2");
}

#[tokio::test]
async fn another_count_is_refused_before_it_joins_and_a_bad_one_before_anything_is_sent() {
    let (world, record) = (World::new().await, Record::default());
    let member = record.join(&group(&world, 4).await, 0);
    soon(record.until_even(4, &[0])).await;
    let (wrong, plan) = (group(&world, 8).await, world.raw.get_data("/g/plan").await.unwrap());
    let names_both =
        |error: &Error| ["count 8", "has 4", "/g/plan"].iter().all(|part| error.to_string().contains(part));
    assert_err!(soon(wrong.serve_until(pending::<()>(), |_, _| pending())).await, error if names_both(error));
    assert_err!(wrong.owners().await, error if names_both(error));
    assert_err!(soon(wrong.observe_owners().next()).await.unwrap(), error if names_both(error));
    assert_eq!((world.raw.get_data("/g/plan").await.unwrap(), record.turns().total), (plan, 4));

    member.leave().await;
    world.delete("/g/plan").await;
    let _member = record.join(&wrong, 1);
    soon(record.until_even(8, &[1])).await;

    let locker = world.locker().await;
    for (path, count) in [("/g", 0), ("/g", 16_385), ("/g", u32::MAX), ("/", 1), ("g", 1), (&"/g".repeat(2040), 1)] {
        assert_err!(locker.shards(path, count), Error::InvalidInput { .. });
    }
    assert_err!(locker.shards(&"/g".repeat(30), 16_384), Error::LimitExceeded { .. });
    let largest = locker.shards("/g", 16_384).unwrap();
    assert_err!(largest.with_data(vec![0; 4097]), Error::InvalidInput { .. });
    assert_err!(blocking::Shards::from(largest).serve_until(&Cancel::new(), |_, _| {}), Error::LimitExceeded { .. });
}

#[tokio::test]
async fn a_spoilt_or_deleted_plan_interrupts_nothing_and_one_with_another_count_stops_the_members() {
    let (world, record) = (World::new().await, Record::default());
    let (locker, first) = (world.locker().await, record.join(&group(&world, 6).await, 0));
    soon(record.until_even(6, &[0])).await;
    let _second = record.join(&group(&world, 6).await, 1);
    soon(record.until_even(6, &[0, 1])).await;
    let (plan, _) = locker.read("/g/plan").await.unwrap();

    locker.create("/g/members/readme", "").await.unwrap();
    locker.set("/g/plan", "oops").await.unwrap();
    assert_err!(soon(record.join(&group(&world, 6).await, 2).task).await.unwrap(), Error::BadData { .. });
    assert_err!(locker.shard_report("/g").await, Error::BadData { .. });
    locker.delete("/g/plan").await.unwrap();
    let (remade, _) = next_where(&mut locker.observe_data("/g/plan").unwrap(), Option::is_some).await.unwrap();
    assert_eq!((remade, record.turns().total), (plan, 9));

    locker.set("/g/plan", r#"{"count":7,"members":{}}"#).await.unwrap();
    assert_err!(soon(first.task).await.unwrap(), Error::InvalidInput { .. });
    soon(record.until(|turns| turns.running.is_empty())).await;
}

#[tokio::test]
async fn a_member_that_is_refused_leaves_with_the_error_and_so_does_one_whose_locker_closes() {
    let (world, record) = (World::new().await, Record::default());
    world.create("/g/shards/1", b"", zk::CreateMode::Persistent).await;
    world.raw.allow("/g/shards/1", zk::Permission::READ | zk::Permission::ADMIN).await;
    let refused = record.join(&group(&world, 2).await, 0);
    assert_err!(soon(refused.task).await.unwrap(), Error::PermissionDenied { path, .. } if path == "/g/shards/1");
    world.queue_of("/g/members", 0).await;

    world.raw.allow("/g/shards/1", zk::Permission::ALL).await;
    let locker = world.locker().await;
    let member = record.join_with(&locker.shards("/g", 2).unwrap(), 1, |_, _| pending());
    soon(record.until_even(2, &[1])).await;
    locker.close().await;
    assert_eq!(soon(member.task).await.unwrap(), Err(Error::Closed));
    assert!(record.turns().running.is_empty());
}

#[tokio::test]
async fn dropping_a_member_drops_its_bodies_and_frees_its_shards() {
    let (world, record) = (World::new().await, Record::default());
    let shards = group(&world, 4).await;
    let first = record.join_with(&shards, 0, |_, _| pending());
    soon(record.until_even(4, &[0])).await;
    first.task.abort();
    // Two members can share a locker.
    let _others = [record.join(&shards, 1), record.join(&shards, 2)];
    soon(record.until_even(4, &[1, 2])).await;
    let first_hold = record.turns().by_shard[&0][0].hold.clone();
    assert_eq!(first_hold.lost().await, LossReason::Released);
}

#[tokio::test]
async fn bodies_that_always_have_work_take_turns_and_can_be_moved() {
    let (world, record) = (World::new().await, Record::default());
    let steps = Arc::new([const { AtomicUsize::new(0) }; 8]);
    let theirs = steps.clone();
    let _busy = record.join_with(&group(&world, 8).await, 0, move |shard, hold| {
        let steps = theirs.clone();
        async move {
            while !hold.is_revoked() {
                // As a channel that is never empty does.
                tokio::task::consume_budget().await;
                steps[shard as usize].fetch_add(1, Relaxed);
            }
        }
    });
    until("each body to get far", async || steps.iter().all(|steps| steps.load(Relaxed) > 10_000)).await;
    let _newcomer = record.join(&group(&world, 8).await, 1);
    soon(record.until_even(8, &[0, 1])).await;
}

#[tokio::test]
async fn a_member_whose_locker_is_full_serves_what_fits_and_the_rest_later() {
    let (world, record) = (World::new().await, Record::default());
    let (locker, long) = (world.locker().await, |name: &str| format!("/{}", name.repeat(3900)));
    let filler = locker.multi_lock((0..446).map(|key| format!("{}/{key}", long("f")))).unwrap().lock().await.unwrap();
    let member = record.join(&locker.shards(&long("g"), 8).unwrap(), 0);
    soon(record.until(|turns| turns.total > 0)).await;
    assert_err!(locker.mutex(&long("h")).unwrap().try_lock().await, Error::LimitExceeded { .. });
    assert!(record.turns().total < 8);
    drop(filler);
    soon(record.until_even(8, &[0])).await;
    assert_eq!(record.turns().total, 8);
    member.leave().await;
}

#[tokio::test]
async fn a_group_rides_out_a_restart_of_its_server() {
    let (world, record) = (World::alone().await, Record::default());
    let _first = record.join(&group(&world, 6).await, 0);
    soon(record.until_even(6, &[0])).await;
    let late = group(&world, 6).await;
    world.server.kill();
    let _second = record.join(&late, 1);
    world.server.restart();
    soon(record.until_even(6, &[0, 1])).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_blocking_body_keeps_its_shard_until_it_returns_and_starts_again_after_a_panic() {
    let (world, record, stop) = (World::new().await, Record::default(), Cancel::new());
    let (flushing, may_return) = (std::sync::Barrier::new(2), std::sync::Barrier::new(2));
    let ours = blocking::Locker::from(world.locker().await).shards("/g", 1).unwrap();
    let body = |shard, hold: zklock::Hold| {
        let _turn = record.begin(0, shard, &hold);
        if record.turns().total == 1 {
            std::panic::resume_unwind(Box::new(()));
        }
        assert!(hold.revoked_blocking(DEADLINE));
        flushing.wait();
        may_return.wait();
    };
    let (theirs, runtime) = (group(&world, 1).await, tokio::runtime::Handle::current());
    let steps = async {
        soon(record.until(|turns| turns.total == 2)).await;
        let successor = record.join(&theirs, 1);
        world.queue_of("/g/members", 2).await;
        stop.cancel();
        flushing.wait();
        world.queue_of("/g/shards/0", 2).await;
        let report = Locker::connect(&world.connect_string()).await.unwrap().shard_report("/g").await.unwrap().unwrap();
        may_return.wait();
        let lines = Vec::from_iter(report.members.iter().map(|line| (line.leaving, &line.planned[..], &line.held[..])));
        assert_eq!((lines, &report.moving[..]), (vec![(false, &[0][..], &[][..]), (true, &[], &[0])], &[0][..]));
        soon(record.until_even(1, &[1])).await;
        successor
    };
    tokio::task::block_in_place(|| {
        std::thread::scope(|threads| {
            let member = threads.spawn(|| ours.serve_until(&stop, body));
            let _stop = scopeguard::guard((), |()| stop.cancel());
            let _successor = runtime.block_on(steps);
            assert_eq!(member.join().unwrap(), Ok(()));
        })
    });
    assert_eq!(ours.serve_until(&stop, |_, _| {}), Ok(()));
}
