//! The ephemeral nodes that callers' transactions create. No guard owns them, so the session keeps them in its books.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::OnceCell;

use super::books::{Booking, Space};
use super::{Ephemeral, Link};
use crate::session::{Common, Share, Stat, Until};
use crate::time::{Moment, local_sleep, local_timeout};

/// One node of a transaction.
pub(in crate::session) struct Ward {
    path: String,
    pub(in crate::session) booking: Booking,
    plot: Rc<Common<Plot>>,
}

/// What the node at one path takes up. However many transactions create that path, there is at most one such node.
/// So a retry needs no room besides that of the try whose outcome is in doubt.
#[derive(Default)]
struct Plot {
    space: OnceCell<Space>,
    /// `None` while the node is known not to exist.
    share: RefCell<Option<Arc<Share>>>,
}

impl Link {
    /// Books a node that a transaction is about to create.
    pub(in crate::session) async fn book_for_caller(&self, path: &str) -> Ward {
        let plot = self.sharing.common::<Plot>(path);
        plot.space.get_or_init(|| self.space(path)).await;
        Ward { path: path.into(), booking: self.book(path, Space(None)), plot }
    }

    /// Keeps the node in the books, until someone deletes it. If its transaction's reply is `lost`, the node is
    /// awaited for as long as it could still come.
    pub(in crate::session) async fn keep_for_caller(self: Rc<Self>, ward: Ward, share: Arc<Share>, lost: bool) {
        let Ward { path, booking, plot } = ward;
        plot.share.replace(Some(share));
        let until = if lost { Moment::now() + self.longest_stall() } else { Moment::default() };
        loop {
            let since = self.disconnects();
            let found = self.stat(&path).await;
            let ours = |stat: &Stat| stat.ephemeral_owner == self.session_id();
            match found {
                Ok(Some(stat)) if ours(&stat) => {
                    plot.share.borrow_mut().get_or_insert_with(|| self.room.overdraw(&path).into());
                    return Ephemeral::confirm(&self, booking, path, stat.czxid).gone().await;
                }
                // A node that may not be read could be the caller's.
                Err(_) => local_sleep(self.timeout() / 8).await,
                Ok(_) if until <= Moment::now() => return booking.settle(),
                Ok(other) => {
                    mark!("a transaction's node is awaited after a lost reply");
                    plot.share.take();
                    let change = self.watch_readable(since, &path, Until::DataDiffers(other.map(|stat| stat.mzxid)));
                    local_timeout(until.since(Moment::now()), change).await;
                }
            }
        }
    }
}
