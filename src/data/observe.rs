//! Reading some state of the tree once, or following it across sessions.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, FuturesUnordered, StreamExt};

use super::Updates;
use crate::error::Error;
use crate::queue::Queues;
use crate::session::{Link, Until, digest};

/// Between an error and the next look. There may be nothing that a watch could wait for.
pub(crate) const ERROR_PAUSE: Duration = Duration::from_secs(1);

/// A value, and the changes that put it out of date: at least one.
pub(crate) type Sight<T> = (T, Vec<(String, Until)>);

/// Some state that is spread over a few nodes.
pub(crate) trait Subject: Clone + Send + Sync + 'static {
    type Value: Clone + PartialEq + Send + Sync + 'static;

    /// The node to name if no server answers.
    fn path(&self) -> &str;

    async fn look(&self, link: &Link) -> Result<Sight<Self::Value>, Error>;

    async fn read(self, queues: &Queues) -> Result<Self::Value, Error> {
        let path = self.path().to_owned();
        Ok(queues.session.ask(&path, move |link| look_again(self, link, None)).await?.value.clone())
    }

    /// The value now, and then whenever it differs from the last. Ends when the locker closes.
    fn observe(self, queues: &Arc<Queues>) -> Updates<Result<Self::Value, Error>> {
        let queues = queues.clone();
        let step = move |last| {
            let (queues, subject) = (queues.clone(), self.clone());
            async move {
                let seen = next(&queues, subject, last).await?;
                Some((seen.as_ref().map(|look| look.value.clone()).map_err(Error::clone), Some(seen)))
            }
        };
        Updates::new(stream::unfold(None, step))
    }
}

/// A [`Sight`], which the callers that asked at the same time share.
struct Look<T> {
    value: T,
    changes: Vec<(String, Until)>,
    /// How many connections had ended when it began.
    since: u64,
    /// A hash of those two. Looks that have the same wait for the same thing.
    edition: u64,
}

type Seen<S> = Result<Arc<Look<<S as Subject>::Value>>, Error>;

/// The first item that differs from the `last`. Values can be large and their readers many, so each reader
/// compares them itself, and not on the session thread.
async fn next<S: Subject>(queues: &Queues, subject: S, mut last: Option<Seen<S>>) -> Option<Seen<S>> {
    loop {
        if let Some(Err(_)) = last {
            queues.session.clock.sleep(ERROR_PAUSE).await;
        }
        let (subject, known) = (subject.clone(), last.clone().and_then(Result::ok));
        let seen = queues.session.repeat(move |link| look_again(subject, link, known)).await;
        match (&seen, &last) {
            (Err(Error::Closed), _) => return None,
            (Err(new), Some(Err(old))) if new == old => {}
            (Ok(new), Some(Ok(old))) if new.value == old.value => last = Some(seen),
            _ => return Some(seen),
        }
    }
}

/// The value, once it may be another than the `known` one.
async fn look_again<S: Subject>(subject: S, link: Rc<Link>, known: Option<Arc<Look<S::Value>>>) -> Seen<S> {
    let Some(known) = known else { return look_now(&subject, &link).await };
    let later = || look_after(subject.clone(), link.clone(), known.clone());
    link.sharing.wait(subject.path(), known.edition, later).await
}

async fn look_after<S: Subject>(subject: S, link: Rc<Link>, known: Arc<Look<S::Value>>) -> Seen<S> {
    let watches = known.changes.iter().map(|(path, until)| link.watch_readable(known.since, path, *until));
    FuturesUnordered::from_iter(watches).next().await;
    look_now(&subject, &link).await
}

async fn look_now<S: Subject>(subject: &S, link: &Rc<Link>) -> Seen<S> {
    link.sharing.look(subject.path(), (), || look(subject.clone(), link.clone())).await
}

async fn look<S: Subject>(subject: S, link: Rc<Link>) -> Seen<S> {
    let since = link.disconnects();
    // The server of a new session may be behind that of the last, and the value must not go back.
    let (value, changes) = link.synced(subject.path(), || subject.look(&link)).await?;
    let edition = digest((since, &changes));
    Ok(Arc::new(Look { value, changes, since, edition }))
}
