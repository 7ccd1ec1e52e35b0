//! Which certificates OpenSSL trusts for `psql`.

use rustls::pki_types::CertificateDer;
use x509_parser::parse_x509_certificate;

use super::parameters::invalid;
use crate::error::Error;
use crate::tls::{Authorities, Contents, rustls};

/// OpenSSL ends a chain only at a self-signed certificate that is in date, where rustls would end it at any.
pub(super) fn roots(
    all: Vec<CertificateDer<'static>>,
    revoked: Option<Contents>,
    check_name: bool,
) -> Result<Authorities, Error> {
    let (roots, intermediates): (Vec<_>, _) = all.into_iter().partition(|der| {
        parse_x509_certificate(der).is_ok_and(|(_, it)| it.issuer == it.subject && it.validity.is_valid())
    });
    if roots.is_empty() {
        return Err(invalid("sslrootcert", "it has no self-signed certificate that is in date"));
    }
    let mut authorities = Authorities::new(roots, Vec::new(), revoked, |cause| invalid("sslrootcert", cause))?;
    (authorities.intermediates, authorities.check_name) = (intermediates, check_name);
    Ok(authorities)
}
