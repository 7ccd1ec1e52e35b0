//! Copies of the servers' data, and the ways to turn their history back.

use crate::error::{Error, Result};
use crate::server::Server;

/// The name of the copy that each server makes before its first start.
const FIRST: &str = "first";

/// A copy of the data of a server, or of every member of an ensemble, from
/// [`ZooKeeper::back_up`](crate::ZooKeeper::back_up) or [`Ensemble::back_up`](crate::Ensemble::back_up).
///
/// The files lie beside the server's own, and go when the server does. So a copy can be restored
/// any number of times, but only where it was taken.
#[derive(Clone, Debug)]
#[must_use]
pub struct Backup {
    name: String,
}

impl Backup {
    /// The data that a server has before its first start.
    pub(crate) fn first() -> Self {
        Self { name: FIRST.into() }
    }

    /// Copies the servers' data as it is at one instant, as a power cut would leave it.
    pub(crate) async fn take(servers: &[&Server]) -> Result<Self> {
        let backup = Self { name: format!("{:016x}", fastrand::u64(..)) };
        let copy = async {
            run_on_each(servers, "freeze").await?;
            backup.save(servers).await
        };
        let copied = copy.await;
        copied.and(run_on_each(servers, "thaw").await).map(|()| backup)
    }

    pub(crate) async fn save(&self, servers: &[&Server]) -> Result<()> {
        run_on_each(servers, &format!("save {}", self.name)).await
    }

    /// Fails unless this copy was taken of these servers.
    pub(crate) async fn check(&self, servers: &[&Server]) -> Result<()> {
        for server in servers {
            if server.run(&format!("is_saved {} || echo missing", self.name)).await?.contains("missing") {
                return Err(Error::Invalid("this backup is another server's; restore it where it was taken".into()));
            }
        }
        Ok(())
    }

    /// Kills the servers and launches them on this copy, without waiting for them to serve.
    pub(crate) async fn put_back(&self, servers: &[&Server]) -> Result<()> {
        // A member that still ran would hand the newer history to one that had been restored.
        run_on_each(servers, "stop").await?;
        run_on_each(servers, &format!("put_back {}", self.name)).await?;
        run_on_each(servers, "start").await
    }
}

/// Runs the script for all servers side by side, and for each to its end even if it fails for another.
async fn run_on_each(servers: &[&Server], script: &str) -> Result<()> {
    let outcomes = futures_util::future::join_all(servers.iter().map(|server| server.run(script))).await;
    outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))
}
