#![no_main]

// The kit keeps this module to itself.
#[allow(dead_code)]
#[path = "../testcontainers/src/proxy/wire.rs"]
mod wire;

libfuzzer_sys::fuzz_target!(|frame: &[u8]| {
    if let Some(op) = wire::op(frame) {
        assert!(wire::request(op, frame).path.is_none_or(|path| path.starts_with('/')));
    }
    if let Some(session) = wire::session(frame) {
        let handshake = wire::resume(&session);
        assert_eq!(handshake[..4], (handshake.len() as u32 - 4).to_be_bytes());
    }
    if let Some(xid) = wire::xid(frame)
        && let Some(refusal) = wire::refusal(frame, xid, -127)
    {
        assert_eq!(wire::xid(&refusal), Some(xid));
    }
});
