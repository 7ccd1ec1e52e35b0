//! Encryption that may leave the server unverified, which is what `sslmode=prefer` and `require` mean to `psql`.

use rustls::CertificateError::{BadEncoding, BadSignature};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::verify_tls13_signature_with_raw_key;
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::{DigitallySignedStruct, Error, SignatureScheme};

use super::settings::Authorities;
use crate::tls::{provider, rustls};

/// Without authorities, it accepts any certificate whose key the server has. Channel binding relies on that much.
#[derive(Debug)]
pub(super) struct Verifier(pub(super) Option<Authorities>);

/// Only the parser for authorities reads X.509 version 1, which plain `openssl x509 -req` makes.
fn key(certificate: &CertificateDer<'_>) -> Result<SubjectPublicKeyInfoDer<'static>, Error> {
    Ok(webpki::spki_for_anchor(&webpki::anchor_from_trusted_cert(certificate).map_err(|_| BadEncoding)?))
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.0.iter().try_for_each(|authorities| authorities.check(certificate, intermediates, name, now))?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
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
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = &provider().signature_verification_algorithms;
        verify_tls13_signature_with_raw_key(message, &key(certificate)?, signed, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}
