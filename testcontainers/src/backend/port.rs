//! Free loopback ports for local servers.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use tokio::net::TcpSocket;

use crate::error::{Error, Result};

/// A port set aside for a server.
///
/// Linux lets a server listen on a port that a socket with `SO_REUSEADDR` has merely bound, and
/// hands that port to nobody else, so it stays safe even while the server is down. Elsewhere the
/// port is only known to have been free.
pub(crate) struct Reserved {
    pub(crate) addr: SocketAddr,
    _socket: Option<TcpSocket>,
}

pub(crate) fn reserve() -> Result<Reserved> {
    let bind = || {
        let socket = TcpSocket::new_v4()?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        socket.set_reuseaddr(true)?;
        io::Result::Ok(Reserved { addr: socket.local_addr()?, _socket: cfg!(target_os = "linux").then_some(socket) })
    };
    bind().map_err(Error::io("find a free loopback port"))
}
