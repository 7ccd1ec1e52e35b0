//! Following everyone at a path, whichever recipe they use.

use std::sync::Arc;

use futures_util::future::join_all;
use futures_util::stream::BoxStream;

use crate::data::observe::{Sight, Subject};
use crate::error::Error;
use crate::lock::Participant;
use crate::queue::{PERMITS, Queues, TURNSTILE, everyone};
use crate::session::{ChildrenVersion, Link, Until, path};

#[derive(Clone)]
struct Roster(Arc<str>);

pub(crate) fn observe_participants(
    queues: &Arc<Queues>,
    path: &str,
) -> Result<BoxStream<'static, Result<Vec<Participant>, Error>>, Error> {
    Ok(Roster(queues.lock_id(path)?.path).observe(queues))
}

impl Subject for Roster {
    type Value = Vec<Participant>;

    fn path(&self) -> &str {
        &self.0
    }

    async fn look(&self, link: &Link) -> Result<Sight<Self::Value>, Error> {
        // The versions are read first, so that no change falls between the look and the watch.
        let parents = [self.0.to_string(), path::join(&self.0, PERMITS), path::join(&self.0, TURNSTILE)];
        let stats = join_all(parents.iter().map(|parent| link.stat(parent))).await;
        let participants = everyone(link, &self.0).await?;

        let mut changes = Vec::new();
        for (parent, stat) in parents.into_iter().zip(stats) {
            match stat.ok().flatten() {
                // It can have no children.
                Some(stat) if stat.ephemeral_owner != 0 => changes.push((parent, Until::DataDiffers(Some(stat.mzxid)))),
                Some(stat) => changes.push((parent, Until::ChildrenDiffer(Some(ChildrenVersion::of(&stat))))),
                // When a semaphore's children appear, the watch on the path tells us.
                None if *parent == *self.0 => changes.push((parent, Until::ChildrenDiffer(None))),
                None => {}
            }
        }
        // A revocation shows in a node's data.
        changes.extend(participants.iter().map(|one| (one.node_path.clone(), Until::DataDiffers(Some(one.mzxid)))));
        Ok((participants, changes))
    }
}
