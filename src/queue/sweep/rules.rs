//! What a locker and `prune` both ask before they remove a node. No I/O.

use crate::session::{self, Acl, STEP_BYTES, Stat};

/// Whether the next contender can make the node again as it was, given its `own` ACL and that of the node `above`.
pub(crate) fn would_lose_no_acl(own: &[Acl], stat: &Stat, above: &[Acl]) -> bool {
    let same = own.iter().all(|entry| above.contains(entry)) && above.iter().all(|entry| own.contains(entry));
    // A locker with credentials adds itself to what it inherits, and one without makes an open node.
    let inherited = Acl::is_heir(own, above) || Acl::are_kin(own, above);
    let open = own == [Acl::open()] && above.iter().any(Acl::lets_create_without_login);
    same || stat.aversion == 0 && (inherited || open)
}

/// How many children the node has had that it no longer has. Its `cversion` counts those twice, and the others once.
pub(crate) fn children_gone(stat: &Stat) -> i64 {
    (i64::from(stat.cversion.cast_unsigned()) - i64::from(stat.num_children)) / 2
}

/// Splits `nodes` into runs whose deletes fit one request.
pub(crate) fn batches<'a, T>(chroot: &str, nodes: &'a [T], path: fn(&T) -> &str) -> impl Iterator<Item = &'a [T]> {
    let step = chroot.len() + STEP_BYTES;
    session::batches(nodes, move |node| step + path(node).len())
}
