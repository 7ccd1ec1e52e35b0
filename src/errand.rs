//! Work that runs on one of our threads, however busy its owner is, and ends when that owner drops it.

use std::cell::RefCell;
use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::task::Poll;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::{Mutex, ReentrantMutex};
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use crate::clock::Clock;
use crate::error::Error;
use crate::session::{Session, unless};
use crate::thread;

/// Dropping it drops the work there and then, so the guards in it are released before a program can go on to exit.
pub(crate) struct Errand {
    _work: Work,
    /// Dropping it ends the task that polls the work.
    _wanted: oneshot::Sender<()>,
}

/// One of two handles. The first to be dropped drops the future.
struct Work(Arc<ReentrantMutex<RefCell<Option<BoxFuture<'static, ()>>>>>);

impl Drop for Work {
    fn drop(&mut self) {
        // In a forked process the mutex may have been locked at the fork. And a waker that the work itself calls
        // may drop the errand, which leaves this to the other handle.
        if !thread::is_forked() {
            let work = self.0.lock().try_borrow_mut().ok().and_then(|mut work| work.take());
            drop(work);
        }
    }
}

impl Errand {
    /// `work` is also dropped when the locker closes.
    pub(crate) fn on_session(session: &Session, work: impl Future<Output = ()> + Send + 'static) -> Self {
        let (errand, task) = Self::new(work);
        session.spawn(|_| task);
        errand
    }

    /// For work that has no locker. `path` is for the error.
    pub(crate) fn elsewhere(
        clock: Clock,
        path: &str,
        work: impl Future<Output = ()> + Send + 'static,
    ) -> Result<Self, Error> {
        thread::check_caller(clock, path)?;
        let (errand, task) = Self::new(work);
        match (clock, clock.paused_runtime()) {
            // A paused runtime would not wait for another thread.
            (_, Some(runtime)) => drop(runtime.spawn(task)),
            #[cfg(feature = "sim")]
            (Clock::Virtual(clock), _) => clock.start_locker(|| task),
            _ => drop(shared_runtime(path)?.spawn(task)),
        }
        Ok(errand)
    }

    fn new(work: impl Future<Output = ()> + Send + 'static) -> (Self, impl Future<Output = ()> + Send + 'static) {
        let (work, (_wanted, dropped)) = (Work(Arc::new(RefCell::new(Some(work.boxed())).into())), oneshot::channel());
        let errand = Self { _work: Work(work.0.clone()), _wanted };
        let polls = poll_fn(move |context| {
            let Work(shared) = &work;
            shared.lock().borrow_mut().as_mut().map_or(Poll::Ready(()), |work| work.poll_unpin(context))
        });
        (errand, unless(dropped, polls).map(drop))
    }
}

/// That of the one thread for all errands that have no locker. It never ends, since a program's own lock may spawn tasks
/// there, which its release then needs.
fn shared_runtime(path: &str) -> Result<Handle, Error> {
    static RUNTIME: Mutex<Option<Handle>> = Mutex::new(None);
    let mut runtime = RUNTIME.lock();
    if runtime.is_none() {
        let (handle, started) = std::sync::mpsc::channel();
        thread::start(Clock::Real, "zklock-errands", true, path, || async move {
            let _ = handle.send(Handle::current());
            pending::<()>().await;
        })?;
        *runtime = started.recv().ok();
    }
    runtime.clone().ok_or_else(|| Error::other(path, "start a thread for", "it has ended at once"))
}
