//! What is at a path where nobody holds or waits. It need not be a free lock.

use std::fmt;

use serde_json::{Value, json};
use zklock::{Error, Locker, ShardReport};

use crate::text::excerpt;

pub(crate) enum Vacancy {
    Free,
    Missing,
    Group(ShardReport),
    /// Such as a broker's registration.
    Ephemeral {
        session: i64,
        data: String,
    },
    Parent {
        children: usize,
        locks_in_use: usize,
    },
}

impl Vacancy {
    pub(crate) async fn at(locker: &Locker, path: &str) -> Result<Self, Error> {
        let ((data, stat), children) = match tokio::try_join!(locker.read(path), locker.children(path)) {
            Err(Error::NoNode { .. }) => return Ok(Self::Missing),
            found => found?,
        };
        if let Some(session) = stat.ephemeral_owner {
            return Ok(Self::Ephemeral { session, data: String::from_utf8_lossy(&data).into() });
        } else if children.is_empty() {
            return Ok(Self::Free);
        } else if let Some(report) = locker.shard_report(path).await? {
            return Ok(Self::Group(report));
        }
        let locks = locker.survey(path).await?.locks;
        let idle_semaphore = locks.is_empty() && children.iter().all(|name| name == "leases" || name == "locks");
        // If it is in use now, it was free a moment ago.
        if idle_semaphore || locks.contains_key(path) {
            return Ok(Self::Free);
        }
        Ok(Self::Parent { children: children.len(), locks_in_use: locks.len() })
    }

    pub(crate) fn json(&self) -> Value {
        match self {
            Self::Free => json!({ "state": "free" }),
            Self::Group(_) => json!({ "state": "group" }),
            Self::Missing => json!({ "state": "missing" }),
            Self::Ephemeral { session, data } => {
                json!({ "state": "ephemeral", "session": format!("{session:#x}"), "data": data })
            }
            Self::Parent { children, locks_in_use } => {
                json!({ "state": "parent", "children": children, "locks_in_use": locks_in_use })
            }
        }
    }
}

impl fmt::Display for Vacancy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Free => write!(f, "free"),
            Self::Group(_) => {
                write!(f, "a group of shards, which `status` shows; the lock of shard 0 is `shards/0` below it")
            }
            Self::Missing => write!(f, "no such node"),
            Self::Ephemeral { session, data } => {
                write!(f, "an ephemeral node of session {session:#x}")?;
                if data.is_empty() { Ok(()) } else { write!(f, ", with the data {}", excerpt(data)) }
            }
            Self::Parent { children, locks_in_use } => {
                write!(f, "the parent of {children} node{}", if *children == 1 { "" } else { "s" })?;
                match locks_in_use {
                    0 => Ok(()),
                    1 => write!(f, ", with 1 lock in use below it; see `status --recursive`"),
                    _ => write!(f, ", with {locks_in_use} locks in use below it; see `status --recursive`"),
                }
            }
        }
    }
}
