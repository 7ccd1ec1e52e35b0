//! Results on stdout, and questions and a line of progress for a person at a terminal.

use std::io::{self, IsTerminal, Write};

use nix::unistd::{Pid, tcgetpgrp};

use crate::failure::{DECLINED, Failure, USAGE};

/// Writes to stdout. A reader that has seen enough, as `head` does, ends the command quietly.
pub(crate) fn print(text: &str) -> Result<(), Failure> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(Failure::silent(0)),
        outcome => Ok(outcome?),
    }
}

/// `action` is what `--yes` would do, and `declined` is the message after a no.
pub(crate) fn confirm(question: &str, action: &str, declined: &str) -> Result<(), Failure> {
    if !io::stdin().is_terminal() {
        return Err(Failure::new(USAGE, format!("there is no terminal to confirm on; pass --yes to {action}")));
    }
    write!(io::stderr(), "{question} [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Failure::new(DECLINED, declined)),
    }
}

/// Whether stderr is a capable terminal that has this process group in its foreground.
pub(crate) fn is_watched(group: Pid) -> bool {
    tcgetpgrp(io::stderr()) == Ok(group) && std::env::var_os("TERM").is_some_and(|term| term != "dumb")
}

/// Replaces the line of progress, if `group` is watched. Wrapping is off meanwhile, so that a long one stays one.
pub(crate) fn draw(group: Pid, line: &str) {
    if is_watched(group) {
        let _ = io::stderr().write_all(format!("\r\x1b[K\x1b[?7l{line}\x1b[?7h").as_bytes());
    }
}
