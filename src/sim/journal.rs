//! The last faults and grants of a run in virtual time, in words that a user understands.

use std::collections::{HashMap, VecDeque};
use std::fmt::Write;
use std::time::Duration;

use super::machine::Machine;
use crate::clock::Clock;
use crate::lock::ClientId;
use crate::{Hold, LossReason};

/// Troubles and grants are kept apart, so that a stream of grants does not push the last fault out.
const KEPT: usize = 16;

#[derive(Default)]
pub(crate) struct Journal {
    /// Faults, expiries and losses.
    troubles: VecDeque<Entry>,
    /// Grants and releases.
    grants: VecDeque<Entry>,
    entries: u64,
    names: HashMap<ClientId, String>,
    /// When the run ended.
    closed: Option<Duration>,
}

/// Its number, its time and its text.
type Entry = (u64, Duration, String);

impl Journal {
    fn add(&mut self, at: Duration, is_trouble: bool, text: String) {
        let list = if is_trouble { &mut self.troubles } else { &mut self.grants };
        if self.closed.is_none() {
            self.entries += 1;
            list.push_back((self.entries, at, text));
            list.drain(..list.len().saturating_sub(KEPT));
        }
    }

    /// Takes no more entries, and returns its text.
    pub(super) fn close(&mut self, now: Duration) -> String {
        let mut entries = Vec::from_iter(self.troubles.iter().chain(&self.grants));
        entries.sort();
        let (mut text, mut next) = (String::new(), 1);
        for (number, at, what) in entries {
            let gap = if std::mem::replace(&mut next, number + 1) == *number { "" } else { "         ...\n" };
            let _ = writeln!(text, "{gap}{:10.3} s  {what}", at.as_secs_f64());
        }
        text + &format!("{:10.3} s  the run ended", self.closed.get_or_insert(now).as_secs_f64())
    }

    pub(super) fn name(&mut self, client: ClientId, name: String) {
        self.names.insert(client, name);
    }
}

/// Notes a fault, or what came of one, on the machine that this thread has entered.
pub(super) fn note_trouble(text: impl FnOnce() -> String) {
    let machine = Machine::entered();
    if machine.is_virtual {
        let (at, text) = (machine.now(), text());
        machine.journal.lock().add(at, true, text);
    }
}

/// Notes that a caller has got `hold`, or else why that has ended.
pub(crate) fn note_hold(hold: &Hold, end: Option<LossReason>) {
    let Clock::Virtual(clock) = hold.clock() else { return };
    let Some(machine) = clock.machine() else { return };
    let (at, path, token) = (machine.now(), hold.path(), hold.token());
    let mut journal = machine.journal.lock();
    let who = journal.names.get(&hold.client()).map_or("a locker", String::as_str);
    let text = match end {
        None => format!("{who} got {path:?}, with token {token}"),
        Some(LossReason::Released) => format!("{who} released {path:?}"),
        Some(reason) => format!("{who} lost {path:?}: {reason}"),
    };
    journal.add(at, end.is_some_and(|reason| reason != LossReason::Released), text);
}
