//! Ends a session on the server by taking it over and closing it.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::wire::{self, Session};
use crate::error::{Error, Result};

const PATIENCE: Duration = Duration::from_secs(20);

/// Tries `servers` in turn until one says that the session is over. The owner may take the
/// session back before the close lands, so nothing less counts.
pub(super) async fn expire(session: &Session, servers: [SocketAddr; 2]) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    while Instant::now() < deadline {
        for server in servers {
            if let Ok(Some(true)) = timeout(PATIENCE / 4, is_over(session, server)).await {
                return Ok(());
            }
        }
        sleep(Duration::from_millis(20)).await;
    }
    Err(Error::Unavailable {
        addr: servers[0],
        reason: format!("did not end session {:#x} within {PATIENCE:?}", session.id),
    })
}

/// Asks whether the session is over, and closes it if not.
async fn is_over(session: &Session, server: SocketAddr) -> Option<bool> {
    let mut stream = TcpStream::connect(server).await.ok()?;
    let (reader, mut writer) = stream.split();
    let mut frames = wire::frames(reader);
    writer.write_all(&wire::resume(session)).await.ok()?;
    let over = wire::session(&frames.next().await?.ok()?)?.timeout_ms <= 0;
    if !over {
        writer.write_all(&wire::close_session()).await.ok()?;
        frames.next().await;
    }
    Some(over)
}
