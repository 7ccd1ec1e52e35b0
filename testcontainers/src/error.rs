//! What can go wrong.

use std::io;
use std::net::SocketAddr;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure of the kit. The message names the cause and, where there is one, the remedy.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument or an environment variable is unusable.
    #[error("{0}")]
    Invalid(String),
    /// The Docker engine, the image or a container is unusable.
    #[error("Docker: {0}. Check `docker info` and ZKLOCK_TEST_IMAGE, or set ZKLOCK_TEST_BACKEND=local")]
    Docker(String),
    /// There is no ZooKeeper to run as a local process.
    #[error(
        "{0}. Install the packages libzookeeper-java and default-jre-headless, point \
         ZOOKEEPER_HOME at an unpacked release, or use Docker"
    )]
    NotInstalled(String),
    /// A server exited, or did not begin to serve in time.
    #[error("ZooKeeper {reason}. Its log:\n{log}")]
    Start {
        /// What was observed.
        reason: String,
        /// The end of the server's output.
        log: String,
    },
    /// A server gave no usable answer.
    #[error("ZooKeeper at {addr} {reason}. Is it killed, paused or without a quorum?")]
    Unavailable {
        /// The server's client address.
        addr: SocketAddr,
        /// What was observed.
        reason: String,
    },
    /// Something that was waited for did not happen.
    #[error("timed out waiting for {0}")]
    Timeout(String),
    /// The operating system refused.
    #[error("cannot {action}: {source}")]
    Io {
        /// What the kit tried.
        action: &'static str,
        /// The system's answer.
        source: io::Error,
    },
}

impl Error {
    pub(crate) fn io(action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Io { action, source }
    }
}

/// Tests print errors with `Debug`, and a server log is unreadable with its line breaks escaped.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}
