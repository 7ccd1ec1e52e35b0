//! Following a whole tree, with one recursive watch.
//!
//! A task on the session thread keeps its copy up to date, for all the locker's readers of that tree, and whether
//! or not they keep up. It leaves the latest copy for each, with the sum of the changes that this one has not seen.

mod audience;
mod mirror;
mod snapshot;

use std::future::ready;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use audience::{Audience, Unseen};
use futures_util::stream::{self, StreamExt};
use mirror::Mirror;
use parking_lot::Mutex;
pub use snapshot::{Tree, TreeChange};
use tokio::sync::mpsc;

use super::Updates;
use super::observe::ERROR_PAUSE;
use crate::error::Error;
use crate::queue::Queues;
use crate::session::{Common, Interest, Link, Links, News, Subscription, unless};
use crate::time::{Moment, local_sleep};
use crate::user_code::contain_waker;

pub(crate) fn observe_tree(queues: &Arc<Queues>, root: Arc<str>) -> Updates<Result<Tree, Error>> {
    let (queues, unseen) = (queues.clone(), Arc::<Mutex<Unseen>>::default());
    let start = async move {
        if let Err(error) = queues.session.check_caller(&root) {
            return stream::iter([Err(error)]).boxed();
        }
        let (bell, rung) = mpsc::channel(1);
        let theirs = unseen.clone();
        queues.session.spawn(|links| serve(links, root, theirs, bell));
        // The stream keeps the locker open.
        let next = |(queues, unseen, mut rung): (Arc<Queues>, Arc<Mutex<Unseen>>, mpsc::Receiver<()>)| async move {
            loop {
                queues.session.check_caller("/").ok()?;
                contain_waker(pin!(rung.recv())).await?;
                let item = unseen.lock().take();
                if let Some(item) = item {
                    return Some((item, (queues, unseen, rung)));
                }
            }
        };
        stream::unfold((queues, unseen, rung), next).boxed()
    };
    Updates::new(stream::once(start).flatten())
}

/// What `describe` makes of the tree at `root`, now and whenever that differs.
pub(crate) fn observe_in_tree<T: Clone + PartialEq + Send + 'static>(
    queues: &Arc<Queues>,
    root: Arc<str>,
    describe: impl Fn(Tree) -> Result<T, Error> + Send + 'static,
) -> Updates<Result<T, Error>> {
    let mut last = None;
    let differing = move |tree: Result<Tree, Error>| {
        let value = tree.and_then(&describe);
        ready((last.as_ref() != Some(&value)).then(|| last.insert(value).clone()))
    };
    Updates::new(observe_tree(queues, root).filter_map(differing))
}

/// Keeps one reader in the audience, until that has gone or the tree is no longer followed.
async fn serve(links: Links, root: Arc<str>, unseen: Arc<Mutex<Unseen>>, bell: mpsc::Sender<()>) {
    let sharing = links.sharing();
    let audience = sharing.common::<Audience>(&root);
    let _seat = audience.admit(unseen, bell.clone());
    let follow = || Follower { mirror: Mirror::new(root.clone()), audience: audience.clone() }.run(links);
    unless(bell.closed(), sharing.wait(&root, (), follow)).await;
}

struct Follower {
    mirror: Mirror,
    audience: Rc<Common<Audience>>,
}

impl Follower {
    async fn run(mut self, mut links: Links) {
        loop {
            match links.with(|link| self.follow(link)).await {
                Ok(None) => {}
                Ok(Some(())) | Err(Error::Closed) => return,
                Err(error) => {
                    self.audience.fail(&error);
                    links.changed().await;
                }
            }
        }
    }

    /// Returns only if the tree is too large.
    async fn follow(&mut self, link: Rc<Link>) {
        let root = self.mirror.root.clone();
        loop {
            let subscription = link.subscribe(&root, Interest::Tree);
            let (mut news, mut probed) = (subscription.next().await, Moment::now());
            let error = loop {
                let outcome = match news {
                    News::Anything => self.reload(&link).await,
                    News::At(paths) => self.mirror.refreshed(&link, paths).await,
                    News::Refused(fault) => Err(fault.at("watch", &root)),
                };
                match outcome {
                    Ok(mut new) => {
                        let changes = std::mem::take(&mut new.changes);
                        self.audience.publish(&self.mirror, &new, changes);
                        self.mirror = new;
                    }
                    Err(error) => break error,
                }
                // A newcomer's first tree must be no older than its call.
                let next = self.next_news(&subscription, &mut probed);
                news = unless(self.audience.newcomer(), next).await.unwrap_or(News::Anything);
            };
            drop(subscription);
            self.audience.fail(&error);
            if let Error::LimitExceeded { .. } = error {
                return;
            }
            // A root that may not be read fails the first read, so that is cheap to try again.
            let is_cheap = matches!(error, Error::PermissionDenied { action: "read", .. });
            let pause = if is_cheap { ERROR_PAUSE } else { ERROR_PAUSE.max(link.timeout() / 8) };
            unless(self.audience.newcomer(), local_sleep(pause)).await;
        }
    }

    /// Nothing announces a change of rights, so the unreadable nodes count as news once a second, or less often if
    /// there are thousands. They last did when they were `probed`.
    async fn next_news(&self, subscription: &Subscription, probed: &mut Moment) -> News {
        let unreadable = &self.mirror.unreadable;
        if unreadable.is_empty() {
            return subscription.next().await;
        }
        let due = *probed + ERROR_PAUSE.max(Duration::from_millis(unreadable.size() as u64));
        unless(local_sleep(due.since(Moment::now())), subscription.next()).await.unwrap_or_else(|| {
            *probed = Moment::now();
            News::At(unreadable.iter().map(|path| path.to_string()).collect())
        })
    }

    async fn reload(&self, link: &Link) -> Result<Mirror, Error> {
        self.audience.invite();
        // The server of a new session may be behind that of the last, and the tree must not go back.
        link.synced(&self.mirror.root, async || Ok(())).await?;
        self.mirror.reloaded(link).await
    }
}
