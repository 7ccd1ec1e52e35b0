//! As much of ZooKeeper's client protocol as the proxy needs. Frames include their length prefix.

use bytes::{Buf, BufMut};
use tokio::io::AsyncRead;
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};

use crate::admin::CONFIG_NODE;

pub(super) const NOTIFICATION_XID: i32 = -1;
/// Marks a [`stand_in`] and its reply. A client's own xid would not do, as some of those repeat.
pub(super) const STAND_IN_XID: i32 = i32::MIN;
const EXISTS: i32 = 3;
const CLOSE_SESSION: i32 = -11;
/// The errors for a session that has expired, has moved, or is closed for lack of authentication.
const SESSION_ERRORS: [i32; 3] = [-112, -118, -124];
const MAX_FRAME: usize = 128 << 20;

/// A kind of request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// Any form of `create`, including containers and nodes with a TTL.
    Create,
    /// `delete`.
    Delete,
    /// `exists`.
    Exists,
    /// `getData`.
    GetData,
    /// `getData` of `/zookeeper/config`, by which a client follows the ensemble's members on each connection.
    /// Its request shows no path and no watch.
    GetConfig,
    /// `setData`.
    SetData,
    /// `getACL`.
    GetAcl,
    /// `setACL`.
    SetAcl,
    /// `getChildren`, with or without a stat.
    GetChildren,
    /// `getEphemerals`. Its path is the prefix that it asks about.
    GetEphemerals,
    /// `sync`.
    Sync,
    /// A transaction.
    Multi,
    /// A batch of reads.
    MultiRead,
    /// A heartbeat.
    Ping,
    /// Credentials, or a step of SASL.
    Auth,
    /// The restoring of watches after a reconnect.
    SetWatches,
    /// `removeWatches`.
    RemoveWatches,
    /// The end of the session.
    CloseSession,
    /// Any other opcode.
    Other(i32),
}

impl Op {
    fn from_code(code: i32) -> Self {
        match code {
            1 | 15 | 19 | 21 => Self::Create,
            2 => Self::Delete,
            EXISTS => Self::Exists,
            4 => Self::GetData,
            5 => Self::SetData,
            6 => Self::GetAcl,
            7 => Self::SetAcl,
            8 | 12 => Self::GetChildren,
            9 => Self::Sync,
            11 => Self::Ping,
            14 => Self::Multi,
            18 => Self::RemoveWatches,
            22 => Self::MultiRead,
            100 | 102 => Self::Auth,
            101 | 105 => Self::SetWatches,
            103 => Self::GetEphemerals,
            CLOSE_SESSION => Self::CloseSession,
            other => Self::Other(other),
        }
    }
}

/// A request that a client sent through a [`Proxy`](crate::Proxy).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// Its kind.
    pub op: Op,
    /// Its path as the server sees it, chroot included. For a batch, that of the first operation.
    pub path: Option<String>,
    /// Whether it asks for a one-shot watch.
    pub watch: bool,
}

/// What it takes to resume a session.
#[derive(Clone)]
pub(super) struct Session {
    pub(super) id: i64,
    /// Zero when the server says that the session is over.
    pub(super) timeout_ms: i32,
    password: Vec<u8>,
}

pub(super) fn frames<R: AsyncRead>(reader: R) -> FramedRead<R, LengthDelimitedCodec> {
    LengthDelimitedCodec::builder().max_frame_length(MAX_FRAME).length_adjustment(4).num_skip(0).new_read(reader)
}

pub(super) fn xid(frame: &[u8]) -> Option<i32> {
    frame.get(4..)?.try_get_i32().ok()
}

pub(super) fn op(frame: &[u8]) -> Option<Op> {
    let mut rest = frame.get(8..)?;
    let op = Op::from_code(rest.try_get_i32().ok()?);
    Some(if op == Op::GetData && buffer(&mut rest) == Some(CONFIG_NODE.as_bytes()) { Op::GetConfig } else { op })
}

pub(super) fn request(op: Op, frame: &[u8]) -> Request {
    let path_at = match op {
        Op::Ping | Op::Auth | Op::SetWatches | Op::GetConfig | Op::CloseSession => frame.len(),
        Op::Multi | Op::MultiRead => 12 + 9,
        _ => 12,
    };
    let mut rest = frame.get(path_at..).unwrap_or_default();
    let path = buffer(&mut rest).filter(|path| path.starts_with(b"/"));
    let can_watch = matches!(op, Op::Exists | Op::GetData | Op::GetChildren);
    Request {
        op,
        path: path.map(|path| String::from_utf8_lossy(path).into_owned()),
        watch: can_watch && rest.first() == Some(&1),
    }
}

/// Reads the server's half of the handshake.
pub(super) fn session(frame: &[u8]) -> Option<Session> {
    let mut rest = frame.get(8..)?;
    Some(Session {
        timeout_ms: rest.try_get_i32().ok()?,
        id: rest.try_get_i64().ok()?,
        password: buffer(&mut rest)?.to_vec(),
    })
}

/// A handshake that resumes `session`.
pub(super) fn resume(session: &Session) -> Vec<u8> {
    let password_len = session.password.len() as u32;
    let mut out = Vec::new();
    out.put_u32(29 + password_len);
    out.put_i32(0); // protocol version
    out.put_i64(0); // last zxid seen
    out.put_i32(session.timeout_ms);
    out.put_i64(session.id);
    out.put_u32(password_len);
    out.put_slice(&session.password);
    out.put_u8(0); // read-only
    out
}

/// The client's half of the handshake with a session id of zero; nothing if that is what it has.
pub(super) fn without_session_id(handshake: &[u8]) -> Option<Vec<u8>> {
    let mut out = handshake.to_vec();
    // The length, the protocol version, the last zxid seen and the timeout come first.
    out.get_mut(20..28).filter(|id| **id != [0; 8])?.fill(0);
    Some(out)
}

pub(super) fn close_session() -> Vec<u8> {
    let (len, xid) = (8, 1);
    [len, xid, CLOSE_SESSION].map(i32::to_be_bytes).concat()
}

/// A harmless read that keeps a refused request's place among the replies.
pub(super) fn stand_in() -> Vec<u8> {
    let (len, path_len, no_watch) = (14, 1, 0);
    let mut out = [len, STAND_IN_XID, EXISTS, path_len].map(i32::to_be_bytes).concat();
    out.extend([b'/', no_watch]);
    out
}

/// Turns the reply to a [`stand_in`] into the refusal of request `xid`. Bad news about the session
/// itself is kept, as the server would have given it for the real request.
pub(super) fn refusal(reply: &[u8], xid: i32, code: i32) -> Option<Vec<u8>> {
    let mut rest = reply.get(8..)?;
    let (zxid, error) = (rest.try_get_i64().ok()?, rest.try_get_i32().ok()?);
    let mut out = Vec::new();
    out.put_u32(16);
    out.put_i32(xid);
    out.put_i64(zxid);
    out.put_i32(if SESSION_ERRORS.contains(&error) { error } else { code });
    Some(out)
}

fn buffer<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = usize::try_from(rest.try_get_i32().ok()?).ok()?;
    rest.split_off(..len)
}

/// For `make fuzz`. No frame may cause a panic, and what is read from one has to make sense.
#[cfg(fuzzing)]
pub fn fuzz_frame(frame: &[u8]) {
    if let Some(op) = op(frame) {
        assert!(request(op, frame).path.is_none_or(|path| path.starts_with('/')));
    }
    if let Some(session) = session(frame) {
        let handshake = resume(&session);
        assert_eq!(handshake[..4], (handshake.len() as u32 - 4).to_be_bytes());
    }
    if let Some(number) = xid(frame)
        && let Some(refusal) = refusal(frame, number, -127)
    {
        assert_eq!(xid(&refusal), Some(number));
    }
}
