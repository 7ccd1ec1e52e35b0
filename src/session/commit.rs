//! A caller's write, which must not be repeated unless the server has said that it did nothing.

use std::borrow::Borrow;
use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Fault, Link, MultiFault, Op, Session, Share, Written};
use crate::error::Error;
use crate::lock::Hold;

/// Bytes. The server drops the connection on a request of about 1 MiB, instead of refusing it. And an
/// ensemble that has logged a transaction of over 2 MB can neither go on nor start again.
pub(super) const LONGEST_REQUEST: usize = 1_000_000;

impl Session {
    /// Refuses `ops` if they do not fit one request, or one record of the servers' logs. `path` is for the error.
    pub(crate) fn check_size(&self, path: &str, ops: impl IntoIterator<Item: Borrow<Op>>) -> Result<(), Error> {
        let size: usize = ops.into_iter().map(|op| self.servers.chroot.len() + op.borrow().size(&self.config)).sum();
        if size > LONGEST_REQUEST {
            let cause = format!("it takes {size} bytes with its paths and ACLs, and the limit is {LONGEST_REQUEST}");
            return Err(Error::invalid(format!("write to {path:?}"), cause));
        }
        Ok(())
    }

    /// Has a multi take effect at most once. It is sent only while `hold`, if any, is valid. The outer
    /// error means that nothing was written.
    pub(crate) async fn commit(&self, ops: Vec<Op>, hold: Option<Hold>) -> Result<Result<Written, MultiFault>, Error> {
        self.commit_with(ops, hold, Vec::new()).await
    }

    /// The same for `ops` that create ephemeral nodes. `shares` has one for each of those, in order.
    pub(crate) async fn commit_with(
        &self,
        ops: Vec<Op>,
        hold: Option<Hold>,
        shares: Vec<Arc<Share>>,
    ) -> Result<Result<Written, MultiFault>, Error> {
        let path = ops.last().map_or("/", Op::path).to_owned();
        self.check_size(&path, &ops)?;
        let stage = Arc::new(Mutex::new(Stage::Unsent));
        let theirs = stage.clone();
        let send = self.run(|mut links| async move {
            while *theirs.lock() == Stage::Unsent {
                let outcome = links.with(|link| send_once(link, &ops, &shares, hold.as_ref(), &theirs)).await?;
                if let Some(outcome) = outcome.transpose()?.flatten() {
                    return Ok(Some(outcome));
                }
            }
            Ok(None)
        });
        match self.while_answered(send).await {
            Ok(Ok(Some(outcome))) => Ok(outcome),
            _ if std::mem::replace(&mut *stage.lock(), Stage::GivenUp) == Stage::Sent => {
                mark!("a caller gives up on a write that was sent");
                Ok(Err(MultiFault { step: None, fault: Fault::Unknown }))
            }
            Ok(outcome) => Err(outcome.err().unwrap_or(Error::Closed)),
            Err(waited) => Err(self.unreachable(&path, waited)),
        }
    }
}

/// How far a commit has got. Its caller and the session thread both move it on.
#[derive(PartialEq)]
enum Stage {
    Unsent,
    Sent,
    GivenUp,
}

/// `None` if the caller has given up.
async fn send_once(
    link: Rc<Link>,
    ops: &[Op],
    shares: &[Arc<Share>],
    hold: Option<&Hold>,
    stage: &Mutex<Stage>,
) -> Result<Option<Result<Written, MultiFault>>, Error> {
    let go_to =
        |next| Some(stage.lock()).filter(|stage| **stage != Stage::GivenUp).map(|mut stage| *stage = next).is_some();
    let mut bookings = Vec::new();
    for op in ops.iter().filter(|op| op.is_ephemeral()) {
        bookings.push(link.book_for_caller(op.path()).await);
    }
    // Whether or not the caller stays to hear the outcome, the nodes that it has made are its own.
    let (in_doubt, landed) = (Cell::new(false), Cell::new(false));
    let _bookings = scopeguard::guard(bookings, |bookings| {
        for (node, share) in bookings.into_iter().zip(shares) {
            match landed.get() || in_doubt.get() {
                true => link.spawn(link.clone().keep_for_caller(node, share.clone(), in_doubt.get())),
                false => node.booking.settle(),
            }
        }
    });
    // Checked as it is sent: a neighbour in this session may take over before the node is deleted.
    // It is counted first, so that a release on another thread either fails the check or sees the count.
    let may_send = || {
        hold.inspect(|hold| hold.writing());
        in_doubt.set(hold.is_none_or(|hold| hold.check().is_ok()) && go_to(Stage::Sent));
        hold.filter(|_| !in_doubt.get()).inspect(|hold| hold.landed());
        in_doubt.get()
    };
    let mut pauses = link.pauses();
    loop {
        let outcome = link.try_multi(ops, may_send).await;
        let fault = outcome.as_ref().err().map(|failure| &failure.fault);
        if fault != Some(&Fault::Unknown) && in_doubt.replace(false) {
            hold.inspect(|hold| hold.landed());
        }
        landed.set(outcome.is_ok());
        mark!("a hold ends before its write is sent", fault == Some(&Fault::Unwanted) && hold.is_some());
        mark!("a fenced write is throttled", fault == Some(&Fault::Throttled) && hold.is_some());
        match fault {
            Some(Fault::Unwanted) => return hold.map_or(Ok(()), Hold::check).map(|()| None),
            Some(Fault::Throttled) if go_to(Stage::Unsent) => link.back_off(&mut pauses).await,
            Some(Fault::Throttled) => return Ok(None),
            _ => return Ok(Some(outcome)),
        }
    }
}
