//! A single server.

use std::net::SocketAddr;
use std::time::Duration;

use crate::backend::Platform;
use crate::error::{Error, Result};
use crate::runtime::block_on;
use crate::server::{Server, retry_port_race};
use crate::{Backup, Builder, Counts, Proxy, admin};

/// One real ZooKeeper server on a loopback port.
///
/// It is removed on drop or when the process ends, so tests can share one in a `static`.
#[derive(Debug)]
pub struct ZooKeeper {
    server: Server,
}

impl ZooKeeper {
    /// Starts a server with the default settings and waits until it serves.
    pub fn start() -> Result<Self> {
        Self::builder().start()
    }

    /// As [`start`](Self::start), without blocking. It works under any runtime.
    pub async fn start_async() -> Result<Self> {
        Self::builder().start_async().await
    }

    /// Returns the default settings, to be changed.
    pub fn builder() -> Builder {
        Builder::new()
    }

    pub(crate) fn launch(builder: &Builder) -> Result<Self> {
        block_on(retry_port_race(|| async {
            let platform = Platform::choose(builder).await?;
            let host = platform.host(builder).await?;
            let server = Server::launch(host, builder, 1).await?;
            server.wait_serving().await?;
            Ok(Self { server })
        }))
    }

    /// The address for clients.
    pub fn addr(&self) -> SocketAddr {
        self.server.addr()
    }

    /// The address for TLS clients; an error without [`Builder::secure_port`].
    pub fn secure_addr(&self) -> Result<SocketAddr> {
        let port = self
            .server
            .host
            .secure
            .ok_or_else(|| Error::Invalid("this server has no TLS port; start it with secure_port()".into()))?;
        Ok(port.outside)
    }

    /// The address for clients, as text.
    pub fn connect_string(&self) -> String {
        self.addr().to_string()
    }

    /// The address for other containers; an error without [`Builder::network`].
    pub fn network_connect_string(&self) -> Result<String> {
        self.server.host.network_addr().map(Into::into)
    }

    /// Kills the server with `SIGKILL`, if it runs. Its data stays.
    pub fn kill(&self) -> Result<()> {
        block_on(self.server.kill())
    }

    /// Kills the server if it runs, starts it on the same port and data, and waits until it serves.
    pub fn restart(&self) -> Result<()> {
        block_on(async {
            self.server.relaunch().await?;
            self.server.wait_serving().await
        })
    }

    /// Copies the server's data, with its sessions and their ephemeral nodes. The server is frozen meanwhile.
    pub fn back_up(&self) -> Result<Backup> {
        block_on(Backup::take(&[&self.server]))
    }

    /// Kills the server if it runs, starts it on the data of `backup`, and waits until it serves.
    ///
    /// The sessions in the copy can be resumed, each for one session timeout. ZooKeeper turns away a
    /// client that says it has seen a later zxid than the server has. A copy of another server is refused.
    pub fn restore(&self, backup: &Backup) -> Result<()> {
        block_on(async {
            backup.check(&[&self.server]).await?;
            backup.put_back(&[&self.server]).await?;
            self.server.wait_serving().await
        })
    }

    /// As [`restore`](Self::restore), with the data of the server's first start: no session, and no
    /// node but those of [`Builder::sequence_counter`].
    pub fn wipe(&self) -> Result<()> {
        self.restore(&Backup::first())
    }

    /// Freezes the server with `SIGSTOP`. Its connections stay open.
    pub fn pause(&self) -> Result<()> {
        block_on(self.server.pause())
    }

    /// Lets a paused server go on.
    pub fn resume(&self) -> Result<()> {
        block_on(self.server.resume())
    }

    /// Makes each sync to disk take this long; zero restores it. Needs [`Builder::controlled_disk`].
    ///
    /// It applies to a sync that is under way, too, and lasts through [`Self::restart`].
    pub fn slow_disk(&self, each_sync: Duration) -> Result<()> {
        block_on(self.server.slow_disk(each_sync))
    }

    /// Asks the server for its release, such as `3.9.3`.
    pub fn version(&self) -> Result<String> {
        block_on(admin::version(self.addr()))
    }

    /// Everything the server has printed, across restarts.
    pub fn log(&self) -> Result<String> {
        block_on(self.server.log())
    }

    /// Asks the server how many nodes and watches it holds.
    pub fn counts(&self) -> Result<Counts> {
        block_on(admin::counts(self.addr()))
    }

    /// The paths with a data or existence watch, sorted. ZooKeeper does not list child watches.
    pub fn watched_paths(&self) -> Result<Vec<String>> {
        block_on(admin::watched_paths(self.addr()))
    }

    /// Starts a new fault proxy in front of the server.
    pub fn proxy(&self) -> Result<Proxy> {
        Proxy::start(self.addr())
    }
}
