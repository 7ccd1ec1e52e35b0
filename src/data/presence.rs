//! An ephemeral node that comes back.
//!
//! A task on the session thread owns the node, from before its create is sent until it is gone.

use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use crate::blocking::also_blocking;
use crate::error::Error;
use crate::exit::Unfinished;
use crate::queue::{Queues, confirm};
use crate::session::{Ephemeral, Fault, Link, Links, Mode, Name, Op, Share, Until, path};
use crate::thread;
use crate::time::{Moment, local_sleep};
use crate::user_code::log;

/// An ephemeral node that says "this process is here", as Curator's `PersistentNode` does.
///
/// It is made again, with its latest data, in each new session and whenever someone deletes it. Dropping
/// this deletes it in the background. It is not a lock: it has no lease and no token, and nothing tells
/// its owner while it is gone. For that, [register a broker](crate::Broker).
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let zk = zklock_testcontainers::ZooKeeper::start()?;
/// # let locker = zklock::Locker::connect(&zk.connect_string()).await?;
/// let me = locker.presence("/workers/w1", "10.0.0.7:80").await?;
/// me.set("10.0.0.7:80 busy").await?;
/// assert_eq!(locker.read("/workers/w1").await?.0, b"10.0.0.7:80 busy");
/// me.remove().await?;
/// # Ok(()) }
/// ```
#[must_use = "dropping a presence deletes its node"]
pub struct Presence {
    queues: Arc<Queues>,
    shared: Arc<Shared>,
    /// Dropping it tells the task to delete the node.
    want: Option<oneshot::Receiver<()>>,
    /// Closed when the node is gone, or used if it cannot be deleted.
    removal: Option<oneshot::Receiver<Error>>,
    _share: Share,
}

struct Shared {
    name: Name,
    state: Mutex<State>,
    /// There is new data.
    changed: Notify,
}

#[derive(Default)]
struct State {
    /// The node's latest path.
    path: String,
    data: Arc<[u8]>,
    /// Counts the calls of `set`.
    edition: u64,
    /// The callers who wait for the node to have their edition or a later one.
    waiting: Vec<(u64, oneshot::Sender<Result<(), Error>>)>,
    /// Whether another node is in the way.
    blocked: bool,
    /// Set when the presence is dropped. It goes with the task.
    removal: Option<Unfinished>,
}

also_blocking!(
    /// Its node.
    impl Presence {
        /// The path of its node. A sequential one gets a new number each time that it is made.
        pub fn path(&self) -> String {
            self.shared.state.lock().path.clone()
        }

        /// Replaces its data, and waits until the node has that, or the data of a later call.
        ///
        /// # Errors
        ///
        /// [`Error::InvalidInput`] for more than about 1,000,000 bytes, and [`Error::Closed`]. After any other
        /// error the presence keeps the new data, and writes it when it can. After the connect timeout, that is
        /// [`Error::Unreachable`], or [`Error::NodeExists`] if another session's node has taken its place.
        ///
        /// # Cancel safety
        ///
        /// If the future is dropped after its first poll, the data is written all the same.
        pub async fn set(&self, data: impl Into<Vec<u8>>) -> Result<(), Error> {
            let (session, Shared { name, state, changed }) = (&self.queues.session, &*self.shared);
            thread::check_caller(name.path())?;
            let (data, (reply, written)) = (checked(&self.queues, name, data.into())?, oneshot::channel());
            {
                let mut state = state.lock();
                let edition = state.edition + 1;
                (state.data, state.edition) = (data, edition);
                state.waiting.retain(|(_, other)| !other.is_closed());
                state.waiting.push((edition, reply));
            }
            changed.notify_one();
            if session.status().closing {
                return Err(Error::Closed);
            }
            let last_step = || (!state.lock().blocked).then(Moment::default);
            session.while_advancing(session.answer(written), last_step).await.unwrap_or_else(|waited| {
                Err(if state.lock().blocked {
                    Fault::NodeExists.at("create", name.path())
                } else {
                    session.unreachable(name.path(), waited)
                })
            })
        }

        /// Deletes the node, and waits for the server to confirm that.
        ///
        /// # Errors
        ///
        /// [`Error::PermissionDenied`], or [`Error::Unreachable`] after the connect timeout. Either way the
        /// deletion goes on until it is confirmed or the session ends.
        ///
        /// # Cancel safety
        ///
        /// Dropping the future is the same as dropping the presence.
        pub async fn remove(mut self) -> Result<(), Error> {
            let (queues, shared, removal) = (self.queues.clone(), self.shared.clone(), self.removal.take());
            drop(self);
            let Some(removal) = removal else { return Ok(()) };
            confirm(&queues.session, shared.name.path(), removal).await
        }
    }
);

impl Presence {
    pub(crate) async fn start(queues: Arc<Queues>, name: Name, data: Vec<u8>) -> Result<Self, Error> {
        thread::check_caller(name.path())?;
        let data = checked(&queues, &name, data)?;
        let _share = queues.share(name.path())?;
        if let Name::Exact(path) = &name
            && !queues.presences.lock().insert(path.clone())
        {
            return Err(Error::invalid(format!("presence at {path:?}"), "this locker has one there already"));
        }
        let ((reply, created), (wanted, want), (failure, removal)) =
            (oneshot::channel(), oneshot::channel(), oneshot::channel());
        let state = State { data, waiting: vec![(0, reply)], ..State::default() };
        let shared = Arc::new(Shared { name, state: state.into(), changed: Notify::new() });
        let task = Task { shared: shared.clone(), wanted, failure: Some(failure) };
        queues.session.spawn(|links| task.run(links));
        let presence = Self { queues, shared, want: Some(want), removal: Some(removal), _share };
        presence.queues.session.answer(created).await.map(|()| presence)
    }
}

fn checked(queues: &Queues, name: &Name, data: Vec<u8>) -> Result<Arc<[u8]>, Error> {
    let (shared, acl) = (Arc::from(&*data), queues.session.config.node_acl.clone());
    let create = Op::Create { path: name.path().into(), data, mode: Mode::Ephemeral, acl };
    queues.session.check_size(name.path(), [create]).map(|()| shared)
}

impl Drop for Presence {
    fn drop(&mut self) {
        // In a forked process the node is the parent's, and anything may have been locked at the fork.
        if thread::is_forked() {
            return std::mem::forget(self.want.take());
        }
        self.shared.state.lock().removal = Some(Unfinished::new());
        if let Name::Exact(path) = &self.shared.name {
            self.queues.presences.lock().remove(path);
        }
    }
}

impl fmt::Debug for Presence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Presence").field(&self.path()).finish()
    }
}

struct Task {
    shared: Arc<Shared>,
    /// Closed when the presence is dropped.
    wanted: oneshot::Sender<()>,
    failure: Option<oneshot::Sender<Error>>,
}

impl Task {
    async fn run(mut self, mut links: Links) {
        while self.unless_dropped(links.with(|_| async {})).await.is_some() {
            match links.with(|link| self.serve(link)).await {
                Ok(None) => self.shared.state.lock().blocked = false,
                Ok(Some(())) | Err(Error::Closed) => return,
                Err(error) => {
                    self.answer(u64::MAX, Err(error));
                    self.unless_dropped(links.changed()).await;
                }
            }
        }
    }

    async fn unless_dropped<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.wanted.closed() => None,
            output = work => Some(output),
        }
    }

    /// Keeps a node in one session. Returns once the presence is dropped and its node is gone.
    async fn serve(&mut self, link: Rc<Link>) {
        // No create is given up half way, so that it is always known whether there is a node.
        let shared = self.shared.clone();
        let mut version = 1;
        while let Some(space) = self.unless_dropped(link.space(shared.name.path())).await {
            let ((edition, data), since) = (self.latest(), link.disconnects());
            match link.create_ephemeral(&shared.name, &data, version, space).await {
                Ok(node) => {
                    if let Name::Prefix(prefix) = &shared.name {
                        link.unmark(path::parent_or_root(prefix)).await;
                    }
                    self.shared.state.lock().path = node.path().into();
                    self.answer(edition, Ok(()));
                    let is_wanted = !self.wanted.is_closed();
                    tokio::select! {
                        biased;
                        () = self.keep(&link, &node, edition, since) => {}
                        () = node.gone(), if is_wanted => {}
                    }
                }
                Err(fault) => {
                    if let Err(error) = self.clear_the_way(&link, fault, &mut version).await {
                        self.retry_later(&link, error).await;
                    }
                }
            }
        }
    }

    /// Deals with the reason for which a create has failed. It may choose another `version` for the next.
    async fn clear_the_way(&mut self, link: &Link, fault: Fault, version: &mut usize) -> Result<(), Error> {
        let shared = self.shared.clone();
        let path = shared.name.path();
        match (fault, &shared.name) {
            (Fault::Unknown, _) => Ok(()),
            (Fault::NoNode, _) => link.make_parents(path).await,
            (Fault::NodeExists, Name::Exact(_)) => {
                let since = link.disconnects();
                let Some(other) = link.stat(path).await.map_err(|fault| fault.at("read", path))? else { return Ok(()) };
                if other.ephemeral_owner == 0 {
                    return Err(Fault::NodeExists.at("create", path));
                }
                log!(
                    warn,
                    node = path,
                    owner = other.ephemeral_owner,
                    "waiting for another node at this presence's path"
                );
                // A late write of that node's owner names its version, or the next if we miss one.
                *version = if other.version <= 1 { 3 } else { 1 };
                shared.state.lock().blocked = true;
                self.unless_dropped(
                    link.until_reconnect(since, link.watch(path, Until::DataDiffers(Some(other.mzxid)))),
                )
                .await;
                shared.state.lock().blocked = false;
                Ok(())
            }
            (fault, _) => Err(fault.at("create", path)),
        }
    }

    /// Keeps the data of `node` up to date, and deletes it in the end. Returns only if it is gone.
    /// It was made with edition `first`, when `since` connections had ended.
    async fn keep(&mut self, link: &Link, node: &Ephemeral<'_>, first: u64, mut since: u64) {
        let (shared, mut written) = (self.shared.clone(), Some(first));
        while !self.wanted.is_closed() {
            let (edition, data) = self.latest();
            if written == Some(edition) {
                if self.unless_dropped(link.until_reconnect(since, shared.changed.notified())).await == Some(None) {
                    // The servers may have been restored to an older edition.
                    since = link.disconnects();
                    if self.unless_dropped(node.differs_from(&data)).await == Some(true) {
                        written = None;
                    }
                }
                continue;
            }
            match node.set(&data).await {
                Ok(false) => return,
                Ok(true) => {
                    written = Some(edition);
                    self.answer(edition, Ok(()));
                }
                Err(fault) => self.retry_later(link, fault.at("write", node.path())).await,
            }
        }
        let delete = async || node.delete().await.map_err(|fault| fault.at("delete", node.path()));
        if let Err(error) = delete().await {
            let _share = link.room.overdraw(node.path());
            self.failure.take().map(|failure| failure.send(error.clone()));
            link.insist(error, delete).await;
        }
    }

    async fn retry_later(&mut self, link: &Link, error: Error) {
        log!(warn, %error, "a presence is missing or out of date, and will try again");
        self.answer(u64::MAX, Err(error));
        let shared = self.shared.clone();
        self.unless_dropped(async {
            tokio::select! {
                biased;
                () = shared.changed.notified() => {}
                () = local_sleep(link.timeout() / 8) => {}
            }
        })
        .await;
    }

    fn latest(&self) -> (u64, Arc<[u8]>) {
        let state = self.shared.state.lock();
        (state.edition, state.data.clone())
    }

    /// Answers the callers who wait for `edition` or an earlier one.
    fn answer(&self, edition: u64, outcome: Result<(), Error>) {
        let due = Vec::from_iter(self.shared.state.lock().waiting.extract_if(.., |(theirs, _)| *theirs <= edition));
        due.into_iter().for_each(|(_, reply)| drop(reply.send(outcome.clone())));
    }
}

impl Drop for Task {
    /// The locker has closed, or the task has panicked. The callers learn which from their replies being dropped.
    fn drop(&mut self) {
        let waiting = std::mem::take(&mut self.shared.state.lock().waiting);
        drop(waiting);
    }
}
