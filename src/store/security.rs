//! A store's TLS settings, in builds with and without the feature `tls`.

#[cfg(feature = "tls")]
use super::backend::Fault;
use crate::error::{Cause, Error};
#[cfg(feature = "tls")]
use crate::tls::{Material, Tls, provider};

pub(super) const NO_TLS: &str = "it asks for TLS, so build zklock with the feature `tls`";

/// Without settings, a store whose URL asks for TLS trusts the system's authorities.
#[derive(Debug, Clone, Default)]
pub(super) struct Security(#[cfg(feature = "tls")] pub(super) Option<Tls>);

#[cfg(not(feature = "tls"))]
impl Security {
    pub(super) fn from_files(_: String, _: Option<(String, String)>) -> Result<Self, Cause> {
        Err(NO_TLS.into())
    }

    pub(super) fn is_set(&self) -> bool {
        false
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        Err(Error::invalid("address", NO_TLS))
    }

    pub(super) fn check_for_pem_client(&self) -> Result<(), Error> {
        Ok(())
    }
}

#[cfg(feature = "tls")]
impl Security {
    /// `client` is a certificate and its key. The error says which file cannot be used.
    pub(super) fn from_files(ca: String, client: Option<(String, String)>) -> Result<Self, Cause> {
        let mut tls = Tls::from_ca_file(ca);
        if let Some((certificate, key)) = client {
            tls = tls.client_files(certificate, key);
        }
        tls.read().map_err(Cause::of)?;
        Ok(Self(Some(tls)))
    }

    pub(super) fn is_set(&self) -> bool {
        self.0.is_some()
    }

    /// Whether TLS can be used.
    pub(super) fn check(&self) -> Result<(), Error> {
        provider();
        self.0.iter().try_for_each(|tls| tls.read().map(drop))
    }

    /// Refuses what a client that takes only PEM would ignore, or fail on at each connection.
    pub(super) fn check_for_pem_client(&self) -> Result<(), Error> {
        match self.0.as_ref().map(Tls::read).transpose()? {
            Some(Material { ca, .. }) if ca.text.contains("BEGIN X509 CRL") => {
                Err(ca.invalid("it has a revocation list, which this store's client would ignore"))
            }
            material => material.iter().try_for_each(Material::require_version_3),
        }
    }

    /// For each new connection. Files may be half way through their renewal, so a failure is not final.
    pub(super) fn read(&self) -> Result<Option<Material>, Fault> {
        self.0.as_ref().map(Tls::read).transpose().map_err(|error| Fault::Down(Cause::of(error)))
    }
}
