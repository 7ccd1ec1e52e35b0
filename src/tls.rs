//! TLS settings, for ZooKeeper and for the other stores.

use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, io};

pub(crate) use futures_rustls::rustls;
use rustls::client::WebPkiServerVerifier;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer};
use rustls::{ClientConfig, ConfigBuilder, RootCertStore, SupportedProtocolVersion, WantsVerifier};

use crate::error::{Cause, Error};

/// Bytes. A system's whole bundle of authorities takes a twentieth of this.
const LONGEST_FILE: u64 = 4 << 20;
/// Some editors start a file with this, and files that were joined have it in the middle too.
const BOM: char = '\u{feff}';

/// Whom to trust, and who we are, for [`Builder::tls`](crate::Builder::tls) and
/// [`store::Builder::tls`](crate::store::Builder::tls). Everything is in PEM. Needs the feature `tls`.
///
/// Files are read when the locker connects and again for each connection, so a renewed certificate
/// needs no restart. A server's certificate must name its host as the connect string does.
///
/// ```
/// use zklock::{Locker, Tls};
///
/// let tls = Tls::from_ca_file("/etc/zk/ca.pem").client_files("/etc/zk/billing.pem", "/etc/zk/billing.key");
/// let builder = Locker::builder().tls(tls);
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Tls {
    authorities: Pem,
    client: Option<(Pem, Pem)>,
}

impl Tls {
    /// Trusts the authorities in `pem`, and no others. Revocation lists in it apply too.
    pub fn from_ca_pem(pem: impl Into<String>) -> Self {
        Self { authorities: Pem::Text(pem.into()), client: None }
    }

    /// As [`from_ca_pem`](Self::from_ca_pem), from a file.
    pub fn from_ca_file(path: impl Into<PathBuf>) -> Self {
        Self { authorities: Pem::File(path.into()), client: None }
    }

    /// Presents this certificate, followed by any intermediates. Its subject becomes the session's
    /// `x509` identity. The key must not be encrypted.
    pub fn client_pem(self, certificate: impl Into<String>, key: impl Into<String>) -> Self {
        Self { client: Some((Pem::Text(certificate.into()), Pem::Text(key.into()))), ..self }
    }

    /// As [`client_pem`](Self::client_pem), from two files or the same one twice.
    pub fn client_files(self, certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        Self { client: Some((Pem::File(certificate.into()), Pem::File(key.into()))), ..self }
    }

    /// Whether a session that uses it has an `x509` identity.
    pub(crate) fn has_identity(&self) -> bool {
        self.client.is_some()
    }

    /// Reads and checks everything. No error quotes the text, which may hold a key, so none keeps that of the PEM parser.
    pub(crate) fn read(&self) -> Result<Material, Error> {
        let ca = self.authorities.read("TLS authority")?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(ca.certificates()?);
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider().clone());
        let verifier = verifier.with_crls(ca.revocation_lists()).build();
        let config = config_builder(rustls::DEFAULT_VERSIONS)?
            .with_webpki_verifier(verifier.map_err(|error| ca.invalid(Cause::of(error)))?);
        let Some((certificate, key)) = &self.client else {
            return Ok(Material { config: config.with_no_client_auth(), ca, client: None });
        };

        let (certificate, key) = (certificate.read("TLS client certificate")?, key.read("TLS client key")?);
        let der = key.private_key()?;
        let config = config.with_client_auth_cert(certificate.certificates()?, der).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => {
                key.invalid(Cause::new("it does not belong to the client certificate", error))
            }
            rustls::Error::InvalidCertificate(_) => {
                certificate.invalid(Cause::new(format!("it must be X.509 v3 ({error})"), error))
            }
            _ => key.invalid(Cause::of(error)),
        })?;
        Ok(Material { config, ca, client: Some((certificate, key)) })
    }
}

pub(crate) const NO_KEY: &str = "it has no unencrypted private key in PEM; `openssl pkey` decrypts one";

/// The settings for one connection: for rustls, and as text for the clients that take only that.
pub(crate) struct Material {
    pub(crate) config: ClientConfig,
    pub(crate) ca: Contents,
    /// The certificate and its key.
    pub(crate) client: Option<(Contents, Contents)>,
}

/// The process's default. Clients take that, and rustls panics if it has to choose between two.
pub(crate) fn provider() -> &'static Arc<CryptoProvider> {
    loop {
        match CryptoProvider::get_default() {
            Some(provider) => return provider,
            None => drop(aws_lc_rs::default_provider().install_default()),
        }
    }
}

pub(crate) fn config_builder(
    versions: &[&'static SupportedProtocolVersion],
) -> Result<ConfigBuilder<ClientConfig, WantsVerifier>, Error> {
    let config = ClientConfig::builder_with_provider(provider().clone()).with_protocol_versions(versions);
    config.map_err(|error| Error::invalid("default rustls provider", Cause::of(error)))
}

#[derive(Clone)]
enum Pem {
    Text(String),
    File(PathBuf),
}

impl fmt::Debug for Pem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            // The second case is a key that was given in place of its file's name.
            Self::File(path) if !path.to_string_lossy().contains("-----BEGIN") => write!(f, "file {path:?}"),
            _ => f.write_str("text"),
        }
    }
}

impl Pem {
    fn read(&self, role: &str) -> Result<Contents, Error> {
        let what = format!("{role} {self:?}");
        let path = match self {
            Self::Text(text) => return Ok(Contents { what, text: text.replace(BOM, "") }),
            Self::File(path) => path,
        };
        let mut bytes = Vec::new();
        let mut read = |file| io::Read::read_to_end(&mut io::Read::take(file, LONGEST_FILE + 1), &mut bytes);
        match std::fs::File::open(path).and_then(&mut read) {
            Ok(size) if size as u64 > LONGEST_FILE => Err(Error::invalid(what, "it is larger than 4 MiB")),
            Ok(_) => Ok(Contents { what, text: String::from_utf8_lossy(&bytes).replace(BOM, "") }),
            Err(error) => Err(Error::invalid(what, Cause::new(format!("it cannot be read as a file: {error}"), error))),
        }
    }
}

pub(crate) struct Contents {
    what: String,
    pub(crate) text: String,
}

impl Contents {
    #[cfg(feature = "postgres")]
    pub(crate) fn of_file(role: &str, path: PathBuf) -> Result<Self, Error> {
        Pem::File(path).read(role)
    }

    pub(crate) fn invalid(&self, cause: impl Into<Cause>) -> Error {
        Error::invalid(&self.what, cause)
    }

    pub(crate) fn private_key(&self) -> Result<PrivateKeyDer<'static>, Error> {
        PrivateKeyDer::from_pem_slice(self.text.as_bytes()).map_err(|_| self.invalid(NO_KEY))
    }

    pub(crate) fn revocation_lists(&self) -> Vec<CertificateRevocationListDer<'static>> {
        CertificateRevocationListDer::pem_slice_iter(self.text.as_bytes()).flatten().collect()
    }

    pub(crate) fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, Error> {
        let all: Option<Vec<_>> = CertificateDer::pem_slice_iter(self.text.as_bytes()).map(Result::ok).collect();
        let none = "it has no certificate in PEM; convert a JKS or PKCS #12 store first";
        all.filter(|all| !all.is_empty()).ok_or_else(|| self.invalid(none))
    }
}
