//! Ending another thread's wait.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;

use futures_util::future::select_all;
use tokio::sync::Semaphore;

use crate::error::Error;
use crate::lock::reentry::{Entries, Frame, inside, on_behalf_of, with_frames};
use crate::time::block_on;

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
        inside(&mut Some(Frame::Cancellable(self.0.clone())), body)
    }

    /// Ends the waits inside [`run`](Self::run), on every thread, now and for good.
    pub fn cancel(&self) {
        self.0.close();
    }

    /// Whether [`cancel`](Self::cancel) has been called.
    pub fn is_cancelled(&self) -> bool {
        self.0.is_closed()
    }

    pub(super) async fn cancelled(&self) {
        let _ = self.0.acquire().await;
    }
}

pub(super) async fn unless_cancelled<T>(work: impl Future<Output = T>) -> Option<T> {
    let switch = |frame: &Frame| if let Frame::Cancellable(switch) = frame { Some(switch.clone()) } else { None };
    let running = with_frames(|frames| Vec::from_iter(frames.iter().filter_map(switch)));
    let cancelled = async {
        if running.is_empty() {
            pending::<()>().await;
        }
        let _ = select_all(running.iter().map(|switch| Box::pin(switch.acquire()))).await;
    };
    tokio::select! {
        biased;
        () = cancelled => None,
        output = work => Some(output),
    }
}

/// Parks this thread until `wait` is done or cancelled. Meanwhile, its caller counts as holding all that the thread does.
pub(super) fn wait_for<T>(wait: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let Entries { reentrant, plain, .. } = Entries::of_this_task();
    let mut parked = Some(Frame::Parked(reentrant.neighbours()));
    let wait = async { on_behalf_of(reentrant, pin!(on_behalf_of(plain, pin!(wait)))).await };
    inside(&mut parked, || block_on(unless_cancelled(wait))).unwrap_or(Err(Error::Cancelled))
}
