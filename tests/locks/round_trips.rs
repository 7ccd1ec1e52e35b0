//! What each step costs, counted at a proxy.

use std::time::Duration;

use zklock::{Locker, Owner};
use zklock_testcontainers::Op;

use crate::support::*;

/// Long enough that no reply overtakes a request which was sent together with the one before it.
const DELAY: Duration = Duration::from_millis(400);

/// A locker that has used the lock at `/a` before, behind a slow proxy with nothing recorded.
async fn slow(world: &World<'_>) -> (Locker, Proxy) {
    let (locker, proxy) = world.proxied(QUIET).await;
    use_once(&locker, ["/a"]).await;
    proxy.delay(DELAY);
    proxy.clear();
    (locker, proxy)
}

/// Behind a slow proxy, the first round trip also outlasts the time after which a holder watches its node.
async fn until_quiet(locker: &Locker, proxy: &Proxy) {
    catch_up(locker).await;
    proxy.clear();
}

#[tokio::test]
async fn a_free_lock_takes_one_round_trip_and_the_cycle_two() {
    let world = World::new().await;
    let (locker, proxy) = slow(&world).await;
    let guard = lock(&locker, "/a").await;
    assert_eq!(proxy.round_trips(), 1);
    guard.unlock().await.unwrap();
    assert_eq!(proxy.round_trips(), 2);
    let without_own_watch: Vec<_> = ops(&proxy).into_iter().filter(|op| *op != Op::GetData).collect();
    assert_eq!(without_own_watch[..3], [Op::Create, Op::GetChildren, Op::Delete]);
}

/// Whether each of this process's connections to `server` has `TCP_NODELAY`.
#[cfg(target_os = "linux")]
fn send_at_once(server: &str) -> Vec<bool> {
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let option = |entry: std::fs::DirEntry| {
        // SAFETY: Another test may close it meanwhile, which only makes these two queries fail.
        let descriptor = unsafe { std::os::fd::BorrowedFd::borrow_raw(entry.file_name().to_str()?.parse().ok()?) };
        let socket = socket2::SockRef::from(&descriptor);
        socket.peer_addr().ok()?.as_socket().filter(|peer| peer.to_string() == server)?;
        socket.tcp_nodelay().ok()
    };
    descriptors.filter_map(option).collect()
}

/// A proxy acknowledges each packet at once, so it cannot show what Nagle's algorithm costs on a network.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn no_connection_holds_a_request_back_and_other_sockets_are_left_alone() {
    // A locker gives up on finding its socket if the other tests' lockers keep it waiting, so this has its own process.
    let Some(server) = child::rerun_input() else {
        let server = World::new().await.server.addr().to_string();
        let output = child::rerun(std::thread::current().name().unwrap(), &server).output().unwrap();
        return assert!(output.status.success(), "{output:?}");
    };
    let proxy = zklock_testcontainers::Proxy::start(server.parse().unwrap()).unwrap();
    let by_name = proxy.connect_string().replace("127.0.0.1", "localhost");
    let _declined = Locker::builder().tcp_nodelay(false).connect(&by_name).await.unwrap();
    let bystander = std::net::TcpStream::connect(proxy.connect_string()).unwrap();
    assert_eq!(send_at_once(&proxy.connect_string()), [false, false]);
    let lockers = futures_util::future::try_join_all([(); 4].map(|()| Locker::connect(&by_name))).await.unwrap();
    let quick = || send_at_once(&proxy.connect_string()).into_iter().filter(|on| *on).count();
    assert_eq!((quick(), bystander.nodelay().unwrap()), (4, false));

    let events: Vec<_> = lockers.iter().map(Locker::events).collect();
    proxy.cut(zklock_testcontainers::Cut::Reset);
    proxy.heal();
    for mut events in events {
        until_event(&mut events, zklock::SessionEvent::Reconnected).await;
    }
    assert!(quick() > 0);
}

#[tokio::test]
async fn reentry_sends_nothing() {
    let world = World::new().await;
    let (locker, proxy) = slow(&world).await;
    let (mutex, owner) = (locker.reentrant_mutex("/a").unwrap(), Owner::new());
    let outer = mutex.lock(&owner).await.unwrap();
    until_quiet(&locker, &proxy).await;
    mutex.lock(&owner).await.unwrap().unlock().await.unwrap();
    catch_up(&locker).await;
    assert_eq!(ops_but_barriers(&proxy), []);
    drop(outer);

    let nested = mutex.with_lock(|_| async {
        until_quiet(&locker, &proxy).await;
        mutex.with_lock(|_| catch_up(&locker)).await.unwrap();
        until_sent(&locker, &proxy).await;
        ops_but_barriers(&proxy)
    });
    assert_eq!(nested.await.unwrap(), []);
}

#[tokio::test]
async fn neighbours_in_one_session_hand_over_with_no_reply() {
    let world = World::new().await;
    let (locker, proxy) = slow(&world).await;
    let mut holder = lock(&locker, "/a").await;
    let waiters =
        [world.waiter(&locker, "/a").await, world.waiter(&locker, "/a").await, world.waiter(&locker, "/a").await];
    until_quiet(&locker, &proxy).await;
    proxy.hold_replies();
    for waiter in waiters {
        let before = holder.hold();
        drop(holder);
        holder = granted(waiter).await;
        assert!(before.check().is_err() && holder.token() > before.token());
    }
    assert_eq!(proxy.round_trips(), 0);
}

#[tokio::test]
async fn another_sessions_node_between_two_of_ours_is_not_skipped() {
    let world = World::new().await;
    let (ours, theirs) = (world.locker().await, world.locker().await);
    let holder = lock(&ours, "/a").await;
    let (between, last) = (world.waiter(&theirs, "/a").await, world.waiter(&ours, "/a").await);
    drop(holder);
    let between = granted(between).await;
    catch_up(&ours).await;
    assert!(!last.is_finished());
    drop(between);
    granted(last).await.check().unwrap();
}

#[tokio::test]
async fn consecutive_numbers_under_a_recreated_parent_are_not_neighbours() {
    let world = World::new().await;
    let (ours, proxy) = world.proxied(QUIET).await;
    let first = lock(&ours, "/a").await;
    proxy.hold_replies();
    world.delete(first.node_path()).await;
    world.delete("/a").await;
    let rival = lock(&world.locker().await, "/a").await;
    let second = world.waiter(&ours, "/a").await;
    assert!(first.node_path().ends_with("00") && world.queue("/a").await[1].ends_with("01"));
    drop(first);
    proxy.release_replies();
    catch_up(&ours).await;
    assert!(!second.is_finished());
    drop(rival);
    granted(second).await.check().unwrap();
}

#[tokio::test]
async fn the_next_in_line_needs_no_read_when_the_holder_goes() {
    let world = World::new().await;
    let (locker, proxy) = slow(&world).await;
    let first = lock(&world.locker().await, "/a").await;
    let second = world.waiter(&world.locker().await, "/a").await;
    let third = world.waiter(&locker, "/a").await;
    until_quiet(&locker, &proxy).await;
    drop(first);
    let second = granted(second).await;
    until_quiet(&locker, &proxy).await;
    drop(second);
    let _third = granted(third).await;
    assert_eq!((ops(&proxy), proxy.round_trips()), (vec![], 0));
}

#[tokio::test]
async fn a_long_queue_is_not_listed_again_in_whatever_order_its_nodes_go() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(QUIET).await;
    let stem = format!("/a/_c_{}-lock-", "0".repeat(32));
    let mut groups = Vec::new();
    for order in [[0, 1, 2, 3], [3, 2, 1, 0], [2, 0, 3, 1], [1, 2, 3, 0]] {
        let mut rivals = Vec::new();
        for _ in order {
            rivals.push(world.create(&stem, b"", zookeeper_client::CreateMode::EphemeralSequential).await);
        }
        groups.push((order.map(|index| rivals[index].clone()), world.waiter(&locker, "/a").await));
    }
    until_quiet(&locker, &proxy).await;
    for (rivals, waiter) in groups {
        for rival in rivals {
            catch_up(&locker).await;
            assert!(!waiter.is_finished(), "granted before {rival}");
            world.delete(&rival).await;
        }
        granted(waiter).await.unlock().await.unwrap();
    }
    assert!(!ops(&proxy).contains(&Op::GetChildren), "{:?}", ops(&proxy));
}

#[tokio::test]
async fn a_waiter_watches_the_next_lower_node_and_does_not_poll() {
    let world = World::new().await;
    let holder = lock(&world.locker().await, "/a").await;
    let (locker, proxy) = world.proxied(SHORT).await;
    let _waiter = world.waiter(&locker, "/a").await;
    let lower = Some(world.root.clone() + holder.node_path());
    let watched =
        async || proxy.requests().iter().any(|sent| sent.op == Op::Exists && sent.watch && sent.path == lower);
    until("a watch on the holder", watched).await;
    // One read shows that the server will not withhold the event.
    let reads =
        || Vec::from_iter(proxy.requests().into_iter().filter(|sent| sent.op == Op::GetData && sent.path == lower));
    until("a read of the holder", async || !reads().is_empty()).await;
    assert!(matches!(&reads()[..], [read] if !read.watch));
    proxy.clear();
    until("four heartbeats", async || ops(&proxy).len() >= 4).await;
    assert!(ops(&proxy).iter().all(|op| matches!(op, Op::Multi | Op::SetWatches)), "{:?}", proxy.requests());
}

#[tokio::test]
async fn a_release_wakes_two_waiters_however_many_there_are() {
    let world = World::new().await;
    let holder = lock(&world.locker().await, "/a").await;
    let (mut waiters, mut lockers, mut proxies) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..8 {
        let (locker, proxy) = world.proxied(QUIET).await;
        waiters.push(world.waiter(&locker, "/a").await);
        let watches = waiters.len().min(2) + 1;
        until("its watches", async || proxy.requests().iter().filter(|sent| sent.watch).count() == watches).await;
        lockers.push(locker);
        proxies.push(proxy);
    }
    futures_util::future::join_all(lockers.iter().map(catch_up)).await;
    proxies.iter().for_each(|proxy| proxy.clear());
    drop(holder);
    let _next = granted(waiters.remove(0)).await;
    until("the look-ahead", async || proxies[1].notifications() > 0).await;
    futures_util::future::join_all(lockers.iter().map(catch_up)).await;
    assert_eq!(proxies.iter().map(|proxy| proxy.notifications()).collect::<Vec<_>>(), [1, 1, 0, 0, 0, 0, 0, 0]);
}

#[tokio::test]
async fn an_idle_session_writes_nothing_and_its_first_lock_needs_no_heartbeat() {
    let world = World::new().await;
    let (locker, proxy) = world.proxied(SHORT).await;
    lock(&locker, "/a").await.unlock().await.unwrap();
    proxy.clear();
    tokio::time::sleep(SHORT).await;
    let _guard = lock(&locker, "/a").await;
    assert!(!ops(&proxy).contains(&Op::Multi), "{:?}", ops(&proxy));
}
