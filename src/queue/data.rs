//! What a contender's node carries for others to read.

use std::fmt;
use std::sync::Arc;

use super::{Kind, REVOKE, REVOKED};
use crate::error::Error;

/// Bytes. Whoever lists the participants reads the data of them all.
const LONGEST: usize = 64 * 1024;

/// A recipe's own data, if it has any. Without, a node carries its locker's identity.
#[derive(Clone, Default)]
pub(crate) struct Data(Option<Arc<[u8]>>);

impl Data {
    /// For the node at `path`.
    pub(crate) fn new(path: &str, data: Vec<u8>) -> Result<Self, Error> {
        if data.len() > LONGEST {
            return Err(invalid(path, format!("it has {} bytes, and the limit is {LONGEST}", data.len())));
        }
        Ok(Self(Some(data.into())))
    }

    /// For a node of this `kind` in the queue at `path`, where other clients read it too.
    pub(crate) fn queued(path: &str, kind: Kind, data: Vec<u8>) -> Result<Self, Error> {
        if let Some(cause) = revocation_in(&data) {
            Err(invalid(path, cause.into()))
        } else if matches!(kind, Kind::KazooWrite | Kind::KazooRead) && str::from_utf8(&data).is_err() {
            Err(invalid(path, "kazoo cannot list contenders whose data is not UTF-8".into()))
        } else {
            Self::new(path, data)
        }
    }

    pub(crate) fn get(&self) -> Option<&[u8]> {
        self.0.as_deref()
    }
}

/// Why `data` cannot stand in a contender's node, if others would take that to be revoked.
pub(crate) fn revocation_in(data: &[u8]) -> Option<&'static str> {
    (data == REVOKE || data.starts_with(REVOKED)).then_some("`__REVOKE__`, alone or before a colon, marks a revocation")
}

fn invalid(path: &str, cause: String) -> Error {
    Error::invalid(format!("data for {path:?}"), cause)
}

impl fmt::Debug for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.get().unwrap_or_default().len())
    }
}
