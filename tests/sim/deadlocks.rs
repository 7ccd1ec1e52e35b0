//! Who is told of a deadlock and how soon, and who must not be.

use std::time::Duration;

use zklock::sim::rig::{Client, Scene, Task, play};
use zklock::{Error, Guard, Locker, Owner, Permissions};

use crate::run::run;

type Waiter = Task<Result<Guard, Error>>;

/// An owner in a process of its own.
struct Caller(Client, Owner);

impl Caller {
    async fn new(scene: &Scene, name: &str) -> Self {
        Self(scene.client_with(Locker::builder().identity(name).detect_deadlocks(true)).await, Owner::new())
    }

    /// `how` is a mutex's path, or `r` or `w` and then a read/write lock's.
    fn take(&self, how: &'static str, limit: Duration) -> impl Future<Output = Result<Guard, Error>> + use<> {
        let (locker, owner) = (self.0.clone(), self.1.clone());
        async move {
            match how.split_at(1) {
                ("r", path) => locker.rwlock(path)?.read().lock_timeout(&owner, limit).await,
                ("w", path) => locker.rwlock(path)?.write().lock_timeout(&owner, limit).await,
                _ => locker.reentrant_mutex(how)?.lock_timeout(&owner, limit).await,
            }
        }
    }

    async fn holds(&self, how: &'static str) -> Guard {
        self.take(how, Duration::MAX).await.unwrap()
    }

    /// This takes a second.
    async fn waits(&self, scene: &Scene, how: &'static str) -> Waiter {
        scene.start(self.take(how, Duration::MAX)).await
    }
}

async fn callers<const N: usize>(scene: &Scene) -> [Caller; N] {
    let mut callers = Vec::new();
    for index in 0..N {
        callers.push(Caller::new(scene, &index.to_string()).await);
    }
    callers.try_into().ok().unwrap()
}

/// Each lock of the cycle with its holder, within three seconds of when the victim began to wait.
async fn told(scene: &Scene, victim: Waiter) -> String {
    scene.wait(2).await;
    assert!(!victim.waits());
    let Err(Error::Deadlock { cycle, .. }) = victim.output().await else { panic!("no deadlock") };
    Vec::from_iter(cycle.iter().map(|held| format!("{}:{}", held.path, held.holder))).join(" ")
}

#[test]
fn only_the_last_to_wait_is_told_and_the_others_go_on_once_it_releases() {
    play(async |scene| {
        let [a, b, c, bystander] = callers(scene).await;
        let held = [a.holds("/a").await, b.holds("/b").await, bystander.holds("/d").await];
        let last = c.holds("/c").await;
        let (first, second) = (a.waits(scene, "/b").await, b.waits(scene, "/c").await);
        let behind = bystander.waits(scene, "/a").await;
        scene.wait(60).await;
        assert_eq!(told(scene, c.waits(scene, "/a").await).await, "/a:0 /b:1 /c:2");
        scene.wait(60).await;
        assert!(first.waits() && second.waits() && behind.waits());
        drop(last);
        second.output().await.map(drop).unwrap();
        drop(held);
        assert!(first.output().await.is_ok() && behind.output().await.is_ok());
        scene.settle().await;
        assert_eq!(scene.queue("/zklock/waits"), [""; 0]);
    });
}

#[test]
fn a_reader_is_in_a_cycle_with_an_earlier_reader_behind_a_writer_that_has_no_deadline() {
    play(async |scene| {
        let [a, b, writer] = callers(scene).await;
        let _held = (a.holds("r/x").await, b.holds("/b").await);
        let (first, patient) = (a.waits(scene, "/b").await, writer.waits(scene, "w/x").await);
        assert_eq!(told(scene, b.waits(scene, "r/x").await).await, "/x:0 /b:1");
        assert!(first.waits() && patient.waits());
    });
}

#[test]
fn a_reader_does_not_wait_for_an_earlier_reader_behind_a_writer_that_will_give_up() {
    play(async |scene| {
        let [a, b, writer] = callers(scene).await;
        let _held = (a.holds("r/x").await, b.holds("/b").await);
        let first = a.waits(scene, "/b").await;
        let timed = scene.start(writer.take("w/x", Duration::from_secs(30))).await;
        drop(b.waits(scene, "r/x").await.output().await.unwrap());
        assert!(matches!(timed.output().await, Err(Error::Busy { .. })) && first.waits());
    });
}

#[test]
fn a_victim_is_told_only_once_the_others_have_confirmed_the_cycle() {
    play(async |scene| {
        let [a, b] = callers(scene).await;
        let _held = (a.holds("/a").await, b.holds("/b").await);
        let first = a.waits(scene, "/b").await;
        scene.wait(2).await;
        a.0.cut(true);
        let victim = b.waits(scene, "/a").await;
        scene.wait(3).await;
        assert!(victim.waits() && scene.queue("/zklock/waits").len() == 2);
        a.0.cut(false);
        assert!(matches!(victim.output().await, Err(Error::Deadlock { .. })) && first.waits());
    });
}

#[test]
fn a_member_with_a_deadline_ends_the_cycle_by_itself() {
    play(async |scene| {
        let [a, b] = callers(scene).await;
        let (held, _other) = (a.holds("/a").await, b.holds("/b").await);
        let (timed, patient) = (scene.start(a.take("/b", Duration::from_secs(60))).await, b.waits(scene, "/a").await);
        assert!(matches!(timed.output().await, Err(Error::Busy { .. })));
        drop(held);
        patient.output().await.map(drop).unwrap();
    });
}

#[test]
fn the_note_of_a_caller_that_gave_up_or_died_while_cut_off_alarms_nobody() {
    play(async |scene| {
        let [a, b] = callers(scene).await;
        for outage in [6, 60] {
            let held = (a.holds("/a").await, b.holds("/b").await);
            let first = a.waits(scene, "/b").await;
            scene.wait(2).await;
            a.0.cut(true);
            drop((first, held.0));
            let second = b.waits(scene, "/a").await;
            scene.wait(4).await;
            assert!(second.waits() && scene.queue("/zklock/waits").len() == 2);
            scene.wait(outage - 5).await;
            a.0.cut(false);
            second.output().await.map(drop).unwrap();
        }
    });
}

#[test]
fn a_note_comes_back_after_a_lost_reply_and_after_an_operator_has_deleted_it_or_its_waiting_node() {
    play(async |scene| {
        let [a, b] = callers(scene).await;
        let _held = (a.holds("/a").await, b.holds("/b").await);
        let first = a.waits(scene, "/b").await;
        scene.wait(2).await;
        for parent in ["/zklock/waits", "/b"] {
            scene.delete(&[scene.queue(parent).last().unwrap()]);
            a.0.lose_next_reply();
            scene.wait(5).await;
            assert_eq!(told(scene, b.waits(scene, "/a").await).await, "/a:0 /b:1");
            scene.settle().await;
        }
        assert!(first.waits());
    });
}

#[test]
fn a_note_that_could_not_be_read_at_first_counts_once_it_can() {
    play(async |scene| {
        let [a, b] = callers(scene).await;
        let _held = (a.holds("/a").await, b.holds("/b").await);
        let _first = a.waits(scene, "/b").await;
        scene.wait(2).await;
        let note = scene.queue("/zklock/waits").remove(0);
        scene.allow(&note, Permissions::WRITE);
        let second = b.waits(scene, "/a").await;
        scene.wait(30).await;
        assert!(second.waits());
        scene.allow(&note, Permissions::ALL);
        assert!(matches!(second.output().await, Err(Error::Deadlock { .. })));
    });
}

#[test]
fn a_lock_that_the_owner_gets_during_its_wait_counts() {
    play(async |scene| {
        let [a, b] = callers(scene).await;
        let _other = b.holds("/b").await;
        let first = a.waits(scene, "/b").await;
        scene.wait(5).await;
        let _late = a.holds("/a").await;
        assert_eq!(told(scene, b.waits(scene, "/a").await).await, "/a:0 /b:1");
        assert!(first.waits());
    });
}

#[test]
fn on_slow_disks_it_only_takes_longer() {
    play(async |scene| {
        let [a, b] = callers(scene).await;
        let held = (a.holds("/a").await, b.holds("/b").await);
        scene.slow_disks(Duration::from_millis(1500));
        let first = a.waits(scene, "/b").await;
        scene.wait(4).await;
        assert!(matches!(b.waits(scene, "/a").await.output().await, Err(Error::Deadlock { .. })));
        assert!(first.waits() && held.0.check().is_ok() && held.1.check().is_ok());
    });
}

#[test]
fn without_any_one_right_on_the_notes_parent_nobody_but_the_victim_fails() {
    use Permissions as P;
    play(async |scene| {
        let [a, b] = callers(scene).await;
        a.0.create("/zklock/waits", "").await.unwrap();
        let _held = (a.holds("/a").await, b.holds("/b").await);
        for (rights, detects) in
            [(P::READ | P::DELETE, false), (P::CREATE | P::DELETE, false), (P::READ | P::CREATE, true)]
        {
            scene.allow("/zklock/waits", rights);
            let (first, second) = (a.waits(scene, "/b").await, b.waits(scene, "/a").await);
            scene.wait(60).await;
            assert_eq!((first.waits(), second.waits()), (true, !detects));
        }
        scene.allow("/zklock/waits", P::ALL);
        scene.wait(60).await;
        assert_eq!(scene.queue("/zklock/waits"), [""; 0]);
    });
}

#[test]
fn random_runs_do_meet_deadlocks() {
    assert!((3..40).any(|seed| run(seed, false).deadlocks > 0));
}
