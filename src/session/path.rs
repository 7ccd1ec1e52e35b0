//! Which paths ZooKeeper takes. Its client checks only some of these rules.

use crate::error::Error;

/// Longest path, in bytes, chroot included. Far longer ones would drop the connection.
const LONGEST: usize = 4096;

/// Checks `path`, which lies under `chroot` (empty for none). The root passes.
pub(crate) fn validate(chroot: &str, path: &str) -> Result<(), Error> {
    validate_within(LONGEST, chroot, path)
}

/// Checks the path of a contender, which is that of its lock and a name.
pub(crate) fn validate_node(chroot: &str, path: &str) -> Result<(), Error> {
    validate_within(2 * LONGEST, chroot, path)
}

fn validate_within(longest: usize, chroot: &str, path: &str) -> Result<(), Error> {
    let length = chroot.len() + path.len();
    if length > longest {
        let start: String = path.chars().take(40).collect();
        let cause = format!("it has {length} bytes, and the limit is {longest}");
        return Err(Error::invalid(format!("path {start:?}..."), cause));
    }
    flaw(chroot, path).map_or(Ok(()), |cause| Err(Error::invalid(format!("path {path:?}"), cause)))
}

/// Checks the start of a path to which the server will add ten digits.
pub(crate) fn validate_prefix(chroot: &str, prefix: &str) -> Result<(), Error> {
    if prefix.len() < 2 {
        return Err(Error::invalid(format!("prefix {prefix:?}"), "it needs a parent or a name, as in /jobs/ or /job-"));
    }
    validate(chroot, &format!("{prefix}0000000000"))
}

fn flaw(chroot: &str, path: &str) -> Option<String> {
    let Some(names) = path.strip_prefix('/') else { return Some("it must start with '/'".into()) };
    if names.is_empty() {
        return None;
    }
    // The server checks UTF-16 units, so it takes nothing beyond U+FFFF: those are surrogates to it.
    let refused =
        |c: &char| matches!(c, '\0'..='\u{1f}' | '\u{7f}'..='\u{9f}' | '\u{e000}'..='\u{f8ff}' | '\u{fff0}'..);
    if let Some(c) = names.chars().find(refused) {
        return Some(format!("ZooKeeper does not allow the character U+{:04X}", u32::from(c)));
    }
    let cause = if names.ends_with('/') {
        "it must not end with '/'"
    } else if names.split('/').any(str::is_empty) {
        "it must not contain '//'"
    } else if names.split('/').any(|name| name == "." || name == "..") {
        "'.' and '..' are not allowed as names"
    } else if chroot.is_empty() && names.split('/').next() == Some("zookeeper") {
        "/zookeeper is reserved for the server"
    } else {
        return None;
    };
    Some(cause.into())
}

pub(crate) fn join(parent: &str, name: &str) -> String {
    [parent.trim_end_matches('/'), "/", name].concat()
}

/// The last part of `path`.
pub(crate) fn name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// `None` for the root and its children.
pub(crate) fn parent(path: &str) -> Option<&str> {
    path.rsplit_once('/').map(|(parent, _)| parent).filter(|parent| !parent.is_empty())
}

/// The root counts as its own parent.
pub(crate) fn parent_or_root(path: &str) -> &str {
    parent(path).unwrap_or("/")
}

/// Nearest first, without the root.
pub(crate) fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(parent(path), |path| parent(path))
}

/// How many names it has.
pub(crate) fn depth(path: &str) -> usize {
    path.matches('/').count()
}

pub(crate) fn is_below(path: &str, ancestor: &str) -> bool {
    path.strip_prefix(ancestor.trim_end_matches('/')).is_some_and(|rest| rest.len() > 1 && rest.starts_with('/'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_flaw_is_named() {
        for (path, cause) in [
            ("", "start with '/'"),
            ("a/b", "start with '/'"),
            ("/a/", "end with '/'"),
            ("//", "end with '/'"),
            ("/a//b", "'//'"),
            ("/a/.", "'.' and '..'"),
            ("/../a", "'.' and '..'"),
            ("/a\nb", "U+000A"),
            ("/a\u{85}", "U+0085"),
            ("/\u{e000}", "U+E000"),
            ("/🔒", "U+1F512"),
            ("/zookeeper", "reserved"),
            ("/zookeeper/quota", "reserved"),
            (&"/é".repeat(2000), "limit is 4096"),
        ] {
            let message = validate("", path).unwrap_err().to_string();
            assert!(message.contains(cause), "{path:?}: {message}");
            assert!(!message.contains(char::is_control), "{message:?}");
        }
    }

    #[test]
    fn unusual_paths_pass() {
        for path in ["/", "/a b", "/.a/...", "/zookeepers", "/a/zookeeper", "/счёт/口座"] {
            assert_eq!(validate("", path), Ok(()));
        }
        assert_eq!(validate("/shop", "/zookeeper"), Ok(()));
    }
}
