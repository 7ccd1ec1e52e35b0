//! What a session needs from the network: a way to reach one server, and requests to send it.
//!
//! [`client`](super::client) implements these traits with zookeeper-client. Nothing behind them
//! retries, reconnects or chooses a server.

use std::any::Any;
use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
pub(crate) use zookeeper_client::Stat;

use super::commit::LONGEST_REQUEST;
use super::{Acl, Config};
use crate::error::{Cause, Error, INHERIT};

/// What a request or a step of a multi takes besides its path, data and ACL, at most.
pub(crate) const STEP_BYTES: usize = 32;

/// One server.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Address {
    /// As in the connect string, or in the ensemble's configuration.
    pub(crate) host: Rc<str>,
    pub(crate) port: u16,
    /// `None` if the name is looked up only when connecting.
    pub(crate) ip: Option<IpAddr>,
}

impl Address {
    pub(super) fn endpoint(&self) -> (&str, u16) {
        (&self.host, self.port)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port, ip } = self;
        match (ip.filter(|_| host.parse::<IpAddr>().is_err()), host.contains(':')) {
            (Some(ip), _) => write!(f, "{host}:{port} at {ip}"),
            (None, true) => write!(f, "[{host}]:{port}"),
            (None, false) => write!(f, "{host}:{port}"),
        }
    }
}

/// What it takes to attach a session to another connection.
#[derive(Clone)]
pub(crate) struct SessionKey {
    pub(crate) id: i64,
    /// The timeout that the server granted.
    pub(crate) timeout: Duration,
    /// Its password, in the network's own form.
    pub(crate) secret: Rc<dyn Any>,
}

/// The cause for a server that has let a handshake time out.
pub(crate) const SILENT: &str = "it does not answer";

/// Why a server gave us no connection.
#[derive(Debug)]
pub(crate) enum Rejection {
    /// It is down, out of the quorum, or out of reach. The cause says which, as far as that is known.
    Unavailable(Cause),
    /// It does not know the session.
    SessionGone,
    /// It does not accept our settings, or we do not accept its.
    Refused(Error),
}

pub(crate) trait Network {
    /// The servers behind a host of the connect string, or else why the lookup failed.
    fn resolve(&self, host: &str, port: u16) -> LocalBoxFuture<'_, Result<Vec<Address>, Cause>>;

    /// Attaches `session` to one server, or opens a new one there. Dropping the future hangs up.
    fn connect(
        &self,
        address: Address,
        session: Option<SessionKey>,
    ) -> LocalBoxFuture<'_, Result<Box<dyn Connection>, Rejection>>;

    /// Fails if [`connect`](Self::connect) would send logins to a server that does not know `session`.
    /// The session must have no connection, since this can take it from one.
    fn vet<'a>(&'a self, _address: &'a Address, _session: &'a SessionKey) -> LocalBoxFuture<'a, Result<(), Rejection>> {
        Box::pin(async { Ok(()) })
    }
}

/// The answer to a request, which is sent when this is first polled.
pub(crate) type Reply<T> = LocalBoxFuture<'static, Result<T, Fault>>;

/// A watch that the server has. It gives `None` if the connection ends first. Dropping it removes it.
pub(crate) type Watch = LocalBoxFuture<'static, Option<Change>>;

/// A watch that stays on the server after it has fired. Dropping it does not remove it.
pub(crate) trait Events {
    /// Gives `None` once the connection has ended.
    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Event>>;

    /// Removes the watch, or else ends the connection. No request for a watch on a path that it
    /// covers may be under way until this is done.
    fn remove(self: Box<Self>) -> LocalBoxFuture<'static, ()>;
}

/// What a standing watch covers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Depth {
    /// The node, and the list of its children.
    Node,
    /// The node, and every node below it.
    Tree,
}

/// What a standing watch has seen at a path.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Event(pub(crate) String, pub(crate) Happened);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Happened {
    CreatedOrDeleted,
    Rewritten,
    /// Only at [`Depth::Node`].
    ChildCameOrWent,
}

/// A node's data and `Stat`.
pub(crate) type Contents = (Vec<u8>, Stat);

/// One connection to one server. Requests, replies and watch events keep their order on it.
///
/// Paths include the chroot. Dropping it hangs up, and leaves the session open.
pub(crate) trait Connection {
    fn session(&self) -> SessionKey;

    /// Bounds on the number that the next request will get. Every connection counts from 1.
    fn next_xid(&self) -> RangeInclusive<u32>;

    fn is_open(&self) -> bool;

    /// Waits until it is no longer open.
    fn ended(&self) -> LocalBoxFuture<'_, ()>;

    /// Ends it at once. Nothing more is sent.
    fn hang_up(&self);

    /// Ends the session, once no [`Reply`] is left. Returns whether the server has said that it is over.
    /// If not, it may have ended all the same, which a refusal to attach it then shows.
    fn close_session(&self) -> LocalBoxFuture<'_, bool>;

    fn stat(&self, path: &str) -> Reply<Option<Stat>>;

    fn data(&self, path: &str) -> Reply<Contents>;

    /// Reads several nodes at one moment.
    fn data_of_each(&self, paths: &[String]) -> Reply<Vec<Result<Contents, Fault>>>;

    fn children(&self, path: &str) -> Reply<(Vec<String>, Stat)>;

    /// Lists several nodes at one moment.
    fn children_of_each(&self, paths: &[String]) -> Reply<Vec<Result<Vec<String>, Fault>>>;

    fn acl(&self, path: &str) -> Reply<(Vec<Acl>, Stat)>;

    /// The paths of the session's ephemeral nodes that start with `prefix`.
    fn ephemerals(&self, prefix: &str) -> Reply<Vec<String>>;

    /// Watches for the node to be created, rewritten or deleted.
    fn watch_node(&self, path: &str) -> Reply<(Option<Stat>, Watch)>;

    /// Watches for the node to be rewritten or deleted. It has to exist, and to be readable.
    fn watch_data(&self, path: &str) -> Reply<(Stat, Watch)>;

    /// Watches for a child to come or go, or for the node to be deleted.
    fn watch_children(&self, path: &str) -> Reply<(Stat, Watch)>;

    /// Sets a standing watch. The node need not exist. This connection must have no other watch on `path`.
    fn watch_standing(&self, path: &str, depth: Depth) -> Reply<Box<dyn Events>>;

    fn sync(&self) -> Reply<()>;

    /// Returns the node's `czxid` and, if it has one, its sequence number.
    fn create(&self, path: &str, data: &[u8], mode: Mode, acl: &[Acl]) -> Reply<(i64, i64)>;

    fn delete(&self, path: &str) -> Reply<()>;

    /// Returns what it did, or else the step that failed and why.
    /// That is [`Fault::Unknown`] if the leader does not know the session, and the connection stays open.
    fn multi(&self, ops: Vec<Op>) -> Reply<Result<Written, (usize, Fault)>>;
}

/// What a multi did, in the order of its steps.
#[derive(Debug, Clone, Default)]
pub(crate) struct Written {
    /// The new `Stat` of each node whose data it set.
    pub(crate) stats: Vec<Stat>,
    /// The name of each node that it created, without its parent's path.
    pub(crate) names: Vec<String>,
}

/// What a watch has seen.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Change {
    Gone,
    Changed,
}

/// Why a request failed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Fault {
    /// The connection ended before the reply came. The request may or may not have taken effect.
    Unknown,
    /// The server is overloaded, and did nothing. A [`Link`](super::Link) sends such a request again.
    Throttled,
    /// It was not sent, since it was no longer wanted by then.
    Unwanted,
    NoNode,
    NodeExists,
    NotEmpty,
    BadVersion,
    NoAuth,
    /// A create was not sent, since the server does not show us the whole ACL that its node would inherit.
    CannotInherit,
    /// A multi was not sent, since the ACLs that its nodes inherit take it past the limit.
    TooLarge,
    Other(Cause),
}

impl Fault {
    /// An ephemeral node was refused to a session that only its own server knows.
    pub(super) fn local_session() -> Self {
        let cause =
            "the servers have localSessionsEnabled, so ephemeral nodes need localSessionsUpgradingEnabled=true too";
        Self::Other(format!("{cause} (code -120)").into())
    }

    /// As the error of trying to `action` the node at `path`.
    pub(crate) fn at(self, action: &'static str, path: &str) -> Error {
        let path = String::from(path);
        match self {
            Self::Unknown => Error::UnknownOutcome { path, source: None },
            Self::Throttled => Error::other(&path, action, "the server is overloaded (code -127)"),
            Self::Unwanted => Error::Cancelled,
            Self::NoNode => Error::NoNode { path },
            Self::NodeExists => Error::NodeExists { path },
            Self::NotEmpty => Error::NotEmpty { path },
            Self::BadVersion => Error::BadVersion { path },
            Self::NoAuth => Error::PermissionDenied { path, action },
            Self::CannotInherit => Error::PermissionDenied { path, action: INHERIT },
            Self::TooLarge => {
                let cause =
                    format!("with the ACLs that its nodes inherit, it is past the limit of {LONGEST_REQUEST} bytes");
                Error::invalid(format!("write to {path:?}"), cause)
            }
            Self::Other(cause) => Error::failed(&path, action, cause),
        }
    }
}

/// How long a node lives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Persistent,
    PersistentSequential,
    Container,
    Ephemeral,
    EphemeralSequential,
}

impl Mode {
    /// How many the server adds to the name.
    pub(super) fn digits(self) -> usize {
        if matches!(self, Self::PersistentSequential | Self::EphemeralSequential) { 10 } else { 0 }
    }
}

/// One step of a multi. A [`Link`](super::Link) gives a create whose `acl` is empty the one that its node inherits.
#[derive(Debug, Clone)]
pub(crate) enum Op {
    Check { path: String, version: Option<i32> },
    Create { path: String, data: Vec<u8>, mode: Mode, acl: Vec<Acl> },
    SetData { path: String, data: Vec<u8>, version: Option<i32> },
    Delete { path: String, version: Option<i32> },
}

impl Op {
    pub(crate) fn path(&self) -> &str {
        let (Self::Check { path, .. }
        | Self::Create { path, .. }
        | Self::SetData { path, .. }
        | Self::Delete { path, .. }) = self;
        path
    }

    /// Whether it creates an ephemeral node.
    pub(crate) fn is_ephemeral(&self) -> bool {
        matches!(self, Self::Create { mode: Mode::Ephemeral | Mode::EphemeralSequential, .. })
    }

    /// The same step on another path.
    pub(super) fn at(mut self, other: String) -> Self {
        let (Self::Check { path, .. }
        | Self::Create { path, .. }
        | Self::SetData { path, .. }
        | Self::Delete { path, .. }) = &mut self;
        *path = other;
        self
    }

    /// An upper bound on its bytes, on the wire and in the servers' logs. It leaves out the chroot.
    pub(crate) fn size(&self, config: &Config) -> usize {
        STEP_BYTES
            + self.path().len()
            + match self {
                Self::Create { data, mode, acl, .. } => mode.digits() + data.len() + config.stored_size(acl),
                Self::SetData { data, .. } => data.len(),
                Self::Check { .. } | Self::Delete { .. } => 0,
            }
    }
}
