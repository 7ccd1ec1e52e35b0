//! Starting the binary as cron would, in a directory and a chroot of the test's own.

use std::fs::{self, File};
use std::ops::Deref;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::{NamedTempFile, TempDir};

use crate::support::{World, until_some};

pub(crate) const ZKLOCK: &str = env!("CARGO_BIN_EXE_zklock");

/// A command that notes its id in `started`, and ends when `finish` appears or its test is over.
pub(crate) const WORK: &str = "echo $$ >started; while [ -e started ] && [ ! -e finish ]; do sleep 0.05; done";

/// A command with a grandchild that ignores TERM. The file lock on `alive` lasts as long as any of
/// them, and unlike a process id it does not outlast them as a zombie.
pub(crate) const STUBBORN: &str = "exec 9>alive; flock 9; trap 'touch termed; exit' TERM; \
    (trap '' TERM; echo $$ >started; while [ -e started ]; do sleep 0.05; done) 2>/dev/null & wait";

pub(crate) struct Site {
    world: World<'static>,
    pub(crate) dir: TempDir,
}

impl Deref for Site {
    type Target = World<'static>;

    fn deref(&self) -> &Self::Target {
        &self.world
    }
}

impl Site {
    pub(crate) async fn new() -> Self {
        Self { world: World::new().await, dir: TempDir::new().unwrap() }
    }

    pub(crate) fn program(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).current_dir(&self.dir);
        command.env("ZKLOCK_CONNECT", self.connect_string()).stdin(Stdio::null());
        command
    }

    /// `words` are split at spaces.
    pub(crate) fn zklock(&self, words: &str) -> Command {
        let mut command = self.program(ZKLOCK);
        command.args(words.split_whitespace());
        command
    }

    pub(crate) fn job(&self, words: &str, script: &str) -> Command {
        let mut command = self.zklock(words);
        command.args(["--", "sh", "-c", script]);
        command
    }

    pub(crate) async fn call(&self, words: &str) -> Outcome {
        start(&mut self.zklock(words)).end().await
    }

    /// Starts a job whose script writes `started`, and waits for that.
    pub(crate) async fn holding(&self, words: &str, script: &str) -> Running {
        let running = start(&mut self.job(words, script));
        self.line("started").await;
        running
    }

    pub(crate) fn has(&self, file: &str) -> bool {
        self.dir.path().join(file).exists()
    }

    pub(crate) fn write(&self, file: &str, text: &str) {
        fs::write(self.dir.path().join(file), text).unwrap();
    }

    /// Waits for a file to have a whole line.
    pub(crate) async fn line(&self, file: &str) -> String {
        let read = || Some(fs::read_to_string(self.dir.path().join(file)).ok()?.strip_suffix('\n')?.to_owned());
        until_some(file, async || read()).await
    }

    /// Whether any process of [`STUBBORN`] is left.
    pub(crate) fn alive(&self) -> bool {
        !self.program("flock").args(["-n", "alive", "true"]).status().unwrap().success()
    }
}

pub(crate) struct Running {
    child: Child,
    out: NamedTempFile,
    err: NamedTempFile,
}

pub(crate) fn start(command: &mut Command) -> Running {
    let (out, err) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
    let handle = |file: &NamedTempFile| File::options().append(true).open(file).unwrap();
    let child = command.stdout(handle(&out)).stderr(handle(&err)).process_group(0).spawn().unwrap();
    Running { child, out, err }
}

impl Running {
    pub(crate) fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    /// The process that holds the lock, which is the first child.
    #[allow(dead_code, reason = "only some test binaries use it")]
    pub(crate) fn agent(&self) -> Pid {
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.pid())).unwrap();
        Pid::from_raw(children.split_whitespace().next().unwrap().parse().unwrap())
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    pub(crate) fn out(&self) -> String {
        fs::read_to_string(&self.out).unwrap()
    }

    pub(crate) fn err(&self) -> String {
        fs::read_to_string(&self.err).unwrap()
    }

    pub(crate) fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Closes its input first.
    #[allow(dead_code, reason = "only some test binaries use it")]
    pub(crate) async fn finish(mut self) -> Outcome {
        drop(self.child.stdin.take());
        self.end().await
    }

    pub(crate) async fn end(mut self) -> Outcome {
        let status = until_some("zklock to exit", async || self.child.try_wait().unwrap()).await;
        Outcome { code: status.code(), out: self.out(), err: self.err() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Debug)]
pub(crate) struct Outcome {
    pub(crate) code: Option<i32>,
    pub(crate) out: String,
    pub(crate) err: String,
}

impl Outcome {
    /// Asserts the exit code and that stderr has `message`, or for "" is empty. Returns stdout.
    #[track_caller]
    pub(crate) fn is(self, code: i32, message: &str) -> String {
        let said = self.err.contains(message) && self.err.is_empty() == message.is_empty();
        assert!(self.code == Some(code) && said, "expected {code} and {message:?}, got {self:#?}");
        self.out
    }
}
