//! Reaching the API server, naming a path's Lease, and what the server's errors mean.

use std::path::PathBuf;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use k8s_openapi::api::coordination::v1::Lease;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use kube::{Api, Client, Config};
use sha2::{Digest, Sha256};
use tokio::sync::Mutex;
use tokio::task::{JoinHandle, spawn_blocking};

use crate::error::{Error, root_cause};
use crate::store::backend::Fault;
use crate::store::security::Security;

/// How every name starts that is made from a hash, and no other.
const HASHED: &str = "zklock.";

pub(in crate::store) struct Cluster {
    /// Empty for that of the configuration.
    namespace: String,
    kubeconfig: Option<PathBuf>,
    security: Security,
    /// A client that is being made. It outlasts a call, so that a slow credential plug-in gets to finish.
    making: Mutex<Option<JoinHandle<kube::Result<Client>>>>,
}

impl Cluster {
    pub(in crate::store) fn new(
        namespace: &str,
        kubeconfig: Option<PathBuf>,
        security: Security,
    ) -> Result<Self, Error> {
        let namespace = namespace.trim().trim_start_matches("kubernetes://").trim_end_matches('/');
        if !namespace.is_empty() && !is_label(namespace) {
            return Err(Error::invalid(
                "Kubernetes namespace",
                "it must have up to 63 lower-case letters, digits and hyphens",
            ));
        }
        security.check().and(security.forbid_revocation_lists())?;
        Ok(Self { namespace: namespace.into(), kubeconfig, security, making: Mutex::default() })
    }

    pub(in crate::store) fn name(&self) -> String {
        format!("kubernetes://{}", self.namespace)
    }

    pub(super) async fn connect(&self) -> Result<Api<Lease>, Fault> {
        let mut making = self.making.lock().await;
        let task = match making.take() {
            Some(task) => task,
            // The client runs a credential plug-in before it returns.
            None => self.settings().await.map(|config| spawn_blocking(|| Client::try_from(config)))?,
        };
        let made = making.insert(task).await;
        *making = None;
        let client = made.map_err(|error| Fault::Down(error.to_string()))?;
        client.map(Api::default_namespaced).map_err(|error| fault("use the Lease of", error))
    }

    async fn settings(&self) -> Result<Config, Fault> {
        let mut config = self.configure().await.map_err(Fault::Refused)?;
        // The client takes a proxy from the environment whatever `NO_PROXY` says, and its errors quote the proxy's password.
        if let Some(proxy) = config.proxy_url.take()
            && !["HTTPS_PROXY", "https_proxy"]
                .into_iter()
                .flat_map(std::env::var)
                .any(|url| url.parse().ok().as_ref() == Some(&proxy))
        {
            return Err(Fault::Refused("the kubeconfig has a proxy-url, and this store only connects directly".into()));
        }
        if let Some(material) = self.security.read()? {
            if config.cluster_url.scheme_str() != Some("https") {
                return Err(Fault::Refused("the kubeconfig's server has no TLS, although TLS is asked for".into()));
            }
            config.root_cert = Some(material.ca.certificates().into_iter().flatten().map(|der| der.to_vec()).collect());
            config.accept_invalid_certs = false;
            if let Some((certificate, key)) = material.client {
                config.auth_info.client_certificate_data = Some(BASE64_STANDARD.encode(certificate.text));
                config.auth_info.client_key_data = Some(BASE64_STANDARD.encode(key.text).into());
            }
        }
        if !self.namespace.is_empty() {
            config.default_namespace.clone_from(&self.namespace);
        }
        Ok(config)
    }

    async fn configure(&self) -> Result<Config, String> {
        let options = KubeConfigOptions::default();
        let from_file = match &self.kubeconfig {
            Some(path) => async { Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await }.await,
            None => Config::from_kubeconfig(&options).await,
        };
        from_file.or_else(|error| match error {
            KubeconfigError::FindPath | KubeconfigError::ReadConfig(..) if self.kubeconfig.is_none() => {
                Config::incluster().map_err(|_| format!("this is no pod, and there is no kubeconfig: {error}"))
            }
            // The parser's message may quote a token.
            KubeconfigError::Parse(_) | KubeconfigError::InvalidStructure(_) => {
                Err("the kubeconfig is malformed".into())
            }
            error => Err(error.to_string()),
        })
    }
}

fn is_label(text: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    (1..=63).contains(&text.len()) && text.bytes().all(allowed) && !text.starts_with('-') && !text.ends_with('-')
}

/// No two paths have the same.
pub(super) fn lease_name(path: &str) -> String {
    if path.len() <= 253 && path.split('.').all(is_label) && !path.starts_with(HASHED) {
        return path.into();
    }
    let words = path.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let hint: String = words.flat_map(|word| word.chars().chain(['-'])).take(40).collect();
    let hash = Sha256::digest(path).iter().take(20).map(|byte| format!("{byte:02x}")).collect::<String>();
    format!("{HASHED}{}{hash}", hint.to_ascii_lowercase())
}

/// `action` starts with the request's verb, as a Role names it.
pub(super) fn fault(action: &'static str, error: kube::Error) -> Fault {
    match error {
        kube::Error::Api(status) => match status.code {
            401 => Fault::Login("the API server does not accept the token or certificate".into()),
            403 if status.message.contains(" cannot ") => Fault::Denied(action),
            408 | 409 | 410 | 429 | 500.. => Fault::Down(status.message),
            _ => Fault::Refused(status.message),
        },
        // Its message may quote a plug-in's output.
        kube::Error::Auth(_) => Fault::Login("the kubeconfig's token file or credential plug-in failed".into()),
        kube::Error::RustlsTls(_) | kube::Error::BuildRequest(_) => Fault::Refused(error.to_string()),
        error => Fault::of_transport(root_cause(&error)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_valid_distinct_and_stay_as_they_are() {
        let hashed = lease_name("/a");
        assert_eq!(hashed, "zklock.a-6a50dc8584134c7de537c0052ff6d236bf874355");
        let long = "x".repeat(1024);
        let paths = ["a", "/a", "A", "a/", "a.b", "a/b", "a-b", "a..b", "-", "ü", &hashed, &long, &long[1..]];
        let names = std::collections::BTreeSet::from(paths.map(lease_name));
        assert_eq!(names.len(), paths.len());
        assert!(names.iter().all(|name| name.len() <= 253 && !name.ends_with('-') && name.is_ascii()), "{names:?}");
        assert_eq!(lease_name("my-operator.example.com"), "my-operator.example.com");
    }
}
