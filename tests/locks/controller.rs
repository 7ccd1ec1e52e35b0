//! Kafka's controller election and broker membership.

use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt};
use zklock::{Error, Locker, LossReason};
use zklock_testcontainers::{Cut, Op};
use zookeeper_client::CreateMode::{Ephemeral, Persistent};

use crate::cleanup::for_each_cut;
use crate::election::until_item;
use crate::support::*;

async fn text(world: &World<'_>, path: &str) -> Option<String> {
    world.raw.get_data(path).await.ok().map(|(data, _)| String::from_utf8(data).unwrap())
}

async fn until_vacant(world: &World<'_>) {
    until("no controller", async || text(world, "/controller").await.is_none()).await;
}

#[tokio::test]
async fn it_waits_for_kafkas_controller_continues_its_epoch_and_writes_its_format() {
    let world = World::new().await;
    world.create("/k/controller_epoch", b"41", Persistent).await;
    world.create("/k/controller", br#"{"version":1,"brokerid":3,"timestamp":"1"}"#, Ephemeral).await;
    let locker = world.locker().await;
    let controller = locker.cluster("/k").unwrap().controller(7).unwrap();
    assert_eq!(controller.leader().await.unwrap().map(|info| (info.broker_id, info.epoch)), Some((3, 41)));
    assert_err!(controller.try_campaign().await, Error::Busy { .. });
    assert_err!(controller.campaign_timeout(Duration::from_secs(1)).await, Error::Busy { .. });

    let (term, ()) = tokio::join!(soon(controller.campaign()), async {
        catch_up(&locker).await;
        world.until_watched("/k/controller").await;
        world.delete("/k/controller").await;
    });
    let term = term.unwrap();
    assert_eq!((term.epoch(), text(&world, "/k/controller_epoch").await.unwrap()), (42, "42".into()));
    let json = text(&world, "/k/controller").await.unwrap();
    let rest = json.strip_prefix(r#"{"version":2,"brokerid":7,"timestamp":""#).unwrap();
    assert_eq!(rest.trim_start_matches(char::is_numeric), r#"","kraftControllerEpoch":-1}"#);
    assert_eq!(controller.leader().await.unwrap().unwrap().token, term.token());
}

#[tokio::test]
async fn racing_candidates_get_one_epoch_each_also_in_one_session() {
    let world = World::new().await;
    let lockers = [world.locker().await, world.locker().await];
    let mut epochs = join_all(lockers.iter().cycle().take(8).map(async |locker| {
        let term = soon(locker.cluster("/new/root").unwrap().controller(1).unwrap().campaign()).await.unwrap();
        let epoch = term.epoch();
        locker.transaction(&term).create(&format!("/{epoch}"), "").commit().await.unwrap();
        term.resign().await.unwrap();
        epoch
    }))
    .await;
    epochs.sort_unstable();
    assert_eq!(epochs, Vec::from_iter(1..=8));
}

#[tokio::test]
async fn a_deposed_controller_that_has_not_heard_neither_writes_nor_removes_its_successor() {
    for (succeeded, writes) in [(false, true), (true, true), (true, false)] {
        let world = World::new().await;
        let ((locker, proxy), rival) = (world.proxied(QUIET).await, world.locker().await);
        let term = locker.controller(1).unwrap().campaign().await.unwrap();
        proxy.hold_replies();
        assert_eq!(rival.cluster("/").unwrap().force_election().await.unwrap().unwrap().epoch, 1);
        let successor = if succeeded { Some(rival.controller(2).unwrap().campaign().await.unwrap()) } else { None };
        term.check().unwrap();
        proxy.clear();
        let act = async {
            if writes {
                let late = locker.transaction(&term).create("/late", "").commit().await;
                assert_err!(late, Error::ControllerMoved { epoch: 1, .. });
                assert_err!(term.resign().await, Error::Lost { .. });
            } else {
                term.resign().await.unwrap();
            }
        };
        let deliver = async {
            until("the write", async || ops(&proxy).contains(&Op::Multi)).await;
            proxy.release_replies();
        };
        tokio::join!(act, deliver);
        assert_eq!(text(&world, "/late").await, None);
        assert_eq!(text(&world, "/controller").await.is_some(), successor.is_some());
    }
}

#[tokio::test]
async fn a_win_whose_reply_was_lost_is_recognised_by_one_of_two_candidates_in_the_session() {
    for_each_cut(async |world, cut| {
        world.create("/controller_epoch", b"0", Persistent).await;
        let (locker, proxy) = world.proxied(Duration::from_secs(30)).await;
        let trap = proxy.swallow_reply(Op::Multi, cut);
        let controller = locker.controller(1).unwrap();
        let mut both = futures_util::stream::iter([controller.campaign(), controller.campaign()]).buffer_unordered(2);
        let heal = until("the trap", async || trap.sprung()).map(|()| proxy.heal());
        let term = tokio::join!(soon(both.next()), heal).0.unwrap().unwrap();
        assert_eq!((term.epoch(), text(&world, "/controller_epoch").await.unwrap()), (1, "1".into()));
        locker.transaction(&term).create("/data", "").commit().await.unwrap();
        assert!(both.next().now_or_never().is_none());
        catch_up(&locker).await;
        assert!(both.next().now_or_never().is_none());
        drop(term);
        assert_eq!(soon(both.next()).await.unwrap().unwrap().epoch(), 2);
    })
    .await;
}

#[tokio::test]
async fn a_campaign_cancelled_in_doubt_and_a_resignation_that_was_lost_leave_no_node() {
    let world = World::new().await;
    world.create("/controller_epoch", b"0", Persistent).await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let (controller, session) = (locker.controller(1).unwrap(), locker.session_id());
    let trap = proxy.swallow_reply(Op::Multi, Cut::Reset);
    tokio::select! {
        term = controller.campaign() => panic!("{term:?}"),
        () = until("the win", async || trap.sprung() && text(&world, "/controller").await.is_some()) => proxy.heal(),
    }
    until_vacant(&world).await;

    let term = controller.campaign().await.unwrap();
    let trap = proxy.drop_request(Op::Multi, Cut::Reset);
    drop(term);
    until("the trap", async || trap.sprung()).await;
    proxy.heal();
    until_vacant(&world).await;
    assert_eq!(locker.session_id(), session);
    for epoch in 3..20 {
        assert_eq!(controller.try_campaign().await.unwrap().epoch(), epoch);
    }
}

/// A stalled server could still deliver it, and nobody would own the node.
#[tokio::test]
async fn a_bid_that_was_given_up_can_no_longer_land() {
    let world = World::new().await;
    world.create("/controller_epoch", b"7", Persistent).await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let (controller, trap) = (locker.controller(1).unwrap(), proxy.drop_request(Op::Multi, Cut::Reset));
    tokio::select! {
        term = controller.campaign() => panic!("{term:?}"),
        () = until("the trap", async || trap.sprung()) => proxy.heal(),
    }
    let counter = async || world.raw.get_data("/controller_epoch").await.unwrap();
    until("the bid's version to be used up", async || counter().await.1.version > 0).await;
    assert_eq!((counter().await.0, text(&world, "/controller").await), (b"7".into(), None));
    assert_eq!(controller.campaign().await.unwrap().epoch(), 8);
}

#[tokio::test]
async fn resigning_starts_with_the_delete_and_taking_over_takes_two_round_trips() {
    let world = World::new().await;
    let ((old, old_proxy), (new, proxy)) = (world.proxied(QUIET).await, world.proxied(QUIET).await);
    let (term, controller) = (old.controller(1).unwrap().campaign().await.unwrap(), new.controller(2).unwrap());
    let next = tokio::spawn(async move { controller.campaign().await });
    let watches = |proxy: &Proxy| proxy.requests().iter().filter(|sent| sent.watch).count();
    until("both to watch", async || (watches(&old_proxy), watches(&proxy)) == (2, 1)).await;
    // Answered after the watch, so nothing is in flight when the count starts.
    new.children("/").await.unwrap();
    proxy.delay(Duration::from_millis(400));
    [&old_proxy, &proxy].into_iter().for_each(|proxy| proxy.clear());
    term.resign().await.unwrap();
    let _term = soon(next).await.unwrap().unwrap();
    assert_eq!((ops(&old_proxy)[0], proxy.round_trips()), (Op::Multi, 2), "{:?}", proxy.requests());
}

#[tokio::test]
async fn rewriting_the_epoch_ends_the_term_and_its_node_still_goes() {
    let world = World::new().await;
    let controller = world.locker().await.controller(1).unwrap();
    let term = controller.campaign().await.unwrap();
    world.raw.overwrite("/controller_epoch", b"100\n").await;
    assert_eq!(soon(term.lost()).await, LossReason::Superseded);
    assert!(text(&world, "/controller").await.is_some());
    drop(term);
    assert_eq!(soon(controller.campaign()).await.unwrap().epoch(), 101);
}

#[tokio::test]
async fn unreadable_nodes_are_named_and_left_alone() {
    let world = World::new().await;
    let cluster = world.locker().await.cluster("/").unwrap();
    let epochs = ["", "x", "-1", "2147483648", "2147483647"].map(|data| ("/controller_epoch", data));
    let nodes = ["", "[]", r#"{"version":3,"brokerid":1}"#, r#"{"version":2,"brokerid":"1"}"#]
        .map(|data| ("/controller", data));
    for (node, data) in epochs.into_iter().chain(nodes) {
        world.create(node, data.as_bytes(), Persistent).await;
        assert_err!(soon(cluster.controller(1).unwrap().campaign()).await, Error::BadData { path, .. } if path == node);
        if data != "2147483647" {
            assert_err!(cluster.force_election().await, Error::BadData { path, .. } if path == node);
        }
        assert_eq!(text(&world, node).await.unwrap(), data);
        world.delete(node).await;
    }
    world.create("/brokers/ids/seven", b"", Persistent).await;
    assert_err!(cluster.brokers().await, Error::BadData { path, .. } if path == "/brokers/ids/seven");
    assert_err!(cluster.controller(-1), Error::InvalidInput { .. });
    assert_err!(cluster.broker(1, vec![0; 65_537]), Error::InvalidInput { .. });
}

#[tokio::test]
async fn damaged_nodes_give_the_numbers_that_they_spell_or_an_error_that_names_them() {
    let world = World::new().await;
    let cluster = world.locker().await.cluster("/").unwrap();
    let nodes =
        [("/controller", r#"{"version":2,"brokerid":214748364,"timestamp":"1"}"#), ("/controller_epoch", "214748364")];
    for (node, data) in nodes {
        world.create(node, data.as_bytes(), Persistent).await;
    }
    let (mut random, mut read) = (fastrand::Rng::with_seed(9), 0);
    for (node, sound) in nodes {
        for _ in 0..1000 {
            let mut data = sound.as_bytes().to_vec();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..data.len());
                data.splice(
                    at..at + random.usize(..2),
                    random.choice(*b"09-+.e \"\\[{},\0\x1b\xff").filter(|_| random.u8(..4) > 0),
                );
            }
            world.raw.overwrite(node, &data).await;
            let text = String::from_utf8_lossy(&data);
            match cluster.leader().await {
                Ok(info) => {
                    let number =
                        info.map(|info| if node == "/controller" { info.broker_id } else { info.epoch }).unwrap();
                    let mut numbers = text.split(|c: char| !c.is_ascii_digit() && c != '-').flat_map(str::parse::<i64>);
                    assert!(numbers.any(|spelt| spelt == i64::from(number)), "{number} from {text:?}");
                    read += 1;
                }
                Err(error) => {
                    assert!(matches!(&error, Error::BadData { path, .. } if path == node), "{error} from {text:?}");
                    assert!(!error.to_string().contains(char::is_control), "{error:?}");
                }
            }
        }
        world.raw.overwrite(node, sound.as_bytes()).await;
    }
    assert!((100..1900).contains(&read), "{read} of 2000 were readable");
}

#[tokio::test]
async fn an_observer_reports_bad_data_and_carries_on_through_expiry() {
    let world = World::new().await;
    let ((locker, proxy), rival) = (world.proxied(NORMAL).await, world.locker().await);
    world.create("/controller", b"?", Persistent).await;
    let mut controllers = locker.cluster("/").unwrap().observe();
    let unreadable = soon(controllers.next()).await.unwrap();
    assert_err!(unreadable, Error::BadData { .. });
    assert!(sources::source::<serde_json::Error>(&unreadable).is_syntax());
    world.delete("/controller").await;
    assert_eq!(soon(controllers.next()).await, Some(Ok(None)));
    for (id, epoch) in [(5, 1), (4, 2)] {
        let elect = async {
            catch_up(&locker).await;
            if epoch == 2 {
                proxy.expire_sessions().unwrap();
            }
            rival.controller(id).unwrap().campaign().await.unwrap()
        };
        let seen =
            until_item(&mut controllers, |info| info.is_some_and(|info| (info.broker_id, info.epoch) == (id, epoch)));
        tokio::join!(elect, seen).0.resign().await.unwrap();
    }
}

#[tokio::test]
async fn a_restarted_broker_waits_for_its_old_session_and_takes_nothing_of_it() {
    let world = World::new().await;
    let ((old, proxy), new) = (world.proxied(NORMAL).await, world.locker().await);
    let before = old.cluster("/").unwrap().broker(1, "old").unwrap().register().await.unwrap();
    let _term = old.controller(1).unwrap().campaign().await.unwrap();
    proxy.cut(Cut::Reset);
    let (broker, controller) = (new.cluster("/").unwrap().broker(1, "new").unwrap(), new.controller(1).unwrap());
    assert_err!(broker.try_register().await, Error::Busy { path, .. } if path == "/brokers/ids/1");
    let restart = tokio::spawn(async move { tokio::try_join!(broker.register(), controller.campaign()) });
    catch_up(&new).await;
    assert_eq!((restart.is_finished(), text(&world, "/brokers/ids/1").await.unwrap()), (false, "old".into()));
    proxy.expire_sessions().unwrap();
    let (after, term) = soon(restart).await.unwrap().unwrap();
    assert!(after.token() > before.token());
    assert_eq!((term.epoch(), text(&world, "/brokers/ids/1").await.unwrap()), (2, "new".into()));
}

#[tokio::test]
async fn a_broker_registers_again_after_expiry_and_observers_see_it() {
    let world = World::new().await;
    let ((locker, proxy), cluster) = (world.proxied(NORMAL).await, world.locker().await.cluster("/").unwrap());
    let mut rosters = cluster.observe_brokers();
    assert_eq!(soon(rosters.next()).await, Some(Ok(vec![])));
    let other = cluster.broker(10, "").unwrap().register().await.unwrap();
    let broker = locker.cluster("/").unwrap().broker(9, "host:9092").unwrap();
    let serving = tokio::spawn(async move { broker.serve(|_| std::future::pending::<()>()).await });
    until_item(&mut rosters, |brokers| brokers.iter().map(|broker| broker.id).eq([9, 10])).await;
    let first = cluster.brokers().await.unwrap().remove(0);
    proxy.expire_sessions().unwrap();
    until_item(&mut rosters, |brokers| brokers[0].token > first.token && brokers[0].data == b"host:9092").await;
    serving.abort();
    drop(other);
    until_item(&mut rosters, Vec::is_empty).await;
}

#[tokio::test]
async fn threads_have_the_same_cluster() {
    let world = World::new().await;
    let locker = Locker::builder().connect_blocking(&world.connect_string()).unwrap();
    let cluster = locker.cluster("/").unwrap();
    let registration = cluster.broker(1, "").unwrap().register_timeout(DEADLINE).unwrap();
    assert_eq!(cluster.observe_brokers().next().unwrap().unwrap()[0].token, registration.token());
    let term = locker.controller(1).unwrap().try_campaign().unwrap();
    assert_eq!(cluster.observe().next().unwrap().unwrap().unwrap().epoch, term.epoch());
    cluster.force_election().unwrap();
    assert_err!(locker.transaction(&term).create("/late", "").commit(), Error::ControllerMoved { .. });
}
