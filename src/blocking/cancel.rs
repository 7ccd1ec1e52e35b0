//! Ending another thread's wait.

use std::cell::RefCell;
use std::future::pending;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use futures_util::future::select_all;
use futures_util::{Stream, StreamExt};
use tokio::sync::Semaphore;

use super::thread::{holding_all, neighbours};
use crate::error::Error;
use crate::lock::reentry::park_for_lock;
use crate::time::block_on;

thread_local! {
    /// Those whose `run` this thread is in. It has no destructor, so it works in those of other thread-locals.
    static RUNNING: ManuallyDrop<RefCell<Vec<Cancel>>> = const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

/// Lets one thread end the waits of another, as an interrupt does on the JVM. Clones are the same switch.
///
/// ```
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let zk = zklock_testcontainers::ZooKeeper::start()?;
/// # let locker = zklock::blocking::Locker::connect(&zk.connect_string())?;
/// let (mutex, cancel) = (locker.mutex("/jobs/backup")?, zklock::blocking::Cancel::new());
/// let _taken = mutex.lock()?;
/// std::thread::scope(|threads| {
///     let waiter = threads.spawn(|| cancel.run(|| mutex.lock()));
///     cancel.cancel();
///     assert!(matches!(waiter.join().unwrap(), Err(zklock::Error::Cancelled)));
/// });
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Cancel(Arc<Semaphore>);

impl Default for Cancel {
    fn default() -> Self {
        // It never has a permit, so a wait for one ends only when it is closed.
        Self(Arc::new(Semaphore::new(0)))
    }
}

impl Cancel {
    /// A switch that is not cancelled.
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs `body` on this thread. Once this is cancelled, each call in there that asks for a lock, a term, a
    /// registration or a presence fails with [`Error::Cancelled`], and each observer's iterator ends.
    ///
    /// What the thread holds, it keeps, and can re-enter. Reads, writes and releases go on as usual.
    pub fn run<T>(&self, body: impl FnOnce() -> T) -> T {
        let _ = RUNNING.try_with(|running| running.borrow_mut().push(self.clone()));
        scopeguard::defer! {
            let _ = RUNNING.try_with(|running| {
                let mut running = running.borrow_mut();
                running.pop();
                running.shrink_to_fit();
            });
        }
        body()
    }

    /// Ends the waits inside [`run`](Self::run), on every thread, now and for good.
    pub fn cancel(&self) {
        self.0.close();
    }

    /// Whether [`cancel`](Self::cancel) has been called.
    pub fn is_cancelled(&self) -> bool {
        self.0.is_closed()
    }
}

async fn unless_cancelled<T>(work: impl Future<Output = T>) -> Option<T> {
    let running = RUNNING.try_with(|running| running.borrow().clone()).unwrap_or_default();
    let cancelled = async {
        if running.is_empty() {
            pending::<()>().await;
        }
        let _ = select_all(running.iter().map(|cancel| Box::pin(cancel.0.acquire()))).await;
    };
    tokio::select! {
        biased;
        () = cancelled => None,
        output = work => Some(output),
    }
}

/// Parks this thread until `acquire` is done or cancelled.
pub(super) fn wait_for<T>(acquire: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    park_for_lock(neighbours(), unless_cancelled(holding_all(acquire))).unwrap_or(Err(Error::Cancelled))
}

/// Each step parks its thread until there is an item, or that thread's wait is cancelled.
pub(super) fn iterate<S: Stream + Unpin>(mut stream: S) -> impl Iterator<Item = S::Item> {
    std::iter::from_fn(move || block_on(unless_cancelled(stream.next()))?)
}
