//! Whether the command's program can be started on this host, found out without starting it.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{Access, access};
use rustix::io::Errno;

use crate::failure::Failure;

/// How many bytes of a `#!` line the kernel reads.
const LONGEST_LINE: u64 = 256;

/// With a shell's exit codes.
pub(super) fn cannot_run(program: &OsStr, error: io::Error) -> Failure {
    let code = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
    Failure::new(code, format!("cannot run {program:?}: {error}"))
}

/// Fails only for a program that is sure not to start.
pub(super) fn check(program: &OsStr) -> Result<(), Failure> {
    search(program, |file| executable(file).and_then(|()| interpreter(file)))
        .map_err(|error| cannot_run(program, error))
}

/// Looks for a file that passes `test`, as `execvp` does.
fn search(program: &OsStr, test: impl Fn(&Path) -> io::Result<()>) -> io::Result<()> {
    if program.as_bytes().contains(&b'/') {
        return test(program.as_ref());
    }
    let Some(path) = std::env::var_os("PATH") else { return Ok(()) };
    let mut cause = io::Error::from(Errno::NOENT);
    for file in std::env::split_paths(&path).map(|directory| directory.join(program)).filter(|file| file.exists()) {
        let Err(error) = test(&file) else { return Ok(()) };
        cause = error;
    }
    Err(cause)
}

fn executable(file: &Path) -> io::Result<()> {
    Ok(if file.metadata()?.is_file() { access(file, Access::EXEC_OK) } else { Err(Errno::ACCESS) }?)
}

/// Checks the interpreter that a script names, directly or through `env`.
fn interpreter(file: &Path) -> io::Result<()> {
    let mut head = Vec::new();
    let _ = File::open(file).and_then(|file| file.take(LONGEST_LINE).read_to_end(&mut head));
    let line = head.iter().position(|byte| b"\n\0".contains(byte)).and_then(|end| head[..end].strip_prefix(b"#!"));
    let words = line.unwrap_or_default().split(|byte| b" \t".contains(byte)).filter(|word| !word.is_empty());
    let (name, outcome) = match Vec::from_iter(words)[..] {
        [] => return Ok(()),
        [b"/usr/bin/env", name] if !name.starts_with(b"-") && !name.contains(&b'=') => {
            (name, search(OsStr::from_bytes(name), executable))
        }
        [name, ..] => (name, executable(OsStr::from_bytes(name).as_ref())),
    };
    outcome.map_err(|error| {
        io::Error::new(error.kind(), format!("its interpreter {:?}: {error}", OsStr::from_bytes(name)))
    })
}
