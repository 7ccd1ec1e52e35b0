//! Listing a large tree in batches, past the nodes that may not be listed.

use std::rc::Rc;

use crate::error::Error;
use crate::session::{Link, Session, path};

/// How many nodes are listed in one round trip.
const BATCH: usize = 4096;

pub(super) struct Walk<'a> {
    session: &'a Session,
    root: &'a str,
    unlisted: Vec<String>,
    /// Why nodes were left out.
    pub(super) skipped: Vec<Error>,
}

impl<'a> Walk<'a> {
    /// Only `root` is checked. Other clients can make longer paths than ours.
    pub(super) fn new(session: &'a Session, root: &'a str) -> Result<Self, Error> {
        path::validate(&session.servers.chroot, root)?;
        Ok(Self { session, root, unlisted: vec![root.into()], skipped: Vec::new() })
    }

    /// Some more nodes, each with the names of its children. `None` at the end.
    pub(super) async fn next(&mut self) -> Result<Option<Vec<(String, Vec<String>)>>, Error> {
        let batch = self.unlisted.split_off(self.unlisted.len().saturating_sub(BATCH));
        if batch.is_empty() {
            return Ok(None);
        }
        let paths = batch.clone();
        let list = move |link: Rc<Link>| async move {
            let list = async || link.children_of_each(&paths).await.map_err(|fault| fault.at("list", &paths[0]));
            link.synced(&paths[0], list).await
        };
        let mut nodes = Vec::new();
        for (path, names) in batch.into_iter().zip(self.session.ask(self.root, list).await?) {
            match names {
                Ok(names) => nodes.extend(names.map(|names| (path, names))),
                Err(fault) => self.skipped.push(fault.at("list", &path)),
            }
        }
        Ok(Some(nodes))
    }

    /// Has another tree come later.
    pub(super) fn add(&mut self, root: String) {
        self.unlisted.push(root);
    }

    /// Has these children of `parent` come later.
    pub(super) fn descend(&mut self, parent: &str, names: impl IntoIterator<Item: AsRef<str>>) {
        let paths = names.into_iter().map(|name| path::join(parent, name.as_ref()));
        self.unlisted.extend(paths.filter(|path| path != "/zookeeper" || !self.session.servers.chroot.is_empty()));
    }
}

/// Siblings are refused for the same reason, one after the other.
pub(super) fn skip(skipped: &mut Vec<Error>, error: Error) {
    if skipped.last() != Some(&error) {
        skipped.push(error);
    }
}
