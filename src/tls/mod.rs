//! TLS settings, for ZooKeeper and for the other stores.

mod pkcs12;
mod source;
mod verifier;

use std::path::PathBuf;
use std::sync::Arc;

pub(crate) use futures_rustls::rustls;
use pkcs12::{Pkcs12, Purpose};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ConfigBuilder, InconsistentKeys, SupportedProtocolVersion, WantsVerifier};
use source::Source;
pub(crate) use source::{Contents, NO_KEY, to_pem};
pub(crate) use verifier::{Authorities, Verifier};

use crate::error::{Cause, Error};

/// Whom to trust, and who we are, for [`Builder::tls`](crate::Builder::tls) and
/// [`store::Builder::tls`](crate::store::Builder::tls). It takes PEM and PKCS #12. Needs the feature `tls`.
///
/// Files are read when the locker connects and again for each connection, so a renewed certificate
/// needs no restart. A server's certificate must name its host as the connect string does.
///
/// ```
/// use zklock::{Locker, Tls};
///
/// let tls = Tls::from_ca_file("/etc/zk/ca.pem").client_files("/etc/zk/billing.pem", "/etc/zk/billing.key");
/// let builder = Locker::builder().tls(tls);
///
/// # let password = "";
/// let tls = Tls::from_trust_store("/etc/zk/trust.p12", password).key_store("/etc/zk/billing.p12", password);
/// ```
///
/// # Which certificates work
///
/// The feature builds rustls with aws-lc-rs, which takes a C compiler and no system library. TLS 1.2 and 1.3 work. Only
/// the given authorities are trusted; for public ones, name the system's bundle. A server's host must be among its
/// certificate's subject alternative names.
///
/// As in Java, a client certificate may be X.509 version 1, and you can trust a server's own certificate, such as a
/// self-signed one. That must be in date, and without alternative names its common name must be the host. A locker
/// passes such connections through an authenticated port on loopback. The stores on etcd, Redis and Kubernetes take no
/// version 1 certificate, nor an authority's as the server's.
///
/// A PKCS #12 store is decrypted again only when it changes. That takes about 4 ms in a release build, or 30 ms with
/// legacy algorithms.
///
/// # When it fails
///
/// - `invalid TLS …`: a file is missing or in the wrong format, or its password or key does not fit.
/// - `not signed by an authority that we were given`: this is the wrong CA file.
/// - `the server's TLS certificate is invalid`: it has expired, is for another name, or has an RSA key of under 2,048
///   bits.
/// - `it may require a client certificate`, or `it may not trust the client certificate`: the server ended the
///   handshake. The client certificate may also have expired.
/// - `that port has no TLS`: the connect string has the plain port.
/// - `no answer … within`: no server is up, or a locker without TLS was given the secure port.
///
/// To find the cause, a locker that has no session after 250 ms makes handshakes of its own, and sends the status
/// command `srvr`. If a handshake is cut off, it also sends that command without TLS. It reports a failure only if no
/// server accepts.
#[derive(Debug, Clone)]
#[must_use]
pub struct Tls {
    authorities: Source,
    client: Option<(Source, Source)>,
}

impl Tls {
    /// Trusts the authorities in `pem`, and no others. Revocation lists in it apply too. Without any, `pem`
    /// may also have a server's own certificate, such as a self-signed one.
    pub fn from_ca_pem(pem: impl Into<String>) -> Self {
        Self { authorities: Source::Text(pem.into()), client: None }
    }

    /// As [`from_ca_pem`](Self::from_ca_pem), from a file.
    pub fn from_ca_file(path: impl Into<PathBuf>) -> Self {
        Self { authorities: Source::File(path.into()), client: None }
    }

    /// Trusts the certificates that `keytool -importcert` has put in this PKCS #12 store, or all of them
    /// if it has no key. Give `""` if the store has no password.
    ///
    /// For a JKS or JCEKS file, the error has the `keytool` line that converts it.
    pub fn from_trust_store(path: impl Into<PathBuf>, password: impl Into<String>) -> Self {
        Self { authorities: Source::Store(path.into(), Pkcs12::new(Purpose::Trust, password.into())), client: None }
    }

    /// Presents this certificate, followed by any intermediates. Its subject becomes the session's
    /// `x509` identity. The key must not be encrypted.
    pub fn client_pem(self, certificate: impl Into<String>, key: impl Into<String>) -> Self {
        Self { client: Some((Source::Text(certificate.into()), Source::Text(key.into()))), ..self }
    }

    /// As [`client_pem`](Self::client_pem), from two files or the same one twice.
    pub fn client_files(self, certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        Self { client: Some((Source::File(certificate.into()), Source::File(key.into()))), ..self }
    }

    /// As [`client_pem`](Self::client_pem), from a PKCS #12 store that has one key and its chain. The trust
    /// store may be the same file.
    pub fn key_store(self, path: impl Into<PathBuf>, password: impl Into<String>) -> Self {
        let store = Source::Store(path.into(), Pkcs12::new(Purpose::Identity, password.into()));
        Self { client: Some((store.clone(), store)), ..self }
    }

    /// Whether a session that uses it has an `x509` identity.
    pub(crate) fn has_identity(&self) -> bool {
        self.client.is_some()
    }

    /// Reads and checks everything.
    pub(crate) fn read(&self) -> Result<Material, Error> {
        let ca = self.authorities.read("TLS authority")?;
        let authorities = Arc::new(Authorities::own(&ca, None)?);
        let verifier = Arc::new(Verifier(Some(authorities.clone())));
        let config = config_builder(rustls::DEFAULT_VERSIONS)?.dangerous().with_custom_certificate_verifier(verifier);
        let Some((certificate, key)) = &self.client else {
            return Ok(Material { config: config.with_no_client_auth(), authorities, ca, client: None });
        };
        let (certificate, key) = (certificate.read("TLS client certificate")?, key.read("TLS client key")?);
        let config = config.with_client_cert_resolver(identity(&certificate, &key)?);
        Ok(Material { config, authorities, ca, client: Some((certificate, key)) })
    }
}

/// As `with_client_auth_cert` of rustls, which refuses X.509 version 1 although servers accept it.
pub(crate) fn identity(certificate: &Contents, key: &Contents) -> Result<Arc<SingleCertAndKey>, Error> {
    let signer = provider().key_provider.load_private_key(key.private_key()?);
    let kinds = "it is damaged, or of a kind that rustls cannot sign with; use RSA of 2,048 to 8,192 bits and not \
                 RSA-PSS, EC on P-256, P-384 or P-521, or Ed25519";
    let (signer, chain) = (signer.map_err(|error| key.invalid(Cause::new(kinds, error)))?, certificate.certificates()?);
    let certified = verifier::public_key(&chain[0]).map_err(|error| certificate.invalid(Cause::of(error)))?;
    if signer.public_key().is_some_and(|public| public != certified) {
        let error = rustls::Error::from(InconsistentKeys::KeyMismatch);
        return Err(key.invalid(Cause::new("it does not belong to the client certificate", error)));
    }
    Ok(Arc::new(CertifiedKey::new(chain, signer).into()))
}

/// The settings for one connection: for rustls, and as text for the clients that take only that.
pub(crate) struct Material {
    pub(crate) config: ClientConfig,
    pub(crate) authorities: Arc<Authorities>,
    pub(crate) ca: Contents,
    /// The certificate and its key.
    pub(crate) client: Option<(Contents, Contents)>,
}

impl Material {
    /// Fails if a client that takes text would refuse the client certificate.
    pub(crate) fn require_version_3(&self) -> Result<(), Error> {
        let Some((certificate, _)) = &self.client else { return Ok(()) };
        ParsedCertificate::try_from(&certificate.certificates()?[0]).map(drop).map_err(|error| {
            let remedy = "issue it anew with an extension, as `openssl x509 -req -extfile` does";
            certificate.invalid(Cause::new(format!("this store's client needs X.509 v3 ({error}); {remedy}"), error))
        })
    }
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
