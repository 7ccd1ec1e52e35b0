//! What the test binaries share: one server, a subtree per test, and ways to wait for events.

#![allow(dead_code, unreachable_pub, reason = "each test binary uses a part of this")]

mod barriers;
pub mod child;
pub mod group;
#[cfg(feature = "sim")]
mod model;
pub mod pki;
pub mod relay;
mod servers;
pub mod sources;

use std::ops::Deref;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{Stream, StreamExt};
use tokio::task::JoinHandle;
use zklock::{Builder, Error, Guard, Locker, SessionEvent};
use zklock_testcontainers::{Cut, Op, ZooKeeper};
use zookeeper_client as zk;

#[allow(unused_imports, reason = "each test binary uses a part of this")]
pub use self::barriers::*;
pub use self::servers::Proxy;
use self::servers::{NEEDS_A_REAL_SERVER, Outsider, Server, is_simulated};

/// A session timeout for tests that wait for it to pass.
pub const SHORT: Duration = Duration::from_secs(5);
/// A session timeout that outlasts a test's cuts. Silence is noticed within 7 s.
pub const NORMAL: Duration = Duration::from_secs(20);
/// A session timeout whose first heartbeat comes after the test has counted its requests.
pub const QUIET: Duration = Duration::from_secs(600);
/// How long anything that should happen may take.
pub const DEADLINE: Duration = Duration::from_secs(60);
/// The error code with which an overloaded server refuses a request.
pub const THROTTLED: i32 = -127;

pub fn server_builder() -> zklock_testcontainers::Builder {
    assert!(!is_simulated(), "{NEEDS_A_REAL_SERVER}");
    let builder = ZooKeeper::builder().tick_time(Duration::from_millis(250)).config("maxSessionTimeout", "600000");
    // Otherwise the server would remove empty containers once a minute, in the middle of some test.
    builder.property("znode.container.checkIntervalMs", 3_600_000)
}

static SERVER: LazyLock<ZooKeeper> =
    LazyLock::new(|| server_builder().start().unwrap_or_else(|error| panic!("{error}")));

fn new_root() -> String {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    format!("/t{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

/// A chroot of one test's own, and a plain client that looks at it from outside.
pub struct World<'a> {
    pub server: Server<'a>,
    pub root: String,
    pub raw: Outsider,
}

impl<'a> World<'a> {
    /// On the server that the whole binary shares.
    pub async fn new() -> Self {
        #[cfg(feature = "sim")]
        if is_simulated() {
            static MODEL: LazyLock<zklock::sim::ZooKeeper> = LazyLock::new(zklock::sim::ZooKeeper::start);
            return Self::simulated(MODEL.clone());
        }
        Self::on(&SERVER).await
    }

    /// On a server of its own, which the test may kill.
    pub async fn alone() -> Self {
        #[cfg(feature = "sim")]
        if is_simulated() {
            return Self::simulated(zklock::sim::ZooKeeper::start());
        }
        Self::real(Box::new(server_builder().start().unwrap())).await
    }

    #[cfg(feature = "sim")]
    fn simulated(server: zklock::sim::ZooKeeper) -> Self {
        let root = new_root();
        Self { raw: Outsider::Model(model::Operator::new(&server, &root)), server: Server::Model(server), root }
    }

    pub async fn on(server: &'a ZooKeeper) -> Self {
        Self::real(server).await
    }

    async fn real(server: impl Deref<Target = ZooKeeper> + Send + Sync + 'a) -> Self {
        let root = new_root();
        let raw =
            zk::Client::connector().with_session_timeout(DEADLINE).connect(&server.connect_string()).await.unwrap();
        // Some tests' servers throttle any request that has had to wait.
        let create = async || raw.create(&root, &[], &open(zk::CreateMode::Persistent)).await;
        let unthrottled = async || Some(create().await).filter(|outcome| *outcome != Err(zk::Error::Throttled));
        until_some("a request that is not throttled", unthrottled).await.unwrap();
        Self { server: Server::Real(Box::new(server)), raw: Outsider::Real(raw.chroot(root.clone()).unwrap()), root }
    }

    pub fn connect_string(&self) -> String {
        self.server.connect_string() + &self.root
    }

    pub async fn locker(&self) -> Locker {
        self.locker_with(Locker::builder()).await
    }

    pub async fn locker_with(&self, builder: Builder) -> Locker {
        builder.connect(&self.connect_string()).await.unwrap()
    }

    /// A locker behind a proxy of its own.
    pub async fn proxied(&self, session_timeout: Duration) -> (Locker, Proxy) {
        self.proxied_with(Locker::builder().session_timeout(session_timeout)).await
    }

    pub async fn proxied_with(&self, builder: Builder) -> (Locker, Proxy) {
        let proxy = self.server.proxy();
        (builder.connect(&(proxy.connect_string() + &self.root)).await.unwrap(), proxy)
    }

    /// Creates a node, and returns its path.
    pub async fn create(&self, path: &str, data: &[u8], mode: zk::CreateMode) -> String {
        self.raw.create_all(path, data, mode).await
    }

    /// Makes `count` nodes under `/locks` that have each had a child.
    pub async fn used_locker_nodes(&self, count: usize) {
        self.create("/locks", b"", zk::CreateMode::Persistent).await;
        for batch in Vec::from_iter(0..count).chunks(1000) {
            let mut writes = self.raw.new_multi_writer();
            for index in batch {
                let (node, child) = (format!("/locks/k{index}"), format!("/locks/k{index}/x"));
                writes.add_create(&node, &[], &open(zk::CreateMode::Persistent)).unwrap();
                writes.add_create(&child, &[], &open(zk::CreateMode::Persistent)).unwrap();
                writes.add_delete(&child, None).unwrap();
            }
            writes.commit().await.unwrap();
        }
    }

    pub async fn delete(&self, path: &str) {
        self.raw.remove(path).await.unwrap();
    }

    /// The paths of a node's children, ordered by their last ten characters.
    pub async fn queue(&self, path: &str) -> Vec<String> {
        let mut names = match self.raw.list_children(path).await {
            Err(zk::Error::NoNode) => Vec::new(),
            names => names.unwrap(),
        };
        names.sort_by_key(|name| name[name.len().saturating_sub(10)..].to_owned());
        names.iter().map(|name| format!("{path}/{name}")).collect()
    }

    /// Waits until a node has `length` children.
    pub async fn queue_of(&self, path: &str, length: usize) -> Vec<String> {
        let what = format!("{length} nodes under {path}");
        until_some(&what, async || Some(self.queue(path).await).filter(|queue| queue.len() == length)).await
    }

    /// Starts `lock` in a task, and waits until its node is in the queue at `path`.
    pub async fn enqueue<T: Send + 'static>(
        &self,
        path: &str,
        lock: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        let before = self.queue(path).await;
        let task = tokio::spawn(lock);
        until("a new node", async || self.queue(path).await.iter().any(|node| !before.contains(node))).await;
        task
    }

    /// A task that waits for the mutex at `path`, and is already in its queue.
    pub async fn waiter(&self, locker: &Locker, path: &str) -> JoinHandle<Result<Guard, Error>> {
        let mutex = locker.mutex(path).unwrap();
        self.enqueue(path, async move { mutex.lock().await }).await
    }

    /// The watches under this world's chroot, as the server lists them.
    pub fn watched(&self) -> Vec<String> {
        let paths = self.server.watched_paths();
        paths
            .iter()
            .filter_map(|path| path.strip_prefix(&self.root))
            .filter(|path| path.starts_with('/'))
            .map(Into::into)
            .collect()
    }

    pub async fn until_watched(&self, node: &str) {
        until(&format!("a watch on {node}"), async || self.watched().iter().any(|path| path == node)).await;
    }
}

pub fn open(mode: zk::CreateMode) -> zk::CreateOptions<'static> {
    mode.with_acls(zk::Acls::anyone_all())
}

pub async fn lock(locker: &Locker, path: &str) -> Guard {
    soon(locker.mutex(path).unwrap().lock()).await.unwrap()
}

/// Takes and releases the mutexes at `paths`, side by side.
pub async fn use_once(locker: &Locker, paths: impl IntoIterator<Item: AsRef<str>>) {
    join_all(paths.into_iter().map(async |path| lock(locker, path.as_ref()).await.unlock().await.unwrap())).await;
}

/// Uses 16 locks under `/last` and closes the locker, which then removes the nodes of all its other locks.
pub async fn close_after_others(locker: &Locker) {
    use_once(locker, (0..16).map(|key| format!("/last/{key}"))).await;
    locker.close().await;
}

/// The guard that a waiting task gets.
pub async fn granted(waiter: JoinHandle<Result<Guard, Error>>) -> Guard {
    soon(waiter).await.unwrap().unwrap()
}

pub async fn soon<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(DEADLINE, work).await.expect("it did not finish in time")
}

pub async fn until_some<T>(what: &str, mut look: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = tokio::time::Instant::now() + DEADLINE;
    loop {
        if let Some(found) = look().await {
            return found;
        }
        assert!(tokio::time::Instant::now() < deadline, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    until_some(what, async || holds().await.then_some(())).await;
}

pub async fn until_event(events: &mut (impl Stream<Item = SessionEvent> + Unpin), wanted: SessionEvent) {
    while soon(events.next()).await.expect("the events ended") != wanted {}
}

/// What has passed a proxy, without pings and each connection's read of the configuration.
pub fn ops(proxy: &zklock_testcontainers::Proxy) -> Vec<Op> {
    proxy.requests().iter().map(|request| request.op).filter(|op| !matches!(op, Op::Ping | Op::GetConfig)).collect()
}

#[allow(unused_macros, reason = "each test binary uses a part of this")]
macro_rules! assert_err {
    ($result:expr, $pattern:pat $(if $condition:expr)?) => {
        match &$result {
            Err($pattern) $(if $condition)? => {}
            other => panic!("expected {}, got {other:?}", stringify!($pattern)),
        }
    };
}

/// Resets the locker's connection, and waits for the next.
pub async fn reconnect(locker: &Locker, proxy: &Proxy) {
    let (session, mut events) = (locker.session_id(), locker.events());
    proxy.cut(Cut::Reset);
    until_event(&mut events, SessionEvent::Disconnected).await;
    proxy.heal();
    until_event(&mut events, SessionEvent::Reconnected).await;
    assert_eq!(locker.session_id(), session);
}

/// A stream's next item, which must be no error.
pub async fn next<T>(stream: &mut (impl Stream<Item = Result<T, Error>> + Unpin)) -> T {
    soon(stream.next()).await.expect("the stream ended").unwrap()
}

/// A stream's first item that is `wanted`.
pub async fn next_where<T>(
    stream: &mut (impl Stream<Item = Result<T, Error>> + Unpin),
    wanted: impl Fn(&T) -> bool,
) -> T {
    loop {
        if let Some(item) = Some(next(stream).await).filter(&wanted) {
            return item;
        }
    }
}

/// Keeps the locker cut off during `work`, and ends its session meanwhile if `expire` is set.
pub async fn while_cut_off(locker: &Locker, proxy: &Proxy, expire: bool, work: impl Future<Output = ()>) {
    let mut events = locker.events();
    proxy.cut(Cut::Reset);
    until_event(&mut events, SessionEvent::Disconnected).await;
    if expire {
        proxy.expire_sessions().unwrap();
    }
    work.await;
    proxy.heal();
}
