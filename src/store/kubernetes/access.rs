//! What a kubeconfig's cluster and user mean, and the HTTP client that follows from them.

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::header::{AUTHORIZATION, HOST, HeaderMap, HeaderValue};
use reqwest::{Certificate, Client, Identity, Url};

use super::kubeconfig::{Section, refuse};
use super::plugin::Plugin;
use crate::error::{Cause, root_cause};
use crate::store::backend::Fault;
use crate::store::http::{client_for, under_name};
use crate::store::security::Security;

#[derive(Clone, PartialEq)]
pub(super) struct Access {
    pub(super) server: Url,
    /// Where requests go. Its host is the name that the server's certificate must have.
    pub(super) url: Url,
    insecure: bool,
    authority: Option<Vec<u8>>,
    /// The client's certificate and key.
    pub(super) identity: Option<Vec<u8>>,
    /// They go with each request, since a client keeps only one default value for a name.
    pub(super) headers: HeaderMap,
    /// It is used only by a user who has no other credentials.
    pub(super) plugin: Option<Plugin>,
}

impl Access {
    pub(super) fn new(cluster: &Section, user: &Section) -> Result<Self, Fault> {
        let plain = |url: &Url| ["http", "https"].contains(&url.scheme()) && !url.authority().contains('@');
        let server = Url::parse(cluster.text("server")?).ok().filter(plain);
        let server = server.ok_or_else(|| refuse("server", "must be an https:// or http:// URL without a login"))?;
        if !cluster.text("proxy-url")?.is_empty() {
            return Err(refuse("proxy-url", "is not supported, since this store only connects directly"));
        }
        let (insecure, authority, identity, headers, plugin) = Default::default();
        let mut access = Self { url: server.clone(), server, insecure, authority, identity, headers, plugin };
        access.impersonate(user)?;
        // Without TLS, kubectl sends no credentials either.
        if access.server.scheme() == "https" {
            access.trust(cluster)?;
            access.identify(user)?;
            if access.identity.is_none() && !access.headers.contains_key(AUTHORIZATION) {
                let plugin = |exec| Plugin::new(&exec, cluster, access.authority.as_deref());
                access.plugin = user.section("exec")?.map(plugin).transpose()?;
            }
        }
        Ok(access)
    }

    fn impersonate(&mut self, user: &Section) -> Result<(), Fault> {
        if user.section("as-user-extra")?.is_some_and(|extra| extra.fields != serde_json::json!({})) {
            return Err(refuse("as-user-extra", "is not supported"));
        }
        let others = user.texts("as-groups")?.into_iter().map(|group| ("impersonate-group", group));
        let all = others.chain([("impersonate-user", user.text("as")?), ("impersonate-uid", user.text("as-uid")?)]);
        for (name, value) in all.filter(|(_, value)| !value.is_empty()) {
            if user.text("as")?.is_empty() {
                return Err(refuse("as", "is missing, which `as-groups` and `as-uid` need"));
            }
            self.add_header(name, value)?;
        }
        Ok(())
    }

    fn trust(&mut self, cluster: &Section) -> Result<(), Fault> {
        self.authority = cluster.pem("certificate-authority")?;
        self.insecure = cluster.flag("insecure-skip-tls-verify")?;
        if self.insecure && self.authority.is_some() {
            return Err(refuse("insecure-skip-tls-verify", "and `certificate-authority` exclude each other"));
        }
        let name = cluster.text("tls-server-name")?;
        if !name.is_empty() {
            let url = under_name(&self.server, name);
            self.url = url.ok_or_else(|| refuse("tls-server-name", "must be a DNS name, such as `kubernetes`"))?;
        }
        let host = self.server.authority().to_owned();
        self.add_header(HOST.as_str(), &host)
    }

    fn identify(&mut self, user: &Section) -> Result<(), Fault> {
        if user.section("auth-provider")?.is_some() {
            return Err(refuse("auth-provider", "is not supported; use an `exec` plug-in"));
        }
        if let Some(certificate) = user.pem("client-certificate")? {
            let key = user.pem("client-key")?.ok_or_else(|| refuse("client-key", "is missing"))?;
            self.identity = Some([certificate, key].join(&b'\n'));
        }
        // The file wins, and the inline token stands in while that is unusable.
        let inline = user.text("token")?;
        let token = match user.file("tokenFile") {
            Ok(Some(file)) if !file.trim_ascii().is_empty() => String::from_utf8_lossy(file.trim_ascii()).into(),
            Ok(Some(_)) if inline.is_empty() => return Err(refuse("tokenFile", "names an empty file")),
            Err(fault) if inline.is_empty() => return Err(fault),
            _ => inline.to_owned(),
        };
        match (user.text("username")?, user.text("password")?) {
            ("", "") => self.bear(&token),
            _ if !token.is_empty() => Err(refuse("username", "and a token exclude each other")),
            (name, password) => {
                let login = BASE64_STANDARD.encode(format!("{name}:{password}"));
                self.add_header(AUTHORIZATION.as_str(), &format!("Basic {login}"))
            }
        }
    }

    /// Sends `token` with each request, unless it is empty.
    pub(super) fn bear(&mut self, token: &str) -> Result<(), Fault> {
        if token.is_empty() { Ok(()) } else { self.add_header(AUTHORIZATION.as_str(), &format!("Bearer {token}")) }
    }

    fn add_header(&mut self, name: &'static str, value: &str) -> Result<(), Fault> {
        let invalid = |_| Fault::Refused("the token, or a name to act as, has a control character".into());
        let mut value = HeaderValue::from_bytes(value.as_bytes()).map_err(invalid)?;
        value.set_sensitive(true);
        self.headers.try_append(name, value).map(drop).map_err(|_| refuse("as-groups", "is too long"))
    }

    /// The authorities and any client certificate of `security` take the place of the kubeconfig's.
    pub(super) fn client(&self, security: &Security) -> Result<Client, Fault> {
        let (mut authority, mut identity, mut insecure) =
            (self.authority.clone(), self.identity.clone(), self.insecure);
        if let Some(material) = security.read()? {
            if self.server.scheme() != "https" {
                return Err(refuse("server", "has no TLS, although TLS is asked for"));
            }
            (authority, insecure) = (Some(material.ca.text.into()), false);
            identity =
                material.client.map(|(certificate, key)| (certificate.text + "\n" + &key.text).into()).or(identity);
        }
        let client = client_for(&self.server).user_agent("zklock").http1_only().tls_backend_rustls();
        let mut client = match authority.map(|pem| Certificate::from_pem_bundle(&pem)) {
            Some(Ok(authorities)) if !authorities.is_empty() => client.tls_certs_only(authorities),
            Some(_) => return Err(refuse("certificate-authority", "has no certificate in PEM")),
            // Or else it would fail on a system that has no authorities.
            None if insecure || self.server.scheme() == "http" => client.tls_certs_only([]),
            None => client,
        };
        if let Some(pem) = identity {
            let invalid = |_| Fault::Refused("the client certificate and its unencrypted key must be in PEM".into());
            client = client.identity(Identity::from_pem(&pem).map_err(invalid)?);
        }
        let client = client.tls_danger_accept_invalid_certs(insecure).build();
        client.map_err(|error| {
            Fault::Refused(Cause::new(format!("a certificate or key is unusable: {}", root_cause(&error)), error))
        })
    }
}
