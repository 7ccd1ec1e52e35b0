//! The one error type.

use std::error::Error as StdError;
use std::fmt;
use std::ops::Deref;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::time::Duration;

pub(crate) use crate::reasons::{Blocker, DeadlockKind, Delay, LossReason, RecipeKind};

/// Why a call failed.
///
/// Paths are printed in quotes with control characters escaped, so a message is safe to show on a
/// terminal.
///
/// Where an error is about a multi-lock as a whole, `path` is its first path, and `other_paths` has the rest.
///
/// An error that was made from another, such as an `io::Error` or that of a store's client, returns it from
/// [`source`](StdError::source), unless it could quote a secret. The message already says what went wrong.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text explains its fields")]
pub enum Error {
    /// Someone else had the lock at `path` for as long as the call was allowed to wait. There is a `cause` if a
    /// store cannot tell whether the last holder has stopped, and is waiting out a [`Delay`](crate::store::Delay).
    #[error("lock {} is busy{}", name(path, other_paths), cause.as_ref().map_or(String::new(), |cause| format!(": {cause}")))]
    #[non_exhaustive]
    Busy { path: String, other_paths: Box<[String]>, cause: Option<Delay> },

    /// The call got no result from `servers` within `waited`. `answering` says whether they were slow
    /// or overloaded, as opposed to silent. If a locker or a store could not use them, `cause` says what its
    /// last attempts met, and `source` is the latest error among them. This says nothing about who has the lock.
    #[error(fmt = unreachable)]
    #[non_exhaustive]
    Unreachable {
        path: String,
        other_paths: Box<[String]>,
        servers: String,
        waited: Duration,
        answering: bool,
        cause: Option<Box<str>>,
        source: Option<Source>,
    },

    /// The hold on `path` has ended, for good.
    #[error("lock {} is no longer held: {reason}", name(path, other_paths))]
    #[non_exhaustive]
    Lost { path: String, other_paths: Box<[String]>, reason: LossReason },

    /// A transaction was refused because the term of `epoch`, on the controller node at `path`, is over.
    #[error("the controller at {path:?} has moved on from epoch {epoch}: {reason}; nothing was written")]
    #[non_exhaustive]
    ControllerMoved { path: String, epoch: i32, reason: LossReason },

    /// `resource` refused `token`, because it has seen `highest` from a later holder.
    #[error("{resource:?} has seen fencing token {highest}, so it refuses {token}; the lock has a newer holder")]
    #[non_exhaustive]
    StaleToken { resource: String, token: i64, highest: i64 },

    /// The locker was closed.
    #[error("the locker is closed; connect a new one")]
    Closed,

    /// The wait was ended through a `blocking::Cancel`. It left nothing behind.
    #[error("the wait was cancelled")]
    Cancelled,

    /// An argument or setting (`what`) was refused before anything was sent.
    #[error("invalid {what}: {cause}")]
    #[non_exhaustive]
    InvalidInput { what: String, cause: String, source: Option<Source> },

    /// The call would take the locker past one of its limits.
    #[error("cannot use {}: {cause}", name(path, other_paths))]
    #[non_exhaustive]
    LimitExceeded { path: String, other_paths: Box<[String]>, cause: String },

    /// An ACL forbids `action` on `path`.
    #[error(fmt = permission_denied)]
    #[non_exhaustive]
    PermissionDenied { path: String, action: &'static str },

    /// `servers` and this client did not accept each other's credentials.
    #[error("authentication with {servers} failed: {cause}")]
    #[non_exhaustive]
    AuthFailed { servers: String, cause: String, source: Option<Source> },

    /// The caller would wait for a lock that it holds itself, for callers that wait for it, or for a task that
    /// cannot run while it blocks their thread.
    ///
    /// `cycle` is empty unless [`detect_deadlocks`](crate::Builder::detect_deadlocks) has found one. It
    /// starts with the lock at `path`, the holder of each lock waits for the next, and the caller holds the last.
    #[error(fmt = deadlock)]
    #[non_exhaustive]
    Deadlock { path: String, cause: DeadlockKind, cycle: Vec<Blocker> },

    /// A run under the lock at `path` began too lately for another. It may start in `remaining`.
    #[error("lock {path:?} is cooling down from its last run, for another {remaining:?}")]
    #[non_exhaustive]
    CoolingDown { path: String, remaining: Duration },

    /// A thread or a task released a lock that it had not acquired.
    #[error("this thread or task has not acquired lock {path:?}, so it cannot release it")]
    #[non_exhaustive]
    NotOwner { path: String },

    /// `path` is in use by a recipe that would not exclude this one. `recipe` is the one to use.
    #[error("{path:?} is in use by another kind of lock; use {recipe} there, or choose another path")]
    #[non_exhaustive]
    WrongRecipe { path: String, recipe: RecipeKind },

    /// `path` has handed out its last sequence number and could not be re-created.
    #[error(
        "{path:?} has run out of sequence numbers and cannot be re-created, because {cause}; \
         delete it while nobody holds the lock, or choose another path"
    )]
    #[non_exhaustive]
    SequenceExhausted { path: String, cause: String },

    /// A write was sent and its reply was lost. It may or may not have taken effect.
    #[error("the reply to a write to {path:?} was lost; the write may have taken effect, or may yet do so")]
    #[non_exhaustive]
    UnknownOutcome { path: String, source: Option<Source> },

    /// The node at `path`, or for a create its parent, does not exist.
    #[error("node {path:?} or its parent does not exist")]
    #[non_exhaustive]
    NoNode { path: String },

    /// The node at `path` exists already.
    #[error("node {path:?} already exists")]
    #[non_exhaustive]
    NodeExists { path: String },

    /// The node at `path` cannot be deleted while it has children.
    #[error("node {path:?} has children; delete them first")]
    #[non_exhaustive]
    NotEmpty { path: String },

    /// The node at `path`, or a row of that table, is not at the expected version.
    #[error("{path:?} has changed since it was read")]
    #[non_exhaustive]
    BadVersion { path: String },

    /// The node at `path` holds something other than what the recipe keeps there.
    #[error("cannot read node {path:?}: {cause}")]
    #[non_exhaustive]
    BadData { path: String, cause: String, source: Option<Source> },

    /// Any other refusal, by the server or the operating system.
    #[error("cannot {action} {path:?}: {cause}")]
    #[non_exhaustive]
    Other { path: String, action: &'static str, cause: String, source: Option<Source> },
}

/// For a fake, or a [store of your own](crate::store::Grant).
impl Error {
    /// An [`Error::Busy`].
    pub fn busy(path: &str) -> Self {
        Self::Busy { path: path.into(), other_paths: Box::default(), cause: None }
    }

    /// An [`Error::Unreachable`], for servers that were silent.
    pub fn unreachable(path: &str, servers: &str, waited: Duration) -> Self {
        Self::unanswered(path, servers, waited, false, None)
    }

    /// An [`Error::Lost`].
    pub fn lost(path: &str, reason: LossReason) -> Self {
        Self::Lost { path: path.into(), other_paths: Box::default(), reason }
    }

    /// An [`Error::Other`]. `action` is a verb, such as "lock".
    pub fn other(path: &str, action: &'static str, cause: impl ToString) -> Self {
        Self::failed(path, action, cause.to_string())
    }

    /// For a wait that can be refused without asking anyone.
    pub(crate) fn deadlock(path: &str, cause: DeadlockKind) -> Self {
        Self::Deadlock { path: path.into(), cause, cycle: Vec::new() }
    }

    pub(crate) fn invalid(what: impl Into<String>, cause: impl Into<Cause>) -> Self {
        let Cause { text, source } = cause.into();
        Self::InvalidInput { what: what.into(), cause: text, source }
    }

    pub(crate) fn failed(path: &str, action: &'static str, cause: impl Into<Cause>) -> Self {
        let Cause { text, source } = cause.into();
        Self::Other { path: path.into(), action, cause: text, source }
    }

    pub(crate) fn auth_failed(servers: &str, Cause { text, source }: Cause) -> Self {
        Self::AuthFailed { servers: servers.into(), cause: text, source }
    }

    pub(crate) fn bad_data(path: &str, cause: impl Into<Cause>) -> Self {
        let Cause { text, source } = cause.into();
        Self::BadData { path: path.into(), cause: text, source }
    }

    pub(crate) fn unanswered(
        path: &str,
        servers: &str,
        waited: Duration,
        answering: bool,
        cause: Option<Cause>,
    ) -> Self {
        let (path, other_paths, servers) = (path.into(), Box::default(), servers.into());
        let (cause, source) = cause.map_or((None, None), |cause| (Some(cause.text.into()), cause.source));
        Self::Unreachable { path, other_paths, servers, waited, answering, cause, source }
    }

    pub(crate) fn limit(path: &str, cause: String) -> Self {
        Self::LimitExceeded { path: path.into(), other_paths: Box::default(), cause }
    }

    /// The same error about the lock that covers `paths`, if it is of a kind that can be about several.
    pub(crate) fn about<'a>(mut self, mut paths: impl Iterator<Item = &'a str>) -> Self {
        if let Self::Busy { path, other_paths, .. }
        | Self::Unreachable { path, other_paths, .. }
        | Self::Lost { path, other_paths, .. }
        | Self::LimitExceeded { path, other_paths, .. } = &mut self
            && let Some(first) = paths.next()
        {
            (*path, *other_paths) = (first.into(), paths.map(String::from).collect());
        }
        self
    }
}

/// The error that an [`Error`] was made from. It derefs to that error, so it can be downcast.
///
/// ```
/// fn io_kind(error: &zklock::Error) -> Option<std::io::ErrorKind> {
///     Some(std::error::Error::source(error)?.downcast_ref::<std::io::Error>()?.kind())
/// }
/// ```
#[derive(Clone)]
pub struct Source(Arc<dyn StdError + Send + Sync>);

impl Source {
    pub(crate) fn new(error: impl StdError + Send + Sync + 'static) -> Self {
        Self(Arc::new(error))
    }
}

impl Deref for Source {
    type Target = dyn StdError + Send + Sync;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

/// Shows only the message. The details of a database's error can quote a whole row.
impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0.to_string())
    }
}

/// Any two are equal, since few errors can be compared. An [`Error`]'s other fields tell it from others.
impl PartialEq for Source {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Source {}
impl UnwindSafe for Source {}
impl RefUnwindSafe for Source {}

/// The `cause` and the `source` of an [`Error`] that is yet to be made. Neither may hold a secret.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Cause {
    pub(crate) text: String,
    pub(crate) source: Option<Source>,
}

impl Cause {
    pub(crate) fn new(text: impl Into<String>, source: impl StdError + Send + Sync + 'static) -> Self {
        Self { text: text.into(), source: Some(Source::new(source)) }
    }

    /// In the error's own words.
    pub(crate) fn of(source: impl StdError + Send + Sync + 'static) -> Self {
        Self::new(source.to_string(), source)
    }

    /// The same source in other words.
    pub(crate) fn reworded(self, text: impl Into<String>) -> Self {
        Self { text: text.into(), ..self }
    }
}

impl<T: Into<String>> From<T> for Cause {
    fn from(text: T) -> Self {
        Self { text: text.into(), source: None }
    }
}

/// Logs show only the text.
impl fmt::Debug for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.text)
    }
}

fn name(path: &str, other_paths: &[String]) -> String {
    if other_paths.is_empty() { format!("{path:?}") } else { format!("{path:?} and {} more", other_paths.len()) }
}

#[allow(clippy::too_many_arguments, reason = "thiserror passes every field")]
fn unreachable(
    path: &str,
    other_paths: &[String],
    servers: &str,
    waited: &Duration,
    answering: &bool,
    cause: &Option<Box<str>>,
    _: &Option<Source>,
    f: &mut fmt::Formatter,
) -> fmt::Result {
    let lock = name(path, other_paths);
    if let Some(cause) = cause {
        write!(f, "no answer about {lock} from {servers} within {waited:?}: {cause}")
    } else if *answering {
        write!(f, "{lock} needs more than {waited:?} at the pace at which {servers} answers; allow more time")
    } else {
        write!(f, "no answer about {lock} from {servers} within {waited:?}; check that a server is up and reachable")
    }
}

/// The action of an [`Error::PermissionDenied`] for an ACL that the server does not show in full.
pub(crate) const INHERIT: &str = "inherit an ACL for";

fn permission_denied(path: &str, action: &str, f: &mut fmt::Formatter) -> fmt::Result {
    write!(f, "no permission to {action} {path:?}; check the locker's credentials and the ACLs on the path")?;
    let remedy = ", and give the locker an explicit `acl` if it is not meant to have the ADMIN right there";
    f.write_str(if action == INHERIT { remedy } else { "" })
}

fn deadlock(path: &str, cause: &DeadlockKind, cycle: &[Blocker], f: &mut fmt::Formatter) -> fmt::Result {
    write!(f, "waiting for lock {path:?} would never end: {cause}{}", if cycle.is_empty() { "" } else { ": " })?;
    write_cycle(cycle, f)
}

pub(crate) fn write_cycle(cycle: &[Blocker], f: &mut fmt::Formatter) -> fmt::Result {
    for (index, Blocker { path, holder, .. }) in cycle.iter().enumerate() {
        let next = &cycle[(index + 1) % cycle.len()].path;
        write!(f, "{}{holder:?} holds {path:?} and waits for {next:?}", if index == 0 { "" } else { "; " })?;
    }
    Ok(())
}

/// The innermost message of a client's error. The outer ones say no more than "transport error".
#[cfg(any(feature = "consul", feature = "etcd", feature = "kubernetes", feature = "postgres"))]
pub(crate) fn root_cause(error: &dyn StdError) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
