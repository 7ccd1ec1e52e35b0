//! How callers on any thread reach the line for a path, on the session thread.

use std::collections::HashMap;
use std::future::poll_fn;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::Poll;

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::data::Data;
use super::node::Kind;
use super::shrink_if_sparse;
use super::sweep::Role;
use crate::error::Error;
use crate::exit::Unfinished;
use crate::lock::Hold;

/// Tells a locker's contenders apart, in order of arrival.
pub(super) type Id = u64;

/// The error is boxed, since every waiter has room for one of these.
pub(super) type Answer = Result<Hold, Box<Error>>;

/// When a contender may go ahead.
#[derive(Debug, Clone)]
pub(crate) enum Rule {
    /// When no earlier node conflicts with it.
    Turn,
    /// When the earlier nodes and this locker's holders are fewer than the limit.
    Among(Arc<PermitCall>),
    /// At once, in the place of this write hold and with its token: a downgrade.
    Beside(Hold),
}

/// What the permits of one call share.
#[derive(Debug)]
pub(crate) struct PermitCall {
    pub(crate) limit: AtomicI64,
    /// How the UUIDs in their names begin.
    pub(super) tag: OnceLock<u32>,
}

impl PermitCall {
    pub(crate) fn new(limit: i64) -> Arc<Self> {
        Arc::new(Self { limit: limit.into(), tag: OnceLock::new() })
    }
}

pub(super) struct Request {
    pub(super) kind: Kind,
    pub(super) data: Data,
    pub(super) rule: Rule,
    /// If false, the answer is "busy" as soon as there is someone to wait for.
    pub(super) patient: bool,
    /// What the locker node is to the sweeper, if anything.
    pub(super) role: Option<Role>,
    /// For a [guess](super::guess), until it is known to be right or wrong: where to say that it has to wait.
    pub(super) guess: Option<oneshot::Sender<()>>,
    /// Taken when the request is answered or given up.
    pub(super) reply: Option<oneshot::Sender<Answer>>,
}

impl Request {
    /// Whether it waits for a holder without a word to its caller.
    pub(super) fn waits(&self) -> bool {
        self.patient && self.guess.is_none()
    }
}

/// It is dropped when a node is gone. Its sender is used if the node cannot be deleted.
pub(super) type Release = (oneshot::Sender<Error>, Unfinished);

pub(super) enum Command {
    Join(Id, Request),
    Leave(Id, Release),
    /// Asks for the path and `czxid` of a member's node, if that is waiting in the queue.
    Locate(Id, oneshot::Sender<(String, i64)>),
    /// Fails a member's call, unless that has been answered.
    Refuse(Id, Box<Error>),
}

/// The inboxes of the paths at which a locker has contenders.
#[derive(Default)]
pub(super) struct Inboxes(Mutex<HashMap<Arc<str>, Arc<Inbox>>>);

pub(super) struct Inbox {
    pub(super) path: Arc<str>,
    commands: Mutex<Vec<Command>>,
    /// Whether the line has something new to look at. This and `line` take less memory than a `Notify`.
    news: AtomicBool,
    line: AtomicWaker,
    /// Whether the line's waiters have a holder to wait for, as opposed to the server.
    blocked: AtomicBool,
}

impl Inboxes {
    /// If the path had no inbox, returns the end that a new line has to serve.
    pub(super) fn join(self: &Arc<Self>, path: &Arc<str>, id: Id, request: Request) -> Option<OpenInbox> {
        let mut inboxes = self.0.lock();
        let mut opened = None;
        let inbox = inboxes.entry(path.clone()).or_insert_with(|| {
            let (commands, news, line, blocked) = Default::default();
            let inbox = Arc::new(Inbox { path: path.clone(), commands, news, line, blocked });
            opened = Some(OpenInbox { inboxes: self.clone(), inbox: inbox.clone() });
            inbox
        });
        inbox.push(Command::Join(id, request));
        opened
    }

    pub(super) fn get(&self, path: &str) -> Option<Arc<Inbox>> {
        self.0.lock().get(path).cloned()
    }

    /// At how many paths the locker has contenders.
    pub(super) fn len(&self) -> usize {
        self.0.lock().len()
    }

    pub(super) fn leave(&self, path: &str, id: Id, failure: oneshot::Sender<Error>) {
        self.tell(path, Command::Leave(id, (failure, Unfinished::new())));
    }

    pub(super) fn locate(&self, path: &str, id: Id) -> oneshot::Receiver<(String, i64)> {
        let (reply, node) = oneshot::channel();
        self.tell(path, Command::Locate(id, reply));
        node
    }

    pub(super) fn refuse(&self, path: &str, id: Id, error: Error) {
        self.tell(path, Command::Refuse(id, error.into()));
    }

    fn tell(&self, path: &str, command: Command) {
        if let Some(inbox) = self.0.lock().get(path) {
            inbox.push(command);
        }
    }

    /// Has the line at `path` look at its rules again.
    pub(super) fn wake(&self, path: &str) {
        if let Some(inbox) = self.0.lock().get(path) {
            inbox.wake();
        }
    }
}

impl Inbox {
    fn push(&self, command: Command) {
        self.commands.lock().push(command);
        self.wake();
    }

    fn wake(&self) {
        self.news.store(true, Ordering::SeqCst);
        self.line.wake();
    }

    /// For the line: waits until it has been woken since the last such wait.
    pub(super) fn woken(&self) -> impl Future<Output = ()> {
        poll_fn(|context| {
            self.line.register(context.waker());
            if self.news.swap(false, Ordering::SeqCst) { Poll::Ready(()) } else { Poll::Pending }
        })
    }

    pub(super) fn take(&self) -> Vec<Command> {
        std::mem::take(&mut self.commands.lock())
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.blocked.load(Ordering::Relaxed)
    }

    pub(super) fn set_blocked(&self, blocked: bool) {
        self.blocked.store(blocked, Ordering::Relaxed);
    }
}

/// The line's end of its inbox. Dropping it closes the inbox, and fails the commands that lie there.
pub(super) struct OpenInbox {
    inboxes: Arc<Inboxes>,
    inbox: Arc<Inbox>,
}

impl Deref for OpenInbox {
    type Target = Inbox;

    fn deref(&self) -> &Inbox {
        &self.inbox
    }
}

impl OpenInbox {
    /// Closes the inbox unless a command has come in.
    pub(super) fn close_if_empty(&self) -> bool {
        let mut inboxes = self.inboxes.0.lock();
        let idle = self.inbox.commands.lock().is_empty();
        if idle {
            self.remove_from(&mut inboxes);
        }
        idle
    }

    fn remove_from(&self, inboxes: &mut HashMap<Arc<str>, Arc<Inbox>>) {
        if inboxes.get(&self.inbox.path).is_some_and(|inbox| Arc::ptr_eq(inbox, &self.inbox)) {
            inboxes.remove(&self.inbox.path);
        }
        shrink_if_sparse(inboxes);
    }
}

impl Drop for OpenInbox {
    fn drop(&mut self) {
        self.remove_from(&mut self.inboxes.0.lock());
        self.inbox.take();
    }
}
