//! What each of the client's errors, and each of ZooKeeper's codes, means for a request.

use zookeeper_client::Error as E;

use crate::error::Cause;
use crate::session::Fault;

/// [`Fault::Unknown`] stands only for causes that end the connection. Any other is a refusal.
pub(super) fn fault(error: E) -> Fault {
    let refusal = |code: i32, cause: &str| Fault::Other(Cause::new(format!("{cause} (code {code})"), error.clone()));
    match error {
        E::NoNode => Fault::NoNode,
        E::NodeExists => Fault::NodeExists,
        E::NotEmpty => Fault::NotEmpty,
        E::BadVersion => Fault::BadVersion,
        E::NoAuth => Fault::NoAuth,
        E::Throttled => Fault::Throttled,

        // The next handshake shows what has become of the session. `Custom` is a broken socket, or silence.
        E::ConnectionLoss | E::Timeout | E::NoHosts | E::ClientClosed | E::Custom(_) => Fault::Unknown,
        E::SessionExpired | E::SessionMoved | E::AuthFailed => Fault::Unknown,
        // A lost connection, two kinds of time-out, and a session that the leader does not know.
        E::UnexpectedErrorCode(-4 | -7 | -122 | -12) => Fault::Unknown,

        E::MarshallingError => refusal(-5, "the server failed to process the request; see its log"),
        E::Unimplemented => refusal(-6, "the server lacks the operation; it must be ZooKeeper 3.6 or later"),
        E::BadArguments(&"server error") => refusal(-8, "the server does not accept the path or an argument"),
        E::NoChildrenForEphemerals => refusal(-108, "it lies under an ephemeral node"),
        E::InvalidAcl => refusal(-114, "the server refused the ACL; `Acl::creator` needs credentials"),
        E::NotReadOnly => refusal(-119, "the server is read-only"),
        E::NoWatcher => refusal(-121, "the server has no such watch"),
        E::ReconfigDisabled => refusal(-123, "reconfiguration is disabled"),
        E::QuotaExceeded => refusal(-125, "a quota on the path is exceeded"),
        E::UnexpectedErrorCode(-120) => Fault::local_session(),
        E::UnexpectedErrorCode(code @ -3..=-1) => refusal(code, "the server had an internal error; see its log"),
        E::UnexpectedErrorCode(code) => refusal(code, "the server refused the request"),
        _ => Fault::Other(Cause::of(error)),
    }
}

/// As [`fault`]. But a reply that cannot be read may be that to a write which took effect.
pub(super) fn write_fault(error: E) -> Fault {
    match error {
        E::UnmarshalError { .. } | E::UnexpectedError(_) => Fault::Unknown,
        other => fault(other),
    }
}
