//! A second process that runs the same test, in the part of the holder that crashes or is paused.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStderr, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

const ORDERS: &str = "ZKLOCK_TEST_CHILD";

/// In the child, the words that the parent passed.
pub(crate) fn orders() -> Option<Vec<String>> {
    std::env::var(ORDERS).ok().map(|orders| orders.split(' ').map(Into::into).collect())
}

/// In the child, tells the parent a number and blocks until it says to go on, or ends.
pub(crate) fn report_and_wait(number: i64) {
    eprintln!("{number}");
    std::io::stdin().read_line(&mut String::new()).unwrap();
}

pub(crate) struct Twin {
    process: Child,
    says: BufReader<ChildStderr>,
}

impl Twin {
    pub(crate) fn start(orders: &[String]) -> Self {
        // The harness names each thread after its test.
        let test = std::thread::current().name().unwrap().to_owned();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", &test, "--nocapture"]).env(ORDERS, orders.join(" "));
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        Self { says: BufReader::new(process.stderr.take().unwrap()), process }
    }

    pub(crate) fn report(&mut self) -> i64 {
        let mut lines = (&mut self.says).lines().map(Result::unwrap);
        let line = lines.next().expect("the child ended without a word");
        line.parse().unwrap_or_else(|_| panic!("the child failed: {}", lines.collect::<Vec<_>>().join("\n")))
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    pub(crate) fn resume(&self) {
        writeln!(self.process.stdin.as_ref().unwrap()).unwrap();
        self.signal(Signal::CONT);
    }
}

impl Drop for Twin {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
