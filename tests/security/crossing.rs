//! A relay that delivers the reply to a login ahead of the reply to the connect request, as a Netty server can.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use async_net::{TcpListener, TcpStream};
use futures_rustls::TlsAcceptor;
use futures_rustls::rustls::pki_types::pem::PemObject;
use futures_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use futures_rustls::rustls::{ServerConfig, crypto};
use futures_util::io::copy;
use futures_util::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::support::pki::file;

/// It crosses the replies of every handshake, so every client must send a login. It runs on the test's runtime, and
/// talks to the server's plain port.
pub(crate) struct Crossing {
    pub(crate) addr: SocketAddr,
    crossed: Arc<AtomicUsize>,
}

impl Crossing {
    /// Shows the servers' certificate to its clients.
    pub(crate) async fn with_tls(server: SocketAddr) -> Self {
        let certificate = CertificateDer::from_pem_file(file("server.pem")).unwrap();
        let config = ServerConfig::builder_with_provider(crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![certificate], PrivateKeyDer::from_pem_file(file("server.key")).unwrap());
        Self::start(server, Some(Arc::new(config.unwrap()).into())).await
    }

    pub(crate) async fn without_tls(server: SocketAddr) -> Self {
        Self::start(server, None).await
    }

    /// How many handshakes have had their replies crossed.
    pub(crate) fn crossed(&self) -> usize {
        self.crossed.load(SeqCst)
    }

    async fn start(server: SocketAddr, tls: Option<TlsAcceptor>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let crossed = Arc::new(AtomicUsize::new(0));
        let relay = Self { addr: listener.local_addr().unwrap(), crossed: crossed.clone() };
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let (tls, crossed) = (tls.clone(), crossed.clone());
                tokio::spawn(async move {
                    client.set_nodelay(true)?;
                    match tls {
                        Some(tls) => serve(tls.accept(client).await?, server, &crossed).await,
                        None => serve(client, server, &crossed).await,
                    }
                });
            }
        });
        relay
    }
}

async fn serve(client: impl AsyncRead + AsyncWrite, server: SocketAddr, crossed: &AtomicUsize) -> io::Result<u64> {
    let server = TcpStream::connect(server).await?;
    server.set_nodelay(true)?;
    let ((requests, mut to_client), (mut replies, mut to_server)) = (client.split(), server.split());
    let answer = async {
        let mut first = vec![frame(&mut replies).await?];
        // The answer to `srvr` comes alone.
        if let Ok(second) = frame(&mut replies).await {
            // The server may have crossed them itself. Only the reply to the connect request starts with a zero.
            first.insert(usize::from(second[4..8] == [0; 4]), second);
            crossed.fetch_add(1, SeqCst);
        }
        to_client.write_all(&first.concat()).await?;
        copy(replies, &mut to_client).await
    };
    tokio::select! {
        end = copy(requests, &mut to_server) => end,
        end = answer => end,
    }
}

/// A reply, with the length that comes before it.
async fn frame(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let (mut length, mut body) = ([0; 4], Vec::new());
    from.read_exact(&mut length).await?;
    from.take(u32::from_be_bytes(length).into()).read_to_end(&mut body).await?;
    Ok([&length[..], &body].concat())
}
