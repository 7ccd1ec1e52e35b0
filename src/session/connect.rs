//! Opening one session.

use std::sync::Arc;
use std::time::Duration;

use zookeeper_client as zk;

use super::ledger::Exchange;
use super::{Config, Link, Mode, Servers};
use crate::error::Error;
use crate::time::Moment;

/// Keeps trying until a server answers. Fails only if a server refuses.
pub(super) async fn open(config: &Arc<Config>, servers: &Servers) -> Result<Link, Error> {
    let mut timeout = config.session_timeout;
    let mut second_try = false;
    loop {
        let sent = Moment::now();
        let client = match connector(config, timeout).connect(&servers.for_client(timeout)).await {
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
        let answered = Moment::now();
        // The client's timers derive from the timeout that we asked for, and the first lease from when
        // we began to ask. If either is far off, a fresh session is the cheapest way to set it right.
        let granted = client.session_timeout();
        if !second_try && (granted != timeout || answered.since(sent) > granted / 4) {
            (timeout, second_try) = (granted, true);
            continue;
        }
        return Ok(Link::new(config.clone(), servers.chroot.clone(), client, Exchange { sent, answered }));
    }
}

fn connector(config: &Config, timeout: Duration) -> zk::Connector {
    // Short enough to give up on a silent server, and to pick it twice more, within one lease.
    let patience = (timeout / 10).max((timeout / 6).min(Duration::from_secs(1)));
    let connector = zk::Client::connector().with_session_timeout(timeout).with_connection_timeout(patience);
    config.digests.iter().fold(connector, |connector, digest| {
        connector.with_auth("digest", format!("{}:{}", digest.user, digest.password).as_bytes())
    })
}

pub(super) async fn make_chroot(link: &Link) -> Result<(), Error> {
    if !link.chroot.is_empty() && link.stat("/").await == Ok(None) {
        link.make_path("/", Mode::Persistent).await?;
    }
    Ok(())
}
