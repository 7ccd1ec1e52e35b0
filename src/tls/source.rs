//! Where certificates and keys come from. Each source is read as PEM, since most clients take only that.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer};

use super::pkcs12::{self, Pkcs12};
use super::rustls;
use crate::error::{Cause, Error};

/// Bytes. A system's whole bundle of authorities takes a twentieth of this.
const LONGEST_FILE: u64 = 4 << 20;
/// Some editors start a file with this, and files that were joined have it in the middle too.
const BOM: char = '\u{feff}';

pub(crate) const NO_KEY: &str = "it has no unencrypted private key in PEM; `openssl pkey` decrypts one";

#[derive(Clone)]
pub(super) enum Source {
    Text(String),
    File(PathBuf),
    Store(PathBuf, Arc<Pkcs12>),
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(_) => f.write_str("text"),
            Self::File(path) if may_be_a_key(path) => f.write_str("text"),
            Self::Store(path, store) if may_be_a_key(path) || store.is_swapped_with(path) => {
                f.write_str("whose name may be a secret")
            }
            Self::File(path) | Self::Store(path, _) => write!(f, "file {path:?}"),
        }
    }
}

/// Whether this is PEM or Base64 that was given in place of its file's name.
fn may_be_a_key(path: &Path) -> bool {
    let text = path.to_string_lossy();
    let is_base64 = |byte: u8| byte.is_ascii_alphanumeric() || b"+/=\r\n".contains(&byte);
    text.contains("-----BEGIN") || text.len() >= 64 && text.starts_with(['M', 'L']) && text.bytes().all(is_base64)
}

impl Source {
    pub(super) fn read(&self, role: &str) -> Result<Contents, Error> {
        let what = format!("{role} {self:?}");
        match self.text() {
            Ok(text) => Ok(Contents { what, text: text.replace(BOM, "") }),
            Err(cause) => Err(Error::invalid(what, cause)),
        }
    }

    fn text(&self) -> Result<String, Cause> {
        match self {
            Self::Text(text) => Ok(text.clone()),
            Self::Store(path, store) if store.is_swapped_with(path) => {
                Err("give the file first, and then the password".into())
            }
            Self::Store(path, store) => store.to_pem(path, read_file(path)?),
            Self::File(path) => {
                let bytes = read_file(path)?;
                pkcs12::refuse_as_pem(path, &bytes)?;
                Ok(String::from_utf8_lossy(&bytes).into())
            }
        }
    }
}

fn read_file(path: &Path) -> Result<Vec<u8>, Cause> {
    // To open a pipe can block for ever.
    #[cfg(unix)]
    if path.metadata().is_ok_and(|about| std::os::unix::fs::FileTypeExt::is_fifo(&about.file_type())) {
        return Err("it is a pipe, and has to be read again for each connection; give a file".into());
    }
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(LONGEST_FILE + 1).read_to_end(&mut bytes)) {
        Ok(size) if size as u64 > LONGEST_FILE => Err("it is larger than 4 MiB".into()),
        Ok(_) => Ok(bytes),
        Err(error) => Err(Cause::new(format!("it cannot be read as a file: {error}"), error)),
    }
}

/// No error quotes the text, which may hold a key, so none keeps that of the PEM parser.
pub(crate) struct Contents {
    what: String,
    pub(crate) text: String,
}

impl Contents {
    #[cfg(feature = "postgres")]
    pub(crate) fn of_file(role: &str, path: PathBuf) -> Result<Self, Error> {
        Source::File(path).read(role)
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
        let none = "it has no certificate in PEM; `openssl x509 -inform der` converts one in DER";
        all.filter(|all| !all.is_empty()).ok_or_else(|| self.invalid(none))
    }
}

pub(crate) fn to_pem(label: &str, der: &[u8]) -> String {
    pem::encode(&pem::Pem::new(label, der))
}
