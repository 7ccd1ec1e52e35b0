//! An ephemeral node that comes back.
//!
//! A task on the session thread owns the node, from before its create is sent until it is gone.

use std::fmt;
use std::sync::Arc;

use tokio::sync::{Notify, oneshot};

use super::presence_keeper::{PresenceKeeper, PresenceState, Shared};
use crate::blocking::also_blocking;
use crate::error::Error;
use crate::queue::{NodeOwner, Queues, Want, confirm};
use crate::session::{Fault, Mode, Name, Op, Share};
use crate::thread;
use crate::time::Moment;

/// An ephemeral node that says "this process is here", as Curator's `PersistentNode` does.
///
/// It is made again, with its latest data, in each new session and whenever someone deletes it. Dropping
/// this deletes it in the background. It is not a lock: it has no lease and no token, and nothing tells
/// its owner while it is gone. For that, [register a broker](crate::Broker).
///
/// It never takes over or deletes a node that it can see to be another session's. It logs a warning and waits for that
/// node to go, as it does for one that its own locker has made in a transaction. Data that someone else writes to its
/// node stays until the next [`set`](Self::set) or reconnect.
/// [`Locker::delete_recursive`](crate::Locker::delete_recursive) fails on a tree with a live presence in it, since that
/// keeps coming back.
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
    want: Want,
    /// Closed when the node is gone, or used if it cannot be deleted.
    removal: Option<oneshot::Receiver<Error>>,
    _share: Share,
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
            session.check_caller(name.path())?;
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
        queues.session.check_caller(name.path())?;
        let data = checked(&queues, &name, data)?;
        let _share = queues.share(name.path())?;
        if let Name::Exact(path) = &name
            && !queues.presences.lock().insert(path.clone())
        {
            return Err(Error::invalid(format!("presence at {path:?}"), "this locker has one there already"));
        }
        let ((reply, created), (owner, want, removal)) = (oneshot::channel(), NodeOwner::new(None));
        let state = PresenceState { data, waiting: vec![(0, reply)], ..PresenceState::default() };
        let shared = Arc::new(Shared { name, state: state.into(), changed: Notify::new() });
        let task = PresenceKeeper { shared: shared.clone(), owner };
        queues.session.spawn(|links| task.run(links));
        let presence = Self { queues, shared, want, removal: Some(removal), _share };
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
        self.want.delay_exit();
        // In a forked process the set may have been locked at the fork.
        if let (Name::Exact(path), false) = (&self.shared.name, thread::is_forked()) {
            self.queues.presences.lock().remove(path);
        }
    }
}

impl fmt::Debug for Presence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Presence").field(&self.path()).finish()
    }
}
