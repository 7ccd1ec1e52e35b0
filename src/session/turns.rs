//! Letting the callers of one locker take turns at a node that each of them reads and then writes.
//!
//! Of callers that try side by side, one wins each round, so their requests would grow with the square of their number.

use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::{Mutex, oneshot};

use super::{Link, Session};
use crate::error::Error;
use crate::time::local_timeout;

/// Dropping this ends the turn.
type Turn = oneshot::Receiver<()>;

#[derive(Default)]
struct Turns(Arc<Mutex<()>>);

impl Session {
    /// Waits for a turn at `path`, for as long as the servers answer. It ends by itself after `T/8`, so that
    /// a caller that is no longer polled does not stop the others. Hence it only saves requests, and excludes nobody.
    pub(crate) async fn turn(&self, path: &str) -> Result<Turn, Error> {
        let at = Arc::<str>::from(path);
        let turn = self.while_advancing(self.repeat(move |link| take(link, at)), || Some(self.clock.now()));
        turn.await.unwrap_or_else(|waited| Err(self.unreachable(path, waited)))
    }
}

async fn take(link: Rc<Link>, path: Arc<str>) -> Result<Turn, Error> {
    let (turns, longest) = (link.sharing.common::<Turns>(&path), link.timeout() / 8);
    let taken = turns.0.clone().lock_owned().await;
    let (mut end, turn) = oneshot::channel();
    link.spawn(async move {
        local_timeout(longest, end.closed()).await;
        drop((taken, turns));
    });
    Ok(turn)
}
