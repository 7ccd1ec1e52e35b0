//! Judges a history. It knows nothing of how the locks work.
//!
//! Each [rewind](History::rewinds) begins an *era*, and the first era is number 0. A hold is judged only against holds
//! of its own era.
//!
//! - **Exclusion.** No conflicting holds overlap, and no more than two permits. A hold lasts from its grant to its last
//!   passing `check()` on the host's clock, or to the end that its lease had promised if that ran out.
//! - **Tokens.** Each is higher than that of every earlier conflicting hold. Turns on one cached node may be equal.
//! - **Order.** The same goes for a controller's epochs, and for sequence numbers under one locker node. A client reads
//!   that node's `czxid` after each hold, and a hold for which it gets no answer is left out. No node with an
//!   overflowed number is granted.
//! - **No lost update.** Each acknowledged write saw the ones before it, and is in the final value.
//! - **No stale write.** A register's value grows in step with its version, and no more writes landed than were
//!   acknowledged or unknown.
//! - **No leak.** With the tasks ended and the sessions open, no server has an ephemeral node or a watch.
//!
//! Closing a session from outside deletes a holder's node without warning. So from that moment, that session's holds
//! are exempt from the first three properties, but not from those on writes.
//!
//! The campaign notes when a rewind killed the servers, and when they served again, which it takes to be at least a
//! session timeout later. A hold that was granted before the kill is of the old era however long it lasts, since its
//! node was removed from outside. One that was granted between the two times, or is a later turn on a cached node of
//! before, must fit into one of the eras that it may be of.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::history::{Generation, History, Lock, PERMITS, Reading, Tenure, Time, Write};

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
    for lock in Lock::judged() {
        let mut tenures: Vec<_> = history.tenures.iter().filter(|tenure| tenure.lock == lock).collect();
        tenures.sort_by_key(|tenure| tenure.granted);
        let mut dated = date(history, &tenures);
        (0..=history.rewinds.len()).for_each(|era| verdict.register(history, lock, era, &dated));
        dated.retain(|hold| hold.tenure.valid_until.is_some() && !evicted(history, hold.tenure));
        verdict.grants(history, &dated);
        verdict.hand_overs += dated.windows(2).filter(|pair| pair[0].tenure.client != pair[1].tenure.client).count();
    }
    if let (nodes @ 1.., watches) | (nodes, watches @ 1..) = history.left {
        verdict.flaws.push((Flaw::Leak, format!("{nodes} ephemeral nodes and {watches} watches are left")));
    }
    verdict.flaws.extend(history.stalls.iter().map(|what| (Flaw::Stall, what.clone())));
    verdict.flaws.extend(history.panics.iter().map(|what| (Flaw::Panic, what.clone())));
    verdict
}

/// A hold, placed among the eras.
struct Dated<'a> {
    tenure: &'a Tenure,
    /// The eras in which its node may have been granted.
    granted_in: RangeInclusive<usize>,
    /// The eras in which it may have read or written its register.
    active_in: RangeInclusive<usize>,
}

/// Takes the holds of one lock, in the order of their grants.
fn date<'a>(history: &History, tenures: &[&'a Tenure]) -> Vec<Dated<'a>> {
    let earliest_era = |time| history.rewinds.iter().filter(|rewind| rewind.to < time).count();
    let latest_era = |time| history.rewinds.iter().filter(|rewind| rewind.from <= time).count();
    // A turn on a cached node asks no server, so it may rest on a grant as old as the node's first turn.
    let mut first_turns = BTreeMap::new();
    let place = |&tenure: &&'a Tenure| {
        let since = match tenure.cached {
            true => *first_turns.entry((tenure.client, tenure.token)).or_insert(tenure.granted),
            false => tenure.granted,
        };
        let first = earliest_era(since);
        Dated { tenure, granted_in: first..=latest_era(tenure.granted), active_in: first..=latest_era(end(tenure)) }
    };
    tenures.iter().map(place).collect()
}

/// When the hold was released. One that never was goes on for ever.
fn end(tenure: &Tenure) -> Time {
    if tenure.released < tenure.granted { Time::MAX } else { tenure.released }
}

fn may_have_written(tenure: &Tenure) -> bool {
    matches!(tenure.write, Some(Write::Acknowledged | Write::Unknown))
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

    /// Judges the holds of each era together. A hold whose era is in doubt must fit into one that it may be of.
    fn grants(&mut self, history: &History, holds: &[Dated]) {
        let of_era = |era: usize, guest: Option<usize>| -> Vec<&Tenure> {
            let belongs = |(index, hold): &(usize, &Dated)| hold.granted_in == (era..=era) || Some(*index) == guest;
            holds.iter().enumerate().filter(belongs).map(|(_, hold)| hold.tenure).collect()
        };
        let mut flaws_by_era = Vec::new();
        for era in 0..=history.rewinds.len() {
            let tenures = of_era(era, None);
            let flaws = Self::flaws_among(&tenures);
            flaws_by_era.push(flaws.len());
            self.flaws.extend(flaws);
            self.margins(history, &tenures);
        }
        for (index, hold) in holds.iter().enumerate().filter(|(_, hold)| hold.granted_in.clone().count() > 1) {
            // In an era that has flaws of its own, it would be unclear which of them this hold adds.
            let misfit = |era: usize| {
                let flaws = (flaws_by_era[era] == 0).then(|| Self::flaws_among(&of_era(era, Some(index))))?;
                flaws.into_iter().next()
            };
            if let Some(misfits) = hold.granted_in.clone().rev().map(misfit).collect::<Option<Vec<_>>>() {
                self.flaws.push((misfits[0].0, format!("{:?} fits no era: {misfits:?}", hold.tenure)));
            }
        }
    }

    fn flaws_among(tenures: &[&Tenure]) -> Vec<(Flaw, String)> {
        let mut verdict = Self::default();
        verdict.exclusion(tenures);
        verdict.order(Flaw::TokenOrder, tenures, |tenure| tenure.token);
        let mut generations = BTreeMap::<_, Vec<_>>::new();
        for &tenure in tenures.iter().filter(|tenure| tenure.generation != Generation::Unknown) {
            generations.entry(tenure.generation).or_default().push(tenure);
        }
        generations.values().for_each(|tenures| verdict.order(Flaw::QueueOrder, tenures, |tenure| tenure.place));
        verdict.flaws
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

    fn register(&mut self, history: &History, lock: Lock, era: usize, holds: &[Dated]) {
        let find = |registers: &[(Lock, Reading)]| registers.iter().find(|(of, _)| *of == lock).map(|found| found.1);
        let first = history.rewinds[..era].last().and_then(|rewind| find(&rewind.registers)).unwrap_or_default();
        let last = find(&history.registers).filter(|_| era == history.rewinds.len());
        let active = || holds.iter().filter(|hold| hold.active_in.contains(&era));
        let own = || active().filter(|hold| hold.active_in == (era..=era)).map(|hold| hold.tenure);

        // A hold of an earlier era passes its fence if its node is in the copy, and then writes what it read before
        // the rewind. That moves the value away from the version, by a gap that must stay once such holds have ended.
        let intruders = active().filter(|hold| *hold.active_in.start() < era && may_have_written(hold.tenure));
        let disturbed_until = intruders.map(|hold| end(hold.tenure)).max();
        let undisturbed = own().filter(|tenure| Some(tenure.granted) > disturbed_until);
        let start = disturbed_until.is_none().then_some(first);
        let mut readings = start.into_iter().chain(undisturbed.filter_map(|tenure| tenure.read)).chain(last);
        let gap = |reading: &Reading| i64::from(reading.value) - i64::from(reading.version);
        if let Some(sound) = readings.next()
            && let Some(reading) = readings.find(|reading| gap(reading) != gap(&sound))
        {
            self.flaws.push((Flaw::StrayWrite, format!("the register of {lock:?} showed {reading:?} after {sound:?}")));
        }

        let version = |tenure: &Tenure| tenure.read.map(|reading| reading.version);
        if let Some(stale) = own().find(|tenure| version(tenure).is_some_and(|version| version < first.version)) {
            self.flaws.push((Flaw::LostUpdate, format!("{stale:?} did not see that its era began at {first:?}")));
        }
        let mut acknowledged: Vec<_> = own().filter(|tenure| tenure.write == Some(Write::Acknowledged)).collect();
        acknowledged.sort_by_key(|tenure| tenure.token);
        for pair in acknowledged.windows(2).filter(|pair| version(pair[0]) >= version(pair[1])) {
            self.flaws.push((Flaw::LostUpdate, format!("{:?} did not see the write of {:?}", pair[1], pair[0])));
        }

        // Nobody reads the registers just before a rewind, so the highest reading has to stand in for the last.
        let highest = || own().filter_map(|tenure| tenure.read).max_by_key(|reading| reading.version);
        let Some(top) = last.or_else(|| highest().filter(|_| era < history.rewinds.len())) else { return };
        let (least, most) = (acknowledged.len(), active().filter(|hold| may_have_written(hold.tenure)).count());
        let landed = usize::try_from(top.version - first.version).unwrap_or(0);
        let missing = landed < least || acknowledged.last().is_some_and(|tenure| version(tenure) >= Some(top.version));
        let tally = format!("{lock:?} went from {first:?} to {top:?} with {least} to {most} writes");
        if last.is_some() && missing {
            self.flaws.push((Flaw::LostUpdate, tally));
        } else if landed > most {
            self.flaws.push((Flaw::StrayWrite, tally));
        }
    }

    /// Measures successors that came by expiry. A group releases a lost shard itself, so its successors need none.
    fn margins(&mut self, history: &History, tenures: &[&Tenure]) {
        for (index, tenure) in tenures.iter().enumerate().filter(|(_, held)| !matches!(held.lock, Lock::InGroup(_))) {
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
    use super::super::history::Rewind;
    use super::*;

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
        assert_flaws(&[Flaw::StrayWrite], |h| h.tenures[1].read = Some(Reading { value: 0, version: 1 }));
        assert_flaws(&[Flaw::Leak], |h| h.left = (0, 1));
        assert_flaws(&[Flaw::Stall], |h| h.stalls.push("a grant".into()));
        assert_flaws(&[Flaw::Panic], |h| h.panics.push("a lost hold passed a check".into()));
    }

    #[test]
    fn places_compare_only_within_one_generation_of_the_locker_node() {
        use Generation::*;
        for (generations, flaws) in [
            ([First, Later(5), Later(6)], &[][..]),
            ([First, Unknown, Unknown], &[]),
            ([First, Later(5), Later(5)], &[Flaw::QueueOrder]),
            ([First, Unknown, First], &[Flaw::QueueOrder]),
        ] {
            assert_flaws(flaws, |history| {
                for (tenure, generation) in history.tenures.iter_mut().zip(generations) {
                    (tenure.generation, tenure.place) = (generation, 0);
                }
            });
        }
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

    /// Holds 0 to 2 are those of [`sound`]. History goes back to just after hold 0, and holds 3 to 5 repeat the
    /// tokens and places of the first three.
    fn rewound() -> History {
        let mut history = sound();
        for mut tenure in sound().tenures {
            let value = tenure.read.unwrap().value + 1;
            (tenure.granted, tenure.read) = (tenure.granted + at(1000), Some(Reading { value, version: value }));
            tenure.valid_until = Some(tenure.granted + at(50));
            history.tenures.push(tenure);
        }
        history.tenures.iter_mut().for_each(|tenure| tenure.released = tenure.granted + at(60));
        let registers = vec![(Lock::Mutex, Reading { value: 1, version: 1 })];
        history.rewinds.push(Rewind { from: at(500), to: at(900), registers });
        history.registers[0].1 = Reading { value: 4, version: 4 };
        history
    }

    #[track_caller]
    fn assert_flaws_around_a_rewind(expected: &[Flaw], spoil: impl FnOnce(&mut History)) {
        assert_flaws(expected, |history| {
            *history = rewound();
            spoil(history);
        });
    }

    /// A hold that leaves the register alone.
    fn plain(token: i64, granted: u64, until: u64) -> Tenure {
        let (granted, released) = (at(granted), at(until));
        Tenure { client: 7, token, place: token, granted, valid_until: Some(released), released, ..Tenure::default() }
    }

    #[test]
    fn the_checks_start_anew_at_a_rewind() {
        assert!(check(&rewound()).flaws.is_empty());
        let unexplained = check(&History { rewinds: Vec::new(), ..rewound() });
        assert!([Flaw::TokenOrder, Flaw::QueueOrder, Flaw::LostUpdate].iter().all(|flaw| unexplained.has(*flaw)));
    }

    #[test]
    fn flaws_are_found_on_either_side_of_a_rewind() {
        for first in [0, 3] {
            type Spoil = fn(&mut [Tenure]);
            let spoils: [(Flaw, Spoil); 5] = [
                (Flaw::Overlap, |holds| holds[0].valid_until = Some(holds[1].granted)),
                (Flaw::TokenOrder, |holds| holds[2].token = 1),
                (Flaw::QueueOrder, |holds| holds[1].place = 7),
                (Flaw::LostUpdate, |holds| holds[2].read = holds[1].read),
                (Flaw::StrayWrite, |holds| holds[1].read.as_mut().unwrap().value += 1),
            ];
            for (flaw, spoil) in spoils {
                assert_flaws_around_a_rewind(&[flaw], |h| spoil(&mut h.tenures[first..]));
            }
            assert_flaws_around_a_rewind(&[Flaw::StrayWrite], |h| {
                h.tenures[first..first + 2].iter_mut().for_each(|tenure| tenure.write = Some(Write::Refused));
            });
        }
        assert_flaws_around_a_rewind(&[Flaw::LostUpdate], |h| h.registers[0].1 = Reading { value: 3, version: 3 });
        assert_flaws_around_a_rewind(&[Flaw::LostUpdate], |h| h.tenures[3].read = Some(Reading::default()));
        assert_flaws_around_a_rewind(&[Flaw::Leak], |h| h.left = (1, 0));
    }

    #[test]
    fn a_hold_of_the_old_history_is_excused_only_against_the_new() {
        assert_flaws_around_a_rewind(&[], |h| h.tenures.push(plain(3, 400, 1150)));
        assert_flaws_around_a_rewind(&[Flaw::Overlap], |h| {
            h.tenures.extend([plain(3, 400, 1150), plain(4, 450, 1150)])
        });
        assert_flaws_around_a_rewind(&[Flaw::Overlap], |h| h.tenures.push(plain(-1, 901, 1050)));
    }

    #[test]
    fn a_hold_granted_during_a_rewind_must_fit_one_side() {
        assert_flaws_around_a_rewind(&[], |h| h.tenures.push(plain(3, 900, 1150)));
        assert_flaws_around_a_rewind(&[], |h| h.tenures.extend([plain(3, 400, 800), plain(-1, 600, 700)]));
        assert_flaws_around_a_rewind(&[Flaw::Overlap], |h| h.tenures.extend([plain(3, 400, 800), plain(4, 600, 1050)]));
        assert_flaws_around_a_rewind(&[Flaw::TokenOrder], |h| h.tenures.push(plain(1, 600, 700)));
    }

    #[test]
    fn a_turn_on_a_cached_node_may_be_as_old_as_its_first() {
        let turn = |granted| Tenure { cached: true, ..plain(3, granted, granted + 10) };
        assert_flaws_around_a_rewind(&[], |h| h.tenures.extend([turn(400), turn(1210)]));
        assert_flaws_around_a_rewind(&[Flaw::Overlap], |h| h.tenures.push(turn(1210)));
    }

    #[test]
    fn a_write_that_crosses_a_rewind_may_move_the_value_once() {
        // It read 3 on the old history, and its 4 lands on version 1 of the new.
        let crossing = |write| {
            move |h: &mut History| {
                let read = Some(Reading { value: 3, version: 3 });
                h.tenures.push(Tenure { read, write: Some(write), ..plain(3, 400, 950) });
                let readings = h.tenures[3..6].iter_mut().flat_map(|tenure| &mut tenure.read);
                for reading in readings.chain([&mut h.registers[0].1]) {
                    *reading = Reading { value: reading.value + 3, version: reading.version + 1 };
                }
            }
        };
        assert_flaws_around_a_rewind(&[], crossing(Write::Acknowledged));
        assert_flaws_around_a_rewind(&[], crossing(Write::Unknown));
        assert_flaws_around_a_rewind(&[Flaw::StrayWrite, Flaw::StrayWrite], crossing(Write::Refused));
        assert_flaws_around_a_rewind(&[Flaw::StrayWrite], |h| {
            crossing(Write::Unknown)(h);
            h.registers[0].1.value -= 1;
        });
    }
}
