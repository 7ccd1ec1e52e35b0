use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use zklock_testcontainers::{Cut, Op, Proxy, Request};
use zookeeper_client::{Client, SessionState};

use crate::support::*;

const FRAME: [u8; 5] = [0, 0, 0, 1, 7];

/// A proxy in front of a bare socket, with both ends of one connection.
async fn bare() -> (Proxy, TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy = Proxy::start(listener.local_addr().unwrap()).unwrap();
    let client = TcpStream::connect(proxy.addr()).await.unwrap();
    let (server, _) = listener.accept().await.unwrap();
    (proxy, client, server)
}

async fn rest(stream: &mut TcpStream) -> Result<Vec<u8>, ErrorKind> {
    let mut bytes = Vec::new();
    let read = tokio::time::timeout(PATIENCE, stream.read_to_end(&mut bytes)).await;
    read.unwrap().map(|_| bytes).map_err(|error| error.kind())
}

#[tokio::test]
async fn close_and_reset_differ_for_live_and_new_connections() {
    for (cut, seen) in [(Cut::Close, Ok(vec![])), (Cut::Reset, Err(ErrorKind::ConnectionReset))] {
        let (proxy, mut client, mut server) = bare().await;
        proxy.cut(cut);
        assert_eq!(rest(&mut client).await, seen);
        assert_eq!(rest(&mut server).await, Ok(vec![]));
        let late = match TcpStream::connect(proxy.addr()).await {
            Ok(mut late) => rest(&mut late).await,
            Err(error) => Err(error.kind()),
        };
        assert_eq!(late, seen);
    }
}

#[tokio::test]
async fn a_cut_strikes_even_if_healed_at_once() {
    let (proxy, mut client, _server) = bare().await;
    proxy.cut(Cut::Close);
    proxy.heal();
    assert_eq!(rest(&mut client).await, Ok(vec![]));
}

#[tokio::test]
async fn silence_holds_bytes_and_the_end_of_stream_until_healed() {
    let (proxy, mut client, mut server) = bare().await;
    proxy.cut(Cut::Silence);
    client.write_all(&FRAME).await.unwrap();
    assert!(stays_pending(server.read_u8()).await);
    proxy.heal();
    server.read_exact(&mut [0; FRAME.len()]).await.unwrap();

    proxy.cut(Cut::Silence);
    server.write_all(&FRAME).await.unwrap();
    drop(server);
    let mut late = TcpStream::connect(proxy.addr()).await.unwrap();
    assert!(stays_pending(client.read_u8()).await);
    assert!(stays_pending(late.read_u8()).await);
    proxy.heal();
    assert_eq!(rest(&mut client).await, Ok(FRAME.into()));
}

#[tokio::test]
async fn the_server_learns_only_on_healing_that_a_silenced_client_left() {
    let (proxy, client, mut server) = bare().await;
    proxy.cut(Cut::Silence);
    drop(client);
    assert!(stays_pending(server.read_u8()).await);
    proxy.heal();
    assert_eq!(rest(&mut server).await, Ok(vec![]));
}

#[tokio::test]
async fn malformed_frames_pass_unchanged_and_an_absurd_length_ends_the_link() {
    let (proxy, mut client, mut server) = bare().await;
    proxy.delay(Duration::MAX);
    proxy.delay(Duration::ZERO);
    let mut random = fastrand::Rng::with_seed(1);
    let mut bytes = Vec::new();
    for _ in 0..2000 {
        let len = random.u8(..40);
        bytes.extend([0, 0, 0, len]);
        bytes.extend((0..len).map(|_| [0, 0, 0, 0, 1, 3, 14, 255][random.usize(..8)]));
    }
    for (from, to) in [(0, 1), (1, 0)] {
        let ends = [&mut client, &mut server];
        ends[from].write_all(&[&bytes[..], &[255; 4]].concat()).await.unwrap();
        assert_eq!(rest(ends[to]).await.unwrap(), bytes);
    }
}

#[tokio::test]
async fn traps_lose_a_reply_or_a_request() {
    let direct = connect(shared().addr()).await;
    for cut in Cut::ALL {
        for reaches_server in [true, false] {
            let (proxy, client) = proxied().await;
            let path = format!("/trap-{cut:?}-{reaches_server}");
            let trap = match reaches_server {
                true => proxy.swallow_reply(Op::Create, cut),
                false => proxy.drop_request(Op::Create, cut),
            };
            assert!(!exists(&client, &path).await);
            assert!(trap.wait(Duration::ZERO).is_err());
            let create = client.create(&path, b"", &EPHEMERAL);
            eventually("the trap", async || trap.sprung()).await;
            trap.wait(Duration::MAX).unwrap();
            assert_eq!(exists(&direct, &path).await, reaches_server);
            proxy.heal();
            assert!(create.await.is_err());
            assert_eq!(exists(&client, &path).await, reaches_server);
            assert_eq!(proxy.sessions(), [client.session_id().0]);
        }
    }
}

#[tokio::test]
async fn held_replies_come_on_release() {
    let (proxy, client) = proxied().await;
    let direct = connect(shared().addr()).await;
    proxy.hold_replies();
    let mut create = Box::pin(client.create("/held", b"", &EPHEMERAL));
    eventually("the node", async || exists(&direct, "/held").await).await;
    assert!(stays_pending(&mut create).await);
    proxy.release_replies();
    create.await.unwrap();
}

#[tokio::test]
async fn records_requests_and_notifications() {
    let (proxy, client) = proxied().await;
    let (_, watch) = client.check_and_watch_stat("/seen").await.unwrap();
    client.create("/seen", b"", &EPHEMERAL).await.unwrap();
    watch.changed().await;
    let mut multi = client.new_multi_writer();
    multi.add_check_version("/seen", 0).unwrap();
    multi.commit().await.unwrap();
    let mut requests = proxy.requests();
    requests.retain(|request| request.op != Op::Ping);
    let expected = [(Op::Exists, true), (Op::Create, false), (Op::Multi, false)];
    let path = || Some("/seen".into());
    assert_eq!(requests, expected.map(|(op, watch)| Request { op, path: path(), watch }));
    assert_eq!((proxy.notifications(), proxy.round_trips()), (1, 3));

    proxy.record(false);
    proxy.clear();
    client.sync("/").await.unwrap();
    assert_eq!(proxy.requests(), []);
    assert_eq!((proxy.notifications(), proxy.round_trips()), (0, 0));
}

#[tokio::test]
async fn pipelined_requests_share_a_round_and_a_delay() {
    let (proxy, client) = proxied().await;
    let delay = Duration::from_millis(200);
    proxy.delay(delay);
    proxy.hold_replies();
    // One after the other, these would outlast the session.
    let reads: Vec<_> = (0..1000).map(|_| client.check_stat("/")).collect();
    eventually("all requests", async || proxy.requests().len() >= 1000).await;
    proxy.release_replies();
    for read in reads {
        read.await.unwrap();
    }
    assert_eq!(proxy.round_trips(), 1);
    let start = Instant::now();
    client.sync("/").await.unwrap();
    assert!(start.elapsed() >= delay);
    assert_eq!(proxy.round_trips(), 2);
}

#[tokio::test]
async fn carries_large_frames_and_deep_pipelines() {
    let (proxy, client) = proxied().await;
    let data = vec![9; 1_000_000];
    client.create("/large", &data, &EPHEMERAL).await.unwrap();
    assert_eq!(client.get_data("/large").await.unwrap().0, data);
    let reads: Vec<_> = (0..30_000).map(|_| client.check_stat("/")).collect();
    for read in reads {
        read.await.unwrap();
    }
    assert!(proxy.requests().len() >= 30_002);
}

#[tokio::test(flavor = "multi_thread")]
async fn expires_sessions_with_or_without_a_cut() {
    let direct = connect(shared().addr()).await;
    for cut in Cut::ALL.map(Some).into_iter().chain([None; 10]) {
        let (proxy, client) = proxied().await;
        let _second = connect(proxy.addr()).await;
        client.create("/expiring", b"", &EPHEMERAL).await.unwrap();
        cut.inspect(|cut| proxy.cut(*cut));
        proxy.expire_sessions().unwrap();
        assert!(!exists(&direct, "/expiring").await);
        proxy.heal();
        eventually("expiry", async || client.state() == SessionState::Expired).await;
        assert_eq!(proxy.sessions().len(), 2);
    }
}

#[tokio::test]
async fn redirects_new_connections_only() {
    let (proxy, mut client, mut server) = bare().await;
    proxy.redirect(shared().addr());
    assert!(exists(&connect(proxy.addr()).await, "/").await);
    client.write_all(&FRAME).await.unwrap();
    server.read_exact(&mut [0; FRAME.len()]).await.unwrap();
    drop(proxy);
    assert_eq!(rest(&mut client).await, Ok(vec![]));
}

#[tokio::test]
async fn counts_connections_also_during_a_cut() {
    let (proxy, _client) = proxied().await;
    assert_eq!(proxy.connections(), 1);
    let proxy = shared().proxy().unwrap();
    for cut in Cut::ALL {
        proxy.cut(cut);
        let _attempt = TcpStream::connect(proxy.addr()).await;
        eventually("the count", async || proxy.connections() == 1).await;
        proxy.clear();
        assert_eq!(proxy.connections(), 0);
    }
}

#[tokio::test]
async fn records_the_xid_of_each_request() {
    let (proxy, client) = proxied().await;
    client.sync("/").await.unwrap();
    client.check_stat("/").await.unwrap();
    let seen = proxy.requests_with_xids().into_iter().map(|(xid, request)| (xid, request.op));
    assert_eq!(seen.filter(|(_, op)| *op != Op::Ping).collect::<Vec<_>>(), [(1, Op::Sync), (2, Op::Exists)]);
}

#[tokio::test]
async fn records_a_listing_of_ephemerals_with_its_prefix() {
    let (proxy, client) = proxied().await;
    client.list_ephemerals("/mine").await.unwrap();
    let listing = Request { op: Op::GetEphemerals, path: Some("/mine".into()), watch: false };
    assert!(proxy.requests().contains(&listing), "{:?}", proxy.requests());
}

#[tokio::test]
async fn a_blanked_handshake_opens_another_session_once() {
    let proxy = shared().proxy().unwrap();
    let connector = || Client::connector().with_session_timeout(Duration::from_secs(40)).with_detached();
    let trap = proxy.blank_session_id();
    let session = connector().connect(&proxy.connect_string()).await.unwrap().into_session();
    assert!(!trap.sprung());
    let resume =
        async || connector().with_session(session.clone()).connect(&proxy.connect_string()).await.unwrap().session_id();

    let other = resume().await;
    assert!(trap.sprung());
    assert_eq!(proxy.sessions(), [session.id().0, other.0]);
    assert_eq!(resume().await, session.id());

    let trap = proxy.blank_session_id();
    proxy.disarm();
    assert_eq!(resume().await, session.id());
    assert!(!trap.sprung());
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn proxies_share_a_port_on_different_loopback_addresses() {
    let start = |host, port| Proxy::start_on(([127, 0, 0, host], port).into(), shared().addr());
    let first = start(2, 0).unwrap();
    let port = first.addr().port();
    let second = start(3, port).unwrap();
    assert_eq!(second.connect_string(), format!("127.0.0.3:{port}"));
    assert!(start(3, port).is_err());
    assert!(exists(&connect(second.addr()).await, "/").await);
    assert_eq!((first.connections(), second.connections()), (0, 1));

    drop(second);
    assert!(exists(&connect(start(3, port).as_ref().unwrap().addr()).await, "/").await);
}

#[test]
fn a_chosen_address_must_be_on_loopback() {
    let [loopback, any] = [[127, 0, 0, 1], [0; 4]].map(|ip| SocketAddr::from((ip, 0)));
    for (listen, server) in [(any, loopback), (loopback, any)] {
        let error = Proxy::start_on(listen, server).unwrap_err();
        assert!(error.to_string().contains("0.0.0.0:0 is not on loopback"), "{error}");
    }
}

#[test]
fn a_new_proxy_does_not_get_the_port_of_a_dropped_one() {
    let port = |_| shared().proxy().unwrap().addr().port();
    assert_eq!(std::collections::BTreeSet::from_iter((0..1000).map(port)).len(), 1000);
}
