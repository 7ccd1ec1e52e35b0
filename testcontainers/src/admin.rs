//! ZooKeeper's four-letter commands.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::error::{Error, Result};

pub(crate) const CONFIG_NODE: &str = "/zookeeper/config";
const PATIENCE: Duration = Duration::from_secs(10);
/// Short, because a command sent while the server starts may never be answered.
const PROBE_PATIENCE: Duration = Duration::from_secs(1);

/// What one server holds. Compare two readings to show that nothing leaked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counts {
    /// All nodes, including ZooKeeper's own.
    pub nodes: usize,
    /// Ephemeral nodes.
    pub ephemerals: usize,
    /// Watches of all kinds set by the clients of this server, except those on an ensemble's configuration.
    pub watches: usize,
}

async fn ask(addr: SocketAddr, command: &str, patience: Duration) -> Result<String> {
    let exchange = async {
        let mut stream = TcpStream::connect(addr).await?;
        stream.write_all(command.as_bytes()).await?;
        let mut reply = Vec::new();
        stream.read_to_end(&mut reply).await?;
        io::Result::Ok(String::from_utf8_lossy(&reply).into_owned())
    };
    timeout(patience, exchange)
        .await
        .unwrap_or_else(|elapsed| Err(elapsed.into()))
        .map_err(|error| Error::Unavailable { addr, reason: format!("did not answer `{command}`: {error}") })
}

fn field<'a>(reply: &'a str, name: &str) -> Option<&'a str> {
    let value = reply.lines().find_map(|line| line.strip_prefix(name))?;
    Some(value.trim())
}

fn unexpected(addr: SocketAddr, reply: &str) -> Error {
    let reason = format!("answered {:?}", reply.lines().next().unwrap_or_default());
    Error::Unavailable { addr, reason }
}

/// `standalone`, `leader` or `follower`; nothing while the server does not serve.
pub(crate) async fn mode(addr: SocketAddr) -> Option<String> {
    let reply = ask(addr, "srvr", PROBE_PATIENCE).await.ok()?;
    field(&reply, "Mode:").map(str::to_owned)
}

pub(crate) async fn version(addr: SocketAddr) -> Result<String> {
    let reply = ask(addr, "srvr", PATIENCE).await?;
    field(&reply, "Zookeeper version:")
        .and_then(|version| version.split(['-', ',']).next())
        .map(str::to_owned)
        .ok_or_else(|| unexpected(addr, &reply))
}

pub(crate) async fn counts(addr: SocketAddr) -> Result<Counts> {
    let reply = ask(addr, "mntr", PATIENCE).await?;
    let number =
        |name| field(&reply, name).and_then(|value| value.parse().ok()).ok_or_else(|| unexpected(addr, &reply));
    Ok(Counts {
        nodes: number("zk_znode_count\t")?,
        ephemerals: number("zk_ephemerals_count\t")?,
        watches: number("zk_watch_count\t")?,
    })
}

/// Without the watch that a client keeps on the configuration for as long as it is connected.
pub(crate) async fn member_counts(addr: SocketAddr) -> Result<Counts> {
    let (counts, reply) = (counts(addr).await?, ask(addr, "wchp", PATIENCE).await?);
    let sessions = reply.lines().skip_while(|line| *line != CONFIG_NODE).skip(1);
    let watches = counts.watches.saturating_sub(sessions.take_while(|line| line.starts_with('\t')).count());
    Ok(Counts { watches, ..counts })
}

pub(crate) async fn watched_paths(addr: SocketAddr) -> Result<Vec<String>> {
    let reply = ask(addr, "wchp", PATIENCE).await?;
    // A listing ends in a blank line, so silence or a refusal cannot pass for "no watches".
    if reply != "\n" && !reply.starts_with('/') {
        return Err(unexpected(addr, &reply));
    }
    let lines: Vec<_> = reply.lines().collect();
    let mut paths: Vec<_> = lines
        .windows(2)
        .filter(|pair| pair[0].starts_with('/') && pair[1].starts_with('\t'))
        .map(|pair| pair[0].to_owned())
        .collect();
    paths.sort();
    Ok(paths)
}
