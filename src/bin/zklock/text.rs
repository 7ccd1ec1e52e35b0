//! Messages and text for the user. Node names and data come from other processes, so none of it goes out raw.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use serde_json::Value;
use zklock::Participant;

/// Characters of an identity that are shown. JSON has all of it.
const LONGEST_NAME: usize = 200;
const REVOKE: &str = "__REVOKE__";

/// One of our own messages. It does not fail, even after the terminal has hung up.
pub(crate) fn say(message: impl Display) {
    let line = message.to_string().replace(char::is_control, " ");
    let _ = io::stderr().write_all(format!("zklock: {line}\n").as_bytes());
}

pub(crate) fn escape(text: &str) -> String {
    text.escape_debug().to_string().replace("\\\"", "\"").replace("\\'", "'")
}

/// The start of a node's data, safe for a terminal.
pub(crate) fn excerpt(data: &str) -> String {
    data.char_indices().nth(LONGEST_NAME).map_or_else(|| escape(data), |(end, _)| escape(&data[..end]) + "...")
}

pub(crate) fn is_revoked(participant: &Participant) -> bool {
    participant.identity == REVOKE
}

/// After a revocation, only a zklock contender still has one.
pub(crate) fn identity(participant: &Participant) -> Cow<'_, str> {
    if is_revoked(participant) { String::from_utf8_lossy(&participant.data) } else { Cow::from(&participant.identity) }
}

/// Who a participant is, safe for a terminal.
pub(crate) fn name(participant: &Participant) -> String {
    let identity = identity(participant);
    let name = match &*identity {
        REVOKE => return "(asked to let go)".into(),
        "" => "(no identity)".into(),
        identity => excerpt(identity),
    };
    if is_revoked(participant) { name + " (asked to let go)" } else { name }
}

/// In whole seconds, such as `1h2m3s`.
pub(crate) fn span(span: Duration) -> String {
    humantime::format_duration(Duration::from_secs(span.as_secs())).to_string().replace(' ', "")
}

/// One line of JSON, safe for a terminal.
pub(crate) fn json_text(line: &Value) -> String {
    // JSON lets DEL and the C1 controls through, and terminals act on those.
    let escape = |c: char| if c.is_control() { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    line.to_string().chars().map(escape).collect::<String>() + "\n"
}
