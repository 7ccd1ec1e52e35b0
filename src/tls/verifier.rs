//! Checking a server's certificate. Like Java and OpenSSL, and unlike rustls alone, it can trust one directly.

use std::sync::Arc;

use rustls::CertificateError::{
    BadEncoding, BadSignature, Expired, NotValidForName, NotValidForNameContext, NotValidYet, UnknownIssuer,
};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::verify_tls13_signature_with_raw_key;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::{DigitallySignedStruct, RootCertStore, SignatureScheme};
use x509_parser::certificate::X509Certificate;
use x509_parser::parse_x509_certificate;
use x509_parser::x509::X509Version;

use super::{Contents, provider, rustls};
use crate::error::{Cause, Error};

type Certificates = Vec<CertificateDer<'static>>;

#[derive(Debug)]
pub(crate) struct Authorities {
    /// The trusted certificates that may sign others.
    pub(crate) issuers: Certificates,
    /// Ends a chain at one of `issuers`, if there are any.
    chain: Option<Arc<WebPkiServerVerifier>>,
    /// A server may present one of these as its own. No revocation list is applied to them, so with lists there are none.
    direct: Certificates,
    /// These complete a chain, and are not trusted by themselves.
    pub(crate) intermediates: Certificates,
    pub(crate) check_name: bool,
}

impl Authorities {
    /// Those of a [`Tls`](super::Tls).
    pub(crate) fn own(ca: &Contents, revoked: Option<Contents>) -> Result<Self, Error> {
        Self::new(ca.certificates()?, ca.revocation_lists(), revoked, |cause| ca.invalid(cause))
    }

    /// `revoked` has more lists, which must be in date. `invalid` makes an error about the first two arguments.
    pub(crate) fn new(
        trusted: Certificates,
        lists: Vec<CertificateRevocationListDer<'static>>,
        revoked: Option<Contents>,
        invalid: impl Fn(Cause) -> Error,
    ) -> Result<Self, Error> {
        let trusted = Vec::from_iter(trusted.into_iter().filter(|der| public_key(der).is_ok()));
        let issuers = Vec::from_iter(trusted.iter().filter(|der| may_sign(der)).cloned());
        let direct = if lists.is_empty() && revoked.is_none() { trusted } else { Vec::new() };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(issuers.iter().cloned());
        let builder = WebPkiServerVerifier::builder_with_provider(roots.into(), provider().clone()).with_crls(lists);
        let chain = match revoked {
            None if issuers.is_empty() && !direct.is_empty() => None,
            _ if issuers.is_empty() => return Err(invalid("it has no readable certificate of an authority".into())),
            None => Some(builder.build().map_err(|error| invalid(Cause::of(error)))?),
            Some(file) => {
                let lists = Some(file.revocation_lists()).filter(|lists| !lists.is_empty());
                let lists = lists.ok_or_else(|| file.invalid("it has no revocation list in PEM"))?;
                let chain = builder.with_crls(lists).enforce_revocation_expiration().build();
                Some(chain.map_err(|error| file.invalid(Cause::of(error)))?)
            }
        };
        Ok(Self { issuers, chain, direct, intermediates: Vec::new(), check_name: true })
    }

    /// Whether a certificate for `name` is trusted directly.
    pub(crate) fn has_certificate_for(&self, name: &ServerName<'_>) -> bool {
        self.direct.iter().any(|der| check_name(der, name).is_ok())
    }

    fn verify(
        &self,
        certificate: &CertificateDer<'_>,
        sent: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        now: UnixTime,
    ) -> Result<(), rustls::Error> {
        // Both ways check the name last.
        let outcome = if self.direct.iter().any(|der| der == certificate) {
            check_dates(certificate, now).and_then(|()| check_name(certificate, name))
        } else {
            let chain = self.chain.as_ref().ok_or(UnknownIssuer)?;
            chain.verify_server_cert(certificate, &[sent, &self.intermediates].concat(), name, &[], now).map(drop)
        };
        match outcome {
            Err(rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }))
                if !self.check_name =>
            {
                Ok(())
            }
            outcome => outcome,
        }
    }
}

fn parse<'a>(der: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, rustls::Error> {
    Ok(parse_x509_certificate(der).map_err(|_| BadEncoding)?.1)
}

/// rustls would let any trusted certificate sign, so that one server's key could vouch for every other name.
fn may_sign(der: &CertificateDer<'_>) -> bool {
    parse(der).is_ok_and(|it| {
        let allowed = it.key_usage().is_ok_and(|usage| usage.is_none_or(|usage| usage.value.key_cert_sign()));
        it.version == X509Version::V1 || it.is_ca() && allowed
    })
}

fn check_dates(der: &CertificateDer<'_>, now: UnixTime) -> Result<(), rustls::Error> {
    let certificate = parse(der)?;
    match now.as_secs() as i64 {
        now if now < certificate.validity.not_before.timestamp() => Err(NotValidYet.into()),
        now if now > certificate.validity.not_after.timestamp() => Err(Expired.into()),
        _ => Ok(()),
    }
}

/// The most specific common name counts only without alternative names, which `keytool` and `openssl` add only if asked.
fn check_name(der: &CertificateDer<'_>, name: &ServerName<'_>) -> Result<(), rustls::Error> {
    let certificate = parse(der)?;
    if !matches!(certificate.subject_alternative_name(), Ok(None)) {
        return verify_server_name(&der.try_into()?, name);
    }
    match certificate.subject.iter_common_name().last().and_then(|common| common.as_str().ok()) {
        Some(common) if common.eq_ignore_ascii_case(&name.to_str()) => Ok(()),
        common => {
            let presented = Vec::from_iter(common.map(|common| format!("CN={}", common.escape_debug())));
            Err(NotValidForNameContext { expected: name.to_owned(), presented }.into())
        }
    }
}

/// Of webpki's parsers, only that for authorities reads X.509 version 1, which plain `openssl x509 -req` makes.
pub(super) fn public_key(certificate: &CertificateDer<'_>) -> Result<SubjectPublicKeyInfoDer<'static>, rustls::Error> {
    Ok(webpki::spki_for_anchor(&webpki::anchor_from_trusted_cert(certificate).map_err(|_| BadEncoding)?))
}

/// Without authorities, it accepts any certificate whose key the server has, as PostgreSQL's `sslmode=prefer`
/// and `require` do. Channel binding relies on that much.
#[derive(Debug)]
pub(crate) struct Verifier(pub(crate) Option<Arc<Authorities>>);

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        sent: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.0.iter().try_for_each(|authorities| authorities.verify(certificate, sent, name, now))?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = public_key(certificate)?;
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
        verify_tls13_signature_with_raw_key(message, &public_key(certificate)?, signed, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}
