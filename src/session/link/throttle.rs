//! How many of the callers' requests are under way, and how soon they are sent again.

use std::cell::RefCell;
use std::time::Duration;

use backon::ExponentialBackoff;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::Link;
use super::connections::Attachment;
use super::suspects::{Shape, Suspects};
use crate::error::Error;
use crate::session::Fault;
use crate::session::dial::longest_pause;
use crate::time::{Moment, back_off, local_sleep};
use crate::user_code::log;

/// Callers' requests that are under way. The others wait here, where a heartbeat can pass them.
pub(super) const MOST_UNDER_WAY: u32 = 3000;
/// A request counts once more against [`MOST_UNDER_WAY`] for each time that it has this many bytes.
const BYTES_PER_SLOT: u32 = 4096;
/// How many throttled requests are sent again per pause. The others wait.
const RETRIES: usize = 64;
/// The same for refused deletes. Each refusal costs the servers a write.
const INSISTING: usize = 8;

pub(super) struct Throttle {
    /// Each request of a caller has some of these until it is answered, and is sent only on a usable connection.
    /// A suspect waits for all of them, so a request's future must be polled or dropped, and never left lying.
    under_way: Semaphore,
    retries: Semaphore,
    insisting: Semaphore,
    suspects: RefCell<Suspects>,
}

impl Throttle {
    pub(super) fn new() -> Self {
        let [under_way, retries, insisting] = [MOST_UNDER_WAY as usize, RETRIES, INSISTING].map(Semaphore::new);
        Self { under_way, retries, insisting, suspects: RefCell::default() }
    }

    /// A request's place among those that are under way. A [suspect](super::suspects) takes them all.
    pub(super) async fn slots_for(&self, shape: Shape) -> SemaphorePermit<'_> {
        let (own, is_suspect) = (1 + shape.bytes / BYTES_PER_SLOT, || self.suspects.borrow_mut().must_go_alone(shape));
        let count = if is_suspect() { MOST_UNDER_WAY } else { own.min(MOST_UNDER_WAY) };
        let mut slots = self.under_way.acquire_many(count).await.expect("the semaphore is never closed");
        // Another of its shape may have been answered meanwhile.
        if count > own && !is_suspect() { slots.split(own as usize).unwrap_or(slots) } else { slots }
    }

    /// See [`Suspects::note_create`].
    pub(super) fn note_create(&self) {
        self.suspects.borrow_mut().note_create();
    }
}

impl Link {
    /// For [`back_off`](Self::back_off).
    pub(crate) fn pauses(&self) -> Box<ExponentialBackoff> {
        Box::new(back_off(Duration::from_millis(20), longest_pause(self.timeout())))
    }

    /// Waits before a throttled request is sent again. However many there are, few go at a time.
    pub(crate) async fn back_off(&self, pauses: &mut ExponentialBackoff) {
        let _slot = self.throttle.retries.acquire().await;
        local_sleep(pauses.next().unwrap_or_default()).await;
    }

    /// Runs `request` on a connection, and again while it fails with a fault that is to be `repeated`.
    pub(super) async fn persist<T>(
        &self,
        repeated: &[Fault],
        shape: Shape,
        request: impl AsyncFn(&Attachment) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let (suspects, mut pauses) = (&self.throttle.suspects, None);
        self.send_outbox();
        loop {
            let slots = self.throttle.slots_for(shape).await;
            let attachment = self.usable().await;
            suspects.borrow_mut().check(shape)?;
            let sent = Moment::now();
            let outcome = request(&attachment).await;
            match &outcome {
                // A server that hangs up on a request does so at once.
                Err(Fault::Unknown) if Moment::now() < sent + self.timeout() / 5 => {
                    let alone = slots.num_permits() == MOST_UNDER_WAY as usize;
                    suspects.borrow_mut().lost(shape, attachment.number, alone, self.timeout());
                }
                Err(Fault::Unknown | Fault::Unwanted) => {}
                _ => suspects.borrow_mut().answered(shape),
            }
            let throttled = match outcome {
                Err(fault) if repeated.contains(&fault) => fault == Fault::Throttled,
                outcome => return outcome,
            };
            drop((slots, attachment));
            if throttled {
                Box::pin(self.back_off(pauses.get_or_insert_with(|| self.pauses()))).await;
            }
        }
    }

    /// For a delete that was refused with `error`: repeats it until it succeeds.
    pub(crate) async fn insist<T>(&self, error: Error, delete: impl AsyncFn() -> Result<T, Error>) -> T {
        log!(error, %error, "the node stays, and keeps others waiting, until it can be deleted");
        mark!("a refused delete is repeated");
        let _counted = self.room.count_stuck(error);
        let mut pauses = back_off(longest_pause(self.timeout()), longest_pause(self.timeout()) * 4);
        loop {
            let _slot = self.throttle.insisting.acquire().await;
            if let Ok(outcome) = delete().await {
                return outcome;
            }
            local_sleep(pauses.next().unwrap_or_default()).await;
        }
    }
}
