//! What clients and servers say to each other.

use std::sync::Arc;
use std::time::Duration;

use super::tree::Effect;
use super::{Member, SocketId};
use crate::session::connection::{Depth, Event};
use crate::session::{Acl, Change, Contents, Fault, Op, Stat, Written};

pub(super) type Watched = (String, Scope);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Scope {
    Node,
    Children,
    Standing(Depth),
}

impl Scope {
    pub(super) const ALL: [Self; 4] =
        [Self::Node, Self::Children, Self::Standing(Depth::Node), Self::Standing(Depth::Tree)];
}

pub(super) enum ToServer {
    /// Attaches that session, or opens one.
    Connect(Option<i64>, Duration),
    Request(u32, Request),
    HangUp,
}

#[derive(Debug, Clone)]
pub(super) enum Request {
    Ping,
    Stat { path: String, watch: bool },
    Data { path: String, watch: bool },
    DataOfEach(Vec<String>),
    Children { path: String, watch: bool },
    ChildrenOfEach(Vec<String>),
    Acl(String),
    Ephemerals(String),
    Watch(String, Depth),
    Unwatch(Watched),
    Sync,
    Write(Write),
}

#[derive(Debug, Clone)]
pub(super) enum Write {
    Single(Op),
    Multi(Vec<Op>),
    Open(Duration),
    Close,
}

impl Request {
    pub(super) fn watched(&self) -> Option<Watched> {
        match self {
            Self::Stat { path, watch: true } | Self::Data { path, watch: true } => Some((path.clone(), Scope::Node)),
            Self::Children { path, watch: true } => Some((path.clone(), Scope::Children)),
            Self::Watch(path, depth) => Some((path.clone(), Scope::Standing(*depth))),
            _ => None,
        }
    }
}

pub(super) enum ToClient {
    /// The session, or `None` if it is gone.
    Connected(Option<i64>),
    Reply(u32, Result<Answer, Fault>),
    Event(Watched, Change),
    StandingEvent(Watched, Event),
    HangUp,
}

#[derive(Debug, Clone)]
pub(super) enum Answer {
    Done,
    Stat(Option<Stat>),
    Data(Contents),
    DataOfEach(Vec<Result<Contents, Fault>>),
    Children(Vec<String>, Stat),
    ChildrenOfEach(Vec<Result<Vec<String>, Fault>>),
    Acl((Vec<Acl>, Stat)),
    Ephemerals(Vec<String>),
    Created(String, i64),
    Multi(Result<Written, (usize, Fault)>),
}

/// Each of these gives `None` for an answer of another kind.
impl Answer {
    pub(super) fn done(self) -> Option<()> {
        if let Self::Done = self { Some(()) } else { None }
    }

    pub(super) fn stat(self) -> Option<Option<Stat>> {
        if let Self::Stat(stat) = self { Some(stat) } else { None }
    }

    pub(super) fn data(self) -> Option<Contents> {
        if let Self::Data(contents) = self { Some(contents) } else { None }
    }

    pub(super) fn data_of_each(self) -> Option<Vec<Result<Contents, Fault>>> {
        if let Self::DataOfEach(each) = self { Some(each) } else { None }
    }

    pub(super) fn children(self) -> Option<(Vec<String>, Stat)> {
        if let Self::Children(names, stat) = self { Some((names, stat)) } else { None }
    }

    pub(super) fn children_of_each(self) -> Option<Vec<Result<Vec<String>, Fault>>> {
        if let Self::ChildrenOfEach(each) = self { Some(each) } else { None }
    }

    pub(super) fn acl(self) -> Option<(Vec<Acl>, Stat)> {
        if let Self::Acl(acl) = self { Some(acl) } else { None }
    }

    pub(super) fn ephemerals(self) -> Option<Vec<String>> {
        if let Self::Ephemerals(paths) = self { Some(paths) } else { None }
    }

    pub(super) fn multi(self) -> Option<Result<Written, (usize, Fault)>> {
        if let Self::Multi(outcome) = self { Some(outcome) } else { None }
    }
}

/// A write, with the leader's decision. Refusals pass the quorum too.
pub(super) struct Transaction {
    pub(super) zxid: i64,
    /// In milliseconds since 1970.
    pub(super) time: i64,
    pub(super) session: i64,
    pub(super) xid: u32,
    pub(super) effects: Vec<Effect>,
    /// `Unknown` stands for a session that has moved or expired. The server then hangs up.
    pub(super) answer: Result<Answer, Fault>,
}

/// A write or a `sync` on its way to the leader's decision.
pub(super) struct Forwarded {
    pub(super) from: Member,
    pub(super) session: i64,
    pub(super) xid: u32,
    /// `None` for a `sync`.
    pub(super) write: Option<Write>,
}

pub(super) enum ToPeer {
    // From the leader.
    Ping,
    Propose(Arc<Transaction>),
    Commit,
    Synced(i64, u32),
    Revalidated(SocketId, i64, bool),

    // To the leader.
    /// The sessions that the follower has heard from since the last ping.
    Touches(Vec<i64>),
    Forward(Forwarded),
    Logged(i64),
    Revalidate(SocketId, i64),
}
