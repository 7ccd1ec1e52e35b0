//! Requests to the API server, and what its errors mean.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use reqwest::header::RETRY_AFTER;
use reqwest::{Client, Method, RequestBuilder, Response};
use serde_json::Value;

use super::cluster::{Cluster, Login};
use super::lease::Lease;
use super::logins::Logins;
use crate::store::backend::{Fault, Timing};
use crate::store::connection::SharedConnection;
use crate::store::http;
use crate::store::security::Security;
use crate::time::Moment;

/// Seconds. One stray reply does not silence a store for longer.
const LONGEST_RETRY_AFTER: u64 = 60;
const WATCH: &str = "watch the Lease of";

pub(super) struct Api {
    logins: Logins,
    security: Security,
    requests: SharedConnection<Link>,
    /// A watch uses up its connection. With a pool of its own, it leaves renewals one that is open.
    watches: SharedConnection<Link>,
    /// The server has asked for no requests before this.
    quiet_until: Cell<Moment>,
    timing: Timing,
}

/// A client, and the login that it sends.
type Link = (Client, Rc<Login>);

impl Api {
    pub(super) fn new(cluster: Cluster, timing: Timing) -> Self {
        let [requests, watches] = [(); 2].map(|()| SharedConnection::new(timing, 1, 32));
        let security = cluster.security.clone();
        Self { logins: Logins::new(cluster), security, requests, watches, quiet_until: Cell::default(), timing }
    }

    pub(super) async fn get(&self, name: &str) -> Result<Option<Lease>, Fault> {
        self.ask(Method::GET, name, None).await?.map(Lease::parse).transpose()
    }

    /// Returns the reply, or `None` if the Lease is missing or someone else was first.
    pub(super) async fn ask(&self, method: Method, name: &str, body: Option<Value>) -> Result<Option<Value>, Fault> {
        // Each action starts with the request's verb, as a Role names it.
        let (action, expected): (_, &[u16]) = match method {
            Method::GET => ("get the Lease of", &[404]),
            Method::POST => ("create the Lease of", &[409]),
            Method::PUT => ("update the Lease of", &[404, 409]),
            _ => ("delete the Lease of", &[404, 409]),
        };
        let request = async |(client, login): Link| {
            let mut url = login.leases.clone();
            if method != Method::POST {
                url.set_path(&format!("{}/{name}", login.leases.path()));
            }
            let request = body.iter().fold(client.request(method, url), RequestBuilder::json);
            let request = request.headers(login.access.headers.clone());
            let Some(response) = self.send(action, request, expected).await? else { return Ok(None) };
            Ok(Some(serde_json::from_slice(&response.bytes().await.map_err(broken)?).unwrap_or_default()))
        };
        self.logged_in(&self.requests, request).await
    }

    /// Returns when the Lease may no longer be at the version `seen`.
    pub(super) async fn watch(&self, name: &str, seen: Option<i64>) -> Result<(), Fault> {
        for start in seen.into_iter().chain([0]) {
            let open = async |(client, login): Link| {
                let mut url = login.leases.clone();
                url.set_query(Some(&format!(
                    "watch=true&timeoutSeconds=290&fieldSelector=metadata.name%3D{name}&resourceVersion={start}"
                )));
                self.send(WATCH, client.get(url).headers(login.access.headers.clone()), &[]).await
            };
            let Some(mut events) = self.logged_in(&self.watches, open).await? else { break };
            // If `seen` is too old for the server, the watch starts from the present, and shows no earlier deletion.
            if start == 0 && self.get(name).await?.is_none() {
                return Ok(());
            }
            let mut buffer = Vec::new();
            loop {
                let event = next_line(&mut events, &mut buffer).await?;
                let object = &event["object"];
                match (event["type"].as_str(), object["code"].as_u64()) {
                    (Some("ERROR"), Some(410)) => break,
                    (Some("ERROR"), code) => return Err(self.fault(WATCH, code.unwrap_or(500), object, None)),
                    (Some("DELETED"), _) => return Ok(()),
                    _ if Lease::parse(object.clone())?.version > seen => return Ok(()),
                    _ => {}
                }
            }
        }
        Err(Fault::Down("the server refused a watch".into()))
    }

    /// Makes `request` with the current login, and has that replaced if it is refused.
    async fn logged_in<T>(
        &self,
        connection: &SharedConnection<Link>,
        request: impl AsyncFnOnce(Link) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        self.check_quiet()?;
        let (login, mut outdated) = (self.logins.get(self.timing.request_timeout()).await?, false);
        connection.discard_if(|(_, used)| used.access != login.access);
        let connect = async |_| Ok((login.access.client(&self.security)?, login.clone()));
        let request = async |link: Link| {
            // Either can have changed while the request waited for its turn.
            outdated = link.1.access != login.access;
            self.check_quiet()?;
            request(link).await
        };
        match connection.ask(connect, request).await {
            Err(Fault::Login(cause)) if outdated => Err(Fault::Unsent(cause)),
            Err(Fault::Login(cause)) => {
                login.expires.take();
                let hopeless = login.untried.get() && Moment::now() < login.due;
                Err(if hopeless { Fault::Login(cause) } else { Fault::Unsent(cause) })
            }
            outcome => outcome.inspect(|_| login.untried.set(false)),
        }
    }

    fn check_quiet(&self) -> Result<(), Fault> {
        match self.quiet_until.get().since(Moment::now()).as_millis().div_ceil(1000) {
            0 => Ok(()),
            left => Err(Fault::NotYet(
                format!("the API server is overloaded, and its Retry-After lasts another {left}s").into(),
            )),
        }
    }

    /// Returns `None` for a failure with an `expected` code.
    async fn send(
        &self,
        action: &'static str,
        request: RequestBuilder,
        expected: &[u16],
    ) -> Result<Option<Response>, Fault> {
        let response = request.send().await.map_err(broken)?;
        if response.status().is_success() {
            return Ok(Some(response));
        }
        let pause = response.headers().get(RETRY_AFTER).and_then(|seconds| seconds.to_str().ok()?.parse().ok());
        let (code, body) = (response.status().as_u16(), response.bytes().await.map_err(broken)?);
        let status: Value = serde_json::from_slice(&body).unwrap_or_default();
        // A proxy's own 404 says nothing about the Lease.
        if expected.contains(&code) && status["kind"] == "Status" {
            return Ok(None);
        }
        Err(self.fault(action, code.into(), &status, pause))
    }

    /// Also notes a `pause` that the server asks for, in seconds.
    fn fault(&self, action: &'static str, code: u64, status: &Value, pause: Option<u64>) -> Fault {
        let pause = pause.or(status["details"]["retryAfterSeconds"].as_u64());
        if code == 429 || code >= 500 && pause.is_some() {
            let pause = Duration::from_secs(pause.unwrap_or(0).clamp(1, LONGEST_RETRY_AFTER));
            self.quiet_until.set(self.quiet_until.get().max(Moment::now() + pause));
        }
        let message =
            status["message"].as_str().map_or(format!("the server answered with status {code}"), String::from);
        match code {
            401 => Fault::Login("the API server does not accept the token or certificate".into()),
            403 if message.contains(" cannot ") && !message.contains(" cannot impersonate ") => Fault::Denied(action),
            429 => self.check_quiet().err().unwrap_or(Fault::NotYet(message.into())),
            408 | 409 | 410 | 500.. => Fault::Down(message.into()),
            _ => Fault::Refused(message.into()),
        }
    }
}

fn broken(error: reqwest::Error) -> Fault {
    if error.is_connect() { http::broken(error).unsent() } else { http::broken(error) }
}

/// The next event of a watch. `buffer` keeps what has arrived beyond it.
async fn next_line(events: &mut Response, buffer: &mut Vec<u8>) -> Result<Value, Fault> {
    loop {
        if let Some(end) = buffer.iter().position(|byte| *byte == b'\n') {
            return Ok(serde_json::from_slice(buffer.drain(..=end).as_slice()).unwrap_or_default());
        }
        let chunk = events.chunk().await.map_err(broken)?;
        buffer.extend(chunk.ok_or_else(|| Fault::Down("the server ended a watch".into()))?);
    }
}
