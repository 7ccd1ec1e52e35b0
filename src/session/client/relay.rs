//! A port on loopback, through which we carry one of the client's connections.
//!
//! The client takes no socket from us, so this is the only way to come between it and a server. A relay adds no round
//! trip, but each request and reply passes one more pair of sockets. So a connection has one only if it needs it.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};

use async_io::Async;
use futures_util::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::task::AbortHandle;

use super::crossing::first_replies;
use crate::session::connection::Address;

/// Serves one connection. Dropping it closes its sockets, and nothing more is sent.
pub(super) struct Relay {
    pub(super) port: SocketAddr,
    task: AbortHandle,
}

impl Relay {
    /// Runs `serve` for the first to call, which can be any process on this host.
    pub(super) fn open<F>(serve: impl FnOnce(Async<TcpStream>) -> F + Send + 'static) -> io::Result<Self>
    where
        F: Future<Output = io::Result<()>> + Send,
    {
        let listener = Async::<TcpListener>::bind((Ipv4Addr::LOCALHOST, 0))
            .map_err(|error| io::Error::other(format!("cannot listen on loopback: {error}")))?;
        let port = listener.get_ref().local_addr()?;
        let task = tokio::spawn(async move {
            let (client, _) = listener.accept().await?;
            drop(listener);
            client.get_ref().set_nodelay(true)?;
            serve(client).await
        });
        Ok(Self { port, task: task.abort_handle() })
    }

    /// For a server without TLS. A stranger who calls first gets a bare connection to it, with no session or login.
    pub(super) fn plain(server: SocketAddr) -> io::Result<Self> {
        Self::open(move |client| async move {
            let server = Async::<TcpStream>::connect(server).await?;
            server.get_ref().set_nodelay(true)?;
            join(client, server).await
        })
    }

    pub(super) fn address(&self) -> Address {
        Address { host: self.port.ip().to_string().into(), port: self.port.port(), ip: Some(self.port.ip()) }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Carries both directions until one of them ends. The client gets the connect reply before any other.
pub(super) async fn join(client: impl AsyncRead + AsyncWrite, server: impl AsyncRead + AsyncWrite) -> io::Result<()> {
    let ((from_client, mut to_client), (mut from_server, to_server)) = (client.split(), server.split());
    let replies = async {
        to_client.write_all(&first_replies(&mut from_server).await?).await?;
        to_client.flush().await?;
        carry(from_server, to_client).await
    };
    tokio::select! {
        end = carry(from_client, to_server) => end,
        end = replies => end,
    }
}

/// Unlike `futures_util::io::copy`, it flushes each write. rustls may otherwise keep the end of a request.
async fn carry(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    let mut buffer = vec![0; 16 << 10];
    while let length @ 1.. = from.read(&mut buffer).await? {
        to.write_all(&buffer[..length]).await?;
        to.flush().await?;
    }
    Ok(())
}
