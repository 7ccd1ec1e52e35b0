//! Checking a server's certificate as OpenSSL does for `psql`.

use std::sync::Arc;
use std::time::SystemTime;

use rustls::CertificateError::{NotValidForName, NotValidForNameContext};
use rustls::RootCertStore;
use rustls::client::danger::ServerCertVerifier;
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, ServerName, UnixTime};
use x509_cert::Certificate;
use x509_cert::der::Decode;

use super::parameters::invalid;
use crate::error::{Cause, Error};
use crate::tls::{Contents, provider, rustls};

type Certificates = Vec<CertificateDer<'static>>;

#[derive(Debug)]
pub(in crate::store::postgres) struct Authorities {
    chain: Arc<WebPkiServerVerifier>,
    /// These complete a chain, and are not trusted by themselves.
    intermediates: Certificates,
    /// A server may present one of these as its own, which rustls alone refuses.
    self_signed: Certificates,
    check_name: bool,
}

impl Authorities {
    /// The builder's authorities mean what they do on every other store.
    pub(super) fn own(ca: &Contents, revoked: Option<Contents>) -> Result<Self, Error> {
        let chain = verifier(ca.certificates()?, lists(ca), revoked)?;
        Ok(Self { chain, intermediates: Vec::new(), self_signed: Vec::new(), check_name: true })
    }

    /// OpenSSL ends a chain only at a self-signed certificate that is in date, where rustls would end it at any.
    pub(super) fn roots(all: Certificates, revoked: Option<Contents>, check_name: bool) -> Result<Self, Error> {
        let is_root = |Certificate { tbs_certificate: it, .. }| {
            let dates = it.validity.not_before.to_system_time()..=it.validity.not_after.to_system_time();
            it.issuer == it.subject && dates.contains(&SystemTime::now())
        };
        let (roots, intermediates): (Vec<_>, _) =
            all.into_iter().partition(|der| Certificate::from_der(der).is_ok_and(is_root));
        if roots.is_empty() {
            return Err(invalid("sslrootcert", "it has no self-signed certificate that is in date"));
        }
        let self_signed = if revoked.is_none() { roots.clone() } else { Vec::new() };
        Ok(Self { chain: verifier(roots, Vec::new(), revoked)?, intermediates, self_signed, check_name })
    }

    pub(in crate::store::postgres) fn check(
        &self,
        certificate: &CertificateDer<'_>,
        sent: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        now: UnixTime,
    ) -> Result<(), rustls::Error> {
        if self.self_signed.iter().any(|root| root == certificate) {
            return if self.check_name { verify_server_name(&certificate.try_into()?, name) } else { Ok(()) };
        }
        match self.chain.verify_server_cert(certificate, &[sent, &self.intermediates].concat(), name, &[], now) {
            // The name is checked last, so the chain has passed.
            Err(rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }))
                if !self.check_name =>
            {
                Ok(())
            }
            outcome => outcome.map(drop),
        }
    }
}

fn lists(file: &Contents) -> Vec<CertificateRevocationListDer<'static>> {
    CertificateRevocationListDer::pem_slice_iter(file.text.as_bytes()).flatten().collect()
}

fn verifier(
    roots: Certificates,
    own_lists: Vec<CertificateRevocationListDer<'static>>,
    revoked: Option<Contents>,
) -> Result<Arc<WebPkiServerVerifier>, Error> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(roots);
    let builder = WebPkiServerVerifier::builder_with_provider(store.into(), provider().clone()).with_crls(own_lists);
    let Some(file) = revoked else { return builder.build().map_err(|error| invalid("sslrootcert", Cause::of(error))) };
    match lists(&file) {
        lists if lists.is_empty() => Err(file.invalid("it has no revocation list in PEM")),
        lists => builder
            .with_crls(lists)
            .enforce_revocation_expiration()
            .build()
            .map_err(|error| file.invalid(Cause::of(error))),
    }
}
