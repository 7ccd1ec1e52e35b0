//! A contender in the style of Curator's mutex: create, list, watch the node before, and list again.
//!
//! Each attempt has a session of its own, and borrows only zklock's way of keeping that connected. It
//! has no lease, so it counts as the holder for exactly as long as its node stands.

use std::cell::Cell;
use std::rc::Rc;

use tokio::sync::oneshot;

use super::work::Task;
use crate::error::Error;
use crate::history::{Lock, Tenure};
use crate::machine::sleep;
use crate::session::{Acl, Booking, Fault, Link, Mode, Until};

/// Ending the session releases the lock.
pub(super) async fn attempt(task: &Task) -> Result<(), Error> {
    let locker = super::connect(&task.run.plan, task.client);
    let (session, (reply, granted)) = (&locker.queues.session, oneshot::channel());
    session.spawn(|mut links| async move {
        let reply = &Cell::new(Some(reply));
        let contend = |link: Rc<Link>| async move {
            let stem = format!("_c_{}-lock-", crate::platform::uuid());
            // It stays open, so that the books neither delete a node of this contender nor miss one.
            let booking = link.book(&format!("{}/{stem}", Lock::Mutex.path()), link.space(&Lock::Mutex.path()).await);
            let outcome = acquire(&link, &stem, &booking).await;
            reply.take().map(|reply| reply.send(outcome));
            std::future::pending::<()>().await;
        };
        while links.with(contend).await.is_ok()
            && let Some(unanswered) = reply.take()
        {
            reply.set(Some(unanswered));
        }
    });
    let (node, token) = session.answer(granted).await?;
    let tenure = Tenure { client: task.client, lock: Lock::Mutex, token, ..Tenure::default() };
    let index = task.run.judge.granted(tenure, &node, None);
    let _record = scopeguard::guard((), |()| task.run.judge.released(index));
    sleep(task.dwell()).await;
    task.run.unless_frozen().await;
    Ok(())
}

/// Returns its node and that node's `czxid`.
async fn acquire(link: &Link, stem: &str, booking: &Booking) -> Result<(String, i64), Error> {
    let path = Lock::Mutex.path();
    let child = |name: &str| format!("{path}/{name}");
    loop {
        let listing = link.children(&path).await.map_err(|fault| fault.at("list", &path))?;
        let mut names = listing.map(|(names, _)| names).unwrap_or_default();
        names.sort_by_cached_key(|name| name.rsplit("lock-").next().map(String::from));
        match names.iter().position(|name| name.starts_with(stem)) {
            None => match link
                .create(&child(stem), &[], Mode::EphemeralSequential, &[Acl::open()], &booking.voucher())
                .await
            {
                Ok(_) | Err(Fault::Unknown) => {}
                Err(Fault::NoNode) => link.make_path(&path, link.parent_mode(), false).await?,
                Err(fault) => return Err(fault.at("queue at", &path)),
            },
            Some(0) => match link.stat(&child(&names[0])).await.map_err(|fault| fault.at("read", &path))? {
                Some(stat) => return Ok((child(&names[0]), stat.czxid)),
                None => continue,
            },
            Some(index) => _ = link.watch(&child(&names[index - 1]), Until::Gone).await,
        }
    }
}
