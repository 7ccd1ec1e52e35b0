//! Requests to Consul's HTTP API, and what its errors mean.

use std::time::Duration;

use reqwest::header::{HOST, HeaderMap, HeaderValue};
use reqwest::{Client, RequestBuilder, StatusCode, Url};
use serde_json::Value;

use crate::error::{Cause, Error, root_cause};
use crate::store::address::Endpoints;
use crate::store::backend::{Fault, Timing};
use crate::store::connection::SharedConnection;
use crate::store::http::{broken, client_for, under_name};
use crate::store::security::Security;

pub(in crate::store) struct Agents {
    endpoints: Endpoints,
    headers: HeaderMap,
    security: Security,
    current: SharedConnection<Agent>,
}

#[derive(Clone)]
struct Agent {
    url: Url,
    requests: Client,
    /// A watch that is dropped closes its connection. With a pool of its own, it leaves renewals one that is open.
    watches: Client,
}

pub(super) struct Reply {
    /// Success, not found or conflict.
    pub(super) status: StatusCode,
    /// Null unless it is JSON.
    pub(super) body: Value,
    /// What a blocking read can wait to change.
    pub(super) index: u64,
}

impl Agents {
    pub(in crate::store) fn new(
        endpoints: Endpoints,
        token: Option<&str>,
        security: Security,
        timing: Timing,
    ) -> Result<Self, Error> {
        let mut headers = HeaderMap::new();
        if let Some(token) = token {
            let token = HeaderValue::from_str(token.trim());
            let mut token = token.map_err(|_| Error::invalid("ACL token", "it has a control character"))?;
            token.set_sensitive(true);
            headers.insert("X-Consul-Token", token);
        }
        // Even a client without TLS asks for it.
        crate::tls::provider();
        Ok(Self { current: SharedConnection::new(timing, endpoints.addresses.len(), 24), endpoints, headers, security })
    }

    /// `path` follows `/v1/`. `action` is for the error.
    pub(super) async fn put(&self, action: &'static str, path: &str, body: &Value) -> Result<Reply, Fault> {
        self.ask(async |agent| send(action, agent.requests.put(agent.url(path, "")).json(body)).await).await
    }

    /// A read that a quorum has confirmed.
    pub(super) async fn read(&self, key: &str) -> Result<Reply, Fault> {
        self.ask(async |agent| send(READ, agent.requests.get(agent.url(&format!("kv/{key}"), "consistent"))).await)
            .await
    }

    /// Returns when `key` may have changed since `index`, or after `limit`.
    pub(super) async fn watch(&self, key: &str, index: u64, limit: Duration) -> Result<(), Fault> {
        let agent = self.ask(async |agent| Ok(agent)).await?;
        // An index of zero would not wait.
        let query = format!("index={}&wait={}ms", index.max(1), limit.as_millis());
        send(READ, agent.watches.get(agent.url(&format!("kv/{key}"), &query))).await.map(drop)
    }

    async fn ask<T>(&self, request: impl AsyncFnOnce(Agent) -> Result<T, Fault>) -> Result<T, Fault> {
        self.current.ask(async |agent| self.connect(agent), request).await
    }

    fn connect(&self, agent: usize) -> Result<Agent, Fault> {
        let server = Url::parse(&self.endpoints.url(agent)).map_err(|error| Fault::Refused(Cause::of(error)))?;
        let (mut url, mut headers) = (server.clone(), self.headers.clone());
        if let Some(name) = self.endpoints.server_name.as_deref().filter(|name| server.host_str() != Some(name)) {
            let invalid = || Fault::Refused("CONSUL_TLS_SERVER_NAME must be a DNS name".into());
            url = under_name(&server, name).ok_or_else(invalid)?;
            headers.extend(HeaderValue::from_str(&self.endpoints.addresses[agent]).map(|address| (HOST, address)));
        }
        Ok(Agent { url, requests: self.client(&server, &headers)?, watches: self.client(&server, &headers)? })
    }

    fn client(&self, server: &Url, headers: &HeaderMap) -> Result<Client, Fault> {
        let client = client_for(server).default_headers(headers.clone());
        let client = match self.security.read()? {
            Some(material) => client.tls_backend_preconfigured(material.config),
            None if self.endpoints.secure => client,
            // Or else it would fail on a system that has no authorities.
            None => client.tls_certs_only([]),
        };
        client.build().map_err(|error| Fault::Refused(Cause::new(root_cause(&error), error)))
    }
}

const READ: &str = "read the key of";

impl Agent {
    fn url(&self, path: &str, query: &str) -> Url {
        let mut url = self.url.clone();
        url.set_query(Some(query).filter(|query| !query.is_empty()));
        let _ = url.path_segments_mut().map(|mut segments| _ = segments.push("v1").extend(path.split('/')));
        url
    }
}

async fn send(action: &'static str, request: RequestBuilder) -> Result<Reply, Fault> {
    let response = request.send().await.map_err(broken)?;
    let index = response.headers().get("X-Consul-Index").and_then(|index| index.to_str().ok()?.parse().ok());
    let (status, text) = (response.status(), response.text().await.map_err(broken)?);
    let cause = || format!("{status}: {:?}", text.trim().chars().take(200).collect::<String>()).into();
    match status.as_u16() {
        403 if text.contains("ACL not found") => Err(Fault::Login("Consul does not know the ACL token".into())),
        403 => Err(Fault::Denied(action)),
        409 if text.contains("Permission denied") => Err(Fault::Denied(action)),
        200 | 404 | 409 => {
            Ok(Reply { status, body: serde_json::from_str(&text).unwrap_or_default(), index: index.unwrap_or(0) })
        }
        _ if text.contains("Invalid Session TTL") => Err(Fault::Refused(cause())),
        400 if text.trim().is_empty() => {
            Err(Fault::Refused("Consul takes only printable characters and plain spaces in a path".into()))
        }
        429 | 500.. => Err(Fault::Down(cause())),
        _ => Err(Fault::Refused(cause())),
    }
}
