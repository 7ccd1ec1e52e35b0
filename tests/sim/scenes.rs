//! Who must keep waiting, and the cases that random runs have found.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use zklock::sim::rig::{Client, Scene, Task, play};
use zklock::{Dialect, Error, Guard, Locker, Owner, Permissions, RwLockSide, Semaphore};

type Waiter = Task<Result<Guard, Error>>;

async fn granted(waiter: Waiter) -> Guard {
    waiter.output().await.unwrap()
}

async fn lock(scene: &Scene, locker: &Locker) -> Waiter {
    let mutex = locker.mutex("/a").unwrap();
    scene.start(async move { mutex.lock().await }).await
}

fn is_busy<T>(outcome: Result<T, Error>) -> bool {
    matches!(outcome, Err(Error::Busy { .. }))
}

mod mutex {
    use super::*;

    #[test]
    fn a_waiter_keeps_its_node_when_the_one_before_it_gives_up() {
        play(async |scene| {
            let [a, b, c] = [scene.client().await, scene.client().await, scene.client().await];
            let (holder, second, third) = (lock(scene, &a).await, lock(scene, &b).await, lock(scene, &c).await);
            let before = scene.queue("/a");
            drop(second);
            scene.settle().await;
            assert_eq!(scene.queue("/a"), [before[0].clone(), before[2].clone()]);
            assert!(third.waits());
            drop(holder);
            assert_eq!(granted(third).await.node_path(), before[2]);
        });
    }

    #[test]
    fn a_waiter_whose_node_goes_notices_and_queues_again_at_the_back() {
        play(async |scene| {
            let [a, b, c] = [scene.client().await, scene.client().await, scene.client().await];
            for expire in [false, true] {
                let (holder, second, third) = (lock(scene, &a).await, lock(scene, &b).await, lock(scene, &c).await);
                let before = scene.queue("/a");
                if expire {
                    b.expire()
                } else {
                    scene.delete(&[&before[1]])
                }
                while scene.queue("/a").get(2).is_none_or(|last| *last == before[2]) {
                    scene.settle().await;
                }
                drop(holder);
                let third = granted(third).await;
                scene.settle().await;
                assert!(second.waits());
                let token = third.token();
                drop(third);
                assert!(granted(second).await.token() > token);
            }
        });
    }

    #[test]
    fn a_waiter_whose_node_went_before_the_holders_is_not_granted() {
        play(async |scene| {
            let [a, b, c] = [scene.client().await, scene.client().await, scene.client().await];
            for cut in [false, true] {
                let (_holder, second, third) = (lock(scene, &a).await, lock(scene, &b).await, lock(scene, &c).await);
                let queue = scene.queue("/a");
                b.cut(cut);
                scene.delete(&[&queue[1], &queue[0]]);
                let _third = granted(third).await;
                b.cut(false);
                scene.wait(5).await;
                assert!(second.waits() && scene.queue("/a").len() == 2);
            }
        });
    }

    /// The second listing is requested before the first waiter's create is answered.
    #[test]
    fn a_waiter_that_one_listing_shows_and_the_next_does_not_is_not_granted() {
        play(async |scene| {
            let [a, b, c] = [scene.client().await, scene.client().await, scene.client().await];
            let _holder = lock(scene, &a).await;
            b.hold_replies(true);
            let first = lock(scene, &b).await;
            let queue = scene.queue("/a");
            scene.delete(&[&queue[1], &queue[0]]);
            let _successor = c.mutex("/a").unwrap().lock().await.unwrap();
            let second = lock(scene, &b).await;
            b.hold_replies(false);
            scene.settle().await;
            assert!(first.waits() && second.waits() && scene.queue("/a").len() == 3);
        });
    }

    #[test]
    fn a_node_whose_reply_was_lost_goes_though_the_queue_may_not_be_listed() {
        play(async |scene| {
            let client = scene.client().await;
            granted(lock(scene, &client).await).await.unlock().await.unwrap();
            scene.allow("/a", Permissions::CREATE | Permissions::DELETE);
            client.lose_next_reply();
            assert!(matches!(lock(scene, &client).await.output().await, Err(Error::PermissionDenied { .. })));
            scene.settle().await;
            assert_eq!(scene.queue("/a"), [""; 0]);
        });
    }

    /// A write can take two syncs, and the documented limit is 1.5 s for each.
    #[test]
    fn a_new_hold_has_enough_lease_for_one_slow_write() {
        play(async |scene| {
            let (client, mut waiters) = (scene.client().await, Vec::new());
            for _ in 0..40 {
                waiters.push(lock(scene, &client).await);
            }
            let mut guard = granted(waiters.remove(0)).await;
            scene.slow_disks(Duration::from_millis(1700));
            for waiter in waiters {
                drop(guard);
                guard = granted(waiter).await;
                assert!(guard.valid_for() > Duration::from_secs(3));
                scene.settle().await;
            }
        });
    }

    #[test]
    fn a_create_whose_reply_was_lost_keeps_its_place() {
        play(async |scene| {
            let [a, b] = [scene.client().await, scene.client().await];
            let holder = lock(scene, &a).await;
            b.lose_next_reply();
            let waiter = lock(scene, &b).await;
            let queue = scene.queue("/a");
            assert!(queue.len() == 2 && queue[1].ends_with("0000000001") && waiter.waits());
            drop(holder);
            assert_eq!(granted(waiter).await.node_path(), queue[1]);
        });
    }

    #[test]
    fn a_bid_that_lost_its_reply_and_cannot_be_read_is_taken_back() {
        static REFUSED: AtomicBool = AtomicBool::new(false);
        play(async |scene| {
            let client = scene.client().await;
            let (candidate, seated) =
                (client.controller(1).unwrap(), || scene.queue("/").contains(&"//controller".into()));
            candidate.campaign().await.unwrap().resign().await.unwrap();
            scene.slow_disks(Duration::from_millis(1500));
            let bid = scene.start(async move { candidate.campaign().await.map(drop) }).await;
            client.cut(true);
            scene.wait(4).await;
            scene.slow_disks(Duration::ZERO);
            assert!(seated() && bid.waits());
            scene.allow("/controller", Permissions::WRITE);
            scene.wait(2).await;
            client.cut(false);
            // Some servers say who owns a node even to those who may not read it.
            if let Err(error) = bid.output().await {
                assert!(matches!(error, Error::PermissionDenied { .. }) && seated());
                REFUSED.store(true, Ordering::SeqCst);
            }
            scene.settle().await;
            assert!(!seated());
        });
        assert!(REFUSED.load(Ordering::SeqCst));
    }

    /// A listing takes one more round trip to learn that a child is no contender. A later create overtakes it then.
    #[test]
    fn a_listing_that_is_older_than_a_node_does_not_cost_its_waiter_a_place() {
        // Up to more than can each have a listing of their own in flight.
        for count in 2..=6 {
            play(async move |scene| {
                let patient = Locker::builder().session_timeout(Duration::from_secs(40));
                let [a, b] = [scene.client().await, scene.client_with(patient).await];
                a.create("/a/stranger0000000000", "").await.unwrap();
                let holder = lock(scene, &a).await;
                b.hold_replies(true);
                let mut waiters = Vec::new();
                for _ in 0..count {
                    waiters.push(lock(scene, &b).await);
                }
                b.hold_replies(false);
                scene.settle().await;
                let queue = scene.queue("/a");
                assert_eq!(queue.len(), count + 2);
                drop(holder);
                for (waiter, node) in waiters.into_iter().zip(&queue[2..]) {
                    assert_eq!(granted(waiter).await.node_path(), node);
                }
            });
        }
    }

    #[test]
    fn only_the_later_of_two_recipes_on_a_path_is_refused() {
        play(async |scene| {
            let [a, b] = [scene.client().await, scene.client().await];
            let _holder = lock(scene, &a).await;
            let election = b.election("/a").unwrap();
            assert!(matches!(election.campaign().await, Err(Error::WrongRecipe { .. })));
        });
    }

    #[test]
    fn branches_of_one_task_exclude_each_other_even_inside_another_lock() {
        play(async |scene| {
            let locker = scene.client().await;
            let [outer, inner] = ["/outer", "/inner"].map(|path| locker.reentrant_mutex(path).unwrap());
            let inside = Cell::new(false);
            let branch = async || {
                let body = inner.with_lock(async |hold| {
                    assert!(!inside.replace(true));
                    scene.settle().await;
                    inside.set(false);
                    hold.token()
                });
                body.await.unwrap()
            };
            let both = async || {
                let (a, b) = tokio::join!(branch(), branch());
                assert_ne!(a, b);
            };
            both().await;
            outer.with_lock(|_| both()).await.unwrap();
        });
    }
}

#[test]
fn a_cached_mutexs_caller_goes_on_when_another_that_gives_up_finds_the_lease_run_out() {
    play(async |scene| {
        let client = scene.client().await;
        let cached = client.mutex("/a").unwrap().cached(Duration::from_secs(60));
        let lock = || {
            let cached = cached.clone();
            scene.start(async move { cached.lock().await })
        };
        // The next turn waits for a listing, which does not come.
        let first = cached.lock().await.unwrap();
        client.hold_replies(true);
        drop(first);
        let (next, quitter) = (lock().await, lock().await);
        assert!(next.waits());
        let give_up = async {
            scene.wait(18).await;
            drop(quitter);
        };
        tokio::join!(client.pause(Duration::from_secs(19)), give_up);
        client.hold_replies(false);
        drop(granted(next).await);
    });
}

mod last_number {
    use super::*;

    /// Keeps its node until it sees another.
    async fn cache(scene: &Scene, locker: &Locker) -> Task<()> {
        let cached = locker.mutex("/a").unwrap().cached(Duration::from_secs(86_400));
        scene.start(async move { drop(cached.lock().await.unwrap()) }).await
    }

    #[test]
    fn a_waiter_without_a_node_joins_the_queue_that_a_rival_has_made_anew() {
        play(async |scene| {
            let [a, b, c] = [scene.client().await, scene.client().await, scene.client().await];
            let holder = lock(scene, &a).await;
            scene.set_counter("/a", i32::MAX);
            scene.settle().await;
            let (_cached, waiter) = (cache(scene, &b).await, lock(scene, &c).await);
            c.throttle(0.5);
            drop(holder);
            scene.wait(5).await;
            c.throttle(0.0);
            drop(granted(waiter).await);
        });
    }

    #[test]
    fn a_waiter_without_a_node_joins_the_queue_when_a_restore_has_brought_numbers_back() {
        play(async |scene| {
            let [a, b] = [scene.client().await, scene.client().await];
            let holder = a.mutex("/a").unwrap().lock().await.unwrap();
            let restore = scene.back_up();
            scene.set_counter("/a", i32::MAX);
            scene.settle().await;
            let waiter = lock(scene, &b).await;
            assert_eq!(scene.queue("/a").len(), 1);
            restore();
            scene.wait(5).await;
            assert_eq!(scene.queue("/a").len(), 2);
            drop(holder);
            drop(granted(waiter).await);
        });
    }
}

mod rwlock {
    use super::*;

    async fn queue_at(scene: &Scene, side: &RwLockSide) -> Waiter {
        let side = side.clone();
        scene.start(async move { side.lock(&Owner::new()).await }).await
    }

    /// With four handles on one lock: in each dialect, and in one locker or in four.
    async fn in_every_setting(scene: &Scene, plot: impl AsyncFn([zklock::RwLock; 4])) {
        for dialect in [Dialect::Curator, Dialect::Kazoo] {
            let mut clients = Vec::new();
            for _ in 0..4 {
                clients.push(scene.client_with(Locker::builder().dialect(dialect)).await);
            }
            for indexes in [[0, 1, 2, 3], [0; 4]] {
                plot(indexes.map(|index| clients[index].rwlock("/a").unwrap())).await;
                scene.settle().await;
            }
        }
    }

    #[test]
    fn readers_hold_together_and_nobody_jumps_the_queue() {
        play(async |scene| {
            let plot = async |[a, b, c, d]: [zklock::RwLock; 4]| {
                let first_writer = a.write().lock(&Owner::new()).await.unwrap();
                let (one, other) = (queue_at(scene, b.read()).await, queue_at(scene, c.read()).await);
                let (writer, late_reader) = (queue_at(scene, d.write()).await, queue_at(scene, a.read()).await);
                drop(first_writer);
                let (one, other) = (granted(one).await, granted(other).await);
                assert!(is_busy(b.read().try_lock(&Owner::new()).await));
                drop(other);
                scene.settle().await;
                assert!(writer.waits() && late_reader.waits());
                drop(one);
                let writer = granted(writer).await;
                scene.settle().await;
                assert!(late_reader.waits());
                drop(writer);
                granted(late_reader).await.check().unwrap();
            };
            in_every_setting(scene, plot).await;
        });
    }

    #[test]
    fn a_queued_writer_waits_for_the_reader_that_a_downgrade_leaves() {
        play(async |scene| {
            let plot = async |[a, b, ..]: [zklock::RwLock; 4]| {
                let owner = Owner::new();
                let writing = a.write().lock(&owner).await.unwrap();
                let writer = queue_at(scene, b.write()).await;
                let reading = a.read().lock(&owner).await.unwrap();
                let number = |guard: &Guard| guard.node_path()[guard.node_path().len() - 10..].to_owned();
                assert_eq!((reading.token(), number(&reading)), (writing.token(), number(&writing)));
                writing.unlock().await.unwrap();
                scene.settle().await;
                assert!(writer.waits());
                reading.unlock().await.unwrap();
                granted(writer).await.check().unwrap();
            };
            in_every_setting(scene, plot).await;
        });
    }

    #[test]
    fn a_downgrade_lets_queued_readers_in() {
        play(async |scene| {
            let plot = async |[a, b, ..]: [zklock::RwLock; 4]| {
                let owner = Owner::new();
                let writing = a.write().lock(&owner).await.unwrap();
                let reader = queue_at(scene, b.read()).await;
                let reading = a.read().lock(&owner).await.unwrap();
                scene.settle().await;
                assert!(reader.waits());
                drop(writing);
                granted(reader).await.check().and(reading.check()).unwrap();
            };
            in_every_setting(scene, plot).await;
        });
    }

    #[test]
    fn with_kazoos_names_a_mutex_downgrades_as_a_writer_does() {
        play(async |scene| {
            let (locker, owner) = (scene.client_with(Locker::builder().dialect(Dialect::Kazoo)).await, Owner::new());
            let writing = locker.reentrant_mutex("/a").unwrap().lock(&owner).await.unwrap();
            let waiter = lock(scene, &*scene.client().await).await;
            let reading = locker.rwlock("/a").unwrap().read().lock(&owner).await.unwrap();
            writing.unlock().await.unwrap();
            scene.settle().await;
            assert!(waiter.waits());
            drop(reading);
            granted(waiter).await.check().unwrap();
        });
    }

    /// The next writer may hold by then, and the reader's own node would never tell it so.
    #[test]
    fn a_writer_whose_node_was_deleted_before_it_was_watched_cannot_downgrade() {
        play(async |scene| {
            let (rwlock, owner) = (scene.client().await.rwlock("/a").unwrap(), Owner::new());
            let other = scene.client().await.rwlock("/a").unwrap();
            let writing = rwlock.write().lock(&owner).await.unwrap();
            scene.delete(&[writing.node_path()]);
            let _successor = other.write().lock(&Owner::new()).await.unwrap();
            assert!(matches!(rwlock.read().lock(&owner).await, Err(Error::Lost { .. })));
        });
    }

    /// Evicts a writer that has held for a while, lets the next one in, and has the first ask for the read lock.
    async fn downgrade_after_eviction(scene: &Scene, before: impl AsyncFn(&Client, &Client, &Guard)) {
        let ([a, b], owner) = ([scene.client().await, scene.client().await], Owner::new());
        let rwlock = a.rwlock("/a").unwrap();
        let writing = rwlock.write().lock(&owner).await.unwrap();
        scene.settle().await;
        before(&a, &b, &writing).await;
        scene.delete(&[writing.node_path()]);
        let successor = b.rwlock("/a").unwrap().write().lock(&Owner::new()).await.unwrap();
        let reader = scene.start(async move { rwlock.read().lock(&owner).await }).await;
        a.hold_replies(false);
        a.cut(false);
        let reading = reader.output().await;
        scene.wait(60).await;
        successor.check().unwrap();
        assert!(matches!(reading, Err(Error::Lost { .. })), "a minute later: {:?}", reading.map(|held| held.check()));
        assert_eq!(scene.queue("/a"), [successor.node_path()]);
    }

    /// The revocation has used up its watch, so nothing announces the deletion.
    #[test]
    fn a_writer_that_was_revoked_and_then_evicted_cannot_downgrade() {
        play(async |scene| {
            let revoke = async |ours: &Client, theirs: &Client, _: &Guard| {
                ours.hold_replies(true);
                assert!(theirs.revoke(&theirs.participants("/a").await.unwrap()[0]).await.unwrap());
            };
            downgrade_after_eviction(scene, revoke).await;
        });
    }

    #[test]
    fn a_writer_that_was_evicted_during_an_outage_cannot_downgrade() {
        play(async |scene| downgrade_after_eviction(scene, async |ours, _, _| ours.cut(true)).await);
    }

    #[test]
    fn a_writer_that_cannot_watch_its_node_downgrades_only_while_that_stands() {
        play(async |scene| {
            let ([a, b], owner) = ([scene.client().await, scene.client().await], Owner::new());
            let rwlock = a.rwlock("/a").unwrap();
            // So the writer is not its locker's first member.
            rwlock.write().lock(&owner).await.unwrap().unlock().await.unwrap();
            let writing = rwlock.write().lock(&owner).await.unwrap();
            scene.allow(writing.node_path(), Permissions::WRITE);
            scene.settle().await;
            rwlock.read().lock(&owner).await.unwrap().unlock().await.unwrap();
            scene.delete(&[writing.node_path()]);
            let _successor = b.rwlock("/a").unwrap().write().lock(&Owner::new()).await.unwrap();
            assert!(matches!(rwlock.read().lock(&owner).await, Err(Error::Lost { .. })));
        });
    }
}

mod semaphore {
    use super::*;

    async fn queue_at(scene: &Scene, semaphore: &Semaphore, permits: usize) -> Waiter {
        let permits = semaphore.permits(permits).unwrap();
        scene.start(async move { permits.lock().await }).await
    }

    #[test]
    fn a_large_request_is_not_overtaken_by_a_small_one() {
        play(async |scene| {
            let [a, b] = [scene.client().await, scene.client().await].map(|client| client.semaphore("/s", 3).unwrap());
            let (one, other) = (a.lock().await.unwrap(), b.lock().await.unwrap());
            let (large, small) = (queue_at(scene, &a, 3).await, queue_at(scene, &b, 1).await);
            assert!(matches!(b.try_lock().await, Err(Error::Busy { path, .. }) if path == "/s"));
            assert!(is_busy(b.lock_timeout(Duration::from_secs(1)).await));
            drop(one);
            scene.settle().await;
            assert!(large.waits() && small.waits());
            drop(other);
            let large = granted(large).await;
            scene.settle().await;
            assert!(small.waits());
            drop(large);
            granted(small).await.check().unwrap();
        });
    }

    #[test]
    fn a_permit_released_after_the_limit_has_dropped_goes_to_nobody() {
        play(async |scene| {
            let count = scene.client().await.shared_count("/limit", 1).unwrap();
            let client = scene.client().await;
            let ours = client.semaphore_with_count("/s", &count).unwrap();
            for holder in [&ours, &scene.client().await.semaphore_with_count("/s", &count).unwrap()] {
                let permit = holder.lock().await.unwrap();
                let waiter = queue_at(scene, &ours, 1).await;
                // The waiter's locker hears of the new limit no sooner than of the release.
                client.hold_replies(true);
                count.set(0).await.unwrap();
                drop(permit);
                scene.settle().await;
                client.hold_replies(false);
                scene.settle().await;
                assert!(waiter.waits());
                count.set(1).await.unwrap();
                granted(waiter).await.unlock().await.unwrap();
            }
        });
    }

    #[test]
    fn a_try_gives_up_when_a_caller_ahead_of_it_turns_out_to_lack_room() {
        play(async |scene| {
            let locker = scene.client().await;
            let two = locker.semaphore("/s", 2).unwrap();
            let _permit = two.lock().await.unwrap();
            let gate = locker.mutex("/s/locks").unwrap().lock().await.unwrap();
            let _large = queue_at(scene, &two, 2).await;
            let attempt = scene.start(async move { two.try_lock().await }).await;
            assert!(attempt.waits());
            drop(gate);
            assert!(is_busy(attempt.output().await));
        });
    }

    /// With one number left, a call for two permits has one node in the queue that has to be drained.
    #[test]
    fn permits_are_granted_however_few_numbers_are_left() {
        play(async |scene| {
            let two = scene.client().await.semaphore("/s", 2).unwrap();
            two.lock().await.unwrap().unlock().await.unwrap();
            for (permits, left) in [(1, 0), (2, 0), (2, 1), (2, 2)] {
                scene.set_counter("/s/leases", i32::MAX - left);
                scene.settle().await;
                let waiter = queue_at(scene, &two, permits).await;
                assert!(!waiter.waits(), "{permits} permits with {left} numbers left");
                granted(waiter).await.unlock().await.unwrap();
            }
        });
    }
}

#[test]
fn a_permit_shows_as_held_while_its_session_also_has_the_first_waiter() {
    play(async |scene| {
        let (ours, theirs) = (scene.client().await, scene.client().await);
        let both = theirs.semaphore("/s", 2).unwrap().permits(2).unwrap().lock().await.unwrap();
        let mut callers = Vec::new();
        // The second of our callers is in the turnstile's queue before the first gets its permit.
        for client in [&theirs, &ours, &theirs, &ours] {
            let semaphore = client.semaphore("/s", 2).unwrap();
            callers.push(scene.start(async move { semaphore.lock().await.unwrap() }).await);
        }
        drop((both, callers.remove(0)));
        scene.settle().await;
        let holds = Vec::from_iter(ours.participants("/s").await.unwrap().iter().map(|one| one.holds));
        assert_eq!(holds, [true, true, false]);
    });
}

#[test]
fn of_one_sessions_permits_only_those_of_its_waiting_call_show_as_not_held() {
    play(async |scene| {
        let client = scene.client().await;
        let permits = |count| client.semaphore("/s", 4).unwrap().permits(count).unwrap();
        let all = permits(4).lock().await.unwrap();
        let mut callers = Vec::new();
        for semaphore in [1, 2, 2].map(permits) {
            callers.push(scene.start(async move { semaphore.lock().await.unwrap() }).await);
        }
        drop(all);
        scene.settle().await;
        let holds = Vec::from_iter(client.participants("/s").await.unwrap().iter().map(|one| one.holds));
        assert_eq!(holds, [true, true, true, false, false]);
    });
}
