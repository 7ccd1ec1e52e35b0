//! Finding out why a server gave us no connection. The client reports every such failure alike.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use async_io::Async;

use crate::error::Cause;
use crate::session::connection::{Address, SILENT};
use crate::time::{Moment, local_timeout};

pub(super) const UNKNOWN: &str = "the connection failed, or ended during the handshake";
const FULL: &str = "it closes the connection at once; this host may have used up the server's maxClientCnxns, or the port may need TLS";

/// For each server, the last cause that was found, and until when that will do.
#[derive(Default)]
pub(super) struct Causes(RefCell<BTreeMap<String, (Cause, Moment)>>);

impl Causes {
    /// That takes a connection of its own, so each server is asked only now and then, and only briefly.
    /// The failed handshake began at `sent`, and `timeout` is the session's.
    pub(super) async fn of(&self, address: &Address, tls: bool, sent: Moment, timeout: Duration) -> Cause {
        let (server, now) = (address.to_string(), Moment::now());
        if now.since(sent) > timeout / 2 {
            return SILENT.into();
        }
        self.0.borrow_mut().retain(|_, (_, until)| now < *until);
        if let Some((cause, _)) = self.0.borrow().get(&server) {
            return cause.clone();
        }
        self.0.borrow_mut().insert(server.clone(), (UNKNOWN.into(), now + timeout / 4));
        let cause = match local_timeout(timeout / 80, ask(address, tls)).await {
            Some(Ok(cause)) => cause.into(),
            // The reset can come before we have seen that the connection was made.
            Some(Err(error)) if matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::NotConnected) => {
                Cause::new(FULL, error)
            }
            Some(Err(error)) => Cause::of(error),
            None => UNKNOWN.into(),
        };
        self.0.borrow_mut().entry(server).and_modify(|(known, _)| known.clone_from(&cause));
        cause
    }
}

async fn ask(address: &Address, tls: bool) -> io::Result<&'static str> {
    let target = match address.ip {
        Some(ip) => SocketAddr::new(ip, address.port),
        None => {
            let name = (address.host.to_string(), address.port);
            crate::thread::unblock(move || name.to_socket_addrs()).await??.next().ok_or(ErrorKind::NotFound)?
        }
    };
    let (stream, mut reply) = (Async::<TcpStream>::connect(target).await?, [0; 64]);
    if tls {
        return Ok("it takes the connection, and then closes it; it may have no quorum, or be at its maxClientCnxns");
    }
    // A server answers this command in words, even if only to say that it will not.
    let _ = stream.write_with(|mut stream| stream.write(b"srvr")).await;
    let length = stream.read_with(|mut stream| stream.read(&mut reply)).await.unwrap_or(0);
    Ok(match String::from_utf8_lossy(&reply[..length]) {
        reply if reply.is_empty() => FULL,
        reply if reply.contains("not currently serving") => "it is not serving; it may be starting, or have no quorum",
        reply if reply.starts_with("Zookeeper") || reply.starts_with("srvr") => UNKNOWN,
        _ => "what answers there is not ZooKeeper's plain client port",
    })
}
