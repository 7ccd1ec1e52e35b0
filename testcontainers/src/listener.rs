//! A loopback port that runs a task for each connection.

use std::collections::BTreeSet;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::{TcpSocket, TcpStream};
use tokio::task::{JoinHandle, JoinSet};

use crate::error::{Error, Result};
use crate::runtime::{block_on, runtime};

/// The ports that this process has listened on. A client that has outlived its test may still be dialling one of them,
/// and its requests must not turn up in another test.
static USED_PORTS: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
/// How many used ports are turned down, before one has to do.
const MOST_REBINDS: usize = 64;

/// Dropping it closes the port and ends the tasks.
pub(crate) struct Listener {
    pub(crate) addr: SocketAddr,
    task: JoinHandle<()>,
}

impl Listener {
    pub(crate) fn start<F>(serve: impl Fn(TcpStream) -> F + Send + 'static) -> Result<Self>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        Self::start_on((Ipv4Addr::LOCALHOST, 0).into(), serve)
    }

    pub(crate) fn start_on<F>(addr: SocketAddr, serve: impl Fn(TcpStream) -> F + Send + 'static) -> Result<Self>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let runtime = runtime()?;
        let listen = || {
            let _context = runtime.enter();
            let socket = bind(addr)?;
            io::Result::Ok((socket.local_addr()?, socket.listen(1024)?))
        };
        let (addr, listener) = listen().map_err(Error::io("listen on a loopback port"))?;
        let task = runtime.spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => drop(connections.spawn(serve(stream))),
                    // Most likely out of file descriptors, which passes as connections end.
                    Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
                }
                while connections.try_join_next().is_some() {}
            }
        });
        Ok(Self { addr, task })
    }
}

fn bind(addr: SocketAddr) -> io::Result<TcpSocket> {
    let is_chosen = addr.port() != 0;
    let mut turned_down = Vec::new();
    loop {
        let socket = if addr.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // A chosen port may still have the closed connections of an earlier listener.
        socket.set_reuseaddr(is_chosen)?;
        socket.bind(addr)?;
        let is_new = USED_PORTS.lock().insert(socket.local_addr()?.port());
        if is_new || is_chosen || turned_down.len() == MOST_REBINDS {
            return Ok(socket);
        }
        // While it stays bound, the system offers another port.
        turned_down.push(socket);
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.task.abort();
        let _ = block_on(async { Ok((&mut self.task).await) });
    }
}
