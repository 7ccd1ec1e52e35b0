//! The password file, whose lines are `host:port:database:user:password`.

use std::fs;
use std::path::Path;

use crate::error::Cause;

/// The password on the first line that matches `wanted`, or why there is none.
pub(super) fn password(path: &Path, wanted: [&str; 4]) -> Result<Vec<u8>, Cause> {
    let unreadable = |error| Cause::new(format!("cannot be read: {error}"), error);
    let file = fs::metadata(path).map_err(unreadable)?;
    if !file.is_file() {
        return Err("is not a plain file".into());
    }
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::mode(&file) & 0o077 != 0 {
        return Err("is ignored because others have access to it; run chmod 600".into());
    }
    let text = fs::read(path).map_err(unreadable)?;
    let mut lines = text.split(|byte| b"\r\n".contains(byte)).filter(|line| !line.starts_with(b"#"));
    let found = lines.find_map(|line| Some(field(wanted.into_iter().try_fold(line, after)?).0));
    found.filter(|password| !password.is_empty()).ok_or("has none for this host, port, database and user".into())
}

/// The rest of `line`, if its first field matches `wanted`.
fn after<'a>(line: &'a [u8], wanted: &str) -> Option<&'a [u8]> {
    let (value, rest) = field(line);
    // An IPv6 address matches with its colons escaped or not.
    let verbatim = line.strip_prefix(wanted.as_bytes()).and_then(|rest| rest.strip_prefix(b":"));
    rest.filter(|_| line.starts_with(b"*:") || value == wanted.as_bytes())
        .or(verbatim.filter(|_| !wanted.contains('\\')))
}

/// The first field without its escapes, and what follows its colon.
fn field(line: &[u8]) -> (Vec<u8>, Option<&[u8]>) {
    let (mut bytes, mut value) = (line.iter(), Vec::new());
    while let Some(byte) = bytes.next() {
        match byte {
            b':' => return (value, Some(bytes.as_slice())),
            b'\\' => value.push(*bytes.next().unwrap_or(byte)),
            _ => value.push(*byte),
        }
    }
    (value, None)
}
