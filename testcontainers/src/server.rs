//! The life of one server process, alone or in an ensemble, on either backend.

use std::fmt;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::backend::Host;
use crate::error::{Error, Result};
use crate::{Backup, Builder, admin, disk};

pub(crate) const START_PATIENCE: Duration = Duration::from_secs(120);
pub(crate) const POLL: Duration = Duration::from_millis(50);

pub(crate) struct Server {
    pub(crate) host: Host,
    controlled_disk: bool,
}

impl Server {
    /// Writes the server's files and launches it, without waiting for it to serve.
    pub(crate) async fn launch(host: Host, builder: &Builder, id: usize) -> Result<Self> {
        let mut files = builder.render(&host);
        files.push(("data/myid".into(), id.to_string().into()));
        for (path, bytes) in files {
            let path = format!("{}/{path}", host.root);
            host.shell.lock().await.write_file(&path, &bytes).await?;
        }
        if builder.controlled_disk {
            disk::install(&host).await?;
        }
        let server = Self { host, controlled_disk: builder.controlled_disk };
        Backup::first().save(&[&server]).await?;
        server.run("start").await?;
        Ok(server)
    }

    pub(crate) fn addr(&self) -> SocketAddr {
        self.host.client.outside
    }

    pub(crate) async fn run(&self, script: &str) -> Result<String> {
        self.host.shell.lock().await.run(script).await
    }

    pub(crate) async fn kill(&self) -> Result<()> {
        self.run("stop").await.map(drop)
    }

    pub(crate) async fn relaunch(&self) -> Result<()> {
        self.run("stop; start").await.map(drop)
    }

    pub(crate) async fn pause(&self) -> Result<()> {
        self.run("pause").await.map(drop)
    }

    pub(crate) async fn resume(&self) -> Result<()> {
        self.run("resume").await.map(drop)
    }

    pub(crate) async fn slow_disk(&self, each_sync: Duration) -> Result<()> {
        if !self.controlled_disk {
            return Err(Error::Invalid("this server's disk cannot be slowed; start it with controlled_disk()".into()));
        }
        disk::set_delay(&self.host, each_sync).await
    }

    pub(crate) async fn log(&self) -> Result<String> {
        self.run(r#"cat "$root/logs/server.log""#).await
    }

    pub(crate) async fn wait_serving(&self) -> Result<()> {
        let deadline = Instant::now() + START_PATIENCE;
        loop {
            let serving = admin::mode(self.addr()).await.is_some();
            self.check_running().await?;
            if serving {
                return Ok(());
            }
            if Instant::now() > deadline {
                let reason = format!("did not serve within {START_PATIENCE:?}");
                return Err(self.failure(&reason).await);
            }
            tokio::time::sleep(POLL).await;
        }
    }

    pub(crate) async fn check_running(&self) -> Result<()> {
        match self.run("running || echo gone").await?.contains("gone") {
            true => Err(self.failure("exited").await),
            false => Ok(()),
        }
    }

    pub(crate) async fn failure(&self, reason: &str) -> Error {
        let log = self.run(r#"tail -n 200 "$root/logs/server.log""#).await;
        Error::Start { reason: reason.into(), log: log.unwrap_or_else(|error| error.to_string()) }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Server").field(&self.addr()).finish()
    }
}

/// Starts afresh when another program took a port between its choice and its use.
pub(crate) async fn retry_port_race<T, F>(start: impl Fn() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    for _ in 0..3 {
        match start().await {
            Err(error) if error.to_string().contains("ddress already in use") => {}
            outcome => return outcome,
        }
    }
    start().await
}
