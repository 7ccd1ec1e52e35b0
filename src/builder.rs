//! A locker's settings.

use std::time::Duration;

use crate::blocking;
use crate::error::Error;
use crate::locker::Locker;
use crate::queue::{Detector, Dialect, Queues, Upkeep, revocation_in};
use crate::session::{Acl, Config, Digest, Servers, Session, path};
use crate::time::block_on;

/// Settings for a [`Locker`]. They are checked when it connects, and apply to all its sessions.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let zk = zklock_testcontainers::ZooKeeper::start()?;
/// # let servers = zk.connect_string();
/// use std::time::Duration;
///
/// let locker = zklock::Locker::builder()
///     .session_timeout(Duration::from_secs(10))
///     .identity("billing-3")
///     .connect(&servers)
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Builder {
    config: Config,
    acl: Option<Vec<Acl>>,
    parent_acl: Option<Vec<Acl>>,
    keep_locker_nodes: bool,
    dialect: Dialect,
    detect_deadlocks: bool,
    enclosing: Vec<String>,
    bookkeeping: Option<String>,
}

impl Builder {
    /// How long the lock of a crashed holder stays taken. Default: 20 s.
    ///
    /// Holders ride out an outage of about a third of it. The server clamps it, by default to between 2
    /// and 20 ticks: see [`Locker::session_timeout`].
    pub fn session_timeout(mut self, timeout: Duration) -> Self {
        self.config.session_timeout = timeout;
        self
    }

    /// How long a call that has no deadline of its own, and does not wait for a holder, waits for an
    /// answer from a server: `connect`, `try_lock`, `unlock`, `close`, reads and writes. Default: 10 s.
    ///
    /// A call of several requests goes on while the servers answer, for up to six times as long per lock.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.config.connect_timeout = timeout;
        self
    }

    /// The data of this locker's nodes, which tells others who holds or waits. At most 4,096 bytes.
    /// Default: `host:pid`.
    pub fn identity(mut self, identity: impl Into<String>) -> Self {
        self.config.identity = identity.into();
        self
    }

    /// Adds credentials in ZooKeeper's `digest` scheme. Without TLS they travel in the clear.
    ///
    /// The server takes any password, so a wrong one shows later, as [`Error::PermissionDenied`].
    pub fn digest(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        self.config.digests.push(Digest { user: user.into(), password: password.into() });
        self
    }

    /// Authenticates with SASL DIGEST-MD5, as a user in the `Server` section of the servers' JAAS
    /// file. A wrong password is [`Error::AuthFailed`]. It replaces any earlier SASL setting, and
    /// does not encrypt. Needs the feature `sasl`.
    #[cfg(feature = "sasl")]
    pub fn sasl(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        let login = Digest { user: user.into(), password: password.into() };
        self.config.sasl = Some(crate::session::Sasl::DigestMd5(login));
        self
    }

    /// Authenticates with SASL GSSAPI, as whoever the process's Kerberos credentials name. Without a
    /// ticket, that is [`Error::AuthFailed`]. It replaces any earlier SASL setting, and does not
    /// encrypt. Needs the feature `kerberos`.
    ///
    /// `service` names the servers' principal. It is usually `zookeeper`, to which each server's host
    /// is added. If they all share one principal, write `zookeeper/host`.
    ///
    /// The system's GSSAPI library calls the KDC on the locker's own thread, so a slow KDC delays a reconnect.
    #[cfg(feature = "kerberos")]
    pub fn kerberos(mut self, service: impl Into<String>) -> Self {
        self.config.sasl = Some(crate::session::Sasl::Kerberos(crate::session::Principal(service.into())));
        self
    }

    /// Connects to every server over TLS, so the connect string must give their secure ports. A
    /// certificate that either side refuses is [`Error::AuthFailed`]. Needs the feature `tls`.
    ///
    /// If the process has no default rustls provider when the locker connects, aws-lc-rs becomes it.
    ///
    /// The locker thus works in a program that also links `ring`. To use another provider, install it before the first
    /// locker connects. Only the first address of a name that accepts a connection is used.
    #[cfg(feature = "tls")]
    pub fn tls(mut self, tls: crate::Tls) -> Self {
        self.config.tls = Some(tls);
        self
    }

    /// The ACL of every node that this locker makes.
    ///
    /// By default, a locker with credentials gives each node the ACL of the node above it, and all rights to
    /// itself. So a protected tree stays protected, and an open one open. A locker without credentials makes open nodes.
    ///
    /// To inherit, the locker reads the ACL above a node, which takes one more round trip for each node that it makes.
    /// A lock in steady use does not wait for that, since its contenders take an ACL that was read within the last
    /// minute.
    ///
    /// The server hides the digests in an ACL from whoever lacks `ADMIN` there, so such an ACL cannot be copied. Unless
    /// other lockers have only added those digests for themselves, the call fails with [`Error::PermissionDenied`] and
    /// asks for an explicit ACL.
    pub fn acl(mut self, acl: impl IntoIterator<Item = Acl>) -> Self {
        self.acl = Some(acl.into_iter().collect());
        self
    }

    /// A different ACL for the locker nodes and parents that it makes, the chroot among them. A locker
    /// node's ACL decides who may queue there, and who may break the lock.
    pub fn parent_acl(mut self, acl: impl IntoIterator<Item = Acl>) -> Self {
        self.parent_acl = Some(acl.into_iter().collect());
        self
    }

    /// Has every locker node that this locker uses stay for good, as kazoo's locks need. Default: off.
    ///
    /// By default a locker leaves the nodes of the 16 locks that it used last. It removes those of other locks when they have
    /// been idle for a minute, and when it closes. From 8,000 locks on it also removes the oldest. Each task that locks one new key
    /// after another adds up to five locks to that meanwhile, and as many again for each parent of its keys.
    /// It never removes a node that another kind of client has made, or that has data, children or an ACL of its own.
    ///
    /// These nodes stay too:
    ///
    /// - One that has ever had data, or that an earlier release or a call such as [`Locker::create`] has made.
    /// - One whose ACL forbids writes, or whose parent's ACL forbids deletes.
    /// - One under which [`Locker::create_sequential`] or [`Locker::presence_sequential`] has taken a number, or in
    ///   which a locker has seen another client's sequential node. Its numbers would start again.
    /// - A parent that has had other children than the locker nodes which this locker removed, for the same reason. So
    ///   that a key's parent can go, a locker also removes the idle locker nodes that others have left under it.
    /// - One in which a locker has met a kazoo contender, and all that this locker makes from then on. A kazoo `Lock`
    ///   makes its node only once. With [`Dialect::Kazoo`] a locker removes none.
    ///
    /// A crash leaves the nodes that the locker had yet to remove. So does an exit without [`Locker::close`], if
    /// removing them takes over a second. [`Locker::find_unused`] finds those. A key's parent can also stay if two
    /// lockers remove its children at the same time, or if one of them locks that parent itself. Only
    /// [`Locker::find_emptied`] finds such a parent, and flat keys avoid it.
    pub fn keep_locker_nodes(mut self, enabled: bool) -> Self {
        self.keep_locker_nodes = enabled;
        self
    }

    /// Makes locker nodes and their parents as containers, as Curator does, and leaves their removal to the
    /// server. That deletes an empty one together with its data. Default: they are persistent.
    pub fn container_parents(mut self, enabled: bool) -> Self {
        self.config.container_parents = enabled;
        self
    }

    /// Whether to turn Nagle's algorithm off on this locker's connections, which saves a free lock a
    /// round trip. Default: on. It works on Linux, where each handshake lists the process's open
    /// descriptors to find its socket.
    pub fn tcp_nodelay(mut self, enabled: bool) -> Self {
        self.config.tcp_nodelay = enabled;
        self
    }

    /// Whose node names the mutexes, read/write locks and elections use. Default: Curator's.
    pub fn dialect(mut self, dialect: Dialect) -> Self {
        self.dialect = dialect;
        self
    }

    /// Whether to find and break deadlocks among the callers that have this on, in any process. Default: off.
    ///
    /// Within about 3 s, one member of a cycle gets [`Error::Deadlock`]. It keeps what it holds, and the others go on
    /// once it has released that. A call takes part if it has no deadline. It counts as holding what its
    /// thread (for the blocking API), its [`Owner`](crate::Owner) and each `with_lock` around it hold.
    ///
    /// By turning this on, you say that none of those is released during the wait, as it could be by
    /// another branch of a `join!` or through a guard that has moved. A wait of under a second costs no request.
    ///
    /// Do not have a thread pool take guards and hand them back. Only tokio's `spawn_blocking` is safe for that, since
    /// each of its jobs counts as a separate caller.
    ///
    /// A timeout of over a century, such as `Duration::MAX`, counts as no deadline. A multi-lock also holds the paths
    /// that it has got so far. The victim is the member that joined its queue last, and never someone who merely waits
    /// in one of the cycle's queues.
    ///
    /// # Cycles that are not broken
    ///
    /// Besides those that docs/deadlocks.md lists, a cycle is left alone if:
    ///
    /// - A member has a deadline. The cycle ends when that passes.
    /// - A member waits for a cached mutex behind another caller of its own locker, or for a queue that has run out of
    ///   sequence numbers to drain. It has no node of its own by which others could see it wait.
    /// - A member is stopped or cut off. The cycle is broken when it is back, or ends with its session.
    /// - A member holds more locks than fit its note, which is about 800 with short paths. The note names those whose
    ///   paths sort first, and the locker logs a warning.
    ///
    /// # Method and cost
    ///
    /// A caller that has waited for a second, and holds something, writes a note: the ephemeral node
    /// `waits/<uuid>-note` under the [`bookkeeping_path`](Self::bookkeeping_path). A waiting writer of a read/write
    /// lock does so even if it holds nothing, because later readers wait behind it. A note costs two writes and a
    /// watch, and goes when the wait ends.
    ///
    /// While a locker has a note, it reads the others whenever they change: at most five times a second, and less often
    /// if there are thousands. While nothing changes it sends nothing, except to try again on notes that it may not
    /// read. If it cannot write or list notes, it tries again every session timeout.
    ///
    /// A locker that finds a cycle reads every node in it. A note can outlast a caller that has crashed or given up, so
    /// each other member must also confirm, by a write to its own note, that it still waits. Only then does the victim
    /// fail. All this takes a second and about eight round trips, so about 9 s when a round trip takes 1 s. The first
    /// note in a chroot takes four more round trips.
    pub fn detect_deadlocks(mut self, enabled: bool) -> Self {
        self.detect_deadlocks = enabled;
        self
    }

    /// For [`detect_deadlocks`](Self::detect_deadlocks): the [nodes](crate::Hold::node_path) of locks that another
    /// process holds until this one ends, as `zklock run` does. Every caller here counts as holding them.
    pub fn running_under(mut self, nodes: impl IntoIterator<Item: Into<String>>) -> Self {
        self.enclosing = nodes.into_iter().map(Into::into).collect();
        self
    }

    /// Where deadlock detection and cooldowns keep their nodes. All who share locks need the same. Default: `/zklock`.
    pub fn bookkeeping_path(mut self, path: impl Into<String>) -> Self {
        self.bookkeeping = Some(path.into());
        self
    }

    /// Whether connecting makes a missing chroot. Turn it off for a tool that only looks. Default: on.
    pub fn create_chroot(mut self, enabled: bool) -> Self {
        self.config.create_chroot = enabled;
        self
    }

    /// Opens a session, and makes the chroot if it is missing. Cancel safe.
    ///
    /// `servers` is a connect string as the JVM client takes it: `zk1:2181,zk2:2181/chroot`.
    ///
    /// Spaces, quotes, a trailing comma or slash, `\:` and a `zk://` prefix are fine. A name with several addresses,
    /// such as a headless service in Kubernetes, stands for all of them.
    ///
    /// The chroot goes once, at the end. A mistyped chroot would exclude nobody, so some characters in it are refused:
    /// white space, invisible characters, quotes, brackets, `,;:|?&#$%\` and look-alikes of ASCII punctuation.
    ///
    /// Credentials apply again after each reconnect and in each new session. [`Error::AuthFailed`] comes as soon as a
    /// refusal is known. A session that is refused at a reconnect keeps trying until it expires, and calls that time
    /// out meanwhile get that error. If a later session is refused, waiters and new calls fail with it. The locker
    /// keeps trying, and works again once a server accepts it.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] for a bad connect string or setting, [`Error::Unreachable`] after the
    /// connect timeout, [`Error::AuthFailed`], or [`Error::PermissionDenied`] for the chroot.
    pub async fn connect(self, servers: &str) -> Result<Locker, Error> {
        let locker = self.connect_lazy(servers)?;
        let session = &locker.queues.session;
        let chroot = Some(session.servers.chroot.as_str()).filter(|chroot| !chroot.is_empty());
        session.ask(chroot.unwrap_or("/"), |_| async { Ok(()) }).await?;
        Ok(locker)
    }

    /// As [`connect`](Self::connect), errors included, for threads.
    pub fn connect_blocking(self, servers: &str) -> Result<blocking::Locker, Error> {
        block_on(self.connect(servers)).map(blocking::Locker::from)
    }

    /// Returns at once and connects in the background, for a service that must start while
    /// ZooKeeper is down. Calls wait for the session within their own deadlines.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] for a bad connect string or setting.
    pub fn connect_lazy(mut self, servers: &str) -> Result<Locker, Error> {
        if [&self.acl, &self.parent_acl].into_iter().flatten().any(Vec::is_empty) {
            return Err(Error::invalid("ACL", "it needs at least one entry"));
        } else if let Some(cause) = revocation_in(self.config.identity.as_bytes()) {
            return Err(Error::invalid("identity", cause));
        }
        let inherits = self.config.has_credentials();
        self.config.node_acl = self.acl.unwrap_or_else(|| if inherits { Vec::new() } else { vec![Acl::open()] });
        self.config.parent_acl = self.parent_acl.unwrap_or_else(|| self.config.node_acl.clone());
        let upkeep = match (self.config.container_parents, self.keep_locker_nodes || self.dialect == Dialect::Kazoo) {
            (true, _) => Upkeep::LeaveToServer,
            (false, true) => Upkeep::Keep,
            (false, false) => Upkeep::Remove,
        };
        let servers = Servers::parse(servers)?;
        self.bookkeeping.iter().try_for_each(|path| path::validate(&servers.chroot, path)).map_err(
            |error| match error {
                Error::InvalidInput { what, cause, .. } => Error::invalid(format!("bookkeeping {what}"), cause),
                other => other,
            },
        )?;
        let bookkeeping = self.bookkeeping.unwrap_or_else(|| "/zklock".into());
        let detector = self.detect_deadlocks.then(|| Detector::new(self.enclosing));
        let session = Session::start(self.config, servers)?;
        Ok(Locker { queues: Queues::new(session, bookkeeping, detector, upkeep), dialect: self.dialect })
    }
}
