//! TLS that we make for the client.
//!
//! The client takes neither a verifier nor a socket from us. Its rustls refuses a server certificate that is an
//! authority or has no alternative name, and a client certificate of X.509 version 1. Nor can it cope if the replies
//! to a handshake with logins cross. In those cases it connects to a [`Relay`], and we carry its bytes over a TLS
//! connection of our own.
//!
//! Any process can reach the relay's port, and would act under our certificate. So that hop has TLS too, and both
//! of its ends must show a key that is made for the one connection.

use std::error::Error;
use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;

use futures_rustls::TlsAcceptor;
use futures_util::{AsyncRead, AsyncWrite};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use zookeeper_client as zk;

use crate::session::client::relay::{Relay, join};
use crate::tls::{provider, rustls, to_pem};

/// Also returns the settings with which the client gets in. Nothing is written to `server` until it has.
pub(super) fn open(
    server: impl Future<Output = io::Result<impl AsyncRead + AsyncWrite + Send>> + Send + 'static,
) -> io::Result<(Relay, zk::TlsOptions)> {
    let (acceptor, options) = both_ends().map_err(io::Error::other)?;
    let relay = Relay::open(|client| async move {
        // The client allows one wait for its TLS handshake and another for the first reply. With the server first,
        // those cover the same round trips as they do without a relay.
        let server = server.await?;
        join(acceptor.accept(client).await?, server).await
    })?;
    Ok((relay, options))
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

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use async_net::{TcpListener, TcpStream};
    use futures_rustls::TlsConnector;
    use futures_util::{AsyncReadExt, AsyncWriteExt};

    use super::*;
    use crate::tls::{Verifier, config_builder};

    /// Whether anything that `call` sends reaches the server. It is given a bridge's port and settings.
    async fn lets_in(call: impl AsyncFnOnce(SocketAddr, zk::TlsOptions)) -> bool {
        let server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let (bridge, options) = open(TcpStream::connect(server.local_addr().unwrap())).unwrap();
        let heard = async { server.accept().await.unwrap().0.read(&mut [0]).await.unwrap() > 0 };
        tokio::join!(heard, call(bridge.port, options)).0
    }

    /// Calls with `certificate`, which is not the bridge's own, and waits until the bridge hangs up.
    async fn stranger(port: SocketAddr, certificate: Option<rcgen::CertifiedKey<rcgen::KeyPair>>) {
        let config = config_builder(rustls::DEFAULT_VERSIONS).unwrap();
        let config = config.dangerous().with_custom_certificate_verifier(Arc::new(Verifier(None)));
        let config = match certificate {
            Some(made) => {
                let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
                config.with_client_auth_cert(vec![made.cert.der().clone()], key.into()).unwrap()
            }
            None => config.with_no_client_auth(),
        };
        let socket = TcpStream::connect(port).await.unwrap();
        if let Ok(mut stream) = TlsConnector::from(Arc::new(config)).connect(port.ip().into(), socket).await {
            let _ = (stream.write_all(b"srvr").await, stream.flush().await, stream.read(&mut [0]).await);
        }
    }

    #[tokio::test]
    async fn only_the_client_gets_to_the_server() {
        for certificate in [None, Some(rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap())] {
            assert!(!lets_in(async |port, _| stranger(port, certificate).await).await);
        }
        let client = async |port, options| {
            let connector = zk::Client::connector().with_tls(options).with_fail_eagerly();
            connector.connect(&format!("tcp+tls://{port}")).await.unwrap_err();
        };
        assert!(lets_in(client).await);
    }
}
