//! At most one run per period, by a stamp whose time the servers set.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use crate::blocking::also_blocking;
use crate::clock::Clock;
use crate::error::Error;
use crate::fence::transaction::Transaction;
use crate::lock::Hold;
use crate::locker::Locker;
use crate::queue::Queues;
use crate::session::{Contents, Fault, Link, Mode, MultiFault, Op, Session, path};

also_blocking!(
    /// At most one run per period.
    impl Locker {
        /// Records that a run begins under `hold`, unless one on that path began less than `period` ago, in any process.
        ///
        /// A lock alone keeps runs from overlapping. This keeps a short job from running once on each host that starts
        /// it at about the same time. Both times are by the servers' clock, and only runs that call this count.
        ///
        /// The last start is the `mtime` of a persistent stamp, at `cooldowns` under the
        /// [`bookkeeping_path`](crate::Builder::bookkeeping_path), followed by the lock's path. The stamp is written
        /// only while the hold's node exists. Its data is `{"identity":…,"period_ms":…,"run":"<uuid>"}`, with the
        /// longest period that a run has used, or null. A node there without data is no stamp. The locker needs
        /// `CREATE` and `DELETE` on `cooldowns` and the parents below it, and `READ` and `WRITE` on the stamp.
        ///
        /// To allow a run early, pass a period of zero, or delete the stamp. If a wrong clock has put a stamp in the
        /// future, the next call starts its period again.
        ///
        /// ```
        /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
        /// # let zk = zklock_testcontainers::ZooKeeper::start()?;
        /// # let locker = zklock::Locker::connect(&zk.connect_string()).await?;
        /// let (report, period) = (locker.mutex("/jobs/report")?, std::time::Duration::from_secs(600));
        /// let guard = report.lock().await?;
        /// locker.start_cooldown(&guard, period).await?;
        /// guard.unlock().await?;
        ///
        /// let guard = report.lock().await?;
        /// assert!(matches!(locker.start_cooldown(&guard, period).await, Err(zklock::Error::CoolingDown { .. })));
        /// # Ok(()) }
        /// ```
        ///
        /// # Errors
        ///
        /// [`Error::CoolingDown`] if it is too early, [`Error::Lost`], [`Error::PermissionDenied`], [`Error::Unreachable`],
        /// or [`Error::InvalidInput`] for a multi-lock's hold or another locker's.
        ///
        /// # Cancel safety
        ///
        /// If the future is dropped or no server answers, the run may have been recorded.
        pub async fn start_cooldown(&self, hold: &Hold, period: Duration) -> Result<(), Error> {
            start(&self.queues, hold, period).await
        }
    }
);

async fn start(queues: &Arc<Queues>, hold: &Hold, period: Duration) -> Result<(), Error> {
    let invalid = |cause| Err(Error::invalid(format!("hold on {:?}", hold.path()), cause));
    if hold.client() != queues.client {
        return invalid("it comes from another locker");
    } else if hold.paths().count() > 1 {
        return invalid("a cooldown belongs to one path, and a multi-lock has several");
    }
    let (session, stamps) = (&queues.session, Stamps::new(queues));
    let stamp = stamps.path_of(hold.path());
    path::validate(&session.servers.chroot, &stamp)?;
    // After a lost reply, this shows whether the stamp is this call's.
    let run = session.clock.uuid().to_string();
    // A run that is let through early must not shorten the time for which `prune` keeps the stamp.
    let ours = |last: &[u8]| {
        let millis = u64::try_from(period.as_nanos().div_ceil(1_000_000)).unwrap_or(u64::MAX);
        let longest = Some(millis).filter(|millis| *millis > 0).max(parse(last)["period_ms"].as_u64());
        json!({ "identity": session.config.identity, "run": run, "period_ms": longest }).to_string().into_bytes()
    };
    loop {
        hold.check()?;
        let (theirs, write, mut runs) = (stamp.clone(), Transaction::new(queues.clone(), hold), true);
        let write = match session.ask(&stamp, move |link| read(link, theirs)).await? {
            None => write.create(&stamp, ours(&[])).with_parents(),
            Some((data, _)) if parse(&data)["run"] == run => return Ok(()),
            Some((data, stat)) => {
                // Without data, it is only the parent of other paths' stamps.
                if !data.is_empty() {
                    let now = stamps.servers_time().await?;
                    let remaining = period.saturating_sub(span(stat.mtime, now));
                    runs = remaining.is_zero();
                    if !runs && stat.mtime <= now {
                        return Err(Error::CoolingDown { path: hold.path().into(), remaining });
                    }
                }
                // A stamp from the future was written by a wrong clock. Writing it again has its period start now.
                let data = if runs { ours(&data) } else { data };
                // Readers, or the holders of permits, can get here together.
                write.check_version(&stamp, stat.version).set_data(&stamp, data)
            }
        };
        match write.commit().await {
            Err(Error::BadVersion { .. } | Error::NodeExists { .. } | Error::NoNode { .. }) => {}
            Err(Error::UnknownOutcome { .. }) => mark!("a cooldown's stamp loses its reply"),
            Ok(()) if !runs => return Err(Error::CoolingDown { path: hold.path().into(), remaining: period }),
            outcome => return outcome,
        }
    }
}

/// The tree that has each lock's stamp at that lock's path.
pub(crate) struct Stamps<'a> {
    session: &'a Session,
    root: String,
}

impl<'a> Stamps<'a> {
    pub(crate) fn new(queues: &'a Queues) -> Self {
        Self { session: &queues.session, root: path::join(&queues.bookkeeping, "cooldowns") }
    }

    pub(crate) fn path_of(&self, lock: &str) -> String {
        [&self.root, lock.trim_end_matches('/')].concat()
    }

    /// Those of `paths` that lie in this tree and hold no run back, each with its `mzxid`.
    pub(crate) async fn spent(&self, paths: impl Iterator<Item = &String>) -> Result<BTreeMap<String, i64>, Error> {
        let paths = Arc::<[String]>::from_iter(paths.filter(|path| path::is_below(path, &self.root)).cloned());
        if paths.is_empty() {
            return Ok(BTreeMap::new());
        }
        let (now, theirs) = (self.servers_time().await?, paths.clone());
        let read = move |link: Rc<Link>| async move {
            link.data_of_each(&theirs).await.map_err(|fault| fault.at("read", &theirs[0]))
        };
        let spent = |(path, node): (&String, Result<Option<Contents>, Fault>)| {
            let (data, stat) = node.ok()??;
            let period = || parse(&data)["period_ms"].as_u64().map(Duration::from_millis);
            (data.is_empty() || period()? <= span(stat.mtime, now)).then(|| (path.clone(), stat.mzxid))
        };
        Ok(paths.iter().zip(self.session.ask(&self.root, read).await?).filter_map(spent).collect())
    }

    async fn servers_time(&self) -> Result<i64, Error> {
        let root = self.root.clone();
        self.session.ask(&self.root, move |link| servers_time(link, root)).await
    }
}

/// Null for anything but JSON.
fn parse(stamp: &[u8]) -> Value {
    serde_json::from_slice(stamp).unwrap_or_default()
}

/// The time between two readings of the servers' clock, or zero.
fn span(earlier: i64, later: i64) -> Duration {
    Duration::from_millis(later.saturating_sub(earlier).try_into().unwrap_or(0))
}

async fn read(link: Rc<Link>, stamp: String) -> Result<Option<Contents>, Error> {
    link.synced(&stamp, async || link.data(&stamp).await.map_err(|fault| fault.at("read", &stamp))).await
}

/// In milliseconds. Only a write shows it, so this makes one that leaves nothing under `parent`.
async fn servers_time(link: Rc<Link>, parent: String) -> Result<i64, Error> {
    let (path, acl) = (path::join(&parent, &Clock::own().uuid().to_string()), link.config.node_acl.clone());
    let ops = [
        Op::Create { path: path.clone(), data: Vec::new(), mode: Mode::Persistent, acl },
        Op::SetData { path: path.clone(), data: Vec::new(), version: None },
        Op::Delete { path: path.clone(), version: None },
    ];
    loop {
        match link.multi(&ops).await {
            Ok(written) => {
                return written.stats.first().map(|stat| stat.mtime).ok_or(Fault::Unknown.at("write", &parent));
            }
            Err(MultiFault { fault: Fault::Unknown, .. }) => {}
            Err(MultiFault { fault: Fault::NoNode, .. }) => link.make_parents(&path).await?,
            Err(MultiFault { fault, .. }) => return Err(fault.at("write under", &parent)),
        }
    }
}
