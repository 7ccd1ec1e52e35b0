//! The outcome of probing a server's security settings.

/// What one server makes of our settings, and we of it.
#[derive(PartialEq)]
#[cfg_attr(not(any(feature = "tls", feature = "kerberos")), allow(dead_code, reason = "nothing is probed"))]
pub(super) enum Verdict {
    Accepted,
    Refused(String),
    Silent,
}
