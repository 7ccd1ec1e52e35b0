//! One way to take a lock, whether the taker is zklock, Curator or kazoo.

use std::fmt;
use std::sync::{Arc, LazyLock};

use tokio::task::{JoinError, JoinHandle};
use zklock::{Dialect, Election, Error, Guard, Locker, Owner};
use zklock_testcontainers::ZooKeeper;

use crate::peer::{CLASSES, Library, Process, Session};
use crate::support::*;

/// Where each test's lock is.
pub const PATH: &str = "/lock";
/// The second path of a multi-lock.
pub const OTHER: &str = "/other";
/// Where a shared count is.
pub const COUNT: &str = "/limits/lock";

/// On a server that is quick to reap containers, so that Curator's locker nodes vanish between uses.
pub async fn world() -> World<'static> {
    static SERVER: LazyLock<ZooKeeper> = LazyLock::new(|| {
        let builder = server_builder().property("znode.container.checkIntervalMs", 100);
        builder.start().unwrap_or_else(|error| panic!("{error}"))
    });
    // Both block for a while, which must be over before any client on this thread has to ping.
    LazyLock::force(&CLASSES);
    World::on(&SERVER).await
}

/// A recipe at [`PATH`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lock {
    Mutex,
    Read,
    Write,
    /// [`PATH`], then [`OTHER`].
    Multi,
    Semaphore {
        limit: usize,
        permits: usize,
    },
    SemaphoreMutex,
    /// One permit of a semaphore whose limit is at [`COUNT`].
    Counted {
        seed: i32,
    },
    /// For kazoo, its `Election`.
    Latch,
    Selector,
}

impl Lock {
    /// Where a contender's first node goes.
    pub fn queue(self) -> String {
        match self {
            Self::Semaphore { .. } | Self::SemaphoreMutex | Self::Counted { .. } => format!("{PATH}/locks"),
            _ => PATH.into(),
        }
    }

    /// How many callers hold together, readers aside.
    pub fn room(self) -> usize {
        match self {
            Self::Semaphore { limit, permits } => limit / permits,
            Self::Counted { seed } => seed.try_into().unwrap(),
            _ => 1,
        }
    }
}

/// The words by which a peer knows it.
impl fmt::Display for Lock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mutex => write!(f, "mutex {PATH}"),
            Self::Read => write!(f, "read {PATH}"),
            Self::Write => write!(f, "write {PATH}"),
            Self::Multi => write!(f, "multi {PATH} {OTHER}"),
            Self::Semaphore { limit, permits } => write!(f, "semaphore {PATH} {limit} {permits}"),
            Self::SemaphoreMutex => write!(f, "semaphore-mutex {PATH}"),
            Self::Counted { seed } => write!(f, "counted {PATH} {COUNT} {seed}"),
            Self::Latch => write!(f, "latch {PATH}"),
            Self::Selector => write!(f, "selector {PATH}"),
        }
    }
}

/// A library and its settings.
#[derive(Debug, Clone, Copy)]
pub enum Client {
    Ours(Dialect),
    /// With the options of the peer's `open`.
    Theirs(Library, &'static str),
}

pub const RUST: Client = Client::Ours(Dialect::Curator);
pub const RUST_AS_KAZOO: Client = Client::Ours(Dialect::Kazoo);
pub const CURATOR: Client = Client::Theirs(Library::Curator, "");
pub const NEW_CURATOR: Client = Client::Theirs(Library::NewCurator, "");
pub const CURATORS: [Client; 2] = [CURATOR, NEW_CURATOR];
pub const KAZOO: Client = Client::Theirs(Library::Kazoo, "");
pub const NEW_KAZOO: Client = Client::Theirs(Library::NewKazoo, "");
/// With `extra_lock_patterns` for Curator's names.
pub const PATTERNED: Client = Client::Theirs(Library::Kazoo, "patterns");
pub const NEW_PATTERNED: Client = Client::Theirs(Library::NewKazoo, "patterns");

impl Client {
    pub async fn join(self, world: &World<'_>, identity: &str) -> Party {
        self.connect(world, identity, &world.server.connect_string(), Library::shared).await
    }

    /// Through `servers`, and if it is a peer, in the process that `process` gives.
    pub async fn connect(
        self,
        world: &World<'_>,
        identity: &str,
        servers: &str,
        process: impl FnOnce(Library) -> Arc<Process>,
    ) -> Party {
        match self {
            Self::Ours(dialect) => {
                let builder = Locker::builder().dialect(dialect).identity(identity).session_timeout(DEADLINE);
                Party::Ours(builder.connect(&format!("{servers}{}", world.root)).await.unwrap(), Owner::new())
            }
            Self::Theirs(library, options) => {
                let session = Session::new(process(library));
                session.call(&format!("open {servers} {} {identity} {options}", world.root)).await;
                Party::Theirs(Arc::new(session))
            }
        }
    }
}

/// One session, and one owner for re-entry.
#[derive(Clone)]
pub enum Party {
    Ours(Locker, Owner),
    Theirs(Arc<Session>),
}

impl Party {
    pub fn locker(&self) -> &Locker {
        let Self::Ours(locker, _) = self else { panic!("a peer has no locker") };
        locker
    }

    pub fn session(&self) -> &Session {
        let Self::Theirs(session) = self else { panic!("only a peer takes commands") };
        session
    }

    pub async fn acquire(&self, lock: Lock) -> Held {
        soon(self.wait_for(lock)).await
    }

    async fn wait_for(&self, lock: Lock) -> Held {
        match self {
            Self::Ours(..) => Held::Ours(self.take(lock, true).await.unwrap()),
            Self::Theirs(session) => {
                session.try_call(&format!("acquire {lock}")).await.unwrap();
                Held::Theirs(session.clone(), lock)
            }
        }
    }

    /// Whether a try is refused. If it is not, the lock is released again.
    pub async fn finds_busy(&self, lock: Lock) -> bool {
        let held = match self {
            Self::Ours(..) => match self.take(lock, false).await {
                Err(Error::Busy { .. }) => return true,
                taken => Held::Ours(taken.unwrap()),
            },
            Self::Theirs(session) if session.call(&format!("try {lock}")).await == "false" => return true,
            Self::Theirs(session) => Held::Theirs(session.clone(), lock),
        };
        held.release().await;
        false
    }

    /// Our own call, with its error.
    pub async fn take(&self, lock: Lock, wait: bool) -> Result<Guard, Error> {
        let Self::Ours(locker, owner) = self else { panic!("a peer has no guards") };
        macro_rules! take {
            ($recipe:expr $(, $owner:expr)?) => {
                if wait { $recipe.lock($($owner)?).await } else { $recipe.try_lock($($owner)?).await }
            };
        }
        let stand = async |election: Election| {
            if wait { election.campaign().await } else { election.try_campaign().await }
        };
        match lock {
            Lock::Latch => stand(locker.election(PATH)?).await,
            Lock::Selector => stand(locker.election(PATH)?.selector_mode()).await,
            Lock::Mutex => take!(locker.mutex(PATH)?),
            Lock::Read => take!(locker.rwlock(PATH)?.read(), owner),
            Lock::Write => take!(locker.rwlock(PATH)?.write(), owner),
            Lock::Multi => take!(locker.multi_lock([OTHER, PATH])?),
            Lock::Semaphore { limit, permits } => take!(locker.semaphore(PATH, limit)?.permits(permits)?),
            Lock::SemaphoreMutex => take!(locker.semaphore(PATH, 1)?),
            Lock::Counted { seed } => take!(locker.semaphore_with_count(PATH, &locker.shared_count(COUNT, seed)?)?),
        }
    }

    /// Acquires with no deadline. That starts when the test expects the grant: see [`held`].
    pub fn start(&self, lock: Lock) -> impl Future<Output = Held> + Send + use<> {
        let party = self.clone();
        async move { party.wait_for(lock).await }
    }

    /// Starts to acquire a lock that is free.
    pub fn spawn(&self, lock: Lock) -> Waiter {
        Waiter { task: tokio::spawn(self.start(lock)), party: self.clone(), session: None }
    }

    /// Starts to acquire a lock that is taken, and waits until the node is in the queue.
    pub async fn enqueue(&self, world: &World<'_>, lock: Lock) -> Waiter {
        let before = world.queue(&lock.queue()).await;
        let task = world.enqueue(&lock.queue(), self.start(lock)).await;
        let session = match self {
            Self::Ours(locker, _) => locker.session_id(),
            Self::Theirs(_) => {
                // Java passes a turnstile once for each permit, so its first node can go again.
                let look = async || {
                    let queue = world.queue(&lock.queue()).await;
                    let session = owner(world, queue.iter().find(|node| !before.contains(node))).await;
                    (session.is_some() || task.is_finished()).then_some(session)
                };
                until_some("a peer's node", look).await
            }
        };
        Waiter { task, party: self.clone(), session }
    }

    /// What a peer's recipe lists.
    pub async fn participants(&self, lock: Lock) -> Vec<String> {
        self.session().call(&format!("participants {lock}")).await.split_whitespace().map(Into::into).collect()
    }
}

#[must_use]
pub enum Held {
    Ours(Guard),
    Theirs(Arc<Session>, Lock),
}

impl Held {
    pub fn guard(&self) -> &Guard {
        let Self::Ours(guard) = self else { panic!("a peer has no guards") };
        guard
    }

    pub async fn release(self) {
        match self {
            Self::Ours(guard) => guard.unlock().await.unwrap(),
            Self::Theirs(session, lock) => drop(session.call(&format!("release {lock}")).await),
        }
    }
}

/// A call in a task, with the session of its node if that has been seen in the queue.
pub struct Waiter {
    task: JoinHandle<Held>,
    party: Party,
    session: Option<i64>,
}

impl Waiter {
    pub fn is_finished(&self) -> bool {
        self.task.is_finished()
    }

    /// A peer gives up when its session is closed, so this must be the party's last handle.
    pub fn abort(self) {
        self.task.abort();
    }
}

impl IntoFuture for Waiter {
    type Output = Result<Held, JoinError>;
    type IntoFuture = JoinHandle<Held>;

    fn into_future(self) -> Self::IntoFuture {
        self.task
    }
}

pub async fn held(waiter: impl IntoFuture<Output = Result<Held, JoinError>>) -> Held {
    soon(waiter.into_future()).await.unwrap()
}

/// The session that owns `node`.
async fn owner(world: &World<'_>, node: Option<&String>) -> Option<i64> {
    Some(world.raw.check_stat(node?).await.unwrap()?.ephemeral_owner)
}

/// Whether `session` watches a node in its way, or has come as far as a semaphore's count of the leases.
///
/// That caller watches a node's children, which the server does not list. It is first in the turnstile and has a lease.
async fn is_blocked(world: &World<'_>, session: Option<i64>) -> bool {
    for (path, watcher) in world.watchers().await {
        let may_be_in_its_way = Some(watcher) == session && !path.starts_with(COUNT);
        if may_be_in_its_way && owner(world, Some(&path)).await.is_some_and(|owner| owner != watcher) {
            return true;
        }
    }
    let (turnstile, leases) = (format!("{PATH}/locks"), format!("{PATH}/leases"));
    owner(world, world.queue(&turnstile).await.first()).await == session
        && owner(world, world.queue(&leases).await.last()).await == session
}

/// Waits until the server shows that `waiter` has decided to wait, and its client has run since.
pub async fn assert_waits(world: &World<'_>, waiter: &Waiter) {
    assert!(waiter.session.is_some(), "a waiter has left the queue");
    for _ in 0..2 {
        until("a waiter to be blocked", async || waiter.is_finished() || is_blocked(world, waiter.session).await).await;
        match &waiter.party {
            Party::Ours(locker, _) => catch_up(locker).await,
            Party::Theirs(session) => session.until_process_answers().await,
        }
    }
    let_tasks_run().await;
    assert!(!waiter.is_finished(), "a waiter got in beside a holder");
}

/// `holder` holds, and `waiter` is refused, then waits, then gets in on the release.
pub async fn assert_excludes(holder: (Client, Lock), waiter: (Client, Lock)) {
    println!("{holder:?} holds and {waiter:?} waits");
    let (world, lock) = (world().await, waiter.1);
    let mut holds = Vec::new();
    for _ in 0..holder.1.room() {
        holds.push(holder.0.join(&world, "holder").await.acquire(holder.1).await);
    }
    let party = waiter.0.join(&world, "waiter").await;
    // The peers' elections have no way to try.
    let can_try = matches!(party, Party::Ours(..)) || !matches!(lock, Lock::Latch | Lock::Selector);
    assert!(!can_try || party.finds_busy(lock).await, "{waiter:?} got in beside {holder:?}");
    let waiter = party.enqueue(&world, lock).await;
    assert_waits(&world, &waiter).await;
    // The newest, which is not the one that a semaphore's waiter has had in view the longest.
    holds.pop().unwrap().release().await;
    held(waiter).await.release().await;
}

/// Each of the two holds while the other waits.
pub async fn assert_exclusion(one: (Client, Lock), other: (Client, Lock)) {
    tokio::join!(assert_excludes(one, other), assert_excludes(other, one));
}

/// `second` gets in while `first` holds.
pub async fn assert_admits(first: (Client, Lock), second: (Client, Lock)) {
    let world = world().await;
    let _held = first.0.join(&world, "first").await.acquire(first.1).await;
    second.0.join(&world, "second").await.acquire(second.1).await.release().await;
}

/// We name `recipe`, and leave nothing under the path that was not there.
pub async fn assert_refused(theirs: (Client, Lock), ours: (Client, Lock), recipe: &str) {
    let world = world().await;
    let held = theirs.0.join(&world, "theirs").await.acquire(theirs.1).await;
    let (before, rust) = (world.queue(PATH).await, ours.0.join(&world, "ours").await);
    let refusal = soon(rust.take(ours.1, true)).await;
    assert_err!(refusal, Error::WrongRecipe { recipe: named, .. } if named.to_string().contains(recipe));
    catch_up_by(rust.locker(), 6).await;
    // Curator's empty containers may have been reaped meanwhile.
    let added: Vec<_> = world.queue(PATH).await.into_iter().filter(|node| !before.contains(node)).collect();
    assert!(added.is_empty(), "{ours:?} left {added:?} beside {theirs:?}");
    held.release().await;
}

/// A writer waits for a reader or a writer, a reader for a writer, and readers hold together.
pub async fn assert_read_write_rules(one: Client, other: Client) {
    use Lock::{Read, Write};
    tokio::join!(
        assert_exclusion((one, Write), (other, Write)),
        assert_exclusion((one, Read), (other, Write)),
        assert_exclusion((one, Write), (other, Read)),
        assert_admits((one, Read), (other, Read)),
        assert_admits((other, Read), (one, Read)),
    );
}

/// `first` writes, `second` queues to write, and `first` downgrades. Returns the read hold and the waiter.
pub async fn downgrade(world: &World<'_>, first: Client, second: Client) -> (Held, Waiter) {
    let holder = first.join(world, "holder").await;
    let writing = holder.acquire(Lock::Write).await;
    let waiter = second.join(world, "waiter").await.enqueue(world, Lock::Write).await;
    let reading = holder.acquire(Lock::Read).await;
    writing.release().await;
    (reading, waiter)
}

pub async fn assert_downgrade_excludes(first: Client, second: Client) {
    let world = world().await;
    let (reading, waiter) = downgrade(&world, first, second).await;
    assert_waits(&world, &waiter).await;
    reading.release().await;
    held(waiter).await.release().await;
}

/// The identities that we list at [`PATH`], with a star after each holder's.
pub async fn listed(locker: &Locker) -> Vec<String> {
    let participants = locker.participants(PATH).await.unwrap();
    participants.into_iter().map(|one| one.identity + if one.holds { "*" } else { "" }).collect()
}
