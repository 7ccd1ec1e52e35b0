//! Curator and kazoo as child processes, each of which serves many sessions.
//!
//! A command is a line `CALL SESSION VERB WORD...`. A session runs its commands in order on one
//! thread, and answers each with `CALL ok TEXT` or `CALL error TEXT`. Only `close` overtakes the
//! others, and has no answer. A process exits at the end of its input, so none outlives the tests.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::support::soon;

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/interop/peers");
const FETCHED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/peers");
const REMEDY: &str = "`make test` installs it";

/// Another client's library.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Library {
    /// As installed: 5.4.0 on Debian bookworm.
    Curator,
    /// From Debian trixie: 5.7.1.
    NewCurator,
    /// As installed: 2.8.0 on Debian bookworm.
    Kazoo,
    /// From Debian trixie: 2.9.0.
    NewKazoo,
}

impl Library {
    /// The process that all tests share.
    pub fn shared(self) -> Arc<Process> {
        static PROCESSES: [OnceLock<Arc<Process>>; 4] = [const { OnceLock::new() }; 4];
        PROCESSES[self as usize].get_or_init(|| self.start()).clone()
    }

    /// A process for a test to kill.
    pub fn start(self) -> Arc<Process> {
        Process::start(match self {
            Self::Curator => java(""),
            Self::NewCurator => java(FETCHED),
            Self::Kazoo => python(""),
            Self::NewKazoo => python(FETCHED),
        })
    }

    /// The major and minor release.
    pub async fn version(self) -> (u32, u32) {
        let version = Session::new(self.shared()).call("version").await;
        let mut numbers = version.split('.').map(|number| number.parse().unwrap());
        (numbers.next().unwrap(), numbers.next().unwrap())
    }
}

fn required(root: &str, path: &str) -> String {
    let path = format!("{root}{path}");
    let remedy = if root.is_empty() { REMEDY } else { "run scripts/fetch-peers.sh, as `make test` does" };
    assert!(Path::new(&path).exists(), "{path} is missing; {remedy}");
    path
}

/// In this order, since a jar's manifest puts the installed release of what it needs right after it.
fn class_path(root: &str) -> String {
    let curator =
        ["client", "framework", "recipes"].map(|part| required(root, &format!("/usr/share/java/curator-{part}.jar")));
    format!("{}:{}", curator.join(":"), required("", "/usr/share/java/slf4j-nop.jar"))
}

fn jdk(tool: &str) -> Command {
    Command::new(std::env::var_os("JAVA_HOME").map_or(tool.into(), |home| Path::new(&home).join("bin").join(tool)))
}

/// Where the Java peer has been compiled to.
pub static CLASSES: LazyLock<PathBuf> = LazyLock::new(|| {
    let classes = Path::new(env!("CARGO_TARGET_TMPDIR")).join("curator-peer");
    let mut javac = jdk("javac");
    javac.args(["-J-XX:TieredStopAtLevel=1", "-Xlint:all,-path,-classfile", "-Werror", "-cp", &class_path(""), "-d"]);
    let status = javac.arg(&classes).arg(format!("{SOURCES}/CuratorPeer.java")).status();
    assert!(status.unwrap_or_else(|error| panic!("cannot run javac: {error}; {REMEDY}")).success());
    classes
});

fn java(root: &str) -> Command {
    let mut java = jdk("java");
    java.args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Xmx256m"]);
    java.args(["-Dzookeeper.sasl.client=false", "-Dfile.encoding=UTF-8", "-Dstdout.encoding=UTF-8"]);
    java.args(["-cp", &format!("{}:{}", CLASSES.display(), class_path(root)), "CuratorPeer"]);
    java
}

fn python(root: &str) -> Command {
    let kazoo = required(root, "/usr/lib/python3/dist-packages/kazoo");
    let mut python = Command::new("/usr/bin/python3");
    python.env("PYTHONPATH", Path::new(&kazoo).parent().unwrap());
    python.args(["-X", "utf8", "-W", "ignore", &format!("{SOURCES}/kazoo_peer.py")]);
    python
}

type Calls = Mutex<Option<HashMap<u64, oneshot::Sender<String>>>>;

pub struct Process {
    child: Mutex<Child>,
    /// Who waits for an answer. `None` once the process has ended.
    calls: Arc<Calls>,
}

impl Process {
    fn start(mut command: Command) -> Arc<Self> {
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}; {REMEDY}"));
        let output = BufReader::new(child.stdout.take().unwrap());
        let calls: Arc<Calls> = Arc::new(Mutex::new(Some(HashMap::new())));
        let waiting = calls.clone();
        std::thread::spawn(move || {
            for line in output.lines().map_while(Result::ok) {
                match line.split_once(' ').and_then(|(call, answer)| Some((call.parse().ok()?, answer))) {
                    Some((call, answer)) => {
                        let caller = waiting.lock().as_mut().and_then(|calls| calls.remove(&call));
                        caller.map(|caller| caller.send(answer.into()));
                    }
                    None => eprintln!("peer: {line}"),
                }
            }
            *waiting.lock() = None;
        });
        Arc::new(Self { child: Mutex::new(child), calls })
    }

    /// If the process has ended, the caller hears of that from the reader.
    fn send(&self, call: u64, session: u64, command: &str) {
        if let Some(input) = &mut self.child.lock().stdin {
            let _ = input.write_all(format!("{call} {session} {command}\n").as_bytes());
        }
    }

    /// `SIGKILL`.
    pub fn kill(&self) {
        let mut child = self.child.lock();
        child.kill().unwrap();
        child.wait().unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// One client and one thread in a process. Dropping it closes the client.
pub struct Session {
    process: Arc<Process>,
    id: u64,
}

impl Session {
    pub fn new(process: Arc<Process>) -> Self {
        Self { process, id: next_id() }
    }

    /// Returns when the process has answered another session, even if this one is busy.
    pub async fn until_process_answers(&self) {
        Self::new(self.process.clone()).call("version").await;
    }

    /// Runs a command that must succeed.
    pub async fn call(&self, command: &str) -> String {
        soon(self.try_call(command)).await.unwrap_or_else(|error| panic!("`{command}` failed in the peer: {error}"))
    }

    /// Runs a command, for as long as it takes.
    pub async fn try_call(&self, command: &str) -> Result<String, String> {
        let (call, (caller, answer)) = (next_id(), oneshot::channel());
        self.process.calls.lock().as_mut().map(|calls| calls.insert(call, caller));
        self.process.send(call, self.id, command);
        let answer = answer.await.map_err(|_| "its process has ended")?;
        answer.strip_prefix("ok ").map(Into::into).ok_or(answer)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.process.send(next_id(), self.id, "close");
    }
}
