//! What a semaphore has to know besides its queues: who uses its path, and whether it is full.

use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::OptionFuture;

use super::Limit;
use crate::error::{Error, RecipeKind};
use crate::lock::{Hold, Participant, ParticipantKind};
use crate::queue::{Kind, Listing, PERMITS, TURNSTILE, describe};
use crate::session::{Link, Until, path};

/// Other recipes keep their nodes directly under the path, where a semaphore never looks.
pub(super) async fn check_path(link: Rc<Link>, path: Arc<str>) -> Result<(), Error> {
    let recipe =
        Listing::first(&link, &path).await?.map(|node| Kind::Permit.clash(node.kind).unwrap_or(RecipeKind::Mutex));
    recipe.map_or(Ok(()), |recipe| Err(Error::WrongRecipe { path: path.to_string(), recipe }))
}

/// kazoo's semaphore has a layout of its own, and is known by the lock that it keeps beside its path.
pub(super) async fn vet_path(link: Rc<Link>, path: Arc<str>) -> Result<(), Error> {
    let beside = format!("{path}-__lock__");
    match tokio::join!(link.stat(&beside), check_path(link.clone(), path.clone())) {
        (Ok(Some(_)), _) => Err(Error::WrongRecipe { path: path.to_string(), recipe: RecipeKind::KazooSemaphore }),
        (_, checked) => checked,
    }
}

pub(super) async fn has_more_than(link: Rc<Link>, permits: Arc<str>, count: i64) -> Result<bool, Error> {
    link.sharing.look(&permits, count, || count_up_to(link.clone(), permits.clone(), count)).await
}

async fn count_up_to(link: Rc<Link>, permits: Arc<str>, count: i64) -> Result<bool, Error> {
    let stat = link.stat(&permits).await.map_err(|fault| fault.at("read", &permits))?;
    // Not every child need be a permit, but the number of children mostly spares the listing.
    let children = stat.map_or(0, |stat| i64::from(stat.num_children));
    Ok(children > count && Listing::read(&link, &permits).await?.nodes.len() as i64 > count)
}

/// Waits until a caller in the turnstile has asked for more permits than are left. The holders of one locker
/// share one lookout.
pub(super) async fn until_contended(link: Rc<Link>, hold: Hold, limit: Limit) -> Result<(), Error> {
    link.sharing.wait(hold.path(), &limit, || look_out(link.clone(), hold.path().into(), limit.clone())).await
}

async fn look_out(link: Rc<Link>, path: String, limit: Limit) -> Result<(), Error> {
    let (turnstile, permits) = (path::join(&path, TURNSTILE), path::join(&path, PERMITS));
    loop {
        let since = link.disconnects();
        let (room, changed) = match &limit {
            Limit::Fixed(limit) => (*limit, None),
            Limit::Shared(count) => {
                let reading = count.clone().read(link.clone()).await?;
                (reading.value.try_into().unwrap_or(0), Some(count.clone().next(link.clone(), reading)))
            }
        };
        let asked = Listing::read(&link, &permits).await?;
        // Once the permits have run out of numbers, a caller waits for all of them to go.
        let full = asked.nodes.len() > room || asked.exhausted;
        let passing = if full { Some(Listing::read(&link, &turnstile).await?) } else { None };
        if passing.as_ref().is_some_and(|passing| !passing.nodes.is_empty()) {
            return Ok(());
        }
        // A caller that guesses may get its permits' nodes before its node in the turnstile.
        let entered =
            passing.map(|passing| link.watch_readable(since, &turnstile, Until::ChildrenDiffer(passing.version)));
        tokio::select! {
            biased;
            () = link.watch_readable(since, &permits, Until::ChildrenDiffer(asked.version)) => {}
            Some(()) = OptionFuture::from(entered) => {}
            Some(reading) = OptionFuture::from(changed) => drop(reading?),
        }
    }
}

/// The limit is stored nowhere, but whoever still waits for its permits also holds the turnstile.
pub(crate) async fn participants_at(link: &Link, path: &str) -> Result<Vec<Participant>, Error> {
    let read = async |child, kind: Kind| {
        let path = path::join(path, child);
        let mut listing = Listing::read(link, &path).await?;
        listing.nodes.retain(|node| kind.clash(node.kind).is_none());
        describe(link, &path, &listing).await
    };
    let mut permits = read(PERMITS, Kind::Permit).await?;
    let turnstile = read(TURNSTILE, Kind::Mutex).await?;
    let head = turnstile.first().map(|head| (head.session_id, head.token));
    // Its permits are the last, and their names begin alike. Others of its session are those of callers that were ahead of it.
    let call_of = |permit: &Participant| permit.node_path.rsplit('/').next()?.split('-').next().map(String::from);
    let last_call = permits.last().and_then(call_of);
    for permit in &mut permits {
        let is_heads = head.is_some_and(|(session_id, token)| permit.session_id == session_id && permit.token > token);
        permit.holds = !is_heads || call_of(permit) != last_call;
    }
    let head_is_listed = permits.iter().any(|permit| !permit.holds);
    let waiters = turnstile.into_iter().skip(head_is_listed.into());
    permits.extend(waiters.map(|waiter| Participant { kind: ParticipantKind::Permit, holds: false, ..waiter }));
    Ok(permits)
}
