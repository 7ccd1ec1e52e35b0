//! What depends on a process's environment or on its death, seen from a parent process.

use std::env;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use zklock_testcontainers::{Ensemble, ZooKeeper};

use crate::support::*;

const ROLE: &str = "ZKLOCK_KIT_CHILD";

/// Runs one test of this binary again, as a child.
fn child(test: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", &format!("process::{test}"), "--nocapture"]);
    command.env(ROLE, "1").stdin(Stdio::piped());
    command.stdout(Stdio::null()).stderr(Stdio::piped());
    command
}

fn first_line(child: &mut Child) -> String {
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    lines.next().unwrap().unwrap()
}

fn docker(args: &[&str]) -> String {
    let output = Command::new("docker").args(args).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
async fn a_killed_process_leaves_nothing_behind() {
    if env::var_os(ROLE).is_some() {
        let ensemble = Ensemble::start(3).unwrap();
        ensemble.pause(0).unwrap();
        ensemble.isolate(1).unwrap();
        eprintln!("{}", ensemble.connect_string());
        let _ = std::io::stdin().read(&mut [0]);
        return;
    }
    let temp = tempfile::tempdir().unwrap();
    let mut command = child("a_killed_process_leaves_nothing_behind");
    let mut child = command.env("TMPDIR", temp.path()).spawn().unwrap();
    let addrs = first_line(&mut child);
    let listening = || addrs.split(',').filter(|a| TcpStream::connect(a).is_ok()).count();
    assert_eq!(listening(), 3, "{addrs}");

    let has_files = || temp.path().read_dir().unwrap().next().is_some();
    let label = format!("label=zklock-testcontainers={}", child.id());
    let listed = |kind, flags| docker(&[kind, "ls", flags, "--filter", &label]).lines().count();
    let in_docker = || (listed("container", "-aq"), listed("network", "-q"));
    let local = has_files();
    assert!(local || in_docker() == (3, 1));

    child.kill().unwrap();
    child.wait().unwrap();
    eventually("closed ports", async || listening() == 0).await;
    eventually("no files", async || !has_files()).await;
    eventually("an empty engine", async || local || in_docker() == (0, 0)).await;
}

/// An engine that answers pings, and can neither pull nor run anything.
fn mock_engine(has_image: bool) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("tcp://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut head = BufReader::new(&stream).lines().map_while(Result::ok);
            let request = head.next().unwrap_or_default();
            head.find(String::is_empty);
            let found = request.contains("/_ping") || has_image && request.contains("/json");
            let status = if found { "200 OK" } else { "404 Not Found" };
            let headers = "Connection: close\r\nContent-Length: 2";
            let _ = write!(stream, "HTTP/1.1 {status}\r\n{headers}\r\n\r\n{{}}");
        }
    });
    url
}

#[test]
fn only_an_unforced_choice_falls_back() {
    if env::var_os(ROLE).is_some() {
        eprintln!("{}", ZooKeeper::start().unwrap_err());
        return;
    }
    // Neither backend works, so the error tells which one was chosen.
    let temp = tempfile::tempdir().unwrap();
    let no_engine = format!("unix://{}/none.sock", temp.path().display());
    let (empty, stocked) = (mock_engine(false), mock_engine(true));
    for (engine, backend, image, cause) in [
        (&empty, "", "", "holds no zookeeper jar"),
        (&empty, "", "host:5000/some", "the image host:5000/some"),
        (&empty, "docker", "", "the image zookeeper:3.9"),
        (&stocked, "", "", "the image zookeeper:3.9"),
        (&no_engine, "", "", "holds no zookeeper jar"),
        (&no_engine, "local", "some", "holds no zookeeper jar"),
        (&no_engine, "docker", "", "Docker: "),
        (&no_engine, "", "some", "Docker: "),
        (&no_engine, "podman", "", "set it to docker or local"),
    ] {
        let mut child = child("only_an_unforced_choice_falls_back")
            .env("DOCKER_HOST", engine)
            .env("ZOOKEEPER_HOME", temp.path())
            .env("ZKLOCK_TEST_BACKEND", backend)
            .env("ZKLOCK_TEST_IMAGE", image)
            .spawn()
            .unwrap();
        let error = first_line(&mut child);
        child.wait().unwrap();
        assert!(error.contains(cause), "{backend:?}, {image:?}: {error}");
    }
}
