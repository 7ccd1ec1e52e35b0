//! Turning Nagle's algorithm off on the client's socket.
//!
//! The client leaves it on, and writes each request by itself. So a listing would wait until its
//! create had been acknowledged, and a free lock would take two round trips. The client does not
//! show its socket, so this looks for it among the process's descriptors.

use std::net::ToSocketAddrs;

use socket2::SockRef;
use zookeeper_client as zk;

use super::Servers;

/// Does so on each connection that `client` makes. Never returns.
pub(super) async fn keep_off(client: &zk::Client, servers: &Servers) {
    let mut states = client.state_watcher();
    loop {
        if states.state() == zk::SessionState::SyncConnected {
            let servers = servers.clone();
            let _ = tokio::task::spawn_blocking(move || turn_off(&servers)).await;
        }
        states.changed().await;
    }
}

/// Sets `TCP_NODELAY` on every connection of this process to one of `servers`. It neither opens nor
/// closes any, and a miss costs only time.
fn turn_off(servers: &Servers) {
    let addresses: Vec<_> = servers.endpoints().flat_map(|endpoint| endpoint.to_socket_addrs()).flatten().collect();
    let entries = std::fs::read_dir("/dev/fd").into_iter().flatten().flatten();
    for descriptor in entries.filter_map(|entry| entry.file_name().to_str()?.parse::<std::os::fd::RawFd>().ok()) {
        let socket = SockRef::from(&descriptor);
        let peer = socket.peer_addr().ok().and_then(|peer| peer.as_socket());
        if peer.is_some_and(|peer| addresses.contains(&peer)) {
            let _ = socket.set_nodelay(true);
        }
    }
}
