//! Deleting a node and all below it, in batches, while others may be creating and deleting there too.

use std::collections::BTreeMap;
use std::rc::Rc;

use crate::error::Error;
use crate::session::{Fault, Link, MultiFault, Op, Session, batches, path};

/// How many nodes are listed at a time.
const BATCH: usize = 256;
/// How often a node may turn out to have new children, before the call gives up.
const MOST_SURPRISES: u8 = 16;

pub(super) async fn delete(session: &Session, root: &str) -> Result<(), Error> {
    // Each with its surprises so far. A node sorts before all that is below it.
    let mut left = BTreeMap::from([(root.to_owned(), 0)]);
    while !left.is_empty() {
        // A parent is not listed again until the children that it is known to have are gone.
        let has_children = |path: &str| {
            let prefix = path::join(path, "");
            left.range(prefix.clone()..).next().is_some_and(|(next, _)| next.starts_with(&prefix))
        };
        let batch = Vec::from_iter(left.keys().rev().take(BATCH).filter(|path| !has_children(path)).cloned());
        let theirs = batch.clone();
        let fates = session.ask(root, move |link| delete_leaves(link, theirs)).await?;
        for (path, fate) in batch.into_iter().zip(fates) {
            match &fate {
                Fate::Gone => drop(left.remove(&path)),
                Fate::Parent(names) => {
                    names.iter().for_each(|name| _ = left.entry(path::join(&path, name)).or_default())
                }
                Fate::Refilled | Fate::Undecided => {}
            }
            if matches!(fate, Fate::Parent(_) | Fate::Refilled)
                && let Some(surprises) = left.get_mut(&path)
            {
                *surprises += 1;
                if *surprises > MOST_SURPRISES {
                    return Err(Error::other(&path, "delete", "someone keeps creating nodes in it"));
                }
            }
        }
    }
    Ok(())
}

enum Fate {
    Gone,
    Parent(Vec<String>),
    /// It got a child between its listing and its delete.
    Refilled,
    Undecided,
}

/// Lists each of `paths`, and deletes as many of those without children as fit one request.
async fn delete_leaves(link: Rc<Link>, paths: Vec<String>) -> Result<Vec<Fate>, Error> {
    let list = async || link.children_of_each(&paths).await.map_err(|fault| fault.at("list", &paths[0]));
    let (mut fates, mut leaves, mut deletes) = (Vec::new(), Vec::new(), Vec::new());
    for (path, listing) in paths.iter().zip(link.synced(&paths[0], list).await?) {
        // Deleting a leaf takes no right to read it.
        fates.push(
            match listing.or_else(|fault| if fault == Fault::NoAuth { Ok(Some(Vec::new())) } else { Err(fault) }) {
                Err(fault) => return Err(fault.at("list", path)),
                Ok(None) => Fate::Gone,
                Ok(Some(names)) if !names.is_empty() => Fate::Parent(names),
                Ok(Some(_)) => {
                    leaves.push(fates.len());
                    deletes.push(Op::Delete { path: path.clone(), version: None });
                    Fate::Undecided
                }
            },
        );
    }
    let deletes = batches(&deletes, |delete| link.chroot.len() + delete.size(&link.config)).next().unwrap_or(&[]);
    match link.multi(deletes).await {
        Ok(_) => leaves.iter().take(deletes.len()).for_each(|leaf| fates[*leaf] = Fate::Gone),
        Err(MultiFault { step, fault }) => {
            let leaf = step.and_then(|step| leaves.get(step)).copied().unwrap_or(0);
            match fault {
                Fault::NoNode | Fault::Unknown => {}
                Fault::NotEmpty => {
                    link.children(&paths[leaf]).await.map_err(|fault| fault.at("list", &paths[leaf]))?;
                    fates[leaf] = Fate::Refilled;
                }
                fault => return Err(fault.at("delete", &paths[leaf])),
            }
        }
    }
    Ok(fates)
}
