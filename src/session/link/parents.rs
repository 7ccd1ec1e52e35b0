//! Which locker nodes have lately been in use. No I/O.
//!
//! It only guides two guesses: whether to make a container ahead of a create, and whether a create is
//! likely to fail the others in its batch. A wrong guess costs a request, and nothing else.

use std::cell::{RefCell, RefMut};
use std::collections::HashSet;
use std::time::Duration;

use crate::session::digest;
use crate::time::Moment;

/// Servers reap empty containers once a minute by default.
const MEMORY: Duration = Duration::from_secs(10);
const MOST_PATHS: usize = 32_768;

#[derive(Default)]
pub(super) struct Parents(RefCell<Lately>);

#[derive(Default)]
struct Lately {
    until: Moment,
    /// The hashes of their paths.
    used: HashSet<u64>,
    /// Whether a batch of creates was refused, most likely for a missing locker node.
    refused: bool,
}

impl Parents {
    fn lately(&self) -> RefMut<'_, Lately> {
        let (mut lately, now) = (self.0.borrow_mut(), Moment::now());
        if lately.until <= now || lately.used.len() >= MOST_PATHS {
            *lately = Lately { until: now + MEMORY, ..Lately::default() };
        }
        lately
    }

    /// Returns whether `path` is new.
    pub(super) fn remember(&self, path: &str) -> bool {
        self.lately().used.insert(digest(path))
    }

    pub(super) fn note_refusal(&self) {
        self.lately().refused = true;
    }

    pub(super) fn note_success(&self, path: &str) {
        if self.0.borrow().refused {
            self.remember(path);
        }
    }

    /// After a refusal, only the paths that were used lately are batched.
    pub(super) fn is_doubtful(&self, path: &str) -> bool {
        let lately = self.lately();
        lately.refused && !lately.used.contains(&digest(path))
    }
}
