//! TLS that the client cannot make by itself.
//!
//! The client takes neither a verifier nor a socket from us. Its rustls refuses a server certificate that is an
//! authority or has no alternative name, and a client certificate of X.509 version 1. In those cases it connects
//! to a port on loopback, and we carry its bytes over a TLS connection of our own.
//!
//! Any process can reach that port, and would act under our certificate. So that hop has TLS too, and both of its
//! ends must show a key that is made for the one connection.

use std::error::Error;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use async_net::{TcpListener, TcpStream};
use futures_rustls::TlsAcceptor;
use futures_rustls::client::TlsStream;
use futures_util::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio::task::AbortHandle;
use zookeeper_client as zk;

use crate::session::connection::Address;
use crate::tls::{provider, rustls, to_pem};

/// Serves one connection. Dropping it closes its sockets, and nothing more is sent.
pub(in crate::session::client) struct Bridge {
    address: SocketAddr,
    task: AbortHandle,
}

impl Bridge {
    /// Also returns the settings with which the client gets in. Only then is `server` polled.
    pub(super) fn open(
        server: impl Future<Output = io::Result<TlsStream<TcpStream>>> + Send + 'static,
    ) -> io::Result<(Self, zk::TlsOptions)> {
        let (acceptor, options) = both_ends().map_err(io::Error::other)?;
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(TcpListener::try_from);
        let listener =
            listener.map_err(|error| io::Error::other(format!("cannot listen on loopback for TLS: {error}")))?;
        let address = listener.local_addr()?;
        let task = tokio::spawn(async move {
            let (socket, _) = listener.accept().await?;
            drop(listener);
            socket.set_nodelay(true)?;
            let (from_client, to_client) = acceptor.accept(socket).await?.split();
            let (from_server, to_server) = server.await?.split();
            tokio::select! {
                end = carry(from_client, to_server) => end,
                end = carry(from_server, to_client) => end,
            }
        });
        Ok((Self { address, task: task.abort_handle() }, options))
    }

    pub(in crate::session::client) fn address(&self) -> Address {
        Address { host: self.address.ip().to_string().into(), port: self.address.port(), ip: Some(self.address.ip()) }
    }
}

impl Drop for Bridge {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Settings with a new self-signed certificate, which each end presents and alone trusts.
fn both_ends() -> Result<(TlsAcceptor, zk::TlsOptions), Box<dyn Error + Send + Sync>> {
    let made = rcgen::generate_simple_self_signed([Ipv4Addr::LOCALHOST.to_string()])?;
    let (certificate, key) = (made.cert.der(), made.signing_key.serialize_der());
    let pem = to_pem("CERTIFICATE", certificate);
    let options = zk::TlsOptions::new().with_pem_ca(&pem)?.with_pem_identity(&pem, &to_pem("PRIVATE KEY", &key))?;
    let mut roots = RootCertStore::empty();
    roots.add(certificate.clone())?;
    let config = ServerConfig::builder_with_provider(provider().clone())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(
            WebPkiClientVerifier::builder_with_provider(roots.into(), provider().clone()).build()?,
        )
        .with_single_cert(vec![certificate.clone()], PrivatePkcs8KeyDer::from(key).into())?;
    Ok((Arc::new(config).into(), options))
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

#[cfg(test)]
mod tests {
    use futures_rustls::TlsConnector;
    use tokio::sync::oneshot;

    use super::*;
    use crate::tls::{Verifier, config_builder};

    /// Whether a bridge calls its server for a caller that has `certificate`, and not the bridge's own.
    async fn lets_in(certificate: Option<rcgen::CertifiedKey<rcgen::KeyPair>>) -> bool {
        let (call, called) = oneshot::channel();
        let server = async {
            call.send(()).unwrap();
            std::future::pending().await
        };
        let (bridge, _) = Bridge::open(server).unwrap();
        let config = config_builder(rustls::DEFAULT_VERSIONS).unwrap();
        let config = config.dangerous().with_custom_certificate_verifier(Arc::new(Verifier(None)));
        let config = match certificate {
            Some(made) => {
                let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
                config.with_client_auth_cert(vec![made.cert.der().clone()], key.into()).unwrap()
            }
            None => config.with_no_client_auth(),
        };
        let socket = TcpStream::connect(bridge.address).await.unwrap();
        let _stream = TlsConnector::from(Arc::new(config)).connect(bridge.address.ip().into(), socket).await;
        called.await.is_ok()
    }

    #[tokio::test]
    async fn only_the_client_gets_to_the_server() {
        assert!(!lets_in(None).await);
        assert!(!lets_in(Some(rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap())).await);
    }
}
