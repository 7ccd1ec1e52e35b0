//! Ways to know that something has had its chance, before a test asserts that it has not happened.
//!
//! A sleep cannot show that, since on a slow machine nothing may have run meanwhile. What a timer could bring about
//! much later, such as polling, is tested in virtual time: see `tests/sim/silences.rs`.

use std::net::SocketAddr;
use std::pin::Pin;

use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinHandle;
use zklock::{DistributedLock, Error, Locker};
use zklock_testcontainers::{Op, Proxy, Request};

use super::{World, ops, soon, until};

/// The barriers read this node, which does not exist.
const MARKER: &str = "/barrier";

/// Polls `work` once, and fails if that finishes it. A call hands its request over in its first poll.
#[track_caller]
pub fn begun<F: Future>(work: F) -> Pin<Box<F>> {
    let mut work = Box::pin(work);
    assert!(tokio::task::unconstrained(&mut work).now_or_never().is_none(), "it did not have to wait");
    work
}

/// On a runtime with one thread, runs the tasks that have been spawned or woken so far.
pub async fn let_tasks_run() {
    // Tasks start in order. Those that another thread has woken are in a queue of their own, which the yield serves.
    tokio::spawn(async {}).await.unwrap();
    tokio::task::yield_now().await;
}

/// Returns when `locker` has acted on every call and every change on the server so far.
///
/// A locker handles its calls, replies and events in order on one thread, and its reads follow a `sync`. So the first
/// round trip comes back behind every earlier event, the second behind the requests that those prompted, and the third
/// behind the next ones. On a runtime with one thread, the callers that were answered have run too.
pub async fn catch_up(locker: &Locker) {
    catch_up_by(locker, 3).await;
}

/// As [`catch_up`], for work that takes up to so many round trips.
pub async fn catch_up_by(locker: &Locker, round_trips: usize) {
    let_tasks_run().await;
    for _ in 0..round_trips {
        soon(locker.exists(MARKER)).await.unwrap();
        let_tasks_run().await;
    }
}

fn is_marker(sent: &Request) -> bool {
    sent.path.as_ref().is_some_and(|path| path.ends_with(MARKER))
}

/// As [`ops`], without the reads of the barriers and the `sync` of each.
pub fn ops_but_barriers(proxy: &Proxy) -> Vec<Op> {
    let mut kept = Vec::new();
    for sent in proxy.requests().iter().filter(|sent| !matches!(sent.op, Op::Ping | Op::GetConfig)) {
        if is_marker(sent) {
            kept.remove(kept.iter().rposition(|op| *op == Op::Sync).expect("a barrier's sync"));
        } else {
            kept.push(sent.op);
        }
    }
    kept
}

/// Returns when all that `locker` has to send has passed `proxy`, even while replies are held. Requests keep their
/// order, so it sends one more and waits to see that.
pub async fn until_sent(locker: &Locker, proxy: &Proxy) {
    let markers = || proxy.requests().iter().filter(|sent| is_marker(sent)).count();
    let (before, _read) = (markers(), begun(locker.exists(MARKER)));
    until("the last request", async || markers() > before).await;
}

/// Waits for `count` more heartbeats of a client that holds or is next. They come from a timer, so they show that the
/// client has run for that long.
pub async fn until_heartbeats(proxy: &Proxy, count: usize) {
    let heartbeats = || ops(proxy).into_iter().filter(|op| *op == Op::Multi).count();
    let before = heartbeats();
    until("further heartbeats", async || heartbeats() >= before + count).await;
}

/// Asserts that `waiter`, which called a lock at this path through the same store or locker, has been told to wait.
///
/// A store's calls for a path take turns, so a later try is refused only once the waiter has had its answer. On etcd
/// they run side by side, but the second try begins after more round trips than the waiter needs.
pub async fn assert_queued<T>(mutex: &dyn DistributedLock, waiter: &JoinHandle<T>) {
    let_tasks_run().await;
    for _ in 0..2 {
        let tried = soon(mutex.try_lock()).await;
        assert!(matches!(tried, Err(Error::Busy { .. })), "{tried:?}");
    }
    let_tasks_run().await;
    assert!(!waiter.is_finished(), "a waiter got in beside a holder");
}

/// What a real server says to a four-letter command.
async fn ask(server: SocketAddr, command: &str) -> String {
    let (mut stream, mut reply) = (tokio::net::TcpStream::connect(server).await.unwrap(), String::new());
    stream.write_all(command.as_bytes()).await.unwrap();
    soon(stream.read_to_string(&mut reply)).await.unwrap();
    reply
}

fn hexadecimal(text: &str) -> i64 {
    u64::from_str_radix(text.trim().trim_start_matches("0x"), 16).unwrap() as i64
}

/// Waits until a real server lists a connection of one of the `sessions` that is as `wanted`. That can look up its
/// figures, such as `queued`, `sent`, and `lcxid`, which is the number of the last request that was answered.
pub async fn until_connection(server: SocketAddr, sessions: &[i64], wanted: impl Fn(&dyn Fn(&str) -> i64) -> bool) {
    let is_it = |line: &str| {
        let text = |name: &str| line.split(['(', ',', ')']).find_map(|part| part.strip_prefix(name)?.strip_prefix('='));
        let number = |text: &str| if text.starts_with("0x") { hexadecimal(text) } else { text.parse().unwrap() };
        text("sid").is_some_and(|id| sessions.contains(&number(id))) && wanted(&|name| text(name).map_or(-1, number))
    };
    until("the server to get that far", async || ask(server, "cons").await.lines().any(is_it)).await;
}

impl World<'_> {
    /// As [`watched`](Self::watched), once for each session that watches. It needs a real server.
    pub async fn watchers(&self) -> Vec<(String, i64)> {
        let (listing, mut path, mut found) = (ask(self.server.addr(), "wchp").await, None, Vec::new());
        for line in listing.lines() {
            match line.strip_prefix('\t') {
                Some(session) => found.extend(path.map(|path: &str| (path.to_owned(), hexadecimal(session)))),
                None => path = line.strip_prefix(&self.root).filter(|path| path.starts_with('/')),
            }
        }
        found
    }

    /// Each node that a session watches and does not own, with that session. It needs a real server.
    ///
    /// A client of any kind sets such a watch once it has decided to wait, and the server lists it until it fires.
    pub async fn awaited(&self) -> Vec<(String, i64)> {
        let mut found = Vec::new();
        for (path, session) in self.watchers().await {
            if self.raw.check_stat(&path).await.unwrap().is_some_and(|stat| stat.ephemeral_owner != session) {
                found.push((path, session));
            }
        }
        found
    }

    /// Waits until someone other than its owner watches `node`, and so waits for it. It needs a real server.
    pub async fn until_awaited(&self, node: &str) {
        until(&format!("a waiter for {node}"), async || self.awaited().await.iter().any(|(path, _)| path == node))
            .await;
    }
}
