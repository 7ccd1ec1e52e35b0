//! Opening one session.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use zookeeper_client as zk;

use super::verdict::Verdict;
use super::{Config, Link, Mode, Servers};
use crate::error::Error;
use crate::time::Moment;

/// Before the first look at why there is no session yet. It doubles, up to the next.
const FIRST_PROBE_PAUSE: Duration = Duration::from_millis(250);
const LAST_PROBE_PAUSE: Duration = Duration::from_secs(4);
/// How long a server has to answer a probe.
const PROBE_LIMIT: Duration = Duration::from_secs(3);

/// Keeps trying until a server answers. Fails only if a server refuses, or we refuse the servers.
pub(super) async fn open(config: &Arc<Config>, servers: &Servers) -> Result<Link, Error> {
    let mut timeout = config.session_timeout;
    let mut second_try = false;
    loop {
        let security = Security::load(config, servers)?;
        let sent = Moment::now();
        let outcome = tokio::select! {
            biased;
            outcome = security.connect(connector(config, timeout), servers.for_client(timeout)) => outcome,
            cause = security.refusal(servers) => return Err(Error::AuthFailed { servers: servers.to_string(), cause }),
        };
        let client = match outcome {
            Ok(client) => client,
            Err(zk::Error::Timeout) => continue,
            Err(zk::Error::AuthFailed) => {
                let cause = "the server rejected the credentials, or requires some".into();
                return Err(Error::AuthFailed { servers: servers.to_string(), cause });
            }
            Err(error) => {
                return Err(Error::Other { path: servers.to_string(), action: "connect to", cause: error.to_string() });
            }
        };
        // The client's timers derive from the timeout that we asked for, and the first lease from when
        // we began to ask. If either is far off, a fresh session is the cheapest way to set it right.
        let granted = client.session_timeout();
        if !second_try && (granted != timeout || Moment::now().since(sent) > granted / 4) {
            (timeout, second_try) = (granted, true);
            continue;
        }
        return Ok(Link::new(config.clone(), servers.chroot.clone(), client, sent));
    }
}

fn connector(config: &Config, timeout: Duration) -> zk::Connector {
    // At the default timeout, short enough to give up on a silent server, and then on each of its six
    // copies in the list for three servers, within one lease.
    let patience = (timeout / 20).max((timeout / 6).min(Duration::from_secs(1)));
    let connector = zk::Client::connector().with_session_timeout(timeout).with_connection_timeout(patience);
    #[cfg(feature = "sasl")]
    let connector = config.sasl.iter().fold(connector, |connector, sasl| connector.with_sasl(sasl.options()));
    config.digests.iter().fold(connector, |connector, digest| {
        connector.with_auth("digest", format!("{}:{}", digest.user, digest.password).as_bytes())
    })
}

/// The settings whose failures the client takes for a lost connection, and retries without a word.
pub(super) struct Security {
    #[cfg(feature = "tls")]
    tls: Option<super::tls::Loaded>,
    #[cfg(feature = "kerberos")]
    kerberos: Option<super::Principal>,
}

#[allow(unused_variables, reason = "each feature uses some")]
impl Security {
    pub(super) fn load(config: &Config, servers: &Servers) -> Result<Self, Error> {
        Ok(Self {
            #[cfg(feature = "tls")]
            tls: config.tls.as_ref().map(|tls| tls.load(servers)).transpose()?,
            #[cfg(feature = "kerberos")]
            kerberos: if let Some(super::Sasl::Kerberos(service)) = &config.sasl {
                Some(service.clone())
            } else {
                None
            },
        })
    }

    async fn connect(&self, connector: zk::Connector, hosts: String) -> Result<zk::Client, zk::Error> {
        #[cfg(feature = "tls")]
        if let Some(tls) = &self.tls {
            return connector.with_tls(tls.options.clone()).secure_connect(&hosts).await;
        }
        connector.connect(&hosts).await
    }

    /// Returns, with the cause, once some server is refused or refuses and no other would do.
    async fn refusal(&self, servers: &Servers) -> String {
        let mut pause = FIRST_PROBE_PAUSE;
        loop {
            tokio::time::sleep(pause).await;
            pause = LAST_PROBE_PAUSE.min(pause * 2);
            let probes =
                servers.endpoints().map(|(host, port)| tokio::time::timeout(PROBE_LIMIT, self.probe(host, port)));
            let verdicts: Vec<_> = join_all(probes).await.into_iter().flatten().collect();
            let accepted = verdicts.contains(&Verdict::Accepted);
            for verdict in verdicts {
                if let (Verdict::Refused(cause), false) = (verdict, accepted) {
                    return cause;
                }
            }
        }
    }

    async fn probe(&self, host: &str, port: u16) -> Verdict {
        #[cfg(feature = "kerberos")]
        if let Some(service) = &self.kerberos
            && let refused @ Verdict::Refused(_) = service.probe(host).await
        {
            return refused;
        }
        #[cfg(feature = "tls")]
        if let Some(tls) = &self.tls {
            return tls.probe(host, port).await;
        }
        Verdict::Accepted
    }
}

pub(super) async fn make_chroot(link: &Link) -> Result<(), Error> {
    if !link.chroot.is_empty() && link.stat("/").await == Ok(None) {
        link.make_path("/", Mode::Persistent).await?;
    }
    Ok(())
}
