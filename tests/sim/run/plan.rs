//! What one run is made of. Each draws its own, so that no one mix hides a flaw.

use std::time::Duration;

use zklock::sim::faults::some_of;
pub(super) use zklock::sim::faults::{part, pick};
use zklock::sim::model::Settings;

use super::faults::Fault;
use super::work::Work;

#[derive(Debug, Clone, Default)]
pub(super) struct Plan {
    pub(super) ensemble: Settings,
    /// T.
    pub(super) timeout: Duration,
    /// Each client's clock, in seconds per true second. The last client is idle: it has no tasks.
    pub(super) rates: Vec<f64>,
    /// The longest that a task waits for a core.
    pub(super) lag: Duration,
    /// Each client's tasks.
    pub(super) work: Vec<Vec<Work>>,
    /// How many more tasks keep presences, observe, and write ordinary nodes.
    pub(super) service_tasks: usize,
    /// How many more tasks take locks inside each other, and whether they all keep one order.
    pub(super) nesting_tasks: usize,
    pub(super) nests_in_order: bool,
    /// The longest pause between a task's attempts.
    pub(super) think: Duration,
    /// How many of 16 attempts are tries, timed or cancelled.
    pub(super) impatience: u8,
    pub(super) containers: bool,
    pub(super) kazoo: bool,
    /// Whether lockers have credentials, so that their nodes inherit ACLs.
    pub(super) inherits: bool,
    /// Whether the only faults are slowness or outages within the documented limits, which must cost no lock.
    pub(super) gentle: bool,
    pub(super) kinds: Vec<Fault>,
    pub(super) faults: usize,
    /// The faults begin within this time.
    pub(super) length: Duration,
}

impl Plan {
    pub(super) fn draw() -> Self {
        let timeout = Duration::from_secs(pick(&[2, 4, 10, 20, 20, 40]));
        let tick = timeout / pick(&[2, 2, 3, 6, 10, 20]);
        let mut ensemble = Settings {
            members: pick(&[1, 3, 3, 3, 5]),
            tick,
            sync_limit: pick(&[tick * 5, (timeout * 2).max(tick * 5)]),
            latency: timeout / pick(&[400, 4000, 40_000]),
            handshake_trips: pick(&[0, 1, 1, 3]),
            guarded_exists: fastrand::bool(),
            guarded_events: true,
            reaps_containers: true,
        };
        let (gentle, clients) = (fastrand::u8(..5) == 0, fastrand::usize(2..6));
        // Gentle faults of two kinds would together pass the documented limits.
        let kinds = if gentle { vec![pick(&Fault::GENTLE)] } else { some_of(&Fault::all()) };
        // docs/security.md says what happens to a watch whose node becomes unreadable.
        ensemble.guarded_events = !kinds.contains(&Fault::ChangeAcl);
        let (kazoo, mut recipes) = (fastrand::u8(..8) == 0, some_of(Work::ALL));
        // Curator grants twice once the counter runs out, and does not wait for kazoo's names.
        if kazoo || kinds.contains(&Fault::ExhaustCounter) || kinds.contains(&Fault::ExhaustCounters) {
            recipes.retain(|work| *work != Work::Curator);
            recipes.push(Work::Mutex);
        }
        let faults = fastrand::usize(10..60);
        // The lease allows for a clock that runs at 7/8 of the leader's rate.
        let rate = |_| if gentle { 1.0 } else { pick(&[1.0, 1.0, 0.875, 0.95, 1.125]) };
        Self {
            ensemble,
            timeout,
            rates: (0..=clients).map(rate).collect(),
            lag: timeout / pick(&[2000, 200_000]) * pick(&[0, 1]),
            work: (0..clients).map(|_| (0..fastrand::usize(1..8)).map(|_| pick(&recipes)).collect()).collect(),
            service_tasks: pick(&[0, 0, 8, 24]),
            nesting_tasks: pick(&[0, 0, 4, 10]),
            nests_in_order: fastrand::u8(..4) == 0,
            think: timeout / pick(&[1, 4, 16]),
            impatience: pick(&[0, 3, 12]),
            containers: fastrand::u8(..4) == 0,
            kazoo,
            // The model has no ACL for a locker's own identity, which it would add to a restricted one.
            inherits: !kinds.contains(&Fault::ChangeAcl) && fastrand::u8(..3) == 0,
            gentle,
            kinds,
            faults,
            length: part(timeout, 0.15, 0.9) * faults as u32,
        }
    }

    pub(super) fn is_only_slow(&self) -> bool {
        self.gentle && matches!(self.kinds[..], [Fault::Common(_)])
    }

    pub(super) fn has(&self, kind: Fault) -> bool {
        self.kinds.contains(&kind)
    }
}
