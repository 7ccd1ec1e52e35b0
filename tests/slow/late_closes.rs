//! A server that is late with its answer to a close, or that answers it with an error.
//!
//! A server before 3.8.1 can leave a commit waiting until its next request arrives (ZOOKEEPER-4537). For the commit of
//! a close, that request is the client's next ping. The server then confirms the close, and hangs up on the ping.

use zklock::Locker;
use zklock_testcontainers::{Op, Proxy, ZooKeeper};
use zookeeper_client as zk;

use crate::support::{NORMAL, QUIET, server_builder, soon, until};

const SESSION_EXPIRED: i32 = -112;

fn start() -> (ZooKeeper, Proxy) {
    let server = server_builder().start().unwrap();
    let proxy = server.proxy().unwrap();
    (server, proxy)
}

/// What has been sent from the first close on.
fn since_close(proxy: &Proxy) -> Vec<Op> {
    proxy.requests().iter().map(|request| request.op).skip_while(|op| *op != Op::CloseSession).collect()
}

/// This is why the client's state alone cannot tell whether a close has worked.
#[tokio::test]
async fn the_client_overlooks_a_confirmation_that_comes_after_its_next_ping() {
    let (_server, proxy) = start();
    for (is_late, end) in [(false, zk::SessionState::Closed), (true, zk::SessionState::Expired)] {
        let client = zk::Client::connector().with_session_timeout(NORMAL).connect(&proxy.connect_string()).await;
        let mut states = client.as_ref().unwrap().state_watcher();
        proxy.clear();
        proxy.hold_replies();
        drop(client);
        let awaited = if is_late { Op::Ping } else { Op::CloseSession };
        until("the last request", async || since_close(&proxy).contains(&awaited)).await;
        proxy.release_replies();
        while !soon(states.changed()).await.is_terminated() {}
        assert_eq!(states.peek_state(), end);
    }
}

#[tokio::test]
async fn a_close_without_an_answer_is_settled_by_a_refused_attach() {
    let (_server, proxy) = start();
    let builder = Locker::builder().session_timeout(NORMAL).connect_timeout(QUIET);
    let locker = builder.connect(&proxy.connect_string()).await.unwrap();
    soon(locker.children("/")).await.unwrap();
    proxy.clear();
    proxy.hold_replies();
    let release = async {
        until("an attach", async || !since_close(&proxy).is_empty() && proxy.connections() > 0).await;
        proxy.release_replies();
    };
    soon(async { tokio::join!(locker.close(), release) }).await;
    // A server that had taken the session back would have been sent another close.
    assert_eq!(since_close(&proxy).into_iter().filter(|op| *op == Op::CloseSession).count(), 1);
}

#[tokio::test]
async fn a_close_needs_no_other_connection_once_the_server_says_that_the_session_is_over() {
    let (_server, proxy) = start();
    let builder = Locker::builder().session_timeout(QUIET).connect_timeout(QUIET);
    let locker = builder.connect(&proxy.connect_string()).await.unwrap();
    soon(locker.children("/")).await.unwrap();
    proxy.clear();
    proxy.refuse(Op::CloseSession, SESSION_EXPIRED, 1);
    soon(locker.close()).await;
    assert_eq!((since_close(&proxy), proxy.connections()), (vec![Op::CloseSession], 0));
}
