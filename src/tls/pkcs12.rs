//! Java's key and trust stores: reading PKCS #12, and saying how to convert the others.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use p12_keystore::error::Error as Flaw;
use p12_keystore::{KeyStore, KeyStoreEntry, Pkcs12Archive, Pkcs12ImportPolicy, Pkcs12Limits};

use super::to_pem;
use crate::error::Cause;

/// Of key derivation for one store, which blocks its thread for a third of a second. `keytool` asks for a hundredth.
const MOST_ITERATIONS: u64 = 3_000_000;

pub(super) enum Purpose {
    Trust,
    Identity,
}

/// Opens the store in one file.
pub(super) struct Pkcs12 {
    purpose: Purpose,
    password: String,
    /// Key derivation is slow by design, so it runs again only when the file has changed.
    last: Mutex<Option<Opened>>,
}

struct Opened {
    bytes: Vec<u8>,
    pem: Result<String, Cause>,
}

impl Pkcs12 {
    pub(super) fn new(purpose: Purpose, password: String) -> Arc<Self> {
        Arc::new(Self { purpose, password, last: Mutex::new(None) })
    }

    /// Whether the password names a file, and `path` does not.
    pub(super) fn is_swapped_with(&self, path: &Path) -> bool {
        !path.exists() && Path::new(&self.password).is_file()
    }

    /// `bytes` are from the file at `path`.
    pub(super) fn to_pem(&self, path: &Path, bytes: Vec<u8>) -> Result<String, Cause> {
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        last.take_if(|last| last.bytes != bytes);
        last.get_or_insert_with(|| Opened { pem: self.open(path, &bytes), bytes }).pem.clone()
    }

    fn open(&self, path: &Path, bytes: &[u8]) -> Result<String, Cause> {
        refuse_old_formats(path, bytes)?;
        if !is_pkcs12(bytes) {
            return Err(match String::from_utf8_lossy(bytes).contains("-----BEGIN") {
                true => "it is PEM, not a PKCS #12 store; give it as a CA file or a client certificate".into(),
                false => "it is not a PKCS #12 store; `keytool` or `openssl pkcs12 -export` makes one".into(),
            });
        }
        let limits = Pkcs12Limits::default().max_kdf_cost(MOST_ITERATIONS);
        let explain = |flaw| Cause::new(self.explain(path, &flaw), flaw);
        match self.purpose {
            Purpose::Trust => {
                trusted(&Pkcs12Archive::from_pkcs12_with_limits(bytes, &self.password, &limits).map_err(explain)?)
            }
            Purpose::Identity => {
                let store =
                    KeyStore::from_pkcs12_with_limits(bytes, &self.password, Pkcs12ImportPolicy::Strict, &limits);
                identity(path, &store.map_err(explain)?)
            }
        }
    }

    fn explain(&self, path: &Path, flaw: &Flaw) -> String {
        let (password, rewrite) = (&self.password, keytool(path, "pkcs12"));
        match flaw {
            Flaw::MacError(_) if password.is_empty() => "it needs a password".into(),
            Flaw::MacError(_) if password.trim() != password => {
                "the password is wrong, and starts or ends in white space".into()
            }
            Flaw::MacError(_) => "the password is wrong, or the file is damaged".into(),
            Flaw::Pkcs5Error(_) | Flaw::UnpadError | Flaw::InvalidPrivateKey => {
                "the password does not decrypt all of it; a store and its key must have the same password".into()
            }
            Flaw::InvalidParameters => {
                format!("its key derivation takes too many iterations; rewrite it with: {rewrite}")
            }
            _ if password.chars().any(|letter| letter.len_utf16() > 1) => {
                "the password has a character beyond U+FFFF, such as an emoji; give the store another".into()
            }
            _ => format!("it is damaged or in a rare form ({flaw}); if Java reads it, rewrite it with: {rewrite}"),
        }
    }
}

/// As in ZooKeeper's Java client, a key's chain is not trusted. OpenSSL marks nothing as trusted, so without keys all is.
fn trusted(store: &Pkcs12Archive) -> Result<String, Cause> {
    let bags = store.certs.iter().filter(|bag| bag.trusted || store.keys.is_empty());
    let pem = String::from_iter(bags.map(|bag| to_pem("CERTIFICATE", bag.cert.as_der())));
    if pem.is_empty() {
        Err("it has no trusted certificate; it may be the key store, or else `keytool -importcert` adds one".into())
    } else {
        Ok(pem)
    }
}

/// The key decides what ACLs allow, so among several none is chosen.
fn identity(path: &Path, store: &KeyStore) -> Result<String, Cause> {
    let keys = store.entries().filter_map(|(alias, entry)| match entry {
        KeyStoreEntry::PrivateKeyChain(chain) => Some((alias, chain)),
        _ => None,
    });
    let (aliases, keys): (Vec<_>, Vec<_>) = keys.unzip();
    match keys[..] {
        [] => Err("it has no private key with a certificate; it may be the trust store".into()),
        [entry] => {
            let chain = entry.certs().iter().map(|certificate| to_pem("CERTIFICATE", certificate.as_der()));
            Ok(String::from_iter(chain) + &to_pem("PRIVATE KEY", entry.key().as_der()))
        }
        _ => {
            let copy = keytool(path, "pkcs12");
            Err(format!("it has several keys, {aliases:?}; copy one of them with: {copy} -srcalias ALIAS").into())
        }
    }
}

/// Fails if a file that should be PEM is a store.
pub(super) fn refuse_as_pem(path: &Path, bytes: &[u8]) -> Result<(), Cause> {
    refuse_old_formats(path, bytes)?;
    if is_pkcs12(bytes) {
        return Err("it is a PKCS #12 store, not PEM; give it as a trust store or a key store".into());
    }
    Ok(())
}

/// Whether `bytes` start as an ASN.1 sequence whose first member is the version 3.
fn is_pkcs12(bytes: &[u8]) -> bool {
    let [0x30, length, rest @ ..] = bytes else { return false };
    rest.get(usize::from(length.saturating_sub(0x80))..).is_some_and(|members| members.starts_with(&[2, 1, 3]))
}

/// The name says nothing, since `keytool` writes PKCS #12 into a new `.jks` file.
fn refuse_old_formats(path: &Path, bytes: &[u8]) -> Result<(), Cause> {
    let format = match bytes {
        [0xfe, 0xed, 0xfe, 0xed, ..] => "JKS",
        [0xce, 0xce, 0xce, 0xce, ..] => "JCEKS",
        _ => return Ok(()),
    };
    Err(format!("it is a {format} store; convert it to a PKCS #12 store with: {}", keytool(path, format)).into())
}

/// A shell line that copies the store at `path` into the working directory, since its own may be read-only.
fn keytool(path: &Path, format: &str) -> String {
    // A terminal would act on control characters, whatever the quotes. The launcher of `keytool` takes `-J` for itself.
    let printable = path.to_str().is_some_and(|path| !path.contains(char::is_control));
    let from = Path::new(".").join(if printable { path } else { Path::new("STORE") });
    let to = format!("./{}.p12", from.file_name().unwrap_or_default().display());
    let [from, to] = [from.display().to_string(), to].map(|word| format!("'{}'", word.replace('\'', r"'\''")));
    format!(
        "keytool -importkeystore -srckeystore {from} -srcstoretype {format} -destkeystore {to} -deststoretype pkcs12"
    )
}
