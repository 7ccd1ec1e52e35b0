//! Finding the contenders among children whose names only end in a number.
//!
//! Such a child contends if it is ephemeral, which a listing does not show. There can be thousands,
//! named after timestamps for example.

use std::collections::HashMap;
use std::rc::Rc;

use futures_util::future::join_all;
use tokio::sync::Mutex;

use crate::queue::node::Node;
use crate::session::{Fault, Link, Stat, path};

/// Nodes that are read one by one, to learn how large the others are likely to be.
const SAMPLES: usize = 4;
/// The data that one batch is meant to fetch at most. The server has no batched read without data.
const REPLY_BYTES: usize = 512 * 1024;
/// Where fewer nodes than this would fill a reply, each gets a request that fetches no data.
const SMALLEST_BATCH: usize = 32;

/// What is known of the doubtful children of one locker node. Listings use it one at a time, so that no two
/// read the same child.
#[derive(Default)]
pub(in crate::queue) struct Strangers(Mutex<Known>);

#[derive(Default)]
struct Known {
    /// The locker node's `czxid`, and the connection that told it. One that is made again, or restored from a
    /// copy, hands out the same names again.
    parent: (i64, u64),
    contends: HashMap<Rc<str>, bool>,
}

impl Strangers {
    pub(in crate::queue) fn is_empty(&mut self) -> bool {
        self.0.get_mut().contends.is_empty()
    }

    /// Those of `nodes` that contend. They are children of `path`, which was listed with `parent`.
    pub(super) async fn contenders(&self, link: &Link, path: &str, parent: &Stat, mut nodes: Vec<Node>) -> Vec<Node> {
        let mut known = self.0.lock().await;
        let parent = (parent.czxid, link.disconnects());
        if known.parent != parent {
            *known = Known { parent, contends: HashMap::new() };
        }
        let new: Vec<_> =
            nodes.iter().map(|node| &node.name).filter(|name| !known.contends.contains_key(*name)).collect();
        let paths: Vec<_> = new.iter().map(|name| path::join(path, name)).collect();
        for (name, answer) in new.into_iter().zip(stats(link, &paths).await) {
            match answer {
                Ok(None) => None,
                Ok(Some(stat)) => known.contends.insert(name.clone(), stat.ephemeral_owner != 0),
                // What we may not look at could be a holder.
                Err(_) => known.contends.insert(name.clone(), true),
            };
        }
        // Children that have gone are forgotten.
        let listed = nodes.iter().filter_map(|node| known.contends.remove_entry(&node.name));
        known.contends = listed.collect();
        mark!("a stranger contends", known.contends.values().any(|contends| *contends));
        nodes.retain(|node| known.contends.get(&node.name) == Some(&true));
        nodes
    }
}

type Answer = Result<Option<Stat>, Fault>;

/// One answer for each of `paths`, in few requests while the nodes are small.
async fn stats(link: &Link, paths: &[String]) -> Vec<Answer> {
    let samples = paths.iter().step_by(paths.len().div_ceil(SAMPLES).max(1));
    let samples = join_all(samples.map(|path| link.stat(path))).await;
    if samples.len() == paths.len() {
        return samples;
    }
    let (mut answers, mut size) = (Vec::new(), largest(&samples));
    while answers.len() < paths.len() && REPLY_BYTES / size >= SMALLEST_BATCH {
        let rest = &paths[answers.len()..];
        mark!("strangers are read in a batch");
        match link.first_stats(&rest[..rest.len().min(REPLY_BYTES / size)]).await {
            Ok(batch) if !batch.is_empty() => {
                size = size.max(largest(&batch));
                answers.extend(batch);
            }
            _ => break,
        }
    }
    // Some servers show the `Stat` of a node whose data they refuse.
    let finish = paths.iter().enumerate().map(|(index, path)| {
        let batched = answers.get(index).filter(|answer| answer.is_ok()).cloned();
        async move { if let Some(answer) = batched { answer } else { link.stat(path).await } }
    });
    join_all(finish).await
}

/// The most data that any of the nodes has, and at least one byte.
fn largest(answers: &[Answer]) -> usize {
    answers.iter().flatten().flatten().map(|stat| stat.data_length.try_into().unwrap_or(0)).fold(1, usize::max)
}
