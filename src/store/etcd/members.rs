//! Requests to etcd's members, and what their errors mean.

use etcd_client::{Client, ConnectOptions, Error as EtcdError, WatchOptions, WatchStream};

use crate::error::{Cause, root_cause};
use crate::store::address::Endpoints;
use crate::store::backend::{Fault, Timing};
use crate::store::connection::SharedConnection;
use crate::store::security::Security;

pub(in crate::store) struct Etcd {
    endpoints: Endpoints,
    credentials: Option<(String, String)>,
    #[cfg_attr(not(feature = "tls"), allow(dead_code))]
    security: Security,
    client: SharedConnection<Client>,
    /// Holders' watches have a connection of their own, so that no limit on its streams can hold up a renewal.
    watching: SharedConnection<Client>,
    pub(super) timing: Timing,
}

impl Etcd {
    pub(in crate::store) fn new(
        mut endpoints: Endpoints,
        credentials: Option<(String, String)>,
        security: Security,
        timing: Timing,
    ) -> Self {
        fastrand::shuffle(&mut endpoints.addresses);
        let [client, watching] = [(); 2].map(|()| SharedConnection::new(timing, endpoints.addresses.len(), 1024));
        Self { endpoints, credentials, security, client, watching, timing }
    }

    async fn connect(&self, member: usize) -> Result<Client, Fault> {
        let options = ConnectOptions::new().with_require_leader(true).with_auto_token_refresh(true);
        #[cfg(feature = "tls")]
        let options = if self.endpoints.secure { options.with_tls(self.tls()?) } else { options };
        let connect = async |options| Client::connect([self.endpoints.url(member)], Some(options)).await;
        if let Some((user, password)) = &self.credentials {
            match connect(options.clone().with_user(user, password)).await {
                // `etcdctl` too goes on without its login.
                Err(error) if error.to_string().contains("authentication is not enabled") => {}
                outcome => return outcome.map_err(fault),
            }
        }
        connect(options).await.map_err(fault)
    }

    #[cfg(feature = "tls")]
    fn tls(&self) -> Result<etcd_client::TlsOptions, Fault> {
        let tls = etcd_client::TlsOptions::new();
        let Some(material) = self.security.read()? else { return Ok(tls.with_native_roots()) };
        let tls = tls.ca_certificate(etcd_client::Certificate::from_pem(material.ca.text));
        Ok(match material.client {
            Some((certificate, key)) => tls.identity(etcd_client::Identity::from_pem(certificate.text, key.text)),
            None => tls,
        })
    }

    /// Talks to one member at a time, since the client's balancer keeps sending requests to a silent
    /// one. `None` means that the request's etcd lease is gone.
    pub(super) async fn ask<T>(
        &self,
        request: impl AsyncFnOnce(Client) -> Result<T, EtcdError>,
    ) -> Result<Option<T>, Fault> {
        let request = async |client| match request(client).await {
            Err(error) if error.to_string().contains("lease not found") => Ok(None),
            outcome => outcome.map(Some).map_err(fault),
        };
        self.client.ask(async |member| self.connect(member).await, request).await
    }

    pub(super) async fn watch(&self, key: String, options: WatchOptions) -> Result<WatchStream, Fault> {
        let request = async |mut client: Client| client.watch(key, Some(options)).await.map_err(fault);
        self.watching.ask(async |member| self.connect(member).await, request).await
    }
}

fn fault(error: EtcdError) -> Fault {
    // gRPC status codes. The client does not export their type.
    const INVALID_ARGUMENT: i32 = 3;
    const PERMISSION_DENIED: i32 = 7;
    const FAILED_PRECONDITION: i32 = 9;
    const UNIMPLEMENTED: i32 = 12;
    const UNAUTHENTICATED: i32 = 16;
    let EtcdError::GRpcStatus(status) = &error else {
        let refused = matches!(error, EtcdError::InvalidArgs(_) | EtcdError::InvalidUri(_));
        return if refused { Fault::Refused(Cause::of(error)) } else { Fault::of_transport(Cause::of(error)) };
    };
    let text = std::error::Error::source(status).map_or_else(|| status.message().into(), root_cause);
    let (code, cause) = (status.code().into(), Cause::new(&text, error));
    match code {
        // Any change to users or roles outdates a JWT. The next connection logs in again.
        _ if text.contains("revision") && text.contains("old") => Fault::Down(cause),
        UNAUTHENTICATED => Fault::Login(cause),
        INVALID_ARGUMENT if text.contains("authentication") || text.contains("user") => Fault::Login(cause),
        INVALID_ARGUMENT | PERMISSION_DENIED | FAILED_PRECONDITION | UNIMPLEMENTED => Fault::Refused(cause),
        _ if text.contains("space exceeded") => Fault::Refused(cause),
        _ => Fault::of_transport(cause),
    }
}
