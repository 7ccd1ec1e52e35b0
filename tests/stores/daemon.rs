//! The stores' servers, each on a free loopback port and in a directory of its own.

#![allow(dead_code, reason = "each test binary starts some of them")]

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, Write, read_to_string};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use tokio::net::TcpSocket;

use crate::support::DEADLINE;
use crate::support::pki::pem;

const NOBODY: u32 = 65534;

/// A port that refuses connections until a server of ours listens on it, and that nobody else gets.
pub(crate) struct Port {
    pub(crate) addr: SocketAddr,
    _bound: Option<TcpSocket>,
}

impl Port {
    pub(crate) fn reserve() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        socket.set_reuseaddr(true).unwrap();
        Self { addr: socket.local_addr().unwrap(), _bound: cfg!(target_os = "linux").then_some(socket) }
    }
}

pub(crate) struct Daemon {
    pub(crate) addr: SocketAddr,
    command: Command,
    supervisor: Option<Child>,
    log: File,
    ports: Vec<Port>,
}

impl Daemon {
    /// `options` is a list of words.
    pub(crate) fn redis(options: &str) -> Self {
        Self::redis_on("--port", options)
    }

    /// It speaks only TLS, and wants a client certificate.
    pub(crate) fn secure_redis() -> Self {
        Self::redis_on(
            "--port 0 --tls-port",
            "--tls-cert-file server.pem --tls-key-file server.key --tls-ca-cert-file ca.pem",
        )
    }

    fn redis_on(port_option: &str, options: &str) -> Self {
        let port = Port::reserve();
        let words = format!("--bind 127.0.0.1 {port_option} {} --appendonly no {options}", port.addr.port());
        let mut daemon = Self::new("KILL", "", "redis-server", &words, vec![port]);
        daemon.command.args(["--save", ""]);
        daemon.started()
    }

    pub(crate) fn etcd(members: usize) -> Vec<Self> {
        Self::etcd_with(members, "http", "")
    }

    pub(crate) fn etcd_with(members: usize, scheme: &str, options: &str) -> Vec<Self> {
        let ports: Vec<_> = (0..members).map(|_| vec![Port::reserve(), Port::reserve()]).collect();
        let cluster: Vec<_> =
            ports.iter().enumerate().map(|(n, ports)| format!("m{n}=http://{}", ports[1].addr)).collect();
        let member = |(n, ports): (usize, Vec<Port>)| {
            let (client, peer, cluster) = (ports[0].addr, ports[1].addr, cluster.join(","));
            let words = format!(
                "--name m{n} --initial-cluster {cluster} --unsafe-no-fsync --bcrypt-cost 4 {options} \
                 --listen-client-urls {scheme}://{client} --advertise-client-urls {scheme}://{client} \
                 --listen-peer-urls http://{peer} --initial-advertise-peer-urls http://{peer}"
            );
            Self::new("KILL", "", "etcd", &words, ports).started()
        };
        ports.into_iter().enumerate().map(member).collect()
    }

    /// Its superuser is `postgres`, with the password `secret`.
    pub(crate) fn postgres() -> Self {
        Self::postgres_with("host all all all password\nhost replication all all password", "")
    }

    /// An asynchronous standby of the [`postgres`](Self::postgres) at `primary`.
    pub(crate) fn postgres_standby(primary: SocketAddr) -> Self {
        Self::postgres_after(&copy_postgres(primary), "")
    }

    /// `access` is all of its `pg_hba.conf`.
    pub(crate) fn postgres_with(access: &str, options: &str) -> Self {
        let prepare = format!(
            "echo secret >password && '{}' -D data -U postgres -A password --pwfile password -E UTF8 --no-locale -N \
             && cp *.pem *.key data && echo '{access}' >data/pg_hba.conf",
            program("initdb").display()
        );
        Self::postgres_after(&prepare, options)
    }

    fn postgres_after(prepare: &str, options: &str) -> Self {
        let port = Port::reserve();
        let words = format!("-D data -F -h 127.0.0.1 -p {} -c unix_socket_directories= {options}", port.addr.port());
        Self::new("QUIT", prepare, "postgres", &words, vec![port]).unprivileged().started()
    }

    pub(crate) fn pgbouncer(server: SocketAddr, mode: &str) -> Self {
        let port = Port::reserve();
        let prepare = format!(
            "printf '%s\\n' '[databases]' '* = host=127.0.0.1 port={} user=postgres password=secret' '[pgbouncer]' \
             listen_addr=127.0.0.1 listen_port={} unix_socket_dir= auth_type=any pool_mode={mode} >pool.ini",
            server.port(),
            port.addr.port()
        );
        Self::new("KILL", &prepare, "pgbouncer", "pool.ini", vec![port]).unprivileged().started()
    }

    /// The tokens `admin` and `ann` are known, and `ann` has no rights.
    pub(crate) fn kubernetes(etcd: SocketAddr) -> Self {
        let port = Port::reserve();
        let words = format!(
            "--etcd-servers=http://{etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={} \
             --endpoint-reconciler-type=none --tls-cert-file=server.pem --tls-private-key-file=server.key \
             --client-ca-file=ca.pem --token-auth-file=tokens --authorization-mode=RBAC \
             --service-account-issuer=https://localhost --service-account-key-file=server.pem \
             --service-account-signing-key-file=server.key",
            port.addr.port()
        );
        let prepare = "printf '%s\\n' admin,admin,1,system:masters ann,ann,2 >tokens";
        Self::new("KILL", prepare, "kube-apiserver", &words, vec![port]).started()
    }

    /// It serves only `scheme`. `settings` are in HCL.
    pub(crate) fn consul(scheme: &str, settings: &str) -> Self {
        Self::consul_as("-dev", scheme, settings)
    }

    /// A server that keeps its data, and then so many client agents, named `agent1` and so on.
    pub(crate) fn consul_with_agents(agents: usize) -> Vec<Self> {
        let server =
            Self::consul_as("-server -bootstrap -data-dir data", "http", "performance { raft_multiplier = 1 }");
        let settings = format!("retry_join = [\"{}\"], retry_interval = \"1s\"", server.ports[2].addr);
        let agent = |n| Self::consul_as(&format!("-node agent{n} -data-dir data"), "http", &settings);
        [server].into_iter().chain((1..=agents).map(agent)).collect()
    }

    fn consul_as(role: &str, scheme: &str, settings: &str) -> Self {
        let ports = Vec::from_iter((0..3).map(|_| Port::reserve()));
        let [api, server, gossip] = [0, 1, 2].map(|n| ports[n].addr.port());
        let other = if scheme == "http" { "https" } else { "http" };
        let settings = format!(
            "disable_update_check = true, session_ttl_min = \"1s\", log_level = \"warn\", connect {{ enabled = false }}, \
             ports {{ {scheme} = {api}, {other} = -1, server = {server}, serf_lan = {gossip}, serf_wan = -1, dns = -1, grpc = -1 }}, {settings}"
        );
        let words = format!("agent {role} -bind 127.0.0.1 -client 127.0.0.1 -hcl");
        let mut daemon = Self::new("KILL", "", "consul", &words, ports);
        daemon.command.arg(settings);
        daemon.started()
    }

    /// For programs that refuse to run as root.
    fn unprivileged(mut self) -> Self {
        if rustix::process::geteuid().is_root() {
            self.command.uid(NOBODY).gid(NOBODY).env_remove("TMPDIR");
        }
        self
    }

    /// Its directory has `ca.pem`, `server.pem` and `server.key`.
    fn new(signal: &str, prepare: &str, name: &str, words: &str, ports: Vec<Port>) -> Self {
        let log = tempfile::tempfile().unwrap();
        let files = r#"umask 077; echo "$CA" >ca.pem; echo "$CERTIFICATE" >server.pem; echo "$KEY" >server.key"#;
        let mut command = supervised(signal, &format!("exec 3>&1 >&2; {files}; {prepare}"), name);
        command.envs([("CA", pem("ca.pem")), ("CERTIFICATE", pem("server.pem")), ("KEY", pem("server.key"))]);
        command.args(words.split_whitespace()).stdout(Stdio::piped()).stderr(log.try_clone().unwrap());
        Self { addr: ports[0].addr, command, supervisor: None, log, ports }
    }

    fn started(mut self) -> Self {
        self.start();
        self
    }

    /// Starts with no data, on the same port.
    pub(crate) fn start(&mut self) {
        self.supervisor = Some(self.command.spawn().unwrap());
        self.await_port();
    }

    /// Ends the server with `signal`, and keeps its data. A Consul agent can miss a signal, so KILL follows 20 s later.
    pub(crate) fn stop(&mut self, signal: &str) {
        let insist = "for n in $(seq 500); do kill -$((n < 400 ? 0 : 9)) $pid 2>/dev/null || break; sleep 0.05; done";
        self.order(&format!("kill -s {signal} $pid; {insist}; pid="));
    }

    /// Starts on the data that [`stop`](Self::stop) has kept.
    pub(crate) fn resume(&mut self) {
        self.order(r#""$@" </dev/null 3>&- & pid=$!"#);
        self.await_port();
    }

    /// Sends `signal` to the server and its children.
    pub(crate) fn signal(&mut self, signal: &str) {
        self.order(&format!("signal_all {signal}"));
    }

    /// Starts a stopped PostgreSQL as a new standby.
    pub(crate) fn follow(&mut self, primary: SocketAddr) {
        self.order(&copy_postgres(primary));
        self.resume();
    }

    /// Runs a line of shell in the server's directory.
    pub(crate) fn order(&mut self, line: &str) {
        let supervisor = self.supervisor.as_mut().unwrap();
        writeln!(supervisor.stdin.as_ref().unwrap(), "{line}").unwrap();
        let code = BufReader::new(supervisor.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        if code != "0" {
            self.log.rewind().unwrap();
            panic!("`{line}` failed:\n{}", read_to_string(&self.log).unwrap());
        }
    }

    fn await_port(&mut self) {
        let supervisor = self.supervisor.as_mut().unwrap();
        let deadline = Instant::now() + DEADLINE;
        while TcpStream::connect(self.addr).is_err() {
            if Instant::now() > deadline || supervisor.try_wait().unwrap().is_some() {
                self.log.rewind().unwrap();
                panic!("the server did not start:\n{}", read_to_string(&self.log).unwrap());
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    pub(crate) fn kill(&mut self) {
        if let Some(mut supervisor) = self.supervisor.take() {
            // This closes its input first.
            supervisor.wait().unwrap();
        }
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
    }
}

/// The port of a primary opens before it serves.
fn copy_postgres(primary: SocketAddr) -> String {
    let (tool, port) = (program("pg_basebackup"), primary.port());
    let from = format!("host=127.0.0.1 port={port} user=postgres password=secret");
    format!("for _ in $(seq 100); do rm -rf data; {tool:?} -D data -R -N -c fast -d '{from}' && break; sleep 0.1; done")
}

/// Runs a program until the child's input is closed, as `wait` and the end of this process do.
pub(crate) fn supervised(signal: &str, prepare: &str, name: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", include_str!("daemon.sh"), "daemon", signal, prepare]).arg(program(name));
    command.current_dir("/").process_group(0).stdin(Stdio::piped());
    command
}

/// Looks on the `PATH`, then where Debian keeps PostgreSQL's programs and PgBouncer.
pub(crate) fn program(name: &str) -> PathBuf {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let directories = std::env::split_paths(&path)
        .chain(versions.map(|version| version.path().join("bin")))
        .chain(["/usr/sbin".into()]);
    let found = directories.map(|directory| directory.join(name)).find(|program| program.is_file());
    found.unwrap_or_else(|| {
        panic!("{name} is not installed; `make test` installs it, or `make test-conda` for Kubernetes and Consul")
    })
}
