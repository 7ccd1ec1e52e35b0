//! TLS settings in the client's form, and finding out why a handshake fails.

use std::io;
use std::sync::Arc;

use async_net::TcpStream;
use futures_rustls::rustls::CertificateError;
use futures_rustls::rustls::pki_types::ServerName;
use futures_rustls::{TlsConnector, rustls};
use futures_util::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use zookeeper_client as zk;

use crate::error::{Cause, Error};
use crate::session::Servers;
use crate::tls::{Material, NO_KEY, Tls};

impl Tls {
    pub(super) fn load(&self, servers: &Servers) -> Result<Loaded, Error> {
        // The client would panic on these.
        if let Some((host, _)) = servers.endpoints().find(|(host, _)| ServerName::try_from(*host).is_err()) {
            return Err(Error::invalid("connect string", format!("no certificate can be valid for {host:?}")));
        }
        let Material { config, ca, client } = self.read()?;
        let mut options = zk::TlsOptions::new().with_pem_ca(&ca.text).map_err(|_| ca.invalid("it is not PEM"))?;
        if let Some((certificate, key)) = &client {
            options = options.with_pem_identity(&certificate.text, &key.text).map_err(|_| key.invalid(NO_KEY))?;
        }
        Ok(Loaded { options, probe: Arc::new(config).into(), anonymous: client.is_none() })
    }
}

/// The settings for one connection.
#[derive(Clone)]
pub(super) struct Loaded {
    pub(super) options: zk::TlsOptions,
    /// The same settings, for a handshake whose error we get to see.
    probe: TlsConnector,
    anonymous: bool,
}

impl Loaded {
    /// Why the handshake fails. Only an explicit refusal counts. A server that is starting or stopping just hangs up.
    pub(super) async fn probe(&self, host: &str, port: u16) -> Option<Cause> {
        let handshake = async {
            let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
            // Under TLS 1.3 the server judges our certificate after our side of the handshake is over.
            first_byte(self.probe.connect(name, TcpStream::connect((host, port)).await?).await?).await
        };
        let error = handshake.await.err()?;
        let refusal = error.get_ref().and_then(|error| error.downcast_ref::<rustls::Error>());
        let text = match refusal {
            Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {
                "the server's TLS certificate is not signed by an authority that we were given".into()
            }
            Some(rustls::Error::InvalidCertificate(flaw)) => format!("the server's TLS certificate is invalid: {flaw}"),
            Some(rustls::Error::AlertReceived(alert)) if self.anonymous => {
                format!("the server refused the TLS handshake ({alert:?}); it may require a client certificate")
            }
            Some(rustls::Error::AlertReceived(alert)) => {
                format!("the server refused the TLS handshake ({alert:?}); it may not trust the client certificate")
            }
            Some(other) => format!("the TLS handshake failed: {other}"),
            None => match async { first_byte(TcpStream::connect((host, port)).await?).await }.await {
                Ok(byte) if byte.is_ascii_alphabetic() => "that port has no TLS; use the secureClientPort".into(),
                _ => return None,
            },
        };
        Some(match refusal {
            Some(refusal) => Cause::new(text, refusal.clone()),
            None => Cause::new(text, error),
        })
    }
}

/// A server answers `srvr` in words, even if only to say that it will not.
async fn first_byte(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<u8> {
    let mut byte = [0];
    stream.write_all(b"srvr").await?;
    stream.flush().await?;
    stream.read_exact(&mut byte).await?;
    Ok(byte[0])
}
