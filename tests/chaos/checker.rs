//! Judges a history. It knows nothing of how the locks work.

use std::time::Duration;

use crate::history::{History, Lock, PERMITS, Tenure, Write};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flaw {
    Overlap,
    TokenOrder,
    QueueOrder,
    LostUpdate,
    /// A write landed that was refused, or that rests on a stale read.
    StrayWrite,
    Leak,
    Stall,
    Panic,
}

#[derive(Debug, Default)]
pub(crate) struct Verdict {
    pub(crate) flaws: Vec<(Flaw, String)>,
    /// For each holder that lost its lock without releasing it: from the end of its lease to the next grant.
    pub(crate) lease_margins: Vec<Duration>,
    /// The same from the moment that it saw the loss, unless its process was stopped.
    pub(crate) told_margins: Vec<Duration>,
    /// How often a lock went from one process to another.
    pub(crate) hand_overs: usize,
}

pub(crate) fn check(history: &History) -> Verdict {
    let mut verdict = Verdict::default();
    for &lock in Lock::ALL {
        let mut tenures: Vec<_> = history.tenures.iter().filter(|tenure| tenure.lock == lock).collect();
        tenures.sort_by_key(|tenure| tenure.granted);
        verdict.register(history, lock, &tenures);
        tenures.retain(|tenure| tenure.valid_until.is_some() && !evicted(history, tenure));
        verdict.exclusion(&tenures);
        verdict.order(Flaw::TokenOrder, &tenures, |tenure| tenure.token);
        verdict.order(Flaw::QueueOrder, &tenures, |tenure| tenure.place);
        verdict.margins(history, &tenures);
        verdict.hand_overs += tenures.windows(2).filter(|pair| pair[0].client != pair[1].client).count();
    }
    if let (nodes @ 1.., watches) | (nodes, watches @ 1..) = history.left {
        verdict.flaws.push((Flaw::Leak, format!("{nodes} ephemeral nodes and {watches} watches are left")));
    }
    verdict.flaws.extend(history.stalls.iter().map(|what| (Flaw::Stall, what.clone())));
    verdict.flaws.extend(history.panics.iter().map(|what| (Flaw::Panic, what.clone())));
    verdict
}

/// Closing a session from outside deletes a holder's node by hand. Only the fence covers that.
fn evicted(history: &History, tenure: &Tenure) -> bool {
    history.evictions.iter().any(|&(session, at)| tenure.session == Some(session) && tenure.valid_until >= Some(at))
}

fn conflict(a: &Tenure, b: &Tenure) -> bool {
    !(a.shared && b.shared)
}

impl Verdict {
    pub(crate) fn has(&self, flaw: Flaw) -> bool {
        self.flaws.iter().any(|(found, _)| *found == flaw)
    }

    fn exclusion(&mut self, tenures: &[&Tenure]) {
        let mut valid: Vec<&Tenure> = Vec::new();
        for tenure in tenures {
            valid.retain(|earlier| earlier.valid_until >= Some(tenure.granted));
            let crowded = tenure.lock == Lock::Semaphore && valid.len() >= PERMITS;
            if crowded || valid.iter().any(|earlier| conflict(earlier, tenure)) {
                self.flaws.push((Flaw::Overlap, format!("{tenure:?} began during {valid:?}")));
            }
            valid.push(tenure);
        }
    }

    /// Each hold's key must exceed that of every earlier hold that it conflicts with.
    fn order(&mut self, flaw: Flaw, tenures: &[&Tenure], key: fn(&Tenure) -> i64) {
        // The highest so far among exclusive holds, and among shared ones.
        let mut highest: [Option<&Tenure>; 2] = [None; 2];
        for &tenure in tenures {
            let same_node =
                |top: &Tenure| top.cached && tenure.cached && (top.client, top.token) == (tenure.client, tenure.token);
            let out_of_order = |top: &&&Tenure| conflict(top, tenure) && key(top) >= key(tenure) && !same_node(top);
            if let Some(earlier) = highest.iter().flatten().find(out_of_order) {
                self.flaws.push((flaw, format!("{tenure:?} came after {earlier:?}")));
            }
            let top = &mut highest[usize::from(tenure.shared)];
            *top = top.iter().copied().chain([tenure]).max_by_key(|tenure| key(tenure));
        }
    }

    fn register(&mut self, history: &History, lock: Lock, tenures: &[&Tenure]) {
        let last = history.registers.iter().find(|(of, _)| *of == lock).map(|(_, reading)| *reading);
        let mut readings = tenures.iter().filter_map(|tenure| tenure.read).chain(last);
        if let Some(reading) = readings.find(|reading| reading.value != reading.version) {
            self.flaws.push((Flaw::StrayWrite, format!("the register of {lock:?} showed {reading:?}")));
        }
        let with = |outcome| tenures.iter().filter(move |tenure| tenure.write == Some(outcome));
        let mut acknowledged: Vec<_> = with(Write::Acknowledged).collect();
        acknowledged.sort_by_key(|tenure| tenure.token);
        let value = |tenure: &Tenure| tenure.read.map(|reading| reading.value);
        for pair in acknowledged.windows(2).filter(|pair| value(pair[0]) >= value(pair[1])) {
            self.flaws.push((Flaw::LostUpdate, format!("{:?} did not see the write of {:?}", pair[1], pair[0])));
        }
        let Some(last) = last else { return };
        let (least, unknown) = (acknowledged.len(), with(Write::Unknown).count());
        let tally = format!("{lock:?} ended at {last:?} after {least} acknowledged and {unknown} unknown writes");
        if (last.value as usize) < least || acknowledged.last().is_some_and(|top| value(top) >= Some(last.value)) {
            self.flaws.push((Flaw::LostUpdate, tally));
        } else if last.version as usize > least + unknown {
            self.flaws.push((Flaw::StrayWrite, tally));
        }
    }

    fn margins(&mut self, history: &History, tenures: &[&Tenure]) {
        for (index, tenure) in tenures.iter().enumerate() {
            let (Some(told), Some(lease_end)) = (tenure.told, tenure.valid_until) else { continue };
            let next = tenures[index + 1..].iter().find(|next| conflict(tenure, next));
            let Some(next) = next.filter(|next| next.granted < tenure.released) else { continue };
            self.lease_margins.push(next.granted.saturating_sub(lease_end));
            let stopped = |&(client, from, to): &_| client == tenure.client && from <= told && to >= lease_end;
            if !history.pauses.iter().any(stopped) {
                self.told_margins.push(next.granted.saturating_sub(told));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::history::Reading;

    fn at(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    /// Three holders in turn, each of which increments the register.
    fn sound() -> History {
        let tenure = |n: i32| Tenure {
            session: Some(n.into()),
            token: n.into(),
            place: n.into(),
            granted: at(n as u64 * 100),
            valid_until: Some(at(n as u64 * 100 + 50)),
            read: Some(Reading { value: n, version: n }),
            write: Some(Write::Acknowledged),
            ..Tenure::default()
        };
        let registers = vec![(Lock::Mutex, Reading { value: 3, version: 3 })];
        History { tenures: (0..3).map(tenure).collect(), registers, ..History::default() }
    }

    #[track_caller]
    fn assert_flaws(expected: &[Flaw], spoil: impl FnOnce(&mut History)) {
        let mut history = sound();
        spoil(&mut history);
        assert_eq!(check(&history).flaws.iter().map(|(flaw, _)| *flaw).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn each_broken_property_is_named() {
        assert_flaws(&[], |_| {});
        assert_flaws(&[Flaw::Overlap], |h| h.tenures[0].valid_until = Some(at(101)));
        assert_flaws(&[Flaw::TokenOrder], |h| h.tenures[2].token = 1);
        assert_flaws(&[Flaw::QueueOrder], |h| h.tenures[1].place = 7);
        assert_flaws(&[Flaw::LostUpdate], |h| h.tenures[2].read = h.tenures[1].read);
        assert_flaws(&[Flaw::LostUpdate], |h| h.registers[0].1 = Reading { value: 2, version: 2 });
        assert_flaws(&[Flaw::StrayWrite], |h| h.tenures[2].write = Some(Write::Refused));
        assert_flaws(&[], |h| h.tenures[2].write = Some(Write::Unknown));
        assert_flaws(&[Flaw::StrayWrite], |h| h.tenures[1].read = Some(Reading { value: 1, version: 2 }));
        assert_flaws(&[Flaw::Leak], |h| h.left = (0, 1));
        assert_flaws(&[Flaw::Stall], |h| h.stalls.push("a grant".into()));
        assert_flaws(&[Flaw::Panic], |h| h.panics.push("a lost hold passed a check".into()));
    }

    #[test]
    fn shared_holds_overlap_only_each_other_and_within_the_limit() {
        for (lock, shared, flaws) in [
            (Lock::ReadWrite, [true, true, true], &[][..]),
            (Lock::ReadWrite, [true, true, false], &[Flaw::Overlap]),
            (Lock::Semaphore, [true, true, true], &[Flaw::Overlap]),
        ] {
            assert_flaws(flaws, |history| {
                history.registers.clear();
                for (tenure, shared) in history.tenures.iter_mut().zip(shared) {
                    (tenure.lock, tenure.shared, tenure.valid_until) = (lock, shared, Some(at(500)));
                }
            });
        }
    }

    #[test]
    fn an_eviction_excuses_only_its_own_session_and_only_from_then_on() {
        for (eviction, flaws) in
            [((0, at(60)), &[][..]), ((0, at(120)), &[Flaw::Overlap]), ((9, at(60)), &[Flaw::Overlap])]
        {
            assert_flaws(flaws, |history| {
                history.tenures[0].valid_until = Some(at(110));
                history.evictions.push(eviction);
            });
        }
    }
}
