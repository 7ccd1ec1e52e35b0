//! Connections that acquisitions share, and how long to wait for a server.

use std::cell::Cell;
use std::pin::pin;
use std::time::Duration;

use tokio::sync::{Mutex, Semaphore};
use tokio::time::{sleep, timeout};

use super::backend::{Fault, Timing};
use crate::time::Moment;

/// Tells a silent server from a slow one.
///
/// A request is given up only once no other has been answered for a while either. That while doubles
/// when every server has been tried in vain, and shrinks again with quick answers.
pub(super) struct Patience {
    timing: Timing,
    servers: usize,
    limit: Cell<Duration>,
    answered: Cell<Moment>,
    /// How many silences there have been since then, and when the last ended.
    silences: Cell<(usize, Moment)>,
}

impl Patience {
    pub(super) fn new(timing: Timing, servers: usize) -> Self {
        let (answered, silences) = Default::default();
        Self { timing, servers, limit: timing.request_timeout().into(), answered, silences }
    }

    pub(super) fn limit(&self) -> Duration {
        self.limit.get()
    }

    pub(super) async fn wait<T>(&self, request: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        let (mut request, start, longest) = (pin!(request), Moment::now(), self.timing.ttl / 2);
        let deadline = || (start.max(self.answered.get()) + self.limit()).min(start + longest);
        while Moment::now() < deadline() {
            let Ok(outcome) = timeout(deadline().since(Moment::now()), &mut request).await else { continue };
            if outcome.is_ok() {
                let now = Moment::now();
                let silence = now.since(start.max(self.answered.replace(now)));
                self.limit.set((self.limit() * 7 / 8).max(silence * 2).clamp(self.timing.request_timeout(), longest));
                self.silences.take();
            }
            return outcome;
        }
        // Requests that have waited together count once.
        let (count, last) = self.silences.get();
        if last <= start {
            self.silences.set((count + 1, Moment::now()));
            if (count + 1) % self.servers == 0 {
                self.limit.set((self.limit() * 2).min(longest));
            }
        }
        Err(Fault::timed_out())
    }
}

/// A connection to one of a store's servers. It is made on demand, and made again after it has failed.
pub(super) struct SharedConnection<C> {
    /// The lock is fair, so requests go out in the order in which they were made.
    /// The number is the value of `failures` when the connection was made.
    current: Mutex<Option<(usize, C)>>,
    failures: Cell<usize>,
    patience: Patience,
    under_way: Semaphore,
}

impl<C: Clone> SharedConnection<C> {
    /// It carries at most `most` requests at a time.
    pub(super) fn new(timing: Timing, servers: usize, most: usize) -> Self {
        let (current, failures) = Default::default();
        Self { current, failures, patience: Patience::new(timing, servers), under_way: Semaphore::new(most) }
    }

    /// Sends one request, and connects first if need be. `connect` is told which server's turn it is.
    pub(super) async fn ask<T>(
        &self,
        connect: impl AsyncFnOnce(usize) -> Result<C, Fault>,
        request: impl AsyncFnOnce(C) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let (mut used, mut sent) = (None, false);
        let exchange = async {
            let _slot = self.under_way.acquire().await;
            let mut current = self.current.lock().await;
            let number = *used.insert(self.failures.get());
            let connection = match current.take() {
                Some((made, connection)) if made == number => connection,
                _ => connect(number % self.patience.servers).await?,
            };
            *current = Some((number, connection.clone()));
            drop(current);
            sent = true;
            request(connection).await
        };
        let outcome = self.patience.wait(exchange).await;
        // A new connection also reads renewed certificates, and logs in again.
        if matches!(outcome, Err(Fault::Down(_) | Fault::Unsent(_) | Fault::Login(_)))
            && used == Some(self.failures.get())
        {
            self.failures.set(self.failures.get() + 1);
        }
        outcome.map_err(|fault| if sent { fault } else { fault.unsent() })
    }

    /// Has the next request connect anew if the present connection is `spent`.
    pub(super) fn discard_if(&self, spent: impl FnOnce(&C) -> bool) {
        if let Ok(mut current) = self.current.try_lock() {
            current.take_if(|(_, connection)| spent(connection));
        }
    }
}

/// A holder starts to watch its lock after this long, so a lock that is released at once is never watched.
pub(super) const BEFORE_WATCHING: Duration = Duration::from_millis(50);

/// Paces the waiters that ask again and again, because a store has no connection left for them to wait on.
#[derive(Default)]
pub(super) struct Polling(Cell<u32>);

impl Polling {
    /// However many waiters there are, they make about a thousand attempts a second at most.
    pub(super) async fn pause(&self) {
        self.0.set(self.0.get() + 1);
        scopeguard::defer!(self.0.set(self.0.get() - 1));
        sleep(Duration::from_millis(fastrand::u64(100..200))).await;
        sleep(Duration::from_millis(self.0.get().into())).await;
    }
}
