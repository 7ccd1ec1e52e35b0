//! Who holds a lock and who waits for it, and asking them to go.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;

use super::{Kind, Listing, PERMITS, Queues, REVOKE, REVOKED, Seat, TURNSTILE};
use crate::error::Error;
use crate::lock::{FencingToken, Participant, ParticipantKind};
use crate::session::{Fault, Link, MultiFault, Op, Stat, path};

impl Participant {
    fn new(node_path: String, kind: ParticipantKind, data: &[u8], stat: &Stat) -> Self {
        Self {
            identity: String::from_utf8_lossy(if data.starts_with(REVOKED) { REVOKE } else { data }).into_owned(),
            data: own_data(data).unwrap_or(data).into(),
            kind,
            holds: false,
            token: FencingToken::new(stat.czxid),
            since: SystemTime::UNIX_EPOCH + Duration::from_millis(stat.ctime.try_into().unwrap_or(0)),
            session_id: stat.ephemeral_owner,
            node_path,
            mzxid: stat.mzxid,
        }
    }
}

/// What a contender has put into its node. `None` if a revocation has replaced that.
pub(super) fn own_data(data: &[u8]) -> Option<&[u8]> {
    (data != REVOKE).then(|| data.strip_prefix(REVOKED).unwrap_or(data))
}

impl From<Kind> for ParticipantKind {
    fn from(kind: Kind) -> Self {
        match kind {
            Kind::Mutex | Kind::KazooWrite => Self::Mutex,
            Kind::Read | Kind::KazooRead => Self::Read,
            Kind::Write => Self::Write,
            Kind::Permit => Self::Permit,
            Kind::Latch => Self::Latch,
            Kind::Stranger => Self::Unknown,
        }
    }
}

impl Queues {
    /// The participants at `path` in queue order, whichever recipe is in use there.
    pub(crate) async fn participants(&self, path: &Arc<str>) -> Result<Vec<Participant>, Error> {
        let lock = path.clone();
        let read = move |link: std::rc::Rc<Link>| {
            let path = lock.clone();
            async move { link.synced(&path, || everyone(&link, &path)).await }
        };
        self.session.look(path, read).await
    }

    /// Asks a participant to let go. False if it has gone already.
    pub(crate) async fn revoke(&self, participant: &Participant) -> Result<bool, Error> {
        let path = participant.node_path.clone();
        if participant.kind == ParticipantKind::Latch {
            let cause = "it is a latch's, and rewriting that strands Curator's next candidate; evict it instead";
            return Err(Error::invalid(format!("node to revoke {path:?}"), cause));
        }
        if participant.kind == ParticipantKind::Controller {
            let cause = "it is a controller's, whose data the brokers read; evict it instead";
            return Err(Error::invalid(format!("node to revoke {path:?}"), cause));
        }
        self.alter(Op::SetData { path, data: REVOKE.into(), version: None }, "revoke").await
    }

    /// Deletes a participant's node. False if it has gone already.
    pub(crate) async fn evict(&self, participant: &Participant) -> Result<bool, Error> {
        if participant.kind == ParticipantKind::Controller {
            let (path, czxid) = (&participant.node_path, participant.token.get());
            let seat = Seat { id: self.lock_id(path)?, counter: format!("{path}_epoch").into() };
            let vacate = move |link: std::rc::Rc<Link>| {
                let seat = seat.clone();
                async move { seat.vacate(&link, czxid).await }
            };
            return self.session.ask(path, vacate).await;
        }
        self.alter(Op::Delete { path: participant.node_path.clone(), version: None }, "delete").await
    }

    /// A contender's name is never used twice, so this is safe to repeat.
    async fn alter(&self, op: Op, action: &'static str) -> Result<bool, Error> {
        let path = op.path().to_owned();
        path::validate_node(&self.session.servers.chroot, &path)?;
        let alter = move |link: std::rc::Rc<Link>| {
            let op = op.clone();
            async move {
                let mut maybe_done = false;
                loop {
                    match link.multi(std::slice::from_ref(&op)).await {
                        Ok(_) => return Ok(true),
                        Err(MultiFault { fault: Fault::NoNode, .. }) => return Ok(maybe_done),
                        Err(MultiFault { fault: Fault::Unknown, .. }) => maybe_done = true,
                        Err(MultiFault { fault, .. }) => return Err(fault.at(action, op.path())),
                    }
                }
            }
        };
        self.session.ask(&path, alter).await
    }
}

/// The participants at `path`, as this session's server knows them.
pub(crate) async fn everyone(link: &Link, path: &str) -> Result<Vec<Participant>, Error> {
    if path.ends_with("/controller")
        && let Some((data, stat)) = link.data(path).await.map_err(|fault| fault.at("read", path))?
        && stat.ephemeral_owner != 0
    {
        let json: serde_json::Value = serde_json::from_slice(&data).unwrap_or_default();
        let who = json["brokerid"].as_i64().map_or(data, |id| format!("broker {id}").into());
        let own = json["data"].as_str().map(Vec::from).or_else(|| serde_json::from_value(json["data"].clone()).ok());
        let controller = Participant::new(path.into(), ParticipantKind::Controller, &who, &stat);
        return Ok(vec![Participant { holds: true, data: own.unwrap_or(who), ..controller }]);
    }
    let listing = Listing::read(link, path).await?;
    if listing.semaphore { of_semaphore(link, path).await } else { describe(link, path, &listing).await }
}

/// Reads the nodes of a listing. Those that have gone meanwhile are left out.
pub(crate) async fn describe(link: &Link, path: &str, listing: &Listing) -> Result<Vec<Participant>, Error> {
    let reads = listing.nodes.iter().map(|node| async {
        let node_path = path::join(path, &node.name);
        let found = link.data(&node_path).await.map_err(|fault| fault.at("read", &node_path))?;
        Ok(found.map(|(data, stat)| Participant::new(node_path, node.kind.into(), &data, &stat)))
    });
    let found: Vec<Option<Participant>> = join_all(reads).await.into_iter().collect::<Result<_, Error>>()?;
    let mut participants = Vec::new();
    let (mut first, mut only_readers) = (None, true);
    for (node, mut participant) in listing.nodes.iter().zip(found).filter_map(|(node, found)| Some((node, found?))) {
        only_readers &= node.kind.is_reader();
        let first = *first.get_or_insert(node);
        let downgraded = node.kind.is_reader() && node.number == first.number;
        participant.holds = node == first || only_readers || downgraded;
        participants.push(participant);
    }
    Ok(participants)
}

/// The limit is stored nowhere, but whoever still waits for its permits also holds the turnstile.
async fn of_semaphore(link: &Link, path: &str) -> Result<Vec<Participant>, Error> {
    let read = async |child, kind: Kind| {
        let path = path::join(path, child);
        let mut listing = Listing::read(link, &path).await?;
        listing.nodes.retain(|node| kind.clash(node.kind).is_none());
        describe(link, &path, &listing).await
    };
    let mut permits = read(PERMITS, Kind::Permit).await?;
    let turnstile = read(TURNSTILE, Kind::Mutex).await?;
    let head = turnstile.first().map(|head| (head.session_id, head.token));
    for permit in &mut permits {
        permit.holds = !head.is_some_and(|(session_id, token)| permit.session_id == session_id && permit.token > token);
    }
    let head_is_listed = permits.iter().any(|permit| !permit.holds);
    let waiters = turnstile.into_iter().skip(head_is_listed.into());
    permits.extend(waiters.map(|waiter| Participant { kind: ParticipantKind::Permit, holds: false, ..waiter }));
    Ok(permits)
}
