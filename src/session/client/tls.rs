//! TLS settings in the client's form, and finding out why a handshake fails.

mod bridge;

use std::io;
use std::sync::Arc;

use async_net::TcpStream;
use futures_rustls::client::TlsStream;
use futures_rustls::rustls::CertificateError;
use futures_rustls::rustls::pki_types::ServerName;
use futures_rustls::{TlsConnector, rustls};
use futures_util::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use zookeeper_client as zk;

use super::relay::Relay;
use crate::error::{Cause, Error};
use crate::session::connection::Address;
use crate::tls::{Authorities, Material, NO_KEY, Tls, to_pem};

impl Tls {
    pub(super) fn load(&self) -> Result<Loaded, Error> {
        let material = self.read()?;
        let options = options(&material)?;
        let Material { config, authorities, client, .. } = material;
        Ok(Loaded { options, authorities, connector: Arc::new(config).into(), anonymous: client.is_none() })
    }
}

/// `None` if the client would refuse them: it needs an authority, and X.509 version 3.
fn options(material: &Material) -> Result<Option<zk::TlsOptions>, Error> {
    let Material { authorities, ca, client, .. } = material;
    if authorities.issuers.is_empty() || material.require_version_3().is_err() {
        return Ok(None);
    }
    let mut text = String::from_iter(authorities.issuers.iter().map(|der| to_pem("CERTIFICATE", der)));
    text.extend(ca.revocation_lists().iter().map(|der| to_pem("X509 CRL", der)));
    let options = zk::TlsOptions::new().with_pem_ca(&text).map_err(|_| ca.invalid("it is not PEM"))?;
    let Some((certificate, key)) = client else { return Ok(Some(options)) };
    options.with_pem_identity(&certificate.text, &key.text).map(Some).map_err(|_| key.invalid(NO_KEY))
}

/// The settings for one connection.
#[derive(Clone)]
pub(super) struct Loaded {
    options: Option<zk::TlsOptions>,
    authorities: Arc<Authorities>,
    /// The same settings, for handshakes of our own.
    connector: TlsConnector,
    anonymous: bool,
}

impl Loaded {
    /// Gives the client its settings for `server`, and a relay to connect to if it cannot make that handshake, or if
    /// the replies to it `may_cross`.
    pub(super) fn route(
        &self,
        client: zk::Connector,
        server: &Address,
        may_cross: bool,
    ) -> io::Result<(zk::Connector, Option<Relay>)> {
        let name = ServerName::try_from(server.host.to_string()).map_err(io::Error::other)?;
        let bridge = || bridge::open(connect(self.connector.clone(), server.host.to_string(), server.port));
        let (relay, options) = match self.options.as_ref().filter(|_| !self.authorities.has_certificate_for(&name)) {
            None => bridge().map(|(relay, options)| (Some(relay), options))?,
            Some(direct) => match may_cross.then(bridge) {
                Some(Ok((relay, options))) => (Some(relay), options),
                // A process that may not listen on loopback can still log in whenever the replies do not cross.
                Some(Err(_)) | None => (None, direct.clone()),
            },
        };
        Ok((client.with_tls(options), relay))
    }

    /// Why the handshake fails. Only an explicit refusal counts. A server that is starting or stopping just hangs up.
    pub(super) async fn probe(&self, host: &str, port: u16) -> Option<Cause> {
        // Under TLS 1.3 the server judges our certificate after our side of the handshake is over.
        let handshake = async { first_byte(connect(self.connector.clone(), host.into(), port).await?).await };
        let error = handshake.await.err()?;
        let refusal = error.get_ref().and_then(|error| error.downcast_ref::<rustls::Error>());
        let text = match refusal {
            Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {
                "the server's TLS certificate is not signed by an authority that we were given".into()
            }
            Some(rustls::Error::InvalidCertificate(CertificateError::Other(flaw)))
                if flaw.0.downcast_ref() == Some(&webpki::Error::CaUsedAsEndEntity) =>
            {
                "the server's TLS certificate is an authority's; trust a self-signed certificate directly, and without revocation lists".into()
            }
            Some(rustls::Error::InvalidCertificate(CertificateError::Other(flaw)))
                if flaw.0.downcast_ref() == Some(&webpki::Error::UnsupportedCertVersion) =>
            {
                "the server's TLS certificate is X.509 version 1; trust it directly, or issue it anew as version 3".into()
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

async fn connect(connector: TlsConnector, host: String, port: u16) -> io::Result<TlsStream<TcpStream>> {
    let socket = TcpStream::connect((&*host, port)).await?;
    socket.set_nodelay(true)?;
    connector.connect(ServerName::try_from(host).map_err(io::Error::other)?, socket).await
}

/// A server answers `srvr` in words, even if only to say that it will not.
async fn first_byte(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<u8> {
    let mut byte = [0];
    stream.write_all(b"srvr").await?;
    stream.flush().await?;
    stream.read_exact(&mut byte).await?;
    Ok(byte[0])
}
