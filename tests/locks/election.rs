//! The election, and what it has in common with the controller.

use std::future::pending;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use futures_util::{Stream, StreamExt};
use tokio::sync::mpsc;
use zklock::{Dialect, Election, Error, Hold, Locker, LossReason, ParticipantKind, SessionEvent, blocking};
use zklock_testcontainers::Cut;

use crate::support::*;

/// Skips a stream's items until one is as `wanted`.
pub(crate) async fn until_item<T>(
    stream: &mut (impl Stream<Item = Result<T, Error>> + Unpin),
    wanted: impl Fn(&T) -> bool,
) {
    soon(async { while !wanted(&stream.next().await.unwrap().unwrap()) {} }).await;
}

/// Leads for ever in a task, by either recipe, and reports each term.
fn stand(locker: &Locker, as_controller: bool, terms: mpsc::UnboundedSender<Hold>) -> tokio::task::JoinHandle<Error> {
    let (election, controller) = (locker.election("/e").unwrap(), locker.controller(1).unwrap());
    let body = move |hold| {
        terms.send(hold).unwrap();
        pending::<()>()
    };
    tokio::spawn(async move {
        if as_controller { controller.lead(|hold, _| body(hold)).await } else { election.lead(body).await }.unwrap_err()
    })
}

#[tokio::test]
async fn candidates_lead_in_the_order_they_came() {
    let world = World::new().await;
    let named = async |name| world.locker_with(Locker::builder().identity(name)).await.election("/e").unwrap();
    let election = named("a").await;
    assert_eq!(election.leader().await, Ok(None));
    let mut leader = election.try_campaign().await.unwrap();
    assert_err!(election.try_campaign().await, Error::Busy { .. });
    assert_err!(election.campaign_timeout(Duration::from_secs(1)).await, Error::Busy { .. });
    world.queue_of("/e", 1).await;
    let mut waiters = Vec::new();
    for name in ["b", "c"] {
        let election = named(name).await;
        waiters.push((name, world.enqueue("/e", async move { election.campaign().await }).await));
    }
    let listed = election.participants().await.unwrap();
    assert_eq!(
        Vec::from_iter(listed.iter().map(|one| (&*one.identity, one.holds))),
        [("a", true), ("b", false), ("c", false)]
    );
    for (name, waiter) in waiters {
        let token = leader.token();
        leader.unlock().await.unwrap();
        leader = granted(waiter).await;
        assert!(leader.token() > token);
        assert_eq!(election.leader().await.unwrap().unwrap().identity, name);
    }
}

#[tokio::test]
async fn each_mode_has_its_peers_names_and_refuses_the_other() {
    let world = World::new().await;
    let locker = world.locker().await;
    let latch = locker.election("/e").unwrap();
    let selector = latch.clone().selector_mode();
    for (ours, other, kind) in
        [(&latch, &selector, ParticipantKind::Latch), (&selector, &latch, ParticipantKind::Mutex)]
    {
        let guard = ours.campaign().await.unwrap();
        assert_eq!(other.leader().await.unwrap().unwrap().kind, kind);
        assert_err!(soon(other.campaign()).await, Error::WrongRecipe { .. });
        guard.unlock().await.unwrap();
    }
    let kazoo = world.locker_with(Locker::builder().dialect(Dialect::Kazoo)).await;
    assert!(kazoo.election("/e").unwrap().campaign().await.unwrap().node_path().contains("__lock__"));
}

#[tokio::test]
async fn an_observer_follows_across_expiry_and_ends_with_its_locker() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(NORMAL).await;
    let (election, mut leaders) =
        (world.locker().await.election("/e").unwrap(), locker.election("/e").unwrap().observe());
    assert_eq!(soon(leaders.next()).await, Some(Ok(None)));
    for expire in [false, true, false] {
        let (guard, ()) = tokio::join!(
            async {
                if expire {
                    proxy.expire_sessions().unwrap();
                }
                election.campaign().await.unwrap()
            },
            until_item(&mut leaders, Option::is_some)
        );
        assert_eq!(world.queue("/e").await, [guard.node_path()]);
        let resign = async {
            catch_up(&locker).await;
            drop(guard);
        };
        let ((), gone) = tokio::join!(resign, soon(leaders.next()));
        assert_eq!(gone, Some(Ok(None)));
    }
    locker.close().await;
    assert_eq!(soon(leaders.next()).await, None);
}

#[tokio::test]
async fn a_candidate_started_while_the_server_is_down_joins_when_it_returns() {
    join_all([false, true].map(async |as_controller| {
        let world = World::new().await;
        let proxy = world.server.proxy();
        proxy.cut(Cut::Reset);
        let locker = Locker::builder().connect_lazy(&(proxy.connect_string() + &world.root)).unwrap();
        let (report, mut terms) = mpsc::unbounded_channel();
        let candidate = stand(&locker, as_controller, report);
        assert_err!(
            locker.controller(2).unwrap().campaign_timeout(Duration::from_millis(300)).await,
            Error::Unreachable { .. }
        );
        assert!(terms.is_empty());
        proxy.heal();
        soon(terms.recv()).await.unwrap().check().unwrap();
        locker.close().await;
        assert_eq!(soon(candidate).await.unwrap(), Error::Closed);
    }))
    .await;
}

#[tokio::test]
async fn cutting_all_candidates_keeps_the_leader_or_ends_with_exactly_one_new_term() {
    const T: Duration = Duration::from_secs(8);
    let case = async |as_controller, outage| {
        let world = World::new().await;
        let (report, mut terms) = mpsc::unbounded_channel();
        let candidates = join_all([T; 3].map(|timeout| world.proxied(timeout))).await;
        candidates.iter().for_each(|(locker, _)| drop(stand(locker, as_controller, report.clone())));
        let first = soon(terms.recv()).await.unwrap();
        candidates.iter().for_each(|(_, proxy)| proxy.cut(Cut::Silence));
        tokio::time::sleep(outage).await;
        let low = first.valid_for();
        candidates.iter().for_each(|(_, proxy)| proxy.heal());
        let leader = if outage == T / 8 {
            until("a renewal", async || first.check().map(|()| first.valid_for() > low).unwrap()).await;
            first
        } else {
            assert_err!(first.check(), Error::Lost { reason: LossReason::LeaseExpired, .. });
            let next = soon(terms.recv()).await.unwrap();
            assert!(next.token() > first.token());
            next
        };
        join_all(candidates.iter().map(|(locker, _)| catch_up_by(locker, 6))).await;
        assert_eq!((leader.check(), terms.len()), (Ok(()), 0));
    };
    let outages = [T / 8, T * 7 / 10, T * 9 / 8];
    join_all(outages.iter().flat_map(|outage| [case(false, *outage), case(true, *outage)])).await;
}

#[tokio::test]
async fn a_leader_whose_code_is_stuck_still_gets_new_sessions_and_leads_again() {
    join_all([false, true].map(async |as_controller| {
        let world = World::new().await;
        let (locker, proxy) = world.proxied(NORMAL).await;
        let (mut events, threaded) = (locker.events(), zklock::blocking::Locker::from(locker.clone()));
        let ((report, mut terms), (unstick, stuck)) = (mpsc::unbounded_channel(), std::sync::mpsc::channel());
        let leader = tokio::task::spawn_blocking(move || {
            let body = |hold: Hold| report.send(hold).map(|()| stuck.recv().unwrap()).unwrap();
            if as_controller {
                threaded.controller(1)?.lead(|hold, _| body(hold))
            } else {
                threaded.election("/e")?.lead(body)
            }
        });
        let first = soon(terms.recv()).await.unwrap();
        for _ in 0..2 {
            proxy.expire_sessions().unwrap();
            until_event(&mut events, SessionEvent::Expired).await;
            lock(&locker, "/other").await.unlock().await.unwrap();
        }
        assert!(first.check().is_err() && terms.is_empty());
        ["deposed", "leading"].into_iter().for_each(|output| unstick.send(output).unwrap());
        assert!(soon(terms.recv()).await.unwrap().token() > first.token());
        assert_eq!(soon(leader).await.unwrap(), Ok("leading"));
    }))
    .await;
}

#[tokio::test]
async fn campaigning_inside_lead_is_refused_and_returning_resigns() {
    let world = World::new().await;
    let locker = world.locker().await;
    let (election, controller) = (locker.election("/e").unwrap(), locker.controller(1).unwrap());
    assert_err!(election.lead(|_| election.campaign()).await.unwrap(), Error::Deadlock { .. });
    assert_err!(controller.lead(|_, _| controller.campaign()).await.unwrap(), Error::Deadlock { .. });
    assert_eq!((election.leader().await, controller.leader().await), (Ok(None), Ok(None)));
}

#[tokio::test]
async fn after_a_resignation_the_next_leader_needs_no_request() {
    let world = World::new().await;
    let leader = world.locker().await.election("/e").unwrap().campaign().await.unwrap();
    let (locker, proxy) = world.proxied(QUIET).await;
    let election = locker.election("/e").unwrap();
    let next = world.enqueue("/e", async move { election.campaign().await }).await;
    world.until_watched(leader.node_path()).await;
    catch_up(&locker).await;
    proxy.clear();
    drop(leader);
    let _next = granted(next).await;
    assert_eq!((ops(&proxy), proxy.notifications()), (vec![], 1));
}

/// With `--nocapture` it prints the figures of docs/elections.md.
#[tokio::test]
async fn a_successor_takes_over_after_a_resignation_and_after_a_crash() {
    join_all([(false, false), (false, true), (true, false), (true, true)].map(async |(as_controller, crash)| {
        let world = World::new().await;
        let (report, mut terms) = mpsc::unbounded_channel();
        let (locker, proxy) = world.proxied(SHORT).await;
        let leader = stand(&locker, as_controller, report.clone());
        let first = soon(terms.recv()).await.unwrap();
        let successor = world.locker().await;
        stand(&successor, as_controller, report);
        catch_up(&successor).await;
        assert!(terms.is_empty());
        let start = Instant::now();
        if crash {
            proxy.cut(Cut::Reset)
        } else {
            leader.abort()
        }
        let second = soon(terms.recv()).await.unwrap();
        println!("controller: {as_controller}, crash: {crash}, take-over: {:?}", start.elapsed());
        assert!(first.check().is_err() && second.token() > first.token());
    }))
    .await;
}

/// Long enough for a session to survive the loss of its lease on a busy machine, and short enough to wait for.
const GRACE: Duration = Duration::from_secs(14);

/// Has `hold` lose its lease, in a session that survives. Returns a moment before the loss.
async fn lose_the_lease(locker: &Locker, proxy: &Proxy, hold: &Hold) -> Instant {
    proxy.cut(Cut::Reset);
    let before = Instant::now() + hold.valid_for();
    assert_eq!(soon(hold.lost()).await, LossReason::LeaseExpired);
    proxy.heal();
    soon(locker.children("/")).await.unwrap();
    before
}

async fn has_node(world: &World<'_>, hold: &Hold) -> bool {
    world.raw.check_stat(hold.node_path()).await.unwrap().is_some()
}

#[tokio::test]
async fn a_lost_term_gives_its_node_up_after_a_session_timeout_and_a_lost_lock_does_not() {
    join_all([Dialect::Curator, Dialect::Kazoo].map(async |dialect| {
        let world = World::new().await;
        let (locker, proxy) = world.proxied_with(Locker::builder().session_timeout(GRACE).dialect(dialect)).await;
        let (threaded, session) = (blocking::Locker::from(locker.clone()), locker.session_id());
        let (election, mutex) = (|path| locker.election(path).unwrap(), |path| locker.mutex(path).unwrap());
        let (cluster, other) = (locker.cluster("/").unwrap(), threaded.cluster("/other").unwrap());
        let guards = [
            election("/latch").campaign().await,
            election("/selector").selector_mode().try_campaign().await,
            Election::new(mutex("/mutex")).campaign_timeout(DEADLINE).await,
            Election::new(mutex("/cached").cached(QUIET)).campaign().await,
            cluster.controller(1).unwrap().campaign().await.map(Into::into),
            cluster.broker(1, "").unwrap().register().await,
        ]
        .map(Result::unwrap);
        let for_threads = [
            threaded.election("/threaded").unwrap().campaign().unwrap(),
            blocking::Election::new(mutex("/any")).try_campaign().unwrap(),
            other.broker(1, "").unwrap().register_timeout(DEADLINE).unwrap(),
        ];
        let term = other.controller(1).unwrap().try_campaign().unwrap();
        let (report, mut reports) = mpsc::unbounded_channel();
        let neglected = election("/neglected");
        let mut unpolled = Box::pin(neglected.lead(|hold| {
            report.send(hold).unwrap();
            pending::<()>()
        }));
        let in_body = tokio::select! {
            biased;
            _ = &mut unpolled => unreachable!(),
            hold = soon(reports.recv()) => hold.unwrap(),
        };
        let holds = guards.iter().map(|guard| guard.hold()).chain(for_threads.iter().map(|guard| guard.hold()));
        let holds = Vec::from_iter(holds.chain([term.hold(), in_body]));
        let plain = lock(&locker, "/plain").await;

        let before = lose_the_lease(&locker, &proxy, &plain).await;
        join_all(holds.iter().map(async |hold| {
            until(hold.path(), async || !has_node(&world, hold).await).await;
            assert!(before.elapsed() > GRACE * 9 / 10, "{hold:?} had no time to stop");
        }))
        .await;
        catch_up(&locker).await;
        assert!(has_node(&world, &plain).await && locker.session_id() == session);

        let successor = soon(cluster.controller(2).unwrap().campaign()).await.unwrap();
        for guard in guards {
            assert_err!(guard.unlock().await, Error::Lost { reason: LossReason::LeaseExpired, .. });
        }
        assert!(has_node(&world, &successor).await);
    }))
    .await;
}

#[tokio::test]
async fn a_lost_term_stays_while_a_blocking_body_runs() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(GRACE).await;
    let (threaded, (report, mut terms)) = (blocking::Locker::from(locker.clone()), mpsc::unbounded_channel());
    let (stop, stopping) = tokio::sync::watch::channel(false);
    let leaders = [0, 1, 2, 3].map(|recipe| {
        let (threaded, mutex) = (threaded.clone(), locker.mutex("/any").unwrap());
        let (report, mut stopping) = (report.clone(), stopping.clone());
        let mut body = move |hold: Hold| {
            report.send(hold).unwrap();
            drop(pollster::block_on(stopping.wait_for(|stop| *stop)));
        };
        std::thread::spawn(move || match recipe {
            0 => threaded.election("/e")?.lead(body),
            1 => blocking::Election::new(mutex).lead(body),
            2 => threaded.controller(1)?.lead(|hold, _| body(hold)),
            _ => threaded.cluster("/")?.broker(1, "")?.serve(body),
        })
    });
    until("four terms", async || terms.len() == 4).await;
    let holds = [(); 4].map(|()| terms.try_recv().unwrap());
    let kept = locker.election("/kept").unwrap().campaign().await.unwrap();
    lose_the_lease(&locker, &proxy, &kept).await;
    world.queue_of("/kept", 0).await;
    catch_up(&locker).await;
    assert_eq!(join_all(holds.iter().map(|hold| has_node(&world, hold))).await, [true; 4]);

    stop.send(true).unwrap();
    until("the next terms", async || leaders.iter().all(|leader| leader.is_finished())).await;
    assert_eq!((leaders.map(|leader| leader.join().unwrap()), terms.len()), ([const { Ok(()) }; 4], 4));
}

#[tokio::test]
async fn a_term_that_has_gone_does_not_keep_its_locker_open() {
    for lose in [false, true] {
        let world = World::new().await;
        let locker = world.locker_with(Locker::builder().session_timeout(QUIET)).await;
        let (guard, mut events) = (locker.election("/e").unwrap().campaign().await.unwrap(), locker.events());
        if lose {
            world.delete(guard.node_path()).await;
            soon(guard.lost()).await;
        }
        drop((guard, locker));
        until_event(&mut events, SessionEvent::Closed).await;
    }
}
