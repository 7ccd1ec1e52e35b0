//! Servers as Java processes on this machine.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use tempfile::TempDir;
use tokio::io::BufReader;
use tokio::process::{Child, Command};

use super::port::{Reserved, reserve};
use super::{Host, Owner, Port, variable};
use crate::error::{Error, Result};
use crate::runtime::block_on;
use crate::shell::{Shell, quote};

const DEBIAN_JAR: &str = "/usr/share/java/zookeeper.jar";
/// What that jar's manifest leaves out: a logger, and parts of Netty that TLS needs.
const DEBIAN_EXTRAS: [&str; 4] = [
    "/usr/share/java/slf4j-simple.jar",
    "/usr/share/java/netty-codec.jar",
    "/usr/share/java/netty-resolver.jar",
    "/usr/share/java/netty-transport-native-unix-common.jar",
];
const MAIN_CLASS: &str = "org.apache.zookeeper.server.quorum.QuorumPeerMain";

/// The supervising shell. Drop the pipe to it first: that is what makes it exit.
pub(crate) struct Process {
    shell: Child,
    _ports: (Reserved, Option<Reserved>),
    _dir: TempDir,
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = block_on(async {
            let _ = tokio::time::timeout(Duration::from_secs(30), self.shell.wait()).await;
            Ok(())
        });
    }
}

pub(super) async fn host(secure: bool) -> Result<Host> {
    let (class_path, java) = (quote(&class_path()?), quote(&java()?.to_string_lossy()));
    let ports = (reserve()?, secure.then(reserve).transpose()?);
    let dir = TempDir::with_prefix("zklock-").map_err(Error::io("make a temporary directory"))?;
    let root = dir.path().to_string_lossy().into_owned();

    // Its own process group lets the shell outlive a signal to the test's group, and clean up.
    let mut command = Command::new("/bin/sh");
    #[cfg(unix)]
    command.process_group(0);
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .map_err(Error::io("run /bin/sh"))?;
    let (input, output) = (child.stdin.take().zip(child.stdout.take()))
        .ok_or_else(|| Error::io("run /bin/sh")(std::io::ErrorKind::BrokenPipe.into()))?;
    let mut shell = Shell::new(input, BufReader::new(output));
    let quoted_root = quote(&root);
    shell
        .run(&format!(
            r#"root={quoted_root}
            cleanup() {{ rm -rf "$root"; }}
            launch() {{
                exec {java} -Djava.net.preferIPv4Stack=true -Dzookeeper.jmx.log4j.disable=true \
                    -Dorg.slf4j.simpleLogger.showDateTime=true \
                    -Dorg.slf4j.simpleLogger.dateTimeFormat=HH:mm:ss.SSS \
                    "@$root/conf/jvm.args" -cp {class_path} {MAIN_CLASS} "$root/conf/zoo.cfg"
            }}"#
        ))
        .await?;

    let port = |reserved: &Reserved| Port { inside: reserved.addr, outside: reserved.addr };
    Ok(Host {
        in_network: None,
        root,
        client: port(&ports.0),
        secure: ports.1.as_ref().map(port),
        shell: shell.into(),
        owner: Owner::Process { _process: Box::new(Process { shell: child, _ports: ports, _dir: dir }) },
    })
}

fn java() -> Result<PathBuf> {
    let home = variable("JAVA_HOME").map(|home| Path::new(&home).join("bin"));
    let path = env::var_os("PATH").unwrap_or_default();
    (home.into_iter().chain(env::split_paths(&path)))
        .map(|dir| dir.join("java"))
        .find(|java| java.is_file())
        .ok_or_else(|| Error::NotInstalled("there is no java in JAVA_HOME or on PATH".into()))
}

fn class_path() -> Result<String> {
    let Some(home) = variable("ZOOKEEPER_HOME") else {
        return if Path::new(DEBIAN_JAR).is_file() {
            Ok(format!("{DEBIAN_JAR}:{}", DEBIAN_EXTRAS.join(":")))
        } else {
            Err(Error::NotInstalled(format!("{DEBIAN_JAR} is missing")))
        };
    };
    // A release keeps its jars in lib, Homebrew in libexec.
    let dirs: Vec<_> = ["lib", "libexec", "libexec/lib", "."]
        .iter()
        .map(|dir| format!("{home}/{dir}"))
        .filter(|dir| has_zookeeper_jar(dir))
        .map(|dir| format!("{dir}/*"))
        .collect();
    if dirs.is_empty() {
        let problem = format!("ZOOKEEPER_HOME is {home}, which holds no zookeeper jar");
        return Err(Error::NotInstalled(problem));
    }
    Ok(dirs.join(":"))
}

fn has_zookeeper_jar(dir: &str) -> bool {
    let entries = std::fs::read_dir(dir).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().into_string().ok())
        .any(|name| name.starts_with("zookeeper") && name.ends_with(".jar"))
}
