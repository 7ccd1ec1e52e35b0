//! How the members of an ensemble reach each other, on either backend.

use std::net::SocketAddr;

#[cfg(feature = "docker")]
use super::network::Network;
use super::relays::Relays;
use crate::Builder;
use crate::backend::Host;
use crate::backend::port::{Reserved, reserve};
use crate::error::{Error, Result};

pub(super) enum Links {
    Relays(Relays),
    /// Each member's quorum port, election port and client address. Relays would need a configuration for each member.
    Direct(Vec<(Reserved, Reserved, SocketAddr)>),
    #[cfg(feature = "docker")]
    Network(Box<Network>),
}

impl Links {
    pub(super) async fn start(hosts: &[Host], builder: &Builder) -> Result<Self> {
        #[cfg(feature = "docker")]
        if let Some(containers) = hosts.iter().map(Host::container_id).collect() {
            return Ok(Self::Network(Box::new(Network::start(containers).await?)));
        }
        if builder.allows_reconfig() {
            let ports = hosts.iter().map(|host| Ok((reserve()?, reserve()?, host.client.inside)));
            return ports.collect::<Result<_>>().map(Self::Direct);
        }
        Ok(Self::Relays(Relays::start(hosts.len())?))
    }

    /// Adds to `builder` what `member` has to know about its peers.
    pub(super) fn configure(&self, builder: Builder, member: usize) -> Builder {
        let (peers, builder) = match self {
            Self::Relays(relays) => (relays.peers_of[member].clone(), builder),
            Self::Direct(members) => {
                return (1..).zip(members).fold(builder, |builder, (id, (quorum, election, client))| {
                    builder.config(format!("server.{id}"), format!("{}:{};{client}", quorum.addr, election.addr.port()))
                });
            }
            // An isolated container is off the network, so it could not bind its address there on a restart.
            #[cfg(feature = "docker")]
            Self::Network(net) => (net.peers(), builder.config("quorumListenOnAllIPs", true)),
        };
        (1..).zip(peers).fold(builder, |builder, (id, peer)| {
            let ports = format!("{}:{}", peer.quorum, peer.election_port);
            builder.config(format!("server.{id}"), ports)
        })
    }

    pub(super) fn relays(&self) -> Option<&Relays> {
        match self {
            Self::Relays(relays) => Some(relays),
            Self::Direct(_) => None,
            #[cfg(feature = "docker")]
            Self::Network(_) => None,
        }
    }

    pub(super) async fn set_isolated(&self, member: usize, isolated: bool) -> Result<()> {
        match self {
            Self::Relays(relays) => relays.set_isolated(member, isolated),
            Self::Direct(_) => return Err(no_relays()),
            #[cfg(feature = "docker")]
            Self::Network(network) => network.set_isolated(member, isolated).await?,
        }
        Ok(())
    }
}

pub(super) fn no_relays() -> Error {
    Error::Invalid("with reconfigEnabled, the links between local members cannot be cut; kill or pause one".into())
}
