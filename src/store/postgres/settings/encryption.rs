//! From the `ssl` parameters and their files to the settings of rustls.

use std::io::ErrorKind::{NotADirectory, NotFound};
use std::path::Path;
use std::sync::Arc;

use rustls::ClientConfig;
use rustls::sign::SingleCertAndKey;
use rustls::version::{TLS12, TLS13};

use super::authorities::roots;
use super::parameters::{Parameters, invalid};
use crate::error::Error;
use crate::store::security::Security;
use crate::tls::{self, Authorities, Contents, Tls, Verifier, config_builder, rustls};

/// Reads the files anew.
pub(super) fn config(all: &Parameters, security: &Security) -> Result<ClientConfig, Error> {
    let own = security.0.as_ref().map(Tls::read).transpose()?;
    let versions = match (all.get("ssl_min_protocol_version"), all.get("ssl_max_protocol_version")) {
        ("TLSv1.3", _) => &[&TLS13][..],
        (_, "TLSv1.2") => &[&TLS12],
        _ => &[&TLS13, &TLS12],
    };
    let verifier = Verifier(authorities(all, own.as_ref().map(|own| &own.ca))?.map(Arc::new));
    let builder = config_builder(versions)?.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = if let Some(own) = own.filter(|own| own.client.is_some()) {
        builder.with_client_cert_resolver(own.config.client_auth_cert_resolver)
    } else if let Some(identity) = identity(all)? {
        builder.with_client_cert_resolver(identity)
    } else {
        builder.with_no_client_auth()
    };
    config.enable_sni = all.given("sslsni").is_none_or(|value| value.starts_with('1'));
    if all.get("sslnegotiation") == "direct" {
        config.alpn_protocols = vec![b"postgresql".into()];
    }
    Ok(config)
}

/// As in `psql`, the server is checked in every mode if the root file exists. `own` is from the builder.
fn authorities(all: &Parameters, own: Option<&Contents>) -> Result<Option<Authorities>, Error> {
    let read = |key, default| {
        all.file(key, default).filter(|path| path.exists()).map(|path| Contents::of_file(key, path)).transpose()
    };
    let (mode, revoked) = (all.get("sslmode"), || read("sslcrl", ".postgresql/root.crl"));
    if let Some(own) = own {
        return Authorities::own(own, revoked()?).map(Some);
    }
    let system = || roots(rustls_native_certs::load_native_certs().certs, None, true).map(Some);
    if all.get("sslrootcert") == "system" {
        return system();
    }
    match read("sslrootcert", ".postgresql/root.crt")? {
        Some(file) => roots(file.certificates()?, revoked()?, mode == "verify-full").map(Some),
        None if !mode.starts_with("verify") => Ok(None),
        // `psql` would ask for a root file. The system's authorities vouch for anyone, so the name counts in both modes.
        None if all.given("sslrootcert").is_none_or(str::is_empty) => system(),
        None => Err(invalid("sslrootcert", format!("sslmode={mode} needs that file, and it does not exist"))),
    }
}

fn identity(all: &Parameters) -> Result<Option<Arc<SingleCertAndKey>>, Error> {
    let missing = |path: &Path| path.metadata().is_err_and(|error| matches!(error.kind(), NotFound | NotADirectory));
    let path = all.file("sslcert", ".postgresql/postgresql.crt").filter(|path| !missing(path));
    let Some(path) = path.filter(|_| all.get("sslcertmode") != "disable") else { return Ok(None) };
    let certificate = Contents::of_file("sslcert", path)?;
    let path = all.file("sslkey", ".postgresql/postgresql.key").unwrap_or_default();
    let key = Contents::of_file("sslkey", path.clone())?;
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        if path.metadata().is_ok_and(|file| file.mode() & if file.uid() == 0 { 0o037 } else { 0o077 } != 0) {
            return Err(key.invalid("others have access to it; run chmod 600"));
        }
    }
    tls::identity(&certificate, &key).map(Some)
}
