//! When the random faults strike, and whom.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use parking_lot::Mutex;

use super::faults::{Fault, part, pick, some_of};
use super::machine::{self, Machine, WORLD, sleep};
use super::model;

/// How often it looks for a locker to strike, while there is none.
const IDLE_PAUSE: Duration = Duration::from_millis(50);

/// The faults are polled under this lock, so that none strikes once [`stop`](Self::stop) has returned.
#[derive(Default)]
pub(super) struct Storms(Arc<Mutex<Option<BoxFuture<'static, ()>>>>);

impl Storms {
    pub(super) fn start(&self, machine: &Arc<Machine>) {
        let (mut running, theirs) = (self.0.lock(), self.0.clone());
        if running.is_none() {
            *running = Some(rage().boxed());
            let task = poll_fn(move |context| {
                theirs.lock().as_mut().map_or(Poll::Ready(()), |storms| storms.poll_unpin(context))
            });
            machine.enter(|| machine::call_at(machine::now(), || machine::spawn(WORLD, task)));
        }
    }

    /// What the faults under way have broken stays broken.
    pub(super) fn stop(&self) {
        *self.0.lock() = None;
    }
}

/// Each run has its own kinds of fault and its own pace, so that no one mix hides a flaw. A calm follows each storm, so that
/// work gets done. It can be very short, so that a short test is struck too.
async fn rage() {
    let (kinds, calmest) = (some_of(Fault::ALL), pick(&[0.05, 0.5, 3.0]));
    loop {
        let Some((_, t)) = victim() else {
            sleep(IDLE_PAUSE).await;
            continue;
        };
        sleep(part(t, 0.0, calmest).mul_f64(pick(&[0.001, 0.03, 1.0, 1.0]))).await;
        let strike = async |index: usize| {
            sleep(part(t, 0.0, index as f64 / 2.0)).await;
            match victim() {
                Some((client, t)) => pick(&kinds).inflict(client, t).await,
                None => false,
            }
        };
        join_all((0..pick(&[1, 1, 2, 3])).map(strike)).await;
    }
}

/// An uplink that a locker uses, and that locker's session timeout.
fn victim() -> Option<(usize, Duration)> {
    model::with(|model| {
        let uplinks = model.uplinks.iter().enumerate();
        let lockers = uplinks.flat_map(|(index, uplink)| uplink.lockers.iter().map(move |(_, t)| (index, *t)));
        fastrand::choice(Vec::from_iter(lockers))
    })
}
