//! Access control entries for the nodes that a locker makes.

use std::fmt;
use std::ops::BitOr;

use zookeeper_client as zk;

/// What an [`Acl`] entry allows. Combine with `|`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Permissions(zk::Permission);

impl Permissions {
    /// Read a node's data and list its children.
    pub const READ: Self = Self(zk::Permission::READ);
    /// Set a node's data.
    pub const WRITE: Self = Self(zk::Permission::WRITE);
    /// Create children. On a locker node: join the queue.
    pub const CREATE: Self = Self(zk::Permission::CREATE);
    /// Delete children. On a locker node: leave the queue, or break the lock.
    pub const DELETE: Self = Self(zk::Permission::DELETE);
    /// Change a node's ACL.
    pub const ADMIN: Self = Self(zk::Permission::ADMIN);
    /// All five.
    pub const ALL: Self = Self(zk::Permission::ALL);
}

impl BitOr for Permissions {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// One entry of a ZooKeeper access control list.
///
/// ```
/// use zklock::{Acl, Locker, Permissions};
///
/// let builder = Locker::builder()
///     .digest("billing", "s3cret")
///     .acl([Acl::creator(Permissions::ALL), Acl::anyone(Permissions::READ)]);
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Acl(pub(super) zk::Acl);

impl Acl {
    /// An entry in any scheme that the server knows, such as `digest`, `sasl`, `x509` or `ip`.
    pub fn new(scheme: &str, id: &str, permissions: Permissions) -> Self {
        Self(zk::Acl::new(permissions.0, zk::AuthId::new(scheme, id)))
    }

    /// An entry for everyone (`world:anyone`).
    pub fn anyone(permissions: Permissions) -> Self {
        Self::new("world", "anyone", permissions)
    }

    /// An entry for whoever has the credentials of the locker that creates the node (`auth:`).
    pub fn creator(permissions: Permissions) -> Self {
        Self::new("auth", "", permissions)
    }

    /// Everything for anyone.
    pub(crate) fn open() -> Self {
        Self::anyone(Permissions::ALL)
    }

    /// What a locker with credentials gives a node under one that has the ACL `above`. `None` if that cannot be copied.
    pub(super) fn inherited_from(above: &[Self]) -> Option<Vec<Self>> {
        // Some entry lets the locker create the node. If every such entry allows everything, it needs none of its own.
        let is_partial = |entry: &Self| entry.allows(Permissions::CREATE) && !entry.allows(Permissions::ALL);
        let creator = Self::creator(Permissions::ALL);
        let is_covered = above.contains(&Self::open()) || above.contains(&creator) || !above.iter().any(is_partial);
        let acl = above.iter().cloned().chain((!is_covered).then_some(creator));
        (!above.is_empty() && !above.iter().any(Self::is_masked)).then(|| acl.collect())
    }

    /// Whether `below` is `above` and nothing else but logins with all rights, as lockers add them for themselves.
    pub(crate) fn is_heir(below: &[Self], above: &[Self]) -> bool {
        let added = |entry: &Self| entry.needs_login() && entry.allows(Permissions::ALL);
        above.iter().all(|entry| below.contains(entry))
            && below.iter().all(|entry| above.contains(entry) || added(entry))
    }

    /// Whether both can have come from one ACL, to which different lockers have added themselves.
    pub(crate) fn are_kin(one: &[Self], other: &[Self]) -> bool {
        let common = Vec::from_iter(one.iter().filter(|entry| other.contains(entry)).cloned());
        common.iter().any(|entry| entry.allows(Permissions::CREATE))
            && Self::is_heir(one, &common)
            && Self::is_heir(other, &common)
    }

    fn allows(&self, rights: Permissions) -> bool {
        self.0.permission().has(rights.0)
    }

    fn needs_login(&self) -> bool {
        !matches!(self.0.scheme(), "world" | "ip")
    }

    pub(crate) fn lets_create_without_login(&self) -> bool {
        !self.needs_login() && self.allows(Permissions::CREATE)
    }

    /// The server hides digests from a reader without `ADMIN`, and such an entry cannot be copied.
    pub(crate) fn is_masked(&self) -> bool {
        self.0.scheme() == "digest" && self.0.id().ends_with(":x")
    }

    /// Its bytes as a server stores it. `creator` is what the server puts in place of an entry for the creator.
    pub(super) fn size(&self, creator: usize) -> usize {
        let sent = Self::size_of(self.0.scheme(), self.0.id().len());
        if self.0.scheme() == "auth" { sent.max(creator) } else { sent }
    }

    /// The bytes of an entry whose id has `id` bytes.
    pub(super) fn size_of(scheme: &str, id: usize) -> usize {
        12 + scheme.len() + id
    }
}

impl fmt::Debug for Acl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A digest id ends in an unsalted hash of the password.
        let id = self.0.id();
        let id = if self.0.scheme() == "digest" { id.split(':').next().unwrap_or_default() } else { id };
        write!(f, "Acl({}:{id:?}, {})", self.0.scheme(), self.0.permission())
    }
}
