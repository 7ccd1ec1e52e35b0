//! The runs around this one, and whether it would wait for one of them, which waits for it.

use std::hash::{DefaultHasher, Hash, Hasher};

use nix::unistd::{Pid, getpid, getsid};
use zklock::{Locker, Participant, ParticipantKind};

use crate::args::Job;
use crate::failure::{DEADLOCK, Failure, USAGE};

pub(super) const HELD_VARIABLE: &str = "ZKLOCK_HELD";
/// Identifies the holds that no node's name does: a controller's by its session, and one on another store by its URL.
pub(super) const MARKS_VARIABLE: &str = "ZKLOCK_INTERNAL_MARKS";

/// What the enclosing runs held when they started their commands. They may have ended since.
pub(super) struct Held {
    pub(super) nodes: Vec<String>,
    /// A hash of what identifies the lock, and the process id of its agent.
    pub(super) marks: Vec<(u64, i32)>,
}

impl Held {
    pub(super) fn inherited(job: &Job) -> Result<Self, Failure> {
        let read = |name| std::env::var_os(name).filter(|text| !text.is_empty());
        let Some(text) = read(HELD_VARIABLE) else { return Ok(Self { nodes: Vec::new(), marks: Vec::new() }) };
        let nodes = match serde_json::from_slice(text.as_encoded_bytes()) {
            Err(error) if job.detects_deadlocks() => {
                let message = format!("{HELD_VARIABLE} must be a JSON list of paths, as zklock sets it: {error}");
                return Err(Failure::new(USAGE, message));
            }
            nodes => nodes.unwrap_or_default(),
        };
        let marks = read(MARKS_VARIABLE).and_then(|text| serde_json::from_slice(text.as_encoded_bytes()).ok());
        Ok(Self { nodes, marks: marks.unwrap_or_default() })
    }

    /// These, and that this agent holds `lock`.
    pub(super) fn with_mark(&self, lock: impl Hash) -> Self {
        Self { nodes: self.nodes.clone(), marks: [&self.marks[..], &[(hash(lock), getpid().as_raw())]].concat() }
    }

    /// Whether an agent around this one has marked `lock`, and still runs.
    pub(super) fn has_marked(&self, lock: impl Hash) -> bool {
        self.agents(lock).any(|agent| getsid(Some(agent)) == getsid(None))
    }

    fn agents(&self, lock: impl Hash) -> impl Iterator<Item = Pid> {
        let lock = hash(lock);
        self.marks.iter().filter(move |(marked, _)| *marked == lock).map(|(_, agent)| Pid::from_raw(*agent))
    }

    /// The job's queue on ZooKeeper and an enclosing holder in it, unless others could make room for the job.
    pub(super) async fn in_the_way(&self, locker: &Locker, job: &Job) -> Option<(Participant, Vec<Participant>)> {
        // Most nested runs are on another path, and send nothing. Only its last part is the same under any chroot.
        let lock = name(job.path());
        self.nodes.iter().find(|node| node.split('/').any(|part| part == lock))?;
        let queue = locker.participants(job.path()).await.ok()?;
        let needed = if let Job::Run { permits: Some(all), .. } = job { all.get() } else { 1 };
        let outer = queue.iter().filter(|holder| holder.holds && self.includes(holder)).nth(needed - 1)?;
        Some((outer.clone(), queue))
    }

    /// A contender's name has a UUID, so no other server or chroot has the same.
    fn includes(&self, holder: &Participant) -> bool {
        match holder.kind {
            ParticipantKind::Controller => self.agents(Some(holder.session_id)).next().is_some(),
            _ => self.nodes.iter().any(|node| name(node) == name(&holder.node_path)),
        }
    }
}

/// `holder` is the enclosing run, as the message is to name it.
pub(super) fn waits_for_itself(holder: &str, path: &str) -> Failure {
    let message = format!(
        "waiting would never end: {holder} holds {path:?} and waits for {path:?}, since this run is nested in it and \
         the lock is not reentrant; if that run does not wait for this one, unset {HELD_VARIABLE}"
    );
    Failure::new(DEADLOCK, message)
}

fn name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// A store's URL may have a password, so it does not go into the environment.
fn hash(lock: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    lock.hash(&mut hasher);
    hasher.finish()
}
