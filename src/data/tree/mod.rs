//! Following a whole tree, with one recursive watch.
//!
//! A task on the session thread keeps its copy up to date, for all the locker's readers of that tree, and whether
//! or not they keep up. It leaves the latest copy for each, with the sum of the changes that this one has not seen.

mod audience;
mod mirror;
mod snapshot;

use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;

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
use crate::session::{Common, Fault, Interest, Link, Links, News, unless};
use crate::time::local_sleep;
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
            let mut news = subscription.next().await;
            let error = loop {
                let outcome = match news {
                    News::Anything => self.reload(&link).await,
                    News::At(paths) => self.mirror.refreshed(&link, paths).await,
                    News::Refused(fault) => Err(fault.at("watch", &root)),
                };
                match outcome {
                    Ok(mut new) => {
                        self.audience.publish(&self.mirror.nodes, &new.nodes, std::mem::take(&mut new.changes));
                        self.mirror = new;
                    }
                    Err(error) => break error,
                }
                // A newcomer's first tree must be no older than its call.
                news = unless(self.audience.newcomer(), subscription.next()).await.unwrap_or(News::Anything);
            };
            drop(subscription);
            self.audience.fail(&error);
            if let Error::LimitExceeded { .. } = error {
                return;
            }
            unless(self.audience.newcomer(), until_worth_a_try(&link, &error)).await;
        }
    }

    async fn reload(&self, link: &Link) -> Result<Mirror, Error> {
        self.audience.invite();
        // The server of a new session may be behind that of the last, and the tree must not go back.
        link.synced(&self.mirror.root, async || Ok(())).await?;
        self.mirror.reloaded(link).await
    }
}

async fn until_worth_a_try(link: &Link, error: &Error) {
    match error {
        // Nothing announces a change of rights. One node is cheaper to ask about than the tree.
        Error::PermissionDenied { path, action: "read" } => loop {
            local_sleep(ERROR_PAUSE).await;
            if link.data(path).await != Err(Fault::NoAuth) {
                break;
            }
        },
        _ => local_sleep(ERROR_PAUSE.max(link.timeout() / 8)).await,
    }
}
