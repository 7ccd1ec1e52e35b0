//! What to do when a create has not simply succeeded.

use super::listing::Listing;
use super::node::Node;
use crate::error::Error;
use crate::session::{Acl, Fault, Link, MultiFault, Op, path};
use crate::user_code::log;

/// The node of a create that lost its reply, and its `czxid`, if that create took effect. It began with `stem`, under `path`.
pub(super) async fn find(link: &Link, path: &str, stem: &str) -> Result<Option<(Node, i64)>, Error> {
    let found = link.find(&path::join(path, stem)).await.map_err(|fault| fault.at("list", path))?;
    let Some(node_path) = found else { return Ok(None) };
    let stat = link.stat(&node_path).await.map_err(|fault| fault.at("read", &node_path))?;
    Ok(Node::parse(path::name(&node_path)).zip(stat.map(|stat| stat.czxid)))
}

/// Re-creates a locker node whose counter was found exhausted at `zxid`, with the same data and ACL.
/// Returns the path of a contender that has to go first, if there is one.
pub(super) async fn recycle(link: &Link, path: &str, zxid: i64) -> Result<Option<String>, Error> {
    let impossible = |cause: &str| Error::SequenceExhausted { path: path.into(), cause: cause.into() };
    let refused = |fault: Fault| impossible(&format!("of this: {}", fault.at("replace", path)));
    loop {
        // The listing comes first, so that it is the old locker node's if the later read shows that one.
        let listing = Listing::read(link, path).await?;
        let (node, acl) = tokio::join!(link.data(path), link.acl(path));
        let (Some((data, stat)), Some((acl, _))) = (node.map_err(refused)?, acl.map_err(refused)?) else {
            return Ok(None);
        };
        if stat.czxid > zxid {
            return Ok(None);
        } else if listing.others > 0 {
            mark!("an exhausted locker node has other children");
            return Err(impossible("it has children that are not contenders"));
        } else if acl.iter().any(Acl::is_masked) {
            return Err(impossible("copying its ACL takes the ADMIN permission"));
        } else if let Some(last) = listing.nodes.last() {
            mark!("an exhausted queue has to drain");
            return Ok(Some(path::join(path, &last.name)));
        }
        let delete = Op::Delete { path: path.into(), version: Some(stat.version) };
        let create = Op::Create { path: path.into(), data, mode: link.parent_mode(), acl };
        match link.multi(&[delete, create]).await {
            Ok(_) => {
                mark!("an exhausted locker node is made anew");
                log!(info, path, "re-created a locker node that had run out of sequence numbers");
                return Ok(None);
            }
            Err(MultiFault { fault: fault @ (Fault::NoAuth | Fault::Other(_)), .. }) => return Err(refused(fault)),
            Err(_) => {}
        }
    }
}
