//! The line that shows a person at a terminal how the wait is going.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use nix::unistd::{getpgid, getppid};
use tokio::time::{interval, sleep};
use zklock::{Locker, Participant, SessionEvent};

use crate::console::{self, is_watched};
use crate::text::{escape, name, span};

/// A free lock is had sooner than this, and shows nothing.
const DELAY: Duration = Duration::from_millis(300);
const REFRESH: Duration = Duration::from_millis(250);

/// Keeps the line up to date until it is dropped, and then erases it.
///
/// Following the queue wakes us at every change, so without anyone to see it, this sends nothing.
pub(super) async fn show(locker: Option<&Locker>, path: &str, start: Instant) -> Infallible {
    sleep(DELAY).await;
    // The agent is never in the foreground, so the front process is the one to be watched.
    let front = || getpgid(Some(getppid()));
    let draw = |line: &str| _ = front().map(|front| console::draw(front, line));
    let mut ticks = interval(REFRESH);
    while !front().is_ok_and(is_watched) {
        ticks.tick().await;
    }
    // Other stores have no queue to show.
    let mut changes = stream::iter(locker.and_then(|locker| locker.observe_participants(path).ok())).flatten();
    let (mut events, mut state) = (stream::iter(locker.map(Locker::events)).flatten(), String::new());
    let (mut connected, _line) = (true, scopeguard::guard((), |()| draw("")));
    loop {
        tokio::select! {
            Some(queue) = changes.next() => state = describe(&queue.unwrap_or_default(), locker.and_then(Locker::session_id)),
            Some(event) = events.next() => {
                connected = matches!(event, SessionEvent::Connected { .. } | SessionEvent::Reconnected);
            }
            _ = ticks.tick() => {
                let state = if connected { &state } else { ", no server answers" };
                draw(&format!("zklock: waiting {} for {}{state}", span(start.elapsed()), escape(path)));
            }
        }
    }
}

fn describe(queue: &[Participant], session_id: Option<i64>) -> String {
    let (holders, waiters): (Vec<_>, Vec<_>) = queue.iter().partition(|participant| participant.holds);
    let place = waiters.iter().position(|waiter| Some(waiter.session_id) == session_id);
    let place = place.map(|ahead| format!(", place {} of {}", ahead + 1, waiters.len())).unwrap_or_default();
    match holders.as_slice() {
        [] => place,
        [holder] => format!("{place}, held by {}", name(holder)),
        [first, others @ ..] => format!("{place}, held by {} and {} more", name(first), others.len()),
    }
}
