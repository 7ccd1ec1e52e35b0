//! Groups of shards in virtual time: what each step takes in round trips, and random lives under random faults.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, timeout};
use zklock::sim::{self, Cut, Proxy, ZooKeeper};
use zklock::{Hold, Locker, Shards};

use crate::group::{Member, Record};

const T: Duration = Duration::from_secs(20);
const TICK: Duration = Duration::from_secs(2);
/// So long that the servers' own work is a small part of it, and that a leave takes over 2 s in all.
const ROUND_TRIP: Duration = Duration::from_millis(500);

async fn linked(zk: &ZooKeeper, count: u32) -> (Shards, Proxy) {
    let link = zk.proxy();
    link.delay(ROUND_TRIP);
    (Locker::connect(&link.connect_string()).await.unwrap().shards("/g", count).unwrap(), link)
}

/// In round trips, each time that a shard has had no body since `start`.
fn gaps(record: &Record, start: Instant) -> Vec<f64> {
    let turns = record.turns();
    let pairs = turns.by_shard.values().flat_map(|turns| turns.windows(2)).filter(|pair| pair[1].began > start);
    pairs.map(|pair| (pair[1].began - pair[0].ended.unwrap()).div_duration_f64(ROUND_TRIP)).collect()
}

#[test]
fn a_join_or_a_leave_costs_a_shard_under_two_round_trips_and_a_crash_a_few_after_the_expiry() {
    sim::explore(12, |zk: ZooKeeper| async move {
        let (record, start, mut members) = (Record::default(), Instant::now(), Vec::new());
        for member in 0..4 {
            let (group, link) = linked(&zk, 12).await;
            members.push((record.join(&group, member), link));
            record.until_even(12, &Vec::from_iter(0..=member)).await;
            sleep(T.mul_f64(fastrand::f64())).await;
        }
        // The planner leaves, and the next one crashes.
        members.remove(0).0.leave().await;
        record.until_even(12, &[1, 2, 3]).await;
        let gaps = gaps(&record, start);
        assert!(gaps.len() == 6 + 4 + 3 + 3 && gaps.iter().all(|gap| *gap <= 2.0), "{gaps:?}");

        sleep(T.mul_f64(fastrand::f64())).await;
        let (crash, mut nodes) = (Instant::now(), zk.counts().unwrap().ephemerals);
        members[0].1.cut(Cut::Silence);
        while zk.counts().unwrap().ephemerals >= std::mem::replace(&mut nodes, zk.counts().unwrap().ephemerals) {
            sleep(ROUND_TRIP / 10).await;
        }
        let expiry = Instant::now();
        record.until_even(12, &[2, 3]).await;
        // A follower tells the leader of a heartbeat up to half a tick late.
        let round_trips = expiry.elapsed().div_duration_f64(ROUND_TRIP);
        assert!(
            expiry - crash <= T + TICK * 3 / 2 + ROUND_TRIP && round_trips <= 7.0,
            "{:?}, {round_trips}",
            expiry - crash
        );
        assert_eq!(record.turns().total, 12 + 16 + 4);
    });
}

#[test]
fn a_leave_costs_no_more_round_trips_when_each_answer_takes_two_seconds() {
    const SLOW: Duration = Duration::from_secs(2);
    for slow in ["link", "disk"] {
        sim::explore(20, |zk: ZooKeeper| async move {
            let (record, mut members, mut links) = (Record::default(), Vec::new(), Vec::new());
            for member in 0..3 {
                let (group, link) = linked(&zk, 6).await;
                members.push(record.join(&group, member));
                links.push(link);
                record.until_even(6, &Vec::from_iter(0..=member)).await;
            }
            match slow {
                "link" => links.iter().for_each(|link| link.delay(SLOW)),
                // A write can find the disk busy with another, and then takes two syncs.
                _ => zk.slow_disk((SLOW - ROUND_TRIP) / 2).unwrap(),
            }
            // In half the runs, no answer has been slow yet.
            sleep(T.mul_f64(2.0 * fastrand::f64()) * fastrand::u32(..2)).await;
            // Another member leaves, and then the planner.
            let start = Instant::now();
            members.remove(1).leave().await;
            record.until_even(6, &[0, 2]).await;
            members.remove(0).leave().await;
            record.until_even(6, &[2]).await;
            let (gaps, most) = (gaps(&record, start), (SLOW * 2).div_duration_f64(ROUND_TRIP));
            assert!(gaps.len() == 2 + 3 && gaps.iter().all(|gap| *gap <= most), "{slow}: {gaps:?}");
        });
    }
}

#[test]
fn members_that_start_together_get_one_plan_and_an_idle_group_sends_only_heartbeats() {
    sim::explore(2, |zk: ZooKeeper| async move {
        let record = Record::default();
        let groups = join_all((0..4).map(|_| linked(&zk, 120))).await;
        let mut members = Vec::new();
        for (member, (group, _)) in groups[..2].iter().enumerate() {
            members.push(record.join(group, member));
            sleep(Duration::from_millis(100)).await;
        }
        record.until_even(120, &[0, 1]).await;
        assert_eq!(record.turns().total, 120);
        // Each hands over more shards than a locker keeps idle locker nodes.
        members.extend([2, 3].map(|member| record.join(&groups[member].0, member)));
        record.until_even(120, &[0, 1, 2, 3]).await;
        assert_eq!(record.turns().total, 180);

        let link = zk.proxy();
        link.delay(ROUND_TRIP);
        let _plain = Locker::connect(&link.connect_string()).await.unwrap().mutex("/a").unwrap().lock().await.unwrap();
        sleep(T).await;
        zk.with_model(|model| model.uplinks.iter_mut().for_each(|uplink| uplink.requests = 0));
        sleep(T * 10).await;
        let requests = zk.with_model(|model| Vec::from_iter(model.uplinks.iter().map(|uplink| uplink.requests)));
        let of_a_plain_holder = *requests.last().unwrap();
        assert!(of_a_plain_holder > 0 && requests.iter().all(|sent| *sent <= of_a_plain_holder + 4), "{requests:?}");
    });
}

#[test]
fn a_body_that_ignores_the_request_is_dropped_after_its_grace_and_the_last_member_does_not_wait() {
    sim::explore(2, |zk: ZooKeeper| async move {
        for (grace, expected) in [(None, T), (Some(Duration::from_secs(3)), Duration::from_secs(3))] {
            let (record, (group, _link)) = (Record::default(), linked(&zk, 1).await);
            let member =
                record.join_with(&grace.map_or(group.clone(), |grace| group.with_grace(grace)), 0, |_, _| pending());
            record.until_even(1, &[0]).await;
            let (hold, start) = (record.turns().by_shard[&0][0].hold.clone(), Instant::now());
            let (_, asked) = tokio::join!(biased; member.leave(), async {
                hold.revoked().await;
                Instant::now()
            });
            let took = record.turns().by_shard[&0][0].ended.unwrap() - asked;
            assert!(
                asked - start < ROUND_TRIP * 6 && took.abs_diff(expected) < ROUND_TRIP,
                "{:?}, {took:?}",
                asked - start
            );
        }
    });
}

#[test]
fn a_member_that_leaves_waits_three_seconds_for_a_server_and_two_for_a_planner_or_a_successor() {
    sim::explore(3, |zk: ZooKeeper| async move {
        for (lacks, wait) in [("a server", 3.0), ("a planner", 2.0), ("a successor", 2.0)] {
            let (record, links, path) = (Record::default(), [zk.proxy(), zk.proxy()], format!("/{lacks}"));
            let mut members = Vec::new();
            for (member, link) in links.iter().enumerate() {
                let locker = Locker::connect(&link.connect_string()).await.unwrap();
                members.push(record.join(&locker.shards(&path, 2).unwrap(), member));
                record.until_even(2, &Vec::from_iter(0..=member)).await;
            }
            // Answers that were slow a moment ago change nothing.
            links.iter().for_each(|link| link.delay(T / 9));
            sleep(T / 4).await;
            links.iter().for_each(|link| link.delay(Duration::ZERO));
            sleep(T / 4).await;
            // The first member is the planner.
            let (leaver, cut) = (usize::from(lacks == "a planner"), usize::from(lacks == "a successor"));
            links[cut].cut(Cut::Silence);
            let (start, leaving) = (Instant::now(), tokio::spawn(members.remove(leaver).leave()));
            record.until(|turns| !turns.running.contains_key(&leaver)).await;
            assert!((wait..wait + 0.2).contains(&start.elapsed().as_secs_f64()), "{lacks}: {:?}", start.elapsed());
            leaving.await.unwrap();
            assert!(start.elapsed().as_secs_f64() < wait + 1.2, "{lacks}: {:?}", start.elapsed());
        }
    });
}

#[test]
fn a_leaver_whose_slow_servers_fall_silent_still_flushes_under_its_hold() {
    sim::explore(10, |zk: ZooKeeper| async move {
        let (record, (group, link), (other, other_link)) =
            (Record::default(), linked(&zk, 2).await, linked(&zk, 2).await);
        let _planner = record.join(&other, 0);
        record.until_even(2, &[0]).await;
        let flushed = Arc::new(AtomicBool::new(false));
        let flag = flushed.clone();
        let leaver = record.join_with(&group, 1, move |_, hold| {
            let flushed = flag.clone();
            async move {
                hold.revoked().await;
                sleep(T / 11).await;
                flushed.store(hold.check().is_ok(), SeqCst);
            }
        });
        record.until_even(2, &[0, 1]).await;
        link.delay(T / 10);
        sleep(T.mul_f64(fastrand::f64())).await;
        other_link.cut(Cut::Silence);
        let leaving = tokio::spawn(leaver.leave());
        // The removal of its presence is answered, and then nothing more.
        sleep(T * 2 / 9).await;
        link.cut(Cut::Silence);
        leaving.await.unwrap();
        assert!(flushed.load(SeqCst));
    });
}

#[test]
fn a_large_group_is_read_for_as_long_as_its_slow_servers_answer() {
    sim::explore(1, |zk: ZooKeeper| async move {
        let (record, locker) = (Record::default(), Locker::connect(&zk.connect_string()).await.unwrap());
        let _member = record.join(&locker.shards("/g", 2000).unwrap(), 0);
        record.until_even(2000, &[0]).await;
        let (group, link) = linked(&zk, 2000).await;
        link.delay(T / 9);
        assert_eq!(group.owners().await.unwrap().into_iter().flatten().count(), 2000);
        link.cut(Cut::Silence);
        assert!(matches!(timeout(T, group.owners()).await, Ok(Err(zklock::Error::Unreachable { .. }))));
    });
}

#[test]
fn a_body_that_keeps_failing_starts_ever_more_rarely_and_one_that_an_operator_revokes_at_once() {
    sim::explore(2, |zk: ZooKeeper| async move {
        let (record, locker) = (Record::default(), Locker::connect(&zk.connect_string()).await.unwrap());
        let _member = record.join_with(&locker.shards("/g", 3).unwrap(), 0, |shard, hold| async move {
            match shard {
                0 => {}
                1 => std::panic::resume_unwind(Box::new(())),
                _ => hold.revoked().await,
            }
        });
        sleep(Duration::from_secs(600)).await;
        let turns = [0, 1, 2].map(|shard| record.turns().by_shard[&shard].len());
        assert!(turns[..2].iter().all(|count| (30..70).contains(count)) && turns[2] == 1, "{turns:?}");

        locker.revoke(&locker.participants("/g/shards/2").await.unwrap()[0]).await.unwrap();
        record.until(|turns| turns.by_shard[&2].len() == 2).await;
        let [first, second] = record.turns().by_shard[&2].clone().try_into().unwrap();
        assert!(second.began - first.ended.unwrap() < Duration::from_millis(150));
    });
}

/// A member whose task can be kept from running, as by a body that blocks its runtime.
struct Stallable {
    number: usize,
    member: Member,
    stalled: watch::Sender<bool>,
    link: Proxy,
    /// Whether its link is cut for good.
    has_crashed: bool,
}

impl Stallable {
    /// Its bodies misbehave at random until `healed` is set.
    fn start(zk: &ZooKeeper, record: &Record, number: usize, count: u32, healed: &Arc<AtomicBool>) -> Self {
        let (link, record, healed) = (zk.proxy(), record.clone(), healed.clone());
        let ((stop, stopped), (stalled, mut stalls)) = (oneshot::channel(), watch::channel(false));
        let group = Locker::builder().connect_lazy(&link.connect_string()).unwrap().shards("/g", count).unwrap();
        let body = move |shard, hold: Hold| {
            let (turn, healed) = (record.begin(number, shard, &hold), healed.clone());
            async move {
                let (_turn, a_while) = (turn, sleep(T.mul_f64(fastrand::f64())));
                match if healed.load(SeqCst) { 0 } else { fastrand::u8(..8) } {
                    1 => pending().await,
                    2 => a_while.await,
                    3 => {
                        a_while.await;
                        std::panic::resume_unwind(Box::new(()))
                    }
                    _ => hold.revoked().await,
                }
            }
        };
        let task = tokio::spawn(async move {
            let mut serving = pin!(group.serve_until(stopped, body));
            loop {
                stalls.wait_for(|stalled| !stalled).await.map(drop).unwrap_or_default();
                let seen = stalls.clone();
                let unless_stalled = poll_fn(|context| match *seen.borrow() {
                    true => std::task::Poll::Ready(None),
                    false => serving.as_mut().poll(context).map(Some),
                });
                if let Some(outcome) = unless_stalled.await {
                    return outcome;
                }
            }
        });
        Self { number, member: Member { stop, task }, stalled, link, has_crashed: false }
    }
}

#[test]
fn a_stalled_planner_still_plans_and_a_stalled_newcomer_interrupts_nothing() {
    sim::explore(3, |zk: ZooKeeper| async move {
        let (record, healed) = (Record::default(), Arc::new(AtomicBool::new(true)));
        let mut members = Vec::new();
        for number in 0..3 {
            members.push(Stallable::start(&zk, &record, number, 6, &healed));
            record.until_even(6, &Vec::from_iter(0..=number)).await;
        }
        members[0].stalled.send_replace(true);
        members[1].link.cut(Cut::Reset);
        record.until(|turns| turns.running.get(&2) == Some(&3)).await;
        members[0].stalled.send_replace(false);
        record.until_even(6, &[0, 2]).await;

        let (before, nodes) = (record.turns().total, zk.counts().unwrap().ephemerals);
        let newcomer = Stallable::start(&zk, &record, 3, 6, &healed);
        while zk.counts().unwrap().ephemerals < nodes + 2 {
            sleep(Duration::from_millis(10)).await;
        }
        newcomer.stalled.send_replace(true);
        sleep(T * 3).await;
        assert_eq!(record.turns().total, before);
        assert_eq!(record.turns().running.values().sum::<usize>(), 6);
        newcomer.stalled.send_replace(false);
        record.until_even(6, &[0, 2, 3]).await;
    });
}

#[test]
fn whatever_members_and_servers_do_no_shard_has_two_holders_and_all_are_served_in_the_end() {
    let seeds = std::env::var("ZKLOCK_SIM_RUNS").map_or(30, |runs| runs.parse().unwrap());
    sim::explore(seeds, |zk: ZooKeeper| async move {
        let (record, healed, count) = (Record::default(), Arc::new(AtomicBool::new(false)), fastrand::u32(1..=10));
        let (mut members, mut leavers) = (Vec::<Stallable>::new(), Vec::new());
        zk.start_faults();
        for number in 0..16 {
            let index = fastrand::usize(..members.len().max(1));
            match fastrand::u8(..8) {
                _ if members.len() < 2 => members.push(Stallable::start(&zk, &record, number, count, &healed)),
                0..3 => members.push(Stallable::start(&zk, &record, number, count, &healed)),
                3 => {
                    let Stallable { member, stalled, link, .. } = members.remove(index);
                    stalled.send_replace(false);
                    leavers.push((tokio::spawn(member.leave()), link));
                }
                4 => members.remove(index).member.task.abort(),
                5 => {
                    members[index].link.cut(Cut::ALL[fastrand::usize(..3)]);
                    members[index].has_crashed = true;
                }
                _ => members[index].stalled.send_modify(|stalled| *stalled = !*stalled),
            }
            sleep(T.mul_f64(fastrand::f64().powi(4))).await;
        }

        zk.stop_faults();
        healed.store(true, SeqCst);
        members.push(Stallable::start(&zk, &record, 16, count, &healed));
        for member in &members {
            member.stalled.send_replace(false);
            member.has_crashed.then(|| member.link.cut(Cut::Silence));
        }
        sleep(T * 5).await;
        let alive = Vec::from_iter(members.iter().filter(|member| !member.has_crashed).map(|member| member.number));
        timeout(T, record.until_even(count as usize, &alive)).await.expect("the group has not settled");
        let turns = record.turns().total;
        sleep(T * 2).await;
        assert_eq!(record.turns().total, turns);
        assert!(record.turns().by_shard.values().all(|turns| turns.last().unwrap().hold.check().is_ok()));

        assert!(leavers.iter().all(|(leaver, _)| leaver.is_finished()));
        let (_links, ends): (Vec<_>, Vec<_>) = members.into_iter().map(|one| (one.link, one.member.leave())).unzip();
        timeout(T * 2, join_all(ends)).await.expect("a member has not left");
        sleep(T).await;
        assert_eq!((zk.counts().unwrap().ephemerals, zk.counts().unwrap().watches), (0, 0));
    });
}
