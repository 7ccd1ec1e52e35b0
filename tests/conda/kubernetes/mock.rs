//! An API server that answers as a test says, and notes what it is asked.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use crate::support::pki::file;

#[derive(Debug, Clone)]
pub(super) struct Request {
    pub(super) at: Instant,
    pub(super) method: String,
    pub(super) target: String,
    /// The headers that say who is asking, the name of the client's certificate, and the name asked for in TLS.
    pub(super) login: Vec<String>,
    pub(super) body: Value,
}

impl Request {
    pub(super) fn bears(&self, token: &str) -> bool {
        self.login.contains(&format!("authorization: Bearer {token}"))
    }
}

/// The status line's code, any further headers, and the body.
pub(super) type Reply = (&'static str, Value);

pub(super) fn failure(head: &'static str, message: &str) -> Reply {
    let code: u16 = head[..3].parse().unwrap();
    (head, json!({ "kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "message": message }))
}

/// The answer of a server on which every Lease is missing and every write succeeds.
pub(super) fn vacant(request: &Request) -> Reply {
    let mut body = request.body.clone();
    match &*request.method {
        "GET" if request.target.contains("watch=") => ("200 OK", Value::Null),
        "GET" => ("404 Not Found", json!({ "kind": "Status", "code": 404, "reason": "NotFound" })),
        _ => {
            (body["metadata"]["resourceVersion"], body["metadata"]["uid"]) = ("7".into(), "u".into());
            ("200 OK", body)
        }
    }
}

/// It speaks both TLS and plain text on one port.
pub(super) struct Mock {
    pub(super) addr: SocketAddr,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Mock {
    pub(super) fn start(answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let (listener, requests) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<_>>>::default());
        let (mock, tls) = (Self { addr: listener.local_addr().unwrap(), requests: requests.clone() }, tls());
        let answer = Arc::new(move |request: Request| {
            let (reply, mut requests) = (answer(&request), requests.lock());
            requests.push(request);
            reply
        });
        std::thread::spawn(move || {
            for mut socket in listener.incoming().flatten() {
                let (answer, mut session) = (answer.clone(), ServerConnection::new(tls.clone()).unwrap());
                std::thread::spawn(move || {
                    let mut first = [0];
                    socket.peek(&mut first).ok()?;
                    if first[0].is_ascii_alphabetic() {
                        return serve(socket, Vec::new(), &*answer);
                    }
                    session.complete_io(&mut socket).ok()?;
                    let shown = |name: &&str| session.peer_certificates().is_some_and(|c| c[0] == certificate(name));
                    let names = ["ann", "eve"].into_iter().filter(shown).chain(session.server_name());
                    let login = names.map(String::from).collect();
                    serve(StreamOwned::new(session, socket), login, &*answer)
                });
            }
        });
        mock
    }

    /// The requests since the last call, without the watches.
    pub(super) fn take(&self) -> Vec<Request> {
        self.requests.lock().drain(..).filter(|request| !request.target.contains("watch=")).collect()
    }

    pub(super) fn methods(&self) -> String {
        Vec::from_iter(self.take().into_iter().map(|request| request.method)).join(" ")
    }
}

fn certificate(name: &str) -> CertificateDer<'static> {
    CertificateDer::from_pem_file(file(&format!("{name}.pem"))).unwrap()
}

fn tls() -> Arc<ServerConfig> {
    let (provider, mut roots) = (Arc::new(rustls::crypto::aws_lc_rs::default_provider()), RootCertStore::empty());
    roots.add(certificate("ca")).unwrap();
    let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).allow_unauthenticated();
    let config = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let key = PrivateKeyDer::from_pem_file(file("server.key")).unwrap();
    let config = config.with_client_cert_verifier(clients.build().unwrap());
    config.with_single_cert(vec![certificate("server")], key).unwrap().into()
}

/// Answers until the client hangs up. The answer to a watch never ends.
fn serve(stream: impl Read + Write, names: Vec<String>, answer: &dyn Fn(Request) -> Reply) -> Option<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let head = Vec::from_iter((&mut stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()));
        let mut words = head.first()?.split(' ').map(String::from);
        let (method, target, mut login, mut body) = (words.next()?, words.next()?, names.clone(), Vec::new());
        for (name, value) in head.iter().filter_map(|line| line.split_once(": ")) {
            let name = name.to_lowercase();
            if name == "content-length" {
                body.resize(value.parse().unwrap(), 0);
            } else if ["authorization", "host"].contains(&&*name) || name.starts_with("impersonate") {
                login.push(format!("{name}: {value}"));
            }
        }
        stream.read_exact(&mut body).ok()?;
        login.sort();
        let (watch, body) = (target.contains("watch="), serde_json::from_slice(&body).unwrap_or_default());
        let (head, body) = answer(Request { at: Instant::now(), method, target, login, body });
        let body = if body.is_null() { String::new() } else { format!("{body}\n") };
        let length = body.len() + usize::from(watch && head.starts_with("200"));
        let reply =
            format!("HTTP/1.1 {head}\r\ncontent-type: application/json\r\ncontent-length: {length}\r\n\r\n{body}");
        stream.get_mut().write_all(reply.as_bytes()).and_then(|()| stream.get_mut().flush()).ok()?;
    }
}
