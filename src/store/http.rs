//! What Consul and Kubernetes share, as the stores that are reached over HTTP.

use std::net::ToSocketAddrs;
use std::time::Duration;

use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::redirect::Policy;
use reqwest::{Client, ClientBuilder, Url};
use tokio::sync::Semaphore;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{sleep, timeout};

use super::backend::Fault;
use super::connection::{BEFORE_WATCHING, Polling};
use crate::error::{Cause, root_cause};
use crate::thread::unblock;

/// A client whose requests, and so its credentials, go to `server` and nowhere else, whatever name their URL has.
pub(super) fn client_for(server: &Url) -> ClientBuilder {
    let host = server.host_str().unwrap_or_default().trim_matches(['[', ']']);
    Client::builder().no_proxy().redirect(Policy::none()).dns_resolver(Always(host.into()))
}

/// The URL for a `server` whose certificate has another `name`, since the client checks that against the URL's host.
///
/// `None` unless it is a DNS name. The client would connect to an address without asking the resolver.
pub(super) fn under_name(server: &Url, name: &str) -> Option<Url> {
    let mut url = server.clone();
    url.set_host(Some(name)).ok()?;
    (url == *server || url.domain().is_some()).then_some(url)
}

/// Resolves every name as this host.
struct Always(String);

impl Resolve for Always {
    fn resolve(&self, _: Name) -> Resolving {
        let host = self.0.clone();
        Box::pin(async { Ok(Box::new(unblock(|| (host, 0).to_socket_addrs()).await??) as Addrs) })
    }
}

/// For a request that got no reply. Its URL may come from a kubeconfig, so the source does not have it.
pub(super) fn broken(error: reqwest::Error) -> Fault {
    Fault::of_transport(Cause::new(root_cause(&error), error.without_url()))
}

/// A write that goes on when its call is dropped, so that the release can come after it.
pub(super) struct LastWrite<T>(Option<JoinHandle<Result<T, Fault>>>);

impl<T> Default for LastWrite<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: 'static> LastWrite<T> {
    pub(super) fn start(&mut self, write: impl Future<Output = Result<T, Fault>> + 'static) {
        self.0 = Some(spawn_local(write));
    }

    /// Its outcome, unless that has been returned before.
    pub(super) async fn finish(&mut self) -> Option<Result<T, Fault>> {
        let outcome = self.0.as_mut()?.await;
        self.0 = None;
        Some(outcome.unwrap_or_else(|error| Err(Fault::Down(Cause::of(error)))))
    }
}

/// Over HTTP/1.1 each watch takes a connection, and servers allow a client only so many.
pub(super) struct Watches {
    for_waiters: Semaphore,
    for_holders: Semaphore,
    polling: Polling,
}

impl Default for Watches {
    fn default() -> Self {
        Self { for_waiters: Semaphore::new(32), for_holders: Semaphore::new(32), polling: Polling::default() }
    }
}

impl Watches {
    /// Runs a waiter's `watch` for at most `limit`, or only pauses if there are too many.
    pub(super) async fn wait(
        &self,
        limit: Duration,
        watch: impl Future<Output = Result<(), Fault>>,
    ) -> Result<(), Fault> {
        let wait = async {
            let Ok(_slot) = self.for_waiters.try_acquire() else {
                self.polling.pause().await;
                return Ok(());
            };
            watch.await
        };
        timeout(limit, wait).await.unwrap_or(Ok(()))
    }

    /// Runs a holder's `watch` once there is room.
    pub(super) async fn guard<T>(&self, watch: impl Future<Output = T>) -> T {
        sleep(BEFORE_WATCHING).await;
        let _slot = self.for_holders.acquire().await;
        watch.await
    }
}
