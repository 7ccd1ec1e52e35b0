//! A TCP link that can fall silent. The test kit's proxy carries only ZooKeeper's protocol.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread::spawn;

use parking_lot::{Condvar, Mutex};

/// Whether the link passes requests, and replies. What it does not pass waits, as in TCP.
#[derive(Default)]
struct Valves {
    shut: Mutex<[bool; 2]>,
    changed: Condvar,
}

/// One port for each of a store's servers.
pub(crate) struct Relay {
    pub(crate) addrs: Vec<SocketAddr>,
    valves: Arc<Valves>,
    _alive: Arc<()>,
}

impl Relay {
    pub(crate) fn to(servers: &[SocketAddr]) -> Self {
        let (valves, alive) = (Arc::<Valves>::default(), Arc::new(()));
        let listen = |&server: &SocketAddr| {
            let (listener, valves) = (TcpListener::bind("127.0.0.1:0").unwrap(), valves.clone());
            let addr = listener.local_addr().unwrap();
            let alive = Arc::downgrade(&alive);
            spawn(move || {
                // After the test, the server's port may be someone else's.
                for client in listener.incoming().flatten().take_while(|_| alive.strong_count() > 0) {
                    let Ok(server) = TcpStream::connect(server) else { continue };
                    pump(&client, &server, valves.clone(), 0);
                    pump(&server, &client, valves.clone(), 1);
                }
            });
            addr
        };
        Self { addrs: servers.iter().map(listen).collect(), valves, _alive: alive }
    }

    pub(crate) fn silence(&self) {
        self.shut([true, true]);
    }

    pub(crate) fn hold_replies(&self) {
        self.shut([false, true]);
    }

    pub(crate) fn heal(&self) {
        self.shut([false, false]);
    }

    fn shut(&self, shut: [bool; 2]) {
        *self.valves.shut.lock() = shut;
        self.valves.changed.notify_all();
    }
}

fn pump(from: &TcpStream, to: &TcpStream, valves: Arc<Valves>, direction: usize) {
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    let _ = to.set_nodelay(true);
    spawn(move || {
        let mut buffer = [0; 4096];
        loop {
            let length = from.read(&mut buffer).unwrap_or(0);
            valves.changed.wait_while(&mut valves.shut.lock(), |shut| shut[direction]);
            if length == 0 || to.write_all(&buffer[..length]).is_err() {
                return to.shutdown(Shutdown::Write);
            }
        }
    });
}
