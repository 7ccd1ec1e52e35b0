//! ZooKeeper writes that commit only while a hold's node exists.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use futures_util::future::try_join_all;

use super::steps::{Found, IfExists, Step, Steps};
use crate::blocking::also_blocking;
use crate::error::{Error, LossReason};
use crate::lock::Hold;
use crate::queue::Queues;
use crate::session::{Fault, Link, Mode, MultiFault, Op, Stat, path};

/// How often a transaction is planned, if others keep creating and deleting the nodes that its plan depends on.
const MOST_PLANS: usize = 32;

/// Writes that the server commits together, and only while the hold's node still exists.
///
/// However long the holder is paused, its writes cannot land after the next holder's. Steps run in
/// the order given, and may take up 1,000,000 bytes in all, with their paths and the ACLs that the server stores.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let zk = zklock_testcontainers::ZooKeeper::start()?;
/// # let locker = zklock::Locker::connect(&zk.connect_string()).await?;
/// let guard = locker.mutex("/plan-lock")?.lock().await?;
/// locker.transaction(&guard).create("/plan", "draft").set_data("/plan", "final").commit().await?;
/// assert_eq!(locker.read("/plan").await?.0, b"final");
/// # Ok(()) }
/// ```
///
/// One that is never committed writes nothing, so the compiler objects, also to the blocking form:
///
/// ```compile_fail
/// #![deny(unused_must_use)]
/// fn careless(locker: zklock::blocking::Locker, hold: zklock::Hold) {
///     locker.transaction(&hold).create("/plan", "draft");
/// }
/// ```
///
/// # After a lost reply
///
/// [`Error::UnknownOutcome`] means that the writes have landed, may yet land, or never will. To repeat them
/// safely, have the transaction check the version of a node that it also sets. Then only one of the copies
/// can land, and if only the holder writes that node, [`Error::BadVersion`] on a repeat means that one has.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let zk = zklock_testcontainers::ZooKeeper::start()?;
/// # let locker = zklock::Locker::connect(&zk.connect_string()).await?;
/// # let guard = locker.mutex("/plan-lock")?.lock().await?;
/// # locker.create("/plan", "").await?;
/// use zklock::Error;
///
/// let (_, plan) = locker.read("/plan").await?;
/// let once = locker.transaction(&guard).check_version("/plan", plan.version).set_data("/plan", "next");
/// let mut in_doubt = false;
/// loop {
///     match once.clone().commit().await {
///         Err(Error::UnknownOutcome { .. }) => in_doubt = true,
///         Err(Error::Unreachable { .. }) => {}
///         Err(Error::BadVersion { .. }) if in_doubt => break,
///         outcome => break outcome?,
///     }
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use = "a transaction does nothing until it is committed"]
pub struct Transaction {
    queues: Arc<Queues>,
    hold: Hold,
    steps: Steps,
}

also_blocking!(
    /// The steps, and the commit.
    impl Transaction {
        /// Creates a persistent node, with the locker's [`acl`](crate::Builder::acl). Its parent must exist,
        /// unless the transaction is [`with_parents`](Self::with_parents).
        pub fn create(self, path: &str, data: impl Into<Vec<u8>>) -> Self {
            self.push_create(path, data.into(), Mode::Persistent, IfExists::Fail)
        }

        /// Creates a node that goes with the locker's present session, and not with the hold. Unlike a
        /// [`Presence`](crate::Presence), it does not come back.
        pub fn create_ephemeral(self, path: &str, data: impl Into<Vec<u8>>) -> Self {
            self.push_create(path, data.into(), Mode::Ephemeral, IfExists::Fail)
        }

        /// As [`create_ephemeral`](Self::create_ephemeral), in place of any session's ephemeral node at `path`. So a new
        /// leader can publish its address while the last one's process lives. A persistent node there is [`Error::NodeExists`].
        /// The commit takes one more round trip, to see what is there.
        pub fn replace_ephemeral(self, path: &str, data: impl Into<Vec<u8>>) -> Self {
            self.push_create(path, data.into(), Mode::Ephemeral, IfExists::Replace)
        }

        /// Replaces a node's data if it exists, and otherwise [creates](Self::create) it. The commit then
        /// takes one more round trip, to see which. It fails if the node is another session's ephemeral one, which would take the data with it.
        pub fn create_or_set(self, path: &str, data: impl Into<Vec<u8>>) -> Self {
            self.push_create(path, data.into(), Mode::Persistent, IfExists::Set)
        }

        /// Has every create of this transaction, earlier or later, make its missing parents too. They are
        /// persistent, and fenced like the rest. The commit then takes one more round trip, to see which are missing.
        pub fn with_parents(mut self) -> Self {
            self.steps.parents = true;
            self
        }

        /// Replaces a node's data.
        pub fn set_data(self, path: &str, data: impl Into<Vec<u8>>) -> Self {
            self.push(Op::SetData { path: path.into(), data: data.into(), version: None })
        }

        /// Deletes a node that has no children.
        pub fn delete(self, path: &str) -> Self {
            self.push(Op::Delete { path: path.into(), version: None })
        }

        /// Requires that a node is at `version`, from its [`Stat`](crate::Stat).
        pub fn check_version(self, path: &str, version: i32) -> Self {
            self.push(Op::Check { path: path.into(), version: Some(version) })
        }

        /// Sends the writes, once.
        ///
        /// # Errors
        ///
        /// [`Error::UnknownOutcome`] if the reply was lost: see [above](Self#after-a-lost-reply). After any other error nothing was written:
        /// [`Error::Lost`] if the hold has ended, or [`Error::ControllerMoved`] if it is a
        /// [`Term`](crate::Term)'s; [`Error::InvalidInput`] for a bad path, too much data or
        /// another locker's hold, [`Error::LimitExceeded`] for too many ephemeral nodes, [`Error::Unreachable`], or the failure of a step ([`Error::NoNode`],
        /// [`Error::NodeExists`], [`Error::NotEmpty`], [`Error::BadVersion`],
        /// [`Error::PermissionDenied`]).
        ///
        /// # Cancel safety
        ///
        /// If the future is dropped, the outcome is unknown. The writes are fenced all the same.
        pub async fn commit(self) -> Result<(), Error> {
            self.send().await.map_err(|error| match self.hold.counter() {
                Some(counter) => (counter.explain)(error),
                None => error,
            })
        }
    }
);

impl Transaction {
    pub(crate) fn new(queues: Arc<Queues>, hold: &Hold) -> Self {
        Self { queues, hold: hold.clone(), steps: Steps::default() }
    }

    fn push(mut self, op: Op) -> Self {
        self.steps.list.push(Step { op, if_exists: IfExists::Fail });
        self
    }

    fn push_create(mut self, path: &str, data: Vec<u8>, mode: Mode, if_exists: IfExists) -> Self {
        let acl = self.queues.session.config.node_acl.clone();
        self.steps.list.push(Step { op: Op::Create { path: path.into(), data, mode, acl }, if_exists });
        self
    }

    async fn send(&self) -> Result<(), Error> {
        let Self { queues, hold, steps } = self;
        if hold.client() != queues.client {
            return Err(Error::invalid(format!("hold on {:?}", hold.path()), "it comes from another locker"));
        }
        steps.list.iter().try_for_each(|step| path::validate(&queues.session.servers.chroot, step.op.path()))?;
        // Whatever exists, the writes take at least this much.
        let last = steps.list.last().map_or("/", |step| step.op.path());
        queues.session.check_size(last, steps.least())?;
        let room = &queues.session.room;
        room.check(
            last,
            steps.list.iter().filter(|step| step.op.is_ephemeral()).map(|step| room.bytes(step.op.path())).sum(),
        )?;
        let (questions, mut plans) = (Arc::<[String]>::from(steps.questions()), 0);
        loop {
            hold.check()?;
            let found = questions.iter().map(String::as_str).zip(self.look_up(&questions).await?).collect();
            let (ops, races): (Vec<_>, Vec<_>) = steps.plan(found, &queues.session.config)?.into_iter().unzip();
            let paths = Vec::from_iter(ops.iter().map(|op| op.path().to_owned()));
            let Err(MultiFault { step, fault }) = self.send_fenced(ops).await? else { return Ok(()) };
            plans += 1;
            if plans == MOST_PLANS || !step.and_then(|step| races.get(step)).is_some_and(|races| races.contains(&fault))
            {
                let path = step.and_then(|step| paths.get(step)).or(paths.last());
                return Err(fault.at("write", path.map_or(hold.path(), String::as_str)));
            }
        }
    }

    /// What is at each of `paths`.
    async fn look_up(&self, paths: &Arc<[String]>) -> Result<Vec<Found>, Error> {
        let Some(first) = paths.first() else { return Ok(Vec::new()) };
        let paths = paths.clone();
        let look = move |link: Rc<Link>| async move {
            let find = async |path: &String| match link.stat(path).await {
                Ok(None) => Ok(Found::Missing),
                Ok(Some(Stat { ephemeral_owner: 0, .. })) | Err(Fault::NoAuth) => Ok(Found::Lasting),
                Ok(Some(Stat { ephemeral_owner, version, .. })) => {
                    Ok(Found::Ephemeral { is_ours: ephemeral_owner == link.session_id(), version: Some(version) })
                }
                Err(fault) => Err(fault.at("read", path)),
            };
            link.synced(&paths[0], || try_join_all(paths.iter().map(find))).await
        };
        self.queues.session.ask(first, look).await
    }

    /// Commits `ops` behind the checks of the hold. The step of a fault is an index into `ops`.
    async fn send_fenced(&self, ops: Vec<Op>) -> Result<Result<(), MultiFault>, Error> {
        let Self { queues, hold, .. } = self;
        let fences = hold.node_paths().into_iter().map(|path| Op::Check { path: path.into(), version: None });
        let nodes = fences.len();
        let counter = hold.counter().map(|at| Op::Check { path: at.path.to_string(), version: Some(at.version) });
        let mut steps: Vec<_> = fences.chain(counter).collect();
        let fences = steps.len();
        let fence_paths = Vec::from_iter(steps.iter().map(|step| step.path().to_owned()));
        let shares = ops.iter().filter(|op| op.is_ephemeral()).map(|op| queues.share(op.path()).map(Arc::new));
        let (shares, nothing_written) = (shares.collect::<Result<_, _>>()?, self.count_rewrites(&ops));
        steps.extend(ops);
        let outcome = queues.session.commit_with(steps, Some(hold.clone()), shares).await;
        if !matches!(outcome, Ok(Ok(_) | Err(MultiFault { fault: Fault::Unknown, .. }))) {
            nothing_written();
        }
        match outcome {
            Ok(Ok(_)) => Ok(Ok(())),
            Ok(Err(MultiFault { step: Some(step), fault })) if step < fences => Err(match fault {
                Fault::NoNode => hold.error(hold.end(LossReason::NodeDeleted)),
                Fault::BadVersion => hold.error(hold.end(LossReason::Superseded)),
                fault => fault.at("write", &fence_paths[step]),
            }),
            Ok(Err(MultiFault { step, fault })) => Ok(Err(MultiFault { step: step.map(|step| step - fences), fault })),
            Err(Error::InvalidInput { what, cause, .. }) if nodes > 1 => {
                Err(Error::invalid(what, format!("{cause}; that includes a check of each of the hold's {nodes} nodes")))
            }
            Err(error) => Err(error),
        }
    }

    /// Notes how often `ops` have a holder rewrite its own node. Calling the result takes that back.
    fn count_rewrites(&self, ops: &[Op]) -> impl FnOnce() + use<'_> {
        let count = self.hold.counter().and_then(|counter| counter.rewrites.as_ref());
        let own = ops.iter().filter(|op| matches!(op, Op::SetData { path, .. } if path == self.hold.node_path()));
        let rewrites = own.count() as u32;
        count.inspect(|count| _ = count.fetch_add(rewrites, SeqCst));
        move || _ = count.inspect(|count| _ = count.fetch_sub(rewrites, SeqCst))
    }
}

impl std::fmt::Debug for Transaction {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let paths: Vec<_> = self.steps.list.iter().map(|step| step.op.path()).collect();
        f.debug_struct("Transaction").field("hold", &self.hold).field("paths", &paths).finish()
    }
}
