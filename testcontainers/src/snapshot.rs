//! Writes a ZooKeeper snapshot file, the only way to preset a node's sequence counter.

use std::collections::BTreeMap;

use bytes::BufMut;

use crate::error::{Error, Result};

/// The reference that means "anyone may do anything" without an entry in the ACL table.
const OPEN_ACL: i64 = -1;

pub(crate) fn check_path(path: &str) -> Result<()> {
    let plain = |name: &str| !matches!(name, "" | "." | "..") && !name.contains(char::is_control);
    match path.strip_prefix('/') {
        Some(rest) if rest.split('/').all(plain) => Ok(()),
        _ => {
            Err(Error::Invalid(format!("sequence_counter: {path:?} is not a node's path; write it like \"/locks/a\"")))
        }
    }
}

/// A tree with ZooKeeper's own nodes, the given ones and their ancestors.
pub(crate) fn encode(counters: &BTreeMap<String, i32>) -> Vec<u8> {
    // Sorted, so that parents precede their children. The root is the empty string.
    let mut nodes: BTreeMap<&str, i32> =
        ["", "/zookeeper", "/zookeeper/config", "/zookeeper/quota"].map(|path| (path, 0)).into();
    for (path, &counter) in counters {
        for (end, _) in path.match_indices('/') {
            nodes.entry(&path[..end]).or_default();
        }
        nodes.insert(path, counter);
    }

    let mut out = b"ZKSN".to_vec();
    out.put_i32(2); // format version
    out.put_i64(-1); // database id
    out.put_i32(0); // sessions
    out.put_i32(0); // ACL table entries
    for (path, counter) in nodes {
        put_string(&mut out, path);
        put_string(&mut out, ""); // data
        out.put_i64(OPEN_ACL);
        out.put_bytes(0, 4 * 8 + 4); // czxid, mzxid, ctime, mtime, version
        out.put_i32(counter); // cversion
        out.put_bytes(0, 4 + 2 * 8); // aversion, ephemeralOwner, pzxid
    }
    put_string(&mut out, "/");
    let checksum = adler2::adler32_slice(&out);
    out.put_u64(checksum.into());
    put_string(&mut out, "/");
    out
}

fn put_string(out: &mut Vec<u8>, text: &str) {
    out.put_u32(text.len() as u32);
    out.put_slice(text.as_bytes());
}
