//! Who holds and who waits in one queue.

use std::time::{Duration, SystemTime};

use futures_util::future::join_all;

use super::{Kind, Listing, REVOKE, REVOKED};
use crate::error::Error;
use crate::lock::{FencingToken, Participant, ParticipantKind};
use crate::session::{Link, Stat, path};

impl Participant {
    pub(crate) fn new(node_path: String, kind: ParticipantKind, data: &[u8], stat: &Stat) -> Self {
        Self::of(node_path, kind, data, crate::Stat::new(stat), stat.ctime)
    }

    /// `created` is in milliseconds since 1970.
    pub(crate) fn of(node_path: String, kind: ParticipantKind, data: &[u8], stat: crate::Stat, created: i64) -> Self {
        Self {
            identity: String::from_utf8_lossy(if data.starts_with(REVOKED) { REVOKE } else { data }).into_owned(),
            data: own_data(data).unwrap_or(data).into(),
            kind,
            holds: false,
            token: FencingToken::new(stat.czxid),
            since: SystemTime::UNIX_EPOCH + Duration::from_millis(created.try_into().unwrap_or(0)),
            session_id: stat.ephemeral_owner.unwrap_or(0),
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
