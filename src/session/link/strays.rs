//! Nodes that appear after their create was given up as lost.
//!
//! A create can wait in a stalled server while its session moves on. The leader usually refuses it
//! then, as the session has moved. But a handshake that waited in the same server moves the session
//! back, and the create takes effect. That can happen until the leader drops that server.

use std::collections::{BTreeMap, BTreeSet};

use super::Link;
use crate::session::path;

/// They lie `T/2` apart, and so outlast a `syncLimit` of 32 ticks at the shortest timeout.
const LOOKS: u8 = 32;

/// For each parent, how the names begin and how many more times to look for each.
pub(super) type Strays = BTreeMap<String, BTreeMap<String, u8>>;

impl Link {
    /// Deletes the child of `parent` whose name starts with `stem`, should it appear after all.
    pub(crate) fn disown(&self, parent: &str, stem: &str) {
        self.strays.borrow_mut().entry(parent.into()).or_default().insert(stem.into(), LOOKS);
    }

    pub(super) async fn remove_strays(&self) {
        loop {
            tokio::time::sleep(self.timeout() / 2).await;
            let mut due: Vec<(String, BTreeSet<String>)> = Vec::new();
            self.strays.borrow_mut().retain(|parent, stems| {
                due.push((parent.clone(), stems.keys().cloned().collect()));
                stems.retain(|_, looks| {
                    *looks -= 1;
                    *looks > 0
                });
                !stems.is_empty()
            });
            futures_util::future::join_all(due.iter().map(|(parent, stems)| self.remove_from(parent, stems))).await;
        }
    }

    async fn remove_from(&self, parent: &str, stems: &BTreeSet<String>) {
        let Ok(Some((names, _))) = self.children(parent).await else { return };
        for name in names {
            if stems.range::<String, _>(..=&name).next_back().is_some_and(|stem| name.starts_with(stem)) {
                let node = path::join(parent, &name);
                let outcome = self.delete(&node).await;
                tracing::warn!(node, ?outcome, "deleted a node whose create took effect after it was given up");
            }
        }
    }
}
