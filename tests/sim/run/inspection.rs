//! Long after the last fault, every holder holds and every waiter waits. What the lockers say must then be what the servers have.

use std::collections::BTreeMap;

use zklock::sim::machine::{sleep, trace};
use zklock::sim::model::{self, split};
use zklock::sim::rig::{is_waiting, timeout};
use zklock::{Error, Hold, LockerState, Participant, ParticipantKind};

use super::fairness::group;
use super::judge::CHROOT;
use super::{Fault, Run};
use crate::history::{Lock, PERMITS};

impl Run {
    pub(super) async fn freeze_and_inspect(&self) {
        trace!("FROZEN");
        self.frozen.set(true);
        sleep(self.plan.timeout * 8).await;
        self.check_nothing_spins().await;
        self.judge.check_holders_were_told();
        assert!(self.clients.iter().all(|client| client.locker.state() == LockerState::Connected));
        self.disagreement().into_iter().for_each(|flaw| self.judge.flaw(flaw));

        self.inspecting.set(true);
        let locker = &self.clients[fastrand::usize(..self.clients.len())].locker;
        let (survey, held) = (locker.survey("/locks").await.expect("all is healed"), self.judge.holds());
        self.attempts.update(|attempts| attempts + 10 + held.len());
        for &lock in Lock::ALL {
            let queue = survey.locks.get(&lock.path()).map_or(&[][..], Vec::as_slice);
            self.check_participants(lock, queue);
            if !queue.is_empty() && held.iter().all(|(other, _)| group(*other) != group(lock)) {
                self.judge.flaw(format!("nobody holds {lock:?}, for which {queue:?} wait"));
            }
            for hold in held.iter().filter(|(other, _)| *other == lock).flat_map(|(_, hold)| hold) {
                self.check_holder(lock, hold, queue).await;
            }
        }
        self.inspecting.set(false);
        self.frozen.set(false);
        self.thawed.notify_waiters();
    }

    /// Next to nothing but heartbeats may be sent. A sweep of idle locker nodes can fill one timeout, but not three.
    async fn check_nothing_spins(&self) {
        let mut counts = Vec::new();
        for _ in 0..3 {
            let before = self.requests();
            sleep(self.plan.timeout).await;
            // On a fast clock, a session sends up to 16 heartbeats, and lists its nodes up to three times.
            let sessions = model::with(|model| model.servers[0].tree.sessions.len());
            let sent = self.requests() - before;
            if sent <= sessions * 20 {
                return;
            }
            counts.push(format!("{sessions} idle sessions sent {sent} requests in one timeout"));
        }
        self.judge.flaw(counts.join(", then "));
    }

    fn check_participants(&self, lock: Lock, queue: &[Participant]) {
        let (root, full) =
            (format!("{CHROOT}{}/", lock.path()), |one: &Participant| CHROOT.to_owned() + &one.node_path);
        let agrees = model::with(|model| {
            let tree = &model.servers[0].tree;
            let mut nodes = BTreeMap::from_iter(tree.ephemerals().filter(|(path, _)| path.starts_with(&root)));
            let is_true = |one: &Participant| {
                nodes.remove(&full(one)) == Some(one.session_id)
                    && tree.nodes[&full(one)].stat.czxid == one.token.get()
                    && !(one.holds && is_waiting(&full(one), tree))
            };
            // Whoever has a semaphore's turnstile is shown by its permits.
            queue.iter().all(is_true) && nodes.len() <= usize::from(lock == Lock::Semaphore && !queue.is_empty())
        });
        if !agrees || queue.iter().filter(|one| one.holds && one.kind == ParticipantKind::Permit).count() > PERMITS {
            self.judge.flaw(format!("the participants of {lock:?} are not {queue:?}"));
        }
    }

    /// It shows as a holder, hears of rivals and revocations, and keeps every recipe out.
    async fn check_holder(&self, lock: Lock, hold: &Hold, queue: &[Participant]) {
        let (path, locker) = (lock.path(), &self.clients[0].locker);
        if hold.check().is_err() || hold.path() != path || split(hold.node_path()).0.len() < path.len() {
            return;
        }
        let own = queue.iter().find(|one| one.node_path == hold.node_path() && one.holds);
        let own = own.unwrap_or_else(|| panic!("{hold:?} is no holder among {queue:?}"));
        // A node that may not be read hides its revocation.
        if own.identity == "__REVOKE__" && !hold.is_revoked() && !self.plan.has(Fault::ChangeAcl) {
            self.judge.flaw(format!("{hold:?} was never told of its revocation"));
        }
        if queue.iter().any(|one| !one.holds) && timeout(self.plan.timeout, hold.contended()).await.is_none() {
            self.judge.flaw(format!("{hold:?} was never told of its rivals"));
        }
        let limit = self.plan.timeout / 4 * fastrand::u32(..2);
        let intruder = match fastrand::bool() || lock == Lock::Semaphore {
            true => locker.mutex(&path).expect("valid").lock_timeout(limit).await,
            false => locker.semaphore(&path, 1).expect("valid").lock_timeout(limit).await,
        };
        if !matches!(intruder, Err(Error::Busy { .. } | Error::WrongRecipe { .. } | Error::SequenceExhausted { .. })) {
            self.judge.flaw(format!("a call beside {hold:?} gave {intruder:?}"));
        }
    }
}
