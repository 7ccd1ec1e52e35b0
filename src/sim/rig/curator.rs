//! A contender in the style of Curator's mutex: create, list, watch the node before, and list again.
//!
//! It borrows only zklock's way of keeping a session connected.

use std::cell::Cell;
use std::rc::Rc;

use tokio::sync::oneshot;

use crate::session::{Acl, Booking, Fault, Link, Mode, Until};
use crate::{Error, Locker};

/// Takes the mutex at `path`, and returns its node and that node's `czxid`. Only the end of the locker's session releases it.
pub async fn lock(locker: &Locker, path: String) -> Result<(String, i64), Error> {
    let (session, (reply, granted)) = (&locker.queues.session, oneshot::channel());
    session.spawn(|mut links| async move {
        let (reply, path) = (&Cell::new(Some(reply)), &path);
        let contend = |link: Rc<Link>| async move {
            // Some have a name that zklock does not know.
            let stem = format!(
                "{}{}-lock-",
                if fastrand::u8(..4) == 0 { "other-" } else { "_c_" },
                crate::clock::Clock::own().uuid()
            );
            // It stays open, so that the books neither delete a node of this contender nor miss one.
            let booking = link.book(&format!("{path}/{stem}"), link.space(path).await);
            let outcome = contend_on(&link, path, &stem, &booking).await;
            reply.take().map(|reply| reply.send(outcome));
            std::future::pending::<()>().await;
        };
        while links.with(contend).await.is_ok()
            && let Some(unanswered) = reply.take()
        {
            reply.set(Some(unanswered));
        }
    });
    session.answer(granted).await
}

async fn contend_on(link: &Link, path: &str, stem: &str, booking: &Booking) -> Result<(String, i64), Error> {
    let child = |name: &str| format!("{path}/{name}");
    loop {
        let listing = link.children(path).await.map_err(|fault| fault.at("list", path))?;
        let mut names = listing.map(|(names, _)| names).unwrap_or_default();
        names.sort_by_cached_key(|name| name.rsplit("lock-").next().map(String::from));
        match names.iter().position(|name| name.starts_with(stem)) {
            None => match link
                .create(&child(stem), &[], Mode::EphemeralSequential, &[Acl::open()], &booking.voucher())
                .await
            {
                Ok(_) | Err(Fault::Unknown) => {}
                Err(Fault::NoNode) => link.make_path(path, link.parent_mode(), false).await?,
                Err(fault) => return Err(fault.at("queue at", path)),
            },
            Some(0) => match link.stat(&child(&names[0])).await.map_err(|fault| fault.at("read", path))? {
                Some(stat) => return Ok((child(&names[0]), stat.czxid)),
                None => continue,
            },
            Some(index) => _ = link.watch(&child(&names[index - 1]), Until::Gone).await,
        }
    }
}
