//! Checking a server's certificate as OpenSSL does for `psql`.

use std::sync::Arc;
use std::time::SystemTime;

use rustls::CertificateError::{BadEncoding, BadSignature, NotValidForName, NotValidForNameContext};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::verify_tls13_signature_with_raw_key;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::{DigitallySignedStruct, RootCertStore, SignatureScheme};
use x509_cert::Certificate;
use x509_cert::der::Decode;

use super::parameters::invalid;
use crate::error::{Cause, Error};
use crate::tls::{Contents, provider, rustls};

type Certificates = Vec<CertificateDer<'static>>;

#[derive(Debug)]
pub(super) struct Authorities {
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
        let chain = verifier(ca.certificates()?, ca.revocation_lists(), revoked)?;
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
    match file.revocation_lists() {
        lists if lists.is_empty() => Err(file.invalid("it has no revocation list in PEM")),
        lists => builder
            .with_crls(lists)
            .enforce_revocation_expiration()
            .build()
            .map_err(|error| file.invalid(Cause::of(error))),
    }
}

/// Without authorities, it accepts any certificate whose key the server has, as `sslmode=prefer` and `require` do.
/// Channel binding relies on that much.
#[derive(Debug)]
pub(super) struct Verifier(pub(super) Option<Authorities>);

/// Only the parser for authorities reads X.509 version 1, which plain `openssl x509 -req` makes.
fn key(certificate: &CertificateDer<'_>) -> Result<SubjectPublicKeyInfoDer<'static>, rustls::Error> {
    Ok(webpki::spki_for_anchor(&webpki::anchor_from_trusted_cert(certificate).map_err(|_| BadEncoding)?))
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        sent: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let accepted = Ok(ServerCertVerified::assertion());
        let Some(Authorities { chain, intermediates, self_signed, check_name }) = &self.0 else { return accepted };
        if self_signed.iter().any(|root| root == certificate) {
            return if *check_name {
                verify_server_name(&certificate.try_into()?, name).and(accepted)
            } else {
                accepted
            };
        }
        match chain.verify_server_cert(certificate, &[sent, intermediates].concat(), name, &[], now) {
            // The name is checked last, so the chain has passed.
            Err(rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. })) if !check_name => {
                accepted
            }
            outcome => outcome,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = key(certificate)?;
        let key = webpki::RawPublicKeyEntity::try_from(&key).map_err(|_| BadEncoding)?;
        let schemes = provider().signature_verification_algorithms.mapping.iter();
        let mut algorithms = schemes.filter(|(scheme, _)| *scheme == signed.scheme).flat_map(|(_, all)| *all);
        let valid = algorithms.any(|algorithm| key.verify_signature(*algorithm, message, signed.signature()).is_ok());
        valid.then(HandshakeSignatureValid::assertion).ok_or(BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = &provider().signature_verification_algorithms;
        verify_tls13_signature_with_raw_key(message, &key(certificate)?, signed, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}
