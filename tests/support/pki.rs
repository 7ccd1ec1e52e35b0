//! Certificates for servers on loopback and for their clients.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use tempfile::TempDir;

/// Runs a tool of the Debian package `package`.
pub fn tool(command: &mut Command, package: &str) {
    let output = command.output().unwrap_or_else(|e| panic!("{command:?}: {e}; `make test` installs {package}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

/// `name.pem` and `name.key` for the authorities `ca` and `rogue`, and for those that they signed. `ca.p12` and `ann.p12`
/// are PKCS #12 stores with the password `hunter2`.
/// A static is never dropped, so the directory lies where `cargo clean` finds it.
static PKI: LazyLock<TempDir> = LazyLock::new(|| {
    let dir = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let signed = [("server", "ca"), ("ann", "ca"), ("eve", "ca"), ("mallory", "rogue")];
    for (name, issuer) in [("ca", ""), ("rogue", "")].into_iter().chain(signed) {
        let mut line = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -keyout {name}.key -out {name}.pem"
        );
        if !issuer.is_empty() {
            line += &format!(" -CA {issuer}.pem -CAkey {issuer}.key");
            line += " -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1";
        }
        tool(Command::new("openssl").args(line.split(' ')).current_dir(&dir), "openssl");
    }
    for line in ["-nokeys -in ca.pem -out ca.p12", "-in ann.pem -inkey ann.key -out ann.p12"] {
        let line = format!("pkcs12 -export -passout pass:hunter2 {line}");
        tool(Command::new("openssl").args(line.split(' ')).current_dir(&dir), "openssl");
    }
    dir
});

pub fn file(name: &str) -> PathBuf {
    PKI.path().join(name)
}

pub fn pem(name: &str) -> String {
    std::fs::read_to_string(file(name)).unwrap()
}

/// Writes a client's key and certificate into one file.
pub fn bundle(name: &str, to: &Path) {
    std::fs::write(to, pem(&format!("{name}.key")) + &pem(&format!("{name}.pem"))).unwrap();
}

#[cfg(feature = "tls")]
pub fn tls_as(name: &str) -> zklock::Tls {
    zklock::Tls::from_ca_pem(pem("ca.pem")).client_pem(pem(&format!("{name}.pem")), pem(&format!("{name}.key")))
}
